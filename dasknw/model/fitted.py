"""The fitted model: what the training rows showed, apart from where they lie and who reads them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa

from dasknw.errors import InputError
from dasknw.model.encoder import Encoder
from dasknw.model.encoding import Encoding
from dasknw.model.features import DROPPED, Feature, Ordinal, Values, values_of
from dasknw.model.fit import ROUNDING, Fit, exp_degree
from dasknw.model.geometry import Geometry
from dasknw.model.kernels import has_pole, value
from dasknw.model.metrics import Euclidean, Metric, metric_for
from dasknw.model.newton import deferring, iterates
from dasknw.model.own_rows import POSITION, subtracting
from dasknw.model.probes import Probed
from dasknw.model.robustness import factor_column
from dasknw.model.scale import Scale
from dasknw.model.signature import KernelSignature, RowLayout
from dasknw.model.statistics import Statistic, wanted_by
from dasknw.model.statistics.rates import for_counts
from dasknw.model.training_statistics import Spread, TrainingStatistics
from dasknw.model.variables import Variables, roles
from dasknw.options import Regression

Follows = Callable[[Feature, float], bool]
_VAST = 1e25  # times a feature's range. Standard errors sum up to the eighth power of its inverse
_MOST_HALVINGS = 200  # from the latest row to the earliest. More would underflow in squared weights


@dataclass(frozen=True, eq=False)
class Model:
    """Plain data. With options whose bandwidths are all given, it makes the `Fit`s to compute."""

    schema: pa.Schema
    variables: Variables
    training: TrainingStatistics
    encoding: Encoding
    rows: int  # used, counting those that footers put out of every query's reach
    robust: bool = False  # whether rows carry robustness factors, one for each target

    def needs_tuning(self, options: Regression) -> bool:
        widths = *self.variables.bandwidths(options).values(), self.variables.half_life(options)
        return None in widths or "auto" in (options.neighbors, options.degree)

    def fits(
        self,
        options: Regression,
        fold: str | None = None,
        extra: Sequence[Statistic] = (),
        queries_from: Follows = lambda line, least: False,
    ) -> list[Fit]:
        """Return one fit for the complete targets, and one for each target with gaps of its own.

        The options may give the features other roles than those that they were surveyed in.
        `queries_from` says whether no query is below a raw value. Where all follow every row,
        `past_only` hides nothing, and `half_life` is a factor on each row and one on each query.
        """
        variables = self.variables
        if roles(options) != variables.roles:
            variables = Variables(options, self.schema, variables.ignored)
        bandwidths = {n: h for n, h in variables.bandwidths(options).items() if h is not None}
        assert len(bandwidths) == len(variables.features), "bandwidths must be chosen first"
        geometry, log_unit = self._geometry(options, variables, bandwidths)
        time = self._time(options, variables, queries_from)
        weighing = [f for f in variables.discrete if bandwidths[f.name] < 1]
        discrete = sorted(weighing, key=lambda feature: isinstance(feature, Ordinal))
        logs = [math.log2(h) if (h := bandwidths[f.name]) else -math.inf for f in discrete]
        logs += [time.decay] if time.recency else []
        steps, differences = _slopes(options, variables, geometry, time.recency)
        budget = _error_budget(options, self.encoding.span, differences)
        spread, statistics = self.encoding.aligned(self.training), (*wanted_by(options), *extra)

        probabilities = [each and not options.family for each in self.training.binary]
        if options.robust:
            _check_outcomes(variables.targets, probabilities, spread)

        # A family's slopes are left to Newton's method, which starts from each target's constant.
        iterated = iterates(options, geometry)
        statistics = for_counts(statistics) if variables.family else statistics
        statistics = deferring(statistics) if iterated else statistics
        apart = [[at] for at in range(len(variables.targets))]

        fits = []
        for chosen in apart if iterated or self.robust else _target_sets(spread, self.training):
            whole = len(chosen) == len(variables.targets)
            scale = self.encoding.scale if whole else self.encoding.scale.of(chosen)
            layout = _layout(geometry, discrete, time, bool(options.by), bool(fold), scale)
            signature = _signature(options, statistics, geometry, layout, budget, iterated)
            encoder = Encoder(
                variables=variables,
                geometry=geometry,
                layout=signature.layout,
                encoding=self.encoding,
                seen_labels=self.training.labels,
                seen_groups=self.training.groups,
                discrete=discrete,
                targets=[variables.targets[index] for index in chosen],
                scale=scale,
                fold=fold,
                recency=time.recency,
                ageing=time.ageing,
                steps=steps,
                flat=signature.kernel == "uniform",
                keeps_unexposed=signature.adaptive,
                clusters=options.clusters if options.interval else None,
                factor=factor_column(options.target[chosen[0]]) if self.robust else None,
            )
            fit = Fit(
                options=options,
                statistics=statistics,
                signature=signature,
                encoder=encoder,
                spread=spread if whole else Spread(*(field[chosen] for field in spread)),
                probabilities=[probabilities[at] for at in chosen],
                log_factors=logs,
                error_budget=budget,
                finite_differences=differences,
                ranges=self.training.ranges,
                steps=self.training.steps,
                log_unit=log_unit,
            )
            fits.append(subtracting(fit) if fold == POSITION and not iterated else fit)
        return fits

    def _geometry(
        self, options: Regression, variables: Variables, bandwidths: dict[str, float]
    ) -> tuple[Geometry, int]:
        """Return the geometry, and `Fit.log_unit`."""
        kept = [f for f in variables.continuous if bandwidths[f.name] is not DROPPED]
        metric, log_unit = metric_for(options.metric, options.p), 0
        if has_pole(options.kernel) and options.degree and not metric.one_bandwidth:
            # A common factor cancels out, so take the one that suits the polynomial's error bounds.
            sample = values_of(kept, self.training.sample, self.encoding.origins)
            stretch = _stretch(kept, bandwidths, sample)
            bandwidths = {f.name: bandwidths[f.name] * stretch for f in kept}
            if not options.neighbors:
                log_unit = round(math.log2(value(str(options.kernel), stretch)))
        elif options.degree:
            bandwidths = self._without_vast(kept, bandwidths, metric, bool(options.neighbors))
        polynomial, regressors = bool(options.degree), variables.regressors
        return Geometry(kept, bandwidths, metric, polynomial, self.training, regressors), log_unit

    def _without_vast(
        self, features: list[Feature], bandwidths: dict[str, float], metric: Metric, relative: bool
    ) -> dict[str, float]:
        """Make a window infinite if it is so wide that powers of the rows' offsets underflow.

        It weighs all rows alike either way. Only the ratios of `relative` bandwidths matter.
        """
        ranges = {
            f.name: bandwidths[f.name] * f.raw_unit / (1 if metric.whitens else extent)
            for f in features
            if (extent := self.training.extent(f))
        }
        least = min(ranges.values(), default=0)
        if relative and _VAST**0.5 < least < math.inf:
            bandwidths = {f.name: bandwidths[f.name] / least for f in features}
            ranges = {name: each / least for name, each in ranges.items()}
        vast = {name: math.inf for name, each in ranges.items() if each > _VAST}
        return bandwidths | vast if least > _VAST or not metric.one_bandwidth else bandwidths

    def _time(self, options: Regression, variables: Variables, queries_from: Follows) -> "_Time":
        half_life, ranges, time = variables.half_life(options), self.training.ranges, _Time()
        assert half_life, "the half-life must be chosen first"
        if (recency := variables.recency) and half_life < math.inf:
            time.recency, time.decay = recency, -1 / recency.embedded_length(half_life)
            first, last = ranges[recency.name]
            least = last + 4 * math.ulp(last) * (abs(last) > 2**53)
            sloped = options.gradient and recency.name in variables.gradient_columns
            shallow = (first - last) * time.decay < _MOST_HALVINGS
            if shallow and not sloped and queries_from(recency, least):
                time.ageing = time.decay, last - self.encoding.origins.get(recency.name, 0)
                time.recency = None
        if clock := variables.clock:
            time.masks = not queries_from(clock, variables.seeing(ranges[clock.name][1]))
        return time


@dataclass
class _Time:
    """How `past_only` and `half_life` enter a fit. `Encoder` describes the last two."""

    masks: bool = False  # whether `past_only` may hide a row
    decay: float = 0.0  # log2 of the factor for each tick
    recency: Feature | None = None
    ageing: tuple[float, float] | None = None


def _slopes(
    options: Regression, variables: Variables, geometry: Geometry, recency: Feature | None
) -> tuple[dict[str, tuple[float, float]], bool]:
    """Return the steps of finite differences, and whether the gradient needs them."""
    flat = options.kernel == "uniform"
    steps = {} if flat else dict(geometry.steps)
    # Under `past_only` on the same column, a later query scales all its weights alike.
    if recency and recency.name in variables.gradient_columns and recency != variables.clock:
        step = 1e-6 * (variables.half_life(options) or math.inf) * recency.raw_unit
        steps[recency.name] = min(steps.get(recency.name, [math.inf])[0], step), recency.slope_unit
        return steps, options.gradient and not options.degree
    radial = isinstance(geometry.metric.on_axes(), Euclidean) and not options.neighbors
    known = flat or (radial and isinstance(options.kernel, str) and not options.regressors)
    return steps, options.gradient and not (options.degree or known)


def _target_sets(spread: Spread, training: TrainingStatistics) -> list[list[int]]:
    """Return the complete targets together, and each one with gaps alone."""
    if not training.skipped:
        return [list(range(len(spread.rows)))]
    rows, counts = training.rows, list(enumerate(spread.rows.sum(axis=1).tolist()))
    complete = [at for at, count in counts if count == rows]
    return [complete] * bool(complete) + [[at] for at, count in counts if count != rows]


def _layout(
    geometry: Geometry, discrete: list[Feature], time: _Time, by: bool, fold: bool, scale: Scale
) -> RowLayout:
    ordinals = sum(isinstance(feature, Ordinal) for feature in discrete)
    return RowLayout(
        axes=sum(geometry.chords),
        coordinates=len(geometry.widths),
        categories=len(discrete) - ordinals,
        ordinals=ordinals + bool(time.recency),
        decays=bool(time.recency),
        past_only=time.masks,
        grouped=by,
        folded=fold,
        targets=len(scale.floors),
        wild=any(scale.floors.tolist()),
    )


def _signature(
    options: Regression,
    statistics: tuple[Statistic, ...],
    geometry: Geometry,
    layout: RowLayout,
    error_budget: float,
    constant: bool,
) -> KernelSignature:
    signature = KernelSignature(
        layout=layout,
        kernel=Probed.at(options.kernel, 0) if callable(options.kernel) else options.kernel,
        metric=geometry.metric.on_axes(),
        chords=geometry.chords,
        directions=(*geometry.directions, *geometry.regressors.values()),
        regressors=() if constant else geometry.linear,
        degree=0 if constant else int(options.degree),
        adaptive=bool(options.neighbors),
        vast=geometry.vast,
        exp_degree=exp_degree(error_budget),
    )
    # Equal functions may be different objects, and the one that was given must be used.
    return (_summing if signature.boundable else _summing.__wrapped__)(signature, statistics)


@lru_cache(256)
def _summing(signature: KernelSignature, statistics: tuple[Statistic, ...]) -> KernelSignature:
    return signature.summing(term for each in statistics for term in each.terms(signature))


def _stretch(features: list[Feature], bandwidths: dict[str, float], sample: Values) -> float:
    """Return about how many bandwidths most rows span, as a power of 4."""
    span = 0.0
    for feature in features:
        for name in feature.columns:
            known = np.sort(sample[name][np.isfinite(sample[name])])
            if len(known):
                middle = float(known[-1 - len(known) // 8]) - float(known[len(known) // 8])
                span = max(span, middle / feature.raw_unit / bandwidths[feature.name])
    return 4.0 ** round(math.log(span, 4)) if 1e-100 < span < 1e100 else 1.0


def _error_budget(options: Regression, span: float, finite_differences: bool) -> float:
    """Half of `tol` goes to rows left out, and half to error in the weights of the rest."""
    if finite_differences and options.tol:
        return ROUNDING
    # Slopes magnify errors. Each query is certified, so this margin only spares repeats.
    margin = 1e-3 if options.degree or options.regressors else 1e-2 if options.gradient else 1.0
    return options.tol / (2 * span) * margin


def _check_outcomes(targets: Sequence[str], probabilities: list[bool], spread: Spread) -> None:
    for name, probability, deviation in zip(targets, probabilities, spread.deviation, strict=True):
        if probability and (deviation > 0).any():
            raise InputError(
                f"{name!r} holds only 0 and 1, so `robust` would reject the rarer outcome as an "
                "outlier. Remove robust, or set family = 'gaussian' if these are amounts."
            )
