"""Timing, parallel runs and tables for the benchmark scripts."""

import os
import time
from collections.abc import Callable, Iterable
from itertools import product
from multiprocessing import Pool
from typing import Any

import numpy as np

TIME_UNITS = {"s": 1, "ms": 1e-3, "µs": 1e-6}


class BudgetExhausted(Exception):
    """Raised by an objective to end a run whose budget is spent or whose last target is reached."""


def time_call(call: Callable[[], Any]) -> tuple[Any, float]:
    """Return the result of one call, and its duration in seconds."""
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def measure_min_times(*calls: Callable[[], Any], min_seconds: float = 0.4) -> list[float]:
    """Return each call's shortest duration, from at least two calls and `min_seconds` after one.

    The calls alternate, so that a drift in the machine's speed affects all of them.
    """
    times = [[time_call(call)[1]] for call in calls]
    for round_number in range(1, 5):
        for call, durations in zip(calls, times, strict=True):
            while len(durations) < 2 or sum(durations[1:]) < min_seconds * round_number / 4:
                durations.append(time_call(call)[1])
    return [min(durations) for durations in times]


def compare_times(ours: Callable[[], Any], theirs: Callable[[], Any]) -> list[str]:
    """Return svmeda's duration, and the peer's as a multiple of it."""
    our_seconds, their_seconds = measure_min_times(ours, theirs)
    return [format_duration(our_seconds), format_ratio(their_seconds / our_seconds)]


def run_grid(function: Callable[..., Any], *axes: Iterable[Any]) -> np.ndarray:
    """Call `function` on every combination of the axes' values, with one thread per process.

    The result has a dimension for each axis, followed by those of the function's result.
    """
    values = [list(axis) for axis in axes]
    os.environ |= {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}
    with Pool() as pool:
        results = np.array(pool.starmap(function, product(*values), chunksize=1))
    return results.reshape(*map(len, values), *results.shape[1:])


def format_duration(seconds: float) -> str:
    unit = next((unit for unit, scale in TIME_UNITS.items() if seconds >= 0.9995 * scale), "µs")
    return f"{seconds / TIME_UNITS[unit]:.3g} {unit}"


def format_ratio(ratio: float) -> str:
    return f"{float(f'{ratio:.2g}'):,g}×"


def format_fractions(fractions: Iterable[float]) -> str:
    """Join the results at several budgets. NaN marks a budget that was not run."""
    return " / ".join(f"{fraction:.2f}" for fraction in fractions if not np.isnan(fraction))


def print_table(header: list[str], rows: Iterable[Iterable[Any]]) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    print("| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def draw_clusters(n: int, d: int, seed: int = 0) -> np.ndarray:
    """Return n rows from three skewed, correlated clusters."""
    rng = np.random.default_rng(seed)
    centres, factors = 3 * rng.normal(size=(3, d)), np.eye(d) + rng.normal(size=(3, d, d)) / d
    clusters = zip(rng.multinomial(n, [0.5, 0.3, 0.2]), centres, factors, strict=True)
    rows = [centre + rng.gumbel(size=(count, d)) @ factor for count, centre, factor in clusters]
    return rng.permutation(np.vstack(rows))
