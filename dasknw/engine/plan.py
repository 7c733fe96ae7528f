"""The plan: which route each fit takes, and how rows and queries are cut into tasks."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, islice, pairwise

from dasknw.engine.run import Run
from dasknw.engine.tasks import CHUNK_ROWS, Assignment, assign, chunks_for, cut, reading_tasks
from dasknw.executors.base import Executor, Ref
from dasknw.model.columns import Columns
from dasknw.model.features import Feature
from dasknw.model.fit import Fit
from dasknw.model.newton import iterates, linked
from dasknw.model.statistics import Statistic
from dasknw.options import Regression
from dasknw.routes.base import (
    READ_NANOSECONDS,
    IndexRoute,
    LogRoute,
    PairRoute,
    Route,
    SummaryRoute,
    Workload,
)
from dasknw.routes.choice import with_visits
from dasknw.routes.pairwise import neighbors
from dasknw.routes.partition import Partitioning, partitioning
from dasknw.sources.base import Chunk, Source
from dasknw.sources.memory import MemorySource
from dasknw.sources.ranges import starts_from

TASK_SECONDS = 4.0  # long enough to hide the scheduler, short enough to lose little to a fault
SHARED_SECONDS = 0.002  # less work than this is not worth sharing out
LEAST_SLAB = 64  # queries
_SLAB_QUERIES = 1 << 15  # whose working arrays stay in cache
_STRETCH_ROWS = 1 << 18  # whose arrays the allocator reuses, where larger ones need fresh pages
_LEAST_QUERIES = 500  # that are worth a block
_SHUFFLE_NANOSECONDS = 2e9  # that even a small one takes
_MOST_TASKS = 20_000
_WORKING_SHARE = 8  # a block or a batch takes this part of a thread's memory, as copies come and go


@dataclass(frozen=True, eq=False)
class Plan:
    """One pass of some queries over a run's rows, for several candidate regressions at once."""

    run: Run
    queries: Source
    routes: list[Route]  # one for each fit
    candidates: list[range]  # the routes of each. Targets with gaps are fitted apart
    blocks: list[tuple[Chunk, ...]]  # of queries
    batch: int  # training rows encoded at once
    pair_tasks: int  # for each block
    block_bytes: int
    kept: dict[Hashable, Ref] | None = None  # summaries and indexes that outlast this pass
    partitioning: Partitioning | None = None  # if rows and queries are shuffled to meet
    ahead: dict[Hashable, Ref] | None = None  # summaries, or "pairs", from the survey's own read

    @cached_property
    def summaries(self) -> dict[Hashable, dict[int, SummaryRoute]]:
        """Each distinct summary, and the routes that share it, by their positions."""
        found: dict[Hashable, dict[int, SummaryRoute]] = {}
        for at, route in enumerate(self.routes):
            if isinstance(route, SummaryRoute):
                found.setdefault(route.summary_key, {})[at] = route
        return found

    @cached_property
    def indexed(self) -> dict[int, IndexRoute]:
        """The routes that keep an index, by their positions."""
        return {at: r for at, r in enumerate(self.routes) if isinstance(r, IndexRoute)}

    @cached_property
    def logs(self) -> dict[int, LogRoute]:
        return {at: r for at, r in enumerate(self.routes) if isinstance(r, LogRoute)}

    def slabs(self, at: int) -> int:
        """Return how many tasks share a block on an index. Slabs differ in cost, so use many."""
        seconds = self.routes[at].cost / 1e9 / len(self.blocks)
        queries = self.queries.rows // len(self.blocks)
        shared = min(seconds / SHARED_SECONDS / 5, 16 * self.run.executor.threads)
        wanted = max(shared, seconds / TASK_SECONDS, queries / _SLAB_QUERIES)
        return math.ceil(min(wanted, queries / LEAST_SLAB, self.indexed[at].most_slabs)) or 1

    @property
    def block_room(self) -> int:
        """The most queries that a block could hold."""
        return _block_room(self.run, sum(_query_bytes(route.fit) for route in self.routes))

    @property
    def summary_bytes(self) -> float:
        return sum(max(r.summary_bytes for r in own.values()) for own in self.summaries.values())

    @property
    def index_bytes(self) -> float:
        own = sum(route.index_bytes for route in self.indexed.values())
        return own + sum(route.visits.index_bytes for route in self.routes)

    @property
    def summaries_fit(self) -> bool:
        """Whether summaries fit in memory together. If not, each block builds them again."""
        return self.summary_bytes < self.run.executor.threads * self.run.executor.memory / 2

    @property
    def keeps_summaries(self) -> bool:
        return self.kept is not None or (len(self.blocks) > 1 and self.summaries_fit)

    @property
    def recompute_tasks(self) -> int:
        """Tasks in a block's second pass. Often only one block needs it, so threads share it."""
        threads, most = self.run.executor.threads, _MOST_TASKS // len(self.blocks)
        return max(self.pair_tasks, min(self.summary_tasks(1), threads, most))

    def summary_tasks(self, regions: int) -> int:
        """Return how many tasks summarise each region."""
        return math.ceil(reading_tasks(self.run.source, self.run.executor) / regions)

    def assignments(self, tasks: int, entry_bytes: float | None = None) -> list[Assignment]:
        """Share the rows among tasks. Given the size of an entry, cut them for the cache too."""
        run = self.run
        chunks, tasks = chunks_for(run.source, tasks, run.reuse is not None)
        if run.reuse:
            chunks = run.reuse.copied(chunks, self.routes, run.executor.memory)
        if run.reuse is None or entry_bytes is None:
            return assign(run.source, [(chunk,) for chunk in chunks], tasks)
        row_bytes = 8 * self.routes[0].fit.layout.width
        entry_bytes = max(entry_bytes, self.summary_bytes)  # all summaries share the cache's room
        units = run.reuse.units(chunks, entry_bytes, row_bytes, run.executor.threads)
        return assign(run.source, units, tasks)


