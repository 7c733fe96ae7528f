"""Packs runs of rows into few bits, so that each run can be read alone.

A value becomes an integer: its own bits, or its rank in a dictionary. A run stores each column's
integers as offsets from their least (frame-of-reference coding), which are short if its rows
lie close together.
"""

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dasknw.model.columns import Columns, arrow
from dasknw.simd.compiler import IndexMatrix, Indices, IndicesIn, compiled

_PROBES = 4096  # values that show whether a dictionary is worth trying
_word = np.uint64


class Coding(NamedTuple):
    """How one column's values become integers."""

    values: pa.Array  # the dictionary or, if there is none, an empty array of the column's type

    def decoded(self, integers: np.ndarray) -> pa.Array:
        if len(self.values):
            return self.values.take(_array(pa.int64(), integers))
        type_ = self.values.type
        if pa.types.is_floating(type_):
            integers = _rotated(integers, type_.bit_width - 1, type_.bit_width)
        return _array(type_, integers.astype(f"i{type_.byte_width}", copy=False))


def packed(columns: Columns, ends: np.ndarray) -> tuple[dict[str, Coding], np.ndarray, np.ndarray]:
    """Return each column's coding, the words of the runs with these ends, and where those end."""
    codings, integers = {}, np.empty((len(columns), ends[-1]), np.int64)
    for (name, column), out in zip(columns.items(), integers, strict=True):
        codings[name], out[:] = _coded(arrow(column))
    return codings, *_pack(integers, ends)


def unpacked(codings: dict[str, Coding], words: np.ndarray, counts: np.ndarray) -> Columns:
    """Return the rows of consecutive runs, which hold `counts` rows each."""
    integers = _unpack(words, counts, len(codings))
    return {name: codings[name].decoded(row) for name, row in zip(codings, integers, strict=True)}


def _coded(column: pa.Array) -> tuple[Coding, np.ndarray]:
    import pyarrow.compute as pc

    type_, bits = column.type, None
    if column.null_count and type_ in (pa.float32(), pa.float64()):
        column = column.fill_null(math.nan)  # either is a gap
    if pa.types.is_primitive(type_) and not (column.null_count or pa.types.is_boolean(type_)):
        stored = np.frombuffer(column.buffers()[1], f"i{type_.byte_width}")
        bits = stored[column.offset :][: len(column)]
        if pa.types.is_floating(type_):  # with the sign last, both signs have like exponents
            bits = _rotated(bits.astype(np.int64, copy=False), 1, type_.bit_width).view(_word)
        # Among n values drawn from d distinct ones, about n² / 2d are repeats.
        places = np.unique(np.random.default_rng(0).integers(len(bits), size=_PROBES))
        repeats = len(places) - len(np.unique(bits[places]))
        if repeats * len(bits) < len(places) ** 2 / 4 or type_ == pa.float16():
            return Coding(column[:0]), bits
    coded = column.dictionary_encode("encode")
    values, count = coded.dictionary, len(column)
    if bits is not None:
        plain = count * (int(bits.max()) - int(bits.min())).bit_length()
        if plain <= 8 * values.nbytes + count * len(values).bit_length():
            return Coding(column[:0]), bits
    order = pc.sort_indices(values)
    ranks, indices = np.argsort(np.from_dlpack(order)), np.from_dlpack(coded.indices)
    return Coding(values.take(order)), ranks.take(indices.astype(np.intp))


def _array(type_: pa.DataType, values: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(type_, len(values), [None, pa.py_buffer(values)])


@compiled
def _rotated(values: IndicesIn, turn: int, width: int) -> Indices:
    """Rotate the lowest `width` bits of each value to the left, and drop the others."""
    out, mask = np.empty(len(values), np.int64), ~_word(0) >> _word(64 - width)
    for at in range(len(values)):
        value = _word(values[at]) & mask
        out[at] = (value << _word(turn) | value >> _word(width - turn)) & mask
    return out


@compiled
def _pack(integers: IndexMatrix, ends: IndicesIn) -> tuple[Indices, Indices]:
    """Each column of a run is its least value, a word for the offsets' width, and the offsets."""
    words = np.empty(integers.size + 3 * len(integers) * len(ends), np.int64)
    word_ends, used, start = np.empty(len(ends), np.int64), _word(0), 0
    for run in range(len(ends)):
        rows = range(_word(start), _word(ends[run]))
        for column in range(len(integers)):
            first, low, high, mixed = integers[column, start], 0, 0, 0
            for row in rows:
                offset = integers[column, row] - first  # it may wrap, and so does the way back
                low, high, mixed = min(low, offset), max(high, offset), mixed | offset
            zeros = width = _word(0)  # bits that all offsets end in, and bits above those
            while mixed and not _word(mixed) >> zeros & _word(1):
                zeros += _word(1)
            while zeros + width < 64 and _word(high - low) >> zeros + width:
                width += _word(1)
            words[used], words[used + _word(1)] = first + low, width + (zeros << _word(8))
            used, filled, word = used + _word(2), _word(0), _word(0)
            for row in rows:
                value = _word(integers[column, row] - first - low) >> zeros
                words[used] = word = word | value << filled
                full = filled + width >= 64
                word = value >> _word(1) >> _word(63) - filled if full else word
                used, filled = used + _word(full), filled + width & _word(63)
            words[used] = word
            used += _word(1)
        word_ends[run], start = used, ends[run]
    return words[:used], word_ends


@compiled
def _unpack(words: IndicesIn, counts: IndicesIn, columns: int) -> IndexMatrix:
    total, used, start = 0, _word(0), 0
    for count in counts:
        total += count
    integers, last = np.empty((columns, total), np.int64), _word(len(words) - 1)
    for count in counts:
        for column in range(columns):
            least, form = words[used], _word(words[used + _word(1)])
            width, zeros, bit = form & _word(255), form >> _word(8), (used + _word(2)) * _word(64)
            mask = ~_word(0) >> _word(64) - width if width else _word(0)
            for row in range(_word(start), _word(start + count)):
                at, shift = bit >> _word(6), bit & _word(63)
                above = _word(words[min(at + _word(1), last)]) << _word(1) << _word(63) - shift
                value = (_word(words[at]) >> shift | above) & mask
                integers[column, row], bit = least + np.int64(value << zeros), bit + width
            used = (bit >> _word(6)) + _word(1)
        start += count
    return integers
