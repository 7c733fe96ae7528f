"""Sums for queries from a summary, with a bound on each query's error."""

import math
from dataclasses import replace

import numpy as np

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.sums import MASS, SHIFT, Sums
from dasknw.routes.cells import charts, operators, streams
from dasknw.routes.cells.grid import FARTHEST_CELL, Grid, axes_of
from dasknw.routes.cells.summary import Summary
from dasknw.routes.cells.translation import Sources, Targets, moments_to_locals
from dasknw.routes.distinct import distinct, grouped, within
from dasknw.routes.pairwise.accumulators import exact_accumulator

_HORIZON = 14.0  # bandwidths, for a tame target
_UNDERFLOW = 40.0  # bandwidths at which the Gaussian is 0 in float64
_UNKNOWN = 1e300  # an error bound that certifies nothing
_FAINTEST = 1e-300  # bounds what underflow takes from a sum, as when all its rows have decayed
_NOTHING = np.empty((0, 0))
_ZONE_DEGREES, _ZONE_BANDS = 8.0, 64  # at most, in the bands that share a rank and error bounds


def problem_of(fit: Fit, grid: Grid) -> operators.Problem:
    kinds = {streams.kind_of(fit.signature, term) for term in fit.signature.terms}
    order = fit.bounded_order
    return operators.Problem(grid, axes_of(fit), tuple(sorted(kinds)), _horizon(fit), order)


def recompute_radius(fit: Fit, mass: float) -> float:
    """Return the bandwidths past which no row matters to a strict sum of at least this mass."""
    return math.sqrt(squared_reach(fit, np.log(mass))) if mass > 1e-200 else math.inf


def squared_reach(fit: Fit, log_mass: np.ndarray) -> np.ndarray:
    """As `recompute_radius`, squared, and from logarithms: far queries' masses would underflow."""
    weight, growth = fit.spread.weight[0].sum(), _UNDERFLOW**fit.signature.order
    margin = math.log(growth * 100 / fit.strict().error_budget)
    return 2 * (np.maximum(math.log(weight) - log_mass, 0) + margin) + _wild_margin(fit)


def _horizon(fit: Fit) -> float:
    """Each cell within so many bandwidths is bounded alone, and all the rest together."""
    return min(math.ceil(math.sqrt(_HORIZON**2 + _wild_margin(fit))), _UNDERFLOW)


def _wild_margin(fit: Fit) -> float:
    """Return how many squared bandwidths farther a wild target's largest rows are felt."""
    return 2 * max(channel.power for channel in fit.layout.channels) * fit.log_range


