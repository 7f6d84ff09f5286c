"""Writing the JUnit and HTML reports to their files."""

from collections.abc import Sequence
from pathlib import Path

from bnfold.errors import OutputError
from bnfold.options import ReportOptions
from bnfold.reports.model_report import AnyReport
from bnfold.storage import paths
from bnfold.storage.atomic_write import translate_write_errors
from bnfold.storage.reader import ModelSource, get_source_path, list_model_files

_HEADER_BYTES = 512  # both kinds of report name bnfold within them


def prepare_reports(options: ReportOptions, models: Sequence[ModelSource], protected_paths: set[Path]) -> None:
    """Raise OutputError if a report would overwrite a file of `models` or one of `protected_paths`.

    Remove earlier reports, which would still show their old verdict if this run failed before writing its own.
    """
    report_paths = [paths.resolve_links(path) for path in (options.junit, options.html) if path]
    if not report_paths:
        return
    inputs = protected_paths.union(*(list_model_files(path) for path in map(get_source_path, models) if path))
    if len(set(report_paths)) < len(report_paths) or inputs.intersection(report_paths):
        raise OutputError("a report would overwrite a model, a data file or the other report: choose another name")
    for path in filter(Path.is_file, report_paths):
        _remove_stale_report(path)


def write_reports(options: ReportOptions, *reports: AnyReport, is_batch: bool = False) -> None:
    """With `is_batch` the HTML page starts with a table of the models, even if there is only one."""
    if options.junit:
        from bnfold.reports.junit_report import render_junit

        _write_text(options.junit, render_junit(reports))
    if options.html:
        from bnfold.reports.html_report import render_batch_page, render_page

        _write_text(options.html, render_batch_page(reports) if is_batch else render_page(reports[0]))


def _remove_stale_report(path: Path) -> None:
    """Delete `path` only if bnfold wrote it."""
    with translate_write_errors(path):
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
        if b"bnfold" in header:
            path.unlink()


def _write_text(path: Path, text: str) -> None:
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
