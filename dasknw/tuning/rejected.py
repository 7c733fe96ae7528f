"""Keeps the rows that a robust fit rejects out of validation, where they would decide the error."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from dasknw.engine.refits import robustly
from dasknw.engine.run import Run
from dasknw.engine.survey import settled, survey
from dasknw.model.columns import Columns, numbers
from dasknw.model.robustness import factor_column
from dasknw.options import Regression
from dasknw.tuning.folds import edited


def without_rejected(run: Run, asked: Regression, pilot: Regression) -> Run:
    """Return the rows with each target made missing where the fit for `pilot` gives it no weight.

    `pilot` resolves the "auto"s of `asked`.
    """
    weighed = robustly(settled(run, pilot), pilot)
    if not weighed.model.robust:
        return run
    kept = edited(weighed, partial(_kept, asked.target), list(map(factor_column, asked.target)))
    return survey(kept.source, asked, run.executor)


def _kept(targets: Sequence[str], batch: Columns, at: range) -> Columns:
    return {
        name: np.where(batch[factor_column(name)] > 0, numbers(batch[name]), np.nan)
        for name in targets
        if name in batch
    }
