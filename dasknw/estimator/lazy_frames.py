"""Results as an expression on the queries' dataframe, so that Dask keeps the two aligned.

Dask pairs the partitions of frames that derive from one source, and rewrites them alike.
"""

from functools import cached_property
from typing import Any

import pandas as pd
from dask.dataframe.dask_expr._concat import ConcatIndexed
from dask.dataframe.dask_expr._expr import (
    Blockwise,
    Elemwise,
    Expr,
    Filter,
    MapPartitions,
    Partitions,
    PartitionsFiltered,
)
from dask.task_spec import Task, TaskRef

from dasknw.executors.spill import OnDisk
from dasknw.sources.pieces import Piece


def _itself(value: Any) -> Any:
    return value


class Results(Expr):
    _parameters = ["frame", "predictor"]  # noqa: RUF012

    @cached_property
    def _meta(self) -> pd.DataFrame | pd.Series:
        form = self.predictor.form
        return form.build(form.shown.empty(), self.frame._meta.index)

    @property
    def _projection_columns(self) -> list:
        """The columns read. Readers that share them are given the same partitions."""
        return self.frame.columns

    def _divisions(self) -> tuple:
        return self.frame.divisions


class Predict(Results, Blockwise):
    """To the optimiser, a function of each partition."""

    def _lower(self) -> Expr:
        tasks = PredictTasks(*self.operands)
        return Late(tasks) if self.predictor.exchanges(self.npartitions) else tasks


class PredictTasks(Results):
    """Many tasks for each partition, made once the optimiser has settled the partitions."""

    def _simplify_up(self, parent: Expr, dependents: Any) -> Expr | None:
        if isinstance(parent, Partitions):
            return PredictTasks(Partitions(self.frame, parent.partitions), self.predictor)
        return None

    def _layer(self) -> dict:
        pieces = [Piece((self.frame._name, at), None, {}) for at in range(self.npartitions)]
        chunks = self.predictor.queries.chunks_of(pieces)
        return self.predictor.graph(chunks, self.__dask_keys__(), self.deterministic_token)


class ArrayResults(PartitionsFiltered):
    """Results as a dataframe, for queries in an array."""

    _parameters = ["predictor", "_partitions"]  # noqa: RUF012

    @cached_property
    def _meta(self) -> pd.DataFrame:
        return self.predictor.form.build(self.predictor.form.shown.empty(), None)

    def _divisions(self) -> tuple:
        return (None,) * (len(self.predictor.queries.partitions) + 1)

    def _layer(self) -> dict:
        chunks = [self.predictor.queries.partitions[at] for at in self._partitions]
        return self.predictor.graph(chunks, self.__dask_keys__(), self.deterministic_token)


class Late(Blockwise):
    """Marks a frame that has no partition until all the queries have been read.

    Dask would hold in memory every partition that waits to be paired with it, such as those to
    which results are assigned. So the mark moves up through each pairing, and parks the others.
    """

    _parameters = ["frame"]  # noqa: RUF012
    operation = staticmethod(_itself)

    def _simplify_up(self, parent: Expr, dependents: Any) -> Expr | None:
        if not isinstance(parent, Elemwise | Filter | MapPartitions | ConcatIndexed):
            return None
        own = _predictions(self)

        def prompt(operand: Any) -> Any:
            if not (isinstance(operand, Expr) and operand.ndim):
                return operand
            if own & _predictions(operand) or operand.npartitions != self.npartitions:
                return operand.frame if isinstance(operand, Late) else operand
            return Parked(operand, self.frame)

        return Late(type(parent)(*map(prompt, parent.operands)))


class Parked(Expr):
    """A frame whose partitions wait on disk for those of another."""

    _parameters = ["frame", "awaited"]  # noqa: RUF012

    @property
    def _meta(self) -> Any:
        return self.frame._meta

    def _divisions(self) -> tuple:
        return self.frame.divisions

    def _simplify_up(self, parent: Expr, dependents: Any) -> Expr | None:
        if isinstance(parent, Partitions):
            return Parked(*(Partitions(each, parent.partitions) for each in self.operands))
        return None

    def _layer(self) -> dict:
        tasks, each = [], (frame.__dask_keys__() for frame in (self, *self.operands))
        for at, (key, own, awaited) in enumerate(zip(*each, strict=True)):
            held = Task((f"parking-{self.deterministic_token}", at), OnDisk, TaskRef(own))
            tasks += [held, Task(key, _loaded, held.ref(), TaskRef(awaited))]
        return {task.key: task for task in tasks}


def _loaded(held: OnDisk, _: Any) -> Any:
    return held.load()


def _predictions(frame: Expr) -> set[str]:
    return {each.predictor.token for each in frame.find_operations(Results)}
