"""Lets the few queries that need all the rows share passes over them, and finishes each block.

These are the *strays*. Meanwhile the other results wait on disk, in an exchange whose partition b
holds the results of block b, and whose partition `blocks + b` holds its strays.
"""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from dasknw.engine.blocks import UNREPEATABLE, Outcome, Sink, delivered, handed, keep, staged
from dasknw.engine.graph import Graph
from dasknw.engine.plan import plan_for
from dasknw.engine.run import Run
from dasknw.engine.stages import stages_of
from dasknw.errors import DasknwError
from dasknw.executors.base import Executor, Ref
from dasknw.executors.spill import Exchange
from dasknw.model.columns import Columns, concatenated, take
from dasknw.model.fit import Fit
from dasknw.model.results import Result
from dasknw.sources.base import Chunk, PrecutSource
from dasknw.sources.memory import MemorySource


class Shard(NamedTuple):
    """What one task sends to another: training rows, or some of a block's queries or results."""

    block: int
    positions: np.ndarray  # in the block
    columns: Any


class Tally(NamedTuple):
    """What a sender of results notes."""

    strays: Counter[int]  # by block
    routes: frozenset[str] = frozenset()
    recomputed: int = 0
    files_read: frozenset[str] = frozenset()

    @classmethod
    def of(cls, tallies: Sequence["Tally"]) -> "Tally":
        strays = Counter[int]()
        for each in tallies:
            strays.update(each.strays)
        routes = frozenset().union(*(each.routes for each in tallies))
        files = frozenset().union(*(each.files_read for each in tallies))
        return cls(strays, routes, sum(each.recomputed for each in tallies), files)


def sorted_out(
    asked: Sequence[Shard], queries: Columns, result: Result, sure: np.ndarray, blocks: int
) -> tuple[dict[int, list[Shard]], Counter[int]]:
    """Address the results that are sure, and the other queries. Also count those by block."""
    sent, strays, end = defaultdict[int, list[Shard]](list), Counter[int](), 0
    for block, positions, _ in asked:
        start, end = end, end + len(positions)
        if len(own := np.flatnonzero(sure[start:end])):
            # Gathering would copy for nothing in the usual case, in which all are sure.
            at = slice(start, end) if len(own) == len(positions) else start + own
            found = {name: values[at] for name, values in result.items()}
            sent[block].append(Shard(block, positions[own], found))
        if len(own := np.flatnonzero(~sure[start:end])):
            sent[blocks + block].append(Shard(block, positions[own], take(queries, start + own)))
            strays[block] += len(own)
    return sent, strays


def finishing(graph: Graph, back: Ref, asked: Sequence[Ref], sink: Sink) -> Iterator[Ref]:
    """Yield the `Outcome` of each block. Senders to `back` give lists of shards, and a `Tally`."""
    tally = graph.submit(_tally, back)
    way = _counted if graph.executor.eager else _uncounted
    for block, late in enumerate(way(graph, back, len(asked), tally)):
        known = sink, block, asked[block], back, late, None if block else tally
        yield graph.submit(_finish, *known, stage="Ordering")


def _tally(exchange: Exchange) -> Tally:
    return Tally.of(exchange.notes)


@dataclass(eq=False, repr=False)
class _Strays(Chunk):
    """Those of one block or, to the planner, of a batch of blocks."""

    rows: int
    shard: Any = None
    origin = "the queries"

    def read(self, columns: Sequence[str], rows: int) -> Iterator[Columns]:
        return MemorySource(self.shard.columns).chunk(0, self.rows).read(columns, rows)


class _Batches(PrecutSource):
    one_chunk_per_task = True


def _counted(graph: Graph, back: Ref, blocks: int, tally: Ref) -> Iterator[Ref]:
    """Count the strays, and batch as many as a block has queries. Yield each block's batch."""
    plan, [found] = graph.plan, graph.executor.gather([tally])
    room, batches, sizes = plan.queries.rows / blocks, list[list[int]](), list[int]()
    for block, count in sorted(found.strays.items()):
        if not batches or sizes[-1] + count > room:
            batches, sizes = [*batches, []], [*sizes, 0]
        batches[-1].append(block)
        sizes[-1] += count
    if batches:
        source = _Batches(plan.queries.schema, list(map(_Strays, sizes)))
        run, fits = replace(plan.run, reuse=None), [route.fit for route in plan.routes]
        graph = Graph(plan_for(run, [fits], source, shuffles=False), graph.executor)
    starts, late = {own[0]: (own, size) for own, size in zip(batches, sizes, strict=True)}, None
    for block in range(blocks):
        if block in starts:
            late = _submit_batch(graph, back, blocks, *starts[block], ())
        yield late if block in found.strays else None


