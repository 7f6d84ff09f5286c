"""The HTML that a notebook shows for a result or an error: the terminal's summary, as a table."""

from bnfold.accuracy_results import AccuracyReport
from bnfold.check_results import Check
from bnfold.display import render_html
from bnfold.errors import BnfoldError
from bnfold.reports import summary
from bnfold.reports.html_elements import render_labeled_rows
from bnfold.results import Bench, Result


@render_html.register
def render_outcome(outcome: Result | Check | Bench | AccuracyReport) -> str:
    rows = list(summary.iter_rows(outcome))
    if isinstance(outcome, Check) and not outcome.ok:
        rows.append(("Reason", outcome.reason))
    if isinstance(outcome, Result) and outcome.output:
        rows.append(("Wrote", str(outcome.output)))
    return render_labeled_rows(rows)


@render_html.register
def render_error(error: BnfoldError) -> str:
    rows = [(type(error).__name__, str(error))]
    if error.result is not None:
        rows += summary.iter_rows(error.result)
    return render_labeled_rows(rows)
