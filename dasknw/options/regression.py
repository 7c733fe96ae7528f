"""The options that say what to estimate. A field's docstring is its help text."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator as Read
from pydantic import ValidationInfo, field_validator, model_validator

from dasknw.errors import suggestion
from dasknw.options import values
from dasknw.options.base import Options
from dasknw.options.values import Width

MAX_FEATURES = 1_000
MAX_TARGETS = 256
MAX_DEGREE = 2
MAX_REFITS = 100
MAX_REGRESSORS = 50
MAX_QUANTILES = 1_000

Name = Annotated[str | None, Read(values.optional(values.name))]
Names = Annotated[tuple[str, ...], Read(values.names)]


def _kernel(value: Any) -> Any:
    from dasknw.model.kernels import KERNELS

    return value if callable(value) else values.choice(value, KERNELS)


def _metric(value: Any) -> Any:
    from dasknw.model.metrics import METRICS

    return value if callable(value) else values.choice(value, METRICS)


def _route(value: Any) -> str:
    if value == "auto":  # spares importing Numba
        return value
    from dasknw.routes import ROUTES

    return values.choice(value, ("auto", *ROUTES))


def _optional_number(allowed: Callable[[float], bool], expected: str) -> Read:
    return Read(values.optional(lambda value: values.number(value, allowed, expected)))


@cache
def _warn_that_one_is_a_count() -> None:
    """Once is enough, though options are read many times. Stored jobs rely on this meaning."""
    logging.getLogger("dasknw").warning(
        "`neighbors = 1.0` means one row, and not a span of 1. For all rows, give their number."
    )


def _neighbors(value: Any) -> float | str:
    if str(value).lower() == "auto":
        return "auto"
    expected = "a whole number from 1 up, a fraction between 0 and 1, or 'auto'"
    k = values.number(value, lambda k: k > 0 and (k < 1 or k.is_integer()), expected)
    if k == 1 and "." in str(value):
        _warn_that_one_is_a_count()
    return k if k < 1 else int(k)


def _half_life(value: Any) -> dict[str, Width]:
    table = values.table(value, '{time = "30d"}')
    if len(table) > 1:
        raise ValueError("Name one column.")
    expected = "a positive number, a time such as '30d', or 'auto'"
    return {name: values.width(life, lambda h: h > 0, expected) for name, life in table.items()}


def _gap(value: Any) -> Width:
    expected = "a number that is not negative, or a time such as '1d'"
    return values.width(value, lambda gap: 0 <= gap < math.inf, expected)


def _degree(value: Any) -> int | str:
    if str(value).lower() == "auto":
        return "auto"
    expected = f"a whole number from 0 to {MAX_DEGREE}, or 'auto'"
    return int(values.number(value, lambda degree: degree in range(MAX_DEGREE + 1), expected))


def _quantiles(value: Any) -> tuple[float, ...]:
    if len(levels := values.listed(value)) > MAX_QUANTILES:
        raise ValueError(f"It lists {len(levels):,} levels. The limit is {MAX_QUANTILES:,}.")
    expected = "levels between 0 and 1, such as [0.05, 0.5, 0.95]"
    # Rounding names 0.1 + 0.2 as 0.3, and moves no level by more than a tie may.
    found = (values.number(level, lambda p: 0 < round(p, 14) < 1, expected) for level in levels)
    return tuple(sorted({round(level, 14) for level in found}))


def _tolerance(value: Any) -> float:
    return values.number(value, lambda tol: 0 <= tol <= 0.1, "a number from 0 to 0.1")


def _prefix(value: Any) -> str | None:
    if not isinstance(value, str):
        raise ValueError("Give text, such as 'nw_'.")
    return value or None


def _periods(value: Any) -> dict[str, Width]:
    table = values.table(value, "{hour = 24}")
    return {name: values.period(period) for name, period in table.items()}


def _as_features(names: Iterable[str], info: ValidationInfo, *also: str) -> tuple[str, ...]:
    """Spell names as `features` does, since a column's case does not matter."""
    if not info.data.get("features"):  # absent or faulty, which is reported on its own
        return tuple(names)
    known = (*info.data["features"], *also)
    spellings = {name.lower(): name for name in known} | {name: name for name in known}
    found = []
    for name in names:
        if name not in spellings and name.lower() not in spellings:
            remedy = f"{suggestion(name, known)} Or add it to `features`."
            raise ValueError(f"{name!r} is not among the features. {remedy}")
        found.append(spellings.get(name) or spellings[name.lower()])
    return values.distinct(tuple(found))


