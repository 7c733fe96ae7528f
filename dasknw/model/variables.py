"""The role and kind of each column that a regression uses, and its bandwidths."""

import math
import pickle
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import get_args

import numpy as np
import pyarrow as pa

from dasknw.errors import InputError, suggestion
from dasknw.model import columns as convert
from dasknw.model import units
from dasknw.model.classes import Classes, check_options, is_classified
from dasknw.model.columns import Column, Columns, Sort, note, require, sort_of
from dasknw.model.disguises import refuse_disguised
from dasknw.model.families import family_of
from dasknw.model.features import (
    DROPPED,
    FEATURES,
    Feature,
    Number,
    Values,
    as_line,
    as_regressor,
    values_of,
)
from dasknw.model.metrics import METRICS, metric_for
from dasknw.options import Regression, Width

MAX_COEFFICIENTS = 136  # degree 2 in 15 coordinates


def roles(options: Regression) -> tuple:
    """Return the options that `Variables` depends on, apart from targets, weights and groups."""
    kinds = options.categorical, options.ordinal, options.periodic, options.geo
    times = options.past_only, options.gap, *options.half_life
    terms = options.degree, options.regressors
    return options.features, *kinds, times, options.metric, options.p, *terms


class Variables:
    """A regression's columns, checked against the training schema.

    `features` are those that bear on the result. The rest of `declared` are `ignored`, and may
    have gaps. The bandwidths say which those are, unless `ignoring` names them. `clock` and
    `recency` read the columns of `past_only` and `half_life`. `regressors` may be features too.

    `targets` name what is fitted: the `target_columns`, or one indicator for each of `classes`.
    """

    def __init__(
        self, options: Regression, schema: pa.Schema, ignoring: Collection[str] | None = None
    ) -> None:
        if not options.target or not (options.features or options.half_life):
            raise InputError(f"Give `{'features' if options.target else 'target'}`.")
        self.targets = self.target_columns = options.target
        self.weight = options.weight
        self.family, self.exposure = family_of(options), options.exposure
        self.by, self.past_only = options.by, options.past_only
        self.roles, self.query_columns = roles(options), options.query_columns
        self.types = {name: _type(schema, name, "training data") for name in options.train_columns}
        fields = {name: schema.field(name) for name in options.train_columns}
        self.classes: Classes | None = None
        if is_classified(options, schema):
            check_options(options)
            self.classes = Classes.of(schema, *options.target)
            self.targets = self.classes.targets
        self._query_schema = pa.schema([fields[name] for name in self.query_columns])
        # A row with a date or a pandas Period belongs to that whole day or period.
        self._periods = {
            name: "D" if pa.types.is_date(self.types[name]) else note(fields[name], "period")
            for name in options.query_columns
        }
        self.metric = metric_for(options.metric, options.p)
        claimed = {name: _claimed(fields[name], options) for name in options.features}
        self.declared = [f for name, f in claimed.items() if name == f.columns[0]]
        # Text that nobody has declared to be labels.
        self._presumed = {
            name
            for name in (*options.features, *options.target)
            if sort_of(self.types[name]) == "text"
            and not (pa.types.is_dictionary(fields[name].type) or self.types[name] == pa.uuid())
        } - {*options.categorical, *options.ordinal, *self.by}
        self._given = options.bandwidth, (widths := self._parsed(options.bandwidth))
        if ignoring is None:
            ignoring = {
                f.name for f in self.declared if f.ignored_at(widths[f.name], bool(options.degree))
            }
        self.ignored = {name: width for name, width in widths.items() if name in ignoring}
        self.features = [feature for feature in self.declared if feature.name not in ignoring]
        used = [name for feature in self.features for name in feature.columns]
        for name in used:
            require(fields[name], get_args(Sort), "A feature")
        linear = options.regressors
        self.regressors = [as_regressor(fields[name], options) for name in linear]
        # A gap in one of these costs a training row or a query.
        required = *used, *linear, *self.by, self.past_only, *options.half_life
        self.required = tuple(dict.fromkeys(filter(None, required)))
        self.gradient_columns = [name for f in self.declared if f.continuous for name in f.columns]
        self.continuous = [feature for feature in self.features if feature.continuous]
        self.discrete = [feature for feature in self.features if not feature.continuous]
        amounts = () if self.classes else self.targets
        self.durations = {
            name: self.types[name] for name in amounts if pa.types.is_duration(self.types[name])
        }
        for name in (*amounts, *filter(None, [self.weight])):
            if name not in self.durations or self.family:
                require(fields[name], ("numbers", "booleans"), "A target or weight")
        if self.exposure:
            require(fields[self.exposure], ("numbers", "booleans"), "An exposure")
        self.clock: Feature | None = None
        self.recency: Feature | None = None
        self.gap = 0.0  # in base units
        for name in options.half_life:
            self.recency = as_line(fields[name], options, "`half_life`")
            self.half_life(options)  # a bad one is refused before any work
        if self.past_only:
            self.clock = as_line(fields[self.past_only], options, "`past_only`")
            if options.gap:
                self.gap = self.clock.amount(options.gap, f"The `gap` in {self.past_only!r}")
            # Periods such as "2M" may start anywhere, so a time does not tell which one holds it.
            if (period := self._periods[self.past_only])[:1].isdigit():
                raise InputError(
                    f"`past_only` cannot tell when the periods of {period!r} in {self.past_only!r} "
                    "end. Store the time at which each row became known."
                )
        self._check_method(options)
        self._in_use(widths)  # bad ones are refused before any work

    @cached_property
    def lines(self) -> list[Feature]:
        """Those of `clock`, `recency` and `regressors` that are not continuous features too."""
        lines = dict.fromkeys(filter(None, (self.clock, self.recency, *self.regressors)))
        return [line for line in lines if line not in self.continuous]

    def _check_method(self, options: Regression) -> None:
        for feature in self.continuous:
            if self.metric.one_bandwidth and not isinstance(feature, Number):
                *some, last = (name for name, each in METRICS.items() if not each.one_bandwidth)
                raise InputError(
                    f"This metric compares plain numbers, and {feature.name!r} is a {feature.kind} "
                    f"feature. Use {', '.join(some)} or {last}."
                )
        for name in (each.name for each in self.regressors):
            if name in (*self.target_columns, *self.by):
                role = "`by`, so it is constant in every fit" if name in self.by else "`target`"
                raise InputError(f"The regressor {name!r} is also in {role}. Choose one.")
            others = "intercept", *options.regressors
            if name == "intercept" or name in (f"error_{other}" for other in others):
                raise InputError(
                    f"The regressor {name!r} clashes with the result's own `coefficient_{name}`. "
                    "Rename it or, if it is constant, leave it out: every fit has an intercept."
                )
        coordinates = sum(feature.coordinates for feature in self.continuous)
        least = 0 if options.degree == "auto" else options.degree
        if (size := math.comb(coordinates + least, coordinates)) > MAX_COEFFICIENTS:
            raise InputError(
                f"Degree {options.degree} in {coordinates} coordinates has {size} coefficients, "
                f"and the limit is {MAX_COEFFICIENTS}. Use a lower degree or fewer features."
            )

    def check_queries(self, schema: pa.Schema) -> None:
        if schema.equals(self._query_schema):
            return
        for name in self.required:
            if (type_ := _type(schema, name, "queries")) == self.types[name]:
                continue
            ours, theirs = sort_of(self.types[name]), sort_of(type_)
            # Folder names such as store=7 read as integers, unless one of them is store=7b.
            if theirs not in (ours, "nulls") and not (
                ours == "text" and pa.types.is_integer(type_)
            ):
                raise InputError(
                    f"The column {name!r} holds {ours} in the training data and {theirs} in the "
                    "queries. Store it the same way in both."
                )

    def check_labels(self, labels: Mapping[str, pa.Array], rows: int) -> None:
        """Refuse text whose distinct values, in so many training rows, are not really labels."""
        for name in sorted(self._presumed & labels.keys()):
            refuse_disguised(name, self.types[name], labels[name], rows)
        if self.classes and (name := self.classes.column) in self._presumed:
            refuse_disguised(name, self.types[name], self.classes.keys, rows, "target")

    def read(self, columns: Columns) -> tuple[Values, dict[str, pa.Array]]:
        """Return training columns as floats and as labels. The floats show every gap."""
        labelled = *(feature.name for feature in self.discrete), *self.by
        labels = {name: self.labels(name, columns[name]) for name in labelled}
        values = {
            name: convert.positive(convert.present(a)) for name, a in labels.items() if a.null_count
        }
        if classes := self.classes:  # a gap is counted once, under the column's name
            values[classes.column] = codes = classes.codes(columns[classes.column])
            values |= classes.indicators(np.nan_to_num(codes, nan=-1))
        else:
            values |= self.outcomes(columns)
        for name in filter(None, (self.weight, self.exposure)):
            values[name] = convert.numbers(columns[name])
        values |= values_of(self.lines, columns, {})
        return values | self.metric.measurable(values_of(self.continuous, columns, {})), labels

    def outcomes(self, columns: Columns) -> Values:
        """Return the values of those `targets` whose columns are here."""
        if self.classes:
            return self.classes.indicators(self.classes.codes(columns[self.classes.column]))
        return {name: convert.numbers(columns[name]) for name in self.targets if name in columns}

    def usable(self, values: Values) -> np.ndarray | None:
        """Flag the rows that have every feature, a weight and some target. None if all have."""
        names = *self.required, self.weight, self.exposure
        needed = [values[name] for name in names if name in values]
        return convert.usable(needed, [values[name] for name in self.target_columns])

    def instants(self, columns: Columns, gap: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """Return the `past_only` column less `gap`, as two floats whose sum orders the rows."""
        assert self.past_only
        return convert.instants(columns[self.past_only], self._periods[self.past_only], gap)

    def seeing(self, time: float) -> float:
        """Return a raw time from which `past_only` surely lets queries see a row of this time."""
        assert self.clock
        period, edge = self._periods[self.clock.name], time + self.gap * self.clock.raw_unit
        if period:  # a row's whole day must have passed. Other periods vary in length
            return edge + units.SECONDS["d"] * self.clock.raw_unit if period == "D" else math.inf
        return edge + 4 * math.ulp(max(abs(edge), abs(time)))

    def labels(self, name: str, column: Column) -> pa.Array:
        return convert.labels(column, self.types[name], self._periods.get(name, ""))

    def groups(self, columns: Columns) -> pa.Array:
        return convert.joined([self.labels(name, columns[name]) for name in self.by])

    def bandwidths(self, options: Regression) -> dict[str, float | None]:
        """Return each feature's bandwidth in base units, or None where it is to be chosen."""
        return self._in_use(self._declared_bandwidths(options))

    def _in_use(self, widths: dict[str, float | None]) -> dict[str, float | None]:
        found = {feature.name: widths[feature.name] for feature in self.features}
        kept = {found[f.name] for f in self.continuous if found[f.name] is not DROPPED}
        if self.metric.one_bandwidth and len(kept) > 1:
            raise InputError("This metric takes one bandwidth for all numeric features.")
        return found

    def half_life(self, options: Regression) -> float | None:
        """Return it in base units: infinite if there is none, and None if it is to be chosen."""
        if not self.recency:
            return math.inf
        value = options.half_life[self.recency.name]
        return None if value == "auto" else self.recency.length(value, "`half_life`")

    def spelt_half_life(self, value: float) -> dict[str, Width]:
        """Write a half-life as a job file would hold it."""
        assert self.recency
        return {self.recency.name: _spelt(self.recency, value)}

    def _declared_bandwidths(self, options: Regression) -> dict[str, float | None]:
        given, parsed = self._given
        return parsed if options.bandwidth == given else self._parsed(options.bandwidth)

    def _parsed(self, table: Width | dict[str, Width]) -> dict[str, float | None]:
        if not isinstance(table, dict):
            table = self._covered_by(table)
        found: dict[str, float | None] = {feature.name: None for feature in self.declared}
        for name, value in table.items():
            same = [f for f in self.declared if f.name == name] or [
                f for f in self.declared if f.name.casefold() == name.casefold()
            ]
            if not same:
                raise InputError(
                    f"`bandwidth` names {name!r}, not a feature. {suggestion(name, found)}"
                )
            if value != "auto":
                found[same[0].name] = same[0].bandwidth(value)
        return found

    def _covered_by(self, value: Width) -> dict[str, Width]:
        """A lone bandwidth covers the features that are measured as it is."""
        if value == "auto":
            return {}
        continuous = [feature for feature in self.declared if feature.continuous]
        covered = [f for f in continuous if bool(f.units) == isinstance(value, str)]
        # Beside a place, "500m" is metres. Text that suits nothing is refused when it is parsed.
        distance = isinstance(value, str) and units.is_distance(value)
        covered = [f for f in covered if (f.units is units.KILOMETRES) == distance] or covered
        if not covered:
            raise InputError(
                f"The bandwidth {value!r} suits no feature. A lone number covers numeric features; "
                'times and `geo` take a unit ("36h", "5km"), and categories an entry in a table.'
            )
        return {feature.name: value for feature in covered}

    def spell(self, bandwidths: Mapping[str, float | None]) -> dict[str, Width]:
        """Write bandwidths as a job file would hold them."""
        spelt: dict[str, Width] = {}
        bandwidths = {**self.ignored, **bandwidths}
        for feature in self.declared:
            value = bandwidths[feature.name]
            if value is None:
                spelt[feature.name] = "auto"
            elif isinstance(value, type(DROPPED)):
                spelt[feature.name] = "drop"
            else:
                spelt[feature.name] = _spelt(feature, value)
        return spelt

    def spelt(self, options: Regression) -> dict[str, Width]:
        """Return the options' bandwidths as a job file would hold them."""
        return self.spell(self._declared_bandwidths(options))


@dataclass(frozen=True)
class _Request:
    key: tuple[bytes, bytes]
    options: Regression = field(compare=False)
    schema: pa.Schema = field(compare=False)


def variables_for(options: Regression, schema: pa.Schema) -> Variables:
    """Return `Variables(options, schema)`, which a loop of small fits then makes only once."""
    # A function may not pickle, or only by name.
    if callable(options.kernel) or callable(options.metric):
        return Variables(options, schema)
    key = pickle.dumps(vars(options)), schema.serialize().to_pybytes()
    return _variables(_Request(key, options, schema))


@lru_cache(16)
def _variables(request: _Request) -> Variables:
    return Variables(request.options, request.schema)


def _spelt(feature: Feature, length: float) -> Width:
    return (
        units.spell(length, feature.units) if feature.units and length < math.inf else float(length)
    )


def _claimed(column: pa.Field, options: Regression) -> Feature:
    return next(found for kind in FEATURES if (found := kind.claim(column, options)))


def _type(schema: pa.Schema, name: str, table: str) -> pa.DataType:
    if schema.get_field_index(name) < 0:
        raise InputError(f"No column {name!r} in the {table}. {suggestion(name, schema.names)}")
    type_ = convert.plain(schema.field(name).type)
    if sort_of(type_) is None:
        raise InputError(f"The column {name!r} holds {type_}. Use numbers, times or labels.")
    return type_
