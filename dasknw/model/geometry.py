"""Continuous features as coordinates, so that every route sees only points in space.

Features embed their raw values, and the metric then transforms the points. Nothing is divided
by a bandwidth here: routes subtract first, which keeps large offsets exact.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from dasknw.model.features import Feature, Values
from dasknw.model.metrics import Euclidean, Metric
from dasknw.model.training_statistics import TrainingStatistics

_FARTHEST = 1e60  # widths to which a regressor is clipped, so that its fourth power is finite


class Regressor(Feature):
    """The kind of a direction that is no part of the polynomial, and has only a linear term."""


class Direction(NamedTuple):
    """A feature's tangent at the query. On a circle or a globe it turns with the query."""

    kind: type[Feature]
    start: int  # the feature's first coordinate
    column: int  # among the feature's own

    @property
    def coordinates(self) -> range:
        return range(self.start, self.start + self.kind.coordinates)


class Geometry:
    """The map from raw values, (rows,) for each column, to points: (coordinates, rows).

    The first coordinates are the axes, on which distances are measured. Any others serve only the
    local fit: the polynomial's come first, and then those of the `regressors`.

    features    those of `all_features` that have coordinates
    chords      how many axes each feature with a finite bandwidth spans
    widths      (coordinates,): what an offset along each is divided by
    directions  those along which the local polynomial varies: one for each column
    regressors  those that need a coordinate of their own, each with its direction
    linear      the number of every regressor's direction, counting those two lists as one
    steps       for each column with a finite bandwidth, a small step and its `slope_unit`
    """

    def __init__(
        self,
        features: list[Feature],
        bandwidths: Mapping[str, float],
        metric: Metric,
        polynomial: bool,
        training: TrainingStatistics,
        regressors: Sequence[Feature] = (),
    ) -> None:
        self.all_features = features
        extent = {f.name: training.extent(f) for f in features}
        measured = [f for f in features if bandwidths[f.name] < math.inf]
        # An infinite bandwidth leaves a feature in the local fit, unless it is constant.
        others = [f for f in features if bandwidths[f.name] == math.inf and extent[f.name]]
        self.features = measured + others * polynomial
        self.chords = tuple(feature.coordinates for feature in measured)
        self.curved = not all(feature.straight for feature in self.features)
        self.metric = metric.fitted(training, sum(self.chords)) if measured else Euclidean()

        lengths = {f.name: f.embedded_length(bandwidths[f.name]) for f in measured}
        lengths |= {f.name: 2.0 ** math.ceil(math.log2(extent[f.name])) for f in others}
        widths = [lengths[f.name] for f in self.features for _ in range(f.coordinates)]
        self.widths, fitted = self.metric.widths(widths, polynomial)
        starts = accumulate((f.coordinates for f in self.features), initial=fitted.start)
        self.directions = tuple(
            Direction(type(f) if f.coordinates > 1 else Feature, start, index)
            for f, start in zip(self.features * bool(fitted), starts, strict=False)
            for index in range(len(f.columns))
        )
        # A regressor that the polynomial has already shares that feature's linear term.
        shared = self.owners if polynomial and not metric.one_bandwidth else []
        own = [f for f in regressors if f not in shared]
        self.regressors = {
            f: Direction(Regressor, len(self.widths) + at, 0) for at, f in enumerate(own)
        }
        self.linear = tuple(
            shared.index(f) if f in shared else len(self.directions) + own.index(f)
            for f in regressors
        )
        self.widths += [_typical_range(f, training) for f in own]
        self.vast = any(extent[name] > 1e250 * length for name, length in lengths.items())
        self.steps: dict[str, tuple[float, float]] = {}
        for f in measured:
            step = 1e-6 * min(bandwidths[f.name] * f.raw_unit, extent[f.name] or math.inf)
            self.steps |= dict.fromkeys(f.columns, (step, f.slope_unit))

    @property
    def owners(self) -> list[Feature]:
        """The feature of each direction."""
        return [feature for feature in self.features for _ in feature.columns]

    def coordinates(self, values: Values, embedded: bool = True) -> list[np.ndarray]:
        """Unless `embedded`, periods and places keep their raw columns."""
        if self.curved and not embedded:
            return [values[name] for feature in self.features for name in feature.columns]
        each = (f.embedded(*(values[name] for name in f.columns)) for f in self.features)
        points = [coordinate for some in each for coordinate in some]
        return self.metric.transformed(points)[: len(self.widths) - len(self.regressors)]

    def regressor_coordinates(self, values: Values) -> list[np.ndarray]:
        """Return the coordinates that follow those of `coordinates`."""
        ends = {f.name: _FARTHEST * self.widths[each.start] for f, each in self.regressors.items()}
        return [values[name].clip(-end, end) for name, end in ends.items()]

    def jacobian(self, points: np.ndarray) -> tuple[list[str], np.ndarray]:
        """Return columns, and how fast the offset along each direction grows with each column.

        `points` is (coordinates, queries), and the result is (columns, directions, queries).
        """
        names = [name for feature in self.features for name in feature.columns]
        jacobian = np.zeros((len(names), len(names), points.shape[1]))
        for at, (feature, direction) in enumerate(zip(self.owners, self.directions, strict=True)):
            jacobian[at, at] = feature.speeds(*points[direction.coordinates])[direction.column]
        widths = np.array([self.widths[direction.start] for direction in self.directions])
        return names, self.metric.chained(jacobian) / widths[:, None]


def _typical_range(feature: Feature, training: TrainingStatistics) -> float:
    """Return a power of two near the range of most rows, which a few wild values do not stretch."""
    values = np.sort(feature.values(training.sample)[feature.name])
    values = values[np.isfinite(values)]
    middle = (
        values[-1 - len(values) // 20] / 2 - values[len(values) // 20] / 2 if len(values) else 0
    )
    return 2.0 ** min(math.ceil(math.log2(middle or training.extent(feature) or 1)), 800)
