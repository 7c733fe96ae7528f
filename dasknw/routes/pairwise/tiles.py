"""The innermost loops: one tile of training rows against one bundle of queries.

Queries lie across the lanes and rows are broadcast, so no sum is ever reduced across lanes.
A tile takes short passes in cache: exponents, their powers of two, then the sums.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

from dasknw.model.kernels import has_pole
from dasknw.model.signature import KernelSignature
from dasknw.model.sums import SHIFT, shift_powers, sum_column
from dasknw.model.terms import Channel, Term
from dasknw.routes.pairwise import links
from dasknw.routes.pairwise.weights import QueryLanes
from dasknw.simd.lanes import (
    LANES,
    REGISTERS,
    WIDTH,
    Index,
    Lanes,
    Memory,
    Variable,
    blocks,
    constant,
    loop,
    when,
)
from dasknw.simd.powers import exp2

TILE = 120  # rows at most; a multiple of every block size
EXP_ROWS = 6 if WIDTH == LANES else 2  # polynomials in flight, which hides their latency
_SUMS_AT_ONCE = REGISTERS * WIDTH // LANES * 3 // 4  # as many as fit in the vector registers
_CHAINS = 6  # sums that must grow side by side to hide the latency of adding


def add_rows(
    signature: KernelSignature,
    rows: Memory,
    count: Index,
    columns: Memory,
    sums: Memory,
    parameters: Memory,
) -> Lanes:
    """Add a tile to the bundle's sums. Return 1 if a user's function misbehaved."""
    bundle, width = QueryLanes(signature, columns, parameters), signature.layout.width
    if signature.apart and not signature.layout.masked and len(signature.terms) <= _SUMS_AT_ONCE:
        # With no shift to find first, each weight can go straight into the sums.
        sums[SHIFT] = constant(0)
        fused = {"kernel": [_Weighed(bundle, rows, False)], "slope": [_Weighed(bundle, rows, True)]}
        accumulate(bundle, rows, width, signature.layout.keys, count, fused, sums)
        return constant(0)
    exponents, heights, slopes = (Memory.scratch(TILE * LANES, zeroed=False) for _ in range(3))
    sloped = any(term.slope for term in signature.terms)
    top = Variable(constant(-math.inf))
    with loop(0, count) as row:
        weight = bundle.weight(*bundle.to_row(rows + row * width))
        if weight.exponent is not None:
            exponents[row], top.lanes = weight.exponent, top.lanes.max(weight.exponent)
        if weight.height is not None:
            heights[row] = weight.height
        if sloped:
            slopes[row] = weight.slope
    factors = {"kernel": [heights] * (weight.height is not None), "slope": [slopes]}
    if weight.exponent is None:
        sums[SHIFT] = constant(0)
    else:
        exponentiate(signature, exponents, count, top.lanes, sums)
        factors = {name: [*parts, exponents] for name, parts in factors.items()}
    if signature.link:
        factors["link"] = _linked(bundle, rows, count, factors["kernel"])
    accumulate(bundle, rows, width, signature.layout.keys, count, factors, sums)
    return bundle.invalid.lanes.greatest()


def _linked(bundle: QueryLanes, rows: Memory, count: Index, kernel: list[Memory]) -> list[Memory]:
    """Return each field of `links.Working`, for every row."""
    fields = [Memory.scratch(TILE * LANES, zeroed=False) for _ in links.Working._fields]
    with loop(0, count) as row:
        fields[0][row] = links.eta_at(bundle, rows + row * bundle.layout.width)
    with loop(0, count * LANES, width := LANES * EXP_ROWS) as start:
        weight = reduce(Lanes.__mul__, (part.load(start, width) for part in kernel))
        working = links.Working.at(bundle.signature, fields[0].load(start, width), weight)
        for out, value in zip(fields[1:], working[1:], strict=True):
            out.store(start, value)
    return fields


@dataclass
class _Weighed:
    """Each row's height or slope, traced where it is used."""

    bundle: QueryLanes
    rows: Memory
    slope: bool

    def __getitem__(self, row: Index) -> Lanes:
        weight = self.bundle.weight(*self.bundle.to_row(self.rows + row * self.bundle.layout.width))
        assert weight.height is not None
        return weight.slope if self.slope else weight.height


Factors = Mapping[str, Sequence[Memory | _Weighed]]