def _uncounted(graph: Graph, back: Ref, blocks: int, tally: Ref) -> Iterator[Ref]:
    """A lazy graph cannot wait for the count, so it has as many batches as the plan expects.

    A block whose strays find no room in its batch computes a graph of its own.
    """
    plan, executor = graph.plan, graph.executor
    count = math.ceil(blocks * plan.partitioning.strays) or 1 if plan.partitioning else 1
    batches = [range(blocks * at // count, blocks * (at + 1) // count) for at in range(count)]
    alone = graph.submit(_left_out, tally, batches, plan.block_room)
    run = Run(plan.run.model, plan.run.source, Executor())
    job = executor.share(_Job(run, [route.fit for route in plan.routes], executor.memory))
    job, late = graph.submit(_if_any, alone, job), None
    for batch in batches:
        shared = _submit_batch(graph, back, blocks, batch, plan.queries.rows // blocks, alone)
        for block in batch:
            # One at a time, since each such graph keeps every thread busy.
            late = graph.submit(_own, back, blocks, block, shared, alone, job, late)
            yield late


def _left_out(tally: Tally, batches: list[range], room: int) -> set[int]:
    """Return the blocks with the most strays, without which each batch fits in memory."""
    found = set[int]()
    for batch in batches:
        blocks = sorted(batch, key=tally.strays.__getitem__)
        totals = accumulate(tally.strays[block] for block in blocks)
        found |= {block for block, total in zip(blocks, totals, strict=True) if total > room}
    return found


def _submit_batch(
    graph: Graph, back: Ref, blocks: int, batch: Sequence[int], size: int, alone: Ref
) -> Ref:
    each = (graph.submit(_received, back, blocks, block, alone) for block in batch)
    sent = graph.executor.reduce(operator.add, each)
    done = staged(graph, [_Strays(size)], sent, stages_of(graph.plan))
    return handed(graph, _by_block, 0, sent, done)


def _received(exchange: Exchange, blocks: int, block: int, skipped: set[int]) -> list[_Strays]:
    if block in skipped or not (shards := _shards(exchange, blocks + block)):
        return []
    positions = np.concatenate([shard.positions for shard in shards])
    columns = concatenated([shard.columns for shard in shards])
    return [_Strays(len(positions), Shard(block, positions, columns))]


def _shards(exchange: Exchange, number: int) -> list[Shard]:
    return [shard for sent in exchange.receive(number) for shard in sent]


class _Answers(NamedTuple):
    """The results of some blocks' strays."""

    shards: dict[int, Shard]  # by block
    nothing: Shard  # for other blocks. It tells an empty one what columns it has

    def of(self, block: int) -> Shard:
        return self.shards.get(block, self.nothing)


def _by_block(_: int, chunks: Sequence[Any], results: list[Result]) -> _Answers:
    [result], shards, end = results, {}, 0
    for chunk in chunks:
        own = np.arange(end, end := end + chunk.rows)
        shards[chunk.shard.block] = chunk.shard._replace(columns=take(result, own))
    return _Answers(shards, Shard(0, none := np.arange(0), take(result, none)))


@dataclass(frozen=True, repr=False)
class _Job:
    """What it takes to plan a pass over all the rows."""

    run: Run
    fits: list[Fit]
    memory: int


def _if_any(alone: set[int], job: _Job) -> _Job | None:
    """Its source may be large, and so goes to other workers only if they will need it."""
    return job if alone else None


def _own(
    exchange: Exchange, blocks: int, block: int, shared: Outcome, alone: set[int], job: _Job, _: Any
) -> Outcome:
    """Return the results of one block's strays."""
    if block not in alone:
        [answers] = shared.values
        return shared._replace(values=[answers._replace(shards={block: answers.of(block)})])
    from dasknw.executors.lazy import Lazy

    [strays], executor = _received(exchange, blocks, block, set()), Lazy()
    executor.memory, queries = job.memory, MemorySource(strays.shard.columns)
    plan = plan_for(replace(job.run, executor=executor), [job.fits], queries, shuffles=False)
    done = delivered(plan, keep, True, None)
    result = dict(concatenated([outcome.values[0][0] for outcome in done]))
    return done[0]._replace(values=[_by_block(0, [strays], [result])])


def _finish(
    sink: Sink,
    block: int,
    chunks: Sequence[Chunk],
    exchange: Exchange,
    late: Outcome | None,
    tally: Tally | None,
) -> Outcome:
    """Put a block's results in order. One block reports the `tally` of all."""
    shards, rows = _shards(exchange, block), sum(chunk.rows for chunk in chunks)
    shards += [late.values[0].of(block)] if late else []
    counts = np.bincount(np.concatenate([shard.positions for shard in shards]), minlength=rows)
    if len(counts) > rows or (counts != 1).any():
        raise DasknwError(UNREPEATABLE)
    del counts
    result = {name: np.empty(rows, values.dtype) for name, values in shards[0].columns.items()}
    while shards:
        _, positions, columns = shards.pop()
        for name, column in result.items():
            column[positions] = columns[name]
    strays, routes, recomputed, files = tally or Tally(Counter())
    routes |= late.routes if late else frozenset()
    return Outcome([sink(block, chunks, [result])], files, routes, recomputed + strays.total())
