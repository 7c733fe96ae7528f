"""The cells route: which fits it serves, and the cheapest grid for one."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from dasknw.model.encoder import Encoder, Queries
from dasknw.model.fit import Fit
from dasknw.model.sums import Sums
from dasknw.routes.base import Route, SummaryRoute, Workload
from dasknw.routes.cells import evaluation
from dasknw.routes.cells.costs import SummaryCosts, past_the_edge
from dasknw.routes.cells.grid import Grid, axes_of, orders_for, widest
from dasknw.routes.cells.locals import Locals
from dasknw.routes.cells.summary import Decay, Summariser, Summary
from dasknw.routes.pairwise.routes import Pruned

MOST_AXES = 4
_MOST_REGIONS = 256
_LEAST_LOCALS_BYTES = 64 << 20  # beyond this, local expansions take no more memory than the rows
_KEPT_SHARE = 0.5  # of the rows' bytes. A larger summary is made afresh, on the quickest grid
_BATCH_ROWS = 1 << 16  # which stay in the processor's cache


@dataclass(frozen=True, eq=False)
class Cells(SummaryRoute):
    name = "cells"
    grid: Grid = field(kw_only=True)
    cells: int = 0  # expected in each region

    @classmethod
    def serves(cls, fit: Fit) -> bool:
        """Under `past_only` or `half_life`, queries that do not follow every row are recomputed."""
        signature, layout = fit.signature, fit.layout
        plain = signature.gaussian and layout.axes == layout.coordinates and not layout.folded
        plain = plain and len(signature.directions) <= MOST_AXES and fit.options.tol >= 1e-12
        return plain and all(axis.fits_a_grid for axis in axes_of(fit))

    @classmethod
    def priced(cls, work: Workload, earlier: Sequence[Route]) -> Self:
        fit, axes = work.fit, len(work.fit.signature.directions)
        # A margin spares second passes. It is cheap in few dimensions, and beside a night's
        # other work with a cache, a second pass is dear.
        margin = {1: 2e3, 2: 300}.get(axes, 70) * (10 if work.cached else 1)
        # The budget of a polynomial has a margin already, which is more than its error needs.
        error = max(fit.error_budget / margin * (1, 200, 30)[fit.signature.degree], 1e-14)
        # With a cache the grid must not change as the data grows.
        orders, latitudes = orders_for(axes)[-1 if work.cached else 0 :], _latitudes(work)
        grids = [widest(fit, order, error, latitudes) for order in orders]
        if fit.options.route == cls.name:  # cells too fine to fill would be pruning in disguise
            grids = [grid for grid in grids if SummaryCosts(work, grid).compresses] or grids[-1:]
        single_use = not (work.cached or work.lasting)  # so the grid may suit these very queries
        if single_use and work.queries > work.rows / 8:
            grids += [replace(grid, least=1) for grid in grids[-2:]]
        routes = [cls._on(work, grid, shared=False) for grid in grids]
        for other in earlier:
            if isinstance(other, Cells) and _rows_key(other.fit) == _rows_key(fit):
                own = widest(fit, other.grid.order, error, latitudes)
                ratios = np.divide(own.widths, other.grid.widths)
                if ((ratios >= 1) & (ratios < 8)).all():
                    routes.append(cls._on(work, other.grid, shared=True))
        best = min(routes, key=lambda route: route.cost)
        if work.cached and best.summary_bytes > _KEPT_SHARE * 8 * work.rows * fit.layout.width:
            return cls.priced(replace(work, cached=False), earlier)
        if single_use and (wasted := past_the_edge(work)) > best.cost / 4:
            fine = widest(fit, orders[-1], max(error / 1000, 5e-16), latitudes)
            other = cls._on(work, replace(fine, least=best.grid.least), shared=False)
            if other.cost + wasted / 4 < best.cost + wasted:
                best, wasted = other, wasted / 4
            best = replace(best, cost=best.cost + wasted)
        if early := work.early_share:
            return replace(best, cost=best.cost + max(early, 0.1) * Pruned.estimate(work))
        return best

    @classmethod
    def _on(cls, work: Workload, grid: Grid, shared: bool) -> Self:
        summary = SummaryCosts(work, grid)
        grid = grid if shared else _split(work, grid, summary)
        regions = grid.regions
        cost = summary.using(regions) + (0 if shared else summary.making(regions))
        fits = max(summary.bytes, summary.layer_bytes) / regions <= work.memory / 2
        slabs = (
            min(work.threads // regions, int(summary.translating / (5e6 + 25 * work.queries)), 8)
            or 1
        )
        cells = int(1.5 * summary.count / regions) + 8
        room = _room_for_locals(work) if work.lasting and regions == 1 else 0
        cost += summary.beyond_locals(room) if work.lasting else 0
        sizes = summary.bytes, regions, 1 if room else slabs, cells
        return cls(work.fit, cost if fits else math.inf, "", *sizes, grid=grid, prepared_bytes=room)

    @property
    def needs_certifying(self) -> bool:
        return True

    def recompute_radius(self, mass: float) -> float:
        return evaluation.recompute_radius(self.fit, mass)

    @cached_property
    def encoder(self) -> Encoder:
        """If every weight is 1, the channels of w² repeat those of w, and are left out."""
        encoder = self.fit.encoder.unembedded()
        weights = encoder.variables.weight, encoder.variables.exposure, encoder.factor
        if any(weights) or encoder.variables.recency or self.fit.options.regressors:
            return encoder
        channels = tuple(
            sorted({channel._replace(weights=1) for channel in encoder.layout.channels})
        )
        return replace(encoder, layout=replace(encoder.layout, channels=channels))

    @property
    def summary_key(self) -> Hashable:
        return _rows_key(self.fit), self.grid

    def batch(self, most: int) -> int:
        return min(most, _BATCH_ROWS)

    def summariser(self, region: int) -> Summariser:
        fit, decay = self.fit, Decay()
        if fit.layout.decays:
            decay = Decay(fit.log_factors[-1], fit.latest[1])
        like = Summary.empty(self.encoder.layout, self.grid, decay)
        return Summariser(like, self.cells, region)

    def prepared(self, summary: Summary) -> Locals:
        return Locals(
            self.fit, summary.with_channels(self.fit.layout.channels), self.prepared_bytes
        )

    def evaluate(self, summary: Summary | Locals, queries: Queries, slab: int) -> Sums:
        if isinstance(summary, Locals):
            sums = summary.sums(queries)
        else:
            summary = summary.with_channels(self.fit.layout.channels)
            sums = evaluation.sums_from(self.fit, summary, queries, slab, self.slabs)
        return replace(sums, routes=frozenset([self.name]))


def _room_for_locals(work: Workload) -> float:
    rows_bytes = 8 * work.rows * work.fit.layout.width
    return min(max(rows_bytes, _LEAST_LOCALS_BYTES), work.index_memory / 4)


def _rows_key(fit: Fit) -> Hashable:
    return fit.encoder.identity, fit.layout.decays and fit.log_factors[-1]


def _latitudes(work: Workload) -> tuple[float, float]:
    """Return the least and greatest latitude, without their signs, but for a few strays."""
    for feature in work.fit.encoder.geometry.features:
        if len(feature.columns) > 1:
            sampled = abs(feature.values(work.sample)[feature.columns[0]])
            low, high = np.quantile(sampled, [0.01, 0.99])
            return float(low), float(high)
    return 0.0, 0.0


def _split(work: Workload, grid: Grid, costs: SummaryCosts) -> Grid:
    """Split a summary that is too large for a worker."""
    fit, held = work.fit, costs.bytes
    regions = math.ceil(held / (work.memory / 3))
    repeated = 12 * work.rows * (work.threads - 1) ** 2 + 100 * work.queries + costs.tables
    if work.threads > 1 and held > 1e7 + repeated and not (work.cached or work.lasting):
        regions = max(regions, 2)  # handling rows and queries again costs less than a merge
    if 1 < regions < 4 * work.threads <= 32 and not work.cached:
        regions = math.ceil(regions / work.threads) * work.threads  # so that no thread idles
    if regions <= 1 or not len(sample := fit.encoder.unembedded().rows([work.sample])):
        return grid
    ends = np.quantile(sample[:, grid.directions], [0.02, 0.98], axis=0)
    extents = np.minimum(np.ptp(ends, axis=0) / grid.widths, [t or math.inf for t in grid.turns])
    # Stripes along the last axis share no translation.
    axis = len(extents) - 1 if extents[-1] >= 2 * regions else int(extents.argmax())
    stripe = 2 ** int(math.log2(max(extents[axis] / (4 * regions), 1)))
    regions = min(regions, _MOST_REGIONS, int(extents[axis]) + fit.encoder.scale.centres.shape[1])
    return replace(grid, regions=regions, region_axis=axis, stripe=stripe)
