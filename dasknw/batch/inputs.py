"""Opens a dated job's files, and the executor that reads them. Every command starts here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa

from dasknw.batch.dates import check_freshness
from dasknw.batch.overlap import check_overlap
from dasknw.engine.connect import open_executor
from dasknw.engine.executors import Progress
from dasknw.engine.training import Training, survey
from dasknw.model.columns import sort_of
from dasknw.model.variables import Variables
from dasknw.options import Job
from dasknw.report.file import check_place
from dasknw.sources.parquet import ParquetSource

SMALL_ROWS = 2_000  # up to here, threads cost more than they save


class Inputs:
    """The job's training rows and any queries, checked as far as footers allow."""

    def __init__(self, job: Job) -> None:
        job.require("train", "target", "features")
        self.job = job
        self.train = self._open_train()
        self.queries: ParquetSource | None = None
        if job.query:
            self.queries = ParquetSource(
                job.query,
                job.query_columns,
                storage_options=job.storage_options,
                keep_all=True,
                like=self.train.schema,
            )
            if labels := self._text_only_in_queries(self.queries.schema):
                self.train = self._open_train(like=pa.schema(labels))
        self.variables = Variables(job.regression, self.train.schema)
        self.variables.bandwidths(job.regression)  # a wrong unit is an error before any work
        self.files = self.train.files
        if self.queries:
            self.variables.check_queries(self.queries.schema)
            self.files = self.files + self.queries.files
        check_overlap(job, self.files)
        if job.report:
            check_place(job.report, job.storage_options)
        check_freshness(job, self.train.newest)

    def _open_train(self, like: pa.Schema | None = None) -> ParquetSource:
        job = self.job
        return ParquetSource(
            job.train,
            job.train_columns,
            filters=job.filters,
            storage_options=job.storage_options,
            like=like,
        )

    def _text_only_in_queries(self, queries: pa.Schema) -> list[pa.Field]:
        """Return the labels that may have passed for numbers, as in the folder store=7."""
        fields = [queries.field(name) for name in {*self.job.by, *self.job.categorical}]
        return [
            field
            for field in fields
            if sort_of(field.type) == "text" != sort_of(self.train.schema.field(field.name).type)
        ]

    @contextmanager
    def surveyed(
        self, progress: Progress | None, written: Sequence[str] = (), whole: bool = False
    ) -> Iterator[Training]:
        """Survey the training rows on an executor whose workers must also see `written`.

        `whole` keeps the rows that the job's queries cannot reach, and leaves its cache alone.
        """
        job, cache, queries = self.job, None, None if whole else self.queries
        if job.cache and not whole:
            from dasknw.engine.cache import Cache

            cache = Cache(job.cache, job.storage_options)
        with open_executor(
            job,
            progress=progress,
            paths=[*self.files, *written],
            storage_options=job.storage_options,
            small=self.train.rows + (self.queries.rows if self.queries else 0) <= SMALL_ROWS,
        ) as executor:
            yield survey(self.train, job.regression, executor, cache=cache, queries=queries)
