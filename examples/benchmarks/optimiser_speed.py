"""Time per evaluation on a cheap objective, against pycma and pyswarms."""

from collections.abc import Callable
from functools import partial

import cma
import numba
import numpy as np
import pyswarms

from measure import format_duration, format_ratio, print_table, time_call
from svmeda import eda, problem, pso

SWARM_SIZE = 30


def compute_rosenbrock(x: np.ndarray) -> float:
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum(0)


OBJECTIVES = {
    "vectorised": lambda X: compute_rosenbrock(X.T),
    "Python": compute_rosenbrock,
    "numba": numba.njit(compute_rosenbrock),
}


def run_pycma(evaluate_rows: Callable, d: int, budget: int, seed: int) -> int:
    options = {"bounds": [-5, 5], "verbose": -9, "seed": seed + 1, "maxfevals": budget}
    search = cma.CMAEvolutionStrategy(np.zeros(d), 2, options)
    while not search.stop():
        X = search.ask()
        search.tell(X, list(evaluate_rows(np.array(X))))
    return search.countevals


def run_pyswarms(evaluate_rows: Callable, d: int, budget: int, seed: int) -> int:
    np.random.seed(seed)
    options, bounds = {"c1": 1.49618, "c2": 1.49618, "w": 0.7298}, (np.full(d, -5), np.full(d, 5))
    swarm = pyswarms.single.GlobalBestPSO(SWARM_SIZE, d, options, bounds)
    swarm.optimize(evaluate_rows, budget // SWARM_SIZE, verbose=False)
    return budget


PEERS = {eda: ("pycma", run_pycma), pso: ("pyswarms", run_pyswarms)}


def compare_overhead(
    minimize: Callable, func: Callable, vectorized: bool, d: int, budget: int, run_count: int
) -> list[str]:
    """Return the median time per evaluation and the peer's multiple of it, from alternate runs."""

    def run_svmeda(seed: int) -> int:
        options = {"max_evals": budget, "seed": seed, "vectorized": vectorized}
        return minimize(func, [(-5, 5)] * d, **options).nfev

    peer_name, run_peer = PEERS[minimize]
    evaluate_rows = func if vectorized else lambda X: np.array([func(x) for x in X])
    runs = run_svmeda, partial(run_peer, evaluate_rows, d, budget)
    results = np.array([[time_call(partial(run, s)) for run in runs] for s in range(run_count)])
    ours, theirs = np.median(results[:, :, 1] / results[:, :, 0], 0)
    return [f"`{minimize.__name__}`", peer_name, format_duration(ours), format_ratio(theirs / ours)]


if __name__ == "__main__":
    rows = [
        [f"rosenbrock, {kind}", 5, *compare_overhead(run, func, kind == "vectorised", 5, 3000, 11)]
        for run in PEERS
        for kind, func in OBJECTIVES.items()
    ]
    rows += [
        [f"{name}, vectorised", d, *compare_overhead(eda, problem(name, d, 0), True, d, 300 * d, 1)]
        for d in (40, 100)
        for name in ("rosenbrock", "ackley")
    ]
    print_table(["objective", "d", "optimiser", "peer", "time", "faster"], rows)
