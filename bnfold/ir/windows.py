"""The geometry of the sliding window of a convolution or a pooling operator."""

from collections.abc import Sequence
from typing import NamedTuple

from bnfold.ir.graph import Node
from bnfold.ir.types import Dim, SymbolicDim


class SlidingWindow(NamedTuple):
    """The window along one spatial axis. The defaults describe the identity."""

    kernel_size: int = 1
    stride: int = 1
    dilation: int = 1
    pad_begin: int = 0
    pad_end: int = 0

    @property
    def extent(self) -> int:
        return (self.kernel_size - 1) * self.dilation + 1

    @property
    def is_padded(self) -> bool:
        return bool(self.pad_begin or self.pad_end)

    @property
    def shrinkage(self) -> int:
        """The extent minus the padding. At stride 1, the output size is `input size + 1 - shrinkage`."""
        return self.extent - self.pad_begin - self.pad_end

    def compute_output_size(self, size: Dim) -> Dim:
        """Return the output size; unknown if the window is wider than the padded input, where runtimes disagree."""
        if isinstance(size, int) and size < self.shrinkage:
            return SymbolicDim()
        return (size + (self.stride - self.shrinkage)) // self.stride


def has_same_padding(node: Node) -> bool:
    return bool(node.get_attribute("auto_pad", "").startswith("SAME"))


def get_sliding_windows(node: Node, kernel: Sequence[int], sizes: Sequence[Dim]) -> list[SlidingWindow] | None:
    """Return the window along each axis of an input with the spatial `sizes`, or None if the padding is unknown."""
    rank = len(kernel)
    pads = node.get_attribute("pads") or [0] * 2 * rank
    strides = node.get_attribute("strides") or [1] * rank
    dilations = node.get_attribute("dilations") or [1] * rank
    is_valid = len(pads) == 2 * len(strides) == 2 * len(dilations) == 2 * len(sizes) == 2 * rank
    if not is_valid or min([*kernel, *strides, *dilations], default=0) < 1:
        return None
    windows = list(map(SlidingWindow, kernel, strides, dilations, pads[:rank], pads[rank:], strict=False))
    if not has_same_padding(node):
        return windows
    if node.op.endswith("Pool") and any(window.extent > window.kernel_size for window in windows):
        return None  # onnxruntime pads for the undilated kernel, and the schema for the dilated one
    is_upper = node.get_attribute("auto_pad") == "SAME_UPPER"
    padded = [_resolve_same_padding(window, size, is_upper) for window, size in zip(windows, sizes, strict=True)]
    return None if None in padded else list(filter(None, padded))


def _resolve_same_padding(window: SlidingWindow, size: Dim, is_upper: bool) -> SlidingWindow | None:
    if window.stride > window.extent + 1:
        return None  # the padding can be negative, which runtimes interpret differently
    if window.stride == 1 or window.kernel_size == 1:
        size = 1  # the padding does not depend on the size
    if not isinstance(size, int):
        return None
    total = max(0, window.extent - 1 - (size - 1) % window.stride)
    pad_begin = total // 2 if is_upper else total - total // 2
    return window._replace(pad_begin=pad_begin, pad_end=total - pad_begin)
