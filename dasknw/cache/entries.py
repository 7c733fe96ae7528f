"""The bytes of a cache entry: the value's arrays, a JSON outline of it, and a checksum.

Unlike a pickle, an entry can name nothing but the keys of `_BUILDERS`, so reading it runs no code.
Its label covers dasknw's source, so an entry whose records had other fields is never read.
"""

import dataclasses
import json
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from dasknw.cache.leaves import Leaves
from dasknw.cache.packing import Coding
from dasknw.model.classes import Distinct
from dasknw.model.encoding import Encoding
from dasknw.model.scale import Scale
from dasknw.model.signature import RowLayout
from dasknw.model.sums import Sums
from dasknw.model.terms import Channel
from dasknw.model.training_statistics import Covariance, Spread, TrainingStatistics
from dasknw.routes.cells.grid import Grid
from dasknw.routes.cells.summary import Decay, Summary

ALIGNMENT = 64
# The dataclasses and named tuples that an entry may hold. Each is rebuilt from its fields in order.
RECORDS: tuple[type, ...] = (Covariance, Encoding, Scale, Spread, Sums, TrainingStatistics)
RECORDS += Channel, Decay, Grid, RowLayout, Summary  # of the route "cells"
RECORDS += Coding, Distinct, Leaves

# How to build each kind of value from the parts that `_parts` gives.
_BUILDERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in (bytes, dict, frozenset, set, tuple, *RECORDS)},
    "scalar": lambda array: array[()],
    "objects": lambda shape, items: np.fromiter(items, object).reshape(shape),
    "transposed": np.transpose,
    "array": lambda shape, dtype, data: data.view(dtype).reshape(shape),  # never as objects
    "arrow": lambda table: pa.concat_arrays([pa.nulls(0, table[0].type), *table[0].chunks]),
    "chunked": lambda table: table[0],
    "table": lambda data: pa.ipc.open_stream(pa.py_buffer(data)).read_all(),
}


def encode(value: Any, label: str) -> list[Any]:
    """Return buffers to be written in order. They decode only under the same `label`."""
    buffers: list[Any] = []

    def outline(item: Any) -> Any:
        if item is None or type(item) in (bool, int, float, str):
            return item
        if isinstance(item, memoryview):
            start = sum(map(len, buffers))
            buffers.extend([item, bytes(-len(item) % ALIGNMENT)])
            return {"span": [start, start + len(item)]}
        if type(item) is list:
            return [*map(outline, item)]
        kind, *parts = _parts(item)
        return {kind: outline(parts)}

    text = json.dumps(outline(value)).encode()
    buffers += text, len(text).to_bytes(8)
    return [*buffers, _checksum(buffers, label)]


def decode(data: np.ndarray, label: str) -> Any:
    """Rebuild a value whose arrays are views of these bytes. Raises if they are damaged."""
    if _checksum([data[:-4]], label) != bytes(data[-4:]):
        raise ValueError("the checksum does not match")

    def build(node: dict[str, list]) -> Any:
        [(kind, parts)] = node.items()
        return data[slice(*parts)] if kind == "span" else _BUILDERS[kind](*parts)

    length = int.from_bytes(bytes(data[-12:-4]))
    return json.loads(bytes(data[-12 - length : -12]), object_hook=build)


def _checksum(parts: list[Any], label: str) -> bytes:
    checksum = zlib.crc32(label.encode())
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum.to_bytes(4)


def _parts(value: Any) -> tuple:
    """Return the key of a value's builder, and then that builder's arguments."""
    kind = type(value)
    match value:
        case np.generic():
            return "scalar", np.asarray(value)
        case np.ndarray() if value.dtype == object:
            return "objects", value.shape, list(value.flat)
        case np.ndarray() if value.flags.fnc:
            return "transposed", value.T
        case np.ndarray() if value.dtype.fields is None:
            return "array", value.shape, value.dtype.str, value.ravel().view(np.uint8).data
        case pa.Array() | pa.ChunkedArray():
            return "chunked" if kind is pa.ChunkedArray else "arrow", pa.table([value], [""])
        case pa.Table():
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), value.schema) as writer:
                writer.write_table(value)
            return "table", memoryview(sink.getvalue())
        case bytes():
            return "bytes", memoryview(value)
        case dict():
            return "dict", [list(pair) for pair in value.items()]
    if kind in (frozenset, set, tuple):
        return kind.__name__, list(value)
    if kind not in RECORDS:
        raise TypeError(f"{kind} cannot be cached. Add it to RECORDS.")
    names = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(value)]
    return kind.__name__, *(getattr(value, name) for name in names)
