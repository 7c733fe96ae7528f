"""Guesses what tuning will choose and how long it will take, from its passes over samples alone."""

from typing import NamedTuple

from dask import system

from dasknw.engine.description import seconds, working_bytes
from dasknw.engine.run import Run
from dasknw.options import Regression
from dasknw.routes.base import READ_NANOSECONDS
from dasknw.tuning.climb import HUGE_ROWS, guesses
from dasknw.tuning.holdout import Holdout
from dasknw.tuning.space import OCTAVE, Point, spaces

_CANDIDATE_SECONDS = 0.004  # that planning and judging one take, however few the rows
_LOOSE = 1e-3  # the `tol` of a search


class Forecast(NamedTuple):
    options: Regression  # with every "auto" resolved
    seconds: float
    working_bytes: int


def forecast(run: Run, options: Regression, reading: float = READ_NANOSECONDS) -> Forecast:
    """Price the passes that a typical search makes over the whole table, around its first guess."""
    holdout = Holdout(run, options).sufficient()
    degrees = spaces(holdout.whole, options, holdout.sample.columns)
    space, point, done = degrees[0], degrees[0].start, True
    if len(holdout.sample) > 2 and holdout.whole.model.training.spread.deviation.any():
        rivals, done = guesses(degrees, holdout)
        space, point = rivals[0].judge.space, rivals[0].point

    axes = range(len(point))
    probes = [space.moved(point, i, point[i] + by * OCTAVE / 2) for i in axes[:8] for by in (-1, 1)]
    passes: list[list[Point]] = [[point, *probes], probes, [point]]
    if holdout.in_memory or holdout.train_rows < HUGE_ROWS:
        passes[0] += [space.start, *(space.widened(point, -OCTAVE * rung) for rung in (1, 2, 4))]
        passes += [[space.moved(point, i, at)] for i in axes[:8] for at in space.windowless(i)[:1]]
    loosened = [[space.options(p).model_copy(update={"tol": _LOOSE}) for p in ps] for ps in passes]
    plans = [holdout.plan(each, rough=_LOOSE) for each in loosened if each and not done]
    sharing = system.CPU_COUNT if holdout.in_memory else 1
    sampling = run.source.rows * len(options.train_columns) * (reading + 6) / 1e9
    exploring = _CANDIDATE_SECONDS * len(degrees) * (40 + 50 * min(len(point), 30))
    searching = sum(seconds(plan, reading) for plan in plans) / sharing
    total = sampling / run.executor.threads + exploring + searching
    return Forecast(space.options(point), total, max(map(working_bytes, plans), default=0))
