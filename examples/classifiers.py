"""Draw the boundaries that the five kernel classifiers find between three spiral arms."""

import matplotlib.pyplot as plt
import numpy as np

from svmeda import SVC, KernelBayes, KernelFisher, KernelMSE, KernelPerceptron

rng = np.random.default_rng(0)
y, radius = rng.integers(0, 3, 600), rng.uniform(0.2, 1, 600)
angle = 2 * np.pi * y / 3 + 3 * radius + rng.normal(0, 0.4, 600)
X = radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
grid_x, grid_y = np.meshgrid(*[np.linspace(-1.1, 1.1, 200)] * 2)

machines = SVC(), KernelFisher(), KernelPerceptron(), KernelMSE(), KernelBayes()
figure, axes = plt.subplots(1, 5, figsize=(15, 3.3), layout="constrained")
for machine, ax in zip(machines, axes, strict=True):
    machine.fit(X[:300], y[:300])
    title = f"{type(machine).__name__}: {machine.score(X[300:], y[300:]):.0%} on new points"
    labels = machine.predict(np.column_stack([grid_x.ravel(), grid_y.ravel()]))
    ax.pcolormesh(grid_x, grid_y, labels.reshape(grid_y.shape), alpha=0.25, cmap="brg")
    ax.scatter(*X[:300].T, c=y[:300], s=8, cmap="brg")
    ax.set(xticks=[], yticks=[], aspect="equal")
    ax.set_title(title, fontsize=11)
    print(title)
plt.show()
