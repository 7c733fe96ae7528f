"""Carries the shuffles of a lazy graph, in the way that suits whichever scheduler comes to run it.

A *post* has two steps, for a shuffle of any name: each sender calls `send`, and then one task gives
all that they returned to `barrier`, which returns the `Exchange`.
"""

import threading
from collections import defaultdict
from typing import Any, NamedTuple

from distributed import get_worker

from dasknw.executors import p2p
from dasknw.executors.spill import Exchange, Sender, Shards, Spill, in_batches

KEY = "dasknw-post"  # of the one task that serves all of a graph's shuffles


def opened() -> Any:
    try:
        running = get_worker().get_current_task()
    except ValueError:
        return _Files()
    # Otherwise the cluster has not seen our keys, as when one of its tasks computes the graph.
    return _Peers() if running == KEY else _Results()


def send(post: Any, *args: Any) -> tuple[Any, Any]:
    return post, post.send(*args)


def barrier(name: str, *sent: tuple[Any, Any]) -> Exchange:
    """The post comes from a sender, as a shuffle that starts again drops its barrier's inputs."""
    posts, notes = zip(*sent, strict=True)
    return posts[0].barrier(name, *notes)


class _Peers:
    send, barrier = staticmethod(p2p.send), staticmethod(p2p.barrier)


class _Files:
    """For the threads of one process."""

    def __init__(self) -> None:
        self._spills, self._lock = defaultdict[str, Spill](Spill), threading.Lock()

    def send(self, name: str, sender: int, function: Sender, *args: Any) -> Any:
        with self._lock:
            spill = self._spills[name]
        return spill.send(sender, function, *args)

    def barrier(self, name: str, *notes: Any) -> Spill:
        return self._spills.pop(name).sent(*notes)

    def __reduce__(self) -> tuple:
        """Dask's multiprocessing scheduler gives each task a copy, and copies share no file."""
        return _Results, ()


class _Results:
    """For processes that share nothing. Shards are the results of tasks, and stay in memory."""

    def send(self, name: str, sender: int, function: Sender, *args: Any) -> Any:
        shards, note = function(*args)
        return list(in_batches(shards)), note

    def barrier(self, name: str, *sent: tuple[list[Shards], Any]) -> "_Held":
        return _Held(*zip(*sent, strict=True))


class _Held(NamedTuple):
    shards: tuple[list[Shards], ...]
    notes: tuple[Any, ...]

    def receive(self, partition: int) -> list[Any]:
        return [each[partition] for sent in self.shards for each in sent if partition in each]
