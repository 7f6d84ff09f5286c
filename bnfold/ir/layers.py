"""The weight layout of the linear layers: Conv, ConvTranspose, Gemm and MatMul.

A weight has the shape (rows, columns, *kernel). One of the first two axes indexes the output channels, and the other
the input channels. In a grouped convolution the rows are partitioned among the groups, and the columns of a row index
the channels of its group.

    layer            rows       columns
    Conv             outputs    inputs of the group
    ConvTranspose    inputs     outputs of the group
    Gemm, MatMul     inputs     outputs              (swapped with transB)
"""

from typing import Literal, NamedTuple

import numpy as np

from bnfold.ir.graph import Edge, Node
from bnfold.ir.tensors import Array, LazyTensor

CONVOLUTION_OPS = ("Conv", "ConvTranspose")
LAYER_OPS = (*CONVOLUTION_OPS, "Gemm", "MatMul")
WEIGHT, BIAS = 1, 2  # input slots

type Side = Literal["input", "output"]


class LayerLayout(NamedTuple):
    """A linear layer and the shape of its weight."""

    node: Node
    weight_shape: tuple[int, ...]
    groups: int
    row_side: Side  # the side whose channels the rows of the weight index

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.weight_shape[2:]

    @property
    def has_bias_input(self) -> bool:
        return self.node.op != "MatMul"

    def find_bias_add(self) -> Edge | None:
        """Return the constant input of the Add that is the sole consumer of this MatMul, and so acts as its bias."""
        add = self.node.output.get_sole_consumer()
        return (add, 1 - add.inputs.index(self.node.output)) if add and is_matmul_bias(add) else None

    def get_channel_axis(self, side: Side) -> int:
        """Return the channel axis of the layer's input or output, as a negative index."""
        if side == "input" and self.node.get_attribute("transA"):
            return -2
        return 1 - len(self.weight_shape)

    def count_channels(self, side: Side) -> int:
        return self.weight_shape[0] if side == self.row_side else self.weight_shape[1] * self.groups

    def get_weight_axis(self, side: Side) -> int:
        return 0 if side == self.row_side else 1

    def broadcast_to_output(self, vector: Array) -> Array:
        """Reshape `vector`, which has one element per output channel, to broadcast against the output."""
        return vector.reshape(-1, *[1] * len(self.kernel))

    def broadcast_to_weight(self, vector: Array, side: Side) -> Array:
        """Reshape `vector`, which has one element per channel of `side`, to broadcast against the weight."""
        kernel_ones = (1,) * len(self.kernel)
        if side == self.row_side:
            return vector.reshape(-1, 1, *kernel_ones)
        by_group = vector.reshape(self.groups, -1, *kernel_ones)
        return by_group if self.groups == 1 else by_group.repeat(self.weight_shape[0] // self.groups, 0)

    def reduce(self, operation: np.ufunc, weight: LazyTensor, side: Side) -> Array:
        """Stream `weight` and reduce it with `operation`, such as np.add, to one value per channel of `side`."""
        blocks = (block.reshape(*block.shape[:2], -1) for block in weight.iter_blocks(weight.count_rows_per_chunk()))
        if side == self.row_side:
            return np.concatenate([operation.reduce(block.reshape(len(block), -1), 1) for block in blocks])
        if self.groups == 1:
            return np.asarray(operation.reduce([operation.reduce(block, (0, 2)) for block in blocks]))
        matrix = np.concatenate([operation.reduce(block, 2) for block in blocks])
        return np.ravel(operation.reduce(matrix.reshape(self.groups, -1, matrix.shape[1]), 1))

    def compute_channel_max_abs(self, weight: LazyTensor, side: Side) -> Array:
        """Return the maximum absolute weight of each channel of `side`."""
        return self.reduce(np.maximum, weight.map_elements(np.abs), side).astype(np.float64)


def is_matmul_bias(node: Node) -> bool:
    """Return whether `node` adds a constant to the output of a MatMul, which has no bias input."""
    if node.op != "Add" or len(node.inputs) != 2:
        return False
    producers = [value.producer for value in node.get_dynamic_inputs()]
    return len(producers) == 1 and producers[0] is not None and producers[0].op == "MatMul"


def get_layer_layout(node: Node, weight_shape: tuple[int, ...] | None) -> LayerLayout | None:
    """Return None unless `node` is a linear layer whose weight has one input and one output channel axis."""
    if node.op not in LAYER_OPS or not weight_shape or not all(weight_shape):
        return None
    is_matrix = len(weight_shape) == 2
    if len(weight_shape) < 2 or is_matrix == (node.op in CONVOLUTION_OPS):
        return None
    groups = node.get_attribute("group", 1)
    if groups < 1 or weight_shape[0] % groups:
        return None
    rows_are_outputs = node.op == "Conv" or node.get_attribute("transB")
    return LayerLayout(node, weight_shape, groups, "output" if rows_are_outputs else "input")
