"""Leaves out a whole fold as `own_rows` leaves out one row: by subtraction, on every route.

A second fit, with the folds as its groups, gives the sums of each query's own fold.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.own_rows import ROUNDING, Subtracting, fields_of, outweighs
from dasknw.model.statistics import predictions_only
from dasknw.model.sums import MASS, SHIFT, Sums, bound_column, sum_column
from dasknw.model.terms import Term


def paired(whole: Sequence[Subtracting], by_fold: Sequence[Fit]) -> list[list[Fit]]:
    """Return two candidates for one plan. Only the results of the first are of use."""
    helpers = [
        replace(
            own,
            options=predictions_only(own.options),
            statistics=(),
            signature=replace(own.signature, exp_degree=fit.signature.exp_degree),
            encoder=replace(own.encoder, clusters=None),
            error_budget=fit.error_budget,
            rough=True,  # its bounds are certified as part of the difference
        )
        for fit, own in zip(whole, by_fold, strict=True)
    ]
    return [[_Fit(**fields_of(f), helper=at) for at, f in enumerate(whole, len(whole))], helpers]


def with_own_folds(fits: Sequence[Fit], sums: Mapping[int, Sums]) -> list[Sums]:
    """Give each fit's sums those of its helper, if it has one."""
    return [
        _Both(**fields_of(sums[at]), own=sums[fit.helper]) if isinstance(fit, _Fit) else sums[at]
        for at, fit in enumerate(fits)
    ]


@dataclass(frozen=True)
class _Both(Sums):
    own: Sums = field(kw_only=True)


@dataclass(frozen=True, eq=False)
class _Fit(Subtracting):
    helper: int = field(kw_only=True)  # its position in the plan

    def less_own(self, queries: Queries, sums: Sums) -> tuple[Sums, np.ndarray]:
        assert isinstance(sums, _Both)
        signature, own = self.signature, sums.own.values
        negated = own.copy()
        negated[:, MASS : MASS + len(signature.terms)] *= -1
        for channel in self.layout.bounded:
            error = (
                2 * max(self.error_budget, ROUNDING) * own[:, sum_column(signature, Term(channel))]
            )
            negated[:, bound_column(signature, channel)] += abs(error)
        rest = sums.merged(replace(sums.own, values=negated))
        unit = np.exp2((own[:, SHIFT] - rest.values[:, SHIFT]).clip(-2000, 0))
        cancelled = np.zeros(len(own), bool)
        for term in signature.terms:
            column = sum_column(signature, term)
            cancelled |= outweighs(
                term, own[:, column] * unit**term.channel.weights, rest.values[:, column]
            )
        return replace(rest, routes=sums.routes), cancelled
