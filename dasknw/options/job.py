"""The options that say where data lies, and where and when to compute."""

import datetime as dt
from typing import Annotated, Any, Self

from pydantic import BeforeValidator as Read
from pydantic import Field, PlainValidator, model_validator

from dasknw.errors import InputError
from dasknw.options import values
from dasknw.options.base import Options
from dasknw.options.grid import entries
from dasknw.options.points import with_axes
from dasknw.options.regression import Regression
from dasknw.options.values import InMemory

# A URL may hold a password, so errors and reprs leave these values out.
Location = Annotated[str | None, Read(values.optional(values.path)), Field(repr=False)]
Input = Annotated[
    tuple[str, ...] | InMemory, PlainValidator(values.paths_or_table), Field(repr=False)
]


class Cluster(Options):
    """Where to compute."""

    scheduler: str | None = None
    """The address of a Dask scheduler. Without it: the current Dask client or Dask's configured
    address, else this machine's cores."""

    workers: Annotated[int | None, Read(values.optional(lambda v: values.integer(v, 1, 1024)))] = (
        None
    )
    """Start a local cluster of this many processes."""

    memory_limit: Annotated[str | None, Read(values.optional(values.size))] = None
    """The memory of each local worker, such as "4GiB"."""

    @model_validator(mode="after")
    def _check_one_cluster(self) -> Self:
        if self.scheduler and (self.workers or self.memory_limit):
            raise ValueError(
                "scheduler names a running cluster, but workers and memory_limit start a local "
                "one. Give one or the other."
            )
        return self


class Job(Regression, Cluster):
    """A regression from files to files."""

    train: Input = ()
    """The training rows: Parquet files, folders or globs, or Delta or Iceberg tables."""

    query: Input = ()
    """The rows to predict for, likewise."""

    grid: Annotated[dict[str, Any], Read(entries)] = {}
    """In place of query, predict at every combination of some values: a table that gives each
    column [first, last, count], a count alone (over the training range), a fixed value, or a list
    of its labels ("*" for all)."""

    output: Location = None
    """The folder for the result. It appears whole or not at all."""

    filters: Annotated[list[Any], Read(values.listed)] = []
    """The training rows to use, as in pandas.read_parquet: [["day", ">=", "{date-90d}"]]."""

    storage_options: Annotated[
        dict[str, Any], Read(lambda v: values.table(v, "{anon = true}")), Field(repr=False)
    ] = {}
    """A table of settings for fsspec, such as an object store's endpoint_url."""

    cache: Location = None
    """A folder or URL for work that later runs can reuse. Deleting it costs only time."""

    date: Annotated[dt.date | None, Read(values.optional(values.day))] = None
    """The run's date, today by default. {date} and {date-90d} expand in paths and filters."""

    max_age: Annotated[str | None, Read(values.optional(values.age))] = None
    """Fail the run if the newest training file is older than this, such as "36h"."""

    schedule: Annotated[str | None, Read(values.optional(values.cron_line))] = None
    """A cron line for dasknw schedule, such as "30 2 * * *"."""

    timezone: Annotated[str | None, Read(values.optional(values.zone))] = None
    """The IANA zone of the schedule and of "today", such as "America/New_York"."""

    retries: Annotated[int, Read(lambda v: values.integer(v, 0, 100))] = 2
    """How many times dasknw schedule tries a failed slot again."""

    retry_delay: Annotated[str, Read(values.age)] = "10m"
    """How long it waits before each of those tries."""

    report: Location = None
    """The path of a self-contained HTML report."""

    @model_validator(mode="before")
    @classmethod
    def _spell_out_points(cls, given: Any) -> Any:
        return with_axes(given)

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        if self.grid and self.query:
            raise ValueError("`grid` stands in place of `query`. Give one or the other.")
        if self.max_age and isinstance(self.train, InMemory):
            raise ValueError("`max_age` is the age of files, and `train` is a table. Remove it.")
        return self

    @property
    def has_table(self) -> bool:
        """Whether an input is a table in Python, and not files."""
        return isinstance(self.train, InMemory) or isinstance(self.query, InMemory)

    def urls(self, name: str) -> tuple[str, ...]:
        """Return the paths of an input. A table in Python has none."""
        return () if isinstance(given := getattr(self, name), InMemory) else given

    def without_queries(self) -> Self:
        return self.model_copy(update={"query": (), "grid": {}})

    @property
    def regression(self) -> Regression:
        """The statistical options alone, which hold no path, no secret and no `prefix`."""
        names = (name for name in Regression.model_fields if name != "prefix")
        return Regression.model_construct(**{name: getattr(self, name) for name in names})

    def require(self, *names: str) -> None:
        spared = {"features": self.half_life, "query": self.grid}  # a decaying mean needs none
        if missing := [name for name in names if not (getattr(self, name) or spared.get(name))]:
            flags = ", ".join(f"--{name}" for name in missing)
            raise InputError(
                f"The job has no {', '.join(missing)}. "
                f"Give {'each' if missing[1:] else 'it'} in the job file, as a keyword, or as a "
                f"flag ({flags})."
            )
