"""Finds the distance from each query to its k-th nearest row, in memory that k does not affect.

For a small k, one pass keeps the k least distances. For a large k, a thinned copy of the rows gives
a guess, and each later pass counts the rows below a range around the guess and in bins across it.
A bin's least and greatest values end the search exactly, whatever the ties. Distances are squared.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.metrics import UserMetric
from dasknw.routes.pairwise import ranks, sieve, tree, walks
from dasknw.routes.pairwise.accumulators import UNSPLIT, InLanes
from dasknw.routes.pairwise.ranks import BINS, COUNTS, GREATEST, HISTOGRAM, LEAST
from dasknw.routes.pairwise.sieve import Sieve

_MOST_KEPT = 160  # distances for each query. Counting is quicker for more
_THINNED_RANK = 32  # of the k-th neighbour, among the thinned rows
_GUESSES = 6  # passes that follow guesses. Each later one surely narrows the range BINS times
_FEW_ROWS = 400  # that are worth binning to save a pass
_BIN_BITS = int(math.log2(BINS))


def thinning(fit: Fit) -> int:
    """Return how many rows each row of the first pass stands for."""
    return 1 if fit.neighbors <= _MOST_KEPT else fit.neighbors // _THINNED_RANK


def most_passes(fit: Fit) -> int:
    return 1 if thinning(fit) == 1 else 1 + _GUESSES + math.ceil(63 / _BIN_BITS)


def state_size(fit: Fit) -> int:
    """Return how many numbers a pass holds for each query."""
    return fit.neighbors if thinning(fit) == 1 else HISTOGRAM


def leaf(fit: Fit) -> int:
    return UNSPLIT if isinstance(fit.signature.metric, UserMetric) else 48


@dataclass(frozen=True)
class Nearest:
    squared: np.ndarray  # (queries, k): the least distances in order, padded with infinity

    def merged(self, other: "Nearest") -> "Nearest":
        both = np.sort(np.hstack([self.squared, other.squared]), axis=1)
        return Nearest(both[:, : self.squared.shape[1]].copy())


@dataclass(frozen=True)
class Histograms:
    values: np.ndarray  # (queries, HISTOGRAM)

    def merged(self, other: "Histograms") -> "Histograms":
        parts = (np.split(each.values, [LEAST, GREATEST], axis=1) for each in (self, other))
        ways = np.add, np.minimum, np.maximum
        return Histograms(np.hstack([way(*both) for way, *both in zip(ways, *parts, strict=True)]))


class _Pass(InLanes):
    state: Nearest | Histograms
    lists = sieve.NO_LISTS  # that a walk through a sieve may fill

    def __init__(self, fit: Fit, queries: Queries) -> None:
        self._prunes = leaf(fit) < UNSPLIT
        super().__init__(fit, queries, near=self._prunes)

    def add(self, rows: np.ndarray) -> None:
        if len(rows) and len(self.bundles):
            grown = self.tree(rows, leaf(self.fit))
            self.walk(grown, self.sieve(grown))

    def walk(self, grown: tree.Tree, through: Sieve | None) -> None:
        raise NotImplementedError


class _Keeping(_Pass):
    """Keeps each query's least distances to the thinned rows."""

    state: Nearest

    def __init__(self, fit: Fit, queries: Queries) -> None:
        super().__init__(fit, queries)
        self._step, self._seen = thinning(fit), 0
        kept = fit.neighbors if self._step == 1 else 3 * _THINNED_RANK // 2
        self._parameters = np.append(np.int64(kept).view(float), fit.parameters)
        self.state = Nearest(np.full((len(queries.rows), kept), np.inf))

    def add(self, rows: np.ndarray) -> None:
        super().add(np.ascontiguousarray(rows[-self._seen % self._step :: self._step]))
        self._seen += len(rows)

    def walk(self, grown: tree.Tree, through: Sieve | None) -> None:
        keeping = self.state.squared, self._parameters, self.routine(ranks.keep_least)
        if through:
            self.sift(grown, through, *keeping, np.empty(0), self.lists)
            return
        judge = self.routine(ranks.judge_least if self._prunes else ranks.judge_nothing)
        self.run(walks.dive, grown, self.queries, *keeping, judge, 0, True)


