"""Runs a plan with many rows and many queries in linear time, by bringing the two together.

1. A sample of both sets the `Partitions`.
2. One shuffle takes rows and queries to their partitions.
3. Each partition is a small job in memory. A second shuffle takes its results back to their blocks.
4. The strays of many blocks meet all the rows together, and each block is put in order: `strays`.

A lazy graph cannot see the partitions, so it has a fixed number of solvers, which share them.
"""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dasknw.engine.blocks import Sink, delivered, keep
from dasknw.engine.graph import Graph
from dasknw.engine.plan import Plan, plan_for
from dasknw.engine.run import Run
from dasknw.engine.strays import Shard, Tally, finishing, sorted_out
from dasknw.engine.tasks import READ_ROWS, batches, chunks_for, cut, reading_tasks
from dasknw.executors.base import Executor, Ref
from dasknw.executors.spill import Exchange
from dasknw.model.columns import Columns, concatenated, light, take
from dasknw.model.fit import Fit
from dasknw.model.fitted import Model
from dasknw.model.results import Result, column_name
from dasknw.model.statistics.window import Window
from dasknw.model.training_statistics import SAMPLE_ROWS
from dasknw.progress.meters import Meter, phase
from dasknw.routes.base import Route
from dasknw.routes.partition import Partitioning, Partitions, points, settled
from dasknw.sources.base import Chunk, Source
from dasknw.sources.memory import MemorySource

_SAMPLED = 400  # rows of a full partition, which give its size to about 5%
_SHARES = {"Sampling": 0.04, "Shuffling": 0.2, "Solving": 0.62, "Ordering": 0.14}  # of the time
_ROWS = -1  # in place of a block's number


@dataclass(frozen=True)
class _Job:
    """What every task knows."""

    model: Model
    fits: list[Fit]
    blocks: int
    batch: int  # rows that are sent at once, since a Dask partition may have any number
    memory: int  # for the job of one partition, beside its rows and queries

    def names(self, block: int) -> list[str]:
        encoders = (fit.encoder for fit in self.fits)
        own = (each.train_columns if block == _ROWS else each.query_columns for each in encoders)
        return list(dict.fromkeys(name for names in own for name in names))


