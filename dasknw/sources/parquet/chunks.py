"""Consecutive rows of one Parquet file, which any worker can read alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from dasknw.model.columns import Columns, plain
from dasknw.sources.base import Chunk
from dasknw.sources.parquet.bands import side_by_side
from dasknw.sources.parquet.cursor import Cursor, Selection
from dasknw.sources.parquet.deletions import Deletions
from dasknw.sources.parquet.filters import EVERYTHING, Filter
from dasknw.sources.parquet.footers import decoding, digest
from dasknw.sources.parquet.layout import Slot
from dasknw.sources.parquet.pandas_metadata import RangeIndex
from dasknw.sources.parquet.partitions import Partition
from dasknw.sources.parquet.schemas import conform
from dasknw.storage.files import DataFile

BATCH_BYTES = 16 << 20  # of query rows on their way to the result
BAND_COLUMNS = 50  # of a wide table, that are read at once
SKIP_BYTES = 1 << 20  # decoded at once on the way to a chunk's start, however short its batches
PROBE_ROWS = 16  # a footer cannot say how wide dictionary-encoded rows are, so measure a few


@dataclass(frozen=True)
class Recipe:
    """How to make the table's columns from a file. Files of one shape share it."""

    used: Mapping[str, Slot]  # what the job and its filter read, by the job's spelling
    whole: tuple[Slot, ...]  # every column, for queries
    whole_schema: pa.Schema
    filter: Filter  # what the file's partition does not settle

    @cached_property
    def description(self) -> str:
        """Everything here that decides what `read` yields."""
        slots = [
            (name, str(slot.field.type), slot.field.metadata, slot.name, slot.meaning)
            for name, slot in self.used.items()
        ]
        return repr((sorted(slots), self.filter))


