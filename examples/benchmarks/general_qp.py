"""Random weight-fitting problems, and their solution by Clarabel, a general QP solver."""

from collections.abc import Callable
from typing import NamedTuple, Self

import clarabel
import numpy as np
from scipy import sparse
from scipy.special import ndtr


class WeightProblem(NamedTuple):
    """The primal problem of svmeda's section 1, defined independently of svmeda."""

    A: np.ndarray
    F: np.ndarray
    u: np.ndarray
    n: int
    C: float
    epsilon: float

    @classmethod
    def draw_random(cls, regions: int, n: int, Cn: float, seed: int, epsilon: float = 0.3) -> Self:
        """Isotropic kernels on a sample of three clusters, and half-spaces through its points."""
        rng = np.random.default_rng(seed)
        d = rng.integers(1, 4)
        Z = rng.normal(size=(3, d))[rng.integers(0, 3, n)] + 0.4 * rng.normal(size=(n, d))
        w, u = rng.normal(size=(regions, d)), rng.dirichlet(np.full(n, 5.0))
        projections = w @ Z.T / np.linalg.norm(w, axis=1, keepdims=True)
        distances = projections[np.arange(regions), rng.integers(0, n, regions), None] - projections
        F = np.heaviside(distances, 0.5) @ u
        return cls(ndtr(distances / rng.uniform(0.25, 0.7)), F, u, n, Cn / n, epsilon)

    def compute_tube(self) -> tuple[np.ndarray, np.ndarray]:
        v = self.F * (1 - self.F) + 1 / self.n
        return self.epsilon * np.sqrt(v / self.n), len(v) * v / (self.C * self.n)

    def compute_objective(self, beta: np.ndarray) -> float:
        eps, r = self.compute_tube()
        excess = np.maximum(0, abs(self.F - self.A @ beta) - eps)
        return float(((beta - self.u) ** 2 / self.u).sum() + (excess**2 / r).sum()) / 2

    def prepare_clarabel(self, tol: float) -> Callable[[], np.ndarray]:
        """Return a call that solves for beta. The variables are beta - u and the residuals."""
        (P, m), (eps, r), eye = self.A.shape, self.compute_tube(), sparse.identity
        # One equality row each keeps A from appearing twice: A (beta - u) + inside + outside = rest
        rows = sparse.bmat(
            [
                [np.ones((1, m)), None, None],
                [self.A, eye(P), sparse.diags(np.sqrt(r))],
                [-eye(m), None, None],
                [None, eye(P), None],
                [None, -eye(P), None],
            ],
            "csc",
        )
        limits = np.concatenate([[0], self.F - self.A @ self.u, self.u, eps, eps])
        hessian = sparse.diags(np.concatenate([1 / self.u, np.zeros(P), np.ones(P)]), format="csc")
        cones = [clarabel.ZeroConeT(1 + P), clarabel.NonnegativeConeT(m + 2 * P)]
        settings = clarabel.DefaultSettings()
        settings.verbose, settings.tol_gap_rel, settings.tol_gap_abs = False, tol, tol
        settings.tol_feas = min(tol, 1e-4)
        data = hessian, np.zeros(m + 2 * P), rows, limits, cones, settings
        return lambda: self.u + np.array(clarabel.DefaultSolver(*data).solve().x[:m])
