"""Constraints that come from how inference runtimes optimize a graph.

A rewrite must not create a pattern that a runtime computes incorrectly. Nor may it remove a constant from a
decomposed activation, normalization or attention, which runtimes would then no longer fuse into one kernel.
"""

from collections.abc import Collection, Container

from bnfold.ir.graph import BATCH_NORM, Node, Value, is_dequantizer, is_quantizer
from bnfold.ir.layers import CONVOLUTION_OPS
from bnfold.ir.traversal import MAX_PATTERN_DEPTH, find_source, iter_consumers, iter_upstream
from bnfold.rewrite.rejection import RewriteRejection, make_quantization_rejection

_NO_OPS = frozenset({"Identity", "Dropout"})  # every converter removes them
_SHIFT_OPS = ("Add", "Sub")
_CLAMP_OPS = frozenset({"Relu", "Clip"})  # converters fuse them into the preceding layer
# onnxruntime propagates a quantizer across these.
_QDQ_TRANSPARENT_OPS = _NO_OPS | {"Flatten", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
_LAYOUT_OPS = frozenset("Cast Expand Flatten Gather Identity Reshape Slice Split Squeeze Transpose Unsqueeze".split())
_PREPROCESSING_OPS = _LAYOUT_OPS | {"Pad", "Resize", "Upsample", "Add", "Sub", "Mul", "Div"}
_INTEGER_LAYER_OPS = (
    "ConvInteger", "MatMulInteger",
    "com.microsoft.DynamicQuantizeMatMul", "com.microsoft.MatMulIntegerToFloat", "com.microsoft.MatMulNBits",
)  # fmt: skip


def require_no_bare_shift(source: Value, result: Value, removed: Collection[Node]) -> None:
    """Reject if replacing `result` with `source` leaves the sequence Conv, Relu, Add of a constant.

    MNN silently moves such an Add before the Relu.
    """
    if shifts := _find_bare_shifts(_find_producer(source), result, removed):
        message = f"{shifts[0]} would directly follow a convolution and its activation, which MNN computes incorrectly"
        raise RewriteRejection("bare-shift", message)


def _find_bare_shifts(producer: Node | None, result: Value, removed: Collection[Node]) -> list[Node]:
    """The `removed` nodes are before the Relu, between the Relu and the Add, or after the Add."""
    if producer is None:
        return []
    if producer.op in CONVOLUTION_OPS:
        if all(node.op == BATCH_NORM for node in removed):
            return []  # MNN makes the same fold in the original
        clamps = [node for node in _find_consumers(result) if node.op in _CLAMP_OPS]
        return [shift for clamp in clamps for shift in _find_shift_consumers(clamp.output)]
    if _is_fused_clamp(producer):
        return _find_shift_consumers(result)
    sources = map(_find_producer, producer.get_dependencies())
    return [producer] if _is_bare_shift(producer, result) and any(map(_is_fused_clamp, sources)) else []


def _find_shift_consumers(value: Value) -> list[Node]:
    return [node for node in _find_consumers(value) if node.op in _SHIFT_OPS and _is_bare_shift(node, node.output)]


def _is_fused_clamp(node: Node | None) -> bool:
    layer = _find_producer(node.get_input(0), _NO_OPS | {BATCH_NORM}) if node and node.op in _CLAMP_OPS else None
    return layer is not None and layer.op in CONVOLUTION_OPS


def _is_bare_shift(node: Node, result: Value) -> bool:
    """Whether `node` adds a constant, and no Mul or Div consumes `result` to form a BatchNorm with it."""
    if node.op not in _SHIFT_OPS or _has_only_dynamic_inputs(node):
        return False
    return not any(consumer.op in ("Mul", "Div") for consumer, _ in result.uses)


def find_input_dequantizer(layer: Node, removed: Container[Node] = ()) -> Node | None:
    """Return the DequantizeLinear that a runtime finds on the input of `layer` in a graph without `removed`."""
    producer = _find_producer(layer.get_input(0), _QDQ_TRANSPARENT_OPS, removed)
    return producer if producer and is_dequantizer(producer) else None


def find_enclosing_dequantizer(node: Node, removed: Container[Node] = ()) -> Node | None:
    """Return the DequantizeLinear before `node` if a QuantizeLinear follows it. Runtimes then run it on integers."""
    dequantizer = find_input_dequantizer(node, removed)
    consumers = _find_consumers(node.output, _QDQ_TRANSPARENT_OPS | _CLAMP_OPS, removed) if dequantizer else []
    return dequantizer if any(map(is_quantizer, consumers)) else None


def require_no_implicit_quantization(layer: Node, removed: Collection[Node]) -> None:
    """Between DequantizeLinear and QuantizeLinear, onnxruntime rounds float weights to int8 with a single scale."""
    if find_enclosing_dequantizer(layer, removed) is None:
        return
    consumer = layer.output.get_sole_consumer()
    if layer.op in CONVOLUTION_OPS and consumer and consumer.op == BATCH_NORM and list(removed) == [consumer]:
        return  # onnxruntime makes the same fold in the original
    raise make_quantization_rejection(
        f"{layer} would be between two quantizers, where onnxruntime rounds its weights to int8"
    )


def is_in_fused_pattern(node: Node, source: Value, is_scalar: bool) -> bool:
    """Whether `node`, which combines `source` with a constant, is part of a pattern that runtimes fuse."""
    # The 0.5 of GELU and the 1/6 of HardSwish follow a product of two dynamic tensors.
    if is_scalar and (_is_dynamic_op(source.producer, "Mul") or _is_attention_scale(node)):
        return True
    if node.op == "Add":  # from a normalization's beta back across its gamma
        source = find_source(source, lambda gamma: gamma.op == "Mul" and not _has_only_dynamic_inputs(gamma), 1)
    return _is_normalized(source)


def _is_attention_scale(node: Node) -> bool:
    """Whether the output of `node` reaches a matrix product of dynamic tensors, possibly after a split into heads."""
    consumers = iter_consumers(node.output, lambda consumer: consumer.op in _LAYOUT_OPS, MAX_PATTERN_DEPTH)
    return any(_is_dynamic_op(consumer, "MatMul", "Einsum") for consumer in consumers)


def _is_normalized(value: Value) -> bool:
    """Match x / deviation, x * (1 / deviation), and GroupNorm, which is exported as a reshaped InstanceNorm."""
    producer = find_source(value, lambda node: node.op in ("Cast", "Reshape"), max_depth=2).producer
    if producer and _is_dynamic_op(producer, "Mul"):
        return any(_is_produced_by(factor, "Reciprocal", "Div", "Pow") for factor in producer.get_dependencies())
    return producer is not None and (_is_dynamic_op(producer, "Div") or producer.op == "InstanceNormalization")


def is_raw_input(value: Value) -> bool:
    """Whether `value` is a model input or the accumulator of an integer layer, and hence not a feature map."""
    *_, value = iter_upstream(value, _select_preprocessed_input, MAX_PATTERN_DEPTH)
    return find_integer_layer(value.producer) is not None if value.producer else value.scope.owner is None


def find_integer_layer(node: Node) -> Node | None:
    """Return the layer with integer weights that is `node`, or whose accumulator `node` casts or multiplies."""
    values = node.get_dependencies() if node.op == "Mul" else node.get_outputs()
    producers = (_find_producer(value, ("Cast",)) for value in values)
    return next((layer for layer in producers if layer and layer.op in _INTEGER_LAYER_OPS), None)


def _select_preprocessed_input(node: Node) -> Value | None:
    sources = [source for source in node.get_dependencies() if source.depends_on_data]
    return sources[0] if len(sources) == 1 and node.op in _PREPROCESSING_OPS else None


def _is_produced_by(value: Value, *ops: str) -> bool:
    return value.producer is not None and value.producer.op in ops


def _is_dynamic_op(node: Node | None, *ops: str) -> bool:
    return node is not None and node.op in ops and _has_only_dynamic_inputs(node)


def _has_only_dynamic_inputs(node: Node) -> bool:
    return all(operand.is_dynamic for operand in node.get_dependencies())


def _find_producer(value: Value, skipped_ops: Container[str] = _NO_OPS, removed: Container[Node] = ()) -> Node | None:
    return find_source(value, lambda node: node.op in skipped_ops or node in removed).producer


def _find_consumers(value: Value, skipped_ops: Container[str] = _NO_OPS, removed: Container[Node] = ()) -> list[Node]:
    return list(iter_consumers(value, lambda node: node.op in skipped_ops or node in removed))
