"""Turns batches of named columns into the rows that `RowLayout` describes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from dasknw.model.columns import Columns, codes, numbers, positive, usable
from dasknw.model.encoding import Encoding
from dasknw.model.families import as_rates
from dasknw.model.features import Feature, Ordinal, Values, values_of
from dasknw.model.geometry import Geometry
from dasknw.model.hashing import hash_codes
from dasknw.model.scale import Scale
from dasknw.model.signature import RowLayout
from dasknw.model.terms import CLUSTER, Channel
from dasknw.model.variables import Variables


@dataclass(frozen=True)
class Queries:
    """A block of encoded queries. `missing` and `unseen` hold a flag for each."""

    rows: np.ndarray  # (queries, keys), and two more columns once neighbours have set windows
    missing: np.ndarray
    unseen: np.ndarray
    live: np.ndarray  # positions of the queries that some training row could bear on
    steps: np.ndarray | None = None  # (columns, queries): the spans of finite differences
    reach: float = math.inf  # bandwidths past which no row matters, if that is known already
    log_factors: np.ndarray | None = None  # to base 2, of all of a query's weights: see `ageing`
    apart: bool = False  # whether they lie so far apart that none gains from a bundle
    shortlists: np.ndarray | None = None  # of an index's rows in each window: see `pairwise.sieve`

    def subset(self, positions: np.ndarray, centres: np.ndarray, reach: float) -> "Queries":
        """Return these queries, each with its own centres: (targets, positions)."""
        flags = self.missing[positions], self.unseen[positions]
        rows = np.hstack([self.rows[positions], centres.T])
        logs = None if self.log_factors is None else self.log_factors[positions]
        live = np.arange(len(positions))
        return Queries(np.ascontiguousarray(rows), *flags, live, None, reach, logs)

    def taken(self, positions: np.ndarray) -> "Queries":
        """Return these queries, all of them live."""
        flags = self.missing[positions], self.unseen[positions]
        live = np.arange(len(positions))
        rows = self.rows.take(positions, axis=0)
        lists = None if self.shortlists is None else self.shortlists[positions]
        return Queries(rows, *flags, live, apart=self.apart, shortlists=lists)

    def within(self, windows: np.ndarray) -> "Queries":
        """Add each query's window, which is two columns, and any shortlist that follows it."""
        lists = windows[:, 2:] if windows.shape[1] > 2 else None
        return replace(self, rows=np.hstack([self.rows, windows[:, :2]]), shortlists=lists)


