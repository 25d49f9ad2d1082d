"""The rejection sampler, set-up included, against vectorised rejection under a flat envelope."""

from collections.abc import Callable

import numpy as np

from measure import compare_times, print_table
from svmeda import RejectionSampler

BATCH_SIZE = 20_000


def compute_bimodal(X: np.ndarray) -> np.ndarray:
    x, y = X.T
    return np.exp(-200 * ((x - 1) ** 2 + (y - 2) ** 2)) + 0.5 * np.exp(-100 * ((x + 4) ** 2 + y**2))


def compute_ring(X: np.ndarray) -> np.ndarray:
    x, y = X.T
    return np.exp(-0.5 * ((np.sqrt(x * x + y * y) - 1) / 0.01) ** 2)


def compute_gaussian(X: np.ndarray) -> np.ndarray:
    return np.exp(-0.5 * np.einsum("ij,ij->i", X - 1, X - 1) / 1.5**2)


def sample_under_flat_envelope(pdf: Callable, d: int, n: int) -> float:
    """Draw n points, given the exact maximum of 1, and return the acceptance rate."""
    rng, batches, count = np.random.default_rng(0), [], 0
    while count < n:
        X = rng.uniform(-10, 10, (BATCH_SIZE, d))
        batches.append(X[rng.random(BATCH_SIZE) < pdf(X)])
        count += len(batches[-1])
    return count / (BATCH_SIZE * len(batches))


def sample_with_svmeda(pdf: Callable, d: int, n: int) -> float:
    sampler = RejectionSampler(pdf, [(-10, 10)] * d, vectorized=True)
    sampler.sample(n, seed=0)
    return sampler.acceptance_rate


def measure_row(pdf: Callable, d: int, n: int) -> list:
    return [
        f"{pdf.__name__.removeprefix('compute_')}, {d}-D",
        f"{n:,}",
        f"{sample_with_svmeda(pdf, d, n):.0%}",
        f"1 in {1 / sample_under_flat_envelope(pdf, d, 1000):,.0f}",
        *compare_times(
            lambda: sample_with_svmeda(pdf, d, n), lambda: sample_under_flat_envelope(pdf, d, n)
        ),
    ]


if __name__ == "__main__":
    cases = (compute_bimodal, 2), (compute_ring, 2), (compute_gaussian, 5)
    rows = (measure_row(*case, n) for case in cases for n in (1000, 5000))
    print_table(["density", "draws", "accepted", "flat accepts", "time", "faster"], rows)
