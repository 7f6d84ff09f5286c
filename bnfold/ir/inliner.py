"""Inline calls of model-local functions, and later restore the calls whose nodes are unmodified.

onnx's inliner handles all calls of a function or none, and numbers tensors sequentially. This one names a tensor
after its call, so two versions of a model have the same names regardless of which calls they still contain.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, helper

from bnfold import limits
from bnfold.errors import ModelError
from bnfold.ir.names import NameGenerator
from bnfold.storage.model import filter_repeated, get_subgraphs, iter_graphs, replace_repeated

type FunctionKey = tuple[str, str, str]  # domain, name, overload


class _InlinedCall(NamedTuple):
    """A call `node`, and the nodes that replaced it."""

    node: NodeProto
    expansion: list[NodeProto]


class Inliner:
    """Inlines every call in `model`, and records the expansions so that `outline` can restore them."""

    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        # By the output names of the first node of the expansion, innermost call first.
        self._calls: defaultdict[tuple[str, ...], list[_InlinedCall]] = defaultdict(list)
        self._original_domains = {entry.domain for entry in model.opset_import}
        self._called_functions = self._find_called_functions()
        self._inlined_node_count = self._inlined_bytes = 0

    def inline(self) -> None:
        if not self.functions:
            return
        _check_limits(node_count=self._count_inlined_nodes())
        graph = self.model.graph
        self._tensor_names = NameGenerator(set().union(*map(get_defined_names, iter_graphs(graph))), "_")
        self._node_names = NameGenerator((node.name for node in _iter_nodes(graph.node)), "_")
        replace_repeated(graph.node, self._expand_nodes(graph.node, 0))
        called = [self.functions[key] for key in sorted(self._called_functions)]
        imports = {entry.domain: entry for function in called for entry in function.opset_import}
        self.model.opset_import.extend(imports[domain] for domain in imports if domain not in self._original_domains)

    def outline(self) -> None:
        """Restore every call whose expansion is unmodified, and remove the functions that are no longer called."""
        if not self.functions:
            return
        self._outline_graph(self.model.graph, _count_uses(self.model.graph.node))
        unused = self._called_functions - self._find_called_functions()
        filter_repeated(self.model.functions, lambda f: (f.domain, f.name, f.overload) not in unused)
        domains = self._original_domains | {node.domain for node in _iter_nodes(self.model.graph.node)}
        filter_repeated(self.model.opset_import, lambda entry: entry.domain in domains)

    def _find_called_functions(self) -> set[FunctionKey]:
        """Return the functions that are reachable from the main graph."""
        called: set[FunctionKey] = set()
        stack = list(_iter_nodes(self.model.graph.node)) if self.functions else []
        while stack:
            key = _get_callee_key(stack.pop())
            if key in self.functions and key not in called:
                called.add(key)
                stack += _iter_nodes(self.functions[key].node)
        return called

    def _count_inlined_nodes(self) -> int:
        """Return the number of nodes in the bodies of all calls, including nested calls, without creating them."""

        @functools.cache
        def count_body_nodes(key: FunctionKey, depth: int) -> int:
            if key not in self.functions:
                return 0
            _check_limits(depth=depth)
            nodes = _iter_nodes(self.functions[key].node)
            return sum(1 + count_body_nodes(_get_callee_key(node), depth + 1) for node in nodes)

        return sum(count_body_nodes(_get_callee_key(node), 0) for node in _iter_nodes(self.model.graph.node))

    def _expand_nodes(self, nodes: Iterable[NodeProto], depth: int) -> list[NodeProto]:
        expanded: list[NodeProto] = []
        for node in nodes:
            if _get_callee_key(node) in self.functions and any(node.output):
                expanded += self._expand_call(node, depth)
                continue
            for subgraph in get_subgraphs(node):
                replace_repeated(subgraph.node, self._expand_nodes(subgraph.node, depth))
            expanded.append(node)
        return expanded

    def _expand_call(self, call: NodeProto, depth: int) -> list[NodeProto]:
        nodes = self._instantiate(self.functions[_get_callee_key(call)], call)
        self._inlined_bytes += sum(node.ByteSize() for node in nodes)
        # _count_inlined_nodes accounts neither for long names nor for subgraphs that are passed as attributes.
        _check_limits(self._inlined_node_count, self._inlined_bytes, depth)
        expansion = self._expand_nodes(nodes, depth + 1)
        if expansion:
            self._calls[tuple(expansion[0].output)].append(_InlinedCall(call, expansion))
        return expansion

    def _instantiate(self, function: FunctionProto, call: NodeProto) -> list[NodeProto]:
        """Return a copy of the nodes of `function`, bound to the tensors and attributes of `call`."""
        prefix = next(filter(None, call.output))
        names, identity_nodes = _bind_parameters(function, call)

        def rename(name: str) -> str:
            if name not in names:
                names[name] = self._tensor_names.make_unique(f"{prefix}/{name}")
            return names[name]

        nodes = copy_with_renamed_values(function.node, rename)
        arguments = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
        for node in _iter_nodes(nodes):
            self._inlined_node_count += 1
            node.name = self._node_names.make_unique(f"{call.name or prefix}/{node.name or node.op_type}")
            _bind_attributes(node, arguments)
        return nodes + identity_nodes

    def _outline_graph(self, graph: GraphProto, use_counts: Counter[str]) -> None:
        nodes, outlined, index = list(graph.node), [], 0
        while index < len(nodes):
            if call := self._find_unmodified_call(nodes, index, use_counts):
                outlined.append(call.node)
                index += len(call.expansion)
                continue
            for subgraph in get_subgraphs(nodes[index]):
                self._outline_graph(subgraph, use_counts)
            outlined.append(nodes[index])
            index += 1
        replace_repeated(graph.node, outlined)

    def _find_unmodified_call(self, nodes: list[NodeProto], index: int, counts: Counter[str]) -> _InlinedCall | None:
        """Return the outermost call whose expansion starts at `nodes[index]` and can be restored."""
        for call in reversed(self._calls.get(tuple(nodes[index].output), [])):
            if nodes[index : index + len(call.expansion)] == call.expansion and not _has_external_uses(call, counts):
                return call
        return None


def _check_limits(node_count: int = 0, byte_count: int = 0, depth: int = 0) -> None:
    if depth >= limits.MAX_NESTING_DEPTH:
        problem = f"are recursive, or nested deeper than the limit of {limits.MAX_NESTING_DEPTH}"
    elif node_count > limits.MAX_INLINED_NODES:
        problem = f"expand to more than the limit of {limits.MAX_INLINED_NODES:,} nodes"
    elif byte_count > limits.MAX_INLINED_BYTES:
        problem = f"expand to more than the limit of {limits.MAX_INLINED_BYTES:,} bytes"
    else:
        return
    raise ModelError(f"the model's function calls {problem}", code="limit")


def _bind_parameters(function: FunctionProto, call: NodeProto) -> tuple[dict[str, str], list[NodeProto]]:
    """Return the map from formal to actual names, and an Identity for each output that repeats another parameter."""
    names = dict.fromkeys(["", *function.input], "") | dict(zip(function.input, call.input, strict=False))
    identity_nodes = []
    for formal, actual in zip(function.output, call.output, strict=False):
        if actual and formal in names:
            identity_nodes.append(helper.make_node("Identity", [names[formal]], [actual]))
        elif actual:
            names[formal] = actual
    return names, identity_nodes


def _bind_attributes(node: NodeProto, arguments: dict[str, AttributeProto]) -> None:
    """Replace each reference attribute of `node` with its value in `arguments`, or remove it if it has none."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return
    filter_repeated(node.attribute, lambda entry: not entry.ref_attr_name or entry.ref_attr_name in arguments)
    for attribute in node.attribute:
        if attribute.ref_attr_name:
            name = attribute.name
            attribute.CopyFrom(arguments[attribute.ref_attr_name])
            attribute.name = name


