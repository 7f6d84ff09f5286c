"""Select the shapes, dtypes and probes for one site, and run them."""

import enum
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from bnfold.ir.tensors import BFLOAT16, Array, DType, get_float_range
from bnfold.verify import metrics, tolerances
from bnfold.verify.partition.matching import ValuePair
from bnfold.verify.partition.op_properties import CAST_OPS, FLOAT_DTYPES
from bnfold.verify.partition.regions import Region
from bnfold.verify.reference_values import ReferenceValues
from bnfold.verify.site import probes, sampling, sizes
from bnfold.verify.site.cropping import find_crop
from bnfold.verify.site.relations import Correspondence, list_relation_axes
from bnfold.verify.site.runner import Probe, ProbeResults, RegionRunError, RegionRunner, SiteContext, TypeMismatchError
from bnfold.verify.tolerances import MIN_VALUES_PER_CHANNEL, Precision

_MIN_SAMPLED_POSITIONS = 64


class Hypothesis(enum.Enum):
    """The kind of correspondence to look for."""

    PER_CHANNEL = enum.auto()  # a relation along one axis
    PER_ELEMENT = enum.auto()  # a relation along all axes, which takes more probes
    PERMUTED = enum.auto()  # PER_CHANNEL, after a transposition


class InconclusiveError(Exception):
    """The probes cannot decide the site."""


