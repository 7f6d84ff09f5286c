"""Edit operations on a `Graph`, and saving their result to its `StoredModel`."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import NodeProto, TensorProto, helper

from bnfold.ir.graph import Graph, Node, Scope, Value, propagate_dependence
from bnfold.ir.names import NameGenerator
from bnfold.ir.tensors import LazyTensor, to_onnx_dtype
from bnfold.storage.model import filter_repeated, replace_repeated
from bnfold.storage.payloads import SMALL_TENSOR_BYTES, compute_sha256

_ORDER_INCREMENT = 2.0**-24  # inserted nodes get fractional indices, so existing nodes need no renumbering


@dataclass(eq=False)
class NewConstant:
    """An initializer to add to the scope of `like`. Its name is that of `like` plus `suffix`."""

    tensor: LazyTensor
    like: Value
    suffix: str = "folded"


@dataclass(eq=False)
class NewNode:
    """A node to insert after `after`. As an operand it means its only output, named after `like` plus `suffix`."""

    op: str
    inputs: Sequence[Operand]
    like: Value
    attributes: Mapping[str, Any]
    after: Node
    suffix: str = "folded"


Operand = Value | NewConstant | NewNode


class GraphEditor:
    """Mutates a `Graph`, generates unique names and removes dead nodes. The protos are unchanged until `save`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.has_changed = False
        value_names = [name for scope in graph.scopes for name in scope.values]
        declared_names = [info.name for scope in graph.scopes for info in scope.proto.value_info]
        self._names = NameGenerator(value_names + declared_names + [node.proto.name for node in graph.list_nodes()])
        self._subgraph_names = {  # each name that a subgraph defines, with each scope that encloses the subgraph
            (owner.scope, name)
            for scope in graph.scopes
            for owner in scope.get_enclosing_nodes()
            for name in scope.values
        }
        self._stems: dict[str, str] = {}  # generated name -> name without suffix, so that suffixes do not accumulate
        self._removed_names: defaultdict[Scope, set[str]] = defaultdict(set)
        self._added_constants: dict[Value, LazyTensor] = {}
        self._built_operands: dict[Operand, Value] = {}
        self._origins: dict[Value, object] = {}  # see _find_origin
        self._insertion_counter = itertools.count(1)

    def make_unique_name(self, like: str, suffix: str = "folded") -> str:
        """Return a name made of `like` and `suffix` that no scope of the model uses."""
        stem = self._stems.get(like, like)
        name = self._names.make_unique(f"{stem}_{suffix}")
        self._stems[name] = stem
        return name

    def build(self, operand: Operand) -> Value:
        """Return the value of `operand`. A new constant or node is added to the graph by the first call only."""
        if isinstance(operand, Value):
            return operand
        if operand not in self._built_operands:
            value = self._add_constant(operand) if isinstance(operand, NewConstant) else self._add_node(operand)
            self._built_operands[operand] = value
        return self._built_operands[operand]

    def _add_constant(self, new: NewConstant) -> Value:
        # Before IR version 4 an initializer must also be a graph input, and a subgraph cannot take an extra input.
        scope = new.like.scope if self.graph.model.proto.ir_version >= 4 else self.graph.main
        value = Value(self.make_unique_name(new.like.name, new.suffix), scope)
        value.tensor = self._added_constants[value] = new.tensor
        self._origins[value] = self._origins[new.like] = self._find_origin(new.like)
        return value

    def _find_origin(self, value: Value) -> object:
        """Return a key for the stored tensor that `value` derives from. Inlined copies of a Constant share a key."""
        while not value.is_dynamic and value.producer and value.producer.get_dependencies():
            value = value.producer.get_dependencies()[0]
        literal = value.producer and value.producer.get_attribute("value")
        payload = self.graph.model.get_payload(literal.raw_data) if isinstance(literal, TensorProto) else None
        return payload or self._origins.get(value, value)

    def _add_node(self, new: NewNode) -> Value:
        inputs = [self.build(operand) for operand in new.inputs]
        name, scope = self.make_unique_name(new.like.name, new.suffix), new.after.scope
        domain, _, op = new.op.rpartition(".")
        proto = helper.make_node(
            op, [], [], self.make_unique_name(name, "node"), None, domain or None, **new.attributes
        )
        offset = next(self._insertion_counter) * _ORDER_INCREMENT  # after `new.after` and after earlier insertions
        node = Node(proto, scope, new.after.file_index + offset)
        node.order, node.is_inserted = new.after.order + offset, True
        scope.nodes.append(node)
        for slot, value in enumerate(inputs):
            self.connect(node, slot, value)
        output = Value(name, scope)
        output.producer, node.outputs = node, [output]
        propagate_dependence(node)
        return output

    def connect(self, node: Node, slot: int, value: Value) -> None:
        """Set input `slot` of `node` to `value`, and remove the previous input if it becomes unused."""
        node.inputs += [None] * (slot + 1 - len(node.inputs))
        previous, node.inputs[slot] = node.inputs[slot], value
        node.is_edited = self.has_changed = True
        if previous is value:
            return
        value.uses[node, slot] = None
        if previous:
            del previous.uses[node, slot]
            self._remove_unused([previous])

    def append(self, node: Node, op: str, operand: Value) -> None:
        """Insert `op(output, operand)` after `node`. The new node takes over the name and the uses of the output."""
        output = node.output
        intermediate = self._add_node(NewNode(op, [output, operand], output, {}, node, "product"))
        new_node = intermediate.producer
        assert new_node
        _swap_producers(intermediate, output)
        self.connect(new_node, 0, intermediate)

    def redefine(self, node: Node, op: str, inputs: Sequence[Value]) -> None:
        """Replace the operator and the inputs of `node`. If the operator changes, the attributes are removed."""
        if op != node.op:
            node.redefine(op, removed_attributes=node.attributes)
        previous_inputs = self._detach_inputs(node)
        for slot, value in enumerate(inputs):
            self.connect(node, slot, value)
        self._remove_unused(previous_inputs)

    def drop_attribute(self, node: Node, name: str) -> None:
        node.redefine(node.op, removed_attributes=[name])
        node.is_edited = self.has_changed = True

    def rename(self, value: Value) -> None:
        """Give `value` a new name. A tensor whose contents change must not keep its name."""
        self._removed_names[value.scope].add(value.name)
        value.name = self.make_unique_name(value.name)
        for node in filter(None, [value.producer, *(consumer for consumer, _ in value.uses)]):
            node.is_edited = True

    def bypass(self, node: Node, source: Value, keep_name: bool) -> None:
        """Replace all uses of the output of `node` with `source`. With `keep_name`, `source` takes over its name."""
        output = node.output
        # The name is then defined earlier in the graph, which is invalid if a subgraph in between defines it too.
        can_move_name = keep_name and (node.scope, output.name) not in self._subgraph_names
        if can_move_name and source.producer and source.scope is node.scope and not source.is_exposed:
            _swap_producers(source, output)
            source, output = output, source
        elif output.is_exposed:
            self.redefine(node, "Identity", [source])
            return
        self._replace_uses(output, source)
        self._remove_unused([output])

    def refresh_dependence(self) -> None:
        """Recompute `is_dynamic` and `depends_on_data`, after a dynamic value has been replaced by a constant."""
        for node in sorted(self.graph.list_nodes(), key=lambda node: node.position):
            propagate_dependence(node)

    def _replace_uses(self, value: Value, replacement: Value) -> None:
        for consumer, slot in list(value.uses):
            self.connect(consumer, slot, replacement)

    def _detach_inputs(self, node: Node) -> list[Value]:
        """Remove all inputs of `node`, and return its previous dependencies."""
        dependencies = node.get_dependencies()
        for slot, value in enumerate(node.inputs):
            if value:
                del value.uses[node, slot]
        node.inputs, self.has_changed = [], True
        return dependencies

    def _remove_unused(self, worklist: list[Value]) -> None:
        """Remove the unused values in `worklist`, and transitively the nodes and constants that only they required."""
        while worklist:
            value = worklist.pop()
            node = value.producer
            if value.is_used:
                continue
            if node is None and not value.is_dynamic:
                self._removed_names[value.scope].add(value.name)
                self._added_constants.pop(value, None)
            elif node and _is_dead(node):
                node.is_removed = True
                self._removed_names[node.scope].update(output.name for output in node.get_outputs())
                worklist += self._detach_inputs(node)

    def share_equal_weights(self) -> None:
        """Deduplicate added constants with the same origin and contents, so that a shared weight stays shared."""
        groups: defaultdict[object, list[Value]] = defaultdict(list)
        for value, tensor in self._added_constants.items():
            groups[self._origins[value], value.scope, tensor.shape, tensor.dtype].append(value)
        for group in (group for group in groups.values() if len(group) > 1):
            first_by_hash: dict[str, Value] = {}
            for value in group:
                self._replace_uses(
                    value, first_by_hash.setdefault(compute_sha256([self._added_constants[value]]), value)
                )

    def save(self) -> None:
        """Write the edits to the model's proto. The graph must not be used afterwards."""
        self.share_equal_weights()
        for value, tensor in self._added_constants.items():
            self._save_initializer(value, tensor)
        for scope in reversed(self.graph.scopes):  # subgraphs first, because saving a scope may copy their owner node
            self._save_scope(scope)

    def _save_scope(self, scope: Scope) -> None:
        graph = scope.proto
        nodes = sorted((node for node in scope.nodes if not node.is_removed), key=lambda node: node.file_index)
        for node in nodes:
            if node.is_edited:
                _save_tensor_names(node)
        replace_repeated(graph.node, [node.proto for node in nodes])
        removed_names = self._removed_names[scope]
        for field in graph.initializer, graph.input, graph.value_info:
            filter_repeated(field, lambda entry: entry.name not in removed_names)
        filter_repeated(graph.quantization_annotation, lambda entry: entry.tensor_name not in removed_names)

    def _save_initializer(self, value: Value, tensor: LazyTensor) -> None:
        model, data_type = self.graph.model, to_onnx_dtype(tensor.dtype)
        raw_data = model.add_payload(tensor) if tensor.nbytes >= SMALL_TENSOR_BYTES else tensor.read_bytes()
        value.scope.proto.initializer.add(name=value.name, data_type=data_type, dims=tensor.shape, raw_data=raw_data)
        if model.proto.ir_version < 4:
            value.scope.proto.input.append(helper.make_tensor_value_info(value.name, data_type, tensor.shape))


