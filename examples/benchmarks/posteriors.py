"""Log-densities with known answers, which the benchmarks and the tests share."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import special, stats
from scipy.spatial import distance


class Target(NamedTuple):
    """A normalised log-density of rows, and a map from its draws to independent uniform numbers."""

    logpdf: Callable[[np.ndarray], np.ndarray]
    bounds: list
    to_uniform: Callable[[np.ndarray], np.ndarray]


def build_factor(d: int) -> np.ndarray:
    """Return the Cholesky factor of a chain of correlations of 0.9, with scales from 0.1 to 3."""
    lags = abs(np.arange(d) - np.arange(d)[:, None])
    return np.geomspace(0.1, 3, d)[:, None] * np.linalg.cholesky(0.9**lags)


def build_correlated(margin: object, d: int) -> Target:
    """Independent coordinates, mixed by `build_factor` and moved off the centre."""
    whitening = np.linalg.inv(build_factor(d)).T
    log_det = np.linalg.slogdet(whitening)[1]
    return Target(
        lambda X: margin.logpdf((X - 7) @ whitening).sum(-1) + log_det,
        [(-200, 300)] * d,
        lambda X: margin.cdf((X - 7) @ whitening),
    )


def build_banana(d: int) -> Target:
    def standardize(X: np.ndarray) -> np.ndarray:
        return np.concatenate([X[..., :1] / 2, X[..., 1:2] - X[..., :1] ** 2 / 4, X[..., 2:]], -1)

    return Target(
        lambda X: stats.norm.logpdf(standardize(X)).sum(-1) - np.log(2),
        [(-100, 100)] * d,
        lambda X: special.ndtr(standardize(X)),
    )


def build_student(d: int, dof: float = 5) -> Target:
    truth = stats.multivariate_t(np.ones(d), df=dof)
    return Target(
        truth.logpdf,
        [(-1000, 1000)] * d,
        lambda X: np.column_stack(
            [stats.f(d, dof).cdf(((X - 1) ** 2).mean(1)), stats.t(dof).cdf(X[:, 0] - 1)]
        ),
    )


def build_bimodal(d: int) -> Target:
    """Weights of 0.3 and 0.7, with standard deviations of 1 and 0.8."""

    def logpdf(X: np.ndarray) -> np.ndarray:
        left, right = stats.norm.logpdf(X, -3).sum(-1), stats.norm.logpdf(X, 5, 0.8).sum(-1)
        return np.logaddexp(left + np.log(0.3), right + np.log(0.7))

    def to_uniform(X: np.ndarray) -> np.ndarray:
        U = special.ndtr(np.where(X.sum(1, keepdims=True) < d, X + 3, (X - 5) / 0.8))
        U[:, 0] = 0.3 * special.ndtr(X[:, 0] + 3) + 0.7 * special.ndtr((X[:, 0] - 5) / 0.8)
        return U

    return Target(logpdf, [(-50, 50)] * d, to_uniform)


TARGETS = {
    "correlated, 2-D": build_correlated(stats.norm, 2),
    "correlated, 8-D": build_correlated(stats.norm, 8),
    "correlated, 16-D": build_correlated(stats.norm, 16),
    "curved, 2-D": build_banana(2),
    "curved, 8-D": build_banana(8),
    "skewed, 4-D": build_correlated(stats.gumbel_r, 4),
    "skewed, 8-D": build_correlated(stats.gumbel_r, 8),
    "heavy-tailed, 2-D": build_student(2, 3),
    "heavy-tailed, 8-D": build_student(8),
    "bimodal, 8-D": build_bimodal(8),
}


def compute_p_value(target: Target, draws: np.ndarray) -> float:
    """Apply the Kolmogorov-Smirnov test to each uniform column, with Sidak's correction."""
    U = target.to_uniform(draws)
    return 1 - (1 - min(stats.kstest(u, "uniform").pvalue for u in U.T)) ** U.shape[1]


class Mixture:
    """Two to four separate modes in a box 24 wide, whose widths differ by up to four times.

    The seed also chooses their kind: isotropic, correlated, Student, Laplace or skewed.
    """

    KINDS = "isotropic", "correlated", "Student", "Laplace", "skewed"
    MARGINS: ClassVar = {"Laplace": stats.laplace(0, 0.7), "skewed": stats.skewnorm(3, -1, 1.5)}

    def __init__(self, d: int, seed: int) -> None:
        rng = np.random.default_rng([d, seed])
        self.kind = self.KINDS[seed % len(self.KINDS)]
        self.bounds = [(-12, 12)] * d
        count = rng.integers(2, 5)
        self.weights = rng.dirichlet(np.full(count, 4))
        self.centres = rng.uniform(-8, 8, (count, d))
        while distance.pdist(self.centres).min() < 7:
            self.centres = rng.uniform(-8, 8, (count, d))
        widths = rng.uniform(0.25, 1, (count, 1, 1))
        axes = np.linalg.qr(rng.normal(size=(count, d, d)))[0]
        aspects = 1 if self.kind == "isotropic" else 1.6 ** rng.uniform(-1, 1, (count, d, 1))
        self.shapes = widths * aspects * axes

    def _compute_standard_logpdf(self, Z: np.ndarray) -> np.ndarray:
        if self.kind == "Student":
            return stats.multivariate_t(np.zeros(Z.shape[1]), df=5).logpdf(Z)
        return self.MARGINS.get(self.kind, stats.norm).logpdf(Z).sum(1)

    def logpdf(self, X: np.ndarray) -> np.ndarray:
        parts = [
            np.log(weight / abs(np.linalg.det(shape)))
            + self._compute_standard_logpdf((X - centre) @ np.linalg.inv(shape))
            for weight, centre, shape in zip(self.weights, self.centres, self.shapes, strict=True)
        ]
        return np.logaddexp.reduce(parts).reshape(len(X))

    def _draw_exact(self, n: int) -> np.ndarray:
        rng, d = np.random.default_rng(0), len(self.bounds)
        Z = self.MARGINS.get(self.kind, stats.norm).rvs(size=(n, d), random_state=rng)
        if self.kind == "Student":
            Z /= np.sqrt(rng.chisquare(5, (n, 1)) / 5)
        components = rng.choice(len(self.weights), n, p=self.weights)
        return self.centres[components] + np.einsum("ia,iab->ib", Z, self.shapes[components])

    def _compute_fractions(self, X: np.ndarray) -> np.ndarray:
        nearest = distance.cdist(X, self.centres).argmin(1)
        return np.bincount(nearest, minlength=len(self.centres)) / len(X)

    def is_correct(self, X: np.ndarray, log_integral: float) -> bool:
        """Return whether each mode's mass is within 0.025, and the log integral within 0.05."""
        exact = self._draw_exact(100_000)
        inside = abs(exact).max(1) < 12
        error = abs(self._compute_fractions(X) - self._compute_fractions(exact[inside])).max()
        return bool(error < 0.025 and abs(log_integral - np.log(inside.mean())) < 0.05)
