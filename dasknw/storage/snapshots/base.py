"""What a job needs to know of a table, whatever its format."""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import ValidationError

from dasknw.errors import InputError
from dasknw.storage.files import DataFile
from dasknw.storage.requests import StorageOptions, redact
from dasknw.storage.snapshots.columns import Column


class Transform(NamedTuple):
    """A function of a column, such as its month or hash bucket, that files are partitioned by."""

    name: str  # in the names of folders, such as at_month
    apply: Callable[[pa.Scalar], Any]
    spell: Callable[[Any], str]  # a value as folders have it, such as 2024-01
    monotone: bool
    values: dict[int, Any]  # by the number of each file that is partitioned by it


@dataclass(eq=False, repr=False)
class Snapshot:
    """One version of a table. Lists have an item for each of its data files."""

    name: str  # for messages, free of secrets
    storage_options: StorageOptions
    location: str  # its folder
    identity: str  # the table's UUID
    described: dict[str, Any]  # for the run's record
    columns: dict[str, Column]
    files: list[DataFile] = field(default_factory=list)
    constants: list[dict[str, Any]] = field(default_factory=list)  # by partition column
    order: list[tuple] = field(default_factory=list)  # to sort by: the partition, then the age

    def bounds(self, column: Column) -> tuple[pa.Array, pa.Array] | None:
        """Return the log's lower and upper bound on the column in each file, null if unknown."""
        raise NotImplementedError

    def transforms(self, column: Column) -> Iterator[Transform]:
        return iter(())

    def deleted(self, chosen: Sequence[int]) -> Callable[[int], np.ndarray | None]:
        """Return a function from any of these files' numbers to its deleted rows' positions."""
        raise NotImplementedError

    def data_file(self, url: str, size: int, modified: float) -> DataFile:
        """A table never rewrites a file, so the store need not be asked about it."""
        options = self.storage_options
        return DataFile(url, size, "", self.identity, True, modified, storage_options=options)

    def places(self) -> list[str]:
        """Return its folder, and a file from each other folder that holds some of its rows."""
        outside = (file.url for file in self.files if not file.url.startswith(f"{self.location}/"))
        return [self.location, *{posixpath.dirname(url): url for url in outside}.values()]

    def refusal(self, reason: str) -> InputError:
        return InputError(redact(f"Cannot read {self.name}: {reason}", self.storage_options))


def cause(error: BaseException) -> str:
    """Put a library's error in one line. Parsers go on to quote their input, secrets included."""
    if mark := getattr(error, "problem_mark", None):  # PyIceberg reads this file when imported
        return f"PyIceberg cannot read .pyiceberg.yaml at line {mark.line + 1}. Try quotes there."
    for each in (error, error.__cause__):
        if isinstance(each, ValidationError):
            first = each.errors()[0]
            place = ".".join(map(str, first["loc"]))
            return f"PyIceberg does not accept its metadata ({place}): {first['msg']}"
    first_line, *_ = str(error).strip().split("\n")
    return f"{type(error).__name__}: {first_line}"
