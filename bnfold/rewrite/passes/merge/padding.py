"""The Pad node before a branch's layer, which extends the layer's sliding windows."""

from typing import NamedTuple

import numpy as np

from bnfold.ir.graph import Node
from bnfold.ir.windows import SlidingWindow
from bnfold.rewrite.context import RewriteContext
from bnfold.rewrite.rejection import RewriteRejection

type Fill = float | str  # a constant, or a mode such as "reflect"


class Padding(NamedTuple):
    """`widths` holds (begin, end) for each padded axis, by negative index."""

    widths: dict[int, tuple[int, int]]
    fill: Fill = 0

    def list_fills(self, windows: list[SlidingWindow]) -> list[Fill]:
        """Return what a layer with `windows` reads outside the unpadded tensor."""
        return [self.fill] * bool(self.widths) + [0] * any(window.is_padded for window in windows)

    def extend_windows(self, windows: list[SlidingWindow], axes: list[int], sign: int = 1) -> list[SlidingWindow]:
        """Return `windows`, which slide along `axes`, with `sign * widths` added to their padding."""
        if self.widths.keys() - axes:
            raise RewriteRejection("wrong-axis", "a Pad extends the batch or the channel axis")
        widths = (self.widths.get(axis, (0, 0)) for axis in axes)
        return [
            window._replace(pad_begin=window.pad_begin + sign * begin, pad_end=window.pad_end + sign * end)
            for window, (begin, end) in zip(windows, widths, strict=True)
        ]


def read_padding(context: RewriteContext, node: Node, permutation: tuple[int, ...]) -> Padding | None:
    """Return None unless the Pad `node` has constant arguments and crops nothing.

    The axes are those of the tensor that `permutation` transposes into the node's input.
    """
    if any(context.constants(value) is None for value in node.get_dependencies()[1:]):
        return None

    def get_argument(name: str, slot: int, default: object) -> list[int]:
        argument = node.get_argument(name, slot, lambda _: context.require_constant(node, slot).to_numpy(), default)
        return list(np.ravel(argument).tolist())

    pads, mode = get_argument("pads", 1, ()), node.get_attribute("mode", "constant")
    rank = len(context.shapes(node.get_input(0)) or ()) if node.get_optional_input(3) else len(pads) // 2
    if not rank or min(pads, default=0) < 0:
        return None
    sides = zip(get_argument("axes", 3, range(rank)), pads, pads[len(pads) // 2 :], strict=False)
    widths = {(permutation or range(rank))[axis] - rank: (begin, end) for axis, begin, end in sides if begin or end}
    return Padding(widths, sum(get_argument("value", 2, 0)) if mode == "constant" else mode)
