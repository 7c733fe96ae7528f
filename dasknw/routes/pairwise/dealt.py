"""The tile for a bundle of one query, which would otherwise do the same work in every lane.

The rows are dealt out to the lanes like cards, and the usual tile is traced on those hands. Each
lane then holds a part of the query's sums, and sums merge.
"""

from dasknw.model.signature import KernelSignature
from dasknw.model.sums import SHIFT, shift_powers
from dasknw.routes.pairwise import tiles
from dasknw.simd.lanes import LANES, Index, Lanes, Memory, joined, loop, vector

MOST_COLUMNS = 128  # of a row, as a tile of them is dealt on the stack
_LINE = 8  # floats in a cache line


class _Hands(Memory):
    """Records whose every value differs from lane to lane."""

    def __add__(self, offset: Index | int) -> "_Hands":
        return _Hands(super().__add__(offset * LANES).pointer)

    def each(self, offset: Index | int, width: int = LANES) -> Lanes:
        return self.load(offset, width)


def add_rows(
    signature: KernelSignature,
    rows: Memory,
    count: Index,
    columns: Memory,
    sums: Memory,
    parameters: Memory,
) -> Lanes:
    """As `tiles.add_rows`. Before and after it, every lane holds the query's whole sums."""
    hands, end = _dealt(signature, rows, count), SHIFT + 1 + len(shift_powers(signature))
    with loop(SHIFT + 1, end) as column:
        sums[column] = (vector(range(LANES)) == 0).select(sums[column], 0)
    rounds = (count + LANES - 1) // LANES
    invalid = tiles.add_rows(signature, hands, rounds, columns, sums, parameters)
    tiles.raise_shift(signature, sums[SHIFT].greatest().shuffled([0] * LANES), sums)
    with loop(SHIFT + 1, end) as column:
        sums[column] = sums[column].total().shuffled([0] * LANES)
    return invalid


def _dealt(signature: KernelSignature, rows: Memory, count: Index) -> _Hands:
    """Spare lanes repeat the last row, with channels of 0."""
    keys, width = signature.layout.keys, signature.layout.width
    hands = Memory.scratch(tiles.TILE * width, zeroed=False)
    with loop(0, count, LANES) as first:
        for ahead in range(0, LANES * width, _LINE):
            (rows + ((first + count) * width + ahead)).prefetch()
        records = [rows + (first + lane).min(count - 1) * width for lane in range(LANES)]
        real = vector(range(LANES)) < (count - first).in_lanes()
        for column in range(width):
            values = joined([record.load(column, 1) for record in records])
            (hands + first * width)[column] = values if column < keys else real.select(values, 0)
    return _Hands(hands.pointer)
