"""The local polynomial's value at the query: at degree 0, the Nadaraya-Watson mean."""

from collections.abc import Iterator

from dasknw.model.local_fit import LocalFit
from dasknw.model.signature import KernelSignature
from dasknw.model.statistics.base import Holds, Quantities, Statistic
from dasknw.model.terms import WEIGHT, Term
from dasknw.model.variables import Variables
from dasknw.options import Regression


class Prediction(Statistic):
    def columns(self, options: Regression, variables: Variables) -> dict[str, Holds]:
        """`finish.finish` writes the last two, which queries without support have too."""
        return {"prediction": Holds.TARGET, "status": Holds.STATUS, "kernel_mass": Holds.NUMBER}

    def terms(self, signature: KernelSignature) -> Iterator[Term]:
        for monomial in signature.products(signature.degree, 2):
            yield Term(WEIGHT, monomial)
        for monomial in signature.basis(signature.degree):
            yield from (Term(y, monomial) for y in signature.layout.of_targets(1))

    def finish(self, local: LocalFit) -> Quantities:
        sums = local.sums
        if local.fit.layout.wild:  # a centre far from a prediction rounds it
            local.imprecise.append(abs(local.prediction / sums.unit) < abs(sums.centre) / 1e3)
        return {"prediction": local.prediction}
