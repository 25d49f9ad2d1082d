"""Sample the posterior of a logistic regression, and test a quadratic term by the evidence."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from svmeda import RejectionSampler, SVMDensity

path = Path(__file__).parent / "data" / "faithful.csv"
length, wait = np.loadtxt(path, delimiter=",", skiprows=1).T
z, signs = (wait - 70) / 10, np.where(length > 3, 1, -1)  # a long eruption is the positive class
PRIOR_STD = 5.0  # of each coefficient


def compute_log_posterior(B: np.ndarray) -> np.ndarray:
    """Return the unnormalised log-posterior for rows of polynomial coefficients."""
    logits = np.polynomial.polynomial.polyval(z, B.T)
    log_prior = -0.5 * (B / PRIOR_STD) ** 2 - np.log(PRIOR_STD * np.sqrt(2 * np.pi))
    return log_prior.sum(1) - np.logaddexp(0, -signs * logits).sum(1)


for name, terms in ("quadratic", 3), ("linear", 2):
    sampler = RejectionSampler(
        compute_log_posterior, [(None, None)] * terms, vectorized=True, log=True
    )
    draws = sampler.sample(10_000, seed=0)
    print(f"{name}: log evidence {sampler.log_integral:.2f}, from {sampler.nfev:,} evaluations")

ax = SVMDensity().fit(draws).plot()
ax.set(xlabel="intercept", ylabel="slope", title=f"Log evidence {sampler.log_integral:.2f}")
plt.show()
