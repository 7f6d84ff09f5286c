"""The changes that a propagation has planned so far. They become the edits of a patch, or are discarded."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from bnfold.ir.graph import Edge, Node, Value
from bnfold.ir.tensors import LazyTensor
from bnfold.rewrite import numerics
from bnfold.rewrite.context import RewriteContext
from bnfold.rewrite.patch import Edit, RenameValue, ReplaceInput
from bnfold.rewrite.propagation.affine import AffineMap
from bnfold.rewrite.propagation.layer_update import LayerUpdate, make_constant_input


class RemovedSpan(NamedTuple):
    """The chain that is being folded. Propagation treats it as the identity from `edge` to `result`."""

    edge: Edge
    result: Value
    nodes: Collection[Node]


class PendingEdits:
    """New weights and constants, and the tensors whose values they change. The graph is not modified.

    `get_statistics` describes the propagated map, and is called only if a limit depends on it. `neighbors` are nodes
    that may absorb the map although their constant is a scalar.
    """

    def __init__(
        self,
        context: RewriteContext,
        get_statistics: Callable[[], numerics.Statistics] = numerics.Statistics,
        span: RemovedSpan | None = None,
        neighbors: Collection[Node] = (),
    ) -> None:
        self.context, self.get_statistics, self.span, self.neighbors = context, get_statistics, span, neighbors
        self.removed_nodes = span.nodes if span else ()
        self.layers: dict[Node, LayerUpdate] = {}
        self.constants: dict[Edge, LazyTensor] = {}
        self.changed: dict[Value, None] = {}  # an ordered set
        self.crossed: list[Node] = []

    def get_layer_update(self, node: Node) -> LayerUpdate:
        if node not in self.layers:
            self.layers[node] = LayerUpdate(self.context, node)
        return self.layers[node]

    def get_new_constants(self, node: Node) -> dict[int, LazyTensor]:
        """Return the new constants of `node`, by slot."""
        slots = range(len(node.inputs))
        return {slot: self.constants[node, slot] for slot in slots if (node, slot) in self.constants}

    def invert(self, affine: AffineMap, value: Value) -> AffineMap:
        """Return the inverse of `affine`, if applying both to `value` loses no accuracy."""
        return numerics.invert(affine, self.get_statistics(), value, self.context.get_dtype(value))

    def list_absorbing_nodes(self) -> list[Node]:
        layers = (node for node, update in self.layers.items() if update.is_changed)
        return list(dict.fromkeys([*(node for node, _ in self.constants), *layers]))

    def build_edits(self) -> list[Edit]:
        """The numerical limits of the layers are tested here, so this may still raise a RewriteRejection."""
        edits: list[Edit] = [RenameValue(value) for value in self.changed]
        for (node, slot), tensor in self.constants.items():
            edits.append(ReplaceInput(node, slot, make_constant_input(node, slot, tensor)))
        for update in self.layers.values():
            edits += update.build_edits(self.removed_nodes, self.constants)
        return edits
