"""Runs a plan with many rows and many queries in linear time, by bringing the two together.

1. A sample of both sets the `Partitions`.
2. One shuffle takes rows and queries to their partitions.
3. Each partition is a small job in memory. A second shuffle takes its results back to their blocks.
4. The strays of many blocks meet all the rows together, as the queries of an ordinary plan.
5. Each block puts its results in order, and hands them to the sink.
"""

import math
import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dasknw.engine.blocks import (
    UNREPEATABLE,
    Outcome,
    Sink,
    delivered,
    keep,
    streamed,
    submit_blocks,
)
from dasknw.engine.plan import Plan, plan_for
from dasknw.engine.run import Run
from dasknw.engine.tasks import READ_ROWS, chunks_for, cut, reading_tasks
from dasknw.errors import DasknwError
from dasknw.executors.base import Executor, Ref
from dasknw.executors.spill import Exchange
from dasknw.model.columns import Columns, concatenated, take
from dasknw.model.fit import Fit
from dasknw.model.fitted import Model
from dasknw.model.results import Result, column_name
from dasknw.model.statistics.window import Window
from dasknw.model.training_statistics import SAMPLE_ROWS
from dasknw.progress.meters import Meter, phase
from dasknw.routes.partition import Partitions, points, settled
from dasknw.sources.base import Chunk, PrecutSource, Source
from dasknw.sources.memory import MemoryChunk, MemorySource

_SAMPLED = 400  # rows of a full partition, which give its size to about 5%
_SHARES = {"Sampling": 0.04, "Shuffling": 0.2, "Solving": 0.62, "Ordering": 0.14}  # of the time
_ROWS = -1  # in place of a block's number


class Shard(NamedTuple):
    """What one task sends to another: training rows, or some of a block's queries or results."""

    block: int
    positions: np.ndarray  # in the block
    columns: Any


@dataclass(frozen=True)
class _Job:
    """What every task knows."""

    model: Model
    fits: list[Fit]
    partitions: Partitions
    blocks: int
    memory: int  # for the job of one partition, beside its rows and queries

    def names(self, block: int) -> list[str]:
        encoders = (fit.encoder for fit in self.fits)
        own = (each.train_columns if block == _ROWS else each.query_columns for each in encoders)
        return list(dict.fromkeys(name for names in own for name in names))


class _Solved(NamedTuple):
    strays: Counter[int]  # by block
    routes: frozenset[str] = frozenset()
    recomputed: int = 0


