"""Columns as sources give them, and their conversion to numbers, times and labels."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Literal, TypeAlias
from uuid import UUID

import numpy as np
import pyarrow as pa

from dasknw.errors import InputError
from dasknw.model import label_tables
from dasknw.simd.compiler import FloatsIn, IndicesIn, compiled

Column: TypeAlias = np.ndarray | pa.Array | pa.ChunkedArray  # NumPy: numbers, with NaN for null
Columns = Mapping[str, Column]
Sort = Literal["numbers", "text", "booleans", "naive times", "zoned times", "durations", "nulls"]

TIMES = ("naive times", "zoned times", "durations")
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_DAY = 86400
_CALENDAR = -62 * 10**9, 253 * 10**9  # seconds within the years 1 to 9999
_NO_MATCH = -0x7D3A_9C41_65E8_B2F7  # stands for a label that the training type cannot hold
_HASHED = 1024  # fewer labels than this are always hashed
_MANY_LABELS = 4096  # more are worth a hash table that is kept
_LIGHT = pa.float64(), pa.int64()
_TEXT = pa.string(), pa.large_string(), pa.string_view()
_BYTES = pa.binary(), pa.large_binary(), pa.binary_view(), pa.uuid()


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
    if type_ in (pa.bool_(), pa.bool8()):
        return "booleans"
    if types.is_null(type_):
        return "nulls"
    raw = types.is_fixed_size_binary(type_) or isinstance(type_, pa.JsonType)
    return "text" if raw or type_ in _TEXT + _BYTES else None


def require(field: pa.Field, sorts: tuple[str, ...], role: str) -> None:
    """Refuse a training column that holds none of the sorts that its role needs."""
    if (sort := sort_of(field.type)) == "nulls":
        raise InputError(f"No training row is usable: the column {field.name!r} is all null.")
    if sort not in sorts:
        raise InputError(f"{role} needs {' or '.join(sorts)}, but {field.name!r} holds {sort}.")


def note(field: pa.Field, key: str) -> str:
    """Return what a source has noted about a column, beyond its type."""
    return (field.metadata or {}).get(key.encode(), b"").decode()


def ticks_per_second(type_: pa.DataType) -> int:
    type_ = plain(type_)
    return 1 if pa.types.is_date(type_) else _TICKS_PER_SECOND[type_.unit]


def arrow(column: Column) -> pa.Array:
    """Return the column as one Arrow array, without a dictionary or an extension type."""
    if isinstance(column, np.ndarray):
        whole = column.dtype == np.int64
        return arrow_integers(column) if whole else pa.array(column, from_pandas=True)
    if column.type != plain(column.type):
        column = column.cast(plain(column.type))
    if isinstance(column.type, pa.BaseExtensionType):
        column = column.cast(pa.bool_() if column.type == pa.bool8() else column.type.storage_type)
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def _cast(array: pa.Array, type_: pa.DataType) -> pa.Array:
    """Even a cast that changes nothing would hand Python's lock to another thread."""
    return array if array.type == type_ else array.cast(type_, safe=False)


def arrow_integers(values: np.ndarray) -> pa.Array:
    """From a buffer, because `pa.array` would import pandas."""
    buffer = pa.py_buffer(np.ascontiguousarray(values, np.int64))
    return pa.Array.from_buffers(pa.int64(), len(values), [None, buffer])


def light(columns: Columns) -> Columns:
    """View plain numbers through NumPy, which cuts and pickles short arrays ten times as fast."""
    return {
        name: _filled(column)[0]
        if isinstance(column, pa.Array) and column.type in _LIGHT and not column.null_count
        else column
        for name, column in columns.items()
    }


def take(columns: Columns, at: np.ndarray) -> Columns:
    """Return the rows at these positions."""
    indices = arrow_integers(at)
    return {
        name: column[at] if isinstance(column, np.ndarray) else arrow(column.take(indices))
        for name, column in columns.items()
    }


def concatenated(parts: Sequence[Columns]) -> Columns:
    return {name: _concatenated([part[name] for part in parts]) for name in parts[0]}


