"""Lays queries out for the walk, and collects their sums and error bounds."""

from dataclasses import replace

import numpy as np

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.kernels import has_pole
from dasknw.model.sums import MASS, NO_SHIFT, SHIFT, Sums
from dasknw.routes.multipole import boxes, errors, walk
from dasknw.routes.multipole.chart import charted
from dasknw.routes.multipole.errors import Accuracy
from dasknw.routes.multipole.sources import Sources
from dasknw.routes.multipole.walk import Bundles, Tools
from dasknw.routes.pairwise import chebyshev, tiles, tree, walks
from dasknw.routes.pairwise.tree import START, STOP
from dasknw.simd.lanes import LANES
from dasknw.simd.powers import FULL
from dasknw.simd.routines import routine

_LEAF = 4 * LANES  # queries at most. Smaller leaves would save less than judging them costs
_POOL_GRIDS = 2048  # of the highest order


def sums_from(fit: Fit, sources: Sources, block: Queries) -> Sums:
    """Return the sums of these sources for the block's live queries, with their error bounds."""
    rows, live = block.rows, block.live
    sums = replace(Sums.empty(fit.signature, len(rows)), routes=frozenset(["multipole"]))
    if not len(live):
        return sums
    accuracy, chart, keys = errors.accuracy_for(fit), sources.chart, fit.layout.keys
    with np.errstate(all="ignore"):  # in queries that are not live
        points = charted(chart, rows)
    most = _LEAF // 2 if accuracy.manhattan else _LEAF  # whole strips cross a leaf's axes
    order, nodes = tree.ordered(fit, points, live, most, LANES)
    grown = boxes.grow(fit, len(chart), points[order, :keys], nodes)
    asked = boxes.measured(chart, grown, accuracy.orders)
    asked = asked._replace(levels=np.empty((len(nodes), len(accuracy.powers))))

    groups, group = fit.encoder.scale.centres.shape[1], np.zeros(len(nodes), np.int64)
    first, end, root, leaf = walks.bundled(nodes, groups, LANES).T
    # Spare lanes repeat their leaf's last query.
    members = order[np.minimum(first[:, None] + np.arange(LANES), end[:, None] - 1)]
    group[leaf] = root
    nodes[:, [START, STOP]] = first.searchsorted(nodes[:, [START, STOP]])

    queries = _bundles(len(leaf), keys, sums.values.shape[1])
    queries.columns[:] = _in_lanes(rows[members, :keys])
    queries.sums[:, :LANES] = NO_SHIFT
    places = _in_lanes(points[members, : len(chart)])
    errors.least_sums(accuracy, chart, sources.boxes, asked, group)
    tools = _tools(fit, accuracy, sources)
    spent = walk.walk(accuracy, sources, asked, groups, queries, places, tools)

    values = queries.sums.reshape(len(leaf), -1, LANES)
    with np.errstate(all="ignore"):
        unit = asked.levels[leaf, :, None] - accuracy.powers[:, None] * values[:, SHIFT, None]
        bounds = np.where(spent[leaf, :, None] > 0, spent[leaf, :, None] * np.exp2(unit), 0)
    values[:, -len(accuracy.powers) :] = bounds
    sums.values[members] = values.swapaxes(1, 2)
    return sums


def _in_lanes(values: np.ndarray) -> np.ndarray:
    """Turn (bundles, LANES, columns) into (bundles, columns * LANES)."""
    return np.ascontiguousarray(values.swapaxes(1, 2)).reshape(len(values), -1)


def _bundles(count: int, keys: int, sums: int) -> Bundles:
    return Bundles(*(chebyshev.aligned(count * each).reshape(count, -1) for each in (keys, sums)))


def _tools(fit: Fit, accuracy: Accuracy, sources: Sources) -> Tools:
    signature, layout = fit.signature, fit.layout
    axes, each = len(sources.chart), sources.condensed.each
    apart = precise = replace(signature, apart=True)
    if not has_pole(signature.kernel):
        degree = 9 if accuracy.budget > 1e-10 else FULL
        apart, precise = signature, replace(signature, exp_degree=degree)
    steps, terms = len(accuracy.orders), len(signature.terms)
    return Tools(
        fit.parameters,
        routine(tiles.add_rows, signature),
        routine(tiles.add_rows, apart),
        routine(tiles.add_rows, precise),
        routine(walk.interpolate, signature, axes),
        np.array([term.channel.weights for term in signature.terms]),
        chebyshev.spreader(axes, len(layout.channels), layout.width, accuracy.orders[-1]),
        _bundles(steps * -(-each // LANES), layout.keys, MASS + terms + len(layout.bounded)),
        np.zeros((each, layout.keys)),
        np.empty((each, MASS + terms)),
        np.empty((min(_POOL_GRIDS * each, 1 << 20), layout.width)),
        np.zeros((len(sources.boxes.nodes) + 1, steps), np.int64),
        np.empty(len(layout.bounded)),
        np.empty(axes),
    )
