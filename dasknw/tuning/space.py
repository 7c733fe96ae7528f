"""What there is to choose, as points on a lattice: one axis for each "auto", in ratios of 1%."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dasknw.engine.run import Run
from dasknw.errors import InputError
from dasknw.model import kernels, units
from dasknw.model.columns import Columns, numbers
from dasknw.model.features import DROPPED, Feature, Ordinal
from dasknw.options import Regression, Width
from dasknw.options.regression import MAX_DEGREE
from dasknw.routes.choice import serving_routes

OCTAVE = 64  # steps that double a bandwidth
Point = tuple[int, ...]
Kind = Literal["width", "half_life", "factor", "neighbors"]
DROP = 1 << 30  # the place, beyond any bound, of a feature that leaves the polynomial too

_MOST_NEIGHBORS = 2048
# Where labels must match, a trace of weight for the others still lets a new label be predicted.
# Beyond so many labels, that would cost several times what a factor of 0 does.
_TRACE, _MOST_TRACED = 1e-30, 100


def _steps(value: float) -> int:
    return round(OCTAVE * math.log2(min(max(value, 1e-290), 1e290)))


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


@dataclass(frozen=True)
class Axis:
    """A width, a half-life, the odds of a factor, or a count of neighbours, as a logarithm."""

    kind: Kind
    features: tuple[Feature, ...]  # several if the metric takes one bandwidth for all
    low: int
    start: int
    high: int  # here a feature needs no window
    least: float = 0.0  # a factor's value at `low`

    @property
    def name(self) -> str:
        own_option = self.kind in ("half_life", "neighbors")
        return self.kind if own_option else ", ".join(feature.name for feature in self.features)

    def ignores(self, at: int) -> bool:
        return at >= self.high and self.kind != "neighbors"

    def value(self, at: int, finite: bool = False) -> float:
        """`finite` all but ignores a feature at the top, which spares compiling a new routine."""
        if at == DROP:
            return DROPPED
        size = 2 ** (at / OCTAVE)
        if self.kind == "neighbors":
            return round(size)
        if self.ignores(at):
            widest = _rounded(size * 1e3) if finite else math.inf
            return 1 - 1e-9 * finite if self.kind == "factor" else widest
        if self.kind == "factor":
            share = round(size / (1 + size), 3 + int(abs(math.log10(size))))
            return share if at > self.low else self.least
        if not (known := self.features[0].units):
            return _rounded(size)
        unit = known[units.spell(size, known).lstrip("0123456789.e+-")]
        return _rounded(size / unit) * unit

    def spelt(self, value: float) -> Width:
        if value == math.inf:
            return "drop" if value is DROPPED else "inf"
        known = self.features[0].units if self.kind in ("width", "half_life") else {}
        return units.spell(value, known) if known else value


def spaces(run: Run, options: Regression, sample: Columns) -> list["Space"]:
    """Return a space for each degree that may be chosen, lowest first."""
    if options.degree != "auto":
        return [Space(run, options, sample)]
    found, refusals = [], []
    for degree in range(1 + MAX_DEGREE * bool(run.model.variables.continuous)):
        given: dict[str, Any] = dict(options, degree=degree)
        try:
            space = Space(run, Regression(**given), sample)
            fit, *_ = run.model.fits(space.options(space.start))
            serving_routes(fit)
            found.append(space)
        except InputError as refusal:
            refusals.append(refusal)
    if not found:
        raise refusals[0]
    return found


class Space:
    """The axes of a search, and the options that each point stands for."""

    def __init__(self, run: Run, options: Regression, sample: Columns) -> None:
        self.base, self.variables, self._run = options, run.model.variables, run
        self.given = self.variables.bandwidths(options)
        free = [feature for feature in self.variables.features if self.given[feature.name] is None]
        self.constant = [feature for feature in free if self._is_constant(feature)]
        idle = DROPPED if options.degree else math.inf
        self.given |= {f.name: idle if f.continuous else 1.0 for f in self.constant}
        free = [feature for feature in free if feature not in self.constant]
        measured = [f for f in self.variables.continuous if self.given[f.name] != math.inf]
        self.dimensions = max(sum(len(feature.columns) for feature in measured), 1)
        self.rows = run.model.training.group_rows

        lines = [feature for feature in free if feature.continuous]
        shared = [tuple(lines)] if lines and self.variables.metric.one_bandwidth else zip(lines)
        self.axes = [self._width(features, sample) for features in shared]
        # Whether only the ratios of the bandwidths matter.
        self._relative = bool(options.neighbors) or kernels.has_pole(options.kernel)
        if self._relative and len(self.axes) == 1 and len(lines) == len(measured):
            lone = self.axes.pop()  # no prediction depends on this bandwidth
            self.given |= {feature.name: lone.value(lone.start) for feature in lines}
        self.axes += [self._factor(feature, sample) for feature in free if not feature.continuous]
        recency = self.variables.recency
        if recency and self.variables.half_life(options) is None:
            if run.model.training.extent(recency):
                self.axes.append(
                    self._length("half_life", (recency,), *self._scales(recency, sample))
                )
            else:
                self.base = options.model_copy(update={"half_life": {recency.name: math.inf}})
        if options.neighbors == "auto":
            most = min(max(run.model.training.spread.rows.max() - 1, 1), _MOST_NEIGHBORS)
            start = min(max(math.sqrt(self.rows), 2 * self.dimensions * int(options.degree)), most)
            self.axes.append(Axis("neighbors", (), 0, _steps(start), _steps(most)))
        self.start: Point = tuple(axis.start for axis in self.axes)

    def _is_constant(self, feature: Feature) -> bool:
        training = self._run.model.training
        if not feature.continuous:
            return len(training.labels[feature.name]) < 2
        together = self.variables.continuous if self.variables.metric.one_bandwidth else [feature]
        return not any(map(training.extent, together))

    def _width(self, features: tuple[Feature, ...], sample: Columns) -> Axis:
        if self.variables.metric.one_bandwidth:
            spread = self._typical_distance(sample)
            gap, extent = spread / self.rows**self.variables.metric.order, 8 * spread
        else:
            gap, spread, extent = self._scales(features[0], sample)
        kernel = self.base.kernel
        reach = 2.5 if isinstance(kernel, str) and kernels.KERNELS[kernel].compact else 1.0
        return self._length("width", features, gap, reach * spread, extent)

    def _length(
        self, kind: Kind, features: tuple[Feature, ...], gap: float, spread: float, extent: float
    ) -> Axis:
        start = _steps(spread * self.rows ** (-1 / (4 + self.dimensions)))
        low, high = _steps(gap / 6), _steps(4 * extent)
        return Axis(kind, features, min(low, start - OCTAVE), start, max(high, start + OCTAVE))

    def _scales(self, feature: Feature, sample: Columns) -> np.ndarray:
        return np.max([self._line_scales(line) for line in self._lines(feature, sample)], axis=0)

    def _lines(self, feature: Feature, sample: Columns) -> list[np.ndarray]:
        """Return a feature's columns in the unit of its bandwidth."""
        origin = self._run.model.encoding.origins.get(feature.name, 0)
        unit = 1 / feature.raw_unit
        lines = [values * unit for values in feature.values(sample, origin).values()]
        if not any(np.ptp(line) for line in lines):  # the sample missed the few rows that differ
            return [np.array(self._run.model.training.ranges[c]) * unit for c in feature.columns]
        return [line % feature.period for line in lines] if feature.period else lines

    def _line_scales(self, values: np.ndarray) -> tuple[float, float, float]:
        """Return a small gap between values, their spread and their extent, outliers aside."""
        distinct = np.unique(values)
        if len(distinct) < 2:
            return 0, 0, 0
        gap = np.quantile(np.diff(distinct), 0.25, method="lower")
        if 2 * len(distinct) > len(values):  # then the other rows lie between these
            gap *= min(len(values) / self._run.model.rows, 1)
        low, lower, upper, high = np.quantile(values, [0.01, 0.25, 0.75, 0.99], method="nearest")
        extent = high - low or distinct[-1] - distinct[0]
        return gap, (upper - lower) / 1.35 or extent / 4, extent

    def _typical_distance(self, sample: Columns) -> float:
        points = np.array([numbers(sample[f.name])[:256] for f in self.variables.continuous]).T
        distances = self.variables.metric.typical(points, np.roll(points, 1, axis=0))
        useful = distances[(distances > 1e-15) & (distances < math.inf)]
        return float(np.median(useful)) if len(useful) else 1.0

    def _factor(self, feature: Feature, sample: Columns) -> Axis:
        labels = len(self._run.model.training.labels[feature.name])
        levels, start = 1, 0.5 / labels
        if isinstance(feature, Ordinal):
            levels = np.ptp(feature.values(sample)[feature.name])
            start = max(levels / 10, 0.3)
        low, high = _steps(0.01 / max(self.rows, labels)), _steps(32 * max(levels, 1))
        least = _TRACE * (labels <= _MOST_TRACED)
        return Axis("factor", (feature,), low, _steps(start), high, least)

    def point(self, places: Iterable[float]) -> Point:
        """Return the nearest point within the bounds."""
        return tuple(
            DROP if at == DROP else min(max(round(at), axis.low), axis.high)
            for axis, at in zip(self.axes, places, strict=True)
        )

    def windowless(self, index: int) -> tuple[int, ...]:
        """Return the places at which an axis has no window, with the simplest fit last."""
        axis = self.axes[index]
        if axis.kind == "neighbors":
            return ()
        return (axis.high, DROP) if axis.kind == "width" and self.base.degree else (axis.high,)

    def moved(self, point: Point, index: int, to: float) -> Point:
        return self.point((*point[:index], to, *point[index + 1 :]))

    def widened(self, point: Point, steps: float) -> Point:
        """Return the point whose whole window is wider by so many steps."""
        kinds = {axis.kind for axis in self.axes}
        first = next((kind for kind in ("width", "half_life") if kind in kinds), "factor")
        kind = "neighbors" if self.base.neighbors else first
        return self.point(
            at + steps * (axis.kind == kind and not axis.ignores(at))
            for axis, at in zip(self.axes, point, strict=True)
        )

    def _windowed(self, point: Point) -> int:
        """Return how many dimensions have a window."""
        places = zip(self.axes, point, strict=True)
        return max(
            self.dimensions - sum(a.ignores(at) and a.kind == "width" for a, at in places), 1
        )

    def depth(self, point: Point) -> float:
        """Return by how many octaves a window for smooth data may shrink before it is empty."""
        dimensions = 1 if self.base.neighbors else self._windowed(point)
        return math.log2(self.rows) * (1 / dimensions - 1 / (4 + dimensions)) + 1

    def grown(self, point: Point, ratio: float) -> Point:
        """Return where theory puts the best point for `ratio` times as many rows."""
        order = 8 if self.base.degree == 2 else 4
        steps = _steps(ratio) / (order + self._windowed(point))
        width = 0 if self._relative else -1
        rates = {"width": width, "half_life": -1, "factor": -2, "neighbors": order}
        return self.point(
            at + steps * rates[axis.kind] * (not axis.ignores(at))
            for axis, at in zip(self.axes, point, strict=True)
        )

    def options(self, point: Point, finite: bool = False) -> Regression:
        places = list(zip(self.axes, point, strict=True))
        # Ratios need some feature to measure by.
        if self._relative and all(a.ignores(at) for a, at in places if a.kind == "width"):
            given = (self.given[feature.name] for feature in self.variables.continuous)
            finite = finite or all(width in (None, math.inf) for width in given)
        widths, update = dict(self.given), dict[str, Any]()
        for axis, at in places:
            value = axis.value(at, finite)
            if axis.kind == "neighbors":
                update["neighbors"] = value
            elif axis.kind == "half_life":
                update["half_life"] = self.variables.spelt_half_life(value)
            else:
                widths |= {feature.name: value for feature in axis.features}
        return self.base.model_copy(update=update | {"bandwidth": self.variables.spell(widths)})
