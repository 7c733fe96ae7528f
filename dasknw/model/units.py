"""Bandwidths and periods as users write them: "36h", "7d", "5km"."""

import math
import re

from dasknw.errors import InputError

EARTH_RADIUS_KM = 6371.0088
SECONDS = {
    "d": 86400.0,
    "h": 3600.0,
    "min": 60.0,
    "s": 1.0,
    "ms": 1e-3,
    "us": 1e-6,
    "ns": 1e-9,
    "w": 604800.0,
}
KILOMETRES = {"km": 1.0, "m": 1e-3, "mi": 1.609344}
_SPELLINGS = {"week": "w", "day": "d", "hour": "h", "minute": "min", "second": "s", "sec": "s"}


def _split(text: str) -> tuple[float, str]:
    match = re.fullmatch(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-z]+)\s*", text.lower())
    if not match:
        return math.nan, ""
    return float(match[1]), _SPELLINGS.get(match[2].removesuffix("s"), match[2])


def is_in(units: dict[str, float], text: str) -> bool:
    return _split(text)[1] in units


def parse(text: str, units: dict[str, float], what: str) -> float:
    amount, unit = _split(text)
    if unit not in units:
        raise InputError(f"{what} is {text!r}. Give a number and one of: {', '.join(units)}.")
    return amount * units[unit]


def spell(amount: float, units: dict[str, float]) -> str:
    """Write an amount in the largest unit that it fills."""
    unit = next(
        (unit for unit, size in units.items() if amount >= size), min(units, key=units.__getitem__)
    )
    return f"{amount / units[unit]:.15g}{unit}"
