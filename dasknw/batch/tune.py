"""Chooses a job's bandwidths, and scores no query."""

import time
from typing import Any

from dasknw.batch.dates import on_date
from dasknw.batch.inputs import Inputs
from dasknw.batch.jobs import JobFile, load_job
from dasknw.batch.record import as_json, describe_fit, describe_options
from dasknw.batch.report import write_report
from dasknw.engine.survey import settled
from dasknw.tuning.search import tune_options


def tune(job: JobFile = None, **options: Any) -> dict[str, Any]:
    """Choose what is "auto", and return the choice with its score and its curve.

    It takes what `score` takes, and needs no `query` or `output`. If every bandwidth is given,
    it returns their score.
    """
    started, dated = time.perf_counter(), on_date(load_job(job, **options))
    # Tonight's queries need not exist yet, and have no say.
    inputs = Inputs(dated.without_queries())
    with inputs.surveyed() as run:
        choice = tune_options(run, dated.regression)
        facts = describe_fit(settled(run, choice.options).model, choice.options)
    facts |= {name: value for name, value in vars(choice).items() if name != "options"}
    seconds = round(time.perf_counter() - started, 3)
    facts = as_json(facts | {"options": describe_options(dated), "seconds": seconds})
    write_report("tune", inputs, choice.options, facts)
    return facts
