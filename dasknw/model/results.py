"""The result columns: their names, their statuses and their Arrow form."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dasknw.errors import InputError
from dasknw.model.statistics import wanted_by
from dasknw.model.statistics.base import Holds, Statistic
from dasknw.model.variables import Variables
from dasknw.options import Regression

STATUSES = (
    "ok",
    "extrapolated",
    "reduced_degree",
    "no_support",
    "unseen_category",
    "missing_feature",
    "few_rows",
)
OK, EXTRAPOLATED, REDUCED_DEGREE, NO_SUPPORT, UNSEEN_CATEGORY, MISSING_FEATURE, FEW_ROWS = range(7)

Result = dict[str, np.ndarray]  # by the engine's own names. Numbers are float64, with NaN for null


def quantities(
    options: Regression, variables: Variables, statistics: Sequence[Statistic] = ()
) -> dict[str, Holds]:
    """Name the result columns of one target: by default, those that the options ask for."""
    declared = (each.columns(options, variables) for each in statistics or wanted_by(options))
    return {name: holds for columns in declared for name, holds in columns.items()}


def column_name(quantity: str, target: str, options: Regression) -> str:
    return f"{quantity}_{target}" if len(options.target) > 1 else quantity


def result_names(options: Regression, variables: Variables) -> list[str]:
    """Name every result column, and refuse two that would have one name."""
    names, found = quantities(options, variables), dict[str, str]()
    for target in options.target:
        for quantity in names:
            name, meaning = column_name(quantity, target, options), f"{quantity} of {target!r}"
            if name in found:
                raise InputError(
                    f"Two result columns would be named {name!r}: {found[name]} and {meaning}. "
                    "Rename one of those features or targets."
                )
            found[name] = meaning
    return list(found)


@dataclass(frozen=True)
class Presentation:
    """Result columns as users get them. Until then they have no prefix, and hold floats."""

    columns: dict[
        str, tuple[str, str]
    ]  # the engine's name for each: its name, and a dtype or "status"

    @classmethod
    def of_all(
        cls, options: Regression, variables: Variables, targets: Sequence[str] = ()
    ) -> "Presentation":
        """`targets` are the names that users know, if the options have others."""
        shown = options.model_copy(update={"target": targets or options.target})
        names = [(options.prefix or "") + name for name in result_names(shown, variables)]
        kinds = [
            _dtype(holds, target, variables)
            for target in options.target
            for holds in quantities(options, variables).values()
        ]
        columns = zip(names, kinds, strict=True)
        return cls(dict(zip(result_names(options, variables), columns, strict=True)))

    @classmethod
    def of_predictions(cls, options: Regression, variables: Variables) -> "Presentation":
        typed = [(name, _dtype(Holds.TARGET, name, variables)) for name in options.target]
        return cls({column_name("prediction", each[0], options): each for each in typed})

    def of(self, result: Result) -> Result:
        return {name: _typed(result[own], kind) for own, (name, kind) in self.columns.items()}

    def to_arrow(self, result: Result) -> dict[str, pa.Array]:
        typed = self.of(result)
        return {name: _array(typed[name], kind) for name, kind in self.columns.values()}

    def count_statuses(self, result: Result) -> dict[str, int]:
        statuses = (result[own] for own, (_, kind) in self.columns.items() if kind == "status")
        counts = np.sum([np.bincount(each, minlength=len(STATUSES)) for each in statuses], axis=0)
        return dict(zip(STATUSES, counts.tolist(), strict=True))

    def empty(self) -> Result:
        """Return what the engine gives for no queries."""
        return {
            own: np.empty(0, np.uint8 if kind == "status" else float)
            for own, (_, kind) in self.columns.items()
        }


def _dtype(holds: Holds, target: str, variables: Variables) -> str:
    if holds is Holds.TARGET and (duration := variables.durations.get(target)):
        return "m8[ns]" if duration.unit == "ns" else "m8[us]"  # a mean of seconds has a fraction
    return "status" if holds is Holds.STATUS else "f8"


def _typed(values: np.ndarray, dtype: str) -> np.ndarray:
    """Turn seconds into durations where those are wanted. One that is out of range is null."""
    if not dtype.startswith("m8"):
        return values
    ticks = np.rint(values * (np.timedelta64(1, "s") / np.array(1, dtype)))
    return np.where(abs(ticks) < 2.0**63, ticks, -(2.0**63)).astype(np.int64).view(dtype)


def _array(values: np.ndarray, dtype: str) -> pa.Array:
    """Build it from buffers, because `pa.array` would import pandas."""
    valid = None if dtype == "status" else np.packbits(~np.isnan(values), bitorder="little")
    data = np.ascontiguousarray(values).view(np.uint8)
    buffers = [None if valid is None else pa.py_buffer(valid), pa.py_buffer(data)]
    array = pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)
    if dtype != "status":
        return array
    offsets = pa.py_buffer(np.cumsum([0, *map(len, STATUSES)], dtype=np.int32))
    text = pa.py_buffer("".join(STATUSES).encode())
    return pa.StringArray.from_buffers(len(STATUSES), offsets, text).take(array)
