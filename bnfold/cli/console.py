"""What the command line prints, and its exit code."""

import contextlib
import sys
from collections.abc import Iterator, Sequence

import click

from bnfold.cli.progress_bar import show_progress_bar
from bnfold.errors import BnfoldError, InternalError, OutputError
from bnfold.options import Progress, ignore_progress
from bnfold.reports import terminal
from bnfold.reports.formatting import escape_control_characters
from bnfold.reports.model_report import AnyReport, ModelReport, get_exit_code


class Console:
    """The output of one `command`. Reports are printed once the progress bar has been erased."""

    def __init__(self, command: str, as_json: bool = False, verbosity: int = 0, quiet: bool = False) -> None:
        self.command, self.as_json, self.verbosity, self.quiet = command, as_json, verbosity, quiet
        self._report: AnyReport = ModelReport("")  # in a batch, it holds only the failure to write a report file
        self._batch_reports: Sequence[AnyReport] = ()

    def set_report(self, report: AnyReport) -> None:
        self._report = report

    def set_batch_reports(self, reports: Sequence[AnyReport], report_error: OutputError | None) -> None:
        self._batch_reports, self._report = reports, ModelReport("", failure=report_error)

    @contextlib.contextmanager
    def run_command(self) -> Iterator[Progress]:
        """Yield a progress callback. Afterwards print the reports that were set, or the error raised, and exit."""
        try:
            with self._show_progress() as progress:
                yield progress
        except BnfoldError as error:
            self._report = ModelReport("", error.result, error)
        exit_code = get_exit_code([*self._batch_reports, self._report])
        if self.as_json:
            self._print_json(exit_code)
        elif not self.quiet:
            self._print_text()
        for report in self._batch_reports:
            self.print_error(report.failure, report.title)
        self.print_error(self._report.failure)
        sys.exit(exit_code)

    def print_error(self, error: BnfoldError | None, model_name: str = "") -> None:
        """Print `error` as one line, prefixed with `model_name` unless the message contains it."""
        if error is None:
            return
        message = str(error) if model_name in str(error) else f"{model_name}: {error}"
        if isinstance(error, InternalError) and self.verbosity:
            for line in error.traceback.splitlines():
                click.echo(escape_control_characters(line), err=True)
            message += "; please report it"
        elif isinstance(error, InternalError):
            message += "; please report it with the traceback that -v prints"
        click.echo(f"{click.style('error:', fg='red')} {escape_control_characters(message)}", err=True)

    def _show_progress(self) -> contextlib.AbstractContextManager[Progress]:
        """Standard error shows the debug log with -vv, and otherwise a progress bar if it is a terminal."""
        if self.verbosity > 1:
            return _show_debug_log()
        if sys.stderr.isatty() and not self.quiet:
            return show_progress_bar()
        return contextlib.nullcontext(ignore_progress)

    def _print_json(self, exit_code: int) -> None:
        from bnfold.reports.json_report import render_batch_json, render_json

        if self._batch_reports:
            click.echo(render_batch_json(self.command, self._batch_reports, self._report.failure, exit_code))
        else:
            click.echo(render_json(self.command, self._report))

    def _print_text(self) -> None:
        verbose, wrap = self.verbosity > 0, sys.stdout.isatty()
        if self._batch_reports:
            click.echo("\n".join(terminal.render_batch(self.command, self._batch_reports, verbose, wrap)))
        elif self._report.outcome is not None:
            for line in terminal.render_summary(self.command, self._report.outcome, verbose, wrap):
                click.echo(line)


@contextlib.contextmanager
def translate_stream_errors() -> Iterator[None]:
    """Convert OSError to OutputError. The pipeline raises no OSError, so any comes from a standard stream."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot print: {error.strerror}") from None


@contextlib.contextmanager
def _show_debug_log() -> Iterator[Progress]:
    import logging

    logger, handler = logging.getLogger("bnfold"), logging.StreamHandler()
    previous_level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield ignore_progress
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
