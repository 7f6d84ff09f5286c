"""Summation of the weights of layers that share an input.

Every branch is treated as a convolution: a dense layer has no spatial axes, an AveragePool is a constant depthwise
kernel, and the identity is one of size 1. The branches are added into the *target*, whose kernel positions and
groups cover theirs. No kernel grows.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bnfold.ir.graph import Node
from bnfold.ir.layers import LayerLayout
from bnfold.ir.tensors import Array, ArrayTensor, LazyTensor, ScaledTensor, defer_computation
from bnfold.ir.types import Dim
from bnfold.ir.windows import SlidingWindow
from bnfold.rewrite.context import RewriteContext, make_unknown_shape_rejection
from bnfold.rewrite.propagation.affine import AffineMap
from bnfold.rewrite.propagation.layer_update import LayerUpdate
from bnfold.rewrite.rejection import RewriteRejection, make_quantization_rejection


class Kernel(NamedTuple):
    """A layer as a convolution. Its weight has the shape (outputs, inputs per group, *kernel_shape)."""

    weight: LazyTensor
    bias: Array
    groups: int
    windows: list[SlidingWindow]

    @property
    def fan_in(self) -> int:
        return math.prod(self.weight.shape[1:])

    def make_average(self, windows: list[SlidingWindow] | None) -> Kernel:
        """Return the kernel that averages this kernel's input over `windows`, or copies it if that is None."""
        windows = windows or [SlidingWindow()] * len(self.windows)
        channel_count, kernel_shape = self.weight.shape[1] * self.groups, [window.kernel_size for window in windows]
        values = np.full((channel_count, 1, *kernel_shape), 1 / math.prod(kernel_shape))
        return Kernel(ArrayTensor(values, self.weight.dtype), np.zeros(channel_count), channel_count, windows)


class KernelTerm(NamedTuple):
    """affine(kernel(x)), where `affine` holds per-channel vectors. `positions` index the target's spatial axes."""

    kernel: Kernel
    affine: AffineMap
    positions: list[slice]


def read_kernel(layer: LayerUpdate) -> Kernel:
    node = layer.node
    if layer.quantized:
        raise make_quantization_rejection(f"{node} has quantized weights, which cannot be summed")
    layout, bias = layer.layout, layer.read_bias()
    windows = layer.context.get_windows(node, layout.kernel) if layout.kernel else []
    if windows is None:
        raise make_unknown_shape_rejection(node.get_input(0))
    if math.prod(bias.shape[:-1]) > 1 or node.get_attribute("transA"):
        raise RewriteRejection("wrong-axis", f"{node} transposes its input, or has a bias for each row")
    weight = convert_weight_layout(layer.weight, layout)
    if node.get_attribute("alpha", 1) != 1:
        weight = ScaledTensor(weight, np.full(1, node.get_attribute("alpha")))
    return Kernel(weight, np.full(layout.count_channels("output"), bias.ravel()), layout.groups, windows)


def read_pool_windows(context: RewriteContext, pool: Node) -> list[SlidingWindow]:
    """An AveragePool is a convolution if it divides every sum by the size of the whole kernel."""
    kernel_shape = pool.get_attribute("kernel_shape", ())
    windows = context.get_windows(pool, kernel_shape)
    if windows is None:
        raise make_unknown_shape_rejection(pool.get_input(0))
    for window, size in zip(windows, context.get_spatial_dims(pool, kernel_shape), strict=True):
        if window.is_padded and not pool.get_attribute("count_include_pad"):
            raise RewriteRejection("padding", f"{pool} divides by fewer elements at the border (count_include_pad=0)")
        if pool.get_attribute("ceil_mode") and window.stride > 1:
            if not isinstance(size, int):
                raise make_unknown_shape_rejection(pool.get_input(0))
            if (size - window.shrinkage) % window.stride:
                raise RewriteRejection("padding", f"a window of {pool} extends beyond its input of size {size}")
    return windows


