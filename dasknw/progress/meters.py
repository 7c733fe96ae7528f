"""Meters count the share of some work that is done, and pass it up to the work that holds it.

A job has *phases*, such as tuning, which hold passes over the rows, which hold tasks, batches and
so on. Each asks only for a `part` of the present meter. That is also where a stopped job ends.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

_SLICE_SECONDS = 0.25
_BRIEF_SECONDS = 0.005  # shorter calls would leave threads queueing for Python's lock
_lock = threading.Lock()
_UNMETERED = nullcontext()


class Stopped(BaseException):
    """Ends a task whose job has ended. It is no `Exception`, so that nothing tries it again."""


class Meter:
    """The work of `size` in its `whole`. While it is entered, it is this thread's present meter."""

    def __init__(
        self, whole: "Meter | None" = None, size: float = 0, stopped: Callable[[], bool] = bool
    ) -> None:
        self.whole, self.size, self.stopped, self.done = whole, size, stopped, 0.0
        self.task_sizes: Mapping[str, float] = {}  # by stage

    def reach(self, share: float) -> None:
        with _lock:
            meter: Meter | None = self
            gain = share - self.done
            while meter and (gain := min(gain, 1 - meter.done)) > 0:
                meter.done += gain
                gain *= meter.size
                meter = meter.whole

    def __enter__(self) -> "Meter":
        if self.stopped():
            raise Stopped
        self._outer = _present.set(self)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        _present.reset(self._outer)
        if not error:
            self.reach(1)


class Phase(Meter):
    """Work that is shown under a name."""

    def __init__(self, label: str) -> None:
        super().__init__()
        self.label, self.started = label, time.monotonic()


_present: ContextVar[Meter | None] = ContextVar("meter", default=None)
_listener: ContextVar[Callable[[Phase], None] | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Callable[[Phase], None]) -> Iterator[None]:
    """Give the listener each phase that this thread begins."""
    outer = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(outer)


def phase(label: str) -> AbstractContextManager[Any]:
    """Begin a phase, and give its meter if anyone listens. Within another it is only a part."""
    if whole := _present.get():
        return part(0 if isinstance(whole, Phase) else 1)
    if not (listener := _listener.get()):
        return _UNMETERED
    listener(begun := Phase(label))
    return begun


def part(size: float) -> AbstractContextManager[Any]:
    """Count what follows as this share of the present work."""
    whole = _present.get()
    return Meter(whole, size, whole.stopped) if whole else _UNMETERED


def guessed_part(size: float) -> AbstractContextManager[Any]:
    """As `part`, where the number of parts is unknown. It leaves some room for the next."""
    whole = _present.get()
    return part(min(size, (1 - whole.done) / 3)) if whole else _UNMETERED


def task_meter(stage: str, stopped: Callable[[], bool] | None = None) -> Meter:
    """Return the meter of a task, which may be entered in another thread."""
    whole = _present.get() or Meter()
    return Meter(whole, whole.task_sizes.get(stage, 0), stopped or whole.stopped)


def is_metered() -> bool:
    return _present.get() is not None


def check_stopped() -> None:
    if (meter := _present.get()) and meter.stopped():
        raise Stopped


def in_slices(work: Callable[[slice], None], count: int, first: int) -> None:
    """Do `count` items in short calls, as compiled code can neither report nor be interrupted."""
    start, size, most = 0, first, max(first, count // 16)
    while start < count:
        began, stop = time.perf_counter(), min(start + size, count)
        with part((stop - start) / count):
            work(slice(start, stop))
        rate = size / (time.perf_counter() - began + 1e-9)
        cautious = min(rate * _SLICE_SECONDS + 1, 8 * size, most)  # later items may be far slower
        start, size = stop, int(max(cautious, rate * _BRIEF_SECONDS))
