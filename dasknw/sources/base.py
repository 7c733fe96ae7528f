"""What the engine needs from a table: its schema, and chunks that a worker can read alone."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from dasknw.executors.base import Executor, Ref
from dasknw.model.columns import Columns


class Chunk:
    """Consecutive rows of one file or array. A file's chunk holds references, never rows."""

    rows: int  # before filters
    origin: str  # the file's name for messages and counts, free of secrets
    table = ""  # the folder of that file's Delta or Iceberg table, if it has one
    fingerprint = ""  # what the cache knows these rows by
    cacheable = False  # whether the fingerprint must change whenever the rows do
    stored_bytes = 0.0  # its share of its file's size
    opened = True  # whether reading it has opened that file, and not just a copy in the cache
    # The least and greatest values of the used columns that are known to hold no null. Times are
    # in nanoseconds. It is empty where a filter may drop rows.
    bounds: Mapping[str, tuple[float, float]] = {}

    def read(self, columns: Sequence[str], rows: int) -> Iterator[Columns]:
        """Yield these columns, typed as the source's schema says, at most `rows` at a time."""
        raise NotImplementedError


class Source:
    """A table whose used columns are spelt as the job spells them."""

    schema: pa.Schema
    rows: int  # before filters
    one_chunk_per_task = False  # true of a Dask collection, whose partitions are tasks already

    def chunks(self, rows: int) -> Sequence[Chunk]:
        """Cut the table, in order, into chunks of at most `rows` rows."""
        raise NotImplementedError

    def send(self, chunks: Sequence[Any], executor: Executor) -> Ref:
        """Return a reference by which tasks receive some of its chunks, ready to be read."""
        return executor.share(tuple(chunks))


class PrecutSource(Source):
    """A table whose chunks are fixed, whatever size is asked for."""

    def __init__(self, schema: pa.Schema, partitions: Sequence[Any]) -> None:
        self.schema, self.partitions = schema, partitions
        self.rows = sum(chunk.rows for chunk in partitions)

    def chunks(self, rows: int) -> Sequence[Chunk]:
        return self.partitions
