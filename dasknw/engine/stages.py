"""A job is a list of stages. Each takes a block of queries past the training rows once.

A stage submits tasks, and the plain functions after it are what those tasks run. The graph is
static: no stage waits for a result, so the same list serves threads, clusters and lazy graphs.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dasknw.engine import clusters, indexes, likelihood, logs, quantiles
from dasknw.engine.graph import Graph, accumulate
from dasknw.engine.nearby import narrowed
from dasknw.engine.plan import Plan
from dasknw.engine.tasks import READ_ROWS, Partial, States
from dasknw.executors.base import Ref
from dasknw.model.encoder import Queries
from dasknw.model.finish import Draft, finish
from dasknw.model.own_folds import with_own_folds
from dasknw.routes.base import PairRoute, Route, SummaryRoute
from dasknw.routes.pairwise import neighbors
from dasknw.routes.pairwise.accumulators import FEW_QUERIES, exact_accumulator
from dasknw.routes.pairwise.neighbors import Search
from dasknw.sources.base import Chunk


class Drafts(NamedTuple):
    each: list[Draft]  # by route
    files_read: frozenset[str]


class Block(NamedTuple):
    """Some queries on their way through the stages."""

    chunks: Sequence[Chunk]
    queries: Ref  # a list of `Queries`: the same ones, as each route's fit encodes them
    drafts: Ref = None  # `Drafts`, once they have been summed


class Stage:
    label: str  # as progress shows it

    def wanted(self, route: Route) -> bool:
        return True

    def submit(self, graph: Graph, block: Block) -> Block:
        raise NotImplementedError


class FindNeighbors(Stage):
    """Sets each query's window to reach its k-th nearest row."""

    label = "Finding neighbours"

    def wanted(self, route: Route) -> bool:
        return route.fit.signature.adaptive

    def submit(self, graph: Graph, block: Block) -> Block:
        routes = {at: route for at, route in enumerate(graph.plan.routes) if self.wanted(route)}
        indexed = [at for at in graph.plan.indexed if at in routes]
        found = [indexes.windows(graph, self.label, at, block.queries) for at in indexed]
        if streamed := [at for at in routes if at not in indexed]:
            searches = graph.submit(_begun, graph.routes, streamed, block.queries)
            shares = graph.assignments(graph.plan.pair_tasks)
            # Most searches end early, and then their remaining tasks read nothing.
            for _ in range(max(neighbors.most_passes(routes[at].fit) for at in streamed)):
                states = graph.merged(graph.tasks(self.label, shares, _search, searches))
                searches = graph.submit(_advanced, searches, states)
            found.append(graph.submit(_ended, searches))
        queries = graph.submit(_with_windows, block.queries, graph.merged(found))
        return block._replace(queries=queries)


def _begun(routes: list[Route], streamed: list[int], queries: list[Queries]) -> dict[int, Search]:
    return {at: Search.begun(routes[at].fit, queries[at]) for at in streamed}


def _search(
    chunks: Sequence[Chunk], routes: list[Route], searches: dict[int, Search], batch: int
) -> States:
    takers = {at: (s.fit.encoder, s.accumulator()) for at, s in searches.items() if not s.done}
    return accumulate(chunks, takers, batch)


def _advanced(searches: dict[int, Search], found: Partial) -> dict[int, Search]:
    return searches | {at: searches[at].after(state) for at, state in found.states.items()}


def _ended(searches: dict[int, Search]) -> Partial:
    return Partial({at: search.windows for at, search in searches.items()})


def _with_windows(queries: list[Queries], windows: Partial) -> list[Queries]:
    found = windows.states
    return [q.within(found[at]) if at in found else q for at, q in enumerate(queries)]


