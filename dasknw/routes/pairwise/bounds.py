"""Verdicts on a box of rows for a bundle of queries: skip it, take it whole, or look inside.

A verdict is SKIP, WHOLE, or else an urgency: the walk opens the most urgent box first.
"""

import math
from functools import reduce

from dasknw.model.signature import KernelSignature
from dasknw.model.sums import SHIFT, bound_column, sum_column
from dasknw.model.terms import SQUARED_WEIGHT, Term
from dasknw.routes.pairwise import equivalents
from dasknw.routes.pairwise.links import OverBox
from dasknw.routes.pairwise.weights import QueryLanes
from dasknw.simd.lanes import LANES, Lanes, Mask, Memory, Variable, constant, when
from dasknw.simd.powers import exp2

SKIP, WHOLE = -math.inf, math.inf
_BITE = 1 / 32  # one box may take this share of what is left of a query's error budget
_INTERPOLATED = 1e-13  # the share of a query's mass by which a link's equivalent sources may err


def judge(
    signature: KernelSignature,
    wholes: bool,
    skipped: int,
    box: Memory,
    columns: Memory,
    sums: Memory,
    parameters: Memory,
) -> Lanes:
    """Skip a box that no query would miss, and add the most it could weigh to their error bounds.

    The bundle's own columns follow `skipped` others.
    """
    bundle = QueryLanes(signature, columns + skipped * LANES, parameters)
    distance, factors = bundle.to_box(box)
    linked = OverBox(bundle, box) if signature.link else None
    remainder = (
        linked.remainder(equivalents.points_per_axis(signature)) if linked and wholes else None
    )
    if signature.compact:
        reached = bundle.inside(bundle.windowed(distance))
        if factors is not None:
            reached &= factors > -math.inf
        verdicts = reached.select(0, SKIP)
        if wholes:
            smooth = _smooth(bundle, box)
            if remainder is not None:
                smooth &= remainder < _INTERPOLATED
            whole = (~reached | smooth).all()
            verdicts = whole.select(reached.select(WHOLE, SKIP), verdicts)
        return verdicts.greatest()

    exponent, height, _ = bundle.weight(distance, factors)
    assert exponent is not None
    layout = signature.layout
    most = missed = exp2((exponent - sums[SHIFT]).min(300), 4) * 1.001
    if height is not None:
        most = missed = most * height
    if signature.order:
        used = sorted({direction for term in signature.terms for direction in term.monomial})
        spans = dict.fromkeys(signature.directions[direction].coordinates for direction in used)
        offsets = (bundle.farthest(box, c) * len(span) ** 0.5 for span in spans for c in span)
        reach = reduce(Lanes.max, offsets, constant(1))
        missed = (most > 0).select(most * reach**signature.order, 0)
    if linked:
        missed = missed * linked.largest
    # A box ends with its totals of w and of the magnitudes, each of which has its own budget.
    channels = [channel for channel in layout.bounded if channel.weights == 1]
    totals = [box.each(2 * layout.boxed + index) for index in range(len(channels))]
    bounds = [bound_column(signature, channel) for channel in channels]
    charges = [missed * total for total in totals]
    masses = [sums[sum_column(signature, Term(channel))] for channel in channels]
    affordable = [
        (charge <= _BITE * _unspent(bundle.error_budget * mass, sums[bound])) | (charge == 0)
        for charge, mass, bound in zip(charges, masses, bounds, strict=True)
    ]
    urgency = exponent.max(-1e308)
    if remainder is not None:
        faint = remainder * charges[0] < _INTERPOLATED * masses[0]
        urgency = ((remainder < _INTERPOLATED) | faint).all().select(WHOLE, urgency)
    elif not signature.layout.masked:
        # If its far corner nearly matters, little in the box could be skipped: do not look inside.
        # With more axes, less of a box lies near its corners.
        axes = signature.layout.axes
        inward = 1 / min(1 + axes * axes / 20, 1.8)
        corner = bundle.norm([bundle.farthest(box, axis) * inward for axis in range(axes)])
        least = bundle.weight(corner, None).exponent
        assert least is not None
        urgency = (exp2(least, 1) > bundle.error_budget).select(WHOLE, urgency)
    urgency = urgency.greatest()
    verdict = Variable(urgency)
    with when(reduce(Mask.__and__, affordable).all()):
        for charge, bound in zip(charges, bounds, strict=True):
            sums[bound] = sums[bound] + charge
        if SQUARED_WEIGHT in layout.channels:
            bound = bound_column(signature, SQUARED_WEIGHT)
            sums[bound] = (most * totals[0]).fma(charges[0], sums[bound])
        verdict.lanes = urgency.like(SKIP)
    return verdict.lanes


def _unspent(budget: Lanes, spent: Lanes) -> Lanes:
    """Sums that began on another route may be over budget. They still skip what is negligible."""
    return (spent > budget).select(_BITE * budget, budget - spent)


def _smooth(bundle: QueryLanes, box: Memory) -> Mask:
    """Say for which queries a compact kernel is one polynomial throughout the box."""
    smooth = bundle.inside(bundle.windowed(bundle.to_corner(box)[0]))
    kernel = bundle.signature.named
    return smooth if kernel and kernel.even else smooth & (bundle.gap(box, 0) > 0)
