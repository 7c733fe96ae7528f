"""Weighted quantiles of windows that are held whole, in time linear in their rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.routes.pairwise.pairs import Pairs, pairs_of
from dasknw.routes.pairwise.tree import Tree
from dasknw.simd.compiler import FloatsIn, IndexMatrix, Matrix, MatrixIn, borrowing, compiled

SLACK = 1e-12  # a share this far below a level still reaches it
_MOST_BINS = 4096


def residuals_of(
    plain: Fit, asked: Queries, tree: Tree, budget: float, **limits: Any
) -> Iterator[Pairs]:
    """As `pairs_of`, but a pair's values are its targets, less the query's polynomials if any."""
    out = None
    for run in pairs_of(plain, asked, tree, budget, **limits):
        if out is None:
            out = (
                run.values
                if len(run.values)
                else np.empty((plain.layout.targets, len(run.weights)))
            )
        _subtract(tree.rows, plain.layout.keys + 1, run, out)
        yield run._replace(values=out)


@compiled
def _subtract(rows: MatrixIn, column: int, run: Pairs, out: Matrix) -> None:
    for target in range(len(out)):
        for span in range(len(run.spans)):
            for pair in range(np.uint64(run.spans[span, 1]), np.uint64(run.spans[span, 2])):
                y = rows[np.uint64(run.members[pair]), column + target]
                out[target, pair] = y - run.values[target, pair] if len(run.values) else y


@borrowing
def _quickselect(values: np.ndarray, weights: np.ndarray, stop: int, need: float) -> float:
    """Return the least of the first values that has `need` of the weight at or below it."""
    start, state = 0, np.uint64(stop)
    while stop - start > 1:
        state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        pivot = values[start + np.int64(state >> np.uint64(33)) % (stop - start)]
        less, here, more, below, equal = start, start, stop, 0.0, 0.0
        while here < more:  # Dijkstra's three-way partition, which ties cannot slow
            value, weight = values[here], weights[here]
            if value < pivot:
                to, less, below = less, less + 1, below + weight
            elif value > pivot:
                to = more = more - 1
            else:
                to, equal = here, equal + weight
            values[here], weights[here] = values[to], weights[to]
            values[to], weights[to] = value, weight
            here += not value > pivot
        if need <= below and less > start:
            stop = less
        elif need > below + equal and more < stop:
            start, need = more, need - below - equal
        else:
            return pivot
    return values[start]


@compiled
def select(
    spans: IndexMatrix, weights: FloatsIn, values: MatrixIn, levels: FloatsIn, out: Matrix
) -> None:
    """Fill `out`, (queries, targets x levels), for each span that holds all of a query's rows.

    One pass chains the values into bins. Only the bin in which a level falls is searched.
    """
    longest = 0
    for span in range(len(spans)):
        longest = max(longest, spans[span, 2] - spans[span, 1])
    masses, heads = np.empty(_MOST_BINS), np.empty(_MOST_BINS, np.int32)
    links, some, theirs = np.empty(longest, np.int32), np.empty(longest), np.empty(longest)
    for span in range(len(spans)):
        query, start, stop = spans[span, 0], spans[span, 1], spans[span, 2]
        own, bins = weights[start:stop], min(stop - start, _MOST_BINS)
        for target in range(len(values) * spans[span, 3] * (start < stop)):
            sample, total = values[target, start:stop], 0.0
            low = high = sample[0]
            for at in range(0, len(sample), 1 + len(sample) // 512):  # the end bins take the rest
                low, high = min(low, sample[at]), max(high, sample[at])
            for place in range(bins):
                masses[place], heads[place] = 0.0, -1
            scale, last = bins / (high - low), bins - 1.0
            for at in range(len(sample)):
                x = (sample[at] - low) * scale
                slot = np.uint64(min(x, last) if x > 0 else 0.0)
                masses[slot] += own[at]
                links[at], heads[slot] = heads[slot], at
            for place in range(bins):
                total += masses[place]
            place, below = 0, 0.0
            for index in range(len(levels)):
                need = (levels[index] - SLACK) * total
                while place < bins - 1 and (below + masses[place] < need or heads[place] < 0):
                    place, below = place + 1, below + masses[place]
                count, at = 0, heads[place]
                while at >= 0:
                    some[count], theirs[count] = sample[at], own[at]
                    count, at = count + 1, links[at]
                found = _quickselect(some, theirs, count, need - below)
                out[query, target * len(levels) + index] = found
