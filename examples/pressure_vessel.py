"""The cheapest pressure vessel of a given volume, from plate in sixteenths of an inch."""

import numpy as np
from scipy.optimize import LinearConstraint, NonlinearConstraint

from svmeda import eda


def compute_cost(x: np.ndarray) -> float:
    shell, head, radius, length = x / [16, 16, 1, 1]
    material = 0.6224 * shell * radius * length + 1.7781 * head * radius**2
    return material + 3.1661 * shell**2 * length + 19.84 * shell**2 * radius


def compute_volume(x: np.ndarray) -> float:
    _, _, radius, length = x
    return np.pi * radius**2 * (length + 4 / 3 * radius)


min_thickness = LinearConstraint([[1 / 16, 0, -0.0193, 0], [0, 1 / 16, -0.00954, 0]], lb=0)
min_volume = NonlinearConstraint(compute_volume, 1_296_000, np.inf)
result = eda(
    compute_cost,
    [(1, 99), (1, 99), (10, 200), (10, 200)],
    constraints=[min_thickness, min_volume],
    integrality=[True, True, False, False],
    seed=0,
    disp=True,
)
shell, head, radius, length = result.x
print(f"Shell {shell:.0f}/16, head {head:.0f}/16, radius {radius:.2f}, length {length:.2f} inches")
print(f"Cost {result.fun:.2f}, with a largest violation of {result.maxcv:.0e}")
