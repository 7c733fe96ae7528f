"""Plans a pass that predicts every training row from the rows that validation allows it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from dasknw.engine.plan import Plan, fits_for, make_plan, plan_for
from dasknw.engine.refits import robustly
from dasknw.engine.run import Run
from dasknw.engine.survey import survey
from dasknw.model.columns import Columns
from dasknw.model.families import family_of
from dasknw.model.fitted import Model
from dasknw.model.newton import iterates
from dasknw.model.own_folds import paired
from dasknw.model.own_rows import POSITION, STEPS_OF, Subtracting, subtracting
from dasknw.model.statistics import Statistic
from dasknw.model.statistics.noise import Noise
from dasknw.model.statistics.rates import RateNoise
from dasknw.options import Regression
from dasknw.routes import ROUTES
from dasknw.sources.base import Chunk
from dasknw.sources.edited import EditedChunk, EditedSource
from dasknw.tuning.folds import FOLD
from dasknw.tuning.sample import draw
from dasknw.tuning.validation import Validation, validation_for

_QUICK = 1e9  # nanoseconds, beside which a survey of the folds would save nothing
_MOST_FOLDS = 2e6  # whose statistics every task holds


def validation_of(run: Run, asked: Regression) -> Validation:
    """Return the validation that tuning would use. AICc holds no row out, so it is passed over."""
    if asked.validation == "loo":
        return Validation("loo")
    if asked.validation == "aicc":
        asked = asked.model_copy(update={"validation": None})
    return validation_for(asked, run.model.variables, draw(run, asked))


def plan_backtest(run: Run, options: Regression, validation: Validation, z: bool) -> Plan:
    """Plan the pass for these resolved options. With `z`, its results can give z-scores."""
    noise = RateNoise() if family_of(options) else Noise()
    extra = [noise] * (z and not run.model.variables.classes)
    run = Run(run.model, run.source, run.executor, None, run.files_read)
    # Edited rows cannot be cut again, so they are cut at once as their results will need.
    chunks = [
        c for block in make_plan(run, [options], run.source, extra=extra).blocks for c in block
    ]
    starts = np.cumsum([0, *(chunk.rows for chunk in chunks)]).tolist()
    numbered = list(zip(chunks, starts, strict=False))
    if validation.name != "forward":
        fold = FOLD if validation.fold else POSITION
        run = robustly(_with(run, numbered, fold, validation.reads, validation.fold), options)
        if validation.fold:
            return _without_folds(run, options, validation.fold, extra)
        # `past_only` hides a row from itself already.
        alone = None if options.past_only else POSITION
        return make_plan(run, [options], run.source, fold=alone, extra=extra)
    steps = STEPS_OF + validation.reads[0]
    queries = _with(run, numbered, steps, validation.reads, validation.lagged).source
    run = robustly(_with(run, numbered, steps, validation.reads, validation.fold), options)
    forward = options.model_copy(update={"past_only": steps, "gap": None})
    return make_plan(run, [forward], queries, extra=extra)


def _without_folds(
    run: Run, options: Regression, fold: Callable, extra: Sequence[Statistic]
) -> Plan:
    """Mask each row's fold or, where that would be slow, subtract it."""
    [masked] = fits_for(run, [options], run.source, FOLD, extra)
    whole = [fit for fit in map(subtracting, masked) if isinstance(fit, Subtracting)]
    if not whole or options.by or options.neighbors or iterates(options, whole[0].encoder.geometry):
        return plan_for(run, [masked], run.source)
    plans = []
    if options.route == "auto" or ROUTES[options.route].serves(masked[0]):
        plans.append(plan_for(run, [masked], run.source))
        if (
            options.route != "auto"
            or _cost(plans[0]) < _QUICK
            or _count(run, options, fold) > _MOST_FOLDS
        ):
            return plans[0]
    grouped = options.model_copy(update={"by": (FOLD,), "route": "auto"})
    by_fold = _grouped(run, grouped).fits(grouped, None, extra)
    return min([*plans, plan_for(run, paired(whole, by_fold), run.source)], key=_cost)


def _cost(plan: Plan) -> float:
    return sum(route.cost for route in plan.routes)


def _count(run: Run, options: Regression, fold: Callable) -> float:
    """Estimate the number of folds, from how often the rows of a sample share one."""
    sample = draw(run, options)
    repeats = len(sample) - len(np.unique(fold(sample.columns)))
    return min(len(sample) / sample.share, len(sample) ** 2 / (2 * repeats + 1))


def _grouped(run: Run, options: Regression) -> Model:
    """Return the model with these groups, all of which have the centres of the run's own."""
    found, own = survey(run.source, options, run.executor).model, run.model
    scale, groups = own.encoding.scale, found.encoding.groups
    scale = scale._replace(centres=scale.centres.repeat(found.encoding.scale.centres.shape[1], 1))
    return replace(
        own,
        variables=found.variables,
        training=replace(own.training, groups=groups, spread=found.training.spread),
        encoding=replace(own.encoding, groups=groups, scale=scale),
    )


def _with(
    run: Run,
    numbered: list[tuple[Chunk, int]],
    name: str,
    reads: Sequence[str],
    fold: Callable[[Columns], np.ndarray] | None,
) -> Run:
    """Give each row its fold, in a column of this name. Without `fold`, that is its position."""
    edit, training = partial(_folds, name, fold), run.model.training
    chunks = [EditedChunk(*each, edit, reads, [name]) for each in numbered]
    source = EditedSource(run.source, chunks, [pa.field(name, pa.float64())])
    sampled = range(len(next(iter(training.sample.values()))))
    sample = {**training.sample, **edit(training.sample, sampled)}
    training = replace(training, sample=sample, ranges=training.ranges | {name: (-np.inf, np.inf)})
    return replace(
        run, model=replace(run.model, schema=source.schema, training=training), source=source
    )


def _folds(name: str, fold: Callable | None, batch: Columns, at: range) -> Columns:
    return {name: fold(batch) if fold else np.arange(at.start, at.stop, dtype=float)}
