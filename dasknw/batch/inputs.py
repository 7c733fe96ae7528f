"""Opens a dated job's inputs, and the executor that reads them. Every command starts here."""

import hashlib
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import pyarrow as pa

from dasknw.batch.dates import check_freshness
from dasknw.batch.grids import GridOption
from dasknw.batch.overlap import check_overlap
from dasknw.cache.store import Cache
from dasknw.engine.run import Run
from dasknw.engine.survey import survey
from dasknw.executors.base import Executor
from dasknw.executors.connect import open_executor
from dasknw.model.columns import sort_of
from dasknw.model.variables import Variables
from dasknw.options import Job
from dasknw.options.values import InMemory
from dasknw.progress.display import show_progress
from dasknw.report.file import check_place
from dasknw.sources.parquet.source import ParquetSource
from dasknw.sources.unfiled import Unfiled
from dasknw.storage.listing import Listing, list_files

if TYPE_CHECKING:
    from dasknw.sources.given import LazyTable

log = logging.getLogger("dasknw")

Input = ParquetSource | Unfiled

SMALL_ROWS = 2_000  # up to here, threads cost more than they save
CALENDAR_PARTS = ("month", "week", "day", "hour", "minute")  # whose folders are often padded


class Inputs:
    """The job's training rows and any queries, checked as far as footers allow."""

    def __init__(self, job: Job, keep_all: bool = False) -> None:
        """With `keep_all`, the training rows can be written out with all their columns."""
        job.require("train", "target", "features")
        self.job = job
        self.train: Input
        self.queries: Input | None = None
        self._keep_all, self._grid, listing = keep_all, None, None
        if isinstance(job.train, InMemory):
            written = keep_all and bool(job.output)
            self.train = _open_table(job.train, "train", job.train_columns, job.filters, written)
            if job.cache:
                log.warning("`cache` is not used: it holds work on files, and `train` is a table.")
        else:
            listing = list_files(job.train, job.storage_options)
            self._open_train = partial(
                ParquetSource, listing, job.train_columns, filters=job.filters
            )
            self.train = self._open_train(numbers=_meant_as_numbers(job), keep_all=keep_all)
        if job.query:
            self.queries = self._open_queries(listing)
        self.tables = [("train", table) for table in self.train.tables]
        self.variables = Variables(job.regression, self.train.schema)
        self.variables.bandwidths(job.regression)  # a wrong unit is an error before any work
        if job.grid:
            self._grid = GridOption(job.grid, self.variables, self.train.schema)
            self.queries = self._grid.source()
        self.files = [*self.train.files]
        if self.queries:
            self.variables.check_queries(self.queries.schema)
            self.files += self.queries.files
            self.tables += [("query", table) for table in self.queries.tables]
        check_overlap(job, self.files, self.tables)
        if job.report:
            check_place(job.report, job.storage_options)
        if isinstance(self.train, ParquetSource):
            check_freshness(job, self.train.newest)

    def _open_queries(self, training: Listing | None) -> Input:
        """Open the queries. Folders such as store=7 hold what the other input's column holds."""
        job, train = self.job, self.train.schema
        numbers = _holding("numbers", train)
        if isinstance(job.query, InMemory):
            queries = _open_table(job.query, "query", job.query_columns, (), bool(job.output))
        else:
            listing = list_files(job.query, job.storage_options, training)
            queries = ParquetSource(
                listing, job.query_columns, keep_all=True, levels=False, like=train, numbers=numbers
            )
        labels = _holding("text", queries.schema) & numbers
        labels &= {*job.by, *job.categorical, *_calendar_parts(job)}
        padded = _holding("numbers", queries.schema) & _holding("text", train)
        if training and (labels or padded):
            like = pa.schema((name, pa.string()) for name in labels)
            self.train = self._open_train(numbers=_meant_as_numbers(job) | padded, like=like)
        return queries

    @contextmanager
    def surveyed(
        self, written: Sequence[str] = (), whole: bool = False, cached: bool = False
    ) -> Iterator[Run]:
        """Survey the training rows on an executor whose workers must also see `written`.

        `whole` keeps the rows that the job's queries cannot reach, and leaves its cache alone
        unless `cached`. A command that has something `written` scores the queries, and so may
        begin to in the same read.
        """
        job, in_files = self.job, isinstance(self.train, ParquetSource)
        grid = self._grid if self._grid and self._grid.needs_survey else None
        queries = None if whole or grid else self.queries
        cached = in_files and (cached or not whole)
        cache = Cache(job.cache, job.storage_options) if job.cache and cached else None
        small = self.train.rows + (self.queries.rows if self.queries else 0) <= SMALL_ROWS
        paths, options = [*self.files, *written], job.storage_options
        with show_progress(), open_executor(job, paths, options, small) as opened:
            executor = self._counting(opened)
            once = bool(written and queries and in_files and executor.eager)
            run = survey(
                self.train, job.regression, executor, cache=cache, queries=queries, once=once
            )
            if grid:
                self.queries = grid.source(run.model)
            yield run

    def _counting(self, executor: Executor) -> Executor:
        """Count the rows of any Dask collections, and return an executor that can read them."""
        lazy = [each for each in (self.train, self.queries) if each and each.one_chunk_per_task]
        if not lazy:
            return executor
        from dasknw.executors.lazy import Lazy

        executor = Lazy(executor)
        for each in cast("list[LazyTable]", lazy):
            # Results and factors meet their rows by position.
            each.count(executor, each is self.queries or self._keep_all or bool(self.job.robust))
        return executor

    def snapshots(self) -> list[dict[str, object]]:
        """Say which version of each Delta or Iceberg table is read."""
        return [{"input": name, **table.described} for name, table in self.tables]

    def digest(self) -> str:
        """Identify the versions of those files that may hold the job's rows."""
        digest = hashlib.sha256()
        for source in (s for s in (self.train, self.queries) if isinstance(s, ParquetSource)):
            for chunk in source.chunks(1 << 62):
                file = chunk.file
                version = file.version if file.trusted else file.tag
                digest.update(repr((file.origin, file.size, version, chunk.footer_digest)).encode())
        return digest.hexdigest()[:32]


def _open_table(table: InMemory, *args: Any) -> Input:
    from dasknw.sources.given import open_table  # a job on files has no need of pandas

    return open_table(table.data, *args)


def _holding(sort: str, schema: pa.Schema) -> set[str]:
    return {field.name for field in schema if sort_of(field.type) == sort}


def _meant_as_numbers(job: Job) -> set[str]:
    """Return the columns that the options use as numbers, even if folders spell them 01, 02."""
    widths = job.bandwidth if isinstance(job.bandwidth, dict) else {}
    return {
        *job.target,
        *filter(None, (job.weight, job.exposure, job.past_only)),
        *job.half_life,
        *job.periodic,
        *job.geo,
        *(name for name, levels in job.ordinal.items() if not any(map(_padded, levels))),
        *(name for name, h in widths.items() if not isinstance(h, str) and 1 < h < math.inf),
        *_calendar_parts(job),
    } - {*job.categorical}


def _padded(level: str) -> bool:
    return level.startswith("0") and level != "0"


def _calendar_parts(job: Job) -> set[str]:
    """Return the features that only their names show to be numbers."""
    named = {*job.ordinal, *(job.bandwidth if isinstance(job.bandwidth, dict) else ())}
    return {name for name in job.features if name.casefold() in CALENDAR_PARTS} - named
