"""The conventions by which columns become numbers: codes, origins and centres.

Any encoding near the data gives the same results, so a run with a cache keeps the last run's
and only appends to it. Work stored under the old encoding then stays valid.
"""

import hashlib
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dasknw.model.columns import codes, numbers
from dasknw.model.families import as_rates
from dasknw.model.features import Ordinal
from dasknw.model.scale import Scale, scale_for
from dasknw.model.training_statistics import Spread, TrainingStatistics
from dasknw.model.variables import Variables

Stamp = tuple[tuple[int, ...], str]
_EXACT_TICKS = 2**53


class Labels(NamedTuple):
    """The labels of each categorical feature, and those of `by`."""

    features: dict[str, pa.Array]
    groups: pa.Array | None

    def appended(self, more: "Labels") -> "Labels":
        features = self.features | {
            name: _appended(self.features.get(name), each) for name, each in more.features.items()
        }
        groups = self.groups if more.groups is None else _appended(self.groups, more.groups)
        return Labels(features, groups)


@dataclass(frozen=True)
class Encoding:
    """Training rows and queries must share one, or their numbers would not compare."""

    labels: dict[str, pa.Array]  # a label's code is its position
    groups: pa.Array | None
    scale: Scale
    origins: dict[str, int]  # taken from times and other large integers, which float64 would round
    weight_unit: float  # a power of two near the mean weight, so that squares stay finite
    span: float  # at least the range of any tame target in any group, in standard deviations

    def aligned(self, training: TrainingStatistics) -> Spread:
        """Return the targets' statistics with groups in the order of their codes."""
        if self.groups is None:
            return training.spread
        group = codes(training.groups, self.groups).astype(np.intp)
        return training.spread.pooled(group, len(self.groups))

    @property
    def tables(self) -> Labels:
        return Labels(self.labels, self.groups)

    def grown(self, more: Labels) -> "Encoding":
        """Give codes to any new labels. New groups take the first group's centres, as a guess."""
        coded = {name: each for name, each in more.features.items() if name in self.labels}
        labels, groups = self.tables.appended(Labels(coded, more.groups))
        found = replace(self, labels=labels, groups=groups)
        if list(map(len, found._tables)) == list(map(len, self._tables)):
            return self
        centres = self.scale.centres
        added = centres[:, :1].repeat(0 if groups is None else len(groups) - centres.shape[1], 1)
        return replace(found, scale=self.scale._replace(centres=np.hstack([centres, added])))

    @cached_property
    def stamp(self) -> Stamp:
        return self._stamp((*map(len, self._tables), self.scale.centres.shape[1]))

    def grew_from(self, stamp: Stamp) -> bool:
        """Say whether this encoding is the stamped one, or that one with labels appended."""
        return stamp == self.stamp or stamp == self._stamp(stamp[0])

    @property
    def _tables(self) -> list[pa.Array]:
        return [*self.labels.values(), *([] if self.groups is None else [self.groups])]

    def _stamp(self, lengths: tuple[int, ...]) -> Stamp:
        digest = hashlib.sha256(repr((self.origins, self.weight_unit)).encode())
        for part in self.scale._replace(centres=self.scale.centres[:, : lengths[-1]]):
            digest.update(part.tobytes())
        for table, length in zip(self._tables, lengths, strict=False):
            digest.update(repr(table[:length].to_pylist()).encode())
        return lengths, digest.hexdigest()


def encoding_for(variables: Variables, training: TrainingStatistics) -> Encoding:
    spread, origins = training.spread, {}
    measured = *variables.continuous, variables.recency, *variables.regressors
    for feature in dict.fromkeys(filter(None, measured)):
        # A metric on raw features depends on where zero is.
        name = feature.columns[0]
        raw = variables.metric.one_bandwidth and feature in variables.continuous
        large = max(map(abs, training.ranges[name])) >= _EXACT_TICKS and not raw
        if feature.ticks_per_second or (large and pa.types.is_integer(variables.types[name])):
            ticks = feature.values(training.sample)[name]
            origins[feature.name] = round(np.median(ticks) / _EXACT_TICKS) * _EXACT_TICKS
    samples = [*variables.outcomes(training.sample).values()]
    if variables.exposure:
        samples, _ = as_rates(samples, None, numbers(training.sample[variables.exposure]))
    scale, span = scale_for(spread, samples)
    weighted = variables.weight or variables.exposure
    mean_weight = spread.weight.sum() / spread.rows.sum() if weighted else 1.0
    coded = (f.name for f in variables.discrete if not isinstance(f, Ordinal))
    return Encoding(
        labels={name: training.labels[name] for name in coded},
        groups=training.groups,
        scale=scale,
        origins=origins,
        weight_unit=2.0 ** (64 * round(math.log2(mean_weight or 1) / 64)),
        span=span,
    )


def continued(old: Encoding | None, new: Encoding, training: TrainingStatistics) -> Encoding:
    """Extend `old` to cover the data that `new` was made for, if it still suits that data."""
    roomy = max(4 * new.span, 64)  # so that tomorrow's extremes fit too
    fresh = replace(new, span=roomy)
    if old is None or not _alike(old, new):
        return fresh
    groups, scale = old.groups, old.scale
    group = np.zeros(1, np.intp)
    if groups is not None:
        known, groups = len(groups), _appended(groups, new.groups)
        group = codes(new.groups, groups).astype(np.intp)
        added = new.scale.centres.compress(group >= known, axis=1)
        scale = scale._replace(centres=np.hstack([scale.centres, added]))
    if not scale.suits(new.scale, group, training.spread.deviation):
        return fresh
    labels = {name: _appended(old.labels[name], known) for name, known in new.labels.items()}
    span = old.span if new.span <= old.span else roomy
    return Encoding(labels, groups, scale, old.origins, old.weight_unit, span)


def _alike(old: Encoding, new: Encoding) -> bool:
    tables = [(old.labels.get(name), known) for name, known in new.labels.items()]
    tables += [] if new.groups is None else [(old.groups, new.groups)]
    return (
        old.weight_unit == new.weight_unit
        and old.origins.keys() == new.origins.keys()
        and all(abs(old.origins[name] - at) <= _EXACT_TICKS for name, at in new.origins.items())
        # Labels that have left the data are dropped once they outnumber the rest.
        and all(
            a is not None and a.type == b.type and len(a) <= 2 * len(b) + 1000 for a, b in tables
        )
    )


def _appended(known: pa.Array | None, more: pa.Array) -> pa.Array:
    return (more if known is None else pa.concat_arrays([known, more])).unique()
