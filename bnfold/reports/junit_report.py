"""The JUnit XML report: a suite for each model, with a case for the verdict and for each comparison."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from bnfold.accuracy_results import AccuracyReport
from bnfold.check_results import Run
from bnfold.errors import UnfoldedError
from bnfold.reports import accuracy_summary, check_summary, summary
from bnfold.reports.formatting import escape_control_characters
from bnfold.reports.model_report import AnyReport, JunitElement

_COUNT_ATTRIBUTES = {"failures": "failure", "errors": "error", "skipped": "skipped"}
_TIME = "0"  # cases are not timed, but dorny/test-reporter shows "NaNms" without the attribute


class _TestCase(NamedTuple):
    """One test case. It passed if `status_element` is None."""

    group: str
    name: str
    message: str
    status_element: JunitElement | None


def render_junit(reports: Sequence[AnyReport]) -> str:
    root = ElementTree.Element("testsuites", time=_TIME)
    for report in reports:
        # CI servers identify a case by class and name. Models share tensor names, so each has its own class.
        _add_suite(root, report, "bnfold" if len(reports) == 1 else f"bnfold.{report.title}")
    _deduplicate_names(root)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _add_element(parent: ElementTree.Element, tag: str, **attributes: str) -> ElementTree.Element:
    escaped = {name: escape_control_characters(value) for name, value in attributes.items()}
    return ElementTree.SubElement(parent, tag, escaped)


def _add_suite(root: ElementTree.Element, report: AnyReport, class_prefix: str) -> None:
    cases = list(_iter_cases(report))
    suite = _add_element(root, "testsuite", name=f"bnfold {report.title}", tests=str(len(cases)), time=_TIME)
    for attribute, tag in _COUNT_ATTRIBUTES.items():
        suite.set(attribute, str(sum(case.status_element == tag for case in cases)))
    if report.provenance:
        properties = _add_element(suite, "properties")
        for name, value in summary.iter_provenance_rows(report):
            _add_element(properties, "property", name=name, value=value)
    for case in cases:
        element = _add_element(suite, "testcase", classname=f"{class_prefix}.{case.group}", name=case.name, time=_TIME)
        message = escape_control_characters(case.message)
        if case.status_element:
            _add_element(element, case.status_element, message=message).text = message  # GitLab shows only the text
        elif message:
            _add_element(element, "system-out").text = message


def _deduplicate_names(root: ElementTree.Element) -> None:
    """Number the repeats of a test name within a class, since GitLab keeps only the first case with a name."""
    counts: Counter[tuple[str, str]] = Counter()
    for element in root.iter("testcase"):
        key = element.attrib["classname"], element.attrib["name"]
        while key in counts:
            counts[key] += 1
            key = key[0], f"{key[1]} ({counts[key]})"
        counts[key] = 1
        element.set("name", key[1])


def _iter_cases(report: AnyReport) -> Iterator[_TestCase]:
    if isinstance(report.failure, UnfoldedError):
        for kept in report.failure.result.kept:
            yield _TestCase("require-all", kept.node, kept.reason, "failure")
    yield _TestCase("verdict", report.title, _describe_verdict(report), report.status.junit_element)
    if isinstance(report.outcome, AccuracyReport):
        yield from _iter_accuracy_cases(report.outcome)
    if report.check is not None:
        for run in report.check.runs:
            yield from _iter_comparison_cases(run)


def _describe_verdict(report: AnyReport) -> str:
    if report.failure:
        return str(report.failure)
    return report.status.headline if report.check is None else report.check.reason or "; ".join(report.check.notes)


def _iter_comparison_cases(run: Run) -> Iterator[_TestCase]:
    for kind, comparisons in ("site", run.sites), ("output", run.outputs):
        for comparison in comparisons:
            message = check_summary.describe_comparison(comparison)
            yield _TestCase(f"{run.provider}.{kind}", comparison.tensor, message, None if comparison.ok else "failure")


def _iter_accuracy_cases(report: AccuracyReport) -> Iterator[_TestCase]:
    lines = (f"{label} {line}".strip() for label, line in accuracy_summary.iter_accuracy_rows(report, verbose=False))
    yield _TestCase(report.provider, "metrics", "; ".join(lines), None)
    for threshold in report.thresholds:
        group, message = f"{report.provider}.{threshold.name}", threshold.format_message()
        yield _TestCase(group, threshold.output, message, None if threshold.ok else "failure")