def exponentiate(
    signature: KernelSignature, exponents: Memory, count: Index, top: Lanes, sums: Memory
) -> None:
    """Raise the shift to cover these exponents, then replace each with its shifted power of two.

    `exponents` needs room for a multiple of `EXP_ROWS` rows.
    """
    raise_shift(signature, top, sums)
    shifts = sums[SHIFT].shuffled([*range(LANES)] * EXP_ROWS)
    whole = has_pole(signature.kernel) and not signature.layout.masked  # as every exponent then is
    degree = 1 if whole else signature.exp_degree
    with loop(0, count * LANES, LANES * EXP_ROWS) as start:
        exponents.store(start, exp2(exponents.load(start, shifts.width) - shifts, degree))


def raise_shift(signature: KernelSignature, top: Lanes, sums: Memory) -> None:
    """Make the shift at least `top`, and scale the sums to match."""
    with when((top > sums[SHIFT]).any()):
        shift = top.ceil().max(sums[SHIFT])
        drop = exp2(sums[SHIFT] - shift, 1)  # exact, for whole numbers
        sums[SHIFT] = shift
        powers = shift_powers(signature)
        starts = [i for i, power in enumerate(powers) if i == 0 or power != powers[i - 1]]
        for first, end in pairwise([*starts, len(powers)]):
            with loop(1 + first, 1 + end) as column:
                sums[column] = sums[column] * drop ** powers[first]


def accumulate(
    bundle: QueryLanes,
    rows: Memory,
    width: int,
    channels: int,
    count: Index,
    factors: Factors,
    sums: Memory,
) -> None:
    """Add factor * monomial * channel over the rows, for a few terms in each pass."""
    terms = sorted(bundle.signature.terms, key=lambda term: (term.slope, term))
    most = _SUMS_AT_ONCE if len(terms) <= 60 else 24  # long lists compile slowly
    at_once = math.ceil(len(terms) / math.ceil(len(terms) / most))
    for start in range(0, len(terms), at_once):
        some = terms[start : start + at_once]  # neighbours share products
        copies = max(1, _CHAINS // len(some))
        # A term that a longer one is made from is added as it is, which spares a multiplier.
        stems = {term._replace(monomial=term.monomial[:-1]) for term in some if term.monomial}
        totals = [{term: Variable(constant(0)) for term in some} for _ in range(copies)]
        for block in blocks(count, copies):
            for row, total in zip(block, totals, strict=False):
                if not start:  # the rows that follow are the likeliest to be weighed next
                    (rows + (row + count) * width).prefetch()
                products = _Products(bundle, rows + row * width, channels, row, factors)
                for term, variable in total.items():
                    (a, b), so_far = products.halves(term), variable.lanes
                    variable.lanes = a * b + so_far if term in stems else a.fma(b, so_far)
        for term in some:
            column = sum_column(bundle.signature, term)
            sums[column] = sum((total[term].lanes for total in totals), sums[column])


def _channel(bundle: QueryLanes, channels: Memory, channel: Channel) -> Lanes:
    """Return a row's channel. If queries have their own centres, w y^power is made here."""
    layout = bundle.layout
    value = channels.each(layout.channels.index(channel))
    if not layout.recentred or channel in layout.bounded:
        return value
    gap = value - bundle.columns[bundle.signature.centres + channel.target]
    gap = gap.min(channel.largest).max(-channel.largest) if channel.power > 1 else gap
    return channels.each(0) ** channel.weights * gap**channel.power


@dataclass
class _Products:
    """The terms of one row, built up from the factor so that 0 * inf never arises.

    The compiler makes each product that several terms share only once.
    """

    bundle: QueryLanes
    record: Memory
    channels: int  # where they begin in the record
    row: Index
    factors: Factors

    def halves(self, term: Term) -> tuple[Lanes, Lanes]:
        """Return two values whose product is the term."""
        if term.monomial:
            shorter, last = self.halves(term._replace(monomial=term.monomial[:-1]))
            offset = self.bundle.along(self.record, term.monomial[-1])
            vast = self.bundle.signature.vast
            return shorter * last, offset.min(1e300).max(-1e300) if vast else offset
        channels = self.record + self.channels
        if self.bundle.signature.link:
            working = links.Working(*(part[self.row] for part in self.factors["link"]))
            return working.value(self.bundle, channels, term), constant(1)
        first, *rest = (
            part[self.row] for part in self.factors["slope" if term.slope else "kernel"]
        )
        factor = reduce(Lanes.__mul__, rest, first) ** term.channel.weights
        return factor, _channel(self.bundle, channels, term.channel)
