"""Columns as sources give them, and their conversion to numbers, times and labels."""

from collections.abc import Mapping
from typing import Literal, TypeAlias

import numpy as np
import pyarrow as pa

Column: TypeAlias = np.ndarray | pa.Array | pa.ChunkedArray  # NumPy: numbers, with NaN for null
Columns = Mapping[str, Column]
Sort = Literal["numbers", "text", "booleans", "naive times", "zoned times", "durations", "nulls"]

TIMES = ("naive times", "zoned times", "durations")
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def plain(type_: pa.DataType) -> pa.DataType:
    return type_.value_type if pa.types.is_dictionary(type_) else type_


def sort_of(type_: pa.DataType) -> Sort | None:
    """Say what a type holds. Only columns of one sort can be compared."""
    types, type_ = pa.types, plain(type_)
    if types.is_floating(type_) or types.is_integer(type_) or types.is_decimal(type_):
        return "numbers"
    if types.is_timestamp(type_):
        return "zoned times" if type_.tz else "naive times"
    if types.is_date(type_):
        return "naive times"
    if types.is_duration(type_) or types.is_time(type_):
        return "durations"
    if types.is_boolean(type_):
        return "booleans"
    if types.is_null(type_):
        return "nulls"
    return "text" if "string" in str(type_)[:12] or "binary" in str(type_)[:17] else None


def ticks_per_second(type_: pa.DataType) -> int:
    type_ = plain(type_)
    return 1 if pa.types.is_date(type_) else _TICKS_PER_SECOND[type_.unit]


def arrow(column: Column) -> pa.Array:
    """Return the column as one Arrow array, without a dictionary."""
    if isinstance(column, np.ndarray):
        return pa.array(column, from_pandas=True)
    if column.type != plain(column.type):
        column = column.cast(plain(column.type))
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def present(array: pa.Array) -> np.ndarray:
    return np.from_dlpack(array.is_valid().cast(pa.uint8())).view(bool)


def _filled(array: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a numeric array's values, and where they are valid if any is null."""
    # Unlike `to_numpy`, this does not import pandas.
    bare = pa.Array.from_buffers(
        array.type, len(array), [None, array.buffers()[1]], 0, array.offset
    )
    return np.from_dlpack(bare), present(array) if array.null_count else None


def _with_gaps(values: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
    return values.astype(float, copy=False) if valid is None else np.where(valid, values, np.nan)


def numbers(column: Column) -> np.ndarray:
    """Return float64 values, with NaN for null, and without a copy where possible."""
    if isinstance(column, np.ndarray):
        return np.ascontiguousarray(column, float)  # each later pass over it is then vectorised
    array = arrow(column)
    if pa.types.is_decimal(array.type):
        array = array.cast(pa.string())  # the direct cast is not correctly rounded
    return _with_gaps(*_filled(array.cast(pa.float64(), safe=False)))


def shifted(column: Column, origin: int) -> np.ndarray:
    """Return numbers less `origin`, subtracted first where float64 would round the integers."""
    if origin and (array := arrow(column)).type in (pa.int64(), pa.uint64()):
        integers, valid = _filled(array)
        high, low = (integers >> 32).astype(float), (integers & 0xFFFFFFFF).astype(float)
        return _with_gaps(high * 2.0**32 - origin + low, valid)
    return numbers(column) - origin if origin else numbers(column)


def _ticks(column: Column) -> tuple[np.ndarray, np.ndarray | None, int]:
    array = arrow(column)
    if pa.types.is_date(array.type) or pa.types.is_null(array.type):
        array = array.cast(pa.timestamp("s"))
    ticks, valid = _filled(array.view(pa.int32() if array.type.bit_width == 32 else pa.int64()))
    return ticks.astype(np.int64, copy=False), valid, ticks_per_second(array.type)


def elapsed(column: Column, origin: int, per_second: int) -> np.ndarray:
    """Return ticks since `origin`. Subtracting before converting keeps nanoseconds exact."""
    ticks, valid, own = _ticks(column)
    if own > per_second:
        whole, part = np.divmod(ticks, own // per_second)
        return _with_gaps(whole - origin + part / (own // per_second), valid)
    step = per_second // own
    return _with_gaps((ticks - origin // step) * float(step) - origin % step, valid)


def instants(column: Column) -> tuple[np.ndarray, np.ndarray]:
    """Return two floats for each row, whose sum orders times and large integers exactly."""
    array = arrow(column)
    if sort_of(array.type) in TIMES:
        ticks, valid, per_second = _ticks(array)
        seconds, rest = np.divmod(ticks, per_second)
        return _with_gaps(seconds, valid), rest / per_second
    if array.type != pa.int64():
        return numbers(array), np.zeros(len(array))
    integers, valid = _filled(array)
    return _with_gaps(integers, valid), (integers - integers.astype(float).astype(np.int64)) * 1.0


def labels(column: Column, like: pa.DataType) -> pa.Array:
    """Return labels in a type that depends only on the training column's type, `like`."""
    array, like = arrow(column), plain(like)
    if sort_of(like) == "text":
        text = array.cast(pa.string()) if pa.types.is_integer(array.type) else array
        return text.cast(pa.large_binary())
    if sort_of(like) != "numbers":
        return array.cast(like)
    if pa.types.is_integer(like) and pa.types.is_integer(array.type):
        return array.cast(pa.int64(), safe=False)
    values = numbers(array) + 0.0  # -0 is 0
    missing = ~np.isfinite(values)
    if pa.types.is_integer(like):
        whole = (values == np.floor(values)) & (abs(values) < 2.0**63)
        values = np.where(whole, values, -(2.0**63)).astype(np.int64)  # a fraction matches nothing
    return pa.array(values, mask=missing)


def codes(array: pa.Array, known: pa.Array) -> np.ndarray:
    """Return each label's position in `known`: -1 where it is not there, NaN for null."""
    import pyarrow.compute as pc

    positions, found = _filled(pc.index_in(array, known))
    if found is not None:
        positions = np.where(found, positions, -1)
    return _with_gaps(positions, present(array) if array.null_count else None)


def joined(arrays: list[pa.Array]) -> pa.Array:
    """Return one label for each combination of labels, null where any is null."""
    import pyarrow.compute as pc

    if len(arrays) == 1:
        return arrays[0]
    binary, parts = pa.large_binary(), []
    for array in arrays:
        text = array if array.type == binary else array.cast(pa.string()).cast(binary)
        parts += [pc.binary_length(text).cast(pa.string()).cast(binary), text]  # unambiguous
    return pc.binary_join_element_wise(*parts, pa.scalar(b":", binary))
