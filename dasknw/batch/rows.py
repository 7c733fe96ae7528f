"""Hands a result back to Python as a pandas DataFrame, where a job has no `output`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from dasknw.batch.parts import joined
from dasknw.batch.read import to_frame
from dasknw.batch.record import Record
from dasknw.errors import InputError
from dasknw.executors.memory import memory_limit
from dasknw.model.results import Presentation, Result
from dasknw.sources.base import Chunk
from dasknw.sources.memory import MemorySource

if TYPE_CHECKING:
    import pandas as pd

_VALUE_BYTES = 24  # in its block, in the frame, and on the way


class Rows(NamedTuple):
    table: pa.Table
    statuses: dict[str, int]


class RowKeeper:
    """The engine's sink. Rows that are in this process already need only their result columns."""

    def __init__(self, rows: Any, shown: Presentation) -> None:
        self.shown, self.here = shown, isinstance(rows, MemorySource)
        self.schema = pa.schema([]) if self.here else rows.passthrough_schema
        needed = rows.rows * (len(self.schema) + len(shown.columns)) * _VALUE_BYTES
        if needed > memory_limit():
            raise InputError(
                f"The {rows.rows:,} rows of the result would not fit in memory. Give `output`."
            )

    def __call__(self, _: int, chunks: Sequence[Chunk], results: list[Result]) -> Rows:
        [result], shown = results, self.shown
        if self.here:
            table = pa.table(shown.to_arrow(result))
        else:
            table = pa.concat_tables(joined(self.schema, chunks, shown, result))
        return Rows(table, shown.count_statuses(result))


def frame_of(rows: Any, blocks: Sequence[Rows], record: Record) -> "pd.DataFrame":
    """Return the source's rows beside their results, with the record in `attrs["run"]`."""
    import pandas as pd

    found = to_frame(pa.concat_tables(block.table for block in blocks), record)
    if isinstance(rows, MemorySource):
        # It may be a view of the user's arrays, which pandas' copy-on-write would not protect.
        own = rows.frame.copy()  # type: ignore[attr-defined]
        found = pd.concat([own, found.set_axis(own.index)], axis=1)
        found.attrs = own.attrs | {"run": record}
    return found


class Backtest(dict):
    """What `validate` returns: a record, which JSON can hold, and beside it any rows."""

    rows: "pd.DataFrame | None" = None
