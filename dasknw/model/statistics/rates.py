"""`interval` for a family: bounds that stay in range, and a range of whole counts.

The sandwich allows for overdispersion, but few events leave it too small, and none leave it 0. So
the bounds use the family's own variance wherever that is greater.
"""

from collections.abc import Iterator

import numpy as np

from dasknw.model import sandwich
from dasknw.model.counts import outcome_range
from dasknw.model.fit import Fit
from dasknw.model.local_fit import LocalFit
from dasknw.model.sandwich import Sandwich
from dasknw.model.signature import KernelSignature
from dasknw.model.statistics.base import Quantities, Statistic
from dasknw.model.statistics.interval import Band, Interval, WeightedInterval, wilson
from dasknw.model.statistics.noise import Noise
from dasknw.model.student import half_width
from dasknw.model.terms import SQUARED_WEIGHT, Channel, Term

_OWN_VARIANCE = Term(Channel(weights=2, per_exposure=True))  # Σ W² E; on the link's scale, times v


def for_counts(statistics: tuple[Statistic, ...]) -> tuple[Statistic, ...]:
    return tuple(RateInterval() if isinstance(each, Interval) else each for each in statistics)


class RateNoise(Noise):
    """For counts, `noise` is a multiple of the family's own deviation: the dispersion's root."""

    def terms(self, signature: KernelSignature) -> Iterator[Term]:
        yield from sandwich.terms(signature)
        yield _OWN_VARIANCE

    def size(self, residuals: Sandwich) -> np.ndarray:
        local, family = residuals.local, residuals.local.fit.variables.family
        assert family
        own, squares = local.sums.of([_OWN_VARIANCE, Term(SQUARED_WEIGHT)])
        variance = 1.0 if local.fit.signature.link else family.variance(local.prediction)
        return residuals.pooled_error(squares / own) / np.sqrt(variance)


class RateInterval(WeightedInterval):
    """With a `link`, the prediction, `std_error` and the `Band` are on its scale."""

    def terms(self, signature: KernelSignature) -> Iterator[Term]:
        yield from super().terms(signature)
        yield _OWN_VARIANCE

    def errors(self, local: LocalFit) -> tuple[Quantities, Band]:
        """`trials` is the exposure that the fit is worth, and `std_dev` is for one unit of it."""
        (found, band), family, sums = super().errors(local), local.fit.variables.family, local.sums
        assert family
        own, squares = sums.of([_OWN_VARIANCE, Term(SQUARED_WEIGHT)])
        std_dev = Sandwich(local).pooled_error(squares / own)
        if local.fit.signature.link:
            std_dev *= np.sqrt(family.variance(family.mean(local.prediction)))
            del found["n_effective"]  # which is that of the rows' own weights
        trials = band.trials * squares / own
        return found | {"std_dev": std_dev}, band._replace(trials=trials)

    def bounds(self, fit: Fit, found: Quantities, band: Band) -> Quantities:
        level, family, centre = fit.options.interval, fit.variables.family, found["prediction"]
        assert level and family
        # Only a variance that is estimated from the residuals needs Student's wider multiple.
        wider = half_width(level, band.freedom) / (normal := half_width(level, np.array([np.inf])))
        if fit.signature.link:
            margin = normal * np.maximum(wider * band.error, band.trials**-0.5)
            ends = band.around(centre, lambda at, by: (at - by * margin, at + by * margin))
            centre, lower, upper = map(family.mean, (centre, *ends))
        else:
            trials = np.fmin(band.trials, family.variance(centre) / (wider * band.error) ** 2)
            trials = np.where(wider > 0, np.where(trials > 0, trials, band.trials), np.nan)
            lower, upper = band.around(
                centre, lambda at, by: wilson(level, at, trials / by**2, family.bounded)
            )
        dispersion = found["std_dev"] ** 2 / family.variance(centre)
        dispersion[dispersion == np.inf] = 1
        counts = outcome_range(family, level, (lower, upper), dispersion, prediction=centre)
        names = "lower", "upper", "outcome_lower", "outcome_upper"
        return dict(zip(names, (lower, upper, *counts), strict=True))
