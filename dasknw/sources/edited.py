"""A source whose batches are edited as they are read: columns are added, or values changed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from dasknw.executors.base import Executor, Ref
from dasknw.model.columns import Columns
from dasknw.sources.base import Chunk, PrecutSource, Source

Edit = Callable[[Columns, range], Columns]  # from a batch and its rows' positions to new columns


@dataclass(eq=False, repr=False)
class EditedChunk(Chunk):
    chunk: Chunk
    start: int  # the position of its first row
    edit: Edit
    reads: Sequence[str]  # the columns that the edit needs
    adds: Sequence[str]
    sent: Ref = None  # an edit that workers hold, for which `edit` only stands in

    def __post_init__(self) -> None:
        self.rows, self.origin, self.bounds = self.chunk.rows, self.chunk.origin, self.chunk.bounds

    def read(self, columns: Sequence[str], rows: int) -> Iterator[Columns]:
        names = list(dict.fromkeys(n for n in (*columns, *self.reads) if n not in self.adds))
        start = self.start
        for batch in self.chunk.read(names, rows):
            at = range(start, start := start + len(batch[names[0]]))
            yield {**batch, **self.edit(batch, at)}


class EditedSource(PrecutSource):
    """Its chunks are fixed, because a row's position depends on how the rows were cut."""

    def __init__(self, inner: Source, chunks: Sequence[Chunk], added: Sequence[pa.Field]) -> None:
        super().__init__(pa.schema([*inner.schema, *added]), chunks)
        self.inner, self.one_chunk_per_task = inner, inner.one_chunk_per_task

    def send(self, chunks: Sequence[EditedChunk], executor: Executor) -> Ref:
        """The inner source sends the rows its own way, and a task wraps them again."""
        sent = self.inner.send([each.chunk for each in chunks], executor)
        edits = (each.edit if each.sent is None else each.sent for each in chunks)
        return executor.submit(_wrapped, sent, [(c.start, c.reads, c.adds) for c in chunks], *edits)


def _wrapped(chunks: Sequence[Chunk], notes: list[tuple], *edits: Edit) -> tuple[EditedChunk, ...]:
    return tuple(
        EditedChunk(chunk, start, edit, *rest)
        for chunk, edit, (start, *rest) in zip(chunks, edits, notes, strict=True)
    )


def unedited(chunk: Chunk) -> Chunk:
    return unedited(chunk.chunk) if isinstance(chunk, EditedChunk) else chunk
