"""Works out, for files of differing shapes, one schema and where each file keeps its columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa

from dasknw.errors import InputError, suggestion
from dasknw.sources.footers import Shape
from dasknw.sources.pandas_metadata import with_pandas_metadata
from dasknw.sources.schemas import Spelling, common_type, without_views


class Slot(NamedTuple):
    """Where one file keeps a column of the table."""

    field: pa.Field  # as the table has it
    name: str | None  # as the file or its folder spells it; None if the file lacks it
    stored: bool  # in the file itself, rather than in a folder's name


@dataclass(eq=False)
class Variant:
    """Files that have the same columns and partition keys."""

    origin: str  # the first of them
    shape: Shape
    inner_keys: tuple[str, ...]  # partition keys below the folder that the job names
    outer_keys: tuple[str, ...]  # those above it, which count only if the job asks for them

    @cached_property
    def stored(self) -> dict[str, pa.Field]:
        return {field.name: field for field in self.shape.fields}


class Layout:
    def __init__(
        self, variants: Sequence[Variant], partition_type: Callable[[str], pa.DataType]
    ) -> None:
        self._variants = variants
        self._partition_type = partition_type
        self._key = Spelling(variant.stored for variant in variants).key
        # What a file stores outranks what its folders say.
        self._names = {
            variant: {
                self._key(name): name
                for name in (*variant.outer_keys, *variant.inner_keys, *variant.stored)
            }
            for variant in variants
        }

    def require(self, column: str, variant: Variant) -> None:
        if self._key(column) not in self._names[variant]:
            known = self._names[variant].values()
            holders = [each for each in self._variants if self._key(column) in self._names[each]]
            hint = (
                f"{holders[0].origin} has it. Add it, or leave the file out."
                if holders
                else suggestion(column, known)
            )
            raise InputError(f"Column {column!r} is missing from {variant.origin}. {hint}")

    def slot(self, field: pa.Field, variant: Variant) -> Slot:
        name = self._names[variant].get(self._key(field.name))
        return Slot(field, name, name in variant.stored)

    def used_field(self, column: str) -> pa.Field:
        return pa.field(column, without_views(self._field(column, {}).type))

    def whole_schema(self, write_range: bool) -> pa.Schema:
        """Return every column under its first spelling, with pandas' index and dtypes."""
        layouts = [(each.shape.pandas, each) for each in self._variants if each.shape.pandas]
        ranges = {
            layout.range_column: variant.origin
            for layout, variant in layouts
            if layout.range_column and write_range
        }
        names: dict[str, str] = {}
        for variant in self._variants:
            for name in (*variant.stored, *variant.inner_keys):
                names.setdefault(self._key(name), name)
        fields = [
            self._field(name, {pa.int64(): ranges[name]} if name in ranges else {})
            for name in dict.fromkeys([*names.values(), *ranges])
        ]
        stored_types = (
            (layout, {name: field.type for name, field in variant.stored.items()})
            for layout, variant in layouts
        )
        return with_pandas_metadata(pa.schema(fields), stored_types)

    def _field(self, column: str, also: Mapping[pa.DataType, str]) -> pa.Field:
        """Return a field that holds the column's values from every file, and `also` these."""
        filled = dict(also)
        void: dict[pa.DataType, str] = {}
        folders: dict[pa.DataType, str] = {}
        metadata, nullable = None, False
        for variant in self._variants:
            name = self._names[variant].get(self._key(column))
            if name in variant.stored:
                _refuse_repeats(name, variant)
                field = variant.stored[name]
                types = void if name in variant.shape.void else filled
                types.setdefault(field.type, variant.origin)
                metadata = metadata or field.metadata
                nullable |= field.nullable
            else:
                nullable = True
                if name is not None:
                    folders.setdefault(self._partition_type(name), variant.origin)
        void.pop(pa.null(), None)
        origins = filled or folders
        kind = common_type(column, origins) if origins else next(iter(void), pa.null())
        return pa.field(column, kind, nullable or pa.types.is_null(kind), metadata)


def _refuse_repeats(name: str, variant: Variant) -> None:
    fields = variant.shape.fields
    if len(variant.stored) < len(fields) and sum(field.name == name for field in fields) > 1:
        raise InputError(f"{variant.origin} has several columns named {name!r}. Rename one.")
