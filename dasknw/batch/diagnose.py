"""Says whether local regression suits a job's data."""

from typing import Any

import numpy as np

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
from dasknw.tuning.rejected import without_rejected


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
        holdout = None if regression.robust else Holdout(run, judging)
        regression, tuning, advice = tuned(run, inputs, None if aicc else holdout)
        kept = settled(run, regression)
        if holdout is None:  # every method is judged without the rows that the fit rejects
            kept = without_rejected(run, judging, regression)
            holdout, kept = Holdout(kept, judging), settled(kept, regression)
        run = settled(run, regression) if regression.robust else kept
        with phase("Diagnosing"):
            facts = examine(kept, regression, holdout, inputs.queries)
    facts["warnings"] += advice
    if regression.robust:
        rows = (each.model.training.spread.rows.sum(axis=1) for each in (run, kept))
        facts["rejected_rows"] = dict(
            zip(regression.target, map(int, np.subtract(*rows)), strict=True)
        )
    facts |= describe_fit(run.model, regression)
    facts = as_json(facts | {"tuning": tuning, "options": describe_options(dated)})
    write_report("diagnose", inputs, regression, facts)
    return facts
