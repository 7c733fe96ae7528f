"""Weighted quantiles, by sorting."""

import numpy as np


def names(levels):
    return [f"quantile_{level}" for level in levels]


def columns(values, weights, levels):
    """Return, for each level, the least value whose share at or below it reaches the level."""
    order = np.argsort(values)
    shares = np.cumsum(weights[order]) / weights.sum()
    found = values[order][np.searchsorted(shares, np.array(levels) - 1e-12)]
    return dict(zip(names(levels), found, strict=True))
