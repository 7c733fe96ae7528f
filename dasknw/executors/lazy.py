"""An executor that builds a Dask graph, so that Dask collections are read where they live."""

import itertools
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dask import system
from dask.delayed import Delayed
from dask.task_spec import DataNode, Task, TaskRef
from dask.typing import Key
from dask.utils import funcname

from dasknw.executors.base import Executor, Ref
from dasknw.executors.memory import THREAD_BYTES, memory_per_thread
from dasknw.executors.spill import Sender

Graph = Mapping[Key, Any]


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """The result of one task: one of ours, or a partition in a collection's own graph."""

    key: Key
    graph: Graph  # that holds the task
    inputs: Sequence["Node"] = ()  # the results that it needs from other graphs


class Lazy(Executor):
    """Computes nothing before `gather`, which uses the cluster of `host` or Dask's scheduler."""

    eager = False

    def __init__(self, host: Executor | None = None, token: str | None = None) -> None:
        self._token, self._count = token or uuid.uuid4().hex, itertools.count()
        self._client = getattr(host, "client", None)
        self.threads = system.CPU_COUNT
        if host and self._client:
            self.threads, self.memory = host.threads, host.memory

    @classmethod
    def for_later(cls) -> "Lazy":
        """Return one that plans for the current client's workers, and does not wait for any."""
        lazy, workers = cls(), []
        if distributed := sys.modules.get("distributed"):
            with suppress(ValueError):  # there is no client
                workers = distributed.Client.current().scheduler_info().get("workers", {}).values()
        limited = (each for each in workers if each["memory_limit"])
        shares = (memory_per_thread(each["memory_limit"], each["nthreads"]) for each in limited)
        lazy.memory = min(THREAD_BYTES, min(shares, default=lazy.memory))
        return lazy

    def named(self, token: str) -> "Lazy":
        """Return one like this, whose keys hold the token."""
        lazy = Lazy(token=token)
        lazy.threads, lazy.memory = self.threads, self.memory
        return lazy

    def submit(self, function: Callable[..., Any], *args: Any, stage: str = "") -> Node:
        inputs = [arg for arg in args if isinstance(arg, Node)]
        refs = (TaskRef(arg.key) if isinstance(arg, Node) else arg for arg in args)
        key = self._key(stage or funcname(function))
        return Node(key, {key: Task(key, function, *refs)}, inputs)

    def share(self, value: Any) -> Node:
        key = self._key("shared")
        return Node(key, {key: DataNode(key, value)})

    def shuffle(
        self, function: Sender, calls: Sequence[tuple], partitions: int, stage: str
    ) -> Node:
        from dasknw.executors import p2p, posts

        name = self._key("shuffle")
        post = Node(posts.KEY, {posts.KEY: Task(posts.KEY, posts.opened)})
        sent = [
            self.submit(posts.send, post, name, sender, function, *args, stage=stage)
            for sender, args in enumerate(calls)
        ]
        notes = (TaskRef(node.key) for node in sent)
        task = p2p.barrier_task(name, partitions, posts.barrier, name, *notes)
        return Node(task.key, {task.key: task}, sent)

    def gather(self, refs: Sequence[Ref]) -> list[Any]:
        nodes = [ref for ref in refs if isinstance(ref, Node)]
        # One result, because Dask would look for collections and keys inside a list of them.
        together = self.submit(lambda *values: values, *nodes, stage="gather")
        delayed = Delayed(together.key, graph_of([together]))
        values = iter(delayed.compute(scheduler=self._client))
        return [next(values) if isinstance(ref, Node) else ref for ref in refs]

    def stream(self, refs: Iterable[Ref], window: int) -> Iterator[Any]:
        # Dask keeps nothing from one gather to the next, so shared work would be done again.
        return iter(self.gather(list(refs)))

    def _key(self, name: str) -> str:
        """The same token gives the same keys, so that a graph that is built twice is one graph."""
        return f"{name}-{self._token}-{next(self._count)}"


def graph_of(nodes: Iterable[Node]) -> dict:
    """Return one graph with every task that these results need."""
    graphs: dict[int, Graph] = {}
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if id(node.graph) not in graphs:
            graphs[id(node.graph)] = node.graph
            waiting += node.inputs
    return {key: task for graph in graphs.values() for key, task in graph.items()}
