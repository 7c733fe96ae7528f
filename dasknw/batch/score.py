"""The main job: Parquet in, predictions and their record out."""

import datetime as dt
import logging
import time
from collections import Counter
from typing import Any

from dasknw.batch.dates import on_date
from dasknw.batch.inputs import Inputs
from dasknw.batch.jobs import JobFile, load_job
from dasknw.batch.parts import PartWriter, checked_names
from dasknw.batch.publishing import open_publication
from dasknw.batch.record import FORMAT, Record, as_json, describe_fit, describe_options, versions
from dasknw.batch.report import write_report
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
from dasknw.sources.parquet.source import ParquetSource

log = logging.getLogger("dasknw")


def score(job: JobFile = None, **options: Any) -> Record:
    """Predict for every query row, publish the result in `output`, and return its record.

    Options come from the job file, if there is one, and from keywords, which override it:

        dasknw.score(train="history/", query="today/", output="scores/",
                     target="price", features=["x", "y"])
    """
    return run_job(load_job(job, **options))


def run_job(job: Job) -> Record:
    """Run a job from `load_job`, and return the record of its result."""
    started, clock = dt.datetime.now(dt.UTC), _Stopwatch()
    job.require("train", "query", "output", "target", "features")
    job = on_date(job)
    inputs, queries = open_inputs(job)
    with open_publication(str(job.output), job.storage_options) as publication:
        with inputs.surveyed([publication.staging]) as run:
            clock.lap("survey")
            shown = presentation(job, run.model.variables, queries)  # any classes are known now
            regression, tuning, advice = tuned(run, inputs)
            for notice in advice:
                log.warning(notice)
            run = settled(run, regression) if tuning else run
            clock.lap("tune")
            run = robustly(run, regression)
            work = planned(run, regression, queries)
            outcome = execute(work, PartWriter(publication, queries, shown))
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
            "tuning": tuning,
            "inputs": inputs.digest(),
            "snapshots": inputs.snapshots(),
            "train_files": len(inputs.train.files),
            "train_files_read": len(inputs.train.files if searched else outcome.files_read),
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
        record = publication.commit([part.name for part in outcome.values], as_json(record))
    write_report("score", inputs, regression, record)
    return record


def open_inputs(job: Job) -> tuple[Inputs, ParquetSource]:
    """Open the inputs, and check the result's names as far as footers allow."""
    job.require("train", "query", "target", "features")
    inputs = Inputs(job)
    assert inputs.queries is not None
    presentation(job, inputs.variables, inputs.queries)
    return inputs, inputs.queries


def presentation(job: Job, variables: Variables, queries: ParquetSource) -> Presentation:
    """Return the result columns, and refuse those whose names would clash."""
    return checked_names(Presentation.of_all(job, variables), queries, "queries", job.prefix)


class _Stopwatch:
    def __init__(self) -> None:
        self.laps: dict[str, float] = {}
        self._last = time.perf_counter()

    def lap(self, stage: str) -> None:
        before, self._last = self._last, time.perf_counter()
        self.laps[stage] = round(self._last - before, 3)
