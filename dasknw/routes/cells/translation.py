"""The moment-to-local translation of a fast Gauss transform, and the evaluation of its result.

The kernel is a product over axes, and so are category factors. So moments are translated one key
column, or level, at a time. Targets are taken in sorted order, and share the work on the leading
columns that they have in common. A bound on the error is translated with them.
"""

from typing import Annotated, NamedTuple

import numba
import numpy as np

from dasknw.model.sums import MASS
from dasknw.routes.cells import moments as routines
from dasknw.simd.compiler import (
    FloatsIn,
    IndexMatrix,
    IndicesIn,
    Matrix,
    MatrixIn,
    compiled,
    inlined,
)
from dasknw.simd.lanes import LANES
from dasknw.simd.routines import at, caller, prefetch

Tables = Annotated[np.ndarray, numba.float64[:, :, ::1]]
# A row of `levels`: how a key column weighs, the offsets in reach, the cells in its period, the
# streams that it makes, and its range of `links`.
KIND, LOG_FACTOR, LOW, HIGH, TURN, STREAMS, FIRST, END = range(8)
CATEGORY, ORDINAL, AXIS = range(3)
# A row of `links` adds a stream of the level before, through a table of matrices, to one of this
# level. A stream is one polynomial. The table lies `STEP` further on for each band of latitude.
PARENT, CHILD, TABLE, STEP = range(4)
_translate, _evaluate = caller(routines.translate), caller(routines.evaluate)


class Sources(NamedTuple):
    """The cells of a summary."""

    moments: MatrixIn  # (cells, channels * packed size)
    weights: MatrixIn  # (cells, bounded channels): their plain sums
    keys: MatrixIn  # (cells, levels)
    ranks: IndexMatrix  # (levels + 1, cells): of each tail of the keys
    order: IndicesIn  # those that may matter, sorted by their keys


class Translations(NamedTuple):
    levels: MatrixIn
    links: IndexMatrix
    matrices: Tables  # (tables, offsets, order * order), with offset 0 in the middle
    depths: IndexMatrix  # (links, offsets from `LOW` on): how many degrees of a source matter
    reached: IndexMatrix  # (axes, offsets from `LOW` on): the greatest of those depths
    envelopes: Tables  # (axes, offsets from `LOW` on, bounded channels)
    powers: FloatsIn  # (channels,): of the kernel
    bounded_powers: FloatsIn
    size: int  # coefficients in a dense polynomial
    translate_packed: int  # the addresses of routines
    translate: int
    evaluate: int


class Targets(NamedTuple):
    """The cells that hold queries, in sorted order."""

    keys: MatrixIn  # (cells, levels)
    bands: IndicesIn  # (cells,): which band's tables each one takes
    spans: IndexMatrix  # (cells, 2): where each one's queries start and stop in `order`
    order: IndicesIn
    points: MatrixIn  # (axes, queries)
    widths: FloatsIn


def aligned(count: int) -> np.ndarray:
    """Return room for floats that starts on a cache line, so that no vector straddles two."""
    room = np.empty(count + LANES)
    start = (64 - np.int64(room.ctypes.data) % 64) // 8
    return room[start : start + count]


_aligned = inlined(aligned)


@inlined
def _first_from(keys: np.ndarray, members: np.ndarray, count: int, level: int, least: float) -> int:
    low, high = 0, count
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if keys[members[middle], level] < least else (low, middle)
    return low


@inlined
def _add_scaled(out: np.ndarray, source: np.ndarray, start: int, stop: int, factor: float) -> None:
    for index in range(np.uint64(start), np.uint64(stop)):
        out[index] += source[index] * factor


