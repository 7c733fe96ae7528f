"""Opens the pickles of version 0.1.0, which name classes that no longer exist.

Each such object is read into a stand-in. The estimator's options and training rows are taken from
those, and put in pickle format 1, which every later release reads.
"""

import os
import pickle
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from joblib.numpy_pickle import NumpyUnpickler
from joblib.numpy_pickle_utils import _validate_fileobject_and_memmap as decompressed

from dasknw.estimator.regressor import KernelRegressor
from dasknw.model.columns import Column, packed
from dasknw.options import Regression
from dasknw.sources.arrays import Picks, take_columns

_KEPT = {
    ("dasknw.estimator", "KernelRegressor"): KernelRegressor,
    ("dasknw.options.regression", "Regression"): Regression,
}


def load_pickle(path: str | os.PathLike[str]) -> Any:
    """Open a `pickle` or `joblib` file that holds estimators of version 0.1.0, or of a later one.

    Like any pickle it can run code, so open only files that you trust.
    """
    with open(path, "rb") as file, decompressed(file, file.name) as (stream, _):
        return _Unpickler(file.name, stream, ensure_native_byte_order=True).load()


class _StandIn:
    """Gets the attributes of an object whose class is gone."""

    def __init__(self, *fields: Any) -> None:
        pass


class _Fields(tuple):
    """The same for a named tuple."""

    def __new__(cls, *fields: Any) -> "_Fields":
        return super().__new__(cls, fields)


class _Unpickler(NumpyUnpickler):
    """joblib's reader also reads plain pickles."""

    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith("dasknw.") or module == "dasknw.errors":
            return super().find_class(module, name)
        return _KEPT.get((module, name), _Fields if name in ("Spread", "Covariance") else _StandIn)

    def load_build(self) -> None:
        """Update an object's state before the object gets it."""
        instance, state = self.stack[-2:]
        if isinstance(instance, Regression):
            self.stack[-1] = Regression(**state["__dict__"]).__getstate__()
        elif isinstance(instance, KernelRegressor) and "_format" not in state:
            self.stack[-1] = _migrated(state)
        super().load_build()

    dispatch = NumpyUnpickler.dispatch | {pickle.BUILD[0]: load_build}


def _migrated(old: dict[str, Any]) -> dict[str, Any]:
    state = {name: old[name] for name in old.keys() - {"_training", "_trained_on_dask"}}
    if "_training" not in old:
        return state | {"_format": 1}
    source, features = old["_training"].source, old["_training"].variables.features
    lazy, held = _tables(source._chunks) if old["_trained_on_dask"] else ([], source._columns)
    # Since 0.1.0, a target of 0 and 1 is clipped, dates as text must be declared as labels,
    # and a dictionary of numbers holds labels. The model keeps the reading that it was fitted with.
    labelled = [feature.name for feature in features if feature.kind == "categorical"]
    measured = held.keys() - {*labelled, *old["options_"].ordinal}
    return state | {
        "_format": 1,
        "options_": dict(old["options_"]) | {"family": "gaussian", "categorical": labelled},
        "_lazy": lazy,
        "_held": {n: packed(_decoded(c) if n in measured else c) for n, c in held.items()},
        "_columns": (old["_columns"], old["_columns"] if "feature_names_in_" in old else None),
        "_targets": (list(old["_targets"]), None),
        "_digest": None,
        "_functions": {},
    }


def _decoded(column: Column) -> Column:
    if isinstance(column, np.ndarray) or not pa.types.is_dictionary(column.type):
        return column
    return column.cast(column.type.value_type)


def _tables(chunks: Sequence[Any]) -> tuple[list[tuple[Any, Picks]], dict[str, Column]]:
    """Return the Dask collections and the columns in memory that these chunks were cut from."""
    lazy, rows = [], tuple(chunk.rows for chunk in chunks)
    held: dict[str, Column] = {}
    for at, picks in enumerate(chunks[0].picks):
        pieces = [chunk.pieces[at] for chunk in chunks]
        if pieces[0].key == "data":
            parts = [piece.tasks["data"].value for piece in pieces]
            whole = np.concatenate(parts) if isinstance(parts[0], np.ndarray) else pd.concat(parts)
            held |= take_columns(whole, picks)
        else:
            lazy.append((_collection(pieces, rows), picks))
    return lazy, held


def _collection(pieces: Sequence[Any], rows: tuple[int, ...]) -> Any:
    """Join the partitions' tasks. The first partition is computed, to learn its type."""
    import dask.array as da
    import dask.dataframe as dd
    from dask.delayed import Delayed
    from dask.task_spec import Alias

    graph = dict(pieces[0].graph)
    for piece in pieces:
        graph |= piece.tasks or {}
    keys, name = [piece.key for piece in pieces], f"training-{uuid.uuid4().hex}"
    first = Delayed(keys[0], graph).compute()
    if not isinstance(first, np.ndarray):
        return dd.from_graph(graph, first.iloc[:0], (None,) * (len(keys) + 1), keys, name)
    for at, key in enumerate(keys):
        block = (name, at, 0)[: 1 + first.ndim]
        graph[block] = Alias(block, key)
    return da.Array(graph, name, (rows, *((size,) for size in first.shape[1:])), meta=first[:0])
