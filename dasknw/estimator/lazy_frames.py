"""Results as an expression on the queries' dataframe, so that Dask keeps the two aligned.

Dask pairs the partitions of frames that derive from one source, and rewrites them alike.
"""

from functools import cached_property
from typing import Any

import pandas as pd
from dask.dataframe.dask_expr._expr import Blockwise, Expr, Partitions

from dasknw.sources.pieces import Piece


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
        return PredictTasks(*self.operands)


class PredictTasks(Results):
    """Many tasks for each partition, made once the optimiser has settled the partitions."""

    def _simplify_up(self, parent: Expr, dependents: Any) -> Expr | None:
        if isinstance(parent, Partitions):
            return PredictTasks(Partitions(self.frame, parent.partitions), self.predictor)
        return None

    def _layer(self) -> dict:
        pieces = [Piece((self.frame._name, at), None, {}) for at in range(self.npartitions)]
        return self.predictor.graph(pieces, self.__dask_keys__(), self.deterministic_token)
