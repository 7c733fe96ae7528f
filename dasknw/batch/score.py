"""The main job: Parquet in, predictions and their record out."""

import datetime as dt
import logging
import time
from collections import Counter
from contextlib import nullcontext
from typing import Any

from dasknw.batch.dates import on_date
from dasknw.batch.inputs import Inputs
from dasknw.batch.jobs import JobFile, load_job
from dasknw.batch.parts import PartWriter, checked_names
from dasknw.batch.publishing import open_publication
from dasknw.batch.record import FORMAT, as_json, describe_fit, describe_options, versions
from dasknw.batch.report import write_report
from dasknw.batch.rows import RowKeeper, frame_of
from dasknw.batch.tuned import tuned
from dasknw.engine.description import describe
from dasknw.engine.one_pass import planned
from dasknw.engine.refits import robustly
from dasknw.engine.scoring import execute
from dasknw.engine.survey import settled
from dasknw.executors.memory import peak_bytes
from dasknw.model.results import STATUSES, Presentation
from dasknw.model.variables import Variables
from dasknw.options import Job
from dasknw.sources.grid import GridSource
from dasknw.sources.parquet.source import ParquetSource
from dasknw.sources.unfiled import Unfiled

log = logging.getLogger("dasknw")


def score(job: JobFile = None, **options: Any) -> Any:
    """Predict for every query row, publish the result in `output`, and return its record.

    Options come from the job file, if there is one, and from keywords, which override it:

        dasknw.score(train="history/", query="today/", output="scores/",
                     target="price", features=["x", "y"])

    `train` and `query` may also be tables, such as DataFrames. `output` may then be left out, and
    the rows come back with their results in a pandas DataFrame, whose `attrs["run"]` is the record.
    """
    return run_job(load_job(job, **options))


def run_job(job: Job) -> Any:
    """Run a job from `load_job`. Return the record of its result or, with no output, its rows."""
    started, clock = dt.datetime.now(dt.UTC), _Stopwatch()
    job.require("train", "query", *["output"] * (not job.has_table), "target", "features")
    job = on_date(job)
    inputs, queries = open_inputs(job)
    with (
        open_publication(job.output, job.storage_options) if job.output else nullcontext() as place
    ):
        with inputs.surveyed([place.staging] if place else []) as run:
            clock.lap("survey")
            queries = inputs.queries or queries  # a grid may have taken the rows' range
            shown = presentation(job, run.model.variables, queries)  # any classes are known now
            sink = PartWriter(place, queries, shown) if place else RowKeeper(queries, shown)
            regression, tuning, advice = tuned(run, inputs)
            for notice in advice:
                log.warning(notice)
            run = settled(run, regression) if tuning else run
            clock.lap("tune")
            run = robustly(run, regression)
            work = planned(run, regression, queries)
            outcome = execute(work, sink)
            clock.lap("score")
            workers_peaks = run.executor.peak_memory()

        searched = tuning and not tuning["kept"]
        statuses = sum((Counter(part.statuses) for part in outcome.values), Counter[str]())
        described = describe(work)
        route = described["route"]  # products give way to differences where they would cancel
        route = route if route in outcome.routes else min(outcome.routes, default=route)
        record = {
            "format": FORMAT,
            "options": describe_options(job),
            **describe_fit(run.model, regression),
            "query_rows": queries.rows,
            **({"grid": queries.shape} if isinstance(queries, GridSource) else {}),
            "tuning": tuning,
            "inputs": inputs.digest(),
            "snapshots": inputs.snapshots(),
            "train_files": len(files := inputs.train.files),
            "train_files_read": len(outcome.files_read if files and not searched else files),
            "status": {name: statuses[name] for name in STATUSES},
            "route": route,
            "plan": described,
            "recomputed_queries": outcome.recomputed,
            "started": started,
            "finished": dt.datetime.now(dt.UTC),
            "seconds": clock.laps | {"total": round(sum(clock.laps.values()), 3)},
            "peak_memory": {"client": peak_bytes(), **workers_peaks},
            "versions": versions(),
        }
        record = as_json(record)
        if place:
            record = place.commit([part.name for part in outcome.values], record)
    write_report("score", inputs, regression, record)
    return record if place else frame_of(queries, outcome.values, record)


def open_inputs(job: Job) -> tuple[Inputs, ParquetSource | Unfiled]:
    """Open the inputs, and check the result's names as far as footers allow."""
    job.require("train", "query", "target", "features")
    inputs = Inputs(job)
    assert inputs.queries is not None
    presentation(job, inputs.variables, inputs.queries)
    return inputs, inputs.queries


def presentation(job: Job, variables: Variables, queries: ParquetSource | Unfiled) -> Presentation:
    """Return the result columns, and refuse those whose names would clash."""
    return checked_names(Presentation.of_all(job, variables), queries, "queries", job)


class _Stopwatch:
    def __init__(self) -> None:
        self.laps: dict[str, float] = {}
        self._last = time.perf_counter()

    def lap(self, stage: str) -> None:
        before, self._last = self._last, time.perf_counter()
        self.laps[stage] = round(self._last - before, 3)
