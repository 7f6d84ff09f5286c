"""Split a node that is affine in its parameters into a nonlinear node without them, followed by affine nodes.

A fold may move a scale and a shift into those parameters. After the split they belong to the next region, where
they are compared like the weights of any layer.
"""

import math
from collections import Counter

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from bnfold.ir.graph import Node
from bnfold.ir.tensors import Array
from bnfold.storage.model import filter_repeated
from bnfold.verify.partition.model import IndexedModel

# The input slots of the weight and the bias.
_PARAMETER_SLOTS = {
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization", "LayerNormalization"), (1, 2)),
    "DeformConv": (1, 3),
}


def split_changed_parameters(original: IndexedModel, candidate: IndexedModel) -> None:
    """Split the nodes of each operator of which the two models have equally many, but with other parameters."""
    for op in _PARAMETER_SLOTS:
        first, second = _hash_parameters(original, op), _hash_parameters(candidate, op)
        if len(first) == len(second) and Counter(first.values()) != Counter(second.values()):
            for model, nodes in (original, first), (candidate, second):
                model.insert_nodes({node: _split_node(model, node) for node in nodes})


def _hash_parameters(model: IndexedModel, op: str) -> dict[Node, int]:
    """Return a hash for each `op` node that can be split. A collision only omits the split."""
    hashes = {}
    for node in (node for node in model.nodes if node.op == op and node in model.nonlinear_nodes):
        tensors = [model.get_constant(value) for value in map(node.get_optional_input, _PARAMETER_SLOTS[op]) if value]
        has_rank = op in ("DeformConv", "LayerNormalization") or model.get_type(node.output).shape
        if all(tensors) and has_rank and (op != "GroupNormalization" or model.graph.opset >= 21):
            hashes[node] = hash(tuple(bytes(tensor.read_bytes()) for tensor in filter(None, tensors)))
    return hashes


def _split_node(model: IndexedModel, node: Node) -> list[NodeProto]:
    """Give `node` neutral parameters, and return the nodes that compute its old output from its new one."""
    proto, output, slots = node.proto, node.output.name, _PARAMETER_SLOTS[node.op]
    new_nodes: list[NodeProto] = []

    def add_node(op_type: str, *inputs: str, **attributes: object) -> str:
        new_nodes.append(helper.make_node(op_type, inputs, [f"{output}/{len(new_nodes)}"], **attributes))  # type: ignore[arg-type]
        return new_nodes[-1].output[0]

    def add_constant(array: Array) -> str:
        return add_node("Constant", value=numpy_helper.from_array(array))

    weight = model.get_constant(node.get_input(slots[0]))
    assert weight
    parameters = [value.name for value in map(node.get_optional_input, slots) if value]
    result = proto.output[0] = f"{output}/unscaled"
    if node.op == "DeformConv":  # with one filter for each channel and kernel position, it only samples its input
        groups, (_, width, *kernel) = node.get_attribute("group", 1), weight.shape
        filters = np.concatenate([np.eye(math.prod(kernel)).reshape(-1, 1, *kernel)] * (groups * width))
        neutral = [filters, np.zeros(len(filters))]
        filter_repeated(proto.attribute, lambda attribute: attribute.name != "group")
        proto.attribute.append(helper.make_attribute("group", groups * width))
        matrix = add_node("Reshape", parameters[0], add_constant(np.array([0, -1, *[1] * len(kernel)])))
        add_node("Conv", result, matrix, *parameters[1:], group=groups)
    else:
        neutral = [np.ones(weight.shape), np.zeros(weight.shape)]
        if node.op != "LayerNormalization":
            shape = add_constant(np.array([-1, *[1] * len((model.get_type(node.output).shape or ())[2:])]))
            parameters = [add_node("Reshape", parameter, shape) for parameter in parameters]
        for op_type, parameter in zip(("Mul", "Add"), parameters, strict=False):
            result = add_node(op_type, result, parameter)
    new_nodes[-1].output[0] = output
    proto.input.extend([""] * (slots[-1] + 1 - len(proto.input)))
    for slot, array in zip(slots, neutral, strict=True):
        proto.input[slot] = add_constant(array.astype(weight.dtype))
    return new_nodes
