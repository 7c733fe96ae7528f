"""Predictions for Dask queries, as a collection with the same partitions that is not computed."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key

from dasknw.engine.blocks import Outcome, submit_blocks
from dasknw.engine.plan import Plan, make_plan
from dasknw.engine.run import Run
from dasknw.engine.scoring import exchanges, submit_exchanged
from dasknw.estimator.answers import Form, ResultFrame
from dasknw.executors.lazy import Lazy, graph_of
from dasknw.model.fitted import Model
from dasknw.model.results import Result
from dasknw.options import Regression
from dasknw.sources.arrays import Picks
from dasknw.sources.base import Source
from dasknw.sources.collections import CollectionSource, ParkedChunk, PartitionChunk
from dasknw.sources.pieces import is_array, pieces_of


@dataclass(frozen=True, repr=False)
class Predictor:
    """Makes the tasks that answer for some partitions."""

    plan: Plan
    queries: CollectionSource
    form: Form
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __dask_tokenize__(self) -> str:
        return self.token

    def exchanges(self, partitions: int) -> bool:
        """Say whether this many partitions must all be read before any has its results."""
        return exchanges(self.plan, partitions)

    def graph(self, chunks: Sequence[PartitionChunk], keys: Sequence[Key], token: str) -> dict:
        """Return a graph with each chunk's result under its key, and `token` in the other keys."""
        sink, lazy = partial(_build, self.form), cast(Lazy, self.plan.run.executor).named(token)
        if self.exchanges(len(chunks)):
            loaded = [lazy.submit(_parked, self.queries.send([each], lazy)) for each in chunks]
            refs = submit_exchanged(self.plan, sink, lazy, loaded)
        else:
            refs = submit_blocks(self.plan, sink, lazy, [(chunk,) for chunk in chunks])
        results = dict(zip(keys, refs, strict=True))
        tasks = {key: Task(key, _value, TaskRef(node.key)) for key, node in results.items()}
        return graph_of(results.values()) | tasks


class _Results(MaterializedLayer):
    """An array's tasks. If only some blocks are wanted, they get a graph without the others."""

    def __init__(self, predictor: Predictor, chunks: dict[Key, PartitionChunk]) -> None:
        self._predictor, self._chunks = predictor, chunks
        token = tokenize(predictor, list(chunks))
        super().__init__(predictor.graph(list(chunks.values()), list(chunks), token))

    def cull(self, keys: set[Key], all_hlg_keys: Any) -> Any:
        wanted = {key: chunk for key, chunk in self._chunks.items() if key in keys}
        if 0 < len(wanted) < len(self._chunks) and self._predictor.exchanges(len(self._chunks)):
            return _Results(self._predictor, wanted).cull(keys, all_hlg_keys)
        return super().cull(keys, all_hlg_keys)


def predict_lazily(
    model: Model, rows: Source, options: Regression, collection: Any, picks: Picks, form: Form
) -> Any:
    source = CollectionSource.of_queries(collection, picks, model.schema)
    plan = make_plan(Run(model, rows, Lazy.for_later()), [options], source)
    if not is_array(collection):
        from dasknw.estimator.lazy_joins import predict_partitions

        return predict_partitions(collection, Predictor(plan, source, form.labelled()))
    source = CollectionSource(source.schema, source.chunks_of(*pieces_of([collection])))
    if not isinstance(form, ResultFrame):
        return _as_array(Predictor(plan, source, form), collection.chunks[0])
    from dask.dataframe.dask_expr import new_collection

    from dasknw.estimator.lazy_frames import ArrayResults

    return new_collection(ArrayResults(Predictor(plan, source, form), None))


def _as_array(predictor: Predictor, lengths: tuple[float, ...]) -> Any:
    import dask.array as da

    form, name = predictor.form, f"predict-{predictor.token}"
    meta, chunks = form.build(form.shown.empty(), None), enumerate(predictor.queries.partitions)
    layer = _Results(predictor, {(name, at, *[0] * (meta.ndim - 1)): c for at, c in chunks})
    graph = HighLevelGraph({name: layer}, {name: set()})
    return da.Array(graph, name, (lengths, *((size,) for size in meta.shape[1:])), meta.dtype)


def _parked(chunks: Sequence[PartitionChunk]) -> list[ParkedChunk]:
    return [chunk.parked() for chunk in chunks]


def _value(outcome: Outcome) -> Any:
    return outcome.values[0]


def _build(form: Form, _: int, chunks: Sequence[Any], results: list[Result]) -> Any:
    [chunk], [result] = chunks, results
    return form.build(result, chunk.labels)