def _concatenated(pieces: list[Column]) -> Column:
    if all(isinstance(piece, np.ndarray) for piece in pieces):
        return np.concatenate(pieces)
    return pa.concat_arrays([arrow(piece) for piece in pieces])


def packed(column: Column) -> np.ndarray | bytes:
    """Return a column as plain data. Arrow promises to read its streams, and not its pickles."""
    if isinstance(column, np.ndarray):
        return column
    table, sink = pa.table([column], ["values"]), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def unpacked(stored: np.ndarray | bytes) -> Column:
    return pa.ipc.open_stream(stored).read_all()[0] if isinstance(stored, bytes) else stored


def usable(needed: Sequence[np.ndarray], any_of: Sequence[np.ndarray] = ()) -> np.ndarray | None:
    """Flag the rows that are finite in all of `needed` and in one of `any_of`. None if all are.

    This is the only test of a row. Whatever else rules one out, such as a null label or a point
    that the metric cannot measure, is first written as NaN.
    """
    valid = np.any([np.isfinite(column) for column in any_of], axis=0) if any_of else None
    for known in map(np.isfinite, needed):
        valid = known if valid is None else np.logical_and(valid, known, out=valid)
    return None if valid is None or np.count_nonzero(valid) == len(valid) else valid


def positive(weights: np.ndarray) -> np.ndarray:
    """Return weights with a gap where a row weighs nothing."""
    return np.where(weights > 0, weights, np.nan)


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
    """Return float64 values, with NaN for null, uncopied if possible. Durations are seconds."""
    if isinstance(column, np.ndarray):
        return np.ascontiguousarray(column, float)  # each later pass over it is then vectorised
    array = arrow(column)
    if pa.types.is_duration(array.type):
        return elapsed(array, 0, 1)
    if pa.types.is_decimal(array.type):
        array = array.cast(pa.string())  # the direct cast is not correctly rounded
    return _with_gaps(*_filled(_cast(array, pa.float64())))


def _less(integers: np.ndarray, origin: int | np.ndarray) -> np.ndarray:
    """Subtract from 64-bit integers before float64 can round them."""
    return (integers >> 32) * 2.0**32 - origin + (integers & 0xFFFFFFFF)


def shifted(column: Column, origin: int) -> np.ndarray:
    """Return numbers less `origin`, subtracted first where float64 would round the integers."""
    if origin and (array := arrow(column)).type in (pa.int64(), pa.uint64()):
        integers, valid = _filled(array)
        return _with_gaps(_less(integers, origin), valid)
    return numbers(column) - origin if origin else numbers(column)


@compiled
def _extremes(integers: IndicesIn) -> tuple[int, int]:
    """Return the least and the greatest, or zeros if there are none."""
    low = high = integers[0] if len(integers) else 0
    for at in range(len(integers)):
        low, high = min(low, integers[at]), max(high, integers[at])
    return low, high


def _ticks(column: Column, period: str = "") -> tuple[np.ndarray, np.ndarray | None, int]:
    """Return ticks, where they are finite, and how many make a second.

    With `period`, a pandas frequency, each time moves to the start of the period that holds it.
    """
    array = arrow(column)
    if pa.types.is_null(array.type):
        array = array.cast(pa.timestamp("s"))
    ticks, valid = _filled(array.view(pa.int32() if array.type.bit_width == 32 else pa.int64()))
    most = np.iinfo(ticks.dtype).max  # DuckDB's infinity. NaT lies just beyond its negative
    ticks = ticks.astype(np.int64, copy=False)
    if max(map(abs, _extremes(ticks))) >= most:
        valid = (ticks < most) & (ticks > -most) & (True if valid is None else valid)
    ticks = ticks if valid is None else ticks * valid
    if pa.types.is_date(array.type):
        ticks = ticks * _DAY if array.type == pa.date32() else ticks // 1000
    per_second = ticks_per_second(array.type)
    if period == "D":
        return ticks - ticks % (_DAY * per_second), valid, per_second
    if period:
        import pandas as pd

        times = pd.DatetimeIndex(ticks.view(f"M8[{getattr(array.type, 'unit', 's')}]"))
        ticks, _, per_second = _ticks(pa.array(times.to_period(period).to_timestamp()))
    return ticks, valid, per_second


