"""Which of some consecutive rows a table has deleted, small enough to travel with a chunk."""

import zlib
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa


class Deletions(NamedTuple):
    rows: int  # deleted or not
    count: int  # type: ignore[assignment]
    packed: bytes  # a compressed bit for each row, set if it is kept

    @classmethod
    def of(cls, kept: np.ndarray) -> Self | None:
        if not (count := len(kept) - int(np.count_nonzero(kept))):
            return None
        return cls(len(kept), count, zlib.compress(np.packbits(kept, bitorder="little").data, 1))

    def kept(self) -> pa.BooleanArray:
        bits = pa.py_buffer(zlib.decompress(self.packed))
        return pa.BooleanArray.from_buffers(pa.bool_(), self.rows, [None, bits])
