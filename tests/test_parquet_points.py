"""A GeoParquet column of points serves as `geo`."""

import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake
from lakes import read

import dasknw
from dasknw.errors import InputError


def geographic(unit="degree", **others):
    axes = [{"direction": direction, "unit": unit} for direction in ("north", "east")]
    return {"type": "GeographicCRS", "name": "Mine", "coordinate_system": {"axis": axes}, **others}


def wkb(x, y):
    return struct.pack("<BIdd", 1, 1, x, y)


def write(path, shapes, others=None, **described):
    geo = {"version": "1.1.0", "primary_column": "at"}
    geo["columns"] = {"at": {"encoding": "WKB", "geometry_types": [], **described}}
    table = pa.table({"at": shapes, **(others or {})})
    pq.write_table(table.replace_schema_metadata({"geo": json.dumps(geo)}), path)
    return path


def test_every_spelling_of_a_point_is_read(tmp_path):
    shapes = [
        wkb(10, 50),
        None,
        struct.pack(">BIdd", 0, 1, 11, 51),
        struct.pack("<BIddd", 1, 1001, 12, 52, 999),
        struct.pack(">BIIddd", 0, 0xA0000001, 4326, 13, 53, 999),
        wkb(np.nan, np.nan),
    ]
    binary = write(
        tmp_path / "a", shapes * 100, crs={"type": "BoundCRS", "source_crs": geographic()}
    )
    np.testing.assert_equal(read(binary, "at.latitude"), [50, None, 51, 52, 53, np.nan] * 100)
    native = write(tmp_path / "b", [{"x": 14.0, "y": 54.0}, None], encoding="point", crs=None)
    write_deltalake(tmp_path / "c", pa.table({"at": [wkb(15, 55)]}))
    paths, north = [binary, native, tmp_path / "c"], [("AT.latitude", ">", 52)]
    assert read(paths, "at.longitude", filters=north) == [13] * 100 + [14, 15]


@pytest.mark.parametrize(
    ("shapes", "described", "message"),
    [
        ([wkb(1, 2)], {"crs": {"type": "ProjectedCRS", "name": "UTM 33N"}}, "CRS 'UTM 33N'"),
        ([wkb(1, 2)], {"crs": geographic({"name": "grad"})}, "in degrees"),
        ([wkb(1, 2)], {"crs": geographic(datum={"prime_meridian": {"longitude": 9}})}, "CRS"),
        ([wkb(1, 2)], {"crs": "EPSG:3857"}, "CRS 'EPSG:3857'"),
        ([struct.pack("<BIIdd", 1, 0x20000001, 3857, 1, 2)], {}, "SRID 3857"),
        ([wkb(1, 2)], {"geometry_types": ["Point Z", "Polygon"]}, "holds Polygon"),
        ([[{"x": 1.0, "y": 2.0}]], {"encoding": "multipoint"}, "holds multipoint"),
        ([wkb(1, 2), struct.pack("<BII", 1, 2, 0)], {}, "holds LineString"),
        ([wkb(1, 2)[:-1]], {}, "not WKB"),
        ([b""], {}, "not WKB"),
        ([1.5], {}, "holds double, and `geo` names it alone"),
    ],
)
def test_other_geometries_and_systems_are_refused(tmp_path, shapes, described, message):
    with pytest.raises(InputError, match=f"Column 'at' in {tmp_path}/a .*{message}"):
        read(write(tmp_path / "a", shapes, **described), "at.latitude")


def test_points_predict_as_their_degrees_do_and_stay_in_the_result(tmp_path):
    lon, lat, y = np.random.default_rng(0).random((3, 50))
    columns = {"lon": lon, "lat": lat, "y": y}
    path = write(tmp_path / "a", list(map(wkb, lon, lat)), columns, crs=geographic())
    job = {"train": path, "query": path, "target": "y", "output": tmp_path / "out"}
    dasknw.score(**job, features=["lat", "lon"], geo=["lat", "lon"], bandwidth="20km")
    expected = dasknw.read(tmp_path / "out")["prediction"].to_numpy()
    for bandwidth in ("20km", ["20km"], {"at": "20km"}):
        record = dasknw.score(**job, features=["at"], geo="at", bandwidth=bandwidth)
        result = pq.read_table(tmp_path / "out" / record["files"][0])
        np.testing.assert_array_equal(result["prediction"], expected)
    assert result.select(["at", *columns]).equals(pq.read_table(path))
    assert result.schema.metadata[b"geo"] == pq.read_schema(path).metadata[b"geo"]
