"""The Manhattan metric in a plane, where a weight in any quadrant depends only on x + y or x - y.

Rows are cut into diagonal bands, and a few nodes across a band stand for any set of its rows.
A sweep along y adds the rows to a Fenwick tree over x in each band. So when the sweep reaches a
query, a few entries of each tree sum the rows in one of its quadrants. Four sweeps do them all.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.kernels import has_pole
from dasknw.model.metrics import Manhattan
from dasknw.model.sums import MASS, SHIFT, Sums
from dasknw.routes.distinct import grouped
from dasknw.routes.multipole import remainders
from dasknw.routes.pairwise.chebyshev import aligned
from dasknw.simd.compiler import (
    Floats,
    FloatsIn,
    Indices,
    IndicesIn,
    Matrix,
    MatrixIn,
    borrowing,
    compiled,
)
from dasknw.simd.lanes import LANES, Memory, loop
from dasknw.simd.powers import exp2
from dasknw.simd.routines import at, caller, routine

ORDER = 16  # nodes across a band
_RUN = 32  # rows, neighbours in x, that share a leaf of a tree
_ANGLES = np.pi * (np.arange(ORDER) + 0.5) / ORDER
# Their places, in widths from the band's centre, and their barycentric weights.
_NODES = np.array([np.cos(_ANGLES) / 2, np.sin(_ANGLES) * (-1.0) ** np.arange(ORDER)])
_ROUNDING = 2.0**-44  # of a sum over nodes, and of a weight for each bandwidth from the origin
_TINY = 1e-250  # sums have no shift here, so one that is near to underflow must not be certified
_X, _Y, _CHANNELS = range(3)
_GROUP = _CHANNELS  # of a query


class Bands(NamedTuple):
    """The rows for one diagonal, x + y. For the other one, y is negated."""

    origin: FloatsIn
    rows: MatrixIn  # in bandwidths from the origin, by group, then band, then x
    marks: FloatsIn  # x in the first row of each run
    rising: MatrixIn  # the rows again, by y
    runs: IndicesIn  # of those
    homes: IndicesIn  # and their bands
    starts: IndicesIn  # (bands + 1,): each band's first row
    centres: FloatsIn  # (bands,)
    firsts: IndicesIn  # (groups + 1,): each group's first band
    totals: MatrixIn  # (groups, channels)


class Weighing(NamedTuple):
    linear: float  # log2 K = linear u + quadratic u²
    quadratic: float
    width: float  # of a band
    budget: float  # the share of a query's sums that one sweep may leave out
    powers: IndicesIn  # of K, for each channel
    bounded: IndicesIn  # the channels that have error bounds
    errors: FloatsIn  # for each of those: the nodes' error at distance 0


class _Tools(NamedTuple):
    exponentiate: int  # these two are routines
    spread: int
    trees: Matrix  # (runs, channels * ORDER)
    entries: Indices  # the count of those in a tree that a row joins, and then which they are
    nodes: Floats  # (channels * ORDER,)
    weights: Floats  # of the nodes, and then of a run's rows


def serves(fit: Fit) -> bool:
    signature = fit.signature
    plane = isinstance(signature.metric, Manhattan) and signature.chords == (1, 1)
    plain = not (signature.order or has_pole(signature.kernel))
    return plane and plain and fit.error_budget > 1e-10


def weighing_for(fit: Fit) -> Weighing:
    """Choose the widest bands that leave most of the error budget to spare."""
    form, layout = remainders.shape(fit.signature.kernel), fit.layout
    assert form
    linear, quadratic, _ = form
    widths, powers = np.geomspace(0.5, 8, 64)[:, None], [each.weights for each in layout.bounded]
    a, b = -math.log(2) * np.outer(form[:2], powers)
    # At most |K⁽ᵖ⁾| / p!, over the envelope in `_add_band`. Cramér's inequality gives a Gaussian's.
    factorial = math.factorial(ORDER)
    taylor = a**ORDER / factorial + 1.09 * (2 * b) ** (ORDER / 2) / math.sqrt(factorial)
    errors = 2 * (widths / 4) ** ORDER * taylor + _ROUNDING
    within = (errors * np.exp(a * widths) < fit.error_budget / 200).all(axis=1)
    widest = max(within.sum() - 1, 0)
    return Weighing(
        linear,
        quadratic,
        widths[widest, 0],
        fit.error_budget / 8,
        np.array([channel.weights for channel in layout.channels]),
        np.array([layout.channels.index(channel) for channel in layout.bounded]),
        errors[widest],
    )


def _placed(fit: Fit, rows: np.ndarray, origin: np.ndarray, diagonal: int) -> list[np.ndarray]:
    """Return x, y and the group."""
    x, y = ((rows[:, axis] - origin[axis]) / fit.widths[axis] for axis in (_X, _Y))
    group = rows[:, fit.layout.group] if fit.layout.grouped else np.zeros(len(rows))
    return [x, -y if diagonal else y, group]


def gather(fit: Fit, rows: np.ndarray, diagonal: int) -> Bands:
    origin = np.median(rows[:: 1 + len(rows) // 256, :_CHANNELS], axis=0)
    x, y, group = _placed(fit, rows, origin, diagonal)
    width, groups = weighing_for(fit).width, fit.encoder.scale.centres.shape[1]
    band, order = np.rint((x + y) / width), x.argsort()
    known = np.unique(band)
    order = order[grouped(known.searchsorted(band[order]), len(known), 0)[0]]
    if fit.layout.grouped:
        order = order[grouped(group[order].astype(np.int64), groups, 0)[0]]
        group = group[order]
    found = rows.take(order, axis=0)
    found[:, _X], found[:, _Y], band = x[order], y[order], band[order]
    starts = np.flatnonzero(np.r_[True, (band[1:] != band[:-1]) | (group[1:] != group[:-1]), True])
    rising = found[:, _Y].argsort()
    homes = np.arange(len(starts) - 1).repeat(np.diff(starts))[rising]
    totals = np.zeros((groups, len(fit.layout.channels)))
    owners = group[starts[:-1]].astype(np.int64)
    np.add.at(totals, owners, np.add.reduceat(found[:, fit.layout.keys :], starts[:-1]))
    firsts = owners.searchsorted(np.arange(groups + 1))
    swept = found[::_RUN, _X].copy(), found.take(rising, axis=0), rising // _RUN, homes
    return Bands(origin, found, *swept, starts, band[starts[:-1]] * width, firsts, totals)


def sums_from(fit: Fit, index: list[Bands], block: Queries) -> Sums:
    """Return the sums of both diagonals' rows for the block's live queries, with error bounds."""
    sums = replace(Sums.empty(fit.signature, len(block.rows)), routes=frozenset(["multipole"]))
    weighing, channels = weighing_for(fit), fit.layout.channels
    live = block.live[block.rows[block.live, _Y].argsort()]
    found, bounds = (np.zeros((len(live), len(each))) for each in (channels, weighing.bounded))
    with np.errstate(all="ignore"):  # a query that overflows is not certified
        for diagonal, bands in enumerate(index):
            x, y, group = _placed(fit, block.rows[live], bands.origin, diagonal)
            # A row level with the query counts as above it, also when y is negated.
            queries = np.c_[x, np.nextafter(y, np.inf) if diagonal else y, group]
            for sign in (1, -1):
                order = np.arange(len(live))[:: -sign if diagonal else sign].copy()
                _sweep(weighing, bands, _tools(bands), sign, queries, order, found, bounds)
        rounding = _ROUNDING * (abs(x) + abs(y) + 64)[:, None]
        bounds += rounding * abs(found[:, weighing.bounded]) + _TINY
    columns = [channels.index(term.channel) for term in fit.signature.terms]
    sums.values[live, SHIFT], sums.values[live, MASS:] = 0, np.c_[found[:, columns], bounds]
    return sums


def _tools(bands: Bands) -> _Tools:
    channels = bands.totals.shape[1]
    trees = aligned(len(bands.marks) * channels * ORDER // LANES).reshape(len(bands.marks), -1)
    scratch = np.zeros(64, np.int64), np.zeros(channels * ORDER), np.zeros(ORDER + _RUN)
    return _Tools(routine(exponentiate), routine(spread, channels), trees, *scratch)


def exponentiate(exponents: Memory) -> None:
    for index in range((ORDER + _RUN) // LANES):
        exponents[index] = exp2(exponents[index])


def spread(
    channels: int, place: Memory, values: Memory, nodes: Memory, entries: Memory, trees: Memory
) -> None:
    """Share a row's values among the nodes, by the barycentric formula, in entries of a tree."""
    parts = range(ORDER // LANES)
    shares = [nodes[len(parts) + i] / (place.each(0) - nodes[i] + 1e-100) for i in parts]
    scale = (1 / sum(shares[1:], shares[0]).total()).shuffled([0] * LANES)
    added = [share * scale * values.each(c) for c in range(channels) for share in shares]
    with loop(0, entries.integer(0)) as entry:
        own = trees + entries.integer(entry + 1) * (channels * ORDER)
        for index, lanes in enumerate(added):
            own[index] = own[index] + lanes


_call_exponentiate, _call_spread = caller(exponentiate), caller(spread)


@borrowing
def _log_kernel(weighing: Weighing, u: float) -> float:
    return (weighing.linear + weighing.quadratic * u) * u


@borrowing
def _raised(weight: float, power: int) -> float:
    return weight if power == 1 else weight * weight


@borrowing
def _insert(weighing: Weighing, bands: Bands, tools: _Tools, sign: int, rank: int) -> None:
    """Add a row, by its rank in y, to its band's tree. The trees count runs from the far end."""
    row, run, band, count = bands.rising[rank], bands.runs[rank], bands.homes[rank], 0
    first, last = bands.starts[band] // _RUN, (bands.starts[band + 1] - 1) // _RUN
    entry = 1 + (run - first if sign > 0 else last - run)
    while entry <= last - first:
        count += 1
        tools.entries[count] = first + entry
        entry += entry & -entry
    tools.entries[0] = count
    tools.nodes[0] = (row[_X] + row[_Y] - bands.centres[band]) / weighing.width
    values = at(row, len(row) - len(weighing.powers))
    _call_spread(
        tools.spread, at(tools.nodes), values, at(_NODES), at(tools.entries), at(tools.trees)
    )


@borrowing
def _add_band(
    weighing: Weighing,
    bands: Bands,
    tools: _Tools,
    sign: int,
    band: int,
    query: np.ndarray,
    sums: np.ndarray,
    bounds: np.ndarray,
) -> None:
    """Add the band's rows in a quadrant: the run at its edge one by one, and the rest by nodes."""
    powers, nodes, weights, x, y = weighing.powers, tools.nodes, tools.weights, query[_X], query[_Y]
    start, stop = bands.starts[band], bands.starts[band + 1]
    first, last = start // _RUN, (stop - 1) // _RUN
    run = first + _below(bands.marks[first + 1 : last + 1], x)
    rows = bands.rows[max(run * _RUN, start) : min(run * _RUN + _RUN, stop)]
    for row in range(len(rows)):
        dx, dy = rows[row, _X] - x, rows[row, _Y] - y
        inside = ((dx < 0) == (sign > 0)) & ((dy < 0) == (sign > 0))
        exponent = _log_kernel(weighing, abs(dx) + abs(dy))
        weights[ORDER + row] = exponent if inside else -np.inf
    middle = sign * (x + y - bands.centres[band])
    for node in range(ORDER):
        weights[node] = _log_kernel(weighing, middle - sign * weighing.width * _NODES[0, node])
    _call_exponentiate(tools.exponentiate, at(weights))
    for index in range(len(nodes)):
        nodes[index] = 0
    entry = run - first if sign > 0 else last - run
    while entry:
        own = tools.trees[first + entry]
        for index in range(len(nodes)):
            nodes[index] += own[index]
        entry &= entry - 1
    for channel, power in enumerate(powers):
        total, column = 0.0, np.uint64(rows.shape[1] - len(powers) + channel)
        for row in range(len(rows)):
            total += _raised(weights[ORDER + row], power) * rows[row, column]
        for node, value in enumerate(nodes[channel * ORDER : (channel + 1) * ORDER]):
            total += _raised(weights[node], power) * value
        sums[channel] += total
    gap = middle - weighing.width / 2
    envelope = math.exp2(weighing.linear * gap + weighing.quadratic * max(gap, 0.0) ** 2 / 2)
    for index, channel in enumerate(weighing.bounded):
        total = 0.0
        for value in nodes[channel * ORDER : (channel + 1) * ORDER]:
            total += value
        bounds[index] += weighing.errors[index] * _raised(envelope, powers[channel]) * total


@borrowing
def _below(values: np.ndarray, value: float) -> int:
    """Count the sorted values that are less than this one."""
    count, left = 0, len(values)
    while left:
        half = left // 2
        count += (left - half) * (values[count + half] < value)
        left = half
    return count


@compiled
def _sweep(
    weighing: Weighing,
    bands: Bands,
    tools: _Tools,
    sign: int,
    queries: MatrixIn,
    order: IndicesIn,
    sums: Matrix,
    bounds: Matrix,
) -> None:
    """Add each query's lower left quadrant or, if `sign` is -1, its upper right one."""
    count, powers, done = len(bands.rows), weighing.powers, 0
    for asked in order:
        query, own, bound = queries[asked], sums[asked], bounds[asked]
        while done < count:
            rank = done if sign > 0 else count - 1 - done
            if (bands.rising[rank, _Y] < query[_Y]) != (sign > 0):
                break
            _insert(weighing, bands, tools, sign, rank)
            done += 1
        group, level = int(query[_GROUP]), query[_X] + query[_Y]
        first, end, half = bands.firsts[group], bands.firsts[group + 1], weighing.width / 2
        band = first + _below(bands.centres[first:end], level + sign * half * 1.001) - (sign > 0)
        while first <= band < end:
            gap = max(sign * (level - bands.centres[band]) - half, 0.0)
            most, enough = math.exp2(_log_kernel(weighing, gap)), True
            for channel in weighing.bounded:
                rest = _raised(most, powers[channel]) * bands.totals[group, channel]
                enough &= not rest > weighing.budget * abs(own[channel]) + _TINY
            if enough:
                for index, channel in enumerate(weighing.bounded):
                    bound[index] += _raised(most, powers[channel]) * bands.totals[group, channel]
                break
            _add_band(weighing, bands, tools, sign, band, query, own, bound)
            band -= sign
