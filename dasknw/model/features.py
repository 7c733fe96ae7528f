"""Each kind of feature: which columns it claims, and how it is read, embedded and differentiated.

A feature's raw values are floats in the column's own unit, such as ticks or degrees. Its
bandwidth is in a base unit: seconds for times, and kilometres on the globe.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from dasknw.errors import InputError
from dasknw.model import columns as convert
from dasknw.model.columns import TIMES, Columns, note, require, sort_of
from dasknw.model.units import EARTH_RADIUS_KM, KILOMETRES, SECONDS, parse
from dasknw.options import Regression, Width

Values = dict[str, np.ndarray]  # floats by column, with NaN or infinity for a gap
Ranges = Mapping[str, tuple[float, float]]
_DEGREE = math.pi / 180
# A pole is a ring, in km, that keeps each row's longitude. Its square is 0, so rows there coincide.
_POLE_RING = 1e-165
_ENLARGED = 2.0**330  # what that ring is multiplied by where its square is needed
_EAST = re.compile(r"longitud|(?<![a-z])(lon|long|lng)(?![a-z])|^(x|easting)$")
_NORTH = re.compile(r"latitud|(?<![a-z])lat(?![a-z])|^(y|northing)$")


class _Dropped(float):
    """An infinite bandwidth that takes its feature out of the polynomial too."""


DROPPED = _Dropped("inf")


@dataclass(frozen=True)
class Feature:
    """One column, or several with one bandwidth. The defaults are those of a number on a line.

    Its `repr` keys the cache, so its fields must say all about it.
    """

    name: str
    columns: tuple[str, ...]

    kind = "number"  # for messages
    continuous = True  # otherwise it has no coordinates, and its bandwidth is a factor
    coordinates = 1  # how many `embedded` returns
    units: ClassVar[dict[str, float]] = {}  # that a bandwidth may be written in
    ticks_per_second, period, zone = 0, 0.0, ""

    @classmethod
    def claim(cls, field: pa.Field, options: Regression) -> "Feature | None":
        """Return the feature that a training column is part of, if it is of this kind."""
        return cls(field.name, (field.name,))

    @property
    def straight(self) -> bool:
        """Whether its values lie on a line, so that some come before others."""
        return self.continuous and self.coordinates == 1

    @property
    def raw_unit(self) -> float:
        """Raw units in a base unit."""
        return self.ticks_per_second or 1.0

    @property
    def slope_unit(self) -> float:
        """Raw units in the unit that gradients are reported in."""
        return self.ticks_per_second or 1.0

    def bandwidth(self, value: Width) -> float:
        return DROPPED if value == "drop" else self.length(value, "bandwidth")

    def ignored_at(self, bandwidth: float | None, degree: int) -> bool:
        """Say whether this bandwidth leaves the feature no effect on the result."""
        return bandwidth is DROPPED or (bandwidth == math.inf and not degree)

    def length(self, value: Width, option: str) -> float:
        """Return a bandwidth or period in base units."""
        what = f"The {option} of {self.name!r}"
        if not (length := self.amount(value, what)) >= 1e-300:
            raise InputError(f"{what} is {value!r}. It must be above 0.")
        return length

    def amount(self, value: Width, what: str) -> float:
        if isinstance(value, str) and not self.units:
            raise InputError(f"{what} is {value!r}, but that column takes a plain number.")
        return parse(value, self.units, what) if isinstance(value, str) else value

    def values(self, columns: Columns, origin: int = 0) -> Values:
        """Return its raw values, less `origin`."""
        return {name: convert.shifted(columns[name], origin) for name in self.columns}

    def check_rows(self, columns: Columns, ranges: Ranges, file: str) -> None:
        """Refuse a batch of training rows that is wrong. `ranges` are those of its usable rows."""

    def check_queries(self, values: Values, live: np.ndarray) -> None:
        """Refuse queries that are wrong, among those that `live` flags."""

    def embedded(self, *raw: np.ndarray) -> list[np.ndarray]:
        """Return its coordinates, from the raw values of each column."""
        return list(raw)

    def embedded_length(self, length: float) -> float:
        """Convert a length from base units to those of its coordinates."""
        return length

    @staticmethod
    def tangents(*point: Any) -> list[list[Any]]:
        """Return a unit vector along each column, in arithmetic that runs on arrays and lanes."""
        return [[1.0]]

    def speeds(self, *point: np.ndarray) -> list[Any]:
        """Return how far the point moves along each tangent for one `slope_unit` of its column."""
        return [self.slope_unit]


class Number(Feature):
    """Any column that no other kind claims."""


@dataclass(frozen=True)
class Time(Feature):
    """A time, date or duration, in ticks."""

    ticks_per_second: int = 1
    is_date: bool = False
    zone: str = ""  # whose clocks it is read from, if not from those of UTC

    kind, units = "time", SECONDS

    @classmethod
    def claim(cls, field: pa.Field, options: Regression) -> Feature | None:
        if sort_of(type_ := convert.plain(field.type)) not in TIMES:
            return None
        return cls(
            field.name, (field.name,), convert.ticks_per_second(type_), pa.types.is_date(type_)
        )

    @property
    def slope_unit(self) -> float:
        return SECONDS["d"] if self.is_date else self.ticks_per_second

    def amount(self, value: Width, what: str) -> float:
        if not (isinstance(value, str) or self.is_date or value == math.inf):
            raise InputError(f'{what} is {value:g}, but it holds times. Add a unit, as in "36h".')
        return parse(value, SECONDS, what) if isinstance(value, str) else value * SECONDS["d"]

    def values(self, columns: Columns, origin: int = 0) -> Values:
        ticks = convert.elapsed(columns[self.name], origin, self.ticks_per_second, self.zone)
        return {self.name: ticks}

    def embedded_length(self, length: float) -> float:
        """Rounding to 15 digits makes "1ms" a whole number of ticks."""
        return float(f"{length * self.ticks_per_second:.15g}")


@dataclass(frozen=True)
class Periodic(Feature):
    """A point on a circle whose circumference is the period, in base units."""

    period: float = 0.0

    kind, coordinates = "periodic", 2

    @classmethod
    def claim(cls, field: pa.Field, options: Regression) -> Feature | None:
        if (name := field.name) not in options.periodic:
            return None
        require(field, ("numbers", *TIMES), "`periodic`")
        if note(field, "zones"):
            raise InputError(
                f"A period follows the clock of its column, but {name!r} holds times of several "
                "zones. Convert them to one zone, or store local times without a zone."
            )
        time, zone = Time.claim(field, options), getattr(convert.plain(field.type), "tz", "") or ""
        period = (time or Number(name, (name,))).length(options.periodic[name], "period")
        if isinstance(time, Time):
            return PeriodicTime(name, (name,), time.ticks_per_second, time.is_date, zone, period)
        return cls(name, (name,), period)

    def embedded(self, *raw: np.ndarray) -> list[np.ndarray]:
        period = self.embedded_length(self.period)
        return _on_circle(wrapped(raw[0], period), period, period / math.tau)

    @staticmethod
    def tangents(*point: Any) -> list[list[Any]]:
        x, y = point
        radius = (x * x + y * y) ** 0.5
        return [[-y / radius, x / radius]]


@dataclass(frozen=True)
class PeriodicTime(Periodic, Time):
    """A time on a circle, by the clocks of its column's zone."""


