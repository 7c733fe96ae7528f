"""Submits passes over the training rows: a task for each share of them, merged in a tree."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dasknw.engine.plan import Plan
from dasknw.engine.tasks import Assignment, Partial, States, batches
from dasknw.executors.base import Executor, Ref
from dasknw.model.encoder import Encoder
from dasknw.progress.meters import part
from dasknw.routes.base import Accumulator
from dasknw.sources.base import Chunk


class Graph:
    """What the stages of one job share while they submit its tasks."""

    def __init__(self, plan: Plan, executor: Executor) -> None:
        self.plan, self.executor, self.submit = plan, executor, executor.submit
        self.routes = executor.share(plan.routes)
        self._assignments: dict[tuple, list[Assignment]] = {}
        # Results that later blocks use again.
        self.kept = dict(plan.ahead or ()) if plan.kept is None else plan.kept

    def assignments(self, tasks: int, entry_bytes: float | None = None) -> list[Assignment]:
        if (key := (tasks, entry_bytes)) not in self._assignments:
            self._assignments[key] = self.plan.assignments(*key)
        return self._assignments[key]

    def tasks(
        self, label: str, assignments: list[Assignment], work: Callable[..., States], *args: Any
    ) -> Iterator[Ref]:
        """Run `work(chunks, routes, *args, batch)` on each share of the rows."""
        encoding, args = self.plan.run.model.encoding, (self.routes, *args, self.plan.batch)
        return (each.submit(self.executor, label, encoding, work, *args) for each in assignments)

    def collected(self, work: Callable[..., States], *args: Any) -> Ref:
        """Merge the states of one pass that only reads, as for an index of the rows."""
        shares = self.assignments(self.plan.summary_tasks(1))
        return self.merged(self.tasks("Indexing", shares, work, *args))

    def merged(self, refs: Iterable[Ref]) -> Ref:
        return self.executor.reduce(Partial.merged, refs)


def accumulate(
    chunks: Sequence[Chunk], takers: Mapping[int, tuple[Encoder, Accumulator]], batch: int
) -> States:
    """Read the chunks once, and encode each batch once for all the fits that encode it alike."""
    alike: dict[tuple, tuple[Encoder, list[Accumulator]]] = {}
    for encoder, accumulator in takers.values():
        key = encoder.identity if len(takers) > 1 else ()
        alike.setdefault(key, (encoder, []))[1].append(accumulator)
    names = list(dict.fromkeys(n for encoder, _ in alike.values() for n in encoder.train_columns))
    total = sum(chunk.rows for chunk in chunks) * len(takers) or 1
    for pieces in batches(chunks if takers else (), names, batch):
        share = sum(len(piece[names[0]]) for piece in pieces) / total
        for encoder, accumulators in alike.values():
            rows = encoder.rows(pieces)
            for accumulator in accumulators:
                with part(share):
                    accumulator.add(rows)
    return {at: accumulator.state for at, (_, accumulator) in takers.items()}
