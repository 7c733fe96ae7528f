"""A shuffle within one process, through a temporary file."""

import itertools
import os
import pickle
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Protocol

import dask

from dasknw.errors import DasknwError

_VALUES_EACH = 64  # that share a file, since a process may open only so many

Shards = Mapping[int, Any]  # by partition
Sender = Callable[..., tuple[Shards | Iterator[Shards], Any]]  # returns them, and a note


def in_batches(shards: Shards | Iterator[Shards]) -> Iterator[Shards]:
    """A sender with more than it should hold at once yields its shards."""
    return iter([shards]) if isinstance(shards, Mapping) else shards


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
        for partition, shard in (item for batch in in_batches(shards) for item in batch.items()):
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

    def size(self, partition: int) -> int:
        return sum(size for *_, size in self._places[partition])

    def _read(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)


class OnDisk:
    """A task's result that waits in a file. Dask may move it or lose it, as it may any other."""

    _lock, _numbers = threading.Lock(), itertools.count()
    _files: ClassVar = weakref.WeakValueDictionary[tuple[int, int], Spill]()

    def __init__(self, value: Any) -> None:
        with self._lock:
            self._number = next(self._numbers)
            key = os.getpid(), self._number // _VALUES_EACH
            self._spill = self._files.get(key) or self._files.setdefault(key, Spill())
        self._spill.send(0, lambda: ({self._number: value}, None))

    def load(self) -> Any:
        return self._spill.receive(self._number)[0]

    def __reduce__(self) -> tuple:
        return OnDisk, (self.load(),)

    def __sizeof__(self) -> int:
        """What it would cost to move, so that the tasks that read it run where it is."""
        return self._spill.size(self._number)


def out_of_disk(place: str) -> DasknwError:
    return DasknwError(
        f"The shuffle cannot write to {place}.\nIt needs room for the columns that the job uses, "
        "and for its results. DASK_TEMPORARY_DIRECTORY names another folder."
    )
