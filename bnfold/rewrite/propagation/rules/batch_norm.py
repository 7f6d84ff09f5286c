"""BatchNormalization. At inference it is an affine map, and it absorbs any other along its channel axis.

y = gamma * (x - mean) / sigma + beta,  where sigma = sqrt(var + eps)
"""

import math
from collections.abc import Mapping

import numpy as np

from bnfold import limits
from bnfold.ir import tensors
from bnfold.ir.constant_ops import DEFAULT_EPSILON, is_training_mode
from bnfold.ir.graph import BATCH_NORM, Node
from bnfold.ir.layers import CONVOLUTION_OPS, WEIGHT
from bnfold.ir.tensors import FLOAT_DTYPES, Array, ArrayTensor, DType, LazyTensor
from bnfold.rewrite import numerics
from bnfold.rewrite.context import RewriteContext, make_unknown_shape_rejection
from bnfold.rewrite.propagation.affine import AffineMap
from bnfold.rewrite.propagation.pending_edits import PendingEdits
from bnfold.rewrite.propagation.rules.base import AffineOp, BatchNormParameters, PropagationRule, SlotAffines
from bnfold.rewrite.rejection import Hint, RewriteRejection

GAMMA, BETA, MEAN, VARIANCE = PARAMETERS = (1, 2, 3, 4)  # input slots


def read(context: RewriteContext, node: Node, new_constants: Mapping[int, LazyTensor]) -> AffineOp:
    """Unlike the other operators' `read`, this raises a RewriteRejection if `node` is not a constant affine map."""
    return _read_op(context, node, new_constants) if new_constants else context.memoize(_read_op, node, *node.inputs)


def require_inference_mode(node: Node) -> None:
    if is_training_mode(node):
        message = f"{node} is in training mode and uses each batch's statistics"
        raise RewriteRejection("training-mode", message, Hint.EXPORT_IN_EVAL_MODE)


def is_per_channel(context: RewriteContext, node: Node) -> bool:
    """`spatial=0` means parameters for each element, but MXNet also writes it with per-channel vectors."""
    return bool(node.get_attribute("spatial", 1)) or len(context.shapes(node.get_input(GAMMA)) or ()) == 1


def _read_op(context: RewriteContext, node: Node, new_constants: Mapping[int, LazyTensor] = {}) -> AffineOp:
    require_inference_mode(node)
    inputs = [
        new_constants.get(slot) or context.require_constant(node, slot, "runtime-parameters") for slot in PARAMETERS
    ]
    shape = _get_broadcast_shape(context, node, inputs)
    gamma, beta, mean, variance = np.array([tensor.to_numpy() for tensor in inputs], np.float64).reshape(4, *shape)
    sigma = np.sqrt(variance + node.get_attribute("epsilon", DEFAULT_EPSILON))
    scale = gamma / sigma
    shift = beta - scale * mean
    if not np.isfinite(shift).all():  # a non-finite scale implies a non-finite shift
        raise RewriteRejection("invalid-parameters", f"{node} has a negative variance or a non-finite parameter")
    is_untrained = not np.count_nonzero(mean) and not np.count_nonzero(variance != 1)
    parameters = BatchNormParameters(gamma, beta, mean, sigma, is_untrained)
    return AffineOp(node, 0, node.get_input(0), AffineMap(scale, shift), parameters)


def _get_broadcast_shape(context: RewriteContext, node: Node, parameters: list[LazyTensor]) -> tuple[int, ...]:
    shape = parameters[0].shape
    are_consistent = all(tensor.shape == shape and tensor.dtype in FLOAT_DTYPES for tensor in parameters)
    if not (are_consistent and all(shape)) or (len(shape) != 1 and is_per_channel(context, node)):
        raise RewriteRejection("invalid-parameters", f"the parameters of {node} are not four vectors of equal length")
    if math.prod(shape) > limits.MAX_CHANNELS:
        message = f"{node} has {math.prod(shape):,} channels (the limit is {limits.MAX_CHANNELS:,})"
        raise RewriteRejection("too-large", message)
    return shape + (1,) * (_get_input_rank(context, node) - 2) if len(shape) == 1 else shape


def _get_input_rank(context: RewriteContext, node: Node) -> int:
    """The weight of a preceding convolution gives the rank, so most models require no shape inference."""
    layer = node.get_input(0).producer
    weight_shape = context.shapes(layer.get_input(WEIGHT)) if layer and layer.op in CONVOLUTION_OPS else None
    shape = weight_shape or context.shapes(node.get_input(0)) or context.shapes(node.output)
    if shape is None:
        raise make_unknown_shape_rejection(node.get_input(0))
    return len(shape)


