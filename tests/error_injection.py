"""Inject a small error into a correctly folded model."""

import numpy as np

import bnfold
from tests.builder import edit_weight


def make_one_percent_error(channel):
    """Return a function for `edit_weight` that multiplies index `channel` of the first axis by 1.01."""
    return lambda weight: np.multiply.at(weight, channel, 1.01)


def inject_weight_error(model, layer=0, channel=2):
    """Fold `model`, and return the result with a 1% error in one output channel of Conv number `layer`."""
    folded_model = bnfold.fold(model, verify=False).model
    convolutions = [node for node in folded_model.graph.node if node.op_type == "Conv"]
    return edit_weight(folded_model, convolutions[layer].input[1], make_one_percent_error(channel))
