"""Tasks that build the indexes of a plan, and that answer slabs of a block's queries from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dasknw.engine.graph import Graph, accumulate
from dasknw.engine.tasks import Partial, States
from dasknw.executors.base import Ref
from dasknw.model.encoder import Queries
from dasknw.model.sums import Sums
from dasknw.routes.base import IndexRoute, Route
from dasknw.simd.lanes import LANES
from dasknw.sources.base import Chunk


@dataclass
class Pieces:
    """Things in order: batches of rows, parts of an index, or the answers to slabs of queries."""

    arrays: list[Any] = field(default_factory=list)

    @property
    def state(self) -> "Pieces":
        return self

    def add(self, rows: np.ndarray) -> None:
        self.arrays.append(rows)

    def merged(self, other: "Pieces") -> "Pieces":
        return Pieces(self.arrays + other.arrays)


def windows(graph: Graph, label: str, at: int, queries: Ref) -> Ref:
    """Return a `Partial` with the windows of one route's queries."""
    return _asked(graph, label, "windows", _all_windows, at, queries)


def sums(graph: Graph, label: str, at: int, queries: Ref) -> Ref:
    """Return a `Partial` with the sums of one route's queries."""
    return _asked(graph, label, "sums", _all_sums, at, queries)


def _asked(
    graph: Graph, label: str, question: str, join: Callable[..., Partial], at: int, queries: Ref
) -> Ref:
    if ("index", at) not in graph.kept:
        batches = graph.collected(_encode)
        # Stacking is a task of its own, so that the batches are freed before indexes are built.
        rows = graph.submit(_stacked, graph.routes, batches)
        for each, route in graph.plan.indexed.items():
            parts = (graph.submit(_index, graph.routes, each, rows, n) for n in range(route.parts))
            graph.kept["index", each] = graph.merged(parts)
    count, known = graph.plan.slabs(at), (graph.routes, at, graph.kept["index", at], queries)
    if count == 1 or graph.plan.indexed[at].whole_blocks:
        return graph.submit(_answer, question, *known, stage=label)
    slabs = graph.merged(
        graph.submit(_answer_slab, question, *known, slab, count, stage=label)
        for slab in range(count)
    )
    return graph.submit(join, graph.routes, at, queries, slabs)


def _encode(chunks: Sequence[Chunk], routes: list[Route], batch: int) -> States:
    own = {at: route for at, route in enumerate(routes) if isinstance(route, IndexRoute)}
    takers = {at: (route.fit.encoder, Pieces()) for at, route in own.items()}
    return accumulate(chunks, takers, batch)


def _stacked(routes: list[IndexRoute], batches: Partial) -> Partial:
    rows = {
        at: [np.concatenate(each.arrays)] if routes[at].parts == 1 else each.arrays
        for at, each in batches.states.items()
    }
    return replace(batches, states=rows)


def _index(routes: list[IndexRoute], at: int, rows: Partial, part: int) -> Partial:
    return replace(rows, states={at: Pieces([routes[at].index(rows.states[at], part)])})


def _answer(
    question: str, routes: list[IndexRoute], at: int, index: Partial, queries: list[Queries]
) -> Partial:
    answer = getattr(routes[at], question)(index.states[at].arrays, queries[at])
    return replace(index, states={at: answer})


def _answer_slab(
    question: str,
    routes: list[IndexRoute],
    at: int,
    index: Partial,
    queries: list[Queries],
    slab: int,
    slabs: int,
) -> Partial:
    live = queries[at].live
    bundles = -(-len(live) // LANES)
    start, stop = (bundles * end // slabs * LANES for end in (slab, slab + 1))
    asked = queries[at].taken(live[start:stop])
    answer = getattr(routes[at], question)(index.states[at].arrays, asked)
    return replace(index, states={at: Pieces([answer])})


def _all_windows(routes: list[Route], at: int, queries: list[Queries], slabs: Partial) -> Partial:
    answers = np.concatenate(slabs.states[at].arrays)
    found = np.ones((len(queries[at].rows), answers.shape[1]))
    found[queries[at].live] = answers
    return Partial({at: found})


def _all_sums(routes: list[Route], at: int, queries: list[Queries], slabs: Partial) -> Partial:
    parts: list[Sums] = slabs.states[at].arrays
    found = Sums.empty(routes[at].fit.signature, len(queries[at].rows))
    found.values[queries[at].live] = np.concatenate([part.values for part in parts])
    ran = frozenset().union(*(part.routes for part in parts))
    return replace(slabs, states={at: replace(found, routes=ran)})
