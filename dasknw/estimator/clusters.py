"""Local clusters that outlast a call. Estimators with the same settings share one."""

import threading
import weakref
from contextlib import ExitStack

from dasknw.executors.cluster import ClusterExecutor
from dasknw.executors.local_cluster import start_local_cluster
from dasknw.options import Cluster

_CLOSING_SECONDS = 10


class KeptCluster:
    """It runs until nothing refers to it, or Python exits."""

    def __init__(self, settings: Cluster) -> None:
        self.owner = start_local_cluster(settings.workers, settings.memory_limit)
        weakref.finalize(self, _close, self.owner).atexit = False  # Dask closes it then

    def executor(self) -> ClusterExecutor:
        """Return an executor for one call. Closing it leaves the cluster running."""
        return ClusterExecutor(self.owner.client, None, ExitStack())


_running = weakref.WeakValueDictionary[tuple, KeptCluster]()
_lock = threading.Lock()


def kept_cluster(settings: Cluster) -> KeptCluster:
    with _lock:
        cluster = _running.get(key := (settings.workers, settings.memory_limit))
        if cluster is None or cluster.owner.client.status != "running":
            cluster = _running[key] = KeptCluster(settings)
        return cluster


def _close(owner: ClusterExecutor) -> None:
    """Garbage may be collected on the cluster's own thread, which must not wait for itself."""
    closing = threading.Thread(target=owner.close)
    closing.start()
    if threading.current_thread() is threading.main_thread():
        closing.join(_CLOSING_SECONDS)