def copy_with_renamed_values(nodes: Iterable[NodeProto], rename: Callable[[str], str]) -> list[NodeProto]:
    """Return copies of `nodes` with `rename` applied to every tensor name, including those in subgraphs."""
    container = GraphProto(node=nodes)
    for graph in iter_graphs(container):
        for node in graph.node:
            node.input[:], node.output[:] = map(rename, list(node.input)), map(rename, list(node.output))
            for configuration in node.device_configurations:
                for spec in configuration.sharding_spec:
                    spec.tensor_name = rename(spec.tensor_name)
        sparse_values = (tensor.values for tensor in graph.sparse_initializer)
        entries: list[Any] = [*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse_values]
        for entry in entries:
            entry.name = rename(entry.name)
    return list(container.node)


def get_defined_names(graph: GraphProto) -> set[str]:
    """Return the names of the inputs, initializers and node outputs of `graph`, excluding its subgraphs."""
    names = {entry.name for entry in graph.input} | {entry.name for entry in graph.initializer}
    return names.union(*(node.output for node in graph.node)) - {""}


def _has_external_uses(call: _InlinedCall, use_counts: Counter[str]) -> bool:
    """Return whether a node outside the expansion of `call` uses one of its intermediate tensors."""
    internal_counts = _count_uses(call.expansion)
    intermediates = {name for node in call.expansion for name in node.output} - {"", *call.node.output}
    return any(use_counts[name] != internal_counts[name] for name in intermediates)


def _count_uses(nodes: Iterable[NodeProto]) -> Counter[str]:
    return Counter(name for node in _iter_nodes(nodes) for name in node.input)


def _iter_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield `nodes` and the nodes of their subgraphs, in depth-first preorder."""
    for node in nodes:
        yield node
        for subgraph in get_subgraphs(node):
            yield from _iter_nodes(subgraph.node)


def _get_callee_key(node: NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload
