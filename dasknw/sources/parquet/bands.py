"""Joins streams that each hold a band of one table's columns, with only one of them open at a time.

pyarrow holds a page and a dictionary for each column that it reads, about 2 MB, so hundreds of
columns at once would not fit in a small worker. The bands wait in temporary files instead.
"""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import IO

import pyarrow as pa

Stream = Iterator[pa.RecordBatch]


def side_by_side(bands: Iterable[Stream]) -> Stream:
    """Yield batches with the columns of all the bands, which have equally many rows."""
    with ExitStack() as files:
        streams = [_spilled(band, files.enter_context(tempfile.TemporaryFile())) for band in bands]
        heads = list(map(next, streams))
        while heads[0] is not None:
            rows = min(map(len, heads))
            columns = [column for head in heads for column in head.slice(0, rows).columns]
            yield pa.record_batch(columns, [name for head in heads for name in head.schema.names])
            heads = [
                head.slice(rows) if rows < len(head) else next(stream, None)
                for head, stream in zip(heads, streams, strict=True)
            ]


def _spilled(band: Stream, file: IO[bytes]) -> Stream:
    first = next(band)
    with pa.ipc.new_stream(file, first.schema) as writer:
        writer.write_batch(first)
        for batch in band:
            writer.write_batch(batch)
    file.seek(0)
    return iter(pa.ipc.open_stream(file))