def sums_from(fit: Fit, summary: Summary, queries: Queries, slab: int, slabs: int) -> Sums:
    """Sum for the queries in one of so many slabs of space, which share no translation."""
    signature, layout, grid, rows = fit.signature, fit.layout, summary.grid, queries.rows
    sums, loose = Sums.empty(signature, len(rows)), loose_rows(fit, summary)
    targets = _targets(fit, grid, 0, rows, queries.live)
    first, end = (len(targets.keys) * edge // slabs for edge in (slab, slab + 1))
    targets = targets._replace(keys=targets.keys[first:end], spans=targets.spans[first:end])
    (starts, stops), problem = targets.spans.T, problem_of(fit, grid)
    live = targets.order[starts[0] : stops[-1]] if end > first else targets.order[:0]
    if len(summary.keys) and len(queries.live):
        values, bounded = sums.values, list(map(layout.channels.index, layout.bounded))
        weights = _weights(summary)
        bounds = values[:, MASS + len(signature.terms) :]
        if grid.charts > 1:
            polar = polar_cells(problem, targets.keys).repeat(stops - starts)
            turned = _targets(fit, grid, 1, rows, np.sort(live[polar]))
            _add_chart(fit, summary, weights, 1, turned, values, slab)
            if signature.order:
                part = values[reached := np.flatnonzero(values[:, MASS])]
                charts.turn_back(signature, grid.directions[-2], rows[reached], part)
                values[reached] = part
                bounds *= 2 ** (signature.order / 2)
        _add_chart(fit, summary, weights, 0, targets, values, slab)
        loose_weights = summary.loose[summary.layout.keys :].sum(axis=1)[bounded]
        if not slab:  # all cells past the horizon are bounded together
            bounds += _tail(fit, weights.sum(axis=0), problem.horizon) + _FAINTEST
        if len(loose):
            # Only queries near a loose row, or with little mass, need the pairwise sum below.
            # The first query of a cell stands for the rest.
            radius, firsts = _loose_radius(fit, grid, len(loose)), targets.order[starts]
            diagonal = math.hypot(*map(problem.width, range(len(grid.widths))))
            near = within(rows[firsts], loose, (radius + diagonal) * fit.widths)
            near |= values[firsts, MASS] < loose_weights[0] / len(loose)
            spared, near = np.zeros(len(rows), bool), near.repeat(stops - starts)
            spared[live], live = ~near, live[near]
            for bound, tail in zip(bounds.T, _tail(fit, loose_weights, radius), strict=True):
                bound += np.where(spared, tail, 0)
        sums = aged(fit, summary, rows, sums)
    if not len(loose):
        return sums
    pairs = exact_accumulator(fit, replace(queries, live=live), sums)
    pairs.add(loose)
    return pairs.state


def local_polynomials(fit: Fit, summary: Summary, most: int) -> tuple[np.ndarray, ...]:
    """Translate to at most so many of the summary's own cells, and return a row for each of them.

    These are its key, its polynomial for each term, and its error bounds. Loose rows are left out.
    """
    grid, keys, weights = summary.grid, summary.keys, _weights(summary)
    axes, terms, problem = len(grid.widths), len(fit.signature.terms), problem_of(fit, grid)
    own = np.argsort(-weights[:, 0], kind="stable")
    if grid.limit:
        own, keys = own[keys[own, -1 - axes] == 0], np.delete(keys, -1 - axes, axis=1)
        own = own[~polar_cells(problem, keys[own])] if grid.charts > 1 else own
    keys = keys[own[:most]]
    keys, each = keys[np.lexsort(keys.T[::-1])], np.arange(len(keys))
    centres = np.ascontiguousarray(((keys[:, -axes:] + 0.5) * grid.widths).T)
    spans, values = np.column_stack([each, each + 1]), Sums.empty(fit.signature, len(keys)).values
    targets = Targets(keys, each[:0], spans, each, centres, np.array(grid.widths))
    kept = np.zeros((len(keys), terms * grid.order**axes))
    _add_chart(fit, summary, weights, 0, targets, values, 0, kept)
    tail = _tail(fit, weights.sum(axis=0), problem.horizon) + _FAINTEST
    return keys, kept, values[:, MASS + terms :] + tail


def _weights(summary: Summary) -> np.ndarray:
    """Return each cell's plain sum of each bounded channel."""
    bounded = list(map(summary.layout.channels.index, summary.layout.bounded))
    return np.ascontiguousarray(summary.moments[:, :: summary.grid.size][:, bounded])


def polar_cells(problem: operators.Problem, keys: np.ndarray) -> np.ndarray:
    """Flag the cells that the second chart reaches."""
    edge = problem.grid.limit / problem.grid.widths[-2] - operators.band_reach(problem)
    return abs(keys[:, -2] + 0.5) > edge - 1


def _tail(fit: Fit, weights: np.ndarray, radius: float) -> np.ndarray:
    """Bound the sums of rows so far away, from their total in each bounded channel."""
    powers = np.array([channel.weights for channel in fit.layout.bounded])
    return weights * np.exp(-(radius**2) / 2 * powers) * radius**fit.signature.order


def _loose_radius(fit: Fit, grid: Grid, count: int) -> float:
    """Return the bandwidths past which so many rows weigh the grid's error of one row."""
    squared = 2 * math.log(count * _HORIZON**fit.signature.order / grid.error)
    return _horizon(fit) if fit.layout.wild else math.sqrt(max(squared, 25))


def loose_rows(fit: Fit, summary: Summary) -> np.ndarray:
    """Return the loose rows as the pairwise routes take them."""
    geometry, raw = fit.encoder.geometry, summary.loose
    if not geometry.curved:
        return np.ascontiguousarray(raw.T)
    names = [name for feature in geometry.features for name in feature.columns]
    points = geometry.coordinates(dict(zip(names, raw, strict=False)))
    return np.column_stack([*points, *raw[len(names) :]])


def aged(fit: Fit, summary: Summary, rows: np.ndarray, sums: Sums) -> Sums:
    """Set the shifts. For a query that follows every row, `half_life` is one common factor."""
    sums.values[:, SHIFT] = 0
    if fit.layout.decays:
        times = np.fmax(rows[:, fit.layout.discrete[-1]], summary.tick)
        sums = sums.scaled(
            np.fmax(summary.decay.log_factor * (times - summary.decay.reference), -1e300)
        )
    if fit.layout.decays or fit.layout.past_only:
        early = ~summary.precedes(fit.layout, rows)
        sums.values[early, MASS + len(fit.signature.terms) :] = _UNKNOWN
    return sums


def _targets(fit: Fit, grid: Grid, chart: int, rows: np.ndarray, live: np.ndarray) -> Targets:
    """Sort the live queries by their cells on one chart."""
    everyone, axes = len(live) == len(rows), len(grid.widths)
    own = charts.of_queries(fit.signature, grid, chart, rows if everyone else rows.take(live, 0))
    numbers, keys = distinct(own, charts.key_widths(fit.layout, grid, charted=False))
    ranking, points = np.lexsort(keys.T[::-1]), own[-axes:]
    order, counts = grouped(np.argsort(ranking)[numbers], len(keys), 0)
    if not everyone:
        order, points = live[order], np.empty((axes, len(rows)))
        points[:, live] = own[-axes:]
    spans = np.column_stack([counts.cumsum() - counts, counts.cumsum()])
    return Targets(keys[ranking], counts[:0], spans, order, points, np.array(grid.widths))


def _ranks(keys: np.ndarray) -> np.ndarray:
    """Rank cells by each tail of their keys: those with equal tails are translated to one place."""
    ranks = np.zeros((keys.shape[1] + 1, len(keys)), np.int64)
    for level in reversed(range(keys.shape[1])):
        first = np.unique(keys[:, level], return_inverse=True)[1]
        ranks[level] = np.unique(first * len(keys) + ranks[level + 1], return_inverse=True)[1]
    return ranks


def _add_chart(
    fit: Fit,
    summary: Summary,
    weights: np.ndarray,
    chart: int,
    targets: Targets,
    values: np.ndarray,
    slab: int,
    kept: np.ndarray = _NOTHING,
) -> None:
    """Translate the cells of one chart, to one zone of latitude at a time."""
    grid, keys, axes = summary.grid, summary.keys, len(summary.grid.widths)
    problem, usable = problem_of(fit, grid), True
    bands = zones = np.zeros(len(targets.keys), np.int64)
    if grid.limit:
        usable, keys = keys[:, -1 - axes] == chart, np.delete(keys, -1 - axes, axis=1)
        bands, reach = targets.keys[:, -2].astype(np.int64), operators.band_reach(problem)
        each = min(int(_ZONE_DEGREES / grid.widths[-2]), _ZONE_BANDS) or 1
        zones = bands // each
    ranks = _ranks(keys)
    order, unknown = ranks[0].argsort(), ~(abs(targets.keys[:, -axes:]).max(axis=1) < FARTHEST_CELL)
    # Slabs take the zones in different orders, so that two seldom plan the same one at once.
    for number in np.random.default_rng(slab).permutation(np.unique(zones)).tolist():
        own, near, ends = np.flatnonzero((zones == number) & ~unknown), order, (0, 0)
        if grid.limit:
            pole = math.floor(90 / grid.widths[-2])
            ends = max(number * each, -pole - 1), min(number * each + each - 1, pole)
            reached = usable & (keys[:, -2] >= ends[0] - reach) & (keys[:, -2] <= ends[1] + reach)
            near = order[reached[order]]
        if not len(near):
            continue
        if not (zone := operators.zone(problem, ends)):
            unknown[own] = True
            continue
        present, variants = np.unique(bands[own], return_inverse=True)
        steps = streams.translations(fit, problem, zone, present.tolist() or [0])
        asked = targets._replace(keys=targets.keys[own], bands=variants, spans=targets.spans[own])
        moments_to_locals(
            Sources(summary.moments, weights, keys, ranks, near), steps, asked, values, kept
        )
    for start, stop in targets.spans[unknown]:
        values[targets.order[start:stop], MASS + len(fit.signature.terms) :] = _UNKNOWN
