"""A run's date: its placeholders, and whether the data is fresh enough for it."""

import datetime as dt
import re
from typing import Any
from zoneinfo import ZoneInfo

from dasknw.batch.jobs import INPUTS, OUTPUTS
from dasknw.errors import DasknwError, InputError
from dasknw.options import Job
from dasknw.options.durations import seconds

_ATTEMPT = re.compile(r"\{\s*date\b[^{}]*\}", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"\{ *date *(?:([+-]) *(\d{1,5})([dw]) *)?(?::([^{}]*%[^{}]+))?\}")


class Stale(DasknwError):
    """The training data is older than `max_age`."""


def on_date(job: Job) -> Job:
    """Return the job with its date set, and written into paths, filters and any grid."""
    date = job.date or dt.datetime.now(_zone(job)).date()
    names = (*INPUTS, *OUTPUTS, "filters", "grid")
    expanded = {name: _expand(getattr(job, name), date) for name in names}
    return job.model_copy(update={"date": date, **expanded})


def check_freshness(job: Job, newest: dt.datetime) -> None:
    """Fail if the newest training file was too old on the run's date."""
    if not (job.max_age and job.date):
        return
    if not newest.timestamp():
        raise InputError(
            "max_age cannot be checked, because the store gives no time for the training files. "
            "Remove max_age."
        )
    from dask.utils import format_time

    day_end = dt.datetime.combine(job.date, dt.time.max, _zone(job))
    age = min(dt.datetime.now().timestamp(), day_end.timestamp()) - newest.timestamp()
    if age > seconds(job.max_age):
        raise Stale(
            f"The newest training file was written at {newest:%Y-%m-%d %H:%M %Z}, so it is "
            f"{format_time(age)} old, and max_age is {job.max_age!r}.\n"
            "Check the job that delivers the data, or raise max_age."
        )


def _zone(job: Job) -> ZoneInfo | None:
    return ZoneInfo(job.timezone) if job.timezone else None


def _expand(value: Any, date: dt.date) -> Any:
    if isinstance(value, str):
        return _ATTEMPT.sub(lambda attempt: _fill(attempt[0], date), value)
    if isinstance(value, list | tuple | set):
        return type(value)(_expand(item, date) for item in value)
    if isinstance(value, dict):
        return {key: _expand(item, date) for key, item in value.items()}
    return value


def _fill(text: str, date: dt.date) -> str:
    if not (parts := _PLACEHOLDER.fullmatch(text)):
        raise InputError(
            f"{text} is not a placeholder. "
            "Write {date}, {date-90d}, {date+1w}, or with a format {date-1d:%Y/%m/%d}."
        )
    sign, count, unit, layout = parts.groups()
    days = int(sign + count) * (7 if unit == "w" else 1) if count else 0
    return format(date + dt.timedelta(days), layout or "")
