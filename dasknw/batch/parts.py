"""Writes one block of queries and their results as a Parquet file, on a worker."""

import io
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from dasknw.batch.publishing import Publication, writing
from dasknw.errors import InputError
from dasknw.model.results import Presentation, Result
from dasknw.sources.base import Chunk
from dasknw.sources.parquet.file_metadata import describe_to_spark
from dasknw.sources.parquet.logical_types import LogicalTypes, with_logical_types
from dasknw.sources.parquet.source import ParquetSource, passthrough
from dasknw.storage.filesystems import is_local, open_filesystem
from dasknw.storage.requests import retry

# fastparquet misreads categories in pages of version 2.
_PAGES = {"data_page_version": "1.0", "write_page_checksum": True}


class Part(NamedTuple):
    name: str
    statuses: dict[str, int]


def checked_names(
    shown: Presentation, rows: ParquetSource, called: str, prefix: str | None
) -> Presentation:
    """Refuse result columns whose names would clash with one another, or with those of `rows`."""
    # DuckDB and Spark ignore case, and would take two such columns for one.
    taken = {name.casefold(): name for name in rows.passthrough_schema.names}
    added: dict[str, str] = {}
    for name, _ in shown.columns.values():
        if (other := added.setdefault(name.casefold(), name)) != name:
            raise InputError(
                f"The result columns {other!r} and {name!r} would differ only by case. "
                "Rename one of those features, targets or labels."
            )
        if clash := taken.get(name.casefold()):
            raise InputError(
                f"The {called} have a column {clash!r}, and the result would add {name!r}. "
                f"Set {'another' if prefix else 'a'} `prefix` for the result's columns, "
                'such as prefix = "nw_", or rename that column.'
            )
    return shown


class PartWriter:
    """The engine's sink. Each call writes a new file, so a task that runs twice spoils nothing."""

    def __init__(self, place: Publication, queries: ParquetSource, shown: Presentation) -> None:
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
        schema = self._beside(pa.Table.from_batches([], self.query_schema), result, 0).schema
        schema = describe_to_spark(schema)
        # Predictions seldom repeat, and trying a dictionary for them doubles the time.
        labels = [each.name for each in schema if not pa.types.is_floating(each.type)]
        rows = 0
        with (
            self._create(url) as file,
            _writer(file, schema, self.logical_types, use_dictionary=labels, **_PAGES) as part,
        ):
            for queries in passthrough(chunks):
                part.write_table(self._beside(queries, result, rows))
                rows += len(queries)

    def _beside(self, queries: pa.Table, result: Result, start: int) -> pa.Table:
        rows = {name: column[start : start + len(queries)] for name, column in result.items()}
        for name, column in self.shown.to_arrow(rows).items():
            queries = queries.append_column(name, column)
        return queries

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
