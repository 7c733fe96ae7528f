"""GeoParquet points, read as latitudes and longitudes."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from dasknw.errors import InputError

_IN_DEGREES = (0, 4326, 4269, 4258, 4979)  # SRIDs: none, WGS 84, NAD83, ETRS89, WGS 84 in 3D
_KINDS = "Point LineString Polygon MultiPoint MultiLineString MultiPolygon GeometryCollection"
_HAS_SRID = 1 << 29  # in PostGIS's extended WKB


def check_points(parquet: pq.ParquetFile, name: str, origin: str) -> None:
    """Refuse a column that its file does not describe as points in longitude and latitude."""
    field, what = parquet.schema_arrow.field(name), f"Column {name!r} in {origin}"
    typed = (c.logical_type for c in parquet.schema if c.path == name)
    crs = next((json.loads(each.to_json()).get("crs") for each in typed), None)
    check_described(field, parquet.metadata.metadata or {}, what, crs)


def check_described(
    field: pa.Field, notes: Mapping[bytes, bytes], what: str, crs: Any = None
) -> None:
    """The CRS is in GeoParquet's `notes`, or else in Parquet's own type, or else in GeoArrow's."""
    described = json.loads(notes.get(b"geo", b"{}")).get("columns", {}).get(field.name, {})
    for shape in (described.get("encoding", "WKB"), *described.get("geometry_types", ())):
        if not re.fullmatch("(?i)wkb|point( Z?M?)?", shape):
            raise not_points(what, shape)
    check_storage(getattr(field.type, "storage_type", field.type), what)
    crs = described.get("crs") if described else crs or extension_of(field)[1]
    if isinstance(crs, str) and crs.startswith(("{", "projjson:")):
        crs = json.loads(notes.get(crs.removeprefix("projjson:").encode(), crs))
    if crs and not _in_degrees(crs):
        raise _not_degrees(what, crs.get("name") if isinstance(crs, dict) else crs[:60])


def check_storage(kind: pa.DataType, what: str) -> None:
    native = types.is_struct(kind) and {"x", "y"} <= {each.name for each in kind}
    if not (native or "binary" in str(kind).partition("<")[0]):
        raise InputError(
            f"{what} holds {kind}, and `geo` names it alone. "
            "Name a GeoParquet column of points, or two features: the latitude, then the longitude."
        )


def extension_of(field: pa.Field) -> tuple[str, Any]:
    """Return the name of a field's GeoArrow type, if it has one, and its CRS."""
    notes = field.metadata or {}
    name = notes.get(b"ARROW:extension:name", b"").decode()
    details = notes.get(b"ARROW:extension:metadata")
    if isinstance(field.type, pa.ExtensionType):
        name, details = field.type.extension_name, field.type.__arrow_ext_serialize__()
    if not name.startswith("geoarrow."):
        return "", None
    return name, json.loads(details or "{}").get("crs")


def degrees(points: pa.Array, axis: str, what: str) -> pa.Array:
    """Return each point's latitude or longitude. Whatever the CRS, x is the longitude."""
    north = axis == "latitude"
    if types.is_struct(points.type):
        return points.flatten()[points.type.get_field_index("xy"[north])].cast(pa.float64())
    known = points.is_valid().to_numpy(False)
    found = np.zeros(len(points))
    if known.any():
        found[known] = _from_wkb(points.drop_null().cast(pa.large_binary()), north, what)
    return pa.array(found, mask=None if known.all() else ~known)


def _from_wkb(points: pa.Array, north: bool, what: str) -> np.ndarray:
    """A point in well-known binary is a byte order, a type, perhaps an SRID, and then x and y."""
    _, offsets, buffer = points.buffers()
    edges = np.frombuffer(offsets, np.int64, len(points) + 1, 8 * points.offset)
    starts, data = edges[:-1], np.concatenate([np.frombuffer(buffer, "u1"), np.zeros(9, "u1")])
    little = data[starts] == 1

    def numbers(kind: str, at: np.ndarray) -> np.ndarray:
        count = len(data) - np.dtype(kind).itemsize + 1
        words = np.ndarray(count, f"<{kind}", data, strides=(1,))[at]  # one from every byte on
        return words if little.all() else np.where(little, words, words.byteswap())

    codes = numbers("u4", starts + 1)
    shapes, tagged = (codes & 0xFFFF) % 1000, (codes & _HAS_SRID) > 0
    x = starts + 5 + 4 * tagged
    if (wrong := (shapes != 1) | (data[starts] > 1) | (x + 16 > edges[1:])).any():
        others = dict(enumerate(_KINDS.split()[1:], 2))
        raise not_points(what, others.get(int(shapes[wrong][0]), "bytes that are not WKB"))
    if tagged.any():
        for srid in np.setdiff1d(numbers("u4", starts + 5)[tagged], _IN_DEGREES):
            raise _not_degrees(what, f"SRID {srid}")
    return numbers("f8", x + 8 * north)


def _in_degrees(crs: Any) -> bool:
    """Say whether a CRS, as a code, WKT or PROJJSON, counts degrees from Greenwich."""
    if isinstance(crs, str):
        code = re.fullmatch(r"(?i)(?:OGC:CRS84h?|(?:EPSG|srid):(\d+))", crs)
        wkt = re.match(r'(?is)GEOGCR?S\[(?!.*(grad|BASEGEOGCRS)).*PRIMEM\["Greenwich"', crs)
        return int(code[1] or 0) in _IN_DEGREES if code else bool(wkt)
    if inner := crs.get("source_crs") or next(iter(crs.get("components", ())), None):
        return _in_degrees(inner)
    if "type" not in crs:
        return _in_degrees(":".join(str(crs.get("id", {}).get(k)) for k in ("authority", "code")))
    axes = crs.get("coordinate_system", {}).get("axis", ())[:2]
    units = {u["name"] if isinstance(u := each.get("unit"), dict) else u for each in axes}
    meridian = crs.get("datum", {}).get("prime_meridian", {}).get("longitude")
    in_degrees = all(str(unit).lower().startswith("degree") for unit in units)
    return crs["type"] == "GeographicCRS" and in_degrees and not meridian


def not_points(what: str, shape: str) -> InputError:
    return InputError(
        f"{what} holds {shape}, and `geo` needs points. Store a point for each row, "
        "for example with GeoPandas' `representative_point()`."
    )


def _not_degrees(what: str, crs: object) -> InputError:
    return InputError(
        f"{what} has the CRS {crs!r}, and `geo` needs longitude and latitude in degrees. "
        "Convert it, for example with GeoPandas' `to_crs(4326)`."
    )
