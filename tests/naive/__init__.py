"""The estimate as it is defined, one query at a time. It shares no code with dasknw."""

import itertools
import re
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import linalg

from naive import bands, lowess
from naive import quantiles as ranks

EARTH_KM = 6371.0088
EPS = np.finfo(float).eps
STEP = 1e-6  # of central differences, in bandwidths
SINGULAR = (1e-11, 1e-5)  # shares of a term that must be its own, tried in turn
NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9}
UNITS = {"ns": 1e-9, "ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86400, "km": 1, "m": 1e-3}

COMPACT = {  # K and dK/du on u <= 1
    "epanechnikov": (lambda u: 1 - u**2, lambda u: -2 * u),
    "biweight": (lambda u: (1 - u**2) ** 2, lambda u: -4 * u * (1 - u**2)),
    "tricube": (lambda u: (1 - u**3) ** 3, lambda u: -9 * u**2 * (1 - u**3) ** 2),
    "triangular": (lambda u: 1 - u, lambda u: -np.ones_like(u)),
    "uniform": (np.ones_like, np.zeros_like),
}
UNBOUNDED = {  # log K and its derivative
    "gaussian": (lambda u: -(u**2) / 2, lambda u: -u),
    "exponential": (lambda u: -u, lambda u: -np.ones_like(u)),
}
INVERSE = {"inverse": 1, "inverse_square": 2}  # powers of 1 / u


def score(train, query, *, target, fall_back=True, **options):
    """Return the result columns for the rows of the DataFrame `query`.

    Without `fall_back` the degree asked for is used however shaky the fit is, and two columns
    say how close the calls are: `condition`, by which the normal equations magnify rounding,
    and `surplus`, the logarithm of `kernel_mass` over the mass that counts as extrapolated.
    """
    targets = [target] if isinstance(target, str) else list(target)
    frames = [Regression(train, name, **options).score(query, fall_back) for name in targets]
    if len(targets) == 1:
        return frames[0]
    named = [frame.add_suffix(f"_{name}") for frame, name in zip(frames, targets, strict=True)]
    return pd.concat(named, axis=1)


def spread(train, query, *, target, **options):
    """Return, for each query, the unit of the accuracy promise: its group's deviation of y."""
    regression = Regression(train, target, **options)
    deviations = []
    for row in regression.rows_of(query):
        group = regression.group(row)
        y, w = regression.y[group], regression.w[group]
        centred = y - np.average(y, weights=w) if w.any() else y
        deviations.append(np.sqrt(np.average(centred**2, weights=w)) if w.any() else np.nan)
    return np.array(deviations)


def amount(width):
    """Read 2.5, "inf", "36h" (in seconds) or "5km" (in kilometres)."""
    if isinstance(width, str) and (match := re.fullmatch(r"([\d.]+) *([a-z]+)", width)):
        return float(match[1]) * UNITS[match[2]]
    return float(width)


def is_missing(column):
    missing = column.isna().to_numpy()
    if pd.api.types.is_float_dtype(column):
        return missing | np.isinf(column.to_numpy(float, na_value=np.nan))
    return missing


def exact_values(column):
    """Return labels or numbers. Integers stay integers, and times become nanoseconds."""
    array = pa.array(column)
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("s"))
    if pa.types.is_timestamp(array.type) or pa.types.is_duration(array.type):
        return array.cast(pa.int64()).fill_null(0).to_numpy() * NANOSECONDS[array.type.unit]
    if pa.types.is_integer(array.type):
        return array.cast(pa.int64()).fill_null(0).to_numpy()
    if pa.types.is_floating(array.type):
        return column.to_numpy(float, na_value=np.nan)
    return np.array(array.to_pylist(), dtype=object)


def log_kernel(kernel, u):
    if callable(kernel):
        values = np.array([kernel(float(distance)) for distance in u], dtype=float)
    elif kernel in UNBOUNDED:
        return UNBOUNDED[kernel][0](u)
    elif kernel in INVERSE:
        with np.errstate(divide="ignore"):
            return -INVERSE[kernel] * np.log(u)
    else:
        values = np.where(u <= 1, COMPACT[kernel][0](np.minimum(u, 1)), 0)
    with np.errstate(divide="ignore"):
        return np.log(values)


def log_kernel_slope(kernel, u):
    """Return d log K / du, for distances at which K is positive."""
    if callable(kernel):
        return (log_kernel(kernel, u + STEP) - log_kernel(kernel, abs(u - STEP))) / (2 * STEP)
    if kernel in UNBOUNDED:
        return UNBOUNDED[kernel][1](u)
    if kernel in INVERSE:
        return -INVERSE[kernel] / np.where(u > 0, u, np.inf)
    value, slope = COMPACT[kernel]
    return slope(u) / value(u)


