"""The exact median of each group, from a few passes of histograms that merge (radix selection).

Values are not negative, so they sort as their bits do. Each pass counts a group's values in bins
across the range that holds its median, and notes each bin's ends. Those narrow the range, and
settle the median once it lies at the end of a bin.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dasknw.simd.compiler import IndexMatrix, IndicesIn, compiled

_CELLS = 1 << 20  # bins of all groups together, unless each would have fewer than two
_MOST_BITS = 13  # of the number of a bin
_INFINITY = 0x7FF << 52


class Histograms(NamedTuple):
    """Each array is (unsettled groups, bins). The ends are the bits of floats."""

    counts: np.ndarray
    least: np.ndarray
    greatest: np.ndarray

    def merged(self, other: "Histograms") -> "Histograms":
        ways = np.add, np.minimum, np.maximum
        return Histograms(*(way(*both) for way, *both in zip(ways, self, other, strict=True)))


@dataclass(frozen=True)
class Selection:
    """The search between two passes. The last four arrays have an entry for each open group."""

    medians: np.ndarray  # by group: NaN until it is known, and for a group without values
    open: np.ndarray  # the groups that are not settled
    low: np.ndarray  # the bits of the least value that may be a middle one
    high: np.ndarray
    ranks: np.ndarray | None = None  # (2, open): of the two middle values, within that range

    @classmethod
    def begun(cls, groups: int) -> "Selection":
        ends = np.zeros(groups, np.int64), np.full(groups, _INFINITY)
        return cls(np.full(groups, np.nan), np.arange(groups), *ends)

    @cached_property
    def _bits(self) -> int:
        return min(max((_CELLS // len(self.open)).bit_length() - 1, 1), _MOST_BITS)

    def histograms(self, values: np.ndarray, groups: np.ndarray) -> Histograms:
        """Count some values, given each one's group. Those that are NaN do not count."""
        table = np.full((len(self.medians), 4), -1)
        lengths = np.searchsorted(1 << np.arange(63), self.high - self.low, side="right")
        shifts = np.maximum(lengths - self._bits, 0)
        table[self.open] = np.c_[np.arange(len(self.open)), self.low, self.high, shifts]
        cells = np.zeros((len(self.open) << self._bits, 3), np.int64)
        cells[:, 1] = _INFINITY
        _count(values.view(np.int64), groups, table, self._bits, cells)
        return Histograms(*cells.T.reshape(3, len(self.open), -1))

    def after(self, found: Histograms) -> "Selection":
        """Return the search as it stands once a pass has met all the values."""
        running, each = found.counts.cumsum(axis=1), np.arange(len(self.open))
        total = running[:, -1]
        ranks = np.array([(total - 1) // 2, total // 2]) if self.ranks is None else self.ranks
        first, second = (running > ranks[:, :, None]).argmax(axis=2)
        low, high = found.least[each, first], found.greatest[each, first]
        done = (first != second) | (low == high)
        middles = high.view(float) / 2 + found.least[each, second].view(float) / 2
        medians, left = self.medians.copy(), ~done & (total > 0)
        medians[self.open[done]] = middles[done]
        ranks = ranks - (running - found.counts)[each, first]
        return Selection(medians, self.open[left], low[left], high[left], ranks[:, left])


@compiled
def _count(
    values: IndicesIn, groups: IndicesIn, table: IndexMatrix, bits: int, cells: IndexMatrix
) -> None:
    """Without `groups`, all values are in the first."""
    for at in range(len(values)):
        value, group = values[at], np.uint64(groups[at] if len(groups) else 0)
        offset = value - table[group, 1]
        if (
            np.uint64(offset) <= np.uint64(table[group, 2] - table[group, 1])
            and table[group, 0] >= 0
        ):
            cell = np.uint64((table[group, 0] << bits) + (offset >> table[group, 3]))
            cells[cell, 0] += 1
            cells[cell, 1], cells[cell, 2] = min(cells[cell, 1], value), max(cells[cell, 2], value)
