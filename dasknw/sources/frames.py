"""Turns the tables that users hold into arrays, pandas objects or Dask collections."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import dask
import numpy as np
import pandas as pd
import pyarrow as pa

from dasknw.errors import InputError
from dasknw.model.columns import Column
from dasknw.sources.arrays import Picks, take_columns

Tables = Sequence[tuple[Any, Picks]]  # with the same rows, such as X, y and the weights


def is_dask(data: Any) -> bool:
    """Whether this is a Dask collection. An xarray object has a graph, but no partitions."""
    return type(data) is not np.ndarray and hasattr(type(data), "npartitions")


def is_frame(data: Any) -> bool:
    """Whether this is a pandas or Dask DataFrame."""
    return type(data) is not np.ndarray and hasattr(type(data), "iloc") and data.ndim == 2


def _is_a(data: Any, library: str, kind: str) -> bool:
    """Test for a class of a library that we do not import."""
    return isinstance(data, getattr(sys.modules.get(library), kind, ()))


def as_samples(X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
    """Return the checked tables of a fit or a score."""
    if y is None:
        raise InputError("dasknw requires y to be passed, but the target y is None.")
    if _is_a(X, "polars", "LazyFrame") and _is_a(y, "polars", "LazyFrame"):
        # Polars may order the rows of a join or a group_by differently each time it runs.
        X, y = sys.modules["polars"].collect_all([X, y])
    X, y = as_table(X, "X"), as_table(y, "y", flat=True)
    if sample_weight is not None and (
        np.isscalar(sample_weight)
        or (sample_weight := as_table(sample_weight, "sample_weight", flat=True)).ndim != 1
    ):
        raise InputError("sample_weight must have one dimension. Give one weight for each row.")
    return X, y, sample_weight


def as_table(data: Any, what: str, flat: bool = False) -> Any:
    """Return a checked array, frame or Dask collection. If `flat`, one dimension will do too."""
    # scikit-learn's checks take longer than a small fit.
    plain = type(data) is np.ndarray and data.dtype.kind == "f" and data.size
    table = data if plain else _converted(data, what, flat)
    if table.ndim == 2 or (flat and table.ndim == 1):
        return table
    if hasattr(type(table), "iloc"):
        raise InputError(
            f'{what} is a Series, and should be a table. Reshape your data: table[["name"]] picks '
            "one column, and table.iloc[[0]] one row."
        )
    raise InputError(
        f"{what} has {table.ndim} dimensions, and should have {'1 or ' * flat}2. "
        "Reshape your data to one row for each sample: array.reshape(-1, 1) for one column."
    )


def _converted(data: Any, what: str, flat: bool) -> Any:
    if is_dask(data) or isinstance(data, pd.DataFrame | pd.Series):
        return data
    if _is_a(data, "xarray", "Dataset"):
        return _from_dataset(data, what)
    if _is_a(data, "xarray", "DataArray"):
        return _from_data_array(data)
    if _is_a(data, "polars", "LazyFrame"):
        data = data.collect()
    if isinstance(data, Mapping) and not hasattr(data, "shape"):  # a sparse matrix may be a dict
        return _from_columns(data, what)
    if isinstance(data, list | tuple) and data and all(isinstance(row, Mapping) for row in data):
        return pd.DataFrame(list(data))
    if isinstance(data, str):
        raise InputError(
            f"{what} is the text {data[:80]!r}, and should be the data itself. For files and "
            "columns by name, use `dasknw.score`."
        )
    if isinstance(data, np.ndarray) and data.dtype.names:
        return _from_columns({name: data[name] for name in data.dtype.names}, what)
    if _is_a(data, "polars", "DataFrame"):
        return _from_columns(data.to_dict(), what)
    if not _is_arrow(data):
        return _checked(data, what, flat)
    if hasattr(data, "columns"):
        return pa.table(data).to_pandas(types_mapper=pd.ArrowDtype)
    return pd.Series(_values(data, what), copy=False)


def _is_arrow(data: Any) -> bool:
    return hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__")


def _from_dataset(data: Any, what: str) -> Any:
    """Its data variables are the columns. Coordinates are its index, as in pandas."""
    data = data[list(data.data_vars)].reset_coords(drop=True)
    if len(data.dims) != 1:
        raise InputError(
            f"{what} has the dimensions {list(data.dims)}, and should have one, for the samples. "
            f"Join them with `stack(sample={list(data.dims)})`."
        )
    if data.chunks:
        return data.drop_vars(list(data.coords)).to_dask_dataframe()[list(data.data_vars)]
    return data.to_dataframe()[list(data.data_vars)]


def _from_data_array(data: Any) -> Any:
    """The coordinate of its second dimension labels the columns."""
    if not is_dask(data.data):
        return data.to_pandas() if data.ndim in (1, 2) else data.values
    if data.ndim == 2 and data.dims[1] in data.indexes:
        import dask.dataframe as dd

        return dd.from_dask_array(data.data, columns=list(data.indexes[data.dims[1]]))
    return data.data


def _from_columns(columns: Mapping[Any, Any], what: str) -> pd.DataFrame:
    arrays = {label: _values(values, str(label)) for label, values in columns.items()}
    if len(lengths := {len(array) for array in arrays.values()}) > 1:
        raise InputError(f"The columns of {what} differ in length: {sorted(lengths)}.")
    return pd.DataFrame(arrays, copy=False)


def _values(column: Any, name: str) -> Any:
    """Return one column as pandas holds it, without an index by which pandas would align it."""
    if is_dask(column):
        raise InputError(f"Column {name!r} is lazy. Put the columns in one Dask dataframe.")
    # pandas would misread masks, and times in steps such as datetime64[10s].
    if np.ma.isMaskedArray(column) or (
        isinstance(column, np.ndarray) and column.dtype.kind in "mM"
    ):
        [column] = take_columns(_checked(column, name, flat=True), {name: 0}).values()
    if _is_arrow(column) and not isinstance(column, pd.Series):
        return pd.arrays.ArrowExtensionArray(_to_arrow(column, name))
    return pd.Series(column, copy=False).array


def _to_arrow(column: Any, name: str) -> pa.ChunkedArray:
    """Arrow lacks Polars' 128-bit integers, but its decimals hold those of up to 38 digits."""
    kind = str(getattr(column, "dtype", ""))
    try:
        if kind in ("Int128", "UInt128"):
            return pa.chunked_array(column.cast(str)).cast(pa.string()).cast(pa.decimal128(38))
        return pa.chunked_array(column)
    except pa.ArrowInvalid as error:
        message = f"Column {name!r} holds {kind} values that cannot be read ({error})."
        raise InputError(f"{message} Cast it to floats or text, or leave it out.") from None


