"""Partition two models into layers, at the tensors of the reference that the candidate also computes.

Converters keep tensor names. The candidate holds a tensor T under that name, or as the integers `T_quantized`, and its
consumers read it after any QuantizeLinear, DequantizeLinear and narrowing Cast nodes, which belong to T's layer.
"""

import itertools
from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from bnfold.ir.graph import Node, Value, find_ancestors, is_dequantizer, is_quantizer
from bnfold.ir.tensors import Array
from bnfold.runtime.subgraph_runner import list_dependencies
from bnfold.verify.partition.model import IndexedModel

# A quantizer removes these and lets the preceding layer's output range do their clipping.
_FUSED_ACTIVATIONS = ("Relu", "Clip")
# These run on quantized integers, and their outputs have the scale of their first input.
_SCALE_PRESERVING_OPS = frozenset(
    "AveragePool Flatten Gather MaxPool Pad Reshape Resize Slice Split Squeeze Transpose Unsqueeze".split()
)


class Counterpart(NamedTuple):
    """A `value` of the candidate that holds the reference's `tensor`. It has a `scale` if it is or was quantized."""

    tensor: Value
    value: Value
    scale: Value | None = None
    step: float = 1.0  # the value of `scale`
    zero_point: Array = np.zeros((), np.uint8)

    def quantize(self, array: Array) -> Array:
        limits = np.iinfo(self.zero_point.dtype)
        levels = np.rint(array.astype(np.float32, copy=False) / self.step) + int(self.zero_point)
        return np.asarray(np.clip(levels, limits.min, limits.max), self.zero_point.dtype)

    def dequantize(self, array: Array) -> Array:
        """Return a floating-point `array` unchanged."""
        is_quantized = array.dtype.kind in "iu"
        return np.asarray((array.astype(np.float32) - int(self.zero_point)) * self.step) if is_quantized else array


class Layer(NamedTuple):
    """The subgraphs of both models that compute `tensor`. Its error is measured at the last of `outputs`."""

    tensor: Value
    nodes: list[Node]  # of the reference
    reference_inputs: list[Value]
    inputs: list[Counterpart]
    outputs: list[Counterpart]

    def list_values(self) -> list[Value]:
        """Return the values of both models that the layer reads or computes."""
        pairs = [(entry.tensor, entry.value) for entry in self.inputs + self.outputs]
        return [*self.reference_inputs, *itertools.chain.from_iterable(pairs)]


def match_layers(reference: IndexedModel, candidate: IndexedModel) -> list[Layer]:
    """Return the layers in execution order. Each input of the models is a layer too, since it may be quantized."""
    pairs = list(zip(reference.inputs, candidate.inputs, strict=True))
    known_tensors = set(reference.inputs)
    known_values = {value: Counterpart(tensor, value) for tensor, value in pairs}
    layers = []
    for tensor, outputs in _iter_counterparts(reference, candidate):
        values = [output.value for output in outputs]
        if tensor not in known_tensors and not known_values.keys().isdisjoint(values):
            continue  # the candidate has one value for two tensors
        nodes, reference_inputs = _find_subgraph([tensor], known_tensors)
        _, inputs = _find_subgraph(values, known_values)
        layers.append(Layer(tensor, nodes, reference_inputs, [known_values[value] for value in inputs], outputs))
        known_tensors.add(tensor)
        known_values.update(zip(values, outputs, strict=True))
    return layers


def _find_subgraph(outputs: list[Value], known: Container[Value]) -> tuple[list[Node], list[Value]]:
    """Return the nodes that compute `outputs`, and the `known` values that they start from."""
    nodes = find_ancestors(outputs, known)
    return nodes, [value for value in dict.fromkeys([*list_dependencies(nodes), *outputs]) if value in known]


