"""An inline SVG plot of two series along the layers of a model, on a logarithmic axis."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

_WIDTH, _HEIGHT, _LEFT_MARGIN, _VERTICAL_MARGIN = 900, 250, 56, 12
_MAX_DECADES = 14


class PlotPoint(NamedTuple):
    """One layer: a dot at `value`, joined to a dash at `reference`. `label` must already be escaped."""

    label: str
    value: float
    reference: float
    is_highlighted: bool


class _LogAxis(NamedTuple):
    """The vertical axis, from 10**min_exponent to 10**max_exponent."""

    min_exponent: int
    max_exponent: int

    @classmethod
    def fit_points(cls, points: Sequence[PlotPoint]) -> _LogAxis:
        values = [value for point in points for value in (point.value, point.reference) if 0 < value < math.inf]
        max_exponent = math.floor(math.log10(max(values, default=1))) + 1
        min_exponent = math.floor(math.log10(min(values, default=1)))
        return cls(max(min_exponent, max_exponent - _MAX_DECADES), max_exponent)

    def to_y(self, value: float) -> float:
        """Return the y coordinate of `value`, clamped to the axis."""
        low, high = self
        exponent = min(max(math.log10(value), low), high) if value > 0 else low
        return round(_VERTICAL_MARGIN + (_HEIGHT - 2 * _VERTICAL_MARGIN) * (high - exponent) / (high - low), 1)

    def iter_ticks(self) -> Iterator[float]:
        """Yield each power of ten, and on a short axis also its multiples by 2 and 5."""
        multiples = (1, 2, 5) if self.max_exponent - self.min_exponent < 3 else (1,)
        for exponent in range(*self):
            yield from (multiple * 10.0**exponent for multiple in multiples)
        yield 10.0**self.max_exponent


def _format_tick(tick: float) -> str:
    return f"{tick:g}" if 0.01 <= tick < 1e4 else f"{tick:.0e}"


def render_plot(
    points: Sequence[PlotPoint], description: str, format_tick: Callable[[float], str] = _format_tick
) -> str:
    axis = _LogAxis.fit_points(points)
    spacing = (_WIDTH - _LEFT_MARGIN) / len(points)
    grid = "".join(_render_grid_line(axis.to_y(tick), format_tick(tick)) for tick in axis.iter_ticks())
    markers = "".join(_render_point(point, index, spacing, axis) for index, point in enumerate(points))
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{description}">{grid}{markers}</svg>'


def _render_grid_line(y: float, label: str) -> str:
    line = f'<path class="grid" d="M{_LEFT_MARGIN} {y}H{_WIDTH}"/>'
    return f'{line}<text x="{_LEFT_MARGIN - 8}" y="{y + 4}">{label}</text>'


def _render_point(point: PlotPoint, index: int, spacing: float, axis: _LogAxis) -> str:
    """The marker's size is limited by the `spacing` between two points."""
    x, dot_y, dash_y = _LEFT_MARGIN + (index + 0.5) * spacing, axis.to_y(point.value), axis.to_y(point.reference)
    half_width = min(8, max(0.6, 0.4 * spacing))
    css_class, radius = ("bad", 4.5) if point.is_highlighted else ("good", min(3.5, 1 + half_width))
    return (
        f'<g class="{css_class}"><title>{point.label}</title>'
        f'<path class="stem" d="M{x:.1f} {dot_y}V{dash_y}"/>'
        f'<path class="dash" d="M{x - half_width:.1f} {dash_y}h{2 * half_width:.1f}"/>'
        f'<circle cx="{x:.1f}" cy="{dot_y}" r="{radius:.1f}"/></g>'
    )