def _absorb_on_output(pending: PendingEdits, node: Node, affines: SlotAffines) -> SlotAffines:
    affine = affines[0]
    old = _read_pending_parameters(pending, node, affine)
    _set_parameters(pending, node, old, {GAMMA: old.gamma * affine.scale, BETA: old.beta * affine.scale + affine.shift})
    return {}


def _absorb_on_input(pending: PendingEdits, node: Node, affines: SlotAffines) -> SlotAffines:
    """The statistics are adjusted to the new input, so that no large terms have to cancel.

    For the input s*x + t, x has the mean (mean - t) / s and the deviation sigma / s. The new variance is rounded and
    clipped, and gamma compensates for that. Where s is 0 the channel is a constant, which is stored in beta.
    """
    if set(affines) != {0}:
        raise RewriteRejection("no-layer", f"{node} consumes the tensor as one of its parameters")
    affine, source = affines[0], node.get_input(0)
    old = _read_pending_parameters(pending, node, affine)
    is_constant = affine.scale == 0
    divisor = np.where(is_constant, 1, affine.scale)
    mean, sigma = (old.mean - affine.shift) / divisor, old.sigma / divisor
    # The new mean is rounded, and must still cancel the mean of the input.
    scale, live_mean = old.gamma / sigma, np.where(is_constant, 0, mean)
    statistics = numerics.measure_statistics(AffineMap(scale, old.beta - scale * live_mean), live_mean, sigma)
    numerics.require_cancellable(statistics, source, pending.context.get_dtype(source))
    new = {MEAN: mean}
    if affine.has_scale:
        dtype = _get_parameter_dtype(pending.context, node, VARIANCE)
        epsilon = node.get_attribute("epsilon", DEFAULT_EPSILON)
        variance = np.clip(sigma**2 - epsilon, *tensors.get_float_range(dtype))
        new[VARIANCE] = tensors.round_to_dtype(variance, dtype).astype(np.float64)
        new[GAMMA] = old.gamma * affine.scale * np.sqrt(new[VARIANCE] + epsilon) / old.sigma
        new[BETA] = np.where(is_constant, old.beta - old.gamma / old.sigma * mean, old.beta)
    _set_parameters(pending, node, old, new)
    return {}


def _read_pending_parameters(pending: PendingEdits, node: Node, affine: AffineMap) -> BatchNormParameters:
    """Read the parameters with their pending changes, and require that `affine` varies along their axis only."""
    op = read(pending.context, node, pending.get_new_constants(node))
    assert op.parameters
    axes, size = op.affine.axes, op.affine.scale.size
    if len(axes) > 1 or any(axis not in axes or affine.get_size(axis) != size for axis in affine.axes):
        raise RewriteRejection("wrong-axis", f"{node} normalizes along a different axis")
    return op.parameters


def _set_parameters(pending: PendingEdits, node: Node, old: BatchNormParameters, new: dict[int, Array]) -> None:
    previous = {GAMMA: old.gamma, BETA: old.beta}
    for slot in PARAMETERS:
        current = pending.constants.get((node, slot)) or pending.context.require_constant(node, slot)
        dtype = _get_parameter_dtype(pending.context, node, slot)
        is_changed = slot in new and not (slot in previous and np.array_equal(new[slot], previous[slot]))
        if is_changed or dtype != current.dtype:  # gamma and beta must share a type, as must mean and variance
            values = new[slot] if is_changed else current.to_numpy().astype(np.float64)
            require = numerics.require_factors if slot == GAMMA else numerics.require_representable
            require(values, dtype, node)
            pending.constants[node, slot] = ArrayTensor(values.reshape(current.shape), dtype)


def _get_parameter_dtype(context: RewriteContext, node: Node, slot: int) -> DType:
    """A parameter that is less precise than the input is widened, or it would round the map that it absorbs."""
    stored_dtype = context.require_constant(node, slot).dtype
    input_dtype = context.get_dtype(node.get_input(0)) or context.get_dtype(node.output)
    if input_dtype is None or input_dtype not in FLOAT_DTYPES:
        return stored_dtype
    return max(stored_dtype, input_dtype, key=tensors.get_mantissa_bits)


_RULE = PropagationRule(_absorb_on_output, _absorb_on_input, read, absorbs=True, has_bias=True, is_adjacent=True)
RULES = {BATCH_NORM: _RULE}