def submit_shuffled(
    plan: Plan, sink: Sink, executor: Executor, asked: Sequence[Ref], meter: Meter | None
) -> Iterator[Ref]:
    """Submit both shuffles. Then finish one block at a time, and yield its `Outcome`."""
    plan = replace(plan, routes=list(map(_measuring, plan.routes)))
    assert plan.partitioning
    source, fits = plan.run.source, [route.fit for route in plan.routes]
    # Every batch has a shard for every partition, so batches are as long as memory allows.
    capacity, copies = plan.partitioning.capacity, max(plan.partitioning.copies, 1)
    blocks, batch = len(asked), max(plan.block_room, capacity)
    count = math.ceil(source.rows / min(batch, max(capacity, plan.batch / copies)))
    shares = cut(chunks_for(source, count, cached=False)[0], count)

    def expect(**tasks: int) -> None:
        if meter:
            sizes = {stage: _SHARES[stage] / count for stage, count in tasks.items()}
            meter.task_sizes = {**meter.task_sizes, **sizes}

    expect(Sampling=sum(reading_tasks(each, executor) for each in (source, plan.queries)))
    job = executor.share(_Job(plan.run.model, fits, blocks, batch, executor.memory // 3))
    tree = _submit_partitions(plan, executor, job, asked)
    # With one for each block too, a solver's queries fit in memory, however many those are.
    solvers = max(plan.partitioning.partitions(source.rows, 0), blocks)
    if executor.eager:
        [solvers] = executor.gather([executor.submit(len, tree)])
    expect(Shuffling=len(shares) + blocks, Solving=solvers, Ordering=blocks)
    senders = [(job, tree, solvers, _ROWS, source.send(share, executor)) for share in shares]
    senders += [(job, tree, solvers, block, chunks) for block, chunks in enumerate(asked)]
    together = executor.shuffle(_send, senders, solvers, "Shuffling")
    calls = [(job, tree, together, solver) for solver in range(solvers)]
    back = executor.shuffle(_solve, calls, 2 * blocks, "Solving")
    # Nothing holds `together` from here on, so the rows leave the disk once they have been used.
    return finishing(Graph(plan, executor), back, asked, sink)


def _submit_partitions(plan: Plan, executor: Executor, job: Ref, asked: Sequence[Ref]) -> Ref:
    assert plan.partitioning
    step = math.ceil(plan.partitioning.capacity / _SAMPLED)

    def shares(source: Source) -> Iterator[Ref]:
        chunks, tasks = chunks_for(source, reading_tasks(source, executor), cached=False)
        return (source.send(share, executor) for share in cut(chunks, tasks))

    def sampled(sent: Iterator[Ref]) -> Ref:
        each = enumerate(sent)
        refs = (executor.submit(_sample, job, s, step, seed, stage="Sampling") for seed, s in each)
        return executor.reduce(operator.add, refs)

    queries = iter(asked) if plan.queries.one_chunk_per_task else shares(plan.queries)
    samples = sampled(shares(plan.run.source)), sampled(queries)
    return executor.submit(_grown, job, *samples, step, plan.partitioning)


def _sample(job: _Job, chunks: Sequence[Chunk], step: int, seed: int) -> list[np.ndarray]:
    """Return the `points` of about one in `step` rows, drawn at random."""
    random, names, drawn = np.random.default_rng(seed), job.fits[0].encoder.query_columns, []
    for piece in (piece for chunk in chunks for piece in chunk.read(names, READ_ROWS)):
        count = len(piece[names[0]])
        size = random.binomial(count, 1 / step)
        drawn.append(take(piece, random.integers(count or 1, size=size)))
    where, live = points(job.fits[0], [concatenated(drawn)] if drawn else [])
    return [where[:, live]]


def _grown(job: _Job, rows: list, queries: list, step: int, planned: Partitioning) -> Partitions:
    return Partitions.of(job.fits[0], np.hstack(rows), np.hstack(queries), step, planned)


def _send(
    job: _Job, tree: Partitions, solvers: int, block: int, chunks: Sequence[Chunk]
) -> tuple[Iterator[dict[int, dict[int, Shard]]], frozenset[str]]:
    """Yield each solver's shards, by partition, and note the files of any training rows."""
    rows, start = block == _ROWS, 0

    def addressed(pieces: list[Columns]) -> dict[int, dict[int, Shard]]:
        nonlocal start
        columns, sent = light(concatenated(pieces)), defaultdict[int, dict[int, Shard]](dict)
        pieces.clear()
        where, live = points(job.fits[0], [columns])
        for number, own in (tree.of_rows(where, live) if rows else tree.of_queries(where)).items():
            positions = (start + own[: 0 if rows else None]).astype(np.int32)
            sent[number * solvers // len(tree)][number] = Shard(
                block, positions, take(columns, own)
            )
        start += where.shape[1]
        return sent

    files = frozenset(chunk.origin for chunk in chunks if rows)
    return map(addressed, batches(chunks, job.names(block), job.batch)), files


def _solve(
    job: _Job, tree: Partitions, exchange: Exchange, solver: int
) -> tuple[dict[int, list[Shard]], Tally]:
    """Solve this task's partitions in turn."""
    partitions, sent = defaultdict[int, list[Shard]](list), defaultdict[int, list[Shard]](list)
    for number, shard in (item for shards in exchange.receive(solver) for item in shards.items()):
        partitions[number].append(shard)
    tallies = [Tally(Counter(), files_read=frozenset().union(*exchange.notes * (not solver)))]
    for number in sorted(partitions):
        shards, tally = _solved(job, tree, number, partitions.pop(number))
        tallies.append(tally)
        for address, some in shards.items():
            sent[address] += some
    return sent, Tally.of(tallies)


def _solved(
    job: _Job, tree: Partitions, number: int, shards: list[Shard]
) -> tuple[dict[int, list[Shard]], Tally]:
    """It empties `shards`, whose memory the job will need."""
    asked = [shard for shard in shards if shard.block != _ROWS]
    if not asked:
        return {}, Tally(Counter())
    queries = concatenated([shard.columns for shard in asked])
    asked = [shard._replace(columns=None) for shard in asked]
    held = [shard.columns for shard in shards if shard.block == _ROWS]
    rows = concatenated(held) if held else None
    del shards[:], held
    result, tally = Result(), Tally(Counter())
    sure = np.zeros(sum(len(shard.positions) for shard in asked), bool)
    if rows:
        result, tally = _results(job, rows, queries)
        sure = ~sure if tree.whole(number) else _settled(job, tree, number, rows, queries, result)
    sent, strays = sorted_out(asked, queries, result, sure, job.blocks)
    return sent, tally._replace(strays=strays)


def _results(job: _Job, rows: Columns, queries: Columns) -> tuple[Result, Tally]:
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
    return dict(result), Tally(Counter(), routes, sum(outcome.recomputed for outcome in done))


def _measuring(route: Route) -> Route:
    """Have a route report each query's window, if neighbours set it. That takes no more sums."""
    fit = route.fit
    if not fit.neighbors or any(isinstance(each, Window) for each in fit.statistics):
        return route
    return replace(route, fit=replace(fit, statistics=(*fit.statistics, Window())))


def _settled(
    job: _Job, tree: Partitions, number: int, rows: Columns, queries: Columns, result: Result
) -> np.ndarray:
    """Flag the queries that are no strays."""
    where, live = points(job.fits[0], [queries])
    sure = np.ones(where.shape[1], bool)
    for fit in job.fits:
        clearance = tree.clearance(number, fit, where)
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
