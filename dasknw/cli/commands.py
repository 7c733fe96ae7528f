"""The commands. A function's docstring is its line in --help."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

import dasknw
from dasknw.cli import diagnosis, summaries, tuning, validation
from dasknw.cli.flags import add_job_flags, given_options


class Command(NamedTuple):
    run: Callable[[Namespace], Any]  # returns what --json prints
    summarise: Callable[[Any], str] = str
    add_arguments: Callable[[ArgumentParser], Any] = add_job_flags
    usage: str = "[JOB]"


def demo(request: Namespace) -> Any:
    """Smooth, forecast and backtest real flights, and leave their job files to start from."""
    from dasknw.demo import run_demo

    return run_demo(request.folder)


def score(request: Namespace) -> Any:
    """Predict for every query row, and write the result as Parquet."""
    return dasknw.score(request.job, **given_options(request))


def plan(request: Namespace) -> Any:
    """Check a job and its files, and show its route, tasks, memory and time."""
    return dasknw.plan(request.job, **given_options(request))


def tune(request: Namespace) -> Any:
    """Choose bandwidths, and print them ready for a job file, with the score curve."""
    return dasknw.tune(request.job, **given_options(request))


def diagnose(request: Namespace) -> Any:
    """Say whether local regression suits the data, beside simpler methods."""
    return dasknw.diagnose(request.job, **given_options(request))


def validate(request: Namespace) -> Any:
    """Predict each training row from the others, and give the errors, residuals and z-scores."""
    return dasknw.validate(request.job, **given_options(request))


def backfill(request: Namespace) -> Any:
    """Score a range of dates, and skip those that are done."""
    dates = {"since": request.since, "until": request.until}
    return dasknw.backfill(request.job, **dates, **given_options(request))


def schedule(request: Namespace) -> None:
    """Run job files on their schedules, until stopped."""
    from dasknw.batch.schedule import run_schedules

    run_schedules(request.jobs)


def _add_folder(parser: ArgumentParser) -> None:
    text = "Where to put the data, the job files and the results. Default: dasknw-demo."
    parser.add_argument("folder", nargs="?", default="dasknw-demo", metavar="FOLDER", help=text)


def _add_dates(parser: ArgumentParser) -> None:
    parser.add_argument("--since", required=True, metavar="DATE", help="The first date.")
    parser.add_argument("--until", metavar="DATE", help="The last date. Default: the job's date.")
    add_job_flags(parser)


def _add_jobs(parser: ArgumentParser) -> None:
    parser.add_argument("jobs", nargs="+", metavar="JOB", help="A job file with a `schedule`.")


COMMANDS = {
    "demo": Command(demo, summaries.demo, _add_folder, "[FOLDER]"),
    "score": Command(score, summaries.score),
    "plan": Command(plan, summaries.plan),
    "tune": Command(tune, tuning.summary),
    "diagnose": Command(diagnose, diagnosis.summary),
    "validate": Command(validate, validation.summary),
    "backfill": Command(backfill, summaries.backfill, _add_dates, "[JOB] --since DATE"),
    "schedule": Command(schedule, add_arguments=_add_jobs, usage="JOB..."),
}
