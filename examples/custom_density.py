"""Sample a density that is known only up to a constant: a thin ring and a narrow peak."""

import matplotlib.pyplot as plt
import numpy as np

from svmeda import RejectionSampler


def compute_density(X: np.ndarray) -> np.ndarray:
    x, y = X.T
    ring = np.exp(-0.5 * ((np.hypot(x, y) - 3) / 0.08) ** 2) * (1.2 + np.sin(3 * np.arctan2(y, x)))
    return ring + 20 * np.exp(-0.5 * (np.hypot(x - 1, y - 1) / 0.05) ** 2)


sampler = RejectionSampler(compute_density, [(-10, 10), (-10, 10)], vectorized=True)
draws = sampler.sample(10_000, seed=0)
print(f"Accepted {sampler.acceptance_rate:.0%} of proposals")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 5), layout="constrained")
left.scatter(*draws.T, s=2, linewidths=0)
left.set(aspect="equal", title="10,000 draws by rejection")
sampler.plot(right)
right.set(aspect="equal", title="500 proposals under the envelope")
plt.show()
