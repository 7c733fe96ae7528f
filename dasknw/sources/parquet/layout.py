"""Works out, for files of differing shapes, one schema and where each file keeps its columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa

from dasknw.errors import InputError, suggestion
from dasknw.model.columns import plain
from dasknw.sources.parquet.footers import FileSchema
from dasknw.sources.parquet.levels import enum_levels
from dasknw.sources.parquet.logical_types import LogicalTypes
from dasknw.sources.parquet.meanings import Meaning, period_length
from dasknw.sources.parquet.pandas_metadata import with_pandas_metadata
from dasknw.sources.parquet.schemas import Spelling, common_type, is_text, without_views
from dasknw.storage.snapshots.columns import Column


class Slot(NamedTuple):
    """Where one file keeps a column of the table."""

    field: pa.Field  # as the table has it
    name: str  # as the file or its folder spells it, if either has it
    stored: bool  # in the file itself, rather than in a folder's name
    meaning: Meaning
    column: Column | None = None  # as a Delta or Iceberg table has it


@dataclass(eq=False)
class Variant:
    """Files that have the same columns and partition keys."""

    origin: str  # the first of them, or their table
    shape: FileSchema
    inner_keys: tuple[str, ...]  # partition keys below the folder that the job names
    outer_keys: tuple[str, ...]  # those above it, which count only if the job asks for them

    @cached_property
    def stored(self) -> dict[str, pa.Field]:
        return {field.name: field for field in self.shape.fields}

    @property
    def names(self) -> tuple[str, ...]:
        """Later names win: what a file stores outranks what its folders say."""
        return *self.outer_keys, *self.inner_keys, *self.stored

    def meaning(self, name: str) -> Meaning:
        return self.shape.meanings.get(name, Meaning())

    def encoding(self, field: pa.Field) -> tuple:
        """Return all that decides what a column's stored values mean, apart from their type."""
        meaning, types = self.meaning(field.name), self.shape.logical_types.get(field.name)
        return meaning.form, meaning.detail, enum_levels(field), types


