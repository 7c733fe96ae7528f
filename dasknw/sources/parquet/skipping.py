"""Settles a filter for each file of a Delta or Iceberg table, from the table's log alone."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from dasknw.errors import suggestion
from dasknw.sources.parquet.filters import Condition, Filter, operands
from dasknw.sources.parquet.schemas import Spelling
from dasknw.storage.snapshots.base import Snapshot, Transform
from dasknw.storage.snapshots.columns import Column

# What a file's lower or upper bound must be, beside a value, for all its rows to fail.
_LOW_FAILS = {"<": ">=", "<=": ">", "==": ">", "in": ">"}
_HIGH_FAILS = {">": "<=", ">=": "<", "==": "<", "in": "<"}


def settle(table: Snapshot, wanted: Filter) -> list[Filter]:
    """Return for each file what is left of the filter."""
    known: list[dict[Condition, bool]] = [{} for _ in table.files]
    for condition in wanted.conditions:
        if not (column := _column(table, condition.column)):  # it may be an axis of points
            continue
        outcomes = _partition_outcomes(table, column, condition)
        if len(outcomes) < len(known):
            failing = np.flatnonzero(_must_fail(table, column, condition)).tolist()
            outcomes = dict.fromkeys(failing, False) | outcomes
        for at, outcome in outcomes.items():
            known[at][condition] = outcome
    return [wanted.settled(outcomes) for outcomes in known]


def in_partition(table: Snapshot, partition: Mapping[str, str]) -> set[int]:
    """Return the numbers of the files that have these partition values."""
    chosen = set(range(len(table.files)))
    for key, text in partition.items():
        value = None if text == "__HIVE_DEFAULT_PARTITION__" else text
        if not (column := _column(table, key)):
            raise table.refusal(f"it has no column {key!r}. {suggestion(key, table.columns)}")
        outcomes = _partition_outcomes(table, column, Condition(key, "in", (value,)))
        if len(outcomes) < len(table.files):
            raise table.refusal(
                f"not all its files are partitioned by the values of {key!r}. "
                "Give the whole table, and choose training rows with `filters`."
            )
        chosen &= {at for at, passed in outcomes.items() if passed}
    return chosen


def _column(table: Snapshot, name: str) -> Column | None:
    key = Spelling([table.columns]).key
    return next((each for each in table.columns.values() if key(each.name) == key(name)), None)


def _partition_outcomes(table: Snapshot, column: Column, condition: Condition) -> dict[int, bool]:
    name = column.name
    values = {at: each[name] for at, each in enumerate(table.constants) if name in each}
    passed = condition.holds(pa.array(list(values.values()), column.type))
    return dict(zip(values, passed.tolist(), strict=True))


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
            beyond |= _elsewhere(transform, operator, operand, column.type)
        fails &= beyond
    return fails


def _elsewhere(
    transform: Transform, operator: str, operand: pa.Scalar, kind: pa.DataType
) -> np.ndarray | bool:
    """Flag the files whose partition shows that no row compares so with the operand."""
    try:
        image = transform.apply(operand.cast(kind).as_py())
    except (ValueError, OverflowError, NotImplementedError):  # such as 2.5 beside integers
        return False
    if operator in ("==", "in"):
        return np.array([each is not None and each != image for each in transform.values])
    below = operator[0] == "<"
    return transform.monotone and np.array(
        [e is not None and (e > image if below else e < image) for e in transform.values]
    )
