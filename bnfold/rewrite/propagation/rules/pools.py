"""Operators that combine neighboring elements: pools, reductions, resampling and padding.

A weighted mean commutes with any affine map that is constant over its window, unless the window includes padding.
A maximum does so if the scale is not negative.
"""

import functools

import numpy as np

from bnfold.ir.graph import Node
from bnfold.ir.types import Dim
from bnfold.ir.windows import SlidingWindow, has_same_padding
from bnfold.rewrite import numerics
from bnfold.rewrite.context import make_unknown_shape_rejection
from bnfold.rewrite.propagation.affine import AffineMap
from bnfold.rewrite.propagation.rules.base import TransferContext, make_unary_rule
from bnfold.rewrite.rejection import RewriteRejection


def _transfer_global_average(transfer: TransferContext) -> AffineMap:
    if transfer.affine.axes:
        transfer.require_constant_along(transfer.normalize_axes()[2:])
    return transfer.affine


def _transfer_global_max(transfer: TransferContext) -> AffineMap:
    _transfer_global_average(transfer)
    transfer.require_nonnegative_scale()
    return transfer.affine


def _transfer_average_pool(transfer: TransferContext) -> AffineMap:
    if _transfer_global_average(transfer).has_shift:
        _require_no_padding_in_result(transfer)
    return transfer.affine


def _transfer_max_pool(transfer: TransferContext) -> AffineMap:
    _transfer_global_max(transfer)
    _require_no_padding_in_result(transfer)
    return transfer.affine


def _require_no_padding_in_result(transfer: TransferContext) -> None:
    """Every result must be computed from input elements alone. The map does not apply to padding."""
    node = transfer.node
    kernel_shape, counts_padding = node.get_attribute("kernel_shape", ()), node.get_attribute("count_include_pad")
    windows = transfer.context.get_windows(node, kernel_shape)
    if windows is None:
        # SAME padding is smaller than the kernel, so only a dilated window can be empty.
        if counts_padding or max(node.get_attribute("dilations") or [1]) > 1 or not has_same_padding(node):
            raise RewriteRejection("padding", f"the padding of {node} is not known")
        return
    require = _require_window_inside if counts_padding else _require_nonempty_window
    for window, size in zip(windows, transfer.context.get_spatial_dims(node, kernel_shape), strict=True):
        require(node, window, size)


def _require_window_inside(node: Node, window: SlidingWindow, size: Dim) -> None:
    """An average that divides by its whole window commutes with a shift only if the window stays inside the input."""
    if window.is_padded:
        raise RewriteRejection("padding", f"{node} averages over its zero padding, which would not be shifted")
    if window.kernel_size == 1 or window.stride == 1:
        return
    if not isinstance(size, int):
        raise make_unknown_shape_rejection(node.get_input(0))
    # Runtimes disagree on whether the overhang of ceil_mode is counted.
    has_overhang = node.get_attribute("ceil_mode") and (size - window.extent) % window.stride
    if size < window.extent or has_overhang:
        raise RewriteRejection("padding", f"a window of {node} extends beyond its input of size {size}")


def _require_nonempty_window(node: Node, window: SlidingWindow, size: Dim) -> None:
    """A dilated window that starts in the padding may skip every element of a small input."""
    may_skip_input = window.pad_begin > 0 and window.dilation > 1
    if may_skip_input and not isinstance(size, int):
        raise make_unknown_shape_rejection(node.get_input(0))
    if max(window.pad_begin, window.pad_end) >= window.extent or (may_skip_input and size in range(window.dilation)):
        raise RewriteRejection("padding", f"a window of {node} contains only padding")


def _transfer_reduce_mean(transfer: TransferContext) -> AffineMap:
    node, affine = transfer.node, transfer.affine
    if not affine.axes:
        return affine
    listed_axes = transfer.get_argument("axes", 1)
    if not listed_axes and node.get_attribute("noop_with_empty_axes"):
        return affine
    axes, rank = tuple(set(transfer.normalize_axes(listed_axes))), transfer.get_input_rank()
    keeps_dims = node.get_attribute("keepdims", 1)
    if transfer.is_backward and not keeps_dims:
        return affine.map_arrays(lambda array: np.expand_dims(array, axes), rank - len(axes))
    transfer.require_constant_along(axes)
    return affine if keeps_dims else affine.map_arrays(lambda array: array.squeeze(axes), rank)


