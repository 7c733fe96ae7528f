"""Start a cluster of worker processes on this machine, on loopback."""

import asyncio
import logging
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any

import dask
from dask import system
from dask.utils import parse_bytes
from distributed import LocalCluster, Nanny, Status

from dasknw.errors import DasknwError
from dasknw.executors.cluster import ClusterExecutor, log, uncollected
from dasknw.executors.fork_server import PRELOAD
from dasknw.executors.memory import PROCESS_BYTES, memory_limit

SETTINGS = {
    # Dask's threshold makes glibc map and unmap every large array afresh.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
    # `silence_logs` lapses in a worker that is closed while it starts.
    "distributed.nanny.pre-spawn-environ.DASK_LOGGING__DISTRIBUTED": "critical",
    # Tasks are sized to fit, and nothing else would free a paused worker's memory.
    "distributed.worker.memory.pause": False,
    "distributed.worker.profile.enabled": False,
}


def start_local_cluster(workers: int | None, each: str | None) -> ClusterExecutor:
    """Start workers with `each` of memory at most, which together fit beside this process."""
    spare = memory_limit() - PROCESS_BYTES
    asked = parse_bytes(each) if each else spare
    workers = workers or max(1, min(system.CPU_COUNT, spare // asked))
    threads = max(1, system.CPU_COUNT // workers)
    dashboard = sys.stderr.isatty() and bool(find_spec("bokeh"))  # it slows the start
    with ExitStack() as cleanup:
        try:
            # On another thread, as Dask cannot close a cluster whose start Ctrl-C has cut short.
            with _spawning, uncollected(), ThreadPoolExecutor(1) as thread:
                starting = thread.submit(
                    LocalCluster,
                    worker_class=_Nanny,
                    n_workers=workers,
                    preload=[PRELOAD],
                    threads_per_worker=threads,
                    host="127.0.0.1",
                    dashboard_address="127.0.0.1:0",
                    scheduler_kwargs={"dashboard": dashboard},
                    silence_logs=logging.CRITICAL,
                    memory_limit=max(PROCESS_BYTES, min(asked, spare // workers)),
                )
                cleanup.callback(lambda: starting.exception() or starting.result().close())
                cluster = starting.result()
        except RuntimeError as error:
            raise DasknwError(
                f"The local cluster did not start: {error}\n"
                "Try fewer workers, or a larger memory_limit."
            ) from error
        if dashboard:
            log.info("Dask dashboard: %s", cluster.dashboard_link)
        return ClusterExecutor(cluster.scheduler_address, None, cleanup)


class _Nanny(Nanny):
    """It may restart its worker at any time in the cluster's life."""

    @cached_property
    def _turn(self) -> asyncio.Lock:
        return asyncio.Lock()

    async def instantiate(self) -> Any:
        # A worker can die before its start has returned, and Dask's two starts would then mix.
        async with self._turn:
            if self.status in (Status.closing, Status.closed):
                return self.status
            with _spawning:
                return await super().instantiate()


class _Spawning:
    """Changes this process only while workers start, though several may start at once."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(dask.config.set(SETTINGS))
                self._undo.enter_context(_clean_spawning())
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


_spawning = _Spawning()


@contextmanager
def _clean_spawning() -> Iterator[None]:
    """Stop workers from running the user's script again, and undo Dask's edits to `os.environ`."""
    main = sys.modules["__main__"]
    spec, environment = getattr(main, "__spec__", None), os.environ.copy()
    main.__spec__ = ModuleSpec("__main__", None)  # multiprocessing never imports this name
    try:
        yield
    finally:
        main.__spec__ = spec
        leaked = dask.config.get("distributed.nanny.pre-spawn-environ")
        for name in {*leaked, "PYTHONHASHSEED", "__DASK_PARENT_PID"}:
            os.environ.pop(name, None)
            if name in environment:
                os.environ[name] = environment[name]
