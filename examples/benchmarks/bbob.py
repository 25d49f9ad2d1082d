"""`eda` against pycma, scipy's optimisers and `pso` on the 24 BBOB functions.

The score is the fraction of the 51 targets from 1e2 to 1e-8 that is reached within a budget.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import cma
import ioh
import numpy as np
from scipy.optimize import differential_evolution, dual_annealing, minimize

import svmeda
from measure import BudgetExhausted, format_fractions, print_table, run_grid

FUNCTIONS = range(1, 25)
INSTANCES = 1, 2
DIMENSIONS = 2, 5, 10, 20
TARGETS = np.logspace(2, -8, 51)
BUDGETS = np.array([100, 300, 1000])  # evaluations per variable


def build_cma_options(seed: int) -> dict:
    return {"bounds": [-5, 5], "seed": seed + 1, "verbose": -9, "verb_log": 0, "verb_disp": 0}


def run_bipop(func: Callable, bounds: list, max_evals: int, seed: int) -> None:
    draw_start = partial(np.random.default_rng(seed).uniform, -4, 4, len(bounds))
    cma.fmin2(func, draw_start, 2, build_cma_options(seed), restarts=9, bipop=True)


def run_lq_cma(func: Callable, bounds: list, max_evals: int, seed: int) -> None:
    draw_start = partial(np.random.default_rng(seed).uniform, -4, 4, len(bounds))
    cma.fmin_lq_surr2(func, draw_start, 2, build_cma_options(seed), restarts=9)


def restart_differential_evolution(func: Callable, bounds: list, max_evals: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    while True:  # its default relative tolerance would stop it far from the last target
        differential_evolution(func, bounds, seed=rng, tol=0, atol=1e-9, polish=False)


def restart_slsqp(func: Callable, bounds: list, max_evals: int, seed: int) -> None:
    rng, start = np.random.default_rng(seed), np.zeros(len(bounds))
    options = {"ftol": 1e-11, "maxiter": 300}
    while True:
        minimize(func, start, method="SLSQP", bounds=bounds, options=options)
        start = rng.uniform(-4, 4, len(bounds))


def run_dual_annealing(func: Callable, bounds: list, max_evals: int, seed: int) -> None:
    dual_annealing(func, bounds, maxiter=10**6, seed=seed)


OPTIMIZERS: dict[str, Callable] = {
    "`eda`": svmeda.eda,
    "`eda`, `local_search=False`": partial(svmeda.eda, local_search=False),
    '`eda`, `model="svm"`': partial(svmeda.eda, model="svm"),
    "`pso`": svmeda.pso,
    "lq-CMA-ES": run_lq_cma,
    "BIPOP-CMA-ES": run_bipop,
    "SLSQP": restart_slsqp,
    "`dual_annealing`": run_dual_annealing,
    "`differential_evolution`": restart_differential_evolution,
}


def get_max_budget(name: str, d: int) -> int:
    """Return the evaluations per variable. The slowest rows stop early, or are omitted."""
    if d > 10 and ("CMA" in name or "=" in name):
        return 0
    return 300 if name == "lq-CMA-ES" or "svm" in name else 1000


def score_run(name: str, d: int, number: int, instance: int) -> np.ndarray:
    """Return the fraction of the targets that is reached within each budget."""
    function, max_evals = ioh.get_problem(number, instance, d), get_max_budget(name, d) * d
    optimum, errors = function.optimum.y, [np.inf]

    def evaluate(x: np.ndarray) -> float:
        if len(errors) > max_evals or errors[-1] <= TARGETS[-1]:
            raise BudgetExhausted
        value = function(x)
        errors.append(value - optimum)
        return value

    with contextlib.suppress(BudgetExhausted), warnings.catch_warnings(action="ignore"):
        optimizer, seed = OPTIMIZERS[name], 100 * number + instance
        optimizer(evaluate, [(-5, 5)] * d, max_evals=BUDGETS[-1] * d, seed=seed)
    fractions = [np.mean(min(errors[: budget * d + 1]) <= TARGETS) for budget in BUDGETS]
    return np.where(BUDGETS * d <= max_evals, fractions, np.nan)


# -- Rounds of parallel evaluations ----------------------------------------------------------------

MAX_ROUNDS = 60  # per variable
ROUND_FRACTIONS = 0.2, 0.3, 0.4, 0.5  # of the targets
ROUND_DIMENSIONS, WORKER_COUNTS = (2, 5, 10), (8, 32)


def iterate_eda_rounds(function: Callable, d: int, workers: int, seed: int) -> Iterator[float]:
    search = svmeda.EDA([(-5, 5)] * d, batch=workers, seed=seed)
    while True:
        X = search.ask()
        search.tell(X, values := function(X))
        yield min(values)


def iterate_cma_rounds(function: Callable, d: int, workers: int, seed: int) -> Iterator[float]:
    """Its population is the number of workers, and doubles at each restart."""
    rng, size = np.random.default_rng(seed), workers
    while True:
        options = build_cma_options(seed) | {"popsize": size}
        search = cma.CMAEvolutionStrategy(rng.uniform(-4, 4, d), 2, options)
        while not search.stop():
            X = search.ask()
            search.tell(X, values := function(X))
            yield from np.reshape(values, (-1, workers)).min(1)
        size *= 2


BATCH_OPTIMIZERS = {"`eda`": iterate_eda_rounds, "pycma": iterate_cma_rounds}


def count_rounds(name: str, d: int, workers: int, number: int) -> np.ndarray:
    """Return the round in which each target is first reached on instance 1, or inf."""
    function, errors = ioh.get_problem(number, 1, d), []
    with warnings.catch_warnings(action="ignore"):
        for value in BATCH_OPTIMIZERS[name](function, d, workers, 100 * number):
            errors.append(value - function.optimum.y)
            if len(errors) >= MAX_ROUNDS * d or errors[-1] <= TARGETS[-1]:
                break
    is_reached = np.array(errors)[:, None] <= TARGETS
    return np.where(is_reached.any(0), is_reached.argmax(0) + 1, np.inf)


if __name__ == "__main__":
    scores = run_grid(score_run, OPTIMIZERS, DIMENSIONS, FUNCTIONS, INSTANCES).mean((2, 3))
    print_table(
        ["optimiser", *(f"{d}-D" for d in DIMENSIONS)],
        ([name, *map(format_fractions, row)] for name, row in zip(OPTIMIZERS, scores, strict=True)),
    )
    rounds = run_grid(count_rounds, BATCH_OPTIMIZERS, ROUND_DIMENSIONS, WORKER_COUNTS, FUNCTIONS)
    quantiles = np.quantile(rounds, ROUND_FRACTIONS, axis=(3, 4), method="lower")
    print_table(
        ["variables", "workers", *(f"{fraction:.0%}" for fraction in ROUND_FRACTIONS)],
        (
            [d, workers, *(f"{ours:.0f} / {theirs:.0f}" for ours, theirs in quantiles[:, :, i, j])]
            for i, d in enumerate(ROUND_DIMENSIONS)
            for j, workers in enumerate(WORKER_COUNTS)
        ),
    )
