"""The grid of a cell summary.

Its axes are the features' own columns: one for a line or a period, and two for a place. Cell k of
an axis covers [k, k + 1) widths, so no row or outlier moves any cell.
"""

import math
from dataclasses import dataclass, replace
from functools import cache, lru_cache, reduce
from typing import NamedTuple

import numpy as np

from dasknw.model.features import Place
from dasknw.model.fit import Fit
from dasknw.model.signature import KernelSignature

FARTHEST_CELL = 2.0**36  # past it, rounding could put a point well outside its cell
LEAST_ROWS = 16  # a cell with fewer keeps them as rows, so that scattered tails cost little
QUAD = 4  # orders, and the lengths of lines of coefficients, are multiples of it
# Bands of latitude up to 45°, for windows under 2,900 km. In a taller band near a pole, meridians
# converge so much that the error bounds would certify no query.
_LEAST_BANDS = 5


class Axis(NamedTuple):
    """One axis as a fit sees it, in the column's raw unit."""

    bandwidth: float
    period: float = math.inf  # latitude has one too: it runs along a circle
    latitude: bool = False  # then the next axis is the longitude

    @property
    def radius(self) -> float:
        """Of its circle, in bandwidths."""
        return self.period / math.tau / self.bandwidth

    @property
    def fits_a_grid(self) -> bool:
        """Whether float64 can hold the width of a few cells, and their count in a period."""
        countable = self.period == math.inf or 1e-100 < self.radius < 1e15
        return self.bandwidth < 1e305 and countable


def directions_of(signature: KernelSignature) -> tuple[int, ...]:
    """Return the direction of each axis. A place, whose translation is bulkiest, comes last."""
    directions = signature.directions
    return tuple(sorted(signature.polynomial, key=lambda at: directions[at].kind is Place))


def axes_of(fit: Fit) -> tuple[Axis, ...]:
    geometry, found = fit.encoder.geometry, []
    for at in directions_of(fit.signature):
        feature, direction = geometry.owners[at], geometry.directions[at]
        width = geometry.widths[direction.start]
        if feature.straight:
            found.append(Axis(width))
        elif feature.period:
            found.append(Axis(width, feature.embedded_length(feature.period)))
        else:
            found.append(Axis(width * feature.raw_unit, 360.0, not direction.column))
    return tuple(found)


