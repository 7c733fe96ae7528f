"""Narrows a tuned window until the held-out rows fall below each quantile as often as they should.

The best window for the mean mixes outcomes whose centres differ, which blunts a sharp tail. A
narrower one costs the mean little, as its error is flat around the optimum.
"""

import numpy as np

from dasknw.model.results import Result
from dasknw.model.statistics import predictions_only
from dasknw.model.statistics.quantiles import quantile_names
from dasknw.tuning.holdout import Holdout
from dasknw.tuning.space import OCTAVE, Point, Space

_NARROWINGS = 4  # of half an octave each
_LEAST_TAIL = 20  # held-out rows expected beyond a quantile, without which it has no say
_CLOSE = 0.1  # of a tail's share


def calibrated(space: Space, point: Point, holdout: Holdout) -> Point:
    """Narrow the window by steps, while a tail is off and the step brings it closer."""
    levels = [p for p in space.base.quantiles if min(p, 1 - p) * len(holdout.counts) >= _LEAST_TAIL]
    if not levels or holdout.validation.name == "aicc":  # which holds no row out
        return point

    def miss(point: Point) -> float:
        options = predictions_only(space.options(point)).model_copy(
            update={"quantiles": (*levels,)}
        )
        [result] = holdout.predict([options])
        names = zip(quantile_names(options), levels, strict=True)
        return max(_miss(holdout, result, name, level) for name, level in names)

    least = miss(point)
    for _ in range(_NARROWINGS):
        narrower = space.widened(point, -OCTAVE / 2)
        if least <= _CLOSE or narrower == point or (found := miss(narrower)) >= least:
            break
        point, least = narrower, found
    return point


def _miss(holdout: Holdout, result: Result, name: str, level: float) -> float:
    """Return how far a quantile's share is from its level, in shares of its tail.

    Rows that tie with the quantile may count on either side. Those that got none are misses.
    """
    quantile, y = holdout.stacked(result, name), holdout.targets
    weights = np.isfinite(y) * holdout.weights
    below, above = (
        (weights * side).sum(axis=1) / weights.sum(axis=1).clip(1e-300)
        for side in (y < quantile, y > quantile)
    )
    lost = (weights * np.isnan(quantile)).sum() / weights.sum()
    off = np.maximum(below - level, above - (1 - level)).clip(0).max()
    return float(off + lost) / min(level, 1 - level)
