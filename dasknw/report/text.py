"""Values as a reader wants to see them."""

import datetime as dt
from typing import Any

import pyarrow as pa

from dasknw.diagnosis.digits import rounded


def shown(value: Any) -> str:
    """Write a value on one line, with whatever cannot be printed spelt out."""
    if isinstance(value, pa.Scalar):
        # From the data, an integer is a label, such as a year, and takes no separator.
        return str(value) if pa.types.is_integer(value.type) else shown(value.as_py())
    if value is None:
        return "none"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return rounded(value)
    if isinstance(value, dt.datetime):
        return f"{value:%Y-%m-%d %H:%M %Z}".strip()
    if isinstance(value, dict):
        return ", ".join(f"{shown(key)} = {shown(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(f"[{shown(v)}]" if isinstance(v, list) else shown(v) for v in value)
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def label(value: Any, room: int = 44) -> str:
    """Like `shown`, but short enough for an axis."""
    text = shown(value)
    return text if len(text) <= room else text[: room - 1] + "…"


def few(items: list | dict, most: int = 6) -> str:
    """Like `shown`, but counts the items past the first few."""
    first = dict(list(items.items())[:most]) if isinstance(items, dict) else items[:most]
    return shown(first) + f" and {len(items) - most} more" * (len(items) > most)


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"
