"""The weight of a pair, and its greatest value over a box, traced for a bundle of queries."""

import math
from functools import reduce
from typing import NamedTuple

from dasknw.model import metrics
from dasknw.model.kernels import Distance, Kernel, UserFunction
from dasknw.model.signature import KernelSignature
from dasknw.routes.pairwise import functions
from dasknw.simd.lanes import Index, Lanes, Mask, Memory, Variable, constant, loop

_EDGE = 2e-15  # rounding in u^2: a 3-4-5 triangle's corner lies on the window's edge
_MOST_UNROLLED = 96  # axes. More fit in no registers, and would take long to compile
_POLE = 4096  # the exponent of K at a pole, beside which every finite weight is 0
_NEAREST = 1e-60  # a row that is nearer to a pole, yet off it, weighs as if it were here


class Weight(NamedTuple):
    """The weight is height * 2^exponent. None stands for a part that is always 1."""

    exponent: Lanes | None
    height: Lanes | None
    slope: Lanes


class QueryLanes:
    """Eight queries, stored column by column, and the fit's parameters."""

    def __init__(self, signature: KernelSignature, columns: Memory, parameters: Memory) -> None:
        self.signature, self.layout = signature, signature.layout
        self.columns, self._parameters = columns, parameters
        self.invalid = Variable(constant(0))  # 1 once a user's function has misbehaved
        # In one dimension a true division decides exactly which rows lie on a window's edge.
        self._divides = signature.compact and self.layout.axes == 1 and not signature.adaptive
        self._tangents = [
            each.kind.tangents(*(columns[c] for c in each.coordinates))[each.column]
            for each in signature.directions * bool(signature.order)
        ]

    @property
    def error_budget(self) -> Lanes:
        return self._parameters.each(0)

    def scaled(self, difference: Lanes, column: Index | int) -> Lanes:
        if self._divides and column == 0:
            return difference / self._parameters.each(1 + self.layout.discrete.stop)
        return difference * self._parameters.each(1 + column)

    def offset(self, row: Memory, column: Index | int) -> Lanes:
        """Return how many bandwidths the row lies beyond each query."""
        return self.scaled(row.each(column) - self.columns[column], column)

    def along(self, row: Memory, direction: int) -> Lanes:
        """Return the row's offset along one of the polynomial's directions."""
        start, tangent = self.signature.directions[direction].start, self._tangents[direction]
        if len(tangent) == 1:
            return self.offset(row, start)
        columns = range(start, start + len(tangent))
        first, *rest = (row.each(column) - self.columns[column] for column in columns)
        # Scaling the tangent, and not each row, leaves the loop over rows less to do.
        tangent = [
            self.scaled(first.like(part), c) for part, c in zip(tangent, columns, strict=True)
        ]
        total = first * tangent[0]
        for offset, part in zip(rest, tangent[1:], strict=True):
            total = offset.fma(part, total)
        return total

    def gap(self, box: Memory, column: int) -> Lanes:
        """Return the least difference from each query to a box: lows, then highs."""
        query = self.columns[column]
        return (box.each(column) - query).max(query - box.each(self.layout.boxed + column)).max(0)

    def farthest(self, box: Memory, column: int) -> Lanes:
        query = self.columns[column]
        return self.scaled(
            (query - box.each(column)).max(box.each(self.layout.boxed + column) - query), column
        )

    def to_row(self, row: Memory) -> tuple[Distance, Lanes | None]:
        """Return the distance to a row, and log2 of the other factors in its weight."""
        axes, metric = range(self.layout.axes), self.signature.metric
        if isinstance(metric, metrics.UserMetric) and metric.probed:
            points = [self.columns[a] for a in axes], [row.each(a) for a in axes]
            raw = self._checked(functions.metric(metric.probed, *points))
            distance = metrics.distance(self.scaled(raw, 0))
        elif isinstance(metric, metrics.Quadratic) and len(axes) > _MOST_UNROLLED:
            total = Variable(constant(0))
            with loop(0, len(axes)) as axis:
                offset = self.offset(row, axis)
                total.lanes = offset.fma(offset, total.lanes)
            distance = metric.of_squares(total.lanes)
        else:
            distance = self.norm([self.offset(row, axis) for axis in axes])
        gaps = [abs(row.each(column) - self.columns[column]) for column in self.layout.discrete]
        factors = self._factors(gaps, row)
        if self.layout.folded:
            own = row.each(self.layout.fold) == self.columns[self.layout.fold]
            factors = own.select(-math.inf, 0 if factors is None else factors)
        return distance, factors

    def to_box(self, box: Memory) -> tuple[Distance, Lanes | None]:
        """As `to_row`, for the most favourable row that a box could hold."""
        distance = self.norm([self.scaled(self.gap(box, a), a) for a in range(self.layout.axes)])
        return distance, self._factors([self.gap(box, c) for c in self.layout.discrete], box)

    def to_corner(self, box: Memory) -> tuple[Distance, Lanes | None]:
        """As `to_row`, for the least favourable row that a box could hold. Folds are left out."""
        layout, highs = self.layout, box + self.layout.boxed
        gaps = [
            (self.columns[c] - box.each(c)).max(highs.each(c) - self.columns[c])
            for c in layout.discrete
        ]
        distance = self.norm([self.farthest(box, axis) for axis in range(layout.axes)])
        return distance, self._factors(gaps, highs)

    def _factors(self, gaps: list[Lanes], row: Memory) -> Lanes | None:
        layout, logs = self.layout, []
        for index, (column, gap) in enumerate(zip(layout.discrete, gaps, strict=True)):
            log = self._parameters.each(1 + column)
            logs.append((gap > 0).select(log if index < layout.categories else log * gap, 0))
        if layout.past_only:
            coarse, fine = (row.each(c) - self.columns[c] for c in (layout.time, layout.time + 1))
            logs.append((coarse + fine < 0).select(0, -math.inf))
        return reduce(Lanes.__add__, logs) if logs else None

    def norm(self, offsets: list[Lanes]) -> Distance:
        return self.signature.metric.norm(offsets or [constant(0)], self.signature.chords)

    def windowed(self, distance: Distance) -> Distance:
        if not self.signature.adaptive:
            return distance
        inverse = self.columns[self.layout.keys]
        return metrics.distance(distance.u * inverse.sqrt(), distance.squared * inverse)

    def inside(self, distance: Distance) -> Mask:
        """Say where a compact kernel is above 0."""
        edge = 0.0 if self._divides else _EDGE
        closed = distance.squared <= 1 + edge
        if self.signature.named and self.signature.named.closed:
            return closed
        inside = distance.squared < 1 - edge
        return inside | (closed & self._flat) if self.signature.adaptive else inside

    @property
    def _flat(self) -> Mask:
        return self.columns[self.layout.keys + 1] > 0

    def weight(self, distance: Distance, factors: Lanes | None) -> Weight:
        distance, kernel, zero = self.windowed(distance), self.signature.named, constant(0)
        if kernel is None:
            assert isinstance(self.signature.kernel, UserFunction)
            return Weight(factors, self._users_kernel(self.signature.kernel, distance), zero)
        if kernel.pole:
            return self._about_pole(kernel, distance, factors)
        slope = zero.like(kernel.slope(distance))
        if kernel.exponent:
            exponent = kernel.exponent(distance)
            return Weight(exponent if factors is None else exponent + factors, None, slope)
        inside, height = self.inside(distance), kernel.height(distance)
        if self.signature.adaptive:
            height = self._flat.select(1, height)
        # Only rows inside the window may set the shift.
        exponent = None if factors is None else inside.select(factors, -math.inf)
        return Weight(exponent, inside.select(height, 0), inside.select(slope, 0))

    def _about_pole(self, kernel: Kernel, distance: Distance, factors: Lanes | None) -> Weight:
        on = distance.squared == 0
        off = Distance(distance.u.max(_NEAREST), distance.squared.max(_NEAREST**2), None)
        if self.signature.apart:
            return Weight(factors, kernel.height(off), kernel.slope(off))
        exponent = on.select(_POLE, 0) if factors is None else on.select(_POLE, 0) + factors
        if self.signature.adaptive:
            exponent = self.inside(distance).select(exponent, -math.inf)
        return Weight(exponent, on.select(1, kernel.height(off)), on.select(0, kernel.slope(off)))

    def _users_kernel(self, user: UserFunction, distance: Distance) -> Lanes:
        height = self._checked(functions.kernel(user, distance.u.min(1e100)), below=math.inf)
        if not self.signature.adaptive:
            return height
        # K is flat in a window of radius 0, and where it would give every neighbour nothing.
        vanishes = constant(float(user.function(1.0))) == 0
        flat = (self.columns[self.layout.keys] > 1e299) | (self._flat & vanishes)
        return flat.select((distance.squared <= 1 + _EDGE).select(1, 0), height)

    def _checked(self, value: Lanes, below: float | None = None) -> Lanes:
        valid = value >= 0 if below is None else (value >= 0) & (value < below)
        self.invalid.lanes = valid.select(self.invalid.lanes, 1)
        return value
