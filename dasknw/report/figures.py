"""The report's charts, each as an SVG image in a data URL."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
import pyarrow as pa
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from dasknw.model import results
from dasknw.report.slices import Axis, Slice
from dasknw.report.text import label, shown

BLUE, ORANGE, GREY, INK = "#2563eb", "#e8730c", "#94a3b8", "#334155"
_CLASS_COLOURS = BLUE, ORANGE, "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#db2777"
_STYLE = {
    "text.parse_math": False,  # a "$" in a column's name is a dollar sign
    "svg.fonttype": "none",  # the browser sets the text, so any script will do
    "svg.hashsalt": "dasknw",
    "font.sans-serif": ["Helvetica Neue", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9.5,
    "date.converter": "concise",
    "figure.constrained_layout.use": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8edf3",
    "legend.frameon": False,
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], INK),
    **dict.fromkeys(["xtick.color", "ytick.color"], GREY),
}


class Range(NamedTuple):
    """Result columns that are drawn alike, under one name in the legend."""

    name: str
    columns: tuple[str, ...]
    quantiles: bool
    dashes: str = "--"


def chart(draw: Callable[..., Figure]) -> Callable[..., str]:
    @wraps(draw)
    def image(*args: Any) -> str:
        # The user's own matplotlibrc might turn TeX on.
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
            draw(*args).savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
        return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()

    return image


@chart
def line(fits: Sequence[Slice], wide: bool, ranges: Sequence[Range]) -> Figure:
    """A fit, or each class's probability, with bands and ranges, over the rows behind them."""
    figure, first = Figure((10, 4) if wide else (4.9, 3.4)), fits[0]
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(4, 1))
    x = curves(top, fits, ranges, 4 if wide else 2)
    rows = np.log10(np.where(_supported(first), first.columns["n_effective"], 1))
    if _is_curved(first.axes[0]):
        bottom.fill_between(x, rows, color=GREY, alpha=0.5, lw=0)
        bottom.margins(x=0)
    else:
        bottom.bar(x, rows, color=GREY, alpha=0.5)
    name_positions(bottom, first.axes[0], 110 if wide else 48)
    bottom.set(ylabel="rows", ylim=(0, max(1, np.ceil(rows.max()))))
    bottom.yaxis.set_major_locator(MaxNLocator(2, integer=True))
    bottom.yaxis.set_major_formatter(_power_of_ten)
    figure.align_ylabels()
    return figure


def curves(top: Axes, fits: Sequence[Slice], ranges: Sequence[Range], across: int) -> np.ndarray:
    """Draw fits along their one axis, and return its positions. A legend has `across` columns."""
    first = fits[0]
    [axis], supported = first.axes, _supported(first)
    curved = _is_curved(axis)
    x = positions(axis)[0] if curved else np.arange(len(axis.values))
    widths, marks = [first.columns["upper"] - first.columns["lower"]], list[Artist]()
    for each in ranges:
        ends = np.where(supported, [first.columns[column] for column in each.columns], np.nan)
        style: dict[str, Any] = {
            "color": ORANGE if each.quantiles else INK,
            "ls": each.dashes,
            "lw": 1,
        }
        if curved:
            marks += top.plot(x, ends.T, **style)[:1]
        else:
            at = np.tile(x, len(ends))
            marks.append(top.hlines(ends.ravel(), at - 0.3, at + 0.3, **style))
        widths += list(1.5 * abs(ends - first.columns["prediction"]))
    for index, (fit, colour) in enumerate(zip(fits, _CLASS_COLOURS, strict=False)):
        y, lower, upper = (fit.columns[column] for column in ("prediction", "lower", "upper"))
        if curved:
            top.plot(x, y, color=GREY, lw=1.2, ls=":")
            marks += top.plot(x, np.where(supported, y, np.nan), color=colour, lw=1.8)
            top.fill_between(x, lower, upper, supported, color=colour, alpha=0.16, lw=0)
        else:
            at = x + 0.6 * (index - (len(fits) - 1) / 2) / len(fits)
            top.vlines(at, lower, upper, color=colour, alpha=0.3, lw=5)
            marks += top.plot(at, y, "o", color=colour, ms=5)
    if len(fits) == 1:
        _ignore_flares(top, y, widths, curved)
    if ranges or len(fits) > 1:
        names = [each.name for each in ranges] + [label(f.target, 24) for f in fits if fits[1:]]
        place: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderpad": 0}
        # Left to find the names itself, Matplotlib would skip any that start with "_".
        top.legend(marks[: len(names)], names, ncols=across, **place)
    top.set_ylabel(_title(first, 30) if len(fits) == 1 else "probability")
    top.grid(axis="y")
    if curved:
        top.margins(x=0)
    return x


