"""The speed of the automatic fit and its queries, and how its time and memory grow."""

import tracemalloc
from collections.abc import Iterator

from KDEpy import FFTKDE
from scipy.stats import gaussian_kde

from density_peers import fit_mixture_by_bic
from measure import compare_times, draw_clusters, format_duration, print_table, time_call
from svmeda import SVMDensity


def time_tasks(n: int) -> Iterator[list]:
    X = draw_clusters(n, 2)
    model, kde, Q = SVMDensity().fit(X), gaussian_kde(X.T), X[:500].repeat(10, 0)
    grid = FFTKDE(bw=0.3).fit(X).evaluate(256)[0]
    for task, peer, ours, theirs in [
        ("`fit`", "BIC sweep", lambda: SVMDensity().fit(X), lambda: fit_mixture_by_bic(X)),
        ("`pdf` of 5,000 points", "scipy", lambda: model.pdf(Q), lambda: kde(Q.T)),
        ("`sample` 100,000", "scipy", lambda: model.sample(10**5), lambda: kde.resample(10**5)),
        (
            "`fit`, `pdf` on a 256² grid",
            "KDEpy's FFT, bandwidth given",
            lambda: SVMDensity().fit(X).pdf(grid),
            lambda: FFTKDE(bw=0.3).fit(X).evaluate(256),
        ),
    ]:
        yield [f"{n:,}", task, peer, *compare_times(ours, theirs)]


def measure_large_fit(n: int, d: int) -> list:
    X = draw_clusters(n, d)
    tracemalloc.start()
    _, seconds = time_call(lambda: SVMDensity().fit(X))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return [f"{n:,}", d, format_duration(seconds), f"{peak_bytes / 1e6:.0f} MB"]


if __name__ == "__main__":
    rows = (row for n in (1000, 30_000) for row in time_tasks(n))
    print_table(["rows", "task", "peer", "time", "faster"], rows)
    shapes = (10**5, 2), (10**6, 2), (10**4, 5), (10**4, 30)
    rows = (measure_large_fit(*shape) for shape in shapes)
    print_table(["rows", "columns", "`fit`", "peak memory"], rows)
