"""Runs many blocks against kept summaries or indexes, with one task for each block.

A few queries in most blocks fail their check, and a pass over the rows for each block would make
the job quadratic. So such a block gives up, the doubted queries of many share one pass, and their
blocks are then run again. That costs less than to keep their drafts. Only if the rows are few
does each block pass over them itself.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dasknw.engine.blocks import (
    UNREPEATABLE,
    Outcome,
    Sink,
    count_tasks,
    delivered,
    handed,
    staged,
    streamed,
)
from dasknw.engine.graph import Graph
from dasknw.engine.plan import Plan
from dasknw.engine.run import Run
from dasknw.engine.shares import TaskCounter
from dasknw.engine.stages import Recompute, Sum, stages_of
from dasknw.engine.tasks import CHUNK_ROWS, Partial
from dasknw.errors import DasknwError
from dasknw.executors.base import Executor, Ref
from dasknw.model.encoder import Queries
from dasknw.progress.meters import Meter
from dasknw.routes.base import IndexRoute, SummaryRoute
from dasknw.sources.base import Chunk, PrecutSource
from dasknw.sources.memory import MemorySource

_ROUNDS = 3  # of blocks for each thread, below which threads had better share each block
_FEW_ROWS = 4  # for each query of a block. A pass over them costs less than running it again


def can_fuse(plan: Plan) -> bool:
    executor = plan.run.executor
    return (
        len(plan.blocks) > _ROUNDS * executor.threads
        and executor.eager
        and all(isinstance(route, SummaryRoute | IndexRoute) for route in plan.routes)
        and isinstance(stages_of(plan)[-1], Sum | Recompute)
        and plan.summary_bytes < executor.threads_each * executor.memory / 2
    )


def fused(plan: Plan, sink: Sink, fetch: bool, meter: Meter | None) -> list[Outcome]:
    """Return each block's outcome."""
    executor, count = plan.run.executor, len(plan.blocks)
    graph, window = Graph(plan, executor), 2 * executor.threads
    # The first block is an ordinary one, which builds all that the others use.
    outcomes = delivered(plan, sink, fetch, meter, graph, 1)
    kept = executor.submit(_named, list(graph.kept), *graph.kept.values())
    shared, rows = executor.share(_without_rows(plan)), _few_rows(plan, executor)
    if meter:
        first = 0.4 if outcomes[0].recomputed and rows is None else 1
        each = (1 - meter.done) / (count - 1)
        meter.task_sizes = {"Answering": first * each, "Answering again": (1 - first) * each}

    def run(index: int, strict: Partial | None = None) -> Ref:
        chunks = plan.queries.send(plan.blocks[index], executor)
        stage = "Answering" if strict is None else "Answering again"
        known = shared, kept, rows, sink
        return executor.submit(_whole, *known, index, chunks, strict, stage=stage)

    waiting, held = dict[int, list[Queries]](), 0
    for outcome in streamed(executor, map(run, range(1, count)), window, fetch):
        if outcome.doubted:
            waiting[len(outcomes)], held = outcome.doubted, held + outcome.recomputed
        outcomes.append(outcome)
        if waiting and (held > plan.queries.rows / count or len(outcomes) == count):
            again = map(run, waiting, _summed(graph, list(waiting.values())))
            for at, settled in zip(waiting, streamed(executor, again, window, fetch), strict=True):
                outcomes[at] = settled
            waiting, held = {}, 0
    return outcomes


def count_fused(plan: Plan) -> int:
    """Count the tasks, less those that doubted queries may add."""
    _few_rows(plan, counter := TaskCounter())
    first = count_tasks(replace(plan, blocks=plan.blocks[:1]))
    return (first + counter.tasks).total() + len(plan.blocks)


def _few_rows(plan: Plan, executor: Executor) -> Ref:
    """Send all the training rows, if each block is to recompute its own queries."""
    source, queries = plan.run.source, plan.queries.rows / len(plan.blocks)
    few = source.rows <= _FEW_ROWS * queries and not plan.run.reuse
    return source.send(source.chunks(CHUNK_ROWS), executor) if few else None


def _named(keys: list[Hashable], *values: Any) -> dict[Hashable, Any]:
    return dict(zip(keys, values, strict=True))


def _without_rows(plan: Plan) -> Plan:
    nothing = MemorySource({})
    run = Run(plan.run.model, nothing, Executor())
    return replace(plan, run=run, queries=nothing, blocks=[], kept=None, ahead=None)


def _whole(
    plan: Plan,
    kept: dict,
    rows: Sequence[Chunk] | None,
    sink: Sink,
    index: int,
    chunks: Sequence[Chunk],
    strict: Partial | None,
) -> Outcome:
    """Take a block through every stage. `strict` holds the sums of its doubted queries."""
    queries, run = PrecutSource(plan.queries.schema, chunks), plan.run
    run = replace(run, source=PrecutSource(run.model.schema, rows or ()))
    plan = replace(plan, run=run, queries=queries, blocks=[tuple(chunks)], kept=kept)
    graph, check = Graph(plan, run.executor), Recompute()
    stages = [stage for stage in stages_of(plan) if rows or not isinstance(stage, Recompute)]
    block = staged(graph, chunks, chunks, stages)
    if rows:
        return handed(graph, sink, index, chunks, block)
    doubted = check.doubted(graph, block)
    counts = {at: len(each.rows) for at, each in enumerate(doubted) if len(each.rows)}
    if strict is None and counts:
        return Outcome([None], frozenset(), frozenset(), sum(counts.values()), doubted)
    if strict is not None:
        if counts != {at: len(sums.values) for at, sums in strict.states.items()}:
            raise DasknwError(UNREPEATABLE)
        block = check.corrected(graph, block, doubted, strict)
    return handed(graph, sink, index, chunks, block)


def _summed(graph: Graph, blocks: list[list[Queries]]) -> Iterator[Partial]:
    """Sum the doubted queries of these blocks in one pass, and yield each block's sums."""
    by_route, executor = list(zip(*blocks, strict=True)), graph.executor
    [found] = executor.gather(
        [Recompute().summed(graph, executor.share(list(map(_joined, by_route))))]
    )
    ends = {at: np.cumsum([len(each.rows) for each in by_route[at]]) for at in found.states}
    parts = {at: np.split(sums.values, ends[at]) for at, sums in found.states.items()}
    for block in range(len(blocks)):
        own = ((at, sums, parts[at][block]) for at, sums in found.states.items())
        yield replace(found, states={at: replace(sums, values=v) for at, sums, v in own if len(v)})


def _joined(parts: Sequence[Queries]) -> Queries:
    parts = [each for each in parts if len(each.rows)] or parts[:1]
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(each, name) for each in parts])
        for name in ("rows", "missing", "unseen", "log_factors")
        if getattr(parts[0], name) is not None
    }
    live, reach = np.arange(len(arrays["rows"])), max(each.reach for each in parts)
    return replace(parts[0], live=live, reach=reach, **arrays)
