"""Runs many blocks against kept summaries or indexes, in a lazy graph.

As in `fused`, a pass over the rows for the doubted queries of each block would make the job
quadratic. A lazy graph cannot choose which blocks to run again, so those queries become `strays`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from dasknw.engine.blocks import Sink, count_tasks, read_queries, staged
from dasknw.engine.graph import Graph
from dasknw.engine.plan import Plan
from dasknw.engine.stages import Drafts, Recompute, stages_of
from dasknw.engine.strays import Shard, Tally, finishing, sorted_out
from dasknw.executors.base import Executor, Ref
from dasknw.model.columns import concatenated
from dasknw.model.encoder import Queries
from dasknw.model.finish import columns
from dasknw.routes.base import IndexRoute, Route, SummaryRoute
from dasknw.sources.base import Chunk

_FEW_BLOCKS = 4  # whose passes cost less than it does to keep the results on disk
_FEW_ROWS = 4  # for each query of a block, likewise


def can_pool(plan: Plan, blocks: int) -> bool:
    """Say whether this many of the plan's blocks should share their passes."""
    return (
        blocks > _FEW_BLOCKS
        and not (plan.run.executor.eager or plan.candidates[1:])
        and plan.run.source.rows > _FEW_ROWS * plan.queries.rows / len(plan.blocks)
        and all(isinstance(route, SummaryRoute | IndexRoute) for route in plan.routes)
        and isinstance(stages_of(plan)[-1], Recompute)
        and plan.keeps_summaries
    )


def submit_pooled(
    plan: Plan, sink: Sink, executor: Executor, asked: Sequence[Ref]
) -> Iterator[Ref]:
    """Submit a draft of every block. Then finish one at a time, and yield its `Outcome`."""
    graph, senders, built = Graph(plan, executor), [], None
    blocks = len(asked)
    for block, chunks in enumerate(asked):
        # The first block builds all that the others use. They are not loaded until then.
        sent = graph.submit(lambda chunks, _: chunks, chunks, built)
        done = staged(graph, (), sent, stages_of(plan)[:-1])
        senders.append((graph.routes, blocks, block, sent, done.queries, done.drafts))
        built = built or graph.submit(len, done.drafts)
    back = executor.shuffle(_send, senders, 2 * blocks, "Finishing")
    return finishing(graph, back, asked, sink)


def count_pooled(plan: Plan) -> int:
    """Count the tasks, roughly: the strays have those of an ordinary block."""
    return count_tasks(replace(plan, blocks=plan.blocks[:1])).total() + 10 * len(plan.blocks)


def _send(
    routes: list[Route],
    blocks: int,
    block: int,
    chunks: Sequence[Chunk],
    queries: list[Queries],
    drafts: Drafts,
) -> tuple[dict[int, list[Shard]], Tally]:
    each = map(columns, (route.fit for route in routes), queries, drafts.each)
    result = {name: values for own in each for name, values in own.items()}
    sure = np.ones(len(queries[0].rows), bool)
    sure[np.concatenate([draft.uncertified for draft in drafts.each])] = False
    asked = [Shard(block, np.arange(len(sure), dtype=np.int32), None)]
    read = {} if sure.all() else concatenated(read_queries(chunks, routes))
    sent, strays = sorted_out(asked, read, result, sure, blocks)
    ran = frozenset().union(*(draft.routes for draft in drafts.each))
    return sent, Tally(strays, ran, 0, drafts.files_read)
