"""Prove, from onnxruntime's record of node assignments, that a provider itself runs a given set of nodes.

The record describes the graph after the provider's transformations, which run even with optimizations disabled:

- A layout transformation appends "_token_N" to a node's name, and inserts Transpose and Gather nodes.
- An operator that has no kernel is replaced by the nodes of its function body, which have no names.
- The nodes in If, Loop and Scan bodies are listed separately from their parent.

onnxruntime also assigns shape arithmetic to the CPU by design. So a CPU node that cannot be attributed by name may or
may not compute data. In that case the functions are inlined here, every node is named, and a second record is read.
"""

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, inliner, shape_inference

from bnfold.errors import UnverifiedError
from bnfold.runtime.providers import ExecutionProvider, NodeAssignment
from bnfold.runtime.sessions import DATA_DIRECTORY_KEY
from bnfold.storage.model import copy_proto, get_subgraphs, iter_graphs

# These operators copy values or run a body, so their results do not depend on the provider.
_NON_ARITHMETIC_OPS = frozenset(
    "CenterCropPad Compress Concat ConcatFromSequence DepthToSpace Dropout Expand Flatten Gather GatherElements "
    "GatherND Identity If Loop Pad Reshape ReverseSequence Scan SequenceAt SequenceConstruct SequenceInsert Shape Size "
    "Slice SpaceToDepth Split SplitToSequence Squeeze Tile Transpose Trilu Unsqueeze".split()
)
_RENAME_SUFFIX = re.compile(r"_token_\d+$")
_STATIC_NODE_NAME = "<static>"


class PlacementError(UnverifiedError):
    """The provider did not run the node `node_name`, or the record does not show that it did."""

    def __init__(self, message: str, node_name: str) -> None:
        super().__init__(message)
        self.node_name = node_name


def verify_placement(provider: ExecutionProvider, session: Any, proto: ModelProto, nodes: Mapping[str, object]) -> None:
    """Raise PlacementError unless `provider` performs all arithmetic on data in `nodes`.

    `session` was created from `proto` by a SessionFactory, and the node names in `proto.graph` are unique or empty.
    `nodes` maps some of those names to the node's description for the error message.
    """
    if provider.is_cpu:
        return
    record = _AssignmentRecord(provider, session, proto, nodes)
    record.reject_attributed_fallbacks()
    opaque_nodes = record.list_opaque_nodes()
    if not opaque_nodes or record.is_conclusive():
        return
    record = _AssignmentRecord(provider, _create_inlined_session(provider, session, proto, opaque_nodes), proto, nodes)
    record.reject_attributed_fallbacks()
    if not record.is_conclusive():
        name = opaque_nodes[0].name
        raise PlacementError(f"onnxruntime's record does not show that {provider.name} ran {nodes[name]}", name)


class _AssignmentRecord:
    """The node assignments of one session, with the names from before any layout transformation."""

    def __init__(
        self, provider: ExecutionProvider, session: Any, proto: ModelProto, required_nodes: Mapping[str, object]
    ) -> None:
        self._provider_name, self._graph, self._required_nodes = provider.name, proto.graph, required_nodes
        self._known_names = {_STATIC_NODE_NAME, *(node.name for node in proto.graph.node if node.name)}
        self._assignments = [
            NodeAssignment(self._restore_name(name), op, provider_name)
            for name, op, provider_name in provider.get_node_assignments(session)
        ]
        self._fallbacks = [
            assignment
            for assignment in self._assignments
            if assignment.provider != provider.name and assignment.op not in _NON_ARITHMETIC_OPS
        ]

    def reject_attributed_fallbacks(self) -> None:
        """Raise PlacementError if another provider performs arithmetic for a required node."""
        for name, op, provider_name in self._fallbacks:
            if name in self._required_nodes:
                node = self._required_nodes[name]
                message = f"{self._provider_name} did not run {node}: onnxruntime assigned {op} to {provider_name}"
                raise PlacementError(message, name)

    def list_opaque_nodes(self) -> list[NodeProto]:
        """Return the required nodes whose arithmetic is not listed under their own names."""
        accounted_names = {assignment.name for assignment in self._assignments}
        accounted_names.update(node.name for node in self._graph.node if node.op_type in _NON_ARITHMETIC_OPS)
        return [
            node
            for node in self._graph.node
            if node.name in self._required_nodes and (node.name not in accounted_names or get_subgraphs(node))
        ]

    def is_conclusive(self) -> bool:
        """Return whether the provider is in use, and all arithmetic on other providers belongs to a known node."""
        is_used = any(assignment.provider == self._provider_name for assignment in self._assignments)
        return is_used and all(assignment.name in self._known_names for assignment in self._fallbacks)

    def _restore_name(self, name: str) -> str:
        while name not in self._known_names and (suffix := _RENAME_SUFFIX.search(name)):
            name = name[: suffix.start()]
        return name


