"""Charts, drawn by matplotlib as inline SVG.

Each is about as wide as a phone, so its text keeps its size there. Titles and legends are HTML, and wrap.
"""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter
from numpy.typing import ArrayLike, NDArray

from timeloom.rl.models.budget import Frontier
from timeloom.rl.report.rendering import number, printable, render

BLUE, GREY, DARK = "#2563c9", "#98a2b0", "#39424f"

_COLOURS = (BLUE, "#e07b10", "#1a936f", "#c73e5b", "#7b52c4", "#1aa3c4", "#8a6240", "#9a9a14", DARK, GREY)
_LINES = ("solid", "dashed", "dotted")
_STYLE = {
    "svg.fonttype": "none",  # Text stays text, in the reader's fonts.
    "svg.hashsalt": "timeloom",  # The same chart gives the same bytes.
    "text.parse_math": False,
    "font.size": 11.5,
    "axes.edgecolor": "#c5ccd6",
    "axes.axisbelow": True,
    "grid.color": "#e9ecf1",
    **dict.fromkeys(("axes.labelcolor", "xtick.color", "ytick.color"), "#5b6675"),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "axes.spines.left"), False),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 0),
}
# Lengths are in points, which are about pixels on the page.
_WIDTH, _ROW, _LETTER, _MARGIN = 340, 22, 7, 24
_LONGEST_LABEL = 18
_MOST_DOTS = 20
_LARGEST = 1e150
"""Beyond this, matplotlib's own arithmetic on an axis can overflow."""


class ErrorBar(NamedTuple):
    """An estimate with its confidence interval: one row of an `interval_chart`."""

    label: str
    value: float | None
    lower: float | None
    upper: float | None
    colour: str = DARK
    reliable: bool = True
    """An unreliable one is drawn hollow, and may lie off the axis so as not to squeeze the others."""


