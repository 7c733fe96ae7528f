"""The first pass: check the training rows, and learn what every later pass relies on."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from dasknw.cache.store import Cache
from dasknw.engine.classes import with_classes
from dasknw.engine.footer_pruning import within_reach
from dasknw.engine.reuse import Reuse
from dasknw.engine.run import Run
from dasknw.engine.tasks import (
    CHUNK_ROWS,
    READ_ROWS,
    Assignment,
    Partial,
    States,
    assign,
    chunks_for,
    reading_tasks,
)
from dasknw.errors import InputError
from dasknw.executors.base import Executor
from dasknw.model.columns import Columns
from dasknw.model.encoding import encoding_for
from dasknw.model.fitted import Model
from dasknw.model.training_statistics import TrainingStatistics, describe_rows
from dasknw.model.variables import Variables, variables_for
from dasknw.options import Regression
from dasknw.progress.meters import part, phase
from dasknw.routes.cells.route import MOST_AXES
from dasknw.sources.base import Chunk, PrecutSource, Source


def survey(
    source: Source,
    options: Regression,
    executor: Executor,
    *,
    cache: Cache | None = None,
    queries: Source | None = None,
) -> Run:
    variables = variables_for(options, source.schema)
    chunks, tasks = chunks_for(source, reading_tasks(source, executor), cache is not None)
    if not chunks:
        raise InputError("No training row is left: the data is empty, or `filters` drop every row.")
    reuse = Reuse(cache, options, chunks) if cache else None
    if variables.classes and not variables.targets:
        source = with_classes(source, options, executor, reuse)
        variables = variables_for(options, source.schema)
    if reuse:
        reuse.targets = variables.targets
    near = chunks
    if queries is not None:
        variables.check_queries(queries.schema)
        # Summaries serve any night's queries, and an outlying one may need any file.
        summarised = options.kernel == "gaussian" and options.route in ("auto", "cells")
        if not (cache and summarised and len(variables.gradient_columns) <= MOST_AXES):
            near = within_reach(chunks, queries, options, variables)
    features = {name.casefold() for name in options.features}
    for name in (name for name in options.target if name.casefold() in features):
        logging.getLogger("dasknw").warning(
            "The target %r is also a feature, so it predicts itself.", name
        )

    # Each column of each batch takes some Python, so wide tables need long batches too.
    width = max(2, len({*options.train_columns, *variables.targets}))
    batch = max(CHUNK_ROWS // width, min(2 * READ_ROWS, executor.memory // (128 * width)), 1024)

    columns, cached_rows = options.train_columns, source.rows if reuse else 0
    if reuse and len(near) < len(chunks):  # keep the surveys that a report or a later night needs
        reuse.keyed(Assignment(source, [(chunk,) for chunk in chunks]), "survey")

    def look(some: Sequence[Chunk]) -> Partial:
        assignments = assign(source, [(chunk,) for chunk in some], tasks)
        refs = (
            (reuse.keyed(each, "survey") if reuse else each).submit(
                executor, "Surveying", None, _describe, variables, columns, batch, cached_rows
            )
            for each in assignments
        )
        with phase("Surveying") as meter:
            if meter:
                meter.task_sizes = {"Surveying": 1 / len(assignments)}
            return executor.gather([executor.reduce(Partial.merged, refs)])[0]

    seen = look(near)
    if len(near) < len(chunks) and not _speaks_for_all(seen.states.get(0), options):
        near, seen = chunks, look(chunks)
    found = _checked(seen.states.get(0), variables)
    rows = found.rows
    variables.check_labels(found.labels, rows)
    if len(near) < len(chunks):
        rows, source = source.rows, PrecutSource(source.schema, near)
        # The promise is in deviations of all rows, which are at least this large.
        found = replace(
            found, spread=found.spread._replace(scatter=found.spread.scatter * found.rows / rows)
        )
    encoding = encoding_for(variables, found)
    encoding = reuse.encoding(encoding, found) if reuse else encoding
    model = Model(source.schema, variables, found, encoding, rows)
    return Run(model, source, executor, reuse, seen.files_read)


def settled(run: Run, tuned: Regression) -> Run:
    """Return the run for tuned options. A feature that they ignore gives back its rows."""
    model, variables = run.model, Variables(tuned, run.model.schema)
    freed = set(model.variables.required) - set(variables.required)
    if freed & model.training.skipped.keys() or (freed and model.training.covariance):
        return survey(run.source, tuned, run.executor, cache=run.reuse.cache if run.reuse else None)
    return replace(run, model=replace(model, variables=variables))


def _speaks_for_all(near: TrainingStatistics | None, options: Regression) -> bool:
    """Say whether rows out of reach can stay unread. They might show a target not to be binary."""
    clips = options.degree or options.regressors
    return near is not None and not near.skipped and not (clips and any(near.binary))


def _describe(
    chunks: Sequence[Chunk], variables: Variables, columns: Sequence[str], rows: int, among: int
) -> States:
    """`among` is the rows of all chunks, if each chunk's sample should be just its share."""
    total = sum(chunk.rows for chunk in chunks) or 1

    def described(batch: Columns, origin: str) -> TrainingStatistics:
        with part(len(batch[columns[0]]) / total):
            return describe_rows(variables, batch, origin)

    parts = (described(batch, c.origin) for c in chunks for batch in c.read(columns, rows))
    if (first := next(parts, None)) is None:
        return {}
    found = Executor().reduce(TrainingStatistics.merged, chain([first], parts))
    return {0: found.thinned(total / among) if among else found}


def _checked(found: TrainingStatistics | None, variables: Variables) -> TrainingStatistics:
    if found is None:
        raise InputError("No training row is left: `filters` drop every row.")
    gaps = ", ".join(f"{count:,} in {name!r}" for name, count in found.skipped.items())
    for name, rows, weight in zip(
        variables.targets, found.spread.rows, found.spread.weight, strict=True
    ):
        if not np.count_nonzero(rows):
            raise InputError(
                f"No training row is left for {name!r}. Missing or infinite values: {gaps}."
            )
        if not np.count_nonzero(weight):
            what = "sample weight" + " or exposure" * bool(variables.exposure)
            raise InputError(f"No training row is left for {name!r}: every {what} is zero.")
    return found
