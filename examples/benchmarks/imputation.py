"""`impute` against scikit-learn's imputers, on real tables with 15% of their cells removed."""

import warnings

import numpy as np
import pandas as pd
from sklearn.impute import IterativeImputer, KNNImputer

from fidelity import TABLES, load_table
from measure import print_table, run_grid, time_call
from svmeda import SVMDensity

MISSING_FRACTION, MAX_ROWS = 0.15, 1000
PEERS = {
    "KNNImputer": KNNImputer(),
    "IterativeImputer": IterativeImputer(random_state=0),
}


def draw_missing_mask(frame: pd.DataFrame, at_random: bool, rng: np.random.Generator) -> np.ndarray:
    """Unless `at_random`, one numeric column is complete, and its rank sets the probability."""
    if at_random:
        return rng.random(frame.shape) < MISSING_FRACTION
    name = frame.select_dtypes("number").nunique().idxmax()
    probabilities = 2 * MISSING_FRACTION * frame[name].rank(pct=True).to_numpy()[:, None]
    return (rng.random(frame.shape) < probabilities) & (frame.columns != name)


def score_table(at_random: bool, name: str) -> list[float]:
    """Return the coverage, and each method's error and seconds. Peers see labels as indicators."""
    warnings.simplefilter("ignore")
    frame = load_table(name)[:MAX_ROWS]
    numbers = frame.select_dtypes("number")
    if numbers.shape[1] < 2:
        return [np.nan] * (3 + 2 * len(PEERS))
    is_missing = pd.DataFrame(
        draw_missing_mask(frame, at_random, np.random.default_rng(0)), columns=frame.columns
    )
    given, scored = frame.mask(is_missing), is_missing[numbers.columns].to_numpy()
    truth = ((numbers - numbers.mean()) / numbers.std()).to_numpy()

    def fit_and_impute() -> tuple:
        model = SVMDensity().fit(given)
        return model, model.impute(given)

    (model, filled), seconds = time_call(fit_and_impute)
    errors = abs(filled[numbers.columns] - numbers) / numbers.std()
    low, high = (each[numbers.columns] for each in model.impute(given, [0.05, 0.95]))
    covered = ((low <= numbers) & (numbers <= high)).to_numpy()[scored].mean()
    results = [covered, errors.to_numpy()[scored].mean(), seconds]

    labels = [
        pd.get_dummies(frame[column], dtype=float).mask(is_missing[column], axis=0)
        for column in frame.columns.difference(numbers.columns)
    ]
    X = np.column_stack([np.where(scored, np.nan, truth), *labels])
    for imputer in PEERS.values():
        imputed, seconds = time_call(lambda imputer=imputer: imputer.fit_transform(X))
        results += [abs(imputed[:, : truth.shape[1]] - truth)[scored].mean(), seconds]
    return results


def format_row(at_random: bool, results: np.ndarray) -> list:
    results = results[~np.isnan(results[:, 0])]
    errors, seconds = results[:, 1::2], results[:, 2::2]
    return [
        "at random" if at_random else "where a column is high",
        len(results),
        *(f"{e:.3f}, {t:.2f} s" for e, t in zip(errors.mean(0), seconds.mean(0), strict=True)),
        f"{np.mean(errors[:, 0] / errors[:, 1:3].min(1)):.2f}",
        f"{results[:, 0].mean():.1%}",
    ]


if __name__ == "__main__":
    results = run_grid(score_table, (True, False), TABLES[::6])
    header = ["missing", "tables", "svmeda", *PEERS, "over the better peer", "coverage"]
    print_table(header, map(format_row, (True, False), results, strict=True))
