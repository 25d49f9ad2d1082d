"""Write your own EDA: population-based incremental learning (PBIL), on 100 bits."""

import numpy as np

from svmeda import eda


class PBIL:
    """One probability for each bit, which moves a little toward each generation's elite."""

    def __init__(self, bits: int, rate: float = 0.3) -> None:
        self.p = np.full(bits, 0.5)
        self.rate = rate

    def fit(self, X: np.ndarray) -> None:
        self.p += self.rate * (X.mean(0) - self.p)

    def sample(self, n: int, seed: int) -> np.ndarray:
        return np.random.default_rng(seed).random((n, len(self.p))) < self.p.clip(0.01, 0.99)


for name, model in ("PBIL", PBIL(100)), ("UMDA", "univariate"):
    result = eda(
        lambda x: -x.sum(),
        [(0, 1)] * 100,
        integrality=True,
        variant="classic",
        model=model,
        selection="tournament",
        population=100,
        target=-100,
        seed=0,
    )
    print(f"{name} set {-result.fun:.0f} bits in {result.nfev:,} evaluations")
