"""What one pass over the training rows learns about them, in a form that merges."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dasknw.errors import InputError
from dasknw.model.columns import Columns, concatenated, factorised, take
from dasknw.model.families import checked_rates
from dasknw.model.features import Feature
from dasknw.model.variables import Variables
from dasknw.simd.compiler import FloatsIn, IndicesIn, Matrix, StridedIn, compiled

SAMPLE_ROWS = 2048  # evenly spaced rows, from which the planner estimates costs
_GOLDEN = (5**0.5 - 1) / 2
_INFINITY, _MAGNITUDE = 0x7FF << 52, 2**63 - 1  # the bits of a float64, and all but its sign


class _Spread(NamedTuple):
    rows: np.ndarray
    weight: np.ndarray
    mean: np.ndarray
    scatter: np.ndarray  # the weighted sum of squares about the mean
    low: np.ndarray
    high: np.ndarray


class Spread(_Spread):
    """Weighted statistics of the targets. Each array is (targets, groups)."""

    @classmethod
    def of_rows(cls, y: np.ndarray, weight: np.ndarray | None) -> "Spread":
        """Treat each row as a group of its own. A NaN target counts for nothing."""
        known = np.isfinite(y)
        weights = known * (1.0 if weight is None else weight)
        counts, ends = known * 1.0, [np.where(weights > 0, y, end) for end in (np.inf, -np.inf)]
        return cls(counts, weights, np.where(known, y, 0), np.zeros_like(y), *ends)

    @np.errstate(over="ignore", invalid="ignore")
    def pooled(self, group: np.ndarray, groups: int) -> "Spread":
        def total(values: np.ndarray) -> np.ndarray:
            return np.array([np.bincount(group, row, groups) for row in values])

        def extreme(pick: np.ufunc, values: np.ndarray, start: float) -> np.ndarray:
            found = np.full((len(values), groups), start)
            for row, out in zip(values, found, strict=True):
                pick.at(out, group, row)
            return found

        weight = total(self.weight)
        mean = total(self.weight * self.mean) / np.where(weight > 0, weight, 1)
        scatter = total(self.scatter + self.weight * (self.mean - mean[:, group]) ** 2)
        low, high = extreme(np.minimum, self.low, np.inf), extreme(np.maximum, self.high, -np.inf)
        return Spread(total(self.rows), weight, mean, scatter, low, high)

    @cached_property
    def deviation(self) -> np.ndarray:
        """Where its square leaves float64's range, this is only a rough lower bound."""
        found = np.zeros(self.rows.shape)
        _deviations(self.rows, self.weight, self.scatter, self.low, self.high, found)
        return found


@compiled
def _deviations(
    rows: StridedIn,
    weight: StridedIn,
    scatter: StridedIn,
    low: StridedIn,
    high: StridedIn,
    out: Matrix,
) -> None:
    for target in range(len(out)):
        for group in range(out.shape[1]):
            at = target, group
            if high[at] > low[at]:
                out[at] = math.sqrt(scatter[at] / weight[at])
                if not 1e-150 < out[at] < math.inf:
                    out[at] = (high[at] / 2 - low[at] / 2) / math.sqrt(rows[at])


class Covariance(NamedTuple):
    weight: float
    mean: np.ndarray
    scatter: np.ndarray

    def merged(self, other: "Covariance") -> "Covariance":
        weight, gap = self.weight + other.weight, other.mean - self.mean
        share = other.weight / (weight or 1)
        between = np.outer(gap, gap) * self.weight * share
        return Covariance(weight, self.mean + share * gap, self.scatter + other.scatter + between)


