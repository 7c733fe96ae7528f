"""The result columns: their names, their statuses and their Arrow form."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dasknw.errors import InputError
from dasknw.model.classes import Classes, check_options
from dasknw.model.columns import arrow_integers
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

_COMMON = "kernel_mass", "n_effective"  # to all classes
_FOR_AMOUNTS = "std_dev", "outcome_lower", "outcome_upper"  # which say nothing new of a class

Result = dict[str, np.ndarray]  # by the engine's own names. Numbers are float64, with NaN for null


def quantities(
    options: Regression, variables: Variables, statistics: Sequence[Statistic] = ()
) -> dict[str, Holds]:
    """Name the result columns of one target: by default, those that the options ask for."""
    declared = (each.columns(options, variables) for each in statistics or wanted_by(options))
    return {name: holds for columns in declared for name, holds in columns.items()}


def column_name(quantity: str, target: str, options: Regression) -> str:
    return quantity if options.target == (target,) else f"{quantity}_{target}"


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
        if variables.classes:
            return Classification.of_quantities(options, variables)
        shown = options.model_copy(update={"target": tuple(targets) or options.target})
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

    @property
    def needed(self) -> Collection[str]:
        """The engine's columns that it is made from."""
        return self.columns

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


@dataclass(frozen=True)
class Classification(Presentation):
    """The results of each class's indicator, joined: one label and one status for each query."""

    classes: Classes
    gaps: bool = False  # whether an array of labels can hold a null even if it has none

    @classmethod
    def of_quantities(cls, options: Regression, variables: Variables) -> "Classification":
        classes, names = variables.classes, quantities(options, variables)
        assert classes
        check_options(options)  # `predict_frame` may have added one
        columns = {"prediction": ("prediction", "label"), "status": ("status", "status")}
        columns |= {name: (name, "f8") for name in _COMMON if name in names}
        each = [n for n in names if n == "prediction" or n not in (*columns, *_FOR_AMOUNTS)]
        for quantity in each:
            stem = "probability" if quantity == "prediction" else quantity
            for target, text in zip(classes.targets, classes.texts, strict=True):
                columns[f"{quantity}_{target}"] = f"{stem}_{text}", "f8"
        for name, count in Counter(name for name, _ in columns.values()).items():
            if count > 1:
                raise InputError(
                    f"Two result columns would be named {name!r}. Rename a label or a feature."
                )
        prefix = options.prefix or ""
        return cls({own: (prefix + name, kind) for own, (name, kind) in columns.items()}, classes)

    @classmethod
    def of_labels(cls, classes: Classes) -> "Classification":
        return cls({"prediction": (classes.column, "label")}, classes)

    @classmethod
    def of_probabilities(cls, classes: Classes) -> "Classification":
        pairs = zip(classes.targets, classes.texts, strict=True)
        return cls({f"prediction_{t}": (f"probability_{text}", "f8") for t, text in pairs}, classes)

    def _each(self, quantity: str) -> list[str]:
        return [f"{quantity}_{target}" for target in self.classes.targets]

    @property
    def needed(self) -> Collection[str]:
        found = {*self._each("prediction")}
        for own in self.columns:
            found.update(self._each(own) if own in ("prediction", "status", *_COMMON) else [own])
        return found

    def _joined(self, result: Result) -> Result:
        """Slopes may take a probability out of range. It is clipped, and all are scaled to 1."""
        shares = np.array([result[name] for name in self._each("prediction")]).clip(0, 1)
        shares /= shares.sum(axis=0)
        found = result | dict(zip(self._each("prediction"), shares, strict=True))
        found["prediction"] = np.where(np.isnan(shares[0]), -1, shares.argmax(axis=0))
        for own in self.columns.keys() & {"status", *_COMMON}:
            found[own] = np.max([result[name] for name in self._each(own)], axis=0)
        for bound, widen in (("lower", np.minimum), ("upper", np.maximum)):
            for own, share in zip(self._each(bound), shares, strict=True):
                if own in self.columns:
                    found[own] = widen(found[own], share)
        return found

    def of(self, result: Result) -> Result:
        found = super().of(self._joined(result))
        if "prediction" in self.columns:
            codes = found[name := self.columns["prediction"][0]]
            found[name] = self.classes.values(self.gaps or bool((codes < 0).any()))[codes]
        return found

    def to_arrow(self, result: Result) -> dict[str, pa.Array]:
        found, labels = self._joined(result), self.classes.labels
        ended = pa.concat_arrays([labels, pa.nulls(1, labels.type)])
        return {
            name: ended.take(arrow_integers(found[own] % len(ended)))
            if kind == "label"
            else _array(found[own], kind)
            for own, (name, kind) in self.columns.items()
        }

    def count_statuses(self, result: Result) -> dict[str, int]:
        return super().count_statuses(self._joined(result))

    def empty(self) -> Result:
        statuses = self._each("status")
        return {own: np.empty(0, np.uint8 if own in statuses else float) for own in self.needed}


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
