"""Binomial and Poisson counts: the likelihood `y η - E b(η)` of y events in an exposure E.

A row is treated as the rate `y / E` with the sample weight `w E`. The likelihood's best constant is
then a weighted mean, which every route computes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dasknw.errors import InputError
from dasknw.model.columns import Columns, numbers
from dasknw.options import Regression

if TYPE_CHECKING:
    from dasknw.model.variables import Variables

_SURPRISE = 1e-3


@dataclass(frozen=True)
class Family:
    """Poisson's, or the binomial if it is `bounded` by one event for each unit of exposure."""

    bounded: bool

    @property
    def most(self) -> float:
        return 1.0 if self.bounded else np.inf

    def link(self, mean: np.ndarray) -> np.ndarray:
        return np.log(mean) - np.log1p(-mean) if self.bounded else np.log(mean)

    def mean(self, eta: np.ndarray) -> np.ndarray:
        """Return b'(η), the inverse of the link."""
        return 1 / (1 + np.exp(-eta)) if self.bounded else np.exp(eta)

    def variance(self, mean: np.ndarray) -> np.ndarray:
        """Return b''(η): the variance for one unit of exposure, and the slope of the mean."""
        return mean * (1 - mean) if self.bounded else mean

    def deviance(self, rate: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Return it for one unit of exposure. It is infinite where the mean rules out the rate."""
        rest = _divergence(1 - rate, 1 - mean) if self.bounded else 0
        return 2 * (_divergence(rate, mean) + rest)

    def loss(self, rate: np.ndarray, mean: np.ndarray, overall: np.ndarray | float) -> np.ndarray:
        """Return the deviance, made finite so that one surprise cannot decide a comparison.

        No mean counts as less than a thousandth of both the rate and the `overall` one, and
        likewise for the trials without events.
        """
        mean = np.maximum(mean, _SURPRISE * np.minimum(rate, overall))
        if self.bounded:
            mean = np.minimum(mean, 1 - _SURPRISE * (1 - np.maximum(rate, overall)))
        return self.deviance(rate, np.minimum(mean, 1e150))


FAMILIES = {"binomial": Family(bounded=True), "poisson": Family(bounded=False)}


def family_of(options: Regression) -> Family | None:
    return FAMILIES.get(options.family or "")


def negligible(options: Regression, share: float) -> float:
    """Return the share of a query's weight below which rows cannot matter: as a rule, `share`.

    But a fitted log rate may rise as fast as the kernel falls. Then any row may hold it back.
    """
    rises = options.degree not in ((0, 1) if options.kernel == "gaussian" else (0,))
    return min(share, 1e-300) if options.family == "poisson" and rises else share


@np.errstate(divide="ignore", invalid="ignore")
def _divergence(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.maximum(np.where(a == 0, 0, a * np.log(a / b)) - a + b, 0)


@np.errstate(invalid="ignore")
def as_rates(
    counts: Sequence[np.ndarray], weight: np.ndarray | float | None, exposure: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each target's rates, and their weights. A row without exposure has the rate 0."""
    divisor = np.where(exposure == 0, 1, exposure)
    return [y / divisor for y in counts], exposure if weight is None else weight * exposure


def observed(options: Regression, columns: Columns) -> tuple[np.ndarray, np.ndarray | None]:
    """Return what `prediction` estimates, as (targets, rows), and the rows' weights if any."""
    targets = [numbers(columns[name]) for name in options.target]
    weight = numbers(columns[options.weight]) if options.weight else None
    if options.exposure:
        targets, weight = as_rates(targets, weight, numbers(columns[options.exposure]))
    return np.array(targets), weight


def checked_rates(
    variables: "Variables", values: Mapping[str, np.ndarray], weight: np.ndarray | None, file: str
) -> tuple[list[np.ndarray], np.ndarray | None]:
    """As `as_rates`, for rows that the survey reads. Refuse counts that cannot have happened."""
    assert variables.family
    counts, name = [values[target] for target in variables.targets], variables.exposure
    exposure = values[name] if name else np.ones(len(counts[0]))
    if (least := exposure.min(initial=0)) < 0:
        raise InputError(f"{file}: the exposure {name!r} holds {least:g}. It cannot be negative.")
    most = exposure if variables.family.bounded else np.where(exposure > 0, np.inf, 0)
    for target, y in zip(variables.targets, counts, strict=True):
        if not (wrong := ((y < 0) | (y > most)) & np.isfinite(y)).any():
            continue
        count, allowed = y[at := wrong.argmax()], exposure[at]
        if count < 0:
            why = ". A count cannot be negative"
        elif not name:
            why = ", more events than its one trial. Name the column of trials in `exposure`"
        elif variables.family.bounded:
            why = f" where {name!r} holds {allowed:g}. There cannot be more events than trials"
        else:
            why = f" where {name!r} holds 0. There cannot be events without exposure"
        raise InputError(f"{file}: the target {target!r} holds {count:g}{why}.")
    return as_rates(counts, weight, exposure) if name else (counts, weight)
