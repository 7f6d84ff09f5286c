"""The pass that replaces each remaining BatchNormalization with other operators, for runtimes that lack it."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

from bnfold.ir.constant_ops import DEFAULT_EPSILON
from bnfold.ir.editor import NewConstant, NewNode, Operand
from bnfold.ir.graph import BATCH_NORM, Node, Value
from bnfold.ir.tensors import BFLOAT16, Array, ArrayTensor, DType, to_onnx_dtype
from bnfold.results import Kept, Respelled
from bnfold.rewrite import numerics, runtime_constraints
from bnfold.rewrite.context import RewriteContext, make_unknown_shape_rejection
from bnfold.rewrite.passes.base import Match
from bnfold.rewrite.passes.chains import AffineChain
from bnfold.rewrite.patch import Patch, Record, ReplaceAllUses
from bnfold.rewrite.propagation.affine import AffineMap
from bnfold.rewrite.propagation.quantized_weights import MIN_PER_CHANNEL_OPSET, get_activation_scale, read_quantized
from bnfold.rewrite.propagation.rules import batch_norm
from bnfold.rewrite.rejection import RewriteRejection

type LoweredForm = Literal["conv", "mul-add"]

_INT8_MAX = 127


class LowerBatchNorm:
    """Lowers the `kept` BatchNorms to `form`, or to Mul and Add where a Conv is not possible."""

    def __init__(self, form: LoweredForm, kept: Mapping[Node, Kept]) -> None:
        self._form, self._kept = form, kept

    def find_matches(self, context: RewriteContext) -> Iterator[Match[Node]]:
        return (Match(node, (node,)) for node in self._kept)

    def plan_patch(self, context: RewriteContext, node: Node) -> Patch:
        if node.op != BATCH_NORM:  # it is already decomposed
            return Patch([], [], [self._make_record(node, "mul-add")])
        context.require_editable(node)
        batch_norm.require_inference_mode(node)
        builder = _ReplacementBuilder(context, node)
        affine = builder.read_constant_affine()
        if affine is None:
            conv, result = None, builder.build_formula()
        else:
            conv = builder.build_conv(affine) if self._form == "conv" else None
            result = conv or builder.build_mul_add(affine)
        record = self._make_record(node, "conv" if conv else "mul-add")
        return Patch([ReplaceAllUses(node, result, keep_name=True)], [node], [record])

    def _make_record(self, node: Node, form: LoweredForm) -> Record:
        return Record(node, Respelled(node.label, form, self._kept[node].code, self._kept[node].reason))


class _ReplacementBuilder:
    """Builds nodes that are equivalent to the BatchNormalization `node`."""

    def __init__(self, context: RewriteContext, node: Node) -> None:
        self.context, self.node, self.source = context, node, node.get_input(0)
        get_dtype = context.get_dtype
        dtype = get_dtype(self.source) or get_dtype(node.output) or get_dtype(node.get_input(batch_norm.GAMMA))
        if dtype is None:
            raise make_unknown_shape_rejection(self.source)
        self.dtype = dtype

    def read_constant_affine(self) -> AffineMap | None:
        """Return the scale and the shift, if they are constants within the numerical limits of the type."""
        node = self.node
        try:
            quantized = {slot: read_quantized(self.context, node.get_input(slot)) for slot in batch_norm.PARAMETERS}
            tensors = {slot: ArrayTensor(each.dequantize(), each.dtype) for slot, each in quantized.items() if each}
            op = batch_norm.read(self.context, node, tensors)
            numerics.require_factors(op.affine.scale, self.dtype, node)
            numerics.require_representable(op.affine.shift, self.dtype, node)
            numerics.require_cancellable(AffineChain([op]).statistics, op.source, self.dtype)
        except RewriteRejection:
            return None
        return op.affine

    def build_conv(self, affine: AffineMap) -> Operand | None:
        """Return a depthwise 1x1 convolution, or None if there is none for this type and rank."""
        # onnxruntime has no Conv in float64, and ONNX has one in bfloat16 only from opset 22.
        if self.dtype == np.float64 or (self.dtype == BFLOAT16 and self.context.graph.opset < 22):
            return None
        if affine.scale.ndim < 2 or not batch_norm.is_per_channel(self.context, self.node):
            return None
        channel_count, *kernel_shape = affine.scale.shape
        input_scale = get_activation_scale(self.context, runtime_constraints.find_enclosing_dequantizer(self.node))
        weight: Operand | None = self._make_constant(affine.scale[:, None])
        if input_scale is not None:
            weight = self._build_int8_weight(affine, input_scale)
        inputs = weight and (self.source, weight, self._make_constant(affine.shift.ravel()))
        return inputs and self._make_node("Conv", *inputs, group=channel_count, kernel_shape=kernel_shape)

    def _build_int8_weight(self, affine: AffineMap, input_scale: Array) -> Operand | None:
        """Between quantizers a runtime rounds float weights. With one weight per scale, int8 is exact."""
        if self.context.graph.opset < MIN_PER_CHANNEL_OPSET:
            return None
        scale = np.abs(affine.scale.ravel()) / _INT8_MAX
        try:
            numerics.require_factors(scale, self.dtype, self.node)
            numerics.require_integer_bias(affine.shift.ravel() / input_scale / scale, np.array(_INT8_MAX), self.node)
        except RewriteRejection:
            return None
        integers = self._make_constant(np.sign(affine.scale[:, None]) * _INT8_MAX, np.dtype(np.int8))
        zero_point = self._make_constant(np.zeros(scale.shape), np.dtype(np.int8))
        return self._make_node("DequantizeLinear", integers, self._make_constant(scale), zero_point, axis=0)

    def build_mul_add(self, affine: AffineMap) -> Operand:
        product = self._make_node("Mul", self.source, self._make_constant(affine.scale))
        return self._make_node("Add", product, self._make_constant(affine.shift))

    def build_formula(self) -> Operand:
        """Return the full formula in at least float32, for parameters that cannot be reduced to constants."""
        op, dtype = self._make_node, np.dtype(np.float64 if self.dtype == np.float64 else np.float32)
        x, gamma, beta, mean, variance = (self._cast(value, dtype) for value in self.node.get_dependencies())
        epsilon = self._make_constant(np.array(self.node.get_attribute("epsilon", DEFAULT_EPSILON)), dtype)
        scale = op("Div", gamma, op("Sqrt", op("Add", variance, epsilon)))
        shift = op("Sub", beta, op("Mul", scale, mean))
        if batch_norm.is_per_channel(self.context, self.node):
            shape = self._build_broadcast_shape()
            scale, shift = op("Reshape", scale, shape), op("Reshape", shift, shape)
        result = op("Add", op("Mul", x, scale), shift)
        return result if dtype == self.dtype else op("Cast", result, to=to_onnx_dtype(self.dtype))

    def _build_broadcast_shape(self) -> Operand:
        """Return (-1, 1, 1, ...), with a 1 for each axis after the channels."""
        op, shape = self._make_node, self.context.shapes(self.source)
        if shape:
            return self._make_integers(-1, *[1] * len(shape[2:]))
        rank = op("Shape", op("Shape", self.source))
        ones = op("Tile", self._make_integers(1), op("Sub", rank, self._make_integers(2)))
        return op("Concat", self._make_integers(-1), ones, axis=0)

    def _cast(self, value: Value, dtype: DType) -> Operand:
        source_dtype = self.context.get_dtype(value)
        if source_dtype is not None and source_dtype == dtype:  # numpy treats None as equal to float64
            return value
        return self._make_node("Cast", value, to=to_onnx_dtype(dtype))

    def _make_integers(self, *values: int) -> Operand:
        return self._make_constant(np.array(values, np.int64), np.dtype(np.int64))

    def _make_constant(self, values: Array, dtype: DType | None = None) -> Operand:
        return NewConstant(ArrayTensor(values, dtype or self.dtype), self.node.output, "constant")

    def _make_node(self, op: str, *inputs: Operand, **attributes: Any) -> Operand:
        return NewNode(op, inputs, self.node.output, attributes, self.node, op.lower())
