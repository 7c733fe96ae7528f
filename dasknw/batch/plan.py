"""Checks a job, and foretells its route, time and memory."""

import time
from typing import Any

from dasknw.batch.dates import on_date
from dasknw.batch.jobs import JobFile, load_job
from dasknw.batch.publishing import open_publication
from dasknw.batch.record import as_json, describe_fit
from dasknw.batch.score import open_inputs, presentation
from dasknw.batch.tuned import kept_choice
from dasknw.engine.refits import with_refits
from dasknw.engine.run import Run
from dasknw.engine.shares import WRITE_NANOSECONDS
from dasknw.engine.survey import settled
from dasknw.engine.tasks import CHUNK_ROWS
from dasknw.executors.memory import PROCESS_BYTES
from dasknw.routes.base import READ_NANOSECONDS

_START_SECONDS = 1.2  # to import the libraries, and to load compiled code
_CHUNK_SECONDS = 0.002  # to find a file, read its footer and open it for each pass
_GRACE_SECONDS = 8  # that a survey may spend on starting workers and compiling


def plan(job: JobFile = None, **options: Any) -> dict[str, Any]:
    """Check a job and its files, and return its route, tasks, and estimated memory and seconds.

    It takes what `score` takes. It predicts nothing, and tunes only on samples.
    """
    dated = on_date(load_job(job, **options))
    inputs, queries = open_inputs(dated)
    if dated.output:
        open_publication(dated.output, dated.storage_options).check()
    started = time.perf_counter()
    with inputs.surveyed() as run:
        reading = _reading(run, time.perf_counter() - started)
        queries = inputs.queries or queries  # a grid may have taken the rows' range
        presentation(dated, run.model.variables, queries)
        regression, *_ = kept_choice(run, inputs) or [dated.regression]
        tuning_seconds, tuning_bytes = 0.0, 0
        if tunes := run.model.needs_tuning(regression):
            from dasknw.tuning.forecast import forecast

            regression, tuning_seconds, tuning_bytes = forecast(run, regression, reading)
            run = settled(run, regression)
        described, executor = with_refits(run, regression, queries, reading), run.executor
    values = run.source.rows * len(dated.train_columns) * (reading + 1)
    values += queries.rows * len(queries.passthrough_schema) * WRITE_NANOSECONDS / 2
    chunks = sum(len(source.chunks(CHUNK_ROWS)) for source in (run.source, queries))
    starting = _START_SECONDS + executor.start_seconds + chunks * _CHUNK_SECONDS
    described["seconds"] += starting + values / 1e9 / executor.threads + tuning_seconds
    described["memory_bytes"] = PROCESS_BYTES + max(described["memory_bytes"], tuning_bytes)
    facts = {"query_rows": queries.rows, "tunes": tunes, "tuning_seconds": tuning_seconds}
    return as_json(described | describe_fit(run.model, regression) | facts)


def _reading(run: Run, survey_seconds: float) -> float:
    """Return a thread's nanoseconds for each value that it reads, as a slow survey shows them."""
    values = max(run.source.rows, 1) * len(run.model.variables.types)
    measured = (survey_seconds - _GRACE_SECONDS) * 1e9 * run.executor.threads / values
    return max(measured, READ_NANOSECONDS)
