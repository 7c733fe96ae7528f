"""Numbers the distinct keys among rows, by hashing: cells of a grid, or identical features."""

import math
from functools import cache
from itertools import product
from typing import Annotated

import numba
import numpy as np

from dasknw.simd.compiler import (
    FloatsIn,
    Indices,
    IndicesIn,
    Matrix,
    MatrixIn,
    compiled,
    specialised,
)

unsigned = np.uint64  # as an index, it needs no test for counting from the end
SIZE = 0  # of a key. Short keys get code of their own, which is three times as quick.
_SLOTS = 4  # for each key that a table has room for
_BOXED_POINTS = 1 << 13  # fewer are hashed
_WHOLE = 1.5 * 2**52  # adding it moves a whole number into a float's low bits


class KeyTable:
    """A hash table that numbers keys in the order of their first appearance.

    A point's key is its values, each floored to a count of `widths` where that is not 0. Where
    most keys fill a box of a grid, an array of that box gives their numbers sooner.
    """

    def __init__(self, widths: np.ndarray) -> None:
        self._inverse = (widths > 0) / np.where(widths, widths, 1)
        self._bias = _WHOLE * bool(widths.any())  # beside a grid's axes there are only codes
        self._keys, self._count = np.empty((1025, len(widths))), 0
        self._slots = np.zeros(1024 * _SLOTS, np.int32)  # each holds a key's number, plus one
        self._number = specialised(_number, SIZE=len(widths) if len(widths) <= 4 else 0)
        self._box: tuple[np.ndarray, ...] = ()  # its least key, its extents, and its numbers
        self._boxed = 0  # how many keys there were when it was made

    @property
    def keys(self) -> np.ndarray:
        return self._keys[: self._count]

    def number(self, points: np.ndarray, floored: bool = False) -> np.ndarray:
        """Return the number of each point's key. `points` is (key columns, points)."""
        points = np.ascontiguousarray(points)
        if floored or not self._bias or points.shape[1] < max(_BOXED_POINTS, self._count):
            return self._hashed(points, floored)
        if self._count > 1.1 * self._boxed:
            self._box, self._boxed = _box_of(self.keys), self._count
        if not self._box:
            return self._hashed(points, floored)
        numbers, missed = _look_up(points, self._inverse, *self._box)
        numbers[missed] = self._hashed(points.take(missed, axis=1), floored)
        return numbers

    def _hashed(self, points: np.ndarray, floored: bool) -> np.ndarray:
        numbers = np.empty(points.shape[1], np.int64)
        done = 0
        while True:
            hashing = self._inverse * (not floored), self._bias, _multipliers(len(points))
            table = self._keys, self._slots, self._count
            done, self._count = self._number(points, *hashing, *table, numbers, done)
            if done == len(numbers):
                return numbers
            known, room = self.keys.T, 4 * self._count
            self._keys, self._count = np.empty((room + 1, len(known))), 0
            self._slots = np.zeros(room * _SLOTS, np.int32)
            self.number(known, floored=True)


def _box_of(keys: np.ndarray) -> tuple[np.ndarray, ...]:
    """Leave out a few stray keys. Return nothing if the box would still be mostly empty."""
    strays = len(keys) // 100
    low, high = np.floor(np.sort(keys, axis=0)[[strays, -1 - strays]])
    extents = np.array(
        [end - start + 1 for start, end in zip(low.tolist(), high.tolist(), strict=True)]
    )
    if not math.prod(extents.tolist()) <= 16 * len(keys):
        return ()
    places = keys - low
    inside = np.flatnonzero(((keys >= low) & (keys <= high) & (keys == np.floor(keys))).all(axis=1))
    numbers = np.full(extents.astype(int), -1)
    numbers[tuple(places[inside].T.astype(int))] = inside
    return low, extents, np.append(numbers, -1)


@compiled
def _look_up(
    points: MatrixIn, inverse: FloatsIn, low: FloatsIn, extents: FloatsIn, box: IndicesIn
) -> tuple[Indices, Indices]:
    """Return each point's number, and the positions of those that the box does not have."""
    count, outside = points.shape[1], len(box) - 1.0
    places, numbers, missed = np.zeros(count), np.empty(count, np.int64), np.empty(count, np.int64)
    for column in range(len(points)):
        scale, least, extent = inverse[column], low[column], extents[column]
        for row in range(count):
            x = points[column, row]
            whole = np.floor(x * (scale or 1.0))
            inside = (whole - least >= 0) & (whole - least < extent) & ((scale != 0) | (whole == x))
            places[row] = places[row] * extent + (whole - least) if inside else outside
    misses = 0
    for row in range(count):
        numbers[row] = number = box[unsigned(min(places[row], outside))]
        missed[unsigned(misses)] = row
        misses += number < 0
    return numbers, missed[:misses]


