"""Quantiles of windows with very many rows, from a stratified sample of the rows.

A stratum is a small box of rows. They are sorted by y, or by residual, and cut into runs of equal
weight, from each of which two are drawn independently. How the two draws differ gives each answer's
standard error, and an answer stands only if the tolerance is five of those.
"""

import zlib
from dataclasses import dataclass, replace

import numpy as np

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.kernels import has_pole
from dasknw.routes.pairwise import tree as trees
from dasknw.routes.pairwise.pairs import FEW_ROWS, MOST_ROWS, Pairs, rows_of_mass
from dasknw.routes.pairwise.tree import LEFT, START, STOP, Tree
from dasknw.routes.quantiles.selection import residuals_of, select
from dasknw.simd.compiler import Floats, FloatsIn, Matrix, MatrixIn, compiled

_SKIPPED = 1e-4
_STANDARD_ERROR = (2e-3 - _SKIPPED) / 5  # at most, in level
_MASS_ERROR = 2e-3  # a sample that misses more of a query's mass has missed some heavy row
_REPLICATES = 128  # sets of runs whose differences estimate a variance
_TAG = 2 * _REPLICATES - 1  # a weight's last bits say which set drew the row, and in which draw
_FIRST = _TAG + 1  # the next bit marks one draw of each row, as a heavy one is drawn many times
_STRATA = 24  # that share a plane, whose slope one stratum alone would give too roughly
MOST_DRAWN = 2 * MOST_ROWS  # in a window. Their tree is small, which leaves room
# By the number of axes: the drawn rows that a window needs, and how many of them share a stratum.
_SIZES = {1: (20_000, 500), 2: (60_000, 200), 3: (150_000, 100)}
LEAST_WINDOW = _SIZES[1][0]


