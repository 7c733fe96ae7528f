"""Tasks that take queries past their rows once more, after the sums, on one tree in memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from dasknw.engine.graph import Graph
from dasknw.engine.indexes import Pieces
from dasknw.engine.plan import LEAST_SLAB, SHARED_SECONDS, TASK_SECONDS, Plan
from dasknw.engine.tasks import Partial, States, batches
from dasknw.executors.base import Ref
from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.progress.meters import check_stopped
from dasknw.routes.base import Route
from dasknw.routes.pairwise.pairs import grown, plain_fit
from dasknw.routes.pairwise.tree import Tree
from dasknw.sources.base import Chunk

Question = Callable[[Fit, Tree, Queries], np.ndarray]  # it gives a row for each query
Sampler = Callable[[Fit, np.ndarray], np.ndarray]


def answers(
    graph: Graph, label: str, at: int, question: Question, asked: Ref, sample: Sampler | None = None
) -> Ref:
    """Return a `Partial` with, for each slab of the live queries, their positions and answers.

    With `sample`, the tree holds only the rows that it returns.
    """
    count = slab_count(graph.plan, at)
    if cells := graph.plan.routes[at].visits.cells:  # slabs that share a cell each sum it
        count = min(count, max(cells // 4, graph.plan.run.executor.threads))
    known = question, graph.routes, at, _tree(graph, at, sample), asked
    return graph.merged(
        graph.submit(_answer, *known, slab, count, stage=label) for slab in range(count)
    )


def slab_count(plan: Plan, at: int, most_queries: float = math.inf) -> int:
    """Return how many tasks share one route's visits for a block."""
    seconds = plan.routes[at].visits.cost / 1e9 / len(plan.blocks)
    queries, threads = plan.queries.rows / len(plan.blocks), plan.run.executor.threads
    shared = min(seconds / SHARED_SECONDS / 5, 8 * threads) * (threads > 1)
    wanted = max(shared, seconds / TASK_SECONDS, queries / most_queries)
    return math.ceil(min(wanted, queries / LEAST_SLAB)) or 1


def _tree(graph: Graph, at: int, sample: Sampler | None) -> Ref:
    if (key := ("rows", at, sample)) in graph.kept:
        return graph.kept[key]
    if sample and graph.plan.routes[at].visits.index_bytes:
        rows = graph.submit(_sampled, graph.routes, at, _tree(graph, at, None), sample)
    else:
        rows = graph.collected(_encode, at, sample)
    return graph.kept.setdefault(key, graph.submit(_index, graph.routes, at, rows))


def _encode(
    chunks: Sequence[Chunk], routes: list[Route], at: int, sample: Sampler | None, batch: int
) -> States:
    plain, found = plain_fit(routes[at].fit), []
    for pieces in batches(chunks, plain.encoder.train_columns, batch):
        check_stopped()
        rows = plain.encoder.rows(pieces)
        found.append(sample(plain, rows) if sample else rows)
    return {at: Pieces(found)}


def _sampled(routes: list[Route], at: int, index: Partial, sample: Sampler) -> Partial:
    rows = sample(plain_fit(routes[at].fit), index.states[at].rows)
    return replace(index, states={at: Pieces([rows])})


def _index(routes: list[Route], at: int, encoded: Partial) -> Partial:
    rows = np.concatenate(encoded.states[at].arrays)
    return replace(encoded, states={at: grown(plain_fit(routes[at].fit), rows)})


def _answer(
    question: Question,
    routes: list[Route],
    at: int,
    index: Partial,
    asked: Queries,
    slab: int,
    slabs: int,
) -> Partial:
    some = asked.live[len(asked.live) * slab // slabs : len(asked.live) * (slab + 1) // slabs]
    answer = question(plain_fit(routes[at].fit), index.states[at], asked.taken(some))
    return replace(index, states={at: Pieces([(some, answer)])})