@dataclass
class Fit:
    """A weighted least-squares polynomial, seen from the query."""

    whole: bool  # no term was dropped
    value: float
    slopes: np.ndarray
    residuals: np.ndarray
    shares: np.ndarray  # the l of `value = sum l y`
    coefficient_shares: np.ndarray  # likewise for each term's coefficient; NaN if it is dropped
    terms: np.ndarray  # (rows, terms)
    powers: list  # the degree of each term
    leverages: np.ndarray
    condition: float


def independent(columns, singular):
    """Keep each column of which more than this share of the squared length is its own."""
    kept = []
    for index, column in enumerate(columns.T):
        if len(kept) < len(column) and column.any():
            scaled = columns[:, [*kept, index]] / abs(columns[:, [*kept, index]]).max(axis=0)
            own = np.linalg.qr(scaled, mode="r")[-1, -1] ** 2
            kept += [index] * int(own > singular * (scaled[:, -1] ** 2).sum())
    return kept


def least_squares(tangents, y, weights, degree, singular=None):
    """Fit by QR, about the heaviest row, which comes first. Return None if it is singular.

    With `singular`, terms that follow from earlier ones are dropped first.
    """
    basis = [
        list(axes)
        for power in range(degree + 1)
        for axes in itertools.combinations_with_replacement(range(tangents.shape[1]), power)
    ]
    terms = [tangents[:, axes].prod(axis=1) for axes in basis]
    design, roots = np.column_stack(terms), np.sqrt(weights)
    kept = independent(design * roots[:, None], singular) if singular else list(range(len(terms)))
    design = design[:, kept]
    origin = np.r_[0, design[0, 1:]]
    weighted = (design - origin) * roots[:, None]
    norms = np.linalg.norm(weighted, axis=0)
    if len(y) < len(kept) or not norms.all():
        return None
    q, r = np.linalg.qr(weighted / norms)
    if np.linalg.cond(r) > 1e13:
        return None
    solver = linalg.solve_triangular(r, q.T) * roots / norms[:, None]
    coefficients = solver @ (y - y[0])
    at_query = np.r_[1, -origin[1:]]
    plain = design * roots[:, None]
    named, shares = np.full(len(terms), np.nan), np.full((len(terms), len(y)), np.nan)
    named[kept], shares[kept] = coefficients, solver
    return Fit(
        whole=len(kept) == len(terms),
        value=y[0] + at_query @ coefficients,
        slopes=named[1 : 1 + tangents.shape[1]],
        residuals=y - y[0] - (design - origin) @ coefficients,
        shares=at_query @ solver,
        coefficient_shares=shares,
        terms=np.column_stack(terms),
        powers=list(map(len, basis)),
        leverages=(q**2).sum(axis=1),
        condition=min(np.linalg.cond(plain / np.linalg.norm(plain, axis=0)), 1e150) ** 2,
    )


