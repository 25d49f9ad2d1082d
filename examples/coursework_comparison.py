"""Compare optimisers on problems, one of each your own, with tables and convergence curves."""

from collections.abc import Callable
from functools import partial

import matplotlib.pyplot as plt
import numpy as np

from svmeda import compare, eda, problem, pso


def run_random_search(func: Callable, bounds: list, max_evals: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    for x in rng.uniform(*np.transpose(bounds), (max_evals, len(bounds))):
        func(x)


def compute_tank_cost(size: np.ndarray) -> float:
    """The sheet metal in an open tank of 10 cubic metres, whose base costs double."""
    length, width = size
    height = 10 / (length * width)
    return 2 * length * width + 2 * height * (length + width)


optimisers = {
    "classic EDA": partial(eda, variant="classic"),
    "hybrid": eda,  # the default: an adaptive EDA with local and coordinate searches
    "adaptive EDA": partial(eda, local_search=False),
    "PSO": pso,
    "random search": run_random_search,
}
problems = [problem(name, dim=3, rotate=True) for name in ("rosenbrock", "rastrigin")]
# A custom problem needs no known minimum.
problems.append(problem(compute_tank_cost, bounds=[(0.1, 10)] * 2, name="tank"))
report = compare(optimisers, problems, runs=6, max_evals=1000)
print(report)
print(report.table("latex"))  # or "markdown", or "csv"
report.plot()
plt.show()