class Place(Feature):
    """Latitude and longitude in degrees, as a point in space in kilometres."""

    kind, coordinates, units = "geo", 3, KILOMETRES
    raw_unit = math.degrees(1 / EARTH_RADIUS_KM)

    @classmethod
    def claim(cls, field: pa.Field, options: Regression) -> Feature | None:
        if field.name not in options.geo:
            return None
        require(field, ("numbers",), "`geo`")
        if "geo" in set(options.features) - set(options.geo):
            raise InputError(
                "The feature 'geo' clashes with the option `geo`, whose bandwidth has that key. "
                "Rename the column."
            )
        if northness(options.geo[0]) < northness(options.geo[1]):
            raise InputError(
                f"`geo` takes latitude first, and {options.geo[0]!r} looks like a longitude. "
                f"Write geo = {json.dumps(options.geo[::-1])}, or rename the columns."
            )
        return cls("geo", options.geo)

    def check_rows(self, columns: Columns, ranges: Ranges, file: str) -> None:
        low, high = ranges[self.columns[0]]
        if low < -90 or high > 90:
            raise InputError(
                f"{file}: the latitude {self.columns[0]!r} runs from {low:g} to {high:g}. "
                "`geo` takes latitude first, then longitude, in degrees."
            )

    def check_queries(self, values: Values, live: np.ndarray) -> None:
        latitudes = values[name := self.columns[0]]
        if (wrong := latitudes[live & (abs(latitudes) > 90)]).size:
            raise InputError(f"A query's latitude {name!r} is {wrong[0]:g}, outside -90 to 90.")

    def embedded(self, *raw: np.ndarray) -> list[np.ndarray]:
        ring, height = _on_circle(raw[0], 360, EARTH_RADIUS_KM)
        ring[abs(raw[0]) == 90] = _POLE_RING
        return [*_on_circle(wrapped(raw[1], 360), 360, ring), height]

    @staticmethod
    def tangents(*point: Any) -> list[list[Any]]:
        """North, then east. Even a pole has a tiny ring, which gives the longitude."""
        x, y, sine = point[0] * _ENLARGED, point[1] * _ENLARGED, point[2] / EARTH_RADIUS_KM
        ring = (x * x + y * y) ** 0.5
        up = ring / (_ENLARGED * EARTH_RADIUS_KM)
        return [[-sine * x / ring, -sine * y / ring, up], [-y / ring, x / ring]]

    def speeds(self, *point: np.ndarray) -> list[Any]:
        return [EARTH_RADIUS_KM * _DEGREE, np.hypot(*point[:2]) * _DEGREE]


