"""Spread an optimiser's evaluations over a Dask cluster. It needs the `cluster` extra.

To go past one machine, give Client the address of your scheduler, and put svmeda on its workers.
"""

import time

import numpy as np
from distributed import Client, LocalCluster

from svmeda import eda


def run_simulation(x: np.ndarray) -> float:
    time.sleep(0.01)  # stands for real work
    return float(((x - [1, 2, 3]) ** 2).sum())


if __name__ == "__main__":
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=4, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster) as client:
        cluster_map = client.get_executor(pure=False).map
        result = eda(
            run_simulation, [(-5, 5)] * 3, target=1e-8, workers=cluster_map, batch=8, seed=0
        )
    print(f"Found {result.x.round(3)} in {result.nit} rounds of 8 evaluations")
