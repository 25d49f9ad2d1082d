"""Fit, query and plot the density of Old Faithful's eruptions."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from svmeda import SVMDensity

X = np.loadtxt(Path(__file__).parent / "data" / "faithful.csv", delimiter=",", skiprows=1)
model = SVMDensity().fit(X)
print(model, "with modes at", model.modes().round(1).tolist())
print(f"Probability of a short eruption: {model.probability({0: (None, 3)}):.0%}")

figure, (joint, conditional, tube) = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
model.plot(joint, kernels=True)
joint.set(
    title="The joint density and its kernels", xlabel="eruption (minutes)", ylabel="wait (minutes)"
)
for minutes in 2, 4.5:
    wait = model.conditional({0: minutes})
    print(f"After {minutes} minutes, 90% of waits lie in", wait.ppf([0.05, 0.95]).round())
    wait.plot(conditional, label=f"after {minutes} minutes")
conditional.set(title="The wait, given the eruption", xlabel="wait (minutes)", ylim=(0, 0.095))
SVMDensity().fit(X[:, 0]).plot_tube(tube)
tube.set(title="A 1-D fit, inside the sample's tube", xlabel="eruption (minutes)")
plt.show()
