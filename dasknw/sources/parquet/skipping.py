"""Settles a filter for each file of a Delta or Iceberg table, from the table's log alone."""

from collections.abc import Mapping
from operator import gt, lt, ne

import numpy as np
import pyarrow as pa

from dasknw.errors import suggestion
from dasknw.sources.parquet.filters import Condition, Filter, operands
from dasknw.sources.parquet.schemas import Spelling
from dasknw.storage.snapshots.base import Snapshot, Transform
from dasknw.storage.snapshots.columns import Column

Outcomes = dict[int, bool]  # by file, where the log shows that all its rows pass or that none does

# What a file's lower or upper bound must be, beside a value, for all its rows to fail.
_LOW_FAILS = {"<": ">=", "<=": ">", "==": ">", "in": ">"}
_HIGH_FAILS = {">": "<=", ">=": "<", "==": "<", "in": "<"}


def settle(table: Snapshot, wanted: Filter) -> list[Filter]:
    """Return for each file what is left of the filter."""
    known: list[dict[Condition, bool]] = [{} for _ in table.files]
    for condition in wanted.conditions:
        if column := _column(table, condition.column):  # or else it may be an axis of points
            for at, outcome in _outcomes(table, column, condition).items():
                known[at][condition] = outcome
    return [wanted.settled(outcomes) for outcomes in known]


def in_partition(table: Snapshot, partition: Mapping[str, str]) -> set[int]:
    """Return the numbers of the files that have these partition values."""
    known = {key: _has_value(table, key, text) for key, text in partition.items()}
    chosen = {at for at in range(len(table.files)) if all(k.get(at, True) for k in known.values())}
    for key, outcomes in known.items():
        if chosen - outcomes.keys():
            raise table.refusal(
                f"not all its files are partitioned by the values of {key!r}. "
                "Give the whole table, and choose training rows with `filters`."
            )
    if not chosen:
        named = "/".join(map("=".join, partition.items()))
        raise table.refusal(f"it has no rows{f' in {named}' * bool(named)}.")
    return chosen


def _has_value(table: Snapshot, key: str, text: str) -> Outcomes:
    """`key` is a column, or a hidden partition such as at_day."""
    if column := _column(table, key):
        if not any(column.name in each for each in table.constants):
            return {}
        value = None if text == "__HIVE_DEFAULT_PARTITION__" else text
        return _outcomes(table, column, Condition(key, "in", (value,)))
    names = [*table.columns]
    for column in table.columns.values():
        for transform in table.transforms(column):
            if transform.name == key:
                return _has_image(table, column, transform, text)
            names.append(transform.name)
    raise table.refusal(f"it has no column or partition {key!r}. {suggestion(key, names)}")


def _has_image(table: Snapshot, column: Column, transform: Transform, text: str) -> Outcomes:
    outcomes = {at: transform.spell(value) == text for at, value in transform.values.items()}
    image = next((transform.values[at] for at, same in outcomes.items() if same), None)
    if image is not None and transform.monotone and len(outcomes) < len(table.files):
        # Files from before the table was partitioned so may lie wholly to one side.
        for bounds, beyond in zip(table.bounds(column) or (), (gt, lt), strict=False):
            for at, bound in enumerate(bounds):
                if bound.is_valid and beyond(transform.apply(bound), image):
                    outcomes.setdefault(at, False)
    return outcomes


def _column(table: Snapshot, name: str) -> Column | None:
    key = Spelling([table.columns]).key
    return next((each for each in table.columns.values() if key(each.name) == key(name)), None)


def _outcomes(table: Snapshot, column: Column, condition: Condition) -> Outcomes:
    name = column.name
    values = {at: each[name] for at, each in enumerate(table.constants) if name in each}
    passed = condition.holds(pa.array(list(values.values()), column.type))
    outcomes = dict(zip(values, passed.tolist(), strict=True))
    if len(outcomes) == len(table.files):
        return outcomes
    failing = np.flatnonzero(_must_fail(table, column, condition)).tolist()
    return dict.fromkeys(failing, False) | outcomes


def _must_fail(table: Snapshot, column: Column, condition: Condition) -> np.ndarray:
    """Flag the files whose bounds or transformed partitions rule out each of the values."""
    operator, values = condition.operator, operands(condition, column.type)
    # Bounds leave out NaN and null, which only these conditions can let through.
    if operator in ("!=", "not in") or values.null_count:
        return np.zeros(len(table.files), bool)
    sides = list(zip(table.bounds(column) or (), (_LOW_FAILS, _HIGH_FAILS), strict=False))
    transforms = list(table.transforms(column))
    fails = np.ones(len(table.files), bool)
    for value, operand in zip(condition.values, values, strict=True):
        beyond = np.zeros_like(fails)
        for bounds, failing in sides:
            if operator in failing:
                beyond |= Condition(column.name, failing[operator], (value,)).holds(bounds)
        for transform in transforms:
            beyond[_elsewhere(transform, operator, operand, column.type)] = True
        fails &= beyond
    return fails


def _elsewhere(
    transform: Transform, operator: str, operand: pa.Scalar, kind: pa.DataType
) -> list[int]:
    """Return the files whose partition shows that no row compares so with the operand."""
    differs = {"<": gt, ">": lt}.get(operator[0], ne)
    if differs is not ne and not transform.monotone:
        return []
    try:
        image = transform.apply(operand.cast(kind))
    except (ValueError, OverflowError, NotImplementedError):  # such as 2.5 beside integers
        return []
    values = transform.values.items()
    return [at for at, value in values if value is not None and differs(value, image)]
