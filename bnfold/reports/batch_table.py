"""The table of several models, for the terminal and the HTML report."""

import itertools
from collections.abc import Iterator, Sequence

from bnfold.accuracy_results import AccuracyReport
from bnfold.reports.accuracy_summary import OUTPUT_HEADINGS, format_decibels, format_output
from bnfold.reports.formatting import format_count, format_size
from bnfold.reports.model_report import AnyReport
from bnfold.results import Result

type Cells = dict[str, str]  # by heading

_FOLD_HEADINGS = ["BatchNorms", "Folded", "Kept", "Layers merged", "New size"]
_HEADINGS = ["Model", *_FOLD_HEADINGS, *OUTPUT_HEADINGS, "Worst layer", "Outcome"]


def build_table(reports: Sequence[AnyReport]) -> list[list[str]]:
    """Return the headings, the rows of each model, and the totals. A column with no value is omitted."""
    rows = [
        {"Model": report.title, **cells, "Outcome": report.status.label}
        for report in reports
        for cells in _iter_model_cells(report)
    ]
    failure_count = sum(report.failure is not None for report in reports)
    outcome = f"{failure_count:,} failed" if failure_count else "all ok"
    rows.append({"Model": format_count(len(reports), "model"), **_sum_results(reports), "Outcome": outcome})
    headings = [heading for heading in _HEADINGS if any(row.get(heading) for row in rows)]
    return [headings, *([row.get(heading, "") for heading in headings] for row in rows)]


def _iter_model_cells(report: AnyReport) -> Iterator[Cells]:
    """A candidate of `compare` has a row for each output."""
    if not isinstance(report.outcome, AccuracyReport):
        yield _sum_results([report])
        return
    worst = [f"{layer.tensor} ({format_decibels(layer.local_sqnr_db)})" for layer in report.outcome.layers[:1]]
    for output, layer in itertools.zip_longest(report.outcome.outputs, worst):
        yield {**dict(zip(OUTPUT_HEADINGS, format_output(output), strict=True)), "Worst layer": layer or ""}


def _sum_results(reports: Sequence[AnyReport]) -> Cells:
    results = [report.outcome for report in reports if isinstance(report.outcome, Result)]
    if not results:
        return {}
    counts = [(r.batch_norms, len(r.folded), len(r.kept), len(r.merged), r.size_after) for r in results]
    *totals, size = map(sum, zip(*counts, strict=True))
    return dict(zip(_FOLD_HEADINGS, [*(f"{total:,}" for total in totals), format_size(size)], strict=True))
