"""Where rows and queries lie on a grid: periods wrap, and places lie on one of two charts."""

import math
from itertools import product

import numpy as np

from dasknw.model.features import Place, wrapped
from dasknw.model.signature import KernelSignature, RowLayout
from dasknw.model.sums import sum_column
from dasknw.routes.cells.grid import Grid

_CACHED_QUERIES = 1 << 15


def label_columns(layout: RowLayout) -> list[int]:
    """A cell's key is these columns, then the chart if there is a place, and then the axes."""
    return [*[layout.group] * layout.grouped, *layout.discrete[: -1 if layout.decays else None]]


def key_widths(layout: RowLayout, grid: Grid, charted: bool = True) -> np.ndarray:
    codes = len(label_columns(layout)) + (charted and bool(grid.limit))
    return np.array([0.0] * codes + list(grid.widths))


def of_rows(layout: RowLayout, grid: Grid, rows: np.ndarray) -> np.ndarray:
    """Return (key columns, rows), from unembedded rows that are (layout.width, rows)."""
    labels = label_columns(layout)
    if not (labels or any(grid.turns)):
        return rows[: layout.axes]
    points = rows[labels + [0] * bool(grid.limit) + list(grid.directions)]
    axes = points[-layout.axes :]
    if grid.limit:
        points[len(labels)] = beyond = abs(axes[-2]) >= grid.limit
        if grid.charts > 1 and len(far := np.flatnonzero(beyond)):
            place = axes[-2:]
            north, east = _angles(*_turned(*Place("", ()).embedded(*place.take(far, axis=1))))
            edge = np.nextafter(grid.limit, 0) * (1 - 1e-15)
            place[0, far], place[1, far] = north.clip(-edge, edge), east
    _wrap(grid, axes)
    return points


def of_queries(signature: KernelSignature, grid: Grid, chart: int, rows: np.ndarray) -> np.ndarray:
    """Return (labels + axes, queries) on one chart, from embedded queries."""
    parts = np.array_split(rows, 1 + len(rows) // _CACHED_QUERIES)
    return np.hstack([_of_queries(signature, grid, chart, part.T.copy()) for part in parts])


def _of_queries(signature: KernelSignature, grid: Grid, chart: int, rows: np.ndarray) -> np.ndarray:
    points = [rows[column] for column in label_columns(signature.layout)]
    first = len(points)
    for axis, at in enumerate(grid.directions):
        direction = signature.directions[at]
        point = [rows[column] for column in direction.coordinates]
        if direction.kind is Place:
            point = [] if direction.column else _angles(*(_turned(*point) if chart else point))
        elif grid.turns[axis]:
            point = [np.arctan2(point[1], point[0]) * (grid.periods[axis] / math.tau)]
        points += point
    found = np.array(points)
    _wrap(grid, found[first:])
    return found


def _turned(*point: np.ndarray) -> list[np.ndarray]:
    """Rotate space so that the poles lie on the equator.

    A point that lands on a new pole moves a hair off it, so that north and east have a meaning.
    """
    x, y, z = point
    return [np.where(abs(y) + abs(z) < 1e-20, 1e-20, y), z, x]


def _angles(*point: np.ndarray) -> list[np.ndarray]:
    x, y, z = point
    return [np.degrees(np.arctan2(z, np.sqrt(x * x + y * y))), np.degrees(np.arctan2(y, x))]


def _wrap(grid: Grid, axes: np.ndarray) -> None:
    for values, period, turn in zip(axes, grid.periods, grid.turns, strict=True):
        if turn:
            values[:] = wrapped(values, period)


def turn_back(
    signature: KernelSignature, latitude: int, rows: np.ndarray, sums: np.ndarray
) -> None:
    """Rewrite sums whose monomials follow the second chart's north and east in the true ones."""
    point = rows.T[signature.directions[latitude].coordinates]
    true, (north, east) = _turned(*Place.tangents(*point)[0]), Place.tangents(*_turned(*point))
    cosine, sine = (sum(a * b for a, b in zip(true, each, strict=False)) for each in (north, east))
    plane, before = (latitude, latitude + 1), sums.T.copy()
    rotation = dict(zip(product(plane, plane), (cosine, sine, -sine, cosine), strict=True))
    for term in signature.terms:
        turning = [direction for direction in term.monomial if direction in plane]
        rest = [direction for direction in term.monomial if direction not in plane]
        sums[:, sum_column(signature, term)] = sum(
            math.prod(map(rotation.__getitem__, zip(turning, others, strict=True)))
            * before[sum_column(signature, term._replace(monomial=tuple(sorted([*rest, *others]))))]
            for others in product(plane, repeat=len(turning))
        )
