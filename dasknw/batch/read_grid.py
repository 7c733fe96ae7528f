"""Reads the result of a `grid` job as an xarray Dataset, described by the CF conventions."""

import math
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from dasknw.batch.read import PartReader, from_one_result
from dasknw.batch.record import Record
from dasknw.errors import InputError
from dasknw.executors.memory import memory_limit
from dasknw.model.columns import arrow, sort_of
from dasknw.model.features import northness
from dasknw.options.grid import column_of
from dasknw.storage.requests import StorageOptions

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

_CRS = "spatial_ref"  # the coordinate in which rioxarray looks for it
_WGS84 = (
    'GEOGCS["WGS 84",DATUM["WGS_1984",SPHEROID["WGS 84",6378137,298.257223563]],'
    'PRIMEM["Greenwich",0],UNIT["degree",0.0174532925199433],'
    'AXIS["Latitude",NORTH],AXIS["Longitude",EAST],AUTHORITY["EPSG","4326"]]'
)
_DEGREES = (
    {"standard_name": "latitude", "units": "degrees_north"},
    {"standard_name": "longitude", "units": "degrees_east"},
)


def read_grid(
    output: "str | os.PathLike[str] | pd.DataFrame",
    columns: Sequence[str] | None = None,
    *,
    storage_options: StorageOptions = None,
) -> "xr.Dataset":
    """Return the result of a `grid` job, with one dimension for each column that varies.

    `output` is its folder, or the frame that `score` returned. `columns` picks result columns.
    Those of text, such as `status`, are coordinates, so that the Dataset can be a GeoTIFF.
    """
    try:
        import xarray  # noqa: F401
    except ImportError:
        message = "`read_grid` needs xarray. Install it with:\npip install 'dasknw[maps]'"
        raise InputError(message) from None

    def whole(record: Record, read_part: PartReader) -> "xr.Dataset":
        names = None if columns is None else list(dict.fromkeys([*_shape(record), *columns]))
        return _dataset(record, (read_part(name, names) for name in record["files"]))

    if isinstance(output, str | os.PathLike):
        return from_one_result(os.fspath(output), storage_options, whole)
    record = output.attrs.get("run", {})
    output = output.sort_index()
    names = output.columns if columns is None else dict.fromkeys([*_shape(record), *columns])
    return _dataset(record, [pa.table({name: output[name] for name in names})])


def _shape(record: Record) -> dict[str, int]:
    if "grid" not in record:
        raise InputError("That is not the result of a job with `grid`. Use `dasknw.read`.")
    return record["grid"]


def _dataset(record: Record, parts: Iterable[pa.Table]) -> "xr.Dataset":
    import xarray as xr

    shape = _shape(record)
    axes, values = _gathered(shape, parts)
    sizes = {name: count for name, count in shape.items() if count > 1}
    coordinates = {name: each if name in sizes else each[0] for name, each in axes.items()}
    variables = {name: ([*sizes], each.reshape([*sizes.values()])) for name, each in values.items()}
    found = xr.Dataset(variables, coordinates)
    found = found.set_coords([name for name, each in values.items() if each.dtype == object])
    for variable in found.data_vars.values():
        if variable.dtype.kind == "f":
            variable.encoding["_FillValue"] = np.nan
    return _placed(found, record["options"], [*shape])


def _gathered(
    shape: dict[str, int], parts: Iterable[pa.Table]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return each axis's values, and the result columns. It holds one part at a time."""
    counts, nodes = [*shape.values()], math.prod(shape.values())
    firsts = {n: np.arange(shape[n]) * math.prod(counts[at + 1 :]) for at, n in enumerate(shape)}
    axes: dict[str, list[np.ndarray]] = {name: [] for name in shape}
    values, end = dict[str, np.ndarray](), 0
    for part in parts:
        if 8 * nodes * (part.num_columns - len(shape)) > memory_limit():
            raise InputError(
                f"The grid's {nodes:,} nodes would not fit in memory. Choose fewer `columns`, "
                "or read its Parquet files with Dask."
            )
        start, end = end, end + len(part)
        for name, column in zip(part.column_names, part.columns, strict=True):
            if name in shape:
                at = firsts[name][slice(*firsts[name].searchsorted([start, end]))]
                axes[name].append(_array(column.take(at - start)))
            elif end <= nodes:
                own = _array(column)
                whole = values[name] if name in values else np.empty(nodes, own.dtype)
                # A label's first gap turns integers into floats.
                values[name] = whole.astype(np.result_type(whole, own), copy=False)
                values[name][start:end] = own
    if end != nodes:
        raise InputError(f"The grid has {nodes:,} nodes, but {end:,} rows were given. Give all.")
    return {name: np.concatenate(each) for name, each in axes.items()}, values


def _array(column: pa.ChunkedArray) -> np.ndarray:
    """Zoned times become UTC, and a time of day the time since midnight. Labels share objects."""
    array = arrow(column)
    if pa.types.is_time(array.type):
        array = array.cast(pa.time64("ns")).view(pa.duration("ns"))
    if sort_of(array.type) != "text":
        return array.to_numpy(zero_copy_only=False)
    coded = array.dictionary_encode(null_encoding="encode")
    return coded.dictionary.to_numpy(zero_copy_only=False)[coded.indices.to_numpy()]


def _placed(found: "xr.Dataset", options: dict[str, Any], names: list[str]) -> "xr.Dataset":
    """Mark a map's axes and put them last, north first, as raster tools expect."""
    if options["geo"]:
        columns = [*options["features"], *options["regressors"], *options["by"]]
        columns += [*options["half_life"], *filter(None, [options["past_only"]])]
        keys = {column_of(name, list(dict.fromkeys(columns))): name for name in names}
        plane = [keys[column] for column in options["geo"] if column in keys]
    else:
        plane = [name for side in (1, -1) for name in names if northness(name) == side]
    if len(plane) != 2 or northness(plane[0]) * northness(plane[1]) > 0:
        return found
    for name, axis, degrees in zip(plane, "YX", _DEGREES, strict=True):
        found[name].attrs = {"axis": axis} | (degrees if options["geo"] else {})
    if options["geo"]:
        crs = {"crs_wkt": _WGS84, "grid_mapping_name": "latitude_longitude"}
        found.coords[_CRS] = (), 0, crs
        for variable in found.data_vars.values():
            variable.encoding["grid_mapping"] = _CRS
    return found.transpose(..., *(name for name in plane if name in found.dims))
