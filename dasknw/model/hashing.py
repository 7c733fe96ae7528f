"""Hashes of rows' values, which are the same in every file, batch and process."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from dasknw.model import columns as convert
from dasknw.model.columns import TIMES, Column, Columns, sort_of
from dasknw.model.variables import Variables

_ODD = np.uint64(0x9E3779B97F4A7C15)


def hashes(variables: Variables, columns: Columns, names: Iterable[str]) -> np.ndarray:
    """Return a 64-bit hash of each row's values in these columns."""
    keys = np.full(len(next(iter(columns.values()))), _ODD)
    for name in names:
        for word in _words(columns[name], variables.types[name]):
            keys ^= word.view(np.uint64)
            _stir(keys)
    _stir(keys)
    return keys


def _stir(keys: np.ndarray) -> None:
    keys ^= keys >> np.uint64(32)
    keys *= _ODD


def _words(column: Column, type_: pa.DataType) -> Sequence[np.ndarray]:
    if sort_of(type_) == "text":
        from pandas.util import hash_array

        coded = convert.arrow(column).cast(pa.large_binary()).fill_null(b"").dictionary_encode()
        labels = hash_array(coded.dictionary.to_numpy(zero_copy_only=False), categorize=False)
        return [labels[coded.indices.to_numpy()]]
    exact = sort_of(type_) in TIMES or type_ in (pa.int64(), pa.uint64())
    return convert.instants(column) if exact else [convert.numbers(column)]


def hash_codes(variables: Variables, names: Iterable[str], columns: Columns) -> np.ndarray:
    """Return 53 bits of each row's hash, which float64 holds exactly."""
    return (hashes(variables, columns, names) >> np.uint64(11)).astype(float)