@dataclass(frozen=True)
class TrainingStatistics:
    """Counts, ranges and labels of the usable rows, and an evenly spaced sample of them."""

    rows: int
    skipped: dict[str, int]  # gaps, by column
    # Raw, of continuous features and `Variables.lines`. Integers where floats would merge the ends.
    ranges: dict[str, tuple[float, float]]
    steps: dict[str, int]  # of which all of a continuous column's values are multiples, or else -1
    labels: dict[str, pa.Array]  # each discrete feature's distinct labels
    groups: pa.Array | None  # the distinct labels of `by`, in the order of `spread`
    spread: Spread
    binary: tuple[bool, ...]  # whether each target holds only 0 and 1
    covariance: Covariance | None
    sample: Columns

    @property
    def group_rows(self) -> float:
        """How many rows the group of a typical row has."""
        sizes = self.spread.rows.max(axis=0)
        return float(sizes @ sizes / sizes.sum())

    def extent(self, feature: Feature) -> float:
        """Return the widest range of a continuous feature's columns. Only a constant's is 0."""
        ranges = (self.ranges[name] for name in feature.columns)
        return min(max(high - low for low, high in ranges), 1e300)

    def merged(self, other: "TrainingStatistics") -> "TrainingStatistics":
        both = Spread(*map(np.hstack, zip(self.spread, other.spread, strict=True)))
        groups, group = None, np.zeros(2, np.intp)
        if self.groups is not None:
            groups, group = factorised(pa.concat_arrays([self.groups, other.groups]))
        return TrainingStatistics(
            rows=self.rows + other.rows,
            skipped=dict(Counter(self.skipped) + Counter(other.skipped)),
            ranges={
                name: (min(low, other.ranges[name][0]), max(high, other.ranges[name][1]))
                for name, (low, high) in self.ranges.items()
            },
            steps={
                name: -1 if -1 in (step, other.steps[name]) else math.gcd(step, other.steps[name])
                for name, step in self.steps.items()
            },
            labels={
                name: pa.concat_arrays([known, other.labels[name]]).unique()
                for name, known in self.labels.items()
            },
            groups=groups,
            spread=both.pooled(group, 1 if groups is None else len(groups)),
            binary=tuple(map(min, self.binary, other.binary)),
            covariance=self.covariance
            and other.covariance
            and self.covariance.merged(other.covariance),
            sample=self._sample_with(other),
        )

    def _sample_with(self, other: "TrainingStatistics") -> Columns:
        rows = max(self.rows + other.rows, 1)
        # A part that was `thinned` must count for no less than its share.
        size = min(math.ceil(rows * min(self._sampled, other._sampled)), SAMPLE_ROWS)
        # Rounding at random lets even the smallest batch into the sample now and then.
        count = int(size * other.rows / rows + rows * _GOLDEN % 1)
        return concatenated([_thinned(self.sample, size - count), _thinned(other.sample, count)])

    @property
    def _sampled(self) -> float:
        return len(next(iter(self.sample.values()))) / self.rows if self.rows else 1.0

    def thinned(self, share: float) -> "TrainingStatistics":
        """Keep only the sample that is needed of a part which has about this share of all rows."""
        return replace(self, sample=_thinned(self.sample, math.ceil(share * SAMPLE_ROWS)))


def _thinned(columns: Columns, count: int) -> Columns:
    rows = len(next(iter(columns.values())))
    if rows <= count and all(isinstance(column, np.ndarray) for column in columns.values()):
        return columns
    if rows <= count:
        return take(columns, np.arange(rows))
    # One row from each stretch, at a place that keeps no time with any pattern in the rows.
    steps = np.arange(count + 1)
    edges = steps * rows // max(count, 1)
    within = (steps[1:] + rows) * _GOLDEN % 1 * np.diff(edges)
    return take(columns, edges[:-1] + within.astype(np.int64))


def describe_rows(variables: Variables, batch: Columns, file: str) -> TrainingStatistics:
    """Check and describe one batch of training rows. Errors name the `file` that it is from."""
    columns, (values, labels) = batch, variables.read(batch)
    ranges = {name: _range(column) for name, column in values.items()}
    doubted = (name for name, ends in ranges.items() if not all(map(math.isfinite, ends)))
    skipped = {name: n for name in doubted if (n := int((~np.isfinite(values[name])).sum()))}
    if skipped and (keep := variables.usable(values)) is not None:
        columns = take(batch, np.flatnonzero(keep))
        values = {name: column[keep] for name, column in values.items()}
        ranges = {name: _range(column) for name, column in values.items()}
        labels = {name: variables.labels(name, columns[name]) for name in labels}
    if variables.weight and (least := ranges[variables.weight][0]) < 0:
        raise InputError(
            f"{file}: the weight column {variables.weight!r} holds {least:g}. "
            "Weights cannot be negative."
        )
    for feature in variables.features:
        feature.check_rows(batch, ranges, file)
    axes = [name for feature in variables.continuous for name in feature.columns]
    raw = {name: ranges[name] for name in (*axes, *(line.name for line in variables.lines))}
    for feature in (f for f in (*variables.lines, *variables.continuous) if f.name in raw):
        # Large integers may differ though their floats do not. A raw metric sees only the floats.
        low, high = raw[feature.name]
        if low == high and 2**53 <= abs(low) <= 2**64 and not variables.metric.one_bandwidth:
            low, high = _range(feature.values(columns, origin := int(low))[feature.name])
            raw[feature.name] = origin + int(low), origin + int(high)

    for line in (line for line in variables.lines if line.name in axes):
        # A periodic feature is read by the clocks of its zone, so the range must cover both.
        ends = raw[line.name], _range(line.values(columns)[line.name])
        raw[line.name] = min(low for low, _ in ends), max(high for _, high in ends)

    weight = values[variables.weight] if variables.weight else None
    rows, points = len(values[variables.targets[0]]), [values[name] for name in axes]
    covariance = _covariance(points, weight) if variables.metric.whitens and points else None
    if variables.family:
        rates, weight = checked_rates(variables, values, weight, file)
        values |= zip(variables.targets, rates, strict=True)
    groups, group = factorised(variables.groups(columns)) if variables.by else (None, None)
    if group is None and weight is None and not skipped and rows:
        spread = _plain_spread([(values[name], ranges[name]) for name in variables.targets])
    elif groups is not None and group is not None and weight is None and not skipped and rows:
        spread = _grouped_spread([values[name] for name in variables.targets], group, len(groups))
    else:
        singles = Spread.of_rows(np.array([values[name] for name in variables.targets]), weight)
        group = np.zeros(rows, np.intp) if group is None else group
        spread = singles.pooled(group, 1 if groups is None else len(groups))
    return TrainingStatistics(
        rows=rows,
        skipped=skipped,
        ranges=raw,
        steps={name: _step(values[name]) for name in axes},
        labels={feature.name: labels[feature.name].unique() for feature in variables.discrete},
        groups=groups,
        spread=spread,
        binary=tuple(_is_binary(values[name]) for name in variables.targets),
        covariance=covariance,
        sample=_thinned(columns, SAMPLE_ROWS),
    )


