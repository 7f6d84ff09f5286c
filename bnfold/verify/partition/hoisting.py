"""Copy what a node computes internally into the main graph, so that it is partitioned like the rest.

The node stays, and the copies are dead ends beside it. The check then takes the outputs of the copies as the node's
operands: two Ifs are equal if their conditions and the outputs of their branches are.
"""

from typing import NamedTuple

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, ValueInfoProto, helper, numpy_helper

from bnfold.ir.inliner import copy_with_renamed_values, get_defined_names
from bnfold.verify.partition.op_properties import RECURRENT_OPS, SEQUENCE_OPS


class Body(NamedTuple):
    """The graph attribute `name` of the node whose first output is `owner`. Only an If's branch has a `condition`."""

    owner: str
    name: str
    condition: str


class Hoister:
    """Appends the copies to `graph`. Its tables are keyed by the name of each node's first output."""

    def __init__(self, graph: GraphProto) -> None:
        self._graph = graph
        self.operands: dict[str, list[str]] = {}
        self.body_inputs: dict[str, list[str]] = {}  # they get their values of the first iteration
        self.enclosing_bodies: dict[int, tuple[Body, ...]] = {}  # by node index, outermost first
        for index, node in enumerate(graph.node):  # the list grows, so nested bodies are reached too
            if node.domain not in ("", "ai.onnx") or not any(node.output):
                continue
            if node.op_type in ("If", "Loop", "Scan", "SequenceMap"):
                self._hoist_bodies(node, self.enclosing_bodies.get(index, ()))
            elif node.op_type in RECURRENT_OPS and len(node.input) >= 3:
                self._hoist_gates(node)

    def select_branch(self, index: int, condition: bool) -> None:
        """Replace the If at `index` by its hoisted then or else branch."""
        node = self._graph.node[index]
        owner, output_count = _get_key(node), len(node.output)
        del self.body_inputs[owner]
        results = self.operands.pop(owner)[1:]  # the else branch's, then the then branch's
        for slot, result in enumerate(results[output_count:] if condition else results[:output_count]):
            self._graph.node.add(op_type="Identity", input=[result], output=[node.output[slot]])
            node.output[slot] = f"{owner}/unused {slot}"
        for key, bodies in self.enclosing_bodies.items():
            self.enclosing_bodies[key] = tuple(body for body in bodies if body.owner != owner)

    def _hoist_bodies(self, node: NodeProto, outer_bodies: tuple[Body, ...]) -> None:
        attributes = sorted((entry for entry in node.attribute if entry.HasField("g")), key=lambda entry: entry.name)
        if not all(_can_hoist(node, attribute.g) for attribute in attributes):
            return
        self.operands[_get_key(node)], self.body_inputs[_get_key(node)] = list(node.input), []
        for attribute in attributes:
            start = len(self._graph.node)
            self._hoist_body(node, attribute)
            body = Body(_get_key(node), attribute.name, node.input[0] if node.op_type == "If" else "")
            self.enclosing_bodies |= dict.fromkeys(range(start, len(self._graph.node)), (*outer_bodies, body))

    def _hoist_body(self, node: NodeProto, attribute: AttributeProto) -> None:
        body, key = attribute.g, _get_key(node)
        names = {name: f"{key}/{attribute.name}/{name}" for name in get_defined_names(body)}
        for slot, info in enumerate(body.input):
            self._add_body_input(node, slot, info, names[info.name])
        self._graph.node.extend(copy_with_renamed_values(body.node, lambda name: names.get(name, name)))
        for tensor in body.initializer:
            self._graph.initializer.append(tensor)
            self._graph.initializer[-1].name = names[tensor.name]
        self.body_inputs[key] += [names[info.name] for info in body.input]
        self.operands[key] += [names.get(info.name, info.name) for info in body.output]

    def _add_body_input(self, node: NodeProto, slot: int, info: ValueInfoProto, name: str) -> None:
        """Define `name` as the value that the body input `info` has in the first iteration."""
        source = node.input[slot]
        attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute if entry.name != "body"}
        scan_index = slot - len(node.input) + attributes.get("num_scan_inputs", 0)
        if node.op_type == "Loop" and slot < 2:
            shape = [1] * len(info.type.tensor_type.shape.dim)
            self._add_constant(name, np.full(shape, slot, bool if slot else np.int64))
        elif scan_index >= 0:
            axes = attributes.get("scan_input_axes", [])[scan_index:]
            self._add_node("Gather", name, source, self._add_constant(f"{name}/index", 0), axis=axes[0] if axes else 0)
        elif self._is_sequence(source) or (node.op_type, slot) == ("SequenceMap", 0):
            element_name = name if node.op_type == "SequenceMap" else f"{name}/first"
            element = self._add_node("SequenceAt", element_name, source, self._add_constant(f"{name}/index", 0))
            if element != name:  # Loop-13 carries sequences, but Identity-13 does not
                self._add_node("SequenceErase", name, self._add_node("SequenceInsert", f"{name}/all", source, element))
        else:
            self._add_node("Identity", name, source)

    def _is_sequence(self, name: str) -> bool:
        if any(node.op_type in SEQUENCE_OPS and name in node.output for node in self._graph.node):
            return True
        return any(info.name == name and info.type.HasField("sequence_type") for info in self._graph.input)

    def _hoist_gates(self, node: NodeProto) -> None:
        """A recurrent layer depends on X, W and B only through X W' + Wb + Rb, and a GRU perhaps also on Rbh."""
        x, weight, recurrence, bias, *rest = [*node.input, *[""] * (8 - len(node.input))]

        def add(op_type: str, name: str, *inputs: str | int | list[int], **attributes: int) -> str:
            name = f"{_get_key(node)}/{name}"
            names = [item if isinstance(item, str) else self._add_constant(f"{name}/index", item) for item in inputs]
            return self._add_node(op_type, name, *names, **attributes)

        gates = add("MatMul", "product", x, add("Transpose", "columns", add("Flatten", "rows", weight, axis=2)))
        if bias:
            halves = add("Reshape", "halves", bias, [0, 2, -1])
            total = add("Add", "sum", *(add("Gather", f"half {index}", halves, index, axis=1) for index in (0, 1)))
            gates = add("Add", "gates", gates, add("Flatten", "bias", total, axis=0))
        operands = self.operands[_get_key(node)] = [gates, recurrence, *rest]
        if not any(entry.name == "linear_before_reset" and entry.i for entry in node.attribute):
            return
        if bias:
            operands.append(add("Gather", "Rbh", add("Reshape", "sixths", bias, [0, 6, -1]), 5, axis=1))
        else:
            row = add("Gather", "row", recurrence, 0, axis=1)
            operands.append(add("Sub", "Rbh", row, row))

    def _add_node(self, op_type: str, name: str, *inputs: str, **attributes: object) -> str:
        self._graph.node.append(helper.make_node(op_type, inputs, [name], **attributes))  # type: ignore[arg-type]
        return name

    def _add_constant(self, name: str, value: object) -> str:
        return self._add_node("Constant", name, value=numpy_helper.from_array(np.asarray(value)))


def _get_key(node: NodeProto) -> str:
    return next(filter(None, node.output))


def _can_hoist(node: NodeProto, body: GraphProto) -> bool:
    if body.sparse_initializer:
        return False
    if node.op_type == "If":
        return not body.input and len(node.input) == 1 and len(body.output) == len(node.output)
    return len(node.input) == len(body.input) >= (2 if node.op_type == "Loop" else 1)
