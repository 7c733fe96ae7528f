"""Runs tasks on the threads of this process."""

import heapq
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from dask import system

from dasknw.executors.base import Executor, Ref
from dasknw.executors.memory import memory_limit, reuse_freed_arrays
from dasknw.progress.meters import Meter, task_meter


class Threads(Executor):
    """Uses every core, with no server. Of the tasks whose inputs are ready, the earliest runs."""

    def __init__(self) -> None:
        reuse_freed_arrays()
        self.threads = system.CPU_COUNT  # as affinity and a container's quota allow
        self.shared_memory = memory_limit() // 3
        self._pool = ThreadPoolExecutor(self.threads, "dasknw")
        self._ready: list[tuple[int, Future, Callable[..., Any], tuple]] = []
        self._tickets = itertools.count()
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, function: Callable[..., Any], *args: Any, stage: str = "") -> Ref:
        future: Future = Future()
        function = partial(_metered, task_meter(stage, lambda: self._closed), function)
        # The task is held in a list that is emptied when it is queued. Finished futures keep their
        # callbacks, which would otherwise keep its arguments in memory.
        self._release([(next(self._tickets), future, function, args)])
        return future

    def _release(self, held: list) -> None:
        for arg in held[0][3]:
            if isinstance(arg, Future) and not arg.done():
                arg.add_done_callback(lambda _: self._release(held))
                return
        with self._lock:
            if not self._closed:
                heapq.heappush(self._ready, held.pop())
                self._pool.submit(self._run_earliest)

    def _run_earliest(self) -> None:
        with self._lock:
            _, future, function, args = heapq.heappop(self._ready)
        try:
            future.set_result(function(*self.gather(args)))
        except BaseException as error:
            future.set_exception(error)

    def gather(self, refs: Sequence[Ref]) -> list[Any]:
        return [ref.result() if isinstance(ref, Future) else ref for ref in refs]

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._pool.shutdown(cancel_futures=True)


def _metered(meter: Meter, function: Callable[..., Any], *args: Any) -> Any:
    with meter:
        return function(*args)
