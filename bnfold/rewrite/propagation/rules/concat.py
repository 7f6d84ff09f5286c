"""Concat and Split, which have a whole tensor on one side and its parts on the other."""

import itertools
import math

import numpy as np

from bnfold import limits
from bnfold.ir.graph import Node, Value
from bnfold.ir.types import as_static_shape
from bnfold.rewrite.context import RewriteContext, make_unknown_shape_rejection
from bnfold.rewrite.propagation.affine import AffineMap
from bnfold.rewrite.propagation.pending_edits import PendingEdits
from bnfold.rewrite.propagation.rules.base import PropagationRule, SlotAffines
from bnfold.rewrite.rejection import RewriteRejection, SizeMismatchRejection


def _get_whole(node: Node) -> Value:
    return node.output if node.op == "Concat" else node.get_input(0)


def _get_parts(node: Node) -> list[Value]:
    return node.get_dependencies() if node.op == "Concat" else node.get_outputs()


def _get_axis(context: RewriteContext, node: Node) -> int:
    axis: int = node.get_attribute("axis", 0)
    return axis if axis < 0 else axis - len(context.require_shape(_get_whole(node)))


def _compute_offsets(context: RewriteContext, node: Node) -> list[int]:
    """Return the start of each part along the axis, followed by the total size."""
    axis, parts = _get_axis(context, node), _get_parts(node)
    sizes = [context.require_shape(part)[axis] for part in parts]
    unknown_slots = [slot for slot, size in enumerate(sizes) if not isinstance(size, int)]
    if len(unknown_slots) == 1:  # the total size determines it
        known_total = sum(size for size in sizes if isinstance(size, int))
        sizes[unknown_slots[0]] = context.require_shape(_get_whole(node))[axis] - known_total
    static_sizes = as_static_shape(sizes)
    if static_sizes is None:
        raise make_unknown_shape_rejection(parts[unknown_slots[0]])
    return [0, *itertools.accumulate(static_sizes)]


def _split_affine(pending: PendingEdits, node: Node, affines: SlotAffines) -> SlotAffines:
    """Transfer from the whole to its parts: backward across Concat, and forward across Split."""
    affine, context = affines[0], pending.context
    if not affine.axes or _get_axis(context, node) not in affine.axes:
        return dict.fromkeys(range(len(_get_parts(node))), affine)
    axis, offsets = _get_axis(context, node), context.memoize(_compute_offsets, node)
    if offsets[-1] != affine.get_size(axis):
        message = f"{node} has {offsets[-1]} channels, but the scale has {affine.get_size(axis)}"
        raise SizeMismatchRejection("wrong-axis", message)
    scales, shifts = np.split(affine.scale, offsets[1:-1], axis), np.split(affine.shift, offsets[1:-1], axis)
    return dict(enumerate(map(AffineMap, scales, shifts, strict=True)))


def _concatenate_affines(pending: PendingEdits, node: Node, affines: SlotAffines) -> SlotAffines:
    """Transfer from the parts to the whole: forward across Concat, and backward across Split."""
    offsets, axis = pending.context.memoize(_compute_offsets, node), _get_axis(pending.context, node)
    shape = [1] * max(-axis, *(affine.scale.ndim for affine in affines.values()))
    for slot, affine in affines.items():
        if axis in affine.axes and affine.get_size(axis) != offsets[slot + 1] - offsets[slot]:
            raise SizeMismatchRejection("wrong-axis", f"part {slot} of {node} and its scale differ in size")
        for varying_axis in affine.axes:
            shape[varying_axis] = affine.get_size(varying_axis)
    shape[axis] = offsets[-1]
    if math.prod(shape) > limits.MAX_CHANNELS:
        raise RewriteRejection("wrong-axis", f"the scale and shift would not be per-channel across {node}")
    scale, shift = np.ones(shape), np.zeros(shape)
    for slot, affine in affines.items():
        index = [slice(None)] * len(shape)
        index[axis] = slice(offsets[slot], offsets[slot + 1])
        scale[*index], shift[*index] = affine.scale, affine.shift
    return {0: AffineMap(scale, shift).compact()}


def _precheck_concat(pending: PendingEdits, node: Node, affine: AffineMap) -> list[Value]:
    """A Concat that precedes the removed span may lead to it, where the map cancels instead of being rejected."""
    follows_span = pending.span is None or node.order > pending.span.edge[0].order
    return [node.output] if follows_span else []


RULES = {
    "Concat": PropagationRule(_split_affine, _concatenate_affines, precheck=_precheck_concat, passes_shift=True),
    "Split": PropagationRule(_concatenate_affines, _split_affine, passes_shift=True),
}
