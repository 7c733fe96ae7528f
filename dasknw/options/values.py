"""Each kind of option value: what users may write, and the one form that the code sees.

A function here raises `ValueError` with the remedy; `Options` adds the option's name and value.
"""

import datetime as dt
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from dasknw.errors import suggestion
from dasknw.options.durations import seconds

Width = float | str  # a number, "auto", or an amount with a unit such as "36h"
LEAST_MEMORY = 500_000_000  # a worker's libraries alone take over half of this


def is_list(value: Any) -> bool:
    is_scalar_array = getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not (
        isinstance(value, str | bytes | Mapping) or is_scalar_array
    )


def listed(value: Any) -> list[Any]:
    """Let one item stand for a list of one, and None for an empty list."""
    if value is None:
        return []
    return list(value) if is_list(value) else [value]


def optional(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if value is None else parse(value)


def name(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("Give each column's name as text.")
    return str(value)


def distinct(items: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(items)) < len(items):
        raise ValueError(f"{Counter(items).most_common(1)[0][0]!r} is repeated. List it once.")
    return items


def names(value: Any, most: float = math.inf) -> tuple[str, ...]:
    items = listed(value)
    if len(items) > most:
        raise ValueError(f"It lists {len(items):,} columns. The limit is {most:,}.")
    return distinct(tuple(map(name, items)))


def path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise ValueError("Give a path or a URL.")
    return os.fspath(value)


@dataclass(frozen=True, eq=False, repr=False)
class InMemory:
    """A table that stands in place of paths. Records and messages show only its class."""

    data: Any

    def __repr__(self) -> str:
        kind = type(self.data)
        return f"<{kind.__module__.partition('.')[0]} {kind.__name__}>"


def _is_table(value: Any) -> bool:
    named = isinstance(value, Mapping) or hasattr(type(value), "columns")
    structured = getattr(getattr(value, "dtype", None), "names", None)
    return bool(named or structured or getattr(value, "ndim", 0) > 1)


def _is_row(value: Any) -> bool:
    if isinstance(value, Mapping):
        return not any(map(is_list, value.values()))
    return isinstance(value, list | tuple)


def paths_or_table(value: Any) -> tuple[str, ...] | InMemory:
    if isinstance(value, InMemory):
        return value
    if _is_table(value):
        return InMemory(value)
    items = listed(value)
    if items and _is_row(items[0]):
        return InMemory(items)
    if any(map(_is_table, items)):
        raise ValueError("Give paths, or one table by itself. Join several tables first.")
    if not all(isinstance(item, str | os.PathLike) for item in items):
        raise ValueError("Give a path or a URL or, in Python, a table such as a DataFrame.")
    return tuple(map(path, items))


def choice(value: Any, known: Iterable[str]) -> str:
    word = str(value).strip().lower()
    if word not in known:
        raise ValueError(suggestion(word, known))
    return word


def number(value: Any, allowed: Callable[[float], bool], expected: str) -> float:
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if math.isnan(result) or not allowed(result):
        raise ValueError(f"Give {expected}.")
    return result


def integer(value: Any, least: int, most: int) -> int:
    expected = f"a whole number from {least} to {most:,}"
    return int(number(value, lambda n: least <= n <= most and n.is_integer(), expected))


def width(value: Any, allowed: Callable[[float], bool], expected: str) -> Width:
    """Return a number, or text whose unit can be judged only beside the column's type."""
    if getattr(getattr(value, "dtype", None), "kind", "") == "m":  # NumPy's timedelta
        import numpy as np

        if np.datetime_data(value.dtype)[0] in ("Y", "M", "generic"):
            raise ValueError("Give a fixed length of time, in weeks or a smaller unit.")
        return f"{number(value / np.timedelta64(1, 's'), allowed, expected):.15g}s"
    if isinstance(value, dt.timedelta):  # `total_seconds` would drop pandas' nanoseconds
        return f"{number(value / dt.timedelta(seconds=1), allowed, expected):.15g}s"
    if isinstance(value, str):
        try:
            value = float(value)
        except ValueError:
            word = value.strip()
            return word.lower() if word.lower() in ("auto", "drop") else word
    return number(value, allowed, expected)


def period(value: Any) -> Width:
    expected = "each period as a positive number, or a time such as '1d'"
    return width(value, lambda length: 0 < length < math.inf, expected)


def table(value: Any, example: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise ValueError(f"Give a table, such as {example}.")
    return {name(key): item for key, item in (value or {}).items()}


def levels(value: Any) -> dict[str, tuple[str, ...]]:
    if not isinstance(value, Mapping):
        return dict.fromkeys(names(value), ())
    return {name(key): distinct(tuple(map(str, listed(item)))) for key, item in value.items()}


def validation(value: Any) -> str:
    method, _, column = str(value).partition(":")
    if method.strip().lower() != "group":
        return choice(value, ("loo", "aicc", "forward", "group:<column>"))
    if not column.strip():
        raise ValueError("Name the column, as in 'group:patient'.")
    return f"group:{column.strip()}"


def day(value: Any) -> dt.date:
    if isinstance(value, dt.datetime):
        return value.date()
    try:
        return dt.date.fromisoformat(str(value).strip())
    except ValueError:
        raise ValueError("Give a date such as 2013-12-31.") from None


def age(value: Any) -> str:
    expected = "a time with its unit, such as '36h' or '2d'"
    text = str(width(value, lambda _: True, expected))
    number(seconds(text), lambda length: 0 < length < 1e10, expected)
    return text


def size(value: Any) -> str:
    from dask.utils import parse_bytes

    expected = "a size of at least 500MB, such as '4GiB'"
    try:
        number(parse_bytes(value), lambda count: count >= LEAST_MEMORY, expected)
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"Give {expected}.") from None
    return str(value)


def cron_line(value: Any) -> str:
    from cronsim import CronSim, CronSimError

    try:
        CronSim(str(value), dt.datetime.now())
    except CronSimError as error:
        raise ValueError(f"{error}. Give a cron line, such as '30 4 * * *' for 04:30.") from None
    return str(value)


def zone(value: Any) -> str:
    from zoneinfo import ZoneInfo, available_timezones

    try:
        return ZoneInfo(str(value)).key
    except (KeyError, ValueError, OSError):
        raise ValueError(suggestion(str(value), sorted(available_timezones()))) from None
