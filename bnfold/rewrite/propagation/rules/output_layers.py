"""Operators that are linear in their parameters but not in their input, so they absorb a map on their output only.

normalization    s (scale * normalized + bias) + t  =  (s scale) * normalized + (s bias + t)
DeformConv       s (W sampled + bias) + t           =  (s W) sampled + (s bias + t)
embedding        s table[indices] + t               =  (s table + t)[indices]
"""

import numpy as np

from bnfold import limits
from bnfold.ir.graph import BATCH_NORM, Node
from bnfold.ir.layers import BIAS, WEIGHT
from bnfold.ir.tensors import Array, ArrayTensor, LazyTensor, ScaledTensor
from bnfold.ir.traversal import is_shared_constant
from bnfold.rewrite import numerics
from bnfold.rewrite.propagation.affine import AffineMap
from bnfold.rewrite.propagation.pending_edits import PendingEdits
from bnfold.rewrite.propagation.rules.base import PropagationRule, SlotAffines, make_blocked_rejection
from bnfold.rewrite.rejection import RewriteRejection

_DEFORM_CONV_BIAS = 3  # input slot


def is_embedding(node: Node) -> bool:
    """Whether `node` is a Gather from a table that is stored in the model."""
    return node.op == "Gather" and (not node.get_input(0).is_dynamic or node.get_input(0).initializer is not None)


def _absorb_in_table(pending: PendingEdits, node: Node, affines: SlotAffines) -> SlotAffines:
    if not (affines[0].axes or any(removed.op == BATCH_NORM for removed in pending.removed_nodes)):
        raise make_blocked_rejection(node)  # a transformer's scalar factor does not justify rewriting its table
    table = _get_parameter(pending, node, 0)
    if table.size > limits.MAX_TABLE_ELEMENTS:
        raise RewriteRejection("too-large", f"the table of {node} exceeds {limits.MAX_TABLE_ELEMENTS:,} elements")
    if is_shared_constant(node.get_input(0)):
        raise RewriteRejection("other-reader", f"the table of {node} has other consumers, and would be copied")
    if len(table.shape) != 2 or node.get_attribute("axis", 0) % 2:
        raise RewriteRejection("wrong-axis", f"{node} does not select the rows of a matrix")
    scale, shift = _broadcast_affine(node, affines[0], table.shape[1:])
    new_table = ScaledTensor(table, scale[None]).map_elements(lambda block: block + shift)
    numerics.require_tensor(new_table, node, numerics.MIN_HALF_WEIGHT)
    pending.constants[node, 0] = new_table
    return {}


def _absorb_in_weight_and_bias(pending: PendingEdits, node: Node, affines: SlotAffines) -> SlotAffines:
    has_parameters_per_group = node.op == "GroupNormalization" and pending.context.graph.opset < 21
    if has_parameters_per_group or any(value.is_used for value in node.get_outputs()[1:]):
        raise make_blocked_rejection(node)
    weight, affine = _get_parameter(pending, node, WEIGHT), affines[0]
    if node.op == "LayerNormalization":
        factor, shift = _broadcast_affine(node, affine, weight.shape)
    else:
        rank = len(pending.context.require_shape(node.output))
        factor, shift = map(np.ravel, _broadcast_affine(node, affine, (weight.rows, *[1] * (rank - 2))))
    new_weight = ScaledTensor(weight, factor.reshape(weight.rows, *factor.shape[1:] or [1] * len(weight.shape[1:])))
    if node.op == "DeformConv":
        numerics.require_weight(new_weight, node)
    else:
        numerics.require_factors(new_weight.to_numpy(), weight.dtype, node)
    slot = _DEFORM_CONV_BIAS if node.op == "DeformConv" else BIAS
    has_bias = node.get_optional_input(slot) or (node, slot) in pending.constants
    if has_bias or affine.has_shift:
        bias = factor * _get_parameter(pending, node, slot).to_numpy() + shift if has_bias else shift
        numerics.require_representable(bias, weight.dtype, node)
        if affine.has_scale:
            groups = node.get_attribute("group", 1)
            numerics.require_moderate_bias(bias, groups, pending.get_statistics(), weight.dtype, node)
        pending.constants[node, slot] = ArrayTensor(np.asarray(bias), weight.dtype)
    if affine.has_scale:
        pending.constants[node, WEIGHT] = new_weight
    return {}


def _get_parameter(pending: PendingEdits, node: Node, slot: int) -> LazyTensor:
    return pending.constants.get((node, slot)) or pending.context.require_constant(node, slot)


def _broadcast_affine(node: Node, affine: AffineMap, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the scale and the shift in `shape`, that of the trailing output axes which `node` has parameters for."""
    affine = affine.compact()
    if any(len(shape) < -axis or shape[axis] != affine.get_size(axis) for axis in affine.axes):
        raise RewriteRejection("wrong-axis", f"the scale and shift vary along an axis that {node} has no parameter for")
    return np.broadcast_to(affine.scale, shape), np.broadcast_to(affine.shift, shape)


def _reject_input(pending: PendingEdits, node: Node, affines: SlotAffines) -> SlotAffines:
    raise make_blocked_rejection(node)


EMBEDDING_RULE = PropagationRule(_absorb_in_table, _reject_input, absorbs=True, has_bias=True, is_adjacent=True)
RULES = dict.fromkeys(
    ("DeformConv", "GroupNormalization", "InstanceNormalization", "LayerNormalization"),
    EMBEDDING_RULE._replace(backward=_absorb_in_weight_and_bias),
)