@dataclass(frozen=True)
class Grid:
    order: int  # Chebyshev polynomials along each axis
    directions: tuple[int, ...]
    widths: tuple[float, ...]
    turns: tuple[int, ...]  # the cells in one period of each axis, or 0 if it does not wrap
    periods: tuple[float, ...]  # to the last bit, since wrapping a large value magnifies any error
    error: float  # that it aims for, as a share of the nearby mass
    # Meridians converge, so the grid of a place stops at this latitude. Rows beyond it stay loose
    # or, with two charts, lie on a second grid that is turned so that the poles are on its equator.
    limit: float = 0.0
    charts: int = 1
    regions: int = 1  # a summary too large for one worker is split into stripes along one axis
    region_axis: int = 0
    stripe: int = 1  # cells
    least: int = LEAST_ROWS  # or 1, where so many queries would make loose rows dearer than cells

    @property
    def size(self) -> int:
        """How many moments a cell keeps for each channel."""
        return sum(lines(self.order, len(self.widths)).values())

    def region_of(self, keys: np.ndarray, grouped: bool) -> np.ndarray:
        """`keys` is (cells, key columns), and starts with the group if there is one."""
        along = keys[:, self.region_axis - len(self.widths)].clip(-FARTHEST_CELL, FARTHEST_CELL)
        return (along // self.stripe + (keys[:, 0] if grouped else 0)) % self.regions


@cache
def kept(order: int, axes: int) -> np.ndarray:
    """Flag the products of polynomials whose moments matter: (order,) * axes.

    A Gaussian's coefficients fall faster than geometrically, so these fill about a ball of the
    1.5-norm: half of the products in three axes. Along the first axis they come in fours.
    """
    degrees = np.arange(order)
    each = [degrees // QUAD * QUAD, *[degrees] * (axes - 1)]
    return reduce(np.add.outer, [(some / order) ** 1.5 for some in each]) < 1


@cache
def lines(order: int, axes: int) -> dict[tuple[int, ...], int]:
    """Return how many degrees the first axis keeps beside each set of the others', most first."""
    found = {at: int(count) for at, count in np.ndenumerate(kept(order, axes).sum(axis=0)) if count}
    return dict(sorted(found.items(), key=lambda line: -line[1]))


@cache
def tapers(order: int, axes: int) -> np.ndarray:
    """Return how many degrees to translate beside each set of the other axes' degrees.

    There is a row for each depth, which is that number beside degrees of 0. As in `kept`, the
    products that matter fill a ball.
    """
    depths, powers = np.arange(order + 1)[:, None], np.arange(order) ** 1.5
    others = reduce(np.add.outer, [powers] * (axes - 1), np.zeros(1)).ravel()
    room = ((depths + 1) ** 1.5 - others).clip(0) ** (2 / 3)
    return np.minimum(np.ceil(room).astype(np.int64), depths)


def orders_for(axes: int) -> tuple[int, ...]:
    """A higher order has wider cells. Past these, a cell's code would be slow to compile."""
    return (8, 12, 16, 20)[: 4 if axes < 3 else 6 - axes]


def widest(fit: Fit, order: int, error: float, latitudes: tuple[float, float]) -> Grid:
    """Return the grid on which the series should err by this share of the nearby mass.

    This only steers: each query's error is bounded afterwards. `latitudes` are the least and the
    greatest that rows commonly have, without their signs.
    """
    longest, shortest = (math.cos(math.radians(each)) for each in latitudes)
    # Cells are sized for the longest parallel that has rows, as a share of the equator. That is
    # rounded, so that a cache outlives small changes in the data.
    ring = 2 ** (math.ceil(4 * math.log2(max(longest, 1e-9))) / 4)
    regional = shortest > 0.5 * ring and ring > 0.1
    ring, limit = (ring, math.degrees(math.acos(0.4 * ring))) if regional else (1.0, 45.0)
    widths, turns, axes = [], [], axes_of(fit)
    placed = any(axis.latitude for axis in axes)
    for axis, before in zip(axes, (Axis(0), *axes), strict=False):
        radius = max(axis.radius * ring ** (axis.latitude or before.latitude), 1e-6)
        width = _bandwidths(order, fit.bounded_order, radius, error / len(axes)) * axis.bandwidth
        extent = limit if axis.latitude else axis.period
        count = math.ceil(extent * ring**before.latitude / width) if extent < math.inf else 0
        if axis.latitude and not regional and axis.radius > 2.2:
            count = max(count, _LEAST_BANDS)
        widths.append(extent / count if count else _rounded(width))
        turns.append(0 if axis.latitude else count)
    periods = tuple(axis.period for axis in axes)
    grid = Grid(order, directions_of(fit.signature), tuple(widths), tuple(turns), periods, error)
    return replace(grid, limit=limit, charts=1 if regional else 2) if placed else grid


@lru_cache(256)
def _bandwidths(order: int, degree: int, radius: float, error: float) -> float:
    """Return the width of a cell whose first missing coefficient is about this error.

    That coefficient is a moment of the kernel's spectrum, which on a circle has heavier tails
    than a Gaussian's. The moments follow from the cumulants: radius^(2 - k), for even k.
    """
    moments = {0: 1.0}
    for n in range(2, order + degree + 2, 2):
        terms = (math.comb(n - 1, k + 1) * radius**-k * moments[n - k - 2] for k in range(0, n, 2))
        moments[n] = sum(terms)
    moment = math.sqrt(moments[order + degree // 2 * 2] * moments[max(moments)])
    return min(4 * (error * math.factorial(order) / moment / 5) ** (1 / order), 3.0)


def _rounded(width: float) -> float:
    """With six significant bits, the centres of a line's cells are exact."""
    fraction, power = math.frexp(width)
    return math.ldexp(math.floor(fraction * 64) / 64, power)
