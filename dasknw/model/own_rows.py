"""Leave-one-out on every route: sum all the rows, and then subtract each query's own.

A row lies at distance 0 from itself, so it adds its channels to the terms without a monomial, and
nothing to the others. Where too little is left beside it, the query is recomputed under a mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from dasknw.model.columns import Columns, numbers
from dasknw.model.encoder import Encoder, Queries
from dasknw.model.fit import Fit, exp_degree
from dasknw.model.robustness import factor_column
from dasknw.model.sums import SHIFT, Sums, bound_column, sum_column
from dasknw.model.terms import Term

POSITION = "\0position"  # as a fold, it says that the queries are the training rows, each alone
STEPS_OF = "\0steps of "  # with a column's name, names whole steps of it, which keep its order
_MOST_OWN = 8  # times the weight of the other rows. Errors grow by that factor
ROUNDING = 4 * np.finfo(float).eps


def subtracting(masked: Fit) -> Fit:
    """Return a fit with the same results that needs no mask, if there is one."""
    signature = masked.signature
    if not (signature.boundable and signature.named) or signature.named.pole:
        return masked
    if masked.finite_differences:  # whose moved copies do not lie on the row
        return masked
    layout, budget = replace(masked.layout, folded=False), masked.error_budget / (2 * _MOST_OWN)
    encoder = _Encoder(**fields_of(masked.encoder, layout=layout, fold=None), masked=masked.encoder)
    signature = replace(signature, layout=layout, exp_degree=exp_degree(budget))
    changes = {"signature": signature, "encoder": encoder, "error_budget": budget}
    return Subtracting(**fields_of(masked, **changes), masked=masked)


def outweighs(term: Term, own: np.ndarray, rest: np.ndarray) -> np.ndarray | bool:
    """Flag the queries whose own part of a sum leaves too little accuracy to the rest.

    Only sums of positive values are tested. The others cancel no further than those do.
    """
    channel, monomial = term.channel, term.monomial
    if term.slope or monomial[::2] != monomial[1::2] or (channel.power % 2 > channel.magnitude):
        return False
    return (own > 0) & (own > rest * _MOST_OWN ** (channel.weights + channel.power + len(monomial)))


def fields_of(record: Any, **changes: Any) -> dict[str, Any]:
    return {each.name: getattr(record, each.name) for each in fields(record)} | changes


@dataclass(frozen=True, kw_only=True)
class _Queries(Queries):
    channels: np.ndarray  # (channels, queries): of each one's own row
    counted: np.ndarray  # whether that row is used at all
    positions: np.ndarray  # or other folds
    fold: int  # the column that holds those under a mask

    def subset(self, positions: np.ndarray, centres: np.ndarray, reach: float) -> Queries:
        """Return them as the masked fit takes them."""
        some = super().subset(positions, centres, reach)
        return replace(some, rows=np.insert(some.rows, self.fold, self.positions[positions], 1))

    def taken(self, positions: np.ndarray) -> Queries:
        """A search for neighbours needs only `counted`."""
        return replace(self, **fields_of(super().taken(positions)), counted=self.counted[positions])


@dataclass(frozen=True, eq=False)
class _Encoder(Encoder):
    masked: Encoder = field(kw_only=True)

    @property
    def train_columns(self) -> list[str]:
        return self.masked.train_columns

    @property
    def query_columns(self) -> list[str]:
        """They are the same for all the fits of a job, as those of other encoders are."""
        targets = self.variables.target_columns
        factors = map(factor_column, targets if self.factor else ())
        return list(dict.fromkeys([*self.masked.train_columns, *targets, *factors]))

    def queries(self, batches: Sequence[Columns], finite_differences: bool) -> Queries:
        plain, layout, end = super().queries(batches, finite_differences), self.masked.layout, 0
        channels = np.zeros((len(layout.channels), len(plain.rows)))
        counted, positions = np.zeros(len(plain.rows), bool), np.empty(len(plain.rows))
        masked = replace(self.masked, by_column=True)
        for batch in batches:
            folds = numbers(batch[str(masked.fold)])
            positions[part := slice(end, end := end + len(folds))] = folds
            if masked.fold != POSITION:  # see `own_folds`
                continue
            places = np.arange(part.start, end, 1.0)
            rows = masked.rows([{**batch, POSITION: places}]).T
            used = part if rows.shape[1] == len(places) else rows[layout.fold].astype(np.intp)
            channels[:, used], counted[used] = rows[layout.keys :], True
        own = {"channels": channels, "counted": counted, "positions": positions}
        return _Queries(**fields_of(plain, **own), fold=layout.fold)


@dataclass(frozen=True, eq=False)
class Subtracting(Fit):
    """It sums all the rows. `masked` is the same fit with a mask, which recomputes for it."""

    subtracts = True
    masked: Fit = field(kw_only=True)

    @cached_property
    def neighbor_counts(self) -> np.ndarray:
        return self.masked.neighbor_counts + 1

    def own_rows(self, queries: Queries) -> np.ndarray:
        assert isinstance(queries, _Queries)
        return queries.counted.astype(np.int64)

    def counts_for(self, queries: Queries) -> np.ndarray:
        return self.masked.counts_for(queries) + self.own_rows(queries)

    def strict(self) -> Fit:
        return replace(self.masked, statistics=self.statistics).strict()

    def less_own(self, queries: Queries, sums: Sums) -> tuple[Sums, np.ndarray]:
        assert isinstance(queries, _Queries)
        signature, values = self.signature, sums.values.copy()
        cancelled = np.zeros(len(values), bool)
        unit = np.exp2(-values[:, SHIFT].clip(-500))
        for channel, own in zip(self.layout.channels, queries.channels, strict=True):
            if Term(channel) not in signature.positions:
                continue
            own, rest = own * unit**channel.weights, values[:, sum_column(signature, Term(channel))]
            rest -= own
            if channel in self.layout.bounded:
                error = max(self.error_budget, ROUNDING)
                values[:, bound_column(signature, channel)] += own * error
            cancelled |= outweighs(Term(channel), own, rest)
        return replace(sums, values=values), cancelled
