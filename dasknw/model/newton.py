"""Newton's method for each query's local likelihood, as iteratively reweighted least squares.

It starts from the best constant, and each step needs one pass over the rows: see
`routes.pairwise.links`. The last axis of every array runs over queries.
"""

from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dasknw.model import results
from dasknw.model.encoder import Queries
from dasknw.model.families import Family, family_of
from dasknw.model.finish import SINGULAR, Draft
from dasknw.model.fit import EXP_ERRORS, ROUNDING, Fit
from dasknw.model.geometry import Geometry
from dasknw.model.local_fit import LocalFit, LocalSums
from dasknw.model.scale import Scale
from dasknw.model.statistics.base import Quantities, Statistic
from dasknw.model.statistics.coefficients import Coefficients
from dasknw.model.statistics.deferred import Deferred
from dasknw.model.statistics.gradient import Gradient
from dasknw.model.statistics.prediction import Prediction
from dasknw.model.sums import SHIFT, Sums
from dasknw.model.terms import Term
from dasknw.options import Regression

MOST_STEPS = 30  # at one degree. A query that needs more is taken to have no finite maximum
_ROUGH_STEPS, _ROUGH_BUDGET = 2, 1e-6  # the first steps only come near, so they may skip more rows
_LIKELIHOOD = Term(likelihood=True)
_SCALED = "gradient_", "std_error", "leverage"  # columns that the slope of the mean multiplies
_EPS = np.finfo(float).eps


def iterates(options: Regression, geometry: Geometry) -> bool:
    """Say whether the options ask for a local likelihood with more than a constant."""
    return bool(
        family_of(options) and (geometry.linear or (options.degree and geometry.directions))
    )


def deferring(statistics: tuple[Statistic, ...]) -> tuple[Statistic, ...]:
    """Return the statistics of the best constant, which has no slopes."""
    sloped = Gradient | Coefficients
    return tuple(Deferred(each) if isinstance(each, sloped) else each for each in statistics)


def linked(constant: Fit) -> Fit:
    """Return the fit of the whole polynomial, on the link's scale.

    No bound certifies a step, so its sums leave out only what rounding would hide.
    """
    options, encoder = constant.options, constant.encoder
    statistics = tuple(s.statistic if isinstance(s, Deferred) else s for s in constant.statistics)
    signature = replace(
        constant.signature,
        layout=replace(constant.layout, wild=False),
        degree=int(options.degree),
        regressors=encoder.geometry.linear,
        link=constant.variables.family,
        exp_degree=max(EXP_ERRORS),
    )
    signature = signature.summing(term for each in statistics for term in each.terms(signature))
    plain = Scale(np.zeros_like(encoder.scale.centres), np.ones(1), np.zeros(1))
    return replace(
        constant,
        statistics=statistics,
        signature=signature,
        encoder=replace(encoder, layout=signature.layout, scale=plain),
        error_budget=min(constant.error_budget, ROUNDING),
    )


def stepping(fit: Fit) -> Fit:
    """Return a linked fit with the same rows, and only the sums that a step needs."""
    terms = tuple(dict.fromkeys([*Prediction().terms(fit.signature), _LIKELIHOOD]))
    return replace(fit, signature=replace(fit.signature, terms=terms))


def most_passes(fit: Fit) -> int:
    return MOST_STEPS * len(_degrees(fit)) + 1


def _family(fit: Fit) -> Family:
    assert fit.variables.family
    return fit.variables.family


def _degrees(fit: Fit) -> range:
    return range(fit.signature.degree, -1 if fit.signature.regressors else 0, -1)


class WorkingSums(LocalSums):
    """Sums of working weights and targets. Statistics finish from them on the link's scale."""

    def __init__(self, fit: Fit, rows: np.ndarray, sums: np.ndarray) -> None:
        super().__init__(fit, rows, sums)
        family = _family(fit)
        self.centre = rows[None, :, fit.signature.centres]
        self.rates = self.low, self.high
        slope = family.variance(family.mean(self.centre))
        self.deviation = np.clip(self.deviation / slope, 1e-6, 1)
        self.low, self.high = np.full((2, 1, 1), [[[-np.inf]], [[np.inf]]])


class Maxima(NamedTuple):
    """The results of some queries whose likelihood has a finite maximum."""

    positions: np.ndarray  # in the block
    whole: np.ndarray  # whether each kept all its terms
    quantities: Quantities


