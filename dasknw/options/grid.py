"""The option `grid`, as far as it can be checked without the data's types."""

import datetime as dt
from collections.abc import Sequence
from typing import Any

from dasknw.errors import suggestion
from dasknw.options import values

MAX_NODES = 10_000_000_000
EVERY_LABEL = "*"


class Collection(list):
    """Values that came as an array, a range or the like, so never as [first, last, count]."""


def entries(value: Any) -> dict[str, Any]:
    """Return each column's entry as a plain value or a list of them."""
    found = {}
    for name, entry in values.table(value, "{x = [0, 1, 101], y = 50, store = 'north'}").items():
        kind = list if type(entry) in (list, tuple) else Collection
        found[name] = kind(map(_plain, entry)) if values.is_list(entry) else _plain(entry)
        if found[name] == []:
            raise ValueError(f"The list for {name!r} is empty.")
    return found


def _plain(value: Any) -> Any:
    if (kind := getattr(getattr(value, "dtype", None), "kind", "")) in ("M", "m"):
        import pandas as pd

        return pd.Timestamp(value) if kind == "M" else pd.Timedelta(value)
    if value is None or values.is_list(value) or isinstance(value, dict):
        raise ValueError("Give each column [first, last, count], a count, a value or its labels.")
    return value.item() if kind and not isinstance(value, dt.date) else value


def column_of(key: str, columns: Sequence[str]) -> str:
    """Return the column that a key names. `latitude` will do for that of a column of points."""
    for same in (
        lambda column: column == key,
        lambda column: column.casefold() == key.casefold(),
        lambda column: column.casefold().endswith(f".{key.casefold()}"),
    ):
        if len(found := [*filter(same, columns)]) == 1:
            return found[0]
    raise ValueError(
        f"`grid` names {key!r}, which is not a column that queries need. {suggestion(key, columns)}"
    )
