"""A shuffle within one process, through a temporary file."""

import pickle
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import dask

from dasknw.errors import DasknwError

Sender = Callable[..., tuple[Mapping[int, Any], Any]]  # returns shards by partition, and a note


class Exchange(Protocol):
    """A shuffle whose shards have all been sent."""

    notes: tuple[Any, ...]  # of each sender

    def receive(self, partition: int) -> list[Any]:
        """Return a partition's shards, in the order of their senders. Only a task may call it."""


class Spill:
    """The file has no name, so even a killed process leaves no rows behind."""

    notes: tuple[Any, ...] = ()

    def __init__(self) -> None:
        self._folder = dask.config.get("temporary-directory", None) or tempfile.gettempdir()
        self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
        self._places: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def send(self, sender: int, function: Sender, *args: Any) -> Any:
        shards, note = function(*args)
        for partition, shard in shards.items():
            rest = memoryview(pickle.dumps(shard, pickle.HIGHEST_PROTOCOL))
            with self._lock:
                self._places[partition].append((sender, self._file.seek(0, 2), len(rest)))
                try:
                    while rest:
                        rest = rest[self._file.write(rest) :]
                except OSError as error:
                    raise out_of_disk(f"{self._folder} ({error.strerror})") from error
        return note

    def sent(self, *notes: Any) -> "Spill":
        self.notes = notes
        return self

    def receive(self, partition: int) -> list[Any]:
        return [pickle.loads(self._read(*at)) for _, *at in sorted(self._places[partition])]

    def _read(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)


def out_of_disk(place: str) -> DasknwError:
    return DasknwError(
        f"The shuffle cannot write to {place}.\nIt needs room for the columns that the job uses, "
        "and for its results. DASK_TEMPORARY_DIRECTORY names another folder."
    )
