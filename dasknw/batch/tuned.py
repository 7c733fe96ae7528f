"""Resolves a job's "auto"s: by tuning or, with a cache, by the choice of an earlier night."""

from typing import TYPE_CHECKING, Any

import numpy as np

from dasknw.batch.inputs import Inputs
from dasknw.engine.run import Run
from dasknw.engine.tasks import CHUNK_ROWS
from dasknw.options import Regression

if TYPE_CHECKING:
    from dasknw.tuning.holdout import Holdout

# A quarter more rows move the best bandwidth by about 5%, and its error by far less.
_MOST_CHANGE = 0.25


def tuned(
    run: Run, inputs: Inputs, holdout: "Holdout | None" = None
) -> tuple[Regression, dict[str, Any] | None, list[str]]:
    """Resolve every "auto". Return the options, how they were judged, and advice on the queries."""
    asked, queries = inputs.job.regression, inputs.queries
    if not run.model.needs_tuning(asked):
        return asked, None, []
    from dasknw.tuning.horizon import horizon_notices

    options, judged = kept_choice(run, inputs) or _new_choice(run, inputs, holdout)
    advice = horizon_notices(run, asked, judged["validation"], queries) if queries else []
    return options, judged | {"notices": [*judged["notices"], *advice]}, advice


def kept_choice(run: Run, inputs: Inputs) -> tuple[Regression, dict[str, Any]] | None:
    """Return the choice in the cache and how it was judged, if it still suits the rows."""
    if not (run.reuse and (kept := run.reuse.cache.load(run.reuse.key("choice")))):
        return None
    then, now, judged = kept["chunks"], _chunks(run), kept["judged"]
    same = sum(rows for fingerprint, rows in now.items() if fingerprint in then)
    if (
        same < (1 - _MOST_CHANGE) * max(kept["rows"], run.source.rows)
        or not all(map(_alike, kept["spreads"], _spreads(run)))
        or judged["date"] > str(inputs.job.date)  # it would let a backfill see the future
    ):
        return None
    return inputs.job.regression.model_copy(update=kept["chosen"]), judged | {"kept": True}


def _new_choice(
    run: Run, inputs: Inputs, holdout: "Holdout | None"
) -> tuple[Regression, dict[str, Any]]:
    from dasknw.tuning.search import tune_options

    choice = tune_options(run, asked := inputs.job.regression, holdout)
    judged = {name: getattr(choice, name) for name in ("validation", "score", "curve", "notices")}
    judged |= {"date": str(inputs.job.date), "kept": False}
    if run.reuse:
        chosen = {name: value for name, value in choice.options if value != getattr(asked, name)}
        rows = {"rows": run.source.rows, "chunks": _chunks(run), "spreads": _spreads(run)}
        run.reuse.cache.store(run.reuse.key("choice"), rows | {"chosen": chosen, "judged": judged})
    return choice.options, judged


def _chunks(run: Run) -> dict[str, int]:
    """Return the rows of each chunk whose version can be trusted, by its fingerprint."""
    return {c.fingerprint: c.rows for c in run.source.chunks(CHUNK_ROWS) if c.cacheable}


def _spreads(run: Run) -> list[float]:
    """Return each target's deviation, over all groups."""
    spread = run.model.training.spread
    return spread.pooled(np.zeros(spread.rows.shape[1], np.intp), 1).deviation.ravel().tolist()


def _alike(then: float, now: float) -> bool:
    return abs(now - then) <= _MOST_CHANGE * then
