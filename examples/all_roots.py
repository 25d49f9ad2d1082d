"""Find every root of a system of two equations, and draw them where its curves cross."""

import matplotlib.pyplot as plt
import numpy as np

from svmeda import eda


def compute_residuals(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (
        4 * x**3 + 4 * x * y + 2 * y**2 - 42 * x - 14,
        4 * y**3 + 2 * x**2 + 4 * x * y - 26 * y - 22,
    )


result = eda(
    lambda p: np.square(compute_residuals(*p)).sum(), [(-5, 5)] * 2, variant="niching", seed=0
)
roots = result.xl[result.funl < 1e-6]  # any other minimum is not a root
print(f"{len(roots)} roots:", roots.round(4), sep="\n")

figure, ax = plt.subplots(figsize=(5, 5), layout="constrained")
x, y = np.meshgrid(np.linspace(-5, 5, 300), np.linspace(-5, 5, 300))
for values, color in zip(compute_residuals(x, y), ("C0", "C1"), strict=True):
    ax.contour(x, y, values, [0], colors=color)
ax.plot(*roots.T, "ko")
ax.set(xlabel="x", ylabel="y", title=f"{len(roots)} roots from one call")
plt.show()
