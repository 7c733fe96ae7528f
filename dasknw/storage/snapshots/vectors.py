"""Deletion vectors: the positions of a file's deleted rows. Delta and Iceberg store them alike."""

import zlib

import numpy as np
from pyroaring import BitMap64

_MAGIC = bytes.fromhex("d1d33964")


def unframed(blob: bytes) -> bytes:
    """Return the vector that a file holds between its length and its checksum."""
    vector = blob[4:-4]
    if blob != len(vector).to_bytes(4) + vector + zlib.crc32(vector).to_bytes(4):
        raise ValueError("a deletion vector fails its checksum")
    return vector


def positions(vector: bytes, count: int) -> np.ndarray:
    """Decode a 64-bit Roaring bitmap, of which the log says that it holds `count` rows."""
    if not vector.startswith(_MAGIC):
        raise ValueError("a deletion vector is in an unknown format")
    rows = BitMap64.deserialize(vector[len(_MAGIC) :])
    if len(rows) != count:
        raise ValueError(f"a deletion vector has {len(rows):,} rows, and the log says {count:,}")
    return np.frombuffer(rows.to_array(), np.int64)
