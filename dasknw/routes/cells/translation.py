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
    borrowing,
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
    packed: int  # and in a packed one
    tapers: IndexMatrix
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


@borrowing
def _add_sources(
    steps: Translations, level: int, band: int, layer: tuple, index: int, out: np.ndarray
) -> bool:
    """Sum the linked list of a layer's members from `index` on. Say if more than bounds matter."""
    levels, links, matrices, depths, reached, envelopes, powers, bounded_powers, size = steps[:9]
    sources, weights, cells, filled, after, offsets = layer
    kind, log_factor, low = levels[level, :HIGH]
    axis, bounded, matters = level - len(levels) + len(reached), len(bounded_powers), False
    code, each = (steps.translate, size) if axis else (steps.translate_packed, steps.packed)
    out[-bounded:] = 0
    while index >= 0:
        source = sources[index if level else cells[index]]
        bounds = source[-bounded:] if level else weights[cells[index]]
        offset, wanted, index = offsets[index], filled[index], after[index]
        step, factor = int(offset - low) if kind == AXIS else 0, 1.0
        if kind != AXIS and offset:
            factor = 2 ** (log_factor * (abs(offset) if kind == ORDINAL else 1.0))
        for i in range(bounded):
            share = envelopes[axis, step, i] if kind == AXIS else factor ** bounded_powers[i]
            out[i - bounded] += bounds[i] * share
        if not wanted or (kind == AXIS and not reached[axis, step]):
            continue  # it counts only as error
        if not matters:
            out[:-bounded], matters = 0, True
        for channel in range(len(powers) * (kind != AXIS)):
            scale, start = factor ** powers[channel], channel * steps.packed
            for column in range(np.uint64(start), np.uint64(start + steps.packed)):
                out[column] += source[column] * scale
        for link in range(int(levels[level, FIRST]), int(levels[level, END])):
            if depths[link, step]:
                table = matrices[links[link, TABLE] + links[link, STEP] * band]
                stream, child = at(source, each * links[link, PARENT]), links[link, CHILD]
                matrix = at(table, len(table) // 2 + int(offset))
                _translate(
                    code,
                    stream,
                    matrix,
                    at(out, size * child),
                    at(steps.tapers, depths[link, step]),
                )
    return matters


@borrowing
def _add_values(
    code: int,
    polynomials: np.ndarray,
    asked: Targets,
    target: int,
    local: np.ndarray,
    values: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Evaluate a target's polynomials, which its bounds follow, at each of its queries."""
    keys, _, spans, order, points, widths = asked
    (start, stop), axes, terms = spans[target], len(widths), len(values)
    bounded = sums.shape[1] - MASS - terms
    for first in range(start, stop, LANES):
        for soon in order[first + 3 * LANES : first + 4 * LANES]:  # they lie far apart
            prefetch(at(sums, soon) + np.uint64(8 * MASS))
            prefetch(at(sums, soon + 1) - np.uint64(8))
            for axis in range(axes):
                prefetch(at(points, axis) + np.uint64(8 * soon))
        for axis in range(axes):
            centre, scale = (keys[target, axis - axes] + 0.5) * widths[axis], 2 / widths[axis]
            for lane in range(LANES):
                x = points[axis, order[min(first + lane, stop - 1)]]
                local[axis, lane] = (x - centre) * scale
        _evaluate(code, at(polynomials), terms, at(local), at(values))
        for lane in range(min(LANES, stop - first)):
            out = sums[order[first + lane]]
            for term in range(terms):
                out[MASS + term] += values[term, lane]
            for i in range(bounded):
                out[i - bounded] += polynomials[i - bounded]


@compiled
def moments_to_locals(
    summary: Sources, steps: Translations, asked: Targets, sums: Matrix, kept: Matrix
) -> None:
    """Add to the sums of the targets' queries, and to their error bounds.

    If `kept` has rows, that of each target's first query gets the target's polynomials.
    """
    moments, weights, keys, ranks, sources = summary
    levels, size, targets, axes = steps.levels, steps.size, asked.keys, len(asked.widths)
    count, bounded = len(levels), weights.shape[1]
    terms = sums.shape[1] - MASS - bounded
    # Layer l holds sums over the first l key columns, each filed under one of its source cells.
    layers = [np.empty((0, 0)) for _ in range(count + 1)]
    members, sizes = np.empty((count + 1, len(keys)), np.int64), np.zeros(count + 1, np.int64)
    sizes[0], filled = len(sources), np.ones((count + 1, len(keys)), np.bool_)  # or only bounds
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
            kind, _, low, high, turn, streams = levels[level, :FIRST]
            cells, least, most, lists = members[level], len(keys), -1, 0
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
            if len(layers[level + 1]) < lists:
                length = int(streams) * (size if kind == AXIS else steps.packed) + bounded
                length += -length % LANES
                layers[level + 1] = _aligned(2 * lists * length).reshape((2 * lists, length))
            before, outs, made = layers[level] if level else moments, layers[level + 1], 0
            layer, band = (
                (before, weights, cells, filled[level], after, offsets),
                asked.bands[target],
            )
            for rank in range(least, most + 1):
                index, heads[rank] = heads[rank], -1
                if index >= 0:
                    members[level + 1, made] = cells[index]
                    filled[level + 1, made] = _add_sources(
                        steps, level, band, layer, index, outs[made]
                    )
                    made += 1
            sizes[level + 1] = made

        if sizes[count]:
            if not filled[count, 0]:
                layers[count][0, : terms * size] = 0
            for index in range(kept.shape[1]):
                kept[asked.order[asked.spans[target, 0]], index] = layers[count][0, index]
            _add_values(steps.evaluate, layers[count][0], asked, target, local, values, sums)
