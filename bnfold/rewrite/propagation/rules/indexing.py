"""Operators that select or repeat elements. The elements of the affine map are selected or repeated with them."""

import numpy as np

from bnfold import limits
from bnfold.ir.constant_ops import to_python_slice
from bnfold.ir.graph import Node
from bnfold.ir.sequences import SequenceSlice, resolve_sequence_slice
from bnfold.ir.tensors import Array
from bnfold.rewrite.context import make_unknown_shape_rejection
from bnfold.rewrite.propagation.affine import AffineMap
from bnfold.rewrite.propagation.rules.base import TransferContext, make_reindexing_rule, make_too_large_rejection
from bnfold.rewrite.rejection import RewriteRejection, SizeMismatchRejection


def _get_input_size(transfer: TransferContext, axis: int) -> int:
    """Return the size of the node's input along an `axis` on which the map varies."""
    if not transfer.is_backward:
        return transfer.affine.get_size(axis)
    size = transfer.require_destination_size(axis)
    _require_within_limit(transfer.node, size)
    return size


def _require_within_limit(node: Node, element_count: int) -> None:
    if element_count > limits.MAX_CHANNELS:
        raise make_too_large_rejection(node)


def _make_copy_rejection(node: Node) -> RewriteRejection:
    return RewriteRejection("wrong-axis", f"{node} copies an element to positions that have different scales or shifts")


