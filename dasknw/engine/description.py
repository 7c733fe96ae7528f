"""Describes a plan, for `dasknw plan` and for the record of a run."""

import math
from typing import Any

from dasknw.engine.blocks import count_tasks
from dasknw.engine.plan import Plan
from dasknw.engine.shares import READ_NANOSECONDS, WRITE_NANOSECONDS
from dasknw.routes.base import IndexRoute, LogRoute, SummaryRoute


def describe(plan: Plan) -> dict[str, Any]:
    main, run, blocks = max(plan.routes, key=lambda route: route.cost), plan.run, len(plan.blocks)
    summaries = [route for route in plan.routes if isinstance(route, SummaryRoute)]
    held = max((route.summary_bytes / route.regions for route in summaries), default=0)
    rows, width = run.source.rows, main.fit.layout.width
    queries = sum(chunk.rows for block in plan.blocks for chunk in block)
    indexes = sum(route.index_bytes for route in plan.routes if isinstance(route, IndexRoute))
    passes = sum(route.regions for route in summaries) or (
        1 if indexes else 2 if plan.logs else blocks
    )
    moving = READ_NANOSECONDS * rows * (1 + passes) + WRITE_NANOSECONDS * queries
    cost = moving * width + sum(route.cost for route in plan.routes)
    batch_bytes = min(plan.batch, rows) * 8 * width
    reuse = "the survey of unchanged files"
    if not (main.fit.neighbors or isinstance(main, IndexRoute | LogRoute)):
        kept = main in summaries
        reuse = "summaries of unchanged files" if kept else "sums for unchanged queries and files"
    return {
        "route": main.name,
        "reason": main.reason,
        "tasks": count_tasks(plan).total(),
        "blocks": blocks,
        "partitions": plan.partitioning
        and math.ceil(rows * plan.partitioning.copies / plan.partitioning.capacity),
        "memory_bytes": int(plan.index_bytes + 3 * (held + plan.block_bytes + batch_bytes)),
        "seconds": cost / 1e9 / run.executor.threads,
        "reuse": reuse if run.reuse else None,
    }
