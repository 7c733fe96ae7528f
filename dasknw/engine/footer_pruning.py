"""Finds, from footers alone, the training chunks that no query can reach."""

import math
from collections.abc import Sequence

import numpy as np

from dasknw.model import kernels
from dasknw.model.families import negligible
from dasknw.model.metrics import Euclidean
from dasknw.model.variables import Variables
from dasknw.options import Regression
from dasknw.sources.base import Chunk, Source

# A row with this share of the nearest row's weight changes no result, however many there are.
_NOTHING = 1e-60


def within_reach(
    chunks: Sequence[Chunk], queries: Source, options: Regression, variables: Variables
) -> Sequence[Chunk]:
    """Return the chunks that may matter, provided that none of them holds an incomplete row."""
    bandwidths = variables.bandwidths(options)
    # With any of these, the rows that are nearest in space may count for nothing.
    roles = options.weight, options.by, options.past_only, options.half_life, options.neighbors
    if (
        any(roles)
        or options.robust  # every row has a say in the median residual
        or options.exposure
        or variables.discrete
        or not isinstance(variables.metric, Euclidean)
        or callable(options.kernel)
        or None in bandwidths.values()
        or options.degree == "auto"
        or (options.degree and math.inf in bandwidths.values())
    ):
        return chunks
    share = negligible(options, _NOTHING * bool(options.tol))
    asked = queries.chunks(max(queries.rows, 1))
    if not asked:
        return chunks
    nearest, farthest = np.zeros(len(chunks)), np.zeros(len(chunks))
    with np.errstate(invalid="ignore", over="ignore"):
        for feature in variables.continuous:
            unit = 1e9 if feature.ticks_per_second else 1  # footers give times in nanoseconds
            width = (bandwidths[feature.name] or math.inf) * unit
            name = feature.name if feature.straight else ""
            (low, high), (lows, highs) = _bounds(chunks, name), _bounds(asked, name)
            gap = np.maximum(low - highs.max(), lows.min() - high).clip(0)
            span = np.maximum(high - lows.min(), highs.max() - low)
            nearest += np.nan_to_num(gap / width) ** 2
            farthest += np.nan_to_num(span / width, posinf=np.inf) ** 2
    # Weights are relative to the nearest row, which is no farther than any chunk's far corner.
    radius = kernels.reach(options.kernel, share, beyond=math.sqrt(farthest.min()))
    needed = nearest <= radius * radius * (1 + 1e-9)
    needed[nearest.argmin()] = True
    complete = set(options.train_columns)
    return [
        c for c, need in zip(chunks, needed, strict=True) if need or not complete <= c.bounds.keys()
    ]


def _bounds(chunks: Sequence[Chunk], column: str) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.array([chunk.bounds.get(column, (-np.inf, np.inf)) for chunk in chunks], float).T
    return low - abs(low) * 1e-15, high + abs(high) * 1e-15  # large integers were rounded
