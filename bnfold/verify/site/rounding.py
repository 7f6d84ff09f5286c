"""Estimate the original's own rounding error, by running it with every input and constant slightly perturbed.

A fixed tolerance cannot know where values cancel or how a network amplifies small errors. The estimate depends on the
original alone, so a candidate cannot widen its own tolerance.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bnfold.ir.graph import BATCH_NORM, Node, Value, find_ancestors, is_dequantizer
from bnfold.ir.layers import LAYER_OPS, WEIGHT
from bnfold.ir.tensors import Array
from bnfold.runtime.subgraph_runner import Feed
from bnfold.verify import metrics
from bnfold.verify.partition.model import IndexedModel
from bnfold.verify.partition.op_properties import FLOAT_DTYPES
from bnfold.verify.site.runner import ProbeKind, ProbeResults, RegionRunError, RegionRunner

_ARITHMETIC_OPS = frozenset(
    [*LAYER_OPS, BATCH_NORM, *"Add Div InstanceNormalization LayerNormalization Mean Mul Sub Sum".split()]
)
_MAX_WEIGHT_BYTES = 16 << 20  # in total
_MAX_FRACTION = 2e-2


class Perturbation:
    """Changes floats by up to `fraction` of themselves, and each int32 bias by its quantization step.

    Args:
        model: The original.
        nodes: The nodes whose constants are perturbed.
        fraction: The largest relative change.
        cast: Converts an array to the dtype in which it is fed.
        has_weights: Whether to perturb the weights of layers too, which have no effect on an input of zeros.
    """

    def __init__(
        self, model: IndexedModel, nodes: list[Node], fraction: float, cast: Callable[[Array], Array], has_weights: bool
    ) -> None:
        self._fraction, self._rng = fraction, np.random.default_rng(0)
        self.constants: dict[Value, Array] = {}
        self.bias_steps: dict[Value, Array] = {}
        remaining_bytes = _MAX_WEIGHT_BYTES if has_weights else 0
        for node in nodes:
            if node.op not in _ARITHMETIC_OPS or (node.output.is_dynamic and not model.is_data_dependent(node)):
                continue  # arithmetic on sizes must stay exact
            for slot, value in enumerate(node.inputs):
                is_weight = node.op in LAYER_OPS and slot == WEIGHT
                if (
                    not value
                    or value.is_dynamic
                    or value in model.data_dependent
                    or (is_weight and not remaining_bytes)
                ):
                    continue
                if value.producer and is_dequantizer(value.producer):
                    self._add_quantized_bias(model, value.producer, cast)
                elif all(other.op not in _ARITHMETIC_OPS for other in find_ancestors([value])):
                    tensor = model.get_constant(value)
                    if tensor and tensor.dtype in FLOAT_DTYPES and (not is_weight or tensor.nbytes <= remaining_bytes):
                        self.constants[value] = cast(tensor.to_numpy())
                        remaining_bytes -= tensor.nbytes * is_weight

    def draw_constants(self) -> dict[Value, Array]:
        constants = {value: self._perturb(array) for value, array in self.constants.items()}
        for value, step in self.bias_steps.items():
            constants[value] = self._offset(constants[value], step)
        return constants

    def perturb_inputs(self, feed: Feed, uncertainties: Mapping[Value, Array]) -> dict[Value, Any]:
        """Return `feed` with relative errors, and with the absolute errors in `uncertainties`."""
        inputs = dict(feed)
        for value, array in feed.items():
            if isinstance(array, np.ndarray) and metrics.is_float(array) and (value in uncertainties or array.any()):
                inputs[value] = self._perturb(
                    self._offset(array, uncertainties[value]) if value in uncertainties else array
                )
        return inputs

    def _add_quantized_bias(self, model: IndexedModel, node: Node, cast: Callable[[Array], Array]) -> None:
        integers, scale = map(model.get_constant, node.inputs[:2])
        if integers and scale and integers.dtype == np.int32 and len(integers.shape) == 1:
            step = cast(scale.to_numpy()).ravel()
            self.constants[node.output] = (integers.to_numpy() * step).astype(step.dtype)
            self.bias_steps[node.output] = np.broadcast_to(np.abs(step), integers.shape)

    def _perturb(self, array: Array) -> Array:
        error = self._rng.random(array.shape, np.float32) * 2 - 1
        if array.ndim > 2:  # half of the error is shared by a channel, so that no pool averages it out
            error = error / 2 + (self._rng.random(array.shape[:2] + (1,) * (array.ndim - 2), np.float32) - 0.5)
        is_inexact = np.abs(array) != 1  # as in (1 - mask) * -1e9
        return np.asarray(array * (1 + np.float64(self._fraction) * error * is_inexact), array.dtype)

    def _offset(self, array: Array, step: Array) -> Array:
        return np.asarray(array + step * self._rng.choice([-1, 1], step.shape), array.dtype)


def measure_change(before: Array, after: Any) -> Array:
    """Return how far a result has moved, where that is finite. It is 0 if its shape has changed too."""
    array = metrics.to_array(after)
    is_comparable = array.shape == before.shape and array.dtype.kind == "f"
    return metrics.compute_magnitude(array - before) if is_comparable else np.zeros(before.shape)


class RoundingEstimator:
    """Measures how far perturbations of up to half of `tolerance` move the original's `results` in one region."""

    def __init__(self, runner: RegionRunner, results: list[ProbeResults], tolerance: float) -> None:
        self._runner, self._results, self._fraction = runner, results, min(tolerance / 2, _MAX_FRACTION)
        self._perturbations: dict[bool, Perturbation] = {}
        self._maxima: dict[int, list[Array]] = {}  # by result, after each number of draws

    @property
    def has_bias_steps(self) -> bool:
        return any(perturbation.bias_steps for perturbation in self._perturbations.values())

    def estimate(self, index: int, draw_count: int) -> Array:
        """Return the largest change of each element of the result at `index`, over `draw_count` draws."""
        runner, result, maxima = self._runner, self._results[index], self._maxima.setdefault(index, [])
        perturbation = self._get_perturbation(has_weights=result.kind is not ProbeKind.CONSTANT)
        uncertainties = {
            pair.original: entry.relation.uncertainty for pair, entry in runner.inputs.items() if entry.relation
        }
        while len(maxima) < draw_count:
            constants, change = perturbation.draw_constants(), np.zeros(result.expected.shape)
            for row, feed in enumerate(result.feeds):
                with contextlib.suppress(RegionRunError):  # the perturbation changed a computed size
                    masks = {value: feed[value] for value in runner.mask_inputs}
                    inputs = perturbation.perturb_inputs(feed, uncertainties) | masks
                    perturbed = runner.run_side(True, inputs | constants)
                    change[row] = measure_change(result.expected[row], perturbed)
            maxima.append(np.maximum(change, maxima[-1]) if maxima else change)
        return maxima[draw_count - 1]

    def _get_perturbation(self, has_weights: bool) -> Perturbation:
        if has_weights not in self._perturbations:
            context, masks, nodes = self._runner.context, set(self._runner.mask_inputs), []
            for node in self._runner.region.original:
                operands = context.original.data_dependent.intersection(node.inputs)
                if operands and operands <= masks:
                    masks.update(node.get_outputs())
                else:
                    nodes.append(node)
            cast = context.sessions.factory.cast_input
            self._perturbations[has_weights] = Perturbation(context.original, nodes, self._fraction, cast, has_weights)
        return self._perturbations[has_weights]
