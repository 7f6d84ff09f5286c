"""The labeled rows that summarize an outcome in the terminal, the HTML report and notebooks."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from bnfold.accuracy_results import AccuracyReport
from bnfold.check_results import Check
from bnfold.reports.accuracy_summary import iter_accuracy_rows
from bnfold.reports.check_summary import iter_check_rows
from bnfold.reports.formatting import Row, format_count, format_names, format_shapes, format_size
from bnfold.reports.model_report import AnyReport, Outcome
from bnfold.results import Bench, Folded, Kept, Latency, Respelled, Result, Timing
from bnfold.version import __version__

REPLACEMENTS = {"conv": "a depthwise Conv", "mul-add": "Mul and Add"}
_NAME_OR_NUMBER = r"(?s)(?<!\w)'.*?'(?!\w)|\b\d[\d.,e+-]*"
_DIRECTIONS = {
    "backward": "backward into",
    "forward": "forward into",
    "split": "scale and shift separately, into",
    "merged": "merged with its branch into",
}


def iter_rows(outcome: Outcome, verbose: bool = False, is_dry_run: bool = False) -> Iterator[Row]:
    if isinstance(outcome, Check):
        yield from _iter_verdict_rows(outcome, verbose)
    elif isinstance(outcome, AccuracyReport):
        yield from iter_accuracy_rows(outcome, verbose)
    elif isinstance(outcome, Bench):
        for timing in outcome.timings:
            yield from _iter_timing_rows(timing, verbose)
    else:
        yield from iter_change_rows(outcome, verbose, is_dry_run)
        if outcome.check is not None:
            yield from _iter_verdict_rows(outcome.check, verbose)
        elif outcome.output:
            yield "Unchecked", "the folded model was not compared with the original"


def iter_change_rows(result: Result, verbose: bool = False, is_dry_run: bool = False) -> Iterator[Row]:
    """Yield the rows for what was rewritten and what was kept, without the verdict."""
    yield "Would fold" if is_dry_run else "Folded", _describe_folded_count(result)
    yield from _iter_destination_rows(result.folded if verbose else ())
    if result.absorbed:
        count = format_count(len(result.absorbed), "other constant scale or shift", "other constant scales and shifts")
        yield "", f"and {count}: {format_names([record.node for record in result.absorbed], 1)}"
        yield from _iter_destination_rows(result.absorbed if verbose else ())
    yield from _iter_merged_rows(result, verbose, "And merge" if is_dry_run else "Merged")
    yield from _iter_balanced_rows(result, verbose)
    yield from _iter_replaced_rows(result, verbose)
    yield from _iter_kept_rows(result, verbose, is_dry_run)
    for remark in result.remarks:
        yield "Note", remark
    yield "Size", f"{format_size(result.size_before)} -> {format_size(result.size_after)}"


def iter_provenance_rows(report: AnyReport) -> Iterator[Row]:
    """Yield the versions, the providers, and the path and SHA-256 of each model file."""
    assert report.provenance
    yield "bnfold", __version__
    if report.provenance.onnxruntime_version:
        yield "onnxruntime", report.provenance.onnxruntime_version
    if report.providers:
        yield "providers", ", ".join(report.providers)
    for model in report.provenance.models:
        yield model.role, f"{model.path or '(in memory)'} sha256:{model.sha256}"
        for location, sha256 in model.data_files.items():
            yield f"{model.role} data", f"{location} sha256:{sha256}"


def describe_destination(folded: Folded) -> str:
    if folded.how == "constant":
        return "precomputed, since its input is constant"
    if not folded.into:
        return "removed, since it has no effect"
    return f"{_DIRECTIONS[folded.how]} {format_names(folded.into)}"


def _iter_verdict_rows(check: Check, verbose: bool) -> Iterator[Row]:
    if check.ok and not check.runs:
        yield "Same", check.reason
    yield from iter_check_rows(check, verbose)


def _describe_folded_count(result: Result) -> str:
    if not result.batch_norms:
        has_other_changes = result.absorbed or result.merged or result.balanced
        return "no BatchNorm: the model has none" if has_other_changes else "nothing: the model has no BatchNorm"
    line = f"{len(result.folded):,} of {format_count(result.batch_norms, 'BatchNorm')}"
    records: list[Folded | Kept] = [*result.folded, *result.kept]
    decomposed_count = sum(record.op != "BatchNormalization" for record in records)
    if decomposed_count == result.batch_norms:
        return f"{line}, written as Mul and Add"
    if decomposed_count:
        return f"{line}, of which the model has {decomposed_count:,} written as Mul and Add"
    return line


def _iter_destination_rows(records: Iterable[Folded]) -> Iterator[Row]:
    for record in records:
        yield "", f"{record.node}: {describe_destination(record)}"


def _iter_merged_rows(result: Result, verbose: bool, label: str) -> Iterator[Row]:
    if not result.merged:
        return
    branch_count = sum(len(merged.branches) + 1 for merged in result.merged)
    yield label, f"{branch_count:,} parallel branches into {format_count(len(result.merged), 'layer')}"
    for merged in result.merged if verbose else ():
        yield "", f"{merged.into} absorbs {', '.join(merged.branches)}"


def _iter_balanced_rows(result: Result, verbose: bool) -> Iterator[Row]:
    if not result.balanced:
        return
    count = format_count(len(result.balanced), "layer")
    before = max(layer.before for layer in result.balanced)
    after = max(layer.after for layer in result.balanced)
    yield "Balanced", f"{count} for int8: max/median channel range {before:,.1f} -> {after:,.1f}"
    for layer in result.balanced if verbose else ():
        yield "", f"{layer.layer}: {layer.before:,.1f} -> {layer.after:,.1f}"


def _iter_replaced_rows(result: Result, verbose: bool) -> Iterator[Row]:
    for spelling, count in Counter(record.spelling for record in result.respelled).items():
        yield "Replaced", f"{format_count(count, 'unfoldable BatchNorm')} with {REPLACEMENTS[spelling]}"
    for record in result.respelled if verbose else ():
        yield "", _format_reason(record)


def _iter_kept_rows(result: Result, verbose: bool, is_dry_run: bool) -> Iterator[Row]:
    for label, records in ("Kept", result.kept), ("Not merged", result.unmerged):
        lines = map(_format_reason, records) if verbose else _group_reasons(records)
        for index, line in enumerate(lines):
            yield "" if index else label, line
    if is_dry_run:
        for (op, reason), count in Counter((record.op, record.reason) for record in result.per_example).items():
            yield "Left", f"{count:,} {op}: {reason}"


def _format_reason(record: Kept | Respelled) -> str:
    return f"{record.node} [{record.code}]: {record.reason}"


def _group_reasons(records: Sequence[Kept]) -> Iterator[str]:
    """Yield one line for all records whose reasons differ only in names and numbers."""
    groups: dict[tuple[str, str], list[Kept]] = defaultdict(list)
    for record in records:
        groups[record.code, re.sub(_NAME_OR_NUMBER, "", record.reason)].append(record)
    for first, *others in groups.values():
        yield _format_reason(first) + (f" (and {len(others):,} more like it; see -v)" if others else "")


def _iter_timing_rows(timing: Timing, verbose: bool) -> Iterator[Row]:
    run_count = format_count(timing.pairs, "run")
    yield "Provider", f"{timing.provider}, {run_count} of each on {format_shapes(timing.inputs)}"
    yield "Original", _format_latency(timing.original)
    yield "Folded", _format_latency(timing.folded)
    for model, nodes in zip(("original", "folded model"), timing.on_cpu, strict=True):
        if nodes:
            yield "On the CPU", f"of the {model}: {', '.join(nodes) if verbose else format_names(nodes)}"
    low, high = timing.speed_up_interval
    interval = f"99% confidence interval {low:.2f}x to {high:.2f}x"
    if timing.within_noise:
        yield "Result", f"no significant difference in speed ({interval})"
    else:
        yield "Result", f"the folded model is {timing.speed_up:.2f}x as fast ({interval})"


def _format_latency(latency: Latency) -> str:
    median, low, high = (f"{1000 * seconds:.4g}" for seconds in latency)
    return f"{median} ms median (quartiles {low} to {high})"
