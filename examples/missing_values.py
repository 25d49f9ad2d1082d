"""Impute missing values with intervals, and predict a column. It needs pandas."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from svmeda import SVMDensity

complete = pd.read_csv(Path(__file__).parent / "data" / "faithful.csv")
length, wait = complete.columns
table = complete.mask(np.random.default_rng(0).random(complete.shape) < 0.2)
model = SVMDensity().fit(table)

low, median, high = model.impute(table, q=[0.05, 0.5, 0.95])
is_missing = table[wait].isna()
coverage = complete[wait].between(low[wait], high[wait])[is_missing].mean()
print(f"90% intervals hold {coverage:.0%} of the {is_missing.sum()} waits that were removed")
print(model.impute(pd.DataFrame({length: [2.0, 3.0, 4.5]})))  # an absent column is predicted

is_plotted = is_missing & table[length].notna()
errors = [(median - low)[wait][is_plotted], (high - median)[wait][is_plotted]]
plt.plot(table[length], table[wait], ".", color="0.7", label="complete rows")
plt.errorbar(
    table[length][is_plotted], median[wait][is_plotted], errors, fmt="o", ms=3, label="imputed"
)
plt.plot(complete[length][is_plotted], complete[wait][is_plotted], "C3x", label="removed")
plt.xlabel(length)
plt.ylabel(wait)
plt.legend()
plt.show()
