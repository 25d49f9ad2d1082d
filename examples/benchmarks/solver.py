"""The dual solver against Clarabel, both to a relative gap of 1e-4, on random problems."""

import numpy as np

from general_qp import WeightProblem
from measure import format_duration, format_ratio, measure_min_times, print_table
from svmeda import _solve_svm, _Tube


def time_solvers(qp: WeightProblem) -> list[float]:
    def solve_with_svmeda() -> None:
        _solve_svm(qp.A, qp.u, _Tube(qp.F, qp.n, qp.epsilon), qp.C)

    return measure_min_times(solve_with_svmeda, qp.prepare_clarabel(1e-4), min_seconds=0.02)


def measure_row(region_count: int, kernel_count: int, Cn: float) -> list:
    problems = [WeightProblem.draw_random(region_count, kernel_count, Cn, s) for s in range(9)]
    ours, theirs = np.transpose([time_solvers(qp) for qp in problems])
    ratios = map(format_ratio, np.quantile(theirs / ours, [0.5, 0]))
    size = f"{region_count} × {kernel_count}"
    return [size, f"{Cn:,.0f}", format_duration(np.median(ours)), *ratios]


if __name__ == "__main__":
    rows = (measure_row(*size, Cn) for size in [(64, 128), (192, 192)] for Cn in (1, 1e2, 1e4, 1e6))
    print_table(["regions × kernels", "C·n", "time", "faster, median", "faster, minimum"], rows)
