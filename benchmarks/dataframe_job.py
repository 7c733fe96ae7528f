"""Smooths a Dask dataframe with the estimator, as a program that `smoothing.py` watches."""

import json
import sys
from contextlib import ExitStack

import dask.dataframe as dd
from distributed import Client

from dasknw import KernelRegressor
from dasknw.executors.local_cluster import start_local_cluster

if __name__ == "__main__":
    folder, output, options, where = json.loads(sys.argv[1])
    with ExitStack() as stack:
        if where:
            cluster = stack.enter_context(start_local_cluster(*where.values()))
            stack.enter_context(Client(cluster.client.scheduler.address))
        table, target = dd.read_parquet(folder, split_row_groups=True), options.pop("target")
        used = table[[*options["features"], *options.get("by", ())]]
        model = KernelRegressor(**options).fit(used, table[target])
        table.assign(prediction=model.predict(table)).to_parquet(output, write_index=False)
