import io
import re
import sys

import pytest

from bnfold.cli import progress_bar


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(("delay", "shown"), [(0, True), (1e9, False)])
def test_progress_bar_appears_after_delay_and_is_erased(delay, shown, monkeypatch):
    monkeypatch.setattr(progress_bar, "_DELAY_SECONDS", delay)
    monkeypatch.setattr(sys, "stderr", Terminal())
    with progress_bar.show_progress_bar() as update:
        update("Writing", 0.9)
        update("Checking", 0.25)
    written = sys.stderr.getvalue()
    assert bool(re.search(r"Writing.*90%.*Checking.*25%.*\n\x1b\[A\x1b\[2K$", written)) == bool(written) == shown
