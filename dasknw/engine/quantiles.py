"""Tasks that find a block's quantiles: on a tree in memory, or else in passes over the rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from dasknw.engine import visits
from dasknw.engine.graph import Graph, accumulate
from dasknw.engine.indexes import Pieces
from dasknw.engine.plan import LEAST_SLAB
from dasknw.engine.tasks import Partial, States
from dasknw.executors.base import Ref
from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.statistics.quantiles import polynomials, with_columns
from dasknw.routes.base import Route
from dasknw.routes.distinct import distinct
from dasknw.routes.pairwise import pairs, tree
from dasknw.routes.quantiles import costs, expansions, held, search
from dasknw.routes.quantiles.expansions import Cells, Expansion
from dasknw.routes.quantiles.search import Search
from dasknw.sources.base import Chunk

if TYPE_CHECKING:
    from dasknw.engine.stages import Drafts


_Work = Search | Expansion
_Begin = Callable[[Fit, Queries, int, int], _Work]  # from the slab's number, and a state's bytes


def filled(graph: Graph, label: str, at: int, size: int, queries: Ref, drafts: Ref) -> Ref:
    """Return the drafts of a block of `size` queries, with one route's quantiles in them."""
    fit, planned = graph.plan.routes[at].fit, graph.plan.routes[at].visits
    memory, found = graph.plan.run.executor.memory // costs.STATE_SHARE, list[Ref]()
    asked = graph.submit(_asked, graph.routes, at, queries, drafts)

    def left() -> Ref:
        return graph.submit(_left, asked, graph.merged(found)) if found else asked

    def streamed(begin: _Begin, slabs: int, passes: int) -> Ref:
        known = begin, graph.routes, at, left(), memory
        works = (graph.submit(_begun, *known, slab) for slab in range(slabs))
        return graph.merged(_streamed(graph, label, passes, work) for work in works)

    # Each way leaves the queries that it cannot certify to the next, and the last serves any.
    for sampler in planned.samplers:
        found.append(visits.answers(graph, label, at, sampler.answers, left(), sampler))
    if planned.index_bytes:
        found.append(visits.answers(graph, label, at, held.answers, left()))
    else:
        if planned.cells:
            found.append(
                streamed(_expansion, costs.cell_slabs(fit, planned.cells, size, memory), 2)
            )
        found.append(
            streamed(_search, costs.search_slabs(fit, size, memory), search.most_passes(fit))
        )
    return graph.submit(_filled, graph.routes, at, drafts, asked, graph.merged(found))


@dataclass(frozen=True, kw_only=True)
class _Asked(Queries):
    """Of identical queries, only one need be live."""

    twins: np.ndarray  # for each query, the position of the one that is answered in its place


def _asked(routes: list[Route], at: int, queries: list[Queries], drafts: "Drafts") -> _Asked:
    """Order the queries so that neighbours share a slab. Copies for gradients need nothing."""
    fit, steps = routes[at].fit, queries[at].steps
    asked = pairs.asking(queries[at], *polynomials(fit, drafts.each[at].quantities))
    live = asked.live if steps is None else asked.live[asked.live < steps.shape[1]]
    plain, twins = pairs.plain_fit(fit), np.arange(len(asked.rows))
    arranged = (live[1:] < live[:-1]).any()  # by the route, for its own slabs
    if not search.room(plain):  # a few neighbours cost no more than a search for twins would
        numbers, keys = distinct(asked.rows.take(live, axis=0).T[: max(plain.layout.keys, 1)])
        chosen = np.empty(len(keys), np.int64)
        chosen[numbers] = live
        twins[live], live = chosen[numbers], chosen
    if not arranged:
        live = tree.ordered(plain, asked.rows, live, LEAST_SLAB)[0]
    if routes[at].visits.cells:  # a cell that two slabs shared would be summed twice
        live = live[expansions.by_cell(plain, asked.rows[live])[1]]
    return _Asked(**vars(replace(asked, live=live)), twins=twins)


def _left(asked: Queries, found: Partial) -> Queries:
    [pieces], answered = found.states.values(), np.zeros(len(asked.rows), bool)
    for positions, answers in pieces.arrays:
        answered[positions] |= ~np.isnan(answers).any(axis=1)
    return replace(asked, live=asked.live[~answered[asked.live]])


def _expansion(plain: Fit, asked: Queries, slab: int, memory: int) -> Expansion:
    each = max(memory // expansions.cell_bytes(plain), 1)
    return Expansion.begun(Cells.of(plain, asked).some(slab * each, each))


def _search(plain: Fit, asked: Queries, slab: int, memory: int) -> Search:
    """Each slab is filled before the next, since an empty one reads no rows."""
    each = max(memory // search.query_bytes(plain), 1)
    return Search.begun(plain, asked, asked.live[slab * each : (slab + 1) * each], memory)


def _begun(
    begin: _Begin, routes: list[Route], at: int, asked: Queries, memory: int, slab: int
) -> Partial:
    return Partial({at: begin(pairs.plain_fit(routes[at].fit), asked, slab, memory)})


def _streamed(graph: Graph, label: str, passes: int, work: Ref) -> Ref:
    """Most searches end early, and then their remaining tasks read nothing."""
    shares = graph.assignments(graph.plan.recompute_tasks)
    for _ in range(passes):
        work = graph.submit(_advanced, work, graph.merged(graph.tasks(label, shares, _pass, work)))
    return graph.submit(_ended, work)


def _pass(chunks: Sequence[Chunk], _: list[Route], work: Partial, batch: int) -> States:
    takers = {at: (w.plain.encoder, w.accumulator()) for at, w in work.states.items() if not w.done}
    return accumulate(chunks, takers, batch)


def _advanced(work: Partial, found: Partial) -> Partial:
    after = {at: work.states[at].after(state) for at, state in found.states.items()}
    return Partial(work.states | after, work.files_read | found.files_read)


def _ended(work: Partial) -> Partial:
    return replace(work, states={at: Pieces([each.found]) for at, each in work.states.items()})


def _filled(
    routes: list[Route], at: int, drafts: "Drafts", asked: _Asked, found: Partial
) -> "Drafts":
    each, pieces = list(drafts.each), found.states[at].arrays
    residuals = np.full((len(asked.rows), pieces[0][1].shape[1]), np.nan)
    for positions, answers in pieces:
        residuals[positions] = answers
    quantities = with_columns(routes[at].fit, each[at].quantities, residuals.take(asked.twins, 0))
    each[at] = replace(each[at], quantities=quantities)
    return drafts._replace(each=each, files_read=drafts.files_read | found.files_read)
