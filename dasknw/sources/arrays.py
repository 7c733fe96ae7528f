"""The columns of NumPy and pandas tables, as the arrays that the model reads."""

import datetime as dt
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dasknw.errors import InputError
from dasknw.model.columns import Column
from dasknw.sources.memory import noted
from dasknw.sources.parquet.schemas import without_views

Picks = Mapping[str, int]  # columns to take: the name that each gets, and its position
_CALENDAR = {"Y": "Y", "M": "M", "W": "W-WED"}  # NumPy's units as pandas' frequencies


def take_columns(table: Any, picks: Picks) -> dict[str, Column]:
    """Return these columns of an array, Series or DataFrame. Plain numbers stay views."""
    if table.ndim == 1:
        return {name: _column(table, name) for name in picks}
    if isinstance(table, np.ndarray):
        return {name: _column(table[:, at], name) for name, at in picks.items()}
    if table.shape[1] <= 2 * len(picks):  # listing a column is quicker than finding it
        columns: Any = [column for _, column in table.items()]
    else:
        columns = {at: table.iloc[:, at] for at in picks.values()}
    return {name: _untyped_if_blank(_column(columns[at], name)) for name, at in picks.items()}


def _untyped_if_blank(column: Column) -> Column:
    """pandas calls a column of gaps float, though it may stand for labels or times."""
    blank = (
        isinstance(column, np.ndarray)
        and len(column)
        and np.isnan(column[0])
        and np.isnan(column).all()
    )
    return pa.nulls(len(column)) if blank else column


def _column(values: Any, name: str) -> Column:
    dtype = values.dtype
    if isinstance(values, np.ma.MaskedArray):
        return _column(_unmasked(values), name)
    if isinstance(dtype, np.dtype) and dtype.kind in "fiu":
        plain = dtype.isnative and dtype.itemsize <= 8
        return np.asarray(getattr(values, "values", values), None if plain else float)
    if isinstance(dtype, np.dtype) and dtype.kind in "Mm":
        return _numpy_times(np.asarray(values), name)
    if dtype.kind == "c":
        raise InputError(f"Complex data not supported: column {name!r}. Split it into two.")
    if isinstance(dtype, pd.CategoricalDtype):
        codes = values.cat.codes.to_numpy(np.int32)
        return pa.DictionaryArray.from_arrays(codes, labels(dtype), codes < 0, dtype.ordered)
    if isinstance(dtype, pd.SparseDtype):
        return _column(np.asarray(values), name)
    if isinstance(dtype, pd.PeriodDtype):
        return noted(pa.array(pd.PeriodIndex(values).to_timestamp()), "period", dtype.name[7:-1])
    if dtype == np.dtype(object):
        return _objects(np.asarray(values), name)
    if dtype.name == "geometry":
        raise InputError(
            f"Column {name!r} holds geometries. In a job, name it as `geo`. "
            "Give the estimator two columns, the latitude and the longitude."
        )
    return _readable(pa.array(values, from_pandas=True), name)


def _unmasked(values: Any) -> Any:
    if not np.ma.is_masked(values):
        return values.data
    if values.dtype.kind in "fMm":
        return values.filled(np.array(np.nan if values.dtype.kind == "f" else "NaT", values.dtype))
    return np.where(values.mask, np.array(None), values.data)


def _readable(array: pa.Array | pa.ChunkedArray, name: str) -> Column:
    """Convert the Arrow types that the model has no use for."""
    if getattr(array.type, "extension_name", "") == "pandas.period":
        return _column(array.type.to_pandas_dtype().__from_arrow__(array), name)
    if array.type == pa.month_day_nano_interval():
        parts = np.array([each or (0, 0, 0) for each in array.to_pylist()], np.int64).reshape(-1, 3)
        months, days, nanoseconds = parts.T
        if months.any() or (abs(days) > 100_000).any():
            raise _months(name)
        missing = np.asarray(array.is_null())
        return pa.array(days * 86400 * 10**9 + nanoseconds, pa.duration("ns"), missing)
    kind = pa.large_binary() if array.type == pa.binary_view() else without_views(array.type)
    return array if kind == array.type else array.cast(kind)


def _months(name: str) -> InputError:
    return InputError(
        f"Column {name!r} holds intervals of months or years, which vary in length. "
        "Store them in days or a smaller unit, or as numbers."
    )


