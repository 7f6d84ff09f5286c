"""The check's section of the HTML report."""

from collections.abc import Iterator

from bnfold.check_results import Check, Comparison
from bnfold.reports.check_summary import RowKind, describe_comparison, iter_typed_rows
from bnfold.reports.html_elements import escape_html, render_table
from bnfold.reports.svg_plot import PlotPoint, render_plot

_HEADINGS = ["Tensor", "Method", "Channel", "Error", "Tolerance", "Allowance", "Result"]
_LEGEND = (
    '<p class="legend">A site is the tensor at which a changed region ends; they run from input to output. '
    "Dot: the error in its worst channel, as a fraction of that channel's range. Dash: the tolerance.</p>"
)


def iter_sentences(check: Check) -> Iterator[str]:
    """Yield the plain text of the page's header."""
    yield check.reason
    for kind, text in iter_typed_rows(check, verbose=False):
        yield text if kind in (RowKind.VERDICT, RowKind.NOTE) else f"{kind.value}: {text}"


def render_section(check: Check) -> Iterator[str]:
    for run in check.runs:
        yield f"<h2>Error at each site on {escape_html(run.provider)}</h2>"
        if run.sites:
            yield _LEGEND
            yield render_plot(list(map(_create_point, run.sites)), "Error against tolerance at each site")
        failures = (_create_row(comparison) for comparison in run.sites if not comparison.ok)
        yield render_table("Sites that differ", _HEADINGS, failures, opened=True)
        yield render_table("All sites", _HEADINGS, map(_create_row, run.sites))
        yield render_table("Outputs, end to end", _HEADINGS, map(_create_row, run.outputs))


def _create_point(comparison: Comparison) -> PlotPoint:
    title = escape_html(f"{comparison.tensor}: {describe_comparison(comparison)}")
    return PlotPoint(title, comparison.error, comparison.tolerance, not comparison.ok)


def _create_row(comparison: Comparison) -> list[object]:
    channel = "all" if comparison.channel is None else comparison.channel
    numbers = f"{comparison.error:.1e}", f"{comparison.tolerance:.1e}"
    result = "ok" if comparison.ok else comparison.remark or "differs"
    return [comparison.tensor, comparison.method, channel, *numbers, comparison.allowance, result]