@dataclass(frozen=True, eq=False)
class Encoder:
    """Encodes training rows as (rows, keys + channels), and queries as (queries, keys).

    `geometry` gives the coordinates, `encoding` the codes and centres, and `layout` their order.
    """

    variables: Variables
    geometry: Geometry
    layout: RowLayout
    encoding: Encoding
    seen_labels: dict[str, pa.Array]  # in this run's rows. The encoding may list older ones too
    seen_groups: pa.Array | None
    discrete: list[Feature]  # those that weigh, with categories first
    targets: list[str]
    scale: Scale  # of those targets
    fold: str | None
    recency: Feature | None  # the column of `half_life`, if it is a key
    ageing: (
        tuple[float, float] | None
    )  # or else log2 of its factor for each tick, and the last tick
    steps: dict[str, tuple[float, float]]  # for finite differences, as in `Geometry`
    flat: bool  # whether those leave the coordinates alone, as the kernel has no slope
    keeps_unexposed: bool  # rows without exposure weigh nothing, yet count as neighbours
    factor: str | None = None  # the column of robustness factors, which are treated likewise
    clusters: str | None = None  # the column that they come from, if errors are clustered
    embedded: bool = True
    by_column: bool = False  # whether columns are contiguous: three times as quick to write

    def unembedded(self) -> "Encoder":
        """Return one for a grid: it has an axis for each column, and keeps columns contiguous."""
        axes = len(self.geometry.directions)
        layout = replace(self.layout, axes=axes, coordinates=axes)
        return replace(self, layout=layout, embedded=False, by_column=True)

    @property
    def identity(self) -> tuple:
        """Equal for encoders that give the same rows from one encoding."""
        geometry, variables = self.geometry, self.variables
        features = geometry.features, geometry.all_features, self.discrete, geometry.regressors
        roles = variables.metric, geometry.metric, variables.past_only, self.fold, self.recency
        form = self.layout, self.embedded, self.keeps_unexposed
        return *form, *map(tuple, features), roles, self.ageing, *self.targets

    @property
    def train_columns(self) -> list[str]:
        weights = filter(None, [self.variables.weight, self.variables.exposure, self.factor])
        targets = self.variables.target_columns if self.variables.classes else self.targets
        return [*self.query_columns, *targets, *weights, *filter(None, [self.clusters])]

    @property
    def query_columns(self) -> list[str]:
        return [*self.variables.query_columns, *filter(None, [self.fold])]

    def rows(self, batches: Sequence[Columns]) -> np.ndarray:
        """Encode training rows, leaving out those that are incomplete or weigh nothing."""
        shape = sum(len(batch[self.query_columns[0]]) for batch in batches), self.layout.width
        rows = np.empty(shape, order="F" if self.by_column else "C")
        count = 0
        with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
            for batch in batches:
                keys, checked = self._keys(batch, self._values(batch))
                aged = np.exp2(-self._log_ageing(checked[-1])) if self.ageing else None
                targets = [*map(self.variables.outcomes(batch).__getitem__, self.targets)]
                weight = exposure = None
                if name := self.variables.weight:
                    weight = positive(numbers(batch[name]) / self.encoding.weight_unit)
                    checked.append(weight)
                if name := self.variables.exposure:
                    exposure = numbers(batch[name])
                    checked.append(exposure if self.keeps_unexposed else positive(exposure))
                    unit = 1 / self.encoding.weight_unit
                    targets, weight = as_rates(
                        targets, unit if weight is None else weight, exposure
                    )
                if self.factor:
                    factor = numbers(batch[self.factor])
                    checked += [] if self.keeps_unexposed else [positive(factor)]
                    weight = factor if weight is None else weight * factor
                if aged is not None:
                    weight = aged if weight is None else aged * weight
                valid = usable(checked + targets)
                if valid is not None:
                    keys, targets = ([part[valid] for part in parts] for parts in (keys, targets))
                    weight, exposure = (a if a is None else a[valid] for a in (weight, exposure))
                out = rows[count : count + len(targets[0])]
                channels = self._channels(keys, targets, weight, exposure)
                if self.layout.channels[-1] == CLUSTER:
                    channels[-1] = self.cluster_codes(batch)[... if valid is None else valid]
                for position, column in enumerate(keys + channels):
                    out[:, position] = column
                count += len(out)
        return rows[:count]

    def cluster_codes(self, batch: Columns) -> np.ndarray:
        return hash_codes(self.variables, [str(self.clusters)], batch)

    def _channels(
        self,
        keys: list[np.ndarray],
        targets: list[np.ndarray],
        weight: np.ndarray | None,
        exposure: np.ndarray | None,
    ) -> list:
        layout, centres, floors = self.layout, self.scale.centres, self.scale.floors
        units = self.scale.units.tolist()
        group = keys[layout.group].astype(np.intp) if layout.grouped else 0
        targets = [y if unit == 1 else y / unit for y, unit in zip(targets, units, strict=True)]
        centred = [
            y - (centre / unit).take(group) if np.count_nonzero(centre) else y
            for y, centre, unit in zip(targets, centres, units, strict=True)
        ]

        def values(channel: Channel) -> np.ndarray | float:
            w = 1.0 if weight is None else weight**channel.weights
            if channel.per_exposure and exposure is not None:
                return w / np.where(exposure > 0, exposure, 1)
            if not channel.power:
                return w
            y = centred[at := channel.target]
            if channel.magnitude:
                y = abs(y) + floors[at] / units[at]
            elif layout.recentred:
                return targets[at]
            if channel.power > 1:
                y = y.clip(-channel.largest, channel.largest) ** channel.power
            return y if weight is None else w * y

        return list(map(values, layout.channels))

    def _log_ageing(self, ticks: np.ndarray) -> np.ndarray:
        """Return log2 of the factor by which the latest row has aged at each of these times."""
        assert self.ageing
        return self.ageing[0] * (ticks - self.ageing[1])

    def _ticks(self, batch: Columns) -> np.ndarray:
        assert self.variables.recency
        [ticks] = values_of([self.variables.recency], batch, self.encoding.origins).values()
        return ticks

    def _values(self, batch: Columns) -> Values:
        values = values_of(self.geometry.all_features, batch, self.encoding.origins)
        return self.variables.metric.measurable(values)

    def _keys(self, batch: Columns, values: Values, gap: float = 0.0) -> tuple[list, list]:
        """Return the key columns, and those in which a gap makes a row incomplete, ticks last."""
        variables, encoding = self.variables, self.encoding
        discrete = {
            f.name: f.values(batch)[f.name]
            if isinstance(f, Ordinal)
            else codes(variables.labels(f.name, batch[f.name]), encoding.labels[f.name])
            for f in variables.discrete
        }
        # Where `past_only` hides nothing, only its gaps count, and the ticks may show them.
        timed = variables.past_only and (
            self.layout.past_only or variables.clock != variables.recency
        )
        instants = variables.instants(batch, gap) if timed else ()
        group = [codes(variables.groups(batch), encoding.groups)] if variables.by else []
        rest = [*instants * self.layout.past_only, *group]
        linear = values_of(self.geometry.regressors, batch, encoding.origins)
        checked = [*values.values(), *linear.values(), *discrete.values(), *instants[:1], *group]
        if self.fold:
            rest.append(numbers(batch[self.fold]))
        weighing = [discrete[feature.name] for feature in self.discrete]
        if variables.recency:
            checked.append(ticks := self._ticks(batch))
            weighing += [ticks] if self.recency else []
        points = self.geometry.coordinates(values, self.embedded)
        return points + self.geometry.regressor_coordinates(linear) + weighing + rest, checked

    def queries(self, batches: Sequence[Columns], finite_differences: bool) -> Queries:
        """Encode queries. For finite differences, copies follow, moved along each column."""
        moves = self.steps if finite_differences else {}
        sizes = [len(batch[self.query_columns[0]]) for batch in batches]
        copies, count, end = 1 + 2 * len(moves), sum(sizes), 0
        rows, spans = np.empty((copies, count, self.layout.keys)), np.empty((len(moves), count))
        flags = np.zeros((3, copies, count), bool)
        with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
            for batch, size in zip(batches, sizes, strict=True):
                part = slice(end, end := end + size)
                self._queries(batch, moves, rows[:, part], spans[:, part], flags[:, :, part])
        missing, unseen, live = flags.reshape(3, copies * count)
        keys = rows.reshape(len(live), self.layout.keys)
        steps, logs = spans if finite_differences else None, None
        if self.ageing and batches:
            ticks = np.hstack(list(map(self._ticks, batches)))
            logs = np.tile(np.nan_to_num(self._log_ageing(ticks)), copies)
        return Queries(keys, missing, unseen, live.nonzero()[0], steps, log_factors=logs)

    def _queries(
        self,
        batch: Columns,
        steps: dict[str, tuple[float, float]],
        rows: np.ndarray,
        spans: np.ndarray,
        flags: np.ndarray,
    ) -> None:
        """Fill in `rows`, `spans` and who is missing, unseen and live: (3, copies, queries)."""
        variables, values = self.variables, self._values(batch)
        keys, checked = self._keys(batch, values, variables.gap)
        missing, unseen, live = flags[0, 0], flags[1, 0], flags[2, 0]
        if (valid := usable(checked)) is not None:
            missing |= ~valid
        np.logical_not(missing, out=live)
        for feature in (f for f in variables.discrete if not isinstance(f, Ordinal) or f.levels):
            labels = variables.labels(feature.name, batch[feature.name])
            unseen |= codes(labels, self.seen_labels[feature.name]) == -1
        for position, feature in zip(self.layout.discrete, self.discrete, strict=False):
            if isinstance(feature, Ordinal) and feature.levels:
                live &= keys[position] >= 0  # an unlisted level is no distance from the others
        if variables.by:
            group = keys[self.layout.group]
            if self.seen_groups is not self.encoding.groups:
                group = codes(variables.groups(batch), self.seen_groups)
            unseen |= group == -1
            live &= group != -1
        for feature in self.geometry.all_features:
            feature.check_queries(values, live)

        for position, column in enumerate(keys):
            rows[:, :, position] = column
        for index, (name, (step, per_unit)) in enumerate(steps.items()):
            flags[:, 1 + 2 * index : 3 + 2 * index] = flags[:, :1]
            decays = self.recency is not None and name == self.recency.name
            last = self.layout.discrete.stop - 1
            raw = values[name] if name in values else keys[last]
            step = np.maximum(step, 4 * np.spacing(abs(raw)))
            up, down = raw + step, raw - step
            spans[index] = (up - down) / per_unit
            for out, moved in zip(rows[1 + 2 * index :], (up, down), strict=False):
                points = [] if self.flat else self.geometry.coordinates(values | {name: moved})
                for at, column in enumerate(points):
                    out[:, at] = column
                if decays:
                    out[:, last] += moved - raw
