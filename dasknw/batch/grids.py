"""Reads the option `grid` by the types of the training columns, and by what they hold."""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from dasknw.errors import InputError
from dasknw.model.columns import TIMES, note, sort_of, ticks_per_second
from dasknw.model.features import Ordinal
from dasknw.model.fitted import Model
from dasknw.model.variables import Variables
from dasknw.options import values
from dasknw.options.grid import EVERY_LABEL, MAX_NODES, Collection, column_of
from dasknw.sources.grid import Axis, Grid, GridSource, Listed, Span
from dasknw.sources.parquet.filters import Condition, operands

log = logging.getLogger("dasknw")

_LARGE = 10_000_000  # nodes, which may be a mistake
_DAY = 86_400 * 10**6  # microseconds
_IN_MONTHS = re.compile(r"\d*[MQYA]")  # frequencies of pandas' Periods


class GridOption:
    """Until the survey is done, its source has a stand-in wherever the rows have a say."""

    def __init__(self, entries: Mapping[str, Any], variables: Variables, schema: pa.Schema) -> None:
        self.variables, self.schema = variables, schema  # of the training rows
        self.names: dict[str, str] = {}  # by column: as the option spells it, and the result
        self.entries: dict[str, Any] = {}
        for key, entry in entries.items():
            try:
                column = column_of(key, variables.query_columns)
            except ValueError as error:
                raise InputError(str(error)) from None
            if self.names.setdefault(column, key) != key:
                raise InputError(f"`grid` names the column {column!r} twice. Keep one.")
            self.entries[column] = entry
        if missing := [name for name in variables.required if name not in self.entries]:
            raise InputError(
                f"`grid` has nothing for {', '.join(map(repr, missing))}. Give each column that "
                "queries need [first, last, count], a count, a fixed value or its labels."
            )
        self.needs_survey = any(self._follows_rows(column) for column in self.entries)

    def source(self, model: Model | None = None) -> GridSource:
        ignored = (name for name in self.variables.query_columns if name not in self.entries)
        axes: dict[str, Axis] = {name: self._axis(name, model) for name in self.entries}
        source = GridSource(Grid(axes | {n: Listed(pa.nulls(1)) for n in ignored}, self.names))
        if source.rows > MAX_NODES:
            raise InputError(
                f"`grid` has {source.rows:,} nodes, and the limit is {MAX_NODES:,}. Lower its "
                "counts. (A whole number alone is a count: write a fixed value as 7.0 or [7].)"
            )
        if model and source.rows > _LARGE:
            self._warn_of_values_taken_as_counts(model, source.rows)
        return source

    def _warn_of_values_taken_as_counts(self, model: Model, nodes: int) -> None:
        for column, entry in self.entries.items():
            if self._follows_rows(column) and not self._holds_labels(column):
                low, high = _training_range(model, column)
                if low <= entry <= high and sort_of(self.variables.types[column]) == "numbers":
                    log.warning(
                        f"`grid` has {nodes:,} nodes. {self.names[column]} = {entry} is a count "
                        f"of them: for that one value, write [{entry}]."
                    )

    def _holds_labels(self, column: str) -> bool:
        """An ordinal feature whose numbers are its levels lies on a line, like any number."""
        variables = self.variables
        feature = next((f for f in variables.declared if column in f.columns), None)
        if sort_of(variables.types[column]) in ("text", "booleans") or column in variables.by:
            return True
        numbered = isinstance(feature, Ordinal) and not feature.levels
        return not (feature is None or feature.continuous or numbered)

    def _follows_rows(self, column: str) -> bool:
        entry = self.entries[column]
        if self._holds_labels(column):
            return isinstance(entry, str) and entry == EVERY_LABEL
        return type(entry) is int and entry > 1

    def _axis(self, column: str, model: Model | None) -> Axis:
        entry, kind = self.entries[column], self.variables.types[column]
        with _explained(self.names[column], entry):
            follows_rows = self._follows_rows(column)
            if follows_rows and column not in self.variables.required:
                raise ValueError("The fit ignores that feature. Leave it out, or give a value.")
            if self._holds_labels(column):
                if not follows_rows:
                    return _listed(values.listed(entry), kind)
                return Listed(_training_labels(model, column) if model else pa.nulls(1))
            if not follows_rows:
                span = self._checked(column, _given_span(entry, kind))
            elif model:
                first, last = _training_range(model, column)
                span = _span(first, last, entry if first != last else 1, kind)
            else:
                return Span(0, 1, values.integer(entry, 2, MAX_NODES), kind)
            in_months = _IN_MONTHS.match(note(self.schema.field(column), "period"))
            return _whole_months(span) if in_months else span

    def _checked(self, column: str, span: Span) -> Span:
        for feature in self.variables.continuous:
            if column == feature.columns[0]:
                feature.check_queries({column: np.array(span.bounds, float)}, np.ones(2, bool))
        return span


