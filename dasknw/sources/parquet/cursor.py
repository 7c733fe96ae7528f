"""Streams rows out of a Parquet file, in memory that does not depend on its row groups' size."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import ClassVar, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from dasknw.sources.parquet.footers import digest, read_footer
from dasknw.sources.parquet.meanings import int96_unit
from dasknw.storage.files import DataFile

BUFFER_BYTES = 32 << 20  # for all columns together
PARKED_CURSORS = 8


class Selection(NamedTuple):
    """Some columns of some row groups of one version of a file."""

    file: DataFile
    footer_digest: str
    groups: tuple[int, ...]
    columns: tuple[str, ...]
    categories: tuple[str, ...]  # the columns whose dictionaries are kept, in their order


class Cursor:
    """Moves forward through a selection.

    pyarrow cannot seek within a row group, so each chunk of a huge one would decode all the rows
    before it. A cursor that stops midway is therefore parked, for a later chunk to take up.
    """

    _parked: ClassVar[deque["Cursor"]] = deque(maxlen=PARKED_CURSORS)
    _lock = threading.Lock()

    def __init__(self, selection: Selection) -> None:
        file, footer_digest, groups, columns, categories = self.selection = selection
        footer = read_footer(file)
        if digest(footer) != footer_digest:
            raise file.changed()
        metadata = pq.ParquetFile(pa.BufferReader(footer)).metadata
        most = 1 << 20 if file.local else 8 << 20
        self._reader = pq.ParquetFile(
            file.open(),
            metadata=metadata,
            read_dictionary=categories,
            pre_buffer=False,
            buffer_size=min(most, max(1 << 14, BUFFER_BYTES // max(1, len(columns)))),
            coerce_int96_timestamp_unit=int96_unit(metadata),
            page_checksum_verification=True,
        ).reader
        # By leaf, because ParquetFile takes the name "a.b" for a field of a struct as well.
        names = set(columns)
        leaves = [at for at, path in enumerate(self._reader.column_paths) if path[0] in names]
        self._open = partial(self._reader.iter_batches, row_groups=groups, column_indices=leaves)
        self._batches: Iterator[pa.RecordBatch] | None = None
        self._left: pa.RecordBatch | None = None
        self._rows = sum(metadata.row_group(group).num_rows for group in groups)
        self.position = self._thread = 0

    @classmethod
    @contextmanager
    def at_most(cls, selection: Selection, position: int, parks: bool) -> Iterator["Cursor"]:
        """Lend the cursor that is nearest to `position` without being past it."""
        with cls._lock:
            usable = [c for c in cls._parked if c.selection == selection and c.position <= position]
            if cursor := max(usable, key=lambda each: each.position, default=None):
                cls._parked.remove(cursor)
        cursor = cursor or cls(selection)
        yield cursor
        if parks and cursor.position < cursor._rows:
            cursor._thread = threading.get_ident()
            with cls._lock:
                for earlier in list(filter(cursor._supersedes, cls._parked)):
                    cls._parked.remove(earlier)
                cls._parked.append(cursor)

    def _supersedes(self, other: "Cursor") -> bool:
        """Whether a thread has moved on to other row groups, and left the rest to other workers."""
        alike = (self._thread, self.selection.columns) == (other._thread, other.selection.columns)
        return alike and self.selection != other.selection

    def take(self, rows: int) -> pa.RecordBatch:
        """Return the next rows: at least one, and at most `rows`."""
        self._batches = self._batches or self._open(rows, use_threads=False)
        self._reader.set_batch_size(rows)
        batch = self._left or next(self._batches, None)
        if batch is None:
            raise pa.ArrowInvalid("it has fewer rows than its footer says")
        batch, self._left = batch.slice(0, rows), batch.slice(min(rows, len(batch))) or None
        self.position += len(batch)
        return batch