def name_positions(axes: Axes, axis: Axis, room: int) -> None:
    """Label the horizontal axis. Labels of more than `room` letters in all are slanted."""
    axes.set_xlabel(positions(axis)[1])
    if not _is_curved(axis):
        names = [label(value, 16) for value in axis.values]
        crowded = len(names) * max(map(len, names)) > room
        slant: dict[str, Any] = {"rotation": 40, "ha": "right"} if crowded else {}
        axes.set_xticks(range(len(names)), names, parse_math=False, **slant)


def _title(fit: Slice, room: int) -> str:
    return label(fit.target, room) + f" ({fit.unit})" * bool(fit.unit)


def _is_curved(axis: Axis) -> bool:
    return axis.continuous and len(axis.values) > 1


@chart
def plane(fits: Sequence[Slice]) -> Figure:
    """The surface or the likeliest class, beside the rows behind each point that has any."""
    figure, fit = Figure((10, 3.9)), fits[0]
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    surface(left, fits)
    _contours(right, fit, np.log10(fit.columns["n_effective"]), "Blues", _power_of_ten)
    right.set(title="effective rows", xlabel=left.get_xlabel(), facecolor=left.get_facecolor())
    return figure


def surface(axes: Axes, fits: Sequence[Slice]) -> None:
    """Draw a fit, or the likeliest of several classes, over its two axes."""
    (x, x_name), (y, y_name) = map(positions, fits[0].axes)
    if len(fits) > 1:
        _likeliest(axes, x, y, fits)
    else:
        _contours(axes, fits[0], fits[0].columns["prediction"], "viridis", None)
    title = "the likeliest class" if len(fits) > 1 else _title(fits[0], 44)
    axes.set(title=title, xlabel=x_name, ylabel=y_name, facecolor="#f1f5f9")


def _contours(axes: Axes, fit: Slice, values: np.ndarray, colours: str, form: Any) -> None:
    values = np.ma.masked_where(~_supported(fit) | np.isnan(values), values).T
    if values.count():
        (x, _), (y, _) = map(positions, fit.axes)
        scale = _usual_range(fit) if form is None else (values.min(), values.max())
        levels = MaxNLocator(16).tick_values(*scale)
        beyond = (values.min() < levels[0]) + 2 * (values.max() > levels[-1])
        ends: Any = ("neither", "min", "max", "both")[beyond]
        filled = axes.contourf(x, y, values, levels, cmap=colours, extend=ends)
        filled.set_edgecolor("face")  # no hairlines between the levels
        axes.figure.colorbar(filled, ax=axes, format=form, pad=0.02).outline.set_visible(False)


def _usual_range(fit: Slice) -> tuple[float, float]:
    """Span the fit where the rows are, and wherever its band shows that it goes further.

    Slopes run wild where rows thin out, and would leave the rest of a map in one colour.
    """
    drawn = _supported(fit) & ~np.isnan(fit.columns["prediction"])
    y, lower, upper, mass = (
        fit.columns[name][drawn] for name in ("prediction", "lower", "upper", "kernel_mass")
    )
    mass = mass.clip(1e-300, 1e300)  # it may underflow, or be infinite under an inverse kernel
    low, high = np.quantile(y, [0.005, 0.995], weights=mass, method="inverted_cdf")
    return np.fmin.reduce(upper, initial=low), np.fmax.reduce(lower, initial=high)