@dataclass
class Regression:
    """The regression of one target. A row of queries is a dict of exact values."""

    train: pd.DataFrame
    target: str
    features: list
    bandwidth: object
    weight: str | None = None
    by: list = field(default_factory=list)
    kernel: object = "gaussian"
    metric: object = "euclidean"
    p: float | None = None
    degree: int = 0
    neighbors: float | None = None
    categorical: list = field(default_factory=list)
    ordinal: list | dict = field(default_factory=list)
    periodic: dict = field(default_factory=dict)
    geo: list = field(default_factory=list)
    past_only: str | None = None
    gap: object = 0
    half_life: dict = field(default_factory=dict)
    interval: float | None = None
    clustered_by: str | None = None
    quantiles: tuple = ()
    gradient: bool = False
    tol: float = 1e-8
    family: str | None = None
    robust: int = 0
    singular: float | None = None  # see `least_squares`

    def __post_init__(self):
        declared = self.features
        self.sloped = [name for name in declared if not self.is_discrete(name)]
        self.features = [name for name in declared if not self.is_ignored(name)]
        self.ordinal = {
            name: self.ordinal[name] if isinstance(self.ordinal, dict) else ()
            for name in self.features
            if name in self.ordinal
        }
        self.periodic = {n: period for n, period in self.periodic.items() if n in self.features}
        self.geo = [name for name in self.geo if name in self.features]
        self.keys = [*self.features, *self.by, *filter(None, [self.past_only]), *self.half_life]
        used = [*self.keys, self.target, *filter(None, [self.weight])]
        types = {name: pa.array(self.train[name]).type for name in self.keys}
        temporal = (name for name in self.keys if pa.types.is_temporal(types[name]))
        self.times = {n: "date" if pa.types.is_date(types[n]) else "time" for n in temporal}
        self.labels = [n for n in self.features if self.is_discrete(n) and n not in self.ordinal]
        self.axes = [name for name in self.features if name not in [*self.labels, *self.ordinal]]
        # Times are measured in seconds; a date's gradient is reported by the day.
        self.ticks = np.array([1e9 if pa.types.is_temporal(types[a]) else 1 for a in self.axes])
        self.units = np.array([86400 if pa.types.is_date(types[a]) else 1 for a in self.axes])

        rows = self.train[self.complete(self.train, used)]
        self.x = {name: exact_values(rows[name]) for name in self.keys}
        self.y = rows[self.target].to_numpy(float)
        self.w = rows[self.weight].to_numpy(float) if self.weight else np.ones(len(rows))
        if self.metric == "mahalanobis":
            covariance = np.atleast_2d(np.cov([self.x[name] for name in self.axes]))
            self.whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
        self.clusters = self.clustered_by and pd.factorize(rows[self.clustered_by])[0] + 1
        self.factors = np.ones(len(rows))
        for _ in range(self.robust):
            self.factors = lowess.factors(self, rows)

    def is_discrete(self, name):
        listed = name in self.categorical or name in self.ordinal
        return listed or exact_values(self.train[name]).dtype == object

    def is_ignored(self, name):
        if self.given_width(name) == "drop":
            return True
        if self.is_discrete(name):
            return self.width(name) >= 1
        return self.width(name) == np.inf and not self.degree

    def complete(self, frame, names):
        gaps = [np.zeros(len(frame), bool), *(is_missing(frame[name]) for name in names)]
        complete = ~np.any(gaps, axis=0)
        if self.metric == "cosine":
            complete &= (frame[self.axes] != 0).any(axis=1).to_numpy()
        return complete

    def rows_of(self, query):
        columns = {name: exact_values(query[name]) for name in self.keys}
        return [{name: columns[name][i] for name in self.keys} for i in range(len(query))]

    def given_width(self, name):
        if isinstance(self.bandwidth, dict):
            return self.bandwidth["geo" if name in self.geo else name]
        return self.bandwidth

    def width(self, name):
        return amount(self.given_width(name))

    def score(self, query, fall_back):
        rows = zip(self.rows_of(query), self.complete(query, self.keys), strict=True)
        results = [
            self.estimate(row, fall_back) if complete else {"status": "missing_feature"}
            for row, complete in rows
        ]
        names = ["prediction", "status", "kernel_mass"]
        names += bands.COLUMNS if self.interval else []
        names += ranks.names(self.quantiles)
        names += [f"gradient_{name}" for name in self.sloped] if self.gradient else []
        if self.gradient and self.interval and self.degree:
            names += [f"gradient_error_{name}" for name in self.sloped]
        names += [] if fall_back else ["condition", "surplus"]
        return pd.DataFrame(results, columns=names)

    def estimate(self, row, fall_back):
        group = self.group(row)
        unseen = not group.any() or any(not (self.x[n] == row[n]).any() for n in self.labels)
        prior = self.log_prior(row, group)
        rows = np.flatnonzero(prior > -np.inf)
        u, flat = self.window(self.distances(row, rows), group)
        log_k = np.where(u <= 1, 0, -np.inf) if flat else log_kernel(self.kernel, u)
        inverse = self.kernel in INVERSE
        if hit := inverse and (u == 0).any():
            log_k = np.where(u == 0, 0, -np.inf)
        elif inverse and self.neighbors:
            log_k[u > 1] = -np.inf
        with np.errstate(divide="ignore"):
            logs = prior[rows] + log_k + np.log(self.factors[rows])
        if not (logs > -np.inf).any():
            return {"status": "unseen_category" if unseen else "no_support", "kernel_mass": 0.0}

        weights = np.exp(logs - logs.max())
        order = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
        weights, y = weights[order], self.y[rows[order]]
        axes = self.whitening if self.metric == "mahalanobis" else None
        tangents = self.tangents(row, rows[order])
        tangents = tangents if axes is None else tangents @ axes
        for degree, singular in itertools.product(range(self.degree, -1, -1), SINGULAR):
            singular = singular if fall_back else self.singular
            fit = least_squares(tangents, y, weights, degree, singular)
            if not fall_back or (fit and fit.condition * EPS <= max(self.tol, 1e-8)):
                break

        log_mass = np.inf if hit else logs.max() + np.log(weights.sum())
        least_mass = np.log(self.w[group].mean()) + log_kernel(self.kernel, np.array([3.0]))[0]
        least_mass = -np.inf if inverse else least_mass
        statuses = {
            "unseen_category": unseen,
            "reduced_degree": degree < self.degree or (fit and not fit.whole),
            "extrapolated": log_mass < least_mass,
            "ok": True,
        }
        result = {"status": next(filter(statuses.get, statuses)), "kernel_mass": np.exp(log_mass)}
        result["surplus"] = log_mass - least_mass
        if fit is None:
            return result | {"condition": np.inf}
        if probability := not self.family and np.isin(self.y, [0, 1]).all():
            fit.value = np.clip(fit.value, 0, 1)
        result |= {"prediction": fit.value, "condition": fit.condition}
        outcomes = fit.value + fit.residuals if degree else y
        result |= ranks.columns(outcomes, weights, self.quantiles) if self.quantiles else {}
        if self.interval:
            window = self.band_window(fit, weights, tangents)
            window.clusters = self.clusters[rows[order]] if self.clustered_by else None
            result |= window.columns(self.interval, probability)
            if result["status"] == "ok" and "lower" not in result:
                result["status"] = "few_rows"
        if self.interval and self.gradient and degree:
            shares = fit.coefficient_shares[1 : 1 + len(self.axes)]
            shares = (shares if axes is None else axes @ shares) * self.units[:, None]
            result |= {f"gradient_error_{name}": window.error(0 * weights) for name in self.sloped}
            for name, each in zip(self.axes, shares, strict=True):
                result[f"gradient_error_{name}"] = window.error(each)
        if self.gradient and (degree or not self.degree):
            slopes = fit.slopes if axes is None or not degree else axes @ fit.slopes
            result |= {f"gradient_{name}": 0.0 for name in self.sloped}
            if not degree:
                pull = 0 if flat else log_kernel_slope(self.kernel, u[order])
                pull = pull * weights * fit.residuals / weights.sum()
                slopes = self.distance_slopes(row, rows)[:, order] @ pull
            for name, slope in zip(self.axes, slopes * self.units, strict=True):
                result[f"gradient_{name}"] = slope
            for name in () if degree else self.half_life.keys() & set(self.sloped):
                pull = weights * fit.residuals / weights.sum()
                result[f"gradient_{name}"] += self.decay_slopes(row, rows[order], name) @ pull
        return result

    def band_window(self, fit, weights, tangents):
        finite = np.array([self.width(name) < np.inf for name in self.axes], bool)
        swept = self.metric == "manhattan" and finite.sum() > 1
        unsuited = swept or self.metric == "cosine" or self.kernel in INVERSE or self.degree == 2
        curved = (
            tangents[:, finite]
            if 0 < finite.sum() <= 2 + 2 * self.degree and not unsuited
            else None
        )
        decays = any(amount(each) < np.inf for each in self.half_life.values())
        labelled = bool(self.labels or self.ordinal or decays)
        return bands.Window(fit, weights, curved, finite.sum(), labelled, bool(self.weight))

    def group(self, row):
        same = [self.x[name] == row[name] for name in self.by]
        return np.all([np.ones(len(self.y), bool), *same], axis=0)

    def log_prior(self, row, group):
        """Return the logarithm of each row's weight, the kernel aside."""
        allowed = group
        if name := self.past_only:
            allowed = group & (row[name] - self.x[name] > self.length(name, self.gap))
        gaps = {name: self.x[name] != row[name] for name in self.labels}
        for name in self.ordinal:
            if levels := list(self.ordinal[name]):
                ranks = np.array([levels.index(label) for label in self.x[name]])
                gaps[name] = abs(ranks - levels.index(row[name]))
            else:
                gaps[name] = abs(self.x[name] - row[name])
        with np.errstate(divide="ignore"):
            logs = np.log(self.w * allowed)
            for name, gap in gaps.items():
                logs[gap > 0] += gap[gap > 0] * np.log(self.width(name))
        for name, half_life in self.half_life.items():
            logs -= np.log(2) * abs(self.x[name] - row[name]) / self.length(name, half_life)
        return logs

    def length(self, name, width):
        """Return a length along a column, in the unit of its exact values."""
        return round(amount(width) * 1e9) if name in self.times else amount(width)

    def decay_slopes(self, row, rows, name):
        """Return the derivative of each row's log weight along the column of the half-life."""
        unit = {"date": 86400e9, "time": 1e9}.get(self.times.get(name), 1)
        rate = np.log(2) * unit / self.length(name, self.half_life[name])
        return rate * np.sign(self.x[name][rows] - row[name])

    def differences(self, row, rows):
        """Return x - q, taken before any rounding or scaling."""
        columns = [self.x[name][rows] - row[name] for name in self.axes]
        return np.reshape(columns, (len(self.axes), len(rows))).T / self.ticks

    def distances(self, row, rows, move=0.0):
        """Return u from the query, moved by `move`, to these rows."""
        differences = self.differences(row, rows) - move
        if self.metric == "mahalanobis":
            return np.linalg.norm(differences @ self.whitening, axis=1) / self.width(self.axes[0])
        point = np.array([row[name] for name in self.axes], dtype=float) + move
        if self.metric == "cosine" or callable(self.metric):
            points = np.column_stack([self.x[name][rows] for name in self.axes]).astype(float)
            if callable(self.metric):
                raw = np.array([self.metric(point, other) for other in points], dtype=float)
            else:  # 1 - cos, free of cancellation
                points /= np.linalg.norm(points, axis=1, keepdims=True)
                raw = ((points - point / np.linalg.norm(point)) ** 2).sum(axis=1) / 2
            return raw / self.width(self.axes[0])

        gaps = dict(zip(self.axes, differences.T, strict=True))
        for name in self.periodic:
            period = amount(self.periodic[name])
            gaps[name] = period / np.pi * np.sin(np.pi * np.fmod(gaps[name], period) / period)
        if self.geo:
            lat, lon = self.geo
            north, east = np.radians(gaps[lat]), np.radians(gaps.pop(lon))
            here = np.radians(point[self.axes.index(lat)])
            squeeze = np.cos(here) * np.cos(here + north)  # below 0 for a step over a pole
            latitudes = point[self.axes.index(lat)], np.asarray(self.x[lat])[rows]
            squeeze *= (abs(latitudes[0]) != 90) & (abs(latitudes[1]) != 90)  # a pole is one point
            haversine = np.sin(north / 2) ** 2 + squeeze * np.sin(east / 2) ** 2
            gaps[lat] = 2 * EARTH_KM * np.sqrt(abs(haversine))
        scaled = [np.zeros(len(rows)), *(gap / self.width(name) for name, gap in gaps.items())]
        orders = {"euclidean": 2, "manhattan": 1, "chebyshev": np.inf, "minkowski": self.p}
        return np.linalg.norm(scaled, orders[self.metric], axis=0)

    def window(self, u, group):
        """Adapt u to the neighbours. Also say whether rows within the radius all get K = 1."""
        flat, k = False, self.neighbors
        if k and len(u):
            k = k if k >= 1 else max(int(Fraction(str(k)) * int(group.sum())), 1)
            radius = np.sort(u)[min(k, len(u)) - 1]
            u, flat = (u / radius, False) if radius else (np.where(u, np.inf, 0), True)
        u = np.where(abs(u - 1) <= 4 * EPS, 1, u)  # rounding must not move a row off the edge
        if self.neighbors and len(u) and not flat:
            flat = (log_kernel(self.kernel, u) == -np.inf).all()
        return u, flat

    def distance_slopes(self, row, rows):
        """Return du/dq for each continuous feature. A neighbours' radius moves with the query."""
        slopes = np.zeros((len(self.axes), len(rows)))
        for axis, name in enumerate(self.axes):
            step = STEP * self.width(name) / (np.radians(EARTH_KM) if name in self.geo else 1)
            if step < np.inf:
                move = step * np.eye(len(self.axes))[axis]
                ahead, behind = (
                    self.window(self.distances(row, rows, m), self.group(row))[0]
                    for m in (move, -move)
                )
                with np.errstate(invalid="ignore"):
                    slopes[axis] = np.nan_to_num(ahead - behind, posinf=0, neginf=0) / (2 * step)
        return slopes

    def tangents(self, row, rows):
        """Return the polynomial's coordinates: flat at the query, in the features' own units."""
        tangents = self.differences(row, rows)
        for name in self.periodic:
            axis, period = self.axes.index(name), amount(self.periodic[name])
            turns = np.fmod(tangents[:, axis], period) / period
            tangents[:, axis] = period / (2 * np.pi) * np.sin(2 * np.pi * turns)
        if self.geo:
            axes = [self.axes.index(name) for name in self.geo]
            north, east = np.radians(tangents[:, axes].T)
            here = np.radians(row[self.geo[0]])
            across = np.cos(here + north)
            north = np.sin(north) + 2 * np.sin(here) * across * np.sin(east / 2) ** 2
            tangents[:, axes] = np.degrees([north, across * np.sin(east) / np.cos(here)]).T
        return tangents
