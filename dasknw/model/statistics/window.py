"""What tuning and diagnosis need to know of each window. No option asks for it."""

import numpy as np

from dasknw.model import results
from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.local_fit import LocalFit
from dasknw.model.signature import KernelSignature
from dasknw.model.statistics.base import Holds, Quantities, Statistic
from dasknw.model.terms import SQUARED_WEIGHT, Term
from dasknw.model.variables import Variables
from dasknw.options import Regression


class Window(Statistic):
    """`leverage` is a row's share of the fit at its own place, per unit of its weight and of K(0).

    `radius` is that of a window set by neighbours, in bandwidths.
    """

    def columns(self, options: Regression, variables: Variables) -> dict[str, Holds]:
        return {"leverage": Holds.NUMBER, "radius": Holds.NUMBER}

    def finish(self, local: LocalFit) -> Quantities:
        found = {"leverage": np.ldexp(local.solution.influence[0], -local.sums.exponent)}
        if local.fit.signature.adaptive:
            inverse = local.sums.rows[:, local.fit.layout.keys]
            found["radius"] = np.where(inverse < 1e299, inverse**-0.5, 0)
        return found


class Remoteness(Statistic):
    """Makes `status` say `extrapolated` for every query that is far from all rows.

    The farthest see too few rows for a slope, so `reduced_degree` would come first and hide them.
    """

    def columns(self, options: Regression, variables: Variables) -> dict[str, Holds]:
        return {"remote": Holds.NUMBER}

    def finish(self, local: LocalFit) -> Quantities:
        sums = local.sums
        if local.fit.signature.link:  # whose working weights say nothing of distance
            return {}
        return {"remote": np.ldexp(sums.mass, sums.exponent) < sums.faint}

    def assemble(self, fit: Fit, queries: Queries, found: Quantities) -> Quantities:
        hidden = (found["status"] == results.REDUCED_DEGREE) & (found["remote"] == 1)
        return found | {"status": np.where(hidden, np.uint8(results.EXTRAPOLATED), found["status"])}


class Gain(Statistic):
    """`gain` is Σ l², for the prediction Σ l y. It needs far fewer sums than `Interval` does."""

    def columns(self, options: Regression, variables: Variables) -> dict[str, Holds]:
        return {"n_effective": Holds.NUMBER, "gain": Holds.NUMBER}

    def terms(self, signature: KernelSignature) -> list[Term]:
        return [Term(SQUARED_WEIGHT, each) for each in signature.products(signature.degree, 2)]

    def finish(self, local: LocalFit) -> Quantities:
        squares, shares = local.sums.design(local.degree, SQUARED_WEIGHT), local.solution.influence
        gain = np.einsum("im,ijm,jm->m", shares, squares, shares)
        return {"n_effective": local.sums.mass**2 / squares[0, 0], "gain": gain}