@dataclass(frozen=True)
class Thinning:
    stride: int  # rows that each drawn row stands for
    stratum: int  # rows, at most

    @classmethod
    def of(cls, plain: Fit, rows: float, batches: float) -> "Thinning | None":
        """Suit windows of so many rows, which lie in batches that are each thinned apart."""
        signature, layout = plain.signature, plain.layout
        # Otherwise one row that was not drawn could outweigh many that were.
        even = signature.boundable and not (signature.vast or has_pole(signature.kernel))
        if not even or layout.targets > 1 or (axes := max(layout.axes, 1)) not in _SIZES:
            return None
        needed, together = _SIZES[axes]
        together //= 1 + signature.has_slopes  # each query's plane cuts a stratum at its own tilt
        stride = int(rows / (needed * batches**0.4))
        return cls(stride, int(1.5 * stride * together / batches**0.3)) if stride > 2 else None

    def __call__(self, plain: Fit, rows: np.ndarray) -> np.ndarray:
        """Return the rows that are drawn, each with the weight that it stands for."""
        random, keys = np.random.default_rng(zlib.crc32(rows[:64].tobytes())), plain.layout.keys
        y, drawn = _detrended(plain, rows, _STRATA * self.stratum), [rows[:0]]
        for members in _boxes(plain, rows, self.stratum):
            ranked = members[np.argsort(y[members])]
            ends, runs = np.cumsum(rows[ranked, keys]), -(-len(ranked) // (2 * self.stride))
            marks = (np.arange(runs)[:, None] + random.random((runs, 2))) * (ends[-1] / runs)
            places = np.searchsorted(ends, marks.ravel()).clip(max=len(ends) - 1)
            chosen = rows[ranked[places]]
            tags = 2 * random.integers(_REPLICATES) + np.arange(2 * runs) & _TAG
            tags[np.unique(places, return_index=True)[1]] |= _FIRST
            weight = np.float64(ends[-1] / (2 * runs)).view(np.int64)
            chosen[:, keys] = (weight & ~(_FIRST | _TAG) | tags).view(float)
            drawn.append(chosen)
        return np.concatenate(drawn)

    def answers(self, plain: Fit, tree: Tree, asked: Queries) -> np.ndarray:
        """Return (queries, levels) from a tree of drawn rows, with NaN where they are too few."""
        levels = np.array(plain.options.quantiles)
        found, errors = (
            np.full((len(asked.rows), len(levels)), np.nan),
            np.full(len(asked.rows), np.inf),
        )
        wide = np.flatnonzero(rows_of_mass(plain, asked.rows) > 2 * FEW_ROWS * self.stride)
        some = replace(asked, live=wide)
        for run in residuals_of(plain, some, tree, _SKIPPED, splits=False, most=MOST_DRAWN):
            select(run.spans, run.weights, run.values, levels, found)
            _standard_errors(tree.rows, plain.layout.keys, run, levels, found, errors)
        found[~(errors <= _STANDARD_ERROR)] = np.nan
        return found


def _boxes(plain: Fit, rows: np.ndarray, most: int) -> list[np.ndarray]:
    """Return the positions of the rows in each leaf of a tree."""
    order, nodes = trees.ordered(plain, rows, np.arange(len(rows)), most)
    leaves = nodes[(nodes[:, LEFT] == 0) & (nodes[:, START] < nodes[:, STOP])]
    return [order[start:stop] for start, stop in leaves[:, [START, STOP]].tolist()]


def _detrended(plain: Fit, rows: np.ndarray, most: int) -> np.ndarray:
    """Return y, less a plane through each box if residuals are what will be ranked."""
    y = rows[:, plain.layout.keys + 1].copy()
    for members in _boxes(plain, rows, most) if plain.signature.has_slopes else ():
        points, own = rows[members, : plain.layout.coordinates], y[members]
        points = (points - points.mean(axis=0)) / plain.widths
        tame = own.clip(*np.quantile(own[:: 1 + len(own) // 1024], [0.005, 0.995]))
        slopes = np.linalg.lstsq(points.T @ points, (tame - tame.mean()) @ points)[0]
        y[members] = own - points @ slopes
    return y


@compiled
def _standard_errors(
    rows: MatrixIn, column: int, run: Pairs, levels: FloatsIn, found: Matrix, out: Floats
) -> None:
    """Write each query's greatest standard error of the shares below, and up to, its answers."""
    sides, words = 2 * len(levels), rows.view(np.int64)
    sums = np.empty((_TAG + 1, sides + 1))
    for span in range(len(run.spans)):
        query, start, stop = run.spans[span, 0], run.spans[span, 1], run.spans[span, 2]
        if not run.spans[span, 3] or stop - start <= 2 * FEW_ROWS:
            continue
        for tag in range(_TAG + 1):
            for side in range(sides + 1):
                sums[tag, side] = 0
        distinct = 0
        for pair in range(np.uint64(start), np.uint64(stop)):
            value, side = run.values[0, pair], 0
            for index in range(len(levels)):
                side += np.int64(value >= found[query, index]) + (value > found[query, index])
            word = words[np.uint64(run.members[pair]), column]
            sums[np.uint64(word & _TAG), np.uint64(side)] += run.weights[pair]
            distinct += (word & _FIRST) > 0
        mass = worst = 0.0
        for tag in range(_TAG + 1):
            for side in range(sides):
                sums[tag, side + 1] += sums[tag, side]
            mass += sums[tag, sides]
        for side in range(sides):
            share = variance = 0.0
            for tag in range(_TAG + 1):
                share += sums[tag, side] / mass
            for tag in range(0, _TAG, 2):
                below, whole = (
                    sums[tag, side] - sums[tag + 1, side],
                    sums[tag, sides] - sums[tag + 1, sides],
                )
                variance += (below - share * whole) ** 2
            worst = max(worst, variance)
        if abs(mass - 1) <= _MASS_ERROR and distinct > FEW_ROWS:  # fewer need exact answers
            out[query] = np.sqrt(worst)