def _numpy_times(values: np.ndarray, name: str) -> pa.Array:
    """Convert to a unit that Arrow has. Arrow itself would take [10s] for seconds."""
    kind, (unit, count) = values.dtype.kind, np.datetime_data(values.dtype)
    if kind == "m" and unit in ("Y", "M"):
        raise _months(name)
    if unit == "generic" and np.isnat(values).all():
        return pa.nulls(len(values))
    days = kind == "M" and unit in ("D", *_CALENDAR)
    to = "D" if days else unit if unit in ("ms", "us") else "ns" if unit[1:] == "s" else "s"
    converted = values.astype(f"{kind}8[{to}]", copy=False)
    if converted is not values and (
        unit == "generic" or not np.array_equal(converted.astype(values.dtype), values, True)
    ):
        raise InputError(
            f"Column {name!r} holds {values.dtype}, which is not a whole number of nanoseconds "
            "or lies out of range. Store it in another unit, or as numbers."
        )
    # NaT is the least integer, and Arrow's own search for it is far slower than this one.
    ticks = converted.view(np.int64)
    if days or ticks.min(initial=0) == np.iinfo(np.int64).min:
        array = pa.array(converted, from_pandas=True)
    else:
        array = pa.array(ticks).view(pa.from_numpy_dtype(converted.dtype))
    if days and (unit != "D" or count > 1):
        period = f"{count if count > 1 else ''}{_CALENDAR.get(unit, unit)}"
        return noted(array, "period", period)
    return array


def _objects(values: Any, name: str) -> Column:
    """Read Python objects by all their classes. Arrow would go by the first."""
    if pd.api.types.infer_dtype(values, skipna=True) in ("string", "empty"):
        return pa.array(values, from_pandas=True)
    missing = pd.isna(values)
    known, values = values[~missing], np.where(missing, np.array(None), values)
    classes = set(map(type, known))

    def only(*kinds: type) -> bool:
        return bool(classes) and all(issubclass(each, kinds) for each in classes)

    if only(np.datetime64) or only(np.timedelta64):
        return _numpy_times(values.astype(np.array(list(known)).dtype), name)
    if only(pd.Period):
        if len({period.freq for period in known}) > 1:
            raise InputError(f"Column {name!r} mixes periods of different frequencies. Use one.")
        return _column(pd.PeriodIndex(values), name)
    if only(dt.timedelta, np.timedelta64):
        return pa.array(pd.to_timedelta(values))
    if only(dt.date, np.datetime64) and classes != {dt.date}:
        return _datetimes(values, {getattr(each, "tzinfo", None) for each in known}, name)
    if only(dt.time) and any(each.tzinfo for each in known):
        raise InputError(f"Column {name!r} holds times of day with a zone. Drop the zone.")
    any_real = any(issubclass(each, Real) for each in classes - {bool})
    if any_real and not only(int, np.integer) and str not in classes:
        return values.astype(float)  # what is no number raises as it does in NumPy
    for type_ in (None, pa.decimal128(38)):  # integers may be too long for int64
        with suppress(pa.ArrowException, OverflowError, TypeError):
            return _readable(pa.array(values, type_), name)
    if only(Decimal, int):  # an infinity, or too many digits
        return values.astype(float)
    held = " and ".join(sorted(each.__name__ for each in classes))
    raise InputError(
        f"Column {name!r} {'mixes types' if len(classes) > 1 else 'holds objects'}: {held}. "
        "Give it one type of numbers, times or labels."
    )


def _datetimes(values: np.ndarray, zones: set[dt.tzinfo | None], name: str) -> pa.Array:
    if len(set(map(str, zones))) == 1:
        return pa.array(pd.to_datetime(values))
    if None in zones:
        raise InputError(f"Column {name!r} mixes times with a zone and without. Give all a zone.")
    return noted(pa.array(pd.to_datetime(values, utc=True)), "zones", "mixed")


def plain_categories(categories: pd.Index) -> pd.Index:
    """Turn those that Arrow cannot compare, like bins, into text."""
    plain = categories.inferred_type not in ("interval", "period", "mixed", "mixed-integer")
    return categories if plain else categories.map(str)


def labels(dtype: Any) -> pa.Array:
    """Return a Categorical's categories."""
    found = pa.array(plain_categories(dtype.categories))
    return found.combine_chunks() if isinstance(found, pa.ChunkedArray) else found
