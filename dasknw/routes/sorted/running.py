"""Sums a past that only decays, where rows and queries come in the order of time.

Such a past needs no index. The two streams are merged, and each group keeps the moments of its
rows so far. Rows that come late are still summed rightly, at a cost that grows with their delay.
"""

from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.sums import Sums
from dasknw.routes.sorted import moments
from dasknw.routes.sorted.moments import NO_ROW, Shape
from dasknw.routes.sorted.order import Keys
from dasknw.routes.sorted.pieces import pieces_of
from dasknw.simd.compiler import (
    FloatsIn,
    IndicesIn,
    Matrix,
    MatrixIn,
    StridedIn,
    borrowing,
    compiled,
)
from dasknw.simd.routines import at, caller, routine

Instant = tuple[float, float]  # the two columns of `past_only`
FIRST, LAST = (-np.inf, 0.0), (np.inf, 0.0)
_EVENTS = 256  # in one call to `moments.replay`. A call for each would cost as much as its work
_replay, _add_state = caller(moments.replay), caller(moments.add_state)


class Past(NamedTuple):
    """Some rows, as any query that follows them all sees them."""

    states: np.ndarray  # (groups, state): see `moments`
    earliest: Instant = LAST
    latest: Instant = FIRST

    @classmethod
    def empty(cls, fit: Fit) -> "Past":
        states = np.zeros((fit.spread.rows.shape[1], Shape.of(fit.signature).size))
        states[:, 0] = NO_ROW
        return cls(states)

    def joined(self, other: "Past", fit: Fit) -> "Past":
        states, add_state = self.states.copy(), routine(moments.add_state, Shape.of(fit.signature))
        _add_states(states, other.states.copy(), add_state, moments.parameters_for(fit))
        return Past(states, min(self.earliest, other.earliest), max(self.latest, other.latest))


class Sweep:
    """Takes rows a batch at a time, and answers each query once the rows have passed it.

    The `live` queries must be in order, and must all follow the rows of `past`.
    """

    def __init__(self, fit: Fit, queries: Queries, past: Past) -> None:
        self.fit, self.queries, self.answered = fit, queries, 0
        self.past = past._replace(states=past.states.copy())
        self.sums = Sums.empty(fit.signature, len(queries.rows))

    def add(self, rows: np.ndarray) -> None:
        if not len(rows):
            return
        fit, live, (states, earliest, latest) = self.fit, self.queries.live, self.past
        if not _in_order(rows, fit.layout.time):
            rows = rows.take(in_time(fit, rows, np.arange(len(rows))), axis=0)
        first, last = instant(fit, rows, 0), instant(fit, rows, -1)
        done = live[: self.answered]
        late = bisect_left(
            done, True, key=lambda query: before(first, instant(fit, self.queries.rows, query))
        )
        if late < len(done):  # these queries were answered without the rows
            self._merge(Past.empty(fit).states, rows, done[late:], True)
        self.answered += self._merge(states, rows, live[self.answered :], False)
        self.past = Past(states, min(earliest, first), max(latest, last))

    @property
    def state(self) -> Sums:
        rest, none = self.queries.live[self.answered :], np.empty((0, self.fit.layout.width))
        self.answered += self._merge(self.past.states, none, rest, True)
        return replace(self.sums, routes=frozenset(["sorted"]))

    def _merge(self, states: np.ndarray, rows: np.ndarray, live: np.ndarray, ends: bool) -> int:
        table, keys = pieces_of(self.fit.signature).tables[0, 0], Keys.of(self.fit)
        code = routine(moments.replay, self.fit.signature), moments.parameters_for(self.fit)
        asked = self.queries.rows, live, self.sums.values
        return _merge(states, *code, table, keys, rows, ends, *asked)


def instant(fit: Fit, rows: np.ndarray, row: int) -> Instant:
    return rows.item(row, fit.layout.time), rows.item(row, fit.layout.time + 1)


def before(row: Instant, query: Instant) -> bool:
    return (row[0] - query[0]) + (row[1] - query[1]) < 0


def in_time(fit: Fit, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return these positions in the order of time."""
    time = fit.layout.time
    if _in_order(rows, time):
        return positions
    instants = rows[positions, time : time + 2].ravel().view(complex)  # which sort by both parts
    return positions[instants.argsort(kind="stable")]


@borrowing
def _before(rows: np.ndarray, row: int, others: np.ndarray, other: int, time: int) -> bool:
    one, two = np.uint64(row), np.uint64(other)
    coarse, fine = np.uint64(time), np.uint64(time + 1)
    return (rows[one, coarse] - others[two, coarse]) + (rows[one, fine] - others[two, fine]) < 0


@compiled
def _in_order(rows: StridedIn, time: int) -> bool:
    """A missing time counts as out of order, since it would hide how its neighbours compare."""
    in_order = True
    for row in range(1, len(rows)):
        in_order &= (not _before(rows, row, rows, row - 1, time)) & np.isfinite(rows[row, time])
    return in_order


@compiled
def _merge(
    states: Matrix,
    replay: int,
    parameters: FloatsIn,
    table: FloatsIn,
    keys: Keys,
    rows: StridedIn,
    ends: bool,
    queries: MatrixIn,
    live: IndicesIn,
    sums: Matrix,
) -> int:
    """Add all the rows, and return how many queries were answered: all, if the stream `ends`."""
    events, row, answered = np.empty((_EVENTS, moments.EVENT), np.uint64), 0, 0
    while True:
        count = 0
        for _ in range(_EVENTS):
            waits = answered < len(live)
            query = live[np.uint64(answered)] if waits else 0
            if row < len(rows) and (not waits or _before(rows, row, queries, query, keys.time)):
                event = at(states, _group(rows, row, keys)), at(rows, row), np.uint64(0)
                row += 1
            elif waits and (ends or row < len(rows)):
                state = at(states, _group(queries, query, keys))
                event = state, at(queries, query), at(sums, query)
                answered += 1
            else:
                break
            events[count, 0], events[count, 1], events[count, 2] = event
            count += 1
        _replay(replay, at(events), count, rows.strides[1] // 8, at(table), at(parameters))
        if count < _EVENTS:
            return answered


@borrowing
def _group(rows: np.ndarray, row: int, keys: Keys) -> int:
    return int(rows[np.uint64(row), np.uint64(keys.group)]) if keys.group >= 0 else 0


@compiled
def _add_states(states: Matrix, others: Matrix, add_state: int, parameters: FloatsIn) -> None:
    for group in range(len(states)):
        if others[group, 0] > states[group, 0]:  # the later anchor stays
            for place in range(states.shape[1]):
                own = states[group, place]
                states[group, place], others[group, place] = others[group, place], own
        if others[group, 0] != NO_ROW:
            _add_state(add_state, at(states, group), at(others, group), at(parameters))
