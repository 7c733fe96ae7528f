"""Opens a dated job's files, and the executor that reads them. Every command starts here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from dasknw.batch.dates import check_freshness
from dasknw.batch.overlap import check_overlap
from dasknw.engine.connect import open_executor
from dasknw.engine.executors import Progress
from dasknw.engine.training import Training, survey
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
        self.train = ParquetSource(
            job.train, job.train_columns, filters=job.filters, storage_options=job.storage_options
        )
        self.variables = Variables(job.regression, self.train.schema)
        self.variables.bandwidths(job.regression)  # a wrong unit is an error before any work
        self.queries: ParquetSource | None = None
        self.files = self.train.files
        if job.query:
            self.queries = ParquetSource(
                job.query,
                job.query_columns,
                storage_options=job.storage_options,
                keep_all=True,
                like=self.train.schema,
            )
            self.variables.check_queries(self.queries.schema)
            self.files = self.files + self.queries.files
        check_overlap(job, self.files)
        if job.report:
            check_place(job.report, job.storage_options)
        check_freshness(job, self.train.newest)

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
