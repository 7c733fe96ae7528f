"""Takes each block of queries through the stages, and hands its results to a sink."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dasknw.engine.graph import Graph
from dasknw.engine.plan import Plan
from dasknw.engine.shares import TaskCounter, task_sizes
from dasknw.engine.stages import Block, Drafts, stages_of
from dasknw.engine.tasks import READ_ROWS
from dasknw.executors.base import Executor, Ref
from dasknw.model.encoder import Queries
from dasknw.model.finish import columns
from dasknw.model.results import Result
from dasknw.progress.meters import phase
from dasknw.routes.base import Route
from dasknw.sources.base import Chunk

_SHOWN_NANOSECONDS = 5e8  # a shorter pass is not worth counting the tasks of

# Takes a block's position, its chunks and each candidate's result, on the worker that holds them.
Sink = Callable[[int, Sequence[Chunk], list[Result]], Any]


class Outcome(NamedTuple):
    values: list[Any]  # what the sink returned for each block
    files_read: frozenset[str]
    routes: frozenset[str]  # that really ran
    recomputed: int  # queries that their route could not certify


def delivered(plan: Plan, sink: Sink, fetch: bool = True) -> list[Outcome]:
    """Return each block's outcome."""
    executor = plan.run.executor
    # Submitting only a few blocks ahead keeps memory flat, however many queries there are.
    window = 1 + -(-executor.threads // plan.pair_tasks)
    with phase("Scoring") as meter:
        if meter and sum(route.cost for route in plan.routes) > _SHOWN_NANOSECONDS:
            meter.task_sizes = task_sizes(plan, count_tasks(plan))
        return awaited(executor, submit_blocks(plan, sink, executor, plan.blocks), window, fetch)


def awaited(executor: Executor, outcomes: Iterator[Ref], window: int, fetch: bool) -> list[Outcome]:
    """Gather these outcomes. Without `fetch`, their values are `Ref`s, and stay where they are."""
    if fetch:
        return list(executor.stream(outcomes, window))
    values: list[Ref] = []

    def emptied(ref: Ref) -> Ref:
        values.append(executor.submit(lambda outcome: outcome.values[0], ref))
        return executor.submit(lambda outcome: outcome._replace(values=[]), ref)

    rest = list(executor.stream(map(emptied, outcomes), window))
    return [outcome._replace(values=[value]) for outcome, value in zip(rest, values, strict=True)]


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
    graph, stages = Graph(plan, executor), stages_of(plan)
    for index, chunks in enumerate(blocks):
        shared = plan.queries.send(chunks, executor)
        block = Block(chunks, executor.submit(_load, shared, graph.routes))
        for stage in stages:
            block = stage.submit(graph, block)
        ready = graph.routes, plan.candidates, block.queries, block.drafts
        yield executor.submit(_deliver, sink, index, shared, *ready, stage="Finishing")


def _load(chunks: Sequence[Chunk], routes: list[Route]) -> list[Queries]:
    fits = [route.fit for route in routes]
    names = list(dict.fromkeys(name for fit in fits for name in fit.encoder.query_columns))
    rows = max(READ_ROWS, 4 * fits[0].encoder.encoding.most_labels)  # each piece hashes them all
    pieces = [piece for chunk in chunks for piece in chunk.read(names, rows)]
    return [r.arranged(r.fit.encoder.queries(pieces, r.fit.finite_differences)) for r in routes]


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
