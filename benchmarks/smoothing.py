"""Unsorted tables of 10M and 100M rows as their own queries, on two workers of 1 GiB or threads."""

import json
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import commands
import harness
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from commands import CLUSTER, FOLDER
from harness import Row, Size, ratio
from workloads import draw

FILE_ROWS = 2_000_000
GROUP_ROWS = 500
PLANE = {"target": "y", "features": ["x0", "x1"]}


def options_for(job: str, rows: int) -> dict[str, Any]:
    """Groups and windows hold as many rows at every size."""
    return (
        PLANE
        | {
            "groups": {"by": ["group"], "bandwidth": 0.1},
            "narrow": {"kernel": "epanechnikov", "bandwidth": 3 / rows**0.5},
            "gaussian": {"bandwidth": 1 / rows**0.5},
            "nearest": {"kernel": "uniform", "bandwidth": 1, "neighbors": 20},
        }[job]
    )


def table(rows: int) -> str:
    if not (folder := FOLDER / f"table-{rows}").exists():
        folder.mkdir()
        for part, start in enumerate(range(0, rows, FILE_ROWS)):
            x, y = draw(min(FILE_ROWS, rows - start), 2, 0, part)
            group = np.random.default_rng(part).integers(1 + rows // GROUP_ROWS, size=len(y))
            columns = {"x0": x[:, 0], "x1": x[:, 1], "group": group, "y": y}
            pq.write_table(pa.table(columns), folder / f"{part:04}.parquet", use_dictionary=False)
    return str(folder)


def spot_error(folder: str, rows: int, options: dict[str, Any]) -> str:
    """Check the last results against the reference, on the rows in their groups or near them."""
    result = pd.read_parquet(max(commands.OUTPUT.glob("*.parquet"))).tail(harness.SPOTS)
    near, reach = ds.scalar(False), 100 / rows**0.5
    for query in result.itertuples():
        box = [within(name, getattr(query, name), reach) for name in options["features"]]
        near |= ds.field("group") == query.group if "by" in options else box[0] & box[1]
    train = ds.dataset(folder).to_table(filter=near).to_pandas()
    return harness.frame_error(result, train, result.reset_index(), **options)


def within(name: str, centre: float, reach: float) -> ds.Expression:
    return (ds.field(name) > centre - reach) & (ds.field(name) < centre + reach)


def smooth(job: str, where: dict[str, Any], size: Size) -> Iterator[Row]:
    first = 0.0
    for rows in map(size, (10_000_000, 100_000_000)):
        folder, options = table(rows), options_for(job, rows)
        for _ in range(1 if first else 2):  # the first run compiles
            run = commands.score(train=folder, query=folder, **options, **where)
        first = first or run.seconds
        yield (
            {"Job": job, "On": "workers" if where else "threads", "Rows": f"{rows:,}"}
            | run.columns()
            | {
                "Partitions": str(run.record["plan"]["partitions"] or ""),
                "Recomputed": f"{run.record['recomputed_queries'] / rows:.2%}",
                "Error": spot_error(folder, rows, options),
                "Over the smaller": ratio(run.seconds / first),
            }
        )


def smooth_dataframe(job: str, where: dict[str, Any], size: Size) -> Iterator[Row]:
    """Fit the estimator on a Dask dataframe, assign its predictions, and write the whole."""
    first, program = 0.0, Path(__file__).with_name("dataframe_job.py")
    for rows in map(size, (10_000_000, 100_000_000)):
        folder, options = table(rows), options_for(job, rows)
        arguments = json.dumps([folder, str(commands.OUTPUT), options, where])
        for _ in range(1 if first else 2):
            shutil.rmtree(commands.OUTPUT, ignore_errors=True)
            run = commands.watched([sys.executable, program, arguments])
        first = first or run.seconds
        yield (
            {"Job": f"{job}, a dataframe", "On": "workers" if where else "threads"}
            | {"Rows": f"{rows:,}"}
            | run.columns()
            | {
                "Error": spot_error(folder, rows, options),
                "Over the smaller": ratio(run.seconds / first),
            }
        )


if __name__ == "__main__":
    cases = {
        job: partial(smooth, job, CLUSTER) for job in ("groups", "narrow", "gaussian", "nearest")
    }
    cases["embedded"] = partial(smooth, "narrow", {})
    cases["dataframe"] = partial(smooth_dataframe, "groups", CLUSTER)
    cases["dataframe-embedded"] = partial(smooth_dataframe, "narrow", {})
    harness.main(cases, __doc__)
