"""The groups of channels that must share one scale.

Each layer's output channels get unique ids, which are propagated forward through the rules as if they were a scale.
Channels that meet in a sum are joined into one group. A channel that reaches a graph output, or a node that neither
is a layer nor commutes with a scale, joins FIXED_GROUP, whose scale is 1.
"""

from typing import NamedTuple

import numpy as np

from bnfold.ir.graph import Node, Value, reads_values
from bnfold.ir.layers import LAYER_OPS, WEIGHT, is_matmul_bias
from bnfold.ir.tensors import Array
from bnfold.ir.traversal import is_shared_constant
from bnfold.rewrite import numerics, runtime_constraints
from bnfold.rewrite.context import RewriteContext
from bnfold.rewrite.propagation.affine import IDENTITY, AffineMap
from bnfold.rewrite.propagation.layer_update import LayerUpdate
from bnfold.rewrite.propagation.pending_edits import PendingEdits
from bnfold.rewrite.propagation.rules.base import SlotAffines, make_blocked_rejection
from bnfold.rewrite.propagation.rules.registry import require_rule
from bnfold.rewrite.rejection import RewriteRejection

FIXED_GROUP = 1  # as a scale it is the identity, which is the default for a tensor without ids


class GroupedLayer(NamedTuple):
    """A layer with the group id of each input and output channel."""

    update: LayerUpdate
    nodes: list[Node]  # the layer, and the Add that is its bias
    bias: Array
    input_groups: Array
    output_groups: Array

    @property
    def precedes_relu(self) -> bool:
        consumer = self.nodes[-1].output.get_sole_consumer()
        return consumer is not None and consumer.op == "Relu"


def find_channel_groups(context: RewriteContext) -> list[GroupedLayer]:
    """Return every layer that may be rescaled."""
    tracer = _ChannelTracer(context)
    for node in sorted(context.graph.list_nodes(), key=lambda node: node.position):
        tracer.visit(node)
    groups = _find_connected_components(tracer.joined_ids, tracer.id_count)
    return [
        layer._replace(input_groups=groups[layer.input_groups], output_groups=groups[layer.output_groups])
        for layer in tracer.layers
    ]


class _ChannelTracer:
    """Collects the layers and the pairs of joined channel ids. Nodes must be visited in topological order."""

    def __init__(self, context: RewriteContext) -> None:
        self.context = context
        self.id_count = FIXED_GROUP + 1
        self.layers: list[GroupedLayer] = []
        self.joined_ids: list[Array] = []  # each of shape (2, pair count)
        self._ids: dict[Value, AffineMap] = {}
        self._discarded_edits = PendingEdits(context)

    def visit(self, node: Node) -> None:
        input_ids = {
            slot: self._ids[value]
            for slot, value in enumerate(node.inputs)
            if value in self._ids and reads_values(node, slot)
        }
        if not (input_ids or node.op in LAYER_OPS):
            return
        try:
            self.context.require_editable(node)
            output_ids = self._add_layer(node, input_ids) if node.op in LAYER_OPS else self._transfer(node, input_ids)
        except RewriteRejection:
            output_ids = {}
            for ids in input_ids.values():
                self._join(ids, IDENTITY)
        for slot, ids in output_ids.items():
            self._assign(node.outputs[slot], ids)

    def _assign(self, value: Value | None, ids: AffineMap) -> None:
        if value and value.is_exposed:
            self._join(ids, IDENTITY)
        elif value and ids:
            self._ids[value] = ids

    def _add_layer(self, node: Node, input_ids: SlotAffines) -> SlotAffines:
        update = LayerUpdate(self.context, node)
        if set(input_ids) - {0} or not _may_rescale(update):
            raise make_blocked_rejection(node)
        inputs = update.to_channel_vectors(input_ids.get(0, IDENTITY), "input").scale.astype(np.int64)
        channel_count, bias_edge = update.layout.count_channels("output"), update.layout.find_bias_add()
        bias = self.context.require_constant(*bias_edge).to_numpy() if bias_edge else update.read_bias()
        if bias.size not in (1, channel_count) or bias.shape[-1:] not in ((), (bias.size,)):
            raise RewriteRejection("wrong-axis", f"the bias of {node} is not a vector")
        nodes = [node, bias_edge[0]] if bias_edge else [node]
        outputs = np.arange(self.id_count, self.id_count + channel_count)
        self.id_count += channel_count
        self.layers.append(GroupedLayer(update, nodes, np.full(channel_count, bias.ravel(), float), inputs, outputs))
        return {0: AffineMap(update.layout.broadcast_to_output(outputs))}

    def _transfer(self, node: Node, input_ids: SlotAffines) -> SlotAffines:
        rule = require_rule(node)
        if rule.requires_equal_scales:
            first = next(iter(input_ids.values()))
            for slot in range(len(node.inputs)):
                self._join(first, input_ids.get(slot, IDENTITY))
            return {0: first}
        if (rule.read or rule.absorbs) and not is_matmul_bias(node):
            raise make_blocked_rejection(node)  # it could absorb the scale, but has no weights that would benefit
        return rule.forward(self._discarded_edits, node, input_ids)

    def _join(self, first: AffineMap, second: AffineMap) -> None:
        if first is not second:
            self.joined_ids.append(np.array(np.broadcast_arrays(first.scale, second.scale), np.int64).reshape(2, -1))


def _may_rescale(layer: LayerUpdate) -> bool:
    """Exclude quantized layers, 16-bit layers, whose activations could overflow, and layers with shared weights."""
    if layer.quantized or runtime_constraints.find_input_dequantizer(layer.node) or numerics.is_half(layer.dtype):
        return False
    return not is_shared_constant(layer.node.get_input(WEIGHT))


def _find_connected_components(joined_ids: list[Array], id_count: int) -> Array:
    """Return, for each id, the lowest id that it is joined with, directly or transitively."""
    roots = np.arange(id_count)
    pairs = np.concatenate([np.zeros((2, 0), np.int64), *joined_ids], axis=1)
    while pairs.size:
        np.minimum.at(roots, pairs.max(0), pairs.min(0))
        while not np.array_equal(roots[roots], roots):
            roots = roots[roots]
        pairs = roots[pairs]
        pairs = pairs[:, pairs[0] != pairs[1]]
    return roots
