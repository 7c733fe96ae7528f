"""A table's columns, and how to find them in a file that was written under an older schema."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa
from pyarrow import types

_FIELD_ID = b"PARQUET:field_id"


@dataclass(frozen=True)
class Column:
    """A column of a table, or a field within one."""

    name: str
    type: pa.DataType
    id: int | None  # its Parquet field id, if files are matched by those
    aliases: tuple[str, ...] | None  # its names in files that are not, if those are known
    children: tuple["Column", ...] = ()  # a struct's fields, a list's element, a map's two sides
    default: Any = None  # its value in files that lack it

    @classmethod
    def of(
        cls, name: str, kind: pa.DataType, children: Sequence["Column"], **identity: Any
    ) -> Self:
        """Make a column whose type, if nested, is built from its children's and has no metadata."""
        if types.is_struct(kind):
            kind = pa.struct([(child.name, child.type) for child in children])
        elif types.is_map(kind):
            kind = pa.map_(*(child.type for child in children))
        elif children:
            kind = pa.list_(children[0].type)
        return cls(name, kind, children=tuple(children), **identity)

    def find(self, stored: Sequence[pa.Field]) -> int | None:
        """Return its position among a file's fields, unless it was added after that file."""
        ids = [int((field.metadata or {}).get(_FIELD_ID, -1)) for field in stored]
        if self.id is not None and max(ids, default=-1) >= 0:
            return ids.index(self.id) if self.id in ids else None
        if self.aliases is None:
            raise ValueError(
                f"a file has no field ids and the table no name mapping, so {self.name!r} cannot "
                "be followed through the changes to its name. Rewrite the table's files."
            )
        for spelt in (str, str.casefold):
            aliases = set(map(spelt, self.aliases))
            for at, field in enumerate(stored):
                if spelt(field.name) in aliases:
                    return at
        return None

    def repeated(self, value: Any, rows: int) -> pa.Array:
        if value is None:
            return pa.nulls(rows, self.type)
        return pa.array([value], self.type).take(pa.repeat(0, rows))

    def projected(self, values: pa.Array) -> pa.Array:
        """Give a file's values the table's type, and their nested fields the table's names."""
        if not self.children or types.is_null(values.type):
            return values.cast(self.type)
        values = getattr(values, "storage", values)
        if types.is_struct(self.type):
            fields = [
                child.repeated(child.default, len(values))
                if (at := child.find(list(values.type))) is None
                else child.projected(values.field(at))
                for child in self.children
            ]
            return pa.StructArray.from_arrays(fields, fields=self.type, mask=values.is_null())
        if types.is_map(self.type):
            values = pa.concat_arrays([values])  # `from_arrays` takes no slices
            build, stored = pa.MapArray.from_arrays, [values.keys, values.items]
        else:
            values = pa.concat_arrays([values.cast(pa.list_(values.type.value_field))])
            build, stored = pa.ListArray.from_arrays, [values.values]
        parts = map(Column.projected, self.children, stored)
        return build(values.offsets, *parts, type=self.type, mask=values.is_null())
