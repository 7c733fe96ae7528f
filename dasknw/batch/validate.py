"""A backtest: every training row's held-out prediction, its residual, and the errors in all."""

import datetime as dt
import logging
import time
from collections import Counter
from contextlib import nullcontext
from functools import reduce
from typing import Any

from dasknw.batch.dates import on_date
from dasknw.batch.inputs import Inputs
from dasknw.batch.jobs import JobFile, load_job
from dasknw.batch.parts import PartWriter, checked_names
from dasknw.batch.publishing import open_publication
from dasknw.batch.record import FORMAT, as_json, describe_fit, describe_options, versions
from dasknw.batch.report import write_report
from dasknw.batch.rows import Backtest, RowKeeper, frame_of
from dasknw.batch.tuned import tuned
from dasknw.engine.scoring import execute
from dasknw.engine.survey import settled
from dasknw.errors import InputError
from dasknw.model.results import STATUSES, Presentation, column_name
from dasknw.model.variables import Variables
from dasknw.options import Job
from dasknw.sources.memory import MemorySource
from dasknw.tuning.backtest import plan_backtest, validation_of
from dasknw.tuning.residuals import Errors, Residuals

log = logging.getLogger("dasknw")

_FEW_UNSCORED = 0.2  # a greater share of the rows without a z-score is worth a warning


def validate(job: JobFile = None, **options: Any) -> Backtest:
    """Predict each training row from the rows that `validation` allows it, and return the errors.

    It takes what `score` takes, and needs no `query`. With `output`, it also publishes the rows
    with their result columns, `residual` and `z_score`. Without one, if `train` is a table in
    memory, those rows are the attribute `rows` of the record that it returns.
    """
    started, clock = dt.datetime.now(dt.UTC), time.perf_counter()
    dated = on_date(_own_job(load_job(job, **options), "output" in options))
    inputs, output = Inputs(dated, keep_all=bool(dated.output) or dated.has_table), dated.output
    kept = not output and isinstance(inputs.train, MemorySource)
    if output:
        _presentation(inputs, inputs.variables)  # names that clash are refused before any work
    with open_publication(output, dated.storage_options) if output else nullcontext() as place:
        with inputs.surveyed([place.staging] if place else [], whole=True) as run:
            write: PartWriter | RowKeeper | None = None
            if place or kept:
                shown = inputs.train, _presentation(inputs, run.model.variables)
                write = PartWriter(place, *shown) if place else RowKeeper(*shown)
            validation = validation_of(run, dated.regression)
            regression, tuning, _ = tuned(run, inputs)
            run = settled(run, regression) if tuning else run
            z = bool(write or dated.report)
            work = plan_backtest(run, regression, validation, z)
            outcome = execute(work, Residuals.of(run, regression, z, write))
        errors = zip(*(block.errors for block in outcome.values), strict=True)
        each = [reduce(Errors.merged, own).metrics() for own in errors]
        _check_judged(dated, validation.name, each)
        statuses = sum((Counter(block.statuses) for block in outcome.values), Counter[str]())
        record = {
            "format": FORMAT,
            **each[0],
            **({"targets": dict(zip(dated.target, each, strict=True))} if each[1:] else {}),
            "validation": validation.name,
            "options": describe_options(dated),
            **describe_fit(run.model, regression),
            "tuning": tuning,
            "snapshots": inputs.snapshots(),
            "status": {name: statuses[name] for name in STATUSES},
            "route": work.routes[0].name,
            "recomputed_queries": outcome.recomputed,
            "started": started,
            "finished": dt.datetime.now(dt.UTC),
            "seconds": {"total": round(time.perf_counter() - clock, 3)},
            "versions": versions(),
        }
        record = as_json(record)
        if place:
            record = place.commit([block.written.name for block in outcome.values], record)
    write_report("validate", inputs, regression, record)
    found = Backtest(record)
    if kept:
        found.rows = frame_of(inputs.train, [block.written for block in outcome.values], record)
    return found


def _own_job(job: Job, told_where: bool) -> Job:
    """Leave out the queries, and the place that a job file keeps for their scores."""
    if (job.query or job.grid) and job.output and not told_where:
        job = job.model_copy(update={"output": None})
    return job.without_queries()


def _presentation(inputs: Inputs, variables: Variables) -> Presentation:
    job, shown = inputs.job, Presentation.of_all(inputs.job, variables)
    for target in () if variables.classes else job.target:
        _, like_target = shown.columns[column_name("prediction", target, job)]
        for quantity, kind in (("residual", like_target), ("z_score", "f8")):
            name = column_name(quantity, target, job)
            shown.columns[name] = (job.prefix or "") + name, kind
    return checked_names(shown, inputs.train, "training rows", job)


def _check_judged(job: Job, validation: str, metrics: list[dict[str, Any]]) -> None:
    for name, found in zip(job.target, metrics, strict=True):
        if not found["held_out"]:
            raise InputError(
                f"No row of {name!r} can be predicted from others under the validation "
                f"{validation!r}: each is alone in its group or its window. Widen the bandwidth."
            )
        unscored = 1 - sum(found.get("z_histogram", [found["held_out"]])) / found["held_out"]
        if unscored > _FEW_UNSCORED:
            one_sided = validation == "forward" and not (job.past_only or job.validation)
            log.warning(
                f"{unscored:.0%} of the held-out rows of {name!r} have no z-score, because their "
                "windows hold too few rows to show the scatter. To find outliers, give a wider "
                "`bandwidth`"
                + (', and validation = "loo" to look both ways in time.' if one_sided else ".")
            )
