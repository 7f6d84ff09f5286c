"""The layout and the colors of the terminal output."""

import shutil
import textwrap
from collections.abc import Iterator, Sequence

import click

from bnfold.reports import batch_table, summary
from bnfold.reports.formatting import escape_control_characters, format_count
from bnfold.reports.model_report import AnyReport, Outcome
from bnfold.results import Result

_LABEL_COLORS = {
    **dict.fromkeys(["Same", "Met"], "green"),
    **dict.fromkeys(["Different", "Missed", "Overflow"], "red"),
    **dict.fromkeys(["Unverified", "Note"], "yellow"),
}
_LABEL_WIDTH = 10
_COLUMN_GAP = "  "


def render_summary(command: str, outcome: Outcome, verbose: bool, wrap: bool) -> Iterator[str]:
    """Yield the labeled lines for one model or pair. With `wrap` they are wrapped to the terminal's width."""
    for label, line in summary.iter_rows(outcome, verbose, is_dry_run=command == "inspect"):
        yield _render_row(label, line, wrap)
    if command == "fold" and isinstance(outcome, Result):
        yield _render_row("Wrote", str(outcome.output or "nothing"), wrap)


def render_batch(command: str, reports: Sequence[AnyReport], verbose: bool, wrap: bool) -> Iterator[str]:
    """Yield the table of several models, preceded by the summary of each if `verbose`."""
    for report in reports if verbose else ():
        if report.outcome is not None:
            yield click.style(escape_control_characters(report.title), bold=True)
            yield from render_summary(command, report.outcome, verbose, wrap)
            yield ""
    headings, *rows, totals = _align_columns(batch_table.build_table(reports))
    yield click.style(headings, bold=True)
    yield from rows
    yield click.style(totals, bold=True)
    yield from _describe_outputs(reports)


def _render_row(label: str, line: str, wrap: bool) -> str:
    body = escape_control_characters(line)
    if wrap:
        indent = " " * _LABEL_WIDTH + _COLUMN_GAP
        width = max(40, shutil.get_terminal_size().columns - len(indent))
        body = f"\n{indent}".join(textwrap.wrap(body, width, break_long_words=False, break_on_hyphens=False))
    return click.style(label.rjust(_LABEL_WIDTH), fg=_LABEL_COLORS.get(label), bold=True) + _COLUMN_GAP + body


def _align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Left-align the first and the last column, and right-align the numeric columns between them."""
    cells = [list(map(escape_control_characters, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        _COLUMN_GAP.join([first.ljust(widths[0]), *map(str.rjust, numbers, widths[1:], strict=False), last])
        for first, *numbers, last in cells
    ]


def _describe_outputs(reports: Sequence[AnyReport]) -> Iterator[str]:
    results = [report.outcome for report in reports if isinstance(report.outcome, Result)]
    outputs = [result.output for result in results if result.output]
    if directories := {str(output.parent) for output in outputs}:
        location = min(directories) if len(directories) == 1 else f"{len(directories):,} directories"
        yield f"\nWrote {format_count(len(outputs), 'model')} into {escape_control_characters(location)}"