class Experiment:
    """`limitation` says why agreement on the results of `run` would not establish the site, if that is so."""

    def __init__(
        self, context: SiteContext, region: Region, inputs: Mapping[ValuePair, Correspondence],
        reference: ReferenceValues, hypothesis: Hypothesis,
    ) -> None:  # fmt: skip
        self.context, self.region, self.hypothesis = context, region, hypothesis
        self.runner, self.is_affine = RegionRunner(context, region, inputs), context.is_affine(region)
        self.limitation = "" if self.is_affine else sampling.explain_sampling_limit(context, region)
        examples = {pair: self._get_example(reference, pair) for pair in inputs}
        self._dtypes = self._collect_dtypes(examples)
        self._examples = {pair: probes.map_arrays(self._cast_example, example) for pair, example in examples.items()}
        self._dynamic_axes = sizes.find_dynamic_axes(context.original, self._examples)
        self._crop = None if hypothesis is Hypothesis.PERMUTED else find_crop(context, region, inputs, self._examples)
        self._cropped = self._apply_crop(self._examples)

    @property
    def depends_on_sizes(self) -> bool:
        """Whether inputs of other shapes could give another result."""
        return self._has_varying_axis() or any(isinstance(example, list) for example in self._examples.values())

    def get_key(self) -> Hashable:
        """Return all that the results depend on."""
        inputs = [
            (pair, id(entry), metrics.get_structure(self._cropped[pair])) for pair, entry in self.runner.inputs.items()
        ]
        return self.region.output, self.hypothesis, *inputs

    def run(self) -> list[ProbeResults]:
        self._reject_narrower_dtypes()
        sides = self.context.get_sides(self.region)
        is_random = not self.is_affine and any(model.is_random(node) for model, nodes in sides for node in nodes)
        if is_random and self.region.output.candidate in self.context.candidate.data_dependent:
            raise InconclusiveError("a random operator differs, or is in only one of the models")
        try:
            results = self._run_probes(self._cropped, is_thorough=not self.limitation)
        except RegionRunError, TypeMismatchError:
            if not self._crop:
                raise
            self._crop, self._cropped = None, self._examples  # so that an error is about the real shapes
            results = self._run_probes(self._examples, is_thorough=not self.limitation)
        self.limitation = self.limitation or self._explain_vacuous_results(results)
        return results + self._run_other_sizes() if self._has_varying_axis() else results

    def get_channel_axes(self, result: ProbeResults) -> list[int]:
        """Return the axes of the stacked `result` whose slices may differ in range."""
        shape = result.expected.shape
        labels = self._crop.output_labels if self._crop and len(self._crop.output_labels) == len(shape) - 1 else None
        return [axis for axis in range(1, len(shape)) if shape[axis] > 1 and not (labels and labels[axis - 1])]

    def get_precisions(self) -> tuple[Precision, Precision]:
        """Return the precision of the original's dtypes, and the same as the user's tolerances widen it."""
        context, result_dtype = self.context, metrics.get_dtype(self.runner.last_results[0])
        if result_dtype is not None and result_dtype.kind != "f":
            return tolerances.EXACT, tolerances.EXACT
        is_cpu, user = context.sessions.factory.provider.is_cpu, context.user_tolerances
        default = tolerances.get_precision([result_dtype, *self._dtypes], is_cpu)
        if not user:
            return default, default
        new_dtypes = context.candidate.float_dtypes - context.original.float_dtypes
        accepted = [dtype for dtype in new_dtypes if tolerances.is_dtype_accepted(dtype, user)]
        widened = max(default, tolerances.get_precision(accepted, is_cpu))
        return default, widened._replace(site=max(widened.site, tolerances.get_relative_tolerance(user)))

    def _apply_crop(self, examples: Probe) -> Probe:
        min_positions = MIN_VALUES_PER_CHANNEL if self.is_affine else _MIN_SAMPLED_POSITIONS
        return self._crop.apply(examples, min_positions, self._dynamic_axes) if self._crop else examples

    def _has_varying_axis(self) -> bool:
        pointwise = self._crop.pointwise if self._crop else set()
        return not all(map(pointwise.issuperset, self._dynamic_axes.values()))

    def _get_example(self, reference: ReferenceValues, pair: ValuePair) -> Any:
        example = reference.get_example(pair.original)
        if not self.is_affine and isinstance(example, np.ndarray):
            is_size = sampling.is_size_like(example) and sampling.computes_sizes(self.context, self.region)
            if is_size or (example.dtype not in FLOAT_DTYPES and example.itemsize > 2):
                example = reference.get_example(pair.original, needs_elements=True)
        if example is None or isinstance(example, dict):
            raise InconclusiveError(f"the original cannot compute {pair.original}, whose shape is not known")
        return example

    def _cast_example(self, example: Array) -> Array:
        dtype = self.context.sessions.factory.cast_input(np.zeros((), example.dtype)).dtype
        if dtype.isbuiltin != 1:
            raise InconclusiveError(f"onnxruntime takes no input of dtype {dtype}")
        if dtype == example.dtype or any(example.strides):
            return example.astype(dtype, copy=False)
        return np.broadcast_to(example.flat[:1].astype(dtype).sum(), example.shape)

    def _collect_dtypes(self, examples: Probe) -> set[DType | None]:
        """Return the dtypes of the original's side as it is stored. The sessions may convert some to float32."""
        model = self.context.original
        dtypes = {model.get_dtype(pair.original) for pair in examples}
        if None in dtypes:
            dtypes.update(model.float_dtypes, map(metrics.get_dtype, examples.values()))
        nodes = [node for node in self.region.original if node.op in CAST_OPS or node.op == "DequantizeLinear"]
        values = [node.output for node in nodes if model.is_data_dependent(node)]
        if dtypes.isdisjoint(FLOAT_DTYPES):
            values.append(self.region.output.original)
        return dtypes.union(map(model.get_dtype, values))

    def _reject_narrower_dtypes(self) -> None:
        """The sessions evaluate 16-bit floats in float32, which would hide a cast that only the candidate has."""
        context = self.context
        if not context.sessions.factory.as_float32:
            return
        first, second = (
            {model.get_dtype(node.output) for node in nodes if node.op in CAST_OPS}
            for model, nodes in context.get_sides(self.region)
        )
        input_dtypes = FLOAT_DTYPES.intersection(
            context.original.get_dtype(pair.original) for pair in self.region.inputs
        )
        narrowed = second - first - (set() if len(input_dtypes) > 1 else self._dtypes)
        if first and context.original.get_dtype(self.region.output.original) == np.float32:
            narrowed.add(context.candidate.get_dtype(self.region.output.candidate))
        for dtype in narrowed & {tolerances.FLOAT16, BFLOAT16}:
            if dtype and not tolerances.is_dtype_accepted(dtype, context.user_tolerances):
                remark = f"is rounded to {dtype}, which it is not in the original"
                raise TypeMismatchError(metrics.create_mismatch(self.region.output.original.name, "dtype", remark))

    def _run_probes(self, examples: Probe, is_thorough: bool) -> list[ProbeResults]:
        def count_draws(result: ProbeResults) -> int:
            if self.hypothesis is Hypothesis.PER_ELEMENT:
                return MIN_VALUES_PER_CHANNEL
            return probes.count_draws(result.expected.shape, self.get_channel_axes(result))

        if self.hypothesis is Hypothesis.PERMUTED and examples is self._examples:
            self.runner.detect_permutation(
                {pair: probes.draw_noise(self.context.rng, examples[pair]) for pair in examples}
            )
        if self.is_affine:
            return probes.run_affine_probes(self.runner, examples, self.get_precisions()[1], count_draws)
        max_value = min((get_float_range(dtype)[1] for dtype in self._dtypes if dtype in FLOAT_DTYPES), default=np.inf)
        return sampling.RegionSampler(self.runner, examples, max_value).run(count_draws, is_thorough)

    def _run_other_sizes(self) -> list[ProbeResults]:
        pointwise = self._crop.pointwise if self._crop else set()
        axes = {pair: [axis for axis in axes if axis not in pointwise] for pair, axes in self._dynamic_axes.items()}
        targets, changed_bound = sizes.propose_sizes(self.context, self.region, self._examples, axes, bool(self._crop))
        results, max_size = [], max(self._examples[pair].shape[axis] for pair in axes for axis in axes[pair])
        related = list_relation_axes(self.runner.inputs.values())
        axes = {pair: [axis for axis in axes[pair] if axis not in related] for pair in axes}
        for size in targets:
            for resized in sizes.iter_resized_examples(self._examples, axes, size):
                try:
                    results += self._run_probes(self._apply_crop(resized), is_thorough=False)
                    max_size = max(max_size, size)
                except RegionRunError as error:
                    if not error.is_original:
                        raise
        if changed_bound > max_size:
            self.limitation = f"no probe is large enough to reach the changed bound {changed_bound}"
        return results

    def _explain_vacuous_results(self, results: list[ProbeResults]) -> str:
        if not (self.region.inputs and results):
            return "" if self.is_affine else "it has other nonlinear nodes, and its result is empty on every probe"
        if self.is_affine:
            is_finite = not metrics.is_float(results[0].expected) or np.isfinite(results[0].expected).any()
            return "" if is_finite else "the original has no finite value there"
        values = np.concatenate([result.expected.ravel() for result in results])
        values = values[np.isfinite(values)] if metrics.is_float(values) else values
        return "" if (values != values[:1]).any() else "it has other nonlinear nodes, and no probe changes their result"
