"""Share one session among small subgraphs that differ only in their constants.

Creating a session takes several times as long as a small run, and a network repeats a few kinds of layer. So the
constants of a subgraph are fed like its inputs, and the session is cached under the subgraph's structure: operators,
attributes, edges and input dtypes. Only the CPU provider is used this way. The others need constant weights, and have
to prove where each node ran.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bnfold.ir.constant_evaluator import ConstantEvaluator
from bnfold.ir.graph import RANDOM_OPS, Graph, Node, Value, find_ancestors
from bnfold.ir.tensors import Array
from bnfold.runtime.sessions import SessionFactory, is_small
from bnfold.runtime.subgraph_runner import Feed, NodeError, SubgraphRunner, list_dependencies, needs_input_shapes

_MAX_CONSTANT_BYTES = 16 << 20  # fed constants are read into memory
_MAX_SESSIONS = 256
_STATEFUL_OPS = RANDOM_OPS | {"Dropout"}  # a seeded generator continues from the session's previous run


class _CacheEntry(NamedTuple):
    """The runner of the first subgraph with some structure, and that subgraph's inputs and constants."""

    runner: SubgraphRunner
    sources: list[Value]


class SharedSubgraphRunner(NamedTuple):
    """Runs a subgraph in a cached session. A feed may override any of `constants`."""

    factory: SessionFactory
    graph: Graph
    outputs: Sequence[Value]
    constants: Feed
    sources: list[Value]  # the inputs and constants, in the order of `entry.sources`
    entry: _CacheEntry

    def run(self, feed: Feed) -> list[Any]:
        """Return the values of `outputs`, in order, or raise NodeError."""
        arrays = [feed[value] if value in feed else self.constants[value] for value in self.sources]
        try:
            return self.entry.runner.run(dict(zip(self.entry.sources, arrays, strict=True)))
        except NodeError:  # it names a node of the cached subgraph, so reproduce it in this one
            return SubgraphRunner(self.factory, self.graph, self.outputs, feed).run(feed)


class SessionCache:
    """Creates subgraph runners with `factory`, and reuses their sessions where that is possible."""

    def __init__(self, factory: SessionFactory) -> None:
        self.factory = factory
        self._entries: dict[Hashable, _CacheEntry] = {}

    def create_runner(
        self, graph: Graph, evaluator: ConstantEvaluator, outputs: Sequence[Value], example_feed: Feed
    ) -> SubgraphRunner | SharedSubgraphRunner:
        """Return a runner for the nodes that compute `outputs` from the values in `example_feed`."""
        nodes = [node for node in find_ancestors(outputs, example_feed) if node.op != "Constant"]
        sources = _list_sources(nodes, outputs, example_feed)
        inputs = [example_feed[value] for value in sources if value in example_feed]
        constants = None
        if self.factory.provider.is_cpu and _is_shareable(nodes, inputs):
            constants = self._load_constants(evaluator, [value for value in sources if value not in example_feed])
        if constants is None:
            return SubgraphRunner(self.factory, graph, outputs, example_feed)
        feed = {value: constants[value] if value in constants else example_feed[value] for value in sources}
        key = graph, _compute_structure_key(nodes, outputs, feed)
        if key not in self._entries:
            if len(self._entries) == _MAX_SESSIONS:
                self._entries.clear()
            self._entries[key] = _CacheEntry(SubgraphRunner(self.factory, graph, outputs, feed), sources)
        return SharedSubgraphRunner(self.factory, graph, outputs, constants, sources, self._entries[key])

    def _load_constants(self, evaluator: ConstantEvaluator, values: Iterable[Value]) -> dict[Value, Array] | None:
        """Return None if the constants are too large, or if one is sparse or has no native numpy dtype."""
        tensors = {}
        for value in values:
            tensor = evaluator(value)
            if tensor is None or tensor.dtype.isbuiltin != 1:
                return None
            tensors[value] = tensor
        if sum(tensor.nbytes for tensor in tensors.values()) > _MAX_CONSTANT_BYTES:
            return None
        return {value: self.factory.cast_input(tensor.to_numpy()) for value, tensor in tensors.items()}


def _list_sources(nodes: list[Node], outputs: Sequence[Value], feed: Feed) -> list[Value]:
    """Return the inputs and constants of a subgraph."""
    produced = {value for node in nodes for value in node.outputs}
    referenced = dict.fromkeys([*list_dependencies(nodes), *outputs])
    return [value for value in referenced if value in feed or value not in produced]


def _is_shareable(nodes: list[Node], inputs: list[Any]) -> bool:
    """A custom operator may require constant inputs, and a body graph holds constants of its own."""
    if any("." in node.op or node.bodies or node.op in _STATEFUL_OPS or needs_input_shapes(node) for node in nodes):
        return False
    return all(isinstance(array, np.ndarray) for array in inputs) and is_small(len(nodes), inputs)


def _compute_structure_key(nodes: list[Node], outputs: Sequence[Value], feed: Feed) -> Hashable:
    """Return everything that a session depends on. Values are numbered in order of first occurrence."""
    indices: dict[Value | None, int] = {None: 0}

    def get_indices(values: Iterable[Value | None]) -> tuple[int, ...]:
        return tuple([indices.setdefault(value, len(indices)) for value in values])

    inputs = get_indices(feed), tuple([array.dtype for array in feed.values()])
    steps = [
        (node.op, _serialize_attributes(node), get_indices(node.inputs), get_indices(node.outputs)) for node in nodes
    ]
    return inputs, tuple(steps), get_indices(outputs)


def _serialize_attributes(node: Node) -> tuple[bytes, ...]:
    return tuple([attribute.SerializeToString() for attribute in node.proto.attribute])
