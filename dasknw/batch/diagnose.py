"""Says whether local regression suits a job's data."""

from typing import Any

from dasknw.batch.dates import on_date
from dasknw.batch.inputs import Inputs
from dasknw.batch.jobs import JobFile, load_job
from dasknw.batch.record import as_json, describe_fit, describe_options
from dasknw.batch.report import write_report
from dasknw.batch.tuned import tuned
from dasknw.diagnosis.findings import examine
from dasknw.engine.survey import settled
from dasknw.progress.meters import phase
from dasknw.tuning.holdout import Holdout


def diagnose(job: JobFile = None, **options: Any) -> dict[str, Any]:
    """Return a `verdict`, `warnings`, `holdout_rmse` beside simpler methods, and the reasons.

    It takes what `score` takes, and needs no `output`. It first tunes what is "auto". If the job
    has a `query`, it also says how well the training rows surround the queries.
    """
    dated = on_date(load_job(job, **options))
    inputs, regression = Inputs(dated), dated.regression
    with inputs.surveyed(whole=True) as run:
        # AICc holds no row out, so it can choose bandwidths but cannot compare methods.
        aicc = regression.validation == "aicc"
        judging = regression.model_copy(update={"validation": None}) if aicc else regression
        holdout = Holdout(run, judging)
        regression, tuning, advice = tuned(run, inputs, None if aicc else holdout)
        run = settled(run, regression)
        with phase("Diagnosing"):
            facts = examine(run, regression, holdout, inputs.queries)
    facts["warnings"] += advice
    facts |= describe_fit(run.model, regression)
    facts = as_json(facts | {"tuning": tuning, "options": describe_options(dated)})
    write_report("diagnose", inputs, regression, facts)
    return facts
