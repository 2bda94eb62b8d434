"""Draws curves as inline SVG."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rlhf.reporting.markup import Html, colour, tag
from rlhf.reporting.runs import Numbers

Scale = Callable[[float], float]

_WIDTH, _HEIGHT = 340, 180
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 322, 8, 156
_MOST_POINTS = 200
_MOST_DOTS = 30
_DASHES = ("none", "5 4", "1 4", "9 4 1 4")


@dataclass(frozen=True)
class Curve:
    label: str
    steps: Numbers
    values: Numbers
    colour: int
    dashes: int  # 0 is solid, and the others get dots


def chart(title: str, curves: Sequence[Curve]) -> Html:
    values = np.concatenate([curve.values[~np.isnan(curve.values)] for curve in curves])
    if not len(values):
        return tag("p.quiet", "No value was finite.")
    last = max(1, *(curve.steps.max() for curve in curves))
    levels = _levels(float(values.min()), float(values.max()))
    x, y = _scale(0, last, _LEFT, _RIGHT), _scale(levels[0], levels[-1], _BOTTOM, _TOP)
    steps = range(0, int(last) + 1, max(1, round(_stride(last))))
    return tag(
        "svg",
        tag("path.grid", d="".join(f"M{_LEFT} {y(level):.1f}H{_RIGHT}" for level in levels)),
        (tag("text", _label(level), x=_LEFT - 6, y=f"{y(level) + 4:.1f}", text_anchor="end") for level in levels),
        (tag("text", _label(step), x=f"{x(step):.1f}", y=_HEIGHT - 4, text_anchor="middle") for step in steps),
        (tag("g", tag("title", curve.label), _paths(curve, x, y), style=colour(curve.colour)) for curve in curves),
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        aria_label=f"{title} by step",
    )


def line_key(label: str, dashes: int, number: int | None) -> Html:
    line = tag("path.line", d="M1 4H23", stroke_dasharray=_DASHES[dashes % len(_DASHES)])
    return tag("span.key", tag("svg", line, viewBox="0 0 24 8", style="" if number is None else colour(number)), label)


def _paths(curve: Curve, x: Scale, y: Scale) -> Iterator[Html]:
    """A long curve is the means of stretches of steps, in a band from each one's lowest value to its highest."""
    starts = np.arange(0, len(curve.steps), math.ceil(len(curve.steps) / _MOST_POINTS))
    sizes = np.diff(starts, append=len(curve.steps))
    counts = np.add.reduceat(~np.isnan(curve.values), starts, dtype=np.int64)
    places = [x(step) for step in np.add.reduceat(curve.steps, starts) / sizes]
    means = np.add.reduceat(np.nan_to_num(curve.values), starts) / counts.clip(min=1)
    present = np.flatnonzero(counts)
    unbroken = [part for part in np.split(present, np.flatnonzero(np.diff(present) > 1) + 1) if len(part)]

    def through(indices: Sequence[int], values: Numbers) -> str:
        return " ".join(f"{places[index]:.1f},{y(values[index]):.1f}" for index in indices)

    parts = [part.tolist() for part in unbroken]
    if sizes[0] > 1:
        lows, highs = np.fmin.reduceat(curve.values, starts), np.fmax.reduceat(curve.values, starts)
        yield tag("path.band", d="".join(f"M{through(part, highs)} {through(part[::-1], lows)}Z" for part in parts))
    dashes = _DASHES[curve.dashes % len(_DASHES)]
    yield tag("path.line", d="".join(f"M{through(part, means)}" for part in parts), stroke_dasharray=dashes)
    is_dotted = curve.dashes > 0 and len(present) <= _MOST_DOTS
    if dots := [index for part in parts if is_dotted or len(part) == 1 for index in part]:
        yield tag("path.dots", d="".join(f"M{through([index], means)}h0" for index in dots))
    if len(holes := np.flatnonzero(counts < sizes)):
        yield tag("path.holes", d="".join(f"M{places[index]:.1f} {_BOTTOM + 3}v5" for index in holes))


def _scale(low: float, high: float, start: float, end: float) -> Scale:
    return lambda value: start + (value - low) / (high - low) * (end - start)


def _stride(span: float) -> float:
    """A round number that goes into the span five times at most."""
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power * 5 >= span)


def _levels(low: float, high: float) -> list[float]:
    if high - low <= max(1e-3 * abs(high), 1e-30):
        margin = abs(high) / 10 if abs(high) > 1e-30 else 1
        low, high = low - (margin if low else 0), high + margin
    stride = _stride(high - low)
    return [index * stride for index in range(math.floor(low / stride + 1e-9), math.ceil(high / stride - 1e-9) + 1)]


def _label(number: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(number) < size * 1000 and number % (size / 10) == 0:
            return f"{number / size:g}{suffix}"
    if number and not 1e-3 <= abs(number) < 1e6:
        return np.format_float_scientific(number, precision=4, trim="-", exp_digits=1).replace(".e", "e")
    return f"{number:.6g}"
