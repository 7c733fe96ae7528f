"""How crowded the training rows are around a typical query, judged from the survey's sample.

Queries are taken to fall as the rows do. The figures steer the planner and nothing else.
"""

import math
from collections.abc import Iterator
from functools import reduce

import numpy as np

from dasknw.model.columns import Columns
from dasknw.model.fit import Fit
from dasknw.model.metrics import Chebyshev, Manhattan, Metric
from dasknw.simd.compiler import Floats, FloatsIn, StridedIn, compiled

_LEAST_PROBES, _MOST_PROBES = 24, 96
_PAIRS_PER_PROBE = 1e6  # of the job. A probe takes a few hundredths of the time that they would
_TRUSTED = 4  # neighbours in the sample, below which counts are extrapolated


class DensityEstimate:
    """Sorted distances, in bandwidths, from some probe rows to the rest of the sample."""

    def __init__(self, fit: Fit, sample: Columns, pairs: float, part: float) -> None:
        layout, rows = fit.layout, fit.encoder.rows([sample])
        rows = rows[:: 1 + len(rows) * layout.axes // 16384]
        self._widths, self._points = fit.widths[: layout.axes], rows[:, : layout.axes]
        count = int(min(max(pairs / _PAIRS_PER_PROBE, _LEAST_PROBES), _MOST_PROBES))
        squared = np.full((min(len(rows), count) or 1, len(rows) + 4 * _TRUSTED), np.inf)
        if len(rows):
            probes = rows[np.linspace(0, len(rows) - 1, len(squared)).astype(int)]
            axes = range(layout.axes)
            with np.errstate(over="ignore"):
                offsets = (
                    abs(rows[:, a].copy() - probes[:, a, None]) / fit.widths[a] for a in axes
                )
                squared[:, : len(rows)] = _squared_distances(fit.signature.metric, offsets)
        squared.sort(axis=1)
        self._squared, self._sampled = squared[:, 1:], max(len(rows) - 1, 1)
        ranked = self._squared.T[[_TRUSTED - 1, 4 * _TRUSTED - 2]]
        self._near, far = np.sqrt(ranked.clip(1e-200, 1e200), order="C")
        # Rows often lie on a surface or a curve, and then thin out more slowly as a ball shrinks.
        self.dimension = min(1.45 / max(np.log(far / self._near).mean(), 1e-9), max(layout.axes, 1))
        sizes = fit.spread.rows[0]
        self.group_share = min(float(sizes @ sizes / sizes.sum() ** 2) / part, 1)
        self.labels = (
            len({tuple(row) for row in rows[:, layout.discrete].tolist()})
            if layout.discrete and len(rows)
            else 1
        )
        if self.labels > len(rows) / 4:  # then the sample has missed many
            known = fit.encoder.seen_labels
            self.labels = min(math.prod(len(known[f.name]) for f in fit.encoder.discrete), 10**9)

    def share(self, radius: float | np.ndarray) -> np.ndarray:
        """Return, for each probe, the share of rows within so many bandwidths."""
        radii = np.full(len(self._near), radius, float)
        return _shares(self._squared, self._near, radii, self.dimension, self._sampled)

    @np.errstate(over="ignore")
    def outside(self, queries: np.ndarray) -> np.ndarray:
        """Return the bandwidths from each encoded query to the box that spans 99% of the rows."""
        if not (count := len(self._points)):
            return np.zeros(len(queries))
        low, high = np.sort(self._points, axis=0)[[count // 200, -1 - count // 200]]
        gaps = np.maximum(low - queries[:, : len(low)], queries[:, : len(low)] - high)
        return np.linalg.norm(gaps.clip(0) / self._widths, axis=1)

    def radius(self, share: float) -> np.ndarray:
        """Return, for each probe, the bandwidths within which that share of rows lies."""
        count = min(share, 1) * self._sampled
        if count >= _TRUSTED:
            return np.sqrt(self._squared[:, int(count) - 1].clip(0, 1e200))
        return self._near * (count / _TRUSTED) ** (1 / self.dimension)


@compiled
def _shares(
    squared: StridedIn, near: FloatsIn, radii: FloatsIn, dimension: float, sampled: int
) -> Floats:
    """Count by bisection, and extrapolate inwards from `near` where that finds too few."""
    shares = np.empty(len(radii))
    for probe, radius in enumerate(radii):
        count, beyond = 0, squared.shape[1]
        while count < beyond:
            middle = (count + beyond) // 2
            within = squared[probe, middle] <= radius * radius
            count, beyond = (middle + 1, beyond) if within else (count, middle)
        thinned = _TRUSTED * min(radius / near[probe], 1.0) ** dimension
        shares[probe] = min((count if count >= _TRUSTED else thinned) / sampled, 1.0)
    return shares


def _squared_distances(metric: Metric, offsets: Iterator[np.ndarray]) -> np.ndarray:
    """Any other metric is taken to be Euclidean."""
    if isinstance(metric, Manhattan | Chebyshev):
        combined = np.add if isinstance(metric, Manhattan) else np.maximum
        return reduce(combined, offsets, np.zeros(1)) ** 2
    return reduce(np.add, map(np.square, offsets), np.zeros(1)) ** metric.order
