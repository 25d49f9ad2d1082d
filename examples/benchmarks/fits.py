"""Curve fits in boxes far wider than their parameters, with and without a rough starting point.

The models and parameters are those of NIST's Statistical Reference Datasets. The data is simulated.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import differential_evolution, dual_annealing, least_squares

from measure import print_table, run_grid
from svmeda import eda


class Fit(NamedTuple):
    model: Callable
    x: np.ndarray
    truth: list
    start: list
    noise: float


def compute_rational_cubic(b: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.polyval(b[3::-1], x) / (1 + x * np.polyval(b[:3:-1], x))


FITS = {
    "Misra1a": Fit(
        lambda b, x: -b[0] * np.expm1(-b[1] * x),
        np.linspace(80, 760, 14),
        [239, 5.5e-4],
        [500, 1e-4],
        0.1,
    ),
    "MGH10": Fit(
        lambda b, x: b[0] * np.exp(b[1] / (x + b[2])),
        np.linspace(50, 125, 16),
        [5.6e-3, 6181, 345],
        [2, 4e5, 25000],
        2.6,
    ),
    "Eckerle4": Fit(
        lambda b, x: b[0] / b[1] * np.exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
        np.linspace(400, 500, 35),
        [1.55, 4.09, 451.5],
        [1, 10, 500],
        0.007,
    ),
    "Rat43": Fit(
        lambda b, x: b[0] / (1 + np.exp(b[1] - b[2] * x)) ** (1 / b[3]),
        np.linspace(1, 15, 15),
        [700, 5.3, 0.76, 1.28],
        [100, 10, 1, 1],
        20,
    ),
    "Thurber": Fit(
        compute_rational_cubic,
        np.linspace(-3, 2.2, 37),
        [1288, 1491, 583, 75.4, 0.966, 0.398, 0.0497],
        [1e3, 1e3, 400, 40, 0.7, 0.3, 0.03],
        13,
    ),
    "Hahn1": Fit(
        compute_rational_cubic,
        np.geomspace(14, 850, 120),
        [1.078, -0.1227, 4.086e-3, -1.426e-6, -5.76e-3, 2.405e-4, -1.231e-7],
        [10, -1, 0.05, -1e-5, -0.05, 1e-3, -1e-6],
        0.08,
    ),
    "Bennett5": Fit(
        lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
        np.linspace(7.4, 12, 154),
        [-2523, 46.7, 0.932],
        [-2000, 50, 0.8],
        0.002,
    ),
    "DanWood": Fit(
        lambda b, x: b[0] * x ** b[1], np.linspace(1.3, 1.7, 6), [0.77, 3.86], [1, 5], 0.03
    ),
}
OPTIMIZERS = {
    "`eda`": eda,
    "`dual_annealing`": dual_annealing,
    "`differential_evolution`": differential_evolution,
}


def is_solved(optimizer: str, has_x0: bool, name: str, is_tight: bool, seed: int) -> bool:
    """The bounds fix each sign, and within 100 times each magnitude or only the largest."""
    warnings.simplefilter("ignore")
    model, x, truth, start, noise = FITS[name]
    y = model(np.array(truth), x) + noise * np.random.default_rng(0).normal(size=len(x))
    minimum = 2 * least_squares(lambda b: model(b, x) - y, truth, x_scale=np.abs(truth)).cost
    sizes = 10 ** np.ceil(np.log10(np.abs([truth, start]).max(0)) + 1)
    sizes = sizes if is_tight else max(sizes.max(), 1e3)
    bounds = np.sort(np.column_stack([np.zeros(len(truth)), np.sign(truth) * sizes]))

    def sum_squares(b: np.ndarray) -> float:
        return np.fmin(((model(b, x) - y) ** 2).sum(), 1e300)

    result = OPTIMIZERS[optimizer](sum_squares, bounds, x0=start if has_x0 else None, seed=seed)
    return result.fun <= 1.001 * minimum


if __name__ == "__main__":
    results = run_grid(is_solved, OPTIMIZERS, (False, True), FITS, (True, False), range(3))
    rates = zip(OPTIMIZERS, results.mean((2, 3, 4)), strict=True)
    rows = ([name, *(f"{rate:.0%}" for rate in row)] for name, row in rates)
    print_table(["optimiser", "solved", "solved from `x0`"], rows)
