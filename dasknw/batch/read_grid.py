"""Reads the result of a `grid` job as an xarray Dataset, described by the CF conventions."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from dasknw.batch.read import PartReader, from_one_result
from dasknw.batch.record import Record
from dasknw.errors import InputError, suggestion
from dasknw.executors.memory import memory_limit
from dasknw.model.columns import arrow, sort_of
from dasknw.model.features import northness
from dasknw.options.grid import column_of
from dasknw.options.values import listed
from dasknw.storage.requests import StorageOptions

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

Arrays = dict[str, Any]  # by column: NumPy's or Dask's

_CHUNK_NODES = 1 << 22  # of a lazy array, at most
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
    columns: str | Sequence[str] | None = None,
    *,
    north_up: bool = False,
    lazy: bool = False,
    storage_options: StorageOptions = None,
) -> "xr.Dataset":
    """Return the result of a `grid` job, with one dimension for each column that varies.

    `output` is its folder, or the frame that `score` returned. `columns` picks result columns.
    Those of text, such as `status`, are coordinates, so that the Dataset can be a GeoTIFF.

    With `north_up`, a map runs from north to south and from west to east, as an image does,
    whatever the grid's order. If `lazy`, results are Dask arrays that read the files when used.
    """
    try:
        import xarray  # noqa: F401
    except ImportError:
        message = "`read_grid` needs xarray. Install it with:\npip install 'dasknw[maps]'"
        raise InputError(message) from None
    import pandas as pd

    wanted = None if columns is None else listed(columns)
    if isinstance(output, pd.DataFrame):
        record, axes, values = _from_frame(output, wanted)
    elif isinstance(output, str | os.PathLike):
        read = partial(_lazily if lazy else _from_files, wanted)
        record, axes, values = from_one_result(os.fspath(output), storage_options, read)
    else:
        raise InputError("Give `read_grid` a job's `output`, or the frame that `score` returned.")
    return _placed(_dataset(axes, values), record["options"], [*axes], north_up)


def _shape(record: Record) -> dict[str, int]:
    if "grid" not in record:
        raise InputError("That is not the result of a job with `grid`. Use `dasknw.read`.")
    return record["grid"]


def _with_axes(record: Record, wanted: list[str] | None) -> list[str] | None:
    return None if wanted is None else [*dict.fromkeys([*_shape(record), *wanted])]


def _from_frame(frame: "pd.DataFrame", wanted: list[str] | None) -> tuple[Record, Arrays, Arrays]:
    shape = _shape(record := frame.attrs.get("run", {}))
    names = _with_axes(record, [*frame] if wanted is None else wanted) or []
    for name in set(names).difference(frame):
        raise InputError(f"The frame has no column {name!r}. {suggestion(name, [*frame])}")
    frame = frame.sort_index()  # it numbers the nodes, unless it has been reset
    table = pa.table({str(name): frame[name] for name in names})
    axes, values = _gathered(shape, [table])
    for name, along in zip(shape, np.ix_(*map(range, shape.values())), strict=True):
        if not (_array(table[name]).reshape([*shape.values()]) == axes[name][along]).all():
            raise InputError("The frame's rows have left the grid's order. Give it as it came.")
    return record, axes, values


def _from_files(
    wanted: list[str] | None, record: Record, read_part: PartReader
) -> tuple[Record, Arrays, Arrays]:
    parts = (read_part(name, _with_axes(record, wanted)) for name in record["files"])
    return record, *_gathered(_shape(record), parts)


def _gathered(shape: dict[str, int], parts: Iterable[pa.Table]) -> tuple[Arrays, Arrays]:
    """Return each axis's values, and the result columns. It holds one part at a time."""
    counts, nodes = [*shape.values()], math.prod(shape.values())
    firsts = {n: np.arange(shape[n]) * math.prod(counts[at + 1 :]) for at, n in enumerate(shape)}
    axes: dict[str, list[np.ndarray]] = {name: [] for name in shape}
    values, end = dict[str, np.ndarray](), 0
    for part in parts:
        if 8 * nodes * (part.num_columns - len(shape)) > memory_limit():
            raise InputError(
                f"The grid's {nodes:,} nodes would not fit in memory. "
                "Give `lazy=True`, or choose fewer `columns`."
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


def _lazily(
    wanted: list[str] | None, record: Record, read_part: PartReader
) -> tuple[Record, Arrays, Arrays]:
    """Read the axes, which also counts each part's rows, and leave the rest for later."""
    import dask.array as da

    shape, files, edges = _shape(record), record["files"], [0]

    def counted(name: str) -> pa.Table:
        part = read_part(name, [*shape])
        edges.append(edges[-1] + len(part))
        return part

    axes, _ = _gathered(shape, map(counted, files))
    sizes, values = [count for count in shape.values() if count > 1] or [1], {}
    # Only the first axis that is cut may be cut anywhere, so a chunk's nodes are consecutive.
    lengths = [max(_CHUNK_NODES // math.prod(sizes[at + 1 :]), 1) for at in range(len(sizes))]
    chunks = da.core.normalize_chunks(tuple(lengths), sizes)
    for field in read_part(files[0], _with_axes(record, wanted)).schema:
        if field.name not in shape:
            dtype = _array(pa.nulls(1, field.type)).dtype  # any part may have a gap
            reader = _ChunkReader(read_part, files, np.array(edges), field.name, dtype)
            values[field.name] = da.map_blocks(reader, chunks=chunks, meta=np.empty(0, dtype))
    return record, axes, values


@dataclass(frozen=True, eq=False, repr=False)
class _ChunkReader:
    """Reads one result column for a chunk of consecutive nodes."""

    read_part: PartReader
    files: list[str]
    edges: np.ndarray  # each part's first node, and then the count of all
    column: str
    dtype: np.dtype

    def __call__(self, block_info: Any = None) -> np.ndarray:
        chunk = block_info[None]
        start = np.ravel_multi_index([low for low, _ in chunk["array-location"]], chunk["shape"])
        nodes = math.prod(chunk["chunk-shape"])
        first, last = self.edges.searchsorted([start, start + nodes - 1], "right") - 1
        parts = [self.read_part(name, [self.column]) for name in self.files[first : last + 1]]
        own = pa.concat_tables(parts)[self.column].slice(start - self.edges[first], nodes)
        return _array(own).astype(self.dtype, copy=False).reshape(chunk["chunk-shape"])


def _dataset(axes: Arrays, values: Arrays) -> "xr.Dataset":
    import xarray as xr

    sizes = {name: len(each) for name, each in axes.items() if len(each) > 1}
    coordinates = {name: each if name in sizes else each[0] for name, each in axes.items()}
    variables = {n: ([*sizes], each.reshape((*sizes.values(),))) for n, each in values.items()}
    found = xr.Dataset(variables, coordinates)
    found = found.set_coords([name for name, each in values.items() if each.dtype == object])
    for variable in found.data_vars.values():
        if variable.dtype.kind == "f":
            variable.encoding["_FillValue"] = np.nan
    return found


def _array(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Zoned times become UTC, and a time of day the time since midnight. Labels share objects."""
    array = arrow(column)
    if pa.types.is_time(array.type):
        array = array.cast(pa.time64("ns")).view(pa.duration("ns"))
    if sort_of(array.type) != "text":
        return array.to_numpy(zero_copy_only=False)
    coded = array.dictionary_encode(null_encoding="encode")
    return coded.dictionary.to_numpy(zero_copy_only=False)[coded.indices.to_numpy()]


def _placed(
    found: "xr.Dataset", options: dict[str, Any], names: list[str], north_up: bool
) -> "xr.Dataset":
    """Mark a map's axes and put them last, north first, as raster tools expect."""
    if options["geo"]:
        columns = [*options["features"], *options["regressors"], *options["by"]]
        columns += [*options["half_life"], *filter(None, [options["past_only"]])]
        keys = {column_of(name, list(dict.fromkeys(columns))): name for name in names}
        plane = [keys[column] for column in options["geo"] if column in keys]
    else:
        plane = [name for side in (1, -1) for name in names if northness(name) == side]
    if len(plane) != 2 or northness(plane[0]) * northness(plane[1]) > 0:
        if north_up:
            raise InputError(
                "`north_up` needs a map: a job with `geo`, or two columns with names such as "
                "y and x, northing and easting, or lat and lon."
            )
        return found
    for name, axis, degrees in zip(plane, "YX", _DEGREES, strict=True):
        found[name].attrs = {"axis": axis} | (degrees if options["geo"] else {})
    if options["geo"]:
        crs = {"crs_wkt": _WGS84, "grid_mapping_name": "latitude_longitude"}
        found.coords[_CRS] = (), 0, crs
        for variable in found.data_vars.values():
            variable.encoding["grid_mapping"] = _CRS
    for name, falling in zip(plane, (True, False), strict=True):
        if north_up and name in found.dims and (found[name][0] > found[name][-1]) != falling:
            found = found.isel({name: slice(None, None, -1)})
    return found.transpose(..., *(name for name in plane if name in found.dims))