def shuffled(plan: Plan, sink: Sink, fetch: bool, meter: Meter | None) -> list[Outcome]:
    """Return the outcome of the partitions, and then each block's."""
    assert plan.partitioning
    run, executor, blocks = plan.run, plan.run.executor, len(plan.blocks)
    count = math.ceil(run.source.rows / min(plan.batch, plan.partitioning.capacity))
    shares = cut(chunks_for(run.source, count, cached=False)[0], count)

    def expect(stage: str, tasks: int) -> None:
        if meter:
            meter.task_sizes = {**meter.task_sizes, stage: _SHARES[stage] / tasks}

    expect("Sampling", sum(reading_tasks(each, executor) for each in (run.source, plan.queries)))
    partitions = _partitions(plan)
    for stage, tasks in (
        ("Shuffling", len(shares) + blocks),
        ("Solving", len(partitions)),
        ("Ordering", blocks),
    ):
        expect(stage, tasks)
    fits = [_measuring(route.fit) for route in plan.routes]
    job = executor.share(_Job(run.model, fits, partitions, blocks, executor.memory // 3))
    senders = [(job, _ROWS, run.source.send(share, executor)) for share in shares]
    asked = [plan.queries.send(chunks, executor) for chunks in plan.blocks]
    senders += [(job, block, chunks) for block, chunks in enumerate(asked)]
    together = executor.shuffle(_send, senders, len(partitions), "Shuffling")
    solvers = [(job, together, number) for number in range(len(partitions))]
    # Partition b holds the results of block b, and partition `blocks + b` its strays.
    back = executor.shuffle(_solve, solvers, 2 * blocks, "Solving")
    del together, solvers  # so that the rows leave the disk as soon as they have been used
    [notes] = executor.gather([executor.submit(operator.attrgetter("notes"), back)])
    strays = sum((solved.strays for solved in notes), Counter[int]())
    partitioned = Outcome(
        [],
        frozenset(chunk.origin for share in shares for chunk in share),
        frozenset().union(*(solved.routes for solved in notes)),
        sum(solved.recomputed for solved in notes) + strays.total(),
    )
    finishing = (
        executor.submit(_finish, sink, block, asked[block], back, *late, stage="Ordering")
        for block, late in enumerate(_stray_results(plan, fits, back, strays))
    )
    return [partitioned, *streamed(executor, finishing, 4 * executor.threads, fetch)]


def _partitions(plan: Plan) -> Partitions:
    assert plan.partitioning
    executor, fit = plan.run.executor, plan.routes[0].fit
    step, shared = math.ceil(plan.partitioning.capacity / _SAMPLED), executor.share(fit)

    def sampled(source: Source) -> Ref:
        chunks, tasks = chunks_for(source, reading_tasks(source, executor), cached=False)
        refs = (
            executor.submit(
                _sample, shared, source.send(share, executor), step, seed, stage="Sampling"
            )
            for seed, share in enumerate(cut(chunks, tasks))
        )
        return executor.reduce(operator.add, refs)

    samples = executor.gather([sampled(plan.run.source), sampled(plan.queries)])
    rows, queries = map(np.hstack, samples)
    return Partitions.of(fit, rows, queries, step, plan.partitioning)


def _sample(fit: Fit, chunks: Sequence[Chunk], step: int, seed: int) -> list[np.ndarray]:
    """Return the `points` of about one in `step` rows, drawn at random."""
    random, names, drawn = np.random.default_rng(seed), fit.encoder.query_columns, []
    for piece in (piece for chunk in chunks for piece in chunk.read(names, READ_ROWS)):
        count = len(piece[names[0]])
        size = random.binomial(count, 1 / step)
        drawn.append(take(piece, random.integers(count or 1, size=size)))
    where, live = points(fit, [concatenated(drawn)] if drawn else [])
    return [where[:, live]]


def _send(job: _Job, block: int, chunks: Sequence[Chunk]) -> tuple[dict[int, Shard], None]:
    pieces = [piece for chunk in chunks for piece in chunk.read(job.names(block), READ_ROWS)]
    if not pieces:
        return {}, None
    columns = concatenated(pieces)
    del pieces
    where, live = points(job.fits[0], [columns])
    rows = block == _ROWS
    found = job.partitions.of_rows(where, live) if rows else job.partitions.of_queries(where)
    return {
        number: Shard(block, own[: 0 if rows else None].astype(np.int32), take(columns, own))
        for number, own in found.items()
    }, None


def _solve(job: _Job, exchange: Exchange, number: int) -> tuple[dict[int, Shard], _Solved]:
    shards = exchange.receive(number)
    asked = [shard for shard in shards if shard.block != _ROWS]
    if not asked:
        return {}, _Solved(Counter())
    queries = concatenated([shard.columns for shard in asked])
    asked = [shard._replace(columns=None) for shard in asked]
    held = [shard.columns for shard in shards if shard.block == _ROWS]
    rows = concatenated(held) if held else None
    del shards, held
    result, solved = Result(), _Solved(Counter())
    sure = np.zeros(sum(len(shard.positions) for shard in asked), bool)
    if rows:
        result, solved = _results(job, rows, queries)
        sure = _settled(job, number, rows, queries, result)
    sent, end = {}, 0
    for block, positions, _ in asked:
        start, end = end, end + len(positions)
        if len(own := np.flatnonzero(sure[start:end])):
            sent[block] = Shard(block, positions[own], take(result, start + own))
        if len(own := np.flatnonzero(~sure[start:end])):
            sent[job.blocks + block] = Shard(block, positions[own], take(queries, start + own))
            solved.strays[block] = len(own)
    return sent, solved


def _results(job: _Job, rows: Columns, queries: Columns) -> tuple[Result, _Solved]:
    """Score a partition with the whole job's fits, on the routes that suit its own rows."""
    source, executor = MemorySource(rows), Executor()
    executor.memory = job.memory
    sample = take(rows, np.arange(0, source.rows, math.ceil(source.rows / SAMPLE_ROWS)))
    training = replace(job.model.training, rows=source.rows, sample=sample)
    run = Run(replace(job.model, training=training), source, executor)
    plan = plan_for(run, [job.fits], MemorySource(queries), shuffles=False)
    with phase("Scoring") as meter:
        done = delivered(plan, keep, True, meter)
    result = concatenated([outcome.values[0][0] for outcome in done])
    routes = frozenset().union(*(outcome.routes for outcome in done))
    return dict(result), _Solved(Counter(), routes, sum(outcome.recomputed for outcome in done))


def _measuring(fit: Fit) -> Fit:
    """Have a fit report each query's window, if neighbours set it."""
    if not fit.neighbors or any(isinstance(each, Window) for each in fit.statistics):
        return fit
    return replace(fit, statistics=(*fit.statistics, Window()))


def _settled(job: _Job, number: int, rows: Columns, queries: Columns, result: Result) -> np.ndarray:
    """Flag the queries that are no strays."""
    where, live = points(job.fits[0], [queries])
    sure = np.ones(where.shape[1], bool)
    for fit in job.fits:
        clearance = job.partitions.clearance(number, fit, where)
        if (near := clearance < np.inf)[live].any():
            named = partial(column_name, target=fit.encoder.targets[0], options=fit.options)
            mass, radius = result[named("kernel_mass")], np.ones(1)
            if fit.neighbors:
                enough = _holds_neighbors(fit, rows, where)
                radius = np.where(enough, result[named("radius")], np.inf)
            sure[live] &= (settled(fit, clearance, radius, mass) | ~near)[live]
    return sure


def _holds_neighbors(fit: Fit, rows: Columns, where: np.ndarray) -> np.ndarray:
    """Flag the queries whose group has k rows here. With fewer, a window ends at the farthest."""
    encoded, wanted = fit.encoder.rows([rows]), fit.neighbor_counts
    groups = encoded[:, fit.layout.group] if fit.layout.grouped else np.zeros(len(encoded))
    enough = np.bincount(groups.astype(np.intp), minlength=len(wanted)) >= wanted
    return enough[where[0].astype(np.intp)]


@dataclass(eq=False)
class _Strays(Chunk):
    """The strays of some consecutive blocks."""

    blocks: tuple[int, ...]
    rows: int


class _StraySource(PrecutSource):
    one_chunk_per_task = True
    exchange: Ref
    first: int  # the partition of the first block's strays

    def send(self, chunks: Sequence[Any], executor: Executor) -> Ref:
        numbers = (self.first + block for chunk in chunks for block in chunk.blocks)
        refs = (executor.submit(_received, self.exchange, number) for number in numbers)
        return executor.reduce(operator.add, refs)


def _received(exchange: Exchange, number: int) -> list[MemoryChunk]:
    shards = exchange.receive(number)
    order = np.concatenate([shard.positions for shard in shards]).argsort()
    columns = take(concatenated([shard.columns for shard in shards]), order)
    return [MemoryChunk(columns, len(order), "the queries")]


def _stray_results(
    plan: Plan, fits: list[Fit], back: Ref, strays: Mapping[int, int]
) -> Iterator[tuple[Ref, slice]]:
    """Yield, for each block, an `Outcome` that holds its strays' results, and where they are."""
    run, room, batches = plan.run, plan.queries.rows / len(plan.blocks), list[_Strays]()
    for block, count in sorted(strays.items()):
        last = batches.pop() if batches and batches[-1].rows + count <= room else _Strays((), 0)
        batches.append(_Strays((*last.blocks, block), last.rows + count))
    source = _StraySource(plan.queries.schema, batches)
    source.exchange, source.first = back, len(plan.blocks)
    refs: Iterator[Ref] = iter(())
    if batches:
        ordinary = plan_for(replace(run, reuse=None), [fits], source, shuffles=False)
        refs = submit_blocks(ordinary, keep, run.executor, ordinary.blocks)
    firsts, ref, end = {batch.blocks[0] for batch in batches}, None, 0
    for block in range(len(plan.blocks)):
        if block in firsts:
            ref, end = next(refs), 0
        start, end = end, end + strays.get(block, 0)
        yield ref if start < end else None, slice(start, end)


def _finish(
    sink: Sink,
    block: int,
    chunks: Sequence[Chunk],
    exchange: Exchange,
    late: Outcome | None,
    own: slice,
) -> Outcome:
    shards, rows = exchange.receive(block), sum(chunk.rows for chunk in chunks)
    missing = np.ones(rows, bool)
    for shard in shards:
        missing[shard.positions] = False
    if np.count_nonzero(missing) != own.stop - own.start:
        raise DasknwError(UNREPEATABLE)
    if late:
        [[found]] = late.values
        shards.append(Shard(block, np.flatnonzero(missing), {n: v[own] for n, v in found.items()}))
    result = {name: np.empty(rows, values.dtype) for name, values in shards[-1].columns.items()}
    while shards:
        _, positions, columns = shards.pop()
        for name, column in result.items():
            column[positions] = columns[name]
    return Outcome(
        [sink(block, chunks, [result])], frozenset(), late.routes if late else frozenset(), 0
    )
