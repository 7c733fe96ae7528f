"""Runs a plan, for a sink or for this process."""

from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np

from dasknw.engine.blocks import Outcome, Sink, delivered, keep, streamed
from dasknw.engine.fused import can_fuse, fused
from dasknw.engine.plan import Plan, make_plan
from dasknw.engine.pooled import can_pool, submit_pooled
from dasknw.engine.run import Run
from dasknw.engine.shuffle import submit_shuffled
from dasknw.executors.base import Executor, Ref
from dasknw.model.results import Result
from dasknw.options import Regression
from dasknw.progress.meters import Meter, phase
from dasknw.sources.base import Chunk, Source
from dasknw.sources.memory import MemorySource


def execute(plan: Plan, sink: Sink, fetch: bool = True) -> Outcome:
    """Without `fetch`, the outcome holds a `Ref` to each value of the sink."""
    run, exchanging = plan.run, exchanges(plan, len(plan.blocks))
    way = _exchanged if exchanging else fused if can_fuse(plan) else delivered
    with phase("Scoring") as meter:
        outcomes = way(plan, sink, fetch, meter)
    if run.reuse:
        run.reuse.sweep()
    values, files, routes, recomputed, _ = zip(*outcomes, strict=True)
    files_read, ran = run.files_read.union(*files), frozenset().union(*routes)
    return Outcome([value for some in values for value in some], files_read, ran, sum(recomputed))


def exchanges(plan: Plan, blocks: int) -> bool:
    """Say whether this many of the plan's blocks are better answered together, through the disk."""
    return blocks >= plan.partitioning.least_blocks if plan.partitioning else can_pool(plan, blocks)


def submit_exchanged(
    plan: Plan,
    sink: Sink,
    executor: Executor,
    asked: Sequence[Ref],
    meter: Meter | None = None,
) -> Iterator[Ref]:
    """Yield the `Outcome` of each block. `asked` refers to their chunks."""
    if plan.partitioning:
        return submit_shuffled(plan, sink, executor, asked, meter)
    return submit_pooled(plan, sink, executor, asked)


def _exchanged(plan: Plan, sink: Sink, fetch: bool, meter: Meter | None) -> list[Outcome]:
    executor = plan.run.executor
    sent = [plan.queries.send(chunks, executor) for chunks in plan.blocks]
    refs = submit_exchanged(plan, sink, executor, sent, meter)
    return list(streamed(executor, refs, 4 * executor.threads, fetch))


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