def _create_inlined_session(
    provider: ExecutionProvider, session: Any, proto: ModelProto, nodes: list[NodeProto]
) -> Any:
    """Return a session like `session`, in which `nodes` are inlined and every node is named after its origin."""
    inlined = _inline_functions(proto, nodes)
    _assign_node_names(inlined.graph, proto.graph)
    options, previous_options = provider.create_session_options(), session.get_session_options()
    options.graph_optimization_level = previous_options.graph_optimization_level
    data_directory = previous_options.get_session_config_entry(DATA_DIRECTORY_KEY)
    options.add_session_config_entry(DATA_DIRECTORY_KEY, data_directory)
    return provider.create_session(inlined.SerializeToString(), options)


def _inline_functions(proto: ModelProto, nodes: list[NodeProto]) -> ModelProto:
    """Return a copy of `proto` in which the operators of `nodes` are replaced by their function bodies."""
    typed = copy_proto(proto)
    for tensor in typed.graph.initializer:  # a function body can depend on input types, which are read from value_info
        typed.graph.value_info.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    typed = shape_inference.infer_shapes(typed)
    function_ids = list({(node.domain, node.op_type) for node in nodes})
    try:
        return inliner.inline_selected_functions(typed, function_ids, inline_schema_functions=True)
    except RuntimeError:  # an input type is unknown, so the second record is inconclusive too
        return typed


def _assign_node_names(graph: GraphProto, original_graph: GraphProto) -> None:
    """Name each node that depends on data after the node in `original_graph` that it is part of."""
    producer_names = {output: node.name for node in original_graph.node for output in node.output if output}
    data_values: set[str] = set()
    _collect_data_values(graph, graph.input, data_values)
    indices, origin_name = itertools.count(), ""
    for parent in reversed(graph.node):  # an inlined body is contiguous, and its last node has an original output
        origin_name = next((producer_names[name] for name in parent.output if name in producer_names), origin_name)
        nested_nodes = [node for body in get_subgraphs(parent) for inner in iter_graphs(body) for node in inner.node]
        for node in parent, *nested_nodes:
            prefix = _STATIC_NODE_NAME if data_values.isdisjoint(node.output) else origin_name
            node.name = f"{prefix}_token_{next(indices)}"


def _collect_data_values(graph: GraphProto, inputs: Iterable[ValueInfoProto], data_values: set[str]) -> None:
    """Add to `data_values` the names of `inputs`, and of the values in `graph` that depend on their contents."""
    data_values.update(info.name for info in inputs)
    for node in graph.node:
        bodies = get_subgraphs(node)
        for body in bodies:  # a Loop body's first input is the iteration number
            _collect_data_values(body, body.input[1:] if node.op_type == "Loop" else body.input, data_values)
        if bodies or (node.op_type not in ("Shape", "Size") and not data_values.isdisjoint(node.input)):
            data_values.update(filter(None, node.output))
