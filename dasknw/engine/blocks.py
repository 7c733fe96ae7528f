"""Takes each block of queries through the stages, and hands its results to a sink."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from dasknw.engine.graph import Graph
from dasknw.engine.plan import Plan
from dasknw.engine.shares import TaskCounter, task_sizes
from dasknw.engine.stages import Block, Drafts, Stage, stages_of
from dasknw.engine.tasks import READ_ROWS
from dasknw.executors.base import Executor, Ref
from dasknw.model.columns import Columns
from dasknw.model.encoder import Queries
from dasknw.model.finish import columns
from dasknw.model.results import Result
from dasknw.progress.meters import Meter
from dasknw.routes.base import Route
from dasknw.sources.base import Chunk

UNREPEATABLE = "A task gave other results when it ran again. Are all the workers alike?"
_SHOWN_NANOSECONDS = 5e8  # a shorter pass is not worth counting the tasks of

# Takes a block's position, its chunks and each candidate's result, on the worker that holds them.
Sink = Callable[[int, Sequence[Chunk], list[Result]], Any]


class Outcome(NamedTuple):
    values: list[Any]  # what the sink returned for each block
    files_read: frozenset[str]
    routes: frozenset[str]  # that really ran
    recomputed: int  # queries that their route could not certify
    doubted: list[Queries] | None = None  # those, by route, if the block has not been delivered


def delivered(
    plan: Plan,
    sink: Sink,
    fetch: bool,
    meter: Meter | None,
    graph: Graph | None = None,
    count: int | None = None,
) -> list[Outcome]:
    """Return the outcome of each block, or of the first `count`."""
    executor = plan.run.executor
    if meter and sum(route.cost for route in plan.routes) > _SHOWN_NANOSECONDS:
        meter.task_sizes = task_sizes(plan, count_tasks(plan))
    refs = _submitted(graph or Graph(plan, executor), sink, plan.blocks[:count])
    # Submitting only a few blocks ahead keeps memory flat, however many queries there are.
    return list(streamed(executor, refs, 1 + -(-executor.threads // plan.pair_tasks), fetch))


def streamed(
    executor: Executor, refs: Iterable[Ref], window: int, fetch: bool
) -> Iterator[Outcome]:
    """Gather outcomes in order. Without `fetch`, values stay where they are, behind `Ref`s."""
    if fetch:
        return executor.stream(refs, window)
    values = deque[Ref]()

    def emptied(ref: Ref) -> Ref:
        values.append(executor.submit(lambda outcome: outcome.values[0], ref))
        return executor.submit(lambda outcome: outcome._replace(values=[]), ref)

    rest = executor.stream(map(emptied, refs), window)
    return (outcome._replace(values=[values.popleft()]) for outcome in rest)


def count_tasks(plan: Plan) -> Counter[str]:
    """Count the tasks of each stage. Every block after the first has those of the second."""
    counter = TaskCounter()
    counts = [counter.tasks.copy() for _ in submit_blocks(plan, keep, counter, plan.blocks[:2])]
    later = counts[-1] - counts[0]
    return counts[0] + Counter({stage: n * (len(plan.blocks) - 1) for stage, n in later.items()})


def keep(index: int, chunks: Sequence[Chunk], results: list[Result]) -> list[Result]:
    return results


def submit_blocks(
    plan: Plan, sink: Sink, executor: Executor, blocks: Sequence[tuple[Chunk, ...]]
) -> Iterator[Ref]:
    """Submit the tasks of one block at a time, and yield its `Outcome`."""
    return _submitted(Graph(plan, executor), sink, blocks)


def _submitted(graph: Graph, sink: Sink, blocks: Sequence[tuple[Chunk, ...]]) -> Iterator[Ref]:
    stages = stages_of(graph.plan)
    for index, chunks in enumerate(blocks):
        sent = graph.plan.queries.send(chunks, graph.executor)
        yield handed(graph, sink, index, sent, staged(graph, chunks, sent, stages))


def staged(graph: Graph, chunks: Sequence[Chunk], sent: Ref, stages: Sequence[Stage]) -> Block:
    block = Block(chunks, graph.submit(load_queries, sent, graph.routes))
    for stage in stages:
        block = stage.submit(graph, block)
    return block


def handed(graph: Graph, sink: Sink, index: int, sent: Ref, block: Block) -> Ref:
    ready = graph.routes, graph.plan.candidates, block.queries, block.drafts
    return graph.submit(_deliver, sink, index, sent, *ready, stage="Finishing")


def load_queries(chunks: Sequence[Chunk], routes: list[Route]) -> list[Queries]:
    pieces = read_queries(chunks, routes)
    return [r.arranged(r.fit.encoder.queries(pieces, r.fit.finite_differences)) for r in routes]


def read_queries(chunks: Sequence[Chunk], routes: list[Route]) -> list[Columns]:
    names = list(dict.fromkeys(name for r in routes for name in r.fit.encoder.query_columns))
    return [piece for chunk in chunks for piece in chunk.read(names, READ_ROWS)]


def _deliver(
    sink: Sink,
    index: int,
    chunks: Sequence[Chunk],
    routes: list[Route],
    candidates: list[range],
    queries: list[Queries],
    drafts: Drafts,
) -> Outcome:
    each = list(map(columns, (route.fit for route in routes), queries, drafts.each))
    results = [{name: v for at in own for name, v in each[at].items()} for own in candidates]
    ran = frozenset().union(*(draft.routes for draft in drafts.each))
    recomputed = sum(len(draft.uncertified) for draft in drafts.each)
    return Outcome([sink(index, chunks, results)], drafts.files_read, ran, recomputed)
