"""The section of the HTML page for `compare`."""

import math
from collections.abc import Iterator, Sequence

from bnfold.accuracy_results import AccuracyReport, LayerAccuracy
from bnfold.reports.accuracy_summary import describe_layer, format_decibels, format_node_list, iter_accuracy_rows
from bnfold.reports.html_elements import escape_html, render_labeled_rows, render_table
from bnfold.reports.svg_plot import PlotPoint, render_plot

_MAX_PLOTTED_DB = 100  # a layer above it has only float32 rounding errors, and would compress the axis
_HEADINGS = ["Tensor", "Local", "Cumulative", "Overflows", "Nodes"]
_WORST_LAYER_COUNT = 10


def render_section(report: AccuracyReport) -> Iterator[str]:
    yield render_labeled_rows(iter_accuracy_rows(report._replace(layers=()), verbose=False))
    if not report.layers:
        return
    in_order = sorted(report.layers, key=lambda layer: layer.position)
    points = [
        PlotPoint(
            escape_html(describe_layer(layer)),
            _to_amplitude_ratio(layer.local_sqnr_db),
            _to_amplitude_ratio(layer.sqnr_db),
            layer is report.layers[0] or layer.non_finite_count > 0,
        )
        for layer in in_order
    ]
    yield "<h2>SQNR along the model</h2>"
    yield (
        '<p class="legend">From input to output; higher is better, and 6 dB is one bit. Dot: local, the layer alone. '
        "Dash: cumulative. Red: the worst layer, and overflows. A lossless layer is at the top edge.</p>"
    )
    yield render_plot(points, "SQNR of each layer", lambda ratio: f"{20 * math.log10(ratio):.0f} dB")
    yield _render_layers("Layers with the lowest local SQNR", report.layers[:_WORST_LAYER_COUNT])
    if len(in_order) > _WORST_LAYER_COUNT:
        yield _render_layers("All layers, in execution order", in_order)


def _to_amplitude_ratio(sqnr_db: float) -> float:
    return math.inf if sqnr_db > _MAX_PLOTTED_DB else 10 ** (sqnr_db / 20)


def _render_layers(title: str, layers: Sequence[LayerAccuracy]) -> str:
    rows = (
        [
            layer.tensor,
            format_decibels(layer.local_sqnr_db),
            format_decibels(layer.sqnr_db),
            f"{layer.non_finite_count:,}",
            format_node_list(layer),
        ]
        for layer in layers
    )
    return render_table(title, _HEADINGS, rows)
