"""Tasks that stream training chunks into mergeable states, through the cache if there is one."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, islice
from typing import Any, TypeVar

from dasknw.cache.store import Cache
from dasknw.executors.base import Executor, Ref
from dasknw.model.columns import Columns
from dasknw.model.encoding import Encoding
from dasknw.progress.meters import part
from dasknw.sources.base import Chunk, Source

CHUNK_ROWS = 1 << 20
READ_ROWS = 1 << 16  # at a time, so that conversions stay in the processor's cache
STREAM_ROWS = 32_000_000  # that one task reads, at about a second for each such pass
_FEW_ROUNDS = 3  # of tasks for each thread, which even out their speeds
_MOST_STRETCH = 32  # by which tasks may grow, so as to stay few
_LEAST_ROWS = 50_000  # worth a task of their own

States = dict[int, Any]  # each has `merged`; the key is the position of the fit that it serves
Item = TypeVar("Item")


@dataclass(frozen=True)
class Partial:
    states: States
    files_read: frozenset[str] = frozenset()

    def merged(self, other: "Partial") -> "Partial":
        states = other.states | self.states
        states |= {
            at: self.states[at].merged(other.states[at]) for at in other.states if at in self.states
        }
        return Partial(states, self.files_read | other.files_read)


@dataclass(frozen=True)
class Assignment:
    """The chunks that one task streams, in units that are cached apart."""

    source: Source
    units: Sequence[tuple[Chunk, ...]]
    keys: Sequence[str | None] = ()  # None for a unit that is not cached
    cache: Cache | None = None

    def submit(
        self,
        executor: Executor,
        stage: str,
        encoding: Encoding | None,
        work: Callable[..., States],
        *args: Any,
    ) -> Ref:
        """Run `work(chunks, *args)`, whose states hold only in `encoding` or one grown from it."""
        chunks = self.source.send([chunk for unit in self.units for chunk in unit], executor)
        if self.cache is None:
            return executor.submit(_compute, work, chunks, *args, stage=stage)
        entries = [(key, len(unit)) for key, unit in zip(self.keys, self.units, strict=True)]
        return executor.submit(
            _recall, self.cache, entries, encoding, work, chunks, *args, stage=stage
        )


def _compute(work: Callable[..., States], chunks: Sequence[Chunk], *args: Any) -> Partial:
    states = work(chunks, *args)
    return Partial(states, frozenset(c.origin for c in chunks if states and c.opened))


def _recall(
    cache: Cache,
    entries: list[tuple[str | None, int]],
    encoding: Encoding | None,
    work: Callable[..., States],
    chunks: Sequence[Chunk],
    *args: Any,
) -> Partial:
    rest = iter(chunks)

    def one(key: str | None, size: int) -> Partial:
        unit = tuple(islice(rest, size))
        if (
            key
            and (entry := cache.load(key))
            and (encoding is None or encoding.grew_from(entry[0]))
        ):
            return Partial(entry[1])
        with part(size / len(chunks)):
            partial = _compute(work, unit, *args)
        if key:
            cache.store(key, (encoding and encoding.stamp, partial.states))
        return partial

    return Executor().reduce(Partial.merged, (one(*entry) for entry in entries))


def reading_tasks(source: Source, executor: Executor, least_rows: int = _LEAST_ROWS) -> int:
    """Return how many tasks should share a pass in which reading is most of the work.

    Their results wait in memory to be merged, so more rows make them longer before they make more.
    """
    rounds = math.ceil(source.rows / STREAM_ROWS / executor.threads)
    rounds = min(rounds, max(_FEW_ROUNDS, math.ceil(rounds / _MOST_STRETCH)))
    return max(1, min(rounds * executor.threads, source.rows // least_rows))


def chunks_for(source: Source, tasks: int, cached: bool) -> tuple[Sequence[Chunk], int]:
    """Cut a source for about this many tasks. Return its chunks, and the number of tasks to use."""
    if source.one_chunk_per_task:
        return (chunks := source.chunks(CHUNK_ROWS)), len(chunks)
    # A cached chunk must be cut the same way every night.
    each = math.ceil(max(source.rows, 1) / tasks)
    rows = CHUNK_ROWS if cached else math.ceil(each / math.ceil(each / CHUNK_ROWS))
    return source.chunks(rows), tasks


def cut(
    items: Sequence[Item], parts: int, size: Callable[[Any], int] = lambda c: c.rows
) -> list[tuple[Item, ...]]:
    """Cut chunks, in order, into at most `parts` runs of about as many rows."""
    if parts == 1 and items:
        return [tuple(items)]
    sizes = [max(size(item), 1) for item in items]
    total = sum(sizes)
    # Each item joins the run in which its middle falls.
    middles = (2 * end - own for end, own in zip(accumulate(sizes), sizes, strict=True))
    runs = groupby(zip(middles, items, strict=True), lambda pair: pair[0] * parts // (2 * total))
    return [tuple(item for _, item in run) for _, run in runs]


def assign(source: Source, units: Sequence[tuple[Chunk, ...]], tasks: int) -> list[Assignment]:
    shares = cut(units, tasks, lambda unit: sum(chunk.rows for chunk in unit))
    return [Assignment(source, share) for share in shares]


def batches(chunks: Sequence[Chunk], columns: Sequence[str], rows: int) -> Iterator[list[Columns]]:
    """Read chunks in lists of pieces that hold about `rows` rows, however small the files are."""
    pieces, held = [], 0
    for chunk in chunks:
        for piece in chunk.read(columns, min(rows, READ_ROWS)):
            pieces.append(piece)
            if (held := held + len(piece[columns[0]])) >= rows:
                yield pieces
                pieces, held = [], 0
    if pieces:
        yield pieces
