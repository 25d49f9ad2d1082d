"""Separable functions with many local minima: the success rate and the median evaluations."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import differential_evolution, dual_annealing

from measure import print_table, run_grid
from svmeda import compare, eda, problem

RUN_COUNT = 5
TOLERANCE = 1e-6


def compute_sinusoids(x: np.ndarray) -> float:
    return -(21.5 + x[0] * np.sin(4 * np.pi * x[0]) + x[1] * np.sin(20 * np.pi * x[1]))


PROBLEMS = {
    f"{name}, {d}-D": problem(name, d) for name in ("rastrigin", "schwefel") for d in (10, 30)
}
PROBLEMS["sinusoids, 2-D"] = problem(
    compute_sinusoids, bounds=[(-3, 12.1), (4.1, 5.8)], minimum=-38.85029448
)
OPTIMIZERS = "`eda`", "`dual_annealing`", "`differential_evolution`"


def count_evaluations(name: str, problem_name: str) -> list[float]:
    """Return each run's evaluations until it succeeds, or NaN. The budget is 2,000 per variable."""
    task = PROBLEMS[problem_name]
    target = task.minimum + TOLERANCE

    def run_optimizer(func: Callable, bounds: list, max_evals: int, seed: int) -> None:
        if name == "`eda`":
            eda(func, bounds, seed=seed, callback=lambda result: result.fun <= target)
        elif name == "`dual_annealing`":
            dual_annealing(
                func, bounds, maxiter=10**6, seed=seed, callback=lambda *a: a[1] <= target
            )
        else:
            differential_evolution(func, bounds, seed=seed)

    records = compare({name: run_optimizer}, [task], RUN_COUNT, seed=7, tolerance=TOLERANCE).records
    return [record["evaluations"] if record["success"] else np.nan for record in records]


def format_cell(counts: np.ndarray) -> str:
    successes = counts[~np.isnan(counts)]
    median = f", {np.median(successes):,.0f}" if len(successes) else ""
    return f"{len(successes) / len(counts):.0%}{median}"


if __name__ == "__main__":
    counts = run_grid(count_evaluations, OPTIMIZERS, PROBLEMS)
    rows = ([name, *map(format_cell, counts[:, k])] for k, name in enumerate(PROBLEMS))
    print_table(["problem", *OPTIMIZERS], rows)
