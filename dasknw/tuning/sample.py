"""A sample of the training rows that depends on their content alone, never on their layout.

Each row is hashed, and the distinct rows with the least hashes are kept, with their counts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from dasknw.engine.run import Run
from dasknw.engine.tasks import READ_ROWS, chunks_for, cut, reading_tasks
from dasknw.model.columns import Columns, concatenated, positive, take
from dasknw.model.hashing import hashes
from dasknw.model.variables import Variables
from dasknw.options import Regression
from dasknw.sources.base import Chunk

MOST_ROWS = 200_000
_MOST_VALUES = 4_000_000
_NO_LIMIT = np.uint64(2**64 - 1)


@dataclass(frozen=True)
class Sample:
    """Distinct training rows. Each array has one entry for each."""

    columns: Columns
    keys: np.ndarray  # hashes of the rows, ascending, so that any first few are a sample too
    counts: np.ndarray  # of the identical training rows that each stands for
    positions: np.ndarray  # of one of those, in `numbered_chunks`
    limit: np.uint64 = _NO_LIMIT  # rows with greater keys were passed over

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def share(self) -> float:
        """Of all distinct rows."""
        return float(self.limit) / float(_NO_LIMIT)

    def take(self, at: np.ndarray) -> "Sample":
        columns = take(self.columns, at)
        return Sample(columns, self.keys[at], self.counts[at], self.positions[at], self.limit)

    def thinned(self, rows: int) -> "Sample":
        """Return about this many rows, as a table of their own."""
        chance = min(rows / self.counts.sum(), 1)
        counts = np.random.default_rng(0).binomial(self.counts, chance)
        return replace(self, counts=counts, limit=_NO_LIMIT).take(np.flatnonzero(counts))


def identifying(variables: Variables, options: Regression) -> tuple[str, ...]:
    """Return the columns that tell rows apart. An ignored feature can only be `forward`'s clock."""
    used = {*variables.required, *options.target, variables.weight, variables.exposure}
    used.add(options.validation_group)
    return tuple(n for n in variables.types if n in used or options.validation == "forward")


def numbered_chunks(run: Run) -> tuple[list[tuple[Chunk, int]], int]:
    """Return chunks with the position of each one's first row, and how many tasks share them."""
    source = run.source
    chunks, tasks = chunks_for(source, reading_tasks(source, run.executor), cached=False)
    starts = accumulate((chunk.rows for chunk in chunks), initial=0)
    return list(zip(chunks, starts, strict=False)), tasks


def draw(run: Run, options: Regression) -> Sample:
    """Sample the rows that have every feature, a target and some weight, in one pass."""
    executor, variables = run.executor, run.model.variables
    size = min(MOST_ROWS, _MOST_VALUES // len(variables.types))
    chunks, tasks = numbered_chunks(run)
    shares = (zip(*part, strict=True) for part in cut(chunks, tasks, lambda pair: pair[0].rows))
    how = variables, identifying(variables, options), size
    refs = (
        executor.submit(_draw, run.source.send(part, executor), starts, *how, stage="Sampling")
        for part, starts in shares
    )
    [[sample]] = executor.gather([executor.reduce(lambda a, b: _least(a + b, size), refs)])
    return sample


def _draw(
    chunks: Sequence[Chunk],
    starts: Sequence[int],
    variables: Variables,
    hashed: Sequence[str],
    size: int,
) -> list[Sample]:
    """Return one sample, or none if filters left nothing to read."""
    parts: list[Sample] = []
    limit, names = _NO_LIMIT, list(variables.types)
    for chunk, start in zip(chunks, starts, strict=True):
        for batch in chunk.read(names, READ_ROWS):
            keys = hashes(variables, batch, hashed)
            at = np.flatnonzero(keys <= limit)
            part = Sample(take(batch, at), keys[at], np.ones_like(at), start + at, limit)
            values, _ = variables.read(part.columns)
            if variables.weight:
                values[variables.weight] = positive(values[variables.weight])
            usable = variables.usable(values)
            parts.append(part if usable is None else part.take(np.flatnonzero(usable)))
            start += len(keys)
            if sum(map(len, parts)) > 2 * size:
                parts = _least(parts, size)
                limit = parts[0].limit
    return _least(parts, size)


def _least(parts: list[Sample], size: int) -> list[Sample]:
    """Merge samples into one of at most `size` distinct rows."""
    if not any(map(len, parts)):
        return []
    keys, counts, positions = (
        np.concatenate([getattr(part, field) for part in parts])
        for field in ("keys", "counts", "positions")
    )
    order = np.argsort(keys)
    keys = keys[order]
    firsts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
    counts = np.add.reduceat(counts[order], firsts)[:size]
    limit = keys[firsts[size - 1]] if len(firsts) > size else min(part.limit for part in parts)
    columns, kept = concatenated([part.columns for part in parts]), order[firsts[:size]]
    return [Sample(take(columns, kept), keys[firsts[:size]], counts, positions[kept], limit)]
