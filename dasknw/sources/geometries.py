"""The geometries in a table that a job is given: GeoPandas' columns, WKB, or GeoArrow's points."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dasknw.model.columns import arrow
from dasknw.options.points import AXES
from dasknw.sources.arrays import take_columns
from dasknw.sources.parquet.points import check_storage, degrees, extension_of, not_points


def is_geopandas(column: pd.Series) -> bool:
    return column.dtype.name == "geometry"


def coordinates(points: pd.Series, what: str) -> list[np.ndarray]:
    """Return the latitudes and the longitudes. Only GeoPandas can convert from another CRS."""
    what = f"Column {points.name!r} in `{what}`"
    if is_geopandas(points):
        array = points.array
        for shape in {*array.geom_type} - {"Point", None}:
            raise not_points(what, shape)
        array = array.to_crs(4326) if array.crs else array
        return [array.y, array.x]
    if points.isna().all():  # it may have no type
        return [np.full(len(points), np.nan)] * 2
    [stored] = map(arrow, take_columns(points, {str(points.name): 0}).values())
    check_storage(stored.type, what)
    return [degrees(stored, axis, what).to_numpy(zero_copy_only=False) for axis in AXES]


def geoparquet_notes(
    frame: pd.DataFrame, names: Sequence[str], points: Sequence[int], schema: pa.Schema
) -> dict[bytes, str]:
    """Return the metadata that makes a frame GeoParquet, if it has geometries.

    `points` are the columns used as such, and `schema` is that of any Arrow table that it was.
    """
    given = json.loads((schema.metadata or {}).get(b"geo", b"{}"))
    extensions = {field.name: extension_of(field) for field in schema}
    found: dict[str, Any] = {}
    for at, (name, (_, column)) in enumerate(zip(names, frame.items(), strict=True)):
        extension, crs = extensions.get(name, ("", None))
        if is_geopandas(column):
            found[name] = _described("WKB", column.array.crs and column.array.crs.to_json_dict())
        elif described := given.get("columns", {}).get(name):
            found[name] = _still_true(described, names)
        elif at in points or extension in ("geoarrow.wkb", "geoarrow.point"):
            native = extension == "geoarrow.point" or "struct" in column.dtype.name
            found[name] = _described("point" if native else "WKB", crs)
    if not found:
        return {}
    active = getattr(frame, "active_geometry_name", None) or given.get("primary_column")
    primary = active if active in found else next(iter(found))
    return {b"geo": json.dumps({"version": "1.1.0", "primary_column": primary, "columns": found})}


def _described(encoding: str, crs: Any) -> dict[str, Any]:
    """GeoParquet takes a CRS only as PROJJSON, and null means that it is unknown."""
    return {"encoding": encoding, "geometry_types": [], "crs": crs if type(crs) is dict else None}


def _still_true(described: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Drop the bounds, which were the whole table's, and a covering whose column has gone."""
    covering = described.get("covering", {}).get("bbox", {}).values()
    stale = {"bbox"} if all(path[0] in names for path in covering) else {"bbox", "covering"}
    return {key: value for key, value in described.items() if key not in stale}
