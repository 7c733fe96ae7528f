"""Tables for searching long lists of labels, each of which lasts as long as its list.

Arrow hashes a whole list for every search, so a job with many groups would pay for all of them in
each batch of rows.
"""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from dasknw.simd.compiler import BytesIn, Indices, IndicesIn, compiled

TYPES = pa.int64(), pa.large_binary()
_tables: dict[int, dict[Callable, Any]] = {}  # by the id of a list


def positions_in(array: pa.Array, known: pa.Array) -> np.ndarray:
    """Return each label's position in `known`, or -1. A null's position means nothing."""
    return _probe(*_spelt(array), *_spelt(known), kept(known, _slots), False)


def kept(known: pa.Array, build: Callable[[pa.Array], Any]) -> Any:
    """Return `build(known)`, which is called once for each list."""
    if (tables := _tables.get(id(known))) is None:
        tables = _tables[id(known)] = {}
        weakref.finalize(known, _tables.pop, id(known), None)
    if build not in tables:
        tables[build] = build(known)
    return tables[build]


def _slots(known: pa.Array) -> np.ndarray:
    slots = np.full(2 << len(known).bit_length(), -1)
    _probe(*_spelt(known), *_spelt(known), slots, True)
    return slots


def _spelt(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels' bytes, and where each starts and ends. Numbers need no such edges."""
    data = np.frombuffer(array.buffers()[-1] or b"", np.uint8)
    if array.type == pa.int64():
        return data[8 * array.offset :][: 8 * len(array)], np.zeros(0, np.int64)
    return data, np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, 8 * array.offset)


@compiled
def _probe(
    data: BytesIn,
    edges: IndicesIn,
    known: BytesIn,
    known_edges: IndicesIn,
    slots: Indices,
    inserts: bool,
) -> Indices:
    """Search by linear probing from each label's FNV-1a hash. A slot holds a position, or -1."""
    text, mask = len(edges) > 0, len(slots) - 1
    found = np.empty(len(edges) - 1 if text else len(data) // 8, np.int64)
    for label in range(len(found)):
        start = edges[label] if text else 8 * label
        size = edges[label + 1] - start if text else 8
        mixed = np.int64(0x4BF29CE484222325)
        for at in range(size):
            mixed = (mixed ^ np.int64(data[start + at])) * 0x100000001B3
        slot = (mixed ^ mixed >> 32) & mask
        while slots[slot] >= 0:
            other, same = slots[slot], 0
            first = known_edges[other] if text else 8 * other
            if not text or known_edges[other + 1] - first == size:
                while same < size and data[start + same] == known[first + same]:
                    same += 1
                if same == size:
                    break
            slot = (slot + 1) & mask
        if inserts and slots[slot] < 0:
            slots[slot] = label
        found[label] = slots[slot]
    return found