@cache
def _multipliers(size: int) -> np.ndarray:
    """Fibonacci hashing, generalised: it spreads a dense grid's cells with hardly a collision."""
    ratio = 2.0
    for _ in range(60):
        ratio = (1 + ratio) ** (1 / (size + 1))
    return np.array([int(2**64 / ratio ** (k + 1)) | 1 for k in range(size)], np.uint64).view(
        np.int64
    )


def _number(
    points: MatrixIn,
    inverse: FloatsIn,
    bias: float,
    multipliers: IndicesIn,
    keys: Matrix,
    slots: Annotated[np.ndarray, numba.int32[::1]],
    count: int,
    numbers: Indices,
    start: int,
) -> tuple[int, int]:
    """Number points from `start` on, until the table is full. Return that place, and the count."""
    size, words, used = SIZE or len(inverse), keys.view(np.uint64), unsigned(count)
    mask, shift = unsigned(len(slots) - 1), unsigned(64 - round(np.log2(len(slots))))
    for row in range(unsigned(start), unsigned(len(numbers))):
        mixed = unsigned(0)
        for column in range(size):
            x = points[column, row]
            x = np.floor(x * inverse[column]) if inverse[column] else x
            keys[used, column] = x + 0.0  # -0 is 0
            word = np.float64(x + bias).view(np.uint64)
            word = word if bias else (word ^ (word >> unsigned(29))) * unsigned(0xBF58476D1CE4E5B9)
            mixed += (word if bias else word ^ (word >> unsigned(32))) * unsigned(
                multipliers[column]
            )
        slot = mixed >> shift
        while slots[slot]:
            same = True
            for column in range(size):
                same &= words[unsigned(slots[slot] - 1), column] == words[used, column]
            if same:
                break
            slot = (slot + unsigned(1)) & mask
        if not slots[slot]:
            if used == unsigned(len(keys) - 1):
                return int(np.int64(row)), int(np.int64(used))
            used += unsigned(1)
            slots[slot] = used
        numbers[row] = slots[slot] - 1
    return len(numbers), int(np.int64(used))


def distinct(points: np.ndarray, widths: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's number, and the keys. `points` is (key columns, points)."""
    table = KeyTable(np.zeros(len(points)) if widths is None else widths)
    return table.number(points), table.keys


@compiled
def grouped(group: IndicesIn, groups: int, spare: int) -> tuple[Indices, Indices]:
    """Sort by counting. Return the order, then `spare` zeros, and the size of each group."""
    counts, order = np.zeros(groups, np.int64), np.empty(len(group) + spare, np.int64)
    order[len(group) :] = 0
    for member in group:
        counts[member] += 1
    free, total = np.empty(groups, np.int64), 0
    for index in range(groups):
        free[index] = total
        total += counts[index]
    for index, member in enumerate(group):
        order[free[member]] = index
        free[member] += 1
    return order, counts


def within(points: np.ndarray, marks: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Find all points within `radii` of a mark along every axis, and some that are farther."""
    widths = radii * 1.001
    cells = distinct(marks.T[: len(radii)], widths)[1]
    # Each axis triples the cells around a mark, so test only the three on which marks vary most.
    axes = np.sort(np.argsort([len(np.unique(column)) for column in cells.T])[-3:])
    around = cells[:, None, axes] + np.array(list(product((-1.0, 0.0, 1.0), repeat=len(axes))))
    table = KeyTable(widths[axes])
    table.number(around.reshape(-1, len(axes)).T, floored=True)
    known, numbers = len(table.keys), table.number(points.T[axes])
    # So far out, rounding can put neighbours more than one cell apart.
    return (numbers < known) | (abs(table.keys).max(axis=1) > 2.0**40)[numbers]


def merge_identical(rows: np.ndarray, keys: int) -> np.ndarray:
    """Add up the channels of rows with identical keys, if a sample shows that enough are."""
    if len(rows) < 4096:
        return rows
    # Among 8 sqrt(n) random rows, about 32 repeat for each further copy that a typical row has.
    picks = np.unique(np.random.default_rng(0).integers(len(rows), size=int(8 * len(rows) ** 0.5)))
    if len(picks) - len(distinct(rows[picks].T[:keys])[1]) < 24:
        return rows
    numbers, unique = distinct(rows.T[:keys])
    return np.column_stack([unique, *(np.bincount(numbers, channel) for channel in rows.T[keys:])])
