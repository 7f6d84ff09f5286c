"""The ratio of each changed layer's largest channel range to its median one, before and after.

Per-tensor quantization gives every channel the step size of the largest. Folding multiplies each channel by its own
scale, so a typical channel may be left with few levels.
"""

import numpy as np

from bnfold.ir.channel_spread import compute_channel_spread, compute_fourth_powers
from bnfold.ir.graph import Node
from bnfold.ir.layers import LAYER_OPS, WEIGHT, get_layer_layout
from bnfold.results import Balanced
from bnfold.storage.reader import ModelSource
from bnfold.verify.inputs import signature
from bnfold.verify.partition.matching import iter_matchings
from bnfold.verify.partition.model import IndexedModel
from bnfold.verify.partition.plan import CheckPlan


def compute_weight_spreads(first: ModelSource, second: ModelSource) -> list[Balanced]:
    """Return the spreads of the layers in the regions that differ between the original `first` and `second`."""
    original, candidate = IndexedModel(first), IndexedModel(second)
    if signature.find_signature_mismatch(original, candidate, by_position=True):
        return []
    plan = CheckPlan(original, candidate, next(iter_matchings(original, candidate)))
    spreads = []
    for layer, original_layer in _match_layers(plan).items():
        before, after = _compute_spread(original, original_layer), _compute_spread(candidate, layer)
        if before and after:
            spreads.append(Balanced(layer.label, before, after))
    return spreads


def _match_layers(plan: CheckPlan) -> dict[Node, Node]:
    """Map each changed layer to the original's, by name or else by their order in the region."""
    matches: dict[Node, Node] = {}
    for region in (site.region for step in plan.steps for site in step.sites if not site.is_identical):
        before, after = (
            [node for node in nodes if node.op in LAYER_OPS] for nodes in (region.original, region.candidate)
        )
        by_name = {node.proto.name: node for node in before if node.proto.name}
        for node, by_order in zip(after, before, strict=False):
            matches.setdefault(node, by_name.get(node.proto.name, by_order))
    return matches


def _compute_spread(model: IndexedModel, node: Node) -> float | None:
    weight = model.constants(node.get_input(WEIGHT))
    layout = get_layer_layout(node, weight.shape) if weight else None
    if weight is None or layout is None:
        return None
    powers = weight.map_elements(lambda block: compute_fourth_powers(block.astype(np.float64)))
    return compute_channel_spread(layout.reduce(np.add, powers, "output"))