class _Counting(_Pass):
    """Fills each query's histogram."""

    state: Histograms

    def __init__(self, fit: Fit, queries: Queries) -> None:
        super().__init__(fit, queries)
        self.state = Histograms(np.zeros((len(queries.rows), HISTOGRAM)))
        self.state.values[:, LEAST:GREATEST] = np.inf

    def walk(self, grown: tree.Tree, through: Sieve | None) -> None:
        counting = self.state.values, self.fit.parameters, self.routine(ranks.count_rows)
        if through:
            stop = self.queries[:, self.fit.layout.keys + 1].copy()
            self.sift(grown, through, *counting, stop, self.lists)
            return
        judge = self.routine(ranks.judge_counts if self._prunes else ranks.judge_nothing)
        self.run(walks.dive, grown, self.queries, *counting, judge, 0, False)


class _Bracket(NamedTuple):
    """What is known of the k-th distance of each query that is still searching."""

    k: np.ndarray
    low: np.ndarray  # it is at least this
    high: np.ndarray  # and less than this
    probe: np.ndarray  # the last distance below which rows were counted
    below: np.ndarray  # how many those were
    slope: np.ndarray  # of log count against log distance
    start: np.ndarray  # of the next pass's bins
    stop: np.ndarray


@dataclass(frozen=True)
class Search:
    """A block's search, between two passes over the rows."""

    fit: Fit
    queries: Queries  # those that are `live` are still searching
    windows: np.ndarray  # (queries, 2): 1 / radius^2, and 1 where all neighbours lie on the edge
    passes: int = 0
    bracket: _Bracket | None = None

    @classmethod
    def begun(cls, fit: Fit, queries: Queries) -> "Search":
        return cls(fit, queries, np.tile([1e300, 1.0], (len(queries.rows), 1)))

    @property
    def done(self) -> bool:
        return not len(self.queries.live)

    def accumulator(self) -> _Pass:
        """Return what makes the next pass. Its state has a row for each live query."""
        asked = self.queries.taken(self.queries.live)
        if self.bracket is None:
            return _Keeping(self.fit, asked)
        start, stop = self.bracket.start, self.bracket.stop
        floats = stop.view(np.int64) - start.view(np.int64)
        span = np.searchsorted(1 << np.arange(_BIN_BITS, 63), floats).astype(np.int64)
        rows = np.column_stack([asked.rows, start, stop, span.view(float)])
        return _Counting(self.fit, replace(asked, rows=rows))

    def after(self, state: Nearest | Histograms) -> "Search":
        """Return the search as it stands once a pass has met all the rows."""
        with np.errstate(all="ignore"):
            if isinstance(state, Histograms):
                return self._narrowed(state.values)
            k = self.fit.counts_for(self.queries)[self.queries.live]
            step, squared = thinning(self.fit), state.squared
            if step > 1:
                return replace(self, passes=1, bracket=_guessed(squared, k, step))
            radius = squared[np.arange(len(k)), k - 1]
            short = np.flatnonzero(radius == np.inf)  # they take all the rows that they can see
            radius[short] = np.nan_to_num(squared[short], posinf=0).max(axis=1)
            least = squared[np.arange(len(k)), self.fit.own_rows(self.queries)[self.queries.live]]
            return self._settled(np.ones(len(k), bool), radius, least)

    def _settled(self, done: np.ndarray, radius: np.ndarray, least: np.ndarray) -> "Search":
        windows, live = self.windows.copy(), self.queries.live
        windows[live, 0] = 1 / np.maximum(radius, 1e-300)
        windows[live, 1] = least >= radius * (1 - 4e-15)
        return Search(self.fit, replace(self.queries, live=live[~done]), windows, self.passes + 1)

    def _narrowed(self, histograms: np.ndarray) -> "Search":
        old, each = self.bracket, np.arange(len(histograms))
        assert old is not None
        running = histograms[:, COUNTS:LEAST].cumsum(axis=1)
        below, total = running[:, 0], running[:, -1]
        k = np.where(old.stop == np.inf, np.minimum(old.k, total), old.k)
        over, short = k <= below, total < k
        binned, place = ~over & ~short, (running[:, 1:] >= k[:, None]).argmax(axis=1)
        first, last = histograms[each, LEAST + 1 + place], histograms[each, GREATEST + place]
        is_first, is_last = k == running[each, place] + 1, k == running[each, place + 1]
        done = binned & (is_first | is_last | (first == last)) | (k == 0)
        radius = np.where(is_last | (k == 0), last, first)

        low = np.select([binned, short], [first, old.stop], old.low)
        high = np.select([binned, over], [np.nextafter(last, np.inf), old.start], old.high)
        probe, count = np.where(over, old.start, old.stop), np.where(over, below, total).clip(0.5)
        slope = np.log(count / old.below) / np.log(probe / old.probe)
        # Between tied distances the count stands still, and steps must grow.
        slope = np.where(slope > 0, slope, np.where(count == old.below, old.slope / 4, old.slope))
        guess, miss = probe * (k / count) ** (1 / slope), abs(k - count)
        guess = np.where((low <= guess) & (guess < high), guess, (low + high) / 2)
        doubt = miss * np.minimum(0.05 + miss / k, 0.5) + 2 * np.sqrt(miss) + 4  # in rows
        factor = np.exp(np.where(doubt < _FEW_ROWS, doubt / k / slope, 0))
        start, stop = guess / factor, np.nextafter(guess * factor, np.inf)
        if self.passes == _GUESSES - 1:  # the last chance to bound the distance from above
            start, stop = low, 4 * stop
        guessing = ~binned & (self.passes < _GUESSES)
        start = np.where(guessing, np.fmax(start, low), low)
        stop = np.where(guessing, np.fmin(stop, high), high)
        bracket = _aimed(_Bracket(k, low, high, probe, count, slope, start, stop))
        alone = running[each, place] == self.fit.own_rows(self.queries)[self.queries.live]
        search = self._settled(done, radius, np.where(alone, first, histograms[:, LEAST]))
        return replace(search, bracket=_Bracket(*(field[~done] for field in bracket)))


