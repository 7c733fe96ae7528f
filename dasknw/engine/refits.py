"""Robust fits, as in LOWESS: fit at every training row, weigh each by its residual, and repeat."""

import logging
from collections import ChainMap
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from dasknw.engine.description import describe
from dasknw.engine.factors import (
    PLACE,
    Factors,
    carrying,
    columns_of,
    held_factors,
    with_factors,
)
from dasknw.engine.plan import Plan, make_plan
from dasknw.engine.residual_blocks import Residuals
from dasknw.engine.run import Run
from dasknw.engine.tasks import CHUNK_ROWS
from dasknw.model.columns import concatenated, take
from dasknw.model.fitted import Model
from dasknw.model.statistics import predictions_only
from dasknw.options import Regression
from dasknw.routes.base import READ_NANOSECONDS
from dasknw.routes.sorted.route import Sorted
from dasknw.sources.base import Source
from dasknw.sources.memory import MemorySource

_BLOCK_ROWS = 1 << 18  # whose arrays the allocator reuses, where larger ones need fresh pages


def robustly(run: Run, options: Regression) -> Run:
    """Return the run for these resolved options: with `robust`, its rows carry their factors."""
    if not options.robust:
        return run
    if run.reuse:  # any row can change every factor, so no later work is worth keeping
        run.reuse.sweep()
    run = Run(run.model, run.source, run.executor, None, run.files_read)
    plan = _refit(run, options)
    if run.executor.shared_memory and all(isinstance(route, Sorted) for route in plan.routes):
        return _sorted_once(plan, options)
    return _refitted(plan, options, _refit)


def _refitted(plan: Plan, options: Regression, replan: Callable[[Run, Regression], Plan]) -> Run:
    plain = run = plan.run
    for done in range(options.robust):
        residuals = Residuals(replan(run, options) if done else plan, options)
        medians = np.array([residuals.medians(at) for at in range(len(options.target))])
        exact = medians <= _rounding(run.model, options)
        if np.all(exact | np.isnan(medians)):
            break
        run = residuals.reweighed(plain, np.where(exact, np.nan, medians))
    _say_stopped(options, exact)
    return run


def _sorted_once(plan: Plan, options: Regression) -> Run:
    """Refit on a sorted copy of rows that fit in memory, which halves the time of each fit."""
    run, route = plan.run, plan.routes[0]
    names, executor = list(options.train_columns), run.executor
    chunks = [chunk for block in plan.blocks for chunk in block]
    if isinstance(run.source, MemorySource):
        parts = [[columns_of(run.source)]]
    else:
        parts = executor.gather([executor.submit(list, c.read(names, CHUNK_ROWS)) for c in chunks])
    batches = [batch for part in parts for batch in part]
    rows = concatenated(batches) if batches[1:] else batches[0]
    sizes = [sum(len(batch[names[0]]) for batch in part) for part in parts]
    del parts, batches
    order = route.arranged(route.fit.encoder.queries([rows], False)).live
    if len(order) < sum(sizes):  # the rows with gaps go last
        unused = np.ones(sum(sizes), bool)
        unused[order] = False
        order = np.r_[order, np.flatnonzero(unused)]
    taken = executor.gather([executor.submit(take, {name: rows[name]}, order) for name in names])
    ordered = replace(run, source=MemorySource(dict(ChainMap({PLACE: order}, *taken))))
    ordered = _refitted(_in_order(ordered, options), options, _in_order)
    if isinstance(run.source, MemorySource):  # whose order is nobody's concern
        return ordered
    factors: Factors = held_factors(ordered)
    return with_factors(run, factors, chunks, sizes)


def with_refits(
    run: Run, options: Regression, queries: Source, reading: float = READ_NANOSECONDS
) -> dict[str, Any]:
    """Describe the job's plan, counting the fits at the training rows that `robust` makes first."""
    if not options.robust:
        return describe(make_plan(run, [options], queries), reading)
    weighed = carrying(run, run.source)
    last, refit = (
        describe(make_plan(weighed, [options], queries), reading),
        describe(_refit(weighed, options), reading),
    )
    last |= {name: last[name] + options.robust * refit[name] for name in ("tasks", "seconds")}
    memory = max(last["memory_bytes"], refit["memory_bytes"])
    return last | {"memory_bytes": memory, "reuse": run.reuse and "the survey of unchanged files"}


def _refit(run: Run, options: Regression) -> Plan:
    return make_plan(run, [predictions_only(options)], run.source)


def _in_order(run: Run, options: Regression) -> Plan:
    """Blocks of sorted queries repeat no work, so they can be small."""
    plan = _refit(run, options)
    if len(plan.indexed) < len(plan.routes):
        return plan
    rows = min(_BLOCK_ROWS, -(-run.source.rows // len(plan.blocks)))
    return replace(plan, blocks=[(chunk,) for chunk in run.source.chunks(rows)])


def _rounding(model: Model, options: Regression) -> np.ndarray:
    """Return (targets, groups): the residuals that the error of a perfect fit could explain."""
    scale, deviation = model.encoding.scale, model.encoding.aligned(model.training).deviation
    detail = np.minimum(deviation, np.where(scale.floors, scale.floors, np.inf)[:, None])
    return np.clip(options.tol, 1e-13, 1e-8) * detail + 1e-15 * abs(scale.centres)


def _say_stopped(options: Regression, exact: np.ndarray) -> None:
    for name, groups in zip(options.target, exact, strict=True):
        if count := np.count_nonzero(groups):
            logging.getLogger("dasknw").warning(
                "`robust` stopped early for %r%s: half the rows or more are fitted exactly, so "
                "their residuals give no scale by which to judge the others.",
                name,
                f" in {count:,} of {len(groups):,} groups" if options.by else "",
            )