@dataclass(frozen=True, repr=False)
class ParquetChunk(Chunk):
    file: DataFile
    footer_digest: str
    recipe: Recipe
    partition: Partition
    row_bytes: float
    groups: tuple[int, ...]
    start: int  # counted from the first of those row groups
    rows: int
    index: RangeIndex | None  # of these rows alone
    bounds: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    stored_bytes: float = 0.0
    deletions: Deletions | None = None  # from `start` on. `rows` does not count deleted ones
    table: str = ""

    def __repr__(self) -> str:
        return f"<{self.rows:,} rows of {self.origin}>"

    @property
    def origin(self) -> str:  # type: ignore[override]
        return self.file.origin

    @property
    def cacheable(self) -> bool:  # type: ignore[override]
        return self.file.trusted

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        file = self.origin, self.file.size, self.file.version, self.footer_digest
        rows = self.groups, self.start, self.rows
        return digest(repr((file, rows, self.recipe.description)).encode())

    def read(self, columns: Sequence[str], rows: int) -> Iterator[Columns]:
        wanted = self.recipe.filter
        names = list(dict.fromkeys([*columns, *(each.column for each in wanted.conditions)]))
        slots = [self.recipe.used[name] for name in names]
        for batch in self._batches(slots, rows):
            values = {slot.field.name: self._column(slot, batch) for slot in slots}
            if wanted == EVERYTHING:
                yield values
            elif (kept := _passing(wanted, values)).true_count:
                yield {name: values[name].filter(kept) for name in columns}

    def read_whole(self) -> Iterator[pa.Table]:
        """Yield every column, in tables of bounded size."""
        slots, done, kept = self.recipe.whole, 0, self._kept()
        # Columns of nulls and of partition values take room only once they are built.
        rows = max(1, int(BATCH_BYTES / max(self.row_bytes, 8 * len(slots), 1)))
        stored = [slot for slot in slots if slot.stored]
        batches = self._batches(stored, rows, BATCH_BYTES)
        if len(stored) > 2 * BAND_COLUMNS:
            bands = [stored[at : at + BAND_COLUMNS] for at in range(0, len(stored), BAND_COLUMNS)]
            most = BATCH_BYTES // len(bands)
            batches = side_by_side(self._batches(band, rows, most, parks=False) for band in bands)
        for batch in batches:
            arrays = [
                self._range(slot, done, len(batch))
                if self.index and slot.field.name == self.index.column
                else self._column(slot, batch)
                for slot in slots
            ]
            table = pa.Table.from_arrays(arrays, schema=self.recipe.whole_schema)
            yield table if kept is None else table.filter(kept.slice(done, len(batch)))
            done += len(batch)

    def _kept(self) -> pa.BooleanArray | None:
        """Flag the rows that pass the filter, if there is one."""
        if (wanted := self.recipe.filter) == EVERYTHING:
            return None
        slots = [self.recipe.used[name] for name in {each.column for each in wanted.conditions}]
        values = (
            {slot.field.name: self._column(slot, batch) for slot in slots}
            for batch in self._batches(slots, BATCH_BYTES // 64, parks=False)
        )
        return pa.concat_arrays([_passing(wanted, each) for each in values])

    def _batches(
        self, slots: Sequence[Slot], rows: int, most_bytes: int = 0, parks: bool = True
    ) -> Iterator[pa.RecordBatch]:
        stored = tuple(slot.name for slot in slots if slot.stored)
        categories = tuple(slot.name for slot in slots if slot.stored and slot.meaning.categorical)
        selection = Selection(self.file, self.footer_digest, self.groups, stored, categories)
        size = min(rows, PROBE_ROWS) if most_bytes else rows
        stop = self.start + (self.deletions or self).rows
        live = self.deletions.kept() if self.deletions else None
        with decoding(self.file), Cursor.at_most(selection, self.start, parks) as cursor:
            while cursor.position < stop:
                skip = self.start - cursor.position
                stride = size if most_bytes else max(size, SKIP_BYTES // (8 * len(stored) or 1))
                step = min(stride, skip) if skip > 0 else min(size, stop - cursor.position)
                batch = cursor.take(step)
                if most_bytes:
                    fitting = most_bytes * len(batch) // max(1, _bytes(batch))
                    size = max(1, min(rows, 16 * size, fitting))
                # Checking a local file is cheap. In a store, one check at the end covers all reads.
                if self.file.local or cursor.position == stop:
                    self.file.check_unchanged()
                if skip <= 0 and live is not None:
                    flags = live.slice(-skip, len(batch))
                    # Arrow forgets the length of a batch without columns when it is filtered.
                    batch = batch.filter(flags) if stored else batch.slice(0, flags.true_count)
                if skip <= 0 and len(batch):
                    yield batch

    def _column(self, slot: Slot, batch: pa.RecordBatch) -> pa.Array:
        if slot.stored:
            what = f"Column {slot.name!r} in {self.origin}"
            values = slot.meaning.decode(batch.column(slot.name), what)
            if slot.column and slot.column.children:
                values = slot.column.projected(values)
            return conform(values, slot.field, self.origin)
        if slot.column:
            value = self.partition.get(slot.name, slot.column.default)
            return conform(slot.column.repeated(value, len(batch)), slot.field, self.origin)
        if (text := self.partition.get(slot.name)) is None:
            return pa.nulls(len(batch), slot.field.type)
        value = conform(pa.array([text]), slot.field.with_type(plain(slot.field.type)), self.origin)
        return conform(pa.repeat(value[0], len(batch)), slot.field, self.origin)

    def _range(self, slot: Slot, start: int, rows: int) -> pa.Array:
        assert self.index
        values = self.index.values[start : start + rows]
        numbers = pa.array(np.arange(rows, dtype=np.int64) * values.step + values.start)
        return conform(numbers, slot.field, self.origin)


def _passing(wanted: Filter, values: Mapping[str, pa.Array]) -> pa.BooleanArray:
    return pa.array(wanted.evaluate(lambda condition: condition.holds(values[condition.column])))


def _bytes(batch: pa.RecordBatch) -> int:
    """Return the bytes that grow with the rows: a dictionary comes whole with any batch."""
    return sum(getattr(column, "indices", column).nbytes for column in batch.columns)