@compiled
def moments_to_locals(
    summary: Sources, steps: Translations, asked: Targets, sums: Matrix, kept: Matrix
) -> None:
    """Add to the sums of the targets' queries, and to their error bounds.

    If `kept` has rows, that of each target's first query gets the target's polynomials.
    """
    moments, weights, keys, ranks, sources = summary
    levels, links, matrices, depths, reached, envelopes, powers, bounded_powers, size = steps[:9]
    targets, bands, spans, order, points, widths = asked
    count, axes, bounded, middle = (
        len(levels),
        len(widths),
        weights.shape[1],
        matrices.shape[1] // 2,
    )
    terms, packed = sums.shape[1] - MASS - bounded, moments.shape[1] // len(powers)
    # Layer l holds sums over the first l key columns, each filed under one of its source cells.
    layers = [np.empty((0, 0)) for _ in range(count + 1)]
    members, sizes = np.empty((count + 1, len(keys)), np.int64), np.zeros(count + 1, np.int64)
    sizes[0], filled = len(sources), np.ones((count + 1, len(keys)), np.int8)  # or only bounds
    for index, cell in enumerate(sources):
        members[0, index] = cell
    # The members in reach that share the rest of their keys form a linked list.
    heads, after = np.full(len(keys), -1), np.empty(len(keys), np.int64)
    offsets, local, values = np.empty(len(keys)), np.empty((axes, LANES)), np.empty((terms, LANES))
    for target in range(len(targets)):
        shared = 0
        while target and targets[target, shared] == targets[target - 1, shared]:
            shared += 1
        for level in range(shared, count):
            kind, log_factor, low, high, turn = levels[level, :STREAMS]
            first_link, end_link = int(levels[level, FIRST]), int(levels[level, END])
            cells, axis, least, most, lists = members[level], level - count + axes, len(keys), -1, 0
            for image in range(-1 if turn else 0, 2 if turn else 1):
                key = targets[target, level] + image * turn
                start = _first_from(keys, cells, sizes[level], level, key + low)
                stop = _first_from(
                    keys, cells, sizes[level], level, np.nextafter(key + high, np.inf)
                )
                for index in range(start, stop):
                    rank = ranks[level + 1, cells[index]]
                    least, most = min(least, rank), max(most, rank)
                    lists += heads[rank] < 0
                    after[index], heads[rank] = heads[rank], index
                    offsets[index] = keys[cells[index], level] - key
            length = int(levels[level, STREAMS]) * (size if kind == AXIS else packed)
            if len(layers[level + 1]) < lists:
                row = length + bounded + -(length + bounded) % LANES
                layers[level + 1] = _aligned(2 * lists * row).reshape((2 * lists, row))
            before, layer, made = layers[level], layers[level + 1], 0
            code, each = (steps.translate, size) if axis else (steps.translate_packed, packed)
            for rank in range(least, most + 1):
                index, heads[rank] = heads[rank], -1
                if index < 0:
                    continue
                out, members[level + 1, made], filled[level + 1, made] = (
                    layer[made],
                    cells[index],
                    0,
                )
                out[length:] = 0
                while index >= 0:
                    source = before[index] if level else moments[cells[index]]
                    bounds = before[index, -bounded:] if level else weights[cells[index]]
                    offset, wanted, index = offsets[index], filled[level, index], after[index]
                    step, factor = int(offset - low) if kind == AXIS else 0, 1.0
                    if kind != AXIS and offset:
                        factor = 2 ** (log_factor * (abs(offset) if kind == ORDINAL else 1.0))
                    for i in range(bounded):
                        share = (
                            envelopes[axis, step, i]
                            if kind == AXIS
                            else factor ** bounded_powers[i]
                        )
                        out[i - bounded] += bounds[i] * share
                    if not wanted or (kind == AXIS and not reached[axis, step]):
                        continue  # it counts only as error
                    if not filled[level + 1, made]:
                        out[:length], filled[level + 1, made] = 0, 1
                    for channel in range(len(powers) * (kind != AXIS)):
                        start = channel * packed
                        _add_scaled(out, source, start, start + packed, factor ** powers[channel])
                    for link in range(first_link, end_link):
                        if depths[link, step]:
                            table = matrices[links[link, TABLE] + links[link, STEP] * bands[target]]
                            stream, child = (
                                at(source, each * links[link, PARENT]),
                                links[link, CHILD],
                            )
                            matrix = at(table, middle + int(offset))
                            _translate(
                                code, stream, matrix, at(out, size * child), depths[link, step]
                            )
                made += 1
            sizes[level + 1] = made

        if sizes[count] and not filled[count, 0]:
            layers[count][0, : terms * size] = 0
        start, stop = spans[target]
        for index in range(kept.shape[1] * sizes[count]):
            kept[order[start], index] = layers[count][0, index]
        for first in range(start, stop * sizes[count], LANES):
            for soon in order[first + 2 * LANES : first + 3 * LANES]:  # they lie far apart
                prefetch(at(sums, soon) + np.uint64(8 * MASS))
                for axis in range(axes):
                    prefetch(at(points, axis) + np.uint64(8 * soon))
            for axis in range(axes):
                centre = (targets[target, count - axes + axis] + 0.5) * widths[axis]
                for lane in range(LANES):
                    x = points[axis, order[min(first + lane, stop - 1)]]
                    local[axis, lane] = (x - centre) * (2 / widths[axis])
            _evaluate(steps.evaluate, at(layers[count]), terms, at(local), at(values))
            for lane in range(min(LANES, stop - first)):
                query = order[first + lane]
                for term in range(terms):
                    sums[query, MASS + term] += values[term, lane]
                for i in range(bounded):
                    sums[query, MASS + terms + i] += layers[count][0, i - bounded]
