"""Tasks that maximise each query's local likelihood by Newton's method, from the draft's constant.

If the rows fit in memory, one task takes a slab of queries through every step. Otherwise each step
is a pass over the rows, and the tasks of the passes that no query needs read nothing.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from dasknw.engine.graph import Graph, accumulate
from dasknw.engine.indexes import Pieces
from dasknw.engine.plan import LEAST_SLAB, TASK_SECONDS
from dasknw.engine.tasks import Partial, States
from dasknw.engine.visits import slab_count
from dasknw.executors.base import Ref
from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.newton import Newton, Start, most_passes, with_maxima
from dasknw.progress.meters import part
from dasknw.routes.base import Route
from dasknw.routes.pairwise import tree
from dasknw.routes.pairwise.passes import TYPICAL_PASSES, Passes
from dasknw.sources.base import Chunk

if TYPE_CHECKING:
    from dasknw.engine.stages import Drafts

_SLAB_VALUES = 1 << 18  # sums, whose working arrays then stay in cache
_MOST_TASKS = 100_000  # of streamed passes, most of which end at once


def maximised(graph: Graph, label: str, queries: Ref, drafts: Ref) -> Ref:
    """Return the block's `Drafts`, with the maxima of each route that has `passes`."""
    planned = {at: route.visits for at, route in enumerate(graph.plan.routes) if route.passes}
    starts = graph.submit(_starts, graph.routes, queries, drafts)
    held = [at for at, visits in planned.items() if visits.index_bytes]
    found = [ref for at in held for ref in _in_memory(graph, label, held, at, starts)]
    if streamed := [at for at in planned if at not in held]:
        found.append(_streamed(graph, label, streamed, starts))
    return graph.submit(_corrected, drafts, graph.merged(found))


def _corrected(drafts: "Drafts", maxima: Partial) -> "Drafts":
    each = list(drafts.each)
    for at, found in maxima.states.items():
        each[at] = with_maxima(each[at], found.arrays)
    return drafts._replace(each=each, files_read=drafts.files_read | maxima.files_read)


def _passes(route: Route) -> Passes:
    assert route.passes
    return route.passes


def _starts(routes: list[Route], queries: list[Queries], drafts: "Drafts") -> dict[int, Start]:
    found = {}
    for at, (route, asked, draft) in enumerate(zip(routes, queries, drafts.each, strict=True)):
        if route.passes:  # queries in one slab should lie together
            order, _ = tree.ordered(route.fit, asked.rows, asked.live, LEAST_SLAB)
            found[at] = Start.of(route.fit, asked, draft, order)
    return found


def _in_memory(graph: Graph, label: str, held: list[int], at: int, starts: Ref) -> Iterator[Ref]:
    plan = graph.plan
    if ("passes", at) not in graph.kept:
        batches = graph.collected(_encode, held)
        for each in held:
            graph.kept["passes", each] = graph.submit(_index, graph.routes, each, batches)
    count = slab_count(plan, at, _SLAB_VALUES / len(_passes(plan.routes[at]).fit.signature.terms))
    for slab in range(count):
        known = graph.routes, at, graph.kept["passes", at], starts
        yield graph.submit(_maximise, *known, slab, count, stage=label)


def _encode(chunks: Sequence[Chunk], routes: list[Route], held: list[int], batch: int) -> States:
    takers = {at: (_passes(routes[at]).fit.encoder, Pieces()) for at in held}
    return accumulate(chunks, takers, batch)


def _index(routes: list[Route], at: int, batches: Partial) -> Partial:
    rows = np.concatenate(batches.states[at].arrays)
    return replace(batches, states={at: _passes(routes[at]).index(rows)})


def _maximise(
    routes: list[Route], at: int, index: Partial, starts: dict[int, Start], slab: int, slabs: int
) -> Partial:
    passes = _passes(routes[at])
    newton, left = Newton(passes.fit, starts[at].slab(slab, slabs)), 1.0
    while asked := newton.asked():
        with part(share := left / 3):
            newton.take(passes.sums(asked[0], index.states[at], asked[1]))
        left -= share
    return replace(index, states={at: Pieces(newton.maxima)})


def _streamed(graph: Graph, label: str, streamed: list[int], starts: Ref) -> Ref:
    plan = graph.plan
    count = max(most_passes(_passes(plan.routes[at]).fit) for at in streamed)
    seconds = sum(plan.routes[at].visits.cost for at in streamed) / 1e9 / len(plan.blocks)
    # A tree over fewer rows prunes less, so a task has a batch of them at least.
    batches = math.ceil(plan.run.source.rows / plan.batch)
    tasks = min(
        math.ceil(seconds / TYPICAL_PASSES / TASK_SECONDS),
        batches,
        _MOST_TASKS // count // len(plan.blocks),
    )
    shares = graph.assignments(max(tasks, math.ceil(plan.run.executor.threads / len(plan.blocks))))
    newtons = graph.submit(_begun, graph.routes, streamed, starts)
    for number in range(count):
        asked = graph.submit(_asked, newtons)
        stage = label if number < TYPICAL_PASSES else "Checking"
        sums = graph.merged(graph.tasks(stage, shares, _sum, asked))
        newtons = graph.submit(_advanced, newtons, sums)
    return graph.submit(_ended, newtons)


def _begun(routes: list[Route], streamed: list[int], starts: dict[int, Start]) -> Partial:
    return Partial({at: Newton(_passes(routes[at]).fit, starts[at]) for at in streamed})


def _asked(newtons: Partial) -> dict[int, tuple[Fit, Queries]]:
    return {at: asked for at, newton in newtons.states.items() if (asked := newton.asked())}


def _sum(
    chunks: Sequence[Chunk], routes: list[Route], asked: dict[int, tuple[Fit, Queries]], batch: int
) -> States:
    takers = {
        at: (fit.encoder, _passes(routes[at]).accumulator(fit, queries))
        for at, (fit, queries) in asked.items()
    }
    return accumulate(chunks, takers, batch)


def _advanced(newtons: Partial, sums: Partial) -> Partial:
    # A task may be run again, so it leaves its arguments as they are.
    states = newtons.states | {at: newtons.states[at].copy() for at in sums.states}
    for at, found in sums.states.items():
        states[at].take(found)
    return Partial(states, newtons.files_read | sums.files_read)


def _ended(newtons: Partial) -> Partial:
    return replace(newtons, states={at: Pieces(n.maxima) for at, n in newtons.states.items()})
