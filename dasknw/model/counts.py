"""A range of whole numbers for one new count of events."""

import math
from statistics import NormalDist

import numpy as np

from dasknw.model.families import Family
from dasknw.simd.compiler import Floats, FloatsIn, compiled

_MOST_SUMMED = 200.0  # of a mean or a dispersion. Beyond it, a count is as good as continuous


@np.errstate(all="ignore")
def outcome_range(
    family: Family,
    level: float,
    rates: tuple[np.ndarray, np.ndarray],
    dispersion: np.ndarray,
    exposure: np.ndarray | float = 1.0,
    prediction: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower quantile of the count at the first rate, and the upper at the second.

    Its variance is the family's times `dispersion`, if that is above 1. If the rates are the bounds
    of a `prediction`, they move towards it, as its error and the count's noise add in squares.
    """
    dispersion, ends = np.fmax(dispersion, 1), []
    if prediction is not None:
        spread = np.sqrt(dispersion * family.variance(prediction) / exposure)
        noise = NormalDist().inv_cdf((1 + level) / 2) * spread
        below, above = (np.hypot(noise, rate - prediction) - noise for rate in rates)
        rates = (prediction - below).clip(0), (prediction + above).clip(0, family.most)
    for rate, share in zip(rates, ((1 - level) / 2, (1 + level) / 2), strict=True):
        ratio = np.minimum(dispersion, exposure) * (1 - rate) if family.bounded else dispersion
        means, ratios = (1.0 * a.ravel() for a in np.broadcast_arrays(rate * exposure, ratio))
        _quantiles(means, ratios, share, NormalDist().inv_cdf(share), out := np.empty(len(means)))
        ends.append(np.minimum(out.reshape(rate.shape), family.most * exposure))
    return ends[0], ends[1]


@compiled
def _quantiles(means: FloatsIn, ratios: FloatsIn, share: float, z: float, out: Floats) -> None:
    """Sum Katz's distribution of this mean and ratio of variance to mean.

    It is the binomial below a ratio of 1, Poisson's at 1, and the negative binomial above. For
    large counts, Wilson and Hilferty's cube of a normal variable stands for it.
    """
    for at in range(len(out)):
        mean, ratio = means[at], ratios[at]
        log_none = -mean * (math.log(ratio) / (ratio - 1) if ratio != 1 else 1.0)
        if not (0 < mean < math.inf and ratio > 0):
            out[at] = np.rint(mean)
        elif log_none < -_MOST_SUMMED or max(mean, ratio) > _MOST_SUMMED:
            spread = math.sqrt(ratio / mean) / 3
            root = max(1 - spread * spread + z * spread, 0.0)
            out[at] = np.rint(mean * root * root * root)
        else:
            count, total = 0.0, math.exp(log_none)
            chance = total
            while total < share and chance > 0:
                chance *= (mean + (ratio - 1) * count) / (ratio * (count + 1))
                count, total = count + 1, total + chance
            out[at] = count
