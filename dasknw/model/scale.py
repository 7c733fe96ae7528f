"""How targets become summands, so that no row's size costs another row its accuracy.

A target is *wild* if a few of its values dwarf the detail in the rest, as a fill value does, or if
it spans many orders of magnitude. Its deviation then says nothing about any one window. So each
row also carries its magnitude, `|y - centre| + floor`, and errors are bounded in proportion to the
magnitudes within a query's own window.
"""

import math
from typing import NamedTuple

import numpy as np

from dasknw.model.training_statistics import Spread
from dasknw.simd.compiler import Floats, FloatsIn, Matrix, StridedIn, compiled

_WILD_SPAN = 32.0  # stands for a wild target's range over its deviation, when errors are budgeted
_LARGEST_EXPONENT = 880  # of a summand, which leaves room for weights and for many rows
_WILD = 128  # times the floor: a deviation beyond this hides the detail
_GAPS = 8  # how many of the least gaps between values show their detail
_ORDERS = 1e9  # the ratio of a one-signed target's ends from which it needs relative accuracy


class Scale(NamedTuple):
    """A target y is summed as `(y - centre) / unit`."""

    centres: np.ndarray  # (targets, groups)
    units: np.ndarray  # (targets,): powers of two, and 1 unless squares would leave float64's range
    floors: np.ndarray  # (targets,): the size of a wild target's finest detail, or 0 if it is tame

    def of(self, targets: list[int]) -> "Scale":
        return Scale(*(field[targets] for field in self))

    def suits(self, new: "Scale", group: np.ndarray, deviation: np.ndarray) -> bool:
        """Say whether this scale still serves the data that `new` was made for."""
        # A target must grow far wilder than the threshold before cached work is given up for it.
        wild = (new.floors > 0) & (
            (self.floors > 0) | (deviation.max(axis=1) / _WILD > 32 * new.floors)
        )
        detail = np.minimum(deviation, np.where(wild, _WILD * new.floors, np.inf)[:, None])
        moved = abs(self.centres[:, group] - new.centres) > 100 * detail
        finer = (self.floors == 0) | (self.floors > 16 * new.floors)
        return not (moved[deviation > 0].any() or finer[wild].any() or any(self.units != new.units))


def scale_for(spread: Spread, samples: list[np.ndarray]) -> tuple[Scale, float]:
    """Choose from the targets' statistics by group, and from a sample of each target.

    Also return `Encoding.span`.
    """
    centres, units, floors, spans = np.zeros(spread.rows.shape), [], [], []
    for target, sample in enumerate(samples):
        typical, most, floor, span = _centre(
            target, spread.low, spread.high, spread.deviation, centres
        )
        floor = min(floor, _detail(values := np.sort(sample), np.empty(_GAPS)))
        if wild := floor < typical / _WILD:
            typical, span = max(floor, 1e-300), _WILD_SPAN
            values = values[np.isfinite(values)]
            if len(centres[target]) == 1 and len(values) >= 10:
                centres[target] = _offset(values, centres[target, 0])
        unit = 1.0
        if not 1e-60 < most < 1e60 and typical:
            exponent = max(np.log2(typical), np.log2(most) - _LARGEST_EXPONENT + 16)
            unit = 2.0 ** (32 * np.clip(np.round(exponent / 32), -31, 31))
        units.append(unit)
        floors.append(typical if wild else 0.0)
        spans.append(span)
    return Scale(centres, np.array(units), np.array(floors)), max(spans)


@compiled
def _centre(
    target: int, lows: StridedIn, highs: StridedIn, deviations: StridedIn, centres: Matrix
) -> tuple[float, float, float, float]:
    """Fill in a target's centres, and return four extremes over its groups.

    They are the greatest deviation and magnitude, the least floor of a group that spans many
    orders of magnitude, and the greatest range in deviations.
    """
    typical, most, floor, span = 0.0, 0.0, math.inf, 2.0
    for group in range(centres.shape[1]):
        at = target, group
        low, high, deviation = lows[at], highs[at], deviations[at]
        if low <= high:  # the group has rows that weigh something
            # The point of the range nearest to 0 removes an offset, and makes no value larger.
            centres[at] = centre = min(max(low, 0.0), high)
            typical, most = max(typical, deviation), max(most, max(-low, high))
            if 0 < abs(centre) < max(-low, high) / _ORDERS:
                floor = min(floor, abs(centre) / 100)
            if deviation > 0:
                span = max(span, 2 * ((high / 2 - low / 2) / deviation))
    return typical, most, floor, span


@compiled
def _detail(values: FloatsIn, least: Floats) -> float:
    """Estimate half the deviation of the densest part of sorted values, from their least gaps.

    Among n values of deviation s, the k-th least gap is about 4 s k / n². Ties and differences
    of mere rounding do not count. `least` is room for those gaps, in order.
    """
    count = 0
    for rank in range(_GAPS):
        least[rank] = math.inf
    for at in range(1, len(values)):
        gap = values[at] / 2 - values[at - 1] / 2  # a whole gap could overflow
        if 1e-15 * abs(values[at]) < gap < math.inf:
            count += 1
            if gap < least[_GAPS - 1]:
                for rank in range(_GAPS):
                    least[rank], gap = min(least[rank], gap), max(least[rank], gap)
    rank = min(1 + count // 8, _GAPS)
    return least[rank - 1] * ((count + 1.0) * (count + 1.0) / rank / 4)


def _offset(values: np.ndarray, centre: float) -> float:
    """Return the median if most values share it as an offset that a fill value hides."""
    low, median, high = values[[len(values) // 10, len(values) // 2, -1 - len(values) // 10]]
    return median if 0 < high / 2 - low / 2 < abs(median - centre) / 1e3 else centre
