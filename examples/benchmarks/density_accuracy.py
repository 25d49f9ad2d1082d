"""The automatic density estimate against its peers, on known densities and on real data."""

from functools import cache, partial

import numpy as np

import suites
from density_peers import PEERS, LogDensity
from measure import print_table, run_grid
from svmeda import SVMDensity

SAMPLE_COUNT = 8  # of each density
SPLIT_COUNT = 20  # of each real data set


def fit_svmeda(X: np.ndarray) -> LogDensity:
    return SVMDensity().fit(X).logpdf


ESTIMATORS = {"svmeda": fit_svmeda, **PEERS}
SUITES = {
    "Marron-Wand": cache(suites.build_marron_wand),
    "Wand-Jones": cache(suites.build_wand_jones),
    "non-Gaussian": cache(partial(suites.build_non_gaussian, 1)),
    "non-Gaussian, separated": cache(partial(suites.build_non_gaussian, 6)),
}
SIZES = [30, 100, 1000], [200, 1000], [1000], [1000]
CASES = [(name, n) for name, sizes in zip(SUITES, SIZES, strict=True) for n in sizes]


def measure_error(name: str, case: tuple[str, int]) -> float:
    suite, n = case
    return suites.compute_mean_errors(SUITES[suite](), n, SAMPLE_COUNT, [ESTIMATORS[name]])[0]


def measure_likelihood(name: str, key: tuple[str, str]) -> float:
    return suites.compute_mean_likelihoods(key, SPLIT_COUNT, [ESTIMATORS[name]])[0]


if __name__ == "__main__":
    baseline = list(ESTIMATORS).index("scipy")
    errors = run_grid(measure_error, ESTIMATORS, CASES)
    ratios = zip(CASES, (errors / errors[baseline]).T, strict=True)
    rows = ([*case, *(f"{ratio:.3f}" for ratio in row)] for case, row in ratios)
    print_table(["suite", "n", *ESTIMATORS], rows)

    likelihoods = run_grid(measure_likelihood, ESTIMATORS, suites.REAL_DATA)
    gains = (likelihoods - likelihoods[baseline]).T
    names = [item for _, item in suites.REAL_DATA] + ["mean"]
    labelled = zip(names, [*gains, gains.mean(0)], strict=True)
    rows = ([name, *(f"{gain:+.2f}" for gain in row)] for name, row in labelled)
    print_table(["data", *ESTIMATORS], rows)
