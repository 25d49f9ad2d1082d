"""The time of each public call, on small and large inputs, beside its nearest peer."""

import copy
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import optimize, stats
from sklearn import linear_model, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import KernelPCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import laplacian_kernel, polynomial_kernel, rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KernelDensity
from statsmodels.nonparametric.kernel_density import KDEMultivariate, KDEMultivariateConditional

import svmeda
from density_peers import fit_mixture_by_bic
from measure import compare_times, draw_clusters, print_table
from svmeda import ParzenDensity, RejectionSampler, SVMDensity

Case = tuple[str, str, Callable, Callable]  # the call's name, the peer's name, and both calls


def generate_fits(n: int) -> Iterator[Case]:
    for d in 1, 10, 30:
        Y = draw_clusters(n, d, 1)
        sweep = partial(fit_mixture_by_bic, Y)
        yield f"`fit`, {d}-D", "BIC sweep", partial(SVMDensity().fit, Y), sweep
    X, weights = abs(draw_clusters(n, 2, 1)), np.linspace(0.1, 1, n)
    bounded, sweep = SVMDensity(bounds=[(0, None)] * 2), partial(fit_mixture_by_bic, X)
    yield "`fit`, bounded", "BIC sweep", partial(bounded.fit, X), sweep
    yield "`fit`, weighted", "BIC sweep", partial(SVMDensity().fit, X, None, weights), sweep
    search = GridSearchCV(KernelDensity(), {"bandwidth": np.geomspace(0.05, 2, 8)})
    yield (
        "`ParzenDensity().fit`",
        "KernelDensity grid search on ≤ 2,000 rows",
        lambda: ParzenDensity().fit(X),
        lambda: search.fit(X[:2000]),
    )
    yield (
        "`ParzenDensity(0.3).fit`",
        "scipy",
        lambda: ParzenDensity(0.3).fit(X),
        lambda: stats.gaussian_kde(X.T, 0.3),
    )
    yield (
        "the same, then `pdf` of 300",
        "scipy",
        lambda: ParzenDensity(0.3).fit(X).pdf(X[:300]),
        lambda: stats.gaussian_kde(X.T, 0.3)(X[:300].T),
    )


def generate_queries(n: int) -> Iterator[Case]:
    for d in 10, 30:
        X = draw_clusters(n, d, 2)
        yield (
            f"`logpdf`, {d}-D, 300 points",
            "scipy",
            partial(SVMDensity().fit(X).logpdf, X[:300]),
            partial(stats.gaussian_kde(X.T).logpdf, X[:300].T),
        )
    x, X, X5 = draw_clusters(n, 1, 2)[:, 0], draw_clusters(n, 2, 2), draw_clusters(n, 5, 2)
    model1, model2, model5 = (SVMDensity().fit(data) for data in (x, X, X5))
    kde1, kde2, kde5 = (stats.gaussian_kde(data.T) for data in (x, X, X5))
    product_kde = KDEMultivariate(X, "cc", "normal_reference")
    conditional_kde = KDEMultivariateConditional(X[:, 1], X[:, 0], "c", "c", "normal_reference")
    probabilities, low = np.linspace(0.01, 0.99, 50), X5.min(0)

    def invert_cdf(q: float) -> float:
        return optimize.brentq(lambda t: kde1.integrate_box_1d(-np.inf, t) - q, -50, 50)

    yield "`pdf`, one point", "scipy", lambda: model2.pdf(X[0]), lambda: kde2(X[0])
    yield "`sample`, one point", "scipy", lambda: model2.sample(1), lambda: kde2.resample(1)
    yield (
        "`cdf`, 1-D, 300 points",
        "scipy",
        lambda: model1.cdf(x[:300]),
        lambda: [kde1.integrate_box_1d(-np.inf, t) for t in x[:300]],
    )
    yield (
        "`cdf`, 2-D, 300 points",
        "statsmodels",
        lambda: model2.cdf(X[:300]),
        lambda: product_kde.cdf(X[:300]),
    )
    yield "`ppf`, one value", "scipy and brentq", lambda: model1.ppf(0.3), lambda: invert_cdf(0.3)
    yield (
        "`ppf`, 50 values",
        "scipy and brentq",
        lambda: model1.ppf(probabilities),
        lambda: [invert_cdf(q) for q in probabilities],
    )
    yield (
        "`probability`, 1-D",
        "scipy",
        lambda: model1.probability([(0, 1)]),
        lambda: kde1.integrate_box_1d(0, 1),
    )
    yield (
        "`marginal`, then `pdf` of 300",
        "scipy",
        lambda: model5.marginal([0, 2]).pdf(X[:300]),
        lambda: kde5.marginal([0, 2])(X[:300].T),
    )
    yield (
        "`conditional`, then `pdf` of 300",
        "statsmodels",
        lambda: model2.conditional({0: 1}).pdf(x[:300]),
        lambda: conditional_kde.pdf(x[:300], np.ones(300)),
    )
    grid = np.linspace(X[:, 1].min(), X[:, 1].max(), 50)
    yield (
        "`conditional`, then `mean`",
        "statsmodels on 50 points",
        lambda: model2.conditional({0: 1}).mean(),
        lambda: np.average(grid, weights=conditional_kde.pdf(grid, np.ones(50))),
    )
    yield (
        "`RejectionSampler` of a 5-D fit, 10,000",
        "scipy's `resample`, filtered",
        lambda: RejectionSampler(model5, np.c_[low, X5.max(0)]).sample(10_000),
        lambda: (S := kde5.resample(10_500).T)[((S > low) & (S < X5.max(0))).all(1)],
    )
    yield (
        "`plot`, 2-D",
        "scipy and `contour`",
        lambda: render_plot(model2.plot),
        lambda: render_plot(partial(plot_contours, kde2)),
    )


