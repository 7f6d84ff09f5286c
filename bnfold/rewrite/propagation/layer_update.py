"""The planned weight and bias of a linear layer."""

from collections.abc import Collection, Mapping

import numpy as np

from bnfold.ir.editor import NewConstant, Operand
from bnfold.ir.graph import Edge, Node
from bnfold.ir.layers import BIAS, WEIGHT, LayerLayout, Side, get_layer_layout
from bnfold.ir.tensors import FLOAT_DTYPES, Array, ArrayTensor, LazyTensor, ScaledTensor
from bnfold.rewrite import numerics, runtime_constraints
from bnfold.rewrite.context import RewriteContext
from bnfold.rewrite.patch import Edit, InsertAfter, RemoveAttribute, ReplaceInput
from bnfold.rewrite.propagation import quantized_weights
from bnfold.rewrite.propagation.affine import AffineMap
from bnfold.rewrite.propagation.quantized_weights import QuantizedConstant, Requantizer, read_quantized
from bnfold.rewrite.rejection import RewriteRejection, SizeMismatchRejection, make_quantization_rejection

_MAX_SPARSE_FRACTION = 1 / 8  # of the channels of a shift that are nonzero
_MAX_CACHED_WEIGHT_BYTES = 64 << 20  # of the one weight that stays in memory for sparse shifts


