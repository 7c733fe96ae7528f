"""Tasks that take queries past their rows once more, after the sums, on one tree in memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from dasknw.engine.graph import Graph, accumulate
from dasknw.engine.indexes import Pieces
from dasknw.engine.plan import LEAST_SLAB, SHARED_SECONDS
from dasknw.engine.tasks import Partial, States
from dasknw.executors.base import Ref
from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.routes.base import Route
from dasknw.routes.pairwise.pairs import grown, plain_fit
from dasknw.routes.pairwise.tree import Tree
from dasknw.sources.base import Chunk

Question = Callable[[Fit, Tree, Queries], np.ndarray]  # it gives a row for each query
_TASK_SECONDS = 4.0


def answers(graph: Graph, label: str, at: int, question: Question, asked: Ref) -> Ref:
    """Return a `Partial` with the answers of each slab of the live queries, in their order."""
    plan = graph.plan
    if ("rows", at) not in graph.kept:
        shares = graph.assignments(plan.summary_tasks(1))
        batches = graph.merged(graph.tasks("Indexing", shares, _encode, at))
        graph.kept["rows", at] = graph.submit(_index, graph.routes, at, batches)
    seconds = plan.routes[at].visits.cost / 1e9 / len(plan.blocks)
    shared = min(seconds / SHARED_SECONDS / 5, 8 * plan.run.executor.threads)
    most = plan.queries.rows / len(plan.blocks) / LEAST_SLAB
    count = math.ceil(min(max(shared, seconds / _TASK_SECONDS), most)) or 1
    known = question, graph.routes, at, graph.kept["rows", at], asked
    return graph.merged(
        graph.submit(_answer, *known, slab, count, stage=label) for slab in range(count)
    )


def slab_of(asked: Queries, slab: int, slabs: int) -> Queries:
    count = len(asked.live)
    return asked.taken(asked.live[count * slab // slabs : count * (slab + 1) // slabs])


def _encode(chunks: Sequence[Chunk], routes: list[Route], at: int, batch: int) -> States:
    return accumulate(chunks, {at: (plain_fit(routes[at].fit).encoder, Pieces())}, batch)


def _index(routes: list[Route], at: int, batches: Partial) -> Partial:
    rows = np.concatenate(batches.states[at].arrays)
    return replace(batches, states={at: grown(plain_fit(routes[at].fit), rows)})


def _answer(
    question: Question,
    routes: list[Route],
    at: int,
    index: Partial,
    asked: Queries,
    slab: int,
    slabs: int,
) -> Partial:
    answer = question(plain_fit(routes[at].fit), index.states[at], slab_of(asked, slab, slabs))
    return replace(index, states={at: Pieces([answer])})