def _iter_counterparts(reference: IndexedModel, candidate: IndexedModel) -> Iterator[tuple[Value, list[Counterpart]]]:
    """Yield each matched tensor with the values in which the candidate's next layers receive it."""
    computed = [value for node in find_ancestors(reference.outputs) for value in node.get_outputs()]
    tensors = [*reference.inputs, *(value for value in computed if value.depends_on_data)]
    matches = {tensor: candidate.values[tensor.name] for tensor in tensors if tensor.name in candidate.values}
    matches.update(zip(reference.inputs + reference.outputs, candidate.inputs + candidate.outputs, strict=True))
    matched_values = set(matches.values())
    for tensor in tensors:
        if tensor.producer and _is_activation_input(tensor):
            continue
        roots = [_skip_widening_cast(tensor, matches.get(tensor)), _find_quantized_value(tensor, candidate)]
        values = {value for root in roots if root for value in _iter_conversions(root, matched_values)}
        exits = [value for value in values if value.is_graph_output or _has_consumer_outside(value, values)]
        exits.sort(key=lambda value: (value.producer.order if value.producer else -1, value.name))
        if exits:
            yield tensor, [_create_counterpart(tensor, value, candidate) for value in exits]


def _is_activation_input(value: Value) -> bool:
    consumer = value.get_sole_consumer()
    return consumer is not None and consumer.op in _FUSED_ACTIVATIONS


def _skip_widening_cast(tensor: Value, value: Value | None) -> Value | None:
    """A layer ends before an added Cast to float32, with which the CPU provider would skip the rounding to float16."""
    cast = value.producer if value and tensor.producer and tensor.producer.op != "Cast" else None
    return cast.get_input(0) if cast and cast.op == "Cast" and cast.get_attribute("to") == TensorProto.FLOAT else value


def _find_quantized_value(tensor: Value, candidate: IndexedModel) -> Value | None:
    """In the QOperator format, the output of a removed activation has the name of that activation's input."""
    value = candidate.values.get(f"{tensor.name}_quantized")
    if value is None and tensor.producer and tensor.producer.op in _FUSED_ACTIVATIONS:
        source = tensor.producer.get_input(0)
        is_removed = _is_activation_input(source) and source.name not in candidate.values
        value = candidate.values.get(f"{source.name}_quantized") if is_removed else None
    return value if value and _find_scale_slot(value) else None


def _iter_conversions(value: Value, matched_values: Container[Value]) -> Iterator[Value]:
    """Yield `value`, and each value that only changes its number format and is no other tensor of the reference."""
    stack = [value]
    while stack:
        yield (value := stack.pop())
        for node, slot in value.uses:
            if slot == 0 and node.scope is value.scope and _is_conversion(node) and node.output not in matched_values:
                stack.append(node.output)


def _is_conversion(node: Node) -> bool:
    """A dynamic quantizer, whose output has no stored scale, belongs to the layer that reads that output."""
    if node.op == "Cast":
        return node.get_attribute("to") in (TensorProto.FLOAT16, TensorProto.BFLOAT16)
    return is_dequantizer(node) or (is_quantizer(node) and _find_scale_slot(node.output) is not None)


def _has_consumer_outside(value: Value, values: set[Value]) -> bool:
    return any(values.isdisjoint(node.outputs) for node, _ in value.uses)


def _find_scale_slot(value: Value) -> tuple[Node, int] | None:
    """Return where the constant scale of the integers `value` is read. Operators list it right after the tensor."""
    stack = [value]
    while stack:
        for node, slot in stack.pop().uses:
            if is_dequantizer(node) or node.op.rpartition(".")[2].startswith(("QLinear", "QGemm")):
                scale = node.get_optional_input(slot + 1)
                return (node, slot + 1) if scale and not scale.is_dynamic else None
            if slot == 0 and node.op in _SCALE_PRESERVING_OPS:
                stack += node.get_outputs()
    return None


def _create_counterpart(tensor: Value, value: Value, candidate: IndexedModel) -> Counterpart:
    """Only per-tensor integer quantization with a stated zero point is recorded."""
    producer = value.producer
    edge = (producer, 1) if producer and is_dequantizer(producer) else _find_scale_slot(value)
    operands = edge[0].inputs[edge[1] : edge[1] + 2] if edge else []
    match [constant.to_numpy() for operand in operands if operand and (constant := candidate.constants(operand))]:
        case [step, zero_point] if zero_point.size == 1 and zero_point.dtype.kind in "iu":
            return Counterpart(tensor, value, operands[0], step.item(), zero_point.reshape(()))
    return Counterpart(tensor, value)
