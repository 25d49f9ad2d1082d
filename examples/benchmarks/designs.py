"""Constrained problems with known minima, which the benchmarks and the tests share."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import LinearConstraint, NonlinearConstraint


class Design(NamedTuple):
    func: Callable
    bounds: list
    constraints: list
    minimum: float
    integrality: list | None = None

    def get_options(self) -> dict:
        return {"constraints": self.constraints, "integrality": self.integrality}

    def is_solved(self, value: float, violation: float) -> bool:
        return violation <= 1e-6 and value <= self.minimum + 1e-4 * abs(self.minimum)


def build_inequalities(g: Callable) -> list:
    return [NonlinearConstraint(g, -np.inf, 0)]


def compute_beam_cost(x: np.ndarray) -> float:
    weld, length, height, width = x
    return 1.10471 * weld**2 * length + 0.04811 * height * width * (14 + length)


def compute_beam_constraints(x: np.ndarray) -> list:
    weld, length, height, width = x
    radius = np.hypot(length, weld + height) / 2
    inertia = 2 * np.sqrt(2) * weld * length * (length**2 / 12 + (weld + height) ** 2 / 4)
    direct = 6000 / (np.sqrt(2) * weld * length)
    torsion = 6000 * (14 + length / 2) * radius / inertia
    shear = np.sqrt(direct**2 + direct * torsion * length / radius + torsion**2)
    buckling = 4.013 * 30e6 * height * width**3 / 6 / 196 * (1 - height / 28 * np.sqrt(30 / 48))
    bending, deflection = 504_000 / (width * height**2), 2.1952 / (height**3 * width)
    return [
        shear - 13_600,
        bending - 30_000,
        weld - width,
        0.125 - weld,
        deflection - 0.25,
        6000 - buckling,
    ]


def compute_spring_constraints(x: np.ndarray) -> list:
    wire, coil, turns = x
    stress = (4 * coil**2 - wire * coil) / (12_566 * (coil * wire**3 - wire**4) + 1e-300)
    return [
        1 - coil**3 * turns / (71_785 * wire**4),
        stress + 1 / (5108 * wire**2) - 1,
        1 - 140.45 * wire / (coil**2 * turns),
        (wire + coil) / 1.5 - 1,
    ]


def compute_vessel_cost(x: np.ndarray) -> float:
    shell, head, radius, length = x[0] / 16, x[1] / 16, x[2], x[3]
    material = 0.6224 * shell * radius * length + 1.7781 * head * radius**2
    return material + 3.1661 * shell**2 * length + 19.84 * shell**2 * radius


def compute_vessel_constraints(x: np.ndarray) -> list:
    shell, head, radius, length = x[0] / 16, x[1] / 16, x[2], x[3]
    volume = np.pi * radius**2 * (length + 4 / 3 * radius)
    return [0.0193 * radius - shell, 0.00954 * radius - head, 1_296_000 - volume]


def compute_rastrigin(x: np.ndarray) -> float:
    """Rastrigin's function about a point on the plane where the coordinates add up to 2."""
    z = x - [1.5, -0.5, 0.7, 0.3]
    return 1 + z @ z + 2 * (np.sin(np.pi * z) ** 2).sum()


DESIGNS = {
    "welded beam": Design(
        compute_beam_cost,
        [(0.1, 2), (0.1, 10), (0.1, 10), (0.1, 2)],
        build_inequalities(compute_beam_constraints),
        1.7248523,
    ),
    "spring": Design(
        lambda x: (x[2] + 2) * x[1] * x[0] ** 2,
        [(0.05, 2), (0.25, 1.3), (2, 15)],
        build_inequalities(compute_spring_constraints),
        0.01266523,
    ),
    "pressure vessel": Design(
        compute_vessel_cost,
        [(1, 99), (1, 99), (10, 200), (10, 200)],
        build_inequalities(compute_vessel_constraints),
        6059.714335,
        [1, 1, 0, 0],
    ),
    "non-smooth, in a ball": Design(
        lambda x: abs(x - [2, 2, 2, 2, 0.1]).sum(),
        [(-5, 5)] * 5,
        build_inequalities(lambda x: x @ x - 4.01),
        4.0,
    ),
    "non-smooth, on a plane": Design(
        lambda x: abs(x * [1, 2, 3, 4, 5]).max(),
        [(-5, 5)] * 5,
        [LinearConstraint(np.ones(5), 1, 1)],
        60 / 137,
    ),
    "non-smooth, on a sphere": Design(
        lambda x: abs(x - [2, 2, 2, 2, 0.1]).sum(),
        [(-5, 5)] * 5,
        [NonlinearConstraint(lambda x: x @ x, 4.01, 4.01)],
        4.0,
    ),
    "stepped, in a half-space": Design(
        lambda x: np.floor(100 * (x @ x)), [(-5, 5)] * 4, [LinearConstraint(np.ones(4), 3)], 225.0
    ),
    "multimodal, on a plane": Design(
        compute_rastrigin, [(-5, 5)] * 4, [LinearConstraint(np.ones(4), 2, 2)], 1.0
    ),
}
