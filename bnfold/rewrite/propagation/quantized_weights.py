"""Folding into QDQ weights: (q - zero_point) * scale * s equals (q - zero_point) * (scale * s).

The result must be accepted by every runtime:

- Scales are positive, as TensorRT and XNNPACK require. A negative s negates the integers.
- A per-tensor scale becomes per-channel only on int8 with zero point 0, as TFLite, XNNPACK and NNAPI require.
- An int32 bias has the scale x_scale * w_scale, or runtimes do not fuse the layer. They round a float bias to that
  step too, so the step must be fine enough for the shift, and the bias must fit in int32.
"""

import math
from typing import NamedTuple

import numpy as np

from bnfold.ir import tensors
from bnfold.ir.editor import NewConstant, NewNode, Operand
from bnfold.ir.graph import Node, Value, is_dequantizer, is_quantizer
from bnfold.ir.layers import LayerLayout
from bnfold.ir.tensors import Array, ArrayTensor, DType, LazyTensor, ScaledTensor, defer_computation
from bnfold.rewrite import numerics
from bnfold.rewrite.context import RewriteContext
from bnfold.rewrite.rejection import Hint, RewriteRejection, make_quantization_rejection

MIN_PER_CHANNEL_OPSET = 13
_DEQUANTIZE_OPS = ("DequantizeLinear", "com.microsoft.DequantizeLinear")
_INTEGERS, _SCALE, _ZERO_POINT = 0, 1, 2  # input slots
_ZERO_FILTER_BIAS_STEPS = 2**16  # the integer bias of an all-zero filter, whose scale is arbitrary


class QuantizedConstant(NamedTuple):
    """A DequantizeLinear of constants. `scale` and `zero_point` have one element, or one per index along `axis`."""

    node: Node
    integers: LazyTensor
    scale: Array
    zero_point: Array
    axis: int | None
    dtype: DType  # of the output

    @property
    def shape(self) -> tuple[int, ...]:
        return self.integers.shape

    def broadcast(self, vector: Array) -> Array:
        """Reshape `vector` to broadcast against the integers."""
        return vector.reshape([-1 if axis == self.axis else 1 for axis in range(len(self.shape))])

    def subtract_zero_point(self) -> LazyTensor:
        dtype = np.dtype(np.float32 if self.zero_point.itemsize < 4 else np.float64)
        zero_point = self.broadcast(self.zero_point).astype(dtype)
        return defer_computation(lambda values: values.astype(dtype) - zero_point, [self.integers], self.shape, dtype)

    def dequantize(self) -> Array:
        return np.asarray(self.subtract_zero_point().to_numpy() * self.broadcast(self.scale))

    def make_input(self, slot: int, values: Array, dtype: DType) -> NewConstant:
        """Return a replacement for the input `slot`."""
        return NewConstant(ArrayTensor(np.asarray(values), dtype), self.node.get_input(slot))


def read_quantized(context: RewriteContext, value: Value) -> QuantizedConstant | None:
    """Return None unless `value` is a dequantized constant."""
    node = value.producer
    if value.is_dynamic or node is None:
        return None
    if is_dequantizer(node):
        context.require_editable(node)
        return _read_dequantizer(context, node)
    if any(source.producer and is_dequantizer(source.producer) for source in node.get_dependencies()):
        raise make_quantization_rejection(f"{node} is between a quantized weight and its layer")
    return None


def _read_dequantizer(context: RewriteContext, node: Node) -> QuantizedConstant:
    integers, scale = context.constants(node.get_input(_INTEGERS)), context.require_constant(node, _SCALE)
    converts_type = node.get_attribute("output_dtype", 0) not in (0, tensors.to_onnx_dtype(scale.dtype))
    is_unsupported = node.op not in _DEQUANTIZE_OPS or node.get_attribute("block_size") or converts_type
    if is_unsupported or not integers or len(scale.shape) > 1:
        raise make_quantization_rejection(f"{node} is not standard per-tensor or per-channel quantization")
    scales = scale.to_numpy().astype(np.float64).ravel()
    zero_point = np.zeros(scales.size, integers.dtype)
    if node.get_optional_input(_ZERO_POINT):
        zero_point = context.require_constant(node, _ZERO_POINT).to_numpy().ravel()
    axis, count = None, 1
    if scales.size > 1:
        axis = node.get_attribute("axis", 1) % max(1, len(integers.shape))
        count = math.prod(integers.shape[axis : axis + 1])
    if not zero_point.size == scales.size == count:
        message = f"{node} has {scales.size} scales and {zero_point.size} zero points for {count} channels"
        raise RewriteRejection("quantised", message)
    return QuantizedConstant(node, integers, scales, zero_point, axis, scale.dtype)


