"""A table some of whose rows have been read already, and wait in memory where they were read."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from dasknw.executors.base import Executor, Ref
from dasknw.model.columns import Columns, light
from dasknw.sources.base import Chunk, Source
from dasknw.sources.memory import MemorySource

Pieces = list[list[Columns]]  # the batches of each of some chunks


class _Span(NamedTuple):
    """Part of a held chunk. Rows are counted as before filters."""

    share: int
    chunk: int
    start: int
    stop: int
    rows: int  # of the whole chunk


def read_all(chunks: Sequence[Chunk], columns: Sequence[str], rows: int) -> Pieces:
    return [list(map(light, chunk.read(columns, rows))) for chunk in chunks]


class HeldSource(Source):
    """Has the chunks of `source`, but tasks receive those in `shares` from memory.

    `cut` is one cut of the whole source, and `held` refers to the `Pieces` of each share of it.
    Unless the shares hold all its chunks, only those same chunks may be sent.
    """

    def __init__(
        self,
        source: Source,
        cut: Sequence[Chunk],
        shares: Sequence[Sequence[Chunk]],
        held: Sequence[Ref],
    ) -> None:
        self.schema, self.rows, self._source, self._held = source.schema, source.rows, source, held
        self._cuts: dict[int, Sequence[Chunk]] = {}  # kept, since chunks are known by their ids
        self._cut, self._starts = cut, dict[int, int]()
        self._edges = self._placed(cut)
        self._places = {
            id(chunk): (share, at)
            for share, chunks in enumerate(shares)
            for at, chunk in enumerate(chunks)
        }

    def chunks(self, rows: int) -> Sequence[Chunk]:
        if rows not in self._cuts:
            self._placed(self._cuts.setdefault(rows, self._source.chunks(rows)))
        return self._cuts[rows]

    def _placed(self, chunks: Sequence[Chunk]) -> list[int]:
        edges = list(accumulate((chunk.rows for chunk in chunks), initial=0))
        self._starts |= zip(map(id, chunks), edges, strict=False)
        return edges

    def send(self, chunks: Sequence[Any], executor: Executor) -> Ref:
        spans = list(map(self._spans, chunks))
        if not (shares := sorted({span.share for own in spans for span in own})):
            return self._source.send(chunks, executor)
        held = (self._held[share] for share in shares)
        return executor.submit(_substituted, tuple(chunks), spans, shares, *held)

    def _spans(self, chunk: Chunk) -> list[_Span]:
        """Return where the chunk's rows are held, or nothing if they are not."""
        start, spans = self._starts[id(chunk)], []
        at, stop = bisect_right(self._edges, start) - 1, start + chunk.rows
        while at < len(self._cut) and (first := self._edges[at]) < stop:
            if not (place := self._places.get(id(own := self._cut[at]))):
                return []
            spans.append(
                _Span(*place, max(start - first, 0), min(stop - first, own.rows), own.rows)
            )
            at += 1
        return spans


@dataclass
class _HeldChunk(Chunk):
    parts: list[Chunk]
    rows: int
    origin: str

    def read(self, columns: Sequence[str], rows: int) -> Iterator[Columns]:
        return (batch for part in self.parts for batch in part.read(columns, rows))


def _substituted(
    chunks: Sequence[Chunk], spans: list[list[_Span]], shares: list[int], *held: Pieces
) -> tuple[Chunk, ...]:
    pieces = dict(zip(shares, held, strict=True))

    def parts(span: _Span) -> Iterator[Chunk]:
        batches = list(map(MemorySource, pieces[span.share][span.chunk]))
        # Where a filter has dropped rows, the spans share those that are left.
        left = sum(batch.rows for batch in batches)
        start, stop = (edge * left // span.rows for edge in (span.start, span.stop))
        for batch in batches:
            if (count := min(stop, batch.rows) - max(start, 0)) > 0:
                yield batch.chunk(max(start, 0), count)
            start, stop = start - batch.rows, stop - batch.rows

    return tuple(
        _HeldChunk([part for span in own for part in parts(span)], c.rows, c.origin) if own else c
        for c, own in zip(chunks, spans, strict=True)
    )
