"""The JSON document that `--json` prints. docs/ci.md describes its keys."""

import json
from collections.abc import Sequence
from typing import Any

from bnfold.display import to_json_value
from bnfold.errors import BnfoldError
from bnfold.reports.model_report import AnyReport, get_exit_code
from bnfold.results import Result
from bnfold.version import __version__


def render_json(command: str, report: AnyReport) -> str:
    return json.dumps({"command": command, **_get_fields(command, report)}, indent=2)


def render_batch_json(
    command: str, reports: Sequence[AnyReport], report_error: BnfoldError | None, exit_code: int
) -> str:
    """`report_error` is the failure to write a report file, if there was one."""
    failure_count = sum(report.failure is not None for report in reports)
    errors = [f"{failure_count} of {len(reports)} models failed"] if failure_count else []
    if report_error:
        errors.append(str(report_error))
    document = {
        "command": command,
        "ok": not errors,
        "exit_code": exit_code,
        "error": "; ".join(errors) or None,
        "models": [{"model": report.title, **_get_fields(command, report)} for report in reports],
    }
    return json.dumps(document, indent=2)


def _get_fields(command: str, report: AnyReport) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "ok": report.failure is None,
        "exit_code": get_exit_code([report]),
        "error": str(report.failure) if report.failure else None,
    }
    if isinstance(report.outcome, Result):
        fields.update(report.outcome.to_dict())
    elif report.outcome is not None:
        fields[command] = report.outcome.to_dict()
    if report.provenance:
        provenance = to_json_value(report.provenance)
        fields["provenance"] = {"bnfold_version": __version__, "providers": report.providers, **provenance}
    return fields
