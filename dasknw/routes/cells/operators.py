"""The kernel between two cells as small matrices, one for each axis, and a bound on their error.

Along a line or a period, a term's kernel depends on the offset between cells alone, and the axes
multiply. On the globe they do not quite: with s = cos(latitude) cos(latitude'),

    K = exp(-g(Δ latitude)) exp(-s g(Δ longitude)),  where g is half the squared chord of an arc.

s varies little among the rows that reach one band of latitude. So a short Chebyshev series in s
makes K a sum of a few products. Their count is the band's *rank*, and is 1 for other axes.

Lengths here are in bandwidths. Kernels are sampled as (kinds, rank, offsets, source, target).
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from dasknw.model.fit import SLACK
from dasknw.routes.cells.grid import Axis, Grid, kept, tapers

Kind = tuple[int, tuple[int, ...]]  # a term's power of the kernel, and its degree along each axis
_SPARE = 4  # further nodes, whose coefficients show what is left out
_SAFETY = 1.25  # covers coefficients past those, peaks between nodes, and points that overhang
_MOST_RANK = 32
_MOST_OFFSETS = 400


class Problem(NamedTuple):
    grid: Grid
    axes: tuple[Axis, ...]
    kinds: tuple[Kind, ...]
    horizon: float  # cells farther away than this are bounded all together
    bounded_order: int  # as the fit's

    @property
    def slacks(self) -> np.ndarray:
        """How many times its bound each kind may err by: (kinds, 1)."""
        return np.c_[[SLACK ** max(sum(each) - self.bounded_order, 0) for _, each in self.kinds]]

    def width(self, axis: int) -> float:
        return self.grid.widths[axis] / self.axes[axis].bandwidth

    @property
    def latitude(self) -> int:
        return next((at for at, axis in enumerate(self.axes) if axis.latitude), -2)

    def own(self, axis: int, kind: Kind) -> Kind:
        """Return the part of a kind that one axis's matrices depend on."""
        return kind[0], kind[1][axis : axis + 1 + (axis == self.latitude)]

    def kinds_along(self, axis: int) -> list[Kind]:
        return sorted({self.own(axis, kind) for kind in self.kinds})


class Zone(NamedTuple):
    """What serves some bands of targets, or all targets if there is no place.

    A source cell of weight 1 adds at most `error * Π envelope[offset]` to a term's error, where
    both depend on the term's power of the kernel.
    """

    rank: int
    offsets: list[range]  # within the horizon, along each axis
    depths: list[np.ndarray]  # (kinds * rank, offsets): how many degrees of a source matter
    envelopes: list[np.ndarray]  # (powers, offsets)
    errors: np.ndarray  # (powers,)