def get_activation_scale(context: RewriteContext, dequantizer: Node | None) -> Array | None:
    """Return the scale of a quantized activation if it is constant, which a runtime requires to fuse the layer."""
    scale = context.constants(dequantizer.get_input(_SCALE)) if dequantizer else None
    return np.asarray(np.abs(scale.to_numpy().astype(np.float64)).max()) if scale else None


class Requantizer:
    """The new integers and scales of a layer whose output channels are multiplied by `factor`.

    Each filter's integers get an integer multiplier, and its scale gets the rest. The multiplier is the sign of the
    factor. For a low-amplitude filter it is larger, which makes the step of the bias finer. `bias` is the magnitude
    of the new bias, and `input_scale` is None unless a runtime rounds the bias.
    """

    def __init__(
        self, layout: LayerLayout, weight: QuantizedConstant, factor: Array, bias: Array, input_scale: Array | None
    ) -> None:
        self.layout, self.old, self.axis = layout, weight, layout.get_weight_axis("output")
        if weight.axis not in (None, self.axis) or factor.size != weight.shape[self.axis]:
            raise make_quantization_rejection(f"the scales of {weight.node} are not along the output channels")
        source = weight.node.get_input(_INTEGERS).producer
        self._quantizer = source if source and is_quantizer(source) else None
        self._is_symmetric_int8 = weight.integers.dtype == np.int8 and not weight.zero_point.any()
        signed_scale = weight.scale * factor
        self.multiplier = np.sign(signed_scale)
        self.scale = np.abs(np.where(signed_scale == 0, weight.scale, signed_scale))
        squares = weight.subtract_zero_point().map_elements(np.square)
        self.norms = np.sqrt(layout.reduce(np.add, squares, "output")) * (signed_scale != 0)
        if weight.axis is not None or self._is_symmetric_int8:
            self._rescale_small_filters(None if input_scale is None else bias / input_scale)
        if input_scale is not None:
            numerics.require_integer_bias(bias / input_scale / self.scale, self.norms, layout.node)
        _require_normal_scales(self.scale, weight)

    def _rescale_small_filters(self, relative_bias: Array | None) -> None:
        """Give all-zero and low-amplitude filters a scale that suits `relative_bias`, which is bias / input_scale."""
        is_zero = self.norms == 0
        if not is_zero.all():
            self.scale = np.where(is_zero, np.median(self.scale[~is_zero]), self.scale)
        if relative_bias is None:
            return
        self.scale = np.where(is_zero & (relative_bias != 0), relative_bias / _ZERO_FILTER_BIAS_STEPS, self.scale)
        is_coarse = numerics.is_coarse_bias(relative_bias / self.scale, self.norms) & (self.old.zero_point == 0)
        if is_coarse.any():
            maxima = self.layout.compute_channel_max_abs(self.old.subtract_zero_point(), "output")
            gain = np.where(is_coarse, np.maximum(1, (maxima.max() - 1) // maxima), 1)
            self.multiplier, self.scale, self.norms = self.multiplier * gain, self.scale / gain, self.norms * gain

    def build_weight(self, opset: int) -> Operand:
        """Return new nodes, since the old ones may have other consumers."""
        old = self.old
        is_per_tensor = old.axis is None and bool((self.scale == self.scale[0]).all())
        if old.axis is None and not is_per_tensor:
            self._require_per_channel_support(opset)
        attributes = {} if is_per_tensor else {"axis": self.axis}
        scale = self.scale[0] if is_per_tensor else self.scale
        parameters = [old.make_input(_SCALE, scale, old.dtype), *self._build_zero_point(scale.shape)]
        integers = self._build_integers(parameters, attributes)
        return NewNode(old.node.op, [integers, *parameters], old.node.output, attributes, old.node)

    def _require_per_channel_support(self, opset: int) -> None:
        subject = f"{self.old.node} would require per-channel scales"
        if not self._is_symmetric_int8:
            raise make_quantization_rejection(f"{subject}, which many runtimes accept only on int8 with zero point 0")
        if opset < MIN_PER_CHANNEL_OPSET and self.old.node.op == "DequantizeLinear":
            raise RewriteRejection("quantised", f"{subject}, which opset {opset} lacks", Hint.EXPORT_OPSET_13)

    def _build_zero_point(self, shape: tuple[int, ...]) -> list[Operand]:
        """A quantizer always gets a zero point, which determines its output type."""
        old, stored = self.old, self.old.node.get_optional_input(_ZERO_POINT)
        if stored is None and self._quantizer is None:
            return []
        if stored and old.zero_point.size == math.prod(shape):
            return [stored]
        return [old.make_input(_ZERO_POINT if stored else _SCALE, np.zeros(shape), old.zero_point.dtype)]

    def _build_integers(self, parameters: list[Operand], attributes: dict[str, int]) -> Operand:
        old, quantizer, source = self.old, self._quantizer, self.old.node.get_input(_INTEGERS)
        is_unchanged = bool((self.multiplier == 1).all())
        if is_unchanged and quantizer is None:
            return source
        centered = ScaledTensor(old.subtract_zero_point(), self.layout.broadcast_to_weight(self.multiplier, "output"))
        zero_point = old.broadcast(old.zero_point).astype(np.float64)
        integers = defer_computation(lambda values: values + zero_point, [centered], old.shape, old.integers.dtype)
        if not is_unchanged:
            self._require_in_range(integers)
        if quantizer is None:
            return NewConstant(integers, source)
        # The quantizer shares the dequantizer's scales, and its input becomes the exact values that it rounds to.
        floats = ScaledTensor(centered, self.layout.broadcast_to_weight(self.scale, "output"), old.dtype)
        bits = np.iinfo(integers.dtype).bits
        if bits >= tensors.get_mantissa_bits(floats.dtype):
            raise make_quantization_rejection(f"{floats.dtype} cannot hold the {bits}-bit integers of {quantizer}")
        numerics.require_representable(self.scale * 2.0**bits, floats.dtype, self.layout.node)
        inputs = [NewConstant(floats, quantizer.get_input(0)), *parameters]
        return NewNode(quantizer.op, inputs, source, attributes, old.node)

    def _require_in_range(self, integers: LazyTensor) -> None:
        """int8 cannot negate -128. A computed input, such as a Clip, may emulate a narrower type."""
        source = self.old.node.get_input(_INTEGERS).producer
        is_stored = source is None or source.op in ("Constant", "Identity")
        if integers.dtype.kind in "iu" and (is_stored or self._quantizer):
            values, bounds = integers.to_numpy(), np.iinfo(integers.dtype)
            if bounds.min <= values.min() and values.max() <= bounds.max:
                return
        message = f"a scale must be positive, and the integers of {self.old.node} cannot be negated exactly"
        raise make_quantization_rejection(message)


def build_integer_bias(old: QuantizedConstant, bias: Array, step: Array) -> Operand:
    """Return a replacement for `old` that holds `bias` as int32 multiples of `step`."""
    _require_normal_scales(step, old)
    is_per_tensor, int32 = old.axis is None and bool((step == step[0]).all()), np.dtype(np.int32)
    scale = step[0] if is_per_tensor else step
    inputs = [old.make_input(_INTEGERS, bias / step, int32), old.make_input(_SCALE, scale, old.dtype)]
    if old.node.get_optional_input(_ZERO_POINT):
        inputs.append(old.make_input(_ZERO_POINT, np.zeros_like(scale), int32))
    return NewNode(old.node.op, inputs, old.node.output, {} if is_per_tensor else {"axis": 0}, old.node)


def _require_normal_scales(scales: Array, old: QuantizedConstant) -> None:
    if not scales.min() >= (minimum := tensors.get_float_range(old.dtype)[0]):
        message = f"a scale of {old.node} would be {scales.min():.3g} (the minimum for {old.dtype} is {minimum:.3g})"
        raise make_quantization_rejection(message)
    numerics.require_representable(scales, old.dtype, old.node)
