"""Fit a damped oscillation with the EDA. The frequency gives it many local minima."""

import matplotlib.pyplot as plt
import numpy as np

from svmeda import eda


def compute_curve(parameters: np.ndarray, t: np.ndarray) -> np.ndarray:
    amplitude, decay, frequency, phase = parameters
    return amplitude * np.exp(-decay * t) * np.cos(frequency * t + phase)


def compute_squared_error(parameters: np.ndarray, t: np.ndarray, y: np.ndarray) -> float:
    return ((compute_curve(parameters, t) - y) ** 2).sum()


truth, t = np.array([3, 0.25, 4.2, 1]), np.linspace(0, 10, 120)
y = compute_curve(truth, t) + np.random.default_rng(0).normal(0, 0.2, len(t))
bounds = [(0, 10), (0, 2), (0, 15), (-np.pi, np.pi)]
result = eda(compute_squared_error, bounds, args=(t, y), max_evals=3000, seed=0)
print("True:", truth, " fitted:", result.x.round(2))

figure, (fit, progress) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
fit.plot(t, y, ".", color="0.5")
fit.plot(t, compute_curve(result.x, t))
fit.set(xlabel="t", ylabel="y", title="Data and fit")
progress.loglog(*result.history.T)
progress.set(xlabel="evaluations", ylabel="squared error", title="Progress")
plt.show()
