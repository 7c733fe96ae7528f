"""Predictions for Dask queries, as a collection with the same partitions that is not computed."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from dask.task_spec import Task, TaskRef
from dask.typing import Key

from dasknw.engine.blocks import Outcome, submit_blocks
from dasknw.engine.plan import Plan, make_plan
from dasknw.engine.run import Run
from dasknw.estimator.answers import Form, ResultFrame
from dasknw.executors.lazy import Lazy, graph_of
from dasknw.model.fitted import Model
from dasknw.model.results import Result
from dasknw.options import Regression
from dasknw.sources.arrays import Picks
from dasknw.sources.base import Chunk, Source
from dasknw.sources.collections import CollectionSource
from dasknw.sources.pieces import Piece, is_array, pieces_of


@dataclass(frozen=True, repr=False)
class Predictor:
    """Makes the tasks that answer for some partitions."""

    plan: Plan
    queries: CollectionSource
    form: Form
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __dask_tokenize__(self) -> str:
        return self.token

    def graph(self, pieces: Sequence[Piece], keys: Sequence[Key], token: str) -> dict:
        """Return a graph with each piece's result under its key, and `token` in the other keys."""
        blocks: list[tuple[Chunk, ...]] = [(chunk,) for chunk in self.queries.chunks_of(pieces)]
        sink = partial(_build, self.form)
        nodes = list(submit_blocks(self.plan, sink, Lazy(token=token), blocks))
        results = zip(keys, nodes, strict=True)
        return graph_of(nodes) | {key: Task(key, _value, TaskRef(n.key)) for key, n in results}


def predict_lazily(
    model: Model, rows: Source, options: Regression, collection: Any, picks: Picks, form: Form
) -> Any:
    source = CollectionSource.of_queries(collection, picks)
    plan = make_plan(Run(model, rows, Lazy()), [options], source)
    if is_array(collection):
        return _from_graph(collection, Predictor(plan, source, form))
    from dasknw.estimator.lazy_joins import predict_partitions

    return predict_partitions(collection, Predictor(plan, source, form.labelled()))


def _from_graph(collection: Any, predictor: Predictor) -> Any:
    [pieces], form = pieces_of([collection]), predictor.form
    name, meta = f"predict-{predictor.token}", form.build(form.shown.empty(), None)
    across = () if isinstance(form, ResultFrame) else meta.shape[1:]
    keys: list[Key] = [(name, at, *(0 for _ in across)) for at in range(len(pieces))]
    graph = predictor.graph(pieces, keys, predictor.token)
    if isinstance(form, ResultFrame):
        import dask.dataframe as dd

        return dd.from_graph(graph, meta, (None,) * (len(keys) + 1), keys, "predict")
    import dask.array as da

    return da.Array(graph, name, (collection.chunks[0], *((size,) for size in across)), meta.dtype)


def _value(outcome: Outcome) -> Any:
    return outcome.values[0]


def _build(form: Form, _: int, chunks: Sequence[Any], results: list[Result]) -> Any:
    [chunk], [result] = chunks, results
    rows = len(next(iter(result.values())))
    return form.build(result, chunk.index(rows))
