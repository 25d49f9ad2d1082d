"""Constraints and integers: engineering designs, bbob-constrained, bbob-mixint and CEC2006.

A point's objective and constraints count as one evaluation, however often a peer requests them.
"""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial

import cma
import cmaes
import cocoex
import numpy as np
from pymoo.problems import get_problem
from scipy import optimize

import svmeda
from designs import DESIGNS
from measure import BudgetExhausted, format_fractions, print_table, run_grid

DIMENSIONS = 5, 10
CEC_NUMBERS = [number for number in range(1, 25) if number not in (2, 20, 22)]
CEC_BUDGETS = 50, 100, 500  # evaluations per variable
CEC_TOLERANCE = 1e-4  # of an equality, and of the relative error
MAX_CALLS_PER_POINT = 20  # it ends a run that only repeats its points


@dataclass
class Task:
    """A problem that records each new point's error. `compute` returns f, g <= 0 and h = 0."""

    compute: Callable[[np.ndarray], tuple]
    compute_error: Callable[..., float]
    bounds: np.ndarray
    budget: int
    target: float
    is_integer: np.ndarray
    x0: np.ndarray | None = None
    cache: dict[bytes, tuple] = field(default_factory=dict)
    errors: list[float] = field(default_factory=list)
    call_count: int = 0

    def evaluate(self, x: np.ndarray) -> tuple:
        x = np.clip(x, *self.bounds.T)
        self.call_count += 1
        if (key := x.tobytes()) not in self.cache:
            self.cache[key] = self.compute(x)
            self.errors.append(self.compute_error(*self.cache[key]))
        nfev = max(len(self.errors), self.call_count / MAX_CALLS_PER_POINT)
        if nfev >= self.budget or self.errors[-1] <= self.target:
            raise BudgetExhausted
        return self.cache[key]

    def evaluate_objective(self, x: np.ndarray) -> float:
        return self.evaluate(x)[0]

    def evaluate_inequalities(self, x: np.ndarray) -> np.ndarray:
        _, g, h = self.evaluate(x)
        return np.append(g, abs(h) - CEC_TOLERANCE)

    def list_constraints(self) -> list[dict]:
        _, g, h = self.compute(self.bounds.mean(1))
        inequality = {"type": "ineq", "fun": lambda x: -self.evaluate(x)[1]}
        equality = {"type": "eq", "fun": lambda x: self.evaluate(x)[2]}
        return [inequality] * bool(len(g)) + [equality] * bool(len(h))

    def generate_starts(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        if self.x0 is not None:
            yield self.x0
        while True:
            yield rng.uniform(*self.bounds.T)

    def measure_errors(self, name: str, seed: int, budgets: tuple) -> np.ndarray:
        """Return the smallest error within each budget, which is in evaluations per variable."""
        with contextlib.suppress(BudgetExhausted), warnings.catch_warnings(action="ignore"):
            OPTIMIZERS[name](self, np.random.default_rng(seed))
        return np.array([min(self.errors[: budget * len(self.bounds)]) for budget in budgets])


def run_svmeda(minimize: Callable, task: Task, rng: np.random.Generator) -> None:
    options = {"constraints": task.list_constraints(), "integrality": task.is_integer, "seed": rng}
    minimize(task.evaluate_objective, task.bounds, x0=task.x0, max_evals=task.budget, **options)


def restart_slsqp(task: Task, rng: np.random.Generator) -> None:
    for x0 in task.generate_starts(rng):
        optimize.minimize(
            task.evaluate_objective,
            x0,
            method="SLSQP",
            bounds=task.bounds,
            constraints=task.list_constraints(),
            options={"ftol": 1e-11, "maxiter": 300},
        )


def restart_differential_evolution(task: Task, rng: np.random.Generator) -> None:
    constraint = optimize.NonlinearConstraint(task.evaluate_inequalities, -np.inf, 0)
    for x0 in task.generate_starts(rng):
        optimize.differential_evolution(
            task.evaluate_objective,
            task.bounds,
            x0=None if task.is_integer.any() else x0,
            constraints=constraint if task.list_constraints() else (),
            integrality=task.is_integer,
            seed=rng,
            tol=0,
            atol=1e-9,
            polish=False,
        )


def restart_pycma(task: Task, rng: np.random.Generator) -> None:
    def evaluate_rounded(x: np.ndarray) -> float:
        return task.evaluate_objective(np.where(task.is_integer, np.rint(x), x))

    def list_inequalities(x: np.ndarray) -> list[float]:
        return list(task.evaluate_inequalities(x))

    low, high = task.bounds.T
    for restart, x0 in enumerate(task.generate_starts(rng)):
        options = {"bounds": [low, high], "CMA_stds": high - low, "verbose": -9, "verb_log": 0}
        options["seed"] = int(rng.integers(1, 2**31))
        if task.list_constraints():
            cma.fmin_con2(task.evaluate_objective, x0, 0.2, list_inequalities, options=options)
        else:
            options["integer_variables"] = np.flatnonzero(task.is_integer).tolist()
            cma.fmin2(evaluate_rounded, x0, 0.2, options | {"popsize_factor": 2**restart})


def restart_cma_with_margin(task: Task, rng: np.random.Generator) -> None:
    for restart, x0 in enumerate(task.generate_starts(rng)):
        size = 2**restart * (4 + int(3 * np.log(len(x0))))
        search = cmaes.CMAwM(
            x0,
            0.2,
            task.bounds,
            steps=task.is_integer.astype(float),
            seed=int(rng.integers(2**31)),
            population_size=size,
            cov=np.diag(np.ptp(task.bounds, axis=1) ** 2),
        )
        while not search.should_stop():
            candidates = [search.ask() for _ in range(size)]
            search.tell([(unrounded, task.evaluate_objective(x)) for x, unrounded in candidates])


OPTIMIZERS = {
    "`eda`": partial(run_svmeda, svmeda.eda),
    "`pso`": partial(run_svmeda, svmeda.pso),
    "pycma": restart_pycma,
    "`differential_evolution`": restart_differential_evolution,
    "SLSQP": restart_slsqp,
    "CMAwM": restart_cma_with_margin,
}
CONSTRAINED_NAMES = [name for name in OPTIMIZERS if name != "CMAwM"]
MIXED_INTEGER_NAMES = [name for name in OPTIMIZERS if name != "SLSQP"]
SUITES = {  # the function count, the budgets per variable, the targets and the optimisers
    "bbob-constrained": (54, (50, 100, 300), np.logspace(2, -6, 41), CONSTRAINED_NAMES),
    "bbob-mixint": (24, (100, 300, 1000), np.logspace(2, -8, 51), MIXED_INTEGER_NAMES),
}


@cache
def load_coco_suite(name: str, d: int) -> cocoex.Suite:
    return cocoex.Suite(name, "", f"dimensions:{d}")


def read_coco_minimum(problem: cocoex.Problem) -> float:
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        problem._best_parameter("print")
        return problem(np.loadtxt(os.listdir()[0]))


def score_coco_run(name: str, suite: str, d: int, number: int) -> np.ndarray:
    """Return the fraction of the targets that is reached within each budget, on instance 1."""
    _, budgets, targets, _ = SUITES[suite]
    problem = load_coco_suite(suite, d).get_problem_by_function_dimension_instance(number, d, 1)
    minimum, empty = read_coco_minimum(problem), np.empty(0)

    def compute(x: np.ndarray) -> tuple:
        return problem(x), problem.constraint(x) if problem.number_of_constraints else empty, empty

    task = Task(
        compute,
        compute_error=lambda f, g, h: max(f - minimum, 0) + np.maximum(g, 0).sum(),
        bounds=np.column_stack([problem.lower_bounds, problem.upper_bounds]),
        budget=budgets[-1] * d,
        target=targets[-1],
        is_integer=np.arange(d) < problem.number_of_integer_variables,
        x0=problem.initial_solution,
    )
    return (task.measure_errors(name, 100 * number + 1, budgets)[:, None] <= targets).mean(1)


def score_cec_run(name: str, number: int, seed: int) -> np.ndarray:
    """Return whether the problem is solved within each budget."""
    problem = get_problem(f"g{number}")
    minimum, d = float(np.ravel(problem.pareto_front())[0]), problem.n_var

    def compute(x: np.ndarray) -> tuple:
        f, g, h = problem.evaluate(x, return_values_of=["F", "G", "H"])
        return f[0], g, h

    def compute_error(f: float, g: np.ndarray, h: np.ndarray) -> float:
        is_feasible = (g <= 1e-8).all() and (abs(h) <= CEC_TOLERANCE).all() and not np.isnan(f)
        return (f - minimum) / max(1, abs(minimum)) if is_feasible else np.inf

    bounds = np.column_stack([problem.xl, problem.xu]).astype(float)
    budget = CEC_BUDGETS[-1] * d
    task = Task(compute, compute_error, bounds, budget, CEC_TOLERANCE, np.zeros(d, bool))
    return task.measure_errors(name, seed, CEC_BUDGETS) <= CEC_TOLERANCE


def solve_design(name: str, design_name: str, seed: int) -> list:
    design, minimize = DESIGNS[design_name], getattr(svmeda, name.strip("`"))
    result = minimize(design.func, design.bounds, seed=seed, **design.get_options())
    return [design.is_solved(result.fun, result.maxcv), result.nfev]


if __name__ == "__main__":
    by_eda, by_pso = run_grid(solve_design, ["`eda`", "`pso`"], DESIGNS, range(5)).mean(2)
    designs = zip(DESIGNS, *by_eda.T, by_pso[:, 0], strict=True)
    print_table(
        ["problem", "`eda`", "evaluations", "`pso`"],
        ([name, f"{a:.0%}", f"{nfev:,.0f}", f"{b:.0%}"] for name, a, nfev, b in designs),
    )
    for suite, (count, budgets, _, names) in SUITES.items():
        scores = run_grid(score_coco_run, names, [suite], DIMENSIONS, range(1, count + 1))
        means = zip(names, scores.mean((1, 3)), strict=True)
        print_table(
            [f"{suite}, {' / '.join(f'{b}d' for b in budgets)}", *(f"{d}-D" for d in DIMENSIONS)],
            ([name, *map(format_fractions, row)] for name, row in means),
        )
    scores = run_grid(score_cec_run, CONSTRAINED_NAMES, CEC_NUMBERS, range(2)).mean((1, 2))
    print_table(
        ["CEC2006", " / ".join(f"{budget}d" for budget in CEC_BUDGETS)],
        zip(CONSTRAINED_NAMES, map(format_fractions, scores), strict=True),
    )
