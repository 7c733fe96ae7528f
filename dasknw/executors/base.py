"""What every executor does: it runs tasks and counts them, and knows no statistics."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Self

from dasknw.executors.memory import THREAD_BYTES, memory_limit, memory_per_thread
from dasknw.executors.spill import Sender, Spill
from dasknw.progress.meters import is_metered, task_meter

Ref = Any  # stands for a task's result, which stays where it was computed


class Executor:
    """Runs each task at once, in the caller's thread: the quickest way for small work."""

    threads = 1  # tasks that can run at once
    task_seconds = 0.0  # that a scheduler spends on each, one at a time
    start_seconds = 0.0  # that it took to get workers ready
    eager = True  # whether results can be seen before later tasks are submitted
    shared_memory = 0  # bytes for values that tasks share in this process, beyond their own

    @property
    def threads_each(self) -> int:
        """The most tasks that can run at once in one process."""
        return self.threads

    @cached_property
    def memory(self) -> int:
        """The bytes that each running task may count on."""
        return min(THREAD_BYTES, memory_per_thread(memory_limit(), self.threads))

    def submit(self, function: Callable[..., Any], *args: Any, stage: str = "") -> Ref:
        """Run `function(*args)`, with each argument that is a `Ref` replaced by its value.

        Earlier tasks run first, so a tree submitted depth first holds few results at a time.
        The `stage` says how much the task counts in the present meter.
        """
        if stage and is_metered():
            with task_meter(stage):
                return function(*args)
        return function(*args)

    def share(self, value: Any) -> Ref:
        """Return a reference to a value that many tasks need."""
        return value

    def shuffle(self, function: Sender, calls: Sequence[tuple], partitions: int, stage: str) -> Ref:
        """Run `function` on each of these arguments, and return an `Exchange` of their shards."""
        spill = Spill()
        notes = [
            self.submit(spill.send, sender, function, *args, stage=stage)
            for sender, args in enumerate(calls)
        ]
        return self.submit(spill.sent, *notes)

    def gather(self, refs: Sequence[Ref]) -> list[Any]:
        """Wait for these results and fetch them. Raises what a task raised."""
        return list(refs)

    def peak_memory(self) -> dict[str, int]:
        """Return the most bytes that each worker process has held."""
        return {}

    def close(self) -> None:
        """Drop unfinished tasks, and stop whatever this executor started."""

    def reduce(self, merge: Callable[[Any, Any], Any], refs: Iterable[Ref]) -> Ref:
        """Merge results in a binary tree whose shape depends on their count alone."""
        stack: list[tuple[int, Ref]] = []
        for ref in refs:
            height = 0
            while stack and stack[-1][0] == height:
                ref, height = self.submit(merge, stack.pop()[1], ref), height + 1
            stack.append((height, ref))
        ref = stack.pop()[1]
        while stack:
            ref = self.submit(merge, stack.pop()[1], ref)
        return ref

    def stream(self, refs: Iterable[Ref], window: int) -> Iterator[Any]:
        """Gather results in order, drawing on `refs` no further than `window` ahead."""
        refs = iter(refs)
        waiting = list(itertools.islice(refs, window))
        while waiting:
            yield self.gather([waiting.pop(0)])[0]
            waiting += itertools.islice(refs, 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
