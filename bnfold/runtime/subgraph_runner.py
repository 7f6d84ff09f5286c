"""Run any subgraph of a model's main graph in a session of its own."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper

from bnfold.ir.graph import Graph, Node, Value, find_ancestors
from bnfold.ir.tensors import to_onnx_dtype
from bnfold.runtime.placement import verify_placement
from bnfold.runtime.providers import RunError
from bnfold.runtime.sessions import SessionFactory, is_small

Feed = Mapping[Value, Any]

_NODE_TAG = re.compile(r"<#(\d+)>")  # appended to each node name, so that an error message identifies the node


class NodeError(RunError):
    """onnxruntime failed on a subgraph. `node` is None if its message names no node."""

    def __init__(self, error: RunError, graph: Graph) -> None:
        super().__init__(_NODE_TAG.sub("", str(error)))
        tag = _NODE_TAG.search(str(error))
        self.node = graph.main.nodes[int(tag[1])] if tag else None


class SubgraphRunner:
    """A session for the nodes that compute `outputs` from the values in `example_feed`.

    Any value can be fed, including a constant. Later feeds must have the dtypes of `example_feed`, and also its shapes
    unless the provider is the CPU. For an output in `shape_only`, `run` returns its shape instead of its elements.
    """

    def __init__(
        self, factory: SessionFactory, graph: Graph, outputs: Sequence[Value], example_feed: Feed,
        optimized: bool = False, shape_only: Container[Value] = (), single_threaded: bool = False,
    ) -> None:  # fmt: skip
        self._factory, self._graph, self._outputs = factory, graph, outputs
        self._computed = [value for value in dict.fromkeys(outputs) if value not in example_feed]
        nodes = find_ancestors(self._computed, example_feed)
        self._inputs = [value for value in list_dependencies(nodes) if value in example_feed]
        self._session: Any = None
        if not self._computed:
            return
        self._proto = self._build_proto(nodes, example_feed, shape_only)
        single_threaded |= is_small(len(nodes), (example_feed[value] for value in self._inputs))
        try:
            self._session = factory.create_session(graph.model, self._proto, optimized, single_threaded)
        except RunError as error:
            raise NodeError(error, graph) from None

    def run(self, feed: Feed) -> list[Any]:
        """Return the values of `outputs`, in order, or raise NodeError."""
        results = {}
        if self._session:
            inputs = {value.name: self._factory.cast_input(feed[value]) for value in self._inputs}
            try:
                results = dict(zip(self._computed, self._factory.provider.run(self._session, inputs), strict=True))
            except RunError as error:
                raise NodeError(error, self._graph) from None
        return [results[value] if value in results else feed[value] for value in self._outputs]

    def verify_placement(self, nodes: Iterable[Node]) -> None:
        """Raise UnverifiedError unless the requested provider itself executes each of `nodes`."""
        provider = self._factory.provider
        if self._session and not provider.is_cpu:
            verify_placement(provider, self._session, self._proto, {_get_tagged_name(node): node for node in nodes})

    def _build_proto(self, nodes: list[Node], feed: Feed, shape_only: Container[Value]) -> ModelProto:
        source = self._graph.model.proto
        proto = ModelProto(ir_version=max(4, source.ir_version), opset_import=source.opset_import)
        graph = proto.graph
        graph.name = "subgraph"
        # Providers that compile a graph need its input shapes. On the CPU they would only cost shape inference.
        has_shapes = not self._factory.provider.is_cpu or any(map(needs_input_shapes, nodes))
        for value in self._inputs:
            graph.input.append(_make_value_info(value.name, self._factory.cast_input(feed[value]), has_shapes))
        _add_nodes(graph, nodes, feed)
        for value in self._computed:
            output = graph.output.add(name=f"{value.name}<shape>" if value in shape_only else value.name)
            if value in shape_only:
                graph.node.add(op_type="Shape", input=[value.name], output=[output.name])
        dependencies = dict.fromkeys([*self._computed, *list_dependencies(nodes)])
        _add_initializers(graph, [value for value in dependencies if value not in feed], source.graph)
        return proto


def needs_input_shapes(node: Node) -> bool:
    """Whether onnxruntime cannot load `node` without declared shapes. LinearAttention expands to a Scan."""
    if node.op in ("LinearAttention", "Scan"):
        return True
    return any(needs_input_shapes(inner) for body in node.bodies for inner in body.nodes)


def list_dependencies(nodes: Iterable[Node]) -> list[Value]:
    """Return each value that one of `nodes` reads, once, in order of first use."""
    return list(dict.fromkeys(value for node in nodes for value in node.get_dependencies()))


def _add_nodes(graph: GraphProto, nodes: list[Node], feed: Feed) -> None:
    for node in nodes:
        graph.node.append(node.proto)
        copy = graph.node[-1]
        copy.name = _get_tagged_name(node)
        for slot, value in enumerate(node.outputs):
            if value in feed:  # the node is needed for another of its outputs
                copy.output[slot] += "<unused>"


def _add_initializers(graph: GraphProto, values: list[Value], source: GraphProto) -> None:
    graph.initializer.extend(value.initializer for value in values if value.initializer)
    if source.sparse_initializer:
        names = {value.name for value in values}
        graph.sparse_initializer.extend(tensor for tensor in source.sparse_initializer if tensor.values.name in names)


def _get_tagged_name(node: Node) -> str:
    return f"{node.label}<#{node.order}>"


def _make_value_info(name: str, example: Any, has_shape: bool) -> ValueInfoProto:
    if isinstance(example, list):
        element_type = to_onnx_dtype(example[0].dtype) if example else TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, element_type, None)
    return helper.make_tensor_value_info(name, to_onnx_dtype(example.dtype), example.shape if has_shape else None)
