"""Runs a dated job for a range of dates."""

import datetime as dt
import logging
from typing import Any, cast

from dasknw.batch.dates import Stale, on_date
from dasknw.batch.inputs import Inputs
from dasknw.batch.jobs import JobFile, load_job
from dasknw.batch.publishing import open_publication
from dasknw.batch.record import Record, describe_options
from dasknw.batch.score import run_job
from dasknw.errors import DasknwError, InputError
from dasknw.options import Job, Regression
from dasknw.options.durations import seconds
from dasknw.options.values import day
from dasknw.sources.parquet.source import ParquetSource

log = logging.getLogger("dasknw")

_DEFINING = (*Regression.model_fields, "train", "query", "grid", "filters", "date")


def backfill(
    job: JobFile = None, *, since: dt.date | str, until: dt.date | str | None = None, **options: Any
) -> dict[str, list[str]]:
    """Score each date from `since` to `until`, both included, that is not done already.

    `until` is the job's date by default. Returns the dates that were `scored` and `skipped`.
    A date that fails does not stop the others: it is reported at the end.
    """
    undated = load_job(job, **options)
    undated.require("train", "query", "output", "target", "features")
    first, last = _date("since", since), _date("until", until or on_date(undated).date)
    if first > last:
        raise InputError(f"since ({first}) is later than until ({last}). Swap them.")
    dates = [first + dt.timedelta(days) for days in range((last - first).days + 1)]
    jobs = [on_date(undated.model_copy(update={"date": date})) for date in dates]
    if len({each.output for each in jobs}) < len(jobs):
        raise InputError(
            "Several dates would share one output, and each would replace the one before. "
            'Put {date} in it, as in output = "scores/{date}".'
        )

    scored, skipped, failed, bad_data = [], [], [], True
    for each in jobs:
        try:
            if is_done(each):
                skipped.append(str(each.date))
            else:
                log.info("%s: scored %s rows", each.date, f"{run_job(each)['query_rows']:,}")
                scored.append(str(each.date))
        except Exception as error:  # a user's kernel may raise anything
            ours = isinstance(error, DasknwError)
            log.warning("%s: %s", each.date, error, exc_info=not ours)
            failed.append(str(each.date))
            bad_data &= isinstance(error, InputError | Stale)
    if failed:
        raise (InputError if bad_data else DasknwError)(
            f"{len(failed)} of {len(jobs)} dates failed: {', '.join(failed[:10])}"
            f"{', ...' * (len(failed) > 10)}. Fix them and run this again: the rest are done."
        )
    return {"scored": scored, "skipped": skipped}


def is_done(job: Job) -> bool:
    """Say whether the output holds a whole result for this date, these inputs and options."""
    job.require("output")
    job = on_date(job)
    record = open_publication(str(job.output), job.storage_options).finished()
    if record is None or job.has_table:  # nothing says that a table holds the same rows
        return False
    # An older record lacks the newer options, which then count as their defaults.
    recorded, wanted = describe_options(Job()) | record["options"], describe_options(job)
    same = all(_meaning(key, recorded[key]) == _meaning(key, wanted[key]) for key in _DEFINING)
    return same and not _outdated(record, job)


def _meaning(option: str, value: Any) -> Any:
    """Return the option's value, with "2h" and "7200.0s" alike."""
    if option == "grid":  # its order matters, and 2 is a count where 2.0 is a value
        return repr(value)
    if option not in ("bandwidth", "periodic", "half_life", "gap"):
        return value
    if isinstance(value, dict):
        return {name: _meaning(option, each) for name, each in value.items()}
    return ("seconds", seconds(value)) if isinstance(value, str) and seconds(value) > 0 else value


def _outdated(record: Record, job: Job) -> bool:
    """Say whether files have arrived or changed. A result outlives the removal of its rows."""
    if "inputs" not in record:
        return False
    try:
        inputs = Inputs(job.model_copy(update={"max_age": None}))
    except InputError as error:
        log.warning("%s: its result stays, but cannot be checked. %s", job.date, error)
        return False
    started = dt.datetime.fromisoformat(record["started"])
    train = cast(ParquetSource, inputs.train)
    if len(train.files) < record["train_files"] and train.newest < started:
        log.warning("%s: its result stays, though some of its training files are gone.", job.date)
        return False
    return inputs.digest() != record["inputs"]


def _date(name: str, value: Any) -> dt.date:
    try:
        return day(value)
    except ValueError as error:
        raise InputError(f"{name} = {value!r} is not valid. {error}") from None
