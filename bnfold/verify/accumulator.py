"""Collect the results of one provider over all samples, and derive the verdict and its reason."""

import math
from collections.abc import Iterable, Sequence

from bnfold.check_results import Check, Comparison, InputSource, Run, Verdict
from bnfold.ir.graph import Value
from bnfold.ir.tensors import to_numpy_dtype
from bnfold.runtime.sessions import SessionFactory
from bnfold.verify import metrics
from bnfold.verify.inputs.shapes import InputShapes
from bnfold.verify.partition.matching import ValuePair
from bnfold.verify.scheduler import PlanResults
from bnfold.verify.site.comparison import Status

_SEVERITIES = "same", "unverified", "different"

type _Comparisons = dict[tuple[str, bool], Comparison]  # by tensor, and whether it is a deployed or an expected one


class ResultAccumulator:
    """Keeps the worst comparison of each tensor."""

    def __init__(self, factory: SessionFactory) -> None:
        self._factory = factory
        self._sites: _Comparisons = {}
        self._outputs: _Comparisons = {}
        self._counterexamples: list[Comparison] = []  # the failed sites whose tensors are known to correspond
        self._inconclusive_reasons: list[str] = []
        self._unreached: dict[ValuePair, str] = {}
        self._reached: set[ValuePair] = set()  # on any sample
        self._notes: dict[str, None] = {}
        self._identical_count = self._skipped_count = 0
        self.changed: set[Value] = set()  # the original's tensors at the sites that are not identical
        self.depends_on_sizes = False  # whether other input shapes could give another result at a site
        self.failure_reason = ""  # for a difference that is no comparison
        self.sample_count = 0
        self.shapes: list[InputShapes] = []

    @property
    def has_failed_site(self) -> bool:
        return not all(comparison.ok for comparison in self._sites.values())

    @property
    def is_different(self) -> bool:
        return bool(self.failure_reason or self._counterexamples) or not all(
            entry.ok for entry in self._outputs.values()
        )

    def add_sites(self, results: PlanResults) -> None:
        for result in results.sites:
            tensor = result.site.region.output.original
            reason = f"the change before {tensor} could not be compared: {result.reason}"
            if result.comparison:
                self._add_site(result.comparison, result.is_guessed)
                self._reached.add(result.site.region.output)
            elif result.status is Status.UNREACHED:
                self._unreached.setdefault(result.site.region.output, reason)
            elif result.status is Status.INCONCLUSIVE:
                self.add_inconclusive(reason)
            if result.strategy != "identical":
                self.changed.add(tensor)
                self.depends_on_sizes |= result.depends_on_sizes
        for comparison in results.deployed:
            self._add_site(comparison, is_guessed=False)
        identical_count = sum(result.passed and not result.comparison for result in results.sites)
        self._identical_count = self._identical_count or identical_count
        self._skipped_count = results.skipped_count

    def add_outputs(self, shapes: InputShapes, comparisons: Iterable[Comparison]) -> None:
        if shapes not in self.shapes:
            self.shapes.append(shapes)
        for comparison in comparisons:
            key = comparison.tensor, comparison.method == "expected"
            self._outputs[key] = metrics.select_worse(self._outputs.get(key), comparison)

    def add_note(self, *notes: str) -> None:
        self._notes.update(dict.fromkeys(notes))

    def add_inconclusive(self, reason: str) -> None:
        self._inconclusive_reasons.append(reason)

    def create_check(self, input_source: InputSource) -> Check:
        provider = self._factory.provider.name
        sites, outputs = tuple(self._sites.values()), tuple(self._outputs.values())
        run = Run(provider, sites, outputs, self._identical_count, self._skipped_count)
        shapes = tuple(tuple(entry.items()) for entry in self.shapes)
        first_shapes, notes = shapes[0] if shapes else (), self._list_notes()
        return Check(*self._decide(run), (run,), first_shapes, self.sample_count, notes, shapes, input_source)

    def _add_site(self, comparison: Comparison, is_guessed: bool) -> None:
        key = comparison.tensor, comparison.method == "deployed"
        self._sites[key] = metrics.select_worse(self._sites.get(key), comparison)
        self._counterexamples += [comparison] * (not comparison.ok and not is_guessed)

    def _decide(self, run: Run) -> tuple[Verdict, str]:
        failed_sites = [*self._counterexamples, *(comparison for comparison in run.sites if not comparison.ok)]
        reasons = [_describe_failure("tensor", comparison, run.provider) for comparison in failed_sites[:1]]
        if self.is_different:
            reasons += [_describe_failure("output", entry, run.provider) for entry in run.outputs if not entry.ok]
            is_suspect = not (failed_sites or self._factory.provider.is_cpu) and run.sites
            hint = "; every site passes, so this provider may compute one model wrongly: try --provider cpu"
            return "different", [*reasons, self.failure_reason][0] + (hint if is_suspect else "")
        reasons = [f"{reason}, but the outputs agree, and the tensor may be matched wrongly" for reason in reasons]
        reasons += self._inconclusive_reasons
        reasons += [reason for pair, reason in self._unreached.items() if pair not in self._reached]
        return ("unverified", reasons[0]) if reasons else ("same", "")

    def _list_notes(self) -> tuple[str, ...]:
        dtypes = sorted(str(to_numpy_dtype(data_type)) for data_type in self._factory.as_float32)
        notes = [
            f"{dtype} was compared in float32, since {self._factory.provider.name} cannot run it" for dtype in dtypes
        ]
        unbounded = (comparison for comparison in self._outputs.values() if comparison.tolerance == math.inf)
        notes += [f"output '{comparison.tensor}' differs, but {comparison.allowance}" for comparison in unbounded]
        sampled = [entry.tensor for entry in self._sites.values() if entry.method == "sampled" and entry.ok]
        if sampled:
            subject = f"'{sampled[0]}' was" if len(sampled) == 1 else f"'{sampled[0]}' and {len(sampled) - 1} more were"
            notes.append(f"{subject} tested by sampling only, since the models use different nonlinear nodes there")
        return (*notes, *self._notes)


def combine_checks(checks: Sequence[Check]) -> Check:
    """Return the most severe verdict of several providers, with the runs of all."""
    most_severe = max(checks, key=lambda check: _SEVERITIES.index(check.verdict))
    return max(checks, key=lambda check: check.samples)._replace(
        verdict=most_severe.verdict,
        reason=most_severe.reason,
        runs=tuple(run for check in checks for run in check.runs),
        notes=tuple(dict.fromkeys(note for check in checks for note in check.notes)),
    )


def _describe_failure(role: str, comparison: Comparison, provider: str) -> str:
    subject = f"{role} '{comparison.tensor}'" + (
        "" if comparison.channel is None else f", channel {comparison.channel},"
    )
    if comparison.remark:
        return f"{subject} {comparison.remark} on {provider}"
    qualifiers = {"expected": " from the expected value", "deployed": " with onnxruntime's optimizations"}
    probe = f" in its {comparison.probe}" if comparison.method == "affine" and comparison.probe else ""
    source = f" from {comparison.allowance}" if comparison.allowance.startswith("rtol") else ""
    return (
        f"{subject} differs{qualifiers.get(comparison.method, probe)} on {provider}: "
        f"absolute error {comparison.difference:.2g}, relative error {comparison.error:.1e} "
        f"(tolerance {comparison.tolerance:.1e}{source})"
    )