class Start(NamedTuple):
    """The queries of a block whose windows hold events, in the order of `Queries.live`."""

    positions: np.ndarray
    rows: np.ndarray
    means: np.ndarray  # their best constants
    log_factors: np.ndarray | None

    @classmethod
    def of(cls, fit: Fit, queries: Queries, draft: Draft, order: np.ndarray) -> "Start":
        """`fit` gave the draft. A window whose mean is within its error of 0 has no events."""
        [means], [floor] = draft.quantities["prediction"][:, order], fit.encoder.scale.floors
        deviation = fit.spread.deviation[0, _groups(fit, queries.rows[order])]
        least = min(fit.options.tol, 1e-8) * (np.minimum(deviation, floor) if floor else deviation)
        mixed = (means > least) & (means < _family(fit).most - np.maximum(least, 16 * _EPS))
        positions, logs = order[mixed], queries.log_factors
        logs = None if logs is None else logs[positions]
        return cls(positions, queries.rows[positions], means[mixed], logs)

    def slab(self, index: int, count: int) -> "Start":
        size = len(self.positions)
        part = slice(size * index // count, size * (index + 1) // count)
        return Start(*(None if field is None else field[part] for field in self))  # type: ignore[arg-type]


def _groups(fit: Fit, rows: np.ndarray) -> np.ndarray:
    return (rows[:, fit.layout.group] if fit.layout.grouped else np.zeros(len(rows))).astype(
        np.intp
    )


class Newton:
    """The state of the iteration. `asked` gives the next pass, and `take` takes its sums.

    Each query tries the `attempts` in turn: a degree, and the share of a term that must be its own.
    """

    def __init__(self, fit: Fit, start: Start) -> None:
        family = _family(fit)
        self.fit, self._stepping, self._start = fit, stepping(fit), start
        self._rough = self._stepping
        if fit.options.tol and not (fit.signature.compact or fit.rough):
            self._rough = replace(self._stepping, error_budget=_ROUGH_BUDGET, rough=True)
        self.attempts = [(degree, share) for degree in _degrees(fit) for share in SINGULAR]
        count, size = len(start.rows), len(fit.signature.basis(fit.signature.degree))
        self._constant = family.link(start.means)
        self._highest = fit.spread.high[0, _groups(fit, start.rows)]
        self._attempt, self._steps, self._rank = np.zeros((3, count), np.intp)
        # The coefficients to sum at next, the best so far, and each term's size at the start.
        self._trial, self._best, self._sizes = np.zeros((3, size, count))
        self._trial[0] = self._constant
        self._likelihood, self._shift, self._change = np.zeros((3, count))
        self._active = np.arange(count)
        self._converged, self._dependent = np.zeros((2, count), bool)
        self._passes, self.maxima = 0, list[Maxima]()
        # Unless a statistic needs more sums, those of the last step give the results.
        self._sums_again = not set(fit.signature.terms) <= set(self._stepping.signature.terms)

    def copy(self) -> "Newton":
        twin = copy(self)
        vars(twin).update(
            {n: v.copy() for n, v in vars(self).items() if type(v) in (list, np.ndarray)}
        )
        return twin

    def asked(self) -> tuple[Fit, Queries] | None:
        """Return the fit and the queries to sum next, or None at the end."""
        fit, at = self._next()
        flags = np.zeros(len(at), bool)
        return (fit, Queries(self._rows(at), flags, flags, np.arange(len(at)))) if len(at) else None

    def _next(self) -> tuple[Fit, np.ndarray]:
        if not len(self._active) or self._passes == most_passes(self.fit) - 1:
            return self.fit, np.flatnonzero(self._converged)
        return self._rough if self._passes < _ROUGH_STEPS else self._stepping, self._active

    def _rows(self, at: np.ndarray) -> np.ndarray:
        return np.column_stack([self._start.rows[at], self._trial[:, at].T, self._highest[at]])

    @np.errstate(all="ignore")
    def take(self, sums: Sums) -> None:
        (fit, asked), going = self._next(), [self._active[:0]]
        if self._start.log_factors is not None:
            sums = sums.scaled(self._start.log_factors[asked])
        attempts = self._attempt[asked]
        for attempt in np.flatnonzero(np.bincount(attempts)):
            at, values = asked[own := attempts == attempt], sums.values[own]
            if fit is self.fit:
                self._finish(at, self._solved(fit, at, values))
            else:
                going.append(self._step(at, values, final=fit is self._stepping))
        self._active, self._passes = np.sort(np.concatenate(going)), self._passes + 1
        self._converged &= fit is not self.fit

    def _solved(self, fit: Fit, at: np.ndarray, values: np.ndarray) -> LocalFit:
        degree, singular = self.attempts[self._attempt[at[0]]]
        return LocalFit(WorkingSums(fit, self._rows(at), values), degree, singular, False)

    def _step(self, at: np.ndarray, values: np.ndarray, final: bool) -> np.ndarray:
        """Advance queries that are on one attempt. Return those that go on: all, unless `final`."""
        local, tol = self._solved(self._stepping, at, values), self.fit.options.tol
        sums, solution, first = local.sums, local.solution, self._steps[at] == 0
        trial, size = self._trial[:, at], len(solution.pivots)
        found = np.zeros_like(trial)
        found[:size] = solution.coefficients[:, 0]
        found[0] += trial[0]

        rank = (solution.pivots < np.inf).sum(axis=0)
        self._rank[at] = np.maximum(rank, self._rank[at])
        sizes = self._sizes[:size, at]
        sizes = np.where(sizes > 0, sizes, solution.lengths / solution.lengths[0])
        self._sizes[:size, at] = sizes
        [likelihood], shift = sums.of([_LIKELIHOOD]), values[:, SHIFT]
        before = self._likelihood[at] * np.exp2(self._shift[at] - shift)
        slack = max(tol, 10 * _ROUGH_BUDGET if self._passes <= _ROUGH_STEPS else 1e-9)
        rose = first | (likelihood >= before - slack * (abs(before) + sums.mass))

        # Sizes are those at the start, since rows that a runaway fit explains lose their weight.
        change = np.einsum("im,im->m", abs(found - trial), self._sizes[:, at])
        [deviation], shares = sums.deviation, solution.pivots / solution.lengths**2
        noise = 64 * _EPS * (1 + abs(trial * self._sizes[:, at]).sum(0)) / np.fmin.reduce(shares)
        # The error that a step leaves is about its square.
        enough = np.maximum(np.sqrt(max(tol, 1e-14) * deviation) / 10, np.minimum(noise, 1e-4))
        steady = solution.rounding(sums.deviation)[0] <= max(tol, 1e-8) * deviation
        # Where terms are nearly dependent, rounding keeps the steps from shrinking any further.
        stalled = ~first & (change <= noise) & (change > self._change[at] / 2)
        stalled &= ~steady | (abs(found[0] - trial[0]) <= enough)
        self._change[at] = change
        ran_away = rose & (((rank < self._rank[at]) & final) | ~np.isfinite(change))
        still = rose & ~ran_away & ((change <= enough) | stalled) & final
        if (done := still & steady).any() and not self._sums_again:
            self._finish(at[done], self._solved(self._stepping, at[done], values[done]))
        self._converged[at[done]] = self._sums_again

        # A step that lowered the likelihood is cut to a third.
        self._trial[:, at] = np.where(rose, found, (trial + 2 * self._best[:, at]) / 3)
        self._best[:, at[rose]] = trial[:, rose]
        self._likelihood[at[rose]], self._shift[at[rose]] = likelihood[rose], shift[rose]
        self._steps[at] += 1
        ran_away |= ~still & (self._steps[at] == MOST_STEPS)
        # A shaky fit tries the next share. One without a maximum tries the next degree, unless a
        # term was nearly dependent from the start, and so may be the cause.
        self._dependent[at[first]] = (np.fmin.reduce(shares) < SINGULAR[-1])[first]
        unbounded = at[ran_away & ~self._dependent[at]]
        self._attempt[unbounded] += len(SINGULAR) - 1 - self._attempt[at[0]] % len(SINGULAR)
        again = at[ran_away | (still & ~steady)]
        self._attempt[again] += 1
        for state in (self._steps, self._rank, self._trial, self._sizes):
            state[..., again] = 0
        self._trial[0, again] = self._constant[again]
        return at[~done & (self._attempt[at] < len(self.attempts))]

    def _finish(self, at: np.ndarray, local: LocalFit) -> None:
        """Finish each statistic on the link's scale, and bring it to that of the mean."""
        assert isinstance(local.sums, WorkingSums)
        family = _family(self.fit)
        found = {n: v for each in self.fit.statistics for n, v in each.finish(local).items()}
        found["prediction"] = mean = family.mean(local.prediction)
        np.copyto(mean, local.sums.rates[0], where=np.equal(*local.sums.rates))
        for name in (name for name in found if name.startswith(_SCALED)):
            found[name] = found[name] * family.variance(mean)
        kept = (local.solution.pivots < np.inf).sum(axis=0)
        whole = kept == len(self._trial)
        self.maxima.append(Maxima(self._start.positions[at], whole, found))


def with_maxima(draft: Draft, maxima: list[Maxima]) -> Draft:
    """Return the results of a block. A query without a maximum keeps its best constant."""
    quantities = {name: values.copy() for name, values in draft.quantities.items()}
    reduced, status = np.isfinite(quantities["prediction"]), quantities["status"]
    for positions, whole, found in maxima:
        reduced[:, positions] = ~whole
        for name, values in found.items():
            quantities[name][:, positions] = values
    np.maximum(status, results.REDUCED_DEGREE, out=status, where=reduced)
    return replace(draft, quantities=quantities)
