"""Operators that only rearrange elements. The arrays of the affine map are rearranged in the same way."""

import itertools
import math

import numpy as np

from bnfold import limits
from bnfold.ir.shape_rules import get_permutation
from bnfold.ir.types import Dim, as_static_shape, multiply_dims
from bnfold.rewrite.propagation.affine import AffineMap
from bnfold.rewrite.propagation.rules.base import TransferContext, make_reindexing_rule, make_too_large_rejection
from bnfold.rewrite.rejection import RewriteRejection, SizeMismatchRejection

# DepthToSpace and SpaceToDepth reshape to six axes, transpose, and reshape to four. Each string lists the subscripts
# that one of the four axes combines: batch n, channel c, height h, width w, and the position i, j within a block.
type BlockLayout = tuple[str, str, str, str]
_SPACE_LAYOUT: BlockLayout = ("n", "c", "hi", "wj")
_DCR_LAYOUT: BlockLayout = ("n", "ijc", "h", "w")
_CRD_LAYOUT: BlockLayout = ("n", "cij", "h", "w")


def _transfer_transpose(transfer: TransferContext) -> AffineMap:
    permutation = get_permutation(transfer.node, len(transfer.context.require_shape(transfer.node.output)))
    axes = np.argsort(permutation).tolist() if transfer.is_backward else permutation
    return transfer.affine.map_arrays(lambda array: array.transpose(axes), len(permutation))


def _transfer_reshape(transfer: TransferContext) -> AffineMap:
    """Find a range of static axes on each side that covers the same elements, and reshape only that.

    From (n, 8, 4, 4) to (n, 128) the ranges are (8, 4, 4) and (128,), for any n.
    """
    affine, node, source = transfer.affine, transfer.node, transfer.get_source_shape()
    destination = _solve_unknown_dim(source, list(transfer.context.require_shape(transfer.destination)))
    first, last = len(source) + affine.axes[0], len(source) + affine.axes[-1]
    for start, stop in itertools.product(range(first, -1, -1), range(last + 1, len(source) + 1)):
        old_shape = _get_affine_shape(source, start, stop)
        new_shape = old_shape and _find_matching_range(source, start, stop, destination)
        if old_shape and new_shape:
            return _reshape_affine(affine, old_shape, new_shape)
    if as_static_shape(source) is None or as_static_shape(destination) is None:
        raise RewriteRejection("unknown-shape", f"{node} combines the channel axis with a dynamic dimension")
    if multiply_dims(source) != multiply_dims(destination):
        raise SizeMismatchRejection("wrong-axis", f"the input and the output of {node} differ in element count")
    raise make_too_large_rejection(node)


def _solve_unknown_dim(source: list[Dim], destination: list[Dim]) -> list[Dim]:
    """Both shapes have the same element count, which determines a single new symbol in `destination`."""
    new_axes = [axis for axis, size in enumerate(destination) if not isinstance(size, int) and size not in source]
    if len(new_axes) != 1:
        return destination
    leading, trailing = destination[: new_axes[0]], destination[new_axes[0] + 1 :]
    divisor = multiply_dims(leading + trailing)
    size = multiply_dims(source) // divisor if divisor != 0 else None
    return [*leading, size, *trailing] if isinstance(size, int) else destination


def _get_affine_shape(shape: list[Dim], start: int, stop: int) -> tuple[int, ...] | None:
    """Return the shape of a map that varies only along shape[start:stop], if those dimensions are static."""
    sizes = as_static_shape(shape[start:stop])
    if sizes is None or math.prod(sizes) > limits.MAX_CHANNELS:
        return None
    return sizes + (1,) * (len(shape) - stop)


def _find_matching_range(source: list[Dim], start: int, stop: int, destination: list[Dim]) -> tuple[int, ...] | None:
    """Return the map's shape on the axes of `destination` that hold the elements of source[start:stop]."""
    leading, inner, trailing = map(multiply_dims, (source[:start], source[start:stop], source[stop:]))
    for first, end in itertools.combinations(range(len(destination) + 1), 2):
        if multiply_dims(destination[first:end]) != inner:
            continue
        if multiply_dims(destination[:first]) == leading or multiply_dims(destination[end:]) == trailing:
            return _get_affine_shape(destination, first, end)
    return None


def _reshape_affine(affine: AffineMap, old_shape: tuple[int, ...], new_shape: tuple[int, ...]) -> AffineMap:
    return affine.map_arrays(lambda array: np.broadcast_to(array, old_shape).reshape(new_shape)).compact()


def _transfer_blocks(transfer: TransferContext) -> AffineMap:
    node, affine = transfer.node, transfer.affine
    depth_layout = _CRD_LAYOUT if node.get_attribute("mode") == "CRD" else _DCR_LAYOUT
    is_from_space = transfer.is_backward == (node.op == "DepthToSpace")
    source, destination = (_SPACE_LAYOUT, depth_layout) if is_from_space else (depth_layout, _SPACE_LAYOUT)
    sizes = _get_subscript_sizes(transfer.get_source_shape(), source, node.get_attribute("blocksize"))

    source_dims = _split_axes(source, sizes, varying="".join(source[axis] for axis in affine.axes))
    split_shape = as_static_shape([*itertools.chain(*source_dims)]) or ()
    permutation = ["".join(source).index(subscript) for subscript in "".join(destination)]
    blocks = affine.map_arrays(lambda array: array.reshape(split_shape).transpose(permutation)).compact()

    dims = _split_axes(destination, sizes, varying="".join("".join(destination)[axis] for axis in blocks.axes))
    old_shape, new_shape = as_static_shape([*itertools.chain(*dims)]), as_static_shape([*map(multiply_dims, dims)])
    if old_shape is None or new_shape is None or math.prod(old_shape) > limits.MAX_CHANNELS:
        raise RewriteRejection("wrong-axis", f"{node} interleaves channels that have different scales or shifts")
    return _reshape_affine(blocks, old_shape, new_shape)


def _get_subscript_sizes(shape: list[Dim], layout: BlockLayout, block_size: int) -> dict[str, Dim]:
    sizes: dict[str, Dim] = {"i": block_size, "j": block_size}
    for subscripts, size in zip(layout, shape, strict=True):
        sizes[subscripts.strip("ij")] = size // block_size ** (len(subscripts) - 1)
    return sizes


def _split_axes(layout: BlockLayout, sizes: dict[str, Dim], varying: str) -> list[list[Dim]]:
    """Return the factors of each axis of a map. They are all 1 for an axis without a `varying` subscript."""
    return [[1 if set(axis).isdisjoint(varying) else sizes[subscript] for subscript in axis] for axis in layout]


RULES = {
    "Transpose": make_reindexing_rule(_transfer_transpose),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), make_reindexing_rule(_transfer_reshape)),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), make_reindexing_rule(_transfer_blocks)),
}