def convert_weight_layout(weight: LazyTensor, layout: LayerLayout) -> LazyTensor:
    """Convert a weight from the layer's layout to a kernel's, or back."""
    if layout.row_side == "output":
        return weight
    return defer_computation(np.transpose, [weight], weight.shape[::-1], weight.dtype)


def align_kernel(context: RewriteContext, layer: Node, target: Kernel, other: Kernel) -> list[slice]:
    """Return the positions of `target`, the kernel of `layer`, that read the same input elements as `other`."""
    if other.weight.rows != target.weight.rows or len(other.windows) != len(target.windows):
        raise RewriteRejection("wrong-axis", f"its output channels differ from those of {layer}")
    if other.groups % target.groups:
        raise RewriteRejection("out-of-line", f"its {other.groups} groups do not nest in {target.groups} groups")
    sizes = context.get_spatial_dims(layer, target.weight.shape[2:]) if target.windows else ()
    return [_align_axis(layer, *axis) for axis in zip(target.windows, other.windows, sizes, strict=True)]


def _align_axis(layer: Node, outer: SlidingWindow, inner: SlidingWindow, size: Dim) -> slice:
    offset = outer.pad_begin - inner.pad_begin  # in input elements, from the target's first position
    step = inner.dilation if inner.kernel_size > 1 else outer.dilation
    is_aligned = inner.stride == outer.stride and offset % outer.dilation == 0 and step % outer.dilation == 0
    if not is_aligned or offset < 0 or offset + inner.extent > outer.extent:
        raise RewriteRejection("out-of-line", f"it reads input positions that the kernel of {layer} does not cover")
    if inner.shrinkage != outer.shrinkage:
        if not isinstance(size, int):
            raise make_unknown_shape_rejection(layer.get_input(0))
        if inner.compute_output_size(size) != outer.compute_output_size(size):
            raise RewriteRejection("out-of-line", f"its output size differs from that of {layer}")
    start, stride = offset // outer.dilation, step // outer.dilation
    return slice(start, start + inner.kernel_size * stride, stride)


def sum_terms(terms: list[KernelTerm]) -> tuple[LazyTensor, Array]:
    """Return the weight and the bias of the sum of `terms`. The first term is the target."""
    bias = np.zeros(terms[0].kernel.weight.rows)
    for term in terms:
        bias += term.affine.scale * term.kernel.bias + term.affine.shift
    return _SummedTensor(terms), bias


class _SummedTensor(LazyTensor):
    """The sum of the terms' scaled weights, computed one block of rows at a time."""

    def __init__(self, terms: list[KernelTerm]) -> None:
        target = terms[0].kernel.weight
        super().__init__(target.shape, target.dtype)
        scale_shape = (-1, *[1] * len(target.shape[1:]))
        self._terms = terms
        self._weights = [ScaledTensor(term.kernel.weight, term.affine.scale.reshape(scale_shape)) for term in terms]
        self.depth = 1 + max(weight.depth for weight in self._weights)
        self.gain = sum(weight.gain for weight in self._weights)

    def get_max_abs_bounds(self) -> tuple[float, float]:
        return 0, sum(weight.get_max_abs_bounds()[1] for weight in self._weights)

    def iter_blocks(self, rows: int) -> Iterator[Array]:
        target_blocks, *other_blocks = (weight.iter_blocks(rows) for weight in self._weights)
        for start, total in zip(range(0, self.rows, rows), target_blocks, strict=True):
            for term, blocks in zip(self._terms[1:], other_blocks, strict=True):
                self._add_block(total, next(blocks), term, start)
            yield total

    def _add_block(self, total: Array, block: Array, term: KernelTerm, start_row: int) -> None:
        total_width, width = total.shape[1], block.shape[1]
        if width == total_width:
            total[(slice(None), slice(None), *term.positions)] += block
            return
        # With more groups than the target, each row covers only some of the target's columns.
        rows = np.arange(len(total))[:, None]
        group = (start_row + rows) // (self.rows // term.kernel.groups)
        total[(rows, group * width % total_width + np.arange(width), *term.positions)] += block