class Regression(Options):
    """What to estimate."""

    target: Annotated[tuple[str, ...], Read(lambda v: values.names(v, MAX_TARGETS))] = ()
    """The column to predict, or several, which share one pass. Text or a categorical column is
    classified."""

    features: Annotated[tuple[str, ...], Read(lambda v: values.names(v, MAX_FEATURES))] = ()
    """The columns to predict from. Numbers and times are continuous; text and booleans are
    categorical."""

    regressors: Annotated[tuple[str, ...], Read(lambda v: values.names(v, MAX_REGRESSORS))] = ()
    """Columns that enter each local fit linearly, and not the distance, as in geographically
    weighted regression. Their local coefficients are added to the result."""

    weight: Name = None
    """A column of sample weights, not negative."""

    by: Names = ()
    """Columns whose groups each get a regression of their own."""

    bandwidth: Width | dict[str, Width] = "auto"
    """The window's width in each feature's own unit: one number, a table by feature, or "auto".
    Times take a unit ("36h", "7d"), as does geo ("5km"); "drop" ignores a feature, and inf
    keeps only its slope. Features that a table leaves out are tuned."""

    kernel: Annotated[str | Callable[..., Any], Read(_kernel)] = "gaussian"
    """How weight falls with distance: gaussian, exponential, epanechnikov, biweight, tricube,
    triangular, uniform, inverse or inverse_square."""

    metric: Annotated[str | Callable[..., Any], Read(_metric)] = "euclidean"
    """The distance: euclidean, manhattan, chebyshev, minkowski, cosine or mahalanobis."""

    p: Annotated[
        float | None,
        _optional_number(lambda p: 1 <= p < math.inf, "a finite number of at least 1"),
    ] = None
    """The power of the minkowski metric, at least 1."""

    degree: Annotated[int | Literal["auto"], Read(_degree)] = 0
    """The local polynomial's degree: 0 (Nadaraya-Watson), 1, 2 or "auto"."""

    neighbors: Annotated[
        int | float | Literal["auto"] | None, Read(values.optional(_neighbors))
    ] = None
    """Stretch each query's window to its k-th nearest row: a whole number, a fraction of the rows
    (or of the group's), or "auto"."""

    categorical: Names = ()
    """Features that are labels. Their bandwidth is the weight of a mismatch, from 0 to 1. A target
    that is listed here is classified."""

    ordinal: Annotated[dict[str, tuple[str, ...]], Read(values.levels)] = {}
    """Features that are ordered levels: a list of integer columns, or a table that gives each
    text column's levels in order. A gap of g levels weighs the bandwidth to the power g."""

    periodic: Annotated[dict[str, Width], Read(_periods)] = {}
    """A table of the features that wrap around, and their periods."""

    geo: Names = ()
    """The two features that are latitude and longitude, in degrees, or in a job on files one
    column of GeoParquet points. Their bandwidth has the key geo."""

    past_only: Name = None
    """A time column: a query sees only the training rows strictly earlier than itself."""

    gap: Annotated[Width | None, Read(values.optional(_gap))] = None
    """With past_only: a query sees only the rows more than this much earlier, such as "1d"."""

    half_life: Annotated[dict[str, Width], Read(_half_life)] = {}
    """A table of one time or number column and the distance along it over which a row's weight
    halves, such as "30d", or "auto". The column need not be a feature."""

    family: Annotated[
        Literal["gaussian", "binomial", "poisson"] | None,
        Read(values.optional(lambda v: values.choice(v, ["gaussian", "binomial", "poisson"]))),
    ] = None
    """For counts of events: "binomial" predicts a probability, and "poisson" a rate. By default a
    target that holds only 0 and 1 stays in that range; "gaussian" treats it as any other number."""

    exposure: Name = None
    """With binomial or poisson: the column of trials, or of time at risk. The default is 1."""

    robust: Annotated[int, Read(lambda v: values.integer(v, 0, MAX_REFITS))] = 0
    """How many times to fit again with less weight on rows of large residuals, as in LOWESS.
    Three is usual."""

    interval: Annotated[
        float | None,
        _optional_number(lambda level: 0 < level < 1, "a level between 0 and 1, such as 0.95"),
    ] = None
    """A confidence level such as 0.95, which adds the uncertainty columns."""

    clustered_by: Annotated[
        str | None, Read(values.optional(lambda v: v if v == "" else values.name(v)))
    ] = None
    """A column within whose values errors are correlated, which interval then allows for. The
    default is the column of validation = "group:<column>", and "" means none."""

    quantiles: Annotated[tuple[float, ...], Read(_quantiles)] = ()
    """Levels such as 0.05 and 0.95. Each adds a column with that quantile of the outcome."""

    gradient: bool = False
    """Add the slope along each continuous feature."""

    prefix: Annotated[str | None, Read(values.optional(_prefix))] = None
    """Text to put before each result column's name, such as "nw_"."""

    tol: Annotated[float, Read(_tolerance)] = 1e-8
    """The greatest error of a prediction, in standard deviations of the target, from 0 to 0.1."""

    validation: Annotated[str | None, Read(values.optional(values.validation))] = None
    """How "auto" judges a bandwidth: loo, aicc, forward or group:<column>. The default is forward
    for data in time, and otherwise leave-one-out."""

    route: Annotated[str, Read(_route)] = "auto"
    """Force a way to compute: direct, pruned, products, moments, cells, sorted or multipole. All
    keep to tol, and "auto" takes the fastest."""

    @property
    def validation_group(self) -> str | None:
        """The column that `validation = "group:<column>"` names."""
        return (self.validation or "").partition(":")[2] or None

    @property
    def clusters(self) -> str | None:
        """The column that standard errors are clustered by."""
        return self.validation_group if self.clustered_by is None else self.clustered_by or None

    @property
    def query_columns(self) -> tuple[str, ...]:
        """The columns that queries must have, each once."""
        names = (*self.features, *self.regressors, *self.by, self.past_only, *self.half_life)
        return tuple(dict.fromkeys(filter(None, names)))

    @property
    def train_columns(self) -> tuple[str, ...]:
        """The columns that training rows must have, each once."""
        names = (*self.query_columns, *self.target, self.weight, self.exposure)
        names += (self.validation_group, self.clusters)
        return tuple(dict.fromkeys(filter(None, names)))

    @field_validator("bandwidth", mode="before")
    @classmethod
    def _read_bandwidth(cls, value: Any, info: ValidationInfo) -> Width | dict[str, Width]:
        expected = "a positive number, a width with a unit such as '36h', or 'auto'"
        if hasattr(value, "keys") and any(isinstance(key, str) for key in value.keys()):  # noqa: SIM118
            value = dict(value)  # a pandas Series goes by its labels
        if values.is_list(value):
            widths, features = list(value), info.data.get("features", ())
            if len(widths) != len(features):
                raise ValueError(f"A list needs one width for each of {len(features)} features.")
            value = dict(zip(features, widths, strict=True))
        if not isinstance(value, Mapping):
            return values.width(value, lambda width: width > 0, expected)
        # Zero suits a category's factor, and only the data can say which features have one.
        return {
            name: values.width(width, lambda width: width >= 0, f"{name!r} {expected}")
            for name, width in zip(
                _as_features(values.names(value.keys()), info, "geo"), value.values(), strict=True
            )
        }

    @field_validator("categorical", "ordinal", "periodic", "geo")
    @classmethod
    def _name_features(cls, value: Any, info: ValidationInfo) -> Any:
        also = info.data.get("target", ()) if info.field_name == "categorical" else ()
        names = _as_features(value, info, *also)
        if info.field_name == "geo" and len(names) not in (0, 2):
            raise ValueError("Name two features: the latitude, then the longitude.")
        return dict(zip(names, value.values(), strict=True)) if isinstance(value, dict) else names

    @field_validator("half_life")
    @classmethod
    def _name_as_elsewhere(cls, value: dict[str, Width], info: ValidationInfo) -> dict[str, Width]:
        known = [*info.data.get("features", ()), *filter(None, [info.data.get("past_only")])]
        spellings = {name.lower(): name for name in known}
        return {n if n in known else spellings.get(n.lower(), n): h for n, h in value.items()}

    @model_validator(mode="after")
    def _check_robust(self) -> Self:
        if self.robust and self.past_only:
            raise ValueError(
                "`robust` judges each row by a fit to all the rows, so later ones would change "
                "the results that `past_only` hides them from. Choose one."
            )
        if self.robust and self.family in ("binomial", "poisson"):
            raise ValueError(
                f"`robust` needs residuals of one scale, and counts under family = {self.family!r} "
                "have none. Choose one."
            )
        if self.robust and self.kernel in ("inverse", "inverse_square"):
            raise ValueError(
                f"`robust` needs residuals, and kernel = {self.kernel!r} returns each training row "
                "as it is. Choose another kernel."
            )
        return self

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.metric == "minkowski" and self.p is None:
            raise ValueError("metric = 'minkowski' needs its power. Add p, such as p = 3.")
        if self.metric != "minkowski" and self.p is not None:
            raise ValueError(f"p = {self.p:g} needs metric = 'minkowski'. Set that, or remove p.")
        if self.gap is not None and not self.past_only:
            raise ValueError("`gap` needs `past_only`. Name the time column there, or remove gap.")
        if self.exposure and self.family not in ("binomial", "poisson"):
            raise ValueError("`exposure` needs family = 'binomial' or 'poisson'. Set one of them.")
        counts = self.family in ("binomial", "poisson")
        if self.quantiles and counts and (self.degree or self.regressors or self.exposure):
            raise ValueError(
                f"`quantiles` with family = {self.family!r} need degree = 0, and no `regressors` "
                "or `exposure`: counts are not a fitted rate plus a residual. Remove one of these."
            )
        if self.clustered_by in self.by:
            raise ValueError(
                f"{self.clustered_by!r} is in both `clustered_by` and `by`. Each group would be a "
                "single cluster, which says nothing about its own error. Choose one."
            )
        if self.exposure in self.target:
            raise ValueError(f"{self.exposure!r} is both a target and the `exposure`. Choose one.")
        for name in self.half_life:
            if name in self.by:
                raise ValueError(
                    f"{name!r} is in both `half_life` and `by`. It is constant within a group, so "
                    "no weight would decay. Choose one."
                )
        roles: dict[str, str] = {}
        for role in ("categorical", "ordinal", "periodic", "geo"):
            for name in getattr(self, role):
                if roles.setdefault(name, role) != role:
                    raise ValueError(f"{name!r} is in both {roles[name]} and {role}. Choose one.")
        return self
