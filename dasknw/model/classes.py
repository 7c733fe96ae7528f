"""A target of labels, which is fitted as one target of 0 and 1 for each class.

The classes are found before the survey, and noted in the target's field of the schema.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dasknw.errors import InputError
from dasknw.model import columns as convert
from dasknw.model.columns import Column, sort_of
from dasknw.options import Regression

MAX_CLASSES = 1_000
_NOTE = b"dasknw.classes"
_FOR_NUMBERS = "family", "exposure", "quantiles", "robust"


def is_classified(options: Regression, schema: pa.Schema) -> bool:
    """Say whether the target holds labels."""
    return any(
        sort_of(field.type) == "text"
        or pa.types.is_dictionary(field.type)
        or (field.name in options.categorical and field.name not in options.features)
        for field in map(schema.field, options.target)
    )


def check_options(options: Regression) -> None:
    """Refuse those that a target of labels cannot take."""
    if len(options.target) > 1:
        raise InputError(
            f"Labels are classified one column at a time, but there are {len(options.target)} "
            f"targets: {', '.join(map(repr, options.target))}. Classify each one apart."
        )
    for option in _FOR_NUMBERS:
        if getattr(options, option, None):
            raise InputError(
                f"`{option}` needs a target of numbers, but {options.target[0]!r} holds labels. "
                f"Remove {option}, or regress the target: store it as plain numbers in a job, or "
                "use KernelRegressor."
            )


class Distinct(NamedTuple):
    """The labels that some rows hold in a column."""

    column: str
    labels: pa.Array

    @classmethod
    def of(cls, name: str, column: Column) -> "Distinct":
        coded = not isinstance(column, np.ndarray) and pa.types.is_dictionary(column.type)
        found = convert.arrow(column.unique() if coded else column).unique()  # type: ignore[union-attr]
        if pa.types.is_floating(found.type):  # -0 is 0, and infinity is a gap
            found = convert.labels(found, found.type).unique()
        if len(found := found.drop_null()) > MAX_CLASSES:
            raise InputError(
                f"The target {name!r} holds more than {MAX_CLASSES:,} labels, which is the limit "
                "for classes. Merge the rare ones or, if they are amounts, regress them as numbers."
            )
        return cls(name, found)

    def merged(self, other: "Distinct") -> "Distinct":
        return self.of(self.column, pa.concat_arrays([self.labels, other.labels]))

    def noted_in(self, field: pa.Field) -> pa.Field:
        """Return the target's field, with these as its classes."""
        return field.with_metadata({_NOTE: convert.packed(self.labels.sort())})


@dataclass(frozen=True, eq=False)
class Classes:
    """A target's sorted labels. There are none until its rows have been read."""

    column: str
    labels: pa.Array
    texts: tuple[str, ...]  # as the names of result columns spell them
    targets: tuple[str, ...]  # the name of each one's indicator, which no column has

    @classmethod
    def of(cls, schema: pa.Schema, column: str) -> "Classes":
        noted = (schema.field(column).metadata or {}).get(_NOTE)
        labels = convert.arrow(convert.unpacked(noted)) if noted else pa.nulls(0)
        if noted and convert.plain(schema.field(column).type) == pa.uuid():
            labels = labels.cast(pa.uuid())
        texts = tuple(
            label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)
            for label in labels.to_pylist()
        )
        stem = f"{column} = "
        while any(name.startswith(stem) for name in schema.names):
            stem += " "
        return cls(column, labels, texts, tuple(stem + text for text in texts))

    @cached_property
    def keys(self) -> pa.Array:
        """The labels as `columns.labels` gives them."""
        return convert.labels(self.labels, self.labels.type)

    def codes(self, column: Column) -> np.ndarray:
        """Return each row's class: -1 for a label that is none of them, and NaN for a gap."""
        return convert.codes(convert.labels(column, self.labels.type), self.keys)

    def indicators(self, codes: np.ndarray) -> dict[str, np.ndarray]:
        """Return each class's target. A gap in the codes stays one."""
        gaps = 0 * codes
        return {name: (codes == at) + gaps for at, name in enumerate(self.targets)}

    def values(self, gaps: bool = False) -> np.ndarray:
        """Return the labels for NumPy. With `gaps`, a null follows, in a type that can hold it."""
        values = self.labels.to_numpy(zero_copy_only=False).copy()
        if values.dtype == object:  # UUIDs would be bytes
            values[:] = self.labels.to_pylist()
        if not gaps:
            return values
        exact = values.dtype.kind in "iuf" and (abs(values.astype(float)) < 2**53).all()
        return np.append(values, np.nan) if exact else np.array([*values.tolist(), None], object)