@contextmanager
def _explained(name: str, entry: Any) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        shown = str(entry) if len(str(entry)) < 80 else f"{str(entry)[:76]} ..."
        raise InputError(f"In `grid`, {name} = {shown} is not valid. {error}") from None


def _parsed(value: Any, kind: pa.DataType) -> pa.Array:
    """Read a value for a column of this type, as a filter would."""
    try:
        return operands(Condition("", "==", (value,)), kind)
    except InputError:
        advice = {
            "text": f'labels in quotes, or "{EVERY_LABEL}" for all of them',
            "naive times": 'times without a zone, such as "2024-03-01" or "2024-03-01 06:00"',
            "zoned times": 'times such as "2024-03-01" or "2024-03-01 06:00"',
            "durations": 'times such as "06:30"' if pa.types.is_time(kind) else 'units, as in "2h"',
        }.get(sort := sort_of(kind) or "", sort)
        raise ValueError(f"The column holds {kind}. Give {advice}.") from None


def _listed(labels: list[Any], kind: pa.DataType) -> Listed:
    try:
        found = pa.concat_arrays([_parsed(label, kind).cast(kind) for label in labels])
    except pa.ArrowException:
        raise ValueError(f"The column holds {kind}. Give labels of that type.") from None
    if len(set(found.to_pylist())) < len(found):
        raise ValueError("That column holds labels, so this is a list of them. Give each once.")
    return Listed(found)


def _given_span(entry: Any, kind: pa.DataType) -> Span:
    if isinstance(entry, Collection) and entry[1:]:
        raise ValueError("Give a list, [first, last, count], and not an array of the values.")
    if len(entry := values.listed(entry)) not in (1, 3):
        raise ValueError("Give [first, last, count], a count alone, or one fixed value.")
    first, last, count = entry if entry[1:] else (entry[0], entry[0], 1)
    count = values.integer(count, 1, MAX_NODES)
    if isinstance(first, bool) or isinstance(last, bool):
        raise ValueError("That column does not hold booleans.")
    wide = pa.float64() if pa.types.is_floating(kind) else kind
    ends = [_raw(_parsed(end, wide), kind) for end in (first, last)]
    return _span(ends[0], ends[count > 1], count, kind)


def _ticking(kind: pa.DataType) -> pa.DataType:
    """Return the type of nodes that lie between the times of this one."""
    unit = "ns" if getattr(kind, "unit", "") == "ns" else "us"
    if sort_of(kind) != "durations":
        return pa.timestamp(unit, getattr(kind, "tz", None))
    return pa.time64(unit) if pa.types.is_time(kind) else pa.duration(unit)


def _finer(kind: pa.DataType) -> int:
    """Return how many ticks of `_ticking` make one of the model's."""
    return ticks_per_second(_ticking(kind)) // ticks_per_second(kind)


def _raw(value: pa.Array, kind: pa.DataType) -> Any:
    """Return a number, or a time in ticks of `_ticking`."""
    if sort_of(kind) in TIMES:
        return value.cast(_ticking(kind), safe=False).cast(pa.int64())[0].as_py()
    number = value[0].as_py()
    return float(number) if isinstance(number, Decimal) else number


