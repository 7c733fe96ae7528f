"""How targets become summands, so that no row's size costs another row its accuracy.

A target is *wild* if a few of its values dwarf the detail in the rest, as a fill value does, or if
it spans many orders of magnitude. Its deviation then says nothing about any one window. So each
row also carries its magnitude, `|y - centre| + floor`, and errors are bounded in proportion to the
magnitudes within a query's own window.
"""

from typing import NamedTuple

import numpy as np

from dasknw.model.training_statistics import Spread

WILD_SPAN = 32.0  # stands for a wild target's range over its deviation, when errors are budgeted

_LARGEST_EXPONENT = 880  # of a summand, which leaves room for weights and for many rows
_WILD = 128  # times the floor: a deviation beyond this hides the detail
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


def scale_for(spread: Spread, samples: list[np.ndarray]) -> Scale:
    """Choose from the targets' statistics by group, and from a sample of each target."""
    # The point of the range nearest to 0 removes an offset, and makes no value larger than it was.
    low, high = np.where(spread.weight > 0, [spread.low, spread.high], 0)
    centres, largest = np.minimum(np.maximum(low, 0), high), np.maximum(-low, high)
    units, floors = np.ones(len(samples)), np.zeros(len(samples))
    typicals, mosts = np.maximum.reduce([spread.deviation, largest], axis=2).tolist()
    for target, (sample, typical, most) in enumerate(zip(samples, typicals, mosts, strict=True)):
        values, centre = sample[np.isfinite(sample)], centres[target]
        values.sort()
        floor = _detail(values)
        if np.count_nonzero(centre):
            spanning = (centre != 0) & (largest[target] / _ORDERS > abs(centre))
            floor = min(floor, abs(centre).min(initial=np.inf, where=spanning) / 100)
        if floor < typical / _WILD:
            typical = floors[target] = max(floor, 1e-300)
            if len(centre) == 1 and len(values) >= 10:
                centre[:] = _offset(values, centre[0])
        if not 1e-60 < most < 1e60 and typical:
            exponent = max(np.log2(typical), np.log2(most) - _LARGEST_EXPONENT + 16)
            units[target] = 2.0 ** (32 * np.clip(np.round(exponent / 32), -31, 31))
    return Scale(centres, units, floors)


def _detail(values: np.ndarray) -> float:
    """Estimate half the deviation of the densest part of sorted values, from their least gaps.

    Among n values of deviation s, the k-th least gap is about 4 s k / n². Ties and differences
    of mere rounding do not count.
    """
    halves = values * 0.5  # or the gaps could overflow
    gaps = halves[1:] - halves[:-1]
    gaps = gaps[gaps > 1e-15 * abs(values[1:])]
    if not len(gaps):
        return np.inf
    rank = min(1 + len(gaps) // 8, 8)
    gaps.partition(rank - 1)
    return float(gaps[rank - 1]) * ((len(gaps) + 1) ** 2 / rank / 4)


def _offset(values: np.ndarray, centre: float) -> float:
    """Return the median if most values share it as an offset that a fill value hides."""
    low, median, high = values[[len(values) // 10, len(values) // 2, -1 - len(values) // 10]]
    return median if 0 < high / 2 - low / 2 < abs(median - centre) / 1e3 else centre
