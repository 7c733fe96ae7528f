"""Plans a pass that predicts every training row from the rows that validation allows it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from dasknw.engine.plan import Plan, make_plan
from dasknw.engine.refits import robustly
from dasknw.engine.run import Run
from dasknw.model.columns import Columns
from dasknw.model.families import family_of
from dasknw.model.own_rows import POSITION, STEPS_OF
from dasknw.model.statistics.noise import Noise
from dasknw.options import Regression
from dasknw.sources.base import Chunk
from dasknw.sources.edited import EditedChunk, EditedSource
from dasknw.tuning.folds import FOLD
from dasknw.tuning.sample import draw
from dasknw.tuning.validation import Validation, validation_for


def validation_of(run: Run, asked: Regression) -> Validation:
    """Return the validation that tuning would use. AICc holds no row out, so it is passed over."""
    if asked.validation == "loo":
        return Validation("loo")
    if asked.validation == "aicc":
        asked = asked.model_copy(update={"validation": None})
    return validation_for(asked, run.model.variables, draw(run, asked))


def plan_backtest(run: Run, options: Regression, validation: Validation, z: bool) -> Plan:
    """Plan the pass for these resolved options. With `z`, its results can give z-scores."""
    extra = [Noise()] * (
        z and not (options.interval or family_of(options) or run.model.variables.classes)
    )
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
        # `past_only` hides a row from itself already.
        needed = validation.fold or not options.past_only
        return make_plan(run, [options], run.source, fold=fold if needed else None, extra=extra)
    steps = STEPS_OF + validation.reads[0]
    queries = _with(run, numbered, steps, validation.reads, validation.lagged).source
    run = robustly(_with(run, numbered, steps, validation.reads, validation.fold), options)
    forward = options.model_copy(update={"past_only": steps, "gap": None})
    return make_plan(run, [forward], queries, extra=extra)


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
