"""Adds each training row's mark, or hides the held-out rows, as the rows are read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dasknw.engine.executors import Executor, Ref
from dasknw.engine.training import Training
from dasknw.model.columns import Columns, numbers
from dasknw.sources.base import Chunk
from dasknw.tuning.sample import numbered_chunks
from dasknw.tuning.validation import Validation

MARK = "\0mark"  # no user's column has this name


@dataclass(frozen=True)
class _Marker:
    """Marks the rows of one chunk."""

    validation: Validation
    start: int
    targets: Sequence[str]
    hidden: np.ndarray | None  # the marks of the rows to hide, ascending

    def read(self, chunk: Chunk, columns: Sequence[str], rows: int) -> Iterator[Columns]:
        names = list(dict.fromkeys(n for n in (*columns, *self.validation.reads) if n != MARK))
        start = self.start
        for batch in chunk.read(names, rows):
            end = start + len(batch[names[0]])
            if self.hidden is not None:
                yield {**batch, **self._without(batch, self._hidden_in(batch, start, end))}
            elif self.validation.mark:
                yield {**batch, MARK: self.validation.mark(batch)}
            else:
                yield {**batch, MARK: np.arange(start, end, dtype=float)}
            start = end

    def _hidden_in(self, batch: Columns, start: int, end: int) -> np.ndarray:
        assert self.hidden is not None
        if self.validation.mark:  # copies: the held-out rows are those with the least hashes
            return self.validation.mark(batch) <= self.hidden[-1]
        return self.hidden[slice(*np.searchsorted(self.hidden, [start, end]))].astype(int) - start

    def _without(self, batch: Columns, hidden: np.ndarray) -> Columns:
        """The engine skips a row that has no target."""
        targets = {name: numbers(batch[name]).copy() for name in self.targets if name in batch}
        for values in targets.values():
            values[hidden] = np.nan
        return targets


@dataclass(frozen=True)
class _MarkedChunk:
    chunk: Chunk
    marker: _Marker

    fingerprint = ""

    @property
    def rows(self) -> int:
        return self.chunk.rows

    @property
    def origin(self) -> str:
        return self.chunk.origin

    @property
    def bounds(self) -> Mapping[str, tuple[float, float]]:
        return {}

    def read(self, columns: Sequence[str], rows: int) -> Iterator[Columns]:
        return self.marker.read(self.chunk, columns, rows)


@dataclass(frozen=True)
class _MarkedSource:
    schema: pa.Schema
    rows: int
    marked: Sequence[_MarkedChunk]
    one_chunk_per_task: bool

    def chunks(self, rows: int) -> Sequence[Chunk]:
        """Positions hold only if the rows are always cut alike."""
        return self.marked


@dataclass(frozen=True)
class _Host:
    """An executor that still ships the chunks its own way, as Dask collections need."""

    executor: Executor

    def __getattr__(self, name: str) -> Any:
        return getattr(self.executor, name)

    def share(self, value: Any) -> Ref:
        if not (isinstance(value, tuple) and value and isinstance(value[0], _MarkedChunk)):
            return self.executor.share(value)
        chunks = self.executor.share(tuple(each.chunk for each in value))
        return self.executor.submit(_paired, chunks, [each.marker for each in value])


def _paired(chunks: Sequence[Chunk], markers: list[_Marker]) -> tuple[_MarkedChunk, ...]:
    return tuple(map(_MarkedChunk, chunks, markers))


def marked(training: Training, validation: Validation, hidden: np.ndarray | None) -> Training:
    source, targets = training.source, training.variables.targets
    hidden = None if hidden is None else np.sort(hidden)
    chunks = [
        _MarkedChunk(chunk, _Marker(validation, start, targets, hidden))
        for chunk, start in numbered_chunks(training)[0]
    ]
    schema = source.schema.append(pa.field(MARK, pa.float64()))
    alone = getattr(source, "one_chunk_per_task", False)
    host: Any = _Host(training.executor)
    return replace(
        training, source=_MarkedSource(schema, source.rows, chunks, alone), executor=host
    )
