"""Training rows packed in the order of a k-d tree's leaves, any of which can be read alone."""

import zlib
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dasknw.cache.packing import Coding, packed, unpacked
from dasknw.model.columns import Columns, take
from dasknw.model.fit import Fit
from dasknw.routes.pairwise import tree
from dasknw.simd.compiler import IndicesIn, Matrix, MatrixIn, compiled

_LEAF_ROWS = 2048


class Leaves(NamedTuple):
    """The index of some packed rows. Their bytes are kept apart from it."""

    codings: dict[str, Coding]
    boxes: np.ndarray  # (leaves, 2 * (1 + axes)): the least and then the greatest `points`
    counts: np.ndarray  # of rows
    edges: np.ndarray  # (leaves + 1,): where their bytes start and end
    checksums: np.ndarray

    def spans(self, chosen: np.ndarray) -> list[tuple[int, int]]:
        """Return the ranges of bytes that hold the leaves that are flagged."""
        changes = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
        return list(map(tuple, self.edges[changes].reshape(-1, 2).tolist()))

    def intact(self, chosen: np.ndarray, data: np.ndarray) -> bool:
        edges = np.r_[0, np.diff(self.edges)[chosen].cumsum()]
        return len(data) == edges[-1] and _checksums(data, edges) == self.checksums[chosen].tolist()

    def rows(
        self, chosen: np.ndarray, data: np.ndarray, columns: Sequence[str], most: int
    ) -> Iterator[Columns]:
        """Yield the rows of these leaves from their bytes, `most` at a time at most."""
        counts, edges = self.counts[chosen], np.r_[0, np.diff(self.edges)[chosen].cumsum()]
        firsts = np.unique(counts.cumsum() // max(most - _LEAF_ROWS, 1), return_index=True)[1]
        for first, end in pairwise([*firsts, len(counts)]):
            words = data[edges[first] : edges[end]].view(np.int64)
            batch = unpacked(self.codings, words, counts[first:end])
            for start in range(0, counts[first:end].sum(), most):
                yield {name: batch[name][start : start + most] for name in columns}


def points(fit: Fit, rows: np.ndarray) -> np.ndarray:
    """Return the group of each encoded row or query, or 0, and then its place on each axis."""
    group = rows[:, fit.layout.group] if fit.layout.grouped else np.zeros(len(rows))
    return np.column_stack([group, rows[:, : fit.layout.axes]])


def no_leaves(fit: Fit) -> Leaves:
    none, boxes = np.zeros(0, np.int64), np.zeros((0, 2 + 2 * fit.layout.axes))
    return Leaves({}, boxes, none, np.zeros(1, np.int64), none)


def in_leaves(fit: Fit, columns: Columns) -> tuple[Leaves, np.ndarray]:
    """Pack the rows that are usable. Return their index and their bytes."""
    if (usable := fit.variables.usable(fit.variables.read(columns)[0])) is not None:
        columns = take(columns, np.flatnonzero(usable))
    placed = fit.encoder.queries([columns], False)
    order, nodes = tree.ordered(fit, placed.rows, placed.live, _LEAF_ROWS)
    if not len(order):
        return no_leaves(fit), np.zeros(0, np.uint8)
    # Small leaves, such as those of small groups, join the next.
    starts = np.unique(nodes[nodes[:, tree.START] < len(order), tree.START])
    starts = starts[np.unique(starts // (_LEAF_ROWS // 8), return_index=True)[1]]
    ends = np.r_[starts[1:], len(order)]
    boxes, axes = _boxes(placed.rows, order, ends, fit.layout.axes), fit.layout.axes
    # Groups are in order.
    first, last = (points(fit, placed.rows[order[at]])[:, 0] for at in (starts, ends - 1))
    boxes = np.column_stack([first, boxes[:, :axes], last, boxes[:, axes:]])
    del placed
    codings, words, word_ends = packed(take(columns, order), ends)
    data, edges = words.view(np.uint8), 8 * np.r_[0, word_ends]
    return Leaves(codings, boxes, ends - starts, edges, np.array(_checksums(data, edges))), data


@compiled
def _boxes(rows: MatrixIn, order: IndicesIn, ends: IndicesIn, axes: int) -> Matrix:
    """Return (leaves, 2 * axes): the least and then the greatest values of each run of `order`."""
    boxes, start = np.empty((len(ends), 2 * axes)), 0
    for leaf, end in enumerate(ends):
        for axis in range(axes):
            low, high = np.inf, -np.inf
            for index in range(np.uint64(start), np.uint64(end)):
                x = rows[np.uint64(order[index]), np.uint64(axis)]
                low, high = min(low, x), max(high, x)
            boxes[leaf, axis], boxes[leaf, axes + axis] = low, high
        start = end
    return boxes


def _checksums(data: np.ndarray, edges: np.ndarray) -> list[int]:
    return [zlib.crc32(data.data[start:end]) for start, end in pairwise(edges.tolist())]
