"""Tasks for a `LogRoute`: one pass leaves checkpoints, and each block reads on from one of them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from dasknw.engine.graph import Graph
from dasknw.engine.indexes import Pieces
from dasknw.engine.tasks import CHUNK_ROWS, READ_ROWS, Partial, cut
from dasknw.executors.base import Ref
from dasknw.model.encoder import Queries
from dasknw.routes.base import LogRoute
from dasknw.sources.base import Chunk


def sums(graph: Graph, label: str, at: int, queries: Ref) -> Iterator[Ref]:
    """Yield `Partial`s that add up to the sums of one route's queries."""
    plan, source = graph.plan, graph.plan.run.source
    if ("log", at) not in graph.kept:
        # As many stretches for each block, so that a table that is its own queries is cut alike.
        count, blocks = math.ceil(source.rows / plan.logs[at].stride), len(plan.blocks)
        count = round(count / blocks) * blocks or count
        chunks = source.chunks(math.ceil(source.rows / count))
        pasts = graph.merged(
            graph.submit(
                _pasts, source.send(share, graph.executor), graph.routes, at, stage="Summarising"
            )
            for share in cut(chunks, plan.summary_tasks(1))
        )
        shares, first = [], 0
        for share in cut(chunks, plan.pair_tasks):
            shares.append((source.send(share, graph.executor), first))
            first += len(share)
        graph.kept["log", at] = shares, graph.submit(_checkpoints, graph.routes, at, pasts)
    shares, checkpoints = graph.kept["log", at]
    for share in shares:
        yield graph.submit(_resume, *share, graph.routes, at, checkpoints, queries, stage=label)


def _rows(route: LogRoute, chunks: Sequence[Chunk]) -> Iterator[Any]:
    encoder = replace(route.fit.encoder, by_column=True)
    names = list(dict.fromkeys(encoder.train_columns))
    # Long batches of narrow rows leave threads less often waiting for Python's lock.
    rows = max(READ_ROWS, CHUNK_ROWS // encoder.layout.width)
    pieces = (piece for chunk in chunks for piece in chunk.read(names, rows))
    return (encoder.rows([piece]) for piece in pieces)


def _pasts(chunks: Sequence[Chunk], routes: list[LogRoute], at: int) -> Partial:
    pasts = [routes[at].past(_rows(routes[at], [chunk])) for chunk in chunks]
    return Partial({at: Pieces(pasts)}, frozenset(chunk.origin for chunk in chunks))


def _checkpoints(routes: list[LogRoute], at: int, pasts: Partial) -> Partial:
    return replace(pasts, states={at: routes[at].checkpoints(pasts.states[at].arrays)})


def _resume(
    chunks: Sequence[Chunk],
    first: int,
    routes: list[LogRoute],
    at: int,
    checkpoints: Partial,
    queries: list[Queries],
) -> Partial:
    route, own = routes[at], range(first, first + len(chunks))
    accumulator, needed = route.resumed(checkpoints.states[at], queries[at], own)
    for rows in _rows(route, [chunks[stretch - first] for stretch in needed]):
        accumulator.add(rows)
    return replace(checkpoints, states={at: accumulator.state})
