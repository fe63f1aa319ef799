"""The data of the figures that templates/figures.html renders.

Figures are static HTML and SVG, so a page needs no script, and user-supplied text is always HTML-escaped.
"""

from dataclasses import dataclass, field
from math import ceil, floor, log10
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

# The width and height of a plot, in SVG units.
VIEWBOX_SIZE = 1000
# The number of indexed colors in page.css.
PALETTE_SIZE = 7
# An axis extends beyond its data by the data range divided by this.
AXIS_PADDING_DIVISOR = 40
MAX_TICK_INTERVALS = 5.5

# An index into the palette, "gray" or "dark".
type Color = int | Literal["gray", "dark"]
# "scatter" draws small translucent points, and "markers" large ones.
type SeriesStyle = Literal["line", "dashed", "scatter", "markers"]


@dataclass
class Axis:
    """An axis with the limits `low` and `high`. `ticks` maps a value to its tick label."""

    label: str
    low: float
    high: float
    ticks: dict[float, str]

    @classmethod
    def from_values(cls, label: str, *arrays: ArrayLike) -> Self:
        """Create an axis that contains all values in `arrays`, with ticks at round numbers.

        >>> list(Axis.from_values("price", [1.1e9, 1.7e9]).ticks.values())
        ['1.2e+09', '1.4e+09', '1.6e+09']
        """
        values = np.concatenate([np.ravel(array) for array in arrays])
        low = float(values.min())
        high = float(values.max())
        magnitude = max(abs(low), abs(high))
        is_constant = high - low <= 1e-12 * magnitude
        padding = (magnitude / 10 or 1.0) if is_constant else (high - low) / AXIS_PADDING_DIVISOR
        low -= padding
        high += padding
        magnitude += padding

        # The tick step is the smallest of 1, 2, 5 or 10 times a power of ten that gives few enough ticks.
        exponent = floor(log10((high - low) / MAX_TICK_INTERVALS))
        step = next(
            mantissa * 10.0**exponent
            for mantissa in (1, 2, 5, 10)
            if high - low <= MAX_TICK_INTERVALS * mantissa * 10.0**exponent
        )
        ticks = [multiple * step for multiple in range(ceil(low / step), floor(high / step) + 1)]
        # Six digits keep values below a million out of scientific notation.
        min_digits = 6 if magnitude < 1e6 else 1
        significant_digits = max(floor(log10(magnitude)) - exponent + 1, min_digits)
        return cls(label, low, high, {tick: f"{tick:,.{significant_digits}g}" for tick in ticks})

    @classmethod
    def from_unit_interval(cls, label: str) -> Self:
        """Create an axis from 0 to 1."""
        return cls(label, 0, 1, {tick: f"{tick:g}" for tick in (0, 0.25, 0.5, 0.75, 1)})

    def normalize_values(self, values: ArrayLike) -> np.ndarray:
        """Map values linearly, so that `low` becomes 0 and `high` becomes 1."""
        return (np.asarray(values, dtype=float) - self.low) / (self.high - self.low)


@dataclass
class Series:
    """Points that are drawn in one style and color.

    Attributes:
        label: the legend entry. A series without a label has none.
        annotation: secondary text after the label.
    """

    x: ArrayLike
    y: ArrayLike
    style: SeriesStyle = "line"
    color: Color = "gray"
    label: str = ""
    annotation: str = ""


@dataclass
class Figure:
    """The base class of figures. A subclass's `macro` names the template macro that renders it."""

    title: str
    caption: str
    is_full_width: bool = field(default=False, kw_only=True)


@dataclass
class Plot(Figure):
    """A line or scatter plot. Earlier series are drawn on top of later ones."""

    macro: ClassVar = "render_plot"
    x_axis: Axis
    y_axis: Axis
    series: list[Series]

    def build_svg_path(self, series: Series) -> str:
        """Return SVG path data. A point is a zero-length stroke, which stays round if the plot is resized."""
        x = self.x_axis.normalize_values(series.x)
        y = 1 - self.y_axis.normalize_values(series.y)
        points = (VIEWBOX_SIZE * np.column_stack([x, y])).round().astype(int).tolist()
        if series.style in ("scatter", "markers"):
            return "".join(f"M{left} {top}h0" for left, top in points)
        return "M" + " ".join(f"{left} {top}" for left, top in points)


@dataclass
class Bar:
    """One bar of a `BarChart`."""

    label: str
    value: float
    formatted_value: str
    color: Color = "gray"


@dataclass
class BarChart(Figure):
    """A horizontal bar chart."""

    macro: ClassVar = "render_bar_chart"
    bars: list[Bar]


@dataclass
class ConfusionMatrix(Figure):
    """A heatmap of (C, C) counts, with a row for each true class and a column for each predicted class."""

    macro: ClassVar = "render_confusion_matrix"
    labels: list[str]
    counts: list[list[int]]
