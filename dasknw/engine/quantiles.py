"""Tasks that find a block's quantiles: on a tree in memory, or else in passes over the rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from dasknw.engine import visits
from dasknw.engine.graph import Graph, accumulate
from dasknw.engine.indexes import Pieces
from dasknw.engine.tasks import Partial, States
from dasknw.executors.base import Ref
from dasknw.model.encoder import Queries
from dasknw.model.statistics.quantiles import polynomials, with_quantiles
from dasknw.routes.base import Route
from dasknw.routes.pairwise import pairs, tree
from dasknw.routes.quantiles import search
from dasknw.routes.quantiles.search import Pass, Search
from dasknw.sources.base import Chunk

if TYPE_CHECKING:
    from dasknw.engine.stages import Drafts


def filled(graph: Graph, label: str, at: int, size: int, queries: Ref, drafts: Ref) -> Ref:
    """Return the drafts of a block of `size` queries, with one route's quantiles in them."""
    route, asked = graph.plan.routes[at], graph.submit(_asked, graph.routes, at, queries, drafts)
    if route.visits.index_bytes:
        found = visits.answers(graph, label, at, search.answers, asked)
    else:
        slabs = search.slabs(route.fit, size, graph.plan.run.executor.memory)
        found = graph.merged(_streamed(graph, label, at, asked, n, slabs) for n in range(slabs))
    return graph.submit(_filled, graph.routes, at, drafts, asked, found)


def _asked(routes: list[Route], at: int, queries: list[Queries], drafts: "Drafts") -> Queries:
    """Order the queries so that neighbours share a slab. Copies for gradients need nothing."""
    fit, steps = routes[at].fit, queries[at].steps
    asked = pairs.asking(queries[at], *polynomials(fit, drafts.each[at].quantities))
    live = asked.live if steps is None else asked.live[asked.live < steps.shape[1]]
    return replace(asked, live=tree.ordered(fit, asked.rows, live, 64)[0])


def _streamed(graph: Graph, label: str, at: int, asked: Ref, slab: int, slabs: int) -> Ref:
    searching = graph.submit(_begun, graph.routes, at, asked, slab, slabs)
    shares = graph.assignments(graph.plan.recompute_tasks)
    # Most searches end early, and then their remaining tasks read nothing.
    for _ in range(search.most_passes(graph.plan.routes[at].fit)):
        states = graph.merged(graph.tasks(label, shares, _pass, searching))
        searching = graph.submit(_advanced, searching, states)
    return graph.submit(_ended, searching)


def _begun(routes: list[Route], at: int, asked: Queries, slab: int, slabs: int) -> Partial:
    plain = pairs.plain_fit(routes[at].fit)
    return Partial({at: Search.begun(plain, visits.slab_of(asked, slab, slabs))})


def _pass(chunks: Sequence[Chunk], _: list[Route], searching: Partial, batch: int) -> States:
    takers = {at: (s.plain.encoder, Pass(s)) for at, s in searching.states.items() if not s.done}
    return accumulate(chunks, takers, batch)


def _advanced(searching: Partial, found: Partial) -> Partial:
    after = {at: searching.states[at].after(state) for at, state in found.states.items()}
    return Partial(searching.states | after, searching.files_read | found.files_read)


def _ended(searching: Partial) -> Partial:
    return replace(searching, states={at: Pieces([s.lows]) for at, s in searching.states.items()})


def _filled(
    routes: list[Route], at: int, drafts: "Drafts", asked: Queries, found: Partial
) -> "Drafts":
    each, answers = list(drafts.each), np.concatenate(found.states[at].arrays)
    residuals = np.full((len(asked.rows), answers.shape[1]), np.nan)
    residuals[asked.live] = answers
    quantities = with_quantiles(routes[at].fit, each[at].quantities, residuals)
    each[at] = replace(each[at], quantities=quantities)
    return drafts._replace(each=each, files_read=drafts.files_read | found.files_read)
