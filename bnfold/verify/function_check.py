"""Check a model against the function that it was exported from. A function has no graph, so outputs are compared."""

import itertools
from collections.abc import Callable, Container, Sequence

import numpy as np

from bnfold.check_results import Check
from bnfold.errors import UnverifiedError
from bnfold.ir.graph import Value
from bnfold.ir.tensors import Array
from bnfold.options import CheckConfig
from bnfold.reference_function import FunctionResult
from bnfold.runtime.providers import RunError
from bnfold.runtime.sessions import SessionFactory, find_missing_operator
from bnfold.verify.accumulator import ResultAccumulator
from bnfold.verify.checker import Progress, check_on_each_provider, get_user_tolerances
from bnfold.verify.end_to_end import SampleRunner
from bnfold.verify.inputs import signature
from bnfold.verify.inputs.distributions import STANDARD_NORMAL, VARIED_DISTRIBUTIONS
from bnfold.verify.inputs.generator import InputGenerator, SampleRequest
from bnfold.verify.inputs.sample import Sample
from bnfold.verify.inputs.shapes import InputShapes
from bnfold.verify.output_check import OutputComparator
from bnfold.verify.partition.model import IndexedModel
from bnfold.verify.partition.op_properties import is_discontinuous

type FunctionProxy = Callable[[Sequence[Array]], FunctionResult]  # runs in the caller's process


@np.errstate(all="ignore")
def check_function(path: str, config: CheckConfig, call_function: FunctionProxy, progress: Progress) -> Check:
    """Compare the outputs of the model at `path` with the function's, by position."""
    model = IndexedModel(path)

    def check_on_provider(factory: SessionFactory) -> Check:
        return _FunctionChecker(model, config, call_function, factory).run(progress)

    return check_on_each_provider(check_on_provider, [model], config)


class _FunctionChecker:
    def __init__(
        self, model: IndexedModel, config: CheckConfig, call_function: FunctionProxy, factory: SessionFactory
    ) -> None:
        self._model, self._config, self._call_function = model, config, call_function
        # Without data there is one request per shape, and `samples` counts its variations.
        request_config = config if config.data.items else config._replace(samples=1)
        self._generator = InputGenerator(model, signature.merge_input_infos(model, model), request_config)
        self._runner = SampleRunner(factory, model)
        self._comparator = OutputComparator(factory, model, get_user_tolerances(config))
        self._accumulator = ResultAccumulator(factory)

    def run(self, progress: Progress) -> Check:
        generator, accumulator = self._generator, self._accumulator
        for request in generator.iterate_requests():
            sample = self._select_sample(request)
            result = self._call_function(list(sample.inputs.values()))
            if result.error:
                shapes = signature.format_shapes(sample.shapes)
                raise UnverifiedError(f"the original fails on {shapes} ({result.error}); pass data that it runs on")
            self._compare(sample, result, self._model.outputs)
            accumulator.sample_count += 1
            if not self._config.data.items:
                self._compare_variations(request, sample.shapes, allows_non_finite=not _is_finite(result))
            progress(min(1, (request.sample_index + 1) / generator.estimate_request_count()))
        if len(accumulator.shapes) == 1 and not accumulator.is_different:
            self._compare_second_shape(accumulator.shapes[0])
        advice = "; pass data= to compare them on real inputs" if generator.input_source == "random" else ""
        accumulator.add_note(
            f"the original is a function, so only the outputs were compared, on these samples only{advice}"
        )
        accumulator.add_note(*generator.notes)
        return accumulator.create_check(generator.input_source)

    def _select_sample(self, request: SampleRequest) -> Sample:
        """Return the first completion of `request` that the model runs on, or else the first of all."""
        samples = self._generator.generate_samples(request)
        first = next(samples)
        if missing := [value.name for value in self._model.inputs if value.name not in first.inputs]:
            raise UnverifiedError(f"input '{missing[0]}' cannot be generated: pass data")
        return self._runner.find_valid_sample(itertools.chain([first], samples) if first.generated else ()) or first

    def _compare_variations(self, request: SampleRequest, shapes: InputShapes, allows_non_finite: bool) -> None:
        """Add samples of other amplitudes, offsets and smoothness. Those outside the function's domain are skipped.

        Saturated values tie, so the outputs after a discontinuous node are compared on standard normal samples only.
        """
        continuous_outputs = _list_continuous_outputs(self._model)
        distributions = VARIED_DISTRIBUTIONS if continuous_outputs else (STANDARD_NORMAL,)
        count = self._config.samples or len(distributions)
        for index in range(1, count):
            if self._accumulator.is_different:
                return
            distribution, sample_index = distributions[index % len(distributions)], request.sample_index * count + index
            sample = self._generator.complete_sample(Sample({}, is_extra=True), shapes, sample_index, distribution)
            result = self._call_function(list(sample.inputs.values()))
            if not result.error and (allows_non_finite or _is_finite(result)):
                outputs = self._model.outputs if distribution == STANDARD_NORMAL else continuous_outputs
                self._accumulator.sample_count += self._compare(sample, result, outputs)

    def _compare_second_shape(self, first: InputShapes) -> None:
        for sample in self._generator.generate_second_shapes(first):
            result = self._call_function(list(sample.inputs.values()))
            if not result.error:
                self._compare(sample, result, self._model.outputs)
                return

    def _compare(self, sample: Sample, result: FunctionResult, outputs: Container[Value]) -> bool:
        """Record the comparison of `outputs`. Return False if an extra sample is skipped as ill-conditioned."""
        model, accumulator = self._model, self._accumulator
        if len(result.outputs) != len(model.outputs):
            accumulator.failure_reason = (
                f"the function has {len(result.outputs)} outputs, but the model has {len(model.outputs)}"
            )
            return True
        try:
            actual = dict(zip(model.outputs, self._runner.run(sample), strict=True))
        except RunError as error:
            if find_missing_operator(error) or not self._runner.can_load():
                raise UnverifiedError(f"onnxruntime cannot load the model: {error}") from None
            shapes = signature.format_shapes(sample.shapes)
            accumulator.failure_reason = f"the function runs on {shapes}, but the model does not: {error}"
            return True
        pairs = zip(model.outputs, result.outputs, strict=True)
        sample = sample._replace(expected={value.name: array for value, array in pairs if value in outputs})
        comparisons = self._comparator.compare_with_expected(sample, actual, changed=() if sample.is_extra else None)
        if all(entry.ok for entry in comparisons) and any(entry.tolerance == np.inf for entry in comparisons):
            return False  # rounding alone moves the model's outputs as far
        accumulator.add_outputs(sample.shapes, comparisons)
        if len(comparisons) < len(sample.expected) and not sample.is_extra:
            accumulator.add_inconclusive(
                "an output is empty or has no finite value, so it was not compared; pass other data"
            )
        return True


def _is_finite(result: FunctionResult) -> bool:
    return all(np.isfinite(array).all() for array in result.outputs if array.dtype.kind == "f")


def _list_continuous_outputs(model: IndexedModel) -> list[Value]:
    discontinuous: set[Value] = set()
    for node in model.graph.main.nodes:
        is_source = model.is_data_dependent(node) and is_discontinuous(node)
        if is_source or not discontinuous.isdisjoint(node.get_dependencies()):
            discontinuous.update(node.get_outputs())
    return [value for value in model.outputs if value not in discontinuous]
