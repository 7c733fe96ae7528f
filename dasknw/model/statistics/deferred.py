"""Stands for a statistic that a later stage computes."""

from dataclasses import dataclass

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.local_fit import LocalFit
from dasknw.model.statistics.base import Holds, Quantities, Statistic
from dasknw.model.variables import Variables
from dasknw.options import Regression


@dataclass(frozen=True)
class Deferred(Statistic):
    """It needs no sums yet, and leaves its columns null."""

    statistic: Statistic

    def columns(self, options: Regression, variables: Variables) -> dict[str, Holds]:
        return self.statistic.columns(options, variables)

    def finish(self, local: LocalFit) -> Quantities:
        return {}

    def assemble(self, fit: Fit, queries: Queries, found: Quantities) -> Quantities:
        return self.statistic.assemble(fit, queries, found)
