"""One version of one file: its bytes, and the proof that it has not changed."""

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

import pyarrow as pa

from dasknw.errors import DasknwError
from dasknw.sources.storage import (
    StorageOptions,
    is_local,
    open_filesystem,
    reaching,
    redact,
    retry,
)

SMALL_OBJECT_BYTES = 4 << 20  # one request for all of it beats one for each column

# What fsspec's filesystems call these facts.
_TAGS = ("ETag", "etag")
_TIMES = ("LastModified", "last_modified", "mtime", "updated", "created")


@dataclass(frozen=True, slots=True)
class DataFile:
    url: str = field(repr=False)
    size: int
    version: str  # an ETag, or else the modification time
    modified: float = field(compare=False)  # seconds since the epoch; 0 if the store does not say
    storage_options: StorageOptions = field(default=None, repr=False, compare=False)

    @classmethod
    def on_disk(cls, path: str) -> Self:
        status = os.stat(path)
        return cls(path, status.st_size, str(status.st_mtime_ns), status.st_mtime)

    @classmethod
    def in_store(cls, url: str, info: Mapping[str, Any], storage_options: StorageOptions) -> Self:
        moment = next((info[key] for key in _TIMES if info.get(key)), 0.0)
        if isinstance(moment, str):
            moment = datetime.fromisoformat(moment)
        seconds = moment.timestamp() if isinstance(moment, datetime) else float(moment)
        version = next((info[key] for key in _TAGS if info.get(key)), seconds)
        return cls(url, info["size"], str(version), seconds, storage_options)

    @property
    def local(self) -> bool:
        return is_local(self.url)

    @property
    def origin(self) -> str:
        return self.url if self.local else redact(self.url)

    def read(self, start: int, stop: int) -> bytes:
        with reaching(self.url, self.storage_options):
            if self.local:
                with pa.OSFile(self.url) as stream:
                    return stream.read_at(stop - start, start)
            filesystem, path = open_filesystem(self.url, self.storage_options)
            data = retry(filesystem.cat_file, path, start=start, end=stop) if start < stop else b""
        if len(data) != stop - start:
            self.check_unchanged()
            raise DasknwError(
                f"The server of {self.origin} ignores byte ranges. Copy the file first."
            )
        return data

    def open(self) -> pa.NativeFile:
        if self.local:
            return pa.OSFile(self.url)
        if self.size <= SMALL_OBJECT_BYTES:
            return pa.BufferReader(self.read(0, self.size))
        return pa.PythonFile(_RangeRequests(self), "r")

    def check_unchanged(self) -> None:
        with reaching(self.url, self.storage_options):
            try:
                unchanged = self == self._now()
            except FileNotFoundError:
                unchanged = False
        if not unchanged:
            raise self.changed()

    def changed(self) -> DasknwError:
        return DasknwError(
            f"{self.origin} was changed or removed during the run, or this machine cannot see it. "
            "Run again once its writer has finished."
        )

    def _now(self) -> Self:
        if self.local:
            return self.on_disk(self.url)
        filesystem, path = open_filesystem(self.url, self.storage_options)
        return self.in_store(self.url, retry(filesystem.info, path), self.storage_options)


class _RangeRequests(io.RawIOBase):
    """A stream whose every read is one request, retried alone."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        stop = self._file.size if size < 0 else min(self._position + size, self._file.size)
        data = self._file.read(self._position, stop)
        self._position += len(data)
        return data