class LayerUpdate:
    """Accumulates the affine maps that a layer absorbs. The numerical limits are tested in `build_edits`."""

    def __init__(self, context: RewriteContext, node: Node) -> None:
        self.context, self.node = context, node
        self.quantized = read_quantized(context, node.get_input(WEIGHT))
        self.weight: LazyTensor = self.quantized.integers if self.quantized else context.require_constant(node, WEIGHT)
        self.dtype = self.quantized.dtype if self.quantized else self.weight.dtype
        layout = get_layer_layout(node, self.weight.shape)
        if layout is None or self.dtype not in FLOAT_DTYPES:
            raise RewriteRejection("wrong-axis", f"the weight of {node} has no single channel axis")
        self.layout = layout
        self.output_factor: Array | None = None
        self.input_factor: Array | None = None
        self.bias: Array | None = None  # None while it is unchanged. It includes Gemm's beta.

    @property
    def is_changed(self) -> bool:
        return not (self.output_factor is None and self.input_factor is None and self.bias is None)

    @property
    def requires_add(self) -> bool:
        return self.bias is not None and not self.layout.has_bias_input

    def to_channel_vectors(self, affine: AffineMap, side: Side) -> AffineMap:
        """Return `affine` as vectors, with one element for each channel of `side`."""
        axis, channel_count = self.layout.get_channel_axis(side), self.layout.count_channels(side)
        vectors = affine.to_vectors(axis, channel_count)
        if vectors is not None:
            return vectors
        if affine.axes == [axis]:
            message = f"{self.node} has {channel_count} {side} channels, but the scale has {affine.get_size(axis)}"
            raise SizeMismatchRejection("wrong-axis", message)
        raise RewriteRejection("wrong-axis", f"the scale and shift are not along the channel axis of {self.node}")

    def apply_to_output(self, affine: AffineMap) -> None:
        """Make the layer compute affine(output). `affine` holds per-channel vectors."""
        if affine.has_scale:
            self.output_factor = affine.scale if self.output_factor is None else self.output_factor * affine.scale
        if affine.has_shift or self.bias is not None or self.node.get_optional_input(BIAS):
            bias = self.read_bias() if self.bias is None else self.bias
            self.bias = affine.scale * bias + affine.shift

    def scale_input(self, factor: Array) -> None:
        self.input_factor = factor if self.input_factor is None else self.input_factor * factor

    def compute_shift_response(self, shift: Array) -> Array:
        """Return the change in each output channel when `shift` is added to the input channels."""
        weight = ScaledTensor(self._scale_weight(), self.layout.broadcast_to_weight(shift, "input"))
        is_sparse = np.count_nonzero(shift) < _MAX_SPARSE_FRACTION * len(shift) and self.layout.groups == 1
        if is_sparse and self.weight.nbytes <= _MAX_CACHED_WEIGHT_BYTES:
            response = self._sum_input_channels(weight, np.flatnonzero(shift))
        else:
            response = self.layout.reduce(np.add, weight, "output")
        return np.asarray(response * self.node.get_attribute("alpha", 1))

    def _sum_input_channels(self, weight: ScaledTensor, channels: Array) -> Array:
        """Each input of a wide Concat shifts a few channels. Reading the whole weight for each would be quadratic."""
        axis = self.layout.get_weight_axis("input")
        selected = self.context.load_cached(weight.source).take(channels, axis).astype(np.float64)
        for factor in weight.factors.values():
            selected *= factor.take(channels, axis) if factor.ndim > axis and factor.shape[axis] > 1 else factor
        return np.asarray(selected.sum((axis, *range(2, selected.ndim))))

    def read_bias(self) -> Array:
        """Return the original bias, multiplied by Gemm's beta."""
        beta = self.node.get_attribute("beta", 1)
        if not (self.node.get_optional_input(BIAS) and beta):
            return np.zeros(())
        quantized = self._read_integer_bias()
        bias = quantized.dequantize() if quantized else self.context.require_constant(self.node, BIAS).to_numpy()
        if not np.count_nonzero(bias):
            return np.zeros(())  # for any shape: PyTorch gives a Conv3d without a bias zeros of shape (channels, 2)
        if bias.shape[-1:] not in ((), (1,), (self.layout.count_channels("output"),)):
            raise RewriteRejection("wrong-axis", f"the bias shape {bias.shape} of {self.node} does not fit its weight")
        return np.asarray(beta * bias.astype(np.float64))

    def build_edits(self, removed: Collection[Node], new_constants: Mapping[Edge, LazyTensor]) -> list[Edit]:
        """Plan for the patched graph, which lacks the `removed` nodes and has the `new_constants` of other nodes."""
        if self.quantized:
            operands = self._build_quantized_operands(self.quantized, removed, new_constants)
            return build_layer_edits(self.layout, operands)
        return build_layer_edits(self.layout, self._build_float_operands(removed)) if self.is_changed else []

    def _build_float_operands(self, removed: Collection[Node]) -> dict[int, Operand]:
        runtime_constraints.require_no_implicit_quantization(self.node, removed)
        operands: dict[int, Operand] = {}
        weight = self._scale_weight()
        if weight is not self.weight:
            if self.input_factor is not None:
                numerics.require_input_factor(self.weight, self.input_factor, self.node)
            numerics.require_weight(weight, self.node)
            operands[WEIGHT] = make_constant_input(self.node, WEIGHT, weight)
        if self.bias is not None:
            operands[BIAS] = self._build_float_bias(self.bias)
        return operands

    def _scale_weight(self) -> LazyTensor:
        weight = self.weight
        if self.output_factor is not None:
            weight = ScaledTensor(weight, self.layout.broadcast_to_weight(self.output_factor, "output"))
        if self.input_factor is not None:
            weight = ScaledTensor(weight, self.layout.broadcast_to_weight(self.input_factor, "input"))
        return weight

    def _build_float_bias(self, bias: Array) -> NewConstant:
        numerics.require_representable(bias, self.dtype, self.node)
        return make_constant_input(self.node, BIAS, ArrayTensor(bias, self.dtype))

    def _read_integer_bias(self) -> QuantizedConstant | None:
        value = self.node.get_optional_input(BIAS)
        bias = read_quantized(self.context, value) if value else None
        if bias is None:
            return None
        is_vector = bias.integers.dtype == np.int32 and bias.shape == (self.layout.count_channels("output"),)
        if not (self.quantized and is_vector and self.node.get_attribute("beta", 1) == 1):
            message = f"the quantized bias of {self.node} is not an int32 vector that accompanies a quantized weight"
            raise make_quantization_rejection(message)
        return bias

    def _build_quantized_operands(
        self, weight: QuantizedConstant, removed: Collection[Node], new_constants: Mapping[Edge, LazyTensor]
    ) -> dict[int, Operand]:
        factor = np.ones(self.layout.count_channels("output")) if self.output_factor is None else self.output_factor
        integer_bias = self._read_integer_bias()
        if integer_bias:
            input_scale: Array | None = np.abs(integer_bias.scale / weight.scale)
        else:
            dequantizer = runtime_constraints.find_input_dequantizer(self.node, removed)
            input_scale = quantized_weights.get_activation_scale(self.context, dequantizer)
        requantizer = Requantizer(self.layout, weight, factor, self._compute_bias_magnitude(new_constants), input_scale)
        operands = {WEIGHT: requantizer.build_weight(self.context.graph.opset)}
        if self.bias is not None and integer_bias and input_scale is not None:
            step = input_scale * requantizer.scale
            operands[BIAS] = quantized_weights.build_integer_bias(integer_bias, self.bias, step)
        elif self.bias is not None:
            operands[BIAS] = self._build_float_bias(self.bias)
        return operands

    def _compute_bias_magnitude(self, new_constants: Mapping[Edge, LazyTensor]) -> Array:
        """Return |bias| for each channel. Runtimes treat an Add after a MatMul as its bias."""
        channel_count, edge = self.layout.count_channels("output"), self.layout.find_bias_add()
        bias = np.zeros(channel_count) if self.bias is None else self.bias
        if edge:
            addend = (new_constants.get(edge) or self.context.require_constant(*edge)).to_numpy()
            bias = bias + (addend if addend.shape[-1:] == (channel_count,) else np.abs(addend).max())
        return np.asarray(np.abs(bias).reshape(-1, channel_count).max(0))


def make_constant_input(node: Node, slot: int, tensor: LazyTensor) -> NewConstant:
    """Name `tensor` after the input that it replaces. An absent input is a bias, and is named after the weight."""
    old = node.get_optional_input(slot)
    return NewConstant(tensor, old) if old else NewConstant(tensor, node.get_input(WEIGHT), "bias")


def build_layer_edits(layout: LayerLayout, operands: Mapping[int, Operand]) -> list[Edit]:
    """Return the edits that give a layer `operands`, by slot. A new bias includes Gemm's beta."""
    node = layout.node
    edits: list[Edit] = [
        InsertAfter(node, "Add", operand)
        if slot == BIAS and not layout.has_bias_input
        else ReplaceInput(node, slot, operand)
        for slot, operand in operands.items()
    ]
    if BIAS in operands and node.get_attribute("beta", 1) != 1:
        edits.append(RemoveAttribute(node, "beta"))
    return edits
