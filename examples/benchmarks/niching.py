"""All the global optima of the 20 CEC2013 niching problems, against shgo and restarted L-BFGS-B.

The peak ratio is the fraction of the optima that are listed, averaged over accuracies 1e-1 to 1e-5.
"""

import contextlib
import warnings
from collections.abc import Callable

import ioh
import numpy as np
from scipy import optimize

import svmeda
from measure import BudgetExhausted, print_table, run_grid

DIMENSIONS = [1, 1, 1, 2, 2, 2, 2, 3, 3, 2, 2, 2, 2, 3, 3, 5, 5, 10, 10, 20]
BUDGETS = [5000] * 5 + [20_000] * 2 + [40_000] * 2 + [20_000] * 4 + [40_000] * 7  # a tenth
OPTIMUM_COUNTS = [2, 5, 1, 4, 2, 18, 36, 81, 216, 12, 6, 8, 6, 6, 8, 6, 8, 6, 8, 8]
RADII = [0.01] * 4 + [0.5, 0.5, 0.2, 0.5, 0.2] + [0.01] * 11
ACCURACIES = np.logspace(-1, -5, 5)


def run_niching(func: Callable, bounds: np.ndarray, budget: int) -> np.ndarray:
    return svmeda.eda(func, bounds, max_evals=budget, seed=0, variant="niching").xl


def restart_lbfgsb(func: Callable, bounds: np.ndarray, budget: int) -> np.ndarray:
    rng, minima, nfev = np.random.default_rng(0), [], 0
    while nfev < budget:
        result = optimize.minimize(func, rng.uniform(*bounds.T), method="L-BFGS-B", bounds=bounds)
        minima.append(result.x)
        nfev += result.nfev
    return np.array(minima[:-1])


def run_shgo(func: Callable, bounds: np.ndarray, budget: int) -> np.ndarray:
    """Use the largest Sobol sample, of at most 4,096, whose search stays within the budget."""
    minima = np.empty((0, len(bounds)))
    if len(bounds) > 5:  # its triangulation would take too long
        return minima

    def evaluate(x: np.ndarray) -> float:
        if next(calls, None) is None:
            raise BudgetExhausted
        return func(x)

    with contextlib.suppress(BudgetExhausted), warnings.catch_warnings(action="ignore"):
        for n in 64, 256, 1024, 4096:
            calls = iter(range(budget))
            minima = optimize.shgo(evaluate, bounds, n=n, sampling_method="sobol").xl
    return minima


OPTIMIZERS = {"`eda`": run_niching, "`shgo`": run_shgo, "L-BFGS-B": restart_lbfgsb}


def compute_peak_ratio(name: str, index: int) -> float:
    problem = ioh.get_problem(1101 + index, 1, DIMENSIONS[index])
    bounds = np.column_stack([problem.bounds.lb, problem.bounds.ub])
    X = OPTIMIZERS[name](lambda x: -problem(x), bounds, BUDGETS[index])
    errors = problem.optimum.y - np.array([problem(x) for x in X])
    peaks: list[int] = []
    for i in np.argsort(errors)[: np.count_nonzero(errors <= ACCURACIES[0])]:
        if (np.linalg.norm(X[peaks] - X[i], axis=1) > RADII[index]).all():
            peaks.append(i)
    counts = (errors[peaks, None] <= ACCURACIES).sum(0)
    return float(np.minimum(counts / OPTIMUM_COUNTS[index], 1).mean())


if __name__ == "__main__":
    ratios = run_grid(compute_peak_ratio, OPTIMIZERS, range(len(DIMENSIONS)))
    dimensions, counts = np.unique(DIMENSIONS, return_counts=True)
    groups = {f"{n} in {d}-D": DIMENSIONS == d for d, n in zip(dimensions, counts, strict=True)}
    groups["all 20"] = slice(None)
    print_table(
        ["problems", *OPTIMIZERS],
        ([name, *(f"{x:.2f}" for x in ratios[:, rows].mean(1))] for name, rows in groups.items()),
    )
