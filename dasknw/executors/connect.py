"""Decide where a run computes, without importing `distributed` unless a cluster is involved."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import dask

from dasknw.executors.base import Executor
from dasknw.executors.memory import memory_limit, memory_per_thread
from dasknw.executors.threads import Threads
from dasknw.options import Cluster


def open_executor(
    cluster: Cluster,
    paths: Sequence[str] = (),
    storage_options: Mapping[str, Any] | None = None,
    small: bool = False,
) -> Executor:
    """Return the executor that the options ask for, to be used as a context manager.

    Workers must be able to see `paths`. Without a cluster, `small` work stays in this thread.
    """
    if cluster.workers or cluster.memory_limit:
        from dasknw.executors.local_cluster import start_local_cluster

        return start_local_cluster(cluster.workers, cluster.memory_limit)

    scheduler = cluster.scheduler
    # A process that never imported distributed has neither a worker nor a client.
    if not scheduler and (distributed := sys.modules.get("distributed")):
        with suppress(ValueError):
            return _inside(distributed.get_worker())
        with suppress(ValueError):
            client = distributed.Client.current()
            scheduler = None if client.asynchronous else client
    if scheduler := scheduler or dask.config.get("scheduler-address", None):
        from dasknw.executors.cluster import ClusterExecutor
        from dasknw.executors.cluster_checks import worker_check

        return ClusterExecutor(scheduler, worker_check(paths, storage_options), ExitStack())
    return Executor() if small else Threads()


def _inside(worker: Any) -> Executor:
    """Compute in the calling task, since one that waits for other tasks can starve its cluster."""
    inline, limit = Executor(), worker.memory_manager.memory_limit or memory_limit()
    inline.memory = min(inline.memory, memory_per_thread(limit, worker.state.nthreads))
    return inline