def make_plan(
    run: Run,
    candidates: Sequence[Regression],
    queries: Source,
    *,
    fold: str | None = None,
    extra: Sequence[Statistic] = (),
    rough: float = 0,
) -> Plan:
    """Plan one pass for several regressions on the same targets, weights and groups.

    `fold` names a numeric column of both sources: a query skips the rows that share its value.
    `extra` statistics join those that the options ask for. `rough` is an error budget for results
    that only rank candidates: routes that can spend it keep no promise.
    """
    return plan_for(run, fits_for(run, candidates, queries, fold, extra), queries, rough)


def plan_for(
    run: Run, fits: Sequence[list[Fit]], queries: Source, rough: float = 0, shuffles: bool = True
) -> Plan:
    """Plan one pass for the fits of each candidate."""
    works = _workloads(run, [fit for own in fits for fit in own], queries.rows, queries)
    routes = [route.roughened(rough) if rough else route for route in _chosen(works)]
    plan = scheduled(run, queries, routes, list(map(len, fits)))
    shuffles &= not (rough or fits[1:])
    if (
        shuffles
        and min(works[0].blocks, len(plan.blocks)) > 1
        and len(plan.indexed | plan.logs) < len(routes)
    ):
        return replace(plan, partitioning=_partitioning(plan, works[0]))
    return plan