class Sum(Stage):
    """Sums each fit on its route, and finishes a draft of its results."""

    label = "Summing"

    def submit(self, graph: Graph, block: Block) -> Block:
        ways = self._pairs, self._summaries, self._indexes, self._logs
        sums = graph.merged(ref for way in ways for ref in way(graph, block))
        return block._replace(drafts=graph.submit(_draft, graph.routes, block.queries, sums))

    def _pairs(self, graph: Graph, block: Block) -> Iterator[Ref]:
        if "pairs" in graph.kept:
            return iter([graph.kept["pairs"]])
        plan, reuse = graph.plan, graph.plan.run.reuse
        routes = {at: route for at, route in enumerate(plan.routes) if isinstance(route, PairRoute)}
        shares = graph.assignments(plan.pair_tasks) if routes else []
        # A window set by neighbours changes with any row, so its sums are not worth keeping.
        if reuse and routes and not any(route.fit.neighbors for route in routes.values()):
            work = [
                (at, route.fit.identity, route.needs_certifying) for at, route in routes.items()
            ]
            shares = graph.assignments(plan.pair_tasks, plan.block_bytes * len(plan.blocks))
            shares = [reuse.keyed(each, work, queries=block.chunks) for each in shares]
        return graph.tasks(self.label, shares, _sum_pairs, block.queries)

    def _indexes(self, graph: Graph, block: Block) -> Iterator[Ref]:
        return (indexes.sums(graph, self.label, at, block.queries) for at in graph.plan.indexed)

    def _logs(self, graph: Graph, block: Block) -> Iterator[Ref]:
        for at in graph.plan.logs:
            yield from logs.sums(graph, self.label, at, block.queries)

    def _summaries(self, graph: Graph, block: Block) -> Iterator[Ref]:
        plan, reuse = graph.plan, graph.plan.run.reuse
        for key, sharing in plan.summaries.items():
            at, route = max(sharing.items(), key=lambda item: item[1].summary_bytes)
            for region in range(route.regions):
                if (summary := graph.kept.get((key, region))) is None:
                    shares = graph.assignments(
                        plan.summary_tasks(route.regions), route.summary_bytes
                    )
                    shares = [reuse.keyed(s, key, region, at) for s in shares] if reuse else shares
                    summary = graph.merged(
                        graph.tasks("Summarising", shares, _summarise, at, region)
                    )
                    if route.prepared_bytes:
                        summary = graph.submit(_prepared, graph.routes, at, summary)
                if plan.keeps_summaries:
                    graph.kept[key, region] = summary
                for user, each in sharing.items():
                    for slab in range(each.slabs):
                        arguments = graph.routes, user, slab, summary, block.queries
                        yield graph.submit(_evaluate, *arguments, stage=self.label)


def _sum_pairs(
    chunks: Sequence[Chunk], routes: list[Route], queries: list[Queries], batch: int
) -> States:
    own = {at: route for at, route in enumerate(routes) if isinstance(route, PairRoute)}
    takers = {at: (route.fit.encoder, route.accumulator(queries[at])) for at, route in own.items()}
    asked = any(len(queries[at].live) for at in own)  # a lazy graph's batch of strays may be empty
    return accumulate(chunks if asked else (), takers, batch)


def _summarise(
    chunks: Sequence[Chunk], routes: list[SummaryRoute], at: int, region: int, batch: int
) -> States:
    taker = routes[at].encoder, routes[at].summariser(region)
    return accumulate(chunks, {at: taker}, routes[at].batch(batch))


def _prepared(routes: list[SummaryRoute], at: int, summary: Partial) -> Partial:
    return Partial({at: routes[at].prepared(summary.states[at])}, summary.files_read)


def _evaluate(
    routes: list[SummaryRoute], at: int, slab: int, summary: Partial, queries: list[Queries]
) -> Partial:
    [state] = summary.states.values()
    return Partial({at: routes[at].evaluate(state, queries[at], slab)}, summary.files_read)


def _draft(routes: list[Route], queries: list[Queries], sums: Partial) -> Drafts:
    states = with_own_folds([route.fit for route in routes], sums.states)
    each = [
        finish(route.fit, queries[at], states[at], route.needs_certifying)
        for at, route in enumerate(routes)
    ]
    return Drafts(each, sums.files_read)


class Recompute(Stage):
    """Sums the uncertified queries again, strictly. If there are none, its tasks read nothing."""

    label = "Checking"

    def wanted(self, route: Route) -> bool:
        return route.needs_certifying

    def submit(self, graph: Graph, block: Block) -> Block:
        # A quick call to a kept summary runs each task at once, so its drafts can be seen.
        done = graph.plan.kept and isinstance(block.drafts, Drafts)
        if done and not any(len(draft.uncertified) for draft in block.drafts.each):
            return block
        queries = self.doubted(graph, block)
        return self.corrected(graph, block, queries, self.summed(graph, queries))

    def doubted(self, graph: Graph, block: Block) -> Ref:
        return graph.submit(_uncertified, graph.routes, block.queries, block.drafts)

    def summed(self, graph: Graph, queries: Ref) -> Ref:
        shares = graph.assignments(graph.plan.recompute_tasks)
        return graph.merged(graph.tasks(self.label, shares, _sum_strictly, queries))

    def corrected(self, graph: Graph, block: Block, queries: Ref, sums: Ref) -> Block:
        drafts = graph.submit(_corrected, graph.routes, block.drafts, queries, sums)
        return block._replace(drafts=drafts)


def _uncertified(routes: list[Route], queries: list[Queries], drafts: Drafts) -> list[Queries]:
    return [
        asked.subset(draft.uncertified, draft.centres, route.recompute_radius(draft.least_mass))
        for route, asked, draft in zip(routes, queries, drafts.each, strict=True)
    ]


def _sum_strictly(
    chunks: Sequence[Chunk], routes: list[Route], queries: list[Queries], batch: int
) -> States:
    fits = {at: route.fit.strict() for at, route in enumerate(routes) if len(queries[at].rows)}
    takers = {at: (fit.encoder, exact_accumulator(fit, queries[at])) for at, fit in fits.items()}
    few = all(len(each.rows) <= FEW_QUERIES for each in queries)  # they grow no tree
    chunks = narrowed(chunks, fits, queries)
    return accumulate(chunks, takers, min(batch, READ_ROWS) if few else batch)


def _corrected(
    routes: list[Route], drafts: Drafts, queries: list[Queries], sums: Partial
) -> Drafts:
    each = list(drafts.each)
    for at, strict in sums.states.items():
        each[at] = each[at].corrected(finish(routes[at].fit.strict(), queries[at], strict, False))
    return Drafts(each, drafts.files_read | sums.files_read)


class Visit(Stage):
    """Takes the queries past their rows once more, to add to their drafts what sums cannot give."""

    def submit(self, graph: Graph, block: Block) -> Block:
        for at in (at for at, route in enumerate(graph.plan.routes) if self.wanted(route)):
            block = block._replace(drafts=self.filled(graph, at, block))
        return block

    def filled(self, graph: Graph, at: int, block: Block) -> Ref:
        """Return the block's drafts, with that of one route completed."""
        raise NotImplementedError


class Maximise(Visit):
    """Fits a family's slopes by Newton's method, from the constant that has been summed."""

    label = "Maximising"

    def wanted(self, route: Route) -> bool:
        return bool(route.passes)

    def submit(self, graph: Graph, block: Block) -> Block:
        """All routes share each step's pass over the rows."""
        drafts = likelihood.maximised(graph, self.label, block.queries, block.drafts)
        return block._replace(drafts=drafts)


class FindQuantiles(Visit):
    """Ranks the rows in each query's window."""

    label = "Finding quantiles"

    def wanted(self, route: Route) -> bool:
        return bool(route.fit.options.quantiles)

    def filled(self, graph: Graph, at: int, block: Block) -> Ref:
        size = sum(chunk.rows for chunk in block.chunks)
        return quantiles.filled(graph, self.label, at, size, block.queries, block.drafts)


class ClusterErrors(Visit):
    """Adds up the scores of each cluster in each query's window."""

    label = "Clustering errors"

    def wanted(self, route: Route) -> bool:
        return bool(route.fit.encoder.clusters)

    def filled(self, graph: Graph, at: int, block: Block) -> Ref:
        return clusters.filled(graph, self.label, at, block.queries, block.drafts)


STAGES = (FindNeighbors(), Sum(), Recompute(), Maximise(), FindQuantiles(), ClusterErrors())


def stages_of(plan: Plan) -> list[Stage]:
    return [stage for stage in STAGES if any(map(stage.wanted, plan.routes))]