def _range(values: np.ndarray) -> tuple[float, float]:
    """An end is NaN or infinite if any value is, so clean columns need no other check."""
    return _ends(np.ascontiguousarray(values).view(np.int64))


@compiled
def _ends(floats: IndicesIn) -> tuple[float, float]:
    """Compare floats by their bits, which vectorises and puts NaN beyond the infinities."""
    low, high = _INFINITY, ~_INFINITY
    for at in range(len(floats)):
        # Negative floats count down as their bits count up.
        key = floats[at] ^ (floats[at] >> 63 & _MAGNITUDE)
        low, high = min(low, key), max(high, key)
    low, high = low ^ (low >> 63 & _MAGNITUDE), high ^ (high >> 63 & _MAGNITUDE)
    return np.int64(low).view(np.float64), np.int64(high).view(np.float64)


def _step(values: np.ndarray) -> int:
    """The first few values settle it for any but whole numbers."""
    if not all(map(float.is_integer, first := values[:16].tolist())):
        return -1
    steps = dict.fromkeys((math.gcd(*map(int, first)) or 1, 1))
    return next((s for s in steps if (np.rint(values / s) * s == values).all()), -1)


def _is_binary(values: np.ndarray) -> bool:
    """The first few values settle it for nearly every other target."""
    if any(math.isfinite(value) and value not in (0, 1) for value in values[:16].tolist()):
        return False
    return not (np.isfinite(values) & (values != 0) & (values != 1)).any()


def _plain_spread(targets: list[tuple[np.ndarray, tuple[float, float]]]) -> Spread:
    """The usual case, several times quicker than pooling rows."""
    found = [(len(y), len(y), *_mean_and_scatter(y), *ends) for y, ends in targets]
    return Spread(*np.array(found).T[:, :, None])


@compiled
def _mean_and_scatter(y: FloatsIn) -> tuple[float, float]:
    """One pass. Sums about the first value lose at most a factor of `len(y)` to cancellation."""
    first, total, squares = y[0], 0.0, 0.0
    for at in range(len(y)):
        total += y[at] - first
        squares += (y[at] - first) * (y[at] - first)
    offset = total / len(y)
    return first + offset, squares - offset * total


def _grouped_spread(targets: list[np.ndarray], group: np.ndarray, groups: int) -> Spread:
    """As `_plain_spread`, for groups that all have rows."""
    found = np.zeros((len(targets), groups, len(Spread._fields)))
    for y, out in zip(targets, found, strict=True):
        _describe_groups(y, group, out)
    return Spread(*found.transpose(2, 0, 1).copy())


@compiled
def _describe_groups(y: FloatsIn, group: IndicesIn, out: Matrix) -> None:
    """Fill each group's row of zeros with the fields of `Spread`."""
    rows, weight, mean, scatter, low, high = 0, 1, 2, 3, 4, 5
    for own in out:
        own[low], own[high] = np.inf, -np.inf
    for at in range(len(y)):
        own = out[np.uint64(group[at])]
        own[rows], own[mean] = own[rows] + 1, own[mean] + y[at]
        own[low], own[high] = min(own[low], y[at]), max(own[high], y[at])
    for own in out:
        own[weight], own[mean] = own[rows], own[mean] / own[rows]
    for at in range(len(y)):
        own = out[np.uint64(group[at])]
        own[scatter] += (y[at] - own[mean]) ** 2


def _covariance(values: list[np.ndarray], weight: np.ndarray | None) -> Covariance:
    points = np.array(values)
    weight = np.ones(points.shape[1]) if weight is None else weight
    mean = points @ weight / (weight.sum() or 1)
    points -= mean[:, None]
    return Covariance(weight.sum(), mean, points * weight @ points.T)