def _arc(offset: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset along the tangent, and g. A line is a circle of infinite radius."""
    turns = offset / (math.pi * radius)
    return offset * np.sinc(turns), (offset * np.sinc(turns / 2)) ** 2 / 2


@lru_cache(64)
def _differences(width: float, offsets: range, nodes: int) -> np.ndarray:
    points = chebyshev.chebpts1(nodes) / 2
    return width * (np.array(offsets)[:, None, None] + points[:, None] - points)


@lru_cache(64)
def _to_series(nodes: int) -> np.ndarray:
    """Return the matrix that turns values at Chebyshev nodes into coefficients."""
    return np.linalg.inv(chebyshev.chebvander(chebyshev.chebpts1(nodes), nodes - 1))


class _Band:
    """The sources in reach of one band of targets, and the range of s that matters among them."""

    def __init__(self, problem: Problem, band: int) -> None:
        at, grid = problem.latitude, problem.grid
        self.band, self.radius, self.width = band, problem.axes[at].radius, problem.width(at)
        self.step, self.edge = self.width / self.radius, round(grid.limit / grid.widths[at])
        nearest, cells = min(max(band, -self.edge), self.edge - 1), math.ceil(3 / self.width)
        sources = np.arange(
            max(nearest - cells, -self.edge), min(nearest + cells + 1, self.edge) + 1
        )
        s = np.outer(np.cos(sources * self.step), self.cosines(np.array([-0.5, 0.0, 0.5])))
        self.middle, self.half = (s.max() + s.min()) / 2, max(np.ptp(s) / 2, 1e-7 * s.max(), 1e-30)

    def cosines(self, points: np.ndarray) -> np.ndarray:
        return abs(np.cos((self.band + 0.5 + points) * self.step))

    def north(self, offsets: range, nodes: int) -> tuple[np.ndarray, ...]:
        """Return g, s, the source's cosine, a and b. The offset north is a + b g(Δ longitude)."""
        differences, points = (
            _differences(self.width, offsets, nodes),
            chebyshev.chebpts1(nodes) / 2,
        )
        (along, g), target = _arc(differences, self.radius), (self.band + 0.5 + points) * self.step
        cosine = np.cos(target + differences / self.radius)
        gridded = abs(self.band + 0.5 + np.array(offsets))[:, None, None] < self.edge
        s = np.where(gridded, cosine * np.cos(target), self.middle)
        return np.where(gridded, g, np.inf), s, cosine, along, cosine * np.sin(target) / self.radius

    def latitudes(self, kinds: list[Kind], rank: int, offsets: range, nodes: int) -> np.ndarray:
        """Each power of g(Δ longitude) is a derivative in s, which falls on the series."""
        g, s, cosine, a, b = self.north(offsets, nodes)
        series = np.moveaxis(chebyshev.chebvander((s - self.middle) / self.half, rank - 1), -1, 0)
        derivatives, slope = [series], np.zeros((rank, rank))
        slope[:, : rank - 1] = chebyshev.chebder(np.eye(rank))[: rank - 1].T / self.half
        for _ in range(max(north for _, (north, _) in kinds)):
            derivatives.append(np.tensordot(slope, derivatives[-1], 1))
        return np.array(
            [
                sum(
                    math.comb(north, j) * a ** (north - j) * (-b / power) ** j * derivatives[j]
                    for j in range(north + 1)
                )
                * (np.exp(-power * g) * cosine**east)
                for power, (north, east) in kinds
            ]
        )

    def longitudes(self, kinds: list[Kind], rank: int, differences: np.ndarray) -> np.ndarray:
        (along, g), s = _arc(differences, self.radius), chebyshev.chebpts1(rank) * self.half
        series = {
            power: np.tensordot(
                _to_series(rank), np.exp(np.multiply.outer(s + self.middle, -power * g)), 1
            )
            for power in {power for power, _ in kinds}
        }
        return np.array([series[power] * along**east for power, (east,) in kinds])


def _sampled(problem: Problem, axis: int, band: int, rank: int, offsets: range) -> np.ndarray:
    kinds, nodes = problem.kinds_along(axis), problem.grid.order + _SPARE
    differences = _differences(problem.width(axis), offsets, nodes)
    if axis == problem.latitude:
        return _Band(problem, band).latitudes(kinds, rank, offsets, nodes)
    if axis == problem.latitude + 1:
        return _Band(problem, band).longitudes(kinds, rank, differences)
    along, g = _arc(differences, problem.axes[axis].radius)
    return np.array([[along**degree * np.exp(-power * g)] for power, (degree,) in kinds])


@lru_cache(256)
def matrices(problem: Problem, axis: int, band: int, rank: int, offsets: range) -> np.ndarray:
    """Return the coefficients of T_i(source) T_j(target): (kinds * rank, offsets, i * j)."""
    order = problem.grid.order
    if band < 0:  # the south mirrors the north
        found = matrices(problem, axis, -1 - band, rank, offsets)
        if axis != problem.latitude:
            return found
        north = np.repeat([degrees[0] for _, degrees in problem.kinds_along(axis)], rank)
        odd = (north[:, None, None] + np.indices([order, order]).sum(axis=0).ravel()) % 2
        return found[:, ::-1] * (1 - 2 * odd)
    to_series = _to_series(order + _SPARE)[:order]
    found = to_series @ _sampled(problem, axis, band, rank, offsets) @ to_series.T
    return found.reshape(-1, len(offsets), order * order)


def band_reach(problem: Problem) -> int:
    """Return how many bands of latitude lie within the horizon, on either side."""
    return _offsets(problem, problem.latitude, (0, 0))[-1]


def _offsets(problem: Problem, axis: int, bands: tuple[int, int]) -> range:
    """Return the offsets within the horizon, which is a chord. No cell of a circle comes twice."""
    chord, radius, turn = problem.horizon, problem.axes[axis].radius, problem.grid.turns[axis]
    if axis == problem.latitude + 1:
        reach = _offsets(problem, axis - 1, bands)
        s = (_Band(problem, band).north(reach, 4)[1].min() for band in bands)
        chord /= math.sqrt(0.9 * max(min(s), 1e-30))
    arc = 2 * radius * math.asin(min(chord / 2 / radius, 1)) if radius < math.inf else chord
    cells = math.ceil(arc / problem.width(axis))
    if turn and 2 * cells >= turn:
        return range(-((turn - 1) // 2), turn // 2 + 1)
    return range(-cells, cells + 1)


def _series_errors(problem: Problem, band: int, rank: int, offsets: list[range]) -> np.ndarray:
    """Measure the series in s: (powers, latitude offsets, longitude offsets)."""
    at, own = problem.latitude, _Band(problem, band)
    kinds, cells = problem.kinds_along(at), np.array(offsets[at + 1])
    differences = problem.width(at + 1) * (cells[:, None] + [-1, -0.5, 0, 0.5, 1])
    g, s, cosine, a, b = (each[..., None, None] for each in own.north(offsets[at], 3))
    along, across = _arc(differences, own.radius)
    found = np.zeros((max(kinds)[0], len(offsets[at]), len(cells)))
    for (power, (north, east)), first in zip(
        kinds, own.latitudes(kinds, rank, offsets[at], 3), strict=True
    ):
        [second] = own.longitudes([(power, (east,))], rank, differences)
        exact = (
            np.exp(-power * (g + s * across)) * (a + b * across) ** north * (cosine * along) ** east
        )
        errors = abs(np.tensordot(first, second, (0, 0)) - exact).max(axis=(1, 2, 4))
        errors /= SLACK ** max(north + east - problem.bounded_order, 0)
        np.maximum(found[power - 1], 4 * errors, out=found[power - 1])  # the probes are sparse
    return found


def _rank(problem: Problem, bands: tuple[int, int], offsets: list[range]) -> int:
    """Find where the series of the plain kernel is good enough. Monomials need a little more."""
    plain, rank = problem._replace(kinds=((1, (0,) * len(problem.axes)),)), 2
    allowed = max(problem.grid.error / 4, 1e-14)
    for band in dict.fromkeys(bands):
        while rank < _MOST_RANK:
            if not (error := _series_errors(plain, band, rank, offsets).max()) > allowed:
                break
            rank += 1 + (error > 1e3 * allowed) + (error > 1e6 * allowed and rank > 2)
    return min(rank, _MOST_RANK) + max(sum(degrees[-2:]) for _, degrees in problem.kinds) // 2


@lru_cache(256)
@np.errstate(all="ignore")
def zone(problem: Problem, bands: tuple[int, int]) -> Zone | None:
    """Plan the bands from the first to the last of these, which are the worst. None if none can."""
    axes, at = range(len(problem.axes)), problem.latitude
    if bands[1] < 0:  # the south mirrors the north
        if not (north := zone(problem, (-1 - bands[1], -1 - bands[0]))):
            return None
        depths, envelopes = list(north.depths), list(north.envelopes)
        depths[at], envelopes[at] = depths[at][:, ::-1], envelopes[at][:, ::-1]
        return north._replace(depths=depths, envelopes=envelopes)
    offsets, rank = [_offsets(problem, axis, bands) for axis in axes], 1
    if max(map(len, offsets)) > _MOST_OFFSETS:
        return None
    if at >= 0:
        rank = _rank(problem, bands, offsets)
        series = np.maximum(*(_series_errors(problem, band, rank, offsets) for band in bands))

    # Along each axis, the most that each degree adds: (side, kinds, rank, offsets, degrees).
    sizes, peaks, to_series = [], [], _to_series(problem.grid.order + _SPARE)
    owns = [
        [kinds.index(problem.own(axis, kind)) for kind in problem.kinds]
        for axis, kinds in enumerate(map(problem.kinds_along, axes))
    ]
    for axis, own in enumerate(owns):
        ends = dict.fromkeys(bands if axis in (at, at + 1) else bands[:1])
        values = np.array([_sampled(problem, axis, band, rank, offsets[axis]) for band in ends])
        sides = [abs(to_series @ each).max((0, -1)) for each in (values, values.swapaxes(-1, -2))]
        sizes.append(np.array(sides)[:, own] + 1e-300)
        peaks.append(abs(values).max(axis=(0, -2, -1))[own] + 1e-300)
    depths, errors, shapes = _bounds(problem, sizes, peaks, owns)
    # The Cauchy-Schwarz inequality bounds the sum of a place's products by one product.
    # Squares would underflow at offsets where a wild target still counts, hence `hypot`.
    shares = (errors / errors.sum(axis=1, keepdims=True))[..., None]
    powers = np.array([power for power, _ in problem.kinds])
    each = [powers == power for power in range(1, powers.max() + 1)]
    envelopes = [np.hypot.reduce(np.sqrt(shares) * shape, axis=1) for shape in shapes]
    envelopes = [np.array([envelope[some].max(axis=0) for some in each]) for envelope in envelopes]
    errors = np.array([errors[some].sum(axis=1).max() for some in each]) * _SAFETY
    if at >= 0:
        worst = series.max(axis=(1, 2)) + 1e-300
        added = worst * math.prod(map(np.max, peaks[:at]))
        share, errors = (added / (errors + added))[:, None], errors + added
        for axis, across in ((at, 2), (at + 1, 1)):  # no value exceeds this mean of two maxima
            squared = series.max(axis=across) / worst[:, None]
            envelopes[axis] = np.hypot(
                envelopes[axis] * (1 - share) ** 0.5, (share * squared) ** 0.5
            )
    return Zone(rank, offsets, depths, envelopes, errors) if np.isfinite(errors).all() else None


def _bounds(
    problem: Problem, sizes: list[np.ndarray], peaks: list[np.ndarray], owns: list[list[int]]
) -> tuple[list[np.ndarray], np.ndarray, list[np.ndarray]]:
    """Choose the depths, and bound the error of each product as `errors * Π shapes[offset]`.

    It has four parts: the degrees past the depth along one axis, times the whole kernel along
    the others; those that a taper leaves out; the products that are not kept; and rounding.
    """
    order, largest = problem.grid.order, [peak.max(axis=2) for peak in peaks]
    whole = np.prod(np.broadcast_arrays(*largest), axis=0)  # (kinds, rank)
    greatest = [size[..., :order].max(axis=3) for size in sizes]  # (side, kinds, rank, degrees)
    errors = np.broadcast_to(~kept(order, len(sizes)), (*whole.shape, *[order] * len(sizes)))
    for each, _ in greatest:
        errors = np.einsum("kri...,kri->kr...", errors, np.broadcast_to(each, errors.shape[:3]))
    errors, depths, shapes = errors + 2e-15 * whole, [], []
    # K² is narrower, so its series errs far more than the grid aims for, whatever the depth.
    coarser = np.c_[[2 ** (order / 2 * (power - 1)) for power, _ in problem.kinds]]
    negligible = problem.grid.error / 100 / whole.shape[1] * problem.slacks * coarser
    for axis, (size, peak, own) in enumerate(zip(sizes, peaks, owns, strict=True)):
        tails = (
            size[..., ::-1].cumsum(axis=-1)[..., ::-1] * (whole / largest[axis])[..., None, None]
        )
        # A distant cell, or a late product, weighs so little that its first degrees are enough.
        needed = (tails[0, ..., :order] > negligible[..., None, None]).sum(axis=-1)
        depth = np.zeros((max(own) + 1, *needed.shape[1:]), np.int64)
        np.maximum.at(depth, own, needed)
        depth = depth if size.shape[2] > 1 else depth.max(axis=1, keepdims=True)
        depths.append(depth.reshape(-1, depth.shape[2]))
        used = np.broadcast_to(depth[own], needed.shape)[..., None]
        left = np.take_along_axis(tails[0], used, -1)[..., 0] + tails[1, ..., order]
        if len(sizes) > 1:  # the axes before this one are in the target's degrees by now
            others = [each[int(at < axis)] for at, each in enumerate(greatest) if at != axis]
            beside = np.take_along_axis(_tapered(others), used, 2)
            left = left + (size[0, ..., :order] * beside).sum(axis=-1)
        errors = errors + left.max(axis=2)
        mixed = (size[..., :order] / greatest[axis][..., None, :]).max(axis=(0, 4))
        shape = np.maximum(left / left.max(axis=2, keepdims=True), peak / largest[axis][..., None])
        shapes.append(np.maximum(shape, mixed * (len(sizes) > 1)))
    return depths, errors / problem.slacks, shapes


def _tapered(others: list[np.ndarray]) -> np.ndarray:
    """Sum the products of the other axes beside which a degree is left out.

    Each of those is (kinds, rank, degrees), and the result is (kinds, rank, depths, degrees).
    """
    order, (products, *rest) = others[0].shape[-1], np.broadcast_arrays(*others)
    for each in rest:
        products = (products[..., None] * each[:, :, None]).reshape(*each.shape[:2], -1)
    degrees, taper = np.arange(order)[:, None], tapers(order, len(others) + 1)[:, None]
    return np.tensordot(products, (taper <= degrees) & (degrees < taper[..., :1]), (2, 2))
