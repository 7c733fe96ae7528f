"""How far a new outcome may lie from the prediction, from far fewer sums than `Interval` needs."""

from collections.abc import Iterator

import numpy as np

from dasknw.model import sandwich
from dasknw.model.local_fit import LocalFit
from dasknw.model.sandwich import Sandwich
from dasknw.model.signature import KernelSignature
from dasknw.model.statistics.base import Holds, Quantities, Statistic
from dasknw.model.terms import SQUARED_WEIGHT, Term
from dasknw.model.variables import Variables
from dasknw.options import Regression


class Noise(Statistic):
    """`noise` is `std_dev` with the prediction's own error added, as if noise were even nearby.

    `freedom` is the degrees of it with which that is known.
    """

    def columns(self, options: Regression, variables: Variables) -> dict[str, Holds]:
        return dict.fromkeys(("noise", "freedom"), Holds.NUMBER)

    def terms(self, signature: KernelSignature) -> Iterator[Term]:
        if signature.layout.wild:  # whose spread is checked against the others
            yield from sandwich.terms(signature)
        yield from map(Term, signature.layout.of_targets(2))
        yield from (Term(SQUARED_WEIGHT, each) for each in signature.products(signature.degree, 2))

    def finish(self, local: LocalFit) -> Quantities:
        residuals = Sandwich(local)
        return {"noise": self.size(residuals), "freedom": residuals.effective * residuals.left}

    def size(self, residuals: Sandwich) -> np.ndarray:
        return residuals.std_dev * np.sqrt(1 + residuals.gain(residuals.local.solution.influence))
