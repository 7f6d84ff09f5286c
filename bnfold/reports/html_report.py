"""The HTML report: one page with no scripts and no external resources."""

from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

from bnfold.accuracy_results import AccuracyReport
from bnfold.reports import accuracy_html, batch_table, check_html, summary
from bnfold.reports.formatting import format_count
from bnfold.reports.html_elements import escape_html, render_labeled_rows, render_table
from bnfold.reports.model_report import AnyReport
from bnfold.reports.svg_plot import PlotPoint, render_plot
from bnfold.results import Balanced, Folded, Kept, Result

_MAX_SPREAD_GROWTH = 4  # two bits under per-tensor quantization; a layer beyond it is highlighted


def render_page(report: AnyReport) -> str:
    return _render_document(report.title, _render_sections(report))


def render_batch_page(reports: Sequence[AnyReport]) -> str:
    """Return a table of the models, followed by a section for each, which is expanded if that model failed."""
    failure_count = sum(report.failure is not None for report in reports)
    title = format_count(len(reports), "model")
    header = ("different", f"{failure_count:,} of {title} failed") if failure_count else ("same", "No model failed")
    headings, *rows, _ = batch_table.build_table(reports)
    parts = [_render_header(*header), render_table("Models", headings, rows, opened=True)]
    for report in reports:
        state = " open" if report.failure else ""
        parts.append(f'<details class="model"{state}><summary>{escape_html(report.title)}</summary>')
        parts += [*_render_sections(report), "</details>"]
    return _render_document(title, parts)


def _render_document(title: str, body: Iterable[str]) -> str:
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f"<title>bnfold: {escape_html(title)}</title>",
        f"<style>{resources.files(__package__).joinpath('page.css').read_text()}</style>",
        f"<h1>bnfold: {escape_html(title)}</h1>",
        *body,
    ]
    return "\n".join(parts) + "\n</html>\n"


def _render_sections(report: AnyReport) -> Iterator[str]:
    result = report.outcome if isinstance(report.outcome, Result) else None
    yield _render_header(report.status.css_class, report.status.headline, _iter_header_sentences(report))
    if result:
        yield render_labeled_rows(summary.iter_change_rows(result))
    if isinstance(report.outcome, AccuracyReport):
        yield from accuracy_html.render_section(report.outcome)
    if report.check is not None:
        yield from check_html.render_section(report.check)
    yield from _render_spreads("Channel ranges in each modified layer", report.weight_spreads)
    if result:
        yield from _render_spreads("The effect of balancing alone", result.balanced)
        yield from _render_node_tables(result)
    if report.provenance:
        yield "<h2>Provenance</h2>"
        yield render_labeled_rows(summary.iter_provenance_rows(report))


def _iter_header_sentences(report: AnyReport) -> Iterator[str]:
    if report.check is not None:
        yield from (line[0].upper() + line[1:] for line in check_html.iter_sentences(report.check) if line)
    elif report.failure:
        yield str(report.failure)


def _render_header(css_class: str, headline: str, sentences: Iterable[str] = ()) -> str:
    paragraphs = "".join(f"<p>{escape_html(sentence)}</p>" for sentence in sentences)
    return f'<header class="{css_class}"><strong>{headline}</strong>{paragraphs}</header>'


def _render_spreads(title: str, layers: Sequence[Balanced]) -> Iterator[str]:
    if not layers:
        return
    points = [
        PlotPoint(
            escape_html(f"{layer}: {before:.1f} to {after:.1f}"), after, before, after > _MAX_SPREAD_GROWTH * before
        )
        for layer, before, after in layers
    ]
    highlighted = format_count(sum(point.is_highlighted for point in points), "layer")
    yield f"<h2>{title}</h2>"
    yield (
        '<p class="legend">The ratio of the maximum to the median output channel range. Dash: before. Dot: after. '
        "Each doubling costs the median channel one bit under per-tensor quantization. "
        f"The ratio grew more than {_MAX_SPREAD_GROWTH} times in {highlighted}.</p>"
    )
    yield render_plot(points, title)
    ranked = sorted(layers, key=lambda layer: layer.before / layer.after)
    rows = ([layer, f"{before:.1f}", f"{after:.1f}", f"{after / before:.2g}x"] for layer, before, after in ranked)
    yield render_table("Layers, by growth of the ratio", ["Layer", "Before", "After", "Growth"], rows)


def _render_node_tables(result: Result) -> Iterator[str]:
    replaced = [[record.node, summary.REPLACEMENTS[record.spelling], record.reason] for record in result.respelled]
    merged = [[record.into, len(record.branches), ", ".join(record.branches)] for record in result.merged]
    tables = [
        _render_reasons("Kept BatchNorms", result.kept, opened=True),
        render_table("Replaced BatchNorms", ["Node", "Replacement", "Reason"], replaced),
        _render_destinations("Folded BatchNorms", result.folded),
        _render_destinations("Other folded scales and shifts", result.absorbed),
        render_table("Merged branches", ["Into", "Count", "From"], merged),
        _render_reasons("Sums whose branches were not merged", result.unmerged, opened=False),
    ]
    if any(tables):
        yield "<h2>Nodes</h2>"
        yield from tables


def _render_reasons(title: str, records: Sequence[Kept], opened: bool) -> str:
    rows = ([record.node, record.code, record.reason] for record in records)
    return render_table(title, ["Node", "Code", "Reason"], rows, opened)


def _render_destinations(title: str, records: Sequence[Folded]) -> str:
    rows = ([record.node, record.op, summary.describe_destination(record)] for record in records)
    return render_table(title, ["Node", "Operator", "Destination"], rows)
