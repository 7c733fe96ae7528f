"""What the engine needs from a table: its schema, and chunks that a worker can read alone."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import pyarrow as pa

from dasknw.model.columns import Columns


class Chunk(Protocol):
    """Consecutive rows of one file or array. A file's chunk holds references, never rows."""

    @property
    def rows(self) -> int:
        """How many rows it holds, before filters."""

    @property
    def origin(self) -> str:
        """The file's name for messages and counts, free of secrets."""

    @property
    def fingerprint(self) -> str:
        """Changes whenever what `read` yields could. Empty for data that cannot be cached."""

    @property
    def bounds(self) -> Mapping[str, tuple[float, float]]:
        """Least and greatest values of the used columns that are known to hold no null.

        Times are in nanoseconds. Empty where a filter may drop rows.
        """

    def read(self, columns: Sequence[str], rows: int) -> Iterator[Columns]:
        """Yield these columns, typed as the source's schema says, at most `rows` at a time."""


class Source(Protocol):
    """A table whose used columns are spelt as the job spells them."""

    @property
    def schema(self) -> pa.Schema: ...

    @property
    def rows(self) -> int:
        """How many rows it holds, before filters."""

    def chunks(self, rows: int) -> Sequence[Chunk]:
        """Cut the table, in order, into chunks of at most `rows` rows."""