def _transfer_indices(transfer: TransferContext, affine: AffineMap, axis: int, indices: Array, size: int) -> AffineMap:
    """Transfer across a node that selects `indices` from the `size` elements of its input along `axis`.

    Backward, an unselected element gets the identity, and all copies of an element must have the same map.
    """
    node = transfer.node
    if not indices.size or not -size <= indices.min() <= indices.max() < size:
        raise RewriteRejection("wrong-axis", f"the indices of {node} are empty, or out of range for size {size}")
    _require_within_limit(node, affine.scale.size // affine.get_size(axis) * max(size, indices.size))
    if not transfer.is_backward:
        return affine.map_arrays(lambda array: array.take(indices, axis))
    if len(indices) != affine.get_size(axis):
        message = f"{node} selects {len(indices)} channels, but the scale has {affine.get_size(axis)}"
        raise SizeMismatchRejection("wrong-axis", message)
    shape = list(affine.scale.shape)
    shape[axis] = size
    scale, shift = np.ones(shape), np.zeros(shape)
    for scattered, selected in (scale, affine.scale), (shift, affine.shift):
        np.moveaxis(scattered, axis, 0)[indices] = np.moveaxis(selected, axis, 0)
        if not np.array_equal(scattered.take(indices, axis), selected):
            raise _make_copy_rejection(node)
    return AffineMap(scale, shift)


def _transfer_slice(transfer: TransferContext) -> AffineMap:
    affine = transfer.affine
    axes = transfer.get_argument("axes", 3) or list(range(len(transfer.get_argument("starts", 1))))
    for index, axis in enumerate(transfer.normalize_axes(axes)):
        if axis in affine.axes:
            size, steps = _get_input_size(transfer, axis), transfer.get_argument("steps", 4)
            start, end = transfer.get_argument("starts", 1)[index], transfer.get_argument("ends", 2)[index]
            selection = to_python_slice(start, end, steps[index] if steps else 1, size)
            if selection is None:
                raise make_unknown_shape_rejection(transfer.node.output)
            affine = _transfer_indices(transfer, affine, axis, np.arange(size)[selection], size)
    return affine


def _transfer_tile(transfer: TransferContext) -> AffineMap:
    affine = transfer.affine
    repeats = transfer.context.constants.get_dims(transfer.node.get_input(1))
    for axis in affine.axes:
        count = repeats[axis] if repeats else None
        if not isinstance(count, int):
            raise make_unknown_shape_rejection(transfer.node.output)
        size = _get_input_size(transfer, axis)
        _require_within_limit(transfer.node, size * count)
        affine = _transfer_indices(transfer, affine, axis, np.tile(np.arange(size), count), size)
    return affine


def _transfer_expand(transfer: TransferContext) -> AffineMap:
    """A map broadcasts as its tensor does. Backward, it must not vary along an expanded axis."""
    affine = transfer.affine
    if transfer.is_backward:
        rank = transfer.get_input_rank()
        if any(axis < -rank or _get_input_size(transfer, axis) != affine.get_size(axis) for axis in affine.axes):
            raise _make_copy_rejection(transfer.node)
    return affine


def _transfer_gather(transfer: TransferContext) -> AffineMap:
    """The axes of the indices replace one axis of the input. The axes after it are unchanged."""
    affine = transfer.affine
    (axis,) = transfer.normalize_axes([transfer.node.get_attribute("axis", 0)])
    if affine.axes[0] > axis:
        return affine
    index_rank = len(transfer.context.require_shape(transfer.node.get_input(1)))
    if not transfer.is_backward:
        if axis in affine.axes:
            return _transfer_indices(transfer, affine, axis, transfer.require_array(1), affine.get_size(axis))
        return _reshape_axes(affine, axis, 1, (1,) * index_rank)
    if not any(axis - index_rank < varying_axis <= axis for varying_axis in affine.axes):
        return _reshape_axes(affine, axis, index_rank, (1,))
    indices = transfer.require_array(1)
    flattened = _reshape_axes(affine, axis, index_rank, (indices.size,), indices.shape)
    return _transfer_indices(transfer, flattened, axis, indices.ravel(), _get_input_size(transfer, axis))


def _reshape_axes(
    affine: AffineMap, last_axis: int, count: int, new_dims: tuple[int, ...], old_dims: tuple[int, ...] = ()
) -> AffineMap:
    """Reshape the `count` axes that end with `last_axis` to `new_dims`, after broadcasting them to any `old_dims`."""

    def reshape(array: Array) -> Array:
        stop = array.ndim + last_axis + 1
        leading, trailing = array.shape[: stop - count], array.shape[stop:]
        expanded = np.broadcast_to(array, leading + old_dims + trailing) if old_dims else array
        return expanded.reshape(leading + new_dims + trailing)

    return affine.map_arrays(reshape, count - last_axis - 1)


def _transfer_sequence_at(transfer: TransferContext) -> AffineMap:
    affine, context = transfer.affine, transfer.context
    part = resolve_sequence_slice(transfer.node, context.shapes.get_type, context.constants)
    if part is None:
        raise make_unknown_shape_rejection(transfer.node.output)
    if part.keeps_axis:
        return _transfer_sequence_slice(transfer, affine, part)
    if transfer.is_backward:
        return _transfer_sequence_slice(transfer, _reshape_axes(affine, part.axis, 0, (1,)), part)
    return _reshape_axes(_transfer_sequence_slice(transfer, affine, part), part.axis, 1, ())


def _transfer_sequence_slice(transfer: TransferContext, affine: AffineMap, part: SequenceSlice) -> AffineMap:
    if part.axis not in affine.axes:
        return affine
    size = (part.whole.shape or ())[part.axis]
    if not isinstance(size, int) or part.indices is None:
        raise make_unknown_shape_rejection(transfer.node.output)
    return _transfer_indices(transfer, affine, part.axis, np.array(part.indices), size)


RULES = {
    "Slice": make_reindexing_rule(_transfer_slice, input_may_exceed_output=True),
    "Gather": make_reindexing_rule(_transfer_gather, input_may_exceed_output=True),
    "Tile": make_reindexing_rule(_transfer_tile),
    "Expand": make_reindexing_rule(_transfer_expand),
    # The map of a sequence is that of the tensor which was split.
    "SplitToSequence": make_reindexing_rule(lambda transfer: transfer.affine, input_may_exceed_output=True),
    "SequenceAt": make_reindexing_rule(_transfer_sequence_at),
}