def _partitioning(plan: Plan, work: Workload) -> Partitioning | None:
    """Return the partitioning that a shuffle would use, if it would cost less than the plan."""
    widths = sum(route.fit.layout.width for route in plan.routes)
    # A partition's index must fit in a sixth of a thread's memory.
    capacity = min(work.memory // (48 * (5 * widths + 4)), CHUNK_ROWS)
    if work.rows <= capacity:
        return None
    found, cost = partitioning(work, capacity), sum(route.cost for route in plan.routes)
    moving = 100 + 5 * READ_NANOSECONDS * work.fit.layout.width
    solving = len(plan.routes) * found.cost / 2  # about as much for the rows as for the queries
    for_rows = _SHUFFLE_NANOSECONDS + moving * found.copies * work.rows + solving
    for_queries = 2 * moving * work.queries + solving + found.strays * cost
    saved = cost / (8 if work.cached else 1.2) - for_queries  # it leaves nothing in the cache
    if saved <= for_rows:
        return None
    least = math.ceil(len(plan.blocks) * for_rows / saved)
    return found._replace(cost=for_rows + for_queries, least_blocks=max(least, 2))


def fits_for(
    run: Run,
    candidates: Sequence[Regression],
    queries: Source,
    fold: str | None = None,
    extra: Sequence[Statistic] = (),
) -> list[list[Fit]]:
    """Return the fits of each candidate."""
    found, known = [], dict[tuple[Feature, float], bool]()

    def queries_from(line: Feature, least: float) -> bool:
        if (line, least) not in known:
            known[line, least] = starts_from(queries, line, least)
        return known[line, least]

    for options in candidates:
        # Cached work must not depend on tonight's queries, nor a forced route on any.
        chooses = options.route == "auto" and run.reuse is None
        found += [
            run.model.fits(options, fold, extra, queries_from if chooses else lambda *_: False)
        ]
        found[-1][0].variables.check_queries(queries.schema)
    return found


def routes_for(
    run: Run, fits: Sequence[Fit], count: int, like: Source, lasting: bool = False
) -> list[Route]:
    """Choose the fits' routes for `count` queries like these. See `Workload` for `lasting`."""
    return _chosen(_workloads(run, fits, count, like, lasting))


def _workloads(
    run: Run, fits: Sequence[Fit], count: int, like: Source, lasting: bool = False
) -> list[Workload]:
    executor, training = run.executor, run.model.training
    batch, cached = min(_batch(executor, fits), training.rows), run.reuse is not None
    sizes = training.rows, count, batch, executor.threads, executor.memory
    asked, room = _Firsts(like, fits[0].encoder.query_columns), _index_memory(run)
    stride = _STRETCH_ROWS if isinstance(run.source, MemorySource) else CHUNK_ROWS
    stride *= not (lasting or run.source.one_chunk_per_task)
    blocks = _blocks(run, count, sum(map(_query_bytes, fits))) if count > _LEAST_QUERIES else 1
    if like.one_chunk_per_task:
        blocks = len(like.chunks(CHUNK_ROWS)) or 1
    part = min(training.rows / fits[0].spread.rows[0].sum(), 1) if fits[0].layout.grouped else 1
    blocks = 1 if lasting else blocks
    return [
        Workload(fit, *sizes, cached, training.sample, room, asked, stride, lasting, blocks, part)
        for fit in fits
    ]


def _chosen(works: Sequence[Workload]) -> list[Route]:
    chosen: dict[Fit, Route] = {}
    # Narrow windows go first, because wider ones can share their summaries.
    for work in sorted(works, key=lambda work: math.prod(work.fit.encoder.geometry.widths)):
        chosen[work.fit] = with_visits(work, list(chosen.values()))
    return [chosen[work.fit] for work in works]


def scheduled(run: Run, queries: Source, routes: list[Route], sizes: Sequence[int]) -> Plan:
    """Cut the work into tasks. `sizes` says how many of the routes each candidate has."""
    executor, rows, cached = run.executor, run.model.training.rows, run.reuse is not None
    batch = _batch(executor, [route.fit for route in routes])
    members = [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
    shared = sum(route.cost for route in routes) / 1e9 > SHARED_SECONDS
    query_bytes = sum(_query_bytes(r.fit, not isinstance(r, IndexRoute)) for r in routes)
    count = _blocks(run, queries.rows, query_bytes)
    strides = [route.stride for route in routes if isinstance(route, LogRoute)]
    if len(strides) == len(routes) and isinstance(queries, MemorySource):
        count = max(count, math.ceil(min(queries.rows, rows) / max(strides)))  # they repeat no work
    parts = max((r.regions * r.slabs for r in routes if isinstance(r, SummaryRoute)), default=0)
    slabbed = all(isinstance(route, IndexRoute) and not route.whole_blocks for route in routes)
    slabbed |= any(route.visits.cells for route in routes)  # each block would sum them all
    if shared and not (cached or slabbed) and (parts or 4 * queries.rows > rows):
        busy = min(math.ceil(executor.threads / (parts or 1)), 1 + queries.rows // _LEAST_QUERIES)
        count = _rounded_up(count, busy)
    streamed = [route for route in routes if isinstance(route, PairRoute)]
    seconds = sum(route.cost for route in streamed) / 1e9
    if cached:
        # A cached chunk is never split, so the queries are. Powers of four keep the blocks, and so
        # the cache's keys, the same from night to night.
        longest = max(chunk.rows for chunk in run.source.chunks(CHUNK_ROWS)) / run.source.rows
        wanted = min(seconds * longest / TASK_SECONDS, queries.rows / _LEAST_QUERIES)
        count = max(count, 4 ** int(math.log(max(wanted, 1), 4)))
    chunks, _ = chunks_for(queries, count, cached=False)
    blocks: list[tuple[Chunk, ...]] = (
        [(chunk,) for chunk in chunks] if queries.one_chunk_per_task else cut(chunks, count)
    )
    routes = [
        replace(r, slabs=math.ceil(min(r.slabs, executor.threads) / count))
        if isinstance(r, SummaryRoute)
        else r
        for r in routes
    ]

    tasks = min(math.ceil(seconds / TASK_SECONDS), _MOST_TASKS) // count or 1
    if any(route.grows_trees for route in streamed):
        # A tree over fewer rows prunes less, which is worth tasks several times as long.
        tasks = min(tasks, max(math.ceil(rows / batch), tasks // 8))
    if shared:
        tasks = _rounded_up(tasks, math.ceil(executor.threads / count))
    block_bytes = query_bytes * queries.rows // count
    return Plan(run, queries, routes, members, blocks or [()], batch, tasks, block_bytes)


def _blocks(run: Run, queries: int, query_bytes: int) -> int:
    return math.ceil(queries / _block_room(run, query_bytes)) or 1


def _block_room(run: Run, query_bytes: int) -> int:
    """Return the most queries that memory allows. Blocks repeat some work, so they use any room."""
    budget = run.executor.memory // _WORKING_SHARE
    roomy = max(budget, min(_index_memory(run) // _WORKING_SHARE, 2 * budget))
    return max(1, min(CHUNK_ROWS, roomy // query_bytes))


def _batch(executor: Executor, fits: Sequence[Fit]) -> int:
    row_bytes = 8 * max(fit.layout.width for fit in fits)
    return min(CHUNK_ROWS, executor.memory // _WORKING_SHARE // row_bytes)


def _index_memory(run: Run) -> int:
    """Rows that are in this process anyway may be copied there, whatever one thread's share is."""
    held = isinstance(run.source, MemorySource)
    return max(run.executor.memory // 2, held * run.executor.shared_memory)


@dataclass
class _Firsts:
    """Reads the first rows of a few chunks. A Dask collection's rows are not there to be read."""

    queries: Source
    names: list[str]
    pieces: list[Columns] | None = None

    def __call__(self) -> list[Columns]:
        if self.pieces is None:
            rows = -(-self.queries.rows // 8) or 1
            chunks = () if self.queries.one_chunk_per_task else self.queries.chunks(rows)
            firsts = (islice(c.read(self.names, 128), 1) for c in chunks[:: 1 + len(chunks) // 12])
            self.pieces = [piece for first in firsts for piece in first]
        return self.pieces


def _query_bytes(fit: Fit, streamed: bool = True) -> int:
    searching = 3 * neighbors.state_size(fit) if streamed else 0
    copies = 1 + 2 * fit.layout.axes * fit.finite_differences
    summed = len(fit.signature.terms)
    if iterates(fit.options, fit.encoder.geometry):
        summed += 2 * len(linked(fit).signature.terms)
    return 8 * copies * (12 + fit.layout.keys + summed + searching)


def _rounded_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple
