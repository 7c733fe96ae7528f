"""Tasks that check training rows and describe them: the work of a survey."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from dasknw.engine.tasks import CHUNK_ROWS, READ_ROWS, Assignment, Partial, States
from dasknw.executors.base import Executor, Ref
from dasknw.model.columns import Columns
from dasknw.model.training_statistics import TrainingStatistics, describe_rows
from dasknw.model.variables import Variables
from dasknw.options import Regression
from dasknw.progress.meters import part, phase
from dasknw.sources.base import Chunk


@dataclass(frozen=True)
class Describer:
    """Describes chunks. The states that it returns hold `TrainingStatistics` at 0, if any."""

    variables: Variables
    columns: Sequence[str]
    batch: int
    among: int = 0  # the rows of all chunks, if each call should keep only its share of a sample

    @classmethod
    def of(cls, variables: Variables, options: Regression, memory: int) -> "Describer":
        # Each column of each batch takes some Python, so wide tables need long batches too.
        columns = options.train_columns
        width = max(2, len({*columns, *variables.targets}))
        batch = max(CHUNK_ROWS // width, min(2 * READ_ROWS, memory // (128 * width)), 1024)
        return cls(variables, columns, batch)

    def states(
        self,
        chunks: Sequence[Chunk],
        then: Callable[[Columns, TrainingStatistics], Any] = lambda *_: None,
    ) -> States:
        """`then` is given each batch once it has been checked, with its statistics."""
        total = sum(chunk.rows for chunk in chunks) or 1

        def described(batch: Columns, origin: str) -> TrainingStatistics:
            with part(len(batch[self.columns[0]]) / total):
                then(batch, found := describe_rows(self.variables, batch, origin))
            return found

        parts = (described(b, c.origin) for c in chunks for b in c.read(self.columns, self.batch))
        if (first := next(parts, None)) is None:
            return {}
        found = Executor().reduce(TrainingStatistics.merged, chain([first], parts))
        return {0: found.thinned(total / self.among) if self.among else found}

    def surveyed(self, shares: Sequence[Assignment], executor: Executor) -> Partial:
        def merged() -> Iterator[Ref]:
            refs = (share.submit(executor, "Surveying", None, self.states) for share in shares)
            yield executor.reduce(Partial.merged, refs)

        return gathered(executor, "Surveying", len(shares), merged())[0]


def gathered(executor: Executor, label: str, tasks: int, refs: Iterable[Ref]) -> list[Any]:
    """Wait for these results, in a phase of so many tasks. Drawing on `refs` submits those."""
    with phase(label) as meter:
        if meter:
            meter.task_sizes = {label: 1 / tasks}
        return executor.gather(list(refs))