def elapsed(column: Column, origin: int, per_second: int, zone: str = "") -> np.ndarray:
    """Return ticks since `origin`, by the clocks of `zone` if there is one.

    Subtracting before converting keeps nanoseconds exact.
    """
    ticks, valid, own = _ticks(column)
    if zone:
        # Unlike pandas, Arrow knows no daylight saving after 2037.
        seconds = (ticks // own).clip(*_CALENDAR)
        clock = pa.array(seconds, pa.timestamp("s", zone)).to_pandas().dt.tz_localize(None)
        ticks = ticks + (clock.to_numpy("M8[s]").view(np.int64) - seconds) * own
    if own > per_second:
        whole, part = np.divmod(ticks, own // per_second)
        return _with_gaps(whole - origin + part / (own // per_second), valid)
    if own == per_second:  # centuries of nanoseconds would overflow int64
        return _with_gaps(_less(ticks, origin) if origin else ticks, valid)
    step = per_second // own
    return _with_gaps((ticks - origin // step) * float(step) - origin % step, valid)


def instants(column: Column, period: str = "", gap: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """Return two floats for each row, whose sum orders times and large integers exactly.

    `gap` is subtracted, in seconds if they are times.
    """
    array = arrow(column)
    if sort_of(array.type) in TIMES:
        ticks, valid, per_second = _ticks(array, period)
        whole = math.floor(gap)
        part = (Decimal(f"{gap:.15g}") - whole).scaleb(9).to_integral_value() if gap > whole else 0
        seconds, fraction = _seconds(ticks, per_second, float(whole), float(part))
        return _with_gaps(seconds, valid), fraction
    if pa.types.is_decimal(array.type):
        with suppress(pa.ArrowInvalid):  # fractions stay as they are
            array = array.cast(pa.int64())
    if array.type not in (pa.int64(), pa.uint64()):
        return numbers(array), np.full(len(array), -gap)
    integers, valid = _filled(array)
    return _with_gaps(integers, valid), _less(integers, integers.astype(float)) - gap


@compiled
def _seconds(
    ticks: IndicesIn, per_second: int, less_seconds: float, less_nanoseconds: float
) -> tuple[np.ndarray, np.ndarray]:
    """Split times into seconds and a fraction. Equal instants get equal floats in any unit."""
    seconds, fractions = np.empty(len(ticks)), np.empty(len(ticks))
    # Dividing integers is slow. This quotient falls just short, and leaves a rest that is exact.
    per_tick, tick = (1 - 2.0**-50) / per_second, 1e9 / per_second
    for at in range(len(ticks)):
        rough = np.int64(ticks[at] * per_tick)
        nanoseconds = (ticks[at] - rough * per_second) * tick - less_nanoseconds
        carry = np.floor(nanoseconds / 1e9)
        seconds[at] = (rough + np.int64(carry)) - less_seconds
        fractions[at] = (nanoseconds - carry * 1e9) / 1e9
    return seconds, fractions


def labels(column: Column, like: pa.DataType, period: str = "") -> pa.Array:
    """Return labels in a type that depends only on the training column's type, `like`."""
    array, like = arrow(column), plain(like)
    sort = sort_of(like)
    if sort == "numbers":
        return _number_labels(array, like)
    if sort in TIMES:
        ticks, valid, own = _ticks(array, period)
        per_second = ticks_per_second(like)
        whole, part = np.divmod(ticks, max(own // per_second, 1))
        ticks = np.where(part, _NO_MATCH, whole * max(per_second // own, 1))
        return pa.array(ticks, mask=None if valid is None else ~valid)
    if sort != "text":
        return array.cast(pa.bool_())
    if like == pa.uuid() and array.type in _TEXT:
        array = _translated(array, lambda text: UUID(text).bytes)
    elif like in _TEXT and getattr(column, "type", None) == pa.uuid():
        array = _translated(array, lambda raw: str(UUID(bytes=raw)))
    elif pa.types.is_integer(array.type):
        array = array.cast(pa.string())
    return array.cast(pa.large_binary())


def _translated(array: pa.Array, translate: Callable) -> pa.Array:
    """Apply a function to each distinct label. Those that it refuses stay as they are."""
    encoded = array.dictionary_encode()
    known = encoded.dictionary.to_pylist()
    for at, label in enumerate(known):
        with suppress(ValueError):
            known[at] = translate(label)
    return pa.array(known, pa.large_binary()).take(encoded.indices)


def _is_whole(type_: pa.DataType) -> bool:
    return pa.types.is_integer(type_) or (pa.types.is_decimal(type_) and not type_.scale)


def _number_labels(array: pa.Array, like: pa.DataType) -> pa.Array:
    if _is_whole(like) and pa.types.is_decimal(like):  # ids too long for any other type
        whole = array if _is_whole(array.type) else _number_labels(array, pa.int64())
        return whole.cast(pa.string()).cast(pa.large_binary())
    if _is_whole(like) and _is_whole(array.type):
        return _cast(array, pa.int64())
    if array.type == pa.float32() and not _is_whole(like):
        array = array.cast(pa.string())  # 0.1 is 0.1 in either width
    values = numbers(array) + 0.0  # -0 is 0
    missing = ~np.isfinite(values)
    if _is_whole(like):
        whole = (values == np.floor(values)) & (abs(values) < 2.0**63)
        values = np.where(whole, np.where(whole, values, 0).astype(np.int64), _NO_MATCH)
    return pa.array(values, mask=missing)


def _narrow(array: pa.Array, most: int) -> tuple[int, int] | None:
    """Return the least of whole labels and their span, if a table of that span beats hashing."""
    if array.type != pa.int64() or array.null_count or most < _HASHED or not len(array):
        return None
    low, high = _extremes(_filled(array)[0])
    return (low, high - low + 1) if high - low < most else None


def factorised(array: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct labels, and each label's position among them."""
    if narrow := _narrow(array, len(array)):
        offsets = _filled(array)[0] - narrow[0]
        seen = np.bincount(offsets) > 0
        positions = offsets if seen.all() else (seen.cumsum() - 1).take(offsets)
        return arrow_integers(seen.nonzero()[0] + narrow[0]), positions
    encoded = array.dictionary_encode()
    return encoded.dictionary, _filled(encoded.indices)[0].astype(np.intp)


def codes(array: pa.Array, known: pa.Array) -> np.ndarray:
    """Return each label's position in `known`: -1 where it is not there, NaN for null."""
    import pyarrow.compute as pc

    alike, valid = array.type == known.type, present(array) if array.null_count else None
    long = len(known) > max(_MANY_LABELS, len(array) / 2) and not known.null_count
    if alike and len(array) and (long or len(known) <= len(array)):
        direct = (
            label_tables.kept(known, _direct_table) if long else _direct_table(known, len(array))
        )
        if direct:
            return _with_gaps(_looked_up(_filled(array)[0], *direct), valid)
    if alike and long and len(array) and known.type in label_tables.TYPES:
        return _with_gaps(label_tables.positions_in(array, known), valid)
    positions, found = _filled(pc.index_in(array, known))
    if found is not None:
        positions = np.where(found, positions, -1)
    return _with_gaps(positions, valid)


def _direct_table(known: pa.Array, most: int = 0) -> tuple[int, np.ndarray] | None:
    """Return the least of whole labels and their positions by value, unless they are too sparse."""
    if not (narrow := _narrow(known, most or 4 * len(known))):  # as large as a hash table
        return None
    low, span = narrow
    table = np.full(span + 1, -1.0)
    table[_filled(known)[0] - low] = np.arange(len(known))
    return low, table


@compiled
def _looked_up(values: IndicesIn, low: int, table: FloatsIn) -> np.ndarray:
    """The table starts at the value `low`, and its last entry serves all those outside it."""
    found, last = np.empty(len(values)), np.uint64(len(table) - 1)
    for at in range(len(values)):
        found[at] = table[min(np.uint64(values[at] - low), last)]
    return found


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
