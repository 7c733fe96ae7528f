"""The sorted route: which fits it serves, what it costs, and its index of the rows."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.metrics import Euclidean
from dasknw.model.own_rows import STEPS_OF
from dasknw.model.sums import Sums
from dasknw.routes.base import Accumulator, IndexRoute, LogRoute, PairRoute, Route, Workload
from dasknw.routes.by_label import ByLabel, unlabelled
from dasknw.routes.pairwise import costs
from dasknw.routes.sorted import doubts, moments, order, running, search, sweep
from dasknw.routes.sorted.moments import Shape, bandwidth
from dasknw.routes.sorted.pieces import pieces_of
from dasknw.simd.routines import routine

_MOST_PARTS = 8  # each reads every row
_PART_ROWS = 200_000


class Part(NamedTuple):
    """The index of some consecutive groups."""

    groups: range
    starts: np.ndarray  # (groups + 1,): of their rows
    tree: sweep.Tree


@dataclass(frozen=True, eq=False)
class Sorted(IndexRoute):
    """Running sums along one axis, at a cost that does not depend on the windows' widths."""

    name, whole_blocks = "sorted", True
    unit: float = 1.0  # of the moments, in raw units

    @classmethod
    def serves(cls, fit: Fit) -> bool:
        if fit.encoder.discrete:  # neighbours are counted across labels
            return not fit.signature.adaptive and cls.serves(unlabelled(fit))
        signature, layout, variables = fit.signature, fit.layout, fit.variables
        # Whatever weighs a row must be one column, which is then the first of the keys.
        weighing = *fit.encoder.geometry.features, fit.encoder.recency, variables.clock
        lines = {line.name.removeprefix(STEPS_OF) for line in weighing if line}
        if len(lines) != 1 or layout.coordinates > len(signature.polynomial[:1]) or layout.folded:
            return False
        if not signature.named or not isinstance(variables.metric, Euclidean) or signature.vast:
            return False
        if fit.finite_differences and fit.encoder.flat and layout.coordinates:
            return False  # the decay then moves without the window, and here they are one column
        if signature.adaptive:
            return signature.named.compact and layout.axes == 1
        if signature.gaussian:  # otherwise cells do better
            return layout.masked and fit.options.tol >= 1e-12
        return signature.named.compact or signature.kernel in ("gaussian", "exponential")

    @classmethod
    def priced(cls, work: Workload, earlier: Sequence[Route]) -> Any:
        if (fit := work.fit).encoder.discrete:
            return ByLabel.of(cls, work)
        places, unit = fit.encoder.rows([work.sample])[:, 0], bandwidth(fit)
        if fit.signature.adaptive and len(places):  # then the bandwidth says nothing of a window
            unit = float(np.ptp(np.quantile(places, [0.25, 0.75])) or np.ptp(places) or unit)
        sorting = cls._sorting(work, earlier, places, unit)
        merging = _Running.offered(work, places)
        return merging if merging and merging.cost < sorting.cost else sorting

    @classmethod
    def _sorting(
        cls, work: Workload, earlier: Sequence[Route], places: np.ndarray, unit: float
    ) -> Route:
        fit, shape, sides = work.fit, Shape.of(work.fit.signature), 2 - work.fit.layout.past_only
        in_order = bool((np.diff(places) >= 0).all())
        size = 8 * work.rows * (2 * fit.layout.width + 2 + 2 * sides * shape.size / sweep.LEAF)
        held = sum(route.index_bytes for route in earlier if isinstance(route, IndexRoute))
        if size + held > work.index_memory:
            batches, blocks = work.rows / work.batch, math.ceil(work.queries / work.batch)
            cost = _cost(fit, work.batch, work.queries / (blocks or 1), in_order) * batches * blocks
            return _Streamed(fit, cost + costs.handling(work), each=cls(fit, unit=unit))
        parts = min(
            work.threads, fit.spread.rows.shape[1], _MOST_PARTS, 1 + work.rows // _PART_ROWS
        )
        cost = _cost(fit, work.rows, work.queries, in_order)
        return cls(fit, cost, index_bytes=size, parts=parts, unit=unit)

    def arranged(self, queries: Queries) -> Queries:
        return replace(queries, live=order.ordered(self.fit, queries.rows, queries.live))

    def index(self, batches: list[np.ndarray], part: int) -> Part:
        sizes = self.fit.spread.rows[0]
        shares = (sizes.cumsum() - sizes / 2) * (self.parts / (sizes.sum() + 1))
        groups = range(*shares.searchsorted([part, part + 1]))
        rows, starts = order.gathered(self.fit, batches, groups)
        sides, size = 2 - self.fit.layout.past_only, Shape.of(self.fit.signature).size
        nodes = np.zeros((sides * 2 * (starts[-1] // sweep.LEAF), size))
        for side in range(sides):
            sweep.grow(rows, nodes, side, _code(self.fit, self.unit))
        return Part(groups, starts, sweep.Tree(rows, nodes))

    def windows(self, index: Sequence[Part], queries: Queries) -> np.ndarray:
        fit, found = self.fit, np.ones((len(queries.rows), 2))
        counts, itself = fit.counts_for(queries), fit.own_rows(queries)
        for part, live in self._shares(index, queries):
            where = part.tree.rows, part.starts, part.groups.start, order.Keys.of(fit)
            asked, own = queries.rows.take(live, axis=0), np.empty((len(live), 2))
            search.set_windows(*where, asked, counts[live], itself[live], bandwidth(fit), own)
            found.view(complex)[live] = own.view(complex)  # moves both columns at once
        return found

    def sums(self, index: Sequence[Part], queries: Queries, settles: bool = True) -> Sums:
        fit, pieces, width = self.fit, pieces_of(self.fit.signature), bandwidth(self.fit)
        sums = Sums.empty(fit.signature, len(queries.rows))
        rounds = pieces.coefficients[:, [form.bound for form in pieces.forms]].any()
        spans = np.zeros((len(queries.rows) * settles * (rounds or fit.signature.adaptive), 3))
        kernel = pieces.edges, pieces.tables.reshape(-1, pieces.tables.shape[2]), width
        window = fit.layout.keys if fit.signature.adaptive else -1
        for part, live in self._shares(index, queries):
            where = part.starts, part.groups.start, order.Keys.of(fit), queries.rows, live
            sweep.sweep(
                part.tree, _code(self.fit, self.unit), *where, *kernel, window, sums.values, spans
            )
        if len(spans) and len(doubted := doubts.doubted(fit, sums, spans, self.unit / width)):
            for part, live in self._shares(index, self.arranged(replace(queries, live=doubted))):
                sums.values[live] = doubts.weighed(
                    fit, part.tree.rows, queries.taken(live), spans[live]
                )
        return replace(sums, routes=frozenset([self.name]))

    def _shares(self, index: Sequence[Part], queries: Queries) -> Iterator[tuple[Part, np.ndarray]]:
        """Yield each part with its own of the arranged queries."""
        rows, live, layout = queries.rows, queries.live, self.fit.layout
        for part in index:
            start, stop = (
                bisect_left(live, code, key=lambda at: layout.grouped and rows[at, layout.group])
                for code in (part.groups.start, part.groups.stop)
            )
            if start < stop:
                yield part, live[start:stop]


@dataclass(frozen=True, eq=False)
class _Streamed(PairRoute):
    """The same on each batch in turn, for rows that would not fit in memory together."""

    name, grows_trees = Sorted.name, True
    each: Sorted = field(kw_only=True)

    @property
    def needs_certifying(self) -> bool:
        """A distant batch is all error beside its own mass, so only whole sums can be judged."""
        return super().needs_certifying or self.fit.signature.gaussian

    def arranged(self, queries: Queries) -> Queries:
        return self.each.arranged(queries)

    def accumulator(self, queries: Queries) -> Accumulator:
        return _Batches(self.each, queries, Sums.empty(self.fit.signature, len(queries.rows)))


@dataclass
class _Batches:
    route: Sorted
    queries: Queries
    state: Sums

    def add(self, rows: np.ndarray) -> None:
        index, settles = [self.route.index([rows], 0)], not self.route.fit.signature.gaussian
        self.state = self.state.merged(self.route.sums(index, self.queries, settles))


@dataclass(frozen=True, eq=False)
class _Running(LogRoute):
    """No sort and no index, for a past that only decays and rows in the order of time."""

    name = Sorted.name

    @classmethod
    def offered(cls, work: Workload, places: np.ndarray) -> "_Running | None":
        """`places` are those of a sample of the rows, in which neighbours may have swapped."""
        fit, shape, rows = work.fit, Shape.of(work.fit.signature), work.rows
        whole = pieces_of(fit.signature).edges[0].tolist() == [-math.inf, math.inf]
        if not (whole and fit.layout.past_only and work.stride) or any(places[2:] < places[:-2]):
            return None
        groups, blocks = fit.spread.rows.shape[1], math.ceil(work.queries / work.batch) or 1
        size = 8 * groups * shape.size
        stride = max(work.stride, 32 * groups, math.ceil(2 * size * rows / work.index_memory))
        asked = [fit.encoder.queries([piece], False) for piece in work.asked()]
        times = [each.rows[each.live, 0] for each in asked if len(each.live)]
        in_order = bool(times) and all(a.max() <= b.min() for a, b in pairwise(times))
        read = min(rows, rows / blocks + stride) if in_order else rows  # by each block
        # Each row rounds its group's moments once more, until the next checkpoint.
        drift = min(read, fit.spread.rows.max()) * np.finfo(float).eps
        if drift > fit.options.tol or 8 * size > work.memory:
            return None
        step = shape.padded / shape.lanes * (8 + 0.2 * shape.powers**2)
        cost = rows * step + blocks * (read * (step + 2 * fit.layout.width) + size)
        return cls(fit, cost + work.queries * (2 * step + 100 * (not in_order)), stride=stride)

    def arranged(self, queries: Queries) -> Queries:
        return replace(queries, live=running.in_time(self.fit, queries.rows, queries.live))

    def past(self, batches: Iterable[np.ndarray]) -> running.Past:
        nobody = self.fit.encoder.queries([], False)
        taker = running.Sweep(self.fit, nobody, running.Past.empty(self.fit))
        for rows in batches:
            taker.add(rows)
        return taker.past

    def checkpoints(self, pasts: list[running.Past]) -> list[running.Past]:
        """Each holds the rows up to the end of a stretch, and that stretch's `earliest`."""
        joined = accumulate(pasts, lambda so_far, past: so_far.joined(past, self.fit))
        return [
            so_far._replace(earliest=past.earliest)
            for so_far, past in zip(joined, pasts, strict=True)
        ]

    def resumed(
        self, checkpoints: list[running.Past], queries: Queries, stretches: range
    ) -> tuple[Accumulator, list[int]]:
        fit, ends = self.fit, [running.FIRST, running.FIRST]
        if len(queries.live):
            ends = [running.instant(fit, queries.rows, at) for at in queries.live[[0, -1]]]
        passed = bisect_left(checkpoints, True, key=lambda c: not running.before(c.latest, ends[0]))
        # Of the tasks that share a block, only one starts from the checkpoint.
        past = checkpoints[passed - 1] if passed - 1 in stretches else running.Past.empty(fit)
        rest = range(max(passed, stretches.start), stretches.stop)
        needed = [at for at in rest if running.before(checkpoints[at].earliest, ends[1])]
        return running.Sweep(fit, queries, past), needed


def _code(fit: Fit, unit: float) -> sweep.Code:
    """Addresses hold only in one process, so no route keeps them."""
    shape = Shape.of(fit.signature)
    return sweep.Code(
        routine(moments.add_rows, shape),
        routine(moments.add_state, shape),
        routine(moments.add_to_sums, fit.signature),
        moments.parameters_for(fit, unit),
    )


def _cost(fit: Fit, rows: float, queries: float, in_order: bool) -> float:
    """Return the nanoseconds that it takes to index these rows and to sum these queries."""
    shape, pieces = Shape.of(fit.signature), pieces_of(fit.signature).tables.shape[1]
    vectors, sorting = shape.padded / shape.lanes, 0 if in_order else 50
    adding, moving = vectors * (2 + 0.4 * shape.powers), vectors * (4 + 0.1 * shape.powers**2)
    # A query far from the last one takes the ends of its ranges from the tree.
    apart = min(rows / max(queries, 1), 2 * sweep.LEAF)
    summing = pieces * (10 + 2 * moving + apart * (adding + moving / 8))
    indexing = 8 * fit.layout.width + (2 - fit.layout.past_only) * adding
    return rows * (sorting + indexing) + queries * (
        sorting + summing + 60 * (1 + fit.signature.adaptive)
    )
