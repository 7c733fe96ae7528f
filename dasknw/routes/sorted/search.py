"""Finds where a query's past, neighbours and pieces of the kernel end, among sorted rows.

Each search gallops from the last query's answer, so sorted queries take a step or two each.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from dasknw.routes.sorted.order import Keys
from dasknw.simd.compiler import IndicesIn, Matrix, MatrixIn, borrowing, compiled


def _search(precedes: Callable[..., bool]) -> Any:
    """Make a search for the first row from `low` to `high` of which `precedes` is false."""

    def search(rows: np.ndarray, low: int, high: int, hint: int, sought: tuple) -> int:
        step, hint = 1, min(max(hint, low), high)
        if hint < high and precedes(rows, hint, sought):
            low = hint + 1
            while low + step <= high and precedes(rows, low + step - 1, sought):
                low, step = low + step, 2 * step
            high = min(high, low + step - 1)
        else:
            high = hint
            while high - step >= low and not precedes(rows, high - step, sought):
                high, step = high - step, 2 * step
            low = max(low, high - step + 1)
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if precedes(rows, middle, sought) else (low, middle)
        return low

    return borrowing(search)


@_search
@borrowing
def end_of_past(rows: np.ndarray, row: int, sought: tuple) -> bool:
    time, coarse, fine = sought
    return (rows[row, time] - coarse) + (rows[row, time + 1] - fine) < 0


@_search
@borrowing
def start_of_piece(rows: np.ndarray, row: int, sought: tuple) -> bool:
    place, width, stretch, edge = sought
    u = (rows[row, 0] - place) / width  # a true division decides who is on a window's edge
    return u * abs(u) * stretch < edge


@_search
@borrowing
def _start_of_neighbors(rows: np.ndarray, row: int, sought: tuple) -> bool:
    place, k = sought
    return place - rows[row, 0] > rows[row + k, 0] - place


@compiled
def set_windows(
    rows: MatrixIn,
    starts: IndicesIn,
    first_group: int,
    keys: Keys,
    queries: MatrixIn,
    counts: IndicesIn,
    own: IndicesIn,
    width: float,
    windows: Matrix,
) -> None:
    """Write 1 / radius^2 for each query, and 1 if all its neighbours lie on the window's edge.

    `counts` holds each query's k, and `own` 1 if it is itself one of those rows.
    """
    past = low = middle = 0
    for query in range(len(queries)):
        code = int(queries[query, keys.group]) if keys.group >= 0 else 0
        start, stop = starts[code - first_group], starts[code - first_group + 1]
        if keys.time >= 0:
            now = keys.time, queries[query, keys.time], queries[query, keys.time + 1]
            stop = past = end_of_past(rows, start, stop, past, now)
        place, k = queries[query, 0], min(counts[query], stop - start)
        windows[query, 0], windows[query, 1] = 1, 0
        if k:
            low = _start_of_neighbors(rows, start, stop - k, low, (place, k))
            middle = start_of_piece(rows, start, stop, middle, (place, width, 1.0, 0.0))
            left = rows[middle - 1, 0] if middle > start else -np.inf
            right = rows[middle + own[query], 0] if middle + own[query] < stop else np.inf
            nearest = (min(abs(place - left), abs(right - place)) / width) ** 2
            radius = (max(place - rows[low, 0], rows[low + k - 1, 0] - place) / width) ** 2
            windows[query, 0] = 1 / max(radius, 1e-300)
            windows[query, 1] = nearest >= radius * (1 - 4e-15)
