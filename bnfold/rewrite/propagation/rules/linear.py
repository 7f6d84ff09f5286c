"""Layers that compute W x + b: Conv, ConvTranspose, Gemm, MatMul, and the input projection of LSTM, GRU and RNN.

On the output, s*y + t is (s*W) x + (s*b + t). On the input, W (s*x + t) + b is (W*s) x + (W t + b). W t is one number
per channel only if every output reads the whole kernel, which excludes zero padding and ConvTranspose.
"""

import numpy as np

from bnfold.ir.graph import Node
from bnfold.ir.layers import WEIGHT
from bnfold.ir.tensors import FLOAT_DTYPES, Array, ArrayTensor, LazyTensor, ScaledTensor
from bnfold.rewrite import numerics
from bnfold.rewrite.propagation.affine import IDENTITY, AffineMap
from bnfold.rewrite.propagation.layer_update import LayerUpdate
from bnfold.rewrite.propagation.pending_edits import PendingEdits
from bnfold.rewrite.propagation.rules import arithmetic
from bnfold.rewrite.propagation.rules.base import PropagationRule, SlotAffines
from bnfold.rewrite.rejection import RewriteRejection, make_quantization_rejection

_RECURRENT_BIAS = 3  # its shape is (directions, Wb followed by Rb), and the weight's is (directions, gates, inputs)


def _absorb_on_output(pending: PendingEdits, node: Node, affines: SlotAffines) -> SlotAffines:
    layer = pending.get_layer_update(node)
    layer.apply_to_output(layer.to_channel_vectors(affines[0], "output"))
    if numerics.is_half(layer.dtype) and layer.bias is not None and affines[0].has_scale:
        numerics.require_moderate_bias(layer.bias, layer.layout.groups, pending.get_statistics(), layer.dtype, node)
    return {}


def _absorb_on_input(pending: PendingEdits, node: Node, affines: SlotAffines) -> SlotAffines:
    if set(affines) != {0}:
        raise RewriteRejection("runtime-weights", f"{node} consumes the tensor as its weight or bias")
    layer = pending.get_layer_update(node)
    affine = layer.to_channel_vectors(affines[0], "input")
    if layer.quantized:
        raise make_quantization_rejection(f"{node} has quantized weights, whose scales are per output channel")
    output_shift = IDENTITY
    if affine.has_shift:
        _require_even_response(layer)
        output_shift = AffineMap(1, layer.compute_shift_response(affine.shift))
    if affine.has_scale:
        layer.scale_input(affine.scale)
    bias_edge = layer.layout.find_bias_add()
    if bias_edge and arithmetic.read(pending.context, bias_edge[0], {}):
        return {0: output_shift}
    if output_shift:
        layer.apply_to_output(output_shift)
    return {}


def _require_even_response(layer: LayerUpdate) -> None:
    """Require that a shift of the input changes every position of an output channel by the same amount."""
    node = layer.node
    if node.op == "ConvTranspose":
        raise RewriteRejection("padding", f"an input shift of {node} varies by output position, so it is not a bias")
    if node.op == "Conv":
        windows = layer.context.get_windows(node, layer.layout.kernel)
        if windows is None or any(window.is_padded for window in windows):
            raise RewriteRejection("padding", f"{node} pads its input with zeros, which would not be shifted")


def _reject_recurrent_output(pending: PendingEdits, node: Node, affines: SlotAffines) -> SlotAffines:
    raise RewriteRejection("no-layer", f"the output of {node} is also its state for the next step")


def _absorb_on_recurrent_input(pending: PendingEdits, node: Node, affines: SlotAffines) -> SlotAffines:
    if set(affines) != {0}:
        raise RewriteRejection("no-layer", f"{node} consumes the tensor as a weight or as its initial state")
    weight = pending.context.require_constant(node, WEIGHT)
    is_valid = len(weight.shape) == 3 and weight.dtype in FLOAT_DTYPES and weight.size > 0
    affine = affines[0].to_vectors(-1, weight.shape[-1]) if is_valid else None
    if affine is None:
        raise RewriteRejection("wrong-axis", f"the scale and shift are not along the feature axis of {node}")
    if affine.has_scale:
        scaled_weight = ScaledTensor(weight, affine.scale.reshape(1, 1, -1))
        numerics.require_input_factor(weight, affine.scale, node)
        numerics.require_weight(scaled_weight, node)
        pending.constants[node, WEIGHT] = scaled_weight
    if affine.has_shift:
        bias = _compute_recurrent_bias(pending, node, weight, affine.shift)
        numerics.require_representable(bias, weight.dtype, node)
        pending.constants[node, _RECURRENT_BIAS] = ArrayTensor(bias, weight.dtype)
    return {}


def _compute_recurrent_bias(pending: PendingEdits, node: Node, weight: LazyTensor, shift: Array) -> Array:
    response = weight.to_numpy().astype(np.float64) @ shift
    bias = np.concatenate([response, np.zeros_like(response)], axis=1)
    if node.get_optional_input(_RECURRENT_BIAS):
        stored = pending.context.require_constant(node, _RECURRENT_BIAS)
        if stored.shape != bias.shape:
            raise RewriteRejection("wrong-axis", f"the bias of {node} has shape {stored.shape}, not {bias.shape}")
        bias += stored.to_numpy().astype(np.float64)
    return bias


_LAYER = PropagationRule(_absorb_on_output, _absorb_on_input, absorbs=True, has_bias=True, is_adjacent=True)
_RECURRENT = PropagationRule(_reject_recurrent_output, _absorb_on_recurrent_input, absorbs=True)
RULES = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), _LAYER),
    "MatMul": _LAYER._replace(has_bias=False),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _RECURRENT),
}
