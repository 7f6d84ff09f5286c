"""The pass that multiplies a channel by k > 0 in its producers, and divides it by k in its consumers.

Folding gives each filter its own gamma / sigma, and merging adds an identity branch. Both widen the spread of a
layer's channel ranges, which costs accuracy in int8. Balancing reduces the spread, and is exact.
"""

import math
from collections.abc import Container, Iterator

import numpy as np

from bnfold.ir.graph import Node
from bnfold.results import Balanced
from bnfold.rewrite.context import RewriteContext
from bnfold.rewrite.passes.balance.channel_groups import FIXED_GROUP, find_channel_groups
from bnfold.rewrite.passes.balance.equalization import Equalization, equalize
from bnfold.rewrite.passes.base import Match
from bnfold.rewrite.patch import Patch, Record
from bnfold.rewrite.propagation.affine import AffineMap
from bnfold.rewrite.propagation.pending_edits import PendingEdits
from bnfold.rewrite.propagation.propagator import AffinePropagator


class BalanceChannels:
    """Balances the channels that `selected_layers` produce or consume, or all channels if it is None."""

    def __init__(self, selected_layers: Container[Node] | None) -> None:
        self._selected_layers = selected_layers

    def find_matches(self, context: RewriteContext) -> Iterator[Match[Equalization]]:
        """Yield one match for the whole model, unless it is balanced already."""
        layers = find_channel_groups(context)
        is_free = np.zeros(1 + max((layer.output_groups.max() for layer in layers), default=FIXED_GROUP), bool)
        for layer in layers:
            if self._selected_layers is None or layer.update.node in self._selected_layers:
                is_free[layer.input_groups] = is_free[layer.output_groups] = True
        is_free[FIXED_GROUP] = False
        layers = [layer for layer in layers if is_free[layer.input_groups].any() or is_free[layer.output_groups].any()]
        if layers and (equalization := equalize(layers, is_free)):
            yield Match(equalization, tuple(layer.update.node for layer in layers))

    def plan_patch(self, context: RewriteContext, equalization: Equalization) -> Patch:
        """Multiply each layer's output by k, and propagate 1 / k to its consumers in one sweep."""
        pending = PendingEdits(context)
        propagator = AffinePropagator(pending, max_junctions=math.inf)
        for layer in equalization.layers:
            if scale := AffineMap(equalization.scales[layer.output_groups]):
                node, layout = layer.update.node, layer.update.layout
                pending.get_layer_update(node).apply_to_output(scale)
                propagator.enqueue_forward(node.output, scale.invert().map_arrays(layout.broadcast_to_output))
        propagator.propagate_forward()
        dependencies = [*(node for layer in equalization.layers for node in layer.nodes), *pending.crossed]
        spreads = equalization.spreads.items()
        records = [Record(node, Balanced(node.label, *spread)) for node, spread in spreads if node in pending.layers]
        return Patch(pending.build_edits(), dependencies, records)
