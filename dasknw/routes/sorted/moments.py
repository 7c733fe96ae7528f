"""Traced arithmetic on the moments of consecutive rows, taken about the row nearest the query.

A state is that row's place, its *anchor*, and then `Σ channel * decay * z^m` for each power m,
where z is a row's distance from the anchor. An anchor only ever moves away from its rows. So every
step adds numbers of one sign, nothing is subtracted, and no row outside a window touches its sums.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dasknw.model.fit import Fit
from dasknw.model.kernels import LOG2_E
from dasknw.model.signature import KernelSignature
from dasknw.model.sums import NO_SHIFT, SHIFT
from dasknw.routes.sorted.pieces import COEFFICIENTS, SIGN, START, columns, pieces_of
from dasknw.simd.lanes import Index, Lanes, Memory, Variable, constant, loop, when
from dasknw.simd.powers import exp2

# The parameters: 1 / the unit of z, 1 / the bandwidth, the unit in bandwidths, log2 of the decay
# over a raw unit, and then the power of the decay in each channel.
PER_UNIT, PER_WIDTH, UNIT, RATE, WEIGHTS = range(5)
FARTHEST = 1e9  # units. No power of it overflows, and a farther row is in no window
NO_ROW = -math.inf  # the anchor of a state that has none yet
EVENT = 3  # addresses: of a state, and then of a row and 0, or of a query and its sums


class Shape(NamedTuple):
    """All that the code for moments depends on."""

    powers: int
    channels: int
    keys: int
    decays: bool

    @classmethod
    def of(cls, signature: KernelSignature) -> "Shape":
        layout = signature.layout
        decays = layout.decays or (signature.kernel == "exponential" and layout.axes > 0)
        return cls(pieces_of(signature).powers, len(layout.channels), layout.keys, decays)

    @property
    def lanes(self) -> int:
        """Channels lie across the lanes. Those past the last hold whatever follows in memory."""
        return 2 if self.channels <= 2 else 4

    @property
    def padded(self) -> int:
        return math.ceil(self.channels / self.lanes) * self.lanes

    @property
    def size(self) -> int:
        return 1 + self.powers * self.padded


def bandwidth(fit: Fit) -> float:
    return float(fit.widths[0]) if fit.layout.coordinates else 1.0


def parameters_for(fit: Fit, unit: float = 0.0) -> np.ndarray:
    """The `unit` of z is in raw units. By default it is the bandwidth."""
    shape, width = Shape.of(fit.signature), bandwidth(fit)
    unit, rate = unit or width, sum(fit.log_factors)
    rate -= LOG2_E / width * fit.layout.axes * (fit.signature.kernel == "exponential")
    weights = [channel.weights for channel in fit.layout.channels]
    weights += [0] * (shape.padded - shape.channels)
    return np.array([1 / unit, 1 / width, unit / width, rate, *weights])


class _Channels:
    """The channels from `first` on that fill one vector."""

    def __init__(self, shape: Shape, first: Index, parameters: Memory) -> None:
        self.shape, self.first, self.parameters = shape, first, parameters

    def load(self, state: Memory) -> list[Lanes]:
        shape = self.shape
        return [
            state.load(self.first + (1 + m * shape.padded), shape.lanes)
            for m in range(shape.powers)
        ]

    def store(self, state: Memory, moments: list[Lanes]) -> None:
        for m, moment in enumerate(moments):
            state.store(self.first + (1 + m * self.shape.padded), moment)

    def each(self, memory: Memory, offset: int = 0) -> Lanes:
        return memory.each(offset, self.shape.lanes)

    def distance(self, one: Memory, other: Memory) -> Lanes:
        return abs(self.each(one) - self.each(other))

    def z(self, distance: Lanes) -> Lanes:
        return (distance * self.each(self.parameters, PER_UNIT)).min(FARTHEST)

    def decayed(
        self, values: list[Lanes], distance: Lanes, shift: Lanes | float = 0
    ) -> list[Lanes]:
        if not self.shape.decays:
            return values
        weights = self.parameters.load(self.first + WEIGHTS, self.shape.lanes)
        decay = exp2((distance * self.each(self.parameters, RATE) - shift) * weights)
        return [value * decay for value in values]

    def moved(self, state: Memory, anchor: Memory) -> list[Lanes]:
        distance = self.distance(state, anchor)
        return _shifted(self.decayed(self.load(state), distance), self.z(distance))


def _vectors(shape: Shape, parameters: Memory) -> Iterator[_Channels]:
    with loop(0, shape.padded, shape.lanes) as first:
        yield _Channels(shape, first, parameters)


def _shifted(moments: list[Lanes], by: Lanes) -> list[Lanes]:
    """Turn the moments of z into those of z + by, as in Pascal's triangle."""
    for done in range(1, len(moments)):
        below = zip(moments[done - 1 :], moments[done:], strict=False)
        moments = moments[:done] + [lower.fma(by, own) for lower, own in below]
    return moments


