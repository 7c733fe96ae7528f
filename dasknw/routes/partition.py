"""Cuts a job into partitions, each of which is a small job that fits in memory.

A k-d tree divides the queries by group and then by place. A partition gets the rows in its own box,
and those in a *halo* around it. A query that rows beyond the halo might bear on is a *stray*.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dasknw.model import kernels
from dasknw.model.columns import Columns
from dasknw.model.families import negligible
from dasknw.model.fit import ROUNDING, Fit
from dasknw.model.metrics import Chebyshev, Euclidean, Manhattan, Minkowski
from dasknw.routes.base import Workload
from dasknw.routes.choice import with_visits

_GROUP, _LOT, _AXES = 0, 1, 2  # the columns of points. Lots share out queries that lie together
_MOST_COPIES = 12  # of a row, beyond which halos cost more than they save
_SAFETY = 2.0  # times a typical distance to the k-th neighbour, for places that are less crowded
_GOLDEN = (5**0.5 - 1) / 2


class Partitioning(NamedTuple):
    """What the planner expects."""

    capacity: int  # rows that a partition may hold, and likewise queries
    cost: float = 0.0  # nanoseconds on one core, without the shuffle and the strays
    copies: float = 1.0  # of an average row
    strays: float = 0.0  # their share of the queries
    dimension: float = 1.0  # of the surface on which rows lie
    route: str = ""  # that partitions are likely to take
    least_blocks: int = 0  # of queries, for which a shuffle pays. A lazy result may want only some

    def partitions(self, rows: int, queries: int) -> int:
        return math.ceil(1.2 * max(rows * self.copies, queries) / self.capacity)


def partitioning(work: Workload, capacity: int) -> Partitioning:
    fit, density, sizes = work.fit, work.density, work.fit.spread.rows[0]
    large, dimension = sizes[sizes > capacity], max(density.dimension, 1)
    divided, copies = large.sum() / sizes.sum(), np.array([np.inf])
    if len(large) and (reach := _reach(fit)) < math.inf:
        size = large @ large / large.sum()
        near = size * density.share(reach)
        near = fit.neighbors * (_SAFETY * reach) ** dimension + 0 * near if fit.neighbors else near
        # The side of a cube around a window, over that of a full partition with its halo.
        halo = (near * 1.4 ** (dimension - 1) / capacity) ** (1 / dimension)
        copies = np.maximum(1 - halo, 1e-9) ** -dimension
    served = copies <= _MOST_COPIES
    rows = 1 - divided + divided * np.where(served, copies, 0).mean()
    roomy = replace(work, threads=1, cached=False, memory=1 << 60, index_memory=1 << 60, blocks=1)
    roomy = replace(roomy, rows=math.ceil(work.rows * max(rows, 1)))
    route = with_visits(roomy, [])
    strays = divided * (1 - served.mean())
    return Partitioning(capacity, route.cost, rows, strays, dimension, route.name)


def points(fit: Fit, batches: Sequence[Columns]) -> tuple[np.ndarray, np.ndarray]:
    """Return where rows or queries lie, (columns, rows), and the positions of the complete ones."""
    encoded, layout = fit.encoder.queries(batches, False), fit.layout
    found = np.zeros((_AXES + layout.axes, len(encoded.rows)))
    found[_GROUP] = encoded.rows[:, layout.group] if layout.grouped else 0
    found[_AXES:] = encoded.rows[:, : layout.axes].T
    lots = np.arange(len(encoded.rows)) * _GOLDEN
    found[_LOT] = lots - np.floor(lots)
    if len(encoded.live) < len(encoded.rows):
        found[np.isnan(found)] = 0
    return found, encoded.live


class _Split(NamedTuple):
    column: int
    at: float  # queries up to this go left
    left_end: float  # rows up to this go left
    right_start: float  # rows from this go right


class _Node(NamedTuple):
    split: _Split
    left: "_Node | int"  # a number is a partition
    right: "_Node | int"


@dataclass(frozen=True)
class Partitions:
    root: _Node | int
    halos: np.ndarray  # (partitions, 2, columns): each holds all the rows in this box
    crowded: frozenset[int]  # no halo would fit, so they get no rows, and their queries are strays

    @classmethod
    def of(
        cls, fit: Fit, rows: np.ndarray, queries: np.ndarray, step: int, planned: Partitioning
    ) -> "Partitions":
        """Grow the tree on the `points` of one in `step` rows, and of as many of the queries."""
        halos, crowded, room = list[np.ndarray](), set[int](), planned.capacity / step

        def grown(
            rows: np.ndarray, queries: np.ndarray, box: np.ndarray, copies: float
        ) -> "_Node | int":
            full, split = rows.shape[1] > room, None
            if full and queries.size and copies < _MOST_COPIES:
                split = _group_split(rows, room) or _axis_split(fit, rows, room, step, planned)
            elif not full and queries.shape[1] > room:
                lot = _Split(_LOT, _middle(queries[_LOT], room), math.inf, -math.inf)
                split = _group_split(queries, room) or lot
            if not split:
                crowded.update([len(halos)] * full)
                halos.append(box)
                return len(halos) - 1
            column, boxes = split.column, (box.copy(), box.copy())
            boxes[0][1, column] = min(box[1, column], split.left_end)
            boxes[1][0, column] = max(box[0, column], split.right_start)
            held = rows[column] <= split.left_end, rows[column] >= split.right_start
            asked = queries[column] <= split.at, queries[column] > split.at
            copies *= np.sum(held) / max(rows.shape[1], 1)
            sides = zip(held, asked, boxes, strict=True)
            return _Node(split, *(grown(rows[:, r], queries[:, q], b, copies) for r, q, b in sides))

        root = grown(rows, queries, np.outer([-np.inf, np.inf], np.ones(len(rows))), 1)
        return cls(root, np.array(halos), frozenset(crowded))

    def __len__(self) -> int:
        return len(self.halos)

    def of_rows(self, where: np.ndarray, positions: np.ndarray) -> dict[int, np.ndarray]:
        found = _descend(self.root, where, positions, halo=True)
        return {number: own for number, own in found if number not in self.crowded}

    def of_queries(self, where: np.ndarray) -> dict[int, np.ndarray]:
        return dict(_descend(self.root, where, np.arange(where.shape[1]), halo=False))

    def whole(self, number: int) -> bool:
        """Say whether a partition has all the rows of its groups."""
        return bool(np.isinf(self.halos[number, :, _AXES:]).all())

    def clearance(self, number: int, fit: Fit, where: np.ndarray) -> np.ndarray:
        """Return the bandwidths from each query to any row that its partition may lack."""
        low, high = self.halos[number, :, _AXES:, None]
        with np.errstate(invalid="ignore", over="ignore"):
            gaps = np.fmin(where[_AXES:] - low, high - where[_AXES:])
            return (gaps / fit.widths[: len(gaps), None]).min(axis=0, initial=np.inf)


def _descend(
    node: _Node | int, where: np.ndarray, positions: np.ndarray, halo: bool
) -> Iterator[tuple[int, np.ndarray]]:
    if not len(positions):
        return
    if isinstance(node, int):
        yield node, positions
        return
    split = node.split
    values = where[split.column].take(positions)
    left = values <= (split.left_end if halo else split.at)
    right = values >= split.right_start if halo else ~left
    yield from _descend(node.left, where, positions.compress(left), halo)
    yield from _descend(node.right, where, positions.compress(right), halo)


def _middle(values: np.ndarray, room: float) -> float:
    """Return a cut between two values that leaves whole partitions on each side, or NaN."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 2:
        return math.nan
    pieces = math.ceil(1.2 * len(values) / room)
    at = abs(counts.cumsum()[:-1] - pieces // 2 / pieces * len(values)).argmin()
    return distinct[at] / 2 + distinct[at + 1] / 2


def _group_split(where: np.ndarray, room: float) -> _Split | None:
    if math.isnan(at := _middle(where[_GROUP], room)):
        return None
    return _Split(_GROUP, *[math.floor(at) + 0.5] * 3)


def _axis_split(
    fit: Fit, rows: np.ndarray, room: float, step: int, planned: Partitioning
) -> _Split | None:
    """Split the widest axis along which each side gets clearly fewer rows, halo and all."""
    count, reach, ordered = rows.shape[1], _reach(fit), np.sort(rows[_AXES:])
    spreads = (ordered[:, -1 - count // 16] - ordered[:, count // 16]) / fit.widths[: len(ordered)]
    for axis in np.argsort(-spreads) if reach < math.inf else ():
        values, margin = ordered[axis], reach * fit.widths[axis]
        if math.isnan(at := _middle(values, room)):
            continue
        end, start = at + margin, at - margin
        if fit.neighbors:  # a window spans about this share of the rows along each side
            share = _SAFETY * reach * (fit.neighbors / (step * count)) ** (1 / planned.dimension)
            ranks = values.searchsorted(at) + np.array([1, -1]) * math.ceil(2 + share * count / 2)
            end, start = values[ranks.clip(0, count - 1)]
        if max(np.sum(values <= end), np.sum(values >= start)) <= 0.9 * count:
            return _Split(_AXES + axis, at, end, start)
    return None


def _reach(fit: Fit) -> float:
    """Return how many windows wide a halo must be, or infinity if rows must stay together."""
    signature, layout = fit.signature, fit.layout
    boxed = isinstance(signature.metric, Euclidean | Manhattan | Chebyshev | Minkowski)
    # A partition could not tell whether it holds k of the rows that a query may see.
    if not (boxed and signature.boundable) or (signature.adaptive and layout.masked):
        return math.inf
    if signature.compact:
        return 1.001
    faint = kernels.value(signature.kernel, 3.0) / fit.spread.rows[0].max()
    return kernels.reach(signature.kernel, faint * _negligible(fit))


def _negligible(fit: Fit) -> float:
    """Return the share of a query's mass whose loss changes no result, even of a wild target."""
    power = max(channel.power for channel in fit.layout.channels)
    share = ROUNDING * bool(fit.options.tol) * math.exp(-power * fit.log_range)
    return negligible(fit.options, share)


def settled(fit: Fit, clearance: np.ndarray, radius: Any, mass: Any) -> np.ndarray:
    """Flag the queries on which no row beyond `clearance` could bear. `radius` is a window's."""
    kernel = fit.signature.named
    assert kernel
    with np.errstate(all="ignore"):
        u = (clearance - 2e-6 * fit.finite_differences) / radius
        if not kernel.exponent:
            return u > 1 + 1e-9
        heaviest = np.exp2(kernel.exponent(kernels.Distance(u, u * u, 1 / u)))
        return fit.spread.weight[0].max() * heaviest < _negligible(fit) * mass
