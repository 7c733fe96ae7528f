"""How local the windows are, how far apart the rows, and how well they surround the queries."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dasknw.diagnosis.rivals import dimensions
from dasknw.diagnosis.trial import MOST_ROWS, Trial
from dasknw.diagnosis.uniform import cube_span, nearest_in_ball
from dasknw.engine.run import Run
from dasknw.engine.scoring import predict
from dasknw.engine.tasks import READ_ROWS, chunks_for, cut, reading_tasks
from dasknw.model import kernels, results
from dasknw.model.columns import Columns, concatenated, take
from dasknw.model.features import Feature
from dasknw.model.probes import evaluate
from dasknw.model.results import Result
from dasknw.model.statistics.window import Remoteness, Window
from dasknw.sources.base import Chunk, Source
from dasknw.sources.memory import MemorySource

_UNSUPPORTED = (results.EXTRAPOLATED, results.NO_SUPPORT, results.UNSEEN_CATEGORY)


def window(trial: Trial, result: Result) -> dict[str, Any]:
    """Describe the typical held-out row's window."""
    run, widths = trial.holdout.whole, _widths(trial)
    p = dimensions(trial, [f for f, width in widths.items() if width < math.inf])
    rows = trial.median(np.nan_to_num(trial.first(result, "n_effective"))) or 0.0
    share = min(rows / trial.group_rows, 1)
    breadth = _breadth(trial.options.kernel) * (trial.median(_radii(trial, result)) or 0)
    if kernels.has_pole(trial.options.kernel) and not trial.options.neighbors:
        breadth = math.inf
    spans = {}
    for feature, width in widths.items() if not trial.variables.metric.one_bandwidth else ():
        for name in filter(trial.sample.__contains__, feature.columns):
            low, high = run.model.training.ranges[name]
            extent = min(high - low, feature.period * feature.raw_unit or math.inf)
            spans[name] = min(breadth * width / extent, 1.0) if width < math.inf else 1.0
    return {
        "dimensions": p,
        "rows": rows,
        "share_of_rows": share,
        "span": spans,
        "uniform_span": cube_span(share, p) if p else None,
        "rows_to_halve": run.model.rows * 2**p if p else None,
    }


def spacing(trial: Trial, nearest: Result) -> dict[str, Any]:
    """Describe the gaps between rows, from the result of `rivals.nearest_neighbor`."""
    p = dimensions(trial, trial.variables.continuous)
    return {
        "dimensions": p,
        "nearest_row": trial.median(trial.first(nearest, "radius")) if p else None,
        "uniform_nearest_row": nearest_in_ball(trial.group_rows, p) if p else None,
        "density": trial.group_rows ** (1 / p) if p else None,
    }


def support(run: Run, trial: Trial, result: Result, queries: Source | None) -> dict[str, Any]:
    """Judge a sample of the queries or, if there are none, the held-out rows."""
    columns, counts, kind = trial.columns, trial.counts, "held-out rows"
    if queries and queries.rows:
        columns, kind = _sample(run, queries, trial.options.query_columns), "queries"
        extra = [Window(), Remoteness()]
        [result] = predict(run, [trial.options], MemorySource(columns), extra=extra)
        counts = np.ones(len(trial.first(result, "status")))
    status, radii = trial.first(result, "status"), _radii(trial, result)
    edge = np.zeros(len(counts), bool)
    for feature, width in _widths(trial).items():
        if width < math.inf and not feature.period:
            for name, values in feature.values(columns).items():
                low, high = run.model.training.ranges[name]
                edge |= (np.minimum(values - low, high - values) < width * radii) & (low < high)

    def share(which: np.ndarray) -> float:
        return float(np.average(which, weights=counts))

    return {
        "of": kind,
        "near_edge": None if trial.variables.metric.one_bandwidth else share(edge),
        "unsupported": share(np.isin(status, _UNSUPPORTED)),
        "missing_feature": share(status == results.MISSING_FEATURE),
    }


def _widths(trial: Trial) -> dict[Feature, float]:
    """Return the continuous features' bandwidths, in the units of their raw values."""
    widths = trial.variables.bandwidths(trial.options)
    return {f: (widths[f.name] or math.inf) * f.raw_unit for f in trial.variables.continuous}


def _radii(trial: Trial, result: Result) -> np.ndarray:
    radii = trial.first(result, "radius")
    return radii if trial.options.neighbors else np.ones_like(radii)


def _breadth(kernel: str | Callable[..., Any]) -> float:
    """Return the width, in bandwidths, of a flat window that holds as many effective rows."""
    if kernels.has_pole(kernel):  # whose square has no integral. Take the neighbours' whole window
        return 2.0
    distances = np.arange(0.005, 20, 0.01).tolist()
    heights = np.array(
        [evaluate(kernel, [u]) if callable(kernel) else kernels.value(kernel, u) for u in distances]
    )
    return float(0.02 * heights.sum() ** 2 / (heights @ heights))


def _sample(run: Run, queries: Source, names: Sequence[str]) -> Columns:
    executor, share = run.executor, MOST_ROWS / 4 / queries.rows
    chunks, tasks = chunks_for(queries, reading_tasks(queries, executor), cached=False)
    refs = [
        executor.submit(
            _thinned, queries.send(part, executor), names, share, seed, stage="Sampling queries"
        )
        for seed, part in enumerate(cut(chunks, tasks))
    ]
    return concatenated([part for found in executor.gather(refs) for part in found])


def _thinned(
    chunks: Sequence[Chunk], names: Sequence[str], share: float, seed: int
) -> list[Columns]:
    rng = np.random.default_rng(seed)
    return [
        take(batch, kept)
        for chunk in chunks
        for batch in chunk.read(names, READ_ROWS)
        if len(kept := np.flatnonzero(rng.random(len(batch[names[0]])) < share))
    ]
