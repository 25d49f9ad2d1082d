"""Plot the classic EDA's model as it converges on a minimum of Himmelblau's function."""

import matplotlib.pyplot as plt
import numpy as np

from svmeda import EDA, problem

f = problem("himmelblau")
search = EDA(f.bounds, variant="classic", seed=0)
grid = np.stack(np.meshgrid(*np.linspace(*np.transpose(f.bounds), 200).T), -1)

figure, axes = plt.subplots(1, 4, figsize=(14, 3.8), layout="constrained")
for generation, ax in zip((1, 2, 3, 6), axes, strict=True):
    while search.result.nit < generation:
        X = search.ask()
        search.tell(X, f(X))
    ax.contourf(*grid.T.swapaxes(1, 2), np.log1p(f(grid)), 12, cmap="Greys", alpha=0.3)
    search.density.plot(ax)
    ax.scatter(*search.ask().T, s=8, color="C3", label="next draws")
    ax.set(xlim=(-5, 5), ylim=(-5, 5), title=f"Generation {generation}: {search.result.fun:.2g}")
axes[0].legend()
print(f"Best after {search.result.nfev} evaluations:", search.result.x.round(3))
plt.show()
