"""Keeps wild targets, such as fill values, out of validation. One would decide the error."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from dasknw.engine.run import Run
from dasknw.engine.survey import survey
from dasknw.model.columns import Columns, numbers
from dasknw.options import Regression
from dasknw.tuning.folds import edited
from dasknw.tuning.sample import Sample

_FAR = 10  # times as far out as every other value
_FEW = 3  # distinct values: more may be a narrow peak, which tuning must see
_VAST = 1e6  # how much farther out those must be
_SQUARABLE = 1e150


def without_outliers(run: Run, options: Regression, sample: Sample) -> tuple[Run, list[str]]:
    """Return the training rows with wild targets made missing, and a notice for each column."""
    if run.model.variables.classes or options.exposure:  # a large count may have a large exposure
        return run, []
    spread, fences, notices = run.model.training.spread, {}, []
    for name, lows, highs in zip(options.target, spread.low, spread.high, strict=True):
        ends = np.array([lows.min(), highs.max()])  # the sample may have missed them
        values = np.r_[numbers(sample.columns[name]), ends]
        low, high = _fences(values, np.r_[sample.counts, 0, 0], sample.share)
        if wild := [f"{end:g}" for end in ends if not low <= end <= high]:
            fences[name] = low, high
            notices.append(
                f"The target {name!r} holds {' and '.join(wild)}, far from its other values. "
                "Tuning and `diagnose` leave such rows out, but they sway the predictions "
                "near them. If that is a fill value, store it as null or drop it with `filters`."
            )
    if fences:
        fenced = edited(run, partial(_fenced, fences))
        run = survey(fenced.source, options, fenced.executor)
    return run, notices


def _fences(values: np.ndarray, counts: np.ndarray, sampled: float) -> tuple[float, float]:
    """Return limits for the values, set at the first wide gap in their distances from the median.

    A gap must be wider where it is more likely to be real: in a heavy tail, in the part of the
    tail that a sample misses, and when many rows lie beyond it.
    """
    sane = abs(values) <= _SQUARABLE
    values, counts = values[sane], counts[sane]
    distinct = np.unique(values)
    median = distinct[(len(distinct) - 1) // 2] if len(distinct) else 0.0
    distances, rank = np.unique(abs(values - median), return_inverse=True)
    beyond = 1 - np.bincount(rank, counts).cumsum() / max(counts.sum(), 1)
    at = np.arange(max((len(distances) - 1) // 2, 1), len(distances) - 1)
    with np.errstate(over="ignore"):
        tail = distances[at] / distances[np.maximum(at - 10, (at + 1) // 2)]
        gap = _FAR * tail ** (1 - math.log10(sampled)) * (1 + (100 * beyond[at]) ** 2)
        limits = distances[at] * gap * np.where(len(distances) - 1 - at > _FEW, _VAST, 1)
    reach = limits[distances[at + 1] > limits].min(initial=math.inf)
    return max(median - reach, -_SQUARABLE), min(median + reach, _SQUARABLE)


def _fenced(fences: Mapping[str, tuple[float, float]], batch: Columns, at: range) -> Columns:
    columns = {name: numbers(batch[name]) for name in fences if name in batch}
    return {
        name: np.where((fences[name][0] <= y) & (y <= fences[name][1]), y, np.nan)
        for name, y in columns.items()
    }
