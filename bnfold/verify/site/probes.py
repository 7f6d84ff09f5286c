"""Random values for a region's inputs, and the probes that decide an affine region f(x) = A x + b.

The constant term f(0) and the linear part f(x) - f(0) are compared separately, and the linear part for one input at a
time, so that no large term sets the tolerance for a small one. Two linear maps that agree on a random vector are equal
with probability 1.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bnfold.ir.graph import BATCH_NORM, Node, Value
from bnfold.ir.layers import LAYER_OPS, WEIGHT, get_layer_layout
from bnfold.ir.tensors import Array
from bnfold.verify import metrics
from bnfold.verify.partition.matching import ValuePair
from bnfold.verify.partition.model import IndexedModel
from bnfold.verify.partition.op_properties import DATA_MOVEMENT_OPS
from bnfold.verify.site.runner import Probe, ProbeKind, ProbeResults, RegionRunner
from bnfold.verify.tolerances import MIN_VALUES_PER_CHANNEL, Precision

_AMPLITUDES = 2.0**60, 0.5  # the second is for an input whose gain overflows on the first, such as a mask's
_MIN_MASK_VALUE = 2.0**10
_MAX_INPUT_GROUPS = 32
_DISCRETE_DRAWS = 32  # two routings of booleans agree on one draw with probability 1/2
_MIN_GAIN_RATIO = 8  # between the weights of two input channels, from which the smaller get a probe of their own
_SAMPLED_WEIGHT_ROWS = 16


def map_arrays(function: Callable[[Array], Array], example: Any) -> Any:
    """Apply `function` to a tensor, or to each tensor of a sequence."""
    return [map_arrays(function, item) for item in example] if isinstance(example, list) else function(example)


def fill(example: Any, value: float) -> Any:
    return map_arrays(lambda array: np.full(array.shape, "" if array.dtype == object else value, array.dtype), example)


def draw_noise(rng: np.random.Generator, example: Any, amplitude: float | Array = 1) -> Any:
    """Return floats of magnitude 1/2 to 1 times `amplitude`, or for other dtypes values from their whole range."""

    def draw(array: Array) -> Array:
        if array.dtype.kind == "f":
            noise = rng.random(array.shape, np.promote_types(array.dtype, np.float32)) - 0.5
            return np.asarray((noise + np.copysign(np.float32(0.5), noise)) * amplitude, array.dtype)
        if array.dtype.kind in "iu":
            limits = np.iinfo(array.dtype)
            return np.asarray(rng.integers(limits.min, limits.max, array.shape, array.dtype, endpoint=True))
        integers = np.asarray(rng.integers(2 if array.dtype == bool else 1 << 30, size=array.shape))
        return integers.astype(bool) if array.dtype == bool else integers.astype(str).astype(object)

    return map_arrays(draw, example)


def count_draws(shape: Sequence[int], channel_axes: Sequence[int]) -> int:
    """Return how many probes give each channel of a result enough values."""
    channel_count = max((shape[axis] for axis in channel_axes), default=1)
    return math.ceil(MIN_VALUES_PER_CHANNEL * channel_count / math.prod(shape))


def list_data_inputs(runner: RegionRunner) -> list[ValuePair]:
    """Return the inputs of which some side reads more than the shape."""
    values = set(runner.region.output)
    for model, nodes in runner.context.get_sides(runner.region):
        values.update(value for node in nodes if model.is_data_dependent(node) for value in node.inputs if value)
    return [pair for pair in runner.inputs if not values.isdisjoint(pair)]


def run_affine_probes(
    runner: RegionRunner, examples: Probe, precision: Precision, get_draw_count: Callable[[ProbeResults], int]
) -> list[ProbeResults]:
    rng, inputs = runner.context.rng, list_data_inputs(runner)
    base = {pair: fill(example, 0) for pair, example in examples.items()}
    results = runner.run(ProbeKind.CONSTANT, [base])
    if not results or not inputs:
        return results
    if results[0].expected.dtype.kind != "f":
        probes = ({pair: _draw_discrete(rng, examples[pair], draw) for pair in base} for draw in range(_DISCRETE_DRAWS))
        return results + runner.run(ProbeKind.TYPICAL, probes)
    inputs = [pair for pair in inputs if metrics.is_float(examples[pair])]
    for pair in inputs:
        # (1 - mask) * -1e30 is part of f(0) and absorbs everything else, but is 0 for a mask of ones.
        count, total = _measure_masking(results[-1].expected)
        if count:
            unmasked = base | {pair: fill(examples[pair], 1)}
            (result,) = runner.run(ProbeKind.CONSTANT, [unmasked])
            if _measure_masking(result.expected) < (count, 0.9 * total):
                base, results = unmasked, [*results, result]
                runner.mask_inputs.add(pair.original)
    base_result, draws = results[-1], range(get_draw_count(results[0]))
    base_overflow_count = np.count_nonzero(~np.isfinite(base_result.expected))
    for gains in _iter_input_gains(runner, examples, inputs, precision):
        is_bounded = any(runner.inputs[pair].is_bounded for pair in gains)
        for amplitude in _AMPLITUDES[is_bounded:]:
            probes = (
                base | {pair: draw_noise(rng, base[pair], amplitude * gains[pair]) for pair in gains} for _ in draws
            )
            (result,) = runner.run(ProbeKind.LINEAR, probes, amplitude)
            if np.count_nonzero(~np.isfinite(result.expected)) <= len(draws) * base_overflow_count:
                break
        results.append(result._replace(base=base_result))
    if _can_lose_precision(runner):
        probes = (base | {pair: draw_noise(rng, base[pair]) for pair in inputs} for _ in draws)
        results += runner.run(ProbeKind.TYPICAL, probes)
    return results


def _draw_discrete(rng: np.random.Generator, example: Any, draw: int) -> Any:
    """Every other draw of wide integers is small, since some kernels accumulate them in float64."""
    noise = draw_noise(rng, example)
    is_wide = isinstance(noise, np.ndarray) and noise.dtype.kind in "iu" and noise.itemsize > 2
    return np.asarray(noise % 1009) if is_wide and draw % 2 else noise


def _measure_masking(array: Array) -> tuple[int, float]:
    """Return the number of large values in `array`, and their sum."""
    magnitude = np.abs(array)
    large = np.minimum(magnitude[magnitude >= _MIN_MASK_VALUE].astype(np.float64), 1e39)
    return large.size, float(large.sum())


def _can_lose_precision(runner: RegionRunner) -> bool:
    """Whether terms of the candidate may cancel at ordinary amplitudes, as in (x + 1e9) - 1e9."""
    model = runner.context.candidate
    nodes = [node for node in runner.region.candidate if model.is_data_dependent(node)]
    with_constants = [node for node in nodes if not model.data_dependent.issuperset(node.get_dependencies())]
    has_shift = any(entry.relation and entry.relation.shift.any() for entry in runner.inputs.values())
    return has_shift or sum(node.op not in DATA_MOVEMENT_OPS for node in with_constants) > 1


def _iter_input_gains(
    runner: RegionRunner, examples: Probe, inputs: list[ValuePair], precision: Precision
) -> Iterator[dict[ValuePair, float | Array]]:
    """Yield the inputs to vary in each linear probe, with the relative amplitudes of their channels."""
    group_count = min(len(inputs), _MAX_INPUT_GROUPS if len(inputs) > 1 and _sums_inputs(runner) else 1)
    for index in range(group_count):
        yield dict.fromkeys(inputs[index::group_count], 1.0)
    # The remaining probes are for small terms in the sums of a layer.
    for pair in inputs[:_MAX_INPUT_GROUPS] if runner.context.has_layer(runner.region) else ():
        if not isinstance(examples[pair], np.ndarray):
            continue
        estimate = _estimate_channel_weights(runner.context.original, runner.region.original, pair.original)
        weights = _reshape_to_broadcast(estimate, examples[pair].shape)
        if weights is not None and _MIN_GAIN_RATIO * weights.min() < weights.max() < np.inf:
            yield {pair: 1 / np.maximum(weights / weights.max() * precision.max_column_gain, 1)}
        # An error in a few channels of the previous site looks like a scale, and must not be diluted by the others.
        if relation := runner.inputs[pair].relation:
            is_rescaled = np.abs(relation.scale - 1) > precision.site
            if 0 < is_rescaled.mean() <= 0.5:
                yield {pair: is_rescaled}


def _sums_inputs(runner: RegionRunner) -> bool:
    """Whether an output channel can depend on two inputs. If they are only concatenated, one probe covers them all."""
    for side, nodes in enumerate(runner.region.sides):
        sources = {pair[side]: {pair} for pair in runner.inputs}
        for node in nodes:
            operands = [sources[value] for value in node.get_dependencies() if value in sources]
            merged = set[ValuePair]().union(*operands)
            is_channelwise = len(operands) == 1 and node.op in ("Add", BATCH_NORM, "Div", "Identity", "Mul", "Sub")
            if len(merged) > 1 and not (is_channelwise or node.op == "Concat"):
                return True
            sources.update(dict.fromkeys(node.get_outputs(), merged) if operands else ())
    return False


def _estimate_channel_weights(model: IndexedModel, nodes: list[Node], value: Value) -> Array:
    """Return the approximate gain of each channel of `value`, along its first path up to the first layer."""
    weights = np.ones(())
    for node in nodes:
        if value not in node.inputs or not model.is_data_dependent(node):
            continue
        factor = _get_channel_factor(model, node)
        if factor is None or (weights.size > 1 < factor.size and weights.size != factor.size):
            return weights
        weights = factor * (weights.reshape(factor.shape) if weights.size == factor.size else weights)
        if node.op in LAYER_OPS:
            break
        value = node.output
    return weights


def _get_channel_factor(model: IndexedModel, node: Node) -> Array | None:
    """A vector is along axis 1, unless it has more axes or comes from a Mul, a Div or a MatMul."""
    if node.op in ("Add", "AveragePool", "Cast", "Flatten", "Identity", "Neg", "Reshape", "Sub", "Sum"):
        return np.ones(())
    operands = [value for value in node.get_dependencies() if value not in model.data_dependent]
    if node.op in LAYER_OPS:
        weight = node.get_input(WEIGHT)
        tensor = model.get_constant(weight) if not weight.producer or weight.producer.op != "DequantizeLinear" else None
        layout = get_layer_layout(node, tensor.shape) if tensor else None
        if not (tensor and layout) or tensor.shape[1] == 1 < layout.groups:  # depthwise: each output reads one channel
            return None
        if layout.row_side == "input" or layout.groups > 1:
            return layout.broadcast_to_output(layout.compute_channel_max_abs(tensor, "input"))
        rows = np.abs(next(tensor.iter_blocks(_SAMPLED_WEIGHT_ROWS)).astype(np.float32, copy=False))
        return layout.broadcast_to_output(metrics.compute_slice_max(rows, 1).ravel().astype(np.float64))
    tensors = list(map(model.get_constant, operands)) if node.op in ("Div", "Mul", BATCH_NORM) else []
    arrays = [np.abs(tensor.to_numpy().astype(np.float64)) for tensor in tensors if tensor]
    if len(arrays) == 4:
        return np.asarray(arrays[0] / np.sqrt(arrays[3] + node.get_attribute("epsilon", 1e-5)))
    return (1 / arrays[0] if node.op == "Div" else arrays[0]) if len(arrays) == len(tensors) == 1 else None


def _reshape_to_broadcast(weights: Array, shape: tuple[int, ...]) -> Array | None:
    """Any amplitudes are valid for a probe, so a wrong guess of the axis costs sensitivity and nothing else."""
    if weights.size < 2:
        return None
    if weights.ndim <= len(shape) and all(a in (1, b) for a, b in zip(weights.shape[::-1], shape[::-1], strict=False)):
        return weights
    if shape[1:2] == (weights.size,):
        return weights.reshape(-1, *[1] * len(shape[2:]))
    return weights.reshape(shape[1:]) if math.prod(shape[1:]) == weights.size else None