def add_rows(
    shape: Shape, state: Memory, anchor: Memory, rows: Memory, count: Index, parameters: Memory
) -> None:
    """Move the state's anchor to the row `anchor`, and add some rows."""
    for vector in _vectors(shape, parameters):
        totals = list(map(Variable, vector.load(state)))
        with when((vector.distance(state, anchor) > 0).any()):
            for total, moment in zip(totals, vector.moved(state, anchor), strict=True):
                total.lanes = moment
        with loop(0, count) as at:
            row = rows + at * (shape.keys + shape.channels)
            distance = vector.distance(row, anchor)
            value, z = (
                Variable(row.load(vector.first + shape.keys, shape.lanes)),
                vector.z(distance),
            )
            with when((distance > 0).any()):
                [value.lanes] = vector.decayed([value.lanes], distance)
            for total in totals:
                total.lanes += value.lanes
                value.lanes *= z
        vector.store(state, [total.lanes for total in totals])
    state.store(0, anchor.load(0, 1))


def add_state(shape: Shape, state: Memory, other: Memory, parameters: Memory) -> None:
    """Add the moments of rows that lie beyond the state's anchor."""
    for vector in _vectors(shape, parameters):
        pairs = zip(vector.load(state), vector.moved(other, state), strict=True)
        vector.store(state, [own + added for own, added in pairs])


def add_to_sums(
    signature: KernelSignature,
    state: Memory,
    query: Memory,
    sums: Memory,
    table: Memory,
    parameters: Memory,
) -> None:
    """Add to a query's sums the rows of a state, which all lie in the piece that `table` holds."""
    shape, pieces, keys = Shape.of(signature), pieces_of(signature), signature.layout.keys
    shift = constant(0, 1)
    if shape.decays:
        old = sums.load(SHIFT, 1)
        exponent = abs(query.load(0, 1) - state.load(0, 1)) * parameters.load(RATE, 1)
        shift = exponent.ceil().max(old)
        with when(((shift > old) & (old > NO_SHIFT)).any()):
            drop = exp2(old - shift, 1)  # exact, for whole numbers
            for at, (form, _) in enumerate(columns(signature), 1):
                sums.store(at, sums.load(at, 1) * drop**form.weights)
    sums.store(SHIFT, shift)

    used, found = (
        abs(pieces.coefficients).max(axis=0),
        Memory.scratch(len(pieces.forms) * shape.padded),
    )
    stretch = query.load(keys, 1).sqrt() if signature.adaptive else constant(1, 1)
    spread = [0] * shape.lanes
    for vector in _vectors(shape, parameters):
        distance = vector.distance(query, state)
        moments = vector.decayed(vector.load(state), distance, shift.shuffled(spread))
        if signature.adaptive:  # from the unit of z to the window's radius
            ratio = (parameters.load(UNIT, 1) * stretch).min(FARTHEST).shuffled(spread)
            moments = [moment * ratio**m if m else moment for m, moment in enumerate(moments)]
        u = distance * vector.each(parameters, PER_WIDTH) * stretch.shuffled(spread)
        moments = _shifted(moments, u - vector.each(table, START))
        for at, powers in enumerate(used):
            total = constant(0, shape.lanes)
            for m in powers.nonzero()[0].tolist():
                coefficient = vector.each(table, COEFFICIENTS + at * shape.powers + m)
                total = moments[m].fma(coefficient, total)
            found.store(vector.first + at * shape.padded, total)
    offset = table.load(SIGN, 1) / stretch  # of a row at u = 1, in bandwidths
    for at, (form, channel) in enumerate(columns(signature), 1):
        place = pieces.forms.index(form) * shape.padded + signature.layout.channels.index(channel)
        value = found.load(place, 1)
        sums.store(at, sums.load(at, 1) + (value * offset**form.power if form.power else value))


def replay(
    signature: KernelSignature,
    events: Memory,
    count: Index,
    stride: Index,
    table: Memory,
    parameters: Memory,
) -> None:
    """In the order given, add each row to its state, and answer each query from its state.

    A row's columns lie `stride` floats apart.
    """
    shape = Shape.of(signature)
    anchor, row = Memory.scratch(1), Memory.scratch(shape.keys + shape.padded)
    with loop(0, count * EVENT, EVENT) as first:
        state, point, sums = (events.address(first + at) for at in range(EVENT))
        latest, place, asks = (
            state.load(0, 1),
            point.load(0, 1),
            events.integer(first + 2).nonzero(),
        )
        with when(asks & (latest > NO_ROW).any()):
            add_to_sums(signature, state, point, sums, table, parameters)
        with when(~asks):
            row.store(0, place)
            with loop(shape.keys, shape.keys + shape.channels) as column:
                row.store(column, point.load(column * stride, 1))
            state.store(0, (latest > NO_ROW).select(latest, place))
            anchor.store(0, latest.max(place))
            add_rows(shape, state, anchor, row, count.like(1), parameters)
