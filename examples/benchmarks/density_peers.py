"""The density estimators that svmeda is measured against. Each maps rows to a log-density."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq
from scipy.spatial.distance import cdist, pdist
from scipy.special import logsumexp
from scipy.stats import gaussian_kde, iqr
from sklearn.mixture import GaussianMixture
lazy from KDEpy.bw_selection import improved_sheather_jones

LogDensity = Callable[[np.ndarray], np.ndarray]


def fit_scipy_kde(X: np.ndarray, factor: float | None = None) -> LogDensity:
    kde = gaussian_kde(X.T, factor)
    return lambda Q: kde.logpdf(Q.T)


def fit_product_kernel(X: np.ndarray, rule: Callable[[np.ndarray], float]) -> LogDensity:
    """A product kernel from a 1-D rule, rescaled to the rate that suits the dimension."""
    n, d = X.shape
    bandwidths = np.array([rule(column) for column in X.T]) * n ** (1 / 5 - 1 / (d + 4))
    constant = np.log(n) + np.log(bandwidths * np.sqrt(2 * np.pi)).sum()
    return lambda Q: (
        logsumexp(-0.5 * cdist(Q / bandwidths, X / bandwidths, "sqeuclidean"), 1) - constant
    )


def select_sheather_jones(x: np.ndarray) -> float:
    """The solve-the-equation rule of Sheather and Jones (1991), with the pairs binned."""
    n, scale = len(x), min(x.std(ddof=1), iqr(x) / 1.349)
    counts, edges = np.histogram(pdist(x[:, None]), 20_000)
    gaps, counts = np.append(0, (edges[1:] + edges[:-1]) / 2), np.append(n, 2 * counts)

    def estimate_roughness(width: float, hermite: list[int]) -> float:
        z = (gaps / width) ** 2
        total = (counts * np.polyval(hermite, z) * np.exp(-z / 2)).sum()
        return abs(total) / (n * (n - 1) * width ** (2 * len(hermite) - 1) * np.sqrt(2 * np.pi))

    fourth, sixth = [1, -6, 3], [1, -15, 45, -15]
    ratio = estimate_roughness(1.24 * scale * n ** (-1 / 7), fourth)
    ratio /= estimate_roughness(1.23 * scale * n ** (-1 / 9), sixth)

    def compute_residual(h: float) -> float:
        pilot = 1.357 * ratio ** (1 / 7) * h ** (5 / 7)
        return (2 * np.sqrt(np.pi) * n * estimate_roughness(pilot, fourth)) ** -0.2 - h

    return brentq(compute_residual, 1e-3 * scale, 5 * scale)


def fit_sheather_jones(X: np.ndarray) -> LogDensity:
    return fit_product_kernel(X, select_sheather_jones)


def select_isj(x: np.ndarray) -> float:
    """KDEpy's rule, given standardised data, or Sheather-Jones where it finds no root."""
    try:
        return improved_sheather_jones((x[:, None] - x.mean()) / x.std()) * x.std()
    except ValueError:
        return select_sheather_jones(x)


def fit_isj(X: np.ndarray) -> LogDensity:
    return fit_product_kernel(X, select_isj)


def fit_cross_validated(X: np.ndarray) -> LogDensity:
    """scipy's estimate, at the best of 25 bandwidths by leave-one-out likelihood."""
    squares = cdist(X, X, "mahalanobis") ** 2 + np.diag(np.full(len(X), np.inf))
    nearest = squares.min(1)

    def score_bandwidth(h: float) -> float:
        sums = np.exp(np.maximum((nearest[:, None] - squares) / (2 * h * h), -50)).sum(1)
        return np.mean(np.log(sums) - nearest / (2 * h * h)) - X.shape[1] * np.log(h)

    return fit_scipy_kde(X, max(np.geomspace(0.01, 1.5, 25), key=score_bandwidth))


def fit_mixture_by_bic(X: np.ndarray) -> LogDensity:
    """The best of 1 to 8 components, on standardised columns."""
    mean, scale = X.mean(0), X.std(0)
    Z = (X - mean) / scale
    fits = [GaussianMixture(k, random_state=0).fit(Z) for k in range(1, 9)]
    best = min(fits, key=lambda fit: fit.bic(Z))
    return lambda Q: best.score_samples((Q - mean) / scale) - np.log(scale).sum()


PEERS = {
    "scipy": fit_scipy_kde,
    "Sheather-Jones": fit_sheather_jones,
    "ISJ": fit_isj,
    "cross-validated": fit_cross_validated,
    "mixture": fit_mixture_by_bic,
}
