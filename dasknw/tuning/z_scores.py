"""A histogram of z-scores, which shows outliers and skew, and which adds up over blocks of rows."""

from typing import Any

import numpy as np

FAR = 4  # a z-score beyond this marks an outlier
EDGES = np.arange(-8, 8.1, 0.5)  # two more bins hold all that lies beyond


def counted(z: np.ndarray, copies: np.ndarray | None = None) -> np.ndarray:
    """Count the scores in each bin. Those that are NaN do not count."""
    bins = np.floor(2 * (z.clip(EDGES[0] - 0.5, EDGES[-1]) - EDGES[0])) + 1
    bins = np.nan_to_num(bins, nan=len(EDGES) + 1).astype(np.intp)
    return np.bincount(bins, copies, len(EDGES) + 2)[:-1].astype(np.int64)


def described(counts: np.ndarray) -> dict[str, Any]:
    far = np.r_[EDGES <= -FAR, False] | np.r_[False, EDGES >= FAR]
    return {"outliers": int(counts[far].sum()), "z_histogram": counts.tolist()}
