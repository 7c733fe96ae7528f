"""Refuses to let Dask match lazy results to other rows by index labels that may repeat.

The labels start again in each file that has no index, and Dask joins by them all the same. It gives
an expression no say in what is built on it or persisted, so two of its methods are wrapped here.
They leave alone whatever does not derive from our results.
"""

from collections.abc import Callable, Iterator
from typing import Any

from dask.dataframe.dask_expr import _expr as dx
from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr._collection import FrameBase
from dask.dataframe.dask_expr._concat import Concat
from dask.dataframe.dask_expr._expr import Expr
from dask.dataframe.dask_expr._merge import JoinRecursive, Merge
from dask.dataframe.dask_expr._reductions import ApplyConcatApply, TreeReduce
from dask.dataframe.dask_expr._shuffle import BaseSetIndexSortValues
from dask.tokenize import tokenize

from dasknw.errors import InputError
from dasknw.estimator.lazy_frames import Parked, Predict, Results

# Only its name outlasts `persist`: one says that it is results, and one which of its columns are.
_PERSISTED, _PERSISTED_BESIDE = "dasknw-results", "dasknw-columns"
# After these, results lie beside their queries in one table, or have labels of another kind.
_RELABELLING = Merge, ApplyConcatApply, TreeReduce, BaseSetIndexSortValues
_SETTLING = dx.Assign, Concat, *_RELABELLING
_JOINING = dx.Elemwise, dx.MaybeAlignPartitions, Concat, Merge, JoinRecursive
_DROPPING = dx.Filter, dx.DropnaFrame, dx.DropnaSeries, dx.Query, dx.Sample
_OWN_INIT, _OWN_POSTPERSIST = FrameBase.__init__, FrameBase.__dask_postpersist__


def predict_partitions(queries: Any, predictor: Any) -> Any:
    return new_collection(Predict(queries.expr, predictor))


def _init(self: FrameBase, expr: Expr) -> None:
    frames = _frames(expr) if isinstance(expr, _JOINING) else []
    if len(frames) > 1 and (_holds_any(frames) or any(map(_taken_back, frames))):
        if isinstance(expr, dx.UFuncAlign) and dx.are_co_aligned(*frames):
            # Dask would forget that a NumPy function's value is aligned with its arguments.
            expr = dx.UFuncElemwise(frames[0], expr.func, expr._meta, True, expr.kwargs, *expr.args)
        if not all(each.known_divisions for each in frames) and _by_label(expr, frames):
            raise InputError(
                "Dask would match these predictions to other rows by index labels, which may "
                "repeat. Predict from the very dataframe that they are to join, and `assign` them "
                "to it. Only then `persist`, filter or repartition."
            )
    _OWN_INIT(self, expr)


def _postpersist(self: FrameBase) -> tuple:
    rebuild, (*state, name) = _OWN_POSTPERSIST(self)
    if _holds_any([self.expr]):
        name = _PERSISTED
    elif tokens := _result_columns(self.expr):
        name = "-".join([_PERSISTED_BESIDE, *sorted(tokens)])
    return rebuild, (*state, name)


def _by_label(join: Expr, frames: list[Expr]) -> bool:
    """Say whether rows are matched by their labels, and not simply paired in order."""
    if isinstance(join, Merge | JoinRecursive):  # whoever joins on a named index means its labels
        by_index = not isinstance(join, Merge) or (join.left_index and join.right_index)
        return by_index and join._meta.index.names == [None]
    if isinstance(join, dx.Assign) or (isinstance(join, Concat) and join.axis != 1):
        return False  # pandas itself refuses to assign by labels that repeat
    if dx.are_co_aligned(*frames):
        return len(set(map(_drops, frames))) > 1
    return not isinstance(join, dx.Elemwise) and max(each.npartitions for each in frames) > 1


def _holds_any(frames: list[Expr]) -> bool:
    """Say whether any derives from results that have not been put beside their queries."""

    def inputs(each: Expr) -> list[Expr]:
        if isinstance(each, dx.Fused):
            return each.exprs[:1]
        if isinstance(each, dx.Filter):
            return [each.frame]
        return [] if isinstance(each, _SETTLING) else _frames(each)

    return any(
        isinstance(each, Results) or each._name.startswith(_PERSISTED)
        for each in _ancestors(frames, inputs)
    )


def _taken_back(frame: Expr) -> bool:
    """Say whether a frame is nothing but results, picked from a table that they had joined."""
    tokens = _result_columns(frame)
    return bool(tokens) and tokens >= set(map(tokenize, frame.columns))


def _result_columns(frame: Expr) -> set[str]:
    """Return a token for each name under which results were put beside their queries."""

    def inputs(each: Expr) -> list[Expr]:
        if isinstance(each, dx.Fused):
            return each.exprs[:1]
        return [] if isinstance(each, _RELABELLING) else _frames(each)[:1]

    tokens = set[str]()
    for each in _ancestors([frame], inputs):
        if each._name.startswith(_PERSISTED_BESIDE):
            tokens.update(each._name.split("-")[2:-1])
        elif isinstance(each, dx.Assign):
            columns = zip(each.keys, each.vals, strict=True)
            tokens |= {tokenize(k) for k, v in columns if isinstance(v, Expr) and _holds_any([v])}
    return tokens


def _drops(frame: Expr) -> frozenset[str]:
    """Name the steps by which a frame has lost some of its source's rows."""
    lineage = _ancestors([frame], lambda each: _frames(each)[:1])
    steps = (each for each in lineage if isinstance(each, _DROPPING))
    return frozenset((s.predicate if isinstance(s, dx.Filter) else s)._name for s in steps)


def _frames(expr: Expr) -> list[Expr]:
    if isinstance(expr, Parked):
        return [expr.frame]
    inputs = expr.frames if isinstance(expr, JoinRecursive) else expr.dependencies()
    return [each for each in inputs if isinstance(each, Expr) and each.ndim]


def _ancestors(frames: list[Expr], inputs: Callable[[Expr], list[Expr]]) -> Iterator[Expr]:
    waiting, seen = list(frames), set()
    while waiting:
        if (each := waiting.pop())._name not in seen:
            seen.add(each._name)
            waiting += inputs(each)
            yield each


FrameBase.__init__ = _init  # type: ignore[method-assign]
FrameBase.__dask_postpersist__ = _postpersist  # type: ignore[method-assign]
