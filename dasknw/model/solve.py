"""Local least squares for many queries at once. The last axis of every array runs over queries."""

from typing import NamedTuple

import numpy as np

_ROUNDING = 4 * np.finfo(float).eps  # in a sum of many rows, and in the solve


class Solution(NamedTuple):
    coefficients: np.ndarray  # (size, targets, queries); 0 for a term that is dropped
    influence: np.ndarray  # (size, queries): the first column of the inverse design
    whitened: np.ndarray  # (size, size, queries): rows that make the design diagonal
    pivots: np.ndarray  # (size, queries): that diagonal, infinite for a term that is dropped
    lengths: np.ndarray  # (size, queries): the root of the design's own diagonal
    own: np.ndarray  # (size, queries): the most that each pivot can truly be

    def rounding(self, deviation: np.ndarray) -> np.ndarray:
        """Estimate, from above, how far rounding in the sums can move the prediction."""
        gain = np.einsum("im,im->m", abs(self.influence), self.lengths)
        size = np.einsum("itm,im->tm", abs(self.coefficients), self.lengths)
        return _ROUNDING * gain * (size + deviation * self.lengths[0])

    def bound(self, noise: np.ndarray, push: np.ndarray) -> np.ndarray:
        """Bound how far the prediction moves if each sum of weights is off by `noise`.

        `push` bounds the error in each weighted sum of the targets less the prediction.
        """
        if len(self.pivots) == 1:
            return np.where(noise < self.pivots[0] / 2, push / (self.pivots[0] - noise), np.inf)
        inverse = np.einsum("kim,kim,km->im", self.whitened, self.whitened, 1 / self.pivots)
        feedback = noise * np.sqrt(inverse).sum(axis=0) ** 2
        push = push + noise * abs(self.coefficients[1:]).sum(axis=0)
        return np.where(
            feedback < 0.5, abs(self.influence).sum(axis=0) * push / (1 - feedback), np.inf
        )

    def applied(self, vector: np.ndarray) -> np.ndarray:
        """Return the inverse design times a vector: (size, queries)."""
        scaled = np.einsum("kim,im->km", self.whitened, vector) / self.pivots
        return np.einsum("kim,km->im", self.whitened, scaled)

    def trace(self, other: np.ndarray) -> np.ndarray:
        """Return the trace of the inverse design times `other`."""
        rows = np.einsum("kim,ijm->kjm", self.whitened, other)
        return np.einsum("kjm,kjm,km->m", rows, self.whitened, 1 / self.pivots)


def solve(design: np.ndarray, right: np.ndarray, singular: float, noise: np.ndarray) -> Solution:
    """Solve by L D L^T, dropping each term that follows from those before it.

    Such a term leaves a pivot below the share `singular` of its own diagonal entry, or one
    that an error of `noise` in each of the design's sums could account for.
    """
    size = len(design)
    if size == 1:
        pivots = np.where(design[0] > 0, design[0], np.nan)
        return Solution(right / pivots, 1 / pivots, np.ones(design.shape), pivots, pivots, pivots)
    diagonal = np.einsum("iim->im", design)
    whitened, pivots, own = np.zeros_like(design), np.empty_like(diagonal), np.empty_like(diagonal)
    for j in range(size):
        overlap = np.einsum("kim,im->km", whitened[:j, :j], design[j, :j])
        multiple = overlap / pivots[:j]
        whitened[j, :j] = -np.einsum("km,kim->im", multiple, whitened[:j, :j])
        whitened[j, j] = 1
        pivot = diagonal[j] - np.einsum("km,km->m", multiple, overlap)
        error = noise * abs(whitened[j, : j + 1]).sum(axis=0) ** 2 * bool(j)
        own[j], least = pivot + error, np.maximum(singular * abs(diagonal[j]) * bool(j), 4 * error)
        pivots[j] = np.where(pivot > least, pivot, np.inf)
    scaled = whitened / pivots[:, None]
    coefficients = np.einsum("kim,ktm->itm", scaled, np.einsum("kim,itm->ktm", whitened, right))
    influence = np.einsum("kim,km->im", scaled, whitened[:, 0])
    return Solution(coefficients, influence, whitened, pivots, np.sqrt(abs(diagonal)), own)
