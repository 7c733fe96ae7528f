"""Lets `geo` name one column of points, which the rest of a job sees as two columns of degrees."""

from collections.abc import Mapping
from typing import Any

from dasknw.options import values

AXES = ("latitude", "longitude")


def axis_column(geometry: str, axis: str) -> str:
    return f"{geometry}.{axis}"


def with_axes(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Put the latitude and longitude of a lone `geo` column wherever the options name it."""
    geo = options.get("geo")
    geo = geo[0] if isinstance(geo, list | tuple) and len(geo) == 1 else geo
    features = values.listed(options.get("features")) if isinstance(geo, str) else []
    named = [name for name in features if str(name).lower() == str(geo).lower()]
    if len(named) != 1:
        return options
    point, bandwidth = named[0], options.get("bandwidth")
    axes = [axis_column(point, axis) for axis in AXES]
    spelt = {"geo": axes, "features": [n for f in features for n in (axes if f == point else [f])]}
    if isinstance(bandwidth, list | tuple) and len(bandwidth) == len(features):
        bandwidth = dict(zip(features, bandwidth, strict=True))
    if isinstance(bandwidth, Mapping):
        keys = ("geo" if str(name).lower() == str(point).lower() else name for name in bandwidth)
        return {**options, **spelt, "bandwidth": dict(zip(keys, bandwidth.values(), strict=True))}
    return {**options, **spelt}