def line_chart(
    title: str,
    series: Mapping[str, tuple[ArrayLike, ArrayLike]],
    x_label: str = "",
    y_label: str = "",
    log_x: bool = False,
    log_y: bool = False,
) -> Markup:
    """A line chart of named (x, y) series. A value that an axis cannot show, such as NaN, leaves a gap."""
    legend = {}
    with _drawing(150, left=58 + 16 * bool(y_label), x_label=x_label) as axes:
        for at, (name, (x, y)) in enumerate(series.items()):
            colour, line = legend[name] = _COLOURS[at % len(_COLOURS)], _LINES[at // len(_COLOURS) % 3]
            dot = "." if np.size(x) <= _MOST_DOTS else ""
            axes.plot(_drawable(x, log_x), _drawable(y, log_y), color=colour, linestyle=line, marker=dot)
        for name, axis, is_log in (("x", axes.xaxis, log_x), ("y", axes.yaxis, log_y)):
            if is_log and np.isfinite(axes.dataLim.extents).all():
                axes.set(**{f"{name}scale": "log"})
                axis.set(major_formatter=FuncFormatter(_tick), minor_locator=NullLocator())
                decades = np.ptp(np.log10(axis.get_view_interval()))
                if decades < 2:  # Too few powers of ten to label.
                    axis.set_major_locator(LogLocator(subs=(1, 2, 5)) if decades > 0.7 else MaxNLocator(4))
        axes.set_ylabel(printable(y_label))
        axes.grid(axis="y")
        return _figure(title, axes, legend if list(series) != [title] else {})


def bar_chart(title: str, labels: Sequence[str], series: Mapping[str, Sequence[float]]) -> Markup:
    """A horizontal bar chart of shares from 0 to 1, one row per label. The last series is highlighted."""
    colours, thickness = [*[GREY] * (len(series) - 1), BLUE], 0.72 / len(series)
    with _rows(labels, _ROW + 12 * (len(series) - 1)) as axes:
        for at, (shares, colour) in enumerate(zip(series.values(), colours, strict=True)):
            places = np.arange(len(labels)) + (at - (len(series) - 1) / 2) * thickness
            bars = axes.barh(places, shares, thickness, color=colour)
            axes.bar_label(bars, [f"{share:.1%}" for share in shares], padding=3, size=10, color=DARK)
        axes.set_xlim(0, 1.3 * max(max(shares) for shares in series.values()) or 1)
        axes.xaxis.set(major_formatter=PercentFormatter(1))
        axes.set_xticks([tick for tick in axes.get_xticks() if tick <= min(1, axes.get_xlim()[1])])
        legend = {name: (colour, "solid") for name, colour in zip(series, colours, strict=True)}
        return _figure(title, axes, legend if len(series) > 1 else {})


def interval_chart(title: str, bars: Sequence[ErrorBar], reference: float | None = None) -> Markup:
    """A forest plot: one estimate and its interval per row, against a dashed line at `reference`."""
    low, high = _limits(bars, reference)
    with _rows([bar.label for bar in bars], _ROW) as axes:
        axes.set_xlim(low, high)
        if reference is not None:
            axes.axvline(min(max(reference, low), high), color=DARK, linestyle="dashed", linewidth=1)
        for row, bar in enumerate(bars):
            numbers = np.array([bar.value, bar.lower, bar.upper], float)
            value, *ends = numbers.clip(low, high)
            axes.plot(ends, [row, row], color=bar.colour, linewidth=2.5 if bar.reliable else 1.2)
            shape = "<" if numbers[0] < low else ">" if numbers[0] > high else "o"
            fill = bar.colour if bar.reliable else "white"
            axes.plot(value, row, shape, color=bar.colour, markerfacecolor=fill, clip_on=False)
        return _figure(title, axes, {})


def frontier_chart(frontier: Frontier) -> Markup:
    """Value against a cost, with a band for its interval, the logger and the chosen policy."""
    points, orange = frontier.points, _COLOURS[1]
    cost, value, lower, upper = np.array([(x.cost, x.value, x.lower, x.upper) for x in points]).T
    chosen = next(each for each in points if each.chosen)
    with _drawing(170, left=74, x_label=frontier.metric) as axes:
        axes.fill_between(cost, lower, upper, color=BLUE, alpha=0.12, linewidth=0)
        axes.plot(cost, value, color=BLUE, marker=".")
        axes.plot(frontier.logged.cost, frontier.logged.value, "s", color=DARK, markersize=8)
        axes.plot(chosen.cost, chosen.value, "o", color=orange, markersize=9)
        axes.set_ylabel("value")
        axes.grid(axis="y")
        legend = {"frontier, with 95% band": BLUE, "logger": DARK, "chosen": orange}
        return _figure(f"Value against {frontier.metric}", axes, {k: (v, "solid") for k, v in legend.items()})


def _limits(bars: Sequence[ErrorBar], reference: float | None) -> tuple[float, float]:
    """The axis limits: they cover every reliable interval, and the unreliable values that lie nearby."""

    def finite(values: Sequence[float | None]) -> NDArray[np.float64]:
        drawable = _drawable(np.array(values, float), False)
        return drawable[~np.isnan(drawable)]

    reliable = [end for bar in bars if bar.reliable for end in (bar.value, bar.lower, bar.upper)]
    shown, others = finite([*reliable, reference]), finite([bar.value for bar in bars])
    if len(shown):
        reach = 5 * max(np.ptp(shown), np.abs(shown).max())
        others = others[np.abs(others - shown.mean()) <= reach] if reach else others
    ends = np.concatenate([shown, others]) if len(shown) or len(others) else np.zeros(1)
    margin = max(0.08 * np.ptp(ends), 1e-3 * np.abs(ends).max())
    margin = margin if margin > 1 / _LARGEST else 1.0
    return ends.min() - margin, ends.max() + margin


def _drawable(values: ArrayLike, is_log: bool) -> NDArray[np.float64]:
    numbers = np.asarray(values, float)
    return np.where((numbers > (0 if is_log else -_LARGEST)) & (numbers < _LARGEST), numbers, np.nan)


def _tick(value: float, _: object) -> str:
    return f"{value:.3g}" if abs(value) >= 1e6 else number(round(value, 12) if abs(value) > 1e-6 else value)


@contextmanager
def _rows(labels: Sequence[str], height: float) -> Iterator[Axes]:
    shown = [" ".join(printable(label).split()) for label in labels]
    shown = [each if len(each) <= _LONGEST_LABEL else f"{each[:8]}\u2026{each[-9:]}" for each in shown]
    with _drawing(height * len(labels), left=12 + _LETTER * max(map(len, shown))) as axes:
        axes.set_yticks(range(len(shown)), shown)
        axes.set_ylim(len(shown) - 0.5, -0.5)
        axes.grid(axis="x")
        yield axes


@contextmanager
def _drawing(height: float, left: float, x_label: str = "") -> Iterator[Axes]:
    """Axes with fixed margins, since a layout engine would draw everything twice."""
    bottom = _MARGIN + 16 * bool(x_label)
    whole = height + bottom + 8
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser has its own fonts.
        figure = Figure(figsize=(_WIDTH / 72, whole / 72))
        axes = figure.add_axes((left / _WIDTH, bottom / whole, 1 - (left + _MARGIN) / _WIDTH, height / whole))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set(major_locator=MaxNLocator(4, steps=[1, 2, 5, 10]), major_formatter=FuncFormatter(_tick))
        axes.set_xlabel(printable(x_label))
        yield axes


def _figure(title: str, axes: Axes, legend: Mapping[str, tuple[str, str]]) -> Markup:
    """The chart as an HTML figure. `legend` has each series' colour and line style."""
    drawn, figure = io.StringIO(), axes.get_figure(root=True)
    unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    FigureCanvasSVG(figure).print_svg(drawn, metadata=unsigned)  # type: ignore[no-untyped-call]
    svg = Markup("<svg" + drawn.getvalue().partition("<svg")[2])
    return render("figure", title=title, legend=legend, svg=svg)
