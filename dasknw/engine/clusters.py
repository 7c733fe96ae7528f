"""Tasks that find a block's clustered errors, for which all the rows of a cluster must meet.

Rows that fit in memory share one tree. Otherwise they are sorted into partitions by their clusters'
codes. A cluster too large for one is spread over several that follow each other, and its scores
are added as those are merged.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from dasknw.engine import visits
from dasknw.engine.graph import Graph, accumulate
from dasknw.engine.indexes import Pieces
from dasknw.engine.tasks import READ_ROWS, Partial, States
from dasknw.executors.base import Ref
from dasknw.executors.spill import Exchange
from dasknw.model.encoder import Queries
from dasknw.model.statistics.clusters import polynomials, with_clusters
from dasknw.routes.base import Route
from dasknw.routes.pairwise import pairs, scores
from dasknw.routes.pairwise.tree import ordered
from dasknw.sources.base import Chunk

if TYPE_CHECKING:
    from dasknw.engine.stages import Drafts

_SAMPLED = 200  # rows of each partition, which give its size to about 7%

Shards = dict[int, np.ndarray]  # encoded rows, by partition


def filled(graph: Graph, label: str, at: int, queries: Ref, drafts: Ref) -> Ref:
    """Return the drafts of a block, with one route's clustered errors in them."""
    asked = graph.submit(_asked, graph.routes, at, queries, drafts)
    if graph.plan.routes[at].visits.index_bytes:
        found = visits.answers(graph, label, at, scores.totals, asked)
    else:
        found = graph.submit(_ended, graph.merged(_partitioned(graph, label, at, asked)))
    return graph.submit(_filled, graph.routes, at, drafts, asked, found)


def _asked(routes: list[Route], at: int, queries: list[Queries], drafts: "Drafts") -> Queries:
    fit = routes[at].fit
    asked = pairs.asking(queries[at], *polynomials(fit, drafts.each[at].quantities))
    return replace(asked, live=ordered(pairs.plain_fit(fit), asked.rows, asked.live, 64)[0])


def _partitioned(graph: Graph, label: str, at: int, asked: Ref) -> Iterator[Ref]:
    plan, executor = graph.plan, graph.executor
    count, step = math.ceil(plan.run.source.rows / plan.batch), math.ceil(plan.batch / _SAMPLED)
    if ("splitters", at) not in graph.kept:
        sample = graph.collected(_sample, at, step)
        graph.kept["splitters", at] = graph.submit(_splitters, sample, at, count)
    known = graph.routes, at, graph.kept["splitters", at]
    senders = [
        (*known, share.source.send([chunk for unit in share.units for chunk in unit], executor))
        for share in graph.assignments(count)
    ]
    exchange = executor.shuffle(_send, senders, count, "Indexing")
    for number in range(count):
        yield graph.submit(_scored, *known, asked, number, exchange, stage=label)


def _sample(chunks: Sequence[Chunk], routes: list[Route], at: int, step: int, _: int) -> States:
    encoder, random = routes[at].fit.encoder, np.random.default_rng(0)
    pieces = (piece for chunk in chunks for piece in chunk.read([str(encoder.clusters)], READ_ROWS))
    codes = map(encoder.cluster_codes, pieces)
    return {at: Pieces([each[random.random(len(each)) * step < 1] for each in codes])}


def _splitters(sample: Partial, at: int, count: int) -> Partial:
    """Return the least code of each partition, and the greatest of the last."""
    codes = np.sort(np.concatenate([[0.0], *sample.states[at].arrays]))
    inner = codes[np.arange(1, count) * len(codes) // count]
    return replace(sample, states={at: np.r_[-np.inf, inner, np.inf]})


def _send(
    routes: list[Route], at: int, splitters: Partial, chunks: Sequence[Chunk]
) -> tuple[Shards, None]:
    taker = pairs.plain_fit(routes[at].fit).encoder, Pieces()
    if not (batches := accumulate(chunks, {at: taker}, READ_ROWS)[at].arrays):
        return {}, None
    rows, inner = np.concatenate(batches), splitters.states[at][1:-1]
    first, last = (inner.searchsorted(rows[:, -1], side) for side in ("left", "right"))
    numbers = first + np.arange(len(rows)) % (last - first + 1)
    order = numbers.argsort(kind="stable")
    present, starts = np.unique(numbers[order], return_index=True)
    return dict(zip(present.tolist(), np.split(rows[order], starts[1:]), strict=False)), None


def _scored(
    routes: list[Route], at: int, splitters: Partial, asked: Queries, number: int, sent: Exchange
) -> Partial:
    plain, ends = pairs.plain_fit(routes[at].fit), splitters.states[at][number : number + 2]
    shards = sent.receive(number)
    tree = pairs.grown(plain, np.concatenate(shards)) if shards else None
    return replace(splitters, states={at: scores.scores_of(plain, tree, asked, *ends)})


def _ended(found: Partial) -> Partial:
    states = {at: Pieces([(..., each.totals)]) for at, each in found.states.items()}
    return replace(found, states=states)


def _filled(
    routes: list[Route], at: int, drafts: "Drafts", asked: Queries, found: Partial
) -> "Drafts":
    each, pieces = list(drafts.each), found.states[at].arrays
    totals = np.zeros((len(asked.rows), pieces[0][1].shape[1]))
    for positions, answers in pieces:
        totals[positions] = answers
    each[at] = replace(
        each[at], quantities=with_clusters(routes[at].fit, each[at].quantities, totals)
    )
    return drafts._replace(each=each, files_read=drafts.files_read | found.files_read)
