# /// script
# requires-python = ">=3.15"
# dependencies = ["numba>=0.68.1", "numpy>=2.5.5", "scipy>=1.18.1", "matplotlib>=3.11.2"]
# ///
"""Support vector density estimation, and the sampler and optimiser built on it.

Copy this file next to a script and import it, or run it for a study of all its steps:
data -> SVM density -> rejection sampler -> EDA -> comparison with PSO.

To learn the method, read section 1, which is the complete thesis. The rest builds on it:

    1 The thesis         5 Optimisers                         A Input validation
    2 Distributions      6 Kernel machines                    B Numerical kernels
    3 Density fitting    7 Problems, comparison, the study    C Threads and the compile cache
    4 Sampler                                                 D Serialisation

Rows are points throughout. Functions marked `_jit` are compiled by numba. They are explicit loops
over C-ordered float64 arrays, because those compile fastest, and they write into the caller's
arrays. They check no index, so each one's work space is allocated by one function beside it.
"""

import copy
import csv
import gc
import html
import inspect
import io
import math
import numbers
import os
import pickle
import re
import sys
import threading
import time
import unicodedata
import warnings
import zlib
from array import array
from bisect import bisect
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, date, timedelta
from functools import cache, cached_property, partial, reduce
from importlib import import_module
from itertools import accumulate, combinations, compress, count, islice, pairwise, product
from types import LazyImportType
from typing import Any, ClassVar, NamedTuple, NoReturn, Self, TypeVar
lazy import argparse
lazy from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

import numba
import numpy as np
from numba.extending import is_jitted
lazy import matplotlib.pyplot as plt
lazy from matplotlib.axes import Axes
lazy from matplotlib.collections import LineCollection
lazy from matplotlib.colors import LinearSegmentedColormap, to_rgba
lazy from matplotlib.dates import ConciseDateFormatter
lazy from matplotlib.figure import Figure
lazy from matplotlib.patches import Patch
lazy from numpy.typing import ArrayLike
lazy from scipy.linalg import lapack  # on small matrices it takes a fifth of numpy's time
lazy from scipy.optimize import OptimizeResult, minimize, nnls
lazy from scipy.spatial import KDTree
lazy from scipy.special import log_ndtr, ndtr, ndtri, ndtri_exp, owens_t, softmax
lazy from scipy.stats import mannwhitneyu, qmc

__version__ = "0.4.0"
__all__ = [
    "EDA",
    "PSO",
    "SVC",
    "SVR",
    "Distribution",
    "KernelBayes",
    "KernelFisher",
    "KernelMSE",
    "KernelPerceptron",
    "ParzenDensity",
    "Problem",
    "RejectionSampler",
    "Report",
    "SVMDensity",
    "compare",
    "eda",
    "kernel_matrix",
    "problem",
    "pso",
]

_Array = np.ndarray[Any, np.dtype[Any]]  # cloudpickle cannot serialise a `type` statement
_Pair = tuple[_Array, _Array]
_Seed = int | np.random.Generator | None

_DISPATCHERS: list[tuple[Any, bool]] = []  # appendix C gives each a disk cache


def _jit(func: Callable[..., Any], is_ordered: bool = False, is_inner: bool = False) -> Any:
    """Compile on first use. An inner function is called only by jitted code, and compiles faster.

    Unless `is_ordered`, sums may be reordered so that they vectorise. NaN and inf are preserved.
    """
    fastmath: Any = {"contract"} if is_ordered else {"contract", "reassoc"}
    dispatcher = numba.njit(func, fastmath=fastmath, nogil=True, error_model="numpy")
    _DISPATCHERS.append((dispatcher, is_inner))
    return dispatcher


_jit_inner = partial(_jit, is_inner=True)
_jit_ordered = partial(_jit, is_ordered=True)
_jit_inner_ordered = partial(_jit, is_ordered=True, is_inner=True)


def _warn(message: str) -> None:
    """Issue a RuntimeWarning at the first stack frame outside this file."""
    warnings.warn(message, RuntimeWarning, 2, skip_file_prefixes=(_warn.__code__.co_filename,))


# ==================================================================================================
# 1 The thesis
# ==================================================================================================
# Its four steps: estimate a density with an SVM, sample that by rejection, use both in an
# estimation-of-distribution algorithm (EDA), and compare that with particle swarm (PSO). This
# section needs nothing below it. `_ClassicEDA.run` is the top of the algorithm.

# -- Kernels, regions and the tube -----------------------------------------------------------------
# The density is a weighted sum of isotropic Gaussian kernels of width h, one on each point:
#
#   p(z) = sum_j beta_j N(z; centre_j, h^2 I)
#
# The Parzen estimate gives kernel j its point's weight u_j in the sample. The SVM changes the
# weights, so that the distribution function follows the empirical one.


def _normalize(weights: _Array) -> _Array:
    return weights / weights.sum()


def _compute_relative_kernels(Z: _Array, centres: _Array, h: float | _Array) -> _Array:
    """Return Gaussian kernel values, shape (n, m), with each row scaled to a maximum of 1."""
    distances = (centres**2).sum(1) - 2 * Z @ centres.T  # |z - centre|^2 - |z|^2
    return np.exp(-0.5 * (distances - distances.min(1, keepdims=True)) / h**2)


class _Orthants(NamedTuple):
    """The regions {z: z <= corner} of a joint distribution function."""

    corners: _Array

    @classmethod
    def from_points(cls, Z: _Array) -> _Orthants:
        return cls(Z[:: math.ceil(len(Z) / _THESIS.max_regions)])

    def compute_fractions(self, Z: _Array, weights: _Array) -> _Array:
        """Return F, the sample's weight in each region. A point on the boundary counts half."""
        margins = reduce(np.minimum, map(np.subtract.outer, self.corners.T, Z.T, strict=True))
        return np.heaviside(margins, 0.5) @ weights / weights.sum()

    def compute_masses(self, centres: _Array, h: ArrayLike) -> _Array:
        """Return A, each kernel's mass in each region: a product over the coordinates."""
        A = np.ones((len(self.corners), len(centres)))
        for corner, centre in zip(self.corners.T, centres.T, strict=True):
            A *= ndtr((corner[:, None] - centre) / h)
        return A


class _Tube:
    """The empirical probability F of each region, from n points, and the loss around it.

    A residual within `eps` has no loss, and the excess is weighted by 1 / `r`.
    """

    def __init__(self, F: _Array, n: float, epsilon: float | _Array) -> None:
        variance = (F * (1 - F) + 1 / n) / n  # of F, and never zero
        self.F = F
        self.eps = epsilon * np.sqrt(variance)
        self.r = len(F) * variance  # at C = 1


# -- The SVM and its dual solver -------------------------------------------------------------------
# This is support vector regression on F. Row 0 is the total mass: all ones, with F = 1
# and eps = r = 0.
#
#   primal   minimise  sum_j (beta_j - u_j)^2 / (2 u_j)
#                      + sum_i max(0, |F_i - (A beta)_i| - eps_i)^2 / (2 r_i)
#            over beta >= 0 that sum to 1
#   dual     minimise  D = sum_j beta_j^2 / (2 u_j) - F'alpha
#                          + sum_i (r_i alpha_i^2 / 2 + eps_i |alpha_i|)
#            with beta = u * max(0, s) and s = 1 + A'alpha
#
# At the optimum primal = 1/2 - D. The regions with alpha_i != 0 are the support vectors.

_GAP_TOLERANCE = 1e-4  # the relative duality gap at which the solver stops
_MAX_SWEEPS = 500
_MAX_NEWTON_STEPS = 6  # after each sweep


class _Dual(NamedTuple):
    """The problem, in the symbols above."""

    A: _Array
    F: _Array
    eps: _Array
    r: _Array
    u: _Array

    def compute_s(self, alpha: _Array) -> _Array:
        return 1 + alpha @ self.A

    def compute_beta(self, alpha: _Array) -> _Array:
        return self.u * np.maximum(self.compute_s(alpha), 0)

    def compute_dual(self, alpha: _Array) -> float:
        weight_term = self.compute_beta(alpha) ** 2 @ (0.5 / self.u)
        return weight_term + alpha @ (self.r * alpha / 2 - self.F) + self.eps @ abs(alpha)

    def compute_primal(self, beta: _Array) -> float:
        excess = np.maximum(abs(self.F - self.A @ beta) - self.eps, 0)[1:]
        return ((beta - self.u) ** 2 @ (1 / self.u) + excess @ (excess / self.r[1:])) / 2


@_jit
def _sweep_coordinates(
    A: _Array, F: _Array, eps: _Array, r: _Array, u: _Array, alpha: _Array, s: _Array
) -> None:
    """Coordinate descent: move each alpha in turn to the minimum of a parabola that bounds D.

    s is kept current, so that a step costs only a pass over the kernels.
    """
    for i in range(len(alpha)):
        slope = r[i] * alpha[i] - F[i]
        curvature = r[i]
        for j in range(len(u)):
            slope += A[i, j] * u[j] * (s[j] if s[j] > 0.0 else 0.0)
            curvature += A[i, j] * u[j] * A[i, j]
        unpenalized = alpha[i] - slope / curvature
        threshold = eps[i] / curvature  # inside the tube, alpha is 0
        value = math.copysign(max(abs(unpenalized) - threshold, 0.0), unpenalized)
        for j in range(len(u)):
            s[j] += (value - alpha[i]) * A[i, j]
        alpha[i] = value


def _take_newton_step(dual: _Dual, alpha: _Array) -> bool:
    """Move the non-zero alpha together, in place. Return whether another step could help.

    Neighbouring regions have nearly equal rows, so coordinate descent alone converges slowly.
    """
    rows = np.flatnonzero((alpha != 0) | (dual.eps == 0))
    part = _Dual(dual.A[rows], dual.F[rows], dual.eps[rows], dual.r[rows], dual.u)
    A, F, eps, r, u = part
    start = alpha[rows]
    beta = part.compute_beta(start)
    gradient = A @ beta - F + r * start + eps * np.sign(start)
    hessian = (A * (u * (beta > 0))) @ A.T + np.diag(r)
    hessian[0, 0] += 1e-9  # it is 0 if every beta is
    step = -np.linalg.solve(hessian, gradient)

    before = part.compute_dual(start)
    length = 1.0
    while length > 1e-10:  # halve the step until D decreases
        trial = start + length * step
        crossed = (trial * start < 0) & (eps > 0)  # D has a kink at 0
        trial[crossed] = 0
        if part.compute_dual(trial) <= before + 1e-15:
            alpha[rows] = trial
            return bool(length < 1 or crossed.any())
        length /= 2
    return False


def _solve_dual(dual: _Dual, tol: float) -> tuple[_Array, float]:
    """Return the alpha that minimises D, and the remaining relative duality gap."""
    alpha = np.zeros(len(dual.F))
    for _ in range(_MAX_SWEEPS):
        _sweep_coordinates(*dual, alpha, dual.compute_s(alpha))
        for _ in range(_MAX_NEWTON_STEPS):
            if not _take_newton_step(dual, alpha):
                break
        beta = dual.compute_beta(alpha)
        primal = dual.compute_primal(beta / beta.sum() if beta.any() else dual.u)
        gap = (primal - (0.5 - dual.compute_dual(alpha))) / (primal + 1e-13 / tol)
        if gap <= tol:
            return alpha, max(gap, 0.0)
    _warn(f"the SVM did not converge: its duality gap is {gap:.1e}; try a smaller C")
    return alpha, gap


class _SVM(NamedTuple):
    """A solved problem, with a multiplier and a residual for each region."""

    beta: _Array
    alpha: _Array
    residuals: _Array
    gap: float
    tube: _Tube
    C: float


def _solve_svm(A: _Array, u: _Array, tube: _Tube, C: float, tol: float = _GAP_TOLERANCE) -> _SVM:
    """Fit the weights of kernels with masses A to the tube. A smaller C keeps them nearer to u."""
    parzen = A @ u
    if C == 0:
        return _SVM(u, np.zeros(len(A)), parzen - tube.F, 0.0, tube, C)
    dual = _Dual(  # relative to Parzen's probabilities, the rows are better conditioned
        A=np.vstack([np.ones(len(u)), A - parzen[:, None]]),
        F=np.append(1, tube.F - parzen),
        eps=np.append(0, tube.eps),
        r=np.append(0, tube.r / C),
        u=u,
    )
    alpha, gap = _solve_dual(dual, tol)
    beta = _normalize(dual.compute_beta(alpha))
    return _SVM(beta, alpha[1:], A @ beta - tube.F, gap, tube, C)


# -- The bandwidth rule ----------------------------------------------------------------------------


class _ThesisConfig(NamedTuple):
    """Tuned on the nine functions of `problem`, with seeds that the benchmark does not use."""

    max_regions: int = 64  # more were no more accurate
    C: float = 1.0
    epsilon: float = 0.3  # the tube's half-width, in standard errors
    max_bandwidth: float = 1.1  # the first that is tried, in standard deviations
    bandwidth_ratio: float = 0.7  # of each to the previous one
    bandwidth_count: int = 11
    max_residual: float = 0.7  # of an acceptable fit, times sqrt(n)
    bound_margin: float = 1.2  # an upper bound is this multiple of the largest observed value
    base_offspring: int = 30  # a generation has base_offspring + offspring_per_variable * d points,
    offspring_per_variable: int = 3
    min_offspring: int = 50  # or at least this many
    elite_fraction: float = 0.5  # of a generation's size
    expansion: float = 3.6  # draws have at most 1 + expansion / d times the elite's variance
    max_mean_shift: float = 2.0  # in units of the mean's last step


_THESIS = _ThesisConfig()


def _prepare_joint_svm(Z: _Array, weights: _Array, n: float, C: float) -> Callable[[float], _SVM]:
    """Return a function that solves the SVM on the orthants of n points, for a bandwidth h."""
    regions = _Orthants.from_points(Z)
    tube = _Tube(regions.compute_fractions(Z, weights), n, _THESIS.epsilon)
    return lambda h: _solve_svm(regions.compute_masses(Z, h), weights, tube, C)


def _select_bandwidth(solve: Callable[[float], _SVM], n: float) -> tuple[float, _SVM]:
    """Apply Vapnik's rule: return the largest bandwidth whose SVM fits n points, and that SVM."""
    for h in _THESIS.max_bandwidth * _THESIS.bandwidth_ratio ** np.arange(_THESIS.bandwidth_count):
        svm = solve(h)
        if abs(svm.residuals).max() < _THESIS.max_residual / math.sqrt(n):
            break
    return float(h), svm


# -- Rejection -------------------------------------------------------------------------------------
# To draw from a density p, take a proposal density q that is easy to draw from, and a bound M with
# p <= M q. Accept a draw z of q if p(z) / (M q(z)) exceeds a uniform number. M comes from a search,
# which may stop at a local maximum. So it is raised to the largest ratio that any proposal shows,
# and the earlier draws are thinned as if it had always applied (empirical-supremum rejection).


class _Envelope:
    """M q. `propose(n, rng)` returns n draws of q, and p / (M q) at each."""

    log_bound = 0.0  # of M
    expected_rate = 0.5  # of acceptance
    max_ratio = math.inf  # a larger one shows that q has the wrong shape, and needs a `refit`

    def propose(self, n: int, rng: np.random.Generator) -> _Pair:
        raise NotImplementedError

    def choose_batch_size(self, n: int, accepted: int, total: int, rate: float) -> int:
        """Return how many more proposals should complete n draws, after `total` so far."""
        required = (n - accepted) / max(rate, 1 / total if total else 0)
        return int(required + 4 * math.sqrt(required) + 1)

    def refit(self, points: _Array, ratios: _Array, rng: np.random.Generator) -> _Envelope:
        raise NotImplementedError


class _Draws(NamedTuple):
    points: _Array
    acceptance_rate: float
    log_integral: float  # of p


def _draw_by_rejection(envelope: _Envelope, n: int, rng: np.random.Generator) -> _Draws:
    """Return n independent draws. The envelope is not changed."""
    batches: list[_Pair] = []  # accepted points, each with the largest bound that would accept it
    bound, rate = 1.0, envelope.expected_rate
    accepted_count, proposal_count, ratio_sum = 0, 0, 0.0
    while accepted_count < n or not batches:
        size = envelope.choose_batch_size(n, accepted_count, proposal_count, rate)
        points, ratios = envelope.propose(size, rng)
        if ratios.max() > envelope.max_ratio:
            return _draw_by_rejection(envelope.refit(points, ratios, rng), n, rng)
        if ratios.max() > bound:
            bound = ratios.max()
            batches = [(Z[limits >= bound], limits[limits >= bound]) for Z, limits in batches]
        limits = ratios / (1 - rng.random(size))
        accepted = rng.permutation(np.flatnonzero(limits >= bound))
        batches.append((points.take(accepted, 0), limits[accepted]))
        accepted_count = sum(len(Z) for Z, _ in batches)
        proposal_count, ratio_sum = proposal_count + size, ratio_sum + ratios.sum()
        rate = ratio_sum / (bound * proposal_count)
    log_integral = envelope.log_bound + math.log(ratio_sum / proposal_count or math.nan)
    return _Draws(np.concatenate([Z for Z, _ in batches])[:n], float(rate), log_integral)


# -- The EDA ---------------------------------------------------------------------------------------
# Both optimisers work in the unit cube, which stands for the user's bounds. Each loop is a
# generator: `outputs = yield points` has the points evaluated, and column 0 of `outputs` is the
# objective. A loop keeps its state in attributes, so that a new generator resumes it.

_Result = TypeVar("_Result")
_Strategy = Generator[_Array, _Array, _Result]


class _Frame(NamedTuple):
    """Whitened coordinates z, with x = centre + factor z. `inverse` is that of `factor`."""

    centre: _Array
    factor: _Array
    inverse: _Array

    @classmethod
    def from_covariance(cls, centre: _Array, covariance: _Array) -> _Frame:
        covariance.ravel()[:: len(centre) + 1] += 1e-12 * covariance.diagonal() + 1e-32  # a ridge
        factor, _ = lapack.dpotrf(covariance, lower=1)
        return cls(centre, factor, lapack.dtrtri(factor, lower=1)[0])

    def whiten(self, X: _Array) -> _Array:
        return (X - self.centre).dot(self.inverse.T)

    def restore(self, Z: _Array) -> _Array:
        return self.centre + Z.dot(self.factor.T)

    def blend(self, centre: _Array, scatter: _Array, rate: float) -> _Frame:
        """Return a running covariance: `rate` of `scatter`, plus this one rescaled to its size."""
        size = np.vdot(self.inverse.dot(scatter), self.inverse) / len(centre)
        previous = self.factor.dot(self.factor.T)
        return _Frame.from_covariance(centre, (1 - rate) * size * previous + rate * scatter)


def _compute_expansion(d: int) -> float:
    """Return the variance of the draws over that of the elite."""
    return 1 + _THESIS.expansion / d


class _GaussianModel:
    """One Gaussian, as in EMNA. Its variance is `expansion` times the elite's."""

    def __init__(self, d: int) -> None:
        self.frame = _Frame(np.zeros(d), np.eye(d), np.eye(d))
        self.expansion = _compute_expansion(d)

    def fit(self, elite: _Array, weights: _Array, rng: np.random.Generator) -> None:
        n, d = elite.shape
        mean = weights @ elite
        scatter = (elite - mean).T * weights @ (elite - mean)
        self.frame = self.frame.blend(mean, scatter, rate=min(1, n / d**2))

    def sample(self, n: int, rng: np.random.Generator) -> _Array:
        Z = rng.standard_normal((n, len(self.frame.centre)))
        return self.frame.restore(math.sqrt(self.expansion) * Z)


class _SVMModel(_GaussianModel, _Envelope):
    """The SVM density of the whitened elite, which it samples by rejection. C = 0 is Parzen's."""

    def __init__(self, d: int, C: float) -> None:
        super().__init__(d)
        self.C = C

    def fit(self, elite: _Array, weights: _Array, rng: np.random.Generator) -> None:
        super().fit(elite, weights, rng)
        Z, n = self.frame.whiten(elite), 1 / (weights @ weights)  # n is the effective sample size
        self.h, svm = _select_bandwidth(_prepare_joint_svm(Z, weights, n, self.C), n)
        self.centres, self.u, self.beta = Z, weights, svm.beta
        self.bound = _THESIS.bound_margin * self.compute_ratios(Z).max()
        # Kernels add h^2 to the elite's unit variance, so draws are scaled down to `expansion`.
        self.scale = math.sqrt(min(1, self.expansion / (1 + self.h**2)))

    def sample(self, n: int, rng: np.random.Generator) -> _Array:
        return self.frame.restore(self.scale * _draw_by_rejection(self, n, rng).points)

    def propose(self, n: int, rng: np.random.Generator) -> _Pair:
        """Draw from the Parzen estimate, which is close to the SVM's in any dimension."""
        Z = self.centres[rng.choice(len(self.u), n, p=self.u)]
        Z += self.h * rng.standard_normal(Z.shape)
        return Z, self.compute_ratios(Z) / self.bound

    def compute_ratios(self, Z: _Array) -> _Array:
        """Return the SVM density over the Parzen density at each row of Z."""
        K = _compute_relative_kernels(Z, self.centres, self.h)
        return K @ self.beta / (K @ self.u)


def _reflect_into_cube(points: _Array) -> _Array:
    """Mirror coordinates in the bounds. In high dimensions nearly every draw has one outside."""
    return abs(points - 2 * np.rint(0.5 * points))


def _compute_rank_weights(size: int, power: float = 1.0) -> _Array:
    """Return weights that decrease with the logarithm of the rank, as in CMA-ES."""
    return _normalize(np.log((size + 0.5) / np.arange(1, size + 1)) ** power)


def _select_by_truncation(size: int, values: _Array, rng: np.random.Generator) -> _Array:
    """Return the indices of the lowest values."""
    return values.argsort(kind="stable")[:size]


class _ClassicEDA:
    """The thesis's EDA, with generations of `shape` (points, variables).

    `model` has the methods of `_GaussianModel`. `select(values, rng)` returns the elite's indices.
    """

    shift_mask: Any = 1.0  # a subclass excludes some variables from the mean shift

    def __init__(self, shape: tuple[int, int], model: Any, select: Any, rng: np.random.Generator):
        self.model, self.select, self.rng = model, select, rng
        self.points = rng.random(shape)  # the first generation is uniform
        self.elite, self.elite_outputs = self.points[:0], list[_Array]()
        self.mean: _Array | None = None  # of the previous elite

    def run(self) -> _Strategy[None]:
        while True:
            outputs = yield self.points
            self.select_elite(outputs)
            weights = _compute_rank_weights(len(self.elite))
            self.model.fit(self.elite, weights, self.rng)
            draws = self.model.sample(len(self.points), self.rng)
            self.points = _reflect_into_cube(self.shift_draws(draws, weights @ self.elite))

    def select_elite(self, outputs: _Array) -> None:
        """Select from the generation and the previous elite, and sort the best first."""
        points = np.vstack([self.points, self.elite])
        outputs = np.vstack([outputs, *self.elite_outputs])
        values = self.compute_merits(outputs)
        selected = self.select(values, self.rng)
        selected = selected[values[selected].argsort(kind="stable")]
        self.elite, self.elite_outputs = points[selected], [outputs[selected]]

    def compute_merits(self, outputs: _Array) -> _Array:
        """Return the values to rank by. A subclass adds penalties for constraints."""
        return outputs[:, 0]

    def shift_draws(self, draws: _Array, mean: _Array) -> _Array:
        """Extend the mean's last step (anticipated mean shift), so that a slope cannot stall it."""
        step = 0 if self.mean is None else (mean - self.mean) * self.shift_mask
        self.mean = mean
        return draws + step * self.rng.uniform(0, _THESIS.max_mean_shift, (len(draws), 1))


# -- Particle swarm --------------------------------------------------------------------------------

_RESTITUTION = 0.5  # the fraction of its velocity with which a particle leaves a bound


class _SwarmSettings(NamedTuple):
    inertia: tuple[float, float]  # at the start and the end of the budget
    cognitive: float
    social: float
    max_speed: float
    is_ring: bool


class _Swarm:
    """Standard PSO. Each particle has a position, a velocity and its best position so far."""

    def __init__(self, shape: tuple[int, int], settings: _SwarmSettings, rng: np.random.Generator):
        self.settings, self.rng = settings, rng
        self.points = rng.random(shape)
        self.velocities = (rng.random(shape) - self.points) / 2  # halfway to a uniform point
        self.elite, self.best_values = self.points.copy(), np.full(shape[0], np.inf)
        self.progress = 0.0  # the fraction of the budget that is spent, which the caller updates

    def run(self) -> _Strategy[None]:
        while True:
            outputs = yield self.points
            self.advance(outputs)

    def advance(self, outputs: _Array) -> None:
        (first, last), *coefficients = self.settings
        inertia = first + (last - first) * self.progress
        state = self.points, self.velocities, self.elite, self.best_values
        uniforms = self.rng.random((2, *self.points.shape), np.float32)
        _update_particles(*state, outputs.ravel(), uniforms, inertia, *coefficients)


@_jit
def _update_particles(
    x: _Array, v: _Array, p: _Array, best_values: _Array, values: _Array, r: _Array, *settings: Any
) -> None:
    """Move the particles at x, given their objective values and uniform random numbers r.

    v <- inertia v + cognitive r_0 (p - x) + social r_1 (g - x), and then x <- x + v,
    where p is a particle's best position so far and g is the best p in its neighbourhood.
    """
    inertia, cognitive, social, max_speed, is_ring = settings
    n, d = x.shape
    global_best = 0
    for i in range(n):
        if values[i] <= best_values[i]:
            best_values[i] = values[i]
            for k in range(d):
                p[i, k] = x[i, k]
        if best_values[i] < best_values[global_best]:
            global_best = i
    for i in range(n):
        g = i if is_ring else global_best
        for neighbour in ((i - 1) % n, (i + 1) % n):
            if best_values[neighbour] < best_values[g]:
                g = neighbour
        for k in range(d):
            speed = inertia * v[i, k] + cognitive * r[0, i, k] * (p[i, k] - x[i, k])
            speed += social * r[1, i, k] * (p[g, k] - x[i, k])
            v[i, k] = min(max(speed, -max_speed), max_speed)
            x[i, k] += v[i, k]
            if not 0.0 <= x[i, k] <= 1.0:
                x[i, k] = 1.0 if x[i, k] > 1.0 else 0.0
                v[i, k] *= -_RESTITUTION


# ==================================================================================================
# 2 Distributions
# ==================================================================================================
# A distribution is a mixture of Gaussian kernels, and a schema that relates the user's columns to
# the mixture's coordinates and discrete codes.

# -- Base classes ----------------------------------------------------------------------------------

_FORMAT_ATTRIBUTE = "_svmeda_format"  # it tells a current state from that of an unnumbered pickle


class _Serializable:
    """An object that users may pickle. Appendix D defines the state of each `_state_kind`."""

    _state_kind: str

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {_FORMAT_ATTRIBUTE: _FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if _FORMAT_ATTRIBUTE not in state:
            state = _read_state(self._state_kind, *_migrate_object(0, self._state_kind, state))
        vars(self).update(state)

    def __reduce__(self) -> tuple[Any, ...]:
        cls, state = type(self), self.__getstate__()
        if isinstance(state, dict):  # a subclass may return anything
            cached = [k for k in state if isinstance(getattr(cls, k, None), cached_property)]
            attributes = {name: state[name] for name in state if name not in cached}
            state = _PickleState(self._state_kind, attributes | {_FORMAT_ATTRIBUTE: _FORMAT})
        return _open_stored, (_FORMAT, {_KIND: cls}), state


class _NotFittedError(ValueError, AttributeError):
    """Use before `fit`. It has the same two bases as scikit-learn's error."""


class _FittedModel(_Serializable):
    """A model that knows the columns of its data once it is fitted."""

    _names: list[Any] | None
    n_features_in_: int

    @property
    def feature_names_in_(self) -> _Array:
        """The names of the fitted columns. Absent if they had none."""
        if not getattr(self, "_names", None):
            raise AttributeError("no data with named columns has been fitted")
        return np.fromiter(self._names or [], object)

    def _get_column_count(self) -> int:
        if not hasattr(self, "n_features_in_"):
            exceptions = sys.modules.get("sklearn.exceptions")  # to catch it, one must import it
            error = getattr(exceptions, "NotFittedError", _NotFittedError)
            raise error(f"this {type(self).__name__} is not fitted yet; call fit first")
        return self.n_features_in_


class _Estimator(_FittedModel):
    """The protocol of scikit-learn's `clone`, `Pipeline` and `GridSearchCV`, without its import."""

    _estimator_type: str
    _sklearn_settings: Mapping[str, Any] = {}  # the metadata requests and the output container

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Self:
        """Change constructor arguments, and return self."""
        for name, value in params.items():
            _validate_choice(name, "a parameter", self.get_params())
            setattr(self, name, value)
        return self

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        changed = (
            f"{name}={value!r}"
            for name, value in self.get_params().items()
            if repr(value) != repr(defaults[name].default)
        )
        return f"{type(self).__name__}({', '.join(changed)})"

    def __sklearn_tags__(self) -> Any:
        from sklearn import utils

        kind = self._estimator_type
        return utils.Tags(
            estimator_type=kind,
            target_tags=utils.TargetTags(required=kind != "density_estimator"),
            input_tags=utils.InputTags(allow_nan=kind == "density_estimator"),
            classifier_tags=utils.ClassifierTags() if kind == "classifier" else None,
            regressor_tags=utils.RegressorTags() if kind == "regressor" else None,
            transformer_tags=utils.TransformerTags() if hasattr(self, "transform") else None,
        )

    def __sklearn_clone__(self) -> Self:
        clone = type(self)(**copy.deepcopy(self.get_params()))
        return clone._update_sklearn_settings(**self._sklearn_settings)

    def get_metadata_routing(self) -> Any:
        """Return which methods take `sample_weight`, for scikit-learn's metadata routing."""
        from sklearn.utils.metadata_routing import MetadataRequest

        request = MetadataRequest(owner=type(self).__name__)
        for method in "fit", "score":
            if "sample_weight" in inspect.signature(getattr(self, method)).parameters:
                alias = self._sklearn_settings.get(method)
                getattr(request, method).add_request(param="sample_weight", alias=alias)
        return request

    def set_fit_request(self, *, sample_weight: bool | str | None) -> Self:
        """Set whether scikit-learn routes weights to `fit`, and return self."""
        return self._update_sklearn_settings(fit=sample_weight)

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        """Set whether scikit-learn routes weights to `score`, and return self."""
        return self._update_sklearn_settings(score=sample_weight)

    def _update_sklearn_settings(self, **settings: Any) -> Self:
        self._sklearn_settings = {**self._sklearn_settings, **settings}
        return self

    @contextmanager
    def _roll_back_on_error(self) -> Iterator[None]:
        """Restore the previous model if a fit fails or is interrupted."""
        attributes = vars(self).copy()
        try:
            yield
        except BaseException:
            self.__dict__ = attributes
            raise


# -- The mixture -----------------------------------------------------------------------------------

_KERNELS_PER_TILE = 32  # they are evaluated on one block of points at a time
_NO_CODES = np.empty((0, 0), np.intp)
_NO_ROWS = np.empty((0, 0))
_BOX_SAMPLE_BITS = 18  # 2^18 quasi-random draws give a box's probability to within 0.002
_MAX_CACHED_MARGINALS = 16
_CDF_CHUNK_SIZE = 8000  # pairs of a point and a kernel, so that they stay in the processor's cache


@_jit
def _evaluate_mixture(
    X: _Array, codes: _Array, kernels: Any, work: Any, out: _Array, log_terms: _Array
) -> None:
    """Set `out` to the log-density at each row of X and `codes`.

    If `log_terms` has a row for every kernel, it receives the logs of the separate terms instead.
    """
    log_normalizers, rates, offsets, groups, origins, factors, log_tables = kernels
    points, whitened, tile, maximum, total = work
    for start in range(0, len(X), _BLOCK_SIZE):
        n = len(X[start : start + _BLOCK_SIZE])
        for i in range(n):
            maximum[i] = _MIN_FLOAT
            total[i] = 0.0
            for k in range(X.shape[1]):
                points[k, i] = X[start + i, k]
        for j in range(len(rates)):
            if j == 0 or groups[j] != groups[j - 1]:
                _whiten_block(points, n, origins[groups[j]], factors[groups[j]], whitened)
            row = j % _KERNELS_PER_TILE
            term = log_terms[j, start:] if len(log_terms) else tile[row]
            _compute_log_gaussian(whitened, n, offsets[j], log_normalizers[j], rates[j], term)
            for k in range(codes.shape[1]):
                for i in range(n):
                    term[i] += log_tables[j, np.uintp(codes[np.uintp(start + i), k])]
            if len(log_terms) == 0 and (row == _KERNELS_PER_TILE - 1 or j == len(rates) - 1):
                _accumulate_logsumexp(tile, row + 1, n, maximum, total)
        for i in range(len(out[start : start + _BLOCK_SIZE])):
            out[start + i] = maximum[i] + math.log(total[i])


def _allocate_mixture_work(d: int) -> tuple[_Array, ...]:
    work = np.empty((2 * d + _KERNELS_PER_TILE + 3, _BLOCK_SIZE))
    return work[:d], work[d : 2 * d], work[2 * d : -2], work[-2], work[-1]


@_jit
def _invert_cdf(q: _Array, kernels: Any, work: _Array, x: _Array) -> None:
    """Refine each x to the quantile q of a 1-D mixture. `work` has the shape (4, kernel count).

    The kernels' weights and means have one row, or one for each x. Newton's method runs on the log
    of the nearer tail, which keeps its precision, and falls back on bisection.
    """
    all_weights, all_means, all_stds = kernels
    for i in range(len(q)):
        side, tail = (1.0, q[i]) if q[i] <= 0.5 else (-1.0, 1.0 - q[i])
        row = i % len(all_weights)
        m = 0
        for j in range(len(all_stds)):  # in a conditional, most weights are negligible
            work[0, m] = all_weights[row, j]
            work[1, m] = all_means[row, j]
            work[2, m] = all_stds[j]
            m += all_weights[row, j] > _ROUNDOFF * tail
        weights, means, stds, z = work[0, :m], work[1, :m], work[2, :m], work[3, :m]
        low, high = -np.inf, np.inf
        max_step = _compute_dot(weights, stds)  # until there is a bracket
        for _ in range(500):  # enough for bisection alone to reach the last digit
            point, density = x[i], 0.0
            for j in range(m):
                z[j] = side * (point - means[j]) / stds[j]
                density += weights[j] / stds[j] * _compute_exp(-0.5 * (z[j] * z[j] + _LOG_2PI))
            _apply_normal_cdf(z)
            mass = _compute_dot(weights, z)
            low, high = (point, high) if side * mass < side * tail else (low, point)
            newton = point - side * math.log(mass / tail) * mass / density
            max_step *= 3.0
            lower, upper = max(low, point - max_step), min(high, point + max_step)
            is_inside = lower <= newton <= upper
            x[i] = newton if is_inside else 0.5 * (lower + upper)
            if x[i] == point or (is_inside and abs(mass / tail - 1) < 1e-7):  # a step squares it
                break


def _compute_mixture_quantiles(q: _Array, weights: _Array, means: _Array, stds: _Array) -> _Array:
    """Return the quantiles of 1-D kernels, whose weights and means have one row or one per q."""
    weights, means = np.ascontiguousarray(weights), np.ascontiguousarray(means)
    inner = np.where((q > 0) & (q < 1), q, 0.5)
    x = np.vecdot(weights, means) + weights @ stds * ndtri(inner)

    def solve_rows(rows: slice) -> None:
        kernel_rows = rows if len(weights) > 1 else slice(1)
        kernels = weights[kernel_rows], means[kernel_rows], stds
        _invert_cdf(inner[rows], kernels, np.empty((4, len(stds))), x[rows])

    _run_in_chunks(solve_rows, len(q), 20.0 * len(stds))
    return np.where(inner == q, x, np.copysign(np.inf, q - 0.5))


@_jit_ordered  # vectorising such short sums would slow them
def _transform_normals(components: _Array, kernels: Any, X: _Array) -> None:
    """Turn each standard normal row X[i] into a draw from the kernel components[i]."""
    scales, offsets, groups, origins, factors = kernels
    for i in range(len(X)):
        j = components[i]
        for a in range(X.shape[1] - 1, -1, -1):  # from the last, which needs the entire row
            value = 0.0
            for b in range(a + 1):
                value += factors[groups[j], a, b] * (offsets[j, b] + scales[j] * X[i, b])
            X[i, a] = origins[groups[j], a] + value


@dataclass(eq=False, repr=False)
class _Mixture:
    """A weighted sum of Gaussian kernels, in groups that have the same shape.

    Kernel j is in group g = groups[j], and `groups` is sorted. With the lower triangular
    L = factors[g], its mean is origins[g] + L offsets[j] and its covariance is scales[j]^2 L L'.
    So a point is whitened once per group, and then costs O(d) per kernel. The kernel also has a
    probability tables[j, c] for each code c. The codes enumerate each discrete column's levels.
    """

    weights: _Array
    scales: _Array
    offsets: _Array
    groups: _Array
    origins: _Array
    factors: _Array
    tables: Any = None

    def __post_init__(self) -> None:
        self.tables = np.empty((len(self), 0)) if self.tables is None else self.tables
        self.offsets = np.ascontiguousarray(self.offsets)
        self.origins = np.ascontiguousarray(self.origins)
        self.factors = np.ascontiguousarray(self.factors)
        self.d = self.offsets.shape[1]
        self._marginals: dict[tuple[int, ...], _Mixture] = {}

    def __len__(self) -> int:
        return len(self.weights)

    @classmethod
    def from_isotropic(cls, weights: _Array, stds: Any, means: _Array, tables: Any = None) -> Self:
        m, d = means.shape
        identity = np.zeros(m, np.intp), np.zeros((1, d)), np.eye(d)[None]
        return cls(weights, np.zeros(m) + stds, means, *identity, tables)

    @classmethod
    def from_factors(cls, weights: _Array, means: _Array, L: _Array, tables: Any = None) -> Self:
        m = len(weights)
        return cls(weights, np.ones(m), np.zeros(means.shape), np.arange(m), means, L, tables)

    @classmethod
    def combine(cls, fractions: Iterable[float], parts: Sequence[_Mixture]) -> _Mixture:
        """Return the normalised weighted sum of several mixtures, without zero-weight kernels."""
        weights = np.concatenate([f * p.weights for f, p in zip(fractions, parts, strict=True)])
        first_groups = np.cumsum([0] + [len(part.origins) for part in parts])
        return cls(
            weights=_normalize(weights),
            scales=np.concatenate([part.scales for part in parts]),
            offsets=np.concatenate([part.offsets for part in parts]),
            groups=np.concatenate([part.groups + first_groups[i] for i, part in enumerate(parts)]),
            origins=np.concatenate([part.origins for part in parts]),
            factors=np.concatenate([part.factors for part in parts]),
            tables=np.concatenate([part.tables for part in parts]),
        ).select(weights > 0)

    def select(self, kernels: _Array) -> _Mixture:
        """Return the kernels of a mask or of sorted indices, with their weights unchanged."""
        if kernels.dtype == bool and kernels.all():
            return self
        is_used = np.bincount(self.groups[kernels], minlength=len(self.origins)) > 0
        return _Mixture(
            weights=self.weights[kernels],
            scales=self.scales[kernels],
            offsets=self.offsets[kernels],
            groups=(is_used.cumsum() - 1)[self.groups[kernels]],
            origins=self.origins[is_used],
            factors=self.factors[is_used],
            tables=self.tables[kernels],
        )

    def reweight(self, weights: _Array) -> _Mixture:
        return replace(self, weights=weights).select(weights > 0)

    def transform(self, centre: _Array, L: _Array) -> _Mixture:
        """Return the distribution of centre + L z, for a lower triangular L."""
        return replace(self, origins=centre + self.origins @ L.T, factors=L @ self.factors)

    @cached_property
    def means(self) -> _Array:
        if len(self.factors) == 1:
            return self.origins + self.offsets @ self.factors[0].T
        means = self.origins.take(self.groups, 0)
        for rows in _split_rows(len(self), 1 + self.d**2):
            means[rows] += np.matvec(self.factors[self.groups[rows]], self.offsets[rows])
        return means

    @cached_property
    def margins(self) -> _Pair:
        """Each kernel's mean and standard deviation in each coordinate, both of shape (d, m)."""
        norms = np.hypot.reduce(self.factors, 2, initial=0).T  # squares could underflow
        return self.means.T.copy(), norms.take(self.groups, 1) * self.scales

    def get_factors(self, kernels: Any) -> _Array:
        """Return the Cholesky factors of these kernels' covariances."""
        return self.factors[self.groups[kernels]] * self.scales[kernels, None, None]

    @cached_property
    def log_normalizers(self) -> _Array:
        """The log of each weighted kernel at its mean."""
        log_volumes = np.log(self.factors.diagonal(0, 1, 2)).sum(1) + 0.5 * self.d * _LOG_2PI
        with np.errstate(divide="ignore"):
            return np.log(self.weights) - self.d * np.log(self.scales) - log_volumes[self.groups]

    @cached_property
    def _kernels(self) -> tuple[_Array, ...]:
        """The argument of `_evaluate_mixture`. One more code stands for a missing level."""
        log_tables = np.zeros((len(self), self.tables.shape[1] + 1))
        with np.errstate(divide="ignore"):
            np.log(self.tables, out=log_tables[:, :-1])
        shapes = self.offsets, self.groups, self.origins, self.factors
        return self.log_normalizers, 0.5 / self.scales**2, *shapes, log_tables

    def logpdf(self, X: _Array, codes: _Array = _NO_CODES) -> _Array:
        X, codes = np.ascontiguousarray(X), np.ascontiguousarray(codes)
        kernels, out = self._kernels, np.empty(len(X))

        def fill_rows(rows: slice) -> None:
            work = _allocate_mixture_work(self.d)
            _evaluate_mixture(X[rows], codes[rows], kernels, work, out[rows], _NO_ROWS)

        _run_in_chunks(fill_rows, len(X), 0.1 * (self.offsets.size + self.factors.size) + len(self))
        return out

    def compute_log_terms(self, X: _Array, codes: _Array = _NO_CODES) -> _Array:
        """Return the log of each weighted kernel at each point, shape (m, n)."""
        X, codes = np.ascontiguousarray(X), np.ascontiguousarray(codes)
        log_terms, work = np.empty((len(self), len(X))), _allocate_mixture_work(self.d)
        _evaluate_mixture(X, codes, self._kernels, work, np.empty(0), log_terms)
        return log_terms

    @cached_property
    def _cumulative_weights(self) -> _Array:
        return np.append(0, _normalize(self.weights).cumsum())

    def draw_components(self, uniforms: _Array) -> _Array:
        return _find_bin_indices(self._cumulative_weights, uniforms)

    def draw_points(self, components: _Array, normals: _Array) -> _Array:
        """Return a draw from each of these kernels, written over the standard normal rows."""
        kernels = self.scales, self.offsets, self.groups, self.origins, self.factors
        _transform_normals(components, kernels, normals)
        return normals

    def draw_codes(self, components: _Array, uniforms: _Array, code_offsets: _Array) -> _Array:
        """Return codes from these kernels' tables. Column k's start at code_offsets[k]."""
        codes = np.empty(uniforms.shape, np.intp)
        for k, (start, stop) in enumerate(pairwise(code_offsets.tolist())):
            # Kernel j's cumulative probabilities run from j to j + 1, so one search serves all.
            cumulative = self.tables[:, start:stop].cumsum(1)
            stacked = cumulative / cumulative[:, -1:] + np.arange(len(self))[:, None]
            indices = stacked.ravel().searchsorted(components + uniforms[:, k], "right")
            codes[:, k] = np.minimum(start + indices - components * (stop - start), stop - 1)
        return codes

    def sample(self, n: int, rng: np.random.Generator) -> _Array:
        components = self.draw_components(rng.random(n))
        return self.draw_points(components, rng.standard_normal((n, self.d)))

    def draw_quasi_random(self, n: int, code_offsets: _Array) -> tuple[_Array, _Array, _Array]:
        """Return the sorted components, the points and the codes of n low-discrepancy draws."""
        U = _generate_kronecker_points(n, self.d + len(code_offsets) - 1)
        components = self.draw_components((np.arange(n) + 0.5) / n)
        Y = self.draw_points(components, ndtri(U[:, : self.d]))
        return components, Y, self.draw_codes(components, U[:, self.d :], code_offsets)

    def marginal(self, coordinates: Sequence[int]) -> _Mixture:
        """Return the mixture of some coordinates, in any order. Recent results are cached."""
        if (key := tuple(coordinates)) == tuple(range(self.d)):
            return self
        if (result := self._marginals.get(key)) is None:
            indices = np.array(key, np.intp)
            offsets, factors = self.offsets.copy(), self.factors.take(indices, 1)
            _make_triangular(factors, offsets, self.groups.searchsorted(range(len(factors) + 1)))
            offsets, factors = offsets[:, : len(key)], factors[:, :, : len(key)]
            origins = self.origins.take(indices, 1)
            result = replace(self, offsets=offsets, origins=origins, factors=factors)
            if len(self._marginals) >= _MAX_CACHED_MARGINALS or factors.size > 1e6:
                self._marginals.clear()
            self._marginals[key] = result
        return result

    def condition(
        self, given: list[int], values: _Array, codes: _Array, rest: list[int]
    ) -> tuple[_Mixture, _Array, _Array]:
        """Condition on each row of `values` and `codes`, for the coordinates `rest`.

        Return the kernels' shapes, which are the same for all rows and have their origins at 0;
        each row's origins, (n, groups, rest); and each row's normalised weights, (n, m).
        """
        g, joint = len(given), self.marginal(given + rest)
        offsets, origins, L = joint.offsets, joint.origins, joint.factors
        logs = joint.marginal(range(g)).compute_log_terms(values, codes).T
        if not np.isfinite(maximum := logs.max(1, keepdims=True)).all():
            raise ValueError("the given values are so far from the data that their density is 0")
        weights = np.exp(np.maximum(logs - maximum, -600))  # underflow is slow
        shifted = np.repeat(origins[:, g:, None], len(values), 2)
        _add_regressions(values.T.copy(), origins, L, np.empty(values.T.shape), shifted)
        shapes = offsets[:, g:], self.groups, 0 * origins[:, g:], L[:, g:, g:]
        tail = _Mixture(self.weights, self.scales, *shapes, self.tables)
        return tail, shifted.transpose(2, 0, 1), weights / weights.sum(1, keepdims=True)

    def _compute_kernel_cdfs(self, X: _Array) -> _Array:
        means, stds = self.margins
        z = X.T[:, :, None] - means[:, None]
        z /= stds[:, None]
        if self.d == 1:
            return _compute_normal_cdf(z[0])
        rho, root = self.factors[self.groups, 1].T * (self.scales / stds[1])
        return _compute_bivariate_cdf(z[0], z[1], rho, root)

    def cdf(self, X: _Array) -> _Array:
        """Return the distribution function at each row of X, in one or two dimensions."""
        out = np.empty(len(X))

        def fill_rows(rows: slice) -> None:
            for chunk in _split_rows(len(out[rows]), len(self), _CDF_CHUNK_SIZE):
                out[rows][chunk] = self._compute_kernel_cdfs(X[rows][chunk]).dot(self.weights)

        _run_in_chunks(fill_rows, len(X), len(self) * (3 if self.d < 2 else 40))
        return np.minimum(np.maximum(out, 0), 1)  # np.clip takes twice as long

    def _integrate_kernels(self, low: _Array, high: _Array, coordinates: list[int]) -> Any:
        """Return each kernel's mass between each row's ends, in one or two coordinates."""
        part, low, high = self.marginal(coordinates), low[:, coordinates], high[:, coordinates]
        corners = product((0, 1) if low.max() > -np.inf else (0,), repeat=len(coordinates))
        cdfs = ((sum(c), part._compute_kernel_cdfs(np.where(c, low, high))) for c in corners)
        return sum((-1) ** order * cdf for order, cdf in cdfs)

    def integrate_boxes(self, low: _Array, high: _Array, factors: _Array, mixed: Any) -> _Array:
        """Return the boxes' probabilities: exact if they limit at most two coordinates.

        Box i counts factors[i, j] of kernel j. With mixed[k] = (a, b), coordinate k is inside with
        probability a[i, j] whatever its value, and with probability b[j] its value decides.
        """
        is_limited = ((low < high) & (np.isfinite(low) | np.isfinite(high))).any(0)
        limited = np.flatnonzero(is_limited).tolist()
        for k in np.flatnonzero(~is_limited).tolist():  # all of its values are inside, or none is
            a, b = mixed.get(k, (0, 1))
            factors = factors * (a + b * (low[:, [k]] < high[:, [k]]))
        if len(limited) <= 2:
            terms = [
                (*mixed.get(k, (0, 1)), self._integrate_kernels(low, high, [k])) for k in limited
            ]
            masses = math.prod(a + b * p for a, b, p in terms)
            if len(limited) == 2:  # add the effect of the two coordinates' correlation
                (_, b, p), (_, c, q) = terms
                masses += b * c * (self._integrate_kernels(low, high, limited) - p * q)
            return (factors * masses) @ self.weights
        (components, Y), out = self._box_sample, np.empty(len(low))
        for i in range(len(low)):
            masses = factors[i, components]
            for k in limited:
                inside = (Y[k] > low[i, k]) & (Y[k] <= high[i, k])
                a, b = mixed.get(k, (None, None))
                masses *= inside if a is None else a[i, components] + b[components] * inside
            out[i] = masses.mean()
        return out

    @cached_property
    def _box_sample(self) -> _Pair:
        """The components of fixed Sobol draws, and those draws as columns."""
        U = qmc.Sobol(self.d + 1, seed=0).random_base2(_BOX_SAMPLE_BITS) + 2.0**-31  # never 0
        components = self.draw_components(U[:, 0])
        return components, self.draw_points(components, ndtri(U[:, 1:])).T.copy()


class _Posterior(NamedTuple):
    """Posterior draws of a clustering, in which each cluster has a normal-inverse-Wishart law."""

    clusters: _Mixture  # the weights are counts, and the factors those of the Wishart scales
    dofs: _Array  # of each cluster's predictive t distribution, which marginalising preserves
    draw_indices: _Array

    def sample(self, n: int, code_offsets: _Array, rng: np.random.Generator) -> Iterator[_Mixture]:
        """Yield n mixtures whose parameters are drawn from the posterior."""
        d, draw_count = self.clusters.d, self.draw_indices.max() + 1
        for draw in range(n):
            members = self.draw_indices == draw * draw_count // n
            state = self.clusters.select(members)
            counts = state.weights[:, None]
            bartlett = np.tril(rng.standard_normal(state.factors.shape), -1)
            roots = np.sqrt(rng.chisquare(self.dofs[members, None] + np.arange(d)))
            L = np.tril(state.factors @ np.linalg.inv(bartlett + roots[:, None] * np.eye(d)))
            errors = np.matvec(L, rng.standard_normal(state.origins.shape)) / np.sqrt(counts)
            tables = rng.gamma(counts * state.tables) + 1e-300
            for start, stop in pairwise(code_offsets):
                tables[:, start:stop] /= tables[:, start:stop].sum(1, keepdims=True)
            weights = _normalize(rng.gamma(state.weights))
            yield _Mixture.from_factors(weights, state.origins + errors, L, tables)


# -- Column transforms -----------------------------------------------------------------------------
# Each is an increasing map. `forward` returns y and the log of dy / dx, and `inverse` returns x.


@_jit_ordered
def _invert_spline(x: _Array, y: _Array, slopes: _Array, lookup: _Array, values: _Array) -> None:
    """Invert `_Spline.forward` in place. `lookup` has the knot before each of some equal steps."""
    rate = (len(lookup) - 1) / (y[-1] - y[0])
    for row in range(len(values)):
        value = values[row]
        clipped = y[-1] if value > y[-1] else value if value > y[0] else y[0]
        i = np.uintp(lookup[np.uintp((clipped - y[0]) * rate)])
        while clipped > y[np.uintp(i + 1)]:
            i = np.uintp(i + 1)
        j = np.uintp(i + 1)
        dy = 2 * (clipped - y[i])
        fraction = dy / (2 * (y[j] - y[i]) + 1e-300)  # the squared slope is linear in y
        slope = math.sqrt(slopes[i] ** 2 * (1 - fraction) + slopes[j] ** 2 * fraction)
        values[row] = x[i] + dy / (slopes[i] + slope)
        if value != clipped:
            values[row] += (value - clipped) / slope


@dataclass(frozen=True, eq=False, repr=False)
class _Spline:
    """A quadratic spline: its slope is linear between the knots, and constant beyond them."""

    x: _Array
    y: _Array
    slopes: _Array

    def forward(self, x: _Array) -> _Pair:
        clipped = x.clip(self.x[0], self.x[-1])
        i = _find_bin_indices(self.x, clipped)
        dx, start_slope = clipped - self.x.take(i), self.slopes.take(i)
        slope = start_slope + dx * (np.diff(self.slopes) / np.diff(self.x)).take(i)
        y = self.y.take(i) + dx * (start_slope + slope) / 2 + (x - clipped) * slope
        return y, np.log(slope)

    @cached_property
    def _lookup(self) -> _Array:
        return self.y[1:-1].searchsorted(np.linspace(self.y[0], self.y[-1], _LOOKUP_SIZE))

    def inverse(self, y: _Array) -> _Array:
        _invert_spline(self.x, self.y, self.slopes, self._lookup, x := y.copy())
        return x


class _BoundaryCorrection(NamedTuple):
    """A strip beside a bound where the data is uniform, and the density is made exactly so.

    Otherwise the density at the bound would depend on the mixture's far tail, which no data
    determines. Within the strip, the transform is the mixture's own quantile function.
    """

    direction: float  # 1 from a lower bound, -1 from an upper one
    bound: float
    width: float
    marginal: _Mixture  # of direction * y
    end: float  # direction * y at the inner edge
    mass: float

    def forward(self, distance: _Array) -> _Pair:
        (means, stds), density = self.marginal.margins, self.mass / self.width
        weights = self.marginal.weights[None]
        y = _compute_mixture_quantiles(density * distance, weights, means, stds[0])
        return self.direction * y, math.log(density) - self.marginal.logpdf(y[:, None])

    def inverse(self, y: _Array) -> _Array:
        distance = self.width * self.marginal.cdf(self.direction * y[:, None]) / self.mass
        return self.bound + self.direction * distance


class _Transform(NamedTuple):
    """The map from a continuous column to the mixture's coordinate.

    A bounded column is first mapped onto the real line: a uniform distribution between two bounds,
    or an exponential one of mean `scale` from one bound, goes to the standard normal. So a density
    can be positive right up to a bound. A spline may then remove the remaining skew.
    """

    low: float = -math.inf
    high: float = math.inf
    scale: float = 1.0
    inset: float = 0.0  # how far a point that is exactly on a bound is moved inside
    spline: _Spline | None = None
    corrections: Sequence[_BoundaryCorrection] = ()

    @property
    def bound_count(self) -> int:
        return math.isfinite(self.low) + math.isfinite(self.high)

    def forward(self, x: _Array, is_inset: bool = True) -> _Pair:
        """Unless `is_inset`, a bound and all beyond it map to infinity, and the log is invalid."""
        inset = self.inset * is_inset

        def clamp(distance: _Array) -> _Array:  # wide kernels would make a pole at the bound
            return np.where(distance > 0, np.maximum(distance, inset / 100), inset)

        y, logs = x, np.zeros(len(x))
        if not (self.bound_count or self.spline):
            return y, logs
        if self.bound_count:
            above, below = x - max(self.low, _MIN_FLOAT), min(self.high, -_MIN_FLOAT) - x
            is_lower = above < below if self.bound_count == 2 else self.low > -math.inf
            u = clamp(np.where(is_lower, above, below)) / self.scale
            z = ndtri(u) if self.bound_count == 2 else -ndtri_exp(-u)
            y = np.where(is_lower, z, -z)
            if is_inset:
                logs += 0.5 * (z * z + _LOG_2PI) - (u if self.bound_count == 1 else 0)
                logs = np.where(z < 1e4, logs, -np.log(z.clip(1))) - math.log(self.scale)
        if self.spline:
            y, spline_logs = self.spline.forward(y)
            logs += spline_logs
        for strip in self.corrections:
            distance = clamp(strip.direction * (x - strip.bound))
            if (inside := (distance > 0) & (distance < strip.width)).any():
                y[inside], logs[inside] = strip.forward(distance[inside])
        return y, np.where((x < self.low) | (x > self.high), -np.inf, logs)

    def inverse(self, y: _Array) -> _Array:
        x = z = self.spline.inverse(y) if self.spline else y
        if self.bound_count == 2:
            tail = self.scale * _compute_normal_cdf(-abs(z))
            x = np.where(z < 0, self.low + tail, self.high - tail)
        elif self.bound_count:
            sign, bound = (1, self.low) if self.low > -math.inf else (-1, self.high)
            x = np.log(_compute_normal_cdf(-sign * z) + 1e-300)
            if len(far := np.flatnonzero(abs(z) > 3.7)):  # where that loses digits or underflows
                x[far] = log_ndtr(-sign * z[far])
            x = bound - sign * self.scale * x
        for strip in self.corrections:
            if (inside := strip.direction * y < strip.end).any():
                x[inside] = strip.inverse(y[inside])
        return x


# -- Column types ----------------------------------------------------------------------------------
# Internally a row is all numbers: a label is its index, and a date or duration is in seconds.

_LEVEL_RTOL = 1e-7  # values this close differ only by rounding, as between float32 and float64
_GRID_TOLERANCE = 1e-3  # in steps


class _TimeFormat(NamedTuple):
    """The type of a date or duration column. Dates are modelled in their zone's wall-clock time."""

    dtype: str  # numpy's, such as "datetime64[us]"
    zone: Any = None

    def parse(self, values: Any, subject: str) -> _Array:
        """Return the seconds of an array or a list, with NaN for a missing value."""
        is_date = self.dtype.startswith("datetime")
        kinds = (str, date, np.datetime64) if is_date else (timedelta, np.timedelta64)
        for value in values if isinstance(values, list) else values[:1]:
            is_aware = getattr(value, "tzinfo", None) is not None
            if not isinstance(value, (*kinds, type(None))) or (is_aware and self.zone is None):
                expected = "dates" + " without a time zone" * is_aware if is_date else "durations"
                raise ValueError(f"{subject} takes {expected}, not {value!r}")
        if self.zone is not None and isinstance(values, list):
            values = [
                x.astimezone(self.zone).replace(tzinfo=None) if getattr(x, "tzinfo", None) else x
                for x in values
            ]
        if isinstance(values, list):
            values = np.array(values, "datetime64[us]" if is_date else "timedelta64[us]")
        microseconds = values.astype(values.dtype.char + "8[us]")
        return np.where(np.isnat(values), np.nan, microseconds.view(np.int64) / 1e6)

    def to_array(self, seconds: _Array) -> _Array:
        """Return wall-clock values at this resolution, limited to the range that it can hold."""
        unit = np.ones((), self.dtype.replace("datetime", "timedelta"))
        tick = unit.astype("m8[us]").view(np.int64)
        limits = (-6.2e10, 2.5e11) if tick else (-9e9, 9e9)  # of `date`, and of nanoseconds
        microseconds = np.rint(seconds.clip(*limits) * 1e6).astype(np.int64) + tick // 2
        return microseconds.view(np.dtype(self.dtype).char + "8[us]").astype(self.dtype)

    def to_objects(self, seconds: _Array) -> list[Any]:
        values = self.to_array(seconds)
        objects = values.astype(self.dtype.replace("[ns]", "[us]")).tolist()
        if self.zone is None:
            return objects
        return [x.replace(tzinfo=self.zone).astimezone(UTC).astimezone(self.zone) for x in objects]


@dataclass(frozen=True, eq=False, repr=False)
class _BaseColumn:
    """What all column types have: a data type, and the levels that have a probability mass."""

    dtype: str = "float64"  # as in pandas, with "ordered" for an ordered categorical type
    time_format: _TimeFormat | None = None
    levels: _Array = field(default_factory=lambda: np.empty(0))

    is_continuous: ClassVar[bool]  # whether other values occur. They then have one last code
    step = 0.0  # of its grid, if it has one

    @property
    def is_date(self) -> bool:
        return bool(self.time_format and self.time_format.dtype.startswith("datetime"))

    @property
    def code_count(self) -> int:
        return len(self.levels) + self.is_continuous if len(self.levels) else 0

    @cached_property
    def level_gap(self) -> float:
        return np.diff(self.levels).min() if len(self.levels) > 1 else 1.0

    @cached_property
    def tolerances(self) -> _Array:
        """How far a value can be from each level and still equal it."""
        magnitudes = np.maximum(abs(self.levels), self.level_gap)
        return np.minimum(_LEVEL_RTOL * magnitudes, self.level_gap / 4)

    def find_levels(self, x: _Array, radius: Any = None) -> _Array:
        """Return the index of the level within `radius` of each value, or else len(levels)."""
        nearest = np.searchsorted((self.levels[1:] + self.levels[:-1]) / 2, x)
        radius = self.tolerances[nearest] if radius is None else radius
        return np.where(abs(x - self.levels[nearest]) <= radius, nearest, len(self.levels))

    def select_levels(self, low: Any, high: Any) -> _Array:
        """Return a mask of the levels between low and high, both included."""
        return (self.levels + self.tolerances >= low) & (self.levels - self.tolerances <= high)

    def parse(self, value: Any, name: Any) -> float:
        """Return the number for one value of a query."""
        if self.time_format:
            value = self.time_format.parse([value], f"column {name!r}")[0]
        if not _is_real(value) or math.isnan(value):
            raise ValueError(f"column {name!r} takes a number, not {value!r}")
        return float(value)

    def parse_interval(self, pair: Any, name: Any) -> tuple[float, float]:
        return _parse_interval([x if x is None else self.parse(x, name) for x in pair], repr(name))

    def read(self, table: _Table, k: int) -> Any:
        """Return the numbers for the table's column k, or None if it holds numbers already."""
        if self.time_format is None:
            return None
        dtype = getattr(table.columns[k], "dtype", None)
        is_array = isinstance(dtype, np.dtype) and dtype.kind in "mM"
        values = np.asarray(table.columns[k]) if is_array else table.read_cells(k)
        return self.time_format.parse(values, table.describe_column(k))

    def format(self, x: _Array) -> _Array:
        """Return numbers as the user's values."""
        if self.time_format is None:
            return x
        if self.time_format.zone is None:
            return self.time_format.to_array(x)
        return np.fromiter(self.time_format.to_objects(x), object)

    def to_cells(self, x: _Array) -> list[Any]:
        """Return numbers as Python objects of this column's data type."""
        if self.time_format:
            return self.time_format.to_objects(x)
        return self.cast(x).tolist()

    def cast(self, x: _Array) -> _Array:
        """Return `format(x)`, rounded to the data type if that is boolean or integer."""
        name = self.dtype.lower().removesuffix("[pyarrow]")
        if name.startswith(("int", "uint")):
            limits = np.iinfo(name)
            return np.rint(x).clip(limits.min, np.nextafter(limits.max + 1.0, 0)).astype(name)
        return x > 0.5 if name.startswith("bool") else self.format(x)

    def to_series(self, x: _Array) -> Any:
        import pandas as pd

        if self.dtype in _CATEGORICAL_TYPES:
            labels = self.format(self.levels).tolist()
            labels = [int(v) if isinstance(v, float) and v.is_integer() else v for v in labels]
            return pd.Categorical.from_codes(self.find_levels(x), labels, self.dtype == "ordered")
        if self.time_format is None:
            return pd.Series(self.cast(x)).astype(self.dtype)
        if (unit := np.datetime_data(self.time_format.dtype)[0]) == "D":
            return pd.Series(self.to_cells(x))
        series = pd.Series(self.format(x))
        return series.dt.as_unit(unit) if self.time_format.zone and len(x) else series


@dataclass(frozen=True, eq=False, repr=False)
class _ContinuousColumn(_BaseColumn):
    """Real values, perhaps beside a few point masses, as spending has at 0."""

    level_tolerance: float = math.inf  # less than the distance from a level to any other value
    transform: _Transform = field(default_factory=_Transform)

    is_continuous = True

    @property
    def is_transformed(self) -> bool:
        return bool(self.transform.bound_count or self.transform.spline)

    @cached_property
    def tolerances(self) -> _Array:
        return np.minimum(super().tolerances, self.level_tolerance)

    def forward(self, x: _Array) -> _Pair:
        """Return the coordinate, and the log of the factor from its density to this column's."""
        return self.transform.forward(x)

    def round(self, x: _Array) -> _Array:
        return x

    def widen(self, low: _Array, high: _Array) -> _Pair:
        """Return the interval of unrounded values that round into [low, high]."""
        return low, high

    def parse_limit(self, limit: Any, name: Any) -> tuple[tuple[float, float], _Array]:
        """Return an interval of values and a weight for each level, for a limit of a box."""
        values = _list_values(limit)
        if len(values) == 2 and not isinstance(limit, _SET_TYPES):
            interval = self.parse_interval(values, name)
            return interval, self.select_levels(*interval)
        masks = [self.select_levels(x := self.parse(value, name), x) for value in values]
        if not all(mask.any() for mask in masks):
            raise ValueError(f"column {name!r} takes a (low, high) pair, not {limit!r}")
        return _EMPTY_INTERVAL, np.any(masks, 0)


@dataclass(frozen=True, eq=False, repr=False)
class _GridColumn(_ContinuousColumn):
    """Values origin + i * step, such as integers: a continuous value, rounded to the nearest."""

    step: float = 1.0
    origin: float = 0.0
    calibration: _Pair | None = None  # values, and the logs of factors that make `pdf` exact there

    def find_levels(self, x: _Array, radius: Any = None) -> _Array:
        return super().find_levels(x, self.step / 2)

    def forward(self, x: _Array) -> _Pair:
        y, logs = super().forward(x)
        return y, logs + np.interp(x, *self.calibration) if self.calibration else logs

    def round(self, x: _Array) -> _Array:
        min_value = self.transform.low + self.step / 4  # a bound is the edge of a cell
        max_value = self.transform.high - self.step / 4
        indices = np.floor((x.clip(min_value, max_value) - self.origin) / self.step + 0.5)
        values = self.origin + self.step * indices
        if self.step % 1 == self.origin % 1 == 0:
            return values
        return values.round(8 - math.floor(math.log10(self.step)))  # 4.6, not 4.6000000000000005

    def widen(self, low: _Array, high: _Array) -> _Pair:
        first = np.ceil((low - self.origin) / self.step - _GRID_TOLERANCE)
        last = np.floor((high - self.origin) / self.step + _GRID_TOLERANCE)
        return self.origin + (first - 0.5) * self.step, self.origin + (last + 0.5) * self.step

    def parse_limit(self, limit: Any, name: Any) -> tuple[tuple[float, float], _Array]:
        values = _list_values(limit)
        return super().parse_limit(2 * values if len(values) == 1 else limit, name)


@dataclass(frozen=True, eq=False, repr=False)
class _DiscreteColumn(_BaseColumn):
    """Only the observed levels, which are numbers or else the indices of `labels`."""

    labels: list[Any] | None = None
    unseen_probability: float = 0.0  # for a count: that of an unobserved value beside a level

    is_continuous = False

    def find_levels(self, x: _Array, radius: Any = None) -> _Array:
        return super().find_levels(x, self.level_gap / 2)

    def compute_unseen_logpdf(self, x: _Array) -> _Array:
        """Return the log-probability of values that are not levels, which decays as 1 / gap^2."""
        steps = abs(x[:, None] - self.levels).min(1) / self.level_gap
        is_count = (x >= 0) & (abs(steps - np.rint(steps)) < _GRID_TOLERANCE)
        with np.errstate(divide="ignore"):
            return np.log(self.unseen_probability * is_count) - 2 * np.log(steps.clip(1))

    def parse(self, value: Any, name: Any) -> float:
        if self.labels is None:
            return super().parse(value, name)
        if value not in self.labels:
            raise ValueError(f"column {name!r} has no label {value!r}, only {self.labels}")
        return float(self.labels.index(value))

    def parse_limit(self, limit: Any, name: Any) -> tuple[tuple[float, float], _Array]:
        """A tuple of two is a range if the levels have an order, and a list of two is ambiguous."""
        values = _list_values(limit)
        points = np.array([self.parse(value, name) for value in values if value is not None])
        masks = self.select_levels(points[:, None], points[:, None])
        is_ordered = self.labels is None or self.dtype == "ordered"
        if len(values) != 2 or isinstance(limit, _SET_TYPES) or not (is_ordered or len(points) < 2):
            unseen = np.exp(self.compute_unseen_logpdf(points[~masks.any(1)])).sum()
            return _EMPTY_INTERVAL, masks.any(0) + unseen + (values == [None])
        if isinstance(limit, tuple) or masks.any(1).sum() < 2:
            return _EMPTY_INTERVAL, self.select_levels(*self.parse_interval(values, name))
        if points[0] < points[1] and self.select_levels(*points).sum() > 2:
            raise ValueError(
                f"the list {values} for column {name!r} is ambiguous: pass the tuple "
                f"{tuple(values)} for a range, or the set {{{str(values)[1:-1]}}} for two levels"
            )
        return _EMPTY_INTERVAL, masks.any(0)

    def read(self, table: _Table, k: int) -> Any:
        """A label that was never observed becomes -1."""
        if self.labels is None:
            return super().read(table, k)
        cells = table.read_cells(k)
        codes = {label: code for code, label in enumerate(self.labels)} | {None: math.nan}
        is_declared = {self.dtype, table.get_type(k)[0]} <= set(_CATEGORICAL_TYPES)
        if not is_declared and len({str(x).casefold() for x in self.labels}) == len(self.labels):
            subject = f"in {table.describe_column(k)}, the labels"
            _validate_spelling(set(cells) - codes.keys(), self.labels, subject)
        return [codes.get(cell, -1) for cell in cells]

    def format(self, x: _Array) -> _Array:
        if self.labels is None:
            return super().format(x)
        return np.fromiter(self.labels, object)[x.astype(np.intp)]


_SET_TYPES = set, frozenset, range
_EMPTY_INTERVAL = math.inf, math.inf


def _list_values(limit: Any) -> list[Any]:
    return list(limit) if isinstance(limit, (list, tuple, np.ndarray, *_SET_TYPES)) else [limit]


@dataclass(eq=False, repr=False)
class _Schema:
    """The columns. The mixture has a coordinate for each continuous one, and codes for levels."""

    columns: list[Any]
    sums: Sequence[tuple[int, _Array, float]] = ()  # column k is exactly X @ slopes + constant

    def __post_init__(self) -> None:
        columns = list(enumerate(self.columns))
        self.continuous = [k for k, column in columns if column.is_continuous]
        self.discrete = [k for k, column in columns if len(column.levels)]
        self.labelled = [k for k, column in columns if getattr(column, "labels", None)]
        self.non_numeric = [k for k, column in columns if column.time_format or k in self.labelled]
        self.gridded = [k for k, column in columns if isinstance(column, _GridColumn)]
        self.transformed = [k for k in self.continuous if self.columns[k].is_transformed]
        self.mapped = {*self.transformed, *self.gridded}
        code_counts = (self.columns[k].code_count for k in self.discrete)
        self.code_offsets = np.array([0, *accumulate(code_counts)])

    def select(self, indices: list[int]) -> _Schema:
        sums = [
            (indices.index(k), slopes[indices], constant)
            for k, slopes, constant in self.sums
            if {k, *np.flatnonzero(slopes)} <= set(indices)
        ]
        return _Schema([self.columns[k] for k in indices], sums)

    def get_codes(self, k: int) -> slice:
        position = self.discrete.index(k)
        return slice(*self.code_offsets[position : position + 2])

    def get_coordinates(self, indices: Iterable[int]) -> list[int]:
        return [self.continuous.index(k) for k in indices if self.columns[k].is_continuous]

    def encode_levels(self, X: _Array) -> tuple[_Array, _Array, _Array]:
        """Return each row's codes, a mask of its coordinates, and the log of a factor on its pdf.

        A missing or unobserved level has the code after all others. A point mass has no coordinate.
        """
        is_missing, logs = np.isnan(X), np.zeros(len(X))
        codes = np.empty((len(X), len(self.discrete)), np.intp)
        is_present = ~is_missing.take(self.continuous, 1)
        for position, k in enumerate(self.discrete):
            column = self.columns[k]
            indices = column.find_levels(X[:, k])
            is_other = indices == len(column.levels)
            if column.is_continuous:
                is_present[:, self.continuous.index(k)] &= is_other
            elif (is_unseen := is_other & ~is_missing[:, k]).any():
                logs[is_unseen] += column.compute_unseen_logpdf(X[is_unseen, k])
                is_missing[:, k] = is_other
            start, missing_code = self.code_offsets[[position, -1]]
            codes[:, position] = np.where(is_missing[:, k], missing_code, start + indices)
        return codes, is_present, logs

    def forward(self, X: _Array, is_present: _Array | None = None) -> tuple[_Array, Any]:
        """Return the coordinates of rows, and the log of the Jacobian of those that are present."""
        Y = X.copy() if len(self.continuous) == X.shape[1] else X.take(self.continuous, 1)
        logs: Any = 0.0
        if is_present is not None:
            Y[~is_present] = 0.0
        for k in self.mapped:
            c = self.continuous.index(k)
            if np.any(rows := True if is_present is None else is_present[:, c]):
                Y[:, c], column_logs = self.columns[k].forward(Y[:, c])
                logs += np.where(rows, column_logs, 0)
        return Y, logs

    def forward_ends(self, X: _Array, side: int) -> _Array:
        """Return the coordinates of the boxes' lower ends, or for side 1 their upper ends."""
        Y = X.take(self.continuous, 1)
        for k in self.mapped:
            column, y = self.columns[k], Y[:, self.continuous.index(k)]
            if not (side == 0 and y.max(initial=-np.inf) == -np.inf):
                y[:] = column.transform.forward(column.widen(y, y)[side], is_inset=False)[0]
        return Y

    def inverse(self, Y: _Array) -> _Array:
        """Invert the transforms of the coordinates Y, in place."""
        for k in self.transformed:
            y = Y[:, self.continuous.index(k)]
            y[:] = self.columns[k].transform.inverse(y)
        return Y

    def decode(
        self, Y: _Array, codes: _Array, known: Any = None, is_rounded: bool = True
    ) -> _Array:
        """Return rows from coordinates, which are overwritten, and codes. `known` values remain."""
        X = self.inverse(Y)
        if len(self.continuous) < len(self.columns):
            X = np.zeros((len(Y), len(self.columns)))
            X[:, self.continuous] = Y
        for k in self.gridded if is_rounded else ():
            X[:, k] = self.columns[k].round(X[:, k])
        for position, k in enumerate(self.discrete):
            levels = self.columns[k].levels
            indices = codes[:, position] - self.code_offsets[position]
            X[:, k] = np.where(indices < len(levels), levels.take(indices, mode="clip"), X[:, k])
        is_free = np.ones(X.shape, bool) if known is None and self.sums else None
        if known is not None:
            X = np.where(is_free := np.isnan(known), X, known)
        for total, slopes, constant in self.sums if is_rounded else ():
            self._restore_sum(X, is_free, total, slopes - np.eye(len(slopes))[total], constant)
        return X

    def _restore_sum(self, X: _Array, is_free: Any, total: int, a: _Array, constant: float) -> None:
        """Make X @ a + constant zero after rounding, by the total or else the other free terms."""
        terms = np.flatnonzero(a).tolist()
        terms.sort(key=lambda k: (k not in self.continuous, k in self.gridded, k != total))
        for k in terms:
            residuals = X @ a + constant
            rows = is_free[:, k] & (abs(residuals) > 1e-12 * (abs(X) @ abs(a)))
            column, x = self.columns[k], X[rows, k] - residuals[rows] / a[k]
            X[rows, k] = column.round(x) if column.is_continuous else X[rows, k]
            for level in column.levels:  # it may lie beyond the bounds of the other values
                X[rows, k] = np.where(np.isclose(x, level), level, X[rows, k])

    def format(self, X: _Array) -> _Array:
        """Return rows as the user's values: as objects, if some columns are not numeric."""
        if len(self.columns) == 1:
            return self.columns[0].format(X[:, 0])[:, None]
        cells = X.astype(object) if self.non_numeric else X
        for k in self.non_numeric:
            cells[:, k] = self.columns[k].to_cells(X[:, k])
        return cells


# -- Queries ---------------------------------------------------------------------------------------

_LEVEL_SAMPLE_SIZE = 20_000  # it places a contour to within about 0.002 of its probability
_DRAWS_PER_STREAM = 20_000  # threads share such blocks, which also stay in the processor's cache
_POSTERIOR_SAMPLE_SIZE = 200
_BAND_INFLATION = 1.3  # for the model's bias. Calibrated on the benchmarks' known densities
_NEGLIGIBLE_WEIGHT = 1e-12  # a kernel that no sample would ever show is left out of the moments


class Distribution(_FittedModel):
    """A fitted probability distribution of one or more columns.

    `marginal` and `conditional` return one, and `SVMDensity` and `ParzenDensity` are subclasses.
    Columns are given by name or position. Dates and durations are given and returned in their own
    type, and their density is per second.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(500, 2)) @ [[1, 2], [0, 1]]
    >>> distribution = SVMDensity().fit(X).conditional({0: 1.0})
    >>> distribution.mean().round(), distribution.sample(4, seed=0).shape
    (array([2.]), (4,))
    """

    _state_kind = "density"
    _mixture: _Mixture
    _schema: _Schema
    _posterior: _Posterior | None = None
    _is_flat: bool  # whether samples are a flat array
    _plot_data: _Array

    def _set_model(self, mixture: _Mixture, schema: _Schema, names: Any, data: _Array) -> Self:
        self._mixture, self._schema, self._names, self._plot_data = mixture, schema, names, data
        self.n_features_in_ = len(schema.columns)
        self._is_flat = self.n_features_in_ == 1
        return self

    def __repr__(self) -> str:
        return f"Distribution{self._describe_size()}"

    def _describe_size(self) -> str:
        is_fitted = hasattr(self, "_mixture")
        return f" [{self.n_features_in_}-D, {len(self._mixture):,} kernels]" if is_fitted else ""

    def _get_untransformed_mixture(self) -> _Mixture:
        self._get_column_count()
        if self._schema.transformed:
            raise AttributeError(
                "this density has bounded or transformed columns, so it is not a sum of Gaussians. "
                "For one that is, fit with bounds=None"
            )
        return self._mixture

    @property
    def weights_(self) -> _Array:
        """The kernels' weights, shape (m,). Absent if all columns are real and one is mapped."""
        self._get_column_count()
        is_real = not (self._schema.discrete or self._schema.gridded)
        return (self._get_untransformed_mixture() if is_real else self._mixture).weights.copy()

    @property
    def means_(self) -> _Array:
        """The kernels' means in the d continuous columns, (m, d). Absent if any is transformed."""
        return self._get_untransformed_mixture().means.copy()

    @property
    def covariances_(self) -> _Array:
        """The kernels' covariances, shape (m, d, d). Absent if a column is transformed."""
        factors = self._get_untransformed_mixture().get_factors(slice(None))
        return factors @ factors.mT

    @property
    def levels_(self) -> dict[Any, list[Any]]:
        """The values that have a probability mass, for each column that has any."""
        self._get_column_count()
        columns = ((self._get_name(k), self._schema.columns[k]) for k in self._schema.discrete)
        return {name: column.format(column.levels).tolist() for name, column in columns}

    def _get_name(self, k: int) -> Any:
        return self._names[k] if self._names else k

    def _read_columns(
        self, table: _Table, indices: Any, allow_inf: bool, allow_nan: bool
    ) -> _Array:
        """Return these columns of a table as numbers. An absent one is NaN throughout."""
        encoded: dict[int, Any] = {j: np.nan for j, k in enumerate(indices) if k is None}
        for j in self._schema.non_numeric:
            if j not in encoded:
                encoded[j] = self._schema.columns[j].read(table, indices[j])
        return table.read_floats(indices, allow_inf, allow_nan, encoded)

    def _read_rows(self, X: Any, allow_inf: bool = False, allow_nan: bool = False) -> _Array:
        table = _open_table(X, "X", d := self._get_column_count())
        return self._read_columns(table, table.find_columns(self._names, d), allow_inf, allow_nan)

    def _compute_logpdf(self, X: _Array, mixture: _Mixture | None = None) -> _Array:
        schema, mixture = self._schema, mixture or self._mixture
        if not (schema.discrete or (X.size and math.isnan(X.min()))):
            Y, log_jacobian = schema.forward(X)
            return mixture.logpdf(Y) + log_jacobian
        codes, is_present, logs = schema.encode_levels(X)
        Y, log_jacobian = schema.forward(X, is_present)
        for rows, given, _ in _group_by_pattern(is_present):
            logs[rows] += mixture.marginal(given).logpdf(Y[rows][:, given], codes[rows])
        return logs + log_jacobian

    def logpdf(self, X: ArrayLike) -> _Array:
        """Return the log of `pdf` at each row of X, shape (n,). It is exact in the far tails."""
        return self._compute_logpdf(self._read_rows(X, allow_nan=True))

    def pdf(self, X: ArrayLike) -> _Array:
        """Return the density at each row of X, shape (n,).

        With discrete columns it is the probability of the row's levels times the density of its
        other values. A number counts as the nearest level if it is within half their smallest gap.
        Any other value has probability 0, except that an unobserved count has a small one.
        A column on a grid has a smooth curve, and its density times the step is each value's
        probability. A row with missing values has the marginal density of its other values.
        """
        return np.exp(self.logpdf(X))

    def score_samples(self, X: ArrayLike) -> _Array:
        """Return `logpdf`, under scikit-learn's name."""
        return self.logpdf(X)

    def score(self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None) -> float:
        """Return the total log-likelihood of X."""
        logs = self.logpdf(X)
        weights = _read_weights(sample_weight, len(logs))
        return float(weights[weights > 0] @ logs[weights > 0])

    def confidence_interval(self, X: ArrayLike, confidence_level: float = 0.9) -> _Pair:
        """Return the lower and upper ends of a pointwise posterior interval for `pdf(X)`.

        It cannot show features that are too fine for the sample to reveal.

        >>> model = SVMDensity().fit(np.random.default_rng(0).normal(size=1000))
        >>> low, high = model.confidence_interval([1.0])
        >>> print(low[0] < 0.242 < high[0])
        True
        """
        rows = self._read_rows(X, allow_nan=True)
        low, high = self._compute_band(rows, confidence_level) * np.exp(self._compute_logpdf(rows))
        return low, high

    def _compute_band(self, X: _Array, confidence_level: float) -> _Array:
        """Return the ends of the interval at each row, as multiples of the density."""
        if not (_is_real(confidence_level) and 0 < confidence_level < 1):
            raise ValueError(f"confidence_level must be between 0 and 1, not {confidence_level!r}")
        if self._posterior is None:
            raise ValueError(
                "this density has no posterior. Only a new fit of SVMDensity with the default "
                "bandwidth, bw_adjust and constraints has one, and so do its marginals"
            )
        rng, offsets = np.random.default_rng(0), self._schema.code_offsets
        mixtures = list(self._posterior.sample(_POSTERIOR_SAMPLE_SIZE, offsets, rng))
        ends = np.empty((2, len(X)))
        for rows in _split_rows(len(X), len(mixtures)):
            logs = np.array([self._compute_logpdf(X[rows], mixture) for mixture in mixtures])
            ratios = len(logs) * softmax(np.maximum(logs, _MIN_FLOAT), 0)
            ends[:, rows] = np.quantile(ratios, 0.5 + np.array([-0.5, 0.5]) * confidence_level, 0)
        return np.array([ends[0].clip(None, 1), ends[1].clip(1)]) ** _BAND_INFLATION

    def level(self, probability: ArrayLike) -> Any:
        """Return the value of `pdf` whose contour encloses that probability."""
        self._get_column_count()
        enclosed = _read_probabilities(probability, "probability")
        densities = np.exp(self._compute_logpdf(self._draw_quasi_random(_LEVEL_SAMPLE_SIZE)))
        return np.quantile(densities, 1 - enclosed)

    def modes(self) -> _Array:
        """Return the local maxima of `pdf` as rows, the highest first. Each label has its own.

        Those with a prominence under 1%, or with under 0.5% of the probability, are left out.
        """
        self._get_column_count()
        return self._schema.format(_find_modes(self))

    def cdf(self, X: ArrayLike) -> _Array:
        """Return the probability that every column is at most that of each row, shape (n,).

        It is exact for up to two continuous columns; for more, see `probability`. Labels are in
        the order of `levels_`.
        """
        X, schema = self._read_rows(X, allow_inf=True), self._schema
        if not schema.discrete and X.shape[1] <= 2:
            return self._mixture.cdf(schema.forward_ends(X, 1))
        low = np.full(X.shape, -np.inf)
        for row, j in np.argwhere(X[:, schema.labelled] < 0)[:1]:
            name = self._get_name(schema.labelled[j])
            raise ValueError(f"X has an unknown label at row {row}, column {name!r}")
        chunks = []
        for rows in _split_rows(len(X), len(self._mixture) * X.shape[1]):
            columns = ((k, schema.columns[k]) for k in schema.discrete)
            levels = {k: column.select_levels(-np.inf, X[rows, k, None]) for k, column in columns}
            chunks.append(self._integrate_boxes(low[rows], X[rows], levels))
        return np.concatenate(chunks)

    def probability(self, box: Any) -> float:
        """Return the probability of a box.

        Give a (low, high) pair for every column, or a dict for some, such as
        ``{"age": (30, 40), "sex": "f", "island": {"Biscoe", "Dream"}}``. There a single value, a
        set or a list selects levels. A tuple of two is a range, unless the labels are unordered.
        Ends are included, and may be None.

        The result is exact (to 1e-13) if at most two continuous columns are limited. Otherwise it
        comes from 2^18 fixed quasi-random draws, and is within 0.002.
        """
        d, schema = self._get_column_count(), self._schema
        if hasattr(box, "items"):
            limits = _index_by_position(box, d, self._names) if len(box) else {}
        elif schema.non_numeric and len(box) == d:
            limits = dict(enumerate(box))
        else:
            limits = dict(enumerate(_parse_intervals(box, d)))
        ends, levels = np.array([(-np.inf, np.inf)] * d), {}
        for k, limit in limits.items():
            ends[k], levels[k] = schema.columns[k].parse_limit(limit, self._get_name(k))
        if d == 1 and not schema.discrete:  # it is twice as fast
            column = schema.columns[0]
            y, _ = column.transform.forward(np.array(column.widen(*ends[0])), is_inset=False)
            below, above = self._mixture.cdf(y[:, None]).tolist()
            return max(above - below, 0.0)
        return float(self._integrate_boxes(ends.T[:1], ends.T[1:], levels)[0])

    def _integrate_boxes(self, low: _Array, high: _Array, levels: dict[int, _Array]) -> _Array:
        """Return the probability that each column is between its ends, or at a selected level."""
        schema, mixture = self._schema, self._mixture
        factors, mixed = np.ones((len(low), len(mixture))), {}
        for k in levels.keys() & set(schema.discrete):
            table = mixture.tables[:, schema.get_codes(k)]
            masses = np.atleast_2d(levels[k]) @ table[:, : len(schema.columns[k].levels)].T
            if k in schema.continuous:
                mixed[schema.continuous.index(k)] = masses, table[:, -1]
            else:
                factors *= masses
        ends = schema.forward_ends(low, 0), schema.forward_ends(high, 1)
        return mixture.integrate_boxes(*ends, factors, mixed).clip(0, 1)

    def ppf(self, q: ArrayLike) -> _Array:
        """Return the quantiles of a 1-D density at the probabilities q, shape (n,)."""
        if self._get_column_count() > 1:
            raise ValueError("ppf needs a 1-D density; take one with marginal([column])")
        q, mixture = _read_probabilities(q, "q").ravel(), self._mixture
        x = self._compute_quantiles(0, q, mixture.weights[None], *mixture.margins)
        return self._schema.columns[0].format(x)

    def _compute_quantiles(
        self, k: int, q: _Array, weights: _Array, means: _Array, stds: _Array
    ) -> _Array:
        """Return column k's, given the kernels' weights and means: one row, or one for each q."""
        column = self._schema.columns[k]

        def invert_continuous(q: _Array, weights: _Array) -> _Array:
            y = _compute_mixture_quantiles(q, weights, means, stds[0])
            return column.round(column.transform.inverse(y))

        if not len(column.levels):
            return invert_continuous(q, weights)
        table = self._mixture.tables[:, self._schema.get_codes(k)]
        cumulative = np.cumsum(weights @ table[:, : len(column.levels)], 1)
        if not column.is_continuous:
            return column.levels.take((cumulative < q[:, None] - 1e-12).sum(1), mode="clip")

        # It is the least x at which the levels up to one, with the other values up to x, reach q.
        weights = weights * table[:, -1] + 1e-300
        mass = weights.sum(1)
        weights /= mass[:, None]
        x = invert_continuous(q / mass, weights)
        for level, level_mass in zip(column.levels, cumulative.T, strict=True):
            beyond = np.maximum(level, invert_continuous((q - level_mass) / mass, weights))
            x = np.minimum(x, np.where(q < level_mass + 1e-12, level, beyond))
        return x

    def _draw(self, n: int, rng: np.random.Generator) -> _Array:
        """Return rows as numbers. Unnumbered pickles of samplers name this method."""
        if n > _DRAWS_PER_STREAM:
            X = np.empty((n, self.n_features_in_))
            blocks = _split_rows(n, 1, _DRAWS_PER_STREAM)
            seeds = rng.integers(2**63, size=len(blocks))

            def fill_block(i: int) -> None:
                stream = np.random.Generator(np.random.SFC64(seeds[i]))
                X[blocks[i]] = self._draw(len(X[blocks[i]]), stream)

            _map_threads(fill_block, range(len(blocks)), threaded=True)
            return X
        mixture, offsets = self._mixture, self._schema.code_offsets
        components = mixture.draw_components(rng.random(n))
        Y = mixture.draw_points(components, rng.standard_normal((n, mixture.d)))
        if not (self._schema.discrete or self._schema.gridded):
            return self._schema.inverse(Y)
        codes = mixture.draw_codes(components, rng.random((n, len(offsets) - 1)), offsets)
        return self._schema.decode(Y, codes)

    def _draw_quasi_random(self, n: int) -> _Array:
        _, Y, codes = self._mixture.draw_quasi_random(n, self._schema.code_offsets)
        return self._schema.decode(Y, codes)

    def sample(self, n: int = 1, seed: _Seed = None, as_frame: bool = False) -> Any:
        """Return n independent draws, shape (n, d), or (n,) if the data was a flat array.

        With labels it is an array of objects. `as_frame` gives a pandas DataFrame with the names
        and types that were fitted, so columns of integers are rounded.
        """
        n = _validate_count(n, "n", 0, _MAX_ELEMENTS / self._get_column_count())
        X = self._draw(n, np.random.default_rng(seed))
        if as_frame:
            import pandas as pd

            series = {k: column.to_series(X[:, k]) for k, column in enumerate(self._schema.columns)}
            return pd.DataFrame(series).set_axis([self._get_name(k) for k in series], axis=1)
        X = self._schema.format(X)
        return X[:, 0] if self._is_flat else X

    def mean(self) -> _Array:
        """Return the mean of each column that does not hold labels, shape (d,)."""
        weights, means, _ = _compute_kernel_moments(self, has_covariances=False)
        schema = self._schema
        if schema.non_numeric == schema.labelled:
            return weights @ means
        indices = [k for k in range(self.n_features_in_) if k not in schema.labelled]
        return schema.select(indices).format((weights @ means)[None])[0]

    def cov(self) -> _Array:
        """Return the covariance matrix of the columns that do not hold labels, shape (d, d)."""
        weights, means, covariances = _compute_kernel_moments(self, has_covariances=True)
        centred = means - weights @ means
        return np.tensordot(weights, covariances, 1) + (weights * centred.T) @ centred

    def _select_columns(self, mixture: _Mixture, indices: list[int], data: _Array) -> Distribution:
        """Return the distribution of some columns, from a mixture of just their coordinates."""
        names = [self._names[k] for k in indices] if self._names else None
        mixture, schema = self._select_tables(mixture, indices), self._schema.select(indices)
        return Distribution()._set_model(mixture, schema, names, data[:, indices])

    def _select_tables(self, mixture: _Mixture, indices: list[int]) -> _Mixture:
        schema = self._schema
        if not schema.discrete:
            return mixture
        tables = [mixture.tables[:, schema.get_codes(k)] for k in indices if k in schema.discrete]
        return replace(mixture, tables=np.hstack([mixture.tables[:, :0], *tables]))

    def _marginalize(self, indices: list[int]) -> Distribution:
        coordinates = self._schema.get_coordinates(indices)
        result = self._select_columns(self._mixture.marginal(coordinates), indices, self._plot_data)
        if self._posterior:
            clusters = self._select_tables(self._posterior.clusters.marginal(coordinates), indices)
            result._posterior = self._posterior._replace(clusters=clusters)
        return result

    def marginal(self, columns: Any) -> Distribution:
        """Return the distribution of some columns, in the given order."""
        columns = columns if np.ndim(columns) else [columns]
        if not (indices := _find_column_indices(columns, self._get_column_count(), self._names)):
            raise ValueError("marginal needs at least one column")
        return self._marginalize(indices)

    def conditional(self, values: Mapping[Any, Any]) -> Distribution:
        """Return the distribution of the other columns, given {column: value} for some."""
        if not hasattr(values, "items"):
            raise TypeError(f"conditional takes a dict of {{column: value}}, not {values!r}")
        given = _index_by_position(values, self._get_column_count(), self._names)
        schema, row = self._schema, np.full((1, self.n_features_in_), np.nan)
        if not (rest := [k for k in range(self.n_features_in_) if k not in given]):
            raise ValueError("conditional must leave at least one column free")
        for k, value in given.items():
            column, name = schema.columns[k], self._get_name(k)
            row[0, k] = x = column.parse(value, name)
            if not (column.is_continuous or column.select_levels(x, x).any()):
                raise ValueError(f"column {name!r} has no level {value}, only {self.levels_[name]}")
        codes, is_present, _ = schema.encode_levels(row)
        Y, log_jacobian = schema.forward(row, is_present)
        if schema.mapped and np.any(log_jacobian == -np.inf):
            raise ValueError(f"{dict(values)} is outside the bounds")
        known, free = np.flatnonzero(is_present).tolist(), schema.get_coordinates(rest)
        shapes, origins, weights = self._mixture.condition(known, Y[:, known], codes, free)
        shapes.origins, shapes.weights = origins[0].copy(), weights[0]
        return self._select_columns(shapes.select(weights[0] > 1e-250), rest, self._plot_data[:0])

    def impute(self, X: Any, q: Any = 0.5, seed: _Seed = None) -> Any:
        """Return a copy of X with each missing value filled, given the rest of its row.

        NaN, None and pandas' NA are missing. So is all of a named column that X lacks, which makes
        this regression and classification too. An unobserved level stays, but is not used.

        Numbers get their conditional quantile `q`, and labels their mode. Several q, such as
        [0.05, 0.95], give a list of tables. With q=None each row is filled by one joint draw.

        >>> X = np.random.default_rng(0).normal(size=(500, 2)) @ [[1, 2], [0, 0.1]]
        >>> SVMDensity().fit(X).impute(np.array([[1, np.nan]])).round(1)
        array([[1., 2.]])
        """
        table = _open_table(X, "X", d := self._get_column_count())
        indices = table.find_columns(self._names, d, allow_absent=True)
        rows = self._read_columns(table, indices, allow_inf=False, allow_nan=True)
        if q is None:
            filled = self._impute_draws(rows, np.random.default_rng(seed))[None]
        else:
            probabilities = _read_probabilities(q, "q").ravel().clip(1e-12, 1 - 1e-12)
            filled = self._impute_quantiles(rows, probabilities)
        tables = [self._fill_table(table, indices, np.isnan(rows), each) for each in filled]
        return tables if np.ndim(q) else tables[0]

    def _condition_rows(self, X: _Array) -> Iterator[tuple[_Array, list[int], Any]]:
        """Yield rows that lack the same coordinates, those coordinates, and their `condition`."""
        tables = np.maximum(self._mixture.tables, 1e-100)  # so that no row is impossible
        mixture = replace(self._mixture, tables=tables)
        incomplete = np.flatnonzero(np.isnan(X).any(1))
        codes, is_present, _ = self._schema.encode_levels(X[incomplete])
        Y, _ = self._schema.forward(X[incomplete], is_present)
        for rows, given, rest in _group_by_pattern(is_present):
            row_size = max(len(mixture), len(mixture.origins) * len(rest))
            for part in (rows[chunk] for chunk in _split_rows(len(rows), row_size)):
                result = mixture.condition(given, Y[part][:, given], codes[part], rest)
                yield incomplete[part], rest, result

    def _impute_draws(self, X: _Array, rng: np.random.Generator) -> _Array:
        schema = self._schema
        components, Y = np.zeros(len(X), np.intp), np.zeros((len(X), len(schema.continuous)))
        for rows, rest, (shapes, origins, weights) in self._condition_rows(X):
            components[rows] = drawn = _draw_categorical(weights, rng)
            offsets = shapes.draw_points(drawn, rng.standard_normal((len(rows), len(rest))))
            centres = origins[np.arange(len(rows)), shapes.groups[drawn]]
            Y[np.ix_(rows, np.array(rest, np.intp))] = centres + offsets
        uniforms = rng.random((len(X), len(schema.discrete)))
        codes = self._mixture.draw_codes(components, uniforms, schema.code_offsets)
        return schema.decode(Y, codes, X)

    def _impute_quantiles(self, X: _Array, q: _Array) -> _Array:
        schema, tables = self._schema, np.array([X] * len(q))
        for rows, rest, (shapes, origins, weights) in self._condition_rows(X):
            offsets, stds = shapes.margins
            for k in np.flatnonzero(np.isnan(X[rows]).any(0)).tolist():
                lacking = np.flatnonzero(np.isnan(X[rows, k]))
                if k in schema.labelled:
                    probabilities = weights[lacking] @ self._mixture.tables[:, schema.get_codes(k)]
                    tables[:, rows[lacking], k] = schema.columns[k].levels[probabilities.argmax(1)]
                    continue
                c = [rest.index(c) for c in schema.get_coordinates([k])]  # empty if it is discrete
                means = origins[lacking][:, :, c].sum(2).take(shapes.groups, 1) + offsets[c].sum(0)
                for table, probability in zip(tables, q, strict=True):
                    table[rows[lacking], k] = self._compute_quantiles(
                        k, np.full(len(lacking), probability), weights[lacking], means, stds[c]
                    )
        return tables

    def _fill_table(self, table: _Table, indices: Any, is_missing: _Array, X: _Array) -> Any:
        """Return a copy of the table's source, with its missing cells taken from X."""
        replaced, added = {}, {}
        for j, (column, k) in enumerate(zip(self._schema.columns, indices, strict=True)):
            values = column.to_cells(X[is_missing[:, j], j])
            if k is None:
                added[self._get_name(j)] = values
            elif values:
                replaced[k] = _fill_column(table, k, values, column.to_cells(column.levels))
        return table.replace_columns(replaced, added)

    def plot(
        self,
        ax: Axes | None = None,
        kernels: bool = False,
        label: Any = None,
        color: Any = None,
        confidence_level: float | None = None,
        log_scale: bool = False,
    ) -> Axes | Figure:
        """Draw the density over its data, and return the Axes.

        It is a curve in 1-D, and in 2-D contours that enclose given probabilities. Levels get bars.
        Above 2-D it is a Figure: a grid of the marginals of up to the first eight columns.
        Several densities may use one Axes. Each takes the next colour unless it is given one, and
        its `label` goes in the legend. `kernels` adds the kernels of a continuous density, and
        `confidence_level` adds the 1-D band of `confidence_interval`. `log_scale` gives each
        positive column a log axis, on which the density is per decade.
        """
        options = _PlotOptions(kernels, label, color, confidence_level, log_scale)
        if (d := min(self._get_column_count(), _PLOT.max_columns)) <= 2:
            return _DensityPlot(self, _get_axes(ax), options).draw(has_legend=True)
        if ax is not None:
            raise ValueError("a grid of marginals makes its own figure; plot a marginal on an Axes")
        inches = _PLOT.panel_inches * d + 1
        figure = plt.figure(figsize=(inches, inches), layout="constrained")
        for row, column in np.argwhere(np.tri(d)).tolist():
            ax = figure.add_subplot(d, d, row * d + column + 1)
            panel = options._replace(kernels=False, label=label if row == 0 else None)
            _DensityPlot(self._marginalize(sorted({column, row})), ax, panel).draw(has_legend=False)
            ax.label_outer()
        return figure


def _find_column_indices(columns: Iterable[Any], d: int, names: list[Any] | None) -> list[int]:
    """Return the positions of columns that are given by name, by position or as a boolean mask."""
    columns, indices = list(columns), []
    if columns and all(isinstance(column, bool | np.bool_) for column in columns):
        if len(columns) != d:
            raise ValueError(f"a mask of columns must have length {d}, not {len(columns)}")
        return np.flatnonzero(columns).tolist()
    for column in columns:
        if names and column in names:
            indices.append(names.index(column))
        elif isinstance(column, int | np.integer) and -d <= column < d:
            indices.append(int(column) % d)
        else:
            raise ValueError(f"no column {column!r}; the columns are {names or [*range(d)]}")
    if len(set(indices)) < len(indices):
        raise ValueError(f"name each column only once, not {columns}")
    return indices


def _index_by_position(by_column: Any, d: int, names: list[Any] | None) -> dict[int, Any]:
    """Return a dict or Series whose keys are columns as a dict whose keys are their positions."""
    positions = _find_column_indices(by_column.keys(), d, names)
    return dict(zip(positions, dict(by_column).values(), strict=True))


def _read_probabilities(q: Any, name: str) -> _Array:
    values = _read_floats(q, name)
    if (is_invalid := (values < 0) | (values > 1)).any():
        raise ValueError(f"{name} must be between 0 and 1, not {values[is_invalid][0]}")
    return values


def _draw_categorical(probabilities: _Array, rng: np.random.Generator) -> _Array:
    """Return an index for each row of probabilities."""
    uniforms = rng.random((len(probabilities), 1))
    return (probabilities.cumsum(1)[:, :-1] < uniforms).sum(1)


def _find_run_starts(X: _Array) -> _Array:
    """Return the first index of each run of equal rows."""
    return np.flatnonzero(np.append(True, (X[1:] != X[:-1]).any(1)))


def _group_by_pattern(masks: _Array) -> Iterator[tuple[_Array, list[int], list[int]]]:
    """Yield the indices of the rows that have each mask, and its true and false positions."""
    groups = [np.arange(len(masks))] if len(masks) else []
    if (masks != masks[:1]).any():
        order = np.lexsort(masks.T)
        groups = np.split(order, _find_run_starts(masks[order])[1:])
    for rows in groups:
        mask = masks[rows[0]]
        yield rows, np.flatnonzero(mask).tolist(), np.flatnonzero(~mask).tolist()


def _fill_column(table: _Table, k: int, values: list[Any], levels: list[Any]) -> Any:
    """Return column k with `values` in its missing cells: a list if its type cannot hold them.

    A categorical type gains any category that it lacks, in the order of `levels` if that has all.
    """
    cells, (type_name, categories) = table.read_cells(k), table.get_type(k)
    if not type_name.lower().startswith("float"):
        values = [int(x) if isinstance(x, float) and x.is_integer() else x for x in values]
    if categories is not None and not set(values) <= set(categories):
        categories = list(dict.fromkeys(categories + values))
        if set(categories) <= set(levels):
            categories.sort(key=levels.index)
    remaining = iter(values)
    cells = [next(remaining) if cell is None else cell for cell in cells]
    if type_name == "float64" and isinstance(values[0], bool) and len(values) == len(cells):
        return cells  # a column of only NaN or None says nothing about its type
    if "int" not in type_name.lower() or not any(isinstance(x, float) for x in values):
        with suppress(TypeError, ValueError, OverflowError, NotImplementedError):
            return table.build_column(k, cells, categories)
    return [float(cell) if _is_real(cell) else cell for cell in cells]


def _compute_kernel_moments(model: Distribution, has_covariances: bool) -> tuple[_Array, ...]:
    """Return the kernels' weights, and their means and covariances in the non-label columns.

    A transformed coordinate is expanded in Hermite polynomials of its standard score. Those of
    degree r in two coordinates have the covariance correlation^r (Mehler's formula).
    """
    d, mixture, schema = model._get_column_count(), model._mixture, model._schema
    if schema.transformed:
        mixture = mixture.select(mixture.weights > _NEGLIGIBLE_WEIGHT)
    factors = mixture.get_factors(slice(None)) if has_covariances else np.empty((0, 0, 0))
    latent_means, latent = mixture.means, factors @ factors.mT
    if schema.transformed:
        stds = mixture.margins[1].T
        Y = latent_means + _HERMITE_NODES[:, None, None] * stds
        X = schema.inverse(Y.reshape(-1, mixture.d)).reshape(Y.shape)
        latent_means, *terms = np.tensordot(_HERMITE_MATRIX, X, 1)
        if has_covariances:
            correlations, latent = latent / stds[:, :, None] / stds[:, None, :], 0 * latent
            for term in reversed(terms):
                latent = correlations * (latent + term[:, :, None] * term[:, None, :])
    if not schema.discrete:
        return mixture.weights, latent_means, latent

    means, covariances = np.zeros((len(mixture), d)), np.zeros((len(latent), d, d))
    means[:, schema.continuous] = latent_means
    if has_covariances:
        covariances[np.ix_(range(len(latent)), schema.continuous, schema.continuous)] = latent
    for k in schema.discrete:
        levels, table = schema.columns[k].levels, mixture.tables[:, schema.get_codes(k)]
        masses, remainder = table[:, : len(levels)], table[:, -1] * (k in schema.continuous)
        mean = masses @ levels + remainder * means[:, k]
        if has_covariances:
            variance = np.vecdot(masses, (levels - mean[:, None]) ** 2)
            variance += remainder * (covariances[:, k, k] + (means[:, k] - mean) ** 2)
            covariances[:, k, :] *= remainder[:, None]
            covariances[:, :, k] *= remainder[:, None]
            covariances[:, k, k] = variance
        means[:, k] = mean
    numeric = [k for k in range(d) if k not in schema.labelled]
    return mixture.weights, means[:, numeric], covariances[:, numeric][:, :, numeric]


_HERMITE_NODES, _HERMITE_WEIGHTS = np.polynomial.hermite_e.hermegauss(40)
_HERMITE_MATRIX = (  # from a function's values at the nodes to its orthonormal Hermite series
    np.polynomial.hermite_e.hermevander(_HERMITE_NODES, 12).T
    * _normalize(_HERMITE_WEIGHTS)
    / np.sqrt([[math.factorial(degree)] for degree in range(13)])
)


# -- Modes -----------------------------------------------------------------------------------------


class _ModeConfig(NamedTuple):
    """Set by what `modes` documents, and by the precision that a plot needs."""

    start_count: int = 300  # at most, each at the mean of a kernel
    min_step: float = 1e-6  # in the kernel's standard deviations
    max_iterations: int = 400
    probe_count: int = 31  # on the line between two maxima, to find a valley
    min_prominence: float = 0.01
    min_mass: float = 0.005


_MODES = _ModeConfig()


def _find_modes(model: Distribution) -> _Array:
    """Run a compass search from the kernels, and merge the maxima that no valley separates."""
    mixture, schema = model._mixture, model._schema

    def evaluate(Y: _Array, codes: _Array) -> _Array:
        return model._compute_logpdf(schema.decode(Y.copy(), codes, is_rounded=False))

    def is_connected(i: int, j: int) -> bool:
        if (codes[i] != codes[j]).any():
            return False
        line = np.linspace(Y[i], Y[j], _MODES.probe_count)
        return evaluate(line, codes[[i] * len(line)]).min() > logs[i] - _MODES.min_prominence

    uniforms = (np.arange(_MODES.start_count) + 0.5) / _MODES.start_count
    starts, counts = np.unique(mixture.draw_components(uniforms), return_counts=True)
    tables, Y = mixture.tables[starts], mixture.means[starts]
    best_codes = [a + tables[:, a:b].argmax(1) for a, b in pairwise(schema.code_offsets)]
    codes = np.array(best_codes, np.intp).reshape(-1, len(starts)).T
    for _ in range(2 if schema.discrete else 1):
        _maximize_over_levels(evaluate, Y, codes, schema)
        _run_compass_search(evaluate, Y, codes, mixture.get_factors(starts))

    logs, masses = evaluate(Y, codes), dict[int, float]()
    for i in np.argsort(-logs, kind="stable").tolist():
        mode = next((j for j in masses if is_connected(i, j)), i)
        masses[mode] = masses.get(mode, 0) + counts[i] / _MODES.start_count
    modes = [i for i, mass in masses.items() if mass >= min(_MODES.min_mass, max(masses.values()))]
    return schema.decode(Y[modes], codes[modes])


def _run_compass_search(evaluate: Any, Y: _Array, codes: _Array, factors: _Array) -> None:
    """Maximise from each row of Y, in place, along the columns of its factor."""
    moves = np.concatenate([0 * factors[:, :, :1], factors, -factors], 2).mT
    steps = np.ones(len(Y))
    for _ in range(_MODES.max_iterations if Y.size else 0):
        if not len(rows := np.flatnonzero(steps > _MODES.min_step)):
            break
        trials = Y[rows, None] + steps[rows, None, None] * moves[rows]
        logs = evaluate(np.concatenate(trials), codes[rows].repeat(moves.shape[1], 0))
        best = logs.reshape(len(rows), -1).argmax(1)
        Y[rows] = trials[np.arange(len(rows)), best]
        steps[rows] /= np.where(best == 0, 3, 1)


def _maximize_over_levels(evaluate: Any, Y: _Array, codes: _Array, schema: _Schema) -> None:
    """Move each numeric level to a neighbour for as long as the density increases, in place."""
    for position, k in enumerate(schema.discrete):
        if k not in schema.continuous and k not in schema.labelled:
            start, stop = schema.code_offsets[position : position + 2]
            for step in np.repeat([1, -1], stop - start):
                trial = codes.copy()
                trial[:, position] = (codes[:, position] + step).clip(start, stop - 1)
                is_better = evaluate(Y, trial) > evaluate(Y, codes)
                codes[is_better] = trial[is_better]


# -- Plots -----------------------------------------------------------------------------------------


class _PlotStyle(NamedTuple):
    """Chosen by eye."""

    sample_size: int = 4000  # for the range to show, and the contours' levels
    point_counts: tuple[int, int] = (600, 100)  # along a curve, and along each side of a grid
    enclosed: tuple[float, ...] = (0.95, 0.8, 0.5, 0.2)
    tail_fractions: tuple[float, float] = (0.004, 0.1)  # outside the range, and outside its core
    max_tail: float = 2.0  # at most this many widths of the core are shown beyond it
    margin: float = 0.1  # as a fraction of the range
    max_bars: int = 30  # a grid with more values is drawn as a curve
    bar_width: float = 0.8
    max_upright_letters: int = 16  # labels on the x axis are slanted if they have more in total
    max_columns: int = 8
    panel_inches: float = 1.9
    max_rows: int = 2000  # of the data, which a density stores for its plots


_PLOT = _PlotStyle()
_TIME_UNITS = {"day": 86_400, "hour": 3600, "minute": 60, "second": 1}


class _PlotOptions(NamedTuple):
    kernels: bool
    label: Any
    color: Any
    confidence_level: float | None
    log_scale: bool


def _get_axes(ax: Axes | None) -> Axes:
    return ax or plt.subplots()[1]


def _find_plot_range(X: _Array) -> tuple[Any, Any]:
    """Return the range of each column that is worth showing, with a margin."""
    low, core_low = np.quantile(X, _PLOT.tail_fractions, 0)
    high, core_high = np.quantile(X, 1 - np.array(_PLOT.tail_fractions), 0)
    tail = _PLOT.max_tail * (core_high - core_low)  # a heavy tail would compress the core
    low, high = np.maximum(low, core_low - tail), np.minimum(high, core_high + tail)
    return low - _PLOT.margin * (high - low), high + _PLOT.margin * (high - low)


def _add_literal_legend(parent: Any, handles: Any, names: Iterable[Any], **options: Any) -> None:
    """matplotlib would omit a name that starts with _, and parse $ as a formula."""
    legend = parent.legend(handles, [""] * len(handles), **options)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)


class _PlotAxis:
    """One column on one axis. A position is the column's number divided by `unit`."""

    def __init__(self, plot: _DensityPlot, k: int, size: int) -> None:
        self.column = column = plot.model._schema.columns[k]
        self.step = column.step
        axis, names = (plot.ax.xaxis, plot.ax.yaxis)[k], plot.model._names
        label, self.unit, self.density_label = str(names[k]) if names else f"x{k}", 1, "density"
        draws = plot.select_continuous(plot.draws)
        draws = (draws if len(draws) > 1 else plot.draws)[:, k]
        is_date = column.is_date
        if column.time_format:
            span = math.inf if is_date else np.ptp(draws)
            unit = next((name for name in _TIME_UNITS if span > 3 * _TIME_UNITS[name]), "second")
            self.unit, self.density_label = _TIME_UNITS[unit], f"density per {unit}"
            label += "" if is_date else f" ({unit}s)"
        if is_date:
            axis.axis_date()
            axis.set_major_formatter(ConciseDateFormatter(axis.get_major_locator()))
        axis.set_label_text(label, parse_math=False)
        is_positive = np.mean(draws > 0) > 1 - 2 * _PLOT.tail_fractions[1] and not is_date
        self.is_log = bool(plot.options.log_scale and column.is_continuous and is_positive)
        if self.is_log:
            (plot.ax.set_xscale, plot.ax.set_yscale)[k]("log")
            self.density_label = "density per decade"
        self.values = self._cover(draws, size) if column.is_continuous else column.levels
        self.positions = self.values / self.unit
        if getattr(column, "labels", None):  # they follow any that are already on the axis
            labels = list(map(str, column.labels))
            previous = [text.get_text() for text in axis.get_ticklabels() if plot.previous_limits]
            ticks = list(dict.fromkeys(previous + labels))
            is_crowded = k == 0 and sum(map(len, ticks)) > _PLOT.max_upright_letters
            axis.set_ticks(range(len(ticks)), ticks, rotation=45 * is_crowded, parse_math=False)
            self.positions = np.array([ticks.index(label) for label in labels])
        elif len(self.values) <= _SCHEMA.max_levels and not (plot.previous_limits or is_date):
            axis.set_ticks(self.positions)

    def _cover(self, draws: _Array, size: int) -> _Array:
        """Return values that cover most of the draws, and avoid the point masses."""
        column, step = self.column, self.step
        if self.is_log:
            low, high = np.exp(_find_plot_range(np.log(draws[draws > 0])))
        else:
            low, high = _find_plot_range(draws) + np.array([-step, step])
        low = max(low, column.transform.low + step / 2, self.is_log * step or -math.inf)
        high = min(high, column.transform.high - step / 2)
        x = (np.geomspace if self.is_log else np.linspace)(low, high, size)
        return x[column.find_levels(x) == len(column.levels)] if len(column.levels) else x

    def compute_jacobian(self, x: _Array) -> Any:
        """Return the factor from a density in the column's units to one along this axis."""
        return math.log(10) * x if self.is_log else self.unit

    @property
    def bar_width(self) -> float:
        gaps = np.diff(np.sort(self.positions))
        return _PLOT.bar_width * (gaps.min() if len(gaps) else 1)


class _DensityPlot:
    """A density of one or two columns, on an Axes that may already hold others."""

    def __init__(self, model: Distribution, ax: Axes, options: _PlotOptions) -> None:
        self.model, self.ax, self.options = model, ax, options
        self.data, self.draws = model._plot_data, model._draw_quasi_random(_PLOT.sample_size)
        self.previous_limits = ax.axis() if ax.has_data() else ()
        d = model.n_features_in_
        size = _PLOT.point_counts[len(model._schema.continuous) == 2]
        self.axes = [_PlotAxis(self, k, size) for k in range(d)]
        (self.line,) = ax.plot([], [], color=options.color)  # it takes the next colour
        self.color = self.line.get_color()

    def draw(self, has_legend: bool) -> Axes:
        ax, schema, label = self.ax, self.model._schema, self.options.label
        if self.options.kernels and schema.discrete:
            raise ValueError("kernels can be drawn only if every column is continuous")
        match [column.is_continuous for column in schema.columns]:
            case [True]:
                self._draw_curve(self.axes[0])
            case [False]:
                self._draw_bars(self.axes[0])
            case [True, True]:
                self._draw_contours(has_legend and label is None and not ax.get_legend())
            case [False, False]:
                self._draw_heatmap(has_legend)
            case kinds:
                self._draw_violins(kinds.index(False))
        if label is not None:
            self.line.set(label=str(label), gid="labelled")
            artists: Any = *ax.lines, *ax.collections, *ax.containers
            labelled_lines = [line for line in ax.lines if line.get_gid() == "labelled"]
            handles = [
                a for a in artists if not str(a.get_label()).startswith("_") or a in labelled_lines
            ]
            _add_literal_legend(ax, handles, [handle.get_label() for handle in handles])
        return ax

    def select_continuous(self, X: _Array) -> _Array:
        """Return the rows in which no continuous column is missing or at a point mass."""
        return X[self.model._schema.encode_levels(X)[1].all(1)]

    def _compute_density(self, *columns: Any) -> _Array:
        """Return the density along the axes, on the broadcast columns."""
        grids = np.broadcast_arrays(*columns)
        density = np.exp(self.model._compute_logpdf(np.stack(grids, -1).reshape(-1, len(grids))))
        pairs = zip(self.axes, grids, strict=True)
        jacobians = [axis.compute_jacobian(x) for axis, x in pairs if axis.column.is_continuous]
        return density.reshape(grids[0].shape) * math.prod(jacobians)

    def _draw_bars(self, axis: _PlotAxis) -> None:
        x, column = axis.values, axis.column
        probabilities = np.exp(self.model._compute_logpdf(x[:, None]))
        if axis.step:
            probabilities *= np.where(np.isin(x, column.levels), 1, axis.step)
        if len(data := self.data[~np.isnan(self.data)]):
            frequencies = (abs(data[:, None] - x) <= _GRID_TOLERANCE * axis.step).mean(0)
            self.ax.bar(axis.positions, frequencies, axis.bar_width, color="0.85", zorder=0)
        self.ax.bar(axis.positions, probabilities, axis.bar_width / 2, color=self.color, alpha=0.7)
        if self.options.confidence_level is not None:
            band = self.model._compute_band(x[:, None], self.options.confidence_level)
            self.ax.vlines(axis.positions, *band * probabilities, color="0.2")
        self.ax.set_ylabel("probability")

    def _draw_curve(self, axis: _PlotAxis) -> None:
        ax, x, column, options = self.ax, axis.values, axis.column, self.options
        if x[-1] - x[0] < _PLOT.max_bars * axis.step and not (options.kernels or axis.is_log):
            axis.values = np.union1d(column.round(x), column.levels)
            axis.positions = axis.values / axis.unit
            return self._draw_bars(axis)
        bin_width = self._draw_histogram(axis)
        self.line.remove()
        if options.kernels:
            Y, log_jacobian = self.model._schema.forward(x[:, None])
            terms = np.exp(self.model._mixture.compute_log_terms(Y) + log_jacobian)
            ax.plot(axis.positions, (terms * axis.compute_jacobian(x)).T, "C1", linewidth=0.7)
        density = self._compute_density(x)
        (self.line,) = ax.plot(axis.positions, density, color=self.color)
        if options.confidence_level is not None:
            low, high = density * self.model._compute_band(x[:, None], options.confidence_level)
            ax.fill_between(axis.positions, low, high, color=self.color, alpha=0.25, linewidth=0)
        ax.set_ylabel(axis.density_label)
        masses = np.exp(self.model._compute_logpdf(column.levels[:, None]))
        for level, mass in zip(column.levels, masses, strict=True):
            position = (x[0] / 3 if axis.is_log and level <= 0 else level) / axis.unit
            height = mass / bin_width  # as if it were one bin of the histogram
            ax.vlines(position, 0, height, color=self.color, linewidth=4)
            text = f" {100 * mass:.2g}% at {level / axis.unit:g}".replace("1e+02", "100")
            ax.annotate(text, (position, height), (2, 0), textcoords="offset points", va="center")

    def _draw_histogram(self, axis: _PlotAxis) -> float:
        """Draw the data, with edges between its rounded values. Return the mean bin width."""
        data, (low, high) = self.select_continuous(self.data)[:, 0], axis.values[[0, -1]]
        edge_count = 3 + math.isqrt(len(data) or _PLOT.max_rows)
        edges = (np.geomspace if axis.is_log else np.linspace)(low, high, edge_count)
        if len(data) and (step := max(axis.step, _estimate_step(data))):
            origin = np.sort(data)[len(data) // 2] + step / 2
            if not axis.is_log:  # equal bins
                width = step * max(1, round((edges[1] - edges[0]) / step))
                edges = np.arange(low, high + width, width)
            snapped = np.unique(origin + step * np.floor((edges - origin) / step + _GRID_TOLERANCE))
            snapped = snapped[snapped > 0] if axis.is_log else snapped
            edges = snapped if len(snapped) > 1 else edges
        widths = np.diff(np.log10(edges) if axis.is_log else edges / axis.unit)
        if len(data):
            densities = np.histogram(data, edges)[0] / np.isfinite(self.data).sum() / widths
            self.ax.stairs(densities, edges / axis.unit, fill=True, color="0.85", zorder=0)
        return widths.mean()

    def _draw_contours(self, has_legend: bool) -> None:
        ax, (x, y) = self.ax, self.axes
        density = self._compute_density(x.values, y.values[:, None])
        colors = [to_rgba(self.color, 1 - enclosed) for enclosed in _PLOT.enclosed]
        if len(draws := self.select_continuous(self.draws)):
            levels = np.quantile(self._compute_density(*draws.T), 1 - np.array(_PLOT.enclosed))
            levels = levels.clip(1e-300) * (1 + 1e-9 * np.arange(len(levels)))  # they must increase
            maximum = 2 * max(density.max(), levels[-1])
            ax.contourf(x.positions, y.positions, density, [*levels, maximum], colors=colors)
        points = self.data / [x.unit, y.unit]
        ax.scatter(points[:, 0], points[:, 1], s=5, color="0.25", alpha=0.6, linewidths=0)
        if self.options.kernels:
            self._draw_ellipses()
        for k, axis in enumerate(self.axes):
            levels = axis.column.levels[axis.column.levels > (0 if axis.is_log else -np.inf)]
            previous = self.previous_limits[2 * k : 2 * k + 2]
            extent = np.concatenate([axis.positions, levels / axis.unit, previous])
            margin = _PLOT.margin * np.ptp(extent) * (len(levels) > 0 and not axis.is_log)
            (ax.set_xlim, ax.set_ylim)[k](extent.min() - margin, extent.max() + margin)
        if has_legend:
            bands = zip(colors, _PLOT.enclosed, strict=True)
            patches = [Patch(color=color, label=f"{enclosed:.0%}") for color, enclosed in bands]
            ax.legend(handles=patches, title="enclosed", fontsize="small", title_fontsize="small")

    def _draw_ellipses(self) -> None:
        """Draw each kernel at one standard deviation, with a line width that shows its weight."""
        mixture, angles = self.model._mixture, np.linspace(0, 2 * np.pi, 49)
        circles = np.tile(np.column_stack([np.cos(angles), np.sin(angles)]), (len(mixture), 1))
        Y = mixture.draw_points(np.arange(len(mixture)).repeat(len(angles)), circles)
        points = self.model._schema.inverse(Y) / [axis.unit for axis in self.axes]
        widths = 2 * np.sqrt(mixture.weights / mixture.weights.max())
        lines = LineCollection(np.split(points, len(mixture)), colors="C1", linewidths=widths)
        self.ax.add_collection(lines, autolim=False)

    def _draw_violins(self, k: int) -> None:
        """For each level of column k, draw the other column's conditional density and its data."""
        discrete, other = self.axes[k], self.axes[1 - k]
        fill = self.ax.fill_between if k else self.ax.fill_betweenx
        for position, level in zip(discrete.positions, discrete.values, strict=True):
            density = self._compute_density(*(other.values, level)[:: 1 if k else -1])
            half = discrete.bar_width / 2 * density / (density.max() or 1)
            edges = position - half, position + half
            fill(other.positions, *edges, color=self.color, alpha=0.5, linewidth=0)
        points = self.data[~np.isnan(self.data).any(1)]
        jitter = (np.arange(len(points)) * _GOLDEN_FRACTION % 1 - 0.5) * discrete.bar_width / 3
        points[:, k] = discrete.positions[discrete.column.find_levels(points[:, k])] + jitter
        points[:, 1 - k] /= other.unit
        self.ax.scatter(points[:, 0], points[:, 1], s=4, color="0.25", alpha=0.5, linewidths=0)

    def _draw_heatmap(self, has_legend: bool) -> None:
        x, y = self.axes
        probabilities = self._compute_density(x.values, y.values[:, None])
        colormap = LinearSegmentedColormap.from_list("", ["white", self.color])
        mesh = self.ax.pcolormesh(x.positions, y.positions, probabilities, cmap=colormap, vmin=0)
        if has_legend:
            self.ax.figure.colorbar(mesh, ax=self.ax, label="probability")


# ==================================================================================================
# 3 Density fitting
# ==================================================================================================
# The automatic fit is a pipeline: infer the schema, fit the column transforms, draw from the
# posterior of a Dirichlet-process mixture, prune its kernels, and constrain its marginals by the
# SVM. `SVMDensity._fit_automatic` has these steps in order.

_MAX_COLUMNS = 200
_MAX_LEVELS = 1000  # per column


class _Sample(NamedTuple):
    """Weighted rows of numbers, with NaN for a missing value."""

    X: _Array
    weights: _Array
    dequantized: _Array  # X with jitter on its ties, or X itself

    def select(self, rows: Any) -> _Sample:
        return _Sample._make(array[rows] for array in self)

    def subsample(self, size: int) -> _Sample:
        """Return about `size` rows, whose weights sum to their effective number."""
        sample = self
        if len(self.weights) > size:
            probabilities = _compute_inclusion_probabilities(self.weights, size)
            is_included = _generate_kronecker_points(len(self.X), 1)[:, 0] < probabilities
            sample = self._replace(weights=self.weights / probabilities).select(is_included)
        weights = sample.weights / sample.weights.max()
        return sample._replace(weights=weights * (_compute_effective_size(weights) / weights.sum()))


def _compute_inclusion_probabilities(weights: _Array, size: int) -> _Array:
    """Return probabilities that sum to `size`, in proportion to the weights but at most 1."""
    remainders = np.sort(weights).cumsum()[::-1][:size]  # without the 0, 1, 2, ... heaviest
    return np.minimum(1, np.max((size - np.arange(len(remainders))) / remainders) * weights)


def _compute_effective_size(weights: _Array) -> float:
    return float(weights.sum() ** 2 / (weights**2).sum())


def _compute_quantile(x: _Array, weights: _Array, q: Any) -> Any:
    """Return weighted quantiles that are values of x. np.quantile takes four times as long."""
    q = np.asarray(q) * (1 - 1e-9)  # so that round-off cannot decide between two neighbours
    if weights.min() == weights.max():
        return np.sort(x)[(q * len(x)).astype(int)]
    order = np.argsort(x)
    cumulative = np.cumsum(weights[order])
    return x[order[np.searchsorted(cumulative, q * cumulative[-1])]]


# -- Schema inference ------------------------------------------------------------------------------


class _SchemaConfig(NamedTuple):
    """How a column's type follows from its values. Tuned on the tables benchmark."""

    max_levels: int = 10  # this many distinct values are levels if they repeat,
    min_bell_levels: int = 4  # except that this many on a grid are a rounded measurement
    bell_taper: float = 0.4  # if both ends have under this fraction of the mode's count
    max_irregular_levels: int = 20  # this many are levels too, unless they are smooth on a grid
    count_ratio: float = 3.0  # a value is comparable to another if at least 1 / this as frequent
    min_mass_count: int = 6  # with no comparable value nearby, one is a point mass at this count
    min_mass_fraction: float = 0.02  # and this fraction of the rows
    spike_fraction: float = 0.1  # so is a spike on a grid with this fraction
    max_distinct_fraction: float = 0.9  # a grid is coarse if fewer of the values are distinct
    min_matching_gaps: float = 0.3  # values are rounded if this fraction of their gaps match,
    gap_tolerance: float = 0.1  # to within this fraction of a step
    duplicate_ratio: float = 10.0  # equal rows are copies if this much commoner than by chance
    max_expanded_rows: int = 300_000  # for integer weights
    unseen_count: float = 0.1  # the pseudocount of a value that a count column never had


_SCHEMA = _SchemaConfig()


def _read_column_type(table: _Table, k: int) -> _BaseColumn:
    """Return column k with its data type and any labels, in category order or else sorted."""
    dtype, categories = table.get_type(k)
    is_unordered = dtype != "ordered"
    array = np.asarray(table.columns[k]) if dtype not in _CATEGORICAL_TYPES else np.empty(0, object)
    if array.dtype.kind in "biuf":
        return _ContinuousColumn(dtype)
    cells = [cell for cell in table.read_cells(k) if cell is not None]
    first, is_time = cells[0] if cells else None, array.dtype.kind in "mM"
    if is_time or (categories is None and isinstance(first, date | timedelta)):
        unit = "D" if type(first) is date else getattr(first, "unit", "us")
        name = f"{'datetime' if isinstance(first, date) else 'timedelta'}64[{unit}]"
        name = str(array.dtype) if is_time else name
        return _ContinuousColumn(time_format=_TimeFormat(name, getattr(first, "tzinfo", None)))
    if dtype == "float64" and set(map(type, cells)) <= {bool, np.bool_}:
        return _ContinuousColumn("bool")
    if categories is None:
        if not all(isinstance(cell, str) or hasattr(cell, "closed") for cell in cells):  # Interval
            return _ContinuousColumn(dtype)
        categories = sorted({str(cell) if isinstance(cell, str) else cell for cell in cells})
    elif all(map(_is_real, categories)) and (is_unordered or categories == sorted(categories)):
        return _ContinuousColumn(dtype)  # numbers are labels only in an order that is not their own
    observed = set(cells)
    labels = [label for label in categories if label in observed]
    _validate_labels(labels, table, k)
    levels = np.arange(len(labels), dtype=float)
    return _DiscreteColumn("object" if dtype == "float64" else dtype, None, levels, labels)


def _validate_labels(labels: list[Any], table: _Table, k: int) -> None:
    """Reject free text, numbers with placeholders such as "?", and two spellings of one label."""
    column = table.describe_column(k)
    if table.get_type(k)[0] not in _CATEGORICAL_TYPES:
        others = [label for label in labels if not _is_numeral(label)]
        numeral_count = len(labels) - len(others)
        has_symbol = not all(any(map(str.isalnum, label)) for label in others)
        if 0 < len(others) < numeral_count and (has_symbol or numeral_count > _SCHEMA.max_levels):
            raise ValueError(
                f"{column} holds numbers as text, and cells that are not numbers: {others[:5]}. "
                "Read those as missing (na_values= in read_csv), or use a categorical type"
            )
        _validate_spelling(labels, labels, f"in {column}, the labels")
    if len(labels) > min(max(table.n / 2, _SCHEMA.max_levels), _MAX_LEVELS):
        raise ValueError(
            f"{column} is text with {len(labels)} distinct values in {table.n} rows, too many for "
            "labels. Drop it or, if it holds numbers, convert it"
        )


def _is_integer(values: _Array) -> bool:
    return bool((values == np.rint(values)).all())


def _estimate_step(x: _Array) -> float:
    """Return the step to which the values seem to be rounded, or 0 if there is none."""
    if not len(gaps := np.diff(np.unique(x))):
        return 0.0
    step = np.sort(gaps)[(len(gaps) - 1) // 4]
    is_matching = abs(gaps / step - 1) < _SCHEMA.gap_tolerance
    return float(step) if is_matching.mean() > _SCHEMA.min_matching_gaps else 0.0


def _find_grid(values: _Array) -> tuple[float, float] | None:
    """Return the step and origin of a regular grid that holds all the sorted distinct values."""
    gaps = np.diff(values)
    gaps = gaps[gaps > _ROUNDOFF * abs(values[1:])]
    if not len(gaps) or gaps.sum() / 1e9 > gaps.min():
        return None
    if _is_integer(values) and abs(values).max() < 1e15:
        step = float(np.gcd.reduce(gaps.astype(np.int64)))
        return step, float(values[0] % step)
    exact = float(gaps.sum() / np.rint(gaps / gaps.min()).sum())
    decimal = float(f"{exact:.5g}")  # it undoes the rounding of float32
    offset = float(f"{values[0] % decimal:.4g}")
    for step, origin in (decimal, 0.0), (decimal, offset), (exact, 0.0), (exact, float(values[0])):
        indices = (values - origin) / step
        magnitude = abs(indices).max()
        tolerance = _GRID_TOLERANCE if step == exact else min(_GRID_TOLERANCE, 2e-7 * magnitude)
        if abs(indices - np.rint(indices)).max() < tolerance and magnitude < 1e14:
            return step, origin
    return None


def _find_neighbour_distances(values: _Array, candidates: _Array) -> _Array:
    """Return the distance from each value, which is one of the sorted candidates, to another."""
    gaps = np.diff(candidates, prepend=-np.inf, append=np.inf)
    return np.minimum(gaps[:-1], gaps[1:])[candidates.searchsorted(values)]


def _estimate_rounding(values: _Array, counts: _Array) -> _Pair:
    """Return how far each repeated value was probably rounded from, and a mask of point masses.

    The radius is the distance to the nearest value with a comparable count, which covers both a
    grid and spikes at its round numbers. A frequent value is a point mass if there is none within
    one standard deviation, or if it is at an end and its neighbour is not comparable.
    """
    radii = np.zeros(len(values))
    for tie_count in np.unique(counts[counts > 1]):
        rows, comparable = counts == tie_count, values[counts * _SCHEMA.count_ratio >= tie_count]
        radii[rows] = _find_neighbour_distances(values[rows], comparable)
    std = np.ptp(np.quantile(values, [0.25, 0.75])) / 1.35
    is_spike = radii > (1 + _SCHEMA.gap_tolerance) * _find_neighbour_distances(values, values)
    is_isolated = (radii > std) | (values == values[0]) | (values == values[-1])
    min_count = max(_SCHEMA.min_mass_count, _SCHEMA.min_mass_fraction * counts.sum())
    is_mass = is_spike & is_isolated & (counts >= min_count)
    radii[is_spike] *= 2  # spikes alternate in size, as those at inches and half inches do
    return np.minimum(radii, np.where(is_mass, _SCHEMA.min_mass_fraction, 1) * std), is_mass


def _has_few_levels(values: _Array, counts: _Array, is_count: bool) -> bool:
    """Return whether the sorted distinct values are those of a flag, a grade or a small count."""
    if values.tolist() == [0, 1] and counts.sum() > 2:
        return True
    max_count = min(_SCHEMA.max_irregular_levels, counts.sum() / 2)
    if not 2 <= len(values) <= max_count or np.mean(counts == 1) > 0.5:
        return False
    steps = np.diff(values) / (_estimate_step(values) or math.nan)
    is_regular = np.allclose(steps, steps.round(), atol=_SCHEMA.gap_tolerance)
    if not (is_regular and np.median(steps) < 1.5):
        return len(values) <= _SCHEMA.max_levels or np.sum(counts == 1) < 2  # else more may occur
    if len(values) > _SCHEMA.max_levels:  # years of schooling are irregular at 12
        neighbours = np.maximum(np.append(counts[1:], 0), np.append(0, counts[:-1]))
        limits = _SCHEMA.count_ratio * (neighbours + _SCHEMA.min_mass_count)
        return bool((counts > limits)[1:].any())
    is_tapered = max(counts[0], counts[-1]) < _SCHEMA.bell_taper * counts.max()
    return is_count or not (is_tapered and len(values) >= _SCHEMA.min_bell_levels)


def _infer_column(column: _BaseColumn, x: _Array) -> _BaseColumn:
    """Return the type of a numeric column whose observed values are x."""
    values, counts = np.unique(x, return_counts=True)
    data_type = column.dtype, column.time_format
    if column.dtype in (*_CATEGORICAL_TYPES, "bool", "boolean", "bool[pyarrow]"):
        return _DiscreteColumn(*data_type, values)
    is_coarse = column.time_format or len(values) < _SCHEMA.max_distinct_fraction * len(x)
    if len(values) == 1 or (len(values) == len(x) and not is_coarse):
        return column
    grid = _find_grid(values) if is_coarse else None
    first = round(values[0] / grid[0]) if grid and grid[1] == 0 else -1  # in steps from 0
    is_count = 0 <= first <= len(values)
    if _has_few_levels(values, counts, is_count):
        return _DiscreteColumn(*data_type, values, None, is_count * _SCHEMA.unseen_count / len(x))
    radii, is_mass = _estimate_rounding(values, counts)
    if grid:
        is_mass[0] |= first in (0, 1) and counts[0] >= _SCHEMA.min_mass_count  # a steep start
        min_count = max(_SCHEMA.spike_fraction * len(x), _SCHEMA.min_mass_count**2)
        is_mass |= (radii > 1.5 * grid[0]) & (counts >= min_count)
    levels, others = values[is_mass], values[~is_mass]
    if len(levels) and len(others) < 2:  # too few values remain to have a variance
        return _DiscreteColumn(*data_type, values)
    tolerance = float(abs(others[:, None] - levels).min(initial=np.inf) / 2)
    if grid:
        return _GridColumn(*data_type, levels, tolerance, step=grid[0], origin=grid[1])
    return _ContinuousColumn(*data_type, levels, tolerance)


def _infer_schema(columns: list[Any], X: _Array, discrete: list[int] | None) -> _Schema:
    """Return the columns with their types: inferred, or discrete just if they are in the list."""
    typed = []
    for k, column in enumerate(columns):
        x = X[~np.isnan(X[:, k]), k]
        if not column.is_continuous:
            column = replace(column, levels=np.unique(x))
        elif discrete is None:
            column = _infer_column(column, x)
        elif k in discrete:
            column = _DiscreteColumn(column.dtype, column.time_format, np.unique(x))
        elif column.dtype in _CATEGORICAL_TYPES:
            column = _ContinuousColumn()
        _validate_count(len(column.levels), f"the number of levels in column {k}", 0, _MAX_LEVELS)
        typed.append(column)
    schema = _Schema(typed)
    return _Schema(typed, _find_exact_sums(schema, X)) if schema.gridded else schema


def _find_relations(X: _Array, indices: list[int]) -> tuple[_Array, list[list[int]]]:
    """Return some complete rows, and the exact linear relations among these columns in them."""
    rows = X[~np.isnan(X[:, indices]).any(1)]
    rows = rows[:: 1 + len(rows) // _TRANSFORMS.max_rows]
    if len(indices) < 2 or len(rows) < min(len(indices) + 2, len(X)):
        return rows, []
    relations = _RobustFrame(rows[:, indices], np.ones(len(rows))).relations
    return rows, [[indices[j] for j in relation] for relation in relations if len(relation) > 1]


def _find_exact_sums(schema: _Schema, X: _Array) -> list[tuple[int, _Array, float]]:
    """Return the linear relations that rounding to a grid would break, as in `_Schema.sums`."""
    numeric = [k for k in range(X.shape[1]) if k not in schema.labelled]
    rows, relations = _find_relations(X, numeric)
    sums, used = [], set[int]()
    for terms in relations if len(rows) > 2 * len(numeric) else ():
        if set(terms) & set(schema.gridded) and not set(terms) & used:
            used |= set(terms)
            terms.remove(total := max(terms, key=lambda k: rows[:, k].mean()))
            slopes, deltas = np.zeros(X.shape[1]), rows - rows[0]
            slopes[terms] = np.linalg.lstsq(deltas[:, terms], deltas[:, total])[0]
            sums.append((total, slopes, float(rows[0, total] - rows[0, terms] @ slopes[terms])))
    return sums


# -- Weights and ties ------------------------------------------------------------------------------


def _sort_rows(X: _Array) -> _Pair:
    """Return the order of the rows, and where each run of equal rows starts in it."""
    order = np.argsort(X[:, 0])
    if (np.diff(X[order, 0]) > 0).all():
        return order, np.arange(len(X))
    keys = np.nan_to_num(X, nan=np.inf)
    order = np.lexsort(keys.T[::-1])
    return order, _find_run_starts(keys[order])


def _is_sparse(X: _Array) -> bool:
    """Return whether so many rows are unique that their frequencies would predict poorly."""
    counts = np.diff(_sort_rows(X)[1], append=len(X))
    return X.shape[1] > 2 and np.sum(counts == 1) > _SCHEMA.min_mass_fraction * len(X)


def _expand_frequencies(X: _Array, weights: _Array) -> _Pair:
    """Repeat each row by its integer weight, unless some rows are equal, as in a survey."""
    if weights.max() == 1 or not _is_integer(weights) or len(_sort_rows(X)[1]) < len(X):
        return X, weights / weights.max()
    scale = min(1, max(_SCHEMA.max_expanded_rows, len(X)) / weights.sum())
    copies = np.ceil(weights * scale).astype(np.intp)
    weights = np.repeat(weights / copies, copies)
    return np.repeat(X, copies, 0), weights / weights.max()


def _is_rounded(x: _Array) -> bool:
    values, counts = np.unique(x[~np.isnan(x)], return_counts=True)
    frequent = values[np.argsort(-counts, kind="stable")[: _SCHEMA.max_irregular_levels]]
    has_step = _estimate_step(values) + _estimate_step(frequent) > 0
    return has_step or len(values) < 3 or _is_integer(values)


def _merge_duplicates(X: _Array, weights: _Array, schema: _Schema) -> tuple[_Array, _Array, float]:
    """Sort the rows and merge copies. Also return how many observations each row may stand for.

    Copies of an observation would form spikes, so they become one weighted row. Rows that are equal
    because of rounding or levels are separate observations.
    """
    order, starts = _sort_rows(X)
    if len(starts) == len(X):
        return X[order], weights[order], 1.0
    rows, totals = X[order[starts]], np.add.reduceat(weights[order], starts)
    copies, multiplicity = np.diff(starts, append=len(X)), 1.0
    if (is_measured := schema.encode_levels(rows)[1].any(1)).any():
        if is_measured.sum() > _SCHEMA.max_levels:  # then a common factor is no accident
            copies[is_measured] //= np.gcd.reduce(copies[is_measured])
        measured = np.repeat(rows[is_measured], copies[is_measured], 0)
        shuffled = np.random.default_rng(0).permuted(measured, axis=0)
        max_count = _SCHEMA.duplicate_ratio * (len(measured) - len(_sort_rows(shuffled)[1]))
        is_rounded = all(_is_rounded(measured[:, k]) for k in schema.continuous)
        if not is_rounded or len(measured) - is_measured.sum() > max_count:
            row_count, copies[is_measured] = copies.sum(), 1
            if is_rounded:  # they may still be observations, of columns that are related
                multiplicity = row_count / _compute_effective_size((totals / copies).repeat(copies))
    return np.repeat(rows, copies, 0), np.repeat(totals / copies, copies), multiplicity


def _dequantize(x: _Array, step: float, rng: np.random.Generator) -> _Array:
    """Return x with jitter on its ties, so that they form no spikes.

    The noise is triangular, which turns a histogram into a polygon. But a value on a grid with
    this `step` stays in its cell, with a density that slopes like the neighbouring counts.
    """
    values, indices, counts = np.unique(x, return_inverse=True, return_counts=True)
    if len(values) == 1 or (len(values) == len(x) and not step):
        return x
    radii = _estimate_rounding(values, counts)[0][indices]
    u, v = rng.random((2, len(x))) - 0.5
    noise = radii * (u - v)
    if step:
        is_adjacent = np.diff(values) < 1.5 * step
        above = np.append(counts[1:] * is_adjacent, counts[-1])
        below = np.append(counts[0], counts[:-1] * is_adjacent)
        slopes = ((above - below) / (above + below + 2 * counts))[indices]  # half the relative one
        noise = np.where(radii < 1.1 * step, step * np.where(v < slopes * u, u, -u), noise)
    margins = np.diff(values)[[0, -1]] / 2
    return _reflect(x + noise, values[0] - margins[0], values[-1] + margins[1])


def _reflect(x: _Array, low: float | _Array, high: float | _Array) -> _Array:
    return 2 * x.clip(low, high) - x


# -- Standardisation and binning -------------------------------------------------------------------

_OUTLIER_DISTANCE = 20  # in median absolute deviations. Beyond it, a row's weight decays
_GROUP_GAP_RATIO = 20  # a gap separates groups if it is this many times all smaller gaps together
_CONSTANT_SCALE = 1e-3  # of a constant column, as a fraction of its value
_RIDGE_WIDTH = 1e-6  # of a column that others determine, as a fraction of its scale


class _RobustFrame:
    """Whitened coordinates z that outliers cannot distort: x = centre + factor z.

    Only the `free` columns are in z. Each other one is constant or follows from one of `relations`.
    The covariance is pooled within the `groups` of rows, if there are several.
    """

    def __init__(self, X: _Array, weights: _Array, groups: Sequence[Any] = (slice(None),)) -> None:
        Z = X.T.copy()
        for rows in sorted(groups, key=lambda rows: weights[rows].sum()):  # the largest comes last
            medians = np.array([_compute_quantile(z[rows], weights[rows], 0.5) for z in Z])
            Z[:, rows] -= medians[:, None]
        scales = _CONSTANT_SCALE * np.where(medians == 0, 1, abs(medians))
        for k, distances in enumerate(abs(Z)):
            if (is_distinct := distances > 4e-16 * abs(medians[k])).any():
                scales[k] = _compute_quantile(distances[is_distinct], weights[is_distinct], 0.5)
        Z /= scales[:, None]
        distances = abs(Z).max(0, initial=_OUTLIER_DISTANCE) / _OUTLIER_DISTANCE
        fractions = _normalize(weights * (1 / distances) ** 4)
        mean = np.einsum("ki,i->k", Z, fractions)
        Z = (Z - mean[:, None]) * np.sqrt(fractions / max(1 - (fractions**2).sum(), 0.01))
        L, self.free, self.relations = _factorize_semidefinite(Z @ Z.T)
        self.centre, self.factor = medians + scales * mean, scales[:, None] * L
        self.free_factor = np.ascontiguousarray(self.factor[np.ix_(self.free, self.free)])
        self.stds = np.hypot.reduce(self.free_factor, 1, initial=0)

    def whiten(self, X: _Array) -> _Array:
        return _whiten_rows(X[:, self.free], self.centre[self.free], self.free_factor)

    def restore(self, mixture: _Mixture) -> _Mixture:
        """Return a mixture in z as a mixture in x."""
        if self.relations:
            identity = np.eye(len(self.centre))
            factors = np.tile(identity, (len(mixture.factors), 1, 1))
            factors[np.ix_(range(len(factors)), self.free, self.free)] = mixture.factors
            offsets, origins = (A @ identity[self.free] for A in (mixture.offsets, mixture.origins))
            mixture = replace(mixture, offsets=offsets, origins=origins, factors=factors)
        return mixture.transform(self.centre, self.factor)


def _factorize_semidefinite(S: _Array) -> tuple[_Array, list[int], list[list[int]]]:
    """Return a Cholesky factor, the independent columns, and each other column's relation."""
    L, free, relations = np.zeros(S.shape), list[int](), []
    for k in range(len(S)):
        residual = S[k:, k] - L[k:, :k] @ L[k, :k]
        if residual[0] > 1e-12 * S[k, k] + 1e-20:
            L[k:, k] = residual / math.sqrt(residual[0])
            free.append(k)
        else:
            slopes = np.linalg.solve(L[np.ix_(free, free)].T, L[k, free])
            relations.append([*compress(free, abs(slopes) > 1e-5), k])
            L[k, k] = _RIDGE_WIDTH
    return L, free or [0][: len(S)], relations


def _find_distant_groups(Y: _Array) -> list[Any]:
    """Return the rows in groups so distant that one covariance would lose their shapes."""
    n, d = Y.shape
    min_size = max(_SCHEMA.max_levels, 2 * d)
    for y in Y.T if n >= 2 * min_size else ():
        gaps = np.diff(ordered := np.sort(y))
        largest = min_size - 1 + gaps[min_size - 1 : n - min_size].argmax()
        smaller = gaps[(gaps > 0) & (gaps < gaps[largest] / _GROUP_GAP_RATIO)]
        is_continuous = len(smaller) >= max(_SCHEMA.max_levels, 0.9 * np.count_nonzero(gaps))
        if is_continuous and gaps[largest] > _GROUP_GAP_RATIO * smaller.sum():
            sides = np.flatnonzero(y <= ordered[largest]), np.flatnonzero(y > ordered[largest])
            return [side[rows] for side in sides for rows in _find_distant_groups(Y[side])]
    return [slice(None)]


def _partition(Z: _Array, weights: _Array, max_cells: int) -> _Array:
    """Return each row's cell in a k-d partition.

    A cell is cut at the mean of its widest axis, with the priority weight * variance^(1/4). All
    those with at least half of the highest priority are cut together.
    """
    if len(Z) <= max_cells:
        return np.arange(len(Z))
    centred, cells = Z.T.copy(), np.zeros(len(Z), np.intp)
    while len(totals := np.bincount(cells, weights)) < max_cells:
        variances = np.empty((len(centred), len(totals)))
        for k, x in enumerate(centred):
            x -= (np.bincount(cells, weights * x) / totals).take(cells)
            variances[k] = np.bincount(cells, weights * x * x) / totals
        sizes = np.log(variances + 1e-300).round(5)  # so that round-off cannot break a tie
        is_above = centred.take(sizes.argmax(0).take(cells) * len(Z) + np.arange(len(Z))) > 0
        is_divisible = np.bincount(cells, is_above) % np.bincount(cells) > 0
        if not (priorities := totals * np.exp(sizes.max(0) / 4) * is_divisible).any():
            break
        cut = np.argsort(-priorities, kind="stable")[: max_cells - len(totals)]
        cut = cut[priorities[cut] >= priorities.max() / 2]
        shifts = np.zeros(len(totals), np.intp)
        shifts[cut] = len(totals) + np.arange(len(cut)) - cut
        cells += is_above * shifts.take(cells)
    return cells


def _summarize_cells(Z: _Array, weights: _Array, cells: _Array) -> tuple[_Array, _Array, _Array]:
    """Return each cell's weight, its mean, and its variance averaged over the coordinates."""
    if np.array_equal(cells, np.arange(len(Z))):
        return weights, Z, np.zeros(len(Z))
    totals = np.bincount(cells, weights)
    means = np.empty((len(totals), Z.shape[1]))
    for k, z in enumerate(Z.T):
        means[:, k] = np.bincount(cells, weights * z) / totals
    centred = Z - means[cells]
    squares = np.bincount(cells, weights * np.einsum("ik,ik->i", centred, centred))
    return totals, means, squares / (max(Z.shape[1], 1) * totals)


def _count_levels(codes: _Array, weights: _Array, cells: _Array, code_count: int) -> _Array:
    """Return the weight of each code in each cell. Missing levels are not counted."""
    indices, size = cells[:, None] * (code_count + 1) + codes, (cells.max() + 1) * (code_count + 1)
    counts = np.bincount(indices.ravel(), weights.repeat(codes.shape[1]), size)
    return counts.reshape(-1, code_count + 1)[:, :-1]


class _Encoded:
    """A sample as the mixture sees it: codes, and coordinates Y with a frame that whitens them.

    A coordinate that is missing or at a point mass starts as a random value like the others.
    """

    def __init__(self, sample: _Sample, schema: _Schema, is_pooled: bool = True) -> None:
        self.weights, self.code_offsets = sample.weights, schema.code_offsets
        self.codes, self.is_present, _ = schema.encode_levels(sample.X)
        exact, _ = schema.forward(sample.X, self.is_present)
        self.Y, self.log_jacobians = schema.forward(sample.dequantized, self.is_present)
        for c in np.flatnonzero([not column.all() for column in self.is_present.T]):
            y, is_absent = self.Y[self.is_present[:, c], c], ~self.is_present[:, c]
            low, median, high = np.quantile(y if len(y) else 0.0, [0.16, 0.5, 0.84])
            noise = np.random.default_rng(c).standard_normal(is_absent.sum())
            exact[is_absent, c] = self.Y[is_absent, c] = median + (high - low) / 2 * noise
        complete = ~np.isnan(sample.X.T[schema.continuous]).any(0)
        rows: Any = complete if 10 * exact.shape[1] < complete.sum() < len(exact) else slice(None)
        groups = _find_distant_groups(exact[rows]) if is_pooled else [slice(None)]
        self.frame = _RobustFrame(exact[rows], self.weights[rows], groups)

    def restore(self, mixture: _Mixture) -> _Mixture:
        """Return a mixture in the standardised free coordinates as one in Y."""
        whitening = np.tril(np.linalg.inv(self.frame.free_factor / self.frame.stds[:, None]))
        return self.frame.restore(mixture.transform(np.zeros(mixture.d), whitening))


# -- The Gibbs sampler -----------------------------------------------------------------------------
# For rows with coordinates x and codes c, the model is a Dirichlet-process mixture:
#
#   a row's cluster  ~  Chinese restaurant process(1)
#   x | cluster k    ~  N(mu_k, Sigma_k),      Sigma_k ~ InverseWishart(nu, Psi),   mu_k ~ flat
#   c | cluster k    ~  Categorical(theta_k),  theta_k ~ Dirichlet(beta * level frequencies)
#
# The clusters' parameters are integrated out, so each predicts by a t distribution. A sweep redraws
# all rows' clusters at once from their leave-one-out predictive densities, which vectorises, and
# then redraws the missing values. Psi and beta are learned. Slot 0 stands for a new cluster.


class _GibbsConfig(NamedTuple):
    """Tuned on the benchmarks' real tables, and on other samples of their known densities."""

    extra_dof: float = 2.5  # nu - (d - 1), and the degrees of freedom of a new cluster
    tail_dofs: tuple[float, float] = (3, 4.5)  # of the tail, and if a bound squares a coordinate
    prior_precision: float = 30.0  # of a typical cluster, relative to that of its column
    initial_clusters: tuple[float, float] = (0.5, 1.8)  # times sqrt(n), with merging and without
    max_clusters: int = 64
    chain_count: int = 2
    outlier_radius: float = 10.0  # in deviations, for a cluster with fewer rows than columns
    growth_rows: float = 0.3  # times d^2. With fewer, tiny clusters would overfit through Psi
    burn_in: tuple[int, int] = (1, 10)  # in rounds, with merging and without
    draw_count: int = 10  # per chain, one after each round
    sweeps_per_round: int = 4  # Psi and beta are updated after each round
    merge_rows: float = 20.0  # per parameter of a cluster, above which clusters are merged
    merge_ratio: float = 0.8  # of each cluster count to the one before
    merge_rounds: float = 0.21  # after each merge, times cbrt(n) / d
    merge_penalty: float = 0.15  # per cluster, times d log(n)
    max_bins: int = 2400  # in 1-D and 2-D, where binning loses almost nothing
    max_rows: int = 10_000  # otherwise, from ten columns. Fewer columns allow more


_GIBBS = _GibbsConfig()
_TAIL_SCALES = np.array([0.7, 2, 6, 25, 150, 3e3, 3e5, 1e9])  # Gaussians that approximate a t


@_jit
def _update_clusters(moments: _Array, Psi: _Array, clusters: Any, slots: _Array) -> int:
    """Turn the non-empty slots' moments into `clusters` in consecutive slots. Return their count.

    The moments are lower triangles, of (x - mean, 1) about the old means. `slots` marks those in
    use, and gets their new indices. L factorises Psi plus the scatter matrix, and W is its inverse.
    """
    counts, means, L, W = clusters
    d, j = len(Psi), 1
    for k in range(1, len(moments)):
        count = moments[k, d, d]
        slots[k] = j if slots[k] else 0
        for a in range(d if slots[k] else 0):
            shift = moments[k, d, a] / count
            means[j, a] = means[k, a] + shift
            for b in range(a + 1):
                total = Psi[a, b] + moments[k, a, b]
                value = total - shift * moments[k, d, b]
                for c in range(b):
                    value -= L[j, a, c] * L[j, b, c]
                L[j, a, b] = value / L[j, b, b] if b < a else math.sqrt(max(value, 1e-14 * total))
                W[j, a, b] = 0.0 if b < a else 1.0 / L[j, a, a]
            for c in range(a):
                ratio = L[j, a, c] / L[j, a, a]
                for b in range(c + 1):
                    W[j, a, b] -= ratio * W[j, c, b]
        if slots[k]:
            counts[j] = count
            j += 1
    return j


@_jit_ordered
def _compute_distances(Z: _Array, means: _Array, W: _Array, work: _Array, out: _Array) -> None:
    """Set out[j, i] = |W[j] (Z[:, i] - means[j])|^2. `work` is float32, with d + 1 rows."""
    y = work[len(Z)]
    for start in range(0, Z.shape[1], work.shape[1]):
        for j in range(len(out)):
            total = out[j, start : start + work.shape[1]]
            for a in range(len(Z)):
                z, mean, scale = Z[a, start:], means[j, a], np.float32(W[j, a, a])
                for i in range(len(total)):
                    work[a, i] = z[i] - mean
                    y[i] = scale * work[a, i]
                for b in range(0, a, 3):  # three terms per pass; one past the end has weight 0
                    p, q = min(b + 1, a), min(b + 2, a)
                    u, v = np.float32(W[j, a, b]), np.float32(W[j, a, p] * (p < a))
                    w = np.float32(W[j, a, q] * (q < a))
                    for i in range(len(total)):
                        y[i] += u * work[b, i] + v * work[p, i] + w * work[q, i]
                for i in range(len(total)):
                    total[i] = total[i] + y[i] * y[i] if a else y[i] * y[i]


@_jit
def _sum_level_logits(levels: Any, codes: _Array, labels: _Array, logits: _Array) -> None:
    """Set each row's logit in each cluster to the leave-one-out log-probability of its levels."""
    counts, pseudocounts, offsets, log_table = levels
    for j in range(len(logits)):
        for k in range(len(offsets) - 1):
            count, beta = 0.0, 0.0
            for c in range(offsets[k], offsets[k + 1]):
                count, beta = count + counts[j, c], beta + pseudocounts[c]
            for is_member in range(2):
                denominator = max(count - is_member, 0.0) + beta
                for c in range(offsets[k], offsets[k + 1]):
                    numerator = max(counts[j, c] - is_member, 0.0) + pseudocounts[c]
                    log_table[is_member, c] = math.log(numerator / denominator)
        for i in range(len(labels)):
            row, total = np.uintp(labels[i] == j), np.float32(0)
            for k in range(codes.shape[1]):
                total += log_table[row, np.uintp(codes[i, k])]
            logits[j, i] = total


@_jit_inner_ordered
def _compute_t_terms(count: float, is_member: int, nu: float, d: int) -> Any:
    """Return (c, p, r) for a cluster's weighted log-density c + p log1p(r distance) - log det L."""
    n = max(count - is_member, 1e-30)
    dof = nu + max(n, 1.0)
    c = math.lgamma(dof / 2) - math.lgamma((dof - d) / 2) - d / 2 * math.log(math.pi + math.pi / n)
    p, r = ((dof - 1) / 2, -min(1 + 1 / n, 2.0)) if is_member else (-dof / 2, n / (n + 1))
    return np.float32(c + math.log(n)), np.float32(p), np.float32(r)


@_jit_ordered
def _draw_labels(clusters: Any, nu: float, labels: _Array, rows: Any, proposals: _Array) -> None:
    """Add the t log-densities at the squared distances to `logits`, and draw from them.

    `logits` is left holding cumulative odds, which are relative to exp(maximum).
    """
    counts, L = clusters
    distances, logits, uniforms, maximum = rows
    m, n = logits.shape
    for j in range(m):
        log_volume = np.float32(0)
        for a in range(L.shape[1]):
            log_volume += np.float32(math.log(L[j, a, a]))
        c0, p0, r0 = _compute_t_terms(counts[j], np.intp(0), nu, L.shape[1])
        c1, p1, r1 = _compute_t_terms(counts[j], np.intp(1), nu, L.shape[1])
        for i in range(n):
            c, p, r = (c1, p1, r1) if labels[i] == np.int32(j) else (c0, p0, r0)
            distance = distances[j, i] if distances[j, i] < np.float32(1e30) else np.float32(1e30)
            logits[j, i] += c - log_volume + p * _compute_log1p32(r * distance)
        for i in range(n):
            maximum[i] = logits[j, i] if j == 0 or logits[j, i] > maximum[i] else maximum[i]
    for j in range(m):
        for i in range(n):
            logits[j, i] = _compute_exp32(logits[j, i] - maximum[i])
        for i in range(n if j else 0):
            logits[j, i] += logits[j - 1, i]
    for j in range(m):
        for i in range(n):
            is_beyond = np.int32(logits[j, i] < uniforms[i] * logits[m - 1, i])
            proposals[i] = proposals[i] + is_beyond if j else is_beyond


@_jit_ordered
def _move_rows(rows: Any, means: _Array, free_slots: Any, sums: Any) -> None:
    """Move each row to its proposed slot, or from slot 0 to a free one, and add it to the sums."""
    Z, codes, weights, variances, proposals, labels = rows
    moments, level_counts, delta = sums
    (free, slot_limit), d = free_slots, len(Z)
    for i in range(len(labels)):
        if proposals[i]:
            labels[i] = proposals[i]
        elif free < slot_limit:
            labels[i], free = free, free + 1
            for a in range(d):
                means[labels[i], a] = Z[a, i]
        k = np.uintp(labels[i])
        for a in range(d + 1):
            delta[a] = Z[a, i] - means[k, a] if a < d else 1.0
            moments[k, a, a] += weights[i] * variances[i] if a < d else 0.0
            weighted = weights[i] * delta[a]
            for b in range(a + 1):
                moments[k, a, b] += weighted * delta[b]
        for column in range(codes.shape[1]):
            level_counts[k, np.uintp(codes[i, column])] += weights[i]


@_jit
def _split_bins(bins: Any, odds: _Array, means: _Array, moments: _Array, work: _Array) -> None:
    """Add each bin to every cluster's moments, by the cumulative `odds` times its weight."""
    Z, weights, variances = bins
    d, n = Z.shape
    for j in range(1, len(odds)):
        for i in range(n):
            work[d, i], work[-1, i] = 1.0, weights[i] * (odds[j, i] - odds[j - 1, i])
        for a in range(d + 1):
            for i in range(n if a < d else 0):
                work[a, i] = Z[a, i] - means[j, a]
            for b in range(a + 1):
                total, is_variance = 0.0, 1.0 if b == a < d else 0.0
                for i in range(n):
                    total += work[-1, i] * (work[a, i] * work[b, i] + is_variance * variances[i])
                moments[j, a, b] += total


@_jit
def _impute_cells(cells: Any, labels: _Array, means: _Array, P: _Array, Z: _Array) -> float:
    """Redraw each (row, column, normal) of `cells` from its conditional in the row's cluster.

    P has the precision matrices. Return the conditionals' total entropy, except for a constant.
    """
    rows, columns, normals = cells
    entropy = 0.0
    for cell in range(len(rows)):
        i, a, k = rows[cell], columns[cell], labels[rows[cell]]
        gradient = 0.0
        for b in range(len(Z)):
            gradient += P[k, a, b] * (Z[b, i] - means[k, b])
        std = 1 / math.sqrt(P[k, a, a])
        Z[a, i] += std * (normals[cell] - std * gradient) if k else 0.0
        entropy += math.log(std)
    return entropy


class _Dataset(NamedTuple):
    """The rows that a chain sees."""

    Z: _Array  # standardised coordinates, (d, n). A missing one holds its current imputation
    codes: _Array
    weights: _Array  # in observations
    variances: _Array  # of the observations in a row that is a bin
    is_missing: _Array  # (n, d)
    code_offsets: _Array
    base_factor: _Array  # the Cholesky factor of a new cluster's scale matrix
    is_binned: bool = False

    @classmethod
    def from_encoded(cls, data: _Encoded) -> _Dataset:
        frame, weights, d = data.frame, data.weights, len(data.frame.free)
        Z = (data.Y - frame.centre)[:, frame.free] / frame.stds
        variances = np.full(len(Z), 0.0 if Z.any() else 1.0)  # a constant keeps its frame's width
        L = frame.free_factor / frame.stds[:, None]
        L = np.linalg.cholesky(L @ L.T + 0.2 * d / (weights.sum() + d) * np.eye(d))
        is_binnable = d <= 2 and not data.codes.size and data.is_present.all()
        if is_binned := is_binnable and len(Z) > 2 * _GIBBS.max_bins:
            cells = _partition(Z, weights, _GIBBS.max_bins)
            weights, Z, variances = _summarize_cells(Z, weights, cells)
        codes, is_missing = data.codes[: len(Z)], ~data.is_present[: len(Z), frame.free]
        rows = Z.T.copy(), codes, weights, variances, is_missing
        return cls(*rows, data.code_offsets, L, bool(is_binned))


class _Chain:
    """One Markov chain of the Gibbs sampler."""

    def __init__(self, data: _Dataset, labels: _Array, can_grow: bool, rng: Any) -> None:
        self.can_grow = can_grow  # whether rows may start new clusters
        (d, n), size, offsets = data.Z.shape, _GIBBS.max_clusters + 1, data.code_offsets
        self.data, self.rng, self.entropy = data._replace(Z=data.Z.copy()), rng, 0.0
        self.missing_cells = tuple(np.argwhere(data.is_missing).T.copy())
        self.nu, self.min_weight = d - 1 + _GIBBS.extra_dof, min(data.weights.min(), 1) / 2
        self.Psi = self.nu / _GIBBS.prior_precision * np.eye(d)
        self.code_columns = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        counts = _count_levels(data.codes, data.weights, np.zeros(n, np.intp), offsets[-1])[0] + 0.1
        self.frequencies = counts / self._sum_by_column(counts)
        self.pseudocounts = self.frequencies.copy()  # beta times the frequencies

        self.counts, self.means = np.ones(size), np.zeros((size, d))
        self.L, self.W = np.zeros((2, size, d, d))
        self.L[0] = data.base_factor * math.sqrt(_GIBBS.extra_dof / 2)  # as if it held one row
        self.W[0] = np.linalg.inv(self.L[0])
        self.moments = np.zeros((size, d + 1, d + 1))
        self.level_sums = np.zeros((size, offsets[-1] + 1))
        self.distances, self.odds = np.zeros((2, size, n), np.float32)
        self.maximum, self.work = np.empty(n, "f"), _allocate_aligned((d + 1, 2 * _BLOCK_SIZE), "f")
        self.assign(labels)

    def _sum_by_column(self, counts: _Array) -> _Array:
        """Return, in place of each code's count, the total of its column."""
        return np.add.reduceat(counts, self.data.code_offsets[:-1], -1)[..., self.code_columns]

    def assign(self, labels: _Array) -> None:
        """Put the rows in these slots, which must not include 0."""
        self.labels, self.size = labels.astype(np.int32), 0
        self.means[labels] = self.data.Z.T  # any member is close enough to accumulate around
        self._move(self.labels, self.data.weights)

    def _move(self, proposals: _Array, weights: _Array) -> None:
        rows = *self.data[:2], weights, self.data.variances, proposals, self.labels
        sums = self.moments, self.level_sums, np.empty(len(self.Psi) + 1)
        _move_rows(rows, self.means, (self.size, self.can_grow * len(self.counts)), sums)
        clusters = self.counts, self.means, self.L, self.W
        slots = (self.moments[:, -1, -1] > self.min_weight).astype(np.int32)
        self.size = _update_clusters(self.moments, self.Psi, clusters, slots)
        self.labels = slots.take(self.labels)
        if self.data.codes.size:
            slots[0] = 1  # slot 0 stays, with no counts
            self.level_counts = self.level_sums[slots > 0, :-1]
            self.level_sums.fill(0)
        self.moments.fill(0)

    def _compute_precisions(self) -> _Array:
        W, dofs = self.W[: self.size], self.nu - 1 + np.maximum(self.counts[: self.size], 1)
        return W.mT @ W * dofs[:, None, None]

    def sweep(self) -> None:
        data, distances, odds = self.data, self.distances[: self.size], self.odds[: self.size]
        _compute_distances(data.Z, self.means, self.W, self.work, distances)
        if data.codes.size:
            log_table = np.zeros((2, len(self.pseudocounts) + 1), np.float32)
            levels = self.level_counts, self.pseudocounts, data.code_offsets, log_table
            _sum_level_logits(levels, data.codes, self.labels, odds)
        else:
            odds.fill(0)
        uniforms, proposals = self.rng.random(len(self.labels), "f"), np.empty_like(self.labels)
        rows = distances, odds, uniforms, self.maximum
        _draw_labels((self.counts, self.L), self.nu, self.labels, rows, proposals)
        self.total_odds = odds[-1]
        if count := len(self.missing_cells[0]):
            cells = *self.missing_cells, self.rng.standard_normal(count)
            P = self._compute_precisions()
            self.entropy = _impute_cells(cells, proposals, self.means, P, data.Z)
        weights = data.weights
        if data.is_binned:  # a draw for sqrt(w) rows has the variance of separate draws for all w
            weights = np.minimum(weights, np.sqrt(weights))
            bins = data.Z, (data.weights - weights) / odds[-1], data.variances
            work = np.empty((len(data.Z) + 2, len(weights)))
            _split_bins(bins, odds, self.means, self.moments, work)
        self._move(proposals, weights)

    def update_prior(self) -> None:
        """Set Psi to its conditional mean, and take a leave-one-out fixed-point step for beta."""
        d, shared = len(self.Psi), self._compute_precisions()[self.counts[: self.size] > 1]
        precision, hyper_dof = shared.sum(0), d - 0.6
        ridge = _GIBBS.prior_precision * hyper_dof / self.nu + 1e-13 * precision.trace()
        precision.flat[:: d + 1] += ridge
        self.Psi = (hyper_dof + self.nu * len(shared)) * np.linalg.inv(precision)
        if self.data.codes.size:
            counts, betas = self.level_counts, self.pseudocounts / self.frequencies
            totals = self._sum_by_column(counts)
            used = (counts / (np.maximum(counts - 1, 0) / self.pseudocounts + 1)).sum(0)
            expected = (totals / (np.maximum(totals - 1, 0) / betas + 1)).sum(0)
            self.pseudocounts *= (0.5 + self._sum_by_column(used)) / (0.5 * betas + expected)

    def advance(self, round_count: int) -> Self:
        for _ in range(round_count):
            _raise_if_cancelled()
            for _ in range(_GIBBS.sweeps_per_round):
                self.sweep()
            self.update_prior()
        return self

    def compute_log_likelihood(self) -> float:
        """Return the leave-one-out log-likelihood at the last sweep, except for a constant."""
        return float((self.maximum + np.log(self.total_odds)) @ self.data.weights) + self.entropy

    def merge(self, cluster_count: int) -> None:
        """Merge the disjoint pairs that lose the least likelihood, down to `cluster_count`."""

        def compute_losses(counts: _Array, S: _Array) -> _Array:
            return counts * np.linalg.slogdet(S / (self.nu + counts)[:, None, None])[1]

        slots, unmerged = np.arange(self.size), set(range(1, self.size))
        counts, S = self.counts[slots], self.L[slots] @ self.L[slots].mT
        a, b = np.nonzero((slots[:, None] > slots) & (slots > 0))
        totals, deltas = counts[a] + counts[b], self.means[a] - self.means[b]
        between = np.einsum("p,pi,pj->pij", counts[a] * counts[b] / totals, deltas, deltas)
        losses = compute_losses(counts, S)
        costs = compute_losses(totals, S[a] + S[b] + between - self.Psi) - losses[a] - losses[b]
        for source, target in np.column_stack([a, b])[np.argsort(costs)].tolist():
            if self.size - 1 + len(unmerged) > 2 * cluster_count and {source, target} <= unmerged:
                unmerged -= {source, target}
                slots[source] = target
        self.assign(slots[self.labels])

    def select_cluster_count(self) -> None:
        """Merge clusters in stages, and return to the state with the best penalised likelihood.

        With many rows, sweeps alone would take thousands of steps to empty a redundant cluster.
        """
        d, n = len(self.Psi), self.data.weights.sum()
        penalty = _GIBBS.merge_penalty * d * math.log(n)
        states, count = {}, self.size - 1
        while count:
            self.merge(count)
            self.advance(math.ceil(_GIBBS.merge_rounds * math.cbrt(n) / max(d, 1)))
            score = self.compute_log_likelihood() - penalty * count
            states[score] = copy.deepcopy((self.labels, self.Psi, self.pseudocounts, self.data.Z))
            count = int(_GIBBS.merge_ratio * count)
        labels, self.Psi, self.pseudocounts, self.data.Z[:] = states[max(states)]
        self.assign(labels)

    def draw(self) -> _Mixture:
        """Run one round, and return the clusters as in `_Posterior`."""
        slots, tables = np.arange(1, self.advance(1).size), None
        if self.data.codes.size:
            tables = self.level_counts[1:] + self.pseudocounts
            tables /= self._sum_by_column(tables)
        return _Mixture.from_factors(self.counts[slots], self.means[slots], self.L[slots], tables)


def _start_chain(data: _Dataset, max_clusters: float, rng: np.random.Generator) -> _Chain:
    """Start with each row in the cluster of the nearest of some random rows."""
    d, n = data.Z.shape
    if data.is_missing.any():  # otherwise clusters would form around the errors of the start values
        data = _Chain(data, np.ones(n, np.intp), False, rng).advance(_GIBBS.draw_count).data
    count = min(max_clusters, n / (d + 1), _GIBBS.max_clusters)
    order, count = np.argsort(data.Z[:1].sum(0)), max(int(count), 1)
    fractions = (np.arange(count) + rng.random(count)) / count  # stratified along the first column
    centres = order[_normalize(data.weights)[order].cumsum()[:-1].searchsorted(fractions)]
    distances = (data.Z[:, centres] ** 2).sum(0) - 2 * data.Z.T @ data.Z[:, centres]
    for codes in data.codes.T:
        distances += 4 * (codes[:, None] != codes[centres])  # like a distance of 2 deviations
    return _Chain(data, 1 + distances.argmin(1), True, rng)


def _sample_posterior(data: _Dataset, max_clusters: int, rng: Any) -> tuple[_Posterior, _Chain]:
    """Return the draws of several chains, in standardised coordinates, and the last chain."""
    d, n = len(data.Z), data.weights.sum()
    parameter_count = (d + 1) * (d + 2) / 2 + 10 * data.code_offsets[-1]
    is_merged = n > _GIBBS.merge_rows * parameter_count
    count = min(_GIBBS.initial_clusters[not is_merged] * math.sqrt(n), max_clusters)

    def run_chain(rng: np.random.Generator) -> tuple[list[_Mixture], _Chain]:
        chain = _start_chain(data, count, rng)
        chain.can_grow = n > _GIBBS.growth_rows * d * d
        if is_merged or not chain.can_grow:
            chain.select_cluster_count()
        chain.advance(_GIBBS.burn_in[not is_merged])
        return [chain.draw() for _ in range(_GIBBS.draw_count)], chain

    is_large = data.Z.size + data.codes.size > 5000
    results = _map_threads(run_chain, rng.spawn(_GIBBS.chain_count), is_large)
    draws = [draw for draws, _ in results for draw in draws]
    return _collect_draws(draws), results[-1][1]


def _collect_draws(draws: list[_Mixture]) -> _Posterior:
    counts = np.concatenate([draw.weights for draw in draws])
    clusters = replace(_Mixture.combine([1] * len(draws), draws), weights=counts)
    draw_indices = np.repeat(np.arange(len(draws)), list(map(len, draws)))
    return _Posterior(clusters, _GIBBS.extra_dof - 1 + counts.clip(1), draw_indices)


def _shrink_correlations(clusters: _Mixture) -> _Mixture:
    """Shrink each cluster's correlation matrix toward I, by generalised cross-validation."""
    if clusters.d <= 3:  # there are too few correlations to overfit
        return clusters
    d, counts, ridges = clusters.d, clusters.weights[:, None], np.geomspace(1e-13, 10, 29)
    stds = np.linalg.norm(clusters.factors, axis=2, keepdims=True)
    R = (clusters.factors / stds) @ (clusters.factors / stds).mT
    eigenvalues = np.linalg.eigvalsh(R).clip(0)[:, None]
    shifted = eigenvalues + ridges[:, None]
    distances = (eigenvalues / shifted).sum(2)  # the mean squared one of the cluster's rows
    held_out = distances / (1 - distances / counts.clip(d + 1))
    losses = (np.log(shifted).sum(2) + d * np.log(held_out)) * (counts > d)
    ridge = ridges[losses.argmin(1), None, None]
    L = np.linalg.cholesky((R + ridge * np.eye(d)) / (1 + ridge))
    return replace(clusters, factors=stds * L)


def _average_draws(posterior: _Posterior) -> _Mixture:
    """Return the posterior predictive density. A t with few degrees of freedom is two Gaussians.

    Outliers are left to the tail, since a cluster around one would make it look ordinary.
    """
    clusters, dofs = posterior.clusters, posterior.dofs[:, None]
    counts, s, is_heavy = clusters.weights[:, None], np.sqrt(2 / dofs), dofs < 50
    radii = (abs(clusters.means) + clusters.margins[1].T).max(1, initial=0, keepdims=True)
    n = counts.sum() / (posterior.draw_indices[-1] + 1)
    is_outlier = (radii > _GIBBS.outlier_radius) & (counts < min(clusters.d, 0.02 * n))
    weights = counts * ~is_outlier * np.where(is_heavy, [0.8, 0.2], [1, 0])
    variances = np.exp(s * s / 2 + is_heavy * s * [-0.5, 2]) * (1 + 1 / counts.clip(1)) / dofs
    doubled = clusters.select(np.arange(len(clusters)).repeat(2))
    return replace(doubled, scales=np.sqrt(variances).ravel()).reweight(_normalize(weights.ravel()))


def _add_tail(mixture: _Mixture, chain: _Chain, dof: float) -> _Mixture:
    """Add a new cluster's predictive density, which is a t distribution and so has a power tail."""
    weights = _normalize(_TAIL_SCALES**-dof * np.exp(-0.5 * dof / _TAIL_SCALES**2))
    means = np.zeros((len(weights), mixture.d))
    tables = np.tile(chain.frequencies, (len(weights), 1))
    tail = _Mixture.from_isotropic(weights, 0.8 * _TAIL_SCALES, means, tables)
    tail = tail.transform(means[0], chain.data.base_factor)
    return _Mixture.combine([chain.data.weights.sum(), 1], [mixture, tail])


def _complete_sample(sample: _Sample, schema: _Schema, data: _Encoded, chain: _Chain) -> _Sample:
    """Return the sample with its missing values drawn as in the next state of a chain."""
    clusters, frame = chain.draw(), data.frame
    whitened = np.linalg.solve(frame.free_factor, chain.data.Z * frame.stds[:, None])
    Y = frame.centre + (frame.factor[:, frame.free] @ whitened).T
    uniforms = chain.rng.random(data.codes.shape)
    codes = clusters.draw_codes(chain.labels - 1, uniforms, schema.code_offsets)
    X = schema.decode(Y, codes, sample.X)
    return _Sample(X, sample.weights, np.where(np.isnan(sample.X), X, sample.dequantized))


# -- Fitting the column transforms -----------------------------------------------------------------


class _TransformConfig(NamedTuple):
    """Tuned on the real tables of the fidelity benchmark."""

    max_leak: float = 5e-4  # the probability below 0 for a column that has no negative value
    max_rows: int = 1000  # that decide on the splines, and fewer for under four columns
    min_rows: int = 25  # for a spline or a boundary correction
    pilot_clusters: int = 7  # at the start of a column's own chain
    pilot_rounds: int = 5
    spline_cost: float = 8.0  # in nats
    knots_per_cluster: int = 19
    min_increase: float = 0.02  # over the entire spline, so that gaps in the data keep some width
    strip_rows: float = 4.0  # times sqrt(n), but at most a quarter, in a boundary correction


_TRANSFORMS = _TransformConfig()


def _bound_column(column: Any, x: _Array, low: float, high: float) -> Any:
    """Return the column with the bounds of its coordinate, whose observed values are x.

    A point mass at 0 below all of x is a bound too, and so is 0 for a grid that starts there.
    """
    step, first = column.step, column.levels[0] if len(column.levels) else math.nan
    if first < x.min() and min(abs(first), abs(first - step)) <= _GRID_TOLERANCE * step:
        low = max(low, first + step)
    elif step and 0 <= x.min() < 1.5 * step:
        low = max(low, 0)
    low, high = column.widen(low, high)
    return replace(column, transform=_Transform(float(low), float(high)))


def _scale_transform(transform: _Transform, x: _Array, weights: _Array) -> _Transform:
    """Return the transform with the scale and the inset that suit the values x."""
    if not transform.bound_count:
        return transform
    distances = np.minimum(x - transform.low, transform.high - x)
    inner, scale = distances > 0, transform.high - transform.low
    if transform.bound_count == 1:
        median = _compute_quantile(distances[inner], weights[inner], 0.5) if inner.any() else 1.0
        scale = median / math.log(2)
    return transform._replace(scale=scale, inset=0.5 * distances[inner].min(initial=scale / len(x)))


def _apply_bounds(
    X: _Array, weights: _Array, schema: _Schema, bounds: _Array, rng: np.random.Generator | None
) -> tuple[_Sample, _Schema]:
    """Give each continuous column its bounds. With `rng`, also dequantise its ties within them."""
    columns, dequantized = list(schema.columns), X.copy() if rng else X
    for k, rows in zip(schema.continuous, schema.encode_levels(X)[1].T, strict=True):
        column = _bound_column(columns[k], x := X[rows, k], *bounds[:, k])
        if rng:
            x = _dequantize(x, column.step, rng)
            dequantized[rows, k] = x = _reflect(x, *column.transform[:2])
        columns[k] = replace(column, transform=_scale_transform(column.transform, x, weights[rows]))
    return _Sample(X, weights, dequantized), replace(schema, columns=columns)


def _find_inliers(x: _Array) -> _Array:
    """Return a mask without the isolated extremes, which a transform would make look ordinary."""
    low, high = np.quantile(x, [0.01, 0.99], method="nearest") if len(x) else (0, 0)
    return abs(x - x.clip(low, high)) <= (high - low or np.inf)


def _is_near_zero(x: _Array) -> bool:
    """Return whether a smooth fit of the non-negative values x would leak below 0."""
    x = x[~np.isnan(x)]
    x = x[_find_inliers(x)] / x.max()  # so that no square overflows
    return x.mean() < -ndtri(_TRANSFORMS.max_leak) * x.std() or 2 * x.min() < np.quantile(x, 0.05)


def _add_splines(schema: _Schema, splines: dict[int, _Spline]) -> _Schema:
    columns = list(schema.columns)
    for k, spline in splines.items():
        columns[k] = replace(columns[k], transform=columns[k].transform._replace(spline=spline))
    return replace(schema, columns=columns)


def _fit_spline(y: _Array, weights: _Array, rng: np.random.Generator) -> _Spline | None:
    """Return the spline that makes y normal, by a 1-D mixture, unless it is nearly so already."""
    if len(y) < _TRANSFORMS.min_rows:
        return None
    centre, low, high = _compute_quantile(y, weights, [0.5, 0.1, 0.9])
    if not (scale := (high - low) / 2.56):
        return None
    Z, no_codes = ((y - centre) / scale).clip(-1e100, 1e100)[None], np.empty((len(y), 0), np.intp)
    data = _Dataset(Z, no_codes, weights, 0 * weights, np.isnan(Z.T), np.zeros(1, int), np.eye(1))
    chain = _start_chain(data, _TRANSFORMS.pilot_clusters, rng)
    draws = [chain.draw() for _ in range(_TRANSFORMS.pilot_rounds)][2:]
    n, variance = weights.sum(), np.cov(Z, aweights=weights, ddof=0)
    normal = n * math.log(n) - n / 2 * (math.log(variance) + _LOG_2PI + 1)
    if chain.compute_log_likelihood() - normal < _TRANSFORMS.spline_cost / 2:
        return None
    fit, last = _average_draws(_collect_draws(draws)), draws[-1]
    stds = last.factors[:, 0] / np.sqrt(last.weights[:, None] + 1)
    knots = np.unique(last.origins + stds * np.linspace(-3, 3, _TRANSFORMS.knots_per_cluster))
    scores = ndtri(fit.cdf(knots[:, None]).clip(1e-12, 1 - 1e-12))
    slopes = np.exp(fit.logpdf(knots[:, None]) + 0.5 * (scores**2 + _LOG_2PI))
    slopes += _TRANSFORMS.min_increase / np.ptp(knots)
    x, indices = np.unique(centre + scale * knots, return_index=True)
    slopes = slopes[indices] / scale
    return _Spline(x, np.append(0, np.cumsum(np.diff(x) * (slopes[1:] + slopes[:-1]) / 2)), slopes)


def _fit_splines(sample: _Sample, schema: _Schema, indices: list[int], rng: Any) -> _Schema:
    """Make these columns normal, if a pilot chain then finds the table more likely.

    Skew, heavy tails and sharp edges then need no clusters, but linear relations become curved.
    """
    sample = sample.subsample(_TRANSFORMS.max_rows * min(sample.X.shape[1], 4) // 4)
    linear = _Encoded(sample, schema)
    splines = {}
    for k, c in zip(indices, schema.get_coordinates(indices), strict=True):
        rows = np.flatnonzero(linear.is_present[:, c])
        rows = rows[_find_inliers(linear.Y[rows, c])]
        if spline := _fit_spline(linear.Y[rows, c], sample.weights[rows], rng):
            splines[k] = spline
    if not splines:
        return schema

    def run_pilot(data: _Encoded, labels: _Array | None) -> tuple[float, _Array]:
        chain = _start_chain(_Dataset.from_encoded(data), _TRANSFORMS.pilot_clusters, rng)
        chain.assign(chain.labels if labels is None else labels)
        chain.advance(_TRANSFORMS.pilot_rounds)
        log_stds = data.is_present[:, data.frame.free] @ np.log(data.frame.stds)
        log_jacobian = (data.log_jacobians - log_stds) @ data.weights
        return chain.compute_log_likelihood() + log_jacobian, chain.labels

    curved = _add_splines(schema, splines)
    score, labels = run_pilot(_Encoded(sample, curved), None)
    gain = score - run_pilot(linear, labels)[0]  # from the same clusters, which reduces the noise
    return curved if gain > _TRANSFORMS.spline_cost * len(splines) else schema


def _fit_boundary_corrections(
    transform: _Transform, x: _Array, weights: _Array, marginal: _Mixture
) -> Iterator[_BoundaryCorrection]:
    """Yield one for each bound beside which the values x are uniform. `marginal` is their fit."""
    n = _compute_effective_size(weights)
    row_count = min(_TRANSFORMS.strip_rows * math.sqrt(n), n / 4)
    for direction, bound in (1.0, transform.low), (-1.0, transform.high):
        if n < _TRANSFORMS.min_rows or not math.isfinite(bound):
            continue
        distances = direction * (x - bound)
        width = float(_compute_quantile(distances, weights, row_count / n))
        if not (inside := distances < width).any():
            continue
        imbalance = np.average(distances[inside], weights=weights[inside]) / width - 0.5
        side = replace(marginal, origins=direction * marginal.origins)
        end = direction * transform.forward(np.array([bound + direction * width]))[0]
        mass = float(side.cdf(end[:, None])[0])
        if abs(imbalance) * math.sqrt(12 * row_count) < _MARGINALS.epsilon and 0 < mass < 0.5:
            yield _BoundaryCorrection(direction, bound, width, side, end.item(), mass)


def _finish_columns(mixture: _Mixture, sample: _Sample, schema: _Schema, bounds: _Array) -> _Schema:
    """Correct the density at the user's bounds, and calibrate `pdf` on each grid."""
    columns = list(schema.columns)
    for c, k in enumerate(schema.continuous):
        if not (k in schema.gridded or np.isfinite(bounds[:, k]).any()):
            continue
        column, weights = columns[k], mixture.weights
        rows = schema.select([k]).encode_levels(sample.X[:, [k]])[1][:, 0]
        if k in schema.discrete:
            weights = _normalize(weights * mixture.tables[:, schema.get_codes(k)][:, -1])
        means, stds = mixture.margins
        marginal = _Mixture.from_factors(weights, means[c, :, None], stds[c, :, None, None])
        if np.isfinite(bounds[:, k]).any():
            x, weights = sample.dequantized[rows, k], sample.weights[rows]
            corrections = list(_fit_boundary_corrections(column.transform, x, weights, marginal))
            column = replace(column, transform=column.transform._replace(corrections=corrections))
        if k in schema.gridded:
            column = _calibrate_grid(column, sample.X[rows, k], marginal)
        columns[k] = column
    return replace(schema, columns=columns)


def _calibrate_grid(column: _GridColumn, x: _Array, marginal: _Mixture) -> _GridColumn:
    """Return the column with factors that make the density times the step each cell's mass."""
    low, high = (np.quantile(x, [0.001, 0.999]) - column.origin) / column.step
    if high - low > 100:  # the cells are too narrow to matter
        return column
    values = np.unique(column.round(column.origin + column.step * np.arange(low - 3, high + 4)))
    edges = np.append(values, values[-1] + column.step) - column.step / 2
    masses = np.diff(marginal.cdf(column.transform.forward(edges, is_inset=False)[0][:, None]))
    y, log_jacobians = column.forward(values)
    logs = marginal.logpdf(y[:, None]) + log_jacobians + math.log(column.step)
    if abs(masses - np.exp(logs)).max() < 1e-3:
        return column
    factors = np.where(masses > 1e-9, np.log(masses.clip(1e-9)) - logs, 0).clip(-3, 3)
    padded = np.concatenate([edges[:1], values, edges[-1:]])
    return replace(column, calibration=(padded, np.pad(factors, 1)))


# -- Pruning ---------------------------------------------------------------------------------------
# The average has hundreds of kernels, most of them near duplicates. Stepwise regression selects a
# few whose sum q matches its density p, by the mean of (q / p - 1)^2 at probe points. That is
# Pearson's chi-squared divergence, which bounds the error in every region at once.


class _PruningConfig(NamedTuple):
    """Tuned on the known densities of the benchmarks, with other samples."""

    max_columns: int = 3  # with more, few kernels cannot match
    max_passes: int = 30  # that replace the kernels whose weights are negative
    probes_per_candidate: int = 6
    probe_count: float = 100.0  # per column, times n^(1/4)
    tolerance: float = 0.03  # the divergence may be this over n, per kernel and column,
    max_divergence: float = 0.03  # but at most this. Otherwise there is no pruning,
    max_draws: int = 6  # and this many draws are averaged. All 20 gain about 0.01 nats a row


_PRUNING = _PruningConfig()


def _select_forward(S: _Array, selected: list[int], tolerances: _Array) -> list[int]:
    """Add the kernel that reduces the residual most, until that is within tolerances[count].

    S is the Gram matrix of the kernels and then the target. This is a pivoted Cholesky method.
    """
    R = np.zeros((len(tolerances), len(S)))
    factor = np.linalg.cholesky(S[np.ix_(selected, selected)])
    R[: len(selected)] = np.linalg.solve(factor, S[selected])
    squares, products = S.diagonal() - (R**2).sum(0), S[-1] - R[:, -1] @ R  # of the residuals
    while squares[-1] > tolerances[k := len(selected)] and k + 1 < len(tolerances):
        gains = products * abs(products) / (abs(squares) + 1e-300)
        gains[[*selected, -1]] = 0
        if gains[j := int(gains.argmax())] <= 0:
            break
        R[k] = (S[j] - R[:k, j] @ R[:k]) / math.sqrt(squares[j])
        squares -= R[k] ** 2
        products -= R[k, -1] * R[k]
        selected = [*selected, j]
    return selected


def _select_stepwise(S: _Array, tolerances: _Array) -> _Array:
    """Return the weights of such a selection. Kernels with negative ones are replaced."""
    selected: list[int] = []
    for _ in range(_PRUNING.max_passes):
        proposed = selected = _select_forward(S, selected, tolerances)
        while True:
            weights = np.linalg.solve(S[np.ix_(selected, selected)], S[selected, -1])
            if (weights > 0).all():
                break
            selected = list(compress(selected, weights > 0))
        if selected == proposed:
            break
    return np.bincount(np.array(selected, np.intp), weights, len(S) - 1)


def _prune(posterior: _Posterior, data: _Dataset, max_kernels: int) -> _Mixture | None:
    """Return the average of the draws in few kernels, or None if few cannot match it."""
    if (column_count := len(data.Z) + data.codes.shape[1]) > _PRUNING.max_columns:
        return None
    mixture, n = _average_draws(posterior), data.weights.sum()
    probe_count = int(_PRUNING.probe_count * column_count * max(n, 100) ** 0.25)
    _, Z, codes = mixture.draw_quasi_random(probe_count, data.code_offsets)
    size = probe_count // _PRUNING.probes_per_candidate
    inclusions = _compute_inclusion_probabilities(mixture.weights**0.5, size)
    pool = mixture.select(np.diff(np.floor(0.5 + inclusions.cumsum()), prepend=0) > 0)
    ratios = pool.select(np.append(np.arange(len(pool)), -1)).compute_log_terms(Z, codes)
    ratios -= mixture.logpdf(Z, codes)
    np.exp(ratios.clip(-100, 0, ratios), ratios)[-1] = 1  # the last row is the target
    S = ratios @ ratios.T / len(Z)
    S.flat[: -1 : len(S) + 1] += 1e-7 * (S.diagonal()[:-1] + pool.weights**2)  # for duplicates
    sizes = np.arange(1, min(max_kernels, len(pool)) + 2)
    tolerances = _PRUNING.tolerance * column_count * sizes / n
    weights = _select_stepwise(S, np.minimum(tolerances, _PRUNING.max_divergence))
    limit = min(_PRUNING.max_divergence, 5 * tolerances[np.count_nonzero(weights)])
    is_match = S[-1, -1] - S[-1, :-1] @ weights <= limit
    return pool.reweight(_normalize(pool.weights * weights)) if is_match else None


def _thin_draws(posterior: _Posterior, max_clusters: int, max_draws: float) -> _Posterior:
    """Return evenly spaced draws, with about `max_clusters` at most but at least one draw."""
    clusters, dofs, indices = posterior
    total = indices[-1] + 1
    count = min(max(max_clusters * total // len(indices), 1), total, max_draws)
    draws = total - 1 - np.arange(count) * total // count
    mask = np.isin(indices, draws)
    _, indices = np.unique(indices[mask], return_inverse=True)
    return _Posterior(clusters.select(mask), dofs[mask], indices)


def _match_level_frequencies(mixture: _Mixture, sample: _Sample, schema: _Schema) -> _Mixture:
    """Scale the tables until each level has its frequency (iterative proportional fitting)."""
    if not schema.discrete:
        return mixture
    offsets, cells = schema.code_offsets, np.zeros(len(sample.X), np.intp)
    codes = schema.encode_levels(sample.X)[0]
    frequencies = _count_levels(codes, _normalize(sample.weights), cells, offsets[-1])[0] + 1e-12
    weights, tables = mixture.weights, mixture.tables.copy()
    for start, stop in list(pairwise(offsets)) * 8:
        joint = weights[:, None] * tables[:, start:stop]
        joint *= frequencies[start:stop] / (joint.sum(0) + 1e-300)
        weights = joint.sum(1) + 1e-300
        tables[:, start:stop] = joint / weights[:, None]
    return replace(mixture, weights=_normalize(weights), tables=tables)


def _adjust_smoothing(mixture: _Mixture, data: _Encoded, factor: float) -> _Mixture:
    """Return the mixture with more or less smoothing, like a kernel estimate's bandwidth factor."""
    if factor > 1:  # the variance that Scott's kernel would gain is added to every kernel
        bandwidth = _BANDWIDTH_RULES["scott"](data.weights.sum(), mixture.d)
        L, added = mixture.get_factors(slice(None)), bandwidth * data.frame.factor
        scales = np.hypot.reduce(added, 1)[:, None]  # so that no square overflows
        L, added = L / scales, added / scales
        L = scales * np.linalg.cholesky(L @ L.mT + (factor**2 - 1) * added @ added.T)
        return _Mixture.from_factors(mixture.weights, mixture.means, L, mixture.tables)
    # Each row gets a narrowed copy of the kernel that explains it best. That keeps the covariance.
    rows = np.arange(len(data.Y))[:: 1 + len(data.Y) // _MARGINALS.max_rows]
    components = mixture.compute_log_terms(data.Y[rows], data.codes[rows]).argmax(0)
    rows, width = rows[np.argsort(components)], factor**2
    kernels = mixture.select(np.sort(components))
    scores = np.matvec(np.linalg.inv(kernels.factors)[kernels.groups], data.Y[rows] - kernels.means)
    offsets = kernels.offsets + math.sqrt(1 - width**2) * scores
    narrowed = replace(kernels, scales=width * kernels.scales, offsets=offsets)
    return _Mixture.combine([1, 1], [narrowed.reweight(data.weights[rows]), mixture])


# -- The SVM on the marginals ----------------------------------------------------------------------
# The regions are events in one column, and the four cells of every two such events. They are too
# many to solve for at once, so the SVM takes the worst, and then those that are still outside the
# tube (cutting planes). Narrower kernels are added first, so that it has weights to move.
# A model's probabilities are counted in quasi-random draws, which suits every type of column.


class _MarginalConfig(NamedTuple):
    """Tuned on the real tables of the fidelity benchmark."""

    epsilon: float = 3.0  # the tube's default half-width in standard errors,
    many_columns: int = 20  # which widens beyond this many, since chance alone would exceed it,
    isotropic_epsilon: float = 0.1  # and that for a given bandwidth
    C: float = 10.0
    target: float = 0.6  # the fraction of the tube that the SVM aims for
    cuts: tuple[float, ...] = (0.02, 0.05, 0.1, 0.175, 0.25, 0.33, 0.41, 0.5)  # from either end
    paired_cuts: tuple[float, ...] = (0.1, 0.25, 0.5)
    end_margin: float = 0.04  # the outer cuts lie beyond the data by this fraction of its radius
    paired_labels: int = 12  # the most frequent of a column
    max_paired: int = 500
    max_rows: int = 5000  # so the tube narrows no further
    draws_per_row: int = 10
    narrow_count: int = 1200  # narrowed kernels, in batches that are each narrowed
    batch_count: int = 10
    regions_per_batch: int = 2  # in the columns of this many violated regions,
    narrowing: float = 0.5  # to this fraction of their width
    retained: float = 0.05  # the fraction of the smooth fit that always stays, for its tails
    regions_per_round: int = 60
    max_rounds: int = 6
    max_layers: int = 3  # times that narrowed kernels may be added. More overfit


_MARGINALS = _MarginalConfig()


class _Event(NamedTuple):
    """The rows whose value in a column is at most `value`, or else equal to it."""

    column: int
    value: Any
    is_paired: bool = False  # with the events of other columns
    is_equality: bool = False
    partner: int | None = None  # then it is the pairs of labels that are not in the array `value`


class _MarginalRegions:
    """First each event alone, and then the four cells of every two paired events."""

    def __init__(self, sample: _Sample, schema: _Schema, non_negative: list[int]) -> None:
        X, self.schema = sample.X, schema
        columns = dict.fromkeys(schema.continuous + schema.discrete)
        self.events = [e for k in columns for e in self._list_events(k, X[:, k], sample.weights)]
        for j, k in combinations(schema.labelled, 2):
            pairs, counts = np.unique(X[:, j] * _MAX_LEVELS + X[:, k], return_counts=True)
            is_complete = len(pairs) == schema.columns[j].code_count * schema.columns[k].code_count
            if not is_complete and np.sum(counts == 1) < 0.01 * len(X):  # new pairs are then rare
                self.events.append(_Event(j, pairs, partner=k))
        self.negative = slice(len(self.events), len(self.events) + len(non_negative))
        self.events += [_Event(k, -1e-300) for k in non_negative]
        self.paired = np.flatnonzero([e.is_paired for e in self.events])[: _MARGINALS.max_paired]
        indices = np.array([self.events[i].column for i in self.paired])
        self.pairs = np.argwhere(indices[:, None] < indices)

    def _list_events(self, k: int, x: _Array, weights: _Array) -> list[_Event]:
        if k in self.schema.labelled:
            order = np.argsort(-np.bincount(x.astype(np.intp), weights), kind="stable")
            return [_Event(k, x, i < _MARGINALS.paired_labels, True) for i, x in enumerate(order)]
        values, fractions = np.unique(x), np.array(_MARGINALS.cuts)
        cuts = _compute_quantile(x, weights, np.append(fractions, 1 - fractions))
        ends, half_step = values[[0, -1]], np.median(np.diff(values)) / 2 if len(values) > 1 else 0
        margins = np.maximum(_MARGINALS.end_margin * abs(ends - cuts[-1]), half_step)
        column, cells = self.schema.columns[k], np.empty(0)
        if len(values) <= _SCHEMA.max_irregular_levels:
            cuts = (cuts + values.take(values.searchsorted(cuts) + 1, mode="clip")) / 2
            cells = np.unique(column.round(values)) if k in self.schema.gridded else cells
        elif k in self.schema.gridded:
            cuts = cuts + _GRID_TOLERANCE * column.step
        paired = set(cuts[np.tile(np.isin(fractions, _MARGINALS.paired_cuts), 2)])
        events = [_Event(k, x, x in paired) for x in np.union1d(cuts, ends + margins * [-1, 1])]
        return events + [_Event(k, x, is_equality=True) for x in cells]

    def compute_indicators(self, X: _Array) -> _Array:
        """Return whether each event holds for each row."""
        columns, indicators = X.T.copy(), np.empty((len(self.events), len(X)), bool)
        for (k, value, _, is_equality, partner), out in zip(self.events, indicators, strict=True):
            if partner is not None:
                out[:] = ~np.isin(columns[k] * _MAX_LEVELS + columns[partner], value)
            elif is_equality:
                np.less_equal(abs(columns[k] - value), self.schema.columns[k].step / 2, out)
            else:
                np.less_equal(columns[k], value, out)
        return indicators

    def compute_fractions(self, indicators: _Array, weights: _Array) -> _Array:
        """Return every region's probability, for rows with weights that sum to 1."""
        weights = weights.astype(np.float32)
        chunks = _split_rows(len(indicators), len(weights))
        single = np.concatenate([indicators[rows].astype(np.float32) @ weights for rows in chunks])
        scaled = indicators[self.paired] * np.sqrt(weights)
        both = (scaled @ scaled.T)[tuple(self.pairs.T)]
        p, q = single[self.paired][self.pairs.T]
        cells = both, p - both, q - both, 1 - p - q + both
        return np.concatenate([single, *cells], dtype=float).clip(0, 1)

    def get_events(self, region: int) -> list[tuple[int, bool]]:
        """Return the indices of a region's events, and for each whether it is negated."""
        if region < len(self.events):
            return [(region, False)]
        cell, pair = divmod(region - len(self.events), len(self.pairs))
        return list(zip(self.paired[self.pairs[pair]], (cell > 1, cell % 2 == 1), strict=True))

    def get_columns(self, region: int) -> set[int]:
        events = [self.events[i] for i, _ in self.get_events(region)]
        return {k for event in events for k in (event.column, event.partner) if k is not None}

    def describe(self, region: int, names: Sequence[Any]) -> dict[Any, Any]:
        """Return a region as a box for `probability`."""
        box: dict[Any, Any] = {}
        for index, is_negated in self.get_events(region):
            k, value, _, is_equality, partner = self.events[index]
            column = self.schema.columns[k]
            if partner is not None:
                box[names[k], names[partner]] = "never seen together"
            elif k in self.schema.labelled:
                labels = column.to_cells(column.levels[(column.levels == value) ^ is_negated])
                box[names[k]] = set(labels) if column.dtype == "ordered" else labels
            else:
                is_level = column.select_levels(value, value)
                offset = 2 * column.tolerances[is_level].sum() + _GRID_TOLERANCE * column.step
                end = np.array([value + is_negated * offset])
                end = column.to_cells(end)[0] if column.time_format else end.item()
                box[names[k]] = (end, None) if is_negated else (end if is_equality else None, end)
        return box


class _MarginalConstraints:
    """A sample's probabilities in the marginal regions, and the SVM that constrains a fit."""

    def __init__(
        self,
        sample: _Sample,
        schema: _Schema,
        non_negative: list[int],
        multiplicity: float,
        epsilon: float,
    ) -> None:
        sample = sample.subsample(4 * _MARGINALS.max_rows)  # its own noise is half a standard error
        self.sample, self.schema, self.epsilon = sample, schema, epsilon
        self.n = min(multiplicity * sample.weights.sum(), _MARGINALS.max_rows)
        self.draw_count = _MARGINALS.draws_per_row * max(int(self.n), 300)
        self.regions = regions = _MarginalRegions(sample, schema, non_negative)
        # A tied value stands for some that were rounded to it, from either side of a cut there.
        X, above, weights = sample.X, sample.X.copy(), _normalize(sample.weights)
        for k, rows in zip(schema.continuous, schema.encode_levels(X)[1].T, strict=True):
            above[rows, k] = np.nextafter(X[rows, k], np.inf)
            if k in schema.gridded:
                rounded = schema.columns[k].round(sample.dequantized[rows, k])
                above[rows, k] = np.maximum(X[rows, k], rounded)
        low = regions.compute_fractions(regions.compute_indicators(above), weights)
        high = regions.compute_fractions(regions.compute_indicators(X), weights)
        self.F, self.tie_margins = (low + high) / 2, abs(high - low) / 2
        self.errors = _Tube(self.F, self.n, 1.0).eps
        self.errors[regions.negative] = _TRANSFORMS.max_leak

    def get_tube_plot(self) -> _TubePlot:
        """Return the tube along the first continuous column, whose events come first."""
        events, k = self.regions.events[: self.regions.negative.start], self.schema.continuous[0]
        cuts = np.array([e.value for e in events if e.column == k and not e.is_equality])
        eps = self.epsilon * self.errors + self.tie_margins
        return _TubePlot(0, cuts, self.F[: len(cuts)], eps[: len(cuts)], None)

    def _draw_indicators(self, mixture: _Mixture, n: int) -> _Pair:
        components, Y, codes = mixture.draw_quasi_random(n, self.schema.code_offsets)
        return components, self.regions.compute_indicators(self.schema.decode(Y, codes))

    def _compute_residuals(self, probabilities: _Array) -> _Array:
        """Return them in standard errors: the larger of those that the sample and the fit imply."""
        errors = np.maximum(self.errors, _Tube(probabilities, self.n, 1.0).eps)
        errors[self.regions.negative] = _TRANSFORMS.max_leak
        return (abs(probabilities - self.F) - self.tie_margins) / errors

    def _narrow_kernels(self, mixture: _Mixture, violated: _Array, rng: Any) -> _Mixture:
        """Return narrower kernels at draws from the mixture, whose sum is about the same density.

        Each stays wide in the columns where the fit is right, so that it generalises there.
        """
        schema, width, batches = self.schema, _MARGINALS.narrowing, []
        size = _MARGINALS.narrow_count // _MARGINALS.batch_count
        for _ in range(_MARGINALS.batch_count):
            regions = [violated[0], *rng.choice(violated, _MARGINALS.regions_per_batch - 1)]
            columns = set().union(*map(self.regions.get_columns, regions))
            given = schema.get_coordinates(sorted(columns))
            order = given + [c for c in range(mixture.d) if c not in given]
            components = mixture.draw_components((np.arange(size) + rng.random()) / size)
            kernels = replace(mixture.select(components), weights=np.ones(size)).marginal(order)
            noise = kernels.scales[:, None] * rng.standard_normal((size, len(given)))
            kernels.offsets[:, : len(given)] += math.sqrt(1 - width**2) * noise
            kernels.offsets[:, : len(given)] /= width
            kernels.factors[:, :, : len(given)] *= width
            for k in columns & set(schema.discrete):
                table = kernels.tables[:, schema.get_codes(k)]
                levels = _draw_categorical(table, rng)
                table *= _MARGINALS.retained
                table[np.arange(size), levels] += 1 - _MARGINALS.retained
            batches.append(kernels.marginal(np.argsort(order).tolist()))
        return _Mixture.combine([1] * len(batches), batches)

    def _compute_leaks(self, kernels: _Mixture, region: int) -> _Array:
        """Return each kernel's mass below 0, which a few draws would often miss."""
        c = self.schema.continuous.index(self.regions.events[region].column)
        ends, (means, stds) = np.zeros((1, len(self.schema.columns))), kernels.margins
        return _compute_normal_cdf((self.schema.forward_ends(ends, 0)[0, c] - means[c]) / stds[c])

    def _solve(
        self, smooth: _Mixture, before: _Array, C: float, rng: Any
    ) -> tuple[_Mixture, Any, float]:
        """Add narrower kernels, and solve for the worst regions until none is outside the tube."""
        config, regions, residuals = _MARGINALS, self.regions, self._compute_residuals(before)
        violated = np.argsort(-residuals)[: np.count_nonzero(residuals > self.epsilon)]
        narrow = self._narrow_kernels(smooth, violated, rng)
        kernels = _Mixture.combine([1, 1], [smooth, narrow])
        n = max(self.draw_count, 2 * config.draws_per_row * len(narrow))
        components, indicators = self._draw_indicators(kernels, n)
        drawn, starts, counts = np.unique(components, return_index=True, return_counts=True)
        widths = config.target * self.epsilon * self.errors + self.tie_margins
        widths[regions.negative] = 0

        active, A = list[int](), []
        for _ in range(config.max_rounds):
            residuals[active] = 0
            new = np.flatnonzero(residuals > config.target * self.epsilon)
            for region in new[np.argsort(-residuals[new])[: config.regions_per_round]].tolist():
                events = regions.get_events(region)
                inside = np.all([indicators[i] ^ is_negated for i, is_negated in events], 0)
                masses = np.add.reduceat(inside, starts, dtype=np.int32) / counts
                if regions.negative.start <= region < regions.negative.stop:
                    masses = np.maximum(masses, self._compute_leaks(kernels, region)[drawn])
                A.append((1 - config.retained) * masses + config.retained * before[region])
                active.append(region)
            tube = _Tube(self.F[active], self.n, 0.0)
            tube.eps, tube.r = widths[active], len(active) * self.errors[active] ** 2
            svm = _solve_svm(np.array(A), counts / n, tube, C, 0.01)
            after = regions.compute_fractions(indicators, np.repeat(svm.beta / counts, counts))
            residuals = self._compute_residuals(after + config.retained * (before - after))
            if residuals.max() <= self.epsilon:
                break
        weights = (1 - config.retained) * np.bincount(drawn, svm.beta, len(kernels))
        weights[: len(smooth)] += config.retained * smooth.weights
        return kernels.reweight(weights), np.compress(svm.alpha, active), svm.gap

    def apply(
        self, mixture: _Mixture, C: float, names: Any, rng: Any
    ) -> tuple[_Mixture, _Array, float]:
        """Return the constrained fit, the regions that are support vectors, and the duality gap."""
        support, gap = np.empty(0, np.intp), 0.0
        for layer in range(_MARGINALS.max_layers + 1 if C else 0):
            _, indicators = self._draw_indicators(mixture, self.draw_count)
            uniform = np.full(self.draw_count, 1 / self.draw_count)
            probabilities = self.regions.compute_fractions(indicators, uniform)
            del indicators
            if (residuals := self._compute_residuals(probabilities)).max() <= self.epsilon:
                break
            if layer < _MARGINALS.max_layers:
                mixture, regions, gap = self._solve(mixture, probabilities, C, rng)
                mixture = _match_level_frequencies(mixture, self.sample, self.schema)
                support = np.union1d(support, regions)
            elif residuals.max() > self.epsilon + 1:  # by three times the error of the draws
                worst = int(residuals.argmax())
                _warn(
                    "the SVM ended with a region outside its tube: "
                    f"{self.regions.describe(worst, names)} has probability "
                    f"{probabilities[worst]:.3g}, against {self.F[worst]:.3g} in the data"
                )
        return mixture, support, gap


# -- Isotropic kernels -----------------------------------------------------------------------------
# These are the classical estimates, in whitened coordinates.


def _build_kernels(data: _Encoded, Z: _Array, max_kernels: float) -> _Mixture:
    """Return a kernel for each row or cell of rows. Its scale is those rows' standard deviation.

    The tables are smoothed, to allow for as many new combinations of levels as there are unique
    ones (Good and Turing).
    """
    weights, codes, code_count = data.weights, data.codes, data.code_offsets[-1]
    combinations = np.zeros(len(Z), np.intp)
    for column in codes.T:
        combinations = np.unique(combinations * code_count + column, return_inverse=True)[1]
    cells = np.arange(len(Z)) if Z.shape[1] else combinations
    if cells.max() >= max_kernels:  # each level has a random position, so that cuts separate them
        size = min(code_count, 40)
        positions = np.random.default_rng(0).standard_normal((code_count, size))
        features = sum((positions[column] for column in codes.T), np.zeros((len(Z), size)))
        cells = _partition(np.hstack([Z, features]), weights, int(max_kernels))
    totals, means, variances = _summarize_cells(Z, weights, cells)
    tables = _count_levels(codes, weights, cells, code_count) / totals[:, None]
    if code_count:
        counts = np.bincount(combinations, weights)
        smoothing = max(counts[counts < 1.5].sum(), 0.01) / (weights.sum() + 1) / codes.shape[1]
        tables += smoothing * (_normalize(totals) @ tables - tables)
    return _Mixture.from_isotropic(_normalize(totals), np.sqrt(variances), means, tables)


def _select_parzen_bandwidth(sample: _Sample, schema: _Schema, frame: _RobustFrame) -> float:
    """Maximise the leave-one-out likelihood of some rows, and scale the result to all of them."""
    data = _Encoded(sample.subsample(_TRANSFORMS.max_rows), schema)
    (n, d), Z = (len(data.Y), len(frame.free)), frame.whiten(data.Y)
    kernels, rows = _build_kernels(data, Z, math.inf), np.arange(n)[:: 1 + n // 400]
    distances: Any = sum(np.subtract.outer(z[rows], z) ** 2 for z in Z.T)
    levels = replace(kernels, scales=np.ones(n)).marginal([])
    factors = np.exp(levels.compute_log_terms(Z[rows, :0], data.codes[rows]).T).astype("f")
    factors[range(len(rows)), rows], distances[range(len(rows)), rows] = 0, np.inf
    nearest = distances.min(1).clip(None, 1e100)
    outlier_logs = -(d + 3) / 2 * np.log1p(nearest / 3) - math.log(n)  # so that none decides alone
    min_bandwidth = 0.03 ** (1 / math.sqrt(d)) * n ** (-1 / (d + 4))
    bandwidths = np.geomspace(_THESIS.max_bandwidth, min_bandwidth, 16)
    scores = np.empty(len(bandwidths))
    excess = (distances - nearest[:, None]).clip(None, 1e30).astype("f")
    outlier_logs += np.log(factors.sum(1) + 1e-30)
    for i, h in enumerate(bandwidths.tolist()):
        sums = np.vecdot(np.exp((excess / (-2 * h * h)).clip(-60)), factors)
        logs = np.log(sums + 1e-30) - nearest / (2 * h * h) - d * math.log(h)
        scores[i] = np.logaddexp(logs, outlier_logs) @ data.weights[rows]
    rate = (data.weights.sum() / _compute_effective_size(sample.weights)) ** (1 / (d + 4))
    return float(softmax(scores) @ bandwidths * rate)


class _HalfSpaces(NamedTuple):
    """The regions {z: directions[w] . z <= cuts[w, q]}, with the interface of `_Orthants`."""

    directions: _Array  # the first is along the first axis
    cuts: _Array

    @classmethod
    def from_sample(cls, Z: _Array, weights: _Array, rng: np.random.Generator) -> _HalfSpaces:
        """Cut at quantiles of the sample, which are closer together in the tails."""
        d = Z.shape[1]
        count = 1 if d == 1 else 8 * min(d - 1, 2)
        angles = np.arange(count) * np.pi / count
        directions = np.column_stack([np.cos(angles), np.sin(angles)])[:, :d]
        if d > 2:
            directions = rng.standard_normal((count, d))
            directions[: min(d, count // 2)] = np.eye(d)[: count // 2]
            directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        size, offsets = _THESIS.max_regions // count, _GOLDEN_FRACTION * np.arange(count)[:, None]
        fractions = np.sin(0.5 * np.pi * (np.arange(size) + (0.5 + offsets) % 1) / size) ** 2
        projections = zip(directions @ Z.T, fractions, strict=True)
        return cls(directions, np.array([_compute_quantile(x, weights, q) for x, q in projections]))

    def compute_fractions(self, Z: _Array, weights: _Array) -> _Array:
        pairs = zip(self.directions @ Z.T, self.cuts[:, :, None], strict=True)
        totals = [np.heaviside((cuts - x).round(10), 0.5) @ weights for x, cuts in pairs]
        return np.concatenate(totals) / weights.sum()

    def compute_masses(self, centres: _Array, h: ArrayLike) -> _Array:
        z = (self.cuts[:, :, None] - (self.directions @ centres.T)[:, None]) / h
        return _compute_normal_cdf(z).reshape(-1, len(centres))


# -- The estimators --------------------------------------------------------------------------------

_BANDWIDTH_RULES = {  # as in scipy, from the effective row count and the dimension
    "scott": lambda n, d: n ** (-1 / (d + 4)),
    "silverman": lambda n, d: (n * (d + 2) / 4) ** (-1 / (d + 4)),
}


class _TubePlot(NamedTuple):
    """What `plot_tube` draws: the regions along one coordinate, or all of them if that is None."""

    column: int | None
    cuts: _Array
    F: _Array
    eps: _Array
    fitted: Any  # If it is given, the cuts are coordinates. If not, they are the column's values


class _DensityEstimator(_Estimator, Distribution):
    """The steps of `fit` that both estimators have."""

    _estimator_type = "density_estimator"
    bandwidth: float | str
    bounds: Any
    discrete: Any
    bw_adjust: float
    seed: _Seed = 0

    def __repr__(self) -> str:
        return super().__repr__() + self._describe_size()

    def fit(self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Estimate the density of the rows of X, and return self.

        A flat X is n points in one dimension, and `y` is ignored. `sample_weight` gives the rows'
        relative weights. Integers there mean repeated rows, if no two rows are equal. Equal rows
        count as one weighted row, unless rounding or discrete columns explain them.

        NaN, None and pandas' NA are missing values. Whether a value is missing may depend on the
        rest of its row, but not on the value itself. A row with no values is skipped.
        """
        self._validate_params()
        table = _open_training_table(X)
        rows, weights, schema, bounds = self._read_table(table, sample_weight)
        with self._roll_back_on_error():
            self._names, self._posterior, self.bandwidth_ = table.names, None, 0.0
            rng = np.random.default_rng(self.seed)
            mixture, sample, schema = self._fit(rows, weights, schema, bounds, rng)
            schema = _finish_columns(mixture, sample, schema, bounds)
            self._set_model(mixture, schema, table.names, _select_plot_rows(rows, weights))
            self._is_flat = len(table.shape) == 1
        return self

    def _validate_params(self) -> None:
        _validate_positive(self.bw_adjust, "bw_adjust")
        if isinstance(self.bandwidth, str):
            choices = ["auto", *_BANDWIDTH_RULES]
            _validate_choice(self.bandwidth, "bandwidth, unless a number,", choices)
        else:
            _validate_positive(self.bandwidth, "bandwidth")

    def _read_table(
        self, table: _Table, sample_weight: Any
    ) -> tuple[_Array, _Array, _Schema, _Array]:
        """Return the rows that have any weight, their weights, the schema and the bounds."""
        n, d = table.n, table.d
        if d > max(10, n):
            raise ValueError(f"X has more columns ({d}) than rows ({n}). Is it transposed?")
        _validate_count(d, "the number of columns", 1, _MAX_COLUMNS)
        columns = [_read_column_type(table, k) for k in range(d)]
        encoded = {k: x for k in range(d) if (x := columns[k].read(table, k)) is not None}
        X = table.read_floats(range(d), allow_nan=True, encoded=encoded)
        weights, bounds = _read_weights(sample_weight, n), self._read_bounds(columns, table.names)
        is_missing = np.isnan(X)
        is_used = weights > _MIN_RELATIVE_WEIGHT * weights.max()
        if is_missing.any():
            is_used &= ~is_missing.all(1)
            for k in np.flatnonzero(is_missing[is_used].all(0))[:1].tolist():
                raise ValueError(f"{table.describe_column(k)} has no values: all {n} are missing")
        if np.isfinite(bounds).any():
            is_outside = ((X < bounds[0]) | (X > bounds[1])) & is_used[:, None]
            table.reject_cells(is_outside, range(d), "a value outside the bounds")
        X, weights = _expand_frequencies(X if is_used.all() else X[is_used], weights[is_used])
        discrete = None
        if not _is_auto(self.discrete):
            listed = self.discrete if np.ndim(self.discrete) else [self.discrete]
            discrete = _find_column_indices(listed, d, table.names)
        return X, weights, _infer_schema(columns, X, discrete), bounds

    def _read_bounds(self, columns: list[_BaseColumn], names: Any) -> _Array:
        bounds, d = self.bounds, len(columns)
        if bounds is None or _is_auto(bounds):
            bounds = {}
        if isinstance(bounds, Mapping):
            by_position = _index_by_position(bounds, d, names)
            bounds = [by_position.get(k, (None, None)) for k in range(d)]
        if any(column.time_format for column in columns) and len(bounds) == d:
            bounds = [column.parse_interval(bounds[k], k) for k, column in enumerate(columns)]
        return np.array(_parse_bounds(bounds, d, allow_inf=True))

    def _encode(self, sample: _Sample, schema: _Schema) -> _Encoded:
        """Return the encoded sample, and warn if it is degenerate."""
        data = _Encoded(sample, schema, is_pooled=_is_auto(self.bandwidth))
        names = [self._get_name(k) for k in schema.continuous]
        descriptions = [
            f"columns {[names[c] for c in relation]} are linearly related"
            if len(relation) > 1
            else f"column {names[relation[0]]!r} is constant"
            for relation in data.frame.relations
        ]
        if causes := "; ".join(descriptions):
            _warn(f"the data is degenerate, so its density is a thin ridge: {causes}")
        return data

    def _fit(
        self, X: _Array, weights: _Array, schema: _Schema, bounds: _Array, rng: np.random.Generator
    ) -> tuple[_Mixture, _Sample, _Schema]:
        """Fit isotropic kernels. Missing values are first drawn by the Gibbs sampler."""
        is_automatic = _is_auto(self.bandwidth)
        if is_automatic:
            X, weights, _ = _merge_duplicates(X, weights, schema)
        sample, schema = _apply_bounds(X, weights, schema, bounds, rng if is_automatic else None)
        sample = sample.subsample(len(X))
        if np.isnan(X).any():
            data = _Encoded(sample, schema)
            chain = _start_chain(_Dataset.from_encoded(data), math.sqrt(len(X)), rng)
            chain.advance(_GIBBS.draw_count)
            sample = _complete_sample(sample, schema, data, chain)
        data = self._encode(sample, schema)
        if schema.continuous:
            mixture = data.frame.restore(self._fit_kernels(sample, schema, data, rng))
        else:  # the joint frequencies of the levels
            kernels = _build_kernels(data, data.Y, _GIBBS.max_bins)
            mixture = replace(kernels, scales=np.ones(len(kernels)))
            counts = replace(mixture, weights=mixture.weights * data.weights.sum())
            self._posterior = _collect_draws([counts])
        return _match_level_frequencies(mixture, sample, schema), sample, schema

    def _fit_kernels(self, sample: _Sample, schema: _Schema, data: _Encoded, rng: Any) -> _Mixture:
        """Return the density of the whitened coordinates, and set the attributes of the fit."""
        raise NotImplementedError

    def _resolve_bandwidth(self, data: _Encoded) -> float:
        if rule := _BANDWIDTH_RULES.get(self.bandwidth):  # type: ignore[arg-type]
            return self.bw_adjust * float(rule(data.weights.sum(), len(data.frame.free)))
        return self.bw_adjust * float(self.bandwidth)


def _select_plot_rows(X: _Array, weights: _Array) -> _Array:
    """Return rows in proportion to their weights, at no interval that their order could share."""
    if len(X) <= _PLOT.max_rows and weights.min() == weights.max():
        return X.copy()
    fractions = np.sort(np.arange(1, _PLOT.max_rows + 1) * _GOLDEN_FRACTION % 1)
    return X[weights.cumsum().searchsorted(fractions * weights.sum()).clip(0, len(X) - 1)]


@dataclass(eq=False, repr=False)
class ParzenDensity(_DensityEstimator):
    """The classical kernel density estimate: an equal, isotropic kernel on every whitened point.

    It has the methods of `Distribution`.

    Parameters
    ----------
    bandwidth : float, "auto", "scott" or "silverman"
        The kernels' width as a multiple of the data's standard deviation. That discounts outliers,
        so it is scipy's `bw_method` only for light tails, and much narrower for heavy ones.
        "auto" maximises the leave-one-out likelihood, and allows for rounded and repeated rows.
    bounds, discrete
        As in `SVMDensity`, but no column is bounded or transformed automatically.
    bw_adjust : float
        A factor on the bandwidth.

    Attributes
    ----------
    bandwidth_ : float
        The bandwidth that was used.

    Examples
    --------
    >>> model = ParzenDensity(bandwidth=0.5).fit([-1, 0, 1])
    >>> model.cdf(0).round(6)
    array([0.5])
    """

    bandwidth: float | str = "auto"
    bounds: Any = None
    discrete: Any = "auto"
    bw_adjust: float = 1.0

    def _fit_kernels(self, sample: _Sample, schema: _Schema, data: _Encoded, rng: Any) -> _Mixture:
        if _is_auto(self.bandwidth):
            self.bandwidth_ = self.bw_adjust * _select_parzen_bandwidth(sample, schema, data.frame)
        else:
            self.bandwidth_ = self._resolve_bandwidth(data)
        kernels = _build_kernels(data, data.frame.whiten(data.Y), math.inf)
        return replace(kernels, scales=np.full(len(kernels), self.bandwidth_))


@dataclass(eq=False, repr=False)
class SVMDensity(_DensityEstimator):
    """Estimate a probability density with a support vector machine.

    It has the methods of `Distribution`, and `plot_tube`.

    Parameters
    ----------
    bandwidth : float, "auto", "scott" or "silverman"
        "auto" averages the posterior of a Dirichlet-process mixture, and allows for rounded and
        repeated rows. The others give the thesis's model: one SVM of isotropic kernels, with that
        bandwidth as in `ParzenDensity`.
    C : float or "auto"
        How strongly the weights are pulled into the tube. 0 leaves the smooth fit as it is.
    epsilon : float or "auto"
        The half-width of the tube around the sample's probabilities, in standard errors. "auto" is
        3 up to 20 columns and wider beyond, or 0.1 for the thesis's model.
    constraints : {"projected", "joint"}
        The regions of the thesis's model: half-spaces along many directions, or the classical ones
        of the joint distribution function, which weaken as the dimension grows. "joint" always
        gives that model, by default with the widest kernels that can follow the sample.
    bounds : "auto", None, sequence of (low, high), or dict of them by column
        With "auto", an automatic fit draws no negative value from a column that has none, and
        transforms skewed columns to normal ones where that is more likely. None gives an
        untransformed sum of Gaussians. Pairs give each column's range, in which None is an open
        end. Those that a dict omits are "auto".
    max_kernels : int
        A limit on the clusters or isotropic kernels of the smooth fit. A fit that leaves the tube
        also gets up to a few thousand narrower kernels.
    seed : int, Generator or None
        For the Gibbs sampler, the directions and the jitter on ties.
    discrete : "auto" or sequence of columns
        The columns, by name, position or mask, that take only the observed values. Text always
        does. "auto" adds booleans, categories, and columns of up to ten repeated numbers that are
        not a rounded bell curve, or twenty that are irregular. It also keeps a column on its grid
        if it has a coarse one, as integers do, and gives a point mass to a frequent, isolated
        value, such as zero spending.
    bw_adjust : float
        As in seaborn, above 1 it smooths more, and below 1 less. An automatic fit then keeps its
        bounds and column types, but has no SVM, which would undo the change.

    Attributes
    ----------
    weights_, means_, covariances_ : ndarray
        The Gaussian kernels whose sum is `pdf`. Absent if a column is bounded or transformed.
    levels_ : dict
        The inferred levels, by column.
    bandwidth_ : float
        That of the thesis's model. It is 1 for an automatic fit, whose kernels are its clusters.
    support_regions_, support_boxes_ : ndarray and list of dict
        The support vectors: the regions in which the smooth fit was wrong. An automatic fit also
        gives each as a box for `probability`, such as ``{"age": (None, 4), "class": ["3rd"]}``.
        Pairs of labels that never occur are ``{("city", "country"): "never seen together"}``.
    C_, duality_gap_ : float
        The last SVM's C and relative duality gap.

    Notes
    -----
    The density is sum_j beta_j N(x; c_j, S_j), times a probability for each discrete column.
    Support vector regression (section 1 of the source) moves the weights beta until the
    probabilities of events in one column, and in two, are inside the tube. If it fails, it warns.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(500, 2))
    >>> model = SVMDensity().fit(X)
    >>> model.pdf([0, 0]).round(1)
    array([0.2])
    >>> round(model.probability([(0, None), (None, None)]), 1)
    0.5
    """

    bandwidth: float | str = "auto"
    C: float | str = "auto"
    epsilon: float | str = "auto"
    constraints: str = "projected"
    bounds: Any = "auto"
    max_kernels: int = 256
    seed: _Seed = 0
    discrete: Any = "auto"
    bw_adjust: float = 1.0

    def _validate_params(self) -> None:
        super()._validate_params()
        _validate_choice(self.constraints, "constraints", ("projected", "joint"))
        _validate_count(self.max_kernels, "max_kernels")
        for name, value in ("epsilon", self.epsilon), ("C", self.C):
            if not _is_auto(value):
                _validate_positive(value, f"{name}, unless it is 'auto',", allow_zero=True)

    def _fit(
        self, X: _Array, weights: _Array, schema: _Schema, bounds: _Array, rng: np.random.Generator
    ) -> tuple[_Mixture, _Sample, _Schema]:
        self.C_ = self.duality_gap_ = 0.0
        self.support_regions_ = np.empty(0, np.intp)
        self.support_boxes_: list[dict[Any, Any]] = []
        self._tube: _TubePlot | None = None
        is_automatic = _is_auto(self.bandwidth) and self.constraints != "joint"
        if is_automatic and (schema.continuous or _is_sparse(X)):
            return self._fit_automatic(X, weights, schema, bounds, rng)
        return super()._fit(X, weights, schema, bounds, rng)

    def _fit_automatic(
        self, X: _Array, weights: _Array, schema: _Schema, bounds: _Array, rng: np.random.Generator
    ) -> tuple[_Mixture, _Sample, _Schema]:
        X, weights, multiplicity = _merge_duplicates(X, weights, schema)
        flexible, non_negative = self._find_flexible_columns(X, schema)
        bounds = bounds.copy()
        bounds[0, [k for k in non_negative if k in flexible and _is_near_zero(X[:, k])]] = 0
        sample, schema = _apply_bounds(X, weights, schema, bounds, rng)
        if len(schema.continuous) > 1 and self.bw_adjust <= 1:
            schema = _fit_splines(sample, schema, flexible, rng)
        mixture, sample = self._fit_posterior(sample, schema, rng)
        mixture = _match_level_frequencies(mixture, sample, schema)

        epsilon = _MARGINALS.epsilon * max(1, math.cbrt(X.shape[1] / _MARGINALS.many_columns))
        epsilon = epsilon if _is_auto(self.epsilon) else float(self.epsilon)
        self.C_ = (_MARGINALS.C if _is_auto(self.C) else float(self.C)) * (self.bw_adjust == 1)
        marginals = _MarginalConstraints(sample, schema, non_negative, multiplicity, epsilon)
        names = self._names or range(X.shape[1])
        mixture, support, self.duality_gap_ = marginals.apply(mixture, self.C_, names, rng)
        self.support_boxes_ = [marginals.regions.describe(i, names) for i in support.tolist()]
        self.support_regions_, self.bandwidth_ = support, float(self.bw_adjust)
        self._tube = marginals.get_tube_plot() if schema.continuous else None
        return mixture, sample, schema

    def _fit_posterior(self, full: _Sample, schema: _Schema, rng: Any) -> tuple[_Mixture, _Sample]:
        """Return the pruned posterior mean, and the sample with its missing values drawn."""
        n, d = full.X.shape
        max_kernels, has_missing = int(self.max_kernels), np.isnan(full.X).any()
        is_binnable = d <= 2 and not (schema.discrete or has_missing)
        sample = full.subsample(n if is_binnable else _GIBBS.max_rows * max(10 // d, 1))
        data = self._encode(sample, schema)
        posterior, chain = _sample_posterior(_Dataset.from_encoded(data), max_kernels, rng)
        is_squared = any(schema.columns[k].transform.bound_count == 1 for k in schema.continuous)
        pruned = _prune(posterior, chain.data, max_kernels)
        thinned = _thin_draws(posterior, max_kernels, math.inf if pruned else _PRUNING.max_draws)
        thinned = thinned._replace(clusters=_shrink_correlations(thinned.clusters))
        mixture = pruned or _average_draws(thinned)
        mixture = data.restore(_add_tail(mixture, chain, _GIBBS.tail_dofs[is_squared]))
        if self.bw_adjust == 1:
            self._posterior = thinned._replace(clusters=data.restore(thinned.clusters))
        elif schema.continuous:
            mixture = _adjust_smoothing(mixture, data, self.bw_adjust)
        return mixture, _complete_sample(sample, schema, data, chain) if has_missing else full

    def _find_flexible_columns(self, X: _Array, schema: _Schema) -> tuple[list[int], list[int]]:
        """Return the columns that may be transformed, and those that must stay non-negative.

        A transform would curve an exact linear relation, so there the SVM stops the leak instead.
        """
        if not isinstance(bounds := {} if _is_auto(self.bounds) else self.bounds, Mapping):
            return [], []
        given = _index_by_position(bounds, X.shape[1], self._names)
        related = set().union(*_find_relations(X, schema.continuous)[1])
        low, high = np.nanmin(X, 0), np.nanmax(X, 0)
        numeric = [k for k in schema.continuous if not schema.columns[k].is_date]
        non_negative = [k for k in numeric if 0 <= low[k] < high[k] and k not in given]
        return [k for k in schema.continuous if k not in related], non_negative

    def _fit_kernels(self, sample: _Sample, schema: _Schema, data: _Encoded, rng: Any) -> _Mixture:
        """Solve the thesis's SVM."""
        frame, is_joint = data.frame, self.constraints == "joint"
        if len(sample.X) > _GIBBS.max_rows:
            data = _Encoded(sample.subsample(_GIBBS.max_rows), schema)
        Z, weights = frame.whiten(data.Y), data.weights
        kernels = _build_kernels(data, Z, int(self.max_kernels))
        regions: Any = _Orthants.from_points(Z)
        if not is_joint:
            regions = _HalfSpaces.from_sample(Z, weights, rng)
        epsilon = _MARGINALS.isotropic_epsilon if _is_auto(self.epsilon) else float(self.epsilon)
        tube = _Tube(regions.compute_fractions(Z, weights), weights.sum(), epsilon)
        self.C_ = _THESIS.C if _is_auto(self.C) else float(self.C)

        @cache
        def solve(h: float) -> _SVM:
            masses = regions.compute_masses(kernels.offsets, np.hypot(h, kernels.scales))
            return _solve_svm(masses, kernels.weights, tube, self.C_)

        if _is_auto(self.bandwidth):
            self.bandwidth_ = self.bw_adjust * _select_bandwidth(solve, weights.sum())[0]
        else:
            self.bandwidth_ = self._resolve_bandwidth(data)
        svm = solve(self.bandwidth_)
        self.duality_gap_, self.support_regions_ = svm.gap, np.flatnonzero(svm.alpha)
        c = frame.free[0]  # the first direction is along this coordinate
        cuts = regions.corners[:, 0] if is_joint else regions.cuts[0]
        cuts = frame.centre[c] + frame.factor[c, c] * cuts
        column = None if is_joint and Z.shape[1] > 1 else c
        self._tube = _TubePlot(column, cuts, tube.F, tube.eps, tube.F + svm.residuals)
        return replace(kernels, scales=np.hypot(self.bandwidth_, kernels.scales)).reweight(svm.beta)

    def plot_tube(self, ax: Axes | None = None) -> Axes:
        """Draw the SVM's regression on the distribution function, and return the Axes.

        It shows the sample's, its tube, the fit and the support vectors, with the residuals
        magnified in an inset. Above 1-D it shows the regions along the first continuous column, or
        the joint regions in order of their probability.
        """
        self._get_column_count()
        if self._tube is None:
            raise ValueError("there is no tube to draw, since all columns are discrete")
        c, cuts, F, eps, fitted = self._tube
        x, label = np.argsort(np.argsort(F)), "region"
        if c is not None:
            k = self._schema.continuous[c]
            column, label = self._schema.columns[k], str(self._names[k]) if self._names else f"x{k}"
            x = column.format(cuts if fitted is None else column.transform.inverse(cuts))
            fitted = self._marginalize([k]).cdf(x) if fitted is None else fitted
        order = np.argsort(x)
        x, F, eps, fitted = x[order], F[order], eps[order], fitted[order]
        is_support = np.isin(order, self.support_regions_)

        ax = _get_axes(ax)
        inset = ax.inset_axes((0.58, 0.07, 0.4, 0.27), title="fit minus sample", xticks=[])
        for panel, base in (ax, 0 * F), (inset, F):
            panel.fill_between(x, F - eps - base, F + eps - base, color="wheat", label="tube")
            panel.plot(x, F - base, ".", color="0.3", markersize=3, label="sample")
            panel.plot(x, fitted - base, label="SVM")
            markers = x[is_support], (fitted - base)[is_support]
            panel.plot(*markers, "C3o", ms=4, fillstyle="none", label="support vectors")
        ax.set_xlabel(label, parse_math=False)
        ax.set_ylabel("cumulative probability")
        ax.legend(loc="upper left")
        return ax


# ==================================================================================================
# 4 Sampler
# ==================================================================================================
# This section builds envelopes for section 1's rejection loop. A fitted density is its own. A
# simple 1-D or 2-D function gets one of cells. Any other goes through a pipeline: map the box to
# the real line, search for the modes, and fit a Gaussian scale mixture to weighted draws.

_MAX_PROPOSAL_BATCH = 50_000
_MIN_ACCEPTANCE_RATE = 5e-6
_LOW_ACCEPTANCE_RATE = 0.01  # above it no call is refused, and no better envelope is sought
_ENVELOPE_ADVICE = (
    "The density may have a funnel, a thin curved ridge, no integral or too many variables. Pass "
    "narrow peaks as hints=, narrow the bounds, remove a bound= that is far too high, or use MCMC"
)
_NO_INTEGRAL = "the density has no integral: its mass extends to the limits of floating point"
_DOMAIN_ERROR = r"math domain|expected a (positive|nonnegative|number in range)|infs or NaNs"


class _CostLimitedEnvelope(_Envelope):
    """An envelope that raises RuntimeError if its draws would take too many proposals."""

    max_proposals = 1e9  # at a low acceptance rate

    def choose_batch_size(self, n: int, accepted: int, total: int, rate: float) -> int:
        max_rate = rate + 5 / total if total else rate  # as far as `total` proposals can tell
        is_costly = total + (n - accepted) / max_rate > self.max_proposals
        if max_rate < (_LOW_ACCEPTANCE_RATE if is_costly else _MIN_ACCEPTANCE_RATE):
            raise RuntimeError(
                f"{n:,} draws would take {n / (rate or max_rate):.0e} evaluations, at an "
                f"acceptance rate of {rate:.1e}. {_ENVELOPE_ADVICE}"
            )
        return min(super().choose_batch_size(n, accepted, total, rate), _MAX_PROPOSAL_BATCH)


# -- The user's density ----------------------------------------------------------------------------


class _UndefinedError(ValueError):
    """The density is NaN or infinite at a point, or its arithmetic fails there."""


class _DensityFunction(NamedTuple):
    """The user's density on its bounds: checked, counted, and NaN wherever it is undefined."""

    function: _UserFunction
    is_log: bool
    bounds: _Array  # the lower ones, then the upper ones
    count_evaluations: Callable[[int], None]

    def _try_rows(self, X: _Array) -> _Array:
        try:
            return self.function(X)
        except (ArithmeticError, ValueError) as error:
            is_numeric = isinstance(error, ArithmeticError | np.linalg.LinAlgError)
            if not (is_numeric or re.search(_DOMAIN_ERROR, str(error))):  # math's, and scipy's
                raise
        if len(X) == 1:
            return np.full(1, np.nan)
        return np.concatenate([self._try_rows(half) for half in np.array_split(X, 2)])

    def evaluate(self, X: _Array) -> _Array:
        """Return the values as the function gives them, which may be logs."""
        self.count_evaluations(len(X))
        values = self._try_rows(X)
        if not self.is_log and (is_negative := values < 0).any():
            x = X[is_negative.argmax()]
            raise ValueError(f"the density is negative at {x}. For a log, pass log=True")
        values[values == np.inf] = np.nan
        return values

    def evaluate_log(self, X: _Array) -> _Array:
        return self.evaluate(X) if self.is_log else np.log(self.evaluate(X))

    def raise_undefined(self, x: _Array) -> NoReturn:
        try:
            fault = "infinite" if self.function(x[None])[0] == np.inf else "NaN"
        except (ArithmeticError, ValueError) as error:
            raise _UndefinedError(f"the density fails at {x}, with {error!r}") from error
        raise _UndefinedError(f"the density is {fault} at {x}. Narrow the bounds to exclude it")


def _run_metropolis(
    evaluate: Callable[[_Array], _Array], Y: _Array, factors: _Array, step_count: int, rng: Any
) -> _Pair:
    """Run a Metropolis chain from each row, and return the accepted points and their logs.

    The chains follow the mass, as along a thin ridge, whether or not an envelope covers it.
    """
    logs, moves = evaluate(Y), []
    for _ in range(step_count):
        lengths = 3 * rng.random((len(Y), 1)) ** 2 / math.sqrt(Y.shape[1])
        trials = Y + lengths * np.matvec(factors, rng.standard_normal(Y.shape))
        trial_logs = evaluate(trials)
        is_moved = trial_logs > logs - rng.exponential(size=len(Y))
        Y, logs = np.where(is_moved[:, None], trials, Y), np.where(is_moved, trial_logs, logs)
        moves.append((Y[is_moved], logs[is_moved]))
    return np.concatenate([Y for Y, _ in moves]), np.concatenate([logs for _, logs in moves])


# -- An envelope of cells --------------------------------------------------------------------------


class _CellConfig(NamedTuple):
    """Tuned for the least time, set-up included, on the sampler's benchmark."""

    initial_depth: int = 8
    scan_sizes: tuple[int, int] = (32, 128)  # points per initial cell, in 1-D and 2-D
    probe_count: int = 8  # per later cell
    overlap: float = 0.05  # the fraction of its cell by which a maximisation may leave it
    tolerance: float = 0.06  # it ends once a step changes the density by a smaller fraction
    min_waste: float = 0.002  # a cell is split if it wastes this fraction of the density's mass,
    total_waste: float = 0.7  # until all of them together waste this fraction
    max_cells: int = 20_000
    min_size: float = 1e-9  # a density that needs smaller cells has a pole or a power tail
    defensive_weight: float = 0.03  # of the proposals that look for what the scan has missed


_CELLS = _CellConfig()


class _CellEnvelope(_CostLimitedEnvelope):
    """A k-d tree on the unit cube, which stands for the box. Each leaf is above the density.

    Its arrays are replaced and never changed, so a shallow copy can share them.
    """

    max_ratio, expected_rate, refit_count = 1.0, 0.6, 0

    def __init__(self, density: _DensityFunction, hints: _Array, scan: int) -> None:
        self.density, self.origin = density, density.bounds[0]
        self.width = density.bounds[1] - self.origin
        self.hints = (hints - self.origin) / self.width
        self.d = d = len(self.width)
        self.low, self.size = np.zeros((1, d)), np.ones((1, d))
        self.children = np.zeros(1, np.intp)  # the first of a cell's two, or 0 for a leaf
        self.maxima, self.means = np.zeros(1), np.zeros(1)
        self.points, self.values, self.cells = np.empty((0, d)), np.empty(0), np.empty(0, np.intp)
        for _ in range(_CELLS.initial_depth):
            cells = self._split(np.flatnonzero(self.children == 0))
        self._measure(cells, max(_CELLS.scan_sizes[d > 1], scan // len(cells)))
        # A density that the scan barely touches may run through cells in which no probe hit it.
        _, hits = np.unique(self.cells[self.values > 0], return_counts=True)
        self.is_resolved = hits.sum() >= max(_FIT.chain_count, 2 * _CELLS.probe_count * len(hits))
        if self.is_resolved:
            self._refine()

    def decode(self, U: _Array) -> _Array:
        return self.origin + U * self.width

    def _evaluate(self, U: _Array) -> _Array:
        X = self.decode(U.reshape(-1, self.d).clip(1e-12, 1 - 1e-12))  # faces may be undefined
        if np.isnan(values := self.density.evaluate(X)).any():
            self.density.raise_undefined(X[np.isnan(values).argmax()])
        return values.reshape(U.shape[:-1])

    def _evaluate_log(self, U: _Array) -> _Array:
        return np.log(self._evaluate(U) * (abs(U - 0.5) <= 0.5).all(1))

    def _find_leaves(self, U: _Array, cells: _Array | None = None) -> _Array:
        """Descend from the root, or from `cells` that are known to hold the rows."""
        cells = np.zeros(len(U), np.intp) if cells is None else cells.copy()
        while len(rows := np.flatnonzero(self.children[cells])):
            first = self.children[cells[rows]]
            cells[rows] = first + (U[rows] >= self.low[first + 1]).all(1)
        return cells

    def _store(self, U: _Array, values: _Array, cells: _Array) -> None:
        """Every point is stored with its leaf, so that no split can lose a peak."""
        self.points = np.concatenate([self.points, U.reshape(-1, self.d)])
        self.values, self.cells = np.append(self.values, values), np.append(self.cells, cells)

    def _split(self, cells: _Array) -> _Array:
        """Halve each across its longest side, and return the children."""
        axes = np.eye(self.d)[self.size[cells].argmax(1)]
        low, size = self.low[cells], self.size[cells] * (1 - axes / 2)
        children = len(self.low) + np.arange(2 * len(cells))
        self.low = np.vstack([self.low, np.hstack([low, low + size * axes]).reshape(-1, self.d)])
        self.size = np.vstack([self.size, size.repeat(2, 0)])
        self.children = np.append(self.children, 0 * children)
        self.children[cells] = children[::2]
        self.cells = self._find_leaves(self.points, self.cells)
        return children

    def _measure(self, cells: _Array, probe_count: int = _CELLS.probe_count) -> None:
        """Estimate some leaves' means by new points, and maximise from the best known in each."""
        shifts = np.random.default_rng(len(self.points)).random((len(cells), 1, self.d))
        probes = _generate_kronecker_points(probe_count, self.d) + shifts
        low, size = self.low[cells, None], self.size[cells, None]
        near_hints = np.clip(self.hints, low, low + size)
        U = np.hstack([low + size * (probes - np.floor(probes)), near_hints])
        self._store(U, values := self._evaluate(U), cells.repeat(U.shape[1]))

        maxima, best = np.zeros(len(self.low)), np.zeros(len(self.low), np.intp)
        np.maximum.at(maxima, self.cells, self.values)
        rows = np.flatnonzero(self.values == maxima[self.cells])
        best[self.cells[rows]] = rows
        modes, maxima = self._maximize(cells, self.points[best[cells]], maxima[cells])
        self._store(modes, maxima, self._find_leaves(modes))
        self.maxima, self.means = (np.resize(x, len(self.low)) for x in (self.maxima, self.means))
        self.maxima[cells], self.means[cells] = maxima, values[:, :probe_count].mean(1)

    def _maximize(self, cells: _Array, U: _Array, maxima: _Array) -> _Pair:
        """Run a compass search, which goes a little past each cell to see what only touches it."""
        size = self.size[cells, None]
        low = np.maximum(self.low[cells, None] - _CELLS.overlap * size, 0)
        high = np.minimum(self.low[cells, None] + (1 + _CELLS.overlap) * size, 1)
        directions, rows = np.vstack([np.eye(self.d), -np.eye(self.d)]), np.flatnonzero(maxima)
        for step in count(1):
            if not len(rows) or _GOLDEN_FRACTION**step < math.sqrt(_CELLS.min_size):
                break
            trials = U[rows, None] + size[rows] * _GOLDEN_FRACTION**step * directions
            values = self._evaluate(trials := trials.clip(low[rows], high[rows]))
            increases = values.reshape(len(rows), 2, -1).max(1) - maxima[rows, None]
            is_moving = (abs(increases) > _CELLS.tolerance * maxima[rows, None]).any(1)
            is_better = values.max(1) > maxima[rows]
            U[rows[is_better]] = trials[is_better, values[is_better].argmax(1)]
            maxima[rows[is_better]] = values[is_better].max(1)
            rows = rows[is_moving | (step < 3)]
        return U, maxima

    def _refine(self) -> None:
        """Split the most wasteful leaves, while that saves more evaluations than it costs."""
        while True:
            volumes = self.size.prod(1) * (self.children == 0)
            is_divisible = self.size.max(1) >= _CELLS.min_size
            waste = volumes * (self.maxima - self.means).clip(0) * is_divisible
            mass = volumes @ self.means
            min_waste = _CELLS.min_waste * max(mass, waste.sum())
            is_tight = waste.sum() <= _CELLS.total_waste * mass or waste.max() <= min_waste
            if is_tight or len(waste) > _CELLS.max_cells:
                break
            self._measure(self._split(np.flatnonzero(waste > min_waste)))
        self.envelope_values = self.maxima * _THESIS.bound_margin
        uniform = 1 + 1 / (np.count_nonzero(volumes) * self.size.prod(1))  # by volume, and by leaf
        self.envelope_values += _CELLS.defensive_weight * (volumes @ self.envelope_values) * uniform
        self.masses = volumes * self.envelope_values
        self.log_bound = np.log(self.width).sum() + np.log(self.masses.sum())

    def propose(self, n: int, rng: np.random.Generator) -> _Pair:
        counts = rng.multinomial(n, _normalize(self.masses))
        U = self.low.repeat(counts, 0) + self.size.repeat(counts, 0) * rng.random((n, self.d))
        return U, self._evaluate(U) / self.envelope_values.repeat(counts)

    def refit(self, points: _Array, ratios: _Array, rng: np.random.Generator) -> _CellEnvelope:
        envelope, cells = copy.copy(self), self._find_leaves(U := points[ratios > 1])
        envelope.refit_count += 1
        if envelope.refit_count > 50 * _FIT.max_refits:
            raise RuntimeError("the density exceeds every envelope: is it unbounded, or random?")
        envelope._store(U, ratios[ratios > 1] * self.envelope_values[cells], cells)
        envelope._measure(np.unique(cells))
        envelope._refine()
        return envelope

    def is_valid(self) -> bool:
        """Return whether it resolves the density, and no Metropolis chain finds it far too low."""
        if not self.is_resolved or self.size.max(1).min() < _CELLS.min_size:
            return False
        U, ratios = self.propose(_FIT.pilot_size, rng := np.random.default_rng(0))
        if ratios.mean() < _LOW_ACCEPTANCE_RATE:
            return False
        starts = rng.choice(U, _FIT.chain_count, p=_normalize(ratios))
        factors = self.size[self._find_leaves(starts), :, None] * np.eye(self.d)
        U, logs = _run_metropolis(self._evaluate_log, starts, factors, _FIT.step_count // 4, rng)
        chain_ratios = np.exp(logs) / self.envelope_values[self._find_leaves(U)]
        return bool(np.append(ratios, chain_ratios).max() < 2)

    def evaluate_curves(self, X: _Array) -> _Pair:
        """Return the logs of the density and of the envelope, for a plot."""
        U = (X - self.origin) / self.width
        return self._evaluate_log(U), np.log(self.envelope_values[self._find_leaves(U.clip(0, 1))])


# -- From the box to the real line -----------------------------------------------------------------

_FLOAT_RANGE = 1e100  # mass beyond this, or within its reciprocal of a bound, means divergence
_BOUNDARY_LAYER = 0.01  # the fraction of an interval, at each end, that is mapped logarithmically
_LINEAR_RANGE = 10.0  # deviations around the modes, within which an open axis stays linear


class _Target:
    """The user's log-density, in coordinates y that range over the real line.

    x = y between two knots on each axis, so ridges stay straight. Beyond a knot, the distance from
    that side's anchor is exponential in y, which gives poles and power laws exponential tails.
    """

    def __init__(self, density: _DensityFunction, linear_range: _Array) -> None:
        self.density, self.bounds = density, density.bounds
        is_finite = np.isfinite(self.bounds)
        widths = self.bounds[1] - self.bounds[0]
        layer_width = np.where(is_finite.all(0), _BOUNDARY_LAYER * widths, 1)
        inner = self.bounds + np.array([layer_width, -layer_width])
        self.knots = np.where(is_finite, inner, linear_range.clip(*inner))
        opposite = np.where(is_finite[::-1], self.bounds[::-1], self.knots.mean(0))
        self.anchors = np.where(is_finite, self.bounds, opposite)

    def _locate(self, Y: _Array) -> tuple[Any, _Array, _Array]:
        """Return the indices of the elements beyond a knot, and the knot and anchor of each."""
        is_above = Y > self.knots[1]
        cells = np.divmod(np.flatnonzero(is_above | (Y < self.knots[0])), Y.shape[1])
        sides = is_above[cells].astype(np.intp), cells[1]
        return cells, self.knots[sides], self.anchors[sides]

    def decode(self, Y: _Array) -> _Pair:
        """Return the points in the box, and the log of the Jacobian determinant at each."""
        X, (cells, knots, anchors) = Y.copy(), self._locate(Y)
        exponents = (Y[cells] - knots) / (knots - anchors)
        X[cells] = anchors + (knots - anchors) * np.exp(exponents)
        return X, np.bincount(cells[0], exponents, len(Y)).astype(float)

    def encode(self, X: _Array) -> _Array:
        Y, (cells, knots, anchors) = X.copy(), self._locate(X)
        Y[cells] = knots + (knots - anchors) * np.log((X[cells] - anchors) / (knots - anchors))
        return Y

    def evaluate(self, Y: _Array, undefined: float = -np.inf) -> _Array:
        """Return the log-density at each row, with `undefined` in place of NaN."""
        X, logs = self.decode(Y)
        is_inside = ((X > self.bounds[0]) & (X < self.bounds[1])).all(1)
        logs[~is_inside] = -np.inf
        if is_inside.any():
            logs[is_inside] += self.density.evaluate_log(X.compress(is_inside, 0))
        return np.where(logs < np.inf, logs, undefined)


# -- The search for modes --------------------------------------------------------------------------
# A maximisation costs hundreds of evaluations, and a mode's basin may be a tiny part of the box. So
# the box is scanned, and maximisations start only from points that no known mode explains.


class _ModeSearchConfig(NamedTuple):
    """Tuned on the benchmarks' mixtures and posteriors."""

    first_scan: int = 1000  # points for the first mode, doubled while the density is mostly 0,
    max_first_scan: int = 2_000_000  # up to this, or a tenth of it for one call per point
    scales: tuple[float, float] = (1e-2, 1e3)  # their distances from 0, where parameters tend to be
    small_scans: tuple[int, int] = (1500, 2500)  # the default `scan` in 1-D and 2-D,
    scan_per_variable: int = 8000  # and otherwise per variable after the first, up to eight
    test_count: int = 200  # hill-valley tests per ranking
    crossover_count: int = 20  # per mode
    line_sizes: tuple[int, int] = (150, 12_000)  # points along an axis, and if it oscillates
    max_failures: int = 4  # consecutive maximisations without a new mode
    start_count: int = 4  # of the best points of a scan, or of the largest modes
    max_modes: int = 1000
    min_width: float = 1e-7  # of many modes, relative to their range. Narrower ones are in a funnel
    tolerance: float = 0.01  # smaller differences of a log-density are ignored
    negligible: float = 15.0  # nats below the largest mode


_MODE_SEARCH = _ModeSearchConfig()


class _Mode(NamedTuple):
    """A Laplace approximation, with the covariance `factor @ factor.T`."""

    mean: _Array
    factor: _Array
    log_density: float


def _fit_laplace(target: _Target, y: _Array, max_steps: int, step_lengths: list[float]) -> _Mode:
    """Run Newton's method, with central differences that are scaled by the current estimate."""
    d, log_density, widths = len(y), target.evaluate(y[None])[0], abs(y) + 1
    for log_step in 2.0 ** np.arange(4, -3, -1):  # bisect for a decrease of 1/2 on the wider side
        logs = target.evaluate(y + np.vstack([np.diag(widths), -np.diag(widths)]))
        widths *= np.exp(np.where(logs.reshape(2, d).max(0) > log_density - 0.5, 1, -1) * log_step)
    factor, (rows, columns) = np.diag(widths), np.tril_indices(d, -1)
    stencil = np.vstack([np.eye(d), np.eye(d)[rows] + np.eye(d)[columns]]) / 2
    for _ in range(max_steps):
        logs = target.evaluate(y + np.vstack([stencil, -stencil]) @ factor.T)
        forward, backward = np.split(logs - log_density, 2)
        if not np.isfinite(differences := -4 * (forward + backward)).all():
            break  # at an edge of the support
        hessian = np.diag(diagonal := differences[:d])
        hessian[rows, columns] = (differences[d:] - diagonal[rows] - diagonal[columns]) / 2
        curvatures, axes = np.linalg.eigh(hessian)
        axes /= np.sqrt(abs(curvatures).clip(1 / 25, 25))
        trials = y + np.outer(step_lengths, factor @ axes @ axes.T @ (forward - backward)[:d])
        logs = target.evaluate(trials)
        y, gain, log_density = trials[logs.argmax()], logs.max() - log_density, logs.max()
        factor = np.linalg.qr((factor @ axes).T)[1].T
        if gain < _MODE_SEARCH.tolerance and abs(np.log2(abs(curvatures))).max() < 1:
            break
    return _Mode(y, factor * np.sign(factor.diagonal()), log_density)


def _maximize_density(target: _Target, start: _Array) -> _Mode:
    """Run BFGS on a loss that arcsinh compresses, and then Newton's method."""
    min_log = -2 * abs(target.evaluate(start[None])[0]) - 1e3  # a finite substitute for -inf
    scale, stencil = (abs(start) + 1) / 10, 1e-7 * np.eye(len(start) + 1, len(start), -1)

    def compute_loss(z: _Array) -> tuple[float, _Array]:
        losses = -np.arcsinh(target.evaluate(start + (z + stencil) * scale).clip(min_log))
        return losses[0], (losses[1:] - losses[0]) / 1e-7

    result = minimize(compute_loss, 0 * start, jac=True, options={"gtol": 1e-4, "xrtol": 1e-4})
    return _fit_laplace(target, start + result.x * scale, 30, [0, 0.1, 0.3, 1, 3, 10])


def _widen_cusps(target: _Target, modes: _Mixture) -> _Mixture:
    """Scale each mode to the sphere that holds the most mass. Curvature misleads at a cusp."""
    d, scales, factors = modes.d, 1.5 ** np.arange(9), modes.factors.copy()
    Z = ndtri(_generate_kronecker_points(8, d))
    Z = np.concatenate(np.multiply.outer(scales, Z / np.sqrt((Z**2).mean(1, keepdims=True))))
    for mean, factor in zip(modes.means, factors, strict=True):
        logs = target.evaluate(mean + Z @ factor.T).reshape(len(scales), -1)
        factor *= scales[np.argmax(logs.mean(1) + d * np.log(scales))]
    return replace(modes, factors=factors)


class _ModeSearch:
    """Multistart maximisation. `known` is the mixture of the modes, whose mass is `log_mass`."""

    def __init__(self, density: _DensityFunction, hints: _Array, rng: np.random.Generator) -> None:
        self.target = target = _Target(density, np.array([[-_FLOAT_RANGE], [_FLOAT_RANGE]]))
        self.rng, self.modes, self.scanned = rng, list[_Mode](), set[bytes]()
        Y = target.encode(hints.clip(*np.nextafter(target.bounds, target.bounds[::-1])))
        hinted = np.flatnonzero((logs := target.evaluate(Y)) > -np.inf)
        max_size = _MODE_SEARCH.max_first_scan // (1 if density.function.vectorized else 10)
        while not len(hinted) and (logs > -np.inf).sum() < 30 and len(Y) < max_size:
            extra = target.encode(self._draw_first_scan(max(len(Y), _MODE_SEARCH.first_scan)))
            if np.isnan(extra_logs := target.evaluate(extra, np.nan)).all():
                density.raise_undefined(target.decode(extra)[0][0])
            Y, logs = np.vstack([Y, extra]), np.append(logs, np.fmax(extra_logs, -np.inf))
        if logs.max() == -np.inf:
            advice = "" if density.is_log else "If it underflows, pass its log with log=True. "
            raise ValueError(
                f"the density is zero everywhere that was tried within the bounds. {advice}"
                "If it has a very narrow peak, give its position in hints="
            )
        self.Y, self.logs = Y, logs
        for row in dict.fromkeys([*hinted, logs.argmax()]):
            self._add_mode(Y[row])

    def _draw_first_scan(self, n: int) -> _Array:
        """Return points at log-uniform distances from the origin, or uniform on a finite axis."""
        rng, (low, high) = self.rng, self.target.bounds
        shape, origin = (n, len(low)), np.clip(0, low, high)
        distances = np.exp(rng.uniform(*np.log(_MODE_SEARCH.scales), size=(n, 1)))
        near = _reflect(origin + distances * rng.standard_normal(shape), low, high)
        uniform = low + (high - low) * rng.random(shape)
        is_near = (near > low) & (near < high) & (rng.random((n, 1)) < 0.5)
        return np.where(is_near | ~np.isfinite(uniform), near, uniform)

    def _add_mode(self, start: _Array) -> bool:
        """Maximise from `start`, and return whether that adds appreciably to the known mass."""
        mode = _maximize_density(self.target, start)
        before = self.log_mass if self.modes else -np.inf
        if self.modes and mode.log_density < before + self.known.logpdf(mode.mean[None])[0] + 1:
            return False
        self.modes.append(mode)
        means, factors, log_densities = map(np.array, zip(*self.modes, strict=True))
        log_masses = log_densities + (np.log(factors.diagonal(0, 1, 2)) + _LOG_2PI / 2).sum(1)
        if not abs(log_masses.max()) < 1 / np.spacing(1):
            raise ValueError(_NO_INTEGRAL)
        self.log_mass: float = np.logaddexp.reduce(log_masses)
        self.known: _Mixture = _Mixture.from_factors(softmax(log_masses), means, factors)
        self.known = self.known.select(log_masses > log_masses.max() - _MODE_SEARCH.negligible)
        ranges = np.ptp(means, axis=0)
        is_collapsed = (factors.diagonal(0, 1, 2) < _MODE_SEARCH.min_width * ranges).any(1)
        if len(means) > 2 * _MODE_SEARCH.start_count and is_collapsed.mean() > 0.8:
            raise RuntimeError(f"the density's modes are vanishingly narrow. {_ENVELOPE_ADVICE}")
        if len(self.known) > _MODE_SEARCH.max_modes:
            raise RuntimeError(
                f"the density has too many peaks, over {_MODE_SEARCH.max_modes}, or a thin curved "
                "ridge. If labels can switch, make it 0 unless they are in order"
            )
        return bool(self.log_mass > before + _MODE_SEARCH.tolerance / len(self.known))

    def get_range(self) -> _Array:
        """Return the box, shape (2, d), that holds `_LINEAR_RANGE` deviations of every mode."""
        means, stds = self.known.margins
        margins = _LINEAR_RANGE * stds
        return np.array([(means - margins).min(1), (means + margins).max(1)])

    def run(self, scan: int) -> None:
        """Scan the box, and then search until a pass finds nothing new."""
        bounds, radii = self.target.bounds, 2 * abs(self.get_range()).max(0)
        self.box = np.where(np.isfinite(bounds), bounds, np.clip([-radii, radii], *bounds))
        shapes = np.where(np.arange(scan) % 3, 3, 1)[:, None]  # central for 2 rows in 3, or uniform
        fractions = self.rng.beta(shapes, shapes, (scan, len(radii)))
        self._add_points(self.target.encode(self.box[0] + np.ptp(self.box, axis=0) * fractions))
        test_count = min(_MODE_SEARCH.test_count, 20 + scan // 20)
        self._search_axes()
        while self._search_points(test_count) | (bool(self.scanned) and self._search_axes()):
            pass

    def _add_points(self, Y: _Array) -> None:
        Y, logs = np.vstack([self.Y, Y]), np.append(self.logs, self.target.evaluate(Y))
        self.Y, self.logs = Y[logs > -np.inf], logs[logs > -np.inf]

    def _has_valley(self, Y: _Array) -> Any:
        """Return whether the density decreases on the segment from each row to its nearest mode."""
        nearest = self.known.means[self.known.compute_log_terms(Y).argmax(0)]
        segments = Y + np.multiply.outer([0, 0.05, 0.25, 0.5, 0.7, 0.85], nearest - Y)
        logs = self.target.evaluate(np.concatenate(segments)).reshape(len(segments), -1)
        return (logs[1:] < logs[:-1] - _MODE_SEARCH.tolerance).any(0)

    def _search_points(self, test_count: int) -> bool:
        """Maximise from the points that rank highest, relative to the known modes."""
        parents = self.known.means.repeat(_MODE_SEARCH.crossover_count // 2, 0)  # for symmetries
        self._add_points(np.vstack([self.rng.permuted(parents, axis=k) for k in (0, 1)]))
        Y, logs, before = self.Y, self.logs, self.log_mass
        ranks, expected = (np.argsort(-x).argsort() for x in (logs, self.known.logpdf(Y)))
        orders = [np.argsort(ranks**power - expected**power) for power in (0.1, 0.5)]
        rows, is_untested = np.unique(np.array(orders)[:, :test_count]), np.ones(len(Y), bool)
        is_untested[rows], failure_count = self._has_valley(Y[rows]), 0
        for row in sorted(rows[is_untested[rows]], key=lambda row: -logs[row]):
            if failure_count >= _MODE_SEARCH.max_failures + len(self.known) // 2:
                break
            if self._has_valley(Y[[row]])[0]:  # again, with the modes that were added since
                is_untested[row] = False
                failure_count = 0 if self._add_mode(Y[row]) else failure_count + 1
        self.Y, self.logs = Y[is_untested], logs[is_untested]
        return self.log_mass > before + _MODE_SEARCH.tolerance / len(self.known)

    def _search_axes(self) -> bool:
        """Scan each axis through the largest modes. That finds a narrow peak in a period."""
        order = np.argsort(-self.known.weights)[: _MODE_SEARCH.start_count if self.scanned else 1]
        starts = []
        for y in self.known.means[order]:
            if y.tobytes() not in self.scanned:
                starts += [x for k in range(len(y)) for x in self._scan_axis(y, k)]
        return sum(map(self._add_mode, starts)) > 0

    def _scan_axis(self, y: _Array, k: int) -> Any:
        """Return the highest maxima along axis k through y, if the density oscillates there."""
        low, high = self.box[:, k]
        for size in _MODE_SEARCH.line_sizes:
            X = np.tile(self.target.decode(y[None])[0], (size, 1))
            X[:, k] = (np.geomspace if low > 0 else np.linspace)(low, high, size + 2)[1:-1]
            logs = self.target.evaluate(Y := self.target.encode(X))
            is_peak = logs[1:-1] > np.maximum(logs[:-2], logs[2:])
            if len(peaks := 1 + np.flatnonzero(is_peak)) < _MODE_SEARCH.line_sizes[0] / 15:
                return []
        self.scanned.add(y.tobytes())
        return Y[peaks[np.argsort(-logs[peaks])[: _MODE_SEARCH.start_count]]]


# -- A fitted envelope -----------------------------------------------------------------------------
# Incremental mixture importance sampling: each round draws a pilot sample, runs Metropolis chains
# from its largest weights, adds components where the fit is too low, and refits them by EM.


class _FitConfig(NamedTuple):
    """Tuned on the targets of the posterior benchmark."""

    pilot_size: int = 250  # per round, for each variable and two more
    archived_pilots: int = 4
    chain_count: int = 50
    step_count: int = 25
    new_components: int = 5  # per round
    wide_components: int = 10  # that also have the scales for far tails
    em_steps: int = 3
    prior_rows: float = 10.0  # per variable, which hold a component where it was
    defensive_weight: float = 0.1  # of what no point has shown to be needed
    target_rate: float = 0.4  # an acceptance rate that ends the rounds
    min_effective_size: float = 15.0  # of the pilots, before an envelope is trusted
    max_rounds: int = 15
    max_refits: int = 4  # per call


_FIT = _FitConfig()
_KERNEL_SCALES = 2.0 ** np.array([-0.7, 0, 0.3, 0.6, 1, 1.5, 2.2, 3, 4, 5.5, 7.5, 11, 15, 20])
_SCALE_PRIOR = _normalize((1 + 4 * np.log2(_KERNEL_SCALES / 1.1) ** 2) ** -1.5)


class _WeightedPoints(NamedTuple):
    Y: _Array
    logs: _Array  # of the density
    log_weights: _Array  # of the density over that of the proposal that drew the row

    def select(self, rows: _Array) -> _WeightedPoints:
        return _WeightedPoints._make(array[rows] for array in self)


class _UniformProposal(NamedTuple):
    """It is flat in the box, and has the methods of `_Mixture` that rejection needs."""

    target: _Target

    def sample(self, n: int, rng: np.random.Generator) -> _Array:
        low, high = self.target.bounds
        return self.target.encode(low + (high - low) * rng.random((n, len(low))))

    def logpdf(self, Y: _Array) -> _Array:
        return self.target.decode(Y)[1] - np.log(np.diff(self.target.bounds, axis=0)).sum()


def _draw_weighted(target: _Target, proposal: Any, n: int, rng: Any) -> _WeightedPoints:
    """Evaluate n proposals. Raise ValueError if the mass reaches NaN or the limits of floats."""
    Y = proposal.sample(n, rng)
    logs, log_proposals = target.evaluate(Y, undefined=np.nan), proposal.logpdf(Y)
    batch = _WeightedPoints(Y, np.fmax(logs, -np.inf), np.fmax(logs - log_proposals, -np.inf))
    if np.isnan(logs).any():
        row = np.where(np.isnan(logs), log_proposals, -np.inf).argmax()
        if not softmax(batch.log_weights) @ (log_proposals <= log_proposals[row]) < 0.01:
            target.density.raise_undefined(target.decode(Y[[row]])[0][0])
    X = target.decode(Y[: _FIT.pilot_size])[0][:, None]
    resolution = np.fmax(256 * abs(np.spacing(target.bounds)), 1 / _FLOAT_RANGE)
    is_at_limit = (abs(X - target.bounds) < resolution) | (abs(X) > _FLOAT_RANGE)
    if softmax(batch.log_weights[: len(X)]) @ is_at_limit.any((1, 2)) > 0.01 and n > 100:
        raise ValueError(_NO_INTEGRAL)
    return batch


@dataclass(eq=False, repr=False)
class _ProposalEnvelope(_CostLimitedEnvelope):
    """A multiple of a mixture, or of the uniform density."""

    target: _Target
    proposal: _Mixture | _UniformProposal
    log_bound: float
    expected_rate: float = 1.0
    fit: Any = None  # the components, the archive and the count of refits, if it can have one

    def __post_init__(self) -> None:
        self.max_ratio = 4.0 if self.fit else math.inf
        self.max_proposals = 3e7 if isinstance(self.proposal, _Mixture) else 1e9

    def propose(self, n: int, rng: np.random.Generator) -> _Pair:
        batch = _draw_weighted(self.target, self.proposal, n, rng)
        return batch.Y, np.exp(np.minimum(batch.log_weights - self.log_bound, 600))

    def refit(self, points: _Array, ratios: _Array, rng: np.random.Generator) -> _Envelope:
        components, archive, refit_count = self.fit
        if refit_count >= (_FIT.max_refits if self.expected_rate > _LOW_ACCEPTANCE_RATE else 1):
            raise RuntimeError(f"the density exceeds every envelope. {_ENVELOPE_ADVICE}")
        log_weights = np.log(ratios) + self.log_bound
        batch = _WeightedPoints(points, log_weights + self.proposal.logpdf(points), log_weights)
        archive = _merge_archive([archive, batch], self.proposal, len(archive.Y))
        envelope = _fit_envelope(self.target, components, archive, rng)
        return replace(envelope, fit=envelope.fit and (*envelope.fit[:2], refit_count + 1))

    def decode(self, Y: _Array) -> _Array:
        return self.target.decode(Y)[0]

    def evaluate_curves(self, X: _Array) -> _Pair:
        X = X.clip(*np.nextafter(self.target.bounds, self.target.bounds[::-1]))
        log_jacobians = self.target.decode(Y := self.target.encode(X))[1]
        log_envelope = self.log_bound + self.proposal.logpdf(Y)
        return self.target.evaluate(Y) - log_jacobians, log_envelope - log_jacobians


def _merge_archive(parts: list[_WeightedPoints], proposal: Any, size: int) -> _WeightedPoints:
    """Keep the latest `size` rows of positive density, and those with the largest ratios."""
    points = _WeightedPoints._make(map(np.concatenate, zip(*parts, strict=True)))
    points = points.select(points.logs > -np.inf)
    largest = np.argsort(proposal.logpdf(points.Y) - points.logs)[: size // 10 + 1]
    return points.select(np.union1d(largest, np.arange(len(points.Y))[-size:]))


def _mix_scales(
    components: _Mixture, scales: _Array = _KERNEL_SCALES, weights: Any = _SCALE_PRIOR
) -> _Mixture:
    """Return the mixture of the components at `scales`. Only the heaviest have the wide ones."""
    ranks = np.argsort(-components.weights).argsort()[:, None]
    table = components.weights[:, None] * ((ranks < _FIT.wide_components) | (scales < 3))
    copies = components.select(np.arange(len(components)).repeat(len(scales)))
    copies.scales = np.resize(scales, len(copies))
    return copies.reweight((table * weights / table.sum(0)).ravel())


def _fit_scales(components: _Mixture, points: _WeightedPoints) -> _Mixture:
    """Return the scale mixture that minimises the 10-norm of the density ratios at `points`."""
    layers = [_mix_scales(components, s, [1]).logpdf(points.Y) for s in _KERNEL_SCALES[:, None]]
    log_coverages, weights = np.array(layers) - points.logs, _SCALE_PRIOR
    coverages = np.exp((log_coverages - log_coverages.max(0).min()).clip(-50, 50))
    for _ in range(50):  # multiplicative updates
        totals = weights @ coverages
        weights = _normalize(weights * (coverages @ (totals.min() / totals) ** 11) ** 0.15)
    weights = weights + _FIT.defensive_weight * (_SCALE_PRIOR - weights)
    return _mix_scales(components, _KERNEL_SCALES, weights)


def _run_em_step(components: _Mixture, Y: _Array, log_weights: _Array) -> _Mixture:
    """Do a weighted EM step, with each component as its own prior."""
    cap = np.sort(log_weights)[-math.isqrt(len(log_weights))]  # truncated importance sampling
    weights = np.exp(np.minimum(log_weights - cap, 0))
    weights *= weights.sum() / (weights @ weights)  # they sum to the effective sample size
    Y, prior = Y[weights > 1e-3], _FIT.prior_rows * components.d
    responsibilities = softmax(components.compute_log_terms(Y), 0) * weights[weights > 1e-3]
    counts, factors = responsibilities.sum(1), components.factors.copy()
    means = (responsibilities @ Y + prior * components.means) / (counts + prior)[:, None]
    for k, rows in enumerate(responsibilities > 1e-4):
        Z = _whiten_rows(Y[rows], means[k], factors[k])
        scatter = Z.T * responsibilities[k, rows] @ Z
        scatter += (prior + 1e-12 * scatter.trace()) * np.eye(components.d)
        factors[k] = factors[k] @ np.linalg.cholesky(scatter / (counts[k] + prior))
    return _Mixture.from_factors(_normalize(counts + 0.5), means, factors)


def _refit_components(target: _Target, components: _Mixture, points: _WeightedPoints) -> _Mixture:
    """Add components at every tenth of the largest density ratios, and run EM."""
    log_ratios = points.logs - _mix_scales(components).logpdf(points.Y)
    count = _FIT.new_components + min(len(components) // 10, 4 * _FIT.new_components)
    centres = points.Y[np.argsort(-log_ratios)[::10][:count]]
    modes = [_fit_laplace(target, y, 3, [0]) for y in centres]
    means, factors, _ = map(np.array, zip(*modes, strict=True))
    added = _Mixture.from_factors(_normalize(np.ones(len(means))), means, factors)
    components = _Mixture.combine([1, _FIT.defensive_weight], [components, added])
    for _ in range(_FIT.em_steps):
        log_ratios = points.logs - components.logpdf(points.Y)  # for the chi-squared divergence
        components = _run_em_step(components, points.Y, points.log_weights + log_ratios)
    return components


def _fit_envelope(
    target: _Target, components: _Mixture, archive: Any, rng: np.random.Generator
) -> _ProposalEnvelope:
    """Refit until the acceptance rate is high, or has converged."""
    size, rates, effective_sizes = _FIT.pilot_size * (components.d + 2), [math.inf], []
    best: Any = _UniformProposal(target)
    modes = components
    for round_number in range(1, _FIT.max_rounds + 1):
        components = _refit_components(target, components, archive) if archive else components
        proposal = _mix_scales(components)
        pilot = _draw_weighted(target, proposal, size, rng)
        if (log_integral := np.logaddexp.reduce(pilot.log_weights) - math.log(size)) == -np.inf:
            break
        effective_sizes.append(_compute_effective_size(softmax(pilot.log_weights)))
        starts = pilot.Y[np.argsort(-pilot.log_weights)[: _FIT.chain_count]]
        factors = components.factors[components.compute_log_terms(starts).argmax(0)]
        Y, logs = _run_metropolis(target.evaluate, starts, factors, _FIT.step_count, rng)
        parts = [archive, pilot, _WeightedPoints(Y, logs, np.full(len(Y), log_integral))]
        archive = _merge_archive([*filter(None, parts)], proposal, _FIT.archived_pilots * size)

        options = [_fit_scales(components, archive), best]
        log_bounds = np.array([(archive.logs - q.logpdf(archive.Y)).max() for q in options])
        best, rate = options[log_bounds.argmin()], np.exp(log_integral - log_bounds.min())
        is_late = round_number > _FIT.max_rounds / 2
        is_converged = abs(np.log(rate / max(rates[-3:]))) < 0.2 and (is_late or rate > 0.15)
        if is_late and rate < _LOW_ACCEPTANCE_RATE / 10:  # the components only overfit the archive
            for _ in range(_FIT.em_steps):
                modes = _run_em_step(modes, archive.Y, archive.log_weights)
            best = _mix_scales(modes)
            log_bound = (pilot.logs - best.logpdf(pilot.Y)).max()
            return _ProposalEnvelope(target, best, log_bound, np.exp(log_integral - log_bound))
        is_final = rate >= _FIT.target_rate or is_converged or round_number == _FIT.max_rounds
        if is_final and np.median(effective_sizes[-3:]) >= _FIT.min_effective_size:
            fit = components, archive, 0
            return _ProposalEnvelope(target, best, log_bounds.min(), min(rate, 1), fit)
        rates.append(rate)
    raise RuntimeError(f"no envelope fits this density. {_ENVELOPE_ADVICE}")


def _build_envelope(density: _DensityFunction, bound: Any, hints: _Array, scan: int) -> Any:
    widths = density.bounds[1] - density.bounds[0]
    d, is_finite = len(widths), np.isfinite(widths).all()
    if bound is not None:
        if not is_finite:
            raise ValueError("bound= gives a flat envelope, which needs finite bounds")
        if not density.is_log:
            bound = math.log(_validate_positive(bound, "bound"))
        logs: Any = density.evaluate_log(hints.clip(*density.bounds)) if len(hints) else []
        log_bound = np.fmax.reduce(logs, initial=_read_floats(bound, "bound"))
        target = _Target(density, density.bounds)
        return _ProposalEnvelope(target, _UniformProposal(target), log_bound + np.log(widths).sum())
    if is_finite and d <= 2 and not density.is_log:
        with suppress(_UndefinedError):  # only the modes can tell whether that matters
            if (cells := _CellEnvelope(density, hints, scan)).is_valid():
                return cells
            if cells.is_resolved:  # otherwise a hint would end the first scan too early
                best = np.argsort(-cells.values)[: _MODE_SEARCH.start_count]
                hints = np.vstack([hints, cells.decode(cells.points[best])])

    config, rng = _MODE_SEARCH, np.random.default_rng(0)
    default_scan = config.small_scans[d - 1] if d <= 2 else config.scan_per_variable * min(d - 1, 7)
    search = _ModeSearch(density, hints, rng)
    search.run(scan or default_scan)
    weights = _normalize(search.known.weights + _FIT.defensive_weight / len(search.known))
    target = _Target(density, search.get_range())
    return _fit_envelope(target, _widen_cusps(target, search.known.reweight(weights)), None, rng)


# -- A fitted density as its own envelope ----------------------------------------------------------


def _is_overridden(model: Distribution, *methods: str) -> bool:
    functions = [getattr(getattr(model, name), "__func__", None) for name in methods]
    return functions != [getattr(Distribution, name) for name in methods]


def _sample_model(model: Any, n: int, rng: np.random.Generator) -> Any:
    """Return any object's `sample(n)`, seeded if it has a way to be."""
    seed = int(rng.integers(2**31))
    names = {"seed", "random_state"} & set(inspect.signature(model.sample).parameters)
    draws = _set_random_state(model, seed).sample(n, **dict.fromkeys(sorted(names)[:1], seed))
    return draws[0] if isinstance(draws, tuple) else draws  # a GaussianMixture adds labels


def _set_random_state(model: Any, seed: int) -> Any:
    if hasattr(model, "get_params") and "random_state" in model.get_params():
        model.set_params(random_state=seed)
    return model


class _ModelEnvelope(_CostLimitedEnvelope):
    """The draws of a fitted density that fall within a box. Overridden methods are respected."""

    def __init__(self, model: Distribution, bounds: _Array) -> None:
        self.model, self.bounds = model, bounds
        self.has_custom_sample = _is_overridden(model, "sample")
        self.is_reweighted = _is_overridden(model, "pdf", "logpdf") and not self.has_custom_sample

    def propose(self, n: int, rng: np.random.Generator) -> _Pair:
        model, is_custom = self.model, self.has_custom_sample
        X = model._read_rows(_sample_model(model, n, rng)) if is_custom else model._draw(n, rng)
        ratios = self._contains(X).astype(float)
        if self.is_reweighted:
            ratios *= np.exp(self.evaluate_log(X) - model._compute_logpdf(X))
        return X, ratios

    def _contains(self, X: _Array) -> Any:
        ends = zip(X.T, *self.bounds, strict=True)
        return reduce(np.logical_and, ((x >= low) & (x <= high) for x, low, high in ends))

    def evaluate_log(self, X: _Array) -> _Array:
        model, X = self.model, self.model._schema.format(X)
        X = X[:, 0] if model._is_flat else X
        return np.log(model.pdf(X)) if _is_overridden(model, "pdf") else model.logpdf(X)

    def decode(self, X: _Array) -> _Array:
        return X

    def evaluate_curves(self, X: _Array) -> _Pair:
        if self.model._schema.discrete:
            raise ValueError("a sampler can be drawn only if every column is continuous")
        logs = self.evaluate_log(X)
        return np.where(self._contains(X), logs, -np.inf), logs


def _build_model_envelope(model: Distribution, bounds: _Array, hints: _Array, count: Any) -> Any:
    """In an improbable box, or with a custom `pdf`, the model is sampled as any function is."""
    envelope, schema = _ModelEnvelope(model, bounds), model._schema
    if envelope.has_custom_sample or schema.discrete:
        return envelope
    bounds = np.transpose([c.widen(*x) for c, x in zip(schema.columns, bounds.T, strict=True)])
    if not envelope.is_reweighted:
        _, ratios = envelope.propose(_FIT.pilot_size, np.random.default_rng(0))
        envelope.expected_rate = ratios.mean()
        if envelope.expected_rate >= _LOW_ACCEPTANCE_RATE:
            return envelope
        bounds = bounds.clip(*np.transpose([column.transform[:2] for column in schema.columns]))
    if (bounds[0] >= bounds[1]).any():
        raise ValueError("the density is zero everywhere within the bounds")
    nearest = np.unique(schema.inverse(model._mixture.means.copy()).clip(*bounds), axis=0)
    best = nearest[np.argsort(-envelope.evaluate_log(nearest))[: 2 * _MODE_SEARCH.start_count]]
    density = _DensityFunction(_UserFunction(envelope.evaluate_log, True), True, bounds, count)
    return _build_envelope(density, None, np.vstack([best, *hints]), _MODE_SEARCH.first_scan)


# -- The sampler -----------------------------------------------------------------------------------


class RejectionSampler(_Serializable):
    """Draw independent points from any density by acceptance-rejection, and find its integral.

    Parameters
    ----------
    pdf : callable or Distribution
        A non-negative function of one point, an array of shape (d,). It need not integrate to 1.
    bounds : sequence of (low, high)
        The box to draw from. None is an open end.
    vectorized : bool
        Whether the function takes rows, shape (n, d), and returns a value for each.
    bound : float, optional
        A known upper bound on the function. The envelope is then flat, which is slow but misses no
        peak. A bound that proves too low is raised.
    hints : array of shape (k, d), optional
        Points at or near narrow peaks of the function.
    log : bool
        Whether the function, and any `bound`, is the log of the density, with -inf for 0. Use it
        for a posterior, which would underflow.
    scan : int, optional
        The number of points that are searched for peaks. The default is 1,500 for one variable,
        2,500 for two, and 8,000 (d - 1) up to 56,000 for more. For a slow function with one peak,
        pass `hints` and about 1,000.
    args : tuple
        Further arguments of the function.
    disp : bool
        Whether to show a line with the number of evaluations.

    Attributes
    ----------
    acceptance_rate : float
        The fraction of proposals accepted in the last call to `sample`, or NaN before it.
    log_integral : float
        That call's estimate of the log of the integral, which for a posterior is the evidence.
        Its standard error is at most 1 / sqrt(n).
    nfev : int
        The evaluations of the function so far, set-up included.

    Notes
    -----
    A peak is found, 19 times in 20, if its basin fills 20 / `scan` of the box: that is 1 / 1,600
    for five variables. Its basin is where the density slopes up to it. An open end counts as
    twice the peaks' distance from 0, plus 20 of their widths. A narrow peak on top of a wide one
    is also found if its basin holds 5 / n of the wide one's probability, in a call for n draws.
    Otherwise give it in `hints`. Over 1,000 peaks are an error.

    A NaN, an infinite value or an arithmetic error counts as 0 far from the mass, and is an error
    within it. So is a density with no integral, and a call that would take over 30 million
    evaluations at an acceptance rate under 1%, as a deep funnel does.

    Calls do not affect each other's draws. A pickle holds no envelope, so the first draw after it
    is opened repeats the set-up.

    Examples
    --------
    >>> sampler = RejectionSampler(lambda x: x[0] ** 2, [(0, 1)])
    >>> print(sampler.sample(10_000, seed=0).mean().round(2))
    0.75
    >>> sampler = RejectionSampler(lambda x: -x @ x, [(None, None)] * 2, log=True)
    >>> draws = sampler.sample(10_000, seed=0)
    >>> print(np.exp(sampler.log_integral).round(1))
    3.1
    """

    _state_kind = "sampler"
    _vectorized = _log = _disp = False  # the defaults of arguments that a stored state may lack
    _bound: float | None = None
    _hints = _NO_ROWS
    _scan = 0
    _args: tuple[Any, ...] = ()

    def __init__(
        self,
        pdf: Callable[..., Any] | Distribution,
        bounds: Any,
        vectorized: bool = False,
        bound: float | None = None,
        hints: ArrayLike | None = None,
        log: bool = False,
        scan: int | None = None,
        args: Any = (),
        disp: bool = False,
    ) -> None:
        d = pdf._get_column_count() if isinstance(pdf, Distribution) else None
        ends = _parse_bounds(bounds, d, allow_inf=True, allow_equal=bool(d))
        self._bounds = np.column_stack(ends)
        self._pdf: Any = copy.copy(pdf) if d else pdf  # a later fit must not change it
        self._vectorized, self._log, self._disp = vectorized, log, disp
        self._bound, self._args = bound, _to_args_tuple(args)
        if d and (bound is not None or self._args):
            raise ValueError("a fitted density is its own envelope, so it takes no bound= or args=")
        d = len(self._bounds)
        self._hints = _read_points([] if hints is None else hints, d, argument="hints").copy()
        if scan is not None:
            self._scan = _validate_count(scan, "scan", 1, _MAX_ELEMENTS / (10 * d))
        self.nfev = 0
        self.acceptance_rate = self.log_integral = math.nan
        with self._track_progress():
            _ = self._envelope

    @cached_property
    def _progress(self) -> _ProgressLine:
        return _ProgressLine(self._disp and sys.stdout)

    def _count_evaluations(self, count: int) -> None:
        self.nfev += count  # with no call in it, threads cannot interleave this statement
        self._progress.show(lambda: f"{self.nfev:,} evaluations")

    @contextmanager
    def _track_progress(self) -> Iterator[None]:
        with np.errstate(all="ignore"):  # the search goes far from the mass
            yield
        self._progress.show(lambda: f"{self.nfev:,} evaluations", last=True)

    @cached_property
    def _envelope(self) -> _CellEnvelope | _ProposalEnvelope | _ModelEnvelope:
        """It is not stored. The same arguments build the same one again, when it is needed."""
        pdf, bounds = self._pdf, self._bounds.T.copy()
        if isinstance(pdf, Distribution):
            return _build_model_envelope(pdf, bounds, self._hints, self._count_evaluations)
        function = _UserFunction(pdf, self._vectorized, self._args)
        density = _DensityFunction(function, self._log, bounds, self._count_evaluations)
        return _build_envelope(density, self._bound, self._hints, self._scan)

    def sample(self, n: int = 1, seed: _Seed = None) -> _Array:
        """Return n independent draws, shape (n, d), or (n,) in one dimension."""
        n = _validate_count(n, "n", 0, _MAX_ELEMENTS / len(self._bounds))
        with self._track_progress():
            draws = _draw_by_rejection(self._envelope, n, np.random.default_rng(seed))
            X = self._envelope.decode(draws.points)
        _, self.acceptance_rate, self.log_integral = draws
        if not isinstance(model := self._pdf, Distribution):
            return X[:, 0] if X.shape[1] == 1 else X
        for k in model._schema.gridded:
            X[:, k] = model._schema.columns[k].round(X[:, k])
        X = model._schema.format(X)
        return X[:, 0] if model._is_flat else X

    def plot(self, ax: Axes | None = None, n: int = 500, seed: _Seed = 0) -> Axes:
        """Draw the density, its envelope and the outcome of n proposals, and return the Axes.

        In 1-D each proposal is at a random height under the envelope, and is accepted if that is
        under the density. In 2-D both have contours at the same densities.
        """
        if (d := len(self._bounds)) > 2:
            raise ValueError(f"a sampler can be drawn for one or two variables, not {d}")
        n, rng = _validate_count(n, "n", 2), np.random.default_rng(seed)
        with self._track_progress():
            envelope = self._envelope
            X = envelope.decode(envelope.propose(n, rng)[0])
            logs, log_envelope = envelope.evaluate_curves(X)
            log_ordinates = log_envelope - rng.exponential(size=n)
            is_accepted = log_ordinates < logs
            ends = _find_plot_range(X[is_accepted] if is_accepted.sum() > 1 else X)
            low, high = np.clip(ends, X.min(0), X.max(0))
            lines = np.linspace(low, high, _PLOT.point_counts[d - 1]).T
            curves = envelope.evaluate_curves(np.stack(np.meshgrid(*lines), -1).reshape(-1, d))
            log_unit = curves[0].max() if self._log else 0  # a posterior would underflow
            density, upper, y = (np.exp(logs - log_unit) for logs in (*curves, log_ordinates))

        ax = _get_axes(ax)
        for curve, label, color in (density, "density", "C0"), (upper, "envelope", "C1"):
            if d == 1:
                ax.plot(lines[0], curve, color=color, label=label)
            else:
                ax.plot([], [], color=color, label=label)
                levels = density.max() * (1 - np.array(_PLOT.enclosed))
                ax.contour(*lines, curve.reshape(len(lines[0]), -1), levels, colors=color)
        x, y, is_rejected = X[:, 0], y if d == 1 else X[:, 1], ~is_accepted
        ax.scatter(x[is_accepted], y[is_accepted], 8, "C2", label="accepted", linewidths=0)
        ax.scatter(x[is_rejected], y[is_rejected], 10, "C3", marker="x", label="rejected", lw=0.7)
        ax.set(xlabel="x0", xlim=(low[0], high[0]), ylabel="density")
        if d == 2:
            ax.set(ylabel="x1", ylim=(low[1], high[1]))
        ax.legend(fontsize="small")
        return ax


# ==================================================================================================
# 5 Optimisers
# ==================================================================================================
# A strategy is a generator, as in section 1: it yields points of the unit cube, and is sent their
# outputs. Column 0 is the objective, in which NaN has become inf. The other columns are constraints
# g <= 0 in units of their tolerances, so a point is feasible if every g <= 1. A scheduler divides
# the evaluations between strategies, and the driver owns the budget, `ask`, `tell` and the result.

# -- The search space ------------------------------------------------------------------------------

_ROOT_POWER = 6.0  # tuned on curve fits in wide boxes
_MIN_LOG_RATIO = 1e3  # bounds of one sign with this ratio are also searched in logarithms
_SAME_BASIN = 1e-3  # the distance in the cube below which two runs have found one minimum
_PROBE_STEP = 1e-4  # the step in the cube that tests a minimum

_Rank = tuple[float, float]  # (constraint violation, objective), compared lexicographically


@_jit_ordered
def _scale_rows(points: _Array, origin: _Array, width: _Array, end: _Array, out: _Array) -> None:
    """Set out = min(origin + width * points, end), without numpy's temporary arrays."""
    for i in range(len(points)):
        for k in range(len(origin)):
            out[i, k] = min(origin[k] + width[k] * points[i, k], end[k])


class _Space:
    """The user's box, and a linear map onto it from the unit cube of its `d` free variables.

    An integer variable splits its side of the cube into equal `levels`. The others have 0 levels.
    """

    def __init__(self, low: _Array, high: _Array, is_integer: _Array) -> None:
        self.low, self.high, self.is_integer = low, high, is_integer
        self.free = free if len(free := np.flatnonzero(low < high)) else np.arange(1)
        self.d = len(self.free)
        is_discrete = (is_integer | (low == high))[self.free]
        start, end = self.transform(low[self.free]), self.transform(high[self.free])
        self.origin, width = start - is_discrete / 2, end - start + is_discrete
        self.width = np.where(start + width < end, np.nextafter(width, np.inf), width)
        self.end, self.levels = end, np.where(is_discrete, width, 0)
        self.continuous = np.flatnonzero(~is_discrete)
        self.has_levels = bool(is_discrete.any())
        self.level_widths = is_discrete / np.maximum(self.levels, 1)  # in the cube

    def transform(self, X: _Array) -> _Array:
        return X

    def inverse_transform(self, T: _Array) -> _Array:
        return T

    def encode(self, X: _Array) -> _Array:
        """Map points of the box to the cube."""
        return ((self.transform(X[..., self.free]) - self.origin) / self.width).clip(0, 1)

    def decode(self, points: _Array) -> _Array:
        """Map rows of the cube to the box."""
        X = np.empty(points.shape)
        _scale_rows(np.ascontiguousarray(points), self.origin, self.width, self.end, X)
        X = self.inverse_transform(X)
        if self.has_levels:
            indices = np.minimum(np.floor(points * self.levels), self.levels - 1)
            X = np.where(self.levels, self.low[self.free] + indices, X)
        if self.d < len(self.low):
            X, free_columns = np.tile(self.low, (len(points), 1)), X
            X[:, self.free] = free_columns
        return X

    def round_to_levels(self, points: _Array) -> _Array:
        """Move each integer variable to the centre of its level."""
        if not self.has_levels:
            return points
        counts = np.maximum(self.levels, 1)
        centres = (np.minimum(np.floor(points * counts), counts - 1) + 0.5) / counts
        return np.where(self.levels, centres, points)

    def list_neighbours(self, point: _Array, step: float = 0.0) -> _Array:
        """Return the points one level away in an integer variable, or `step` in another."""
        lengths = np.where(self.levels, self.level_widths, step)
        steps = np.diag(lengths)[lengths > 0]
        points = self.round_to_levels(point) + np.vstack([steps, -steps])
        return points[((points >= 0) & (points <= 1)).all(1)]

    def build_distribution(self, mixture: _Mixture, frame: _Frame, points: _Array) -> Distribution:
        """Return a mixture in `frame` as a density in the user's units, linearised at its mean."""
        centre = self.origin + self.width * frame.centre
        slopes = self.inverse_transform(centre + 1e-20j * self.width).imag / 1e-20  # complex step
        mixture = mixture.transform(self.inverse_transform(centre), slopes[:, None] * frame.factor)
        schema = _Schema([_ContinuousColumn()] * self.d)
        return Distribution()._set_model(mixture, schema, None, self.decode(points)[:, self.free])


class _NonlinearSpace(_Space):
    """The same box, with some variables in logarithms and some in high roots.

    In a root, each factor of ten toward 0 has a fair part of the cube, and 0 is still reachable.
    """

    def __init__(self, linear: _Space, is_log: Any, is_root: Any) -> None:
        self.log_signs = is_log * np.sign(linear.low[linear.free])
        self.powers = np.where(is_root, _ROOT_POWER, 1.0)
        super().__init__(linear.low, linear.high, linear.is_integer)

    def transform(self, X: _Array) -> _Array:
        logs = self.log_signs * np.log(np.where(self.log_signs, abs(X), 1))
        return np.where(self.log_signs, logs, np.sign(X) * abs(X) ** (1 / self.powers))

    def inverse_transform(self, T: _Array) -> _Array:
        signs, powers = self.log_signs, np.sign(T.real) * (np.sign(T.real) * T) ** self.powers
        return np.where(signs, signs * np.exp(signs * T), powers)

    def decode(self, points: _Array) -> _Array:
        return np.minimum(np.maximum(super().decode(points), self.low), self.high)


def _read_box(bounds: Any, x0: Any, integrality: Any) -> tuple[list[tuple[float, float]], _Array]:
    """Return the bounds and an integer mask. As in scipy, x0 sets the size of a scalar Bounds."""
    is_scalar = hasattr(bounds, "lb") and np.size(bounds.lb) == 1 and np.ndim(x0)
    low, high = _parse_bounds(bounds, np.shape(x0)[-1] if is_scalar else None, allow_equal=True)
    if _is_transposed(bounds, low, high):
        raise ValueError(
            f"bounds is read as one (low, high) pair per variable, so {bounds!r} fixes variable "
            f"{np.argmax(low == high)}{_TRANSPOSED_BOUNDS_HINT}. If not, pass a list of tuples"
        )
    is_integer = np.zeros(len(low), bool)
    if integrality is not None:
        flags = _read_floats(integrality, "integrality")
        if flags.shape not in ((), (1,), low.shape) or ((flags != 0) & (flags != 1)).any():
            raise ValueError(f"integrality needs a bool for each of the {len(low)} variables")
        is_integer[:] = flags
        low, high = np.where(is_integer, [np.ceil(low), np.floor(high)], [low, high])
        for k in np.flatnonzero(low > high)[:1]:
            raise ValueError(f"the bounds of variable {k} contain no integer")
    pairs = zip(low.tolist(), high.tolist(), strict=True)
    return [(a + 0.0, b + 0.0) for a, b in pairs], is_integer  # adding 0 removes the sign of -0.0


def _is_transposed(bounds: Any, low: _Array, high: _Array) -> bool:
    """Return whether two pairs are more likely (lows, highs), as other libraries take them."""
    if len(low) != 2 or hasattr(bounds, "lb") or not (low[0] < low[1] and high[0] < high[1]):
        return False
    has_tuple_rows = all(isinstance(row, tuple) for row in bounds)
    if isinstance(bounds, tuple) and not has_tuple_rows:
        return bool((low == high).any())
    return bool((low == high).all()) and not (isinstance(bounds, list) and has_tuple_rows)


def _sample_near(centre: _Array, radius: Any, size: int, rng: np.random.Generator) -> _Array:
    return _reflect_into_cube(centre + radius * rng.standard_normal((size, len(centre))))


# -- Constraints -----------------------------------------------------------------------------------


class _ConstraintConfig(NamedTuple):
    """The tolerances are documented in `eda`. The rest is tuned on examples/benchmarks/designs."""

    inequality_tolerance: float = 1e-8
    equality_tolerance: float = 1e-6
    penalty: float = 50.0  # for using a tolerance, times the objective's slope in the constraint
    slope_window: int = 16  # points before a batch that help to estimate that slope
    repair_margin: float = 1e-3  # in tolerances, so that an equality leaves a gap to aim at
    target_delay: int = 10  # evaluations per variable to reach a target from strictly inside
    interior_evaluations: int = 50  # per variable, at least, to find an interior point
    max_exponent: int = 50  # the range of k in `_FeasibleRegion.move_inside`
    bisection_count: int = 12


_CONSTRAINTS = _ConstraintConfig()


class _Constraint(NamedTuple):
    """low <= function(x, *args) <= high, for each of its outputs. A matrix is a linear function."""

    function: Any
    args: tuple[Any, ...]
    low: Any
    high: Any
    keep_feasible: Any = False

    def evaluate(self, X: _Array) -> _Array:
        """Return a row per point. Each is a copy, and is rounded as the user's A @ x would be."""
        function = self.function if callable(self.function) else self.function.dot
        values = np.array([np.array(function(x, *self.args)).ravel() for x in X.copy()])
        if values.dtype.kind not in "fiu":
            raise TypeError(f"a constraint must return numbers, not {values.ravel()[:3].tolist()}")
        if not {np.size(self.low), np.size(self.high)} <= {1, values.shape[1]}:
            limits = f"{self.low} and {self.high}"
            raise ValueError(f"a constraint gave {values.shape[1]} numbers for the limits {limits}")
        return values.astype(float)


def _read_constraint(given: Any, d: int) -> _Constraint:
    """Convert any of scipy's forms."""
    if isinstance(given, Mapping):
        kind = str(given.get("type")).lower()
        _validate_choice(kind, "a constraint's type", ("eq", "ineq"))
        if not callable(given.get("fun")):
            raise TypeError(f"a constraint needs a function under 'fun', unlike {given!r}")
        high = np.full(1, 0.0 if kind == "eq" else math.inf)
        return _Constraint(given["fun"], _to_args_tuple(given.get("args")), np.zeros(1), high)
    if not (hasattr(given, "lb") and hasattr(given, "ub")):
        raise TypeError(
            "a constraint must be scipy's NonlinearConstraint or LinearConstraint, or a dict "
            f"such as {{'type': 'ineq', 'fun': g}} for g(x) >= 0, not {given!r}"
        )
    low = _read_floats(given.lb, "a constraint's lower limit", allow_inf=True).copy()
    high = _read_floats(given.ub, "a constraint's upper limit", allow_inf=True).copy()
    if (low > high).any():
        raise ValueError(f"a constraint's limits are reversed: {given.lb} and {given.ub}")
    keep_feasible = np.array(getattr(given, "keep_feasible", False), bool) & (low < high)
    if hasattr(given, "fun"):
        return _Constraint(given.fun, (), low, high, keep_feasible)
    A = getattr(given, "A", np.eye(d))
    A = np.atleast_2d(_read_floats(A.toarray() if hasattr(A, "toarray") else A, "A"))
    if A.shape[1] != d:
        raise ValueError(f"a linear constraint has {A.shape[1]} columns, for {d} variables")
    return _Constraint(A.copy(), (), low, high, keep_feasible)


class _ConstraintSet:
    """All constraints as inequalities g <= 0: the lower limits, and then the upper ones.

    The first values that they return show how many there are, and their tolerances.
    """

    def __init__(self, constraints: list[_Constraint], tolerances: Any = None) -> None:
        self.constraints, self.tolerances = constraints, tolerances
        self.columns: Any = None

    def build_outputs(self, objective: _Array, parts: list[list[_Array]]) -> _Array:
        """Return rows of outputs. Each part has every constraint's values at consecutive points."""
        if not self.constraints:
            return objective[:, None]
        values = [np.concatenate(each) for each in zip(*parts, strict=True)]
        is_first = self.columns is None
        if is_first:
            self._find_columns(values)
        excess = np.fmin(self.signs * (np.hstack(values)[:, self.columns] - self.limits), np.inf)
        if is_first:
            self._set_tolerances(np.nan_to_num(abs(excess), posinf=0))
        return np.column_stack([objective, np.maximum(excess / self.tolerances, -1e100)])

    def _find_columns(self, values: list[_Array]) -> None:
        pairs = zip(self.constraints, values, strict=True)
        low, high, _ = np.hstack([np.broadcast_arrays(c.low, c.high, v[0]) for c, v in pairs])
        has_low, has_high = np.flatnonzero(low > -np.inf), np.flatnonzero(high < np.inf)
        self.signs = np.repeat([-1.0, 1.0], [len(has_low), len(has_high)])
        self.limits = np.append(low[has_low], high[has_high])
        self.columns = np.append(has_low, has_high)
        self.is_equality = (low == high)[self.columns]

    def _set_tolerances(self, magnitudes: _Array) -> None:
        config, sizes = _CONSTRAINTS, magnitudes.max(0)
        if self.tolerances is None:
            base = np.full(len(sizes), config.inequality_tolerance)
            base[self.is_equality] = config.equality_tolerance
            units = np.where((sizes > 0) & (sizes < 1) & (len(magnitudes) > 1), sizes, 1)
            self.tolerances = base * units + 1e-15 * abs(self.limits)
        self.roundoff = _ROUNDOFF * np.median(magnitudes, 0) / self.tolerances

    def rank_points(self, outputs: _Array, previous: Iterable[_Array], is_noisy: bool) -> _Pair:
        """Return violations, and values with a penalty that cancels any gain from a tolerance.

        A point just outside an inequality then wins only if none inside is about as good.
        """
        recent = np.vstack([outputs, *previous])
        recent = recent[np.isfinite(recent).all(1)]
        g = np.minimum(outputs[:, 1:], 1)
        is_outside = (g > 0) & ~self.is_equality
        with np.errstate(all="ignore"):
            ranges = np.ptp(recent if len(recent) else outputs, axis=0)
            slopes = np.nan_to_num(ranges[0] / ranges[1:], posinf=0)
            penalties = (np.maximum(g + self.roundoff, 0) + 2 * is_outside) @ slopes
            values = np.fmin(outputs[:, 0] + _CONSTRAINTS.penalty * penalties, np.inf)
        # Noise can outweigh any penalty, so there such a point ranks after every one inside.
        return _compute_violations(outputs) + 1e-300 * is_noisy * is_outside.any(1), values


def _compute_violations(outputs: _Array) -> _Array:
    """Return 0 for a feasible point, and inf for one without a finite objective."""
    return np.where(outputs[:, 0] < np.inf, np.maximum(outputs[:, 1:] - 1, 0).sum(1), np.inf)


def _rank_rows(outputs: _Array) -> _Array:
    """Return the indices that sort rows by violation, and then by objective."""
    return np.lexsort((outputs[:, 0], _compute_violations(outputs)))


def _compute_rank(outputs: _Array) -> _Rank:
    value, *constraints = outputs.tolist()
    return sum(g - 1 for g in constraints if g > 1) if value < math.inf else math.inf, value


def _get_feasible_value(rank: _Rank) -> float:
    return math.inf if rank[0] else rank[1]


class _LagrangianConfig(NamedTuple):
    """Its rates must suit the population's. Tuned on smooth, kinked and rugged problems."""

    penalty_scale: float = 1.5  # at one deviation of a constraint, in deviations of the objective
    penalty_rate: float = 0.3
    multiplier_rate: float = 0.1
    max_step: float = 3.0  # of a multiplier's update, in deviations of its constraint


_EDA_LAGRANGIAN = _LagrangianConfig()
_SWARM_LAGRANGIAN = _LagrangianConfig(penalty_scale=0.5, penalty_rate=0.05, multiplier_rate=0.2)


class _AugmentedLagrangian:
    """The merit f + sum_i (max(0, lambda_i + mu_i g_i)^2 - lambda_i^2) / (2 mu_i).

    Ranking by feasibility alone would pin a population to the first point on an equality.
    """

    def __init__(self, config: _LagrangianConfig) -> None:
        self.config = config
        self.multipliers: Any = 0.0
        self.penalties: Any = None

    def compute_merits(self, outputs: _Array) -> _Array:
        if self.penalties is None:
            return outputs[:, 0]
        g = np.maximum(outputs[:, 1:], -self.multipliers / self.penalties)
        terms = g * (self.multipliers + self.penalties * g / 2)
        return np.fmin(outputs[:, 0] + terms.sum(1), np.inf)

    def update(self, elite: _Array) -> None:
        """Scale the penalties to the `elite` outputs' deviations, and update the multipliers."""
        if elite.shape[1] == 1 or not len(elite := elite[np.isfinite(elite).all(1)]):
            return
        config, f, g = self.config, elite[:, 0], elite[:, 1:]
        median = np.median(g, 0)
        deviations = abs(g - median).mean(0) + 1e-9 * abs(median) + 1e-3
        linear = f + (self.multipliers * (g - median)).sum(1)
        scale = abs(linear - np.median(linear)).mean() + _ROUNDOFF * abs(f).min() + 1e-100
        target = config.penalty_scale * scale / deviations**2
        previous = target if self.penalties is None else self.penalties
        self.penalties = previous * (target / previous) ** config.penalty_rate
        step = config.multiplier_rate * np.minimum(median, config.max_step * deviations)
        self.multipliers = np.maximum(self.multipliers + self.penalties * step, 0)


def _solve_quadratic_program(B: _Array, c: _Array, A: _Array, b: _Array) -> _Pair:
    """Return the p that minimises p'Bp / 2 + c'p subject to A p <= b, and the multipliers.

    After whitening it is a least-distance problem, the dual of non-negative least squares
    (Lawson and Hanson). It raises ValueError or RuntimeError for a singular or infinite problem.
    """
    inverse, _ = lapack.dtrtri(np.linalg.cholesky(B), lower=1)
    unconstrained, normals = -inverse.dot(c).dot(inverse), inverse.dot(A.T)
    lengths = np.hypot.reduce(normals) + 1e-300
    distances = (A.dot(unconstrained) - b) / lengths
    if (scale := distances.max()) <= 0:
        return unconstrained, np.zeros(len(b))
    system = np.vstack([-normals / lengths, np.maximum(distances / scale, -1e8)])
    u, _ = nnls(system, np.eye(len(system))[-1], maxiter=10 * len(b))
    multipliers = scale * u / lengths / max(1 - system[-1] @ u, 1e-16)
    p, active = unconstrained - normals.dot(multipliers).dot(inverse), u > 0
    refinement = np.linalg.lstsq(A[active], b[active] - A[active] @ p, rcond=1e-10)[0]
    return p + refinement, multipliers


def _repair_point(space: _Space, point: _Array, excess: _Array, normals: _Array) -> _Array:
    """Return the nearest point of the cube at which excess + normals @ step <= 0.

    Only continuous variables move, and `normals` has a column for each.
    """
    point, free = point.copy(), space.continuous
    if not len(free):
        return point
    identity = np.eye(len(free))
    A = np.vstack([normals, identity, -identity])
    b = np.concatenate([-excess, 1 - point[free], point[free]])
    with suppress(ValueError, RuntimeError):  # the linearised constraints may be inconsistent
        point[free] += np.nan_to_num(_solve_quadratic_program(identity, 0 * point[free], A, b)[0])
    return point.clip(0, 1)


def _add_repair_margin(g: _Array, is_equality: _Array) -> _Array:
    """Return the excess over targets that lie on each equality and inside each inequality."""
    margin = _CONSTRAINTS.repair_margin
    return g + np.where(is_equality, -margin, margin + np.maximum(g, 0) / 2)


class _FeasibleRegion:
    """The constraints with `keep_feasible`, outside which no point may be evaluated."""

    def __init__(self, constraints: list[_Constraint], space: _Space, x0: _Array) -> None:
        self.constraints, self.space, self.x0 = constraints, space, x0

    def compute_excess(self, X: _Array) -> _Array:
        parts = []
        for constraint in self.constraints:
            values = constraint.evaluate(X).clip(-_LARGE_FLOAT, _LARGE_FLOAT)
            excess = np.maximum(constraint.low - values, values - constraint.high)
            parts.append(excess[:, np.broadcast_to(constraint.keep_feasible, values.shape[1])])
        return np.fmin(np.hstack(parts), np.inf)

    def contains(self, X: _Array) -> _Array:
        return self.compute_excess(X).max(1) <= 0

    @cached_property
    def interior(self) -> _Array:
        """A row deep inside the region, from a search that evaluates only the constraints."""
        space, min_count = self.space, _CONSTRAINTS.interior_evaluations * self.space.d
        if len(self.x0) and not self.contains(self.x0).all():
            raise ValueError("x0 is outside a constraint that has keep_feasible=True")
        sample = space.decode(_generate_kronecker_points(min_count, space.d))
        sizes = np.nan_to_num(abs(self.compute_excess(sample)), posinf=0).mean(0)
        bounds = list(zip(space.low, space.high, strict=True))
        search = EDA(bounds, x0=self.x0, seed=0, integrality=space.is_integer)
        result = search.minimize(
            lambda X: (self.compute_excess(X) / np.where(sizes, sizes, 1)).max(1),
            vectorized=True,
            callback=lambda result: result.fun < 0 and result.nfev >= min_count,
        )
        if result.fun > 0:
            raise ValueError(
                "no feasible point was found for the constraints that have keep_feasible=True. "
                "If there is one, give it as x0"
            )
        return result.x[None]

    def move_inside(self, space: _Space, points: _Array, X: _Array) -> None:
        """Move infeasible rows of X, and of their `points` in the cube, toward the interior.

        Each moves by the smallest feasible fraction 1 / (1 + 2^k) of the distance. A coarse
        bisection of k ends slightly inside, so that points do not accumulate on the boundary.
        """
        centre = space.encode(self.interior)
        outside = np.flatnonzero(~self.contains(X))
        offsets = points[outside] - centre
        points[outside], X[outside] = centre, self.interior
        high = np.full(len(outside), _CONSTRAINTS.max_exponent)
        low = -high
        for _ in range(_CONSTRAINTS.bisection_count if len(outside) else 0):
            k = (low + high) / 2
            trials = centre + offsets / (1 + 0.5 ** k[:, None])
            inside = self.contains(decoded := space.decode(trials))
            points[outside[inside]], X[outside[inside]] = trials[inside], decoded[inside]
            low, high = np.where(inside, k, low), np.where(inside, high, k)


# -- Options and the scheduler ---------------------------------------------------------------------

_EVALUATIONS_PER_VARIABLE = 2000  # the default budget
_MAX_POPULATION = 100_000
_MAX_PARTICLES = 10_000_000
_MAX_BATCH = 10_000
_MAX_VARIABLES = 5000  # of an EDA, whose memory grows with their square
_MAX_CACHED_REQUESTS = 20  # consecutive requests without a new point, before an arm is passed over


@dataclass
class _Options:
    """The arguments of `EDA` or `PSO`, whose variant is "swarm"."""

    bounds: Any
    x0: Any = None
    max_evals: int | None = None
    target: float | None = None
    population: int | None = None
    integrality: Any = None
    noisy: bool | str = "auto"
    variant: str = "swarm"
    model: Any = None
    selection: Any = "truncation"
    elite_fraction: float | None = None
    local_search: bool = True
    batch: int | None = None
    inertia: Any = None
    cognitive: float = 0.0
    social: float = 0.0
    max_speed: float | None = None
    topology: str = "global"

    def validate(self) -> None:
        """Check the options that all variants share, and convert them to built-in types."""
        self.bounds, self.integrality = _read_box(self.bounds, self.x0, self.integrality)
        low, high = np.transpose(self.bounds)
        X = _read_points([] if self.x0 is None else self.x0, len(low), argument="x0")
        for row, k in np.argwhere((X < low) | (X > high))[:1]:
            raise ValueError(f"x0 has {X[row, k]} for variable {k}, outside the bounds")
        self.x0 = np.where(self.integrality, np.rint(X) + 0.0, X)
        if not _is_auto(self.noisy) and not isinstance(self.noisy, bool | np.bool_):
            raise ValueError(f"noisy must be True, False or 'auto', not {self.noisy!r}")
        if self.max_evals is not None:
            self.max_evals = _validate_count(self.max_evals, "max_evals")
            if len(X) > self.max_evals:
                raise ValueError(f"x0 has {len(X)} points, but max_evals is {self.max_evals}")
        if self.target is not None:
            self.target = float(_read_floats(self.target, "target", allow_inf=True))
        if self.variant != "swarm":
            _validate_count((low < high).sum(), "the number of free variables", 0, _MAX_VARIABLES)
        if self.batch is not None:
            self.batch = _validate_count(self.batch, "batch", 1, _MAX_BATCH)

    def get_budget(self) -> int:
        factor = 2 if self.variant == "niching" else 1  # a small basin needs a dense sample
        return self.max_evals or factor * _EVALUATIONS_PER_VARIABLE * len(self.bounds)

    def get_population(self, default: int, minimum: int, maximum: int = _MAX_POPULATION) -> int:
        if self.population is None:
            return default
        maximum = min(maximum, _MAX_ELEMENTS // len(self.bounds))
        return _validate_count(self.population, "population", minimum, maximum)


class _Incumbent(NamedTuple):
    """A point in the user's units. Its `rank` includes any penalty for using a tolerance."""

    x: _Array
    outputs: _Array
    rank: _Rank


class _Minima:
    """An archive of distinct minima in the cube, sorted by their objective."""

    def __init__(self, d: int) -> None:
        self.points, self.values = np.empty((0, d)), np.empty(0)

    def compute_distances(self, point: _Array) -> _Array:
        return abs(self.points - point).max(1)

    def has_basin(self, point: _Array) -> bool:
        return bool((self.compute_distances(point) <= _SAME_BASIN).any())

    def add(self, point: _Array, value: float, radius: float) -> None:
        """Insert a minimum, unless a lower one is within `radius`. Remove higher ones there."""
        is_distinct = self.compute_distances(point) > radius
        if not (self.values[~is_distinct] <= value).any():
            index = self.values[is_distinct].searchsorted(value)
            self.points = np.insert(self.points[is_distinct], index, point, 0)
            self.values = np.insert(self.values[is_distinct], index, value)

    def pop(self) -> _Array:
        """Remove the lowest minimum, and return its point."""
        point, self.points, self.values = self.points[0], self.points[1:], self.values[1:]
        return point


@dataclass(slots=True, eq=False)
class _Arm:
    """A strategy, its statistics, and its last request with the outputs so far."""

    strategy: Any
    space: _Space
    weight: float = 1.0
    credit: float = 0.0  # roughly the fraction of recent improvement that it contributed
    evaluation_count: int = 0
    request: _Array = field(default_factory=lambda: np.empty((0, 1)))
    results: list[_Array] = field(default_factory=list)
    result_count: int = 0


class _Scheduler:
    """It fills each batch from the requests of its arms, and resumes an arm once that is complete.

    A point of a request may be moved in place, to x0 or into the feasible region.
    """

    generation_size = 0  # if each batch must be one full generation
    stop_reason = ""

    def __init__(self, options: _Options, constraints: _ConstraintSet, rng: np.random.Generator):
        self.options, self.constraints, self.rng = options, constraints, rng
        low, high = np.transpose(options.bounds).copy()
        self.space = space = _Space(low, high, options.integrality)
        self.x0 = options.x0  # until the first request
        hard = [each for each in constraints.constraints if np.any(each.keep_feasible)]
        self.region = _FeasibleRegion(hard, space, self.x0) if hard else None
        centre = space.decode(np.full((1, space.d), 0.5))[0]
        self.best = _Incumbent(centre, np.full(1, np.inf), (math.inf, math.inf))
        self.nfev = 0
        self.arms: list[_Arm] = []
        self.issued: list[tuple[_Arm, int]] = []  # the arms of the last batch, and their counts
        self.free_count = 0  # the unfilled rows of a batch of fixed size
        self.cache: dict[bytes, _Array] | None = {} if space.has_levels else None
        self.claimed: set[bytes] = set()  # with a cache, the points of the current batch
        self.frontier = self.x0[:0]
        self.minima = _Minima(space.d)

    def issue_points(self, min_count: int, max_count: int, skip_count: int = 0) -> _Array:
        """Return from `min_count` to `max_count` points, or fewer if no new ones are left."""
        self.issued, self.claimed, parts, count = [], set(), [], 0
        with np.errstate(all="ignore"):
            for arm in self.order_arms():
                self.free_count = min_count - count
                if len(X := self.take_points(arm, max_count - count, skip_count)):
                    self.issued.append((arm, len(X)))
                    parts.append(X)
                    if (count := count + len(X)) >= min_count:
                        return np.concatenate(parts) if len(parts) > 1 else X
        return np.concatenate([*parts, self.sample_new_points(min_count - count)])

    def order_arms(self) -> Iterable[_Arm]:
        return self.arms

    def take_points(self, arm: _Arm, max_count: int, skip_count: int) -> _Array:
        """Return points of the arm's request that have no result. If there are none, resume it."""
        for _ in range(_MAX_CACHED_REQUESTS):
            if self.cache is None:
                if arm.result_count < len(arm.request):
                    return arm.request[arm.result_count : arm.result_count + max_count]
                parts: list[Any] = arm.results or [None]
            else:
                keys = [x.tobytes() for x in arm.request]
                if not all(map(self.cache.__contains__, keys)):
                    return self.claim_new_points(arm.request, max_count)
                parts = [self.cache[key][None] for key in keys] or [None]
            try:
                self.resume_arm(arm, np.concatenate(parts) if len(parts) > 1 else parts[0])
            except StopIteration:
                self.arms.remove(arm)
                break
        return self.x0[:0]

    def resume_arm(self, arm: _Arm, outputs: _Array | None) -> None:
        arm.evaluation_count += len(arm.request)
        points = arm.strategy.send(outputs)
        X = arm.space.decode(points)
        if n := len(self.x0):
            X[:n], points[:n], self.x0 = self.x0, arm.space.encode(self.x0), self.x0[:0]
        if self.region:
            self.region.move_inside(arm.space, points, X)
        arm.request, arm.results, arm.result_count = X, [], 0

    def claim_new_points(self, X: _Array, max_count: int) -> _Array:
        """Return up to `max_count` distinct rows that are not in the cache or in this batch."""
        if self.cache is None:
            return X[:max_count]
        rows = {x.tobytes(): row for row, x in enumerate(X)}
        keys = [key for key in rows if key not in self.cache and key not in self.claimed]
        self.claimed.update(keys[:max_count])
        return X[[rows[key] for key in keys[:max_count]]]

    def sample_new_points(self, count: int) -> _Array:
        """Return uniform points, or when those repeat, neighbours of the evaluated ones."""
        space = self.space
        X = space.decode(points := self.rng.random((_MAX_CACHED_REQUESTS * count, space.d)))
        if self.region:
            self.region.move_inside(space, points, X)
        X = self.claim_new_points(np.vstack([X, self.frontier]), count)
        if len(X) < count and self.cache is not None:
            evaluated = (space.encode(np.frombuffer(key)) for key in (*self.cache, *self.claimed))
            neighbours = np.vstack([space.list_neighbours(point) for point in evaluated])
            rows = {x.tobytes(): x for x in space.decode(neighbours)}
            new = np.array([x for key, x in rows.items() if key not in self.cache] or self.x0[:0])
            self.frontier = new[self.region.contains(new)] if self.region and len(new) else new
            X = np.vstack([X, self.claim_new_points(self.frontier, count - len(X))])
        return X

    def record_results(self, X: _Array, outputs: _Array, best: _Incumbent) -> None:
        """Take the outputs of the last `issue_points`, and the incumbent after them."""
        self.best, start = best, 0
        if self.cache is not None:
            self.cache.update(zip((x.tobytes() for x in X), outputs, strict=True))
        else:
            for arm, size in self.issued:
                arm.results.append(outputs[start : start + size])
                arm.result_count += size
                start += size

    def get_stop_reason(self) -> str:
        return self.stop_reason

    def list_candidates(self) -> _Array:
        """Return the points that may be the answer under noise, the likeliest first."""
        return self.best.x[None]

    def record_noise(self, noise: float, is_incumbent_better: bool) -> None:
        """Take the noise's size at the incumbent, and whether that beat the likeliest candidate."""
        self.cache = None

    def get_elite(self) -> _Array:
        """Return points of the box from which another version could continue."""
        return self.best.x[None]

    def build_density(self) -> Any:
        raise RuntimeError("there is no model until a first generation has been told")


# -- The adaptive EDA ------------------------------------------------------------------------------


class _SurrogateConfig(NamedTuple):
    """Its kernel is 1 / (1 + |x - y|^2) plus two terms. Tuned on BBOB instances from 11 up."""

    quadratic_weight: float = 10.0  # of (1 + x.y)^2
    radial_weight: float = 4.0  # of |x|^2 |y|^2, the isotropic term that whitening expects
    points_per_term: float = 2.3  # training points per variable and per term of a quadratic
    max_points: int = 500
    max_dimension: int = 25  # for a full quadratic. Above it, `reduced_points` do as well
    reduced_points: int = 100
    outlier_cap: float = 1e4  # in units of the median value minus the lowest
    max_step: float = 1.5  # of Newton's method, in units of the training points' RMS distance


_SURROGATE = _SurrogateConfig()


@_jit
def _apply_surrogate_kernel(K: _Array, X: _Array, y_norms: _Array) -> None:
    """Replace the dot products K[i, j] of X[i] and y_j with kernel values, given each |y_j|^2."""
    for i in range(len(X)):
        a = 0.0
        for k in range(X.shape[1]):
            a += X[i, k] * X[i, k]
        for j in range(len(y_norms)):
            dot, b = K[i, j], y_norms[j]
            quadratic = _SURROGATE.quadratic_weight * (1.0 + dot) * (1.0 + dot)
            K[i, j] = quadratic + _SURROGATE.radial_weight * a * b + 1.0 / (1.0 + a + b - 2.0 * dot)


@_jit
def _solve_by_cholesky(K: _Array, y: _Array) -> None:
    """Replace y with inverse(K) y, and the lower half of K with its Cholesky factor.

    A ridge just outweighs rounding. With LAPACK's dposv, the EDA takes up to 1.5 times as long.
    """
    for i in range(len(y)):
        K[i, i] *= 1 + 1e-12
        for j in range(i + 1):
            residual = K[i, j]
            for k in range(j):
                residual -= K[i, k] * K[j, k]
            K[i, j] = residual / K[j, j] if j < i else math.sqrt(residual)
            y[i] = y[i] - K[i, j] * y[j] if j < i else y[i] / K[i, i]
    for i in range(len(y) - 1, -1, -1):
        y[i] /= K[i, i]
        for j in range(i):
            y[j] -= K[i, j] * y[i]


@_jit
def _differentiate_surrogate(Y: _Array, norms: _Array, alpha: _Array, out: _Array) -> None:
    """Add the Hessian's lower half, and then the gradient, of sum_j alpha_j K(x, Y[j]) at x = 0."""
    d = Y.shape[1]
    for j in range(len(Y)):
        inverse = 1.0 / (1.0 + norms[j])
        rational = 2.0 * alpha[j] * inverse * inverse
        quadratic = 2.0 * _SURROGATE.quadratic_weight * alpha[j]
        for a in range(d):
            out[d, a] += (quadratic + rational) * Y[j, a]
            out[a, a] += 2.0 * _SURROGATE.radial_weight * alpha[j] * norms[j] - rational
            for b in range(a + 1):
                out[a, b] += (quadratic + 4.0 * inverse * rational) * Y[j, a] * Y[j, b]


@_jit
def _correlate_ranks(predicted: _Array, values: _Array, count: int) -> float:
    """Return Kendall's tau of predictions and values, over pairs of the first `count` and rest."""
    total = 0
    for i in range(count):
        for j in range(count, len(predicted)):
            if values[i] != values[j]:
                total += 1 if (predicted[i] < predicted[j]) == (values[i] < values[j]) else -1
    return total / (count * (len(predicted) - count))


def _winsorize_and_scale(values: _Array) -> tuple[_Array, float]:
    """Return values scaled to [0, 1], with inf and huge penalties clipped, and half the scale."""
    finite = sorted(filter(math.isfinite, values.tolist())) or [0.0]
    low, median, high = finite[0] / 2, finite[len(finite) // 2] / 2, finite[-1] / 2  # no overflow
    scale = min(high - low, _SURROGATE.outlier_cap * (median - low) or math.inf) or 1.0
    return np.minimum(np.maximum(values / 2 - low, 0) / scale, 1), scale


class _Surrogate:
    """Kernel interpolation of the `size` points nearest the origin, to predict other values."""

    def __init__(self, Z: _Array, values: _Array, size: int) -> None:
        norms = np.vecdot(Z, Z)
        nearest = norms.argsort()[:size]
        norms = norms[nearest]
        self.scale = math.sqrt(sum(norms.tolist()) / len(norms)) + 1e-100
        self.Z, self.norms = Z.take(nearest, 0) / self.scale, norms / self.scale**2
        K = self.Z.dot(self.Z.T.copy())
        _apply_surrogate_kernel(K, self.Z, self.norms)
        self.alpha, _ = _winsorize_and_scale(values[nearest])
        _solve_by_cholesky(K, self.alpha)

    def predict(self, Z: _Array) -> _Array:
        K = (Z := Z / self.scale).dot(self.Z.T)
        _apply_surrogate_kernel(K, Z, self.norms)
        return K.dot(self.alpha)

    def compute_newton_step(self) -> _Array:
        """Return Newton's step from the origin, damped where the surrogate is not convex."""
        derivatives = np.zeros((self.Z.shape[1] + 1, self.Z.shape[1]))
        _differentiate_surrogate(self.Z, self.norms, self.alpha, derivatives)
        curvatures, axes, _ = lapack.dsyev(derivatives[:-1], lower=1)
        slopes = derivatives[-1].dot(axes)
        step = slopes / np.maximum(curvatures, abs(slopes) / _SURROGATE.max_step + 1e-300)
        return axes.dot(step) * -self.scale


class _AdaptiveConfig(NamedTuple):
    """Tuned on BBOB instances from 11 up, which the benchmark does not use."""

    base_elite_size: int = 4  # the first elite has base_elite_size + elite_per_variable * d points
    elite_per_variable: int = 3
    growth: float = 1.5  # of the elite at each restart
    max_growth: int = 30
    offspring_fraction: float = 1 / 3  # of the elite's size
    mean_power: float = 1.4  # of the log-rank weights, for the mean and the kernels
    scatter_power: float = 0.35  # and for the covariance
    forgetting: float = 2.3  # the covariance's learning rate is forgetting / (d + forgetting)
    path_decay: float = 0.78  # per generation, of the mean's evolution path
    min_bandwidth: float = 0.1  # in standard deviations of the elite
    max_bandwidth: float = 1.35
    target_success: float = 0.37  # the bandwidth decreases if fewer offspring enter the elite
    bandwidth_rate: float = 0.55
    shrinkage: float = 0.3  # of the kernels' centres toward the mean, per unit of bandwidth
    full_trust: float = 0.6  # trust is a moving average of the surrogate's rank correlation
    trust_rate: float = 0.3
    extra_candidates: int = 15  # per offspring, at full trust
    archive_factor: int = 4  # archived points per training point
    dominated_range: float = 0.08  # of the gap to the best value of earlier runs
    max_stall_generations: int = 18


_ADAPTIVE = _AdaptiveConfig()


class _AdaptiveEDA:
    """An EDA with small generations, a running covariance and path, and screened draws.

    Its archive of `points` has the elite first, sorted by merit, and then the latest others.
    """

    def __init__(self, scheduler: _Scheduler, space: _Space, sample: _Pair, size: int) -> None:
        d, config, self.scheduler, self.space = space.d, _ADAPTIVE, scheduler, space
        self.size = size = min(size, len(sample[0]))
        self.weights = _compute_rank_weights(size, config.mean_power)
        self.scatter_weights = _compute_rank_weights(size, config.scatter_power)
        is_full = d <= _SURROGATE.max_dimension
        max_points = _SURROGATE.max_points if is_full else _SURROGATE.reduced_points
        term_count = d + math.comb(d + 2, 2)
        self.training_size = min(int(_SURROGATE.points_per_term * term_count), max_points)
        self.frame, self.path = _Frame(np.zeros(d), np.eye(d), np.eye(d)), np.zeros(d)
        self.bandwidth, self.trust, self.stall_count = config.max_bandwidth, config.full_trust, 0
        self.lagrangian = _AugmentedLagrangian(_EDA_LAGRANGIAN)
        self.lagrangian.update(sample[1])
        self.select_elite(*sample, self.lagrangian.compute_merits(sample[1]), len(sample[0]))

    def run_generation(self) -> _Strategy[None]:
        """Draw candidates, evaluate those that the surrogate ranks best, and adapt."""
        config, size, batch = _ADAPTIVE, self.size, self.scheduler.options.batch or 1
        n = max(2, round(config.offspring_fraction * size))
        n = max(n - batch // 2, 1)
        n += (self.scheduler.free_count - n) % batch  # so that it ends with a batch
        extra = config.extra_candidates * min(max(self.trust / config.full_trust, 0), 1) ** 2
        candidates = self.sample(1 + int(n * (1 + extra)))
        predicted = self.screen_candidates(candidates)
        selected = predicted[:-size].argsort()[:n]
        offspring = candidates.take(selected, 0)
        outputs = np.concatenate([(yield offspring), self.outputs])

        self.lagrangian.update(self.outputs[:size])
        merits = self.lagrangian.compute_merits(outputs)
        predicted = np.concatenate([predicted[selected], predicted[-size:]])
        tau = _correlate_ranks(predicted, merits[: n + size].copy(), n)
        self.trust += config.trust_rate * (tau - self.trust)
        success = np.count_nonzero(merits[:n] < merits[n + size - 1]) / n
        self.bandwidth *= math.exp(config.bandwidth_rate * (success - config.target_success))
        self.bandwidth = min(max(self.bandwidth, config.min_bandwidth), config.max_bandwidth)
        has_improved = min(merits[:n].tolist()) < merits[n + size // 2]
        self.stall_count = 0 if has_improved else self.stall_count + 1
        previous_mean = self.frame.centre
        self.select_elite(np.concatenate([offspring, self.points]), outputs, merits, n + size)
        self.path = config.path_decay * self.path + (self.frame.centre - previous_mean)

    def select_elite(self, points: _Array, outputs: _Array, merits: _Array, count: int) -> None:
        """Sort the first `count` rows by merit, and drop the oldest of the others."""
        archive_size = _ADAPTIVE.archive_factor * max(self.training_size, self.size)
        order = np.arange(min(len(merits), archive_size))
        order[:count] = merits[:count].argsort(kind="stable")[:archive_size]
        self.points, self.outputs = points.take(order, 0), outputs.take(order, 0)
        self.merits, self.elite = merits[order], self.points[: self.size]
        mean = self.weights.dot(self.elite)
        self.deviations = self.elite - mean
        scatter = (self.deviations.T * self.scatter_weights).dot(self.deviations)
        if self.scheduler.options.model == "univariate":
            scatter = np.diag(scatter.diagonal())
        rate = _ADAPTIVE.forgetting / (self.space.d + _ADAPTIVE.forgetting)
        self.frame = self.frame.blend(mean, scatter, rate)

    def estimate_density(self) -> tuple[_Array, _Array, float]:
        """Return the kernels' weights, their offsets from the mean, and their whitened width."""
        u, h, model = self.weights, self.bandwidth, self.scheduler.options.model
        offsets = self.deviations * (1 - _ADAPTIVE.shrinkage * h)
        if model in (None, "parzen"):
            return u, offsets, h
        Z = offsets @ self.frame.inverse.T
        if model != "svm":  # one Gaussian with the variance of the mixture
            return np.ones(1), 0 * offsets[:1], math.sqrt(h**2 + u @ (Z**2).mean(1))
        solve = _prepare_joint_svm(Z, u, _compute_effective_size(u), _THESIS.C)
        return solve(h / 2).beta, offsets, h  # it fits narrower kernels than those that explore

    def sample(self, n: int) -> _Array:
        rng, (weights, offsets, h) = self.scheduler.rng, self.estimate_density()
        uniforms, shifts = rng.random((2, n))
        points = offsets.take(weights.cumsum().searchsorted(uniforms), 0, mode="clip")
        # One product adds the kernel's noise, a random multiple of the path, and the mean.
        coefficients = rng.standard_normal((self.space.d + 2, n))
        coefficients[-2], coefficients[-1] = shifts, 1
        basis = np.concatenate([h * self.frame.factor.T, self.path[None], self.frame.centre[None]])
        return _reflect_into_cube(points + coefficients.T.dot(basis))

    def screen_candidates(self, candidates: _Array) -> _Array:
        """Return predictions for `candidates` and the elite. Row 0 becomes a Newton step."""
        round_to_levels, whitening = self.space.round_to_levels, self.frame.inverse.T
        archive = round_to_levels(self.points)
        best = archive[0]
        surrogate = _Surrogate((archive - best).dot(whitening), self.merits, self.training_size)
        if not math.isfinite(surrogate.alpha[0]):  # the training points nearly coincide
            return np.zeros(len(candidates) + self.size)
        step = self.frame.factor.dot(surrogate.compute_newton_step())
        minimum = np.fmin(np.fmax(best + step, 0), 1)
        if minimum.tolist() != best.tolist():
            candidates[0] = minimum
        queries = np.concatenate([round_to_levels(candidates), archive[: self.size]])
        return surrogate.predict((queries - best).dot(whitening))

    @property
    def min_merit(self) -> float:
        return self.merits.item(0)

    def get_value_range(self) -> float:
        return self.merits.item(self.size // 2) - self.min_merit

    def has_converged(self) -> bool:
        has_collapsed = max(self.frame.factor.diagonal().tolist()) < _ROUNDOFF
        return has_collapsed or not self.get_value_range() > 10 * _ROUNDOFF * abs(self.min_merit)

    def is_dominated(self, best_value: float) -> bool:
        return self.get_value_range() <= _ADAPTIVE.dominated_range * (self.min_merit - best_value)

    def has_ended(self, best_value: float) -> bool:
        has_stalled = self.stall_count > _ADAPTIVE.max_stall_generations
        return has_stalled or self.has_converged() or self.is_dominated(best_value)


# -- Local search ----------------------------------------------------------------------------------


class _LocalConfig(NamedTuple):
    """Tuned on BBOB instances from 11 up, and on bbob-constrained."""

    forward_step: float = 1.5e-8  # of a finite difference, relative to the variable's magnitude
    central_ratio: float = 100.0  # of the central step to that, at most
    min_magnitude: float = 0.05  # as a fraction of the variable's range
    first_step: float = 0.1  # per variable, in the cube
    first_curvature: float = 1e-5  # of that along the first step: BFGS corrects low values fastest
    damping: float = 0.2  # Powell's lower limit on the curvature along a step
    clearance: float = 1e-13  # in the cube: steps aim this far inside each inequality
    slack_penalty: float = 1e3  # for relaxing the linearised constraints, over the objective
    penalty_margin: float = 1.1  # an L1 penalty is at least this multiple of its multiplier,
    max_penalty_ratio: float = 5.0  # and at most this multiple of the largest
    max_trials: int = 10  # of a line search
    max_step_ratio: float = 10.0  # between consecutive trials
    step_tolerance: float = 0.1  # relative, of the minimum along the line
    slow_decrease: float = 1e-3  # of the gap to the best value of earlier runs
    max_slow_steps: int = 3
    max_iterations: int = 100  # times the square root of the number of continuous variables
    kink_slope: float = 3e-3  # the largest smooth jump in a slope, in units of the value scale


_LOCAL = _LocalConfig()


class _LocalSearch:
    """Sequential quadratic programming with finite differences, which is BFGS if unconstrained.

    It does not change integer variables. `max_step` limits each step in every variable.
    """

    def __init__(self, space: _Space, point: _Array, max_step: float = 1.0) -> None:
        self.space, self.point, self.max_step = space, point, max_step
        self.free = space.continuous
        self.axes = np.eye(space.d)[self.free]
        self.offsets = (space.origin / space.width)[self.free]
        self.iteration, self.max_iterations = 0, _LOCAL.max_iterations * math.sqrt(len(self.free))
        self.slope_jump = math.inf  # at the end: about 0 for a smooth minimum

    def run(self, best_value: float = math.inf, tolerance: float = 0.0) -> _Strategy[None]:
        """Descend with forward differences, and then central ones.

        Stop if progress is too slow to reach `best_value`, or the predicted decrease is under
        `tolerance`.
        """
        request = self.point[None].copy()
        self.outputs = (yield request)[0]
        self.start = self.point = request[0]
        self.multipliers = np.zeros(len(self.outputs) - 1)
        if not np.isfinite(self.outputs).all():
            return
        for is_central in False, True:
            jump = yield from self.estimate_jacobian(is_central)
            if not is_central or self.multipliers.any():
                length = _LOCAL.first_step * math.sqrt(len(self.free))
                curvature = (np.linalg.norm(self.jacobian[0]) or 1) / length
                self.hessian = curvature * np.eye(len(self.free))
                self.penalties = self.targets = np.zeros(len(self.multipliers))
            slow_count = 0
            while slow_count < _LOCAL.max_slow_steps:
                try:
                    step, slope = self.solve_subproblem()
                except ValueError, RuntimeError:  # the Hessian is singular or not finite
                    break
                start = self.compute_merit(self.outputs)
                previous, jacobian = self.point, self.jacobian
                violation = max(self.outputs[1:].tolist(), default=0)
                if -tolerance < slope <= 0 and self.iteration > 1 and violation <= 0:
                    self.slope_jump = 0.0
                    return
                if not slope < -1e-15 * abs(start) * (violation <= 1):
                    break
                merit = yield from self.search_line(step.dot(self.axes), slope, start)
                if not np.count_nonzero(s := (self.point - previous)[self.free]):
                    break
                gap = merit - best_value
                min_decrease = max(_LOCAL.slow_decrease * gap, _ROUNDOFF * abs(merit))
                slow_count = slow_count + 1 if start - merit < min_decrease or s @ s < 1e-24 else 0
                is_dominated = slow_count == _LOCAL.max_slow_steps and merit > best_value
                if is_dominated or self.iteration >= self.max_iterations:
                    return
                jump = yield from self.estimate_jacobian(is_central)
                change = self.jacobian - jacobian
                self.update_hessian(s, change[0] + self.multipliers.dot(change[1:]))
        self.slope_jump = jump

    def is_smooth_minimum(self, value_scale: float) -> bool:
        return self.slope_jump <= _LOCAL.kink_slope * value_scale

    def estimate_jacobian(self, is_central: bool) -> _Strategy[float]:
        """Set `jacobian`, with a row per output. Return the objective's largest slope jump."""
        u = self.point[self.free]
        magnitudes = np.maximum(abs(u + self.offsets), _LOCAL.min_magnitude)
        h = _LOCAL.forward_step * np.minimum(magnitudes, 1e4)
        if is_central:  # a longer step reduces rounding, but must stay within a narrow basin
            distance = abs(self.point - self.start).max() or math.inf
            h = np.clip(_LOCAL.first_step * distance, h, _LOCAL.central_ratio * h)
        steps = np.copysign(h, 1 - u - h)[None]  # inward at a bound
        if is_central:
            steps = np.vstack([steps, np.where(abs(u - steps - 0.5) > 0.5, 2 * steps, -steps)])
        planned = (self.point + steps[:, :, None] * self.axes).reshape(-1, len(self.point))
        differences = (yield (probes := planned.copy())) - self.outputs
        differences[~np.isfinite(differences)] = 0
        if np.count_nonzero(moves := probes - planned):  # subtract the effect of `keep_feasible`
            differences -= moves @ np.linalg.lstsq(probes - self.point, differences)[0]
        slopes = differences.reshape(*steps.shape, -1) / steps[:, :, None]
        self.jacobian = (slopes[0] + slopes[-1]).T / 2
        return abs(slopes[0, :, 0] - slopes[-1, :, 0]).max() if is_central else 0.0

    def compute_merit(self, outputs: _Array) -> float:
        """Return the objective plus the L1 penalty of the violated constraints."""
        if len(outputs) == 1:
            return outputs.item(0)
        merit = outputs[0] + self.penalties @ np.maximum(outputs[1:] - self.targets, 0)
        return float(np.fmin(merit, np.inf))

    def solve_subproblem(self) -> tuple[_Array, float]:
        """Return the quadratic model's step and the merit's slope. Update the multipliers.

        The linearised constraints may be inconsistent, so a slack variable relaxes the violations.
        """
        u, g, gradient = self.point[self.free], self.outputs[1:], self.jacobian[0]
        k, m = len(u), len(g)
        limits = np.minimum(np.concatenate([1 - u, u]), self.max_step)
        _, step, status = lapack.dposv(self.hessian, -gradient)
        if not (m or status) and not np.count_nonzero(np.concatenate([step, -step]) > limits):
            return step, float(gradient.dot(step))
        lengths = np.hypot.reduce(self.jacobian[1:], 1) + 1e-12 * abs(g) + 1e-300
        normals = np.vstack([self.jacobian[1:] / lengths[:, None], np.eye(k), -np.eye(k)])
        b = np.append(-g / lengths, limits)

        # Aim inside each plane, unless it faces another, as the halves of an equality do.
        clearance = _LOCAL.clearance * (1 + abs(self.offsets).max())
        is_facing = (normals[:m] @ normals.T < 1e-10 - 1) & (b[:m, None] + b < 4 * clearance)
        clearances = clearance * (normals[:m].any(1) & ~is_facing.any(1))
        b[:m] -= clearances
        self.targets = -clearances * lengths

        distance = min(max(-b.min(), 0), 1)
        scale = distance * (np.linalg.norm(gradient) + self.hessian.trace() * distance)
        B = np.zeros((k + 1, k + 1))
        B[:k, :k], B[k, k] = self.hessian, _LOCAL.slack_penalty * scale or 1
        A = np.column_stack([normals, np.minimum(b, 0)])
        solution, duals = _solve_quadratic_program(B, np.append(gradient, 0), A, b)
        step, slack, self.multipliers = solution[:k], min(solution[k], 1), duals[:m] / lengths

        # Powell's rule for the penalties, with a cap that discards spikes from inconsistent models.
        cap = _LOCAL.max_penalty_ratio * duals[:m].max(initial=0) / lengths
        smoothed = np.minimum((self.penalties + self.multipliers) / 2, cap)
        self.penalties = np.maximum(_LOCAL.penalty_margin * self.multipliers, smoothed)
        decrease = (1 - slack) * self.penalties @ np.maximum(g - self.targets, 0)
        return step, float(gradient @ step - decrease)

    def search_line(self, step: _Array, slope: float, start: float) -> _Strategy[float]:
        """Move to the best point along `step`, by quadratic interpolation, and return its merit.

        If the full step fails on active constraints, the line gets a second-order correction.
        """
        origin, best_merit, t, correction = self.point, start, 1.0, None
        is_active, max_ratio = any(self.multipliers), _LOCAL.max_step_ratio
        for index in range(_LOCAL.max_trials):
            trial = origin + t * (step if correction is None else step + t * correction)
            trial = np.minimum(np.maximum(trial, 0.0), 1.0)
            outputs = (yield trial[None])[0]
            merit = self.compute_merit(outputs)
            if is_better := merit < best_merit:
                self.point, self.outputs, best_merit = trial, outputs, merit
            excess = merit - start - slope * t  # over the tangent
            ratio = -slope * t / (2 * excess) if excess > 0 else max_ratio
            is_accurate = is_active or abs(ratio - 1) <= _LOCAL.step_tolerance
            if best_merit < start and (is_accurate or not is_better):
                break
            cap = max_ratio if is_better else 0.5 ** max(index - 1, 1)  # it may be a plateau
            t *= min(max(1 / max_ratio, ratio), cap)
            if index == 0 and is_active and merit < math.inf:
                g, normals = outputs[1:] - self.targets, self.jacobian[1:]
                rows = self.multipliers > 0  # these must hold as equalities
                g, normals = np.append(g, -g[rows]), np.vstack([normals, -normals[rows]])
                shift = _repair_point(self.space, trial, g, normals) - trial
                if 1e-6 < np.linalg.norm(shift) / np.linalg.norm(step) < 1:
                    t, correction = 1.0, shift
        return best_merit

    def update_hessian(self, s: _Array, y: _Array) -> None:
        """Apply the damped BFGS update for the step s and the change y in the gradient."""
        curvature, is_active = s.dot(y), any(self.multipliers)
        if self.iteration == 0 and curvature > 0 and not is_active:
            self.hessian = _LOCAL.first_curvature * curvature / s.dot(s) * np.eye(len(s))
        Bs = self.hessian.dot(s)
        expected = s.dot(Bs)
        if curvature < _LOCAL.damping * expected and (curvature <= 0 or is_active):
            y = Bs + (1 - _LOCAL.damping) * expected / (expected - curvature) * (y - Bs)
        self.hessian = self.hessian + y[:, None] * (y / s.dot(y)) - Bs[:, None] * (Bs / expected)
        self.iteration += 1


def _probe_minimum(
    space: _Space, point: _Array, outputs: _Array
) -> _Strategy[tuple[float, _Array]]:
    """Step both ways along each axis, and return the least increase and the point that has it.

    That is 0 on a plateau. A step that presses on a constraint counts as an increase.
    """
    planned = space.list_neighbours(point, _PROBE_STEP)
    if not len(planned):
        return math.inf, point
    results = yield (probes := planned.copy())
    increases = results[:, 0] / 2 - outputs[0] / 2  # so that no difference overflows
    increases[abs(increases) <= _ROUNDOFF * abs(outputs[0])] = 0
    is_blocked = (results[:, 1:] > np.maximum(outputs[1:], 0)).any(1) | (probes != planned).any(1)
    increases[is_blocked] = np.inf
    return increases.min(), probes[increases.argmin()]


# -- Coordinate search -----------------------------------------------------------------------------


class _CoordinateConfig(NamedTuple):
    """Tuned on shifted separable functions with ten to thirty local minima per axis."""

    grid_size: int = 36  # it grows with each sweep, as the elite does with each restart
    max_grid_size: int = 400
    refined_fraction: float = 0.2  # minima refined per grid point, halved in each round
    max_rounds: int = 15
    optimism: float = 10.0  # a minimum is refined if this multiple of its predicted decrease wins


_COORDINATE = _CoordinateConfig()


def _find_vertices(t: _Array, y: _Array, max_count: int) -> _Array:
    """Return the vertices of parabolas through the most promising local minima of y(t)."""
    t, first_indices = np.unique(t, return_index=True)
    y = y[first_indices]
    i = 1 + np.flatnonzero((y[1:-1] < y[:-2]) & (y[1:-1] <= y[2:]))
    left, right = t[i] - t[i - 1], t[i + 1] - t[i]
    left_slope, right_slope = (y[i] - y[i - 1]) / left, (y[i + 1] - y[i]) / right
    curvature = (right_slope - left_slope) / (left + right)
    shifts = -(left_slope + curvature * left) / (2 * curvature)
    decreases = curvature * shifts**2
    is_promising = (y[i] - _COORDINATE.optimism * decreases < y.min()) & (abs(shifts) > 1e-9)
    order = (y[i] - decreases)[is_promising].argsort()
    return (t[i] + shifts)[is_promising][order[:max_count]]


def _search_axis(point: _Array, axis: int, grid: _Array) -> _Strategy[None]:
    """Evaluate `point` with each value of `grid` along `axis`, and then refine the best minima."""
    t, y, new = np.empty(0), np.empty(0), grid
    for index in range(_COORDINATE.max_rounds):
        outputs = yield np.where(np.arange(len(point)) == axis, new[:, None], point)
        values = np.where(_compute_violations(outputs), np.inf, outputs[:, 0])
        t, y = np.append(t, new), np.append(y, values)
        max_count = math.ceil(_COORDINATE.refined_fraction * len(grid) / 2**index)
        if not len(new := _find_vertices(t, y, max_count)):
            return


def _sweep_axes(scheduler: _Scheduler, space: _Space, sweeps: Iterable[int]) -> _Strategy[None]:
    """Search along each axis through the incumbent, on a finer grid in each of the `sweeps`."""
    size, rng = _COORDINATE.grid_size, scheduler.rng
    for _ in sweeps:
        for axis in rng.permutation(space.d).tolist():
            point = space.encode(scheduler.best.x)
            grid = ((np.arange(-1, size) + rng.random()) / (size - 1)).clip(0, 1)
            yield from _search_axis(point, axis, np.append(grid, point[axis]))
        size = min(round(_ADAPTIVE.growth * size), _COORDINATE.max_grid_size)


# -- Regression under noise ------------------------------------------------------------------------
# An elite keeps the points with the most favourable errors. So a quadratic q is fitted to all the
# values near a population, which is drawn from exp(-q / T) with T in proportion to the noise. A
# higher temperature T reduces the variance of the fit, and increases its bias.


class _RegressionConfig(NamedTuple):
    """Tuned on the shapes of the noise benchmark, with other seeds."""

    max_std: float = 0.35  # of the population, in the cube
    base_size: int = 2  # a generation has at least base_size * (d + 2) points,
    size_fraction: float = 0.05  # or this fraction of all so far
    window: float = 3.5  # of a fit, in standard deviations of the population's squared distance
    huber_threshold: float = 2.0
    cooling: float = 0.8  # T's factor after a biased fit. Otherwise it increases half as fast
    max_temperature: float = 10.0  # in standard deviations of the noise
    max_cubic_score: float = 2.0  # a fit is biased if cubic terms pass this many standard errors,
    max_correlation: float = 0.15  # or its residuals grow with the value by this rank correlation
    learning_rate: float = 0.4  # of the population's precision
    min_curvature: float = 0.7  # for the estimate, in units of T
    max_repairs: int = 6  # of an estimate that violates a constraint
    jitter: float = 0.4  # of an integer's level, so that its neighbours are still sampled


_REGRESSION = _RegressionConfig()


def _fit_huber(terms: _Array, y: _Array, ridges: _Array) -> _Pair:
    """Return the coefficients of a robust ridge regression, and its weights."""
    new_weights, threshold = np.ones(len(y)), _REGRESSION.huber_threshold
    for _ in range(3):
        weights = new_weights
        gram = terms.T * weights @ terms + np.diag(ridges)
        coefficients = np.linalg.solve(gram, terms.T @ (weights * y))
        errors = abs(y - terms @ coefficients)
        std = 1.48 * np.median(errors) + 0.1 * errors.mean() + 1e-14
        new_weights = threshold / np.maximum(errors / std, threshold)
    return coefficients, weights


class _QuadraticFit:
    """Quadratics in a frame for noisy outputs near its centre. The Hessian is the Lagrangian's."""

    def __init__(self, frame: _Frame, points: _Array, outputs: _Array, multipliers: _Array) -> None:
        Z, d, self.frame = frame.whiten(points), points.shape[1], frame
        a, b = np.triu_indices(d) if d <= _SURROGATE.max_dimension else np.diag_indices(d)
        ridges = np.repeat([1e-6, 1], [d + 2, len(a)])  # with few points, it is isotropic
        norms = np.vecdot(Z, Z)
        near_count = np.count_nonzero(norms < d + _REGRESSION.window * math.sqrt(2 * d))
        rows = norms.argsort()[: max(near_count, int(_SURROGATE.points_per_term * len(ridges)))]
        Z, radial, n = Z[rows], norms[rows, None] / d, len(rows)
        g = np.minimum(outputs[rows, 1:], 1e100)
        terms = np.hstack([np.ones((n, 1)), Z, radial, Z[:, a] * Z[:, b]])
        y, half_scale = _winsorize_and_scale(outputs[rows, 0] + g @ multipliers)
        coefficients, weights = _fit_huber(terms, y, ridges)
        hessian = np.zeros((d, d))
        hessian[a, b] = coefficients[d + 2 :]
        hessian += hessian.T + 2 / d * coefficients[d + 1] * np.eye(d)
        self.scale, (self.curvatures, self.axes) = 2 * half_scale, np.linalg.eigh(hessian)

        # A score test of cubic terms, and a rank test of heteroscedasticity, detect a biased fit.
        fitted = terms @ coefficients
        errors = y - fitted
        self.noise = math.sqrt(weights @ errors**2 / max(n - len(ridges), n / 4)) + 1e-14
        extended = np.hstack([terms, Z**3, Z * radial])
        scores = np.append(0 * ridges, (weights * errors) @ extended[:, len(ridges) :])
        gram = extended.T * weights @ extended + np.diag(np.append(ridges, np.ones(2 * d)))
        chi_squared = scores @ np.linalg.solve(gram, scores) / self.noise**2
        is_cubic = chi_squared > 2 * d + _REGRESSION.max_cubic_score * math.sqrt(4 * d)
        correlation = np.corrcoef(*np.argsort([abs(errors), fitted]).argsort())[0, 1]
        self.is_biased = is_cubic or correlation > _REGRESSION.max_correlation + 1 / math.sqrt(n)

        identified = terms if n > len(ridges) else terms[:, : d + 2]
        of_constraints = np.linalg.lstsq(identified, g)[0] if g.size else np.empty((d + 1, 0))
        self.g, self.normals = of_constraints[0], of_constraints[1 : d + 1].T
        self.gradient = coefficients[1 : d + 1] - multipliers @ self.normals / self.scale

    def find_minimum(self, curvatures: _Array) -> _Pair:
        """Return the feasible minimum with these curvatures, and the constraints' multipliers."""
        (centre, L, _), axes = self.frame, self.axes
        max_step = _SURROGATE.max_step * math.sqrt(len(L))
        curvatures = np.maximum(curvatures, abs(self.gradient @ axes) / max_step + 1e-300)
        A = np.vstack([self.normals, L, -L])
        b = np.concatenate([_CONSTRAINTS.repair_margin - self.g, 1 - centre, centre])
        step, duals = np.zeros(len(L)), np.zeros(len(b))
        with suppress(ValueError, RuntimeError):
            step, duals = _solve_quadratic_program(axes * curvatures @ axes.T, self.gradient, A, b)
        if (length := np.linalg.norm(step) / (2 * max_step)) > 1:  # the fit is valid only nearby
            step, duals = step / length, 0 * duals
        return (centre + L @ step).clip(0, 1), self.scale * duals[: len(self.g)]


class _RegressionSearch:
    """A Gaussian population that follows a `_QuadraticFit`, whose minimum is its `estimate`."""

    def __init__(self, scheduler: _NoisePortfolio, noise: float) -> None:
        self.scheduler, self.space = scheduler, scheduler.space
        self.estimate, self.temperature = scheduler.best.x, 1.0
        points, outputs = scheduler.get_samples()
        d, order = self.space.d, _rank_rows(outputs)
        centre = points[order[: len(order) // 3 + 1]].mean(0)
        covariance = (_REGRESSION.max_std / 2) ** 2 * np.eye(d)
        threshold = scheduler.best.outputs[0] + _REGRESSION.max_temperature * noise
        higher = order[outputs[order, 0] > threshold]
        if scheduler.is_noise_slight() and len(higher):  # span the nearest clearly higher points
            centre = self.space.encode(self.estimate)
            offsets = points[higher[: 10 * (d + 2)]] - centre
            offsets = offsets[abs(offsets).max(1).argsort()[: len(offsets) // 2 + 1]]
            covariance = offsets.T @ offsets / len(offsets)
            covariance += (1e-4 * covariance.trace() + 1e-18) * np.eye(d)
        self.frame = _Frame.from_covariance(centre, covariance)

    def run(self) -> _Strategy[None]:
        config, space, scheduler = _REGRESSION, self.space, self.scheduler
        multipliers, total = np.zeros(len(scheduler.best.outputs) - 1), 0
        jitter = config.jitter * space.level_widths
        while True:
            size = int(max(config.base_size * (space.d + 2), config.size_fraction * total))
            size += (scheduler.free_count - size) % (scheduler.options.batch or 1)
            Z = scheduler.rng.standard_normal((math.ceil(size / 2), space.d))
            points = self.frame.restore(np.vstack([Z, -Z])[:size])  # antithetic pairs
            yield (points + jitter * scheduler.rng.standard_normal(points.shape)).clip(0, 1)
            total += size

            fit = _QuadraticFit(self.frame, *scheduler.get_samples(), multipliers)
            self.temperature *= config.cooling ** (1 if fit.is_biased else -0.5)
            self.temperature = min(self.temperature, config.max_temperature)
            T = self.temperature * fit.noise * math.sqrt(2 / space.d)
            self.move_population(fit, T)
            curvatures = np.maximum(fit.curvatures, config.min_curvature * T)
            point, duals = fit.find_minimum(curvatures)
            multipliers += config.learning_rate * (duals - multipliers)
            if len(multipliers):
                yield from self.repair_estimate(fit, curvatures, point)
            else:
                self.estimate = space.decode(point[None])[0]

    def move_population(self, fit: _QuadraticFit, T: float) -> None:
        """Move part of the way to exp(-q / T), along each axis of q."""
        config, rate = _REGRESSION, _REGRESSION.learning_rate
        ratios = 1 - rate + rate * np.maximum(fit.curvatures, 0) / T
        centre, _ = fit.find_minimum(np.maximum(ratios * T / rate, fit.curvatures))
        axes, stds, _ = np.linalg.svd(self.frame.factor @ fit.axes / np.sqrt(ratios))
        stds = stds.clip(1e-14 + 1e-7 * min(stds.max(), config.max_std), config.max_std)
        self.frame = _Frame.from_covariance(centre, axes * stds**2 @ axes.T)

    def repair_estimate(
        self, fit: _QuadraticFit, curvatures: _Array, point: _Array
    ) -> _Strategy[None]:
        """Solve again with the constraints' true values at `point`, and then step inside them."""
        space, is_equality = self.space, self.scheduler.constraints.is_equality
        g = (yield (request := space.round_to_levels(point[None])))[0, 1:]
        if np.isfinite(g).all():
            fit.g = g - fit.normals @ fit.frame.whiten(request[0])
            point, _ = fit.find_minimum(curvatures)
        normals = (fit.normals @ fit.frame.inverse)[:, space.continuous]
        for _ in range(_REGRESSION.max_repairs):
            outputs = (yield (request := point[None]))[0]
            if outputs[0] < np.inf and (outputs[1:] <= is_equality).all():
                self.estimate = space.decode(request)[0]
                return
            excess = _add_repair_margin(outputs[1:], is_equality)
            point = _repair_point(space, point, excess, normals)


# -- The default search ----------------------------------------------------------------------------


class _PortfolioConfig(NamedTuple):
    """Weights are relative to the EDA's. Tuned on BBOB instances from 11 up, and on curve fits."""

    turn_length: int = 40  # evaluations per variable in a turn, and in the window of a reward
    credit_weight: float = 2.0  # added to the weight of an arm with full credit
    local_weight: float = 0.1
    coordinate_weight: float = 0.2
    high_weight: float = 3.0  # of sweeps of a separable objective, and of descents from a good x0
    root_weight: float = 0.06  # of the EDA in the root space, and twice that of its local search
    tiny_size: float = 3e-3  # if a variable of the incumbent is under this fraction of its range,
    favored_weight: float = 2.0  # or it is on a plateau, the second space's arms have this weight
    opening_weight: float = 50.0  # of the finite strategies that run first
    local_first_dimension: int = 10  # from this dimension, a local search precedes the EDA
    separable_iterations: int = 4  # of that search, if the objective is separable
    x0_weight: float = 0.3  # of its local searches, if a random point is better
    local_radius: float = 0.02  # of a search around x0 or a kink: its longest step, or an EDA's std
    min_hits: int = 8  # independent runs that end at the incumbent,
    min_hit_rate: float = 0.6  # and their fraction of all, for the search to stop
    box_ratio: float = 1e-5  # between the boxes in which that point is then refined
    max_box_count: int = 12
    scale_quantile: float = 0.02  # the value scale is at most `max_scale_ratio` times this one's
    max_scale_ratio: float = 1000.0
    slight_noise: float = 0.003  # in units of the value scale
    progress_window: float = 1.5  # noise is irrelevant while the incumbent has improved,
    min_progress: float = 3.0  # since nfev / progress_window, by this multiple of it
    regression_weight: float = 20.0  # when noise is relevant and not slight
    low_temperature: float = 0.05  # below it every fit is biased, as under multiplicative noise


_PORTFOLIO = _PortfolioConfig()


class _RestartScheduler(_Scheduler):
    """The base of the two variants that run adaptive EDAs, and list the minima that they find."""

    def __init__(self, options: _Options, constraints: _ConstraintSet, rng: np.random.Generator):
        super().__init__(options, constraints, rng)
        is_default = options.selection == "truncation" and options.elite_fraction is None
        if not (is_default and isinstance(options.model, str | None)):
            raise ValueError("a custom model, selection or elite_fraction needs variant='classic'")
        _validate_choice("parzen" if options.model is None else options.model, "model", _MODELS)
        d = self.space.d
        default_size = _ADAPTIVE.base_elite_size + _ADAPTIVE.elite_per_variable * d
        self.elite_size = options.get_population(default_size, d + 2)
        self.has_local_search = options.local_search and len(self.space.continuous) > 0
        self.sorted_values = np.empty(0)  # of a uniform sample
        self.eda: _AdaptiveEDA | None = None  # the latest in the main space

    def compute_value_scale(self) -> float:
        """Return how far the incumbent is below the sample's median, discounting huge penalties."""
        values, best = self.sorted_values, self.best.outputs.item(0)
        if not (n := values.searchsorted(np.inf)) or not math.isfinite(best):
            return 0.0
        low = abs(values.item(int(_PORTFOLIO.scale_quantile * n)) - best)
        return min(abs(values.item(n // 2) - best), _PORTFOLIO.max_scale_ratio * low or math.inf)

    def get_elite(self) -> _Array:
        return self.space.decode(self.eda.elite) if self.eda else super().get_elite()

    def build_density(self) -> Any:
        if not (eda := self.eda):
            return super().build_density()
        weights, offsets, h = eda.estimate_density()
        mixture = _Mixture.from_isotropic(weights, h, offsets @ eda.frame.inverse.T)
        return self.space.build_distribution(mixture, eda.frame, eda.elite)


class _Portfolio(_RestartScheduler):
    """A bandit over restarted EDAs, local searches and coordinate searches, in two spaces.

    The main space has logarithms of the variables whose bounds span decades. In the second space
    those are linear, and the others are roots.
    """

    def __init__(self, options: _Options, constraints: _ConstraintSet, rng: np.random.Generator):
        super().__init__(options, constraints, rng)
        self.linear_space = linear = self.space
        low, high = linear.low[linear.free], linear.high[linear.free]
        is_wide = np.maximum(-low, high) / _MIN_LOG_RATIO >= np.minimum(abs(low), abs(high))
        is_log = is_wide & ((low > 0) | (high < 0)) & (linear.levels == 0)
        self.has_logs = bool(is_log.any())
        self.space = _NonlinearSpace(linear, is_log, False) if self.has_logs else linear
        self.second_space = _NonlinearSpace(linear, False, ~is_log & (linear.levels == 0))
        self.arms = [_Arm(self.run_opening(), self.space)]
        self.local_arm = _Arm(None, self.space)
        self.improvements: list[tuple[int, _Rank]] = []  # the incumbent's, with their nfev
        self.counted_point = np.zeros(linear.d)  # the minimum that `hit_count` refers to
        self.run_count = self.hit_count = 0
        self.credit_weight = _PORTFOLIO.credit_weight

    # The strategies

    def run_opening(self) -> _Strategy[None]:
        """Evaluate a uniform sample that includes x0, start the other arms, and run the EDA."""
        config, space, second, x0_count = _PORTFOLIO, self.space, self.second_space, len(self.x0)
        size = _round_up(max(self.elite_size, x0_count), self.options.batch or 1)
        outputs = yield (points := self.rng.random((size, space.d)))
        self.sorted_values = np.sort(outputs[:, 0])
        second_weight = 1.0 if self.has_logs else config.root_weight
        if len(space.continuous):
            self.add_arm(self.restart_eda(second), second, second_weight)
        if self.options.local_search:
            sweeps = _sweep_axes(self, space, count())
            self.axis_arm = self.add_arm(sweeps, space, config.coordinate_weight)
            first = self.linear_space if outputs.shape[1] > 1 else space  # logs curve constraints
            descent = self.run_first_descent(first, points, outputs)
            self.add_arm(descent, first, config.opening_weight)
        if self.has_local_search:
            weight = 1.0 if outputs.shape[1] > 1 else config.local_weight
            self.local_arm = self.add_arm(self.restart_local_search(space), space, weight)
            weight = weight if self.has_logs else config.root_weight / 2
            self.add_arm(self.restart_local_search(second), second, weight)
        if x0_count:
            self.add_x0_arms(self.options.x0[_rank_rows(outputs[:x0_count])[0]])
        yield from self.restart_eda(space, (points, outputs))

    def add_arm(self, strategy: Any, space: _Space, weight: float) -> _Arm:
        self.arms.append(arm := _Arm(strategy, space, weight))
        return arm

    def run_first_descent(self, space: _Space, points: _Array, outputs: _Array) -> _Strategy[None]:
        """Start with a local search where the EDA is slow, and sweep the axes if they add.

        They add if swapping coordinates between two points preserves the sum of their values.
        """
        is_constrained, is_separable = outputs.shape[1] > 1, False
        if not is_constrained:
            rows, is_swapped = outputs[:, 0].argsort()[:2], self.rng.permutation(space.d) % 2
            a, b = outputs[rows, 0]
            c, d = (yield np.where(is_swapped, points[rows[::-1]], points[rows]))[:, 0]
            is_separable = abs(a + b - c - d) < 1e-9 * min(abs(a - c), abs(a - d))
        is_large = len(space.continuous) >= _PORTFOLIO.local_first_dimension
        if self.has_local_search and (is_constrained or is_large or is_separable):
            is_x0_best = (self.best.x == self.options.x0).all(1).any()
            start = space.encode(self.best.x) if is_x0_best else np.full(space.d, 0.5)
            search = _LocalSearch(space, start)
            if is_separable:  # unless it is a simple quadratic, the sweeps will do better
                search.max_iterations = _PORTFOLIO.separable_iterations
            yield from self.descend(search)
        if is_separable:
            yield from _sweep_axes(self, space, range(1))
            self.axis_arm.weight, self.local_arm.weight = _PORTFOLIO.high_weight, 1.0
            if self.has_local_search:
                yield from self.descend(_LocalSearch(space, space.encode(self.best.x)))

    def add_x0_arms(self, x0: _Array) -> None:
        """In roots and logarithms, each variable's steps are in proportion to its size."""
        config, radius = _PORTFOLIO, _PORTFOLIO.local_radius
        has_priority = (self.best.x == x0).all() or not self.options.max_evals  # it may stop early
        weight = config.high_weight if has_priority else config.x0_weight
        spaces = [self.space, self.second_space]
        for space in spaces if self.has_local_search else []:
            self.add_arm(self.descend(_LocalSearch(space, space.encode(x0), radius)), space, weight)
        space = spaces[not self.has_logs]
        points = _sample_near(space.encode(x0), radius, self.elite_size, self.rng)
        weight = config.local_weight if self.options.max_evals else 1.0
        self.add_arm(self.run_eda(space, points), space, weight)

    def run_eda(
        self, space: _Space, points: _Array, outputs: Any = None, best_value: float = math.inf
    ) -> _Strategy[_AdaptiveEDA]:
        size = len(points) if outputs is None else self.elite_size
        outputs = (yield points) if outputs is None else outputs
        eda = _AdaptiveEDA(self, space, (points, outputs), size)
        self.eda = eda if space is self.space else self.eda
        while not eda.has_ended(best_value):
            yield from eda.run_generation()
        if eda.has_converged() and eda.outputs.shape[1] == 1:  # a Lagrangian may still be wrong
            yield from self.verify_minimum(space, eda.points[0], eda.outputs[0])
        return eda

    def restart_eda(self, space: _Space, sample: Any = None) -> _Strategy[None]:
        """Run the EDA from uniform samples of growing size."""
        best_value, growth = math.inf, 1.0
        while True:
            size = round(growth * self.elite_size)
            points, outputs = sample or (self.rng.random((size, space.d)), None)
            eda = yield from self.run_eda(space, points, outputs, best_value)
            self.count_run(space, eda.elite[0], 2 * np.ptp(eda.elite, axis=0))
            best_value = min(best_value, _get_feasible_value(_compute_rank(eda.outputs[0])))
            sample = None
            if self.run_count == 1 or not self.needs_hits():
                growth = min(_ADAPTIVE.growth * growth, _ADAPTIVE.max_growth)

    def descend(self, search: _LocalSearch, best_value: float = math.inf) -> _Strategy[_Array]:
        yield from search.run(best_value)
        if search.is_smooth_minimum(self.compute_value_scale()):
            yield from self.verify_minimum(search.space, search.point, search.outputs)
        return search.point

    def restart_local_search(self, space: _Space) -> _Strategy[None]:
        """Refine each new incumbent and its integer neighbours. Otherwise restart at random."""
        config, rng, refined = _PORTFOLIO, self.rng, np.full(space.d, np.inf)
        while self.has_local_search:  # noise ends it
            best, value = space.encode(self.best.x), _get_feasible_value(self.best.rank)
            if abs(best - refined).max() > _SAME_BASIN:
                refined = yield from self.descend(search := _LocalSearch(space, best))
                if not search.is_smooth_minimum(self.compute_value_scale()):  # an EDA passes kinks
                    points = _sample_near(refined, config.local_radius / 4, self.elite_size, rng)
                    refined = (yield from self.run_eda(space, points, None, value)).elite[0]
                neighbours = space.list_neighbours(refined)
                for neighbour in neighbours if self.constraints.constraints else []:
                    yield from self.descend(_LocalSearch(space, neighbour), value)
            else:
                end = yield from self.descend(_LocalSearch(space, rng.random(space.d)), value)
                self.count_run(space, end)

    # The minima, and the rule that stops a search without a budget

    def verify_minimum(self, space: _Space, point: _Array, outputs: _Array) -> _Strategy[None]:
        """Archive the end of a run if it is a new strict minimum."""
        if _compute_rank(outputs)[0] > 0:
            return
        encoded = self.space.round_to_levels(self.space.encode(space.decode(point[None])[0]))
        is_known = self.minima.has_basin(encoded)
        increase = 1.0 if is_known else (yield from _probe_minimum(space, point, outputs))[0]
        if increase > 0:
            self.minima.add(encoded, outputs[0], _SAME_BASIN)
        elif increase == 0 and outputs[0] <= self.best.outputs[0]:  # a plateau
            self.favor_second_space()

    def favor_second_space(self) -> None:
        """Use more roots, since the box seems far too wide for some variable."""
        for arm in self.arms:
            if arm.space is self.second_space:
                arm.weight = max(arm.weight, _PORTFOLIO.favored_weight)

    def count_run(self, space: _Space, end: _Array, radius: Any = 0.0) -> None:
        """Count an independent run that ended within `radius` of `end`."""
        best = self.space.encode(self.best.x)
        if abs(self.counted_point - best).max() > _SAME_BASIN:
            self.counted_point, self.hit_count, self.stop_reason = best, 0, ""
        sizes = abs(self.best.x)[space.free] / (space.high - space.low)[space.free]
        if ((sizes > _SAME_BASIN**2) & (sizes < _PORTFOLIO.tiny_size)).any():
            self.favor_second_space()
        x = space.decode(end[None])[0]
        is_near = (abs(space.encode(x) - space.encode(self.best.x)) <= _SAME_BASIN + radius).all()
        is_hit = bool(is_near or abs(self.space.encode(x) - best).max() <= _SAME_BASIN)
        self.run_count, self.hit_count = self.run_count + 1, self.hit_count + is_hit
        has_rate = self.hit_count >= _PORTFOLIO.min_hit_rate * self.run_count
        if is_hit and has_rate and self.hit_count % _PORTFOLIO.min_hits == 0:
            arm = self.add_arm(None, self.second_space, _PORTFOLIO.opening_weight)
            arm.strategy = self.confirm_incumbent(arm)

    def needs_hits(self) -> bool:
        required = _PORTFOLIO.min_hit_rate * self.run_count
        return not self.options.max_evals and 0 < required <= self.hit_count < _PORTFOLIO.min_hits

    def confirm_incumbent(self, arm: _Arm) -> _Strategy[None]:
        """Search around the incumbent in ever smaller boxes, and stop if it is a strict minimum.

        In a very wide box, runs agree on a point that is only as exact as their steps.
        """
        space = self.space
        if self.options.local_search:
            yield from _sweep_axes(self, arm.space, range(1))
        for level in range(1, _PORTFOLIO.max_box_count if self.has_local_search else 0):
            x, radii = self.best.x, (space.high - space.low) * _PORTFOLIO.box_ratio**level
            min_radii = _PORTFOLIO.box_ratio * abs(x)
            if (radii <= _PORTFOLIO.box_ratio * min_radii).all():
                break
            radii = np.maximum(radii, min_radii) * ~space.is_integer
            low, high = np.maximum(x - radii, space.low), np.minimum(x + radii, space.high)
            arm.space = _Space(low, high, space.is_integer)
            if len(arm.space.continuous):
                yield from _LocalSearch(arm.space, arm.space.encode(x)).run()
        arm.space, best = space, space.encode(self.best.x)
        yield from self.verify_minimum(space, best, self.best.outputs)
        if self.minima.has_basin(best) and abs(self.counted_point - best).max() <= _SAME_BASIN:
            self.stop_reason = "independent runs keep ending at the same minimum"

    def get_stop_reason(self) -> str:
        is_open_ended = self.options.max_evals is None and self.options.target is None
        return self.stop_reason if is_open_ended else ""

    # The bandit

    def order_arms(self) -> Iterable[_Arm]:
        """Sort the arms by their turns so far over their weights."""
        turn, bonus = _PORTFOLIO.turn_length * self.space.d, self.credit_weight
        if self.needs_hits():
            self.local_arm.credit = 1.0  # local runs are the cheapest way to confirm a minimum

        def compute_due_time(arm: _Arm) -> float:
            return (1 + arm.evaluation_count // turn) / (arm.weight + bonus * min(arm.credit, 1))

        return sorted(self.arms, key=compute_due_time)

    def get_past_rank(self, nfev: float) -> _Rank:
        """Return the incumbent's rank after `nfev` evaluations, or its first one."""
        return self.improvements[max(bisect(self.improvements, (nfev,)) - 1, 0)][1]

    def record_results(self, X: _Array, outputs: _Array, best: _Incumbent) -> None:
        """Credit the arm that improved the incumbent, by its part of the recent improvement."""
        previous, rank, turn = self.best.rank, best.rank, _PORTFOLIO.turn_length * self.space.d
        super().record_results(X, outputs, best)
        reward, start = 0.0, 0
        if rank < previous and self.improvements:
            k = int(rank[0] == previous[0])  # the component that has improved
            gain, total = previous[k] - rank[k], self.get_past_rank(self.nfev - turn)[k] - rank[k]
            reward = min(1.0, gain / (max(gain, total) + 1e-9 * abs(rank[k])))  # 1 for NaN
        if rank < previous or not self.improvements:
            self.improvements.append((self.nfev, rank))
        for arm, size in self.issued:
            arm.credit *= math.exp(-size / turn)
            if reward and (size == len(X) or (X[start : start + size] == best.x).all(1).any()):
                arm.credit += reward
            start += size


class _NoisePortfolio(_Portfolio):
    """The portfolio with a regression arm, which leads once noise limits the rank-based arms."""

    def __init__(self, options: _Options, constraints: _ConstraintSet, rng: np.random.Generator):
        super().__init__(options, constraints, rng)
        self.samples: deque[_Pair] = deque(maxlen=_PORTFOLIO.turn_length)  # all, under noise
        self.noise: Any = None  # its size at the incumbent, once it is detected
        self.regression: _RegressionSearch | None = None
        self.regression_arm = _Arm(None, self.space)

    def order_arms(self) -> Iterable[_Arm]:
        if self.noise is not None and not len(self.x0):
            config, is_improving = _PORTFOLIO, self.is_improving()
            if not (is_improving or self.regression):
                self.regression = _RegressionSearch(self, self.noise)
                self.arms = [arm for arm in self.arms if arm is not self.regression_arm]
                self.regression_arm = self.add_arm(self.regression.run(), self.space, 1.0)
            weight = 1.0
            if self.regression and not self.is_noise_slight():
                reliability = min(self.regression.temperature / config.low_temperature, 1)
                weight += config.regression_weight * reliability
            self.regression_arm.weight = config.local_weight if is_improving else weight
            self.credit_weight = config.credit_weight * is_improving
        return super().order_arms()

    def record_results(self, X: _Array, outputs: _Array, best: _Incumbent) -> None:
        super().record_results(X, outputs, best)
        self.samples.append((X, outputs))

    def get_stop_reason(self) -> str:
        return super().get_stop_reason() if self.noise is None else ""

    def get_samples(self) -> _Pair:
        X, outputs = map(np.concatenate, zip(*self.samples, strict=True))
        self.samples = deque([(X, outputs)])
        return self.space.encode(X), outputs

    def is_noise_slight(self) -> bool:
        return self.noise < _PORTFOLIO.slight_noise * self.compute_value_scale()

    def is_improving(self) -> bool:
        """Return whether the incumbent still improves by more than selection bias explains."""
        past = self.get_past_rank(self.nfev / _PORTFOLIO.progress_window)
        gain = past[1] - self.best.rank[1]
        return self.is_noise_slight() and gain > _PORTFOLIO.min_progress * self.noise

    def list_candidates(self) -> _Array:
        if not self.regression:
            return super().list_candidates()
        candidates = np.array([self.regression.estimate, self.best.x])
        return candidates[::-1] if self.is_improving() else candidates

    def record_noise(self, noise: float, is_incumbent_better: bool) -> None:
        super().record_noise(noise, is_incumbent_better)
        if self.noise is None:  # finite differences are now useless, so only EDAs and sweeps remain
            self.has_local_search, self.samples = False, deque(self.samples)
            others = [arm for arm in self.arms if arm is not self.local_arm]
            self.arms = [arm for arm in others if arm.weight < _PORTFOLIO.opening_weight]
        self.noise = noise
        if is_incumbent_better and not self.is_improving():
            self.regression = None  # it restarts from the incumbent


# -- Niching ---------------------------------------------------------------------------------------
# Each round enlarges a low-discrepancy sample, and tests its better points against the nearest that
# are better still. Two points share a basin if no probe between them is worse than both (the
# hill-valley test). A point that shares none starts a small EDA, which a local search finishes.


class _NichingConfig(NamedTuple):
    """Tuned on the CEC2013 niching problems."""

    first_sample_size: int = 64
    selected_fraction: float = 0.25  # of the sample, which may start a run
    selection_step: float = 0.25  # added after a round that finds no new global minimum
    neighbour_count: int = 3  # better points to test against,
    search_count: int = 30  # from among this many nearest
    max_probes: int = 5  # per test. There is one per spacing of the sample
    max_radius: float = 0.5  # of a run's first sample, in spacings,
    neighbour_radius: float = 0.4  # and as a fraction of the distance to a better point
    local_range: float = 1e-4  # of the elite's values over the value scale, for a local search
    value_tolerance: float = 1e-11  # in the same units, for convergence
    global_tolerance: float = 1e-9  # and for a minimum to count as global
    deferred_fraction: float = 0.05  # of the evaluations, for higher minima. It grows likewise
    crossover_fraction: float = 0.2  # of a sample, which mixes the coordinates of global minima


_NICHING = _NichingConfig()


def _test_valleys(
    starts: _Pair, ends: _Pair, spacing: float, tolerance: float
) -> _Strategy[_Array]:
    """Return whether each start shares a basin with its end. Each pair is (points, outputs)."""
    lines = ends[0] - starts[0]
    counts = np.minimum(1 + np.linalg.norm(lines, axis=1) // spacing, _NICHING.max_probes)
    violations = np.maximum(_compute_violations(starts[1]), _compute_violations(ends[1]))
    limits = np.where(violations, np.inf, np.maximum(starts[1][:, 0], ends[1][:, 0]) + tolerance)
    is_shared = np.ones(len(lines), bool)
    for index in range(_NICHING.max_probes):
        if len(rows := np.flatnonzero(is_shared & (index < counts))):
            offset = 1 - _GOLDEN_FRACTION**2 / 2  # regular steps could land in a row of minima
            fractions = (index + offset) / (counts[rows] + offset)
            planned = starts[0][rows] + fractions[:, None] * lines[rows]
            outputs = yield (probes := planned.copy())
            is_hill = outputs[:, 0] > limits[rows]
            is_hill |= _compute_violations(outputs) > violations[rows]
            is_shared[rows] = ~is_hill & (probes == planned).all(1)
    return is_shared


class _Niching(_RestartScheduler):
    """A search for every minimum. Runs that converge above the lowest are `deferred`."""

    def __init__(self, options: _Options, constraints: _ConstraintSet, rng: np.random.Generator):
        super().__init__(options, constraints, rng)
        self.arms = [_Arm(self.run(), self.space)]
        self.deferred = _Minima(self.space.d)
        self.deferred_count = 0  # the evaluations spent on those
        self.spacing = 1.0  # of the sample

    def compute_tolerance(self, fraction: float) -> float:
        roundoff = _ROUNDOFF * abs(value) if math.isfinite(value := self.best.rank[1]) else 0.0
        return fraction * self.compute_value_scale() + roundoff

    def is_global(self, values: Any) -> Any:
        best_value = _get_feasible_value(self.best.rank)
        return values <= best_value + self.compute_tolerance(_NICHING.global_tolerance)

    def run(self) -> _Strategy[None]:
        config, d = _NICHING, self.space.d
        shift, size = self.rng.random(d), max(config.first_sample_size, len(self.x0))
        points = (_generate_kronecker_points(size, d) + shift) % 1
        outputs = yield points
        is_untested = np.ones(size, bool)
        fraction, deferred_fraction = config.selected_fraction, config.deferred_fraction
        global_count = 0
        while True:
            self.sorted_values, self.spacing = np.sort(outputs[:, 0]), len(points) ** (-1 / d)
            order = _rank_rows(outputs)
            selected = order[: int(fraction * len(order))]
            selected = selected[outputs[selected, 0] < np.inf]
            sample = points[selected], outputs[selected]
            rows, radii = yield from self.find_starts(sample, is_untested[selected])
            is_untested[np.delete(selected, rows)] = False  # a run may miss its basin's minimum
            for row, radius in zip(selected[rows], radii, strict=True):
                yield from self.finish_deferred(deferred_fraction)
                yield from self.find_minimum(points[row], radius, is_deferred=False)
            yield from self.finish_deferred(deferred_fraction)

            minima = self.minima.points[self.is_global(self.minima.values)]
            if len(minima) == global_count:
                fraction += config.selection_step
                deferred_fraction *= 2
            else:
                global_count, deferred_fraction = len(minima), config.deferred_fraction
            size = min(int((_ADAPTIVE.growth - 1) * len(points)), _MAX_BATCH)
            new = (_generate_kronecker_points(size, d, len(points)) + shift) % 1
            if len(minima) > 1 and d > 1:  # crossovers of separable minima are minima too
                n = min(int(config.crossover_fraction * size), len(minima) ** 2)
                parents = self.rng.integers(len(minima), size=(n, d))
                crossovers = np.unique(minima[parents, np.arange(d)], axis=0)
                new[: len(crossovers)] = crossovers
            outputs = np.vstack([outputs, (yield new)])
            points, is_untested = np.vstack([points, new]), np.append(is_untested, [True] * size)

    def finish_deferred(self, fraction: float) -> _Strategy[None]:
        """Finish deferred runs, the lowest first, until they have had `fraction` of nfev."""
        radius = _NICHING.neighbour_radius**2 * self.spacing
        while len(self.deferred.values) and self.deferred_count < fraction * self.nfev:
            first_nfev = self.nfev
            yield from self.find_minimum(self.deferred.pop(), radius, is_deferred=True)
            self.deferred_count += self.nfev - first_nfev

    def find_starts(self, sample: _Pair, is_untested: _Array) -> _Strategy[_Pair]:
        """Return the untested rows of a sorted sample that start a basin, and a radius for each."""
        config, rows = _NICHING, np.flatnonzero(is_untested)
        if not len(rows):
            return rows, rows
        tolerance = self.compute_tolerance(config.value_tolerance)
        first_column = np.arange(sample[1].shape[1]) == 0  # minima count as feasible
        known = [
            (each.points, np.outer(each.values - tolerance, first_column))
            for each in (self.minima, self.deferred)
        ]
        points, outputs = map(np.vstack, zip(*known, sample, strict=True))
        ranks = _rank_rows(outputs).argsort()
        indices = rows + len(points) - len(is_untested)
        orders = range(1, config.search_count + 1)
        distances, nearest = KDTree(points).query(points[indices], orders)
        is_better = np.append(ranks, np.inf)[nearest] < ranks[indices, None]
        radii = np.where(is_better, distances, np.inf).min(1) * config.neighbour_radius
        radii = np.minimum(radii / math.sqrt(self.space.d), config.max_radius * self.spacing)
        is_start = np.ones(len(rows), bool)
        for index in range(1, config.neighbour_count + 1):
            i, j = np.nonzero(is_better & (is_better.cumsum(1) == index) & is_start[:, None])
            starts, ends = ((points[each], outputs[each]) for each in (indices[i], nearest[i, j]))
            is_start[i] = ~(yield from _test_valleys(starts, ends, self.spacing, tolerance))
        return rows[is_start], radii[is_start] + 1e-9

    def find_minimum(self, start: _Array, radius: float, is_deferred: bool) -> _Strategy[None]:
        """Descend from `start`, and archive the end if it is a new minimum."""
        while end := (yield from self.descend(start, radius, is_deferred)):
            point, outputs = self.space.round_to_levels(end[0]), end[1]
            if _compute_rank(outputs)[0] > 0:
                return
            increase, start = yield from _probe_minimum(self.space, point, outputs)
            if increase >= 0:  # only minima of the same value can share a basin, as on a plateau
                distances = self.minima.compute_distances(point)
                rows = distances.argsort()[: _NICHING.neighbour_count]
                tolerance = self.compute_tolerance(_NICHING.global_tolerance)
                rows = rows[abs(self.minima.values[rows] - outputs[0]) <= tolerance]
                starts = np.tile(point, (len(rows), 1)), np.tile(outputs, (len(rows), 1))
                ends = self.minima.points[rows], starts[1]
                spacing = self.spacing / _NICHING.max_probes
                if not (yield from _test_valleys(starts, ends, spacing, tolerance)).any():
                    self.minima.add(point, outputs[0], _PROBE_STEP)
                return

    def descend(self, start: _Array, radius: float, is_deferred: bool) -> _Strategy[_Pair | None]:
        """Return the point and outputs at which a run converges, or None if it is abandoned."""
        config, size, can_refine = _NICHING, self.elite_size, self.has_local_search
        points = np.vstack([start, _sample_near(start, radius, size, self.rng)])
        best_value = math.inf if is_deferred else _get_feasible_value(self.best.rank)
        self.eda = eda = _AdaptiveEDA(self, self.space, (points, (yield points)), size)
        tolerance = self.compute_tolerance(config.value_tolerance)
        while True:
            point, outputs, width = eda.elite[0], eda.outputs[0], np.ptp(eda.elite, axis=0).max()
            distances = np.linalg.norm(self.minima.points - point, axis=1)
            known = self.minima.values[distances < width / 2]
            known = known[known <= outputs[0] + tolerance]
            # A known higher minimum may be a ripple on the way to a lower one.
            if len(known) and (is_deferred or self.is_global(known[0])):
                return None
            if eda.is_dominated(best_value) and not eda.has_converged():
                if not len(known):
                    self.deferred.add(point, outputs[0], width / 2)
                return None
            has_ended, value_range = eda.has_ended(math.inf), eda.get_value_range()
            is_at_constraint = len(outputs) > 1 and width < config.neighbour_radius * radius
            is_narrow = value_range <= self.compute_tolerance(config.local_range)
            if can_refine and (has_ended or is_narrow or is_at_constraint):
                can_refine, search = False, _LocalSearch(self.space, point, width)
                yield from search.run(tolerance=tolerance)
                if search.is_smooth_minimum(self.compute_value_scale()):
                    return search.point, search.outputs
            if eda.has_converged() or (value_range <= tolerance and width < _PROBE_STEP / 10):
                return point, outputs
            if has_ended:
                return None
            yield from eda.run_generation()


# -- The classic EDA and PSO as schedulers ---------------------------------------------------------

_MODELS = "svm", "parzen", "gaussian", "univariate"
_MAX_REDRAWS = 100  # of a generation from a user's model, until enough draws are within the bounds
_DEFAULT_PARTICLES = 30


def _select_by_tournament(size: int, values: _Array, rng: np.random.Generator) -> _Array:
    """Return the index of the lowest value in each of `size` random groups."""
    groups = np.array_split(rng.permutation(len(values)), min(size, len(values)))
    return np.array([group[values[group].argmin()] for group in groups])


def _select_by_roulette(size: int, values: _Array, rng: np.random.Generator) -> _Array:
    """Draw indices without replacement, in proportion to each value's distance below the median."""
    values = values.clip(-_LARGE_FLOAT, _LARGE_FLOAT)
    fitness = np.maximum(np.median(values) - values, 0)
    return np.lexsort((values, -fitness / rng.exponential(size=len(values))))[:size]


def _select_by_rule(rule: Callable[..., Any], values: _Array, rng: np.random.Generator) -> _Array:
    """Return the indices that a user's rule selects, as indices or as a mask."""
    returned = rule(values.copy(), rng)
    with suppress(IndexError):
        rows = np.arange(len(values))[np.asarray(returned)]
        if rows.ndim == 1 and len(rows):
            return rows
    raise ValueError(f"selection must return some of the {len(values)} rows, not {returned!r:.60}")


_SELECTIONS = {
    "truncation": _select_by_truncation,
    "tournament": _select_by_tournament,
    "proportional": _select_by_roulette,
}


class _UnivariateModel:
    """UMDA: independent variables. An integer takes each level with the elite's frequency."""

    def __init__(self, space: _Space) -> None:
        self.space = space
        self.mutation_rate = 1 / (space.d + 1)  # of an integer, so that no level is lost

    def fit(self, elite: _Array, weights: _Array, rng: np.random.Generator) -> None:
        self.elite, self.weights = self.space.round_to_levels(elite), weights
        self.mean = weights @ self.elite
        self.std = np.sqrt(weights @ (self.elite - self.mean) ** 2) + 1e-16
        self.std *= math.sqrt(_compute_expansion(self.space.d))

    def sample(self, n: int, rng: np.random.Generator) -> _Array:
        shape = n, self.space.d
        parents = rng.choice(len(self.elite), shape, p=self.weights)
        is_mutated = rng.random(shape) < self.mutation_rate
        levels = np.where(is_mutated, rng.random(shape), np.take_along_axis(self.elite, parents, 0))
        return np.where(self.space.levels, levels, rng.normal(self.mean, self.std, shape))


class _CustomModel:
    """Any object with `fit(X)` and `sample(n)`. It sees the free variables in the user's units."""

    def __init__(self, model: Any, space: _Space) -> None:
        self.model, self.space = model, space

    def fit(self, elite: _Array, weights: _Array, rng: np.random.Generator) -> None:
        X = self.space.decode(elite)[:, self.space.free]
        _set_random_state(self.model, int(rng.integers(2**31))).fit(X)
        self.elite_std = elite[:, self.space.continuous].std(0)

    def sample(self, n: int, rng: np.random.Generator) -> _Array:
        """Widen continuous variables whose draws vary less than a built-in model's would."""
        points, columns = self.sample_within_bounds(n, rng), self.space.continuous
        mean, std = points[:, columns].mean(0), points[:, columns].std(0)
        target = math.sqrt(_compute_expansion(self.space.d)) * self.elite_std
        factors = np.where(std > 0, np.maximum(target / std, 1), 1)
        points[:, columns] += (factors - 1) * (points[:, columns] - mean)
        return points

    def sample_within_bounds(self, n: int, rng: np.random.Generator) -> _Array:
        """Draws outside the box are drawn again. If few are inside, the last are reflected."""
        space, source = self.space, self.model
        if isinstance(source, Distribution) and _is_overridden(source, "pdf", "logpdf"):
            source = RejectionSampler(source, np.c_[space.origin, space.origin + space.width])
        accepted = np.empty((0, space.d))
        for _ in range(_MAX_REDRAWS):
            X = _read_points(_sample_model(source, n, rng), space.d, argument="the model's sample")
            points = (rng.permutation(X) - space.origin) / space.width  # they may be sorted
            is_inside = (points >= 0) & (points <= 1)
            if len(accepted := np.vstack([accepted, points[is_inside.all(1)]])) >= n:
                return accepted[:n]
        if not len(accepted) and not is_inside.any(0).all():
            raise ValueError("the model's draws keep falling outside the bounds")
        return np.resize(np.vstack([accepted, points]), (n, space.d))


class _GeneralEDA(_ClassicEDA):
    """The classic EDA with constraints and integers."""

    def __init__(self, shape: tuple[int, int], model: Any, select: Any, scheduler: _Scheduler):
        super().__init__(shape, model, select, scheduler.rng)
        self.lagrangian = _AugmentedLagrangian(_EDA_LAGRANGIAN)
        self.shift_mask = (scheduler.space.levels == 0) | isinstance(model, _GaussianModel)

    def compute_merits(self, outputs: _Array) -> _Array:
        self.lagrangian.update(self.elite_outputs[0] if self.elite_outputs else outputs)
        return self.lagrangian.compute_merits(outputs)


class _ConstrainedSwarm(_Swarm):
    """PSO on an augmented Lagrangian."""

    def __init__(self, shape: tuple[int, int], settings: _SwarmSettings, scheduler: _Scheduler):
        super().__init__(shape, settings, scheduler.rng)
        self.space, self.constraints = scheduler.space, scheduler.constraints
        self.lagrangian = _AugmentedLagrangian(_SWARM_LAGRANGIAN)
        self.elite_outputs: Any = None

    def advance(self, outputs: _Array) -> None:
        if self.elite_outputs is None:
            self.elite_outputs = outputs.copy()
        elite = self.elite_outputs
        self.lagrangian.update(elite[self.best_values.argsort()[: max(2, len(elite) // 2)]])
        self.best_values = self.lagrangian.compute_merits(elite).copy()
        merits = self.lagrangian.compute_merits(outputs)
        elite[merits <= self.best_values] = outputs[merits <= self.best_values]
        super().advance(merits)

        # A swarm is slow to meet an equality, so its last particle repairs the best position.
        best, is_finite = self.best_values.argmin(), np.isfinite(elite).all(1)
        if 0 < _compute_rank(elite[best])[0] < np.inf:
            point, g = self.elite[best], elite[best, 1:]
            normals = np.linalg.lstsq(self.elite[is_finite] - point, elite[is_finite, 1:] - g)[0]
            excess = _add_repair_margin(g, self.constraints.is_equality)
            normals = normals[self.space.continuous].T
            self.points[-1] = _repair_point(self.space, point, excess, normals)


class _PopulationScheduler(_Scheduler):
    """One population of section 1. Its state is explicit, so it is pickled without a replay."""

    def __init__(self, options: _Options, constraints: _ConstraintSet, rng: np.random.Generator):
        super().__init__(options, constraints, rng)
        self.restart()
        self.generation_size = len(self.population.points)

    def create_population(self) -> Any:
        raise NotImplementedError

    def restart(self) -> None:
        self.population = self.create_population()
        self.arms, self.has_started = [_Arm(self, self.space)], False

    def send(self, outputs: _Array | None) -> _Array:
        """Act as the arm's strategy. The first generation is redrawn while all its points tie."""
        loop = self.population.run()
        points = next(loop)
        if outputs is None:
            return points
        if not self.has_started and self.redraw_generation(points, outputs):
            return points
        self.has_started = True
        self.population.progress = min(self.nfev / self.options.get_budget(), 1.0)
        return loop.send(outputs)

    def redraw_generation(self, points: _Array, outputs: _Array) -> bool:
        is_finite = outputs[:, 0] < np.inf
        is_flat = (outputs[is_finite] == outputs[-1]).all() and is_finite[len(points) // 2 :].all()
        if is_redrawn := bool(is_flat or not is_finite.any()):
            points[:] = self.rng.random(points.shape)
        return is_redrawn

    def take_points(self, arm: _Arm, max_count: int, skip_count: int) -> _Array:
        """`skip_count` rows of the generation are skipped, so that tests for noise replace them."""
        X = super().take_points(arm, max_count + skip_count, 0)
        if not len(X) and not self.stop_reason:  # it has converged on a grid
            self.restart()
        elif self.cache is None and 0 < skip_count < len(X):
            arm.results.append(np.full((skip_count, len(self.best.outputs)), np.inf))
            arm.result_count += skip_count
            X = X[skip_count:]
        return X[:max_count]

    def get_elite(self) -> _Array:
        return self.space.decode(self.population.elite)


class _SwarmScheduler(_PopulationScheduler):
    def create_population(self) -> _Swarm:
        options = self.options
        _validate_choice(options.topology, "topology", ("global", "ring"))
        inertia = _read_floats(options.inertia, "inertia").ravel().tolist()
        if len(inertia) not in (1, 2):
            raise ValueError(f"inertia must be a number or a (start, end) pair, not {inertia}")
        max_speed = 1.0 if options.max_speed is None else options.max_speed
        settings = _SwarmSettings(
            (inertia[0], inertia[-1]),
            _validate_positive(options.cognitive, "cognitive", allow_zero=True),
            _validate_positive(options.social, "social", allow_zero=True),
            _validate_positive(max_speed, "max_speed"),
            options.topology == "ring",
        )
        size = options.get_population(_DEFAULT_PARTICLES, 2, _MAX_PARTICLES)
        shape = max(size, len(self.x0)), self.space.d
        if self.constraints.constraints:
            return _ConstrainedSwarm(shape, settings, self)
        return _Swarm(shape, settings, self.rng)


class _ClassicScheduler(_PopulationScheduler):
    def create_population(self) -> _ClassicEDA:
        options, space, model = self.options, self.space, self.create_model()
        is_joint = isinstance(model, _GaussianModel)
        min_size = 2 + (space.d if is_joint else len(space.continuous))
        default = _THESIS.base_offspring + _THESIS.offspring_per_variable * space.d
        default = max(default, _THESIS.min_offspring)
        size = _round_up(options.get_population(default, min_size), options.batch or 1)
        fraction = options.elite_fraction
        fraction = _THESIS.elite_fraction if fraction is None else fraction
        if _validate_positive(fraction, "elite_fraction") > 1:
            raise ValueError(f"elite_fraction must be at most 1, not {fraction}")
        select = partial(_select_by_rule, options.selection)
        if not callable(options.selection):
            _validate_choice(options.selection, "selection, unless it is a function,", _SELECTIONS)
            select = partial(_SELECTIONS[options.selection], max(round(fraction * size), 2))
        return _GeneralEDA((max(size, len(self.x0)), space.d), model, select, self)

    def create_model(self) -> Any:
        model, space = "svm" if self.options.model is None else self.options.model, self.space
        if hasattr(model, "fit") and hasattr(model, "sample") and not isinstance(model, type):
            return _CustomModel(model, space)
        _validate_choice(model, "model, unless it is an object with fit(X) and sample(n),", _MODELS)
        if model == "univariate":
            return _UnivariateModel(space)
        C = _THESIS.C if model == "svm" else 0.0
        return _GaussianModel(space.d) if model == "gaussian" else _SVMModel(space.d, C)

    def send(self, outputs: _Array | None) -> _Array:
        points, eda = super().send(outputs), self.population
        if len(eda.elite):
            std = self.space.round_to_levels(eda.elite).std(0).max()
            values = eda.elite_outputs[0][:, 0]
            is_flat = np.ptp(values) <= 1e-9 * abs(values.min()) and std < 1e-5
            has_collapsed = is_flat or std <= 1e-13
            self.stop_reason = "the population has collapsed" if has_collapsed else ""
        return points

    def redraw_generation(self, points: _Array, outputs: _Array) -> bool:
        """If only a few points are below a plateau, draw around the best at every scale."""
        if super().redraw_generation(points, outputs):
            return True
        values = np.sort(outputs[outputs[:, 0] > outputs[:, 0].min(), 0])
        if is_sparse := len(values) > len(points) / 2 and values[len(points) // 8] == values[-2]:
            radii = 0.1 * _PROBE_STEP ** self.rng.random((len(points), 1))
            points[:] = _sample_near(self.space.encode(self.best.x), radii, len(points), self.rng)
            self.has_started = True
        return bool(is_sparse)

    def build_density(self) -> Any:
        model, space = self.population.model, self.space
        if not len(self.population.elite):
            return super().build_density()
        if isinstance(model, _CustomModel):
            return copy.deepcopy(model.model)
        mixture = _Mixture.from_isotropic(np.ones(1), 1.0, np.zeros((1, space.d)))
        if isinstance(model, _UnivariateModel):
            mean = model.mean + model.mutation_rate * (space.levels > 0) * (0.5 - model.mean)
            frame = _Frame.from_covariance(mean, np.diag(model.std**2))
            return space.build_distribution(mixture, frame, model.elite)
        scale = math.sqrt(model.expansion)
        if isinstance(model, _SVMModel):
            mixture = _Mixture.from_isotropic(model.beta, model.h, model.centres)
            scale = model.scale
        frame = model.frame._replace(factor=scale * model.frame.factor)
        return space.build_distribution(mixture, frame, self.population.elite)


_SCHEDULERS: dict[str, Callable[..., _Scheduler]] = {
    "adaptive": _NoisePortfolio,
    "niching": _Niching,
    "classic": _ClassicScheduler,
    "swarm": _SwarmScheduler,
}


# -- Detecting and measuring noise -----------------------------------------------------------------


class _NoiseConfig(NamedTuple):
    """Tuned on the noise benchmark, with other seeds."""

    tolerance: float = 1e-9  # ignored noise, relative to the value, or the first batch's up to 1
    test_growth: float = 3.0  # of nfev, between repeats of the incumbent that test for noise
    discrete_repeats: int = 3  # in such a test, for an integer value, which may recur by chance
    check_growth: float = 2.0  # of nfev, between fresh means at the candidate answers
    check_fraction: float = 0.02  # of nfev, for one check,
    min_repeats: int = 4  # but at least this many per candidate,
    final_repeats: int = 10  # or this many if the check may be the last
    max_fraction: float = 0.2  # of the budget, for all repeats
    significance: float = 0.015  # of the rank-sum test by which a candidate replaces a likelier one


_NOISE = _NoiseConfig()


def _is_significantly_lower(a: _Array, b: _Array) -> bool:
    return len(a) > 0 and mannwhitneyu(a, b, alternative="less").pvalue < _NOISE.significance


class _NoiseMonitor:
    """It repeats points to detect noise, and then to find an unbiased mean at the answer."""

    def __init__(self, setting: bool | str, scheduler: _Scheduler) -> None:
        self.scheduler = scheduler
        self.is_enabled, self.is_present = bool(setting), bool(setting) and not _is_auto(setting)
        self.queue = scheduler.x0[:0]  # the rows of the current test or check
        self.results: list[_Array] = []
        self.tested = scheduler.best
        self.due, self.batch_count = 0.0, 0
        self.is_verified = not self.is_enabled  # whether a stopping rule may end the search
        self.final_limit = 0  # the budget whose final test or check has been planned
        self.repeat_count = 0
        self.scale = 1.0  # the largest magnitude in the first batch
        self.answer: _Incumbent | None = None
        self.values = np.empty(0)  # at the answer
        self.answer_count, self.error = 0, 0.0  # their number and standard error

    def get_reserve(self, limit: int) -> int:
        """Return the evaluations that the final test or check needs, unless it is planned."""
        if not self.is_enabled or self.final_limit == limit:
            return 0
        size = max(_NOISE.final_repeats, _NOISE.check_fraction * limit)
        return int(min(size, 2 / 3 * _NOISE.max_fraction * limit))

    def request_repeats(self, limit: int, is_ending: bool, is_near_limit: bool) -> _Array:
        """Return the rows to repeat in the next batch."""
        nfev, best = self.scheduler.nfev, self.scheduler.best
        self.batch_count += 1
        if len(self.queue) or not self.is_enabled or best.rank[1] == math.inf:
            return self.queue[len(self.results) :]
        reserve = self.get_reserve(limit) if is_near_limit or self.is_present else 0
        is_final = is_near_limit and reserve > 0
        is_current = best is self.tested and not self.is_present
        self.is_verified = is_ending and (self.is_verified or is_current)
        is_due = nfev >= self.due and (self.is_present or self.batch_count > 2)
        if not (is_final or is_due or is_ending > self.is_verified):
            return self.queue
        self.final_limit = limit if is_final else self.final_limit
        self.tested, self.is_ending = best, is_ending
        if not self.is_present:
            self.due = _NOISE.test_growth * nfev
            size = _NOISE.discrete_repeats if best.outputs.item(0).is_integer() else 1
            self.queue = best.x[None].repeat(min(size, max(1, nfev // 10)), 0)
            return self.queue
        self.due = _NOISE.check_growth * nfev
        candidates = self.scheduler.list_candidates()
        size = max(_NOISE.min_repeats * len(candidates), int(_NOISE.check_fraction * nfev))
        if is_final or is_ending:
            size = min(reserve if is_final else max(size, _NOISE.final_repeats), limit - nfev)
            candidates = candidates[: max(size // _NOISE.final_repeats, 1)]
        elif self.repeat_count + size + reserve > _NOISE.max_fraction * limit:
            return self.queue
        self.queue = candidates.repeat(size // len(candidates), 0)
        self.candidates = candidates
        return self.queue

    def record_repeats(self, outputs: _Array) -> None:
        """Take outputs for the next rows of the queue. Infinite values are failures, not noise."""
        self.results.extend(outputs)
        if len(self.results) < len(self.queue):
            return
        results, self.results, self.queue = self.results, [], self.queue[:0]
        self.repeat_count += len(results)
        self.is_verified = self.is_ending
        if self.is_present:
            with np.errstate(all="ignore"):
                self.select_answer(np.split(np.array(results), len(self.candidates)))
            return
        expected = self.tested.outputs.item(0)
        values = filter(math.isfinite, (row.item(0) for row in results))
        noise = max((abs(value - expected) for value in values), default=0.0)
        if noise > _NOISE.tolerance * max(abs(expected), min(self.scale, 1.0)):
            self.is_present, self.is_verified, self.final_limit = True, False, 0
            self.due = self.scheduler.nfev
            self.scheduler.record_noise(noise, False)

    def select_answer(self, groups: list[_Array]) -> None:
        """Take the first candidate, unless another or the last answer is significantly better."""
        measured = []
        for x, outputs in zip(self.candidates, groups, strict=True):
            if len(outputs := outputs[np.isfinite(outputs[:, 0])]) > 1:
                mean = outputs.mean(0)
                measured.append((_Incumbent(x, mean, _compute_rank(mean)), outputs[:, 0]))
        if not measured:
            return
        (answer, values), *others = measured
        for other, sample in others + ([(self.answer, self.values)] if self.answer else []):
            is_lower = _is_significantly_lower(sample, values) and (other.x != answer.x).any()
            if other.rank[0] == 0 and (is_lower or answer.rank[0] > 0):
                answer, values = other, sample
        if values is not self.values:
            self.answer, self.values, self.answer_count = answer, values, len(values)
            self.error = float(values.std(ddof=1)) / math.sqrt(len(values))
        # The lower quartile measures the noise that selection sees, whatever the upper tail.
        sample = next((v for point, v in measured if (point.x == self.tested.x).all()), values)
        noise = np.quantile(sample, 0.25) - min(sample.min(), self.tested.outputs[0])
        self.scheduler.record_noise(noise, any(answer is other for other, _ in others))

    def describe(self) -> str:
        if self.answer is None:
            return "; the values are noisy, and fun is only the lowest" if self.is_present else ""
        return f"; the values are noisy, so fun is the mean of {self.answer_count} fresh ones at x"


# -- The driver ------------------------------------------------------------------------------------


@dataclass(slots=True)
class _PendingBatch:
    """The points of one `ask`. The first `repeat_count` belong to the noise monitor."""

    X: _Array
    repeat_count: int = 0
    extends_history: bool = False  # whether its results belong to the last row of the history
    outputs: Any = None
    is_done: Any = None  # a mask, once some but not all rows have been told

    def store_outputs(self, rows: _Array, outputs: _Array) -> _Pair:
        """Return all the points that have been told so far, and their outputs."""
        if self.is_done is None:
            self.outputs = np.empty((len(self.X), outputs.shape[1]))
            self.is_done = np.zeros(len(self.X), bool)
        self.outputs[rows], self.is_done[rows] = outputs, True
        return self.X[self.is_done], self.outputs[self.is_done]


class _Search:
    """The driver: it counts evaluations, keeps the incumbent and the history, and decides to stop.

    Generators cannot be pickled, and do not survive an exception. So a search that has them logs
    its results, and `_replay_search` rebuilds it from `origin` when it `is_stale`.
    """

    def __init__(self, options: _Options, constraints: _ConstraintSet, rng: np.random.Generator):
        self.options, self.constraints = options, constraints
        self.scheduler = _SCHEDULERS[options.variant](options, constraints, rng)
        self.log: list[Any] | None = None
        if not self.scheduler.generation_size:  # its generators have not used `rng` yet
            self.origin: Any = {"options": vars(options).copy(), "rng": copy.deepcopy(rng)}
            self.log = []
        self.is_stale = False
        self.noise = _NoiseMonitor(options.noisy, self.scheduler)
        self.best = self.scheduler.best  # unlike the scheduler's, it includes a partial batch
        self.recent: deque[_Array] = deque(maxlen=_CONSTRAINTS.slope_window)  # outputs
        self.nfev = self.nan_count = 0
        self.target_nfev = math.inf  # when the target was first reached
        self.history = array("d")  # evaluations and the answer's value, after each batch
        self.batch: _PendingBatch | None = None
        self.interruption = ""  # why `minimize` returned from a search that can continue

    def get_limit(self) -> int:
        """Return the evaluation count at which a call of `minimize` would end."""
        return self.options.max_evals or _round_up(self.nfev + 1, self.options.get_budget())

    def get_batch(self) -> _PendingBatch:
        if self.batch is None:
            self.is_stale = self.log is not None
            self.batch = self.prepare_batch(bool(self.get_outcome()))
            if not len(self.batch.X):
                self.batch = self.prepare_batch(is_ending=True)
            self.is_stale = False
        return self.batch

    def prepare_batch(self, is_ending: bool) -> _PendingBatch:
        """Fill a batch with any repeats for the noise monitor, and then the scheduler's points."""
        noise, size, limit = self.noise, self.options.batch, self.get_limit()
        step = size or (0 if noise.is_present else self.scheduler.generation_size) or 1
        available = limit - noise.get_reserve(limit) - self.nfev  # before the final repeats
        repeats = noise.request_repeats(limit, is_ending, available < step)[:size]
        count = len(repeats)
        is_last_test = available < step == 1  # alone, so that a check can still follow
        is_separate = not size and (is_ending or is_last_test or noise.is_present)
        if count and (count == size or is_separate):
            return _PendingBatch(repeats, count, is_ending and not (size or noise.is_present))
        min_count = size - count if size else 1
        if available < step:  # only a complete batch delivers its repeats
            available = max(limit - self.nfev - count, 1) if count else sys.maxsize
        max_count = min_count if size else available
        X = self.scheduler.issue_points(min_count, max_count, 0 if noise.is_present else count)
        return _PendingBatch(np.concatenate([repeats, X]) if count else X, count)

    def get_pending(self, limit: float) -> tuple[Any, _Array]:
        """Return the indices and points of the rows without a value, as far as `limit` allows.

        The indices are None for the full batch.
        """
        batch = self.get_batch()
        if batch.is_done is None and self.nfev + len(batch.X) <= limit:
            return None, batch.X
        rows = np.arange(len(batch.X)) if batch.is_done is None else np.flatnonzero(~batch.is_done)
        rows = rows[: max(int(min(limit - self.nfev, len(rows))), 0)]
        return rows, batch.X[rows]

    def record(self, rows: Any, outputs: _Array) -> None:
        """Take the outputs at increasing rows of the batch. Prepare another once it is done."""
        batch, scheduler = self.get_batch(), self.scheduler
        if self.log is not None:
            self.is_stale = True
            self.log.append((self.options.max_evals, zlib.crc32(batch.X), rows, outputs))
        if math.isnan(outputs.item(outputs.argmin())):  # argmin finds any NaN
            self.nan_count += int(np.isnan(outputs[:, 0]).sum())
            outputs = np.fmin(outputs, np.inf)
        self.nfev += len(outputs)
        X, outputs = (batch.X, outputs) if rows is None else batch.store_outputs(rows, outputs)
        self.best = self.select_best(X, outputs)
        if scheduler.nfev == 0:
            self.noise.scale = max(map(abs, filter(math.isfinite, outputs[:, 0])), default=0.0)
        if is_complete := len(X) == len(batch.X):
            self.batch, scheduler.nfev, count = None, self.nfev, batch.repeat_count
            if outputs.shape[1] > 1:
                self.recent.extend(outputs)
            scheduler.record_results(X[count:], outputs[count:], self.best)
            scheduler.issued = []
            if count:
                self.noise.record_repeats(outputs[:count])
        if batch.extends_history:
            del self.history[-2:]
        batch.extends_history = True
        self.history.extend((self.nfev, self.get_answer().outputs.item(0)))
        if is_complete:
            self.get_batch()
        self.is_stale = False

    def select_best(self, X: _Array, outputs: _Array) -> _Incumbent:
        if outputs.shape[1] == 1:
            value = outputs.item(index := outputs.argmin())
            rank = 0.0 if value < math.inf else math.inf, value
        else:
            is_noisy = self.noise.is_present
            violations, values = self.constraints.rank_points(outputs, self.recent, is_noisy)
            index = np.lexsort((values, violations))[0]
            rank = violations.item(index), values.item(index)
        if rank < self.scheduler.best.rank or self.scheduler.nfev == 0:
            return _Incumbent(X[index].copy(), outputs[index].copy(), rank)
        return self.scheduler.best

    def get_answer(self) -> _Incumbent:
        return self.noise.answer or self.best

    def compute_maxcv(self) -> float:
        g = self.get_answer().outputs[1:]
        return float((g * self.constraints.tolerances).max(initial=0)) if len(g) else 0.0

    def is_at_target(self, target: float) -> bool:
        violation, value = _compute_rank(self.get_answer().outputs)
        is_measured = self.noise.answer is not None or not self.noise.is_present
        return is_measured and violation == 0 and value <= target

    def is_mid_round(self, limit: int) -> bool:
        """Return whether the next results will extend the last row of the history."""
        return self.get_batch().extends_history and self.nfev < limit

    def is_exhausted(self) -> bool:
        """Return whether the scheduler has no new point left."""
        return self.batch is not None and not len(self.batch.X)

    def get_outcome(self) -> str:
        """Return any reason to stop but the budget. It holds once the noise monitor agrees."""
        if self.options.target is not None and self.is_at_target(self.options.target):
            self.target_nfev = min(self.target_nfev, self.nfev)
            delay = _CONSTRAINTS.target_delay * self.scheduler.space.d
            if self.nfev >= self.target_nfev + delay or self.compute_maxcv() == 0:
                return "the target was reached"
        if self.is_exhausted():
            return f"every {'feasible ' if self.scheduler.region else ''}point has been tried"
        return self.scheduler.get_stop_reason()

    def get_stop_reason(self) -> str:
        is_spent = self.nfev >= (self.options.max_evals or math.inf)
        is_verified = self.noise.is_verified or is_spent or self.is_exhausted()
        outcome = self.get_outcome() if is_verified else ""
        return outcome or ("max_evals is spent" if is_spent else self.interruption)

    def list_minima(self) -> _Pair:
        """Return the archive, the lowest first. The incumbent replaces any minimum beside it."""
        space, minima, best = self.scheduler.space, self.scheduler.minima, self.get_answer()
        X, values = space.decode(minima.points), minima.values.copy()
        distances = minima.compute_distances(space.encode(best.x))
        if self.noise.answer and not len(X):
            return best.x[None].copy(), best.outputs[:1].copy()
        if distances.min(initial=np.inf) <= _SAME_BASIN:
            X[distances.argmin()], values[distances.argmin()] = best.x, best.outputs[0]
        order = values.argsort(kind="stable")
        return X[order], values[order]

    def build_result(self) -> OptimizeResult:
        answer, target, failure = self.get_answer(), self.options.target, ""
        violation, fun = _compute_rank(answer.outputs)
        if self.nfev and fun == math.inf:
            failure = ", and no finite value was found"
        elif self.nfev and violation:
            failure = f", and no feasible point was found: maxcv is {self.compute_maxcv():.3g}"
        elif target is not None and fun > target:
            failure = ", short of the target"
        nans = f"; {self.nan_count} of {self.nfev} values were NaN" if self.nan_count else ""
        reason = self.get_stop_reason() or "the search is still running"
        result = OptimizeResult(
            x=answer.x.copy(),
            fun=fun,
            fun_error=self.noise.error,
            maxcv=self.compute_maxcv(),
            nfev=self.nfev,
            nit=len(self.history) // 2,
            success=self.nfev > 0 and not failure,
            message=reason + failure + nans + self.noise.describe(),
            history=np.array(self.history).reshape(-1, 2),
        )
        if not self.scheduler.generation_size:
            result.xl, result.funl = self.list_minima()
        return result

    def describe_progress(self, limit: int, first_nfev: int, start_time: float) -> str:
        text = f"{self.nfev:,} of {limit:,} evaluations, best {self.get_answer().outputs[0]:.8g}"
        text += f", violation {self.compute_maxcv():.3g}" if self.best.rank[0] > 1e-100 else ""
        elapsed = time.monotonic() - start_time
        text += f", {timedelta(seconds=round(elapsed))} elapsed"
        if reason := self.get_stop_reason():
            return f"{text}: {reason}"
        remaining = elapsed * (limit - self.nfev) / max(self.nfev - first_nfev, 1)
        return f"{text}, about {timedelta(seconds=round(remaining))} remaining"


class _Objective(NamedTuple):
    """The function and its constraints, which one worker evaluates together."""

    function: _UserFunction
    constraints: list[_Constraint]

    def __call__(self, X: _Array) -> tuple[_Array, list[_Array]]:
        return self.function(X), [constraint.evaluate(X) for constraint in self.constraints]


class _Optimizer(_Serializable):
    """The interface that `EDA` and `PSO` share."""

    _state_kind = "search"

    def __init__(self, options: _Options, constraints: Any, seed: _Seed) -> None:
        options.validate()
        if isinstance(constraints, Mapping | str) or not isinstance(constraints, Iterable):
            constraints = [] if constraints is None else [constraints]
        parsed = [_read_constraint(each, len(options.bounds)) for each in constraints]
        rng = np.random.default_rng(np.random.default_rng(seed).integers(2**63))
        self._search = _Search(options, _ConstraintSet(parsed), rng)

    def __copy__(self) -> Self:
        """Return an independent search, which shares only the user's functions and attributes."""
        state = _export_search(self._search)
        state["options"]["model"] = copy.deepcopy(state["options"]["model"])
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self), _search=_import_search(state))
        return duplicate

    def _get_search(self) -> _Search:
        if self._search.is_stale:
            self._search = _replay_search(self._search)
        return self._search

    @property
    def max_evals(self) -> int | None:
        """The budget, or None. Assign to it to extend or shorten the search."""
        return self._search.options.max_evals

    @max_evals.setter
    def max_evals(self, value: int | None) -> None:
        search = self._get_search()
        search.options.max_evals = None if value is None else _validate_count(value, "max_evals")
        search.interruption = ""

    def ask(self) -> _Array:
        """Return the pending points, one per row. New ones follow once all have been told.

        Unless `batch` is given, their number varies from one to a full generation.
        """
        search = self._get_search()
        _, X = search.get_pending(self.max_evals or math.inf)
        if not len(X):
            raise RuntimeError(f"there is nothing to ask: {search.get_stop_reason()}")
        search.interruption = ""
        return X.copy()

    def tell(self, X: ArrayLike, values: ArrayLike) -> None:
        """Take any of the pending rows, in any order, with the objective's values.

        Any constraints are evaluated here.
        """
        search = self._get_search()
        rows, pending = search.get_pending(self.max_evals or math.inf)
        order: Any = slice(None)
        if not np.array_equal(X, pending):
            indices = _match_rows(_read_points(X, pending.shape[1]), pending)
            order, indices = indices.argsort(), np.sort(indices)
            rows, pending = indices if rows is None else rows[indices], pending[indices]
        objective = _validate_outputs(values, len(pending), "tell needs one value per row")[order]
        if len(pending):
            parts = [each.evaluate(pending) for each in search.constraints.constraints]
            search.record(rows, search.constraints.build_outputs(objective, [parts]))

    @property
    def done(self) -> bool:
        """Whether the target is reached, `max_evals` is spent or the search has ended itself."""
        return bool(self._search.get_stop_reason())

    @property
    def result(self) -> OptimizeResult:
        """The result so far, as `eda` returns it."""
        return self._search.build_result()

    def minimize(
        self,
        func: Callable[..., Any],
        args: Sequence[Any] = (),
        vectorized: bool = False,
        workers: Any = 1,
        callback: Callable[[OptimizeResult], Any] | None = None,
        disp: bool = False,
    ) -> OptimizeResult:
        """Evaluate `func` until the search is done, and return the result.

        The parameters are those of `eda`. After Ctrl-C, an exception or a stop by the callback,
        `result` holds the work so far and another call continues from there. Without `max_evals`,
        a call ends at the next multiple of the default budget, if not before.
        """
        search = self._get_search()
        function = _UserFunction(func, vectorized, args)
        objective = _Objective(function, search.constraints.constraints)
        should_stop = None if callback is None else _wrap_callback(callback)
        progress = _ProgressLine(disp and sys.stdout)
        limit, start = search.get_limit(), (search.nfev, time.monotonic())
        search.interruption = ""
        with _open_mapper(workers, objective) as mapper:
            while search.get_batch() and not search.get_stop_reason():
                limit = search.options.max_evals or limit
                _evaluate_pending(search, limit, objective, mapper)
                if search.nfev >= limit and not search.options.max_evals:
                    budget = f"{search.options.get_budget():,} evaluations"
                    search.interruption = f"the default budget of {budget} is spent; see max_evals"
                if should_stop and not search.is_mid_round(limit) and should_stop(self.result):
                    search.interruption = search.interruption or "the callback stopped the search"
                if disp:
                    progress.show(partial(search.describe_progress, limit, *start))
        progress.show(partial(search.describe_progress, limit, *start), last=True)
        return self.result


def _match_rows(X: _Array, pending: _Array) -> _Array:
    """Return a distinct index into `pending` for each row of X."""
    indices: dict[bytes, list[int]] = {}
    for index, x in reversed(list(enumerate(pending + 0.0))):
        indices.setdefault(x.tobytes(), []).append(index)
    try:
        return np.array([indices[x.tobytes()].pop() for x in X + 0.0], np.intp)
    except LookupError:
        raise ValueError("tell needs pending rows of the last ask, with unchanged values") from None


def _evaluate_pending(search: _Search, limit: int, objective: _Objective, mapper: Any) -> None:
    """Record the outputs at the pending rows. After an exception, record those that finished."""
    rows, X = search.get_pending(limit)
    finished: list[Any] = []
    parts: list[list[_Array]] = []  # the constraints' values for each call
    try:
        if mapper is map and not objective.constraints:
            values = objective.function(X, finished)
        elif mapper is map and objective.function.vectorized:
            values, part = objective(X)
            parts.append(part)
        else:  # point by point, so that one simulation can serve the objective and constraints
            for (value,), part in mapper(objective, list(X[:, None])):
                parts.append(part)
                finished.append(value)
            values = _validate_outputs(finished, len(X), "workers must give one result per item")
    except BaseException:
        if 0 < (n := len(finished)) < len(X):
            with suppress(TypeError, ValueError):  # the first exception is the one to report
                values = _validate_outputs(finished, n, "")
                rows = np.arange(n) if rows is None else rows[:n]
                search.record(rows, search.constraints.build_outputs(values, parts[:n]))
        raise
    search.record(rows, search.constraints.build_outputs(values, parts))


def _wrap_callback(callback: Callable[..., Any]) -> Callable[[OptimizeResult], bool]:
    """A callback is given the result, under scipy's name for it if it takes no other."""
    is_by_name = False
    with suppress(ValueError):  # some built-in functions have no signature
        is_by_name = list(inspect.signature(callback).parameters) == ["intermediate_result"]

    def should_stop(result: OptimizeResult) -> bool:
        try:
            return bool(callback(intermediate_result=result) if is_by_name else callback(result))
        except StopIteration:
            return True

    return should_stop


# -- The public interface --------------------------------------------------------------------------


class EDA(_Optimizer):
    """The estimation-of-distribution algorithm, driven by `minimize` or by `ask` and `tell`.

    The parameters are those of `eda`, except that it has no budget unless `max_evals` is given.
    `done` says when to stop, and `result` what was found. `max_evals` can be assigned to.

    It can be pickled or copied at any point, and then continues exactly as it would have. The
    adaptive and niching variants do so by replaying their results, which calls no objective but
    takes as long as their own work did. Opened by another version of this file, a search keeps its
    result, its pending `ask` and its budget, and continues from its best points.

    Examples
    --------
    >>> search = EDA([(-5, 5)] * 2, max_evals=300, seed=0)
    >>> while not search.done:
    ...     X = search.ask()
    ...     search.tell(X, ((X - [1, 2]) ** 2).sum(axis=1))
    >>> search.result.x.round(3)
    array([1., 2.])
    """

    def __init__(
        self,
        bounds: Any,
        *,
        x0: ArrayLike | None = None,
        max_evals: int | None = None,
        target: float | None = None,
        seed: _Seed = None,
        population: int | None = None,
        variant: str = "adaptive",
        model: Any = None,
        selection: str | Callable[..., Any] = "truncation",
        constraints: Any = (),
        integrality: ArrayLike | None = None,
        noisy: bool | str = "auto",
        batch: int | None = None,
        local_search: bool = True,
        elite_fraction: float | None = None,
    ) -> None:
        _validate_choice(variant, "variant", ("adaptive", "classic", "niching"))
        options = _Options(bounds, x0, max_evals, target, population, integrality, noisy, variant)
        options.model, options.selection = copy.deepcopy(model), selection
        options.elite_fraction, options.local_search = elite_fraction, bool(local_search)
        options.batch = batch
        super().__init__(options, constraints, seed)

    @property
    def density(self) -> Any:
        """The model of the current elite, over the variables that are not fixed.

        A custom model is returned as a fitted copy.
        """
        return self._get_search().scheduler.build_density()


def eda(
    func: Callable[..., Any],
    bounds: Any,
    *,
    args: Sequence[Any] = (),
    x0: ArrayLike | None = None,
    max_evals: int | None = None,
    target: float | None = None,
    vectorized: bool = False,
    workers: Any = 1,
    callback: Callable[[OptimizeResult], Any] | None = None,
    seed: _Seed = None,
    population: int | None = None,
    variant: str = "adaptive",
    model: Any = None,
    selection: str | Callable[..., Any] = "truncation",
    constraints: Any = (),
    integrality: ArrayLike | None = None,
    disp: bool = False,
    noisy: bool | str = "auto",
    batch: int | None = None,
    local_search: bool = True,
    elite_fraction: float | None = None,
) -> OptimizeResult:
    """Minimise a function on a box with an estimation-of-distribution algorithm.

    Each generation selects the best points, estimates their density, and draws the next points from
    it. The default search is a hybrid: such runs share the budget with a quasi-Newton local search
    and a coordinate search, according to their recent gains. It also searches in a high root of the
    variables, so a rate of 1e-8 is found within bounds of (0, 1). Bounds of one sign that span
    three decades or more are searched in logarithms too, from the first batch.

    Parameters
    ----------
    func : callable
        ``func(x, *args)`` gives the value at one point. NaN and inf rank last.
        A numba-compiled function is called without Python in between.
    bounds : sequence of (low, high), or scipy.optimize.Bounds
        Finite limits, which no evaluated point leaves. Equal ends fix a variable. There may be
        up to 5,000 variables.
    args : tuple
        Further arguments for `func`.
    x0 : array, optional
        One point or rows of them, to evaluate in the first generation. The adaptive search gives
        the best of them a search of its own, with steps in proportion to each variable's size.
    max_evals : int, optional
        The budget. Without it there are 2,000 per variable, or 4,000 for niching. The adaptive
        search then also stops once independent runs keep ending at the same strict minimum,
        unless there is a `target` or the values are noisy.
    target : float, optional
        Stop after the batch in which a feasible point has a value this low. If it meets the
        constraints only to their tolerance, ten more evaluations per variable may repair it.
    vectorized : bool
        Whether `func` takes rows and returns a value for each.
    workers : int or map-like callable
        A number of processes (-1 for all cores), or a function like `map`, such as an executor's.
        It does not change the result. Processes must be able to import `func`. Many batches are
        one point, so set `batch` to the number of workers to keep them all busy.
    callback : callable, optional
        Gets the result so far after each batch. Return True or raise StopIteration to stop.
    seed : int, Generator or None
        The source of randomness.
    population : int, optional
        Adaptive: the size of the first elite, by default 4 + 3d, of which a third is renewed
        each generation. Classic: the offspring per generation, by default max(50, 30 + 3d).
    variant : {"adaptive", "classic", "niching"}
        "classic" is the thesis's method alone: the joint-CDF model and rejection sampling. It
        stops if its population collapses. "adaptive" screens its draws with a kernel least-squares
        model, and restarts with larger elites. "niching" spends its budget on finding every
        minimum, the lowest above all. A flat convex region is listed as one minimum, and a ring
        or a curved flat valley as many of its points.
    model : {"svm", "parzen", "gaussian", "univariate"} or an object, optional
        The density model. "gaussian" and "univariate" are those of EMNA and UMDA. The classic
        variant takes "svm" by default, and the others "parzen", since the SVM's weights gain them
        nothing that can be measured. Their draws are reflected at the bounds.
        The classic variant also takes any object with ``fit(X)`` and ``sample(n)``, such as
        ``SVMDensity(bandwidth=0.7)`` or scikit-learn's ``GaussianMixture(2)``. One copy of it is
        fitted to each generation's elite, in your units and without any fixed variables. It is
        seeded through a `seed` or `random_state`, if it has one. Draws outside the box are drawn
        again, and reflected only if under 1% are inside. Continuous variables are then shifted
        along the mean's last step, and widened to 1 + 3.6 / d times the elite's variance.
    selection : {"truncation", "tournament", "proportional"} or callable
        How the classic variant selects its elite from the last one and its offspring: the best, the
        winners of random groups, or by roulette on how far each is below the median. A function
        ``rule(values, rng)`` returns the rows to keep.
    constraints : NonlinearConstraint, LinearConstraint, dict, or a list of them
        As in scipy. Their functions take one point, even if `func` is vectorized, and count as
        part of its evaluation. A feasible point beats any other, and NaN is a violation. An
        inequality holds exactly, unless it has no interior point near the minimum. Then it holds
        to 1e-8, and an equality to 1e-6, or to that fraction of its size if it is under 1.
        With `keep_feasible`, neither `func` nor the other constraints are evaluated outside an
        inequality, whose function is called more often to ensure that.
    integrality : sequence of bool, optional
        Which variables are integers. With any, a point is evaluated again only to test for
        noise, or if there is some.
    disp : bool
        Whether to show a line of progress, with the elapsed and remaining time.
    noisy : bool or "auto"
        Whether the value at a point is random. "auto" evaluates the best point again each time the
        evaluation count has tripled, and before returning. In a generation of the classic variant
        or of `pso`, that repeat replaces the first point. Under noise, `fun` is the mean of fresh
        values at `x`, and `target` is judged by it. The adaptive search then adds a regression,
        whose minimum is `x` unless the best point is significantly better.
    batch : int, optional
        The number of points in every batch, but for a last one that `max_evals` or a grid of
        integers cuts short. It takes more evaluations, and far fewer rounds of them.
    local_search : bool
        False leaves only the population search, without the local and coordinate searches. The
        classic variant has none.
    elite_fraction : float, optional
        The size of the classic variant's elite, as a fraction of `population`. The default is 0.5,
        and less is a higher selection pressure. The built-in models weight the elite by log-rank.

    Returns
    -------
    scipy.optimize.OptimizeResult
        With `x`, `fun`, `fun_error` (its standard error, which is 0 without noise),
        `maxcv` (the largest violation of a constraint), `nfev`, `nit`, `message`,
        `history` (a row of evaluations and the best point's value per batch) and `success`: a
        feasible point with a finite value was found, and any target reached. Except from the
        classic variant, `xl` and `funl` list the distinct minima that runs converged on and that
        no small step improves, the lowest first. To keep the work of an interrupted run, use
        `EDA(bounds).minimize(func)`.

    Examples
    --------
    >>> f = problem("rosenbrock")
    >>> eda(f, f.bounds, target=1e-12, seed=0).x.round(4)
    array([1., 1.])
    >>> on_line = {"type": "eq", "fun": lambda x: x[0] + x[1] - 3.5}
    >>> result = eda(lambda x: x @ x, [(0, 5)] * 2, constraints=on_line, integrality=[1, 0])
    >>> result.x.round(4)
    array([2. , 1.5])
    >>> f = problem("himmelblau")
    >>> len(eda(f, f.bounds, variant="niching", seed=0).xl)
    4
    """
    return EDA(
        bounds,
        x0=x0,
        max_evals=max_evals,
        target=target,
        seed=seed,
        population=population,
        variant=variant,
        model=model,
        selection=selection,
        constraints=constraints,
        integrality=integrality,
        noisy=noisy,
        batch=batch,
        local_search=local_search,
        elite_fraction=elite_fraction,
    ).minimize(func, args, vectorized, workers, callback, disp)


class PSO(_Optimizer):
    """Particle swarm optimisation, driven in the same way as `EDA`.

    The parameters are those of `pso`, except that it has no budget unless `max_evals` is given.

    Examples
    --------
    >>> swarm = PSO([(-5, 5)], target=1e-9, seed=0)
    >>> while not swarm.done:
    ...     X = swarm.ask()
    ...     swarm.tell(X, (X[:, 0] - 3) ** 2)
    >>> swarm.result.x.round(3)
    array([3.])
    """

    def __init__(
        self,
        bounds: Any,
        *,
        x0: ArrayLike | None = None,
        max_evals: int | None = None,
        target: float | None = None,
        seed: _Seed = None,
        population: int | None = None,
        inertia: float | tuple[float, float] = 0.7298,
        cognitive: float = 1.49618,
        social: float = 1.49618,
        max_speed: float | None = None,
        topology: str = "global",
        constraints: Any = (),
        integrality: ArrayLike | None = None,
        noisy: bool | str = "auto",
    ) -> None:
        options = _Options(bounds, x0, max_evals, target, population, integrality, noisy)
        options.inertia, options.cognitive, options.social = inertia, cognitive, social
        options.max_speed, options.topology = max_speed, topology
        super().__init__(options, constraints, seed)


def pso(
    func: Callable[..., Any],
    bounds: Any,
    *,
    args: Sequence[Any] = (),
    x0: ArrayLike | None = None,
    max_evals: int | None = None,
    target: float | None = None,
    vectorized: bool = False,
    workers: Any = 1,
    callback: Callable[[OptimizeResult], Any] | None = None,
    seed: _Seed = None,
    population: int | None = None,
    inertia: float | tuple[float, float] = 0.7298,
    cognitive: float = 1.49618,
    social: float = 1.49618,
    max_speed: float | None = None,
    topology: str = "global",
    constraints: Any = (),
    integrality: ArrayLike | None = None,
    disp: bool = False,
    noisy: bool | str = "auto",
) -> OptimizeResult:
    """Minimise a function on a box with a particle swarm.

    The defaults are the constriction setting. The older standard is
    ``inertia=(0.9, 0.4), cognitive=2, social=2, max_speed=0.2``.

    Parameters
    ----------
    func, bounds, args, x0, max_evals, target, vectorized, workers, callback, seed
        As in `eda`, and so are `constraints`, `integrality`, `disp` and `noisy`.
    population : int, optional
        The number of particles, by default 30.
    inertia : float or (start, end)
        The fraction of its velocity that a particle keeps. A pair is interpolated over the budget.
    cognitive, social : float
        The acceleration coefficients toward a particle's best position and its neighbourhood's.
    max_speed : float, optional
        The largest step, as a fraction of each variable's range.
    topology : {"global", "ring"}
        The neighbourhood: the entire swarm, or the particles on either side.

    Returns
    -------
    scipy.optimize.OptimizeResult
        As from `eda`, without `xl` and `funl`.

    Examples
    --------
    >>> pso(lambda x: (x[0] - 1) ** 2 + (x[1] + 2) ** 2, [(-5, 5)] * 2, seed=0).x.round(3)
    array([ 1., -2.])
    """
    return PSO(
        bounds,
        x0=x0,
        max_evals=max_evals,
        target=target,
        seed=seed,
        population=population,
        inertia=inertia,
        cognitive=cognitive,
        social=social,
        max_speed=max_speed,
        topology=topology,
        constraints=constraints,
        integrality=integrality,
        noisy=noisy,
    ).minimize(func, args, vectorized, workers, callback, disp)


# ==================================================================================================
# 6 Kernel machines
# ==================================================================================================
# One recipe: standardise, choose a kernel, run a linear method on the kernel matrix, and get
# f(x) = sum_i alpha_i K(x_i, x) + b. Each machine only supplies a solver for alpha and b.

# -- Kernel evaluation -----------------------------------------------------------------------------
# Every named kernel is a function of one sum over the coordinates: x.y, |x - y|^2 or |x - y|_1.

_DOT, _SQUARED_L2, _L1 = range(3)
_KERNEL_METRICS = {"linear": _DOT, "poly": _DOT, "rbf": _SQUARED_L2, "laplacian": _L1}
_TILE_ROWS = 8  # a tile holds the kernel between this many points and one block
_UNROLL = 4  # coordinates per pass over a tile


class _KernelFormula(NamedTuple):
    """A named kernel, in a form that jitted code accepts."""

    metric: tuple[int, ...]  # its length is the metric, so that numba compiles only that branch
    gamma: float
    coef0: float
    degree: int


@_jit
def _apply_kernel(formula: _KernelFormula, sums: _Array) -> None:
    """Replace each sum with (gamma sum + coef0)^degree, or for a distance with exp(-gamma sum)."""
    metric, gamma, coef0, degree = formula
    for j in range(len(sums)):
        base = gamma * sums[j] + coef0
        if len(metric) != _DOT:
            sums[j] = _compute_exp(-gamma * sums[j])
        elif degree <= 3:  # multiplications vectorise, unlike a power
            sums[j] = base * (base if degree > 1 else 1.0) * (base if degree > 2 else 1.0)
        else:
            sums[j] = base**degree


@_jit_inner_ordered
def _compute_tile(formula: _KernelFormula, X: _Array, block: _Array, tile: _Array) -> None:
    """Set tile[i, j] = K(X[i], block[:, j]). Both are flat, so that their strides are constant."""
    d, B = X.shape[1], _BLOCK_SIZE
    for j in range(len(X) * B):
        tile[j] = 0.0
    for k in range(0, d, _UNROLL):
        Y = block[k * B :]
        for i in range(len(X)):
            x0 = X[i, k]
            x1 = X[i, k + 1] if k + 1 < d else 0.0
            x2 = X[i, k + 2] if k + 2 < d else 0.0
            x3 = X[i, k + 3] if k + 3 < d else 0.0
            sums = tile[i * B :]
            for j in range(B):
                y0, y1, y2, y3 = Y[j], Y[B + j], Y[2 * B + j], Y[3 * B + j]
                p, q, r, s = x0 - y0, x1 - y1, x2 - y2, x3 - y3
                if len(formula.metric) == _DOT:
                    sums[j] = sums[j] + x0 * y0 + x1 * y1 + x2 * y2 + x3 * y3
                elif len(formula.metric) == _SQUARED_L2:
                    sums[j] = sums[j] + p * p + q * q + r * r + s * s
                else:
                    sums[j] = sums[j] + abs(p) + abs(q) + abs(r) + abs(s)
    _apply_kernel(formula, tile[: len(X) * B])


@_jit
def _fill_kernel_rows(
    formula: _KernelFormula, X: _Array, blocks: _Array, tile: _Array, out: _Array
) -> None:
    """Set out = K(X, Y), for the points Y that are packed in `blocks`."""
    for b in range(len(blocks)):
        for start in range(0, len(X), _TILE_ROWS):
            points = X[start : start + _TILE_ROWS]
            _compute_tile(formula, points, blocks[b], tile)
            for i in range(len(points)):
                row = out[start + i, b * _BLOCK_SIZE : (b + 1) * _BLOCK_SIZE]
                for j in range(len(row)):
                    row[j] = tile[np.uintp(i * _BLOCK_SIZE + j)]


@_jit
def _add_expansion(
    formula: _KernelFormula, centres: _Array, alpha: Any, blocks: _Array, tile: _Array, out: _Array
) -> None:
    """Add alpha' K(centres, X) to `out`. X and `out` are in blocks, and alpha is in CSR form."""
    row_starts, columns, values = alpha
    for b in range(len(blocks)):
        for start in range(0, len(centres), _TILE_ROWS):
            points = centres[start : start + _TILE_ROWS]
            _compute_tile(formula, points, blocks[b], tile)
            for i in range(len(points)):
                row = tile[i * _BLOCK_SIZE :]
                for entry in range(row_starts[start + i], row_starts[start + i + 1]):
                    output, value = out[b, columns[entry]], values[entry]
                    for j in range(_BLOCK_SIZE):
                        output[j] += value * row[j]


def _pack_flat_blocks(Y: _Array) -> _Array:
    blocks = _pack_blocks(Y, _UNROLL)
    return blocks.reshape(len(blocks), blocks.shape[1] * _BLOCK_SIZE)


def _allocate_tile() -> _Array:
    return _allocate_aligned((_TILE_ROWS * _BLOCK_SIZE,))


def _estimate_row_nanoseconds(Y: _Array) -> float:
    """Return the approximate time of a named kernel between one point and all of Y."""
    return 0.6 * len(Y) + 0.02 * Y.size


@dataclass(eq=False, repr=False)
class _KernelFunction:
    """A kernel's name or a user's callable, with its parameters."""

    definition: Any
    gamma: float
    degree: int
    coef0: float

    def __post_init__(self) -> None:
        gamma = _validate_positive(self.gamma, "gamma")
        degree = _validate_count(self.degree, "degree")
        coef0 = float(_read_floats(self.coef0, "coef0"))
        self.formula = _KernelFormula((), gamma=1.0, coef0=0.0, degree=1)
        if not callable(self.definition) and self.definition != "linear":
            _validate_choice(self.definition, "kernel, unless it is callable,", _KERNEL_METRICS)
            metric = (0,) * _KERNEL_METRICS[self.definition]
            self.formula = _KernelFormula(metric, gamma, coef0, degree)

    def compute_diagonal(self, X: _Array) -> _Array:
        """Return K(x, x) for each row, for a named kernel."""
        sums = np.zeros(len(X)) if self.formula.metric else np.vecdot(X, X)
        _apply_kernel(self.formula, sums)
        return sums

    def compute_matrix(self, X: _Array, Y: _Array) -> _Array:
        if callable(self.definition):
            K = _read_floats(self.definition(X.copy(), Y.copy()), "the kernel's result").copy()
            if K.shape != (len(X), len(Y)):
                raise ValueError(f"kernel(X, Y) must return shape {len(X), len(Y)}, not {K.shape}")
            return K
        K, blocks = np.empty((len(X), len(Y))), _pack_flat_blocks(Y)

        def fill_rows(rows: slice) -> None:
            _fill_kernel_rows(self.formula, X[rows], blocks, _allocate_tile(), K[rows])

        _run_in_chunks(fill_rows, len(X), _estimate_row_nanoseconds(Y))
        return K


@dataclass(eq=False, repr=False)
class _KernelExpansion:
    """The functions f(x) = sum_i alpha_i K(centre_i, x), one for each column of alpha."""

    kernel: _KernelFunction
    centres: _Array
    alpha: _Array

    @cached_property
    def linear_weights(self) -> _Array:
        return self.centres.T @ self.alpha

    @cached_property
    def sparse_alpha(self) -> tuple[_Array, _Array, _Array]:
        """alpha in CSR form, since one-against-one classification leaves most of it zero."""
        rows, columns = np.nonzero(self.alpha)
        row_starts = rows.searchsorted(np.arange(len(self.alpha) + 1))
        return row_starts, columns.copy(), self.alpha[rows, columns]

    @cached_property
    def centre_blocks(self) -> _Array:
        return _pack_flat_blocks(self.centres)

    def __call__(self, X: _Array) -> _Array:
        kernel, centres, output_count = self.kernel, self.centres, self.alpha.shape[1]
        if kernel.definition == "linear":
            return X @ self.linear_weights
        if callable(kernel.definition) and len(centres):
            chunks = (X[rows] for rows in _split_rows(len(X), len(centres)))
            return np.vstack([kernel.compute_matrix(x, centres) @ self.alpha for x in chunks])
        if len(X) < _BLOCK_SIZE // 2:  # a block of X would be mostly padding
            K = np.empty((len(X), len(centres)))
            _fill_kernel_rows(kernel.formula, X, self.centre_blocks, _allocate_tile(), K)
            return K @ self.alpha
        alpha = self.sparse_alpha
        out = _allocate_aligned((math.ceil(len(X) / _BLOCK_SIZE), output_count, _BLOCK_SIZE))

        def fill_rows(rows: slice) -> None:
            blocks, out_blocks = _pack_flat_blocks(X[rows]), out[rows.start // _BLOCK_SIZE :]
            _add_expansion(kernel.formula, centres, alpha, blocks, _allocate_tile(), out_blocks)

        _run_in_chunks(fill_rows, len(X), _estimate_row_nanoseconds(centres) + 0.1 * len(alpha[1]))
        return out.transpose(1, 0, 2).reshape(output_count, -1)[:, : len(X)].T


def kernel_matrix(
    X: ArrayLike,
    Y: ArrayLike | None = None,
    kernel: Any = "rbf",
    gamma: float | None = None,
    degree: int = 3,
    coef0: float = 1.0,
) -> _Array:
    """Return the kernel between each row of X and each row of Y, shape (n, m).

    Parameters
    ----------
    X, Y : arrays of shape (n, d) and (m, d)
        Y defaults to X.
    kernel : {"linear", "poly", "rbf", "laplacian"} or callable
        In turn x.y, (gamma x.y + coef0)^degree, exp(-gamma |x - y|^2) and exp(-gamma |x - y|_1).
        A callable takes two arrays of rows and returns their kernel matrix.
    gamma, degree, coef0
        As above. `gamma` defaults to 1 / d.

    Examples
    --------
    >>> kernel_matrix([[0, 0], [1, 1]]).round(2)
    array([[1.  , 0.37],
           [0.37, 1.  ]])
    """
    table = _open_training_table(X)
    rows = table.read_floats(range(table.d))
    columns = rows if Y is None else _read_points(Y, table.d, table.names, "Y")
    _validate_count(len(rows) * len(columns), "the size of the kernel matrix", 0, _MAX_ELEMENTS)
    gamma = 1 / table.d if gamma is None else gamma
    return _KernelFunction(kernel, gamma, degree, coef0).compute_matrix(rows, columns)


# -- The recipe ------------------------------------------------------------------------------------


def _compute_moments(X: _Array, weights: _Array) -> tuple[Any, Any]:
    """Return the weighted mean and variance of each column."""
    fractions = _normalize(weights)
    mean = np.einsum("i,i...", fractions, X)
    centred = X - mean
    return mean, np.einsum("i,i...,i...", fractions, centred, centred)


def _fit_standardizer(X: _Array, weights: _Array) -> tuple[_Array, _Array]:
    """Return each column's mean and standard deviation. That of a constant column is inf."""
    low, high = X.min(0), X.max(0)
    magnitude = np.maximum(-low, high).clip(1e-300)  # so that no square overflows or underflows
    mean, variance = _compute_moments(X / magnitude, weights)
    is_constant = high - low <= 1e-15 * magnitude
    return magnitude * mean, np.where(is_constant, np.inf, magnitude * np.sqrt(variance))


def _read_targets(y: Any, row_count: int, classes: Iterable[Any] = ()) -> _Array:
    """Return one label or value per row. `classes` are the labels of a fitted classifier."""
    if y is None:
        raise ValueError("this machine requires y to be passed, but the target y is None")
    table = _open_table(y, "y")
    if table.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(f"X has {row_count} rows, but y has shape {table.shape}")
    targets = np.asarray(y).ravel()
    if table.cells is not None and table.cells.dtype != object:
        table.reject_cells(table.cells != table.cells, [0], "a missing value (NaN)")
        return targets
    cells = np.fromiter(table.read_cells(0), object)
    table.reject_cells(cells[:, None] == None, [0], "a missing value (NaN)")  # noqa: E711
    labels = dict.fromkeys(cells)
    if table.get_type(0)[0] not in _CATEGORICAL_TYPES:
        _validate_spelling(labels.keys() - classes, [*labels, *classes], "the labels of y")
    is_coerced = targets.dtype.kind == "U" and not all(isinstance(x, str) for x in labels)
    return cells if is_coerced else targets


class _Machine(_Estimator):
    """The recipe. A subclass encodes its targets and solves for alpha and b."""

    _state_kind = "machine"
    _projection: tuple[_Array, _Array] | None = None  # the axes and origin of KernelFisher
    kernel: Any
    gamma: float | str
    degree: int
    coef0: float
    standardize: bool
    _shift: _Array
    _scale: _Array
    _solve: Callable[..., _Pair]  # from (kernel, X, y, weights) to alpha (n, outputs) and b

    def _encode_targets(self, y: _Array, weights: _Array) -> _Array:
        return _read_floats(y, "y")

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Learn from the rows of X and their labels or values y, and return self.

        A row with a `sample_weight` of k counts as k copies of it. So weights that are far from 1
        on average also change the effect of `C` or `ridge`, as they do in scikit-learn.
        """
        table = _open_training_table(X)
        rows, targets = table.read_floats(range(table.d)), _read_targets(y, table.n)
        weights = _read_weights(sample_weight, table.n)
        indices = np.flatnonzero(weights > _MIN_RELATIVE_WEIGHT * weights.max())
        if len(indices) < table.n:
            rows, targets, weights = rows[indices], targets[indices], weights[indices]
        with self._roll_back_on_error():
            self._names, self.n_features_in_ = table.names, table.d
            support = self._fit_expansion(rows, self._encode_targets(targets, weights), weights)
            self.support_, self.support_vectors_ = indices[support], rows.take(support, 0)
            self.alpha_, self.intercept_, self._coef = self._expansion.alpha, self._bias, None
            if self.kernel == "linear":  # f is a hyperplane, which is reported in the units of X
                self._coef = self._expansion.linear_weights.T / self._scale
                self.intercept_ = self._bias - self._coef @ self._shift
        return self

    def _fit_expansion(self, X: _Array, y: _Array, weights: _Array) -> _Array:
        """Solve for f, and return the indices of its support vectors, sorted by y."""
        identity = np.zeros(X.shape[1]), np.ones(X.shape[1])
        self._shift, self._scale = _fit_standardizer(X, weights) if self.standardize else identity
        Z = (X - self._shift) / self._scale
        gamma = self._resolve_gamma(Z, weights) if isinstance(self.gamma, str) else self.gamma
        kernel = _KernelFunction(self.kernel, gamma, self.degree, self.coef0)
        if not callable(self.kernel) and not kernel.compute_diagonal(Z).max() < _LARGE_FLOAT:
            raise ValueError("the kernel overflows; standardize, or lower its degree or gamma")
        alpha, self._bias = self._solve(kernel, Z, y, weights)
        support = np.flatnonzero(alpha.any(1))
        support = support[np.argsort(y[support], kind="stable")]
        self._expansion = _KernelExpansion(kernel, Z.take(support, 0), alpha.take(support, 0))
        return support

    def _resolve_gamma(self, Z: _Array, weights: _Array) -> float:
        _validate_choice(self.gamma, "gamma, unless it is a number,", ["scale", "auto"])
        if self.gamma == "auto":
            return 1 / Z.shape[1]
        means, variances = _compute_moments(Z, weights)
        return 1 / (variances.sum() + len(means) * means.var() or 1.0)  # d var(all cells)

    @property
    def coef_(self) -> _Array:
        """With the linear kernel, f(x) = coef_ @ x + intercept_. Shape (outputs, columns)."""
        self._get_column_count()
        if self._coef is None:
            raise AttributeError('there is no coef_; fit the machine again with kernel="linear"')
        return self._coef

    def _map_outputs(self, X: ArrayLike, convert: Callable[[_Array], _Array]) -> _Array:
        """Return convert(f(x)) for the rows of X, computed in chunks."""
        Z = _read_points(X, self._get_column_count(), self._names) - self._shift
        Z /= self._scale
        chunks = _split_rows(len(Z), len(self._bias))  # 100 classes have 4,950 outputs per row
        return np.concatenate([convert(self._expansion(Z[rows]) + self._bias) for rows in chunks])


_ClassWeight = Mapping[Any, float] | str | None


def _is_continuous_target(values: _Array, counts: _Array) -> bool:
    """Return whether the distinct values of y, with these counts, are measurements."""
    if len(values) == 2 or not all(isinstance(value, float | np.floating) for value in values):
        return False
    if all(float(value).is_integer() for value in values):
        return len(values) > max(20, counts.sum() / 2)
    return bool(len(values) > 10 or counts.min() == 1)  # a few grades such as 1.5 may be labels


class _Classifier(_Machine):
    """A machine with one output per class, or a single output for two classes."""

    _estimator_type = "classifier"
    class_weight: _ClassWeight

    def _encode_targets(self, y: _Array, weights: _Array) -> _Array:
        try:
            classes, codes = np.unique(y, return_inverse=True)
        except TypeError:  # labels of mixed types cannot be sorted
            index = {label: k for k, label in enumerate(dict.fromkeys(y))}
            classes, codes = np.fromiter(index, object), np.array([index[label] for label in y])
        if len(classes) < 2:
            raise ValueError(f"y has only one class, {classes.tolist()[0]!r}; it needs two or more")
        if _is_continuous_target(classes, np.bincount(codes, weights.clip(1))):
            raise ValueError(
                f"y looks continuous, with {len(classes)} distinct values. Use SVR for "
                "regression or, if they are class labels, pass them as strings"
            )
        self.classes_ = classes
        return codes

    def _resolve_class_weight(self, totals: _Array) -> _Array:
        """Return each class's multiplier, given the total sample weight of each."""
        labels = self.classes_.tolist()
        if self.class_weight is None:
            return np.ones(len(labels))
        if isinstance(self.class_weight, str) or not hasattr(self.class_weight, "keys"):
            _validate_choice(self.class_weight, "class_weight, unless it is a dict,", ["balanced"])
            return totals.mean() / totals
        given = dict(self.class_weight)
        unknown = [label for label in given if label not in labels]
        if unknown and not all(label in given for label in labels):  # a fold may lack a class
            raise ValueError(f"class_weight names {unknown[0]!r}, but the classes are {labels}")
        weights = [_validate_positive(given.get(c, 1), f"class_weight[{c!r}]") for c in labels]
        return np.array(weights)

    def _apply_class_weight(self, y: _Array, weights: _Array) -> _Array:
        return weights * self._resolve_class_weight(np.bincount(y, weights))[y]

    def _to_scores(self, outputs: _Array) -> _Array:
        return outputs[:, 0] if len(self.classes_) == 2 else outputs

    def _to_labels(self, outputs: _Array) -> _Array:
        scores = self._to_scores(outputs)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(1)]

    def decision_function(self, X: ArrayLike) -> _Array:
        """Return a score per class, or for two classes one that is positive for the second."""
        return self._map_outputs(X, self._to_scores)

    def predict(self, X: ArrayLike) -> _Array:
        """Return the label of each row."""
        return self._map_outputs(X, self._to_labels)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the weighted accuracy."""
        predicted = self.predict(X)
        is_correct = predicted == _read_targets(y, len(predicted), self.classes_.tolist())
        return float(np.average(is_correct, weights=_read_weights(sample_weight, len(predicted))))


# -- Support vector machines -----------------------------------------------------------------------
#
#   minimise  a'Ka / 2 - y'a + eps |a|_1   over low <= a <= high with sum(a) = 0
#
# Classification has y = +-1, eps = 0 and 0 <= y a <= C. Regression has -C <= a <= C.
# A row's weight multiplies its C. With the residual r = y - Ka, increasing a_i gains r_i + up_i per
# unit, and decreasing it loses r_i + down_i. At the optimum no gain exceeds any loss, and b lies
# between them. The solver is sequential minimal optimisation (SMO) on working sets of rows.


class _SMOConfig(NamedTuple):
    """Tuned for time on the data of the machines benchmark."""

    min_set_size: int = 384  # rows in a working set, besides twice the free multipliers
    max_set_size: int = 2048
    max_single_set_size: int = 3000  # with a distance kernel, since few of its rows get computed
    min_eager_columns: int = 100  # from here, a full kernel matrix is faster than rows on demand
    violation_reduction: float = 0.1  # a set is solved to this fraction of the overall violation,
    tolerance_fraction: float = 0.9  # or of `tol`, so that round-off cannot leave it just above
    steps_per_row: int = 10  # SMO steps between two phases of Newton steps
    max_phases: int = 20  # per working set
    newton_flops: int = 30  # the budget of a Newton phase, per row of each SMO step,
    min_newton_flops: float = 1e7  # plus this
    max_sets: int = 2000  # besides two per row


_SMO = _SMOConfig()
_INDEX_MASK = 0xFFF  # the low bits of a sort key, which can hold the index of any row of a set
_MIN_SORT_KEY = -(2**63 - 1)


@_jit_inner
def _pack_sort_key(value: float, index: int) -> np.int64:
    """Return an integer that sorts like `value` and ends in `index`, so that argmax vectorises."""
    bits = np.float64(value).view(np.int64)
    ordered = bits ^ ((bits >> 63) & 0x7FFFFFFFFFFFFFFF)  # negative floats sort in reverse
    return (ordered & ~_INDEX_MASK) | index


class _KernelCache(NamedTuple):
    """The kernel matrix of a working set, whose rows are computed on first use."""

    rows: _Array  # in order of first use, so that the untouched pages take no memory
    diagonal: _Array
    slots: _Array  # each row's index in `rows`, or -1. The last element counts the slots in use
    formula: _KernelFormula
    X: _Array
    blocks: _Array
    tile: _Array


class _DualState(NamedTuple):
    """The solver's state, in the symbols above. A direction that a bound blocks is infinite."""

    a: _Array
    r: _Array
    up: _Array
    down: _Array
    low: _Array
    high: _Array

    @property
    def is_free(self) -> _Array:
        """Which multipliers are strictly inside their bounds, and not held at 0 by the tube."""
        return self.up == self.down


@_jit
def _set_multiplier(state: _DualState, i: int, value: float, eps: float) -> None:
    state.a[i] = value
    state.up[i] = -np.inf if value >= state.high[i] else eps if value < 0.0 else -eps
    state.down[i] = np.inf if value <= state.low[i] else -eps if value > 0.0 else eps


@_jit
def _compute_violation(state: _DualState) -> tuple[float, float]:
    """Return by how much the largest gain exceeds the smallest loss, and the estimate of b."""
    a, r, up, down, _, _ = state
    max_gain, min_loss = -np.inf, np.inf
    total = free_count = 0.0
    for i in range(len(a)):
        max_gain = max(max_gain, r[i] + up[i])
        min_loss = min(min_loss, r[i] + down[i])
        if up[i] == down[i] and a[i] != 0.0:  # the gain of a free multiplier equals b
            total += r[i] + up[i]
            free_count += 1.0
    return max_gain - min_loss, total / free_count if free_count else (max_gain + min_loss) / 2


@_jit_inner
def _compute_curvature(K_ii: float, K_jj: float, K_ij: float) -> float:
    """Return the objective's second derivative along a pair, bounded below by its round-off."""
    return max(abs(K_ii + K_jj - 2.0 * K_ij), 1e-15 * abs(K_ii) + 1e-100)


@_jit
def _run_smo(cache: _KernelCache, state: _DualState, eps: float, tol: float) -> bool:
    """Take SMO steps with second-order pair selection. Return whether they converged."""
    rows, diagonal, slots, formula, X, blocks, tile = cache
    a, r, up, down, low, high = state

    def get_row(i: int) -> _Array:
        if slots[i] < 0:
            slots[i] = slots[-1]
            slots[-1] += 1
            _fill_kernel_rows(formula, X[i : i + 1], blocks, tile, rows[slots[i] :])
        return rows[slots[i]]

    for _ in range(_SMO.steps_per_row * len(a)):
        key = _MIN_SORT_KEY
        for k in range(len(a)):
            key = max(key, _pack_sort_key(r[k] + up[k], k))
        i = key & _INDEX_MASK  # the multiplier that gains most by increasing
        K_i = get_row(i)

        gain, K_ii = r[i] + up[i], diagonal[i]
        key = _MIN_SORT_KEY
        violation_count = 0
        for k in range(len(a)):
            slope = gain - (r[k] + down[k])
            decrease = slope * abs(slope) / _compute_curvature(K_ii, diagonal[k], K_i[k])
            key = max(key, _pack_sort_key(decrease, k))
            violation_count += slope > tol
        j = key & _INDEX_MASK  # the partner with which the objective decreases most
        if violation_count == 0 or j == i:
            return True
        K_j = get_row(j)

        upper = 0.0 if a[i] < 0.0 else high[i]  # the slope changes at 0, so a step ends there
        lower = 0.0 if a[j] > 0.0 else low[j]
        step = (gain - (r[j] + down[j])) / _compute_curvature(K_ii, diagonal[j], K_i[j])
        step = min(step, upper - a[i], a[j] - lower)
        _set_multiplier(state, i, upper if step == upper - a[i] else a[i] + step, eps)
        _set_multiplier(state, j, lower if step == a[j] - lower else a[j] - step, eps)
        for k in range(len(a)):
            r[k] -= step * (K_i[k] - K_j[k])
    return False


def _run_newton(cache: _KernelCache, state: _DualState, eps: float) -> None:
    """Take Newton steps on the free multipliers, each truncated at the first bound that it meets.

    SMO alone converges slowly where K is ill-conditioned, as with unscaled columns or a large C.
    """
    flops = _SMO.steps_per_row * len(state.a) ** 2 * _SMO.newton_flops + _SMO.min_newton_flops
    free = np.flatnonzero(state.is_free & (cache.slots[:-1] >= 0))
    while len(free) > 2 and (flops := flops - len(free) ** 3 / 3) > 0:
        a, K = state.a[free], cache.rows[cache.slots[free]]
        hessian = K.take(free, 1)
        hessian.flat[:: len(free) + 1] *= 1 + 1e-11  # it is singular if the features are few
        try:
            factor = _factorize(hessian)
        except np.linalg.LinAlgError:  # the kernel is not positive definite
            return
        step = _solve_with_bias(factor, (state.r + state.up)[free, None])[0][:, 0]
        step -= step.mean()
        upper, lower = np.where(a < 0, 0, state.high[free]), np.where(a > 0, 0, state.low[free])
        bounds = np.where(step > 0, upper, lower)
        max_lengths = abs(bounds - a) / (abs(step) + 1e-100)
        length = min(max_lengths.min(), 1)
        updated = np.where(max_lengths <= length, bounds, (a + length * step).clip(lower, upper))
        for i, value in zip(free.tolist(), updated.tolist(), strict=True):
            _set_multiplier(state, i, value, eps)
        state.r[:] -= (updated - a) @ K
        if length == 1:
            return
        free = free[state.is_free[free] & (max_lengths > length)]


def _select_working_set(state: _DualState, previous: _Array, size: int) -> _Array:
    """Return the rows that violate optimality most, and up to half from `previous`, free first."""
    retained = previous[np.argsort(~state.is_free[previous], kind="stable")][: size // 2]
    side_count = (size - len(retained)) // 2
    increasing = np.argpartition(-(state.r + state.up), side_count)[:side_count]
    decreasing = np.argpartition(state.r + state.down, side_count)[:side_count]
    rows = np.concatenate([increasing, decreasing, retained])
    return rows[np.sort(np.unique(rows, return_index=True)[1])]


def _solve_working_set(
    kernel: _KernelFunction, X: _Array, state: _DualState, eps: float, tol: float
) -> None:
    if callable(kernel.definition) or X.shape[1] >= _SMO.min_eager_columns:
        rows, slots = kernel.compute_matrix(X, X), np.arange(len(X) + 1)
        diagonal = rows.diagonal().copy()
    else:
        rows, slots = np.empty((len(X), len(X))), np.append(np.full(len(X), -1), 0)
        diagonal = kernel.compute_diagonal(X)
    blocks, tile = _pack_flat_blocks(X), np.empty(_BLOCK_SIZE)
    cache = _KernelCache(rows, diagonal, slots, kernel.formula, X, blocks, tile)
    for _ in range(_SMO.max_phases):
        _raise_if_cancelled()
        if _run_smo(cache, state, eps, tol):
            return
        _run_newton(cache, state, eps)


def _solve_machine_dual(
    kernel: _KernelFunction, X: _Array, y: _Array, bounds: _Pair, eps: float, tol: float
) -> tuple[_Array, float]:
    """Return a and b. Only the kernel matrix of one working set is in memory at a time."""
    n, (low, high) = len(y), bounds
    up, down = np.where(high > 0, -eps, -np.inf), np.where(low < 0, eps, np.inf)
    state = _DualState(np.zeros(n), y.copy(), up, down, low, high)
    rows, min_tol = np.zeros(0, np.intp), _SMO.tolerance_fraction * tol
    for _ in range(_SMO.max_sets + 2 * n):
        violation, b = _compute_violation(state)
        if violation <= tol:
            break
        size = min(_SMO.min_set_size + 2 * int(np.count_nonzero(state.is_free)), _SMO.max_set_size)
        if n <= (_SMO.max_single_set_size if kernel.formula.metric else size):
            _solve_working_set(kernel, X, state, eps, min_tol)
            continue
        rows = _select_working_set(state, rows, size)
        subset = _DualState._make(field[rows] for field in state)
        subset_tol = max(min_tol, _SMO.violation_reduction * violation)
        _solve_working_set(kernel, X[rows], subset, eps, subset_tol)
        change = subset.a - state.a[rows]
        changed = change != 0
        state.r[:] -= _KernelExpansion(kernel, X[rows[changed]], change[changed, None])(X)[:, 0]
        for variable, solved in zip(state, subset, strict=True):
            variable[rows] = solved
    else:
        _warn("the SVM did not converge; try a smaller C")
    return state.a, b


@dataclass(eq=False, repr=False)
class SVC(_Classifier):
    """Support vector classifier: the maximum margin, with a cost for each violation of it.

    More than two classes are decided by one-against-one voting, and `decision_function` returns
    the votes. Kernel rows are computed on demand, so memory is linear in the number of rows.

    Parameters
    ----------
    C : float
        The cost of a margin violation.
    kernel, gamma, degree, coef0
        As in `kernel_matrix`. `gamma="scale"` is 1 / (columns * variance), and "auto" 1 / columns.
    standardize : bool
        Whether to give each column mean 0 and variance 1 first.
    tol : float
        The largest violation of the optimality conditions that is accepted.
    class_weight : dict of label to weight, or "balanced", optional
        Multiplies the weights of each class's rows. "balanced" gives every class the same total.

    Attributes
    ----------
    classes_ : ndarray
        The labels, in the order of `decision_function`.
    support_, support_vectors_ : ndarray
        The indices i and the rows x_i in f(x) = sum_i alpha_i K(x_i, x) + b, before standardising.
    alpha_, intercept_ : ndarray
        alpha and b. There is an f for each pair of classes (0, 1), (0, 2) and so on, which is
        positive for the second.
    coef_ : ndarray
        With the linear kernel only: f(x) = coef_ @ x + intercept_, in the units of X.

    Examples
    --------
    >>> SVC().fit([[0, 0], [1, 1], [0, 1], [1, 0]], ["a", "a", "b", "b"]).predict([0.9, 0.1])
    array(['b'], dtype='<U1')
    """

    C: float = 1.0
    kernel: Any = "rbf"
    gamma: float | str = "scale"
    degree: int = 3
    coef0: float = 1.0
    standardize: bool = True
    tol: float = 1e-3
    class_weight: _ClassWeight = None

    def _solve(self, kernel: _KernelFunction, X: _Array, y: _Array, weights: _Array) -> _Pair:
        C = _validate_positive(self.C, "C") * self._apply_class_weight(y, weights)
        tol, class_count = _validate_positive(self.tol, "tol"), len(self.classes_)
        pair_count = math.comb(class_count, 2)
        _validate_count(len(X) * pair_count, "rows times pairs of classes", 1, _MAX_ELEMENTS)
        pairs = list(combinations([np.flatnonzero(y == c) for c in range(class_count)], 2))
        alpha = np.zeros((len(X), pair_count))

        def solve_pair(k: int) -> float:
            rows = np.concatenate(pairs[k])
            signs = np.where(np.arange(len(rows)) < len(pairs[k][0]), -1.0, 1.0)
            limits = signs * C[rows]
            bounds = np.minimum(limits, 0), np.maximum(limits, 0)
            alpha[rows, k], b = _solve_machine_dual(kernel, X[rows], signs, bounds, 0.0, tol)
            return b

        pair_nanoseconds = len(X) * _estimate_row_nanoseconds(X) * (2 / class_count) ** 2
        threaded = not callable(self.kernel) and 2 * pair_nanoseconds > _MIN_THREADED_NANOSECONDS
        return alpha, np.array(_map_threads(solve_pair, range(pair_count), threaded))

    def _to_scores(self, outputs: _Array) -> _Array:
        """Return each class's pairwise wins, plus less than a third of a vote for its margins."""
        if (class_count := len(self.classes_)) == 2:
            return outputs[:, 0]
        wins, margins = np.zeros((2, class_count, len(outputs)))
        for c, pairs in enumerate(np.split(outputs.T, np.arange(class_count - 1, 1, -1).cumsum())):
            wins[c] += (pairs <= 0).sum(0)  # `pairs` has class c against each later class
            wins[c + 1 :] += pairs > 0
            margins[c] -= pairs.sum(0)
            margins[c + 1 :] += pairs
        return (wins + margins / (3 + 3 * abs(margins))).T


class _SVRConfig(NamedTuple):
    """The default C and epsilon come from the scale of y, without its outliers."""

    epsilon_quantile: float = 0.5  # of |y - median|. Too wide a tube would lose the signal,
    cost_quantile: float = 0.9  # and so would too low a cost, as with a tall, narrow peak
    outlier_multiple: float = 6.0  # of that quantile: at least 4 deviations of a normal
    epsilon: float = 0.1  # in standard deviations
    min_scale_ratio: float = 1e-3  # of the tube's scale to the cost's


_SVR = _SVRConfig()


def _estimate_trimmed_std(deviations: _Array, weights: _Array, q: float) -> float:
    """Return the std of deviations from the median, without those far beyond their quantile q."""
    if not (nonzero := deviations != 0).any():
        return 1.0
    n = weights[nonzero].clip(1).sum()
    q *= (n - 1) / n  # so that it is never the largest of a few
    limit = _SVR.outlier_multiple * _compute_quantile(abs(deviations[nonzero]), weights[nonzero], q)
    inliers = abs(deviations) <= limit
    _, variance = _compute_moments(deviations[inliers] / limit, weights[inliers])
    return float(limit * math.sqrt(variance) if np.ptp(deviations[inliers]) else limit)


@dataclass(eq=False, repr=False)
class SVR(_Machine):
    """Support vector regression: the flattest function that keeps most rows in a tube.

    Parameters
    ----------
    C, epsilon : float, optional
        The cost of leaving the tube, and its half-width, in the units of y. They default to 1 and
        0.1 standard deviations of y without its outliers, so that its units do not matter.
    kernel, gamma, degree, coef0, standardize, tol
        As in `SVC`, whose attributes it also has.

    Examples
    --------
    >>> x = np.linspace(0, 6, 100)
    >>> SVR(C=100, epsilon=0.01).fit(x, np.sin(x)).predict([1.57]).round(1)
    array([1.])
    """

    _estimator_type = "regressor"

    C: float | None = None
    epsilon: float | None = None
    kernel: Any = "rbf"
    gamma: float | str = "scale"
    degree: int = 3
    coef0: float = 1.0
    standardize: bool = True
    tol: float = 1e-3

    def _solve(self, kernel: _KernelFunction, X: _Array, y: _Array, weights: _Array) -> _Pair:
        median = _compute_quantile(y, weights, 0.5)
        y = y - median
        default_C = _estimate_trimmed_std(y, weights, _SVR.cost_quantile)
        scale = _estimate_trimmed_std(y, weights, _SVR.epsilon_quantile)
        scale = max(scale, _SVR.min_scale_ratio * default_C)
        C = (default_C if self.C is None else _validate_positive(self.C, "C")) / scale
        eps = _SVR.epsilon * scale if self.epsilon is None else self.epsilon
        eps = _validate_positive(eps, "epsilon", allow_zero=True) / scale
        tol = _validate_positive(self.tol, "tol") * min(1, C)
        a, b = _solve_machine_dual(kernel, X, y / scale, (-C * weights, C * weights), eps, tol)
        return scale * a[:, None], np.array([median + scale * b])

    def predict(self, X: ArrayLike) -> _Array:
        """Return f(x) for each row."""
        return self._map_outputs(X, np.ravel)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the coefficient of determination, R^2."""
        predicted = self.predict(X)
        actual = _read_floats(_read_targets(y, len(predicted)), "y")
        weights = _read_weights(sample_weight, len(predicted))
        error = np.average((actual - predicted) ** 2, weights=weights)
        _, variance = _compute_moments(actual, weights)
        return float(1 - error / variance if np.ptp(actual[weights > 0]) else error == 0)


# -- Machines on the full kernel matrix ------------------------------------------------------------

_MAX_MATRIX_ROWS = 15_000  # 1.8 GB
_MAX_PRIMAL_CONDITION = 1e11  # past this, a linear fit's slopes would lose their digits in alpha
_MAX_COPIED_ROWS = 500  # for `_factorize`


def _factorize(K: _Array) -> _Array:
    """Return the upper Cholesky factor of K, in Fortran order. A large K is overwritten."""
    if len(K) <= _MAX_COPIED_ROWS:  # scipy's BLAS threads would stall for 8 ms behind numpy's
        return np.linalg.cholesky(K).T
    factor, status = lapack.dpotrf(K.T, overwrite_a=1)
    if status:
        raise np.linalg.LinAlgError("Matrix is not positive definite")
    return factor


def _solve_with_bias(factor: _Array, Y: _Array) -> _Pair:
    """Solve K alpha + b = Y with sum(alpha) = 0, given the upper Cholesky factor of K."""
    solution, _ = lapack.dpotrs(factor, np.column_stack([np.ones(len(Y)), Y]))
    sums = solution.sum(0)
    b = sums[1:] / sums[0]
    return solution[:, 1:] - b * solution[:, :1], b


def _compute_gram_matrix(kernel: _KernelFunction, X: _Array) -> _Array:
    if len(X) > _MAX_MATRIX_ROWS:
        raise ValueError(
            f"X has {len(X):,} rows, past the limit of {_MAX_MATRIX_ROWS:,} for a machine that "
            "holds the full kernel matrix; use SVC"
        )
    return kernel.compute_matrix(X, X)


class _RidgeFit(NamedTuple):
    """Regularised least squares. The residual of row i is alpha[i] * ridge / weights[i]."""

    alpha: _Array
    b: _Array
    compute_leverages: Callable[[], _Array]  # it overwrites the factor, so call it only once


def _fit_ridge(
    kernel: _KernelFunction, X: _Array, Y: _Array, weights: _Array, ridge: float
) -> _RidgeFit:
    ridge = _validate_positive(ridge, "ridge")
    is_tall = kernel.definition == "linear" and X.shape[1] < len(X)
    if is_tall and weights @ np.vecdot(X, X) < _MAX_PRIMAL_CONDITION * ridge:
        return _fit_primal_ridge(X, Y, weights, ridge)
    K = _compute_gram_matrix(kernel, X)
    K.flat[:: len(K) + 1] += ridge / weights
    try:
        factor = _factorize(K)
    except np.linalg.LinAlgError:
        message = f"the kernel matrix is not positive definite; increase ridge from {ridge}"
        raise np.linalg.LinAlgError(message) from None

    def compute_leverages() -> _Array:
        row_sums, _ = lapack.dpotrs(factor, np.ones(len(factor)))  # of inverse(K)
        inverse, _ = lapack.dtrtri(factor, overwrite_c=1)
        diagonal = np.einsum("ij,ij->i", inverse, inverse) - row_sums**2 / row_sums.sum()
        return 1 - ridge / weights * diagonal

    return _RidgeFit(*_solve_with_bias(factor, Y), compute_leverages)


def _fit_primal_ridge(X: _Array, Y: _Array, weights: _Array, ridge: float) -> _RidgeFit:
    """Solve the linear kernel's problem from a d x d system, in place of an n x n one."""
    fractions = _normalize(weights)
    X_mean, Y_mean = fractions @ X, fractions @ Y
    centred = X - X_mean
    weighted = centred.T * weights
    gains = np.linalg.inv(weighted @ centred + ridge * np.eye(X.shape[1])) @ weighted
    slopes = gains @ (Y - Y_mean)
    alpha = (Y - Y_mean - centred @ slopes) * (weights / ridge)[:, None]
    # The slopes are later computed as X' alpha, which amplifies round-off: refine alpha once.
    alpha += gains.T @ (slopes - centred.T @ alpha)
    alpha -= np.outer(fractions, alpha.sum(0))
    b = Y_mean - X_mean @ slopes
    return _RidgeFit(alpha, b, lambda: fractions + np.vecdot(centred, gains.T))


class _GramClassifier(_Classifier):
    """A classifier that learns all its classes at once, from the full kernel matrix."""

    _solve_all: Callable[..., _Pair]  # like `_solve`, with one-hot labels and an output per class

    def _solve(self, kernel: _KernelFunction, X: _Array, y: _Array, weights: _Array) -> _Pair:
        _validate_count(len(X) * len(self.classes_), "rows times classes", 1, _MAX_ELEMENTS)
        Y = np.eye(len(self.classes_))[y]
        alpha, b = self._solve_all(kernel, X, Y, self._apply_class_weight(y, weights))
        return (np.diff(alpha), np.diff(b)) if len(b) == 2 else (alpha, b)


@dataclass(eq=False, repr=False)
class _RidgeClassifier(_GramClassifier):
    ridge: float = 0.3
    kernel: Any = "rbf"
    gamma: float | str = "scale"
    degree: int = 3
    coef0: float = 1.0
    standardize: bool = True
    class_weight: _ClassWeight = None


class KernelMSE(_RidgeClassifier):
    """Minimum squared error classifier: a least-squares fit to targets of +1 and -1.

    It holds the full kernel matrix, and refuses more than 15,000 rows. The linear kernel on
    standardised columns needs no such matrix, and has no such limit.

    Parameters
    ----------
    ridge : float
        The weight of |w|^2 in feature space, against the summed squared errors.
    kernel, gamma, degree, coef0, standardize, class_weight
        As in `SVC`. It has the same attributes, with an f for each class if there are over two.

    Examples
    --------
    >>> KernelMSE().fit([0, 1, 5, 6, 10, 11], [1, 1, 2, 2, 3, 3]).predict([0.5, 5.5, 12])
    array([1, 2, 3])
    """

    def _solve_all(self, kernel: _KernelFunction, X: _Array, Y: _Array, weights: _Array) -> _Pair:
        # The outputs of two classes are subtracted, which turns targets of 0 and 1 into +-1.
        return _fit_ridge(kernel, X, Y if Y.shape[1] == 2 else 2 * Y - 1, weights, self.ridge)[:2]


def _fit_discriminant(
    kernel: _KernelFunction, X: _Array, Y: _Array, weights: _Array, ridge: float
) -> tuple[_RidgeFit, _Array, _Array, _Array]:
    """Solve Fisher's problem by least squares. Return the fit, its targets, W and G.

    Output c of the fit is the projection on inverse(total scatter) (mean of class c - mean).
    outputs @ W has the within-class covariance in place of the total scatter (Woodbury's identity),
    and G holds those products at the class means.
    """
    n, counts = weights.sum(), weights @ Y
    targets = Y / counts - 1 / n
    fit = _fit_ridge(kernel, X, targets, weights, ridge)
    mean_outputs = targets.T @ (weights[:, None] * targets - ridge * fit.alpha)
    W = n * np.linalg.inv(np.eye(len(counts)) - counts[:, None] * mean_outputs)
    return fit, targets, W, mean_outputs @ W


class KernelFisher(_RidgeClassifier):
    """Fisher's discriminant: the directions that maximise between-class over within-class scatter.

    Its parameters and limit are those of `KernelMSE`, with `ridge` added to the scatter.
    Fisher's criterion sets no threshold, so it takes the Bayes threshold for the class sizes.

    Examples
    --------
    >>> model = KernelFisher(kernel="linear").fit([0, 1, 5, 6], ["low", "low", "up", "up"])
    >>> model.predict(4), model.transform([2, 4]).round(1).tolist()
    (array(['up'], dtype='<U3'), [[-1.2], [1.2]])
    """

    def _solve_all(self, kernel: _KernelFunction, X: _Array, Y: _Array, weights: _Array) -> _Pair:
        fit, _, W, G = _fit_discriminant(kernel, X, Y, weights, self.ridge)
        priors = _normalize(weights) @ Y
        thresholds = 0.5 * G.diagonal() - np.log(priors)

        roots = np.sqrt(priors)[:, None]  # the axes are eigenvectors of the between-class scatter
        eigenvalues, eigenvectors = np.linalg.eigh(roots * G * roots.T)
        rank = max(np.count_nonzero(eigenvalues[1:] > 1e-7 * eigenvalues[-1]), 1)
        axes = (roots * eigenvectors / np.sqrt(eigenvalues.clip(1e-12)))[:, ::-1][:, :rank]
        axes = np.where(axes[-1] < 0, -axes, axes)
        # Two classes have one output, the second's minus the first's, and opposite rows in `axes`.
        self._projection = axes[1:] if len(axes) == 2 else axes, -thresholds @ axes
        return fit.alpha @ W, fit.b @ W - thresholds

    def _get_projection(self) -> _Pair:
        self._get_column_count()
        if self._projection is None:
            raise ValueError("this KernelFisher was stored without its directions; fit it again")
        return self._projection

    def transform(self, X: Any) -> Any:
        """Return each row's coordinates along Fisher's directions, the most discriminant first.

        There is one fewer than the classes, unless the kernel has too few features. The origin is
        the data's mean, and the unit is the standard deviation within classes, `ridge` included.
        """
        axes, origin = self._get_projection()
        coordinates = self._map_outputs(X, lambda outputs: outputs @ axes - origin)
        sklearn = sys.modules.get("sklearn")
        default = sklearn.get_config()["transform_output"] if sklearn else "default"
        if (container := self._sklearn_settings.get("transform", default)) == "default":
            return coordinates
        library, names = import_module(container), self.get_feature_names_out().tolist()
        if container == "polars":
            return library.DataFrame(coordinates, schema=names, orient="row")
        has_index = hasattr(X, "iloc") and len(X) == len(coordinates)
        return library.DataFrame(coordinates, X.index if has_index else None, names)

    def get_feature_names_out(self, input_features: Any = None) -> _Array:
        """Return a name for each column of `transform`."""
        return np.array([f"kernelfisher{k}" for k in range(len(self._get_projection()[1]))], object)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Make `transform` return a "pandas" or "polars" table, or with "default" an array."""
        if transform is None:
            return self
        _validate_choice(transform, "transform", ("default", "pandas", "polars"))
        return self._update_sklearn_settings(transform=transform)

    def fit_transform(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Any:
        """Fit, and return `transform(X)`."""
        return self.fit(X, y, sample_weight).transform(X)


def _fit_platt_scaling(scores: _Array, Y: _Array, weights: _Array) -> tuple[float, float, _Array]:
    """Minimise the log-loss of softmax(slope * scores + offsets). Return it, slope and offsets.

    Each class gets one pseudo-observation that is split among all, so that the slope is finite.
    """
    class_count = Y.shape[1]
    counts = (Y @ (weights.clip(1) @ Y))[:, None]  # the size of each row's class
    fractions = _normalize(weights)[:, None]
    targets = fractions * (Y * counts + 1 / class_count) / (counts + 1)
    scores = scores - scores.mean(1, keepdims=True)
    scale = math.sqrt(np.sum(fractions * scores**2) / class_count) or 1.0
    scores /= scale

    def compute_loss(theta: _Array) -> float:
        return -np.sum(targets * np.log(softmax(theta[0] * scores + theta[1:], 1) + 1e-300))

    theta = np.append(0.0, np.log(targets.sum(0)))  # the slope, then the offsets
    for _ in range(100):  # Newton's method
        p = softmax(theta[0] * scores + theta[1:], 1)
        expected = fractions * p
        centred = scores - np.vecdot(p, scores)[:, None]
        gradient = np.append(np.sum((expected - targets) * scores), (expected - targets).sum(0))
        hessian = np.empty((class_count + 1, class_count + 1))
        hessian[0, 0] = np.sum(expected * centred**2)
        hessian[0, 1:] = hessian[1:, 0] = (expected * centred).sum(0)
        hessian[1:, 1:] = np.diag(expected.sum(0)) - expected.T @ p + 1  # 1 fixes the offsets' mean
        step = np.linalg.solve(hessian + 1e-9 * np.eye(class_count + 1), gradient)
        if step @ gradient < 1e-10:
            break
        loss = compute_loss(theta)
        while compute_loss(theta - step) > loss:
            step /= 2
        theta -= step
    if theta[0] <= 0:  # the scores do not predict held-out labels
        theta = np.append(1e-6, np.log((fractions * Y).sum(0)))
    return compute_loss(theta), theta[0] / scale, theta[1:]


@dataclass(eq=False, repr=False)
class KernelBayes(_GramClassifier):
    """Bayes' rule for Gaussian classes with one shared covariance in feature space.

    It has Fisher's directions, a threshold set by the priors, and log-probabilities as outputs.
    Their scale and offsets are calibrated on leave-one-out outputs. With three or more classes,
    those also decide between Fisher's directions and the lower-variance ones of `KernelMSE`.

    Parameters
    ----------
    priors : array, optional
        The probability of each class, in sorted order. The default is their frequencies in y.
    ridge, kernel, gamma, degree, coef0, standardize
        As in `KernelMSE`, whose limit and attributes it also has.
    class_weight : dict of label to weight, or "balanced", optional
        Multiplies the priors. "balanced" makes them equal.

    Examples
    --------
    >>> model = KernelBayes(priors=[0.9, 0.1]).fit([0, 2, 4, 6], [0, 0, 1, 1])
    >>> model.predict_proba(3).round(2)
    array([[0.9, 0.1]])
    """

    priors: ArrayLike | None = None
    ridge: float = 0.3
    kernel: Any = "rbf"
    gamma: float | str = "scale"
    degree: int = 3
    coef0: float = 1.0
    standardize: bool = True
    class_weight: _ClassWeight = None

    def _apply_class_weight(self, y: _Array, weights: _Array) -> _Array:
        return weights  # class weights go into the priors, and not into the class densities

    def _solve_all(self, kernel: _KernelFunction, X: _Array, Y: _Array, weights: _Array) -> _Pair:
        frequencies = _normalize(weights) @ Y
        priors = frequencies if self.priors is None else _read_floats(self.priors, "priors")
        if priors.shape != frequencies.shape or priors.min() < 0 or priors.max() == 0:
            raise ValueError(f"priors must be {Y.shape[1]} probabilities, not {self.priors!r}")
        priors = _normalize(priors * self._resolve_class_weight(priors + 1e-300))

        fit, targets, W, _ = _fit_discriminant(kernel, X, Y, weights, self.ridge)
        leverages = fit.compute_leverages() / weights.clip(1)  # of one copy of a weighted row
        held_out = targets - fit.alpha * (self.ridge / weights / (1 - leverages))[:, None]
        candidates = [W] if len(priors) == 2 else [W, np.diag(frequencies)]
        calibrations = [_fit_platt_scaling(held_out @ M, Y, weights) for M in candidates]
        best = np.argmin([loss for loss, _, _ in calibrations])
        _, slope, offsets = calibrations[best]
        M = slope * candidates[best]
        return fit.alpha @ M, fit.b @ M + offsets + np.log(priors / frequencies + 1e-300)

    def predict_proba(self, X: ArrayLike) -> _Array:
        """Return each class's posterior probability, shape (n, classes)."""
        scores = self.decision_function(X)
        return softmax(np.column_stack([0 * scores, scores]) if scores.ndim == 1 else scores, 1)


class _PerceptronConfig(NamedTuple):
    """Tuned on the data of the machines benchmark."""

    bias_feature: float = 0.25  # the square of the constant feature, over the mean of K(x, x)
    margin: float = 30.0  # over the mean of K(x, x)
    max_updates: float = 40.0  # of a row of weight 1, while it seeks that margin
    max_separable_error: float = 0.05  # below this training error, it tries to separate the classes
    max_epochs: int = 2000


_PERCEPTRON = _PerceptronConfig()


@_jit
def _run_perceptron_epoch(state: Any, order: _Array, margin: float, max_updates: float) -> int:
    """Update on each row whose class does not lead by `margin`, and return how many there were.

    alpha and the outputs f have a row per class. A weighted row gets the updates of its copies.
    """
    K, y, weights, alpha, f = state
    update_count = 0
    for i in order:
        runner_up = 1 if y[i] == 0 else 0
        for c in range(len(f)):
            if c != y[i] and f[c, i] > f[runner_up, i]:
                runner_up = c
        deficit = margin - (f[y[i], i] - f[runner_up, i])
        if deficit >= 0.0 and round(alpha[y[i], i] / weights[i]) < max_updates:
            update_count += 1
            step = min(weights[i], 1.0 + deficit // (2.0 * abs(K[i, i])))
            for c, change in ((y[i], step), (runner_up, -step)):
                alpha[c, i] += change
                for j in range(len(y)):
                    f[c, j] += change * K[i, j]
    return update_count


@dataclass(eq=False, repr=False)
class KernelPerceptron(_GramClassifier):
    """Rosenblatt's perceptron in feature space: each misclassified row is added to the weights.

    First it seeks a margin, with at most 40 updates per row, so that noise cannot dominate.
    If few errors remain, it tries to separate the classes, and keeps the result if it succeeds.
    Its parameters are those of `KernelMSE` without `ridge`. It refuses more than 15,000 rows.

    Examples
    --------
    >>> xor = [[0, 0], [1, 1], [0, 1], [1, 0]], [0, 0, 1, 1]
    >>> KernelPerceptron().fit(*xor).score(*xor)
    1.0
    """

    kernel: Any = "rbf"
    gamma: float | str = "scale"
    degree: int = 3
    coef0: float = 1.0
    standardize: bool = True
    class_weight: _ClassWeight = None

    def _solve_all(self, kernel: _KernelFunction, X: _Array, Y: _Array, weights: _Array) -> _Pair:
        # The result depends on the row order, so the rows are sorted and their duplicates merged.
        table = np.column_stack([X, Y.argmax(1)])
        order = np.lexsort(table.T)
        starts = _find_run_starts(table[order])
        rows, weights = order[starts], np.add.reduceat(weights[order], starts)

        K = _compute_gram_matrix(kernel, X[rows])
        y, fractions = Y[rows].argmax(1), _normalize(weights)
        scale = abs(float(fractions @ K.diagonal())) or 1.0
        bias_feature, margin = _PERCEPTRON.bias_feature * scale, _PERCEPTRON.margin * scale
        K += bias_feature
        coefficients, f = np.zeros((2, Y.shape[1], len(rows)))
        state, rng = (K, y, weights, coefficients, f), np.random.default_rng(0)

        def run_until_converged(margin: float, max_updates: float) -> bool:
            orders = (rng.permutation(len(y)) for _ in range(_PERCEPTRON.max_epochs))
            return any(not _run_perceptron_epoch(state, o, margin, max_updates) for o in orders)

        run_until_converged(margin, _PERCEPTRON.max_updates)
        alpha = np.zeros(Y.shape)
        alpha[rows] = coefficients.T / margin
        error = fractions @ (f.argmax(0) != y)
        if error < _PERCEPTRON.max_separable_error and run_until_converged(0.0, np.inf):
            alpha[rows] = coefficients.T / margin
        return alpha, bias_feature * alpha.sum(0)


# ==================================================================================================
# 7 Problems, comparison and the study
# ==================================================================================================
# -- Test problems ---------------------------------------------------------------------------------


def _compute_rosenbrock(x: _Array) -> _Array:
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum(0)


def _compute_ackley(x: _Array) -> _Array:
    distance, cosines = np.sqrt((x * x).mean(0)), np.cos(2 * np.pi * x).mean(0)
    return -20 * np.expm1(-0.2 * distance) - math.e * np.expm1(cosines - 1)


def _compute_griewank(x: _Array) -> _Array:
    return 1 + (x * x).sum(0) / 4000 - np.cos(x.T / np.sqrt(np.arange(1, len(x) + 1))).prod(-1)


def _compute_schwefel(x: _Array) -> _Array:
    inner = x.clip(-500, 500)  # the formula has lower minima outside, which a shift would expose
    return (418.9828872724338 - inner * np.sin(np.sqrt(abs(inner))) + abs(x - inner)).sum(0)


def _compute_schaffer_f6(x: _Array) -> _Array:
    square = (x * x).sum(0)
    return 0.5 + (np.sin(np.sqrt(square)) ** 2 - 0.5) / (1 + 0.001 * square) ** 2


def _compute_himmelblau(point: _Array) -> _Array:
    x, y = point
    return (x**2 + y - 11) ** 2 + (x + y**2 - 7) ** 2


def _compute_six_hump_camel(point: _Array) -> _Array:
    x, y = point
    return (4 - 2.1 * x**2 + x**4 / 3) * x**2 + x * y + (4 * y**2 - 4) * y**2


class _Formula(NamedTuple):
    evaluate: Callable[[_Array], _Array]  # of an array with the variables along its first axis
    radius: Any  # the box is [-radius, radius]
    optimum: Any = 0.0
    minimum: float = 0.0
    dims: tuple[int, float] = 1, math.inf


_FORMULAS = {
    "sphere": _Formula(lambda x: (x * x).sum(0), 5.12),
    "rosenbrock": _Formula(_compute_rosenbrock, 2.048, 1.0, dims=(2, math.inf)),
    "rastrigin": _Formula(lambda x: (x * x + 20 * np.sin(np.pi * x) ** 2).sum(0), 5.12),
    "ackley": _Formula(_compute_ackley, 32.768),
    "griewank": _Formula(_compute_griewank, 600.0),
    "schwefel": _Formula(_compute_schwefel, 500.0, 420.968746359982),
    "schaffer_f6": _Formula(_compute_schaffer_f6, 100.0),
    "himmelblau": _Formula(_compute_himmelblau, 5.0, optimum=(3, 2), dims=(2, 2)),
    "six_hump_camel": _Formula(
        _compute_six_hump_camel,
        radius=(3, 2),
        optimum=(0.08984201310032, -0.71265640302074),
        minimum=-1.031628453489877,
        dims=(2, 2),
    ),
}


_MIN_SHIFT, _MAX_SHIFT = 0.1, 0.4  # as fractions of the radius
_MAX_OPTIMUM = 0.9  # a shift that would move the optimum past this fraction is reversed


class Problem(_Serializable):
    """A function to minimise, as `problem` returns it. Call it with one point or rows of them.

    Attributes
    ----------
    name, dim, bounds
        Its name in tables and plots, its number of variables, and a (low, high) pair for each.
    minimum : float or None
        Its lowest value, if that is known.
    integrality : array of bool, or None
        Which variables are integers, if any is.
    func, vectorized
        A custom function, and whether it takes rows. `func` is None for a standard one.
    optimum, shift, rotation : array or None
        For a standard function: its minimiser, that point's offset from the textbook one, and any
        orthogonal matrix that rotates the function about it.

    Examples
    --------
    >>> f = problem("rastrigin", 10, seed=1, rotate=True)
    >>> print(isinstance(f, Problem), f(f.optimum), f.rotation.shape)
    True 0.0 (10, 10)
    """

    _state_kind = "problem"
    func: Any = None
    vectorized = False
    integrality: Any = None
    optimum: Any = None
    shift: Any = None
    rotation: Any = None

    def __init__(self, name: str, bounds: Any, minimum: float | None) -> None:
        self.name, self.dim, self.bounds, self.minimum = name, len(bounds), bounds, minimum

    def __repr__(self) -> str:
        return f"problem({self.name!r}, dim={self.dim})"

    def __call__(self, x: ArrayLike) -> Any:
        x = np.atleast_1d(x)
        if x.shape[-1] != self.dim:
            raise ValueError(f"{self!r} takes points of {self.dim} variables, not shape {x.shape}")
        if self.func is not None:
            values = self._function(np.ascontiguousarray(x.reshape(-1, self.dim), float))
            return values[0] if x.ndim == 1 else values.reshape(x.shape[:-1])
        formula = _FORMULAS[self.name]
        if self.rotation is None:
            z = x - self.shift
        else:
            z = (x - self.optimum) @ self.rotation.T + formula.optimum
        return formula.evaluate(z.T).T

    @cached_property
    def _function(self) -> _UserFunction:
        return _UserFunction(self.func, self.vectorized)

    def _instantiate(self, seed: int) -> Problem:
        """Return the problem for one run of a comparison: an unshifted standard one is redrawn."""
        if self.func is not None or self.shift.any():
            return self
        rng = np.random.default_rng([seed, 1])
        return _create_standard_problem(self.name, self.dim, rng, self.rotation is not None)


def _create_standard_problem(name: str, dim: int, seed: _Seed, rotate: bool) -> Problem:
    formula, rng = _FORMULAS[name], np.random.default_rng(0 if seed is None else seed)
    radius = np.full(dim, formula.radius, float)
    task = Problem(name, [(-r, r) for r in radius.tolist()], float(formula.minimum))
    shift = radius * rng.uniform(_MIN_SHIFT, _MAX_SHIFT, dim) * rng.choice([-1, 1], dim)
    shift = np.where(abs(shift + formula.optimum) < _MAX_OPTIMUM * radius, shift, -shift)
    task.shift = np.zeros(dim) if seed is None else shift
    task.optimum = task.shift + formula.optimum
    if rotate:
        Q, R = np.linalg.qr(rng.standard_normal((dim, dim)))
        task.rotation = Q * np.sign(R.diagonal())  # uniform over the orthogonal matrices
    return task


def problem(
    func: str | Callable[..., Any] | None = None,
    dim: int | None = None,
    seed: _Seed = None,
    *,
    bounds: Any = None,
    minimum: float | None = None,
    name: str | None = None,
    vectorized: bool = False,
    rotate: bool = False,
    integrality: ArrayLike | None = None,
) -> Problem:
    """Return a standard test function, or wrap a custom one, for `compare`.

    Parameters
    ----------
    func : str or callable
        "sphere", "rosenbrock", "rastrigin", "ackley", "griewank", "schwefel", "schaffer_f6",
        or in 2-D only, "himmelblau" and "six_hump_camel". Or a custom function of one point.
    dim : int, optional
        The number of variables, by default 2 or as many as `bounds` has.
    seed : int or Generator, optional
        Shifts a standard function, so that a bias toward the centre of the box is no advantage.
    bounds : sequence of (low, high), or scipy.optimize.Bounds
        Those of a custom function. With `dim`, one pair may serve for every variable.
    minimum : float, optional
        Its lowest value. Without it, `compare` reports values in place of errors and successes.
    name : str, optional
        What tables and plots call it. Without `func`, it selects a standard function.
    vectorized : bool
        Whether it takes rows and returns a value for each.
    rotate : bool
        Whether to rotate a standard function about its optimum, so that its variables interact.
        `seed` chooses the rotation.
    integrality : bool or sequence of bool, optional
        Which variables of a custom function are integers.

    Returns
    -------
    Problem

    Examples
    --------
    >>> f = problem("himmelblau")
    >>> print(f([3, 2]), f.minimum, f.bounds)
    0.0 0.0 [(-5.0, 5.0), (-5.0, 5.0)]
    >>> f = problem(lambda x: abs(x).max(), dim=3, bounds=(-9, 9), minimum=0, name="cube")
    >>> f([[1, 2, 3], [0, -1, 0]])
    array([3., 1.])
    """
    if callable(func):
        if bounds is None or seed is not None or rotate:
            raise ValueError("a custom function needs bounds=, and takes no seed or rotate")
        name = str(_get_function_name(func) if name is None else name)
        if minimum is not None and _read_floats(minimum, f"the minimum of {name}").size != 1:
            raise ValueError(f"the minimum of {name} must be its lowest value, not {minimum!r}")
        if dim is not None:
            dim, is_single = _validate_count(dim, "dim"), np.shape(bounds) in ((2,), (1, 2))
            bounds = _parse_intervals([np.ravel(bounds)] * dim if is_single else bounds, dim)
        bounds, is_integer = _read_box(bounds, None, integrality)
        minimum = None if minimum is None else np.asarray(minimum).item()
        task = Problem(name, bounds, minimum)
        task.func, task.vectorized = func, vectorized
        task.integrality = is_integer if is_integer.any() else None
        return task

    if any(value is not None for value in (bounds, minimum, integrality, func and name)):
        raise ValueError(
            "a standard function has its own bounds, minimum, name and integrality. To change "
            "them, wrap it: problem(problem('sphere', 3), bounds=[(-9, 9)] * 3, minimum=0)"
        )
    key = str(func or name).lower().replace("-", "_").replace(" ", "_")
    _validate_choice(key, "the name of a standard function", _FORMULAS)
    dim = _validate_count(2 if dim is None else dim, f"dim for {key}", *_FORMULAS[key].dims)
    return _create_standard_problem(key, dim, seed, rotate)


def _get_function_name(func: Any) -> Any:
    func = func.func if isinstance(func, partial) else func
    return getattr(func, "name", None) or getattr(func, "__name__", type(func).__name__)


def _to_problem(task: Any) -> Problem:
    """Convert a standard function's name, or any callable that has a problem's attributes."""
    if isinstance(task, Problem):
        return task
    if isinstance(task, str):
        return problem(task)
    if not all(hasattr(task, field) for field in ("bounds", "minimum", "name")):
        raise ValueError(
            f"a problem needs `bounds`, `minimum` and `name`, unlike {task!r}. "
            "Wrap it with problem(func, bounds=...)"
        )
    attributes = {key: getattr(task, key) for key in ("bounds", "minimum", "name")}
    return problem(task, **attributes, integrality=getattr(task, "integrality", None))


# -- Tables ----------------------------------------------------------------------------------------


class _TextTable(NamedTuple):
    """Rows of text under a header. Whatever a cell holds is shown as it is, never as markup."""

    rows: list[list[str]]
    left_count: int  # of the columns that are aligned left

    def _escape_cells(self, escape: Callable[[str], str]) -> list[list[str]]:
        return [[escape(_replace_control_characters(cell)) for cell in row] for row in self.rows]

    def _list_alignments(self, left: str, right: str) -> list[str]:
        return [left] * self.left_count + [right] * (len(self.rows[0]) - self.left_count)

    def _align_cells(self, rows: list[list[str]]) -> list[list[str]]:
        widths = [max(map(_compute_display_width, column)) for column in zip(*rows, strict=True)]

        def pad_cell(k: int, cell: str) -> str:
            spaces = " " * (widths[k] - _compute_display_width(cell))
            return cell + spaces if k < self.left_count else spaces + cell

        return [[pad_cell(k, cell) for k, cell in enumerate(row)] for row in rows]

    def format_text(self) -> str:
        rows = self._escape_cells(str)
        for row, above in pairwise(reversed(rows[1:])):
            if row[0] == above[0]:
                row[0] = ""
        return "\n".join("  ".join(row).rstrip() for row in self._align_cells(rows))

    def format_markdown(self) -> str:
        escaped = self._escape_cells(lambda cell: cell.translate(_MARKDOWN))
        header, *body = self._align_cells(escaped)
        rows = [header, self._list_alignments(":--", "--:"), *body]
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)

    def format_latex(self) -> str:
        rows = self._align_cells(self._escape_cells(_escape_latex))
        header, *body = (" & ".join(row) + r" \\" for row in rows)
        begin = rf"\begin{{tabular}}{{{''.join(self._list_alignments('l', 'r'))}}}"
        return "\n".join([begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"])

    def format_html(self) -> str:
        lines = ["<table>"]
        for i, row in enumerate(self._escape_cells(html.escape)):
            tag = "td" if i else "th"
            aligned = zip(row, self._list_alignments("left", "right"), strict=True)
            cells = (f'<{tag} style="text-align: {side}">{cell}</{tag}>' for cell, side in aligned)
            lines.append(f"<tr>{''.join(cells)}</tr>")
        return "\n".join([*lines, "</table>"])


_MARKDOWN = str.maketrans(
    {mark: "\\" + mark for mark in "\\`*_[]|~$"} | {mark: html.escape(mark) for mark in "<>&"}
)
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)


def _get_greek_letter(name: str) -> str:
    case = "SMALL" if name.islower() else "CAPITAL"
    return unicodedata.lookup(f"GREEK {case} LETTER {name.upper().replace('LAMBDA', 'LAMDA')}")


_LATEX = str.maketrans(
    {mark: "\\" + mark for mark in "&%$#_{}"}
    | {mark: f"{{{mark}}}" for mark in "[*"}  # the end of the row above would read them
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
    | {_get_greek_letter(name): f"$\\{name}$" for name in _GREEK.split()}  # as pdflatex needs
)


def _escape_latex(text: str) -> str:
    return text.translate(_LATEX).replace("--", "-{}-{}")  # hyphens would join into a dash


def _replace_control_characters(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _compute_display_width(text: str) -> int:
    """A Chinese character has width 2, and a combining accent 0."""
    wide = sum(unicodedata.east_asian_width(letter) in "WF" for letter in text)
    return len(text) + wide - sum(unicodedata.combining(letter) > 0 for letter in text)


def _format_csv(rows: list[dict[str, Any]]) -> str:
    """Keep every digit. A name that a spreadsheet would run as a formula gets a leading '."""

    def escape_formula(cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        name = _replace_control_characters(cell)
        return f"'{name}" if name.lstrip().startswith(tuple("=+-@")) else name

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows(map(escape_formula, row.values()) for row in rows)
    return text.getvalue()


# -- Comparing optimisers --------------------------------------------------------------------------


class _BudgetExhausted(BaseException):
    """Ends an optimiser's run. It is no Exception, so that the optimiser does not catch it."""


class _BudgetExhaustedInThread(RuntimeError):
    """The same in an optimiser's own thread, whose pool would hang on anything but an Exception."""


_SINGLE_PROCESS_MESSAGE = (
    "compare cannot count evaluations that an optimiser makes in other processes. "
    "Give the optimiser workers=1, and give compare the workers instead"
)


class _CountingObjective:
    """The function that an optimiser is given in a comparison. It counts the evaluations."""

    _takes_rows = True  # so `eda` and `pso` need not call it point by point

    def __init__(self, task: Problem, budget: int) -> None:
        self.task = task
        self.budget = budget
        self.low, self.high = _parse_bounds(task.bounds, allow_equal=True)
        self.is_integer = False if task.integrality is None else task.integrality
        self.count = 0
        self.best_value = math.inf
        self.improvements = [(0, math.inf)]  # the count and the value at each
        self.process = os.getpid()
        self.thread = threading.get_ident()
        self.lock = threading.Lock()

    def __reduce__(self) -> Any:
        raise RuntimeError(_SINGLE_PROCESS_MESSAGE)

    def __deepcopy__(self, memo: Any) -> _CountingObjective:
        return self

    def __copy__(self) -> _CountingObjective:
        return self

    def __call__(self, x: ArrayLike) -> Any:
        if os.getpid() != self.process:  # a fork needs no pickle
            raise RuntimeError(_SINGLE_PROCESS_MESSAGE)
        x = np.asarray(x, float)
        X = x if x.ndim == 2 else x.reshape(1, -1)
        within_budget = X[: self.budget - self.count]
        values = self.task(within_budget) if len(within_budget) else np.empty(0)
        if self._record_values(X, values.tolist()) < len(X):
            is_caller = threading.get_ident() == self.thread
            raise _BudgetExhausted if is_caller else _BudgetExhaustedInThread
        return values if x.ndim == 2 else values[0]

    def _is_feasible(self, x: _Array) -> bool:
        is_fractional = self.is_integer & (x != np.rint(x))
        return bool(((x >= self.low) & (x <= self.high) & ~is_fractional).all())

    def _record_values(self, X: _Array, values: list[float]) -> int:
        """Record as many of the values as the budget allows, and return how many that is."""
        with self.lock:
            values = values[: self.budget - self.count]  # another thread may have spent some
            for i, value in enumerate(values):
                if value < self.best_value and self._is_feasible(X[i]):
                    self.best_value = value
                    self.improvements.append((self.count + i + 1, value))
            self.count += len(values)
        return len(values)


class _Trial(NamedTuple):
    """One run of a comparison."""

    name: str
    optimiser: Callable[..., Any]
    task: Problem
    budget: int
    tolerance: float
    seed: int


def _run_trial(trial: _Trial) -> tuple[dict[str, Any], _Array]:
    """Return a run's entries in `Report.records` and `Report.curves`."""
    task = trial.task._instantiate(trial.seed)
    objective = _CountingObjective(task, trial.budget)
    start = time.perf_counter()
    options = {} if task.integrality is None else {"integrality": task.integrality.copy()}
    with suppress(_BudgetExhausted, _BudgetExhaustedInThread):
        bounds = copy.copy(task.bounds)
        trial.optimiser(objective, bounds, max_evals=trial.budget, seed=trial.seed, **options)
    seconds = time.perf_counter() - start
    if objective.count == 0:
        raise RuntimeError(f"{trial.name} made no evaluation. Note: {_SINGLE_PROCESS_MESSAGE}")
    end = objective.count, objective.best_value
    counts, values = np.transpose([*objective.improvements, end])
    record = {
        "seed": trial.seed,
        "success": None,
        "evaluations": objective.count,
        "error": None,
        "seconds": seconds,
        "value": objective.best_value,
    }
    if task.minimum is None:
        return record, np.column_stack([counts, values])

    if objective.best_value < task.minimum - trial.tolerance - 1e-12 * max(1, abs(task.minimum)):
        raise ValueError(
            f"the minimum of {task.name} is given as {task.minimum}, "
            f"but {trial.name} found the lower value {objective.best_value}"
        )
    errors = np.maximum(values - task.minimum, 0)
    solved = errors <= trial.tolerance
    record |= {"success": bool(solved[-1]), "error": float(errors[-1])}
    if solved[-1]:
        record["evaluations"] = int(counts[solved][0])
    return record, np.column_stack([counts, errors])


_SIGNIFICANCE_LEVEL = 0.05


class _Runs(NamedTuple):
    """The runs of one optimiser on one problem."""

    records: list[dict[str, Any]]
    curves: list[_Array]

    def get_column(self, name: str) -> _Array:
        return np.array([record[name] for record in self.records], float)

    def has_minimum(self) -> bool:
        return self.records[0]["error"] is not None

    def get_finals(self) -> _Array:
        return self.get_column("error" if self.has_minimum() else "value")

    def compute_rank_keys(self) -> _Array:
        """Return keys that sort successes by evaluations, and then failures by error."""
        speeds = 1 / np.maximum(self.get_column("evaluations"), 1)
        return np.where(self.get_column("success") == 1, -speeds, self.get_finals())

    def summarize(self, baseline: _Runs) -> tuple[dict[str, Any], str]:
        """Return a row of the summary, and +, - or = for lower, higher or similar finals."""
        finals = self.get_finals()
        row = {name: self.records[0][name] for name in ("problem", "optimiser")}
        with np.errstate(all="ignore"):  # a run that found no finite value ends at inf
            row["best"], row["mean"] = float(finals.min()), float(finals.mean())
            row["std"] = float(finals.std(ddof=1)) if len(finals) > 1 else math.nan
            row["median"] = float(np.median(finals))
        row |= dict.fromkeys(["success_rate", "expected_evaluations", "median_error"])
        if self.has_minimum():
            successes, total = (self.get_column(key).sum() for key in ("success", "evaluations"))
            row["success_rate"] = float(successes / len(finals))
            row["expected_evaluations"] = float(total / successes) if successes else math.inf
            row["median_error"] = row["median"]
        row["seconds"] = float(np.median(self.get_column("seconds")))
        row["p_value"] = row["error_p_value"] = None
        if self is baseline:
            return row, ""
        test = by_speed = mannwhitneyu(finals, baseline.get_finals())
        if any(record["success"] for record in self.records + baseline.records):
            by_speed = mannwhitneyu(self.compute_rank_keys(), baseline.compute_rank_keys())
        row["p_value"] = float(by_speed.pvalue)
        row["error_p_value"] = p_value = float(np.nan_to_num(test.pvalue, nan=1))
        sign = "+" if 2 * test.statistic < len(finals) * len(baseline.records) else "-"
        return row, sign if p_value < _SIGNIFICANCE_LEVEL else "="

    def get_max_evaluations(self) -> float:
        return max(*(curve[-1, 0] for curve in self.curves), self.get_column("evaluations").max())

    def compute_quartiles(self, evaluations: _Array) -> _Array:
        """Return those of the runs' errors or values after `evaluations`, or NaN before any."""
        values = [c[c[:, 0].searchsorted(evaluations, "right") - 1, 1] for c in self.curves]
        low = _MIN_PLOTTED_ERROR if self.has_minimum() else -_LARGE_FLOAT
        quartiles = np.quantile(np.clip(values, low, _LARGE_FLOAT), [0.25, 0.5, 0.75], axis=0)
        return np.where(quartiles < _LARGE_FLOAT / 10, quartiles, np.nan)


_MIN_PLOTTED_ERROR = 1e-16  # since a log axis has no 0
_CURVE_POINT_COUNT = 300


def _plot_convergence(ax: Axes, by_optimiser: dict[str, _Runs]) -> None:
    end = max(runs.get_max_evaluations() for runs in by_optimiser.values())
    x = np.geomspace(1, end, _CURVE_POINT_COUNT)
    for name, runs in by_optimiser.items():
        low, median, high = runs.compute_quartiles(x)
        (line,) = ax.plot(x, median, label=name)
        ax.fill_between(x, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    ax.set(xscale="log", xlabel="evaluations", ylabel="best value")
    if runs.has_minimum():
        ax.set(yscale="log", ylabel="error")
    elif 0 < 10 * ax.dataLim.ymin < ax.dataLim.ymax:
        ax.set(yscale="log")


def _format_cells(row: dict[str, Any], sign: str) -> dict[str, str]:
    """Round a row of the summary for reading. Values need more digits than errors do."""

    def format_cell(name: str, style: str) -> str:
        return "" if _is_missing(row[name]) else format(row[name], style)

    digits = ".7g" if row["success_rate"] is None else ".2e"
    return {
        "problem": row["problem"],
        "optimiser": row["optimiser"],
        "best": format_cell("best", digits),
        "mean": format_cell("mean", digits),
        "std": format_cell("std", ".2e"),
        "median": format_cell("median", digits),
        "success": format_cell("success_rate", ".0%"),
        "evaluations": format_cell("expected_evaluations", ",.0f"),
        "ms/run": f"{1e3 * row['seconds']:.0f}",
        "p": f"{format_cell('error_p_value', '.2g')} {sign}".strip(),
    }


class Report(_Serializable):
    """The results of `compare`. Print it for a table, or call `table` or `plot`.

    Attributes
    ----------
    records : list of dict
        One per run, with its `problem`, `optimiser`, `run`, `seed` and `success`. `evaluations` are
        those until it first succeeded, or else all. `value`, `error` and `seconds` are at its end.
    curves : list of arrays
        The convergence curve of each record: a row of (evaluations, error) at the start, at each
        improvement and at the end. Without a known minimum, the rows have values for errors.
    summary : list of dict
        One per problem and optimiser, with the `best`, `mean`, `std` (over n - 1) and `median` of
        the final errors, or else of the values. `success_rate`, `expected_evaluations` and
        `median_error` are None without a known minimum. Two rank-sum tests compare with the first
        optimiser: `error_p_value` by final error, and `p_value` by evaluations to succeed.
    tolerance : float
        The largest error of a success.

    Examples
    --------
    >>> report = compare({"PSO": pso}, ["sphere"], runs=2, max_evals=60)
    >>> evaluations, errors = report.curves[0].T
    >>> print(isinstance(report, Report), evaluations[-1], errors[-1] == report.records[0]["error"])
    True 60.0 True
    """

    _state_kind = "report"

    def __init__(self, records: list[dict[str, Any]], curves: list[_Array], tolerance: float):
        self.records, self._curves, self.tolerance = records, curves, tolerance

    @property
    def curves(self) -> list[_Array]:
        return self._curves

    @cached_property
    def _runs(self) -> dict[str, dict[str, _Runs]]:
        """The runs by problem, and then by optimiser."""
        grouped: dict[str, dict[str, _Runs]] = {}
        for record, curve in zip(self.records, self.curves, strict=True):
            by_optimiser = grouped.setdefault(record["problem"], {})
            runs = by_optimiser.setdefault(record["optimiser"], _Runs([], []))
            runs.records.append(record)
            runs.curves.append(curve)
        return grouped

    @cached_property
    def _signed_rows(self) -> list[tuple[dict[str, Any], str]]:
        groups = [list(by_optimiser.values()) for by_optimiser in self._runs.values()]
        return [runs.summarize(baseline=group[0]) for group in groups for runs in group]

    @cached_property
    def summary(self) -> list[dict[str, Any]]:
        return [row for row, _ in self._signed_rows]

    def _build_table(self) -> _TextTable:
        """Return the summary without empty columns, and with each optimiser's total of signs."""
        rows, signs = [], dict[str, str]()
        for row, sign in self._signed_rows:
            rows.append(_format_cells(row, sign))
            signs[row["optimiser"]] = signs.get(row["optimiser"], "") + sign
        names, figures = list(rows[0])[:2], list(rows[0])[2:]
        header = names + [column for column in figures if any(row[column] for row in rows)]
        for name, marks in signs.items():
            if len(marks) > 1:
                total = " ".join(f"{marks.count(sign)}{sign}" for sign in "+-=")
                rows.append({"problem": "total", "optimiser": name, "p": total})
        cells = [[row.get(column, "") for column in header] for row in rows]
        return _TextTable([header, *cells], len(names))

    def _list_notes(self) -> list[str]:
        is_unknown = [row["success_rate"] is None for row in self.summary]
        kind = "value" if all(is_unknown) else "error"
        finals = f"{kind}s"
        if any(is_unknown) and not all(is_unknown):
            finals += ", or values where the minimum is unknown"
        notes = [f"best, mean, std and median: of the runs' final {finals}."]
        if not all(is_unknown):
            notes.append(
                f"success: an error of at most {self.tolerance:g}. "
                "evaluations: the expected number to succeed, restarting on failure."
            )
        if any(row["p_value"] is not None for row in self.summary):
            baseline = _replace_control_characters(self.summary[0]["optimiser"])
            notes.append(
                f"p: the rank-sum test against {baseline}, by final {kind}. "
                f"+ is lower, - is higher, and = is no difference at {_SIGNIFICANCE_LEVEL:.0%}."
            )
        return notes

    def table(self, format: str = "text") -> str:
        """Return the summary as "text", "markdown", "latex" (a plain tabular) or "csv"."""
        writers = {
            "text": lambda: "\n".join([self._build_table().format_text(), *self._list_notes()]),
            "markdown": lambda: self._build_table().format_markdown(),
            "latex": lambda: self._build_table().format_latex(),
            "csv": lambda: _format_csv(self.summary),
        }
        _validate_choice(format, "format", writers)
        return writers[format]()

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        notes = "<br>".join(map(html.escape, self._list_notes()))
        no_formulas = "tex2jax_ignore mathjax_ignore"  # or a notebook takes two $ for one
        table = self._build_table().format_html()
        return f'<div class="{no_formulas}">\n{table}\n<p>{notes}</p>\n</div>'

    def plot(self, figure: Any = None) -> Figure:
        """Draw each problem's median error or value with its quartiles, and return the Figure."""
        columns = min(len(self._runs), 3)
        rows = math.ceil(len(self._runs) / columns)
        figure = figure or plt.figure(figsize=(4 * columns, 3 * rows + 0.4), layout="constrained")
        for k, (name, by_optimiser) in enumerate(self._runs.items()):
            ax = figure.add_subplot(rows, columns, k + 1)
            _plot_convergence(ax, by_optimiser)
            ax.set_title(name, parse_math=False)
        where = {"loc": "outside lower center", "ncols": columns + 1}
        _add_literal_legend(figure, list(ax.lines), by_optimiser, **where)
        return figure


def compare(
    optimisers: Mapping[str, Callable[..., Any]],
    problems: Any,
    runs: int = 30,
    max_evals: int | None = None,
    seed: _Seed = 0,
    tolerance: float = 1e-6,
    workers: Any = 1,
    disp: bool = False,
) -> Report:
    """Run optimisers on problems with the same budgets and seeds, and report how each did.

    Parameters
    ----------
    optimisers : dict of name to callable
        Each is called as ``optimiser(func, bounds, max_evals=, seed=)``, where `func` takes a point
        or rows. What it returns is ignored: `func` counts the evaluations and notes the best
        value within the bounds. It ends the run when the budget is spent. For a problem with
        integer variables the call also has ``integrality=``, and only integer points score. Any
        other constraint must be a penalty. An optimiser may use threads, but not processes.
    problems : list
        Names or results of `problem`, or callables with `bounds`, `minimum` and `name`.
        A standard problem that is not shifted gets a new shift, and any new rotation, in each
        run. A value that is more than `tolerance` below a given minimum is an error.
    runs : int
        The number of runs of each optimiser on each problem.
    max_evals : int, optional
        The budget of a run. The default is 2,000 per variable.
    seed : int, Generator or None
        The source of the runs' seeds.
    tolerance : float
        A run succeeds when it comes this close to the minimum.
    workers : int or map-like callable
        As in `eda`, but each task is a complete run.
    disp : bool
        Whether to show a line that counts the finished runs.

    Returns
    -------
    Report

    Examples
    --------
    >>> report = compare({"EDA": eda, "PSO": pso}, ["sphere"], runs=3)
    >>> [(row["optimiser"], row["success_rate"]) for row in report.summary]
    [('EDA', 1.0), ('PSO', 1.0)]
    """
    problems = [problems] if isinstance(problems, str) or callable(problems) else problems
    tasks = [_to_problem(task) for task in problems]
    if not (isinstance(optimisers, Mapping) and optimisers and tasks):
        raise ValueError("compare needs a dict of {name: optimiser}, and at least one problem")
    tolerance = _validate_positive(tolerance, "tolerance", allow_zero=True)
    seeds = np.random.default_rng(seed).integers(1, 2**31, _validate_count(runs, "runs")).tolist()
    max_evals = None if max_evals is None else _validate_count(max_evals, "max_evals")
    labels, jobs = [], []
    for k, task in enumerate(tasks):
        budget = max_evals or _EVALUATIONS_PER_VARIABLE * task.dim
        duplicate_count = sum(earlier.name == task.name for earlier in tasks[:k])
        suffix = f" ({task.dim}-D, no. {duplicate_count + 1})" if duplicate_count else ""
        for name, (run, run_seed) in product(optimisers, enumerate(seeds)):
            labels.append({"problem": task.name + suffix, "optimiser": str(name), "run": run})
            jobs.append(_Trial(name, optimisers[name], task, budget, tolerance, run_seed))
    with _open_mapper(workers, jobs) as mapper:
        progress = _ProgressLine(disp and sys.stdout)
        results = progress.collect(mapper(_run_trial, jobs), len(jobs), "runs")
    records = [label | record for label, (record, _) in zip(labels, results, strict=True)]
    return Report(records, [curve for _, curve in results], tolerance)


# -- The study -------------------------------------------------------------------------------------


def _build_known_densities() -> dict[str, _Mixture]:
    skewed = _Mixture.from_isotropic(
        weights=np.array([0.3, 0.25, 0.2, 0.25]),
        stds=[0.25, 0.5, 0.9, 0.35],
        means=np.array([[-2], [-1.5], [-0.7], [2]]),
    )
    tilted = _Mixture.from_factors(
        weights=np.array([0.45, 0.35, 0.2]),
        means=np.array([[-1.5, 0], [1.5, 0.5], [0.3, -1.8]]),
        L=np.array([[[0.9, 0], [0.7, 0.35]], [[0.6, 0], [-0.5, 0.3]], [[0.3, 0], [0, 0.3]]]),
    )
    lags = abs(np.arange(6) - np.arange(6)[:, None])
    chained = _Mixture.from_factors(
        weights=np.array([0.6, 0.4]),
        means=np.outer([-1.2, 1.2], np.ones(6)),
        L=np.linalg.cholesky([0.8**lags, (-0.6) ** lags]),
    )
    return {
        "1-D, skewed, two peaks": skewed,
        "2-D, three clusters": tilted,
        "6-D, two clusters": chained,
    }


_STUDY_SIZES = (30, 100, 1000)
_TEST_DRAW_COUNT = 2000  # to measure an estimate's error


def _compute_density_errors(case: tuple[_Mixture, int, int]) -> list[float]:
    """Return the total variation error of a Gaussian, Parzen, the thesis's SVM and the default."""
    truth, n, seed = case
    rng = np.random.default_rng(seed)
    X, fresh = truth.sample(n, rng), truth.sample(_TEST_DRAW_COUNT, rng)
    factor = np.linalg.cholesky(np.atleast_2d(np.cov(X.T)))
    gaussian = _Mixture.from_factors(np.ones(1), X.mean(0)[None], factor[None])
    estimators = ParzenDensity(), SVMDensity(constraints="joint"), SVMDensity()
    logs = [model.logpdf(fresh) for model in (gaussian, *(one.fit(X) for one in estimators))]
    return (1 - np.exp(logs - truth.logpdf(fresh))).clip(0).mean(1).tolist()


def _format_density_table(runs: int, rng: np.random.Generator, mapper: Callable[..., Any]) -> str:
    truths, seeds = _build_known_densities(), rng.integers(2**31, size=runs).tolist()
    cases = list(product(truths.values(), _STUDY_SIZES, seeds))
    progress = _ProgressLine(sys.stdout.isatty() and sys.stdout)
    errors = progress.collect(mapper(_compute_density_errors, cases), len(cases), "fits")
    means = np.reshape(errors, (len(cases) // runs, runs, -1)).mean(1)
    rows = [["density", "n", "Gaussian", "Parzen", "thesis's SVM", "automatic"]]
    for (name, n), row in zip(product(truths, _STUDY_SIZES), means, strict=True):
        rows.append([name, str(n), *(f"{error:.3f}" for error in row)])
    return _TextTable(rows, left_count=1).format_text()


def _plot_study(report: Report, rng: np.random.Generator) -> Figure:
    figure = Figure(figsize=(12, 11), layout="constrained")
    grid = figure.add_gridspec(2, height_ratios=[1, 2.4])
    upper, lower = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    left, middle, right = upper.subplots(1, 3)
    line, plane, _ = _build_known_densities().values()
    X, x = line.sample(100, rng), np.linspace(-3.5, 3.5, 400)[:, None]
    left.plot(x, np.exp(line.logpdf(x)), "k:", label="truth")
    SVMDensity().fit(X).plot(left, label="automatic")
    ParzenDensity().fit(X).plot(left, label="Parzen")
    left.set(title="Estimates from 100 points", xlim=(-3.5, 3.5))
    model = SVMDensity().fit(plane.sample(300, rng))
    model.plot(middle)
    middle.set_title("The SVM density of 300 points")
    RejectionSampler(model.pdf, [middle.get_xlim(), middle.get_ylim()], True).plot(right, seed=rng)
    right.set_title("Rejection sampling from it")
    report.plot(lower)
    return figure


_STUDY_OPTIMIZERS = {
    "classic EDA": partial(eda, vectorized=True, variant="classic"),
    "hybrid (default eda)": partial(eda, vectorized=True),
    "constriction PSO": partial(pso, vectorized=True),
    "inertia PSO": partial(
        pso, vectorized=True, inertia=(0.9, 0.4), cognitive=2, social=2, max_speed=0.2
    ),
}


def _run_study(argv: Sequence[str] | None = None) -> None:
    """Estimate known densities with an SVM, then compare the EDA built on it with PSO."""
    parser = argparse.ArgumentParser(description=_run_study.__doc__)
    parser.add_argument("--runs", type=int, default=10, help="runs of each case (default 10)")
    parser.add_argument("--seed", type=int, default=0, help="the random seed (default 0)")
    parser.add_argument("--workers", type=int, default=-1, help="processes (default: all cores)")
    parser.add_argument("--plot", metavar="FILE", help="save a plot, such as study.png")
    options = parser.parse_args(argv)
    if options.runs < 1 or options.seed < 0:
        parser.error("--runs must be at least 1, and --seed at least 0")
    if options.plot and not os.path.isdir(os.path.dirname(options.plot) or "."):
        parser.error(f"the directory of {options.plot} does not exist")

    rng = np.random.default_rng(options.seed)
    print(
        "Density estimation: the total variation distance from the true density,\n"
        f"as a mean of {options.runs} samples. The thesis's SVM has isotropic kernels\n",
        flush=True,
    )
    if options.workers != 1:  # the processes fill the cores, so their own threads would compete
        os.environ |= {"NUMBA_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with _open_mapper(options.workers, None) as mapper:
        print(_format_density_table(options.runs, rng, mapper))
        settings = {"seed": options.seed, "workers": mapper, "disp": sys.stdout.isatty()}
        print(f"\nMinimisation in 2-D: {options.runs} runs, with the optimum shifted.")
        print("The hybrid is an adaptive EDA with local and coordinate searches\n", flush=True)
        print(report := compare(_STUDY_OPTIMIZERS, list(_FORMULAS), options.runs, **settings))

        runs, budget = math.ceil(options.runs / 2), 10_000
        print(f"\nIn 10-D: {runs} runs of {budget:,} evaluations, shifted and rotated\n")
        optimizers = {name: _STUDY_OPTIMIZERS[name] for name in ("classic EDA", "constriction PSO")}
        tasks = [problem(name, 10, rotate=True) for name in ("rosenbrock", "rastrigin", "ackley")]
        print(compare(optimizers, tasks, runs, budget, **settings))
    if options.plot:
        _plot_study(report, rng).savefig(options.plot, dpi=90)


# ==================================================================================================
# A Input validation
# ==================================================================================================
# -- Table adapter ---------------------------------------------------------------------------------


class _Table:
    """User data as columns. This class adapts arrays and lists; its subclasses adapt dataframes."""

    n: int
    d: int
    names: Any = None
    cells: Any = None  # the entire table as a 2-D array, where that is cheap

    def __init__(self, source: Any, argument: str, column_count: int = 1) -> None:
        self.source = source
        self.argument = argument  # the name of `source` in error messages
        self.shape = self._load(column_count)
        self.n, self.d = (*self.shape, 1)[:2] if self.cells is None else self.cells.shape
        if self.names and len(set(self.names)) < len(self.names):
            name = max(self.names, key=self.names.count)
            raise ValueError(f"{argument} has more than one column named {name!r}")

    def _load(self, column_count: int) -> tuple[int, ...]:
        """Set `columns`, `names` and `cells`, and return the shape of the source."""
        try:
            cells = np.asarray(self.source)
        except ValueError:
            raise ValueError(f"the rows of {self.argument} differ in length") from None
        if cells.dtype.kind not in "biufmM":  # numpy converts numbers beside text to text
            cells = np.asarray(self.source, object)
        if isinstance(self.source, np.ma.MaskedArray):
            cells = np.where(self.source.mask, np.nan, cells)
        if cells.ndim > 1:
            self.cells = cells.reshape(len(cells), math.prod(cells.shape[1:]))
        elif column_count > 1 and cells.size:
            self.cells = cells.reshape(1, -1)
            self.names = list(self.source.index) if hasattr(self.source, "iloc") else None
        else:
            self.cells = cells.reshape(-1, column_count)
            if getattr(self.source, "name", None) and not hasattr(self.source, "dask"):
                self.names = [self.source.name]  # xarray's; the name of a Dask array is a task key
        self.columns = self.cells.T
        return cells.shape

    def get_type(self, k: int) -> tuple[str, list[Any] | None]:
        """Return the pandas name of column k's type, and any categories that the type declares."""
        return _TYPE_NAMES.get(str(self.cells.dtype), "float64"), None

    def read_cells(self, k: int) -> list[Any]:
        """Return column k as Python objects, with None for each missing value."""
        column = self.columns[k]
        cells = column.tolist() if hasattr(column, "tolist") else column.to_list()
        return [cell if type(cell) is str or not _is_missing(cell) else None for cell in cells]

    def build_column(self, k: int, cells: list[Any], categories: list[Any] | None) -> Any:
        """Return `cells` in column k's type. Raise TypeError or ValueError if that cannot be."""
        return np.array(cells, self.cells.dtype)

    def replace_columns(self, columns: dict[int, Any], added: dict[Any, list[Any]]) -> Any:
        """Return a copy of the source with `columns` replaced by index and `added` appended."""
        has_labels = any(isinstance(column, list) for column in columns.values())
        cells = self.cells.astype(object if has_labels else self.cells.dtype)
        for k, column in columns.items():
            cells[:, k] = column
        if hasattr(self.source, "iloc"):
            return type(self.source)(cells[0], self.source.index, name=self.source.name)
        cells = cells.reshape(self.shape)
        is_array = isinstance(self.source, np.ndarray)
        return cells.view(type(self.source)) if is_array else cells.tolist()

    def find_columns(self, names: list[Any] | None, d: int, allow_absent: bool = False) -> Any:
        """Return the indices of a model's d columns: by name if both sides have names.

        With `allow_absent`, the index of a column that the table lacks is None.
        """
        if not (names and self.names) or len(self.shape) == d == 1:
            if len(self.shape) > 2 or self.d != d:
                raise ValueError(
                    f"{self.argument} has shape {self.shape}, but must have one row per point "
                    f"and {d} column{'s' * (d > 1)}"
                )
            return range(d)
        indices = {name: k for k, name in enumerate(self.names)}
        absent = [name for name in names if name not in indices]
        for name in absent:
            _validate_spelling([name], indices.keys() - names, "the column names")
        if len(absent) > (d - 1 if allow_absent else 0):
            raise ValueError(f"{self.argument} has the columns {self.names}, but must have {names}")
        return [indices.get(name) for name in names]

    def read_floats(
        self, indices: Any, allow_inf: bool = False, allow_nan: bool = False, encoded: Any = ()
    ) -> _Array:
        """Return some columns as a C-ordered float64 matrix, which may share the source's memory.

        `encoded` maps an output position to the values that replace its column.
        """
        if self.cells is None or self.cells.dtype.kind not in "biuf" or encoded:
            matrix = np.empty((self.n, len(indices)))
            for j, k in enumerate(indices):
                matrix[:, j] = encoded[j] if j in encoded else self._read_numbers(k)
        else:
            matrix = self.cells if indices == range(self.d) else self.cells[:, indices]
            matrix = np.asarray(matrix, np.float64, order="C")
        if not np.isfinite(matrix).all():
            self.reject_cells(np.isnan(matrix) & (not allow_nan), indices, "NaN")
            is_infinite = np.isinf(matrix) & (not allow_inf)
            self.reject_cells(is_infinite, indices, "an infinite value (inf)")
        return matrix if matrix.flags.writeable else matrix.copy()  # numba would recompile

    def _read_numbers(self, k: int) -> Any:
        if self.get_type(k)[0] not in _CATEGORICAL_TYPES:
            array = np.asarray(self.columns[k])
            if array.dtype.kind in "mM":
                kind = f"dates or durations in {self.describe_column(k)}"
                raise ValueError(f"{self.argument} holds {kind}, not numbers")
            if array.dtype.kind in "biuf" or set(map(type, array)) <= {float, int, bool}:
                return array
        cells = [math.nan if cell is None else cell for cell in self.read_cells(k)]
        if invalid := [row for row, cell in enumerate(cells) if not _is_real(cell)]:
            row = min(invalid, key=lambda row: _is_numeral(cells[row]))  # report "?" before "1.5"
            mask = np.arange(self.n)[:, None] == row
            self.reject_cells(mask, [k], f"{cells[row]!r}, which is not a real number,")
        return cells

    def describe_column(self, k: int) -> str:
        return f"column {self.names[k] if self.names else k!r}"

    def reject_cells(self, mask: _Array, indices: Any, description: str) -> None:
        """Raise ValueError for the first true cell of `mask`, whose columns have these indices."""
        for row, j in np.argwhere(mask)[:1].tolist():
            column = f", {self.describe_column(indices[j])}" if self.names or self.d > 1 else ""
            raise ValueError(f"{self.argument} has {description} at row {row}{column}")


class _PandasTable(_Table):
    def _load(self, column_count: int) -> tuple[int, ...]:
        source = self.source
        self.frame = source if source.ndim == 2 else sys.modules["pandas"].Series(source).to_frame()
        if source.ndim == 2 or getattr(source, "name", None) not in (None, ""):
            self.names = self.frame.columns.tolist()
        if all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in self.frame.dtypes):
            self.cells = self.frame.to_numpy()
        return source.shape

    @cached_property
    def columns(self) -> Any:
        return [column for _, column in self.frame.items()]

    def get_type(self, k: int) -> tuple[str, list[Any] | None]:
        column = self.columns[k]
        name = str(column.dtype.subtype if hasattr(column.dtype, "fill_value") else column.dtype)
        if name.startswith("dictionary"):
            return _ArrowTable(sys.modules["pyarrow"].array(column), "").get_type(0)
        if name == "category":
            return "ordered" if column.dtype.ordered else name, column.dtype.categories.tolist()
        if name.startswith("interval"):
            return "category", None
        return "float64" if name.startswith(("object", "decimal")) else name, None

    def build_column(self, k: int, cells: list[Any], categories: list[Any] | None) -> Any:
        pandas, dtype = sys.modules["pandas"], self.columns[k].dtype
        if str(dtype).startswith("dictionary"):
            table = _ArrowTable(sys.modules["pyarrow"].array(self.columns[k]), "")
            return pandas.arrays.ArrowExtensionArray(table.build_column(0, cells, categories))
        dtype = pandas.CategoricalDtype(categories, dtype.ordered) if categories else dtype
        return pandas.Series(cells, self.frame.index, dtype)

    def replace_columns(self, columns: dict[int, Any], added: dict[Any, list[Any]]) -> Any:
        frame = self.frame.copy()
        for name, column in ({frame.columns[k]: columns[k] for k in columns} | added).items():
            frame[name] = column
        return frame if len(self.shape) == 2 else frame.iloc[:, 0].rename(*self.names or [None])


class _PolarsTable(_Table):
    def _load(self, column_count: int) -> tuple[int, ...]:
        self.frame = self.source if len(self.source.shape) == 2 else self.source.to_frame()
        self.columns = self.frame.get_columns()
        self.names = None if self.frame.columns == [""] else self.frame.columns
        return self.source.shape

    def get_type(self, k: int) -> tuple[str, list[Any] | None]:
        dtype = self.columns[k].dtype
        name = _TYPE_NAMES.get(type(dtype).__name__.lower(), "float64")
        return name, dtype.categories.to_list() if name == "ordered" else None

    def build_column(self, k: int, cells: list[Any], categories: list[Any] | None) -> Any:
        polars = sys.modules["polars"]
        dtype = polars.Enum(categories) if categories else self.columns[k].dtype
        return polars.Series(cells, dtype=None if dtype == polars.Null else dtype)

    def replace_columns(self, columns: dict[int, Any], added: dict[Any, list[Any]]) -> Any:
        by_name = {self.frame.columns[k]: columns[k] for k in columns} | added
        frame = self.frame.with_columns(type(self.frame)(by_name))
        return frame if len(self.shape) == 2 else frame.to_series()


class _ArrowTable(_Table):
    def _load(self, column_count: int) -> tuple[int, ...]:
        pyarrow, columns = sys.modules["pyarrow"], getattr(self.source, "columns", [self.source])
        self.columns = [pyarrow.chunked_array(column).combine_chunks() for column in columns]
        self.names = getattr(self.source, "column_names", None)
        return getattr(self.source, "shape", (len(self.source),))

    def get_type(self, k: int) -> tuple[str, list[Any] | None]:
        column = self.columns[k]
        if hasattr(column, "dictionary"):
            name = "ordered" if column.type.ordered else "category"
            return name, column.dictionary.drop_null().to_pylist()
        return _TYPE_NAMES.get(str(column.type), "float64"), None

    def build_column(self, k: int, cells: list[Any], categories: list[Any] | None) -> Any:
        pyarrow, dtype = sys.modules["pyarrow"], self.columns[k].type
        if categories is None:
            return pyarrow.array(cells).cast(dtype)
        codes = {category: code for code, category in enumerate(categories)}
        indices = pyarrow.array([codes[cell] for cell in cells], dtype.index_type)
        dictionary = pyarrow.array(categories, dtype.value_type)
        return pyarrow.DictionaryArray.from_arrays(indices, dictionary, ordered=dtype.ordered)

    def replace_columns(self, columns: dict[int, Any], added: dict[Any, list[Any]]) -> Any:
        arrays = (dict(enumerate(self.columns)) | columns).values()
        if self.names is None:
            return sys.modules["pyarrow"].array(*arrays)
        return self.source.from_pydict(dict(zip(self.names, arrays, strict=True)) | added)


_TABLE_CLASSES = {"pandas": _PandasTable, "polars": _PolarsTable, "pyarrow": _ArrowTable}
_CATEGORICAL_TYPES = "category", "ordered"
_TYPE_NAMES = (  # from those of numpy, polars and pyarrow. Any other type counts as "float64"
    {f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
    | {"float": "float32", "float32": "float32", "bool": "bool", "boolean": "bool"}
    | {"categorical": "category", "enum": "ordered"}
)


def _open_table(source: Any, argument: str = "X", column_count: int = 1) -> _Table:
    """Adapt a dense array or dataframe. A flat one is a column, or a row if column_count > 1."""
    cls, shape = type(source), getattr(source, "shape", ())
    if cls is np.ndarray and source.size <= _MAX_ELEMENTS:  # the checks would slow small queries
        return _Table(source, argument, column_count)
    if hasattr(cls, "toarray"):  # an attribute of the instance could be a column
        raise ValueError(f"{argument} is sparse; pass {argument}.toarray()")
    if hasattr(cls, "collect") or not all(isinstance(n, int | np.integer) for n in shape):
        raise ValueError(f"{argument} is lazy, with an unknown size; compute or collect it first")
    if math.prod(shape) > _MAX_ELEMENTS:
        raise ValueError(f"{argument} has shape {shape}, past the limit of {_MAX_ELEMENTS:,} cells")
    if len(shape) == 2 or column_count == 1:
        for base in cls.__mro__:
            if table_class := _TABLE_CLASSES.get(base.__module__.partition(".")[0]):
                return table_class(source, argument)
    return _Table(source, argument, column_count)


def _open_training_table(X: Any) -> _Table:
    table = _open_table(X)
    if len(table.shape) not in (1, 2):
        raise ValueError(f"X must have one row per point, but has shape {table.shape}")
    if table.n == 0 or table.d == 0:
        raise ValueError(f"X is empty: it has no {'columns' if table.n else 'rows'}")
    return table


def _read_points(X: Any, d: int, names: list[Any] | None = None, argument: str = "X") -> _Array:
    """Return X as finite points for a model with d columns, shape (n, d)."""
    table = _open_table(X, argument, d)
    return table.read_floats(table.find_columns(names, d))


def _read_floats(values: Any, argument: str, allow_inf: bool = False) -> _Array:
    """Return a number, or an array of any shape, as float64."""
    table = _open_table(values, argument)
    return table.read_floats(range(table.d), allow_inf).reshape(table.shape)


def _is_real(value: Any) -> bool:
    excluded = str, complex, np.datetime64, np.timedelta64
    return hasattr(value, "__float__") and not isinstance(value, excluded)


def _is_missing(value: Any) -> bool:
    """Return whether `value` is None or is not equal to itself, like NaN and pandas' NA."""
    return value is None or str(value == value) != "True"


def _is_numeral(value: Any) -> bool:
    pattern = r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*"
    return isinstance(value, str) and re.fullmatch(pattern, value) is not None


def _validate_spelling(labels: Iterable[Any], known: Iterable[Any], subject: str) -> None:
    """Raise ValueError if a label differs from a known one only in case or surrounding spaces."""
    spellings = {other.strip().casefold(): other for other in known if isinstance(other, str)}
    for label in labels:
        key = label.strip().casefold() if isinstance(label, str) else None
        if key is not None and spellings.get(key, label) != label:
            raise ValueError(
                f"{subject} {label!r} and {spellings[key]!r} differ only in letter case or spaces. "
                "Use one spelling or, for labels that are distinct, a categorical type"
            )


# -- Arguments -------------------------------------------------------------------------------------

_MAX_ELEMENTS = 250_000_000  # of one input or output array: 2 GB of float64
_MIN_RELATIVE_WEIGHT = 1e-100  # the square of a smaller weight would underflow
_TRANSPOSED_BOUNDS_HINT = ". If these are the lows and then the highs, pass list(zip(lows, highs))"


def _read_weights(sample_weight: Any, row_count: int) -> _Array:
    if sample_weight is None:
        return np.ones(row_count)
    weights = _read_floats(sample_weight, "sample_weight")
    if weights.shape != (row_count,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {row_count} rows")
    if weights.min() < 0:
        raise ValueError(f"sample_weight is negative at row {np.argmax(weights < 0)}")
    if weights.max() == 0:
        raise ValueError("sample_weight is zero for every row")
    return weights


def _parse_interval(pair: Any, variable: Any, hint: str = "") -> tuple[float, float]:
    """Return one variable's (low, high) as floats. None stands for an infinite end."""
    low, high = pair
    low = -math.inf if low is None else low
    high = math.inf if high is None else high
    if not all(_is_real(end) and not math.isnan(end) for end in (low, high)):
        raise ValueError(f"the bounds of variable {variable} must be real numbers, not {pair!r}")
    if low > high:
        raise ValueError(f"the bounds of variable {variable} are reversed: {low} > {high}{hint}")
    return float(low), float(high)


def _parse_intervals(bounds: Any, d: int | None = None) -> list[tuple[float, float]]:
    """Return one (low, high) per variable, from a sequence of pairs or scipy.optimize.Bounds."""
    if hasattr(bounds, "lb"):
        bounds = np.column_stack(np.broadcast_arrays(bounds.lb, bounds.ub, np.ones(d or 1))[:2])
    pairs = np.array(bounds, dtype=object, ndmin=2)
    hint = _TRANSPOSED_BOUNDS_HINT if pairs.ndim == 2 and len(pairs) == 2 else ""
    if pairs.shape != (d or len(pairs) or 1, 2):
        total = f" ({d} in all)" if d else ""
        raise ValueError(
            f"bounds must be one (low, high) pair per variable{total}, not {bounds!r}{hint}"
        )
    return [_parse_interval(pair, k, hint) for k, pair in enumerate(pairs.tolist())]


def _parse_bounds(
    bounds: Any, d: int | None = None, allow_inf: bool = False, allow_equal: bool = False
) -> tuple[_Array, _Array]:
    """Return the lower bounds and the upper bounds as two arrays."""
    pairs = _parse_intervals(bounds, d)
    for k, (low, high) in enumerate(pairs):
        if low == high and not allow_equal:
            hint = _TRANSPOSED_BOUNDS_HINT if len(pairs) == 2 else ""
            raise ValueError(f"the bounds of variable {k} have no width: both are {low}{hint}")
        if not allow_inf and not math.isfinite(high - low):
            raise ValueError(f"the bounds of variable {k} must be finite, not ({low}, {high})")
    lows, highs = np.array(pairs).T.copy()
    return lows, highs


def _validate_count(value: Any, name: str, minimum: int = 1, maximum: float = math.inf) -> int:
    """Return `value` as an int. An integral float, such as 1e4, is accepted."""
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if not (number.is_integer() and number >= minimum):
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    if number > maximum:
        raise ValueError(f"{name} is {value}, past the limit of {int(maximum):,}")
    return int(number)


def _validate_positive(value: Any, name: str, allow_zero: bool = False) -> float:
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if not (0 < number < math.inf or (allow_zero and number == 0)):
        sign = "non-negative" if allow_zero else "positive"
        raise ValueError(f"{name} must be a finite {sign} number, not {value!r}")
    return number


def _validate_choice(value: Any, name: str, choices: Iterable[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


# -- The user's function ---------------------------------------------------------------------------

_BATCH_LOOPS: dict[Any, Any] = {}  # by jitted function. A disk cache would grow at every run


def _validate_outputs(outputs: Any, n: int, requirement: str) -> _Array:
    """Return the `n` numbers that a user's function returned. NaN and inf are allowed."""
    if type(outputs) is np.ndarray and outputs.shape == (n,) and outputs.dtype.char == "d":
        return outputs.copy()
    if isinstance(outputs, list) and not all(isinstance(value, float) for value in outputs):
        outputs = [np.squeeze(value) for value in outputs]  # scalars and 1-element arrays may mix
    values = np.asarray(outputs)
    if values.dtype.kind not in "biuf":
        invalid = (x.item() for x in map(np.asarray, values.flat) if x.dtype.kind not in "biuf")
        raise TypeError(f"{requirement}, as real numbers, not {next(invalid, outputs)!r:.60}")
    if values.shape not in ((n,), (n, 1)) and not values.size == n == 1:
        raise ValueError(f"{requirement}, but {n} points gave shape {values.shape}")
    return values.astype(np.float64).reshape(n)


def _compile_batch_loop(func: Any) -> Any:
    def evaluate_rows(X: _Array, args: tuple[Any, ...], out: _Array) -> bool:
        for i in range(len(X)):
            value = np.asarray(func(X[i], *args))
            if value.size != 1:
                return False
            out[i] = value.item()
        return True

    return numba.njit(evaluate_rows)


def _to_args_tuple(args: Any) -> tuple[Any, ...]:
    """Return a function's extra arguments. As in scipy, a single one needs no tuple."""
    if args is None:
        return ()
    return tuple(args) if isinstance(args, tuple | list) else (args,)


class _UserFunction:
    """A user's function, called on copies of the rows and checked to return one number for each."""

    def __init__(self, func: Callable[..., Any], vectorized: bool, args: Any = ()) -> None:
        if not callable(func):
            raise TypeError(f"expected a function, not {func!r}")
        self.func = func
        self.args = _to_args_tuple(args)
        self.vectorized = vectorized or hasattr(type(func), "_takes_rows")
        self.is_jitted = is_jitted(func) and not func.targetoptions.get("forceobj")
        self.is_orientation_checked = False  # true once a non-square batch has succeeded

    def __call__(self, X: _Array, completed: list[Any] | None = None) -> _Array:
        """Return the value at each row. Row-by-row results are also appended to `completed`."""
        if self.vectorized:
            return self._evaluate_batch(X)
        requirement = "the function must return one number for each point"
        func, args = self.func, self.args
        if self.is_jitted:
            if func not in _BATCH_LOOPS:
                _BATCH_LOOPS[func] = _compile_batch_loop(func)
            if not _BATCH_LOOPS[func](X.copy(), args, values := np.empty(len(X))):
                raise ValueError(f"{requirement}, not an array of another shape")
            return values
        completed = [] if completed is None else completed
        for x in X.copy():
            value = func(x, *args)  # an array is copied, since the next call may overwrite it
            completed.append(value if isinstance(value, float) else np.array(value))
        return _validate_outputs(completed, len(X), requirement)

    def _evaluate_batch(self, X: _Array) -> _Array:
        n, d = X.shape
        if n == d > 1 and not self.is_orientation_checked:  # a square X hides a transposed function
            return np.concatenate([self._evaluate_batch(X[:-1]), self._evaluate_batch(X[-1:])])
        requirement = "with vectorized=True the function must return one value per row"
        values = _validate_outputs(self.func(X.copy(), *self.args), n, requirement)
        self.is_orientation_checked = True
        return values


# ==================================================================================================
# B Numerical kernels
# ==================================================================================================
# The inner loops run over a block of points, stored one coordinate per row, so that they vectorise.

_BLOCK_SIZE = 128  # points per block
_CACHE_LINE_BYTES = 64
_GOLDEN_FRACTION = 0.618034  # its multiples modulo 1 are a low-discrepancy sequence
_LOG_2PI = math.log(2 * math.pi)
_ROUNDOFF = 1e-14  # a relative difference that floating-point error can explain
_LARGE_FLOAT = 1e200  # replaces inf where arithmetic follows
_MIN_FLOAT = -1.7e308  # replaces -inf where a difference of two would be NaN

# -- exp and the normal distribution function Phi --------------------------------------------------

_LOG2_E = 1.4426950408889634
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # ln(2) in two parts (Cody-Waite)
_ROUNDING_SHIFT = 1.5 * 2.0**52  # adding it rounds to an integer, which is left in the low bits
# Chebyshev economisation of exp(r) on |r| <= ln(2) / 2: (even, odd) coefficients, highest first
_EXP_COEFFICIENTS = (
    (2.7632652169579545e-07, 2.7640194893802335e-06),
    (2.480148544815057e-05, 0.00019841170236135905),
    (0.001388888895234707, 0.008333333385695266),
    (0.041666666666487974, 0.16666666666554325),
    (0.5000000000000019, 1.0000000000000067),
)
_MAX_NORMAL_SCORE = 39.0  # Phi(-39) underflows
# Chebyshev interpolant of (x + 5) exp(x^2 / 2) Phi(-x) in (x - 5) / (x + 5), for x in [0, 39]
_PHI_COEFFICIENTS = np.array([
    -1.980735922414149e-08, 4.135585365059006e-08, 3.4111112425153635e-07, -3.6337299433835897e-07,
    -2.6777297715474e-06, 4.018766251106426e-06, 1.6628871410583256e-05, -4.9786866545775064e-05,
    -5.9357587254617826e-05, 0.0005449073602076003, -0.0007978732211986599, -0.00299337836048364,
    0.02079506726910922, -0.06911863854666167, 0.16502036614036933, -0.3135331566784274,
    0.49530561597074607, -0.6653825028899654, 0.7691930497500596,
])  # fmt: skip
_PHI_TERM_COUNT = len(_PHI_COEFFICIENTS)


@_jit_inner_ordered
def _compute_exp(x: float) -> float:
    """Return exp(x) for x <= 0, as 2^k exp(r). Unlike libm's exp, it vectorises."""
    shifted = x * _LOG2_E + _ROUNDING_SHIFT
    k = shifted - _ROUNDING_SHIFT
    r = x - k * _LN2_HIGH - k * _LN2_LOW
    even, odd = _EXP_COEFFICIENTS[0]
    for a, b in _EXP_COEFFICIENTS[1:]:  # two independent Horner chains halve the latency
        even = even * (r * r) + a
        odd = odd * (r * r) + b
    power = np.int64((np.float64(shifted).view(np.int64) + 1023) << 52).view(np.float64)  # 2^k
    return (1.0 + r * (odd + r * even)) * power if x > -700.0 else 0.0


@_jit_inner_ordered
def _compute_exp32(x: Any) -> Any:
    """Return exp(x) for a float32 x <= 0, to a relative error of 1e-4."""
    f = np.float32
    x = x if x > f(-80) else f(-80)
    shifted = x * f(_LOG2_E) + f(1.5 * 2**23)
    r = x - (shifted - f(1.5 * 2**23)) * f(_LN2_HIGH)
    series = f(1) + r * (f(1) + r * (f(0.4999) + r * (f(0.1676) + r * f(0.0419))))
    return series * np.int32((f(shifted).view(np.int32) + 127) << 23).view(np.float32)


@_jit_inner_ordered
def _compute_log1p32(x: Any) -> Any:
    """Return log(1 + x) for a float32 x, which is clipped to just above -1."""
    f = np.float32
    x = x if x > f(-0.9999999) else f(-0.9999999)
    bits = f(f(1) + x).view(np.int32)
    exponent = np.int32(np.int32(bits - 0x3F3504F3) >> 23)  # it leaves a mantissa near 1
    offset = x if exponent == 0 else np.int32(bits - (exponent << 23)).view(np.float32) - f(1)
    t = offset / (offset + f(2))
    return f(exponent) * f(_LN2_HIGH) + t * (f(2) + t * t * (f(0.6666667) + t * t * f(0.409)))


@_jit_ordered
def _apply_normal_cdf(z: _Array) -> None:
    """Replace each element of the 1-D array z with Phi(z)."""
    for i in range(len(z)):
        x = abs(z[i]) if abs(z[i]) < _MAX_NORMAL_SCORE else _MAX_NORMAL_SCORE
        scale = 1.0 / (x + 5.0)
        series = 0.0
        for k in range(_PHI_TERM_COUNT):
            series = series * ((x - 5.0) * scale) + _PHI_COEFFICIENTS[k]
        tail = series * scale * _compute_exp(-0.5 * x * x)
        z[i] = tail if z[i] < 0.0 else 1.0 - tail


def _compute_normal_cdf(z: _Array) -> _Array:
    """Return Phi(z), with a relative error near 1e-13 in the lower tail. z may be overwritten."""
    flat = z.ravel()
    _apply_normal_cdf(flat)
    return flat.reshape(z.shape)


def _compute_bivariate_cdf(h: _Array, k: _Array, rho: _Array, root: _Array) -> _Array:
    """Return P(X <= h, Y <= k) for standard normals of correlation rho; root is sqrt(1 - rho^2)."""
    limit = _MAX_NORMAL_SCORE
    h, k = (np.where(v == 0, 1e-150, v).clip(-limit, limit) for v in (h, k))
    wedges = owens_t(h, (k - rho * h) / (root * h)) + owens_t(k, (h - rho * k) / (root * k))
    signs_differ = (h < 0) != (k < 0)
    return 0.5 * (_compute_normal_cdf(h) + _compute_normal_cdf(k) - signs_differ) - wedges


@_jit_inner
def _accumulate_logsumexp(T: _Array, m: int, n: int, maximum: _Array, total: _Array) -> None:
    """Add exp(T[:m, i]) to the running sum exp(maximum[i]) * total[i], for each i < n.

    T needs m + 1 rows, and is left holding exp(T - maximum).
    """
    for i in range(n):
        T[m, i] = maximum[i]
    for j in range(m):
        for i in range(n):
            maximum[i] = T[j, i] if T[j, i] > maximum[i] else maximum[i]
    for j in range(m, -1, -1):  # row m rescales the previous sum
        for i in range(n):
            T[j, i] = _compute_exp(T[j, i] - maximum[i])
            total[i] = total[i] * T[j, i] if j == m else total[i] + T[j, i]


# -- Linear algebra --------------------------------------------------------------------------------


@_jit_inner
def _compute_dot(a: _Array, b: _Array) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@_jit_inner_ordered
def _rotate_columns(M: _Array, a: int, b: int, cos: float, sin: float) -> None:
    """Apply a Givens rotation to columns a and b. If a == b, scale that column by `cos`."""
    for i in range(len(M)):
        M[i, b], M[i, a] = cos * M[i, b] - sin * M[i, a], cos * M[i, a] + sin * M[i, b]


@_jit_ordered
def _make_triangular(factors: _Array, offsets: _Array, starts: _Array) -> None:
    """Rotate each L = factors[j] to lower triangular form, preserving L L'.

    The rows offsets[starts[j] : starts[j + 1]] rotate with it, which preserves L @ offset.
    Rows of a triangular matrix have few terms to clear, so this is faster than LAPACK's QR.
    """
    for j in range(len(factors)):
        L, group_offsets = factors[j], offsets[starts[j] : starts[j + 1]]
        for a in range(len(L)):
            for b in range(a, L.shape[1]):
                other = L[a, b] if b > a else 0.0
                if other != 0.0 or L[a, a] < 0.0:
                    length = math.hypot(L[a, a], other)
                    cos, sin = L[a, a] / length, other / length
                    _rotate_columns(L[a:], a, b, cos, sin)
                    _rotate_columns(group_offsets, a, b, cos, sin)
                    L[a, b], L[a, a] = 0.0, length


# -- Distances and whitening, for blocks of points -------------------------------------------------


def _allocate_aligned(shape: tuple[int, ...], dtype: Any = float) -> _Array:
    """Return zeros that start on a cache line, so that no SIMD load spans two lines."""
    size = math.prod(shape)
    buffer = np.zeros(size + _CACHE_LINE_BYTES, dtype)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES // buffer.itemsize
    return buffer[start : start + size].reshape(shape)


def _pack_blocks(X: _Array, multiple: int = 1) -> _Array:
    """Return X as (blocks, d rounded up to `multiple`, _BLOCK_SIZE), padded with zeros."""
    n, d = X.shape
    full, rest = divmod(n, _BLOCK_SIZE)
    blocks = _allocate_aligned((full + (rest > 0), _round_up(d, multiple), _BLOCK_SIZE), X.dtype)
    blocks[:full, :d] = X[: n - rest].reshape(full, _BLOCK_SIZE, d).transpose(0, 2, 1)
    blocks[full:, :d, :rest] = X[n - rest :].T
    return blocks


@_jit_inner_ordered
def _compute_log_gaussian(
    Y: _Array, n: int, centre: _Array, log_normalizer: float, rate: float, out: _Array
) -> None:
    """Set out[i] = log_normalizer - rate |Y[:, i] - centre|^2 for i < n."""
    d = len(centre)
    for i in range(n):
        out[i] = log_normalizer
    for k in range(0, d, 3):  # three coordinates per pass; one past the end has a zero rate
        k1, k2 = min(k + 1, d - 1), min(k + 2, d - 1)
        p, q, r = centre[k], centre[k1], centre[k2]
        rate1, rate2 = rate * (k1 > k), rate * (k2 > k1)
        for i in range(n):
            a, b, c = Y[k, i] - p, Y[k1, i] - q, Y[k2, i] - r
            out[i] -= rate * a * a + rate1 * b * b + rate2 * c * c


@_jit_ordered
def _whiten_block(B: _Array, n: int, origin: _Array, L: _Array, Y: _Array) -> None:
    """Set Y[:, i] = inverse(L) (B[:, i] - origin) for i < n, by forward substitution."""
    for k in range(len(origin)):
        shift, scale = origin[k], 1.0 / L[k, k]
        for i in range(n):
            Y[k, i] = (B[k, i] - shift) * scale
        for j in range(0, k, 3):  # three terms per pass; one past the end has a zero coefficient
            p, q = j + (j + 1 < k), j + 2 * (j + 2 < k)
            a, b, c = L[k, j] * scale, L[k, p] * scale * (p > j), L[k, q] * scale * (q > j)
            for i in range(n):
                Y[k, i] -= a * Y[j, i] + b * Y[p, i] + c * Y[q, i]


def _whiten_rows(X: _Array, origin: _Array, L: _Array) -> _Array:
    Y = np.empty(X.shape[::-1])
    _whiten_block(X.T.copy(), len(X), origin, L, Y)
    return Y.T.copy()


@_jit
def _add_regressions(B: _Array, origins: _Array, factors: _Array, Y: _Array, out: _Array) -> None:
    """Add to out[j, :, i] the shift of Gaussian j's last coordinates, given its first, B[:, i]."""
    given_count, n = B.shape
    for j in range(len(factors)):
        _whiten_block(B, n, origins[j, :given_count], factors[j], Y)
        for a in range(out.shape[1]):
            for b in range(given_count):
                for i in range(n):
                    out[j, a, i] += factors[j, given_count + a, b] * Y[b, i]


# -- Binning and low-discrepancy points ------------------------------------------------------------

_LOOKUP_SIZE = 2048  # cells of a lookup table, which pays for more values than this


def _find_bin_indices(edges: _Array, values: _Array) -> _Array:
    """Return the i with edges[i] <= value < edges[i + 1], clipped to the first and last bin.

    A uniform lookup table resolves each value whose cell contains no edge.
    """
    inner = edges[1:-1]
    if len(values) < _LOOKUP_SIZE:
        return inner.searchsorted(values, "right")
    grid, step = np.linspace(edges[0], edges[-1], _LOOKUP_SIZE, retstep=True)
    grid_bins = inner.searchsorted(grid, "right")
    lookup = np.where(grid_bins[:-1] == grid_bins[1:], grid_bins[:-1], -1)
    indices = lookup.take(((values - edges[0]) / step).astype(np.intp), mode="clip")
    unresolved = np.flatnonzero(indices < 0)
    indices[unresolved] = inner.searchsorted(values[unresolved], "right")
    return indices


def _generate_kronecker_points(n: int, d: int, skip: int = 0) -> _Array:
    """Return n low-discrepancy points in the unit cube: multiples of the square roots of primes."""
    primes = (p for p in count(2) if all(p % q for q in range(2, math.isqrt(p) + 1)))
    X = 0.5 + np.arange(skip + 1, skip + n + 1)[:, None] * np.sqrt(list(islice(primes, d)))
    X -= np.floor(X)
    return X


# ==================================================================================================
# C Threads and the compile cache
# ==================================================================================================
# -- Threads ---------------------------------------------------------------------------------------

_MIN_THREADED_NANOSECONDS = 5e5  # five times the cost of starting a pool
_MAX_CHUNK_NANOSECONDS = 2e7  # bounds the latency of Ctrl-C
_MIN_CHUNK_COUNT = 8  # balances the load between threads


def _get_thread_count() -> int:
    """Return numba's thread count, or 1 inside `_map_threads`, so that pools do not nest."""
    if hasattr(threading.current_thread(), "svmeda_cancelled"):
        return 1
    try:
        numba.threading_layer()  # set_num_threads starts the layer; we must not, since it is slow
    except ValueError:
        return numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
    return numba.get_num_threads()


def _raise_if_cancelled() -> None:
    """Propagate Ctrl-C to a pool thread, which receives no signals. Long loops call this."""
    cancelled = getattr(threading.current_thread(), "svmeda_cancelled", None)
    if cancelled and cancelled.is_set():
        raise KeyboardInterrupt


def _map_threads[T](task: Callable[[Any], T], items: Sequence[Any], threaded: bool) -> list[T]:
    """Map `task` over `items` on a pool that includes this thread and ends with the call."""
    thread_count = min(_get_thread_count(), len(items)) if threaded else 1
    if thread_count < 2:
        return [task(item) for item in items]
    results: list[Any] = [None] * len(items)
    queue = iter(range(len(items)))
    cancelled = threading.Event()

    def drain_queue() -> None:
        attributes = vars(threading.current_thread())  # a threading.local cannot be cloudpickled
        attributes["svmeda_cancelled"] = cancelled
        try:
            for index in queue:
                _raise_if_cancelled()
                results[index] = task(items[index])
        finally:
            del attributes["svmeda_cancelled"]

    with ThreadPoolExecutor(thread_count - 1) as pool:
        try:
            futures = [pool.submit(drain_queue) for _ in range(thread_count - 1)]
            drain_queue()
            for future in futures:
                future.result()
        finally:
            cancelled.set()
    return results


def _run_in_chunks(task: Callable[[slice], Any], n: int, row_nanoseconds: float) -> None:
    """Call `task` on slices that cover n rows, in threads if the total time justifies them."""
    _raise_if_cancelled()
    if n * row_nanoseconds < _MIN_THREADED_NANOSECONDS:
        task(slice(0, n))
        return
    size = min(n / _MIN_CHUNK_COUNT, _MAX_CHUNK_NANOSECONDS / row_nanoseconds)
    size = _round_up(math.ceil(size), _BLOCK_SIZE)
    _map_threads(task, [slice(start, start + size) for start in range(0, n, size)], threaded=True)


def _round_up(n: int, multiple: int) -> int:
    return n + -n % multiple


def _split_rows(n: int, row_size: int, max_elements: int = 1_000_000) -> list[slice]:
    """Return slices that cover n rows of `row_size` elements, with about `max_elements` in each."""
    step = max(max_elements // row_size, 1)
    return [slice(start, start + step) for start in range(0, max(n, 1), step)]


# -- Processes and progress ------------------------------------------------------------------------


def _map_on_processes(pool: Any, count: int, work: Any, items: Sequence[Any]) -> Iterator[Any]:
    try:
        yield from pool.map(work, items, chunksize=math.ceil(len(items) / (16 * count)))
    except BrokenProcessPool as error:
        raise RuntimeError(
            "a worker process died. Either the function crashed it, or it could not import the "
            "function: define that in a module and not in a notebook, and start the search under "
            "`if __name__ == '__main__':`. Use workers=1 to see any error of the function's own"
        ) from error


def _map_checked(mapper: Callable[..., Any], work: Any, items: Sequence[Any]) -> Iterator[Any]:
    for result in mapper(work, items):
        if hasattr(result, "result"):
            raise TypeError(
                "workers must return results, as `map` does, and not futures. "
                "With Dask, pass workers=client.get_executor().map"
            )
        yield result


@contextmanager
def _open_mapper(workers: Any, payload: Any) -> Iterator[Callable[..., Iterable[Any]]]:
    """The map that `workers` stands for. Processes will have to be sent the `payload`."""
    if callable(workers):
        yield partial(_map_checked, workers)
        return
    if workers == 1:
        yield map
        return
    max_count = 61 if sys.platform == "win32" else math.inf  # Windows cannot wait on more
    workers = min(os.process_cpu_count() or 1, max_count) if workers == -1 else workers
    count = _validate_count(workers, "workers, unless -1,", 1, max_count)
    try:
        pickle.dumps(payload)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"workers={workers} must pickle the function to send it to other processes, and "
            f"cannot ({error}). Define it with `def` at the top level of a module and pass its "
            "data in `args`, or use threads: workers=ThreadPoolExecutor().map"
        ) from error
    pool = ProcessPoolExecutor(count)
    try:
        yield partial(_map_on_processes, pool, count)
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a slow function
        raise
    pool.shutdown()


class _ProgressLine:
    """A line that is rewritten in place, in a terminal or a notebook, if there is a `stream`."""

    INTERVAL = 0.1  # seconds

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.last_update = -math.inf
        self.width = 0

    def show(self, describe: Callable[[], str], last: bool = False) -> None:
        if self.stream and (last or time.monotonic() > self.last_update + self.INTERVAL):
            text = describe()
            print(f"\r{text:<{self.width}}", end="\n" if last else "", file=self.stream, flush=True)
            self.last_update = time.monotonic()
            self.width = len(text)

    def collect[T](self, results: Iterable[T], total: int, unit: str) -> list[T]:
        """Return the results as a list, and show their count as they arrive."""
        items: list[T] = []
        for result in results:
            items.append(result)
            self.show(lambda: f"{len(items):,} of {total:,} {unit}", last=len(items) == total)
        return items


# -- The compile cache -----------------------------------------------------------------------------
# This code uses private hooks of numba. They only save time, so any failure in one is suppressed.


def _hash_source() -> str | None:
    """Return a checksum of this file, or None if there is no file, as in a notebook cell."""
    try:
        with open(_hash_source.__code__.co_filename, "rb") as source:
            return f"{zlib.crc32(source.read()):08x}"
    except OSError:
        return None


_SOURCE_HASH = _hash_source()
_IS_IMPORTABLE = getattr(sys.modules.get(__name__), "__dict__", None) is globals()


class _FaultTolerantCache:
    """A function's disk cache, in which a corrupt file or a full disk costs only a compilation."""

    def __init__(self, cache: Any, needs_runtime: bool) -> None:
        self.cache = cache
        # Code that does not allocate can load without the compiler, which is slow to import.
        self.loaders = ["load_overload"] if needs_runtime else ["_load_overload", "load_overload"]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)

    def load_overload(self, *args: Any, **kwargs: Any) -> Any:
        for loader in self.loaders:
            with suppress(Exception):
                overload = getattr(self.cache, loader)(*args, **kwargs)
                if overload is None or overload.signature.args == tuple(args[0]):
                    return overload
        with suppress(Exception):
            self.cache.flush()
        return None

    def save_overload(self, *args: Any, **kwargs: Any) -> None:
        with suppress(Exception):
            self.cache.save_overload(*args, **kwargs)


@contextmanager
def _pause_garbage_collector() -> Iterator[None]:
    """Compiling allocates so many objects that collections would take much of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _configure_dispatcher(dispatcher: Any, is_inner: bool) -> None:
    """Make a jitted function fast to compile, and cache it on disk where that is safe.

    A cache entry imports the module that wrote it, so entries are named after the module, and one
    that cannot be imported has none. The source hash keeps a failed write from leaving old code.
    """
    with suppress(Exception):  # without the runtime there is no allocation or reference counting
        options = {"_nrt": False, "no_cfunc_wrapper": True, "no_cpython_wrapper": is_inner}
        dispatcher.targetdescr.options.parse_as_flags(numba.core.compiler.Flags(), options)
        dispatcher.targetoptions.update(options)
    with suppress(Exception):
        dispatcher.compile = _pause_garbage_collector()(dispatcher.compile)
    if _SOURCE_HASH and _IS_IMPORTABLE and not is_inner:
        with suppress(Exception):
            needs_runtime = dispatcher.targetoptions.get("_nrt", True)
            tag = f"{__name__}.{_SOURCE_HASH}.{numba.__version__}.{needs_runtime:d}"
            dispatcher.py_func.__qualname__ = f"{tag}.{dispatcher.__name__}"  # names the files
            dispatcher.enable_caching()
            dispatcher._cache = _FaultTolerantCache(dispatcher._cache, needs_runtime)


for _dispatcher, _is_inner in _DISPATCHERS:
    _configure_dispatcher(_dispatcher, _is_inner)

if __name__ == "__main__" or not _IS_IMPORTABLE:
    # cloudpickle sends such a copy to other processes by value. It cannot serialise a lazy import,
    # and numba's copy of it cannot serialise the classes that annotations refer to.
    _globals = globals().copy()
    globals().update({k: v.resolve() for k, v in _globals.items() if type(v) is LazyImportType})
    for _dispatcher, _ in _DISPATCHERS:
        getattr(_dispatcher, "py_func", _dispatcher).__annotations__ = {}


# ==================================================================================================
# D Serialisation
# ==================================================================================================
# A pickle holds an object's public attributes, and in place of its private ones an explicit state
# with the keys below. examples/docs/stored-format.md documents them. No pickle names a private
# class or field, so those can be renamed freely. Pickles do name `_open_stored` and `_read_state`.

_FORMAT = 4
_KIND = "svmeda kind"  # the key that marks a dict as a serialised object


class _Batch(NamedTuple):
    """Stored points in the user's units, with their objective and any constraints in tolerances."""

    points: _Array
    values: _Array
    constraints: Any = None

    @classmethod
    def from_outputs(cls, points: _Array, outputs: _Array) -> _Batch:
        return cls(points, outputs[:, 0], outputs[:, 1:] if outputs.shape[1] > 1 else None)

    def get_outputs(self) -> _Array:
        return np.column_stack([part for part in self[1:] if part is not None])


_ESTIMATOR_KEYS = {"column_names": "_names", "sklearn_settings": "_sklearn_settings"}
_STATE_KEYS = {  # by `_state_kind`: the attribute that each key stands for
    "density": _ESTIMATOR_KEYS
    | {"mixture": "_mixture", "schema": "_schema", "posterior": "_posterior"}
    | {"flat": "_is_flat", "plot_data": "_plot_data", "tube": "_tube"},
    "machine": _ESTIMATOR_KEYS
    | {"shift": "_shift", "scale": "_scale", "expansion": "_expansion", "bias": "_bias"}
    | {"coef": "_coef", "projection": "_projection"},
    "sampler": {"density": "_pdf", "bounds": "_bounds", "vectorized": "_vectorized"}
    | {"bound": "_bound", "hints": "_hints", "log": "_log", "scan": "_scan"}
    | {"args": "_args", "disp": "_disp"},
    "search": {"search": "_search"},
    "problem": {},
    "report": {"traces": "_curves"},
}
_COLUMN_KEYS = "dtype time_format levels"
_RECORDS: dict[str, tuple[Any, str]] = {  # by kind: the class, and a key for each of its fields
    "mixture": (_Mixture, "weights scales offsets groups origins factors level_probabilities"),
    "posterior": (_Posterior, "clusters dofs draws"),
    "transform": (_Transform, "low high scale inset spline boundary_corrections"),
    "boundary correction": (_BoundaryCorrection, "direction bound width marginal end mass"),
    "spline": (_Spline, "x y slopes"),
    "schema": (_Schema, "columns sums"),
    "time format": (_TimeFormat, "dtype zone"),
    "continuous column": (_ContinuousColumn, f"{_COLUMN_KEYS} level_tolerance transform"),
    "grid column": (
        _GridColumn,
        f"{_COLUMN_KEYS} level_tolerance transform step origin calibration",
    ),
    "discrete column": (_DiscreteColumn, f"{_COLUMN_KEYS} labels unseen_probability"),
    "tube": (_TubePlot, "column cuts F eps fitted"),
    "kernel": (_KernelFunction, "function gamma degree coef0"),
    "expansion": (_KernelExpansion, "kernel centres alpha"),
    "batch": (_Batch, "points values constraints"),
    "constraint": (_Constraint, "function args low high keep_feasible"),
}
_RECORD_KINDS = {cls: kind for kind, (cls, _) in _RECORDS.items()}
_NAMED_CLASSES = {  # some pickles have these names in place of a class
    "distribution": Distribution,
    "standard problem": Problem,
    "own problem": Problem,
    "report": Report,
}


def _encode(value: Any) -> Any:
    """Replace each record in `value` with a dict. The user's own objects are left to pickle."""
    if type(value) is list:
        return [_encode(item) for item in value]
    if type(value) is _Search:
        fields = _export_search(value)
        return {_KIND: "search"} | {key: _encode(field) for key, field in fields.items()}
    if kind := _RECORD_KINDS.get(type(value)):
        names = zip(_RECORDS[kind][1].split(), value.__match_args__, strict=True)
        return {_KIND: kind} | {key: _encode(getattr(value, name)) for key, name in names}
    return value


def _decode(value: Any) -> Any:
    """Invert `_encode`. A field whose key is absent takes its default."""
    if type(value) is list:
        return [_decode(item) for item in value]
    if not (type(value) is dict and _KIND in value):
        return value
    if value[_KIND] == "search":
        return _import_search({key: _decode(field) for key, field in value.items()})
    cls, keys = _RECORDS[value[_KIND]]
    names = zip(keys.split(), cls.__match_args__, strict=True)
    return cls(**{name: _decode(value[key]) for key, name in names if key in value})


class _PickleState(dict[str, Any]):
    """An object's attributes, which are encoded when this dict is pickled or deep-copied.

    So a subclass's `__getstate__` and `__setstate__` both see ordinary attributes.
    """

    def __init__(self, kind: str, attributes: dict[str, Any]) -> None:
        super().__init__(attributes)
        self.kind = kind

    def __reduce__(self) -> tuple[Any, ...]:
        others = {name: value for name, value in self.items() if name != _FORMAT_ATTRIBUTE}
        names = {key: name for key, name in _STATE_KEYS[self.kind].items() if name in others}
        state = {key: _encode(others.pop(name)) for key, name in names.items()}
        return _read_state, (self.kind, state, others)


def _read_state(kind: str, state: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
    """Return an object's attributes, given its explicit state and its other attributes."""
    private = {_STATE_KEYS[kind][key]: _decode(value) for key, value in state.items()}
    return others | private | {_FORMAT_ATTRIBUTE: _FORMAT}


def _open_stored(format_number: int, fields: dict[str, Any]) -> Any:
    """Create an object. From format 4 its state follows, so that reference cycles can close."""
    if format_number > _FORMAT:
        raise pickle.UnpicklingError(
            f"this object was stored in format {format_number} by a newer svmeda. "
            f"This copy, {__version__}, reads formats up to {_FORMAT}; replace it to open this"
        )
    fields = dict(fields)
    cls = fields.pop(_KIND)
    restored: Any = object.__new__(_NAMED_CLASSES.get(cls, cls))
    if format_number < 4:
        kind = restored._state_kind
        vars(restored).update(_read_state(kind, *_migrate_object(format_number, kind, fields)))
    return restored


# -- Searches --------------------------------------------------------------------------------------
# The state of a search has its results, with points in the user's units. It also has a snapshot,
# from which the same source code resumes exactly: a pickled population, or else a log to replay.

_SNAPSHOT_TAG = _SOURCE_HASH or os.urandom(8).hex()  # pasted code can trust only its own process


def _list_references(options: dict[str, Any], constraints: list[_Constraint]) -> dict[Any, Any]:
    """Return what a snapshot stores by reference: this file's classes, and the user's objects."""
    classes = {name: value for name, value in globals().items() if isinstance(value, type)}
    user_objects = {name: options.get(name) for name in ("model", "selection")}
    return classes | user_objects | dict(enumerate(constraints))


def _export_search(search: _Search) -> dict[str, Any]:
    scheduler, noise, batch = search.scheduler, search.noise, search.batch
    options, constraints = vars(search.options).copy(), search.constraints.constraints
    keys = {id(item): key for key, item in _list_references(options, constraints).items()}
    pickler = pickle.Pickler(snapshot := io.BytesIO())
    pickler.persistent_id = lambda item: keys.get(id(item))  # type: ignore[method-assign]
    pickler.dump(search if search.log is None else (search.origin, search.constraints, search.log))
    best, answer = (
        point and _Batch.from_outputs(point.x[None], point.outputs[None])
        for point in (search.best, noise.answer)
    )
    evaluated = None
    if scheduler.cache:
        X = np.array([np.frombuffer(key) for key in scheduler.cache])
        evaluated = _Batch.from_outputs(X, np.array(list(scheduler.cache.values())))
    elite = scheduler.get_elite()
    return {
        "options": options,
        "constraints": constraints,
        "tolerances": search.constraints.tolerances,
        "rng": copy.deepcopy(scheduler.rng),
        "nfev": search.nfev,
        "nan_count": search.nan_count,
        "history": np.array(search.history),
        "best": best,
        "noise": [answer, noise.error, noise.answer_count],
        "is_noisy": noise.is_present,
        "is_verified": noise.is_verified,
        "pending": batch and search.get_pending(math.inf)[1],
        "completed": None,
        "minima": _Batch(*search.list_minima()),
        "evaluated": evaluated,
        "elite": _Batch(elite, np.full(len(elite), np.nan)),
        "stop_reason": scheduler.stop_reason,
        "interruption": search.interruption,
        "source": _SNAPSHOT_TAG,
        "snapshot": snapshot.getvalue(),
    }


def _import_search(state: dict[str, Any]) -> _Search:
    if state.get("source") != _SNAPSHOT_TAG:
        return _restore_search(state, _ConstraintSet(state["constraints"], state["tolerances"]))
    unpickler = pickle.Unpickler(io.BytesIO(state["snapshot"]))
    references = _list_references(state["options"], state["constraints"])
    unpickler.persistent_load = references.get  # type: ignore[method-assign]
    if isinstance(snapshot := unpickler.load(), _Search):
        return snapshot
    search = _import_search(state | {"source": None})
    search.origin, search.constraints, search.log = snapshot
    search.is_stale = True  # the replay waits until the search continues
    return search


def _restore_search(state: dict[str, Any], constraints: _ConstraintSet) -> _Search:
    """Start a search with the stored result, pending rows and budget, and the elite as x0."""
    options = _Options(**state["options"])
    if nfev := state.get("nfev"):
        points = np.vstack([state["best"].points, state["elite"].points])
        options.x0 = points[np.sort(np.unique(points, axis=0, return_index=True)[1])]
        options.x0 = options.x0[: max(len(points) - 1, 1)]  # the population keeps its size
    search = _Search(options, constraints, copy.deepcopy(state["rng"]))
    search.origin = {key: value for key, value in state.items() if key != "snapshot"}
    scheduler, noise = search.scheduler, search.noise
    if state.get("pending") is not None:
        done_count = len(state["completed"].values) if state["completed"] else 0
        size = options.batch and options.batch - done_count % options.batch
        search.batch = _PendingBatch(state["pending"][done_count:][:size].copy(), 0, done_count > 0)
    if not nfev:
        return search

    if scheduler.region:
        scheduler.region.x0 = state["best"].points
    search.nfev = scheduler.nfev = nfev
    search.nan_count, search.interruption = state["nan_count"], state["interruption"]
    search.history.extend(state["history"])
    answer, noise.error, noise.answer_count = state.get("noise", [None, 0.0, 0])
    search.best = scheduler.best = _to_incumbent(state["best"])
    noise.answer = answer and _to_incumbent(answer)
    noise.is_present |= state.get("is_noisy", answer is not None)
    noise.is_verified, scheduler.stop_reason = state.get("is_verified", True), state["stop_reason"]
    if scheduler.cache is not None and (evaluated := state.get("evaluated")):
        scheduler.record_results(evaluated.points, evaluated.get_outputs(), search.best)
    if minima := state["minima"]:
        scheduler.minima.points = scheduler.space.encode(minima.points)
        scheduler.minima.values = minima.values
    return search


def _to_incumbent(batch: _Batch) -> _Incumbent:
    outputs = batch.get_outputs()[0]
    return _Incumbent(batch.points[0], outputs, _compute_rank(outputs))


def _replay_search(stale: _Search) -> _Search:
    """Rebuild a search from its log. If this machine rounds differently, restore its state."""
    search = _restore_search(stale.origin, stale.constraints)
    for search.options.max_evals, checksum, rows, outputs in stale.log or ():
        if zlib.crc32(search.get_batch().X) != checksum:
            return _restore_search(_export_search(stale), stale.constraints)
        search.record(rows, outputs)
    search.options.max_evals, search.interruption = stale.options.max_evals, stale.interruption
    return search


# -- Migrations ------------------------------------------------------------------------------------
# Formats 1 to 3 stored each object as a dict of its kind and its private fields. Unnumbered pickles
# stored the objects themselves. The names below are those of the old formats, and never change.

_OLD_KINDS = {"shelf": "boundary correction", "curve": "spline", "tube picture": "tube"}
_OLD_RECORD_KEYS = {
    "mixture": {"owner": "groups", "tables": "level_probabilities"},
    "support": {"unit": "scale", "shelves": "boundary_corrections", "curves": "spline"},
    "shelf": {"inward": "direction", "margin": "marginal"},
    "column": {"slack": "level_tolerance"},
    "kernel": {"kind": "function"},
    "search": {"arguments": "options", "nans": "nan_count", "done": "completed"}
    | {"known": "evaluated", "ending": "stop_reason", "source": "old_source"},
}
_OLD_ESTIMATOR_KEYS = {"_names": "column_names", "_settings": "sklearn_settings"}
_OLD_STATE_KEYS = {
    "density": _OLD_ESTIMATOR_KEYS
    | {"_mixture": "mixture", "_layout": "schema"}
    | {"_flat": "flat", "_shown": "plot_data", "_picture": "tube"},
    "machine": _OLD_ESTIMATOR_KEYS
    | {"_shift": "shift", "_scale": "scale", "_expansion": "expansion", "_b": "bias"}
    | {"_slopes": "coef", "_projection": "projection"},
    "sampler": {"_pdf": "density"}
    | {f"_{key}": key for key in ("bounds", "vectorized", "bound", "hints", "log", "scan")},
    "search": {"_search": "search"},
    "report": {"_steps": "traces"},
}


def _migrate_value(number: int, value: Any) -> Any:
    """Convert a field of format 1, 2 or 3."""
    if type(value) is list:
        return [_migrate_value(number, item) for item in value]
    if not (type(value) is dict and _KIND in value):
        return value
    if (kind := value[_KIND]) == "generator":
        bit_generator = getattr(np.random, value["bit_generator"])()
        bit_generator.state = {key: field for key, field in value.items() if key != _KIND}
        return np.random.Generator(bit_generator)
    if not isinstance(kind, str) or kind in _NAMED_CLASSES:
        return _open_stored(number, value)
    keys = _OLD_RECORD_KEYS.get(kind, {})
    fields = {keys.get(name, name): _migrate_value(number, field) for name, field in value.items()}
    return fields | {_KIND: _OLD_KINDS.get(kind, kind)}


def _migrate_object(number: int, kind: str, old: dict[str, Any]) -> tuple[Any, Any]:
    """Return the explicit state and the other attributes. Format 0 is an unnumbered pickle."""
    old = _convert_unnumbered(kind, dict(old)) if number == 0 else old
    old = {name: _migrate_value(number, value) for name, value in old.items()}
    if kind == "search" and number in (1, 2):
        old = _convert_format_2_search(old)
    if kind == "search" and old["_search"]["options"]["variant"] == "classic":
        old["_search"]["options"]["elite_fraction"] = 0.2  # it was not an option
    if kind == "density" and "_support" in old:
        old["_layout"] = _convert_layout(old["_layout"], old.pop("_support"))
    if kind == "machine" and "alpha_" in old and number < 2:
        centres = old["_expansion"]["centres"]
        scale = np.where(old["_scale"] < np.inf, old["_scale"], 0)  # inf marks a constant column
        old["support_vectors_"], old["_b"] = old["_shift"] + scale * centres, old["intercept_"]
        has_coef = old["_expansion"]["kernel"]["function"] == "linear" and not old["_shift"].any()
        old["_slopes"] = old["alpha_"].T @ centres / old["_scale"] if has_coef else None
    if kind == "machine" and "_axes" in old:
        axes, origin = old.pop("_axes"), old.pop("_origin", None)
        old["_projection"] = None if axes is None else (axes, origin)
    keys = _OLD_STATE_KEYS.get(kind, {})
    return {key: old.pop(name) for name, key in keys.items() if name in old}, old


def _convert_layout(layout: dict[str, Any], support: dict[str, Any]) -> dict[str, Any]:
    """Return the schema, in which each continuous column has its part of the old support."""
    columns, coordinates = [], count()
    keys = {"low", "high", "scale", "inset", "spline", "boundary_corrections"} & set(support)
    for column in layout["columns"]:
        kind = "discrete column"
        if column.get("continuous", True):
            kind = "grid column" if column.get("whole") else "continuous column"
            c = next(coordinates)
            transform = {key: support[key][c] for key in keys if len(support[key])}
            column = column | {"transform": transform | {_KIND: "transform"}}
        columns.append(column | {_KIND: kind})
    return layout | {_KIND: "schema", "columns": columns}


def _build_batch(points: _Array, values: Any, constraints: Any = None) -> dict[str, Any]:
    return {_KIND: "batch", "points": points, "values": values, "constraints": constraints}


def _unscale_batch(batch: Any, low: _Array, high: _Array, integer: _Array) -> dict[str, Any]:
    """Map a batch from the unit cube of the free variables to the user's units."""
    points, free = np.tile(low, (len(batch["points"]), 1)), low < high
    offsets = batch["points"][:, : free.sum()] * (high - low + integer)[free]
    points[:, free] += np.where(integer[free], np.floor(offsets), offsets)
    return batch | {"points": np.minimum(points, high)}


def _build_swarm_options(size: int, inertia: Any, *others: Any) -> dict[str, Any]:
    cognitive, social, max_speed, ring = others
    options = {"variant": "swarm", "population": size, "inertia": inertia, "max_speed": max_speed}
    topology = "ring" if ring else "global"
    return options | {"cognitive": cognitive, "social": social, "topology": topology}


def _build_search(old: dict[str, Any], box: Any, options: Any, state: Any) -> dict[str, Any]:
    """Add the fields that unnumbered pickles and formats 1 and 2 have in common."""
    low, high, integer = box
    is_new = old["_nfev"] == (len(state["completed"]["values"]) if state["completed"] else 0)
    options |= {
        "bounds": list(zip(low.tolist(), high.tolist(), strict=True)),
        "integrality": integer,
        "x0": old["_x0"] if is_new else np.empty((0, len(low))),
        "max_evals": old["_max_evals"] if old["_max_evals"] < math.inf else None,
        "target": old["_target"],
    }
    state |= {_KIND: "search", "options": options, "rng": old["_rng"], "nfev": old["_nfev"]}
    state |= {key: state[key] and _unscale_batch(state[key], *box) for key in ("elite", "minima")}
    return {name: old[name] for name in old if not name.startswith("_")} | {"_search": state}


def _convert_format_2_search(old: dict[str, Any]) -> dict[str, Any]:
    """Format 1 is the same."""
    space, policy, asked = old["_space"], old["_policy"], old["_asked"]
    is_unlimited = old["_max_evals"] == math.inf and old["_target"] is None
    has_converged = is_unlimited and policy.get("settled")
    converged = "fresh starts keep ending at the same minimum"
    empty = _build_batch(np.empty((0, space["d"])), np.empty(0))
    state = {key: old[f"_{key}"] for key in ("constraints", "history", "best", "interruption")} | {
        "tolerances": old["_limits"] and old["_limits"]["tolerances"],
        "nan_count": old["_nans"],
        "pending": asked and asked["in_bounds"],
        "completed": asked and asked["done"],
        "minima": policy["archive"]["found"] if "archive" in policy else None,
        "elite": (policy.get("population") or old["_run"]).get("elite", empty),
        "stop_reason": converged if has_converged else old["_ending"],
    }
    if old["_memory"] and (known := old["_memory"]["known"]):
        points = np.array([np.frombuffer(key) for key in known])
        values, rows = map(np.array, zip(*known.values(), strict=True))
        state["evaluated"] = _build_batch(points, values, rows if rows.ndim == 2 else None)
    if swarm := policy.get("settings"):
        inertia = swarm["first_inertia"], swarm["last_inertia"]
        others = (swarm[key] for key in ("cognitive", "social", "max_speed", "ring"))
        options = _build_swarm_options(swarm["particles"], inertia, *others)
    else:
        model = policy["model"]
        name = "gaussian" if model["correlated"] else "univariate"
        name = "svm" if model["svm"] else "parzen" if model["kernels"] else name
        variants = {"portfolio": "adaptive", "classic policy": "classic"}
        variant = variants.get(policy[_KIND], "niching")
        size = policy["offspring"] if variant == "classic" else round(policy["largest"] / 30)
        options = {"variant": variant, "population": size, "model": model["estimator"] or name}
    return _build_search(old, (space["low"], space["high"], space["whole"]), options, state)


class _Placeholder(tuple[Any, ...]):
    """It receives the fields of a class that an unnumbered pickle names, by position or name."""

    shown = None  # a method of `_Layout`, to which a sampler refers

    def __new__(cls, *fields: Any) -> _Placeholder:
        return super().__new__(cls, fields)

    def __bool__(self) -> bool:
        return True


_RETIRED_NAMES = (  # a name that is still in use gets the old fields in the same way
    "_AdaptiveGeneration _Box _CellSource _Fit _Function _FunctionTarget _Generation _Kernel "
    "_Column _Kernels _Layout _Shelf _Support _MixtureTarget _OwnEnvelope _Problem _Regions "
    "_FittedSource _Round _Solution _Stretched _UserDensity _shrink_within"
)
_RENAMED_CLASSES = {
    "_Density": "distribution",
    "_Distribution": "distribution",
    "_Problem": "standard problem",
    "_StandardProblem": "standard problem",
    "_OwnProblem": "own problem",
    "_Report": "report",
}


def __getattr__(name: str) -> type:
    """Resolve the classes that unnumbered pickles name."""
    if name in _RENAMED_CLASSES:
        return _NAMED_CLASSES[_RENAMED_CLASSES[name]]
    if name in _RETIRED_NAMES.split():
        return _Placeholder
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _tag_fields(kind: str, old: Any, names: str = "") -> dict[str, Any]:
    """Return an object as format 1 would store it. `names` are the fields of a tuple."""
    return {_KIND: kind} | (dict(zip(names.split(), old, strict=False)) if names else vars(old))


def _convert_unnumbered(kind: str, old: dict[str, Any]) -> dict[str, Any]:
    """Convert any object of version 0.1.0, and the samplers and problems of 0.2.0."""
    if kind == "search":
        return _convert_unnumbered_search(old)
    if kind == "sampler":
        public = {name: old[name] for name in old if not name.startswith("_")}
        return {"nfev": 0, "log_integral": math.nan} | public | _convert_unnumbered_sampler(old)
    if kind == "report":  # without its cached properties
        return {name: old[name] for name in ("records", "tolerance", "_steps")}
    if function := old.pop("_function", None):
        old |= {"func": function.func, "vectorized": function.vectorized}
    if "_box" in old:
        old |= _convert_unnumbered_density(vars(old["_mixture"]), old.pop("_box"))
    if "_leader" in old:
        _, (beta, _, _), tube, masses = old.pop("_leader")
        fields = old.pop("_cut_column"), old.pop("_cuts"), tube.F, tube.eps[1:], masses @ beta
        old["_picture"] = _tag_fields("tube", fields, "column cuts F eps fitted")
        old["support_regions_"] = old.pop("support_")
    if "_centres" in old:
        parts = _tag_fields("kernel", old.pop("_kernel")), old.pop("_centres"), old["alpha_"]
        old["_expansion"] = _tag_fields("expansion", parts, "kernel centres alpha")
    return old


def _convert_unnumbered_density(mixture: dict[str, Any], box: Any) -> dict[str, Any]:
    support = _tag_fields("support", box, "" if vars(box) else "low high unit inset")
    support["shelves"] = [
        [_tag_fields("shelf", shelf, "inward bound width margin end mass") for shelf in shelves]
        for shelves in support.get("shelves", [])
    ]
    for shelf in sum(support["shelves"], []):  # noqa: RUF017
        shelf["margin"] = _tag_fields("mixture", shelf["margin"])
    layout = {_KIND: "layout", "columns": [{_KIND: "column"}] * len(support["low"])}
    return {"_mixture": {_KIND: "mixture"} | mixture, "_support": support, "_layout": layout}


def _convert_unnumbered_search(old: dict[str, Any]) -> dict[str, Any]:
    if "_swarm" in old:
        elite = _build_batch(old["_swarm"][2], old["_records"])
        size = len(old["_records"])
        options = _build_swarm_options(size, old["_inertia"], *old["_pulls"], old["_ring"])
    else:
        stages = old["_stages"]
        elite = _build_batch(stages.elite, stages.values)
        variant = "adaptive" if hasattr(stages, "path") else "classic"
        size = stages.smallest if variant == "adaptive" else stages.offspring
        options = {"variant": variant, "population": size, "model": stages.model}
    collapsed = "the population has collapsed, so it can find nothing new"
    state = dict.fromkeys(["tolerances", "completed"]) | {
        "constraints": [],
        "nan_count": 0,
        "history": old["_history"][: old["_nit"]].ravel(),
        "best": _build_batch(old["_x"][None], np.array([old["_fun"]])),
        "pending": old["_asked"] and old["_asked"][1],
        "minima": _build_batch(elite["points"][:0], np.empty(0)),
        "elite": elite,
        "stop_reason": collapsed if "collapsed" in old["_reason"] else "",
        "interruption": "",
    }
    box = old["_low"], old["_high"], np.zeros(len(old["_low"]), bool)
    return _build_search(old, box, options, state)


def _convert_unnumbered_sampler(old: Any) -> dict[str, Any]:
    """Recover the constructor's arguments from the envelope, which is all that was stored."""
    source, density = old.get("_source", (old.get("_envelope"), None)), old.get("_density")
    if hasattr(source, "round"):  # a mixture envelope, which has a kernel on each mode
        fit, target, low, high = source.round[0], source.target, density.low, density.high
        Y = fit.origins[fit.owner] + np.matvec(fit.factors[fit.owner], fit.offsets)
        with np.errstate(all="ignore"):  # a bounded variable was transformed by a logit or a log
            X = np.where(target.has_low, low + np.exp(Y), high - np.exp(Y))
            X = np.where(target.both, low + (high - low) / (1 + np.exp(-Y)), X)
        fields = {"_hints": np.unique(np.where(target.bounded, X, Y), axis=0)}
    else:
        envelope, finish = source
        target = old["_target"] if "_target" in old else getattr(envelope, "target", ())
        if "hints" not in dir(target):
            return _convert_unnumbered_fit_sampler(envelope, finish, target, old["_flat"])
        low, high = target.low, density.high if density else target.low + target.width
        fields = {"_hints": low + target.width * target.hints}
        if envelope.bound:
            fields["_bound"] = target.log_unit if density and density.log else envelope.bound
    if density:
        fields |= {"_log": density.log, "nfev": density.nfev}
        fields |= {"_pdf": density.function.func, "_vectorized": density.function.vectorized}
    else:
        fields["_pdf"], fields["_vectorized"], _ = target.function
    return fields | {"_bounds": np.column_stack([low, high])}


def _convert_unnumbered_fit_sampler(envelope: Any, finish: Any, target: Any, flat: bool) -> Any:
    if not target and not isinstance(finish, partial):  # it holds the density of a table
        draw, low, high, _ = envelope
        return {"_pdf": draw.__self__, "_bounds": np.column_stack([low, high])}
    box, low, high = finish.args if finish else (target.box, *target.ends)
    mixture = dict(vars(target.mixture if target else envelope[0].__self__))
    if target:  # its mixture is in whitened coordinates
        mixture["origins"] = target.centre + mixture["origins"] @ target.factor.T
        mixture["factors"] = target.factor @ mixture["factors"]
    model = _convert_unnumbered_density(mixture, box) | {_KIND: "distribution", "_names": None}
    model |= {"_flat": flat, "_shown": np.empty((0, len(low))), "n_features_in_": len(low)}
    return {"_pdf": _open_stored(1, model), "_bounds": np.column_stack([low, high])}


if __name__ == "__main__" and "__file__" in globals():  # not when pasted into a notebook
    _run_study()
