"""Turns curves into the coordinates of a line chart, which the page's template writes as inline SVG.

The report is redrawn inside the training loop at every checkpoint, and takes its colours from the reader's light or
dark theme. That is why it has this little geometry of its own rather than a plotting library.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rlhf.reporting.runs import FloatArray

Scale = Callable[[float], float]  # from a step or a value to its coordinate

_WIDTH, _HEIGHT = 340, 180
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 322, 8, 156  # the edges of the plotting area
_MAX_POINTS = 200
_MAX_DOTS = 30
_DASH_PATTERNS = ("none", "5 4", "1 4", "9 4 1 4")


@dataclass(frozen=True)
class Curve:
    """One metric of one run, and how to draw it."""

    label: str
    steps: FloatArray
    values: FloatArray  # NaN where a value wasn't finite
    style: str  # CSS that sets its colour
    line_type: int  # 0 is solid; the others are dashed, with a dot at each point if there are few

    @property
    def dashes(self) -> str:
        return dash_pattern(self.line_type)


class Tick(NamedTuple):
    """A number on an axis."""

    label: str
    x: float
    y: float
    anchor: str


@dataclass(frozen=True)
class Chart:
    """All that the template needs to write one `<svg>`."""

    grid: str  # the path of the horizontal lines
    ticks: list[Tick]
    curves: list[tuple[Curve, dict[str, str]]]  # each with its paths, by their class in style.css
    view_box: str = f"0 0 {_WIDTH} {_HEIGHT}"


def dash_pattern(line_type: int) -> str:
    return _DASH_PATTERNS[line_type % len(_DASH_PATTERNS)]


def draw_chart(curves: Sequence[Curve]) -> Chart | None:
    """Plots curves on shared axes. Returns None if none of them has a finite value."""
    values = np.concatenate([curve.values[~np.isnan(curve.values)] for curve in curves])
    if not len(values):
        return None
    last_step = max(1, *(curve.steps.max() for curve in curves))
    steps = range(0, int(last_step) + 1, max(1, round(_tick_spacing(last_step))))
    levels = _grid_levels(float(values.min()), float(values.max()))
    x, y = _linear_scale(0, last_step, _LEFT, _RIGHT), _linear_scale(levels[0], levels[-1], _BOTTOM, _TOP)
    ticks = [Tick(_tick_label(level), _LEFT - 6, round(y(level) + 4, 1), "end") for level in levels]
    ticks += [Tick(_tick_label(step), round(x(step), 1), _HEIGHT - 4, "middle") for step in steps]
    grid = "".join(f"M{_LEFT} {y(level):.1f}H{_RIGHT}" for level in levels)
    return Chart(grid, ticks, [(curve, _paths(curve, x, y)) for curve in curves])


def _paths(curve: Curve, x: Scale, y: Scale) -> dict[str, str]:
    """Returns the SVG paths of a curve.

    A long curve is cut into bins of steps. The `line` joins the bins' means, and a `band` spans their lowest and
    highest values, so that no spike is lost. `dots` mark single points, and `holes` mark values that weren't finite.
    """
    starts = np.arange(0, len(curve.steps), math.ceil(len(curve.steps) / _MAX_POINTS))
    sizes = np.diff(starts, append=len(curve.steps))
    finite_counts = np.add.reduceat(~np.isnan(curve.values), starts, dtype=np.int64)
    centres = [x(step) for step in np.add.reduceat(curve.steps, starts) / sizes]
    means = np.add.reduceat(np.nan_to_num(curve.values), starts) / finite_counts.clip(min=1)
    # The line breaks at each bin that has no finite value.
    filled = np.flatnonzero(finite_counts)
    pieces = [piece.tolist() for piece in np.split(filled, np.flatnonzero(np.diff(filled) > 1) + 1) if len(piece)]

    def points(bins: Sequence[int], values: FloatArray) -> str:
        return " ".join(f"{centres[index]:.1f},{y(values[index]):.1f}" for index in bins)

    paths = {}
    if sizes[0] > 1:
        lows, highs = np.fmin.reduceat(curve.values, starts), np.fmax.reduceat(curve.values, starts)
        paths["band"] = "".join(f"M{points(piece, highs)} {points(piece[::-1], lows)}Z" for piece in pieces)
    paths["line"] = "".join(f"M{points(piece, means)}" for piece in pieces)
    is_dotted = curve.line_type > 0 and len(filled) <= _MAX_DOTS
    if dots := [index for piece in pieces if is_dotted or len(piece) == 1 for index in piece]:
        paths["dots"] = "".join(f"M{points([index], means)}h0" for index in dots)
    if len(holes := np.flatnonzero(finite_counts < sizes)):
        paths["holes"] = "".join(f"M{centres[index]:.1f} {_BOTTOM + 3}v5" for index in holes)
    return paths


def _linear_scale(low: float, high: float, start: float, end: float) -> Scale:
    return lambda value: start + (value - low) / (high - low) * (end - start)


def _tick_spacing(span: float) -> float:
    """Returns a round number that goes into the span five times at most."""
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power * 5 >= span)


def _grid_levels(low: float, high: float) -> list[float]:
    """Returns evenly spaced round values that enclose a range. A flat curve's range is widened first."""
    if high - low <= max(1e-3 * abs(high), 1e-30):
        margin = abs(high) / 10 if abs(high) > 1e-30 else 1
        low, high = low - (margin if low else 0), high + margin
    spacing = _tick_spacing(high - low)
    return [index * spacing for index in range(math.floor(low / spacing + 1e-9), math.ceil(high / spacing - 1e-9) + 1)]


def _tick_label(number: float) -> str:
    """Writes a number briefly, as in 0.25, 1.5k or 3e-6."""
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(number) < size * 1000 and number % (size / 10) == 0:
            return f"{number / size:g}{suffix}"
    if number and not 1e-3 <= abs(number) < 1e6:
        return np.format_float_scientific(number, precision=4, trim="-", exp_digits=1).replace(".e", "e")
    return f"{number:.6g}"
