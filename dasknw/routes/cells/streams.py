"""Which polynomials, or streams, each level of a translation makes, and by which matrices.

Terms that have a channel and their degrees along the first axes in common share a stream that far.
"""

import math
from collections.abc import Hashable

import numpy as np

from dasknw.model.fit import Fit
from dasknw.model.signature import KernelSignature
from dasknw.model.terms import Term
from dasknw.routes.cells import moments, operators
from dasknw.routes.cells.grid import directions_of, tapers
from dasknw.routes.cells.operators import Kind, Problem, Zone
from dasknw.routes.cells.translation import AXIS, CATEGORY, ORDINAL, Translations, aligned
from dasknw.simd.routines import routine


def kind_of(signature: KernelSignature, term: Term) -> Kind:
    return term.channel.weights, tuple(map(term.monomial.count, directions_of(signature)))


def links_along(
    signature: KernelSignature, problem: Problem, rank: int
) -> list[list[tuple[int, int, int]]]:
    """Return the (parent, child, table) of each link, by axis. The last children are the terms."""
    known: list[dict[Hashable, int]] = [{} for _ in problem.axes]
    links: list[dict[tuple[int, int, int], None]] = [{} for _ in problem.axes]
    latitude, tables = problem.latitude, list(map(problem.kinds_along, range(len(known))))
    for term in signature.terms:
        kind = kind_of(signature, term)
        for product in range(rank):
            parent = signature.layout.channels.index(term.channel)
            for axis, streams in enumerate(known):
                # A place's products part at its latitude, and are added up at its longitude.
                degrees = (
                    (kind[1][: axis + 2], product) if axis == latitude else kind[1][: axis + 1]
                )
                child = streams.setdefault((term.channel, degrees), len(streams))
                table = tables[axis].index(problem.own(axis, kind))
                table = table * rank + product if axis in (latitude, latitude + 1) else table
                links[axis][parent, child, table], parent = None, child
    return [sorted(each) for each in links]


def translations(fit: Fit, problem: Problem, zone: Zone, bands: list[int]) -> Translations:
    layout, grid, axes = fit.layout, problem.grid, len(problem.axes)
    kinds = [CATEGORY] * layout.categories + [ORDINAL] * (layout.ordinals - layout.decays)
    labels = [(CATEGORY, -math.inf)] * layout.grouped + [*zip(kinds, fit.log_factors, strict=False)]
    levels = []
    for kind, log_factor in labels:
        reach = math.inf if log_factor > -math.inf else 0
        levels.append((kind, log_factor, -reach, reach, 0, len(layout.channels), 0, 0))
    used = zip(zone.offsets, zone.depths, strict=True)
    spans = [int(abs(np.array(each)[depths.any(axis=0)]).max(initial=0)) for each, depths in used]
    powers = np.array([channel.weights for channel in layout.bounded])
    envelopes = np.zeros((axes, max(map(len, zone.offsets)), len(powers)))
    depths: list[np.ndarray] = []
    tables: list[np.ndarray] = []
    links: list[tuple[int, ...]] = []
    for axis, own in enumerate(links_along(fit.signature, problem, zone.rank)):
        offsets, first, span = zone.offsets[axis], len(links), range(-spans[axis], spans[axis] + 1)
        varies = axis in (problem.latitude, problem.latitude + 1)
        variants = [(band, zone.rank) for band in bands] if varies else [(0, 1)]
        found = [operators.matrices(problem, axis, *each, span) for each in variants]
        start, step = sum(map(len, tables)), len(found[0]) * varies
        links += [(parent, child, start + table, step) for parent, child, table in own]
        tables += found
        streams = 1 + max(child for _, child, _ in own)
        levels.append(
            (AXIS, 0, offsets[0], offsets[-1], grid.turns[axis], streams, first, len(links))
        )
        spare = envelopes.shape[1] - len(offsets)
        depths.append(np.pad(zone.depths[axis], [(0, 0), (0, spare)])[[link[2] for link in own]])
        envelopes[axis, : len(offsets)] = zone.envelopes[axis][powers - 1].T
    envelopes[0] *= zone.errors[powers - 1]
    shape = sum(map(len, tables)), 2 * max(spans) + 1, grid.order**2
    matrices, end = aligned(math.prod(shape)).reshape(shape), 0
    for table in tables:
        spare = max(spans) - table.shape[1] // 2
        matrices[end : (end := end + len(table)), spare : spare + table.shape[1]] = table
    traces = moments.translate_packed, moments.translate, moments.evaluate
    return Translations(
        np.array(levels, float),
        np.array(links),
        matrices,
        np.vstack(depths),
        np.array([each.max(axis=0) for each in depths]),
        envelopes,
        np.array([channel.weights for channel in layout.channels], float),
        powers.astype(float),
        grid.order**axes,
        grid.size,
        tapers(grid.order, axes),
        *(routine(trace, axes, grid.order) for trace in traces),
    )
