"""Runs a plan: each block of queries is loaded, taken through the stages and handed to a sink."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dasknw.engine.graph import Graph
from dasknw.engine.plan import Plan, make_plan
from dasknw.engine.run import Run
from dasknw.engine.shares import TaskCounter, task_sizes
from dasknw.engine.stages import Block, Drafts, stages_of
from dasknw.engine.tasks import READ_ROWS
from dasknw.executors.base import Executor, Ref
from dasknw.model.encoder import Queries
from dasknw.model.finish import columns
from dasknw.model.results import Result
from dasknw.options import Regression
from dasknw.progress.meters import phase
from dasknw.routes.base import Route
from dasknw.sources.base import Chunk, Source
from dasknw.sources.memory import MemorySource

_SHOWN_NANOSECONDS = 5e8  # a shorter pass is not worth counting the tasks of

# Takes a block's position, its chunks and each candidate's result, on the worker that holds them.
Sink = Callable[[int, Sequence[Chunk], list[Result]], Any]


class Outcome(NamedTuple):
    values: list[Any]  # what the sink returned for each block
    files_read: frozenset[str]
    routes: frozenset[str]  # that really ran
    recomputed: int  # queries that their route could not certify


def execute(plan: Plan, sink: Sink) -> Outcome:
    run = plan.run
    # Submitting only a few blocks ahead keeps memory flat, however many queries there are.
    window = 1 + -(-run.executor.threads // plan.pair_tasks)
    with phase("Scoring") as meter:
        if meter and sum(route.cost for route in plan.routes) > _SHOWN_NANOSECONDS:
            meter.task_sizes = task_sizes(plan, count_tasks(plan))
        blocks = run.executor.stream(submit_blocks(plan, sink, run.executor, plan.blocks), window)
        values, files, routes, recomputed = zip(*blocks, strict=True)
    if run.reuse:
        run.reuse.sweep()
    files_read, ran = run.files_read.union(*files), frozenset().union(*routes)
    return Outcome([value for [value] in values], files_read, ran, sum(recomputed))


def count_tasks(plan: Plan) -> Counter[str]:
    """Count the tasks of each stage. Every block after the first has those of the second."""
    counter = TaskCounter()
    counts = [counter.tasks.copy() for _ in submit_blocks(plan, keep, counter, plan.blocks[:2])]
    later = counts[-1] - counts[0]
    return counts[0] + Counter({stage: n * (len(plan.blocks) - 1) for stage, n in later.items()})


def predict(
    run: Run,
    candidates: Sequence[Regression],
    queries: Source,
    **settings: Any,
) -> list[Result]:
    """Return each candidate's result columns, in this process. `settings` go to `make_plan`."""
    return results_of(make_plan(run, candidates, queries, **settings))


def results_of(plan: Plan, only: Container[str] | None = None) -> list[Result]:
    """Run a plan for this process. Columns that are not in `only` may be left out."""
    if len(plan.blocks) == 1:
        return execute(plan, keep).values[0]
    if plan.run.executor.shared_memory and isinstance(plan.queries, MemorySource):
        return _in_place(plan, only)
    return [
        {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        for parts in zip(*execute(plan, keep).values, strict=True)
    ]


def _in_place(plan: Plan, only: Container[str] | None) -> list[Result]:
    """Threads write each block where it belongs, so that the next block reuses its memory."""
    starts = np.cumsum([0, *(sum(chunk.rows for chunk in block) for block in plan.blocks)])
    found: list[Result] = [{} for _ in plan.candidates]

    def write(index: int, _: Sequence[Chunk], results: list[Result]) -> None:
        for whole, result in zip(found, results, strict=True):
            for name in (name for name in result if only is None or name in only):
                column = whole.setdefault(name, np.empty(starts[-1], result[name].dtype))
                column[starts[index] : starts[index + 1]] = result[name]

    execute(plan, write)
    return found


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
