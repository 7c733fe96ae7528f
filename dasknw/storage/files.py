"""One version of one file: its bytes, and the proof that it has not changed."""

import io
import os
import platform
import re
import secrets
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

import pyarrow as pa

from dasknw.errors import DasknwError
from dasknw.storage.filesystems import is_local, open_filesystem
from dasknw.storage.requests import StorageOptions, reaching, redact, retry

SMALL_OBJECT_BYTES = 4 << 20  # one request for all of it beats one for each column

# What fsspec's filesystems call a file's time.
_TIMES = "LastModified Last-Modified last_modified mtime modify date_time updated created"


@dataclass(frozen=True, slots=True)
class DataFile:
    url: str = field(repr=False)
    size: int
    tag: str  # an ETag, or else the modification time: the same from any machine, if not empty
    # What the cache knows the file by. It is `trusted` if it must change whenever the bytes do,
    # and is otherwise a random value, new at each listing.
    version: str = field(repr=False)
    trusted: bool
    modified: float  # seconds since the epoch; 0 if the store does not say
    ctime: int = 0  # in nanoseconds, as `host` sees it
    host: str = ""
    storage_options: StorageOptions = field(default=None, repr=False, compare=False)

    @classmethod
    def on_disk(cls, path: str) -> Self:
        status = os.stat(path)
        # `cp -p` and tar set the modification time, but nothing can set ctime.
        tag, ctime = str(status.st_mtime_ns), status.st_ctime_ns
        version = f"{tag} {ctime} {status.st_ino}"
        return cls(
            path, status.st_size, tag, version, True, status.st_mtime, ctime, platform.node()
        )

    @classmethod
    def in_store(cls, url: str, info: Mapping[str, Any], storage_options: StorageOptions) -> Self:
        size, etag = info["size"], str(info.get("ETag") or info.get("etag") or "")
        if size is None:
            raise DasknwError(f"The server of {redact(url)} gives no size. Copy the file first.")
        modified = _seconds(next(filter(None, map(info.get, _TIMES.split())), 0))
        # Web servers such as nginx and Apache make an ETag of the time and size alone.
        weak = etag.startswith("W/") or {f"{size:x}", str(size)} & set(re.split('["-]', etag))
        trusted = bool(etag and not weak)
        version = f"{etag} {url}" if trusted else secrets.token_hex(16)
        # Some web servers give the present moment as every file's time.
        dynamic = "Last-Modified" in info and modified > time.time() - 60
        tag = etag or ("" if dynamic else str(info.get("CRC", modified)))
        return cls(url, size, tag, version, trusted, modified, storage_options=storage_options)

    @property
    def local(self) -> bool:
        return is_local(self.url)

    @property
    def origin(self) -> str:
        return self.url if self.local else redact(self.url)

    @property
    def path(self) -> str:
        """The URL as far as the file's name, without a query or the archive that holds it."""
        end = r"\?" if self.url.startswith("http") else "::(?=.*://|/)"
        return self.url if self.local else re.split(end, self.url)[0]

    def read(self, start: int, stop: int) -> bytes:
        data = self._fetch(start, stop)
        return data[start:stop] if len(data) == self.size else data

    def _fetch(self, start: int, stop: int) -> bytes:
        """Return these bytes, or the whole file if its server ignores ranges."""
        with reaching(self.url, self.storage_options):
            if self.local:
                with pa.OSFile(self.url) as stream:
                    return stream.read_at(stop - start, start)
            filesystem, path = open_filesystem(self.url, self.storage_options)
            data = retry(filesystem.cat_file, path, start=start, end=stop) if start < stop else b""
        if len(data) not in (stop - start, self.size):
            raise self.changed()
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
                now = self._now()
            except FileNotFoundError:
                raise self.changed() from None
        # Another machine may see a copy of the file, which has a ctime of its own.
        rewritten = now.host == self.host and now.ctime != self.ctime
        if rewritten or now.size != self.size or self.tag not in ("", now.tag):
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


def outwait_clock(files: Iterable[DataFile]) -> None:
    """Wait until any further write to these files must change their ctime."""
    ctime = max((file.ctime for file in files), default=0) / 1e9
    tick = 2 if ctime.is_integer() else 0.02  # some disks keep only whole or even seconds
    time.sleep(min(max(ctime + tick - time.time(), 0), tick))


def _seconds(moment: Any) -> float:
    match moment:
        case datetime():
            return moment.timestamp()
        case tuple():  # a zip archive's
            return datetime(*moment).timestamp()
        case str():
            from email.utils import parsedate_to_datetime

            iso = re.sub(r"^(\d{8})(\d{6}).*", r"\1T\2Z", moment)  # FTP's
            for parse in (datetime.fromisoformat, parsedate_to_datetime):
                with suppress(ValueError):
                    return parse(iso).timestamp()
            return 0
    return float(moment)


class _RangeRequests(io.RawIOBase):
    """A stream whose every read is one request, retried alone."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._position = 0
        self._whole = b""

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        stop = self._file.size if size < 0 else min(self._position + size, self._file.size)
        data = self._whole or self._file._fetch(self._position, stop)
        if len(data) == self._file.size:
            self._whole, data = data, data[self._position : stop]
        self._position += len(data)
        return data