def _likeliest(axes: Axes, x: np.ndarray, y: np.ndarray, fits: Sequence[Slice]) -> None:
    """Colour each point by its class, the paler the less likely that is."""
    chances = np.nan_to_num([fit.columns["prediction"].T for fit in fits])
    colours = to_rgba_array(_CLASS_COLOURS)[chances.argmax(axis=0)]
    paleness = 1 - (chances.max(axis=0) * _supported(fits[0]).T).clip(0, 1)
    colours += (1 - colours) * paleness[..., None]
    axes.pcolormesh(x, y, colours, shading="nearest", rasterized=True)
    names = [label(fit.target, 24) for fit in fits]
    marks = [Patch(color=colour) for colour in _CLASS_COLOURS[: len(fits)]]
    axes.legend(marks, names, loc="upper left", bbox_to_anchor=(1, 1), borderpad=0)


@chart
def score_curve(
    feature: str, points: Sequence[Mapping[str, Any]], measure: str, wide: bool
) -> Figure:
    """The score along one feature's bandwidth, on a logarithmic axis that ends in 0 and inf."""
    figure = Figure((10 if wide else 4.9, 2.6))
    axes = figure.subplots()
    with np.errstate(divide="ignore"):
        x = np.log([float(point["value"]) for point in points])
    inner = x[np.isfinite(x)] if np.isfinite(x).any() else np.zeros(1)
    step = np.ptp(inner) / 4 or 1
    x, y = x.clip(inner.min() - step, inner.max() + step), np.array([p["score"] for p in points])
    x += step * np.array([point["bandwidth"] == "drop" for point in points])
    axes.plot(x, y, "o-", color=BLUE, ms=3, lw=1.3)
    axes.plot(x[y.argmin()], y.min(), "o", color=ORANGE, ms=7)
    ticks = np.unique([abs(x - at).argmin() for at in np.linspace(x[0], x[-1], 5)])
    axes.set_xticks(x[ticks], [label(points[at]["bandwidth"]) for at in ticks])
    axes.set(
        xlabel=feature
        if feature in ("neighbors", "half_life")
        else f"bandwidth of {label(feature)}",
        ylabel=measure,
    )
    axes.grid(axis="y")
    return figure


@chart
def tradeoff(curve: Sequence[Mapping[str, float]], setting: str) -> Figure:
    figure = Figure((4.9, 3.2))
    axes = figure.subplots()
    multiples = [point["multiple"] for point in curve]
    bias, variance = np.array([(p["squared_bias"], p["variance"]) for p in curve], float).T
    axes.plot(multiples, bias + variance, color=GREY, lw=4, alpha=0.5, label="both")
    axes.plot(multiples, bias, "o-", color=ORANGE, ms=4, label="squared bias")
    axes.plot(multiples, variance, "o-", color=BLUE, ms=4, label="variance")
    axes.set(xscale="log", xlabel=f"multiple of the {setting} in use", ylabel="squared error")
    axes.set_xticks(multiples, [f"{multiple:g}" for multiple in multiples])
    axes.minorticks_off()
    axes.grid(axis="y")
    axes.legend()
    return figure


def _supported(fit: Slice) -> np.ndarray:
    return np.isin(fit.columns["status"], (results.OK, results.REDUCED_DEGREE))


def positions(axis: Axis) -> tuple[np.ndarray, str]:
    """Return what matplotlib can place, and a name that gives its unit."""
    values, name = axis.values.to_numpy(zero_copy_only=False), label(axis.name)
    if axis.continuous and pa.types.is_duration(axis.values.type):
        return values / np.timedelta64(1, "s"), f"{name} (seconds)"
    if zone := getattr(axis.values.type, "tz", None):  # Matplotlib marks the hours of that zone
        return np.array(axis.values.to_pylist()), f"{name} ({zone})"
    return values, name


def _ignore_flares(axes: Axes, y: np.ndarray, widths: Sequence[np.ndarray], curved: bool) -> None:
    """Where few rows leave a band very wide, let it run off the chart, and its curve too."""
    usual = [np.median(each[np.isfinite(each)]) for each in widths if np.isfinite(each).any()]
    if reach := 2 * max(usual, default=0):
        low, high = axes.get_ylim()
        unsure = ~(widths[0] <= np.maximum(5 * reach, abs(y - np.nanmedian(y))))
        y = y[~unsure] if curved and not unsure.all() else y
        reach += (np.nanmax(y) - np.nanmin(y)) / 4
        axes.set_ylim(max(low, np.nanmin(y) - reach), min(high, np.nanmax(y) + reach))


def _power_of_ten(power: float, _: Any = None) -> str:
    return shown(float(f"{10**power:.2g}"))