class TableLayout:
    def __init__(
        self, variants: Sequence[Variant], partition_type: Callable[[str], pa.DataType]
    ) -> None:
        self._variants = variants
        self._partition_type = partition_type
        self.key = Spelling(variant.stored for variant in variants).key
        self._names = {each: {self.key(name): name for name in each.names} for each in variants}

    def require(self, column: str, variant: Variant) -> None:
        if self.key(column) not in self._names[variant]:
            hint = suggestion(column, self._names[variant].values())
            if holders := [each.origin for each, _ in self._holders(column)]:
                hint = f"{holders[0]} has it. Add it, or leave the file out."
            raise InputError(f"Column {column!r} is missing from {variant.origin}. {hint}")

    def slot(self, field: pa.Field, variant: Variant, decoded: bool = True) -> Slot:
        name = self._names[variant].get(self.key(field.name), field.name)
        if found := variant.shape.projection.get(name):
            return Slot(field, found.name or name, bool(found.name), found.meaning, found.column)
        meaning = variant.meaning(name)
        meaning = meaning if decoded else meaning._replace(form="")
        return Slot(field, name, name in variant.stored, meaning)

    def used_field(self, column: str) -> pa.Field:
        """Return a field whose type says what the column means."""
        kind, metadata = without_views(self._field(column, {}, decoded=True).type), {}
        meanings = [variant.meaning(name) for variant, name in self._holders(column)]
        for meaning in meanings:
            if meaning.form == "extension":
                raise InputError(
                    f"The column {column!r} holds {meaning.detail}. Use numbers, times or labels."
                )
        if periods := {meaning.detail for meaning in meanings if meaning.form == "period"}:
            metadata["period"] = max(periods, key=period_length)
        if len({getattr(field.type, "tz", None) for _, field in self._filled(column)} - {None}) > 1:
            metadata["zones"] = "mixed"
        # The order of two levels changes nothing, and files keep none for booleans.
        ordered = any(meaning.ordered for meaning in meanings) and kind != pa.bool_()
        # Text is labels in any case.
        if ordered or (any(meaning.categorical for meaning in meanings) and not is_text(kind)):
            kind = _categories(kind, ordered)
        return pa.field(column, kind, metadata=metadata or None)

    def whole_schema(self, write_range: bool) -> pa.Schema:
        """Return every column under its first spelling, with pandas' index and dtypes."""
        layouts = [(each.shape.pandas, each) for each in self._variants if each.shape.pandas]
        ranges = {p.range_column: v.origin for p, v in layouts if p.range_column and write_range}
        names: dict[str, str] = {}
        for variant in self._variants:
            for name in (*variant.stored, *variant.inner_keys):
                if not (found := variant.shape.projection.get(name)) or found.column:
                    names.setdefault(self.key(name), name)
        fields = [
            self._copied_field(name, {pa.int64(): ranges[name]} if name in ranges else {})
            for name in dict.fromkeys([*names.values(), *ranges])
        ]
        return with_pandas_metadata(pa.schema(fields), ((p, v.stored) for p, v in layouts))

    def logical_types(self, columns: Sequence[str]) -> dict[str, LogicalTypes]:
        """Return the Parquet types that Arrow lacks, from the first file that has any."""
        found: dict[str, LogicalTypes] = {}
        for column in columns:
            for variant, name in self._holders(column):
                if types := variant.shape.logical_types.get(name):
                    found.setdefault(column, types)
        return found

    def _holders(self, column: str) -> Iterator[tuple[Variant, str]]:
        """Yield the variants that have the column, with their spelling of it."""
        for variant in self._variants:
            if (name := self._names[variant].get(self.key(column))) is not None:
                yield variant, name

    def _filled(self, column: str) -> list[tuple[Variant, pa.Field]]:
        return [
            (variant, variant.stored[name])
            for variant, name in self._holders(column)
            if name in variant.stored and name not in variant.shape.void
        ]

    def _copied_field(self, column: str, also: Mapping[pa.DataType, str]) -> pa.Field:
        """Return a field for the values as they are stored, which must mean one thing."""
        field, filled = self._field(column, also, decoded=False), self._filled(column)
        meanings = [variant.meaning(stored.name) for variant, stored in filled]
        ways = [variant.encoding(stored) for variant, stored in filled]
        for (variant, _), way in zip(filled, ways, strict=True):
            if way != ways[0]:
                raise InputError(
                    f"Column {column!r} is stored one way in {filled[0][0].origin} and another in "
                    f"{variant.origin}: they differ in type, frequency, levels or calendar, and "
                    "the result can keep only one. Rewrite the files alike, or score them apart."
                )
        # Polars' metadata fixes the width of its codes.
        if meanings and all(meaning.categorical for meaning in meanings) and not field.metadata:
            field = field.with_type(_categories(field.type, all(m.ordered for m in meanings)))
        return field

    def _field(self, column: str, also: Mapping[pa.DataType, str], decoded: bool) -> pa.Field:
        """Return a field that holds the column's values from every file, and `also` these."""
        filled = dict(also)
        void: dict[pa.DataType, str] = {}
        folders: dict[pa.DataType, str] = {}
        fields, holders = [field for _, field in self._filled(column)], list(self._holders(column))
        nullable = len(holders) < len(self._variants)
        for variant, name in holders:
            if name in variant.stored:
                _refuse_repeats(name, variant)
                fields.append(field := variant.stored[name])
                types = void if name in variant.shape.void else filled
                kind = variant.meaning(name).type_of(field.type) if decoded else field.type
                types.setdefault(kind, variant.origin)
                nullable |= field.nullable
            else:
                nullable = True
                folders.setdefault(self._partition_type(name), variant.origin)
        void.pop(pa.null(), None)
        origins = filled or folders
        kind = common_type(column, origins) if origins else next(iter(void), pa.null())
        metadata = fields[0].metadata if fields else None
        return pa.field(column, kind, nullable or pa.types.is_null(kind), metadata)


def _categories(kind: pa.DataType, ordered: bool) -> pa.DataType:
    """Files that each have few categories may have too many for narrow codes together."""
    return kind if pa.types.is_null(kind) else pa.dictionary(pa.int32(), plain(kind), ordered)


def _refuse_repeats(name: str, variant: Variant) -> None:
    fields = variant.shape.fields
    if len(variant.stored) < len(fields) and sum(field.name == name for field in fields) > 1:
        raise InputError(f"{variant.origin} has several columns named {name!r}. Rename one.")
