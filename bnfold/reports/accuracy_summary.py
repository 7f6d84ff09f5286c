"""The results of `compare` as text: summary rows, and the cells of its tables."""

import json
import math
from collections.abc import Iterator

from bnfold.accuracy_results import AccuracyReport, LayerAccuracy, OutputAccuracy
from bnfold.reports.formatting import Row, format_count, format_names

OUTPUT_HEADINGS = ["Output", "SQNR", "Cosine", "Max error", "Top-1 agreement", "Top-1 accuracy"]
_MAX_LAYER_ROWS = 5


def iter_accuracy_rows(report: AccuracyReport, verbose: bool) -> Iterator[Row]:
    yield "Data", f"{format_count(report.sample_count, 'sample')} on {report.provider}"
    for output in report.outputs:
        name, sqnr, cosine, max_error, agreement, accuracy = format_output(output)
        metrics = f"SQNR {sqnr}, cosine similarity {cosine}, max error {max_error}"
        if output.max_absolute_error == math.inf:
            metrics = "its shape differs between the models"
        yield "Output", f"{name}: {_describe_non_finite(output.non_finite_count) or metrics}"
        if agreement:
            yield "", f"top-1 agreement {agreement}" + (accuracy and f", accuracy {accuracy}")
    yield from _iter_layer_rows(report.layers, verbose)
    for note in report.notes:
        yield "Note", note
    for threshold in report.thresholds:
        yield "Met" if threshold.ok else "Missed", threshold.format_message()


def format_output(output: OutputAccuracy) -> list[str]:
    """Return the cells under OUTPUT_HEADINGS. A metric that does not apply is empty."""
    return [
        output.name,
        format_decibels(output.sqnr_db),
        f"{output.cosine_similarity:.6f}",
        f"{output.max_absolute_error:.3g}",
        "" if output.top1_agreement is None else f"{output.top1_agreement:.2%}",
        "" if output.top1_drop is None else f"{output.reference_top1:.2%} -> {output.candidate_top1:.2%}",
    ]


def format_decibels(value: float) -> str:
    return f"{value:.1f} dB"


def describe_layer(layer: LayerAccuracy) -> str:
    sqnr = f"{format_decibels(layer.local_sqnr_db)} local, {format_decibels(layer.sqnr_db)} cumulative"
    return f"{_describe_non_finite(layer.non_finite_count) or sqnr}: {layer.tensor}"


def _iter_layer_rows(layers: tuple[LayerAccuracy, ...], verbose: bool) -> Iterator[Row]:
    if not layers:
        return
    shown = layers if verbose else layers[:_MAX_LAYER_ROWS]
    hint = "; -v lists all" if len(shown) < len(layers) else ""
    yield "Layers", f"{len(layers):,}, from the lowest local SQNR, each with its nodes{hint}"
    for layer in shown:
        yield "", f"{describe_layer(layer)} {format_node_list(layer)}"
    if overflows := [layer.tensor for layer in layers if layer.non_finite_count]:
        yield "Overflow", f"in {format_count(len(overflows), 'layer')}: {format_names(overflows)}"


def format_node_list(layer: LayerAccuracy) -> str:
    """Return the node names as a list that can be pasted into Python or JSON."""
    return json.dumps(layer.nodes, ensure_ascii=False)


def _describe_non_finite(count: int) -> str:
    return format_count(count, "NaN or infinite element") if count else ""
