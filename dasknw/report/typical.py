"""A point among the training rows that is none of them, so that a report can be shared."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

_CROWD = 5  # what fewer rows have in common is private
_SECONDS = (86400, 3600, 60, 1)


def typical(
    numeric: Mapping[str, tuple[np.ndarray, int]], labels: Mapping[str, pa.Array]
) -> tuple[dict[str, Any], set[str]]:
    """Return a value for each column, and the columns whose value must not be shown.

    `numeric` gives each column's values, and its ticks in a second if they are times. The medians
    of all rows may lie in a void, so these are of the rows around the most central one.
    """
    columns = [values for values, _ in numeric.values()]
    codes = [_codes(column) for column in labels.values()]
    if not columns and not codes:
        return {}, set()
    rows = len([*columns, *codes][0])
    off_centre = np.zeros(rows) + sum((v.argsort().argsort() / rows - 0.5) ** 2 for v in columns)
    centre = (off_centre + sum(c != np.bincount(c).argmax() for c in codes)).argmin()
    distance = np.zeros(rows) + sum(abs(v - v[centre]) / (_spread(v) or 1) for v in columns)
    mismatches = np.zeros(rows) + sum(c != c[centre] for c in codes)
    near = np.lexsort([distance, mismatches])[: max(2 * _CROWD, min(rows // 10, 100))]

    point: dict[str, Any] = {name: _round(v[near], ticks) for name, (v, ticks) in numeric.items()}
    shared = {name: v == point[name] for name, (v, _) in numeric.items()}
    shared |= {name: c == c[centre] for name, c in zip(labels, codes, strict=True)}
    point |= {name: column[centre : centre + 1] for name, column in labels.items()}
    if rows < _CROWD:
        return point, set(point)
    private = {name for name in labels if shared[name].sum() < _CROWD}
    # The rarest values go unsaid, until the rest describe a crowd or nobody.
    said = sorted(shared.keys() - private, key=lambda name: (shared[name].sum(), name))
    while said and 0 < np.all([shared[name] for name in said], axis=0).sum() < _CROWD:
        private.add(said.pop(0))
    return point, private


def commonest(column: pa.Array) -> pa.Array:
    """Return the labels that are not private, the commonest first."""
    counts = np.bincount(_codes(column))
    return column.unique().take(np.argsort(-counts, kind="stable")[: (counts >= _CROWD).sum()])


def _codes(column: pa.Array) -> np.ndarray:
    return column.dictionary_encode().indices.to_numpy()


def _spread(values: np.ndarray) -> float:
    return np.ptp(np.quantile(values, [0.05, 0.95]))


def _round(values: np.ndarray, ticks_per_second: int) -> float:
    """Return the median, rounded as far as it can be within the middle half of the values."""
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
    if low == high:
        return median
    finest = math.floor(math.log10(high - low)) - 1
    steps: list[float] = [seconds * ticks_per_second for seconds in _SECONDS if ticks_per_second]
    steps += [10.0**power for power in range(min(finest + 3, 308), finest - 1, -1)]
    rounded = (float(f"{round(median / step) * step:.15g}") for step in steps)
    return next((value for value in rounded if low <= value <= high), median)
