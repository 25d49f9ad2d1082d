"""From a table of labels, flags, counts and measurements to synthetic rows. It needs pandas."""

from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

from svmeda import SVMDensity

penguins = pd.read_csv(Path(__file__).parent / "data" / "penguins.csv").dropna()
model = SVMDensity().fit(penguins)
print(model, "with the levels", model.levels_)
print(model.sample(5, seed=0, as_frame=True).round(1).to_string(index=False))

heavy_female = {"sex": "female", "body_mass_g": (4500, None)}
print(f"Probability of a female over 4.5 kg: {model.probability(heavy_female):.0%}")
species = model.conditional({"island": "Dream", "bill_length_mm": 43}).marginal("species")
for name in model.levels_["species"]:
    print(f"{name}, given a 43 mm bill on Dream: {species.pdf(name)[0]:.0%}")

model.marginal(["species", "bill_length_mm", "body_mass_g", "sex"]).plot()
plt.show()
