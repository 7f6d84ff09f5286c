"""The rows that describe a check, for the terminal and for the HTML report."""

import enum
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bnfold.check_results import Check, Comparison, Run
from bnfold.reports.formatting import format_count, format_shapes

_MAX_LISTED_NODES = 8
_METHOD_DESCRIPTIONS = {
    "affine": "{} as affine maps",
    "rescaled": "{} up to a scale that a later layer undoes",
    "sampled": "{} by sampling",
    "deployed": "{} also with int8 kernels",
}
_SOURCE_ADJECTIVES = {"supplied": "supplied ", "random": "random ", "mixed": "partly random ", "": ""}


class RowKind(enum.Enum):
    """Each value is the label of its rows."""

    VERDICT = "Verdict"
    DETAIL = ""
    ORIGINAL = "Original"
    CANDIDATE = "Second"
    ATTRIBUTE = "Attribute"
    COMPARED = "Compared"
    WIDENED = "Widened"
    INPUTS = "Inputs"
    NOTE = "Note"


class CheckRow(NamedTuple):
    kind: RowKind
    text: str


def iter_check_rows(check: Check, verbose: bool) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each row. The verdict labels the first provider."""
    verdict_label = check.verdict.capitalize()
    for kind, text in iter_typed_rows(check, verbose):
        yield verdict_label if kind is RowKind.VERDICT else kind.value, text
        verdict_label = ""


def iter_typed_rows(check: Check, verbose: bool) -> Iterator[CheckRow]:
    for run in check.runs:
        fallback = "the models are identical, node for node" if check.ok else "no values could be compared"
        yield CheckRow(RowKind.VERDICT, f"on {run.provider}: {_describe_errors(run) or fallback}")
        for comparison in run.sites + run.outputs if verbose else ():
            marker = "" if comparison.ok else "  DIFFERS"
            yield CheckRow(RowKind.DETAIL, f"{comparison.tensor}: {describe_comparison(comparison)}{marker}")
    if check.runs:
        failures = (comparison for run in check.runs for comparison in run.sites if not comparison.ok)
        yield from _iter_region_rows(next(failures, None), verbose)
        if coverage := _describe_coverage(check.runs[0]):
            yield CheckRow(RowKind.COMPARED, coverage)
        yield from (CheckRow(RowKind.WIDENED, text) for run in check.runs for text in _iter_allowances(run))
        samples = format_count(check.samples, f"{_SOURCE_ADJECTIVES[check.input_source]}sample")
        yield CheckRow(RowKind.INPUTS, f"{samples} of {', then '.join(map(format_shapes, check.shapes))}")
    yield from (CheckRow(RowKind.NOTE, note) for note in check.notes)


def describe_comparison(comparison: Comparison) -> str:
    if comparison.remark:
        return comparison.remark
    channel = "" if comparison.channel is None else f" in channel {comparison.channel}"
    details = "; ".join(filter(None, [comparison.method, comparison.probe, comparison.allowance]))
    numbers = f"relative error {comparison.error:.1e}{channel}, tolerance {comparison.tolerance:.1e}"
    return f"{numbers} ({details})" if details else numbers


def _describe_errors(run: Run) -> str:
    sites = [comparison for comparison in run.sites if comparison.method != "deployed" or not comparison.ok]
    groups = (sites, "changed site"), (run.outputs, "output")
    return ", ".join(_describe_largest_error(comparisons, noun) for comparisons, noun in groups if comparisons)


def _describe_largest_error(comparisons: Sequence[Comparison], noun: str) -> str:
    worst = max(comparisons, key=lambda entry: (not entry.ok, entry.tolerance < math.inf, entry.error))
    subject = format_count(len({entry.tensor for entry in comparisons}), noun)
    if worst.remark:
        return f"{worst.mismatch} mismatch in {subject}"
    tolerance = "no tolerance applies" if worst.tolerance == math.inf else f"tolerance {worst.tolerance:.1e}"
    return f"max relative error {worst.error:.1e} in {subject} ({tolerance})"


def _iter_region_rows(failure: Comparison | None, verbose: bool) -> Iterator[CheckRow]:
    """Yield the nodes that compute the first site that fails."""
    if failure is None or not (failure.original_nodes or failure.candidate_nodes):
        return
    for kind, nodes in (RowKind.ORIGINAL, failure.original_nodes), (RowKind.CANDIDATE, failure.candidate_nodes):
        listed = nodes if verbose else nodes[-_MAX_LISTED_NODES:]
        omitted = [format_count(len(nodes) - len(listed), "earlier node")] * (len(listed) < len(nodes))
        yield CheckRow(kind, ", ".join([*omitted, *listed]) or "no node")
    yield from (CheckRow(RowKind.ATTRIBUTE, text) for text in failure.attribute_differences)


def _describe_coverage(run: Run) -> str:
    counts = Counter(comparison.method for comparison in run.sites)
    parts = [text.format(f"{counts[method]:,}") for method, text in _METHOD_DESCRIPTIONS.items() if counts[method]]
    parts += [f"{run.identical:,} identical"] * bool(run.identical)
    parts += [f"{run.skipped:,} skipped after the first failure (-v checks all)"] * bool(run.skipped)
    return f"sites: {', '.join(parts)}" if parts else ""


def _iter_allowances(run: Run) -> Iterator[str]:
    widened = [entry for entry in run.sites + run.outputs if entry.allowance and entry.tolerance < math.inf]
    for reason, count in Counter(entry.allowance for entry in widened).items():
        widest = max((entry for entry in widened if entry.allowance == reason), key=lambda entry: entry.tolerance)
        others = f" and less at {count - 1:,} more" if count > 1 else ""
        yield f"to {widest.tolerance:.1e} at '{widest.tensor}'{others}: {reason}"