def _transfer_reduce_extremum(transfer: TransferContext) -> AffineMap:
    transfer.require_nonnegative_scale()
    return _transfer_reduce_mean(transfer)


def _transfer_reduce_sum(transfer: TransferContext) -> AffineMap:
    node, affine = transfer.node, transfer.affine
    if affine.has_shift:
        raise RewriteRejection("no-layer", f"{node} would add a shift once for each term")
    if not transfer.is_backward:  # no statistics bound a sum of arbitrarily many terms
        dtype = transfer.context.get_dtype(node.output)
        numerics.require_float16_range(affine.invert(), numerics.Statistics(), node.output, dtype)
    return _transfer_reduce_mean(transfer)


def _transfer_resize(transfer: TransferContext) -> AffineMap:
    node = transfer.node
    coordinate_mode = node.get_attribute("coordinate_transformation_mode")
    if coordinate_mode == "tf_crop_and_resize":
        raise RewriteRejection("no-layer", f"{node} samples outside its input")
    mode, nearest_mode = node.get_attribute("mode", "nearest"), node.get_attribute("nearest_mode", "round_prefer_floor")
    if coordinate_mode == "tf_half_pixel_for_nn" and (mode != "nearest" or nearest_mode.endswith("ceil")):
        transfer.require_constant_along(transfer.affine.axes)  # it samples even an unresized axis at index + 0.5
    if transfer.affine.axes:
        transfer.require_constant_along(_find_resized_axes(transfer))
    return transfer.affine


def _find_resized_axes(transfer: TransferContext) -> list[int]:
    """Axes along which the map is constant may be omitted."""
    node, affine = transfer.node, transfer.affine
    axes = transfer.normalize_axes(node.get_attribute("axes"))
    if node.get_optional_input(3) is None:
        scales = transfer.get_argument("scales", 1 if len(node.inputs) < 3 else 2) or []
        return [axis for axis, scale in zip(axes, scales, strict=False) if scale != 1]
    if node.get_attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        return axes
    varying_axes = [axis for axis in axes if axis in affine.axes]
    return [axis for axis in varying_axes if transfer.require_destination_size(axis) != affine.get_size(axis)]


def _transfer_pad(transfer: TransferContext) -> AffineMap:
    node, affine = transfer.node, transfer.affine
    pads = transfer.get_argument("pads", 1) or []
    if affine.axes:
        axes = transfer.normalize_axes(transfer.get_argument("axes", 3))
        sides = zip(axes, pads, pads[len(pads) // 2 :], strict=False)
        transfer.require_constant_along([axis for axis, begin, end in sides if begin or end])
    if node.get_attribute("mode", "constant") == "constant" and max(pads, default=0) > 0:
        fill = np.asarray(transfer.get_argument("value", 2) or 0, np.float64).reshape(())
        if (affine.scale * fill + affine.shift != fill).any():
            raise RewriteRejection("padding", f"{node} pads with {fill:g}, which would not be scaled and shifted")
    return affine


_make_rule = functools.partial(make_unary_rule, passes_shift=True, input_may_exceed_output=True)
RULES = {
    "AveragePool": _make_rule(_transfer_average_pool),
    "MaxPool": _make_rule(_transfer_max_pool),
    "GlobalAveragePool": _make_rule(_transfer_global_average),
    "GlobalMaxPool": _make_rule(_transfer_global_max),
    "ReduceMean": _make_rule(_transfer_reduce_mean),
    **dict.fromkeys(("ReduceMax", "ReduceMin"), _make_rule(_transfer_reduce_extremum)),
    "ReduceSum": _make_rule(_transfer_reduce_sum, passes_shift=False),
    "Pad": _make_rule(_transfer_pad),
    # Cubic interpolation overshoots.
    **dict.fromkeys(("Resize", "Upsample"), _make_rule(_transfer_resize, output_may_exceed_input=True)),
}
