"""The time of an entire process that uses a copy of svmeda.py, with a cold and a warm cache."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import svmeda
from measure import format_duration, format_ratio, print_table, time_call

SETUP = "import numpy as np; X = np.random.default_rng(0).normal(size=(200, 2)); "
SVMEDA_SCRIPT = SETUP + "from svmeda import SVMDensity; SVMDensity().fit(X).pdf(X)"
SCIPY_SCRIPT = SETUP + "from scipy.stats import gaussian_kde; gaussian_kde(X.T)(X.T)"


def time_process(directory: str, is_cold: bool, *arguments: str) -> float:
    if is_cold:
        shutil.rmtree(Path(directory, "__pycache__"), ignore_errors=True)
    command, options = [sys.executable, *arguments], {"check": True, "capture_output": True}
    return time_call(lambda: subprocess.run(command, cwd=directory, **options))[1]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        shutil.copy(svmeda.__file__, directory)
        cases = (True, SVMEDA_SCRIPT), (False, SCIPY_SCRIPT), (False, SVMEDA_SCRIPT)
        rounds = [[time_process(directory, c, "-c", code) for c, code in cases] for _ in range(5)]
        study = time_process(directory, True, "svmeda.py")
    cold, peer, warm = np.median(rounds, 0)
    rows = [
        ["`fit` and `pdf`, first run", format_duration(cold), format_ratio(cold / peer)],
        ["`fit` and `pdf`, warm cache", format_duration(warm), format_ratio(warm / peer)],
        ["the study, first run", format_duration(study), ""],
    ]
    print_table(["script", "time", "over scipy's time"], rows)
