"""The true error of the answer under noise: the default EDA against pycma, at equal budgets.

pycma's answer is its mean, and each of its two populations is scored separately.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np
lazy import cma

import svmeda
from measure import print_table, run_grid

BUDGETS = 100, 1000  # evaluations per variable
SEEDS = range(3)


class Problem(NamedTuple):
    evaluate: Callable[[np.ndarray], float]  # with noise
    compute_error: Callable[[np.ndarray], float]  # the expected value minus its minimum
    bounds: list


SHAPES: dict[str, Callable[[np.ndarray], float]] = {
    "sphere": lambda z: z @ z / len(z),
    "ellipsoid": lambda z: np.geomspace(0.1, 10, len(z)) @ z**2 / len(z),
    "asymmetric": lambda z: np.mean(np.exp(z) - z - 1),
    "non-smooth": lambda z: np.mean(abs(z)),
    "asymmetric non-smooth": lambda z: np.mean(np.maximum(2 * z, -0.5 * z)),
    "curved": lambda z: np.mean((z[1:] - z[:-1] ** 2 / 2) ** 2) + z @ z / 10 / len(z),
}
NOISES: dict[str, Callable[[float, np.random.Generator], float]] = {
    "low": lambda value, rng: 0.1 * rng.normal(),
    "high": lambda value, rng: rng.normal(),
    "heteroscedastic": lambda value, rng: 0.3 * (0.2 + value) * rng.normal(),
    "heavy-tailed": lambda value, rng: 0.2 * rng.standard_t(2.5),
}


def build_problem(shape: str, noise: str, d: int, seed: int) -> Problem:
    """Return a shape with a random shift and rotation."""
    rng = np.random.default_rng([d, seed])
    centre, rotation = rng.uniform(-3, 3, d), np.linalg.qr(rng.normal(size=(d, d)))[0]

    def compute_error(x: np.ndarray) -> float:
        return SHAPES[shape](rotation @ (x - centre))

    def evaluate(x: np.ndarray) -> float:
        value = compute_error(x)
        return value + NOISES[noise](value, rng)

    return Problem(evaluate, compute_error, [(-5, 5)] * d)


def simulate_queue(rates: np.ndarray, rng: np.random.Generator, runs: int) -> float:
    """The cost of three servers in series, and of 100 customers' time among them (Lindley)."""
    arrivals = times = rng.exponential(size=(runs, 100)).cumsum(1)
    for rate in rates:
        services = rng.exponential(1 / rate, (runs, 100))
        work = services.cumsum(1)
        times = work + np.maximum.accumulate(times - work + services, 1)
    return (times - arrivals).mean() + rates @ [0.5, 1, 2]


def simulate_inventory(policy: np.ndarray, rng: np.random.Generator, runs: int) -> float:
    """The daily cost of 60 days in which stock under s is ordered up to s + q."""
    s, q = policy
    stock, cost = np.full(runs, s + q), 0.0
    for demand in rng.gamma(2, 10, (60, runs)):
        stock = stock - demand
        cost = cost + np.maximum(stock, -6 * stock) + 80 * (stock < s)
        stock = np.where(stock < s, s + q, stock)
    return np.mean(cost) / 60


SIMULATIONS = {
    "queue": (simulate_queue, [(0.8, 6)] * 3),
    "inventory": (simulate_inventory, [(0, 100), (1, 200)]),
}


def estimate_expectation(name: str, x: np.ndarray) -> float:
    return SIMULATIONS[name][0](x, np.random.default_rng(0), 4000)


@cache
def estimate_minimum(name: str) -> float:
    bounds = SIMULATIONS[name][1]
    return svmeda.eda(partial(estimate_expectation, name), bounds, max_evals=250, seed=0).fun


def build_simulation(name: str, seed: int) -> Problem:
    simulate, bounds = SIMULATIONS[name]
    rng = np.random.default_rng(seed)
    return Problem(
        lambda x: simulate(x, rng, 1),
        lambda x: estimate_expectation(name, x) - estimate_minimum(name),
        bounds,
    )


def run_eda(problem: Problem, budget: int, seed: int) -> np.ndarray:
    return svmeda.eda(problem.evaluate, problem.bounds, max_evals=budget, seed=seed).x


def run_pycma(problem: Problem, budget: int, seed: int, is_large: bool = False) -> np.ndarray:
    low, high = np.transpose(problem.bounds)
    options = {"seed": seed + 1, "verbose": -9, "bounds": [0, 1]}
    options |= {"popsize": 8 * len(low)} if is_large else {}
    search = cma.CMAEvolutionStrategy(np.full(len(low), 0.5), 0.25, options)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(budget // search.popsize):
            U = search.ask()
            search.tell(U, [problem.evaluate(low + u * (high - low)) for u in U])
    return low + search.result.xfavorite * (high - low)


OPTIMIZERS = {"`eda`": run_eda, "pycma": run_pycma, "pycma, 8d": partial(run_pycma, is_large=True)}
CASES = [*product(SHAPES, NOISES, (2, 5, 10)), *product(SIMULATIONS)]


def measure_error(name: str, case: tuple, budget_per_variable: int, seed: int) -> float:
    problem = build_simulation(*case, seed) if len(case) == 1 else build_problem(*case, seed)
    x = OPTIMIZERS[name](problem, budget_per_variable * len(problem.bounds), seed)
    return max(problem.compute_error(x), 1e-6)


if __name__ == "__main__":
    ours, *theirs = np.log(run_grid(measure_error, OPTIMIZERS, CASES, BUDGETS, SEEDS)).mean(3)
    log_ratios = ours - np.minimum(*theirs)
    names = *SHAPES, *NOISES, *SIMULATIONS
    groups = {name: log_ratios[[name in case for case in CASES]].mean(0) for name in names}
    groups |= {"all": log_ratios.mean(0), "the worst case": log_ratios.max(0)}
    print_table(
        ["shape or noise", *(f"{budget}d" for budget in BUDGETS)],
        ([name, *(f"{ratio:.2g}" for ratio in np.exp(logs))] for name, logs in groups.items()),
    )
