"""The classic EDA against PSO: on shifted 2-D problems, and on rotated ones in 10-D and 30-D."""

from functools import partial

from measure import print_table
from svmeda import _FORMULAS, _STUDY_OPTIMIZERS, compare, problem

RUN_COUNTS = {2: 30, 10: 8, 30: 5}


def format_cell(row: dict) -> str:
    if row["success_rate"] < 0.5:
        return f"error {row['median']:.2g}"
    return f"{row['expected_evaluations']:,.0f} ({row['success_rate']:.0%})"


if __name__ == "__main__":
    classic = _STUDY_OPTIMIZERS["classic EDA"]
    optimizers = {"classic EDA": classic}
    optimizers |= {model: partial(classic, model=model) for model in ("parzen", "gaussian")}
    optimizers |= {name: _STUDY_OPTIMIZERS[name] for name in ("constriction PSO", "inertia PSO")}
    for d, runs in RUN_COUNTS.items():
        names = [name for name, formula in _FORMULAS.items() if d <= formula.dims[1]]
        tasks = [problem(name, d, rotate=d > 2) for name in names]
        summary = compare(optimizers, tasks, runs, seed=1, workers=-1).summary
        cells = [[format_cell(row) for row in summary if row["problem"] == name] for name in names]
        print_table(
            [f"{d}-D", *optimizers], ([name, *row] for name, row in zip(names, cells, strict=True))
        )
