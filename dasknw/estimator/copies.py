"""Copies the training columns, so that a fitted model does not change with the user's arrays."""

from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import as_strided

from dasknw.executors.threads import Threads
from dasknw.model.columns import Column
from dasknw.sources.arrays import Picks
from dasknw.sources.frames import Tables, is_frame, picked

_SHARED_VALUES = 1 << 20  # a smaller copy is over before threads would start
_BLOCK_VALUES = 1 << 16  # rows of a matrix stay in the processor's cache for all their columns


def owned_columns(tables: Tables) -> dict[str, Column]:
    """Return the picked columns in memory of their own, each one contiguous."""
    columns = picked(tables)
    converted = {name for table, picks in tables for name in _from_objects(table, picks)}
    borrowed = {name: column for name, column in columns.items() if name not in converted}
    if sum(map(len, borrowed.values())) < _SHARED_VALUES:
        return columns | {name: _copy(column) for name, column in borrowed.items()}
    plain = {name: column for name, column in borrowed.items() if isinstance(column, np.ndarray)}
    others = {name: column for name, column in borrowed.items() if name not in plain}
    return columns | _copies(plain, others)


def _from_objects(table: Any, picks: Picks) -> list[str]:
    """Name the columns that were Python objects, whose conversion was a copy already."""
    if not is_frame(table):
        return list(picks) if table.dtype == object else []
    objects = (table.dtypes == np.dtype(object)).to_numpy()
    return [name for name, at in picks.items() if objects[at]]


def _copies(plain: dict[str, np.ndarray], others: dict[str, Any]) -> dict[str, Column]:
    matrices = dict(_matrices(plain))
    outs = [np.empty(matrix.shape, matrix.dtype) for matrix in matrices.values()]
    copies = dict(zip(chain(*matrices), chain(*outs), strict=True))
    step = max(_BLOCK_VALUES // max(map(len, matrices), default=1), 512)

    def fill(starts: np.ndarray) -> None:
        for start in starts:
            for out, matrix in zip(outs, matrices.values(), strict=True):
                out[:, start : start + step] = matrix[:, start : start + step]

    with Threads() as threads:
        refs = [threads.submit(_copy, column) for column in others.values()]
        starts = np.arange(0, max(map(len, plain.values()), default=0), step)
        refs += [threads.submit(fill, s) for s in np.array_split(starts, 4 * threads.threads)]
        return dict(zip(others, threads.gather(refs), strict=False)) | copies


def _matrices(plain: dict[str, np.ndarray]) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
    """View each run of columns that lie side by side in memory as one (columns, rows) array.

    A call for each column of a block would leave the threads queueing for Python's lock.
    """

    def origin(item: tuple[int, str]) -> tuple:
        at, column = item[0], plain[item[1]]
        return column.ctypes.data - at * column.itemsize, column.strides, column.dtype

    for _, run in groupby(enumerate(plain), origin):
        names = tuple(name for _, name in run)
        first = plain[names[0]]
        yield names, as_strided(first, (len(names), len(first)), (first.itemsize, *first.strides))


def _copy(column: Column) -> Column:
    """Arrow never changes an array, but it may lie in the buffer of a NumPy array."""
    if isinstance(column, np.ndarray):
        return column.copy()
    if isinstance(column, pa.ChunkedArray):
        return pa.chunked_array(map(_copy, column.chunks), column.type)
    if isinstance(column, pa.DictionaryArray):
        parts = _copy(column.indices), _copy(column.dictionary)
        return pa.DictionaryArray.from_arrays(*parts, ordered=column.type.ordered, safe=False)
    return pa.concat_arrays([column])
