"""Decide where a run computes, without importing Dask unless a cluster is involved."""

import functools
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from dasknw.engine.executors import Executor, Progress, Threads
from dasknw.options import Cluster


def open_executor(
    cluster: Cluster,
    *,
    progress: Progress | None = None,
    paths: Sequence[str] = (),
    storage_options: Mapping[str, Any] | None = None,
    small: bool = False,
) -> Executor:
    """Return the executor that the options ask for, to be used as a context manager.

    Workers must be able to see `paths`. Without a cluster, `small` work stays in this thread.
    """
    if cluster.workers or cluster.memory_limit:
        from dasknw.engine.cluster_local import start_local_cluster

        return start_local_cluster(cluster.workers, cluster.memory_limit, progress)

    if not cluster.scheduler and _inside_task():
        return Executor()  # a task that waits for other tasks can starve its own cluster
    if scheduler := cluster.scheduler or _current_client() or _configured_address():
        from dasknw.engine.cluster import join_cluster

        return join_cluster(scheduler, progress, paths, storage_options or {})
    return Executor() if small else Threads(progress)


def _inside_task() -> bool:
    return _ask_distributed("get_worker") is not None


def _current_client() -> Any:
    client = _ask_distributed("default_client")
    return None if client is None or client.asynchronous else client


def _ask_distributed(getter: str) -> Any:
    """A process that never imported distributed has neither a client nor a worker."""
    if "distributed" not in sys.modules:
        return None
    import distributed

    try:
        return getattr(distributed, getter)()
    except ValueError:
        return None


def _configured_address() -> str | None:
    if "dask" not in sys.modules and not _dask_has_settings():
        return None
    import dask

    return dask.config.get("scheduler-address", None)


@functools.cache
def _dask_has_settings() -> bool:
    folders = ("/etc/dask", f"{sys.prefix}/etc/dask", os.path.expanduser("~/.config/dask"))
    return any(name.startswith("DASK_") for name in os.environ) or any(map(os.path.exists, folders))
