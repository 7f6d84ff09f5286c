"""HTML fragments in which every cell is escaped."""

import html
from collections.abc import Iterable, Sequence

from bnfold.reports.formatting import Row, escape_control_characters

_MAX_EXPANDED_ROWS = 12


def escape_html(value: object) -> str:
    return html.escape(escape_control_characters(str(value)))


def render_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]], opened: bool = False) -> str:
    """Return a collapsible table, which is expanded if it is short or `opened`. Without rows, return ""."""
    body = ["<tr>" + "".join(f"<td>{escape_html(cell)}</td>" for cell in row) + "</tr>" for row in rows]
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    state = " open" if opened or len(body) <= _MAX_EXPANDED_ROWS else ""
    table = f"<table><tr>{head}</tr>{''.join(body)}</table>"
    return f"<details{state}><summary>{title} ({len(body)})</summary>{table}</details>" if body else ""


def render_labeled_rows(rows: Iterable[Row]) -> str:
    """Return summary rows as a table. The style is inline, because a notebook does not load page.css."""
    cells = (
        f'<tr><th>{escape_html(label)}</th><td style="text-align: left">{escape_html(line)}</td></tr>'
        for label, line in rows
    )
    return f'<table class="labeled">{"".join(cells)}</table>'
