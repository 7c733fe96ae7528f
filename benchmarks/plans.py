"""What `dasknw plan` foretells, beside the time and the peak memory of the whole command."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cloudpickle
import commands
import features
import harness
import pandas as pd
import smoothing
import sweep
from commands import CLUSTER, FOLDER, MAP, QUERIES, parts
from harness import Row, Size, duration, megabytes, ratio
from workloads import WORKLOADS, frame, names

import dasknw
from dasknw.options import Job

ROWS, MOST_QUERIES = 2_000_000, 1_000_000
PATIENCE = 5  # foretold seconds, beyond which a job gets a third of its queries


def compare(case: str, **job: Any) -> Iterator[Row]:
    foretold = dasknw.plan(**job)
    if "Compiling" in (run := commands.score(**job)).messages:
        run = commands.score(**job)
    memory = max(run.workers or [run.client])
    yield {
        "Case": case,
        "Queries": f"{foretold['query_rows']:,}",
        "Route": run.record["route"],
        "Time": duration(run.seconds),
        "Over the plan's time": ratio(run.seconds / foretold["seconds"]),
        "Peak": megabytes(memory),
        "Over the plan's memory": ratio(memory / foretold["memory_bytes"]),
    }


def on_tables(case: str, train: pd.DataFrame, query: pd.DataFrame, **job: Any) -> Iterator[Row]:
    job |= {name: str(FOLDER / f"{name}.parquet") for name in ("train", "query")}
    wanted = Job(**job)
    train[list(wanted.train_columns)].to_parquet(job["train"], use_dictionary=False)
    while True:
        query[list(wanted.query_columns)].to_parquet(job["query"], use_dictionary=False)
        foretold = dasknw.plan(**job)
        if foretold["seconds"] - foretold["tuning_seconds"] < PATIENCE or len(query) < 100:
            return compare(case, **job)
        query = query[: len(query) // 3]


def swept(case: str, options: dict[str, Any], reshape: Callable, size: Size) -> Iterator[Row]:
    tables = map(reshape, sweep.tables(size(ROWS), size(MOST_QUERIES)))
    return on_tables(case, *tables, **sweep.PLAIN | options)


def tuned(case: str, rows: int, options: dict[str, Any], size: Size) -> Iterator[Row]:
    tables = (table[: size(rows)] for table in sweep.tables(size(ROWS), size(MOST_QUERIES)))
    return on_tables(case, *tables, **sweep.PLAIN | {"bandwidth": "auto"} | options)


def workload(case: str, size: Size) -> Iterator[Row]:
    axes, rows, queries, bandwidth = WORKLOADS[case]
    tables = frame(size(rows), axes), frame(size(4 * queries), axes, part=1)
    return on_tables(case, *tables, target="y", features=names(axes), bandwidth=bandwidth)


def lake(size: Size) -> Iterator[Row]:
    train, query = parts(10, size(10_000_000)), parts(1, size(1_000_000), first=QUERIES)
    return compare("lake, on workers", train=train, query=query, **MAP, **CLUSTER)


def smoothed(job: str, size: Size) -> Iterator[Row]:
    folder = smoothing.table(rows := size(10_000_000))
    options = smoothing.options_for(job, rows)
    return compare(f"own queries: {job}", train=folder, query=folder, **options, **CLUSTER)


NEW = {
    "quantiles": {"kernel": "uniform", "neighbors": 200, "quantiles": [0.05, 0.95]},
    "robust": {"robust": 3},
    "regressors": {"regressors": ["x2"]},
    "poisson": {"target": "level", "family": "poisson", "degree": 1},
}
TUNED = {
    "tuning-30k": (30_000, {"features": names(3), "degree": 1}),
    "tuning-compact": (300_000, {"kernel": "epanechnikov"}),
    "tuning-mixed": (100_000, {"features": ["x0", "when", "label"], "categorical": ["label"]}),
    "tuning-neighbors": (300_000, {"kernel": "uniform", "neighbors": "auto"}),
}

if __name__ == "__main__":
    cloudpickle.register_pickle_by_value(features)  # it holds a kernel and a metric
    options = {case: extra for case, (extra, _) in sweep.OPTIONS.items()} | NEW
    cases = {
        **{case: partial(swept, case, extra, pd.DataFrame) for case, extra in options.items()},
        **{case: partial(swept, case, {}, reshape) for case, (reshape, _) in sweep.DATA.items()},
        **{case: partial(tuned, case, *rest) for case, rest in TUNED.items()},
        **{case: partial(workload, case) for case in ("volume", "narrow", "dense", "wide")},
        **{f"own-{job}": partial(smoothed, job) for job in ("groups", "gaussian", "nearest")},
        "lake": lake,
    }
    harness.main(cases, __doc__)
