"""A progress bar on standard error that appears after a delay, so that short commands show none."""

import contextlib
import sys
import time
from collections.abc import Iterator

import click

from bnfold.options import Progress

_DELAY_SECONDS = 0.7
_STEP_COUNT = 100
_ERASE_LAST_LINE = "\x1b[A\x1b[2K"


@contextlib.contextmanager
def show_progress_bar() -> Iterator[Progress]:
    """Yield a progress callback, and erase the bar on exit."""
    start_time, is_visible = time.monotonic(), False
    bar = click.progressbar(length=_STEP_COUNT, file=sys.stderr, show_eta=False)

    def update_bar(phase: str, fraction: float) -> None:
        nonlocal is_visible
        if time.monotonic() < start_time + _DELAY_SECONDS:
            return
        is_visible = True
        bar.label = phase
        bar.pos = min(_STEP_COUNT - 1, int(fraction * _STEP_COUNT))
        bar.render_progress()

    try:
        yield update_bar
    finally:
        if is_visible:
            bar.render_finish()
            click.echo(_ERASE_LAST_LINE, nl=False, err=True)
