"""Chooses each fit's route by its estimated cost. Costs are nanoseconds on one core."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dasknw.engine.crowding import Crowding
from dasknw.errors import InputError
from dasknw.model import kernels
from dasknw.model.fit import Fit
from dasknw.routes import cells, grid, products, proxies
from dasknw.routes.grid import Grid
from dasknw.routes.lanes import LANES
from dasknw.routes.summary import LEAST_ROWS

_OBVIOUS_PAIRS = 1e7  # so few that estimating would cost more than a wrong choice
_MULTIPLY_ADD = 0.055  # in a well-blocked product
_MOST_REGIONS = 256


@dataclass(frozen=True)
class Work:
    rows: int
    queries: int
    batch: int  # rows in one tree
    threads: int
    memory: int  # bytes for each thread
    cached: bool


@dataclass(frozen=True, eq=False)
class Step:
    """One fit, and the way that it is to be computed."""

    fit: Fit
    route: str
    cost: float
    reason: str = ""
    grid: Grid | None = None
    cells: int = 0  # expected in each region
    summary_bytes: float = 0.0  # of all regions

    @property
    def vouches(self) -> bool:
        """Whether some queries may need a second, stricter pass."""
        return self.route == "cells" or (self.route == "pruned" and self.fit.needs_vouching)


def served_by(fit: Fit) -> list[str]:
    shape = fit.shape
    serves = {
        "direct": True,
        "pruned": shape.boundable,
        "products": products.serves(shape),
        "moments": proxies.serves(shape),
        "cells": grid.serves(shape) and fit.options.tol >= 1e-12,
    }
    return [route for route, can in serves.items() if can]


def choose(fit: Fit, work: Work, earlier: list[Step]) -> Step:
    """`earlier` steps of the same pass may have a summary that this fit can share."""
    routes, forced = served_by(fit), fit.options.route
    if forced != "auto" and forced not in routes:
        raise InputError(
            f"The route {forced!r} cannot serve this job. These can: {', '.join(routes)}."
        )
    routes = routes if forced == "auto" else [forced]
    pairs = work.rows * work.queries
    if pairs < _OBVIOUS_PAIRS and forced != "cells" and not (work.cached and "cells" in routes):
        few = "pruned" in routes and fit.layout.axes <= 4
        route = "pruned" if few else "products" if "products" in routes else routes[0]
        return Step(
            fit,
            route,
            pairs * _pair(fit),
            "the job is small" if forced == "auto" else "it was asked for",
        )
    crowding = Crowding(fit)
    steps = [
        _cheapest_cells(fit, work, crowding, earlier)
        if route == "cells"
        else Step(fit, route, _pairwise(fit, route, work, crowding))
        for route in routes
    ]
    # Tomorrow a summary needs only the new rows, and new queries would need every pair again.
    best = min(steps, key=lambda s: (s.cost - 1e9) / 8 if work.cached and s.grid else s.cost)
    costs = ", ".join(
        f"{step.route} {step.cost / 1e9:.2g} s" for step in sorted(steps, key=lambda s: s.cost)
    )
    why = (
        "it costs least"
        if best.cost == min(s.cost for s in steps)
        else "its summaries can be cached"
    )
    return replace(
        best, reason=f"{why if forced == 'auto' else 'it was asked for'} (on one core: {costs})"
    )


def _pair(fit: Fit) -> float:
    shape = fit.shape
    exponential = (0.13 + 0.035 * shape.exp_degree) * (not shape.compact or shape.layout.masked)
    own = 5 * (not shape.boundable) + 0.6 * shape.layout.axes * (shape.metric == "minkowski")
    return 0.15 + 0.09 * shape.layout.boxed + 0.07 * len(shape.terms) + exponential + own


def _pairwise(fit: Fit, route: str, work: Work, crowding: Crowding) -> float:
    layout, groups = fit.layout, crowding.group_share
    queries = work.queries + (LANES - 1) / groups / 2  # each group's last pack has spare lanes
    pairs, encoding = work.rows * queries * groups, work.rows * 3.0 * layout.width
    if route == "direct":
        return encoding + pairs * _pair(fit) + _search(fit, work, crowding)
    if route == "products":
        return 2 * encoding + pairs * (_pair(fit) - 0.05 * layout.axes - 0.1)
    reach = _reach(fit, work, crowding)
    if route == "moments":
        blur = _blur(work, crowding, 2 * proxies.count(fit.shape))
        share = crowding.share(reach + blur) - crowding.share(np.maximum(reach - blur, 0))
        share = share + proxies.count(fit.shape) * 12 / (work.batch * groups)
        encoding += work.rows * (15 + 0.6 * proxies.count(fit.shape) * layout.channels)
    else:
        share = crowding.share(reach + _blur(work, crowding, 64))
    visited = pairs * min(float(share.mean()), 1) * (_pair(fit) + 0.2)
    return encoding + _trees(fit, work) + visited + _search(fit, work, crowding)


def _trees(fit: Fit, work: Work) -> float:
    depth = math.log2(max(min(work.batch / 64, work.queries**2 / 8), 2))
    walking = work.queries * max(work.rows / work.batch, 1) * 6 * depth
    return work.rows * (10 + 3 * depth + 2 * fit.layout.width) + walking + work.queries * 80


def _reach(fit: Fit, work: Work, crowding: Crowding) -> np.ndarray:
    reach = min(kernels.reach(fit.shape.kernel, fit.leeway / 30), 1e50)
    if fit.neighbors:
        return reach * crowding.radius(fit.neighbors / (work.rows * crowding.group_share))
    return np.array(reach)


def _blur(work: Work, crowding: Crowding, leaf: int) -> np.ndarray:
    """Return how far the extent of a leaf and of a pack widen the window."""
    shares = leaf / work.batch, LANES / max(work.queries, 1)
    return sum(0.7 * crowding.radius(share / crowding.group_share) for share in shares)  # type: ignore[return-value]


def _search(fit: Fit, work: Work, crowding: Crowding) -> float:
    return _trees(fit, work) + work.queries * 100 * fit.neighbors if fit.neighbors else 0.0


def _cheapest_cells(fit: Fit, work: Work, crowding: Crowding, earlier: list[Step]) -> Step:
    # A margin spares second passes. It is cheap in few dimensions, and with a cache a second
    # pass would have to read every old file.
    margin = {1: 3e3, 2: 300, 3: 100}[fit.layout.axes] * (10 if work.cached else 1)
    # With a cache the grid must not change as the data grows.
    orders = [16 if fit.layout.axes == 3 else 20] if work.cached else grid.ORDERS
    steps = [_cells(fit, work, crowding, grid.widest(fit, order, margin)) for order in orders]
    for other in earlier:
        if other.grid and other.fit.encoder.identity == fit.encoder.identity:
            limits = grid.widest(fit, other.grid.order, margin).widths
            if all(
                width <= limit < 16 * width
                for width, limit in zip(other.grid.widths, limits, strict=True)
            ):
                steps.append(_cells(fit, work, crowding, other.grid, shared=other))
    return min(steps, key=lambda step: step.cost)


def _cells(
    fit: Fit, work: Work, crowding: Crowding, cell: Grid, shared: Step | None = None
) -> Step:
    layout, rows, axes = fit.layout, work.rows, fit.layout.axes
    side = math.prod(cell.widths / fit.widths) ** (1 / axes)
    own = rows * crowding.group_share
    filled = 1 + own / crowding.labels * crowding.share(side * (0.5, 0.564, 0.62)[axes - 1])
    dense = filled >= LEAST_ROWS
    count, loose = rows * float((dense / filled).mean()), rows * float(1 - dense.mean())
    targets = work.queries * float((1 / (1 + filled * work.queries / rows)).mean())
    size = cell.order**axes
    held = 8.0 * (1.3 * count * size * layout.channels + 3 * loose * layout.width)

    carrying, spans = 0.0, [2 * span + 1 for span in cells.spans(fit, cell)]
    for axis, streams in enumerate(cells.streams(fit.shape)):
        places = min(1.3 * count, targets * count ** ((axes - 1 - axis) / axes))
        carrying += (
            places
            * min(spans[axis], count)
            * (40 + len(streams) * size * cell.order * _MULTIPLY_ADD)
        )
    carrying += (
        min(count, targets * math.prod(spans))
        * (crowding.labels - 1)
        * size
        * layout.channels
        * 0.4
    )
    if shared is None:
        cell = _split(fit, cell, work, held, carrying)
    evaluating = (
        (work.queries + LANES / 2 * targets)
        * len(fit.shape.terms)
        * (3 + 1.6 * size * _MULTIPLY_ADD)
    )
    near = float((~dense * crowding.share(_reach(fit, work, crowding) + 1)).mean())
    pairs = work.queries * own * near * _pair(fit) * 1.5 + loose * 120
    cost = (
        2e6
        + carrying
        + pairs
        + min(cell.regions, 3) * evaluating
        + cell.regions * work.queries * 70
    )
    if shared is None:
        cost += (
            rows
            * (
                cell.regions * 3 * layout.width
                + 8
                + 4 * axes
                + 1.3 * size * layout.channels * _MULTIPLY_ADD
            )
            + held * 0.6
        )
    if held / cell.regions > work.memory / 2:
        cost = math.inf
    return Step(fit, "cells", cost, "", cell, int(1.5 * count / cell.regions) + 8, held)


def _split(fit: Fit, cell: Grid, work: Work, held: float, carrying: float) -> Grid:
    """Split a summary that is too large for a worker, or that threads should carry together."""
    regions = math.ceil(held / (work.memory / 5))
    if carrying > 2e8 and not work.cached:
        regions = math.ceil(regions / min(work.threads, 8)) * min(work.threads, 8)
    if regions <= 1:
        return cell
    sample = fit.encoder.rows([fit.encoder.profile.sample])[:, : fit.layout.axes]
    if not len(sample):
        return cell
    extents = np.ptp(np.quantile(sample, [0.02, 0.98], axis=0), axis=0) / cell.widths
    # Stripes along the last axis share no carrying.
    axis = len(extents) - 1 if extents[-1] >= 2 * regions else int(extents.argmax())
    stripe = 2 ** int(math.log2(max(extents[axis] / (4 * regions), 1)))
    regions = min(regions, _MOST_REGIONS, int(extents[axis]) + fit.encoder.centres.shape[1])
    return replace(cell, regions=regions, region_axis=axis, stripe=stripe)
