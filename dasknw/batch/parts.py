"""Writes one block of queries and their results as a Parquet file, on a worker."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from dasknw.batch.publishing import writing
from dasknw.model.results import Result, count_statuses, to_arrow
from dasknw.sources.base import Chunk
from dasknw.sources.parquet import passthrough
from dasknw.sources.storage import StorageOptions, is_local, open_filesystem, retry

GROUP_ROWS, GROUP_BYTES = 1 << 19, 16 << 20  # a row group ends on reaching either


class Part(NamedTuple):
    name: str
    rows: int
    statuses: dict[str, int]


@dataclass(frozen=True)
class PartWriter:
    """The engine's sink. Each call writes a new file, so a task that runs twice spoils nothing."""

    output: str
    staging: str
    query_schema: pa.Schema
    storage_options: StorageOptions = field(repr=False)

    def __call__(self, index: int, chunks: Sequence[Chunk], results: list[Result]) -> Part:
        (result,) = results
        name = f"{index}-{secrets.token_hex(4)}.part"
        with writing(self.output, self.storage_options):
            rows = retry(self._write, f"{self.staging}/{name}", chunks, result)
        return Part(name, rows, count_statuses(result))

    def _write(self, url: str, chunks: Sequence[Chunk], result: Result) -> int:
        schema = _beside(pa.Table.from_batches([], self.query_schema), result, 0).schema
        # Predictions seldom repeat, and trying a dictionary for them doubles the time.
        labels = [each.name for each in schema if not pa.types.is_floating(each.type)]
        rows = 0
        with (
            self._create(url) as file,
            pq.ParquetWriter(file, schema, use_dictionary=labels, write_page_checksum=True) as part,
        ):
            for queries in _row_groups(passthrough(chunks)):
                part.write_table(_beside(queries, result, rows))
                rows += len(queries)
        return rows

    def _create(self, url: str) -> pa.NativeFile:
        if is_local(url):
            return pa.OSFile(url, "wb")
        filesystem, path = open_filesystem(url, self.storage_options)
        return filesystem.open(path, "wb")


def _beside(queries: pa.Table, result: Result, start: int) -> pa.Table:
    rows = {name: column[start : start + len(queries)] for name, column in result.items()}
    for name, column in to_arrow(rows).items():
        queries = queries.append_column(name, column)
    return queries


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Join small tables, so that tiny query files do not make tiny row groups."""
    held: list[pa.Table] = []
    rows = size = 0
    for table in tables:
        held.append(table)
        rows, size = rows + len(table), size + table.nbytes
        if rows >= GROUP_ROWS or size >= GROUP_BYTES:
            yield pa.concat_tables(held)
            held, rows, size = [], 0, 0
    if rows:
        yield pa.concat_tables(held)
