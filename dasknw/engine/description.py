"""Describes a plan, for `dasknw plan` and for the record of a run."""

import math
from typing import Any

from dasknw.engine.blocks import count_tasks
from dasknw.engine.fused import can_fuse, count_fused
from dasknw.engine.plan import Plan
from dasknw.engine.pooled import can_pool, count_pooled
from dasknw.engine.shares import WRITE_NANOSECONDS
from dasknw.routes.base import (
    READ_NANOSECONDS,
    IndexRoute,
    LogRoute,
    PairRoute,
    Route,
    SummaryRoute,
)


def describe(plan: Plan, reading: float = READ_NANOSECONDS) -> dict[str, Any]:
    main, shuffle = max(plan.routes, key=lambda route: route.cost), plan.partitioning
    reuse = "the survey of unchanged files"
    if not (shuffle or main.fit.neighbors or isinstance(main, IndexRoute | LogRoute)):
        kept = isinstance(main, SummaryRoute)
        reuse = "summaries of unchanged files" if kept else "sums for unchanged queries and files"
    route, reason = main.name, main.reason
    if shuffle:
        reason = f"a shuffle takes {shuffle.cost / 1e9:.2g} s on one core. Else {route}: {reason}"
        route = shuffle.route
    return {
        "route": route,
        "reason": reason,
        "tasks": _tasks(plan),
        "blocks": len(plan.blocks),
        "partitions": _partitions(plan),
        "memory_bytes": working_bytes(plan),
        "seconds": seconds(plan, reading),
        "reuse": reuse if plan.run.reuse else None,
    }


def seconds(plan: Plan, reading: float = READ_NANOSECONDS) -> float:
    """Return how long a pass will take, if one value takes `reading` nanoseconds to read."""
    run, width = plan.run, max(route.fit.layout.width for route in plan.routes)
    regions = sum(next(iter(own.values())).regions for own in plan.summaries.values())
    passes = regions + bool(plan.indexed) + 2 * bool(plan.logs) + _streams(plan)
    # A route's cost counts what later blocks read, at the usual speed.
    slower = (reading - READ_NANOSECONDS) * _streams(plan) * (len(plan.blocks) - 1)
    cost = sum(route.cost for route in plan.routes) + run.source.rows * width * slower
    if plan.partitioning:
        cost, passes = plan.partitioning.cost, 2
    cost += width * (passes * reading * run.source.rows + WRITE_NANOSECONDS * plan.queries.rows)
    cost += plan.queries.rows * sum(50 + 8 * len(r.fit.signature.terms) for r in plan.routes)
    tasks, executor = _tasks(plan), run.executor
    return cost / 1e9 / min(executor.threads, tasks) + tasks * executor.task_seconds


def working_bytes(plan: Plan) -> int:
    """Return the most memory that a pass will add to any one process."""
    run, threads = plan.run, plan.run.executor.threads_each
    if plan.partitioning:
        return int(0.8 * threads * run.executor.memory)
    summaries = [route for route in plan.routes if isinstance(route, SummaryRoute)]
    region = max((route.summary_bytes / route.regions for route in summaries), default=0)
    kept = plan.summary_bytes * plan.keeps_summaries * threads / run.executor.threads
    batch = min(plan.batch, math.ceil(run.source.rows / threads))
    streaming = max(_streaming_bytes(route, batch) for route in plan.routes)
    blocks = min(len(plan.blocks), threads + 1) * plan.block_bytes
    return int(plan.index_bytes + kept + 2 * blocks + threads * (3 * region + streaming))


def _streaming_bytes(route: Route, rows: int) -> int:
    """A batch is read and encoded. Sorting it, and growing a tree on it, take further copies."""
    rows = route.batch(rows) if isinstance(route, SummaryRoute) else rows
    sorts = isinstance(route, PairRoute) and (route.grows_trees or route.fit.layout.grouped)
    return (6 if sorts else 2) * 8 * rows * route.fit.layout.width


def _streams(plan: Plan) -> bool:
    return any(isinstance(route, PairRoute) for route in plan.routes)


def _partitions(plan: Plan) -> int | None:
    shuffle = plan.partitioning
    return shuffle.partitions(plan.run.source.rows, plan.queries.rows) if shuffle else None


def _tasks(plan: Plan) -> int:
    if partitions := _partitions(plan):
        return 3 * (partitions + len(plan.blocks))
    if can_pool(plan, len(plan.blocks)):
        return count_pooled(plan)
    if can_fuse(plan):
        return count_fused(plan)
    return count_tasks(plan).total()
