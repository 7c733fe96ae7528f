"""Sorts rows and queries by group, then along the axis, which is their first column."""

from typing import NamedTuple

import numpy as np

from dasknw.model.fit import Fit
from dasknw.simd.compiler import Indices, IndicesIn, Matrix, MatrixIn, borrowing, compiled


class Keys(NamedTuple):
    """The columns that order a row, or -1 for one that it lacks."""

    group: int
    time: int  # of `past_only`, which parts rows whose places were rounded to one float

    @classmethod
    def of(cls, fit: Fit) -> "Keys":
        layout = fit.layout
        return cls(layout.group if layout.grouped else -1, layout.time if layout.past_only else -1)


def ordered(fit: Fit, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return these positions in order. A table in the order of time needs no comparison sort."""
    keys, groups = Keys.of(fit), fit.spread.rows.shape[1]
    counts, in_order = _counted([(rows, positions)], keys, range(groups))
    if not in_order:
        positions = _by_place(rows, positions)
    if (
        not in_order
        and keys.time >= 0
        and not _counted([(rows, positions)], keys, range(groups))[1]
    ):
        positions = positions[
            np.lexsort([rows[positions, at] for at in (keys.time + 1, keys.time, 0)])
        ]
    if groups == 1:
        return positions
    return _by_group(rows, positions, keys.group, counts.cumsum() - counts)


def _by_place(rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Sort integers that hold a rounded place above a position: thrice as quick as `argsort`."""
    bits, keys = len(rows).bit_length(), np.empty(len(positions), np.int64)
    _pack(rows, positions, bits, keys)
    keys.sort()
    if _unpack(rows, bits, keys):
        return keys
    return keys[np.argsort(rows[keys, 0], kind="stable")]  # quick where few are out of order


@compiled
def _pack(rows: MatrixIn, positions: IndicesIn, bits: int, keys: Indices) -> None:
    low, high = np.inf, -np.inf
    for row in positions:
        low, high = min(low, rows[row, 0] / 2), max(high, rows[row, 0] / 2)
    scale = min(2.0 ** (62 - bits) / (high - low), 1e300)
    for at, row in enumerate(positions):
        keys[at] = int((rows[row, 0] / 2 - low) * scale) << bits | row


@compiled
def _unpack(rows: MatrixIn, bits: int, keys: Indices) -> bool:
    """Leave only the positions. Say if they are in order: places that round alike may not be."""
    in_order, last, mask = True, -1, (1 << bits) - 1
    for at in range(len(keys)):
        place, keys[at] = keys[at] >> bits, keys[at] & mask
        if place == last:
            in_order &= rows[keys[at - 1], 0] <= rows[keys[at], 0]
        last = place
    return in_order


def gathered(fit: Fit, batches: list[np.ndarray], groups: range) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of these groups in order, and where each group starts.

    One spare row follows the last, because vectors read past the end of a row.
    """
    keys, every = Keys.of(fit), np.arange(max(map(len, batches), default=0))
    counts, in_order = _counted([(batch, every[: len(batch)]) for batch in batches], keys, groups)
    starts = np.r_[0, counts.cumsum()]
    rows, free = np.empty((starts[-1] + 1, fit.layout.width)), starts.copy()
    if keys.group < 0:
        np.concatenate([rows[:0], *batches], out=rows[:-1])
    for batch in batches if keys.group >= 0 else ():
        _scatter(batch, keys.group, groups.start, free, rows)
    rows[-1] = 0
    if not in_order:
        rows = rows.take(np.r_[ordered(fit, rows, np.arange(starts[-1])), -1], axis=0)
    return rows, starts


def _counted(
    batches: list[tuple[np.ndarray, np.ndarray]], keys: Keys, groups: range
) -> tuple[np.ndarray, bool]:
    """Count the rows of each of these groups, and say whether they are all in order."""
    counts, last = np.zeros(len(groups) + 1, np.int64), np.full((len(groups) + 1, 3), -np.inf)
    in_order = [_count(*batch, *keys, groups.start, counts, last) for batch in batches]
    return counts[:-1], all(in_order)


@borrowing
def copy_row(rows: np.ndarray, row: int, out: np.ndarray, place: int) -> None:
    for column in range(rows.shape[1]):
        out[np.uint64(place), column] = rows[np.uint64(row), column]


@borrowing
def _slot(rows: np.ndarray, row: int, group: int, first: int, groups: int) -> np.uint64:
    """Rows of other groups share one more slot, which is quicker than a branch."""
    code = int(rows[row, group]) - first if group >= 0 else 0
    return min(np.uint64(code), np.uint64(groups))


@compiled
def _count(
    rows: MatrixIn,
    positions: IndicesIn,
    group: int,
    time: int,
    first: int,
    counts: Indices,
    last: Matrix,
) -> bool:
    in_order, groups = True, len(counts) - 1
    for row in positions:
        slot = _slot(rows, row, group, first, groups)
        counts[slot] += 1
        follows = rows[row, 0] >= last[slot, 0]
        last[slot, 0] = rows[row, 0]
        if time >= 0:
            coarse, fine = rows[row, time], rows[row, time + 1]
            follows &= (coarse - last[slot, 1]) + (fine - last[slot, 2]) >= 0
            last[slot, 1], last[slot, 2] = coarse, fine
        in_order &= follows | (slot == np.uint64(groups))
    return in_order


@compiled
def _by_group(rows: MatrixIn, positions: IndicesIn, group: int, free: Indices) -> Indices:
    order = np.empty(len(positions), np.int64)
    for row in positions:
        code = int(rows[row, group])
        order[free[code]] = row
        free[code] += 1
    return order


@compiled
def _scatter(rows: MatrixIn, group: int, first: int, free: Indices, out: Matrix) -> None:
    groups = len(free) - 1
    for row in range(len(rows)):
        slot = _slot(rows, row, group, first, groups)
        copy_row(rows, row, out, free[slot])
        free[slot] += slot < np.uint64(groups)
