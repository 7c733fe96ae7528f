"""The first pass: check the training rows, and learn what every later pass relies on."""

import logging
from dataclasses import replace

import numpy as np

from dasknw.cache.store import Cache
from dasknw.engine.cautions import warn_of_minutes
from dasknw.engine.classes import with_classes
from dasknw.engine.describing import Describer
from dasknw.engine.footer_pruning import within_reach
from dasknw.engine.one_pass import HeadStart, held, survey_and_sum
from dasknw.engine.reuse import Reuse
from dasknw.engine.run import Run
from dasknw.engine.tasks import (
    Assignment,
    Partial,
    assign,
    chunks_for,
    reading_tasks,
)
from dasknw.errors import InputError
from dasknw.executors.base import Executor
from dasknw.model.encoding import encoding_for
from dasknw.model.fitted import Model
from dasknw.model.training_statistics import TrainingStatistics
from dasknw.model.variables import Variables, variables_for
from dasknw.options import Regression
from dasknw.routes.cells.route import MOST_AXES
from dasknw.sources.base import PrecutSource, Source


def survey(
    source: Source,
    options: Regression,
    executor: Executor,
    *,
    cache: Cache | None = None,
    queries: Source | None = None,
    once: bool = False,
) -> Run:
    """With `once`, spare the scoring of the queries another read, if it can be: see `one_pass`."""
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

    describer = Describer.of(variables, options, executor.memory)
    if reuse:
        describer = replace(describer, among=source.rows)
        if len(near) < len(chunks):  # keep the surveys that a report or a later night needs
            reuse.keyed(Assignment(source, [(chunk,) for chunk in chunks]), "survey")
    once = once and not (reuse or options.robust)

    def look(rows: Source) -> tuple[Source, Partial, HeadStart | None]:
        if once and (in_memory := held(rows, describer, executor)):
            rows = in_memory
        elif once and queries and rows is source:
            return rows, *survey_and_sum(rows, describer, options, executor, queries)
        units = [(chunk,) for chunk in chunks_for(rows, tasks, reuse is not None)[0]]
        shares = [reuse.keyed(s, "survey") if reuse else s for s in assign(rows, units, tasks)]
        return rows, describer.surveyed(shares, executor), None

    pruned = len(near) < len(chunks)
    used, seen, start = look(PrecutSource(source.schema, near) if pruned else source)
    if pruned and not _speaks_for_all(seen.states.get(0), options):
        pruned, (used, seen, start) = False, look(source)
    found = _checked(seen.states.get(0), variables)
    rows = found.rows
    variables.check_labels(found.labels, rows)
    if pruned:
        rows = source.rows
        # The promise is in deviations of all rows, which are at least this large.
        found = replace(
            found, spread=found.spread._replace(scatter=found.spread.scatter * found.rows / rows)
        )
    encoding = encoding_for(variables, found)
    encoding = reuse.encoding(encoding, found) if reuse else encoding
    encoding = start.encoding_for(encoding, found) if start else encoding
    model = Model(source.schema, variables, found, encoding, rows)
    warn_of_minutes(options, model)
    return Run(model, used, executor, reuse, seen.files_read, start)


def settled(run: Run, tuned: Regression) -> Run:
    """Return the run for tuned options. A feature that they ignore gives back its rows."""
    model, variables = run.model, Variables(tuned, run.model.schema)
    freed = set(model.variables.required) - set(variables.required)
    if freed & model.training.skipped.keys() or (freed and model.training.covariance):
        return survey(run.source, tuned, run.executor, cache=run.reuse.cache if run.reuse else None)
    return replace(run, model=replace(model, variables=variables))


def _speaks_for_all(near: TrainingStatistics | None, options: Regression) -> bool:
    """Say whether rows out of reach can stay unread. They might show a target not to be binary."""
    matters = options.degree or options.regressors or options.interval
    return near is not None and not near.skipped and not (matters and any(near.binary))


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