def _swap_producers(first: Value, second: Value) -> None:
    first_node, second_node = first.producer, second.producer
    assert first_node and second_node
    first_node.outputs[first_node.outputs.index(first)], second.producer = second, first_node
    second_node.outputs[second_node.outputs.index(second)], first.producer = first, second_node
    first_node.is_edited = second_node.is_edited = True


def _is_dead(node: Node) -> bool:
    """Return whether `node`, which has at least one unused output, can be removed."""
    if node.is_removed or node.bodies:
        return False
    return len(node.outputs) == 1 or not any(value.is_used for value in node.get_outputs())


def _save_tensor_names(node: Node) -> None:
    inputs = [value.name if value else "" for value in node.inputs]
    outputs = [value.name if value else "" for value in node.outputs]
    if node.proto.device_configurations:
        _update_sharding_specs(node.proto, inputs, outputs)
    node.proto.input[:], node.proto.output[:] = inputs, outputs


def _update_sharding_specs(node: NodeProto, inputs: list[str], outputs: list[str]) -> None:
    """Point each sharding spec of `node` to the new tensor in its slot, or remove the spec if there is none."""
    old_names, new_names = {*node.input, *node.output}, {*inputs, *outputs} - {""}
    slots = [*zip(node.input, inputs, strict=False), *zip(node.output, outputs, strict=False)]
    replacements = {old: new for old, new in slots if old not in new_names and new not in old_names}
    for configuration in node.device_configurations:
        for spec in configuration.sharding_spec:
            spec.tensor_name = replacements.get(spec.tensor_name, spec.tensor_name)
        filter_repeated(configuration.sharding_spec, lambda spec: spec.tensor_name in new_names)
