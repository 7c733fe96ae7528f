"""Turns merged sums into result columns, and finds the queries that must be recomputed."""

from dataclasses import dataclass, replace

import numpy as np

from dasknw.model import results
from dasknw.model.certify import certified, local_means
from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.local_fit import LocalFit, LocalSums
from dasknw.model.statistics.base import Quantities
from dasknw.model.sums import Sums
from dasknw.model.terms import WEIGHT

_BATCH_VALUES = 1 << 17  # so that a batch's arrays stay in cache
# A term is dropped if less than this share of it is its own. The first may be all rounding, and
# the second is tried where what is left is too shaky.
SINGULAR = (1e-11, 1e-5)


@dataclass(frozen=True)
class Draft:
    """The results of one fit for a block of queries, some of which may not be certified yet."""

    quantities: Quantities
    routes: frozenset[str]  # that made the sums
    uncertified: np.ndarray  # positions of the queries to recompute
    centres: np.ndarray  # (targets, uncertified): their local means, as far as those are known
    least_mass: float = 0.0  # that any of those is sure to have

    def corrected(self, strict: "Draft") -> "Draft":
        quantities = {name: values.copy() for name, values in self.quantities.items()}
        for name, values in quantities.items():
            values[:, self.uncertified] = strict.quantities[name]
        return replace(self, quantities=quantities)


def finish(fit: Fit, queries: Queries, sums: Sums, certify: bool) -> Draft:
    count = len(queries.rows)
    sums, uncertified = fit.less_own(queries, sums)
    sums = sums if queries.log_factors is None else sums.scaled(queries.log_factors)
    found = {
        name: np.full((fit.layout.targets, count), holds.null)
        for name, holds in results.quantities(fit.options, fit.variables, fit.statistics).items()
    }
    carried = (name for statistic in fit.statistics for name in statistic.carried(fit))
    found |= {name: np.full((fit.layout.targets, count), np.nan) for name in carried}
    each = max(sums.values.shape[1], fit.layout.coordinates**2 * fit.options.gradient)
    step = max(16, _BATCH_VALUES // each)
    with np.errstate(all="ignore"):
        for start in range(0, count, step):
            part = slice(start, start + step)
            out = {name: values[:, part] for name, values in found.items()}
            batch = LocalSums(fit, queries.rows[part], sums.values[part])
            uncertified[part] |= _fill(out, batch, certify)
    np.copyto(found["status"], results.UNSEEN_CATEGORY, where=queries.unseen)
    if fit.layout.grouped and not fit.spread.rows[0].all():  # some group lacks just this target
        group = queries.rows[queries.live, fit.layout.group].astype(np.intp)
        found["status"][:, queries.live[fit.spread.rows[0, group] == 0]] = results.UNSEEN_CATEGORY
    if np.count_nonzero(queries.missing):
        found["status"][:, queries.missing] = results.MISSING_FEATURE
        found["kernel_mass"][:, queries.missing] = np.nan
    if not np.count_nonzero(uncertified):
        return Draft(found, sums.routes, queries.live[:0], np.empty((fit.layout.targets, 0)))
    again = queries.live[uncertified[queries.live]]
    with np.errstate(all="ignore"):
        batch = LocalSums(fit, queries.rows[again], sums.values[again])
        mass = np.ldexp(batch.mass - batch.bounds([WEIGHT]), batch.exponent)
        return Draft(found, sums.routes, again, local_means(batch), mass.min(initial=np.inf))


def _fill(out: Quantities, sums: LocalSums, certify: bool) -> np.ndarray | bool:
    """Write each statistic at the highest degree that is stable. Return who is not certified."""
    fit, top = sums.fit, sums.signature.degree
    waiting, uncertified = sums.mass > 0, np.zeros(len(sums.mass), bool)
    out["kernel_mass"][:] = mass = np.ldexp(sums.mass, sums.exponent)
    out["status"][:] = mass < sums.faint
    np.copyto(out["status"], np.uint8(results.NO_SUPPORT), where=~waiting)
    degrees = range(top, -1 if fit.signature.regressors else 0, -1)
    attempts = [(degree, share) for degree in degrees for share in SINGULAR]
    for attempt, (degree, singular) in enumerate([*attempts, (0, 1.0)]):  # which leaves the mean
        # A compact kernel's sums are exact, unless its regressors have been lifted.
        inexact = not fit.signature.compact or bool(fit.signature.regressors)
        approximate = certify and not attempt and bool(fit.error_budget) and inexact
        local = LocalFit(sums, degree, singular, approximate)
        take, whole = waiting, np.array(degree == top and singular < 1)
        if singular < 1:
            allowed = max(fit.options.tol, 1e-8) * sums.deviation
            rounding = local.solution.rounding(sums.deviation)
            take = waiting & ((rounding <= allowed) | (np.isfinite(rounding) & (allowed == 0)))
            whole = whole & (local.solution.pivots < np.inf).all(axis=0)
        chosen = bool(take.all()) or take  # a masked copy is far slower
        for statistic in fit.statistics:
            for name, values in statistic.finish(local).items():
                np.copyto(out[name], values, where=chosen)
        if attempts:
            np.copyto(out["status"], np.uint8(results.REDUCED_DEGREE), where=take & ~whole)
        if approximate:
            uncertified |= ~certified(local, take)
        for imprecise in local.imprecise:
            uncertified |= (imprecise & take).any(axis=0)
        if singular == 1 or not np.count_nonzero(waiting := waiting & ~take):
            break
    return certify and uncertified


def columns(fit: Fit, queries: Queries, draft: Draft) -> results.Result:
    found = draft.quantities
    for statistic in fit.statistics:
        found = statistic.assemble(fit, queries, found)
    if "lower" in found:
        few = np.isnan(found["lower"]) & (found["status"] == results.OK)
        found = found | {"status": np.where(few, np.uint8(results.FEW_ROWS), found["status"])}
    carried = {name for statistic in fit.statistics for name in statistic.carried(fit)}
    return {
        results.column_name(name, target, fit.options): values[index]
        for index, target in enumerate(fit.encoder.targets)
        for name, values in found.items()
        if name not in carried
    }
