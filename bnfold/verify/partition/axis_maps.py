"""The axes of a node's first input along which it treats each slice separately and alike."""

from bnfold.ir.graph import Node, Value
from bnfold.verify.partition.model import IndexedModel
from bnfold.verify.partition.op_properties import RECTIFIER_OPS

type AxisMap = list[int | None]  # for each output axis, the input axis whose slices it keeps


def get_axis_map(model: IndexedModel, node: Node, rank: int) -> AxisMap:
    """Return the map for an input of `rank`. It may omit leading output axes, and is empty if no axis is known."""
    axes: AxisMap = list(range(rank))
    if node.op in RECTIFIER_OPS or node.op in ("Dropout", "Expand") or not rank:
        return axes
    if node.op == "Gather":
        axis, index_shape = node.get_attribute("axis", 0) % rank, model.get_type(node.get_input(1)).shape
        leading_axes = [] if index_shape is None else axes[:axis] + [None] * len(index_shape)
        return leading_axes + axes[axis + 1 :]
    if node.op == "SequenceAt":  # a sequence counts as a tensor with an additional axis 0
        split = node.get_input(0).producer
        element_map = get_axis_map(model, split, rank - 1) if split and split.op == "SplitToSequence" else []
        return [None if axis is None else axis + 1 for axis in element_map]
    listed_axes = _get_mixed_axes(model, node, rank)
    if not listed_axes:
        return []
    mixed_axes = {axis % rank for axis in listed_axes}
    if node.get_attribute("keepdims") == 0:
        return [axis for axis in axes if axis not in mixed_axes]
    return [None if axis in mixed_axes else axis for axis in axes]


def _get_mixed_axes(model: IndexedModel, node: Node, rank: int) -> list[int]:
    """Return the axes along which `node` selects or combines elements. The list is empty if they are unknown."""

    def read_constant(value: Value) -> list[int] | None:
        tensor = model.get_constant(value)
        return tensor.to_numpy().ravel().tolist() if tensor else None

    if node.op.endswith("Pool"):
        return list(range(2, rank))
    if node.op in ("Split", "SplitToSequence"):
        return [node.get_attribute("axis", 0)]
    if node.op == "Pad" and not node.get_optional_input(3):
        pads = node.get_argument("pads", 1, read_constant)
        return [index % rank for index, size in enumerate(pads or ()) if size]
    if node.op in ("Pad", "Slice") or node.op.startswith("Reduce"):
        return list(node.get_argument("axes", 1 if node.op.startswith("Reduce") else 3, read_constant) or ())
    if node.op != "Resize":
        return []
    before, after = (model.get_type(value).shape for value in (node.get_input(0), node.output))
    if before and after and len(before) == len(after) == rank and node.get_optional_input(3):
        return [axis for axis in range(rank) if not isinstance(before[axis], int) or before[axis] != after[axis]]
    return list(node.get_attribute("axes", ()))