@dataclass(frozen=True)
class Category(Feature):
    """Labels. Its bandwidth is the factor by which a mismatch multiplies a row's weight."""

    continuous = False

    @classmethod
    def claim(cls, field: pa.Field, options: Regression) -> Feature | None:
        declared = pa.types.is_dictionary(field.type) or field.name in options.categorical
        labels = declared or sort_of(field.type) in ("text", "booleans")
        return cls(field.name, (field.name,)) if labels else None

    def bandwidth(self, value: Width) -> float:
        what = f"The bandwidth of {self.name!r}"
        if (
            not 0
            <= (factor := 1.0 if value in ("drop", math.inf) else self.amount(value, what))
            <= 1
        ):
            raise InputError(f"{what} is {value!r}. A category's factor lies between 0 and 1.")
        return factor

    def ignored_at(self, bandwidth: float | None, degree: int) -> bool:
        return bandwidth == 1


@dataclass(frozen=True)
class Ordinal(Category):
    """Ordered labels: the factor applies once for each level between two of them."""

    levels: tuple[str, ...]  # as text. Without any, the column's numbers are the levels
    like: pa.DataType  # the training column's type

    @classmethod
    def claim(cls, field: pa.Field, options: Regression) -> Feature | None:
        """Take the levels that are given, else those that the column declares, else its numbers."""
        name, like, given = field.name, convert.plain(field.type), options.ordinal.get(field.name)
        ordered = getattr(field.type, "ordered", False) and name not in options.categorical
        if given is None and not ordered:
            return None
        levels = given or tuple(json.loads(note(field, "levels") or "[]"))
        if not levels and (given is None or sort_of(like) not in ("numbers", "booleans")):
            raise InputError(
                f"The ordinal feature {name!r} holds {sort_of(like)}, and the data does not say "
                "their order. List it in `categorical`, or give its levels in order: "
                f'ordinal = {{{name} = ["low", "high"]}}.'
            )
        if levels and sort_of(like) != "text":
            with suppress(pa.ArrowException):  # "1.0" is 1, and "True" is true
                typed = convert.labels(pa.array(levels).cast(like), like)
                levels = tuple(typed.cast(pa.string()).to_pylist())
        return cls(name, (name,), levels, like)

    def values(self, columns: Columns, origin: int = 0) -> Values:
        """Return each row's level, or -1 for a label that the levels do not list."""
        if not self.levels:
            return super().values(columns)
        text = convert.labels(columns[self.name], self.like).cast(pa.large_string())
        return {self.name: convert.codes(text, pa.array(self.levels, pa.large_string()))}

    def check_rows(self, columns: Columns, ranges: Ranges, file: str) -> None:
        if self.levels and (unlisted := np.flatnonzero(self.values(columns)[self.name] < 0)).size:
            label = convert.arrow(columns[self.name])[unlisted[0]].as_py()
            raise InputError(
                f"{file}: the ordinal feature {self.name!r} holds {label!r}. "
                "Add it to that feature's levels."
            )


FEATURES = (Place, Periodic, Ordinal, Category, Time, Number)  # the first to claim a column has it


def as_line(field: pa.Field, options: Regression, role: str) -> Feature:
    """Read a column as plain times or numbers, whatever kind of feature it may also be."""
    require(field, ("numbers", *TIMES), role)
    return Time.claim(field, options) or Number(field.name, (field.name,))


def as_regressor(field: pa.Field, options: Regression) -> Feature:
    """As `as_line`, with booleans as 0 and 1."""
    if sort_of(field.type) == "text":
        raise InputError(
            f"The regressor {field.name!r} holds text. Make it a feature, or store a column of "
            "0 and 1 for each of its labels but one."
        )
    require(field, ("numbers", "booleans", *TIMES), "A regressor")
    return Time.claim(field, options) or Number(field.name, (field.name,))


def values_of(features: Iterable[Feature], columns: Columns, origins: Mapping[str, int]) -> Values:
    """Return the raw values of these features' columns, each less its feature's origin."""
    found: Values = {}
    for feature in features:
        found |= feature.values(columns, origins.get(feature.name, 0))
    return found


def wrapped(values: np.ndarray, period: float) -> np.ndarray:
    """Return the values within one period. `%` is exact for any, but ten times as slow."""
    least, most = np.floor(
        np.array([values.min(initial=np.inf), values.max(initial=-np.inf)]) / period
    )
    if not -2 <= least <= most <= 2:
        return values % period
    return values - (least if least == most else np.floor(values / period)) * period


def _on_circle(values: np.ndarray, period: float, radius: np.ndarray | float) -> list[np.ndarray]:
    """Return radius * (cos, sin). The tangent of half the angle gives both, from one slow call."""
    sine = np.tan(values * (math.pi / period))
    scale = sine * sine
    cosine = 1 - scale
    scale += 1  # in place, so that the arrays stay in the processor's cache
    np.divide(radius, scale, out=scale)
    cosine *= scale
    sine *= scale
    sine += sine
    return [cosine, sine]


def northness(name: str) -> int:
    """Return 1 if a name says latitude, -1 if it says longitude, and otherwise 0."""
    words = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(_NORTH.search(words)) - bool(_EAST.search(words))