def plot_contours(kde: stats.gaussian_kde, ax: plt.Axes) -> None:
    grid = np.array(np.meshgrid(*np.linspace(kde.dataset.min(1), kde.dataset.max(1), 100).T))
    ax.scatter(*kde.dataset[:, :2000], s=6)
    ax.clabel(ax.contour(*grid, kde(grid.reshape(2, -1)).reshape(100, 100), 4))


def render_plot(plot: Callable) -> None:
    figure, ax = plt.subplots()
    plot(ax)
    figure.canvas.draw()
    plt.close(figure)


def generate_machine_calls(n: int) -> Iterator[Case]:
    X = draw_clusters(n, 8, 3)
    X = (X - X.mean(0)) / X.std(0)
    y = X[:, 0] * X[:, 1] > 0.1
    fit_ridge = partial(KernelRidge(0.3, kernel="rbf").fit, X, y)
    for cls in svmeda.KernelMSE, svmeda.KernelFisher, svmeda.KernelBayes:
        yield f"`{cls.__name__}.fit`", "KernelRidge", partial(cls().fit, X, y), fit_ridge
    yield (
        "`KernelBayes.fit`",
        "calibrated SVC",
        lambda: svmeda.KernelBayes().fit(X, y),
        lambda: CalibratedClassifierCV(svm.SVC(), ensemble=False).fit(X, y),
    )
    yield (
        "`KernelPerceptron.fit`",
        "Perceptron on the kernel matrix",
        lambda: svmeda.KernelPerceptron().fit(X, y),
        lambda: linear_model.Perceptron().fit(rbf_kernel(X), y),
    )
    for kernel in "linear", "poly":
        yield (
            f"`SVC.fit`, {kernel}",
            "scikit-learn",
            partial(svmeda.SVC(kernel=kernel).fit, X, y),
            partial(svm.SVC(kernel=kernel, coef0=1).fit, X, y),
        )
    weights = np.resize([1, 2, 5], n)
    yield (
        "`SVC.fit`, weighted",
        "scikit-learn",
        lambda: svmeda.SVC().fit(X, y, weights),
        lambda: svm.SVC().fit(X, y, weights),
    )
    fisher, components = svmeda.KernelFisher().fit(X, y), KernelPCA(1, kernel="rbf").fit(X)
    yield (
        "`KernelFisher.transform`",
        "KernelPCA",
        lambda: fisher.transform(X),
        lambda: components.transform(X),
    )
    yield (
        "`KernelFisher.fit_transform`, linear",
        "LinearDiscriminantAnalysis",
        lambda: svmeda.KernelFisher(kernel="linear").fit_transform(X, y),
        lambda: LinearDiscriminantAnalysis().fit_transform(X, y),
    )
    ours, theirs = svmeda.SVC().fit(X, y), svm.SVC().fit(X, y)
    yield (
        "`SVC.predict`, one point",
        "scikit-learn",
        lambda: ours.predict(X[:1]),
        lambda: theirs.predict(X[:1]),
    )
    peers = {"rbf": rbf_kernel, "poly": polynomial_kernel, "laplacian": laplacian_kernel}
    for kernel, peer in peers.items():
        compute_matrix = partial(svmeda.kernel_matrix, X, kernel=kernel)
        yield f"`kernel_matrix`, {kernel}", "scikit-learn", compute_matrix, partial(peer, X)


def generate_comparisons(n: int) -> Iterator[Case]:
    standard = svmeda.problem("rastrigin", 10, seed=0)
    yield (
        "`compare`, 3 runs of `pso`",
        "the same runs alone",
        lambda: svmeda.compare({"PSO": svmeda.pso}, [standard], 3, n),
        lambda: [svmeda.pso(standard, standard.bounds, max_evals=n) for _ in range(3)],
    )
    custom = svmeda.problem(optimize.rosen, 10, bounds=(-2, 2))
    yield (
        "`compare`, on a custom function",
        "the same runs alone",
        lambda: svmeda.compare({"PSO": svmeda.pso}, [custom], 3, n),
        lambda: [svmeda.pso(optimize.rosen, custom.bounds, max_evals=n) for _ in range(3)],
    )
    report = svmeda.compare({"a": svmeda.pso, "b": svmeda.pso}, ["sphere", standard], n // 100, 100)

    def summarize_with_pandas() -> str:
        errors = pd.DataFrame(report.records).groupby(["problem", "optimiser"])["error"]
        return errors.agg(["min", "mean", "std", "median"]).to_csv()

    yield (
        "`table`, of n / 25 runs",
        "pandas, without the tests",
        lambda: copy.copy(report).table("csv"),  # a copy has no summary yet
        summarize_with_pandas,
    )


SIZES = {
    generate_fits: (300, 20_000),
    generate_queries: (300, 20_000),
    generate_machine_calls: (300, 4000),
    generate_comparisons: (300, 20_000),
}

if __name__ == "__main__":
    plt.switch_backend("agg")
    warnings.simplefilter("ignore", FutureWarning)  # from statsmodels
    for generate_cases, sizes in SIZES.items():
        header = [f"{column}, n = {n:,}" for n in sizes for column in ("time", "faster")]
        rows = (
            [*small[:2], *compare_times(*small[2:]), *compare_times(*large[2:])]
            for small, large in zip(*map(generate_cases, sizes), strict=True)
        )
        print_table(["call", "peer", *header], rows)