def _checked(data: Any, what: str, flat: bool) -> np.ndarray:
    from sklearn.utils import check_array  # slow to import, and workers never come here

    if isinstance(data, np.ma.MaskedArray):
        data = np.ma.filled(data.astype(float), np.nan)
    elif isinstance(data, list | tuple) and np.asarray(data).dtype.kind == "U":
        data = np.asarray(data, object)  # NumPy would turn the numbers beside text into text
    return check_array(
        data,
        dtype=None,
        ensure_2d=not flat,
        ensure_all_finite=False,
        ensure_min_samples=0,
        input_name=what,
    )


def width(table: Any) -> int:
    if table.ndim == 1:
        return 1
    return len(table.columns) if is_frame(table) else table.shape[1]


def check_lengths(lengths: Sequence[int]) -> None:
    if len(set(lengths)) > 1:
        raise InputError(
            "X, y and sample_weight need one row for each sample, but have inconsistent numbers "
            f"of samples: {', '.join(f'{length:,}' for length in lengths)}."
        )


def picked(tables: Tables) -> dict[str, Column]:
    """Return the columns picked from tables in memory, which may share memory with them."""
    check_lengths([len(table) for table, _ in tables])
    return {name: c for table, picks in tables for name, c in take_columns(table, picks).items()}


def computed(tables: Sequence[Any]) -> list[Any]:
    """Bring tables into memory. Dask dataframes go together, so that they share any shuffle."""
    framed = {at: t for at, t in enumerate(tables) if is_dask(t) and hasattr(t, "divisions")}
    found = dict(enumerate(tables)) | dask.compute(framed)[0]
    return [table.compute() if is_dask(table) else table for table in found.values()]
