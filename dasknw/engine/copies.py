"""Chunks that are read from a packed copy in the cache, so that a night opens no old file.

From a copy a run can make a summary again, or read only the leaves near a few queries.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dasknw.cache.leaves import Leaves, in_leaves, no_leaves
from dasknw.cache.store import Cache
from dasknw.engine.tasks import READ_ROWS
from dasknw.model.columns import Columns, concatenated
from dasknw.model.fit import Fit
from dasknw.sources.base import Chunk

MOST_SHARE = 0.9  # of a chunk's bytes in its file. A larger copy is not kept
_COPIES = 5  # of a chunk's rows are in memory while it is packed
WORDS = "-0"  # ends the key of a copy's packed rows

# Flags the leaves to read. It may first read some others, through its second argument.
Chooser = Callable[[Leaves, Callable[[np.ndarray], list[Columns]]], np.ndarray]


def shape_of(fit: Fit) -> Hashable:
    """Equal for fits that can share copies, whatever their bandwidths and statistics."""
    geometry, variables = fit.encoder.geometry, fit.variables
    axes = *geometry.features, geometry.metric, fit.layout.axes
    return axes, variables.metric, variables.required, *fit.options.train_columns


def can_copy(chunk: Chunk, fit: Fit, memory: int) -> bool:
    """A metric that follows the rows' covariance would move every leaf each night."""
    needed = _COPIES * 8 * chunk.rows * len(fit.options.train_columns)
    stored = {*fit.options.train_columns} >= {*fit.encoder.train_columns}
    return chunk.cacheable and stored and needed <= memory and not fit.variables.metric.whitens


@dataclass(eq=False)
class CopiedChunk(Chunk):
    """Has the rows of `chunk`, in another order. It makes its copy when it is first read."""

    chunk: Chunk
    cache: Cache
    key: str
    fit: Fit
    opened: bool = False

    def __post_init__(self) -> None:
        self.rows, self.origin, self.cacheable = self.chunk.rows, self.chunk.origin, True
        self.fingerprint, self.stored_bytes = self.chunk.fingerprint, self.chunk.stored_bytes

    def read(
        self, columns: Sequence[str], rows: int, choose: Chooser | None = None
    ) -> Iterator[Columns]:
        entry = self.cache.load(self.key)
        known = entry and self.fit.encoder.encoding.grew_from(entry[0])
        if known and (leaves := entry[1]) is None:  # it was too large
            self.opened = True
            return self.chunk.read(columns, rows)
        if known:

            def probe(chosen: np.ndarray) -> list[Columns]:
                return list(self._stored(leaves, chosen, list(leaves.codings), READ_ROWS) or ())

            chosen = choose(leaves, probe) if choose else leaves.counts > 0
            if batches := self._stored(leaves, chosen, columns, rows):
                return batches
        self.opened = True
        return self._copied(columns, rows)

    def _stored(
        self, leaves: Leaves, chosen: np.ndarray, columns: Sequence[str], rows: int
    ) -> Iterator[Columns] | None:
        data = self.cache.load_bytes(self.key + WORDS, leaves.spans(chosen))
        return leaves.rows(chosen, data, columns, rows) if leaves.intact(chosen, data) else None

    def _copied(self, columns: Sequence[str], rows: int) -> Iterator[Columns]:
        """Yield the rows as a later read will, so that the order of the sums is the same."""
        names, stamp = self.fit.options.train_columns, self.fit.encoder.encoding.stamp
        if not (pieces := list(self.chunk.read(names, self.rows))):  # a filter drops them all
            self.cache.store(self.key, (stamp, no_leaves(self.fit)))
            return
        leaves, data = in_leaves(self.fit, pieces[0] if len(pieces) == 1 else concatenated(pieces))
        size = (
            len(data) + leaves.boxes.nbytes + sum(c.values.nbytes for c in leaves.codings.values())
        )
        if size > MOST_SHARE * self.stored_bytes:
            self.cache.store(self.key, (stamp, None))
            for piece in pieces:
                for start in range(0, len(piece[names[0]]), rows):
                    yield {name: piece[name][start : start + rows] for name in columns}
            return
        del pieces
        self.cache.store_bytes(self.key + WORDS, [data])
        self.cache.store(self.key, (stamp, leaves))
        yield from leaves.rows(leaves.counts > 0, data, columns, rows)
