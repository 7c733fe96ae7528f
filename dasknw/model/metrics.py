"""Each metric, defined once: its change of coordinates, and its norm on vector lanes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from dasknw.errors import InputError
from dasknw.model.kernels import Distance
from dasknw.model.probes import Probed

if TYPE_CHECKING:
    from dasknw.model.training_statistics import TrainingStatistics


@dataclass(frozen=True)
class Metric:
    """A distance between points. Its `repr` keys compiled code and the cache.

    Most metrics only say how the lengths along the features make one length: `combined`.
    """

    one_bandwidth = False  # whether one bandwidth divides its distance between raw features
    whitens = False  # whether it needs the features' covariance, and so mixes them
    order = 1  # the distance grows as this power of a small offset
    cost = 0.0  # beyond Euclidean distance, for each axis, in the planner's units

    def measurable(self, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the continuous columns, with a gap in each row that it cannot measure."""
        return values

    def fitted(self, training: "TrainingStatistics", axes: int) -> "Metric":
        """Return it with all that it must know before it changes coordinates."""
        return self

    def transformed(self, points: list[np.ndarray]) -> list[np.ndarray]:
        """Return the axes that `norm` measures, then any other coordinates for the local fit."""
        return points

    def widths(self, widths: list[float], polynomial: bool) -> tuple[list[float], range]:
        """Return the widths of the transformed coordinates, and which the local fit uses."""
        return widths, range(len(widths))

    def chained(self, jacobian: np.ndarray) -> np.ndarray:
        """Return derivatives of the local fit's coordinates: (columns, directions, queries)."""
        return jacobian

    def on_axes(self) -> "Metric":
        """Return the metric that compiled code applies to the transformed points."""
        return self

    def norm(self, offsets: list[Any], chords: tuple[int, ...]) -> Distance:
        """Measure offsets in bandwidths, one for each axis. Each feature spans a chord of them."""
        rest = iter(offsets)
        spans = ([next(rest) for _ in range(chord)] for chord in chords)
        lengths = [_squared(span).sqrt() if span[1:] else abs(span[0]) for span in spans]
        return distance(self.combined(lengths) if offsets[1:] else lengths[0])

    def combined(self, lengths: list[Any]) -> Any:
        raise NotImplementedError

    def typical(self, points: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Return distances between pairs of raw rows, from which tuning starts `one_bandwidth`.

        Both arrays are (rows, features).
        """
        return np.ones(1)


class Quadratic(Metric):
    """A metric that depends only on the sum of the squared offsets."""

    def norm(self, offsets: list[Any], chords: tuple[int, ...]) -> Distance:
        return self.of_squares(_squared(offsets))

    def of_squares(self, total: Any) -> Distance:
        raise NotImplementedError


class Euclidean(Quadratic):
    def norm(self, offsets: list[Any], chords: tuple[int, ...]) -> Distance:
        return super().norm(offsets, chords) if offsets[1:] else distance(abs(offsets[0]))

    def of_squares(self, total: Any) -> Distance:
        return distance(total.sqrt(), total)


class Manhattan(Metric):
    def combined(self, lengths: list[Any]) -> Any:
        return sum(lengths[1:], lengths[0])


class Chebyshev(Metric):
    def combined(self, lengths: list[Any]) -> Any:
        return reduce(lambda longest, length: longest.max(length), lengths)


@dataclass(frozen=True)
class Minkowski(Metric):
    p: float
    cost = 0.6

    def combined(self, lengths: list[Any]) -> Any:
        longest = Chebyshev().combined(lengths)
        unit = 1 / longest.max(1e-300)  # so that no power overflows
        total = Manhattan().combined([(length * unit).power(self.p) for length in lengths])
        return longest * total.power(1 / self.p)


class Cosine(Quadratic):
    """1 - cos, which is half the squared chord between unit vectors. The fit sees raw features."""

    one_bandwidth, order = True, 2

    def measurable(self, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """A row of zeros has no direction. It counts as a gap in the first column."""
        directed = np.any(list(values.values()), axis=0)
        return values | {name: np.where(directed, values[name], np.nan) for name in [*values][:1]}

    def transformed(self, points: list[np.ndarray]) -> list[np.ndarray]:
        scaled = points / np.abs(points).max(axis=0)  # so that the norm stays in float64's range
        return [*(scaled / np.linalg.norm(scaled, axis=0)), *points]

    def widths(self, widths: list[float], polynomial: bool) -> tuple[list[float], range]:
        found = [math.sqrt(2 * width) for width in widths] + [1.0] * len(widths) * polynomial
        return found, range(len(widths), len(found))

    def of_squares(self, total: Any) -> Distance:
        return distance(total)

    def typical(self, points: np.ndarray, others: np.ndarray) -> np.ndarray:
        lengths = np.linalg.norm(points, axis=1) * np.linalg.norm(others, axis=1)
        return 1 - (points * others).sum(axis=1) / lengths


@dataclass(frozen=True)
class Mahalanobis(Metric):
    """Euclidean distance between whitened points, and so in standard deviations."""

    mean: bytes = b""  # of float64, since arrays do not compare or hash
    matrix: bytes = b""  # (axes, features)
    one_bandwidth = whitens = True

    def fitted(self, training: "TrainingStatistics", axes: int) -> Metric:
        assert training.covariance
        weight, mean, scatter = training.covariance
        count = max(weight, training.rows)  # weights count rows, unless they sum to fewer
        covariance = scatter / weight * count / max(count - 1, 1)
        sigma = np.sqrt(np.diag(covariance))
        if not sigma.all() or np.linalg.cond(related := covariance / np.outer(sigma, sigma)) > 1e12:
            raise InputError(
                "The mahalanobis metric needs the features' covariance to have an inverse. "
                "Drop a feature that is constant or that follows from the others."
            )
        matrix = np.linalg.inv(np.linalg.cholesky(related)) / sigma
        return Mahalanobis(mean.tobytes(), matrix.tobytes())

    def transformed(self, points: list[np.ndarray]) -> list[np.ndarray]:
        matrix = np.frombuffer(self.matrix).reshape(-1, len(points))
        return list(matrix @ (np.array(points) - np.frombuffer(self.mean)[:, None]))

    def chained(self, jacobian: np.ndarray) -> np.ndarray:
        matrix = np.frombuffer(self.matrix).reshape(-1, len(jacobian))
        return np.repeat(matrix.T[:, :, None], jacobian.shape[2], axis=2)

    def on_axes(self) -> Metric:
        return Euclidean()


@dataclass(frozen=True)
class UserMetric(Metric):
    """A function of two raw points. It promises nothing, so no box bounds it."""

    function: Callable[..., Any] = field(compare=False, repr=False)
    probed: Probed | None = None
    one_bandwidth = True

    def fitted(self, training: "TrainingStatistics", axes: int) -> Metric:
        return replace(self, probed=Probed.at(self.function, axes))

    def typical(self, points: np.ndarray, others: np.ndarray) -> np.ndarray:
        return np.array(list(map(self.function, points, others)), float)


_NAMED = Euclidean, Manhattan, Chebyshev, Minkowski, Cosine, Mahalanobis
METRICS: dict[str, type[Metric]] = {metric.__name__.lower(): metric for metric in _NAMED}


def metric_for(option: str | Callable[..., Any], p: float | None) -> Metric:
    return UserMetric(option) if callable(option) else METRICS[option](*filter(None, [p]))


def distance(u: Any, squared: Any = None) -> Distance:
    """Return the forms of a distance on lanes."""
    return Distance(u, u * u if squared is None else squared, (u > 0).select(1 / u, 0))


def _squared(offsets: list[Any]) -> Any:
    return reduce(lambda total, z: z.fma(z, total), offsets[1:], offsets[0] * offsets[0])