def _guessed(squared: np.ndarray, k: np.ndarray, step: int) -> _Bracket:
    """Start from the least distances to every `step`-th row."""
    each, rank = np.arange(len(k)), np.maximum(k // step, 1)
    inner, outer = np.maximum(rank // 2, 1), np.minimum(rank + rank // 2 + 1, squared.shape[1])
    guess, near, far = (squared[each, place - 1] for place in (rank, inner, outer))
    slope = np.log(outer / inner) / np.log(far / near)
    slope = np.where((slope > 0) & (slope < np.inf), slope, 1)
    zero, unknown = np.zeros(len(k)), np.full(len(k), np.nan)
    bins = guess, np.nextafter(guess, np.inf)
    return _aimed(_Bracket(k, zero, zero + np.inf, unknown, unknown, slope, *bins))


def _aimed(bracket: _Bracket) -> _Bracket:
    """Bins with no end start at 0, so that they hold the farthest of fewer than k rows."""
    return bracket._replace(start=np.where(bracket.stop == np.inf, 0, bracket.start))


def windows(
    fit: Fit, queries: Queries, grown: tree.Tree, thinned: tree.Tree, through: Sieve | None
) -> np.ndarray:
    """Make every pass at once, on trees that hold all the rows and the thinned ones.

    If one pass through a sieve is enough, each window is followed by its shortlist.
    """
    search, listing = Search.begun(fit, queries), through and thinning(fit) == 1
    lists = (
        sieve.shortlists(fit, len(queries.rows)) if listing else np.empty((len(queries.rows), 0))
    )
    while not search.done:
        making = search.accumulator()
        rows = grown if search.passes else thinned
        if listing:
            making.lists = lists[queries.live]
        making.walk(rows, through if rows is grown else None)
        if listing:
            lists[queries.live] = making.lists
        search = search.after(making.state)
    return np.hstack([search.windows, lists])
