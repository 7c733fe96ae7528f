"""Chooses each fit's route by its estimated cost."""

from collections.abc import Sequence
from dataclasses import replace

from dasknw.errors import InputError
from dasknw.model.fit import Fit
from dasknw.routes import ROUTES, lifted
from dasknw.routes.base import (
    READ_NANOSECONDS,
    IndexRoute,
    PairRoute,
    Route,
    SummaryRoute,
    Workload,
)
from dasknw.routes.pairwise import scores
from dasknw.routes.pairwise.costs import pair
from dasknw.routes.pairwise.passes import with_passes
from dasknw.routes.quantiles.costs import with_quantiles

_OBVIOUS_PAIRS = 1e7  # so few that estimating would cost more than a wrong choice
_TINY = 2.5e5  # nanoseconds for every pair, of which preparing any other route would take most
_ASKED = "it was asked for"


def serving_routes(fit: Fit) -> dict[str, type[Route]]:
    """Return the routes that can compute this fit. A forced route must be among them."""
    forced = fit.options.route
    serving = {name: route for name, route in ROUTES.items() if lifted.serves(route, fit)}
    if forced != "auto" and forced not in serving:
        raise InputError(
            f"The route {forced!r} cannot serve this job. These can: {', '.join(serving)}."
        )
    return serving


def with_visits(work: Workload, earlier: list[Route]) -> Route:
    """Choose the fit's route, and add any stage that visits the rows after its sums."""
    route = with_passes(with_quantiles(choose_route(work, earlier), work, earlier), work, earlier)
    return scores.priced(route, work, earlier)


def choose_route(work: Workload, earlier: Sequence[Route]) -> Route:
    fit, forced, pairs = work.fit, work.fit.options.route, work.rows * work.queries
    if forced == "auto" and not work.cached and (cost := pairs * pair(fit)) < _TINY:
        return ROUTES["direct"](fit, cost, "the job is small")
    if forced != "auto":
        return replace(_priced(serving_routes(fit)[forced], work, earlier), reason=_ASKED)
    summaries = (route for route in ROUTES.values() if issubclass(route, SummaryRoute))
    cacheable = work.cached and any(lifted.serves(route, fit) for route in summaries)
    if pairs < _OBVIOUS_PAIRS and not cacheable:
        suited = (each for each in ROUTES.values() if each.suits_small(work) and each.serves(fit))
        return next(suited, ROUTES["direct"])(fit, pairs * pair(fit), "the job is small")

    def over_many_nights(route: Route) -> float:
        """Tomorrow a summary needs only the new rows, and new queries would need every pair."""
        if work.lasting and isinstance(route, SummaryRoute | IndexRoute):
            return route.cost / 1.5  # later calls need not read the rows
        kept = work.cached and isinstance(route, SummaryRoute)
        return (route.cost - 1e9) / 8 if kept else route.cost

    priced = sorted(
        (_priced(each, work, earlier) for each in serving_routes(fit).values()),
        key=lambda r: r.cost,
    )
    best = min(priced, key=over_many_nights)
    why = "it costs least" if best is priced[0] else "its summaries can be cached"
    listed = ", ".join(f"{route.name} {route.cost / 1e9:.2g} s" for route in priced)
    return replace(best, reason=f"{why} (on one core: {listed})")


def _priced(route: type[Route], work: Workload, earlier: Sequence[Route]) -> Route:
    """Price a route, with the work that each block of queries does again."""
    whole = lifted.priced(route, work, earlier)
    if work.blocks == 1 or not isinstance(whole, PairRoute | SummaryRoute):
        return whole
    block = replace(work, queries=work.queries // work.blocks, blocks=1, index_memory=0, stride=0)
    reading = (work.blocks - 1) * READ_NANOSECONDS * work.rows * work.fit.layout.width
    if isinstance(whole, PairRoute):
        cost = work.blocks * lifted.priced(route, block, earlier).cost + reading
    elif whole.summary_bytes < work.threads * work.memory / 2:
        cost = work.blocks * lifted.priced(route, block, [*earlier, whole]).cost
    else:
        cost = work.blocks * lifted.priced(route, block, earlier).cost + whole.regions * reading
    return replace(whole, cost=max(cost, whole.cost))
