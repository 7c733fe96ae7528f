"""Standard errors, a band for the true curve, and a range for one outcome."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from dasknw.model import bias, sandwich
from dasknw.model.fit import Fit
from dasknw.model.local_fit import LocalFit
from dasknw.model.sandwich import Sandwich
from dasknw.model.signature import KernelSignature
from dasknw.model.statistics.base import Holds, Quantities, Statistic
from dasknw.model.student import half_width
from dasknw.model.terms import Monomial, Term
from dasknw.model.variables import Variables
from dasknw.options import Regression

Bounds = tuple[np.ndarray, np.ndarray]
_ERRORS = "std_error", "gradient_error_", "coefficient_error_"
_SPREADS = "std_dev", "std_error", "lower", "upper", "outcome_lower", "outcome_upper"


class Band(NamedTuple):
    """What the bounds are made from. Each broadcasts to (targets, queries)."""

    least: np.ndarray  # this and the next two are the `Bias`
    most: np.ndarray
    widening: np.ndarray
    error: np.ndarray  # the standard error, or the pooled one if that is greater
    freedom: np.ndarray  # degrees of it
    trials: np.ndarray  # 1 / Σ l²: how many rows a plain mean of this precision would have

    def around(self, prediction: np.ndarray, plain: Callable[..., Bounds]) -> Bounds:
        """Join the bounds that `plain(centre, widening)` gives, with and without the bias."""
        lower, upper = plain(prediction, 1.0)
        lower = np.minimum(lower, plain(prediction + self.least, self.widening)[0])
        return lower, np.maximum(upper, plain(prediction + self.most, self.widening)[1])


_BAND = [f"band {field}" for field in Band._fields]


class Interval(Statistic):
    option = "interval"
    weighted = False

    def columns(self, options: Regression, variables: Variables) -> dict[str, Holds]:
        return {"n_effective": Holds.NUMBER} | dict.fromkeys(_SPREADS, Holds.TARGET)

    def terms(self, signature: KernelSignature) -> Iterator[Term]:
        yield from sandwich.terms(signature, self.weighted)
        yield from bias.terms(signature)

    def carried(self, fit: Fit) -> list[str]:
        """What clustered errors start from: see `statistics.clusters`."""
        if not fit.encoder.clusters:
            return []
        terms = (term for name in ("fit", *error_names(fit)) for term in term_names(fit, name))
        return ["log of mass", "on link", "error scale", *_BAND, *terms]

    def finish(self, local: LocalFit) -> Quantities:
        found, band = self.errors(local)
        if local.fit.encoder.clusters:
            found |= dict(zip(_BAND, band, strict=True))
        return found | self.bounds(local.fit, found | {"prediction": local.prediction}, band)

    def errors(self, local: LocalFit) -> tuple[Quantities, Band]:
        """Return the columns other than bounds, with every statistic's standard errors."""
        noise, influence = Sandwich(local), local.solution.influence
        influences = {"std_error": influence}
        for statistic in local.fit.statistics:
            contrasts = statistic.contrasts(local).items()
            influences |= {name: local.solution.applied(each) for name, each in contrasts}
        found = {name: noise.error(each) for name, each in influences.items()}
        if local.fit.layout.wild:  # whose squares may have been clipped
            found = {n: np.where(noise.std_dev == np.inf, np.inf, e) for n, e in found.items()}
        if local.fit.encoder.clusters:
            found |= _for_clusters(local, noise, influences)
        gain, error = noise.gain(influence), found["std_error"]
        if len(influence) > 1:  # at an edge, the sandwich rests on a few rows and is often too low
            error = np.maximum(error, noise.pooled_error(gain))
        band = Band(*bias.estimate(local, error), error, noise.effective * noise.left, 1 / gain)
        return found | {"n_effective": noise.effective, "std_dev": noise.std_dev}, band

    def bounds(self, fit: Fit, found: Quantities, band: Band) -> Quantities:
        """Return the four bounds, which are null with less than one degree of freedom."""
        level, prediction = fit.options.interval, found["prediction"]
        assert level
        multiple = half_width(level, band.freedom)
        margin = multiple * band.error
        spread = multiple * np.hypot(found["std_dev"], found["std_error"])
        ends = [
            *band.around(prediction, lambda at, by: (at - by * margin, at + by * margin)),
            prediction - spread,
            prediction + spread,
        ]
        if any(fit.probabilities):
            trials, tail = np.where(multiple > 0, band.trials, np.nan), (1 - level) / 2
            lower, upper = band.around(prediction, lambda at, by: wilson(level, at, trials / by**2))
            # One outcome is 0 or 1, and the range leaves out a value only if that is unlikely.
            shares = lower, upper, np.heaviside(lower - 1 + tail, 1), np.heaviside(upper - tail, 0)
            ends = list(np.where(np.c_[fit.probabilities], shares, ends))
        return dict(zip(_SPREADS[2:], ends, strict=True))


class WeightedInterval(Interval):
    """For rows with sample weights, on which their noise may depend."""

    weighted = True


def error_names(fit: Fit) -> list[str]:
    """Name the columns that may be standard errors."""
    names = (name for each in fit.statistics for name in each.columns(fit.options, fit.variables))
    return [name for name in names if name.startswith(_ERRORS)]


def whole_basis(fit: Fit) -> list[Monomial]:
    """List the terms that the options ask for. A family's first fit is only their constant."""
    signature = replace(fit.signature, regressors=fit.encoder.geometry.linear)
    return signature.basis(int(fit.options.degree))


def term_names(fit: Fit, polynomial: str) -> list[str]:
    """Newton's method goes by how a name begins, so it rescales an error's terms with the error."""
    return [f"{polynomial} {at}" for at in range(len(whole_basis(fit)))]


def _for_clusters(local: LocalFit, noise: Sandwich, influences: Quantities) -> Quantities:
    sums, (constant, *slopes) = local.sums, local.solution.coefficients
    found = {
        "log of mass": np.log2(sums.mass) + sums.shift,
        "on link": np.array(float(bool(local.fit.signature.link))),
        "error scale": noise.spread(1 - 1 / noise.effective),
    }
    shares = {name: list(each * sums.mass) for name, each in influences.items()}
    for name, terms in ({"fit": [constant + sums.centre, *slopes]} | shares).items():
        names = term_names(local.fit, name)  # a lower degree leaves the last ones 0
        found |= dict.fromkeys(names, np.zeros(1)) | dict(zip(names, terms, strict=False))
    return found


def wilson(level: float, rate: np.ndarray, count: np.ndarray, bounded: bool = True) -> Bounds:
    """Return Wilson's score interval for a rate that was seen over `count` trials.

    One trial's variance is `μ - μ²` if the rate is `bounded` by 1, and Poisson's `μ` if it is not.
    """
    rate = rate.clip(0, 1 if bounded else None)
    k = NormalDist().inv_cdf((1 + level) / 2) ** 2 / count
    far = rate + k / 2 + np.sqrt(k * (rate - bounded * rate**2) + k * k / 4)
    upper = (far / (1 + bounded * k)).clip(rate, 1 if bounded else None)
    return np.minimum(rate * rate / far, rate), upper  # from the product of the two roots
