"""Run both models as they were given, or as much of them as runs."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from bnfold.errors import UnverifiedError
from bnfold.runtime.providers import RunError
from bnfold.runtime.sessions import ModelRunner, SessionFactory, find_missing_operator
from bnfold.runtime.subgraph_runner import NodeError, SubgraphRunner
from bnfold.verify.inputs import signature
from bnfold.verify.inputs.sample import Sample
from bnfold.verify.output_check import Outputs
from bnfold.verify.partition.model import IndexedModel
from bnfold.verify.reference_values import ReferenceValues

_MISSING_INPUT = "no values can be generated for some input"


class OutputResults(NamedTuple):
    sample: Sample
    expected: Outputs
    actual: Outputs
    candidate_error: str = ""
    original_error: str = ""  # why not all outputs were computed
    is_invalid: bool = False  # a node of the original fails on this sample


class SampleRunner:
    def __init__(self, factory: SessionFactory, model: IndexedModel) -> None:
        self._model, self._runner = model, ModelRunner(factory, model.stored, model.unmodified_proto)
        self.can_load = self._runner.can_load

    def run(self, sample: Sample) -> list[Any]:
        if len(sample.inputs) < len(self._model.inputs):
            raise RunError(_MISSING_INPUT)
        return self._runner.run(sample.create_feed(self._model))

    def find_valid_sample(self, samples: Iterable[Sample]) -> Sample | None:
        for sample in samples:
            with contextlib.suppress(RunError):
                self.run(sample)
                return sample
        return None


class PairRunner:
    def __init__(self, factory: SessionFactory, original: IndexedModel, candidate: IndexedModel) -> None:
        self._factory, self._models = factory, (original, candidate)
        self.original, self.candidate = SampleRunner(factory, original), SampleRunner(factory, candidate)
        self.threads = ThreadPoolExecutor(2)

    def start(self, sample: Sample) -> Callable[[bool], OutputResults]:
        """Start both runs, and return a function that waits for them.

        Its argument says whether to accept that onnxruntime fails on the original without naming a node.
        A device may have memory for one inference at a time, so only the CPU runs in the background.
        """
        runs = [functools.partial(runner.run, sample) for runner in (self.original, self.candidate)]
        futures = [self.threads.submit(run) for run in runs] if self._factory.provider.is_cpu else []
        get_expected, get_actual = [future.result for future in futures] or runs
        outputs = self._models[0].outputs

        def get_results(accepts_load_error: bool) -> OutputResults:
            wait(futures)
            try:
                expected = dict(zip(outputs, get_expected(), strict=True))
            except RunError:
                return self._run_partially(sample, accepts_load_error)
            try:
                return OutputResults(sample, expected, dict(zip(outputs, get_actual(), strict=True)))
            except RunError as error:
                if operator := find_missing_operator(error):
                    raise UnverifiedError(f"onnxruntime has no {operator}; pass --custom-ops") from None
                return OutputResults(sample, expected, {}, str(error))

        return get_results

    def _run_partially(self, sample: Sample, accepts_load_error: bool) -> OutputResults:
        original, candidate = self._models
        reference = ReferenceValues(self._factory, original, sample)
        try:
            expected, reason = reference.compute(original.outputs), _MISSING_INPUT
        except NodeError as error:
            if not accepts_load_error:
                raise
            expected, reason = {}, f"onnxruntime cannot run the original ({error})"
        node_error = next(iter(reference.errors.values()), "")
        if reference.missing_operators:
            reason = f"onnxruntime has no {', '.join(reference.missing_operators)} (see --custom-ops)"
        elif node_error:
            shapes = signature.format_shapes(sample.shapes)
            reason = f"the original does not run on {shapes} ({node_error}); pass --shape or --data that it runs on"
        is_complete = expected.keys() == set(original.outputs)
        results = OutputResults(sample, expected, {}, "", "" if is_complete else reason, bool(node_error))
        if self.original.can_load() and not self.candidate.can_load():
            return results._replace(candidate_error="onnxruntime cannot load it")
        inputs = zip(original.inputs, candidate.inputs, strict=True)
        feed = {own: sample.inputs[value.name] for value, own in inputs if value.name in sample.inputs}
        pairs = zip(original.outputs, candidate.outputs, strict=True)
        outputs = {value: own for value, own in pairs if value in expected}
        try:
            actual = SubgraphRunner(self._factory, candidate.graph, list(outputs.values()), feed).run(feed)
        except NodeError as error:
            return results._replace(candidate_error="" if find_missing_operator(error) else str(error))
        return results._replace(actual=dict(zip(outputs, actual, strict=True)))
