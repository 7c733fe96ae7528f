"""The local coefficients of `regressors`, as in geographically weighted regression.

The local fit measures each regressor from the query's own value, so its constant term is the
prediction. The intercept is that less each coefficient times the query's regressor.
"""

import numpy as np

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.local_fit import LocalFit
from dasknw.model.statistics.base import Holds, Quantities, Statistic
from dasknw.model.terms import WEIGHT
from dasknw.model.variables import Variables
from dasknw.options import Regression


class Coefficients(Statistic):
    """It has no `option`, since to switch `regressors` off would change the predictions."""

    def columns(self, options: Regression, variables: Variables) -> dict[str, Holds]:
        errors = _names("coefficient_error", variables) if options.interval else []
        return {
            name: Holds.NUMBER if at else Holds.TARGET
            for names in (_names("coefficient", variables), errors)
            for at, name in enumerate(names)
        }

    def finish(self, local: LocalFit) -> Quantities:
        fit, sums, solution = local.fit, local.sums, local.solution
        if not fit.variables.regressors:
            return {}
        slopes = slice(1, 1 + len(fit.variables.regressors))
        found = np.einsum("cim,itm->ctm", _combinations(local), solution.coefficients)
        found[0] += sums.centre
        # A coefficient may rest on a few faint rows that the prediction does not need.
        inverse = np.einsum("kim,km->im", solution.whitened[:, slopes] ** 2, 1 / solution.pivots)
        local.imprecise.append(sums.bounds([WEIGHT]) * inverse > 100 * fit.options.tol)
        return dict(zip(_names("coefficient", fit.variables), found * sums.unit, strict=True))

    def contrasts(self, local: LocalFit) -> dict[str, np.ndarray]:
        names = _names("coefficient_error", local.fit.variables)
        return dict(zip(names, _combinations(local), strict=True)) if names else {}

    def assemble(self, fit: Fit, queries: Queries, found: Quantities) -> Quantities:
        """Along a feature that is also a regressor, the curve rises by the coefficient too."""
        for each in fit.encoder.geometry.regressors:
            if (name := f"gradient_{each.name}") in found:
                slope = found[f"coefficient_{each.name}"]
                if family := fit.variables.family:  # whose coefficients are on the link's scale
                    slope = slope * family.variance(found["prediction"])
                found = found | {name: found[name] + slope}
        return found


def _names(stem: str, variables: Variables) -> list[str]:
    names = [f"{stem}_{each.name}" for each in variables.regressors]
    return [f"{stem}_intercept", *names] if names else []


def _combinations(local: LocalFit) -> np.ndarray:
    """Return each reported coefficient as a combination of the fit's: (columns, size, queries).

    That of a regressor which the fit has dropped is NaN.
    """
    fit, rows = local.fit, local.sums.rows
    signature, origins = fit.signature, fit.encoder.encoding.origins
    found = np.zeros((1 + len(signature.regressors), *local.solution.pivots.shape))
    found[0, 0] = 1
    for at, each in enumerate(fit.variables.regressors, 1):
        column = signature.directions[signature.regressors[at - 1]].start
        found[0, at] = -(rows[:, column] + origins.get(each.name, 0)) / fit.widths[column]
        dropped = local.solution.pivots[at] == np.inf
        found[at, at] = np.where(dropped, np.nan, each.slope_unit / fit.widths[column])
    return found
