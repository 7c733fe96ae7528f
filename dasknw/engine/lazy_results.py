"""Predictions for Dask queries, as a collection with the same partitions that is not computed."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from dask.task_spec import Task

from dasknw.engine.answers import Columns, Form, Predictions
from dasknw.engine.lazy import Lazy, graph_of
from dasknw.engine.planning import make_plan
from dasknw.engine.scoring import submit_blocks
from dasknw.engine.training import Training
from dasknw.model.results import Result
from dasknw.options import Regression
from dasknw.sources.collections import CollectionSource, is_array
from dasknw.sources.frames import Picks


def predict_lazily(
    training: Training, options: Regression, queries: tuple[Any, Picks], form: Form
) -> Any:
    source = CollectionSource([queries])
    plan = make_plan(replace(training, executor=Lazy()), [options], source)
    blocks = list(submit_blocks(plan, partial(_build, form)))
    name = f"predict-{uuid.uuid4().hex}"
    across = (0,) if isinstance(form, Predictions) and not form.flat else ()
    keys = [(name, at, *across) for at in range(len(blocks))]
    graph = graph_of(blocks)
    for key, block in zip(keys, blocks, strict=True):
        graph[key] = Task(key, itemgetter(0), block.task.ref())
    collection, _ = queries
    if isinstance(form, Predictions):
        import dask.array as da

        rows = collection.chunks[0] if is_array(collection) else (np.nan,) * len(keys)
        return da.Array(graph, name, (rows,) if form.flat else (rows, (len(form.names),)), float)

    import dask.dataframe as dd

    if is_array(collection):
        return dd.from_graph(graph, form.empty(None), (None,) * (len(keys) + 1), keys, "predict")
    meta = form.empty(collection._meta.index)
    return dd.from_graph(graph, meta, collection.divisions, keys, "predict")


def _build(form: Form, _: int, chunks: Sequence[Any], results: list[Result]) -> Any:
    [chunk], [result] = chunks, results
    rows = len(next(iter(result.values())))
    return form.build(result, chunk.index(rows) if isinstance(form, Columns) else None)
