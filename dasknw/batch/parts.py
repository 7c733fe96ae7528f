"""Writes one block of queries and their results as a Parquet file, on a worker."""

import io
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from types import SimpleNamespace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from dasknw.batch.publishing import Publication, writing
from dasknw.errors import InputError
from dasknw.model.results import Presentation, Result
from dasknw.options import Job
from dasknw.sources.base import Chunk
from dasknw.sources.parquet.file_metadata import describe_to_spark
from dasknw.sources.parquet.logical_types import LogicalTypes, with_logical_types
from dasknw.sources.parquet.source import ParquetSource, passthrough
from dasknw.sources.unfiled import PLACE, Unfiled
from dasknw.storage.filesystems import is_local, open_filesystem
from dasknw.storage.requests import retry

# fastparquet misreads categories in pages of version 2.
_PAGES = {"data_page_version": "1.0", "write_page_checksum": True}


class Part(NamedTuple):
    name: str
    statuses: dict[str, int]


def checked_names(
    shown: Presentation, rows: ParquetSource | Unfiled, called: str, job: Job
) -> Presentation:
    """Refuse result columns whose names would clash with one another, or with those of `rows`."""
    # In a file, DuckDB and Spark would take names that differ by case for one.
    key = str if job.has_table and not job.output else str.casefold
    taken = {key(name): name for name in rows.passthrough_schema.names}
    added: dict[str, str] = {}
    for name, _ in shown.columns.values():
        if (other := added.setdefault(key(name), name)) != name:
            raise InputError(
                f"The result columns {other!r} and {name!r} would differ only by case. "
                "Rename one of those features, targets or labels."
            )
        if clash := taken.get(key(name)):
            raise InputError(
                f"The {called} have a column {clash!r}, and the result would add {name!r}. "
                f"Set {'another' if job.prefix else 'a'} `prefix` for the result's columns, "
                'such as prefix = "nw_", or rename that column.'
            )
    return shown


def joined(
    schema: pa.Schema, chunks: Sequence[Chunk], shown: Presentation, result: Result
) -> Iterator[pa.Table]:
    """Yield every column of these queries beside their results, in an empty table first."""
    start = 0
    for table in chain([pa.Table.from_batches([], schema)], passthrough(chunks)):
        at: Any = slice(start, start := start + len(table))
        if PLACE in table.column_names:
            at, table = table[PLACE].to_numpy(), table.drop_columns(PLACE)
        rows = {name: column[at] for name, column in result.items()}
        for name, column in shown.to_arrow(rows).items():
            table = table.append_column(name, column)
        yield table


class PartWriter:
    """The engine's sink. Each call writes a new file, so a task that runs twice spoils nothing."""

    def __init__(
        self, place: Publication, queries: ParquetSource | Unfiled, shown: Presentation
    ) -> None:
        # It is sent to workers, so it keeps neither the publication nor the source.
        self.output, self.staging = place.output, place.staging
        self.storage_options, self.shown = place.storage_options, shown
        self.query_schema, self.logical_types = queries.passthrough_schema, queries.logical_types

    def __call__(self, index: int, chunks: Sequence[Chunk], results: list[Result]) -> Part:
        (result,) = results
        name = f"{index}-{secrets.token_hex(4)}.part"
        with writing(self.output, self.storage_options):
            retry(self._write, f"{self.staging}/{name}", chunks, result)
        return Part(name, self.shown.count_statuses(result))

    def _write(self, url: str, chunks: Sequence[Chunk], result: Result) -> None:
        tables = joined(self.query_schema, chunks, self.shown, result)
        schema = describe_to_spark(next(tables).schema)
        # Predictions seldom repeat, and trying a dictionary for them doubles the time.
        labels = [each.name for each in schema if not pa.types.is_floating(each.type)]
        with (
            self._create(url) as file,
            _writer(file, schema, self.logical_types, use_dictionary=labels, **_PAGES) as part,
        ):
            for table in tables:
                part.write_table(table)

    def _create(self, url: str) -> pa.NativeFile:
        if is_local(url):
            return pa.OSFile(url, "wb")
        filesystem, path = open_filesystem(url, self.storage_options)
        return filesystem.open(path, "wb")


@contextmanager
def _writer(
    file: pa.NativeFile, schema: pa.Schema, types: Mapping[str, LogicalTypes], **options: Any
) -> Iterator[pq.ParquetWriter]:
    """Open a writer whose footer will also hold these types, which pyarrow cannot write."""
    if not types:
        with pq.ParquetWriter(file, schema, **options) as writer:
            yield writer
        return
    # pyarrow would order their values as bytes, and mislead readers that skip row groups.
    options["write_statistics"] = [name for name in schema.names if name not in types]
    sink, tail = SimpleNamespace(write=file.write, closed=False), io.BytesIO()
    with _writer(pa.PythonFile(sink, "w"), schema, {}, **options) as writer:
        yield writer
        sink.write = tail.write  # closing writes the footer
    file.write(with_logical_types(tail.getvalue(), types))