def _span(first: Any, last: Any, count: int, kind: pa.DataType) -> Span:
    """Dates and integers stay so if every node is whole."""
    steps = max(count - 1, 1)
    if not math.isfinite(length := abs(last - first)):
        raise ValueError("Give finite values.")
    timed = sort_of(kind) in TIMES
    exact = timed or (pa.types.is_integer(kind) and first % 1 == length % steps == 0)
    exact &= max(abs(first), abs(last), length) < 2**63
    if count > 1 and length / steps < (1 if exact else 2 * math.ulp(max(abs(first), abs(last)))):
        raise ValueError("Its nodes would coincide. Widen the range, or lower the count.")
    if pa.types.is_date(kind) and first % _DAY == length % (steps * _DAY) == 0:
        return Span(first // _DAY, last // _DAY, count, pa.date32())
    if exact:
        return Span(int(first), int(last), count, _ticking(kind) if timed else pa.int64())
    if timed:
        raise ValueError("Its times span too long for the column's unit.")
    return Span(float(first), float(last), count, pa.float64())


def _whole_months(span: Span) -> Axis:
    """Months differ in length, so step by the calendar if every node can then start a month."""
    steps = max(span.count - 1, 1)
    ends = span.take(np.array([0, steps])[: span.count]).to_numpy(zero_copy_only=False)
    months = ends.astype("M8[M]")
    step, rest = divmod(int((months[-1] - months[0]).astype(int)), steps)
    if rest or (months != ends).any():
        return span
    return Listed(pa.array((months[0] + step * np.arange(span.count)).astype(ends.dtype)))


def _training_range(model: Model, column: str) -> tuple[Any, Any]:
    variables, kind = model.variables, model.variables.types[column]
    if column not in model.training.ranges:  # an ordinal feature
        levels = model.training.labels[column].sort()
        return levels[0].as_py(), levels[-1].as_py()
    low, high = model.training.ranges[column]
    if sort_of(kind) not in TIMES:
        return low, high
    line = next(f for f in (*variables.continuous, *variables.lines) if f.name == column)
    # As floats, today's nanoseconds have lost their last digits.
    ticks = [round(int(end), -3 if abs(end) > 2**53 else 0) * _finer(kind) for end in (low, high)]
    if line.zone:  # they are of its wall clock
        import pyarrow.compute as pc

        clock = pa.array(ticks, pa.timestamp(_ticking(kind).unit))
        zoned = pc.assume_timezone(clock, line.zone, ambiguous="earliest", nonexistent="latest")
        ticks = zoned.cast(pa.int64()).to_pylist()
    return ticks[0], ticks[1]


def _training_labels(model: Model, column: str) -> pa.Array:
    """Return a column's distinct labels in order, from the form in which the survey keeps them."""
    variables, kind = model.variables, model.variables.types[column]
    found = model.training.labels.get(column, model.training.groups)
    assert found is not None
    if column not in model.training.labels and variables.by[1:]:
        at = variables.by.index(column)
        found = pa.array({_split(group)[at] for group in found.to_pylist()}, pa.large_binary())
        if (own := variables.labels(column, pa.nulls(0, kind)).type) != found.type:
            found = found.cast(pa.large_string()).cast(own)
    feature = next((each for each in variables.discrete if each.name == column), None)
    if sort_of(kind) in TIMES:
        found = pa.array([tick * _finer(kind) for tick in found.to_pylist()], _ticking(kind))
    elif pa.types.is_decimal(kind):
        found = found.cast(pa.large_string())
    found = found.sort().cast(kind, safe=False)
    if isinstance(feature, Ordinal):
        return found.take(feature.values({column: found})[column].argsort())
    return found


def _split(group: bytes) -> list[bytes]:
    """Undo `model.columns.joined`, which puts each label's length before it."""
    labels = []
    while group:
        length, _, rest = group.partition(b":")
        labels.append(rest[: int(length)])
        group = rest[int(length) + 1 :]
    return labels
