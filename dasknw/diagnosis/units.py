"""Relates a feature's bandwidth to its raw values."""

import math

from dasknw.model.geometry import EARTH_RADIUS_KM
from dasknw.model.variables import Feature


def raw_unit(feature: Feature) -> float:
    """Return the ticks in a second, the degrees of a great circle in a kilometre, or 1."""
    if feature.kind == "geo":
        return math.degrees(1 / EARTH_RADIUS_KM)
    return feature.ticks_per_second or 1.0
