"""The scale of each channel group that equalizes the ranges of the weights. It requires no data.

Per-tensor quantization gives every channel the step of the widest one. A channel's relative size should therefore be
about the same in its producers as in its consumers (cross-layer equalization; Nagel et al., 2019). Each iteration
updates every channel's scale k:

    produced = the 4-norm of the channel's filter, as a fraction of the layer's largest
    consumed = the 4-norm of the weights that read the channel, as a fraction of the layer's largest
    k *= (consumed ** 0.53 / produced ** 0.47) ** 0.7

If several layers produce or consume a channel, the largest fraction is used.

A dead or constant channel has no filter that limits k, but its bias grows with k and is quantized with the layer's
output. So k > 1 may not scale a bias beyond the widest pre-activation range of its layer.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bnfold.ir.channel_spread import NORM_ORDER, compute_channel_spread, compute_fourth_powers
from bnfold.ir.graph import Node
from bnfold.ir.tensors import Array
from bnfold.rewrite.passes.balance.channel_groups import GroupedLayer
from bnfold.rewrite.propagation.layer_update import LayerUpdate

# These three were chosen on the int8 benchmark. Nearby values change its results by about 1 dB either way.
CONSUMER_EXPONENT = 0.53  # above 0.5, since a channel with large consumer weights also needs precise activations
BIAS_WEIGHT = 0.1  # a bias counts as one more weight, which limits the scale of a constant channel
RANGE_PER_NORM = 10  # four standard deviations of an output, each 2.5 times the 4-norm of a filter of 128 weights

DAMPING = 0.7  # adjacent layers are updated simultaneously, and would overshoot
MIN_FRACTION_POWER = 0.02  # keeps the scale of a dead channel finite
CONVERGED_STEP = 1.1  # iteration stops once every step is within this factor
MIN_FIRST_STEP = 1.13  # it starts only above this larger factor, so that a second fold changes nothing
MAX_ITERATIONS = 100
MAX_CACHE_BYTES = 32 << 20  # beyond it, weights are streamed again in each iteration


class Equalization(NamedTuple):
    """The scale of each channel group, and the channel spread of each layer before and after."""

    layers: list[GroupedLayer]
    scales: Array
    spreads: dict[Node, tuple[float, float]]


def equalize(layers: list[GroupedLayer], is_free: Array) -> Equalization | None:
    """Scale only the groups where `is_free` is set. Return None if they are balanced already."""
    outputs = _ChannelVector([layer.output_groups for layer in layers])
    inputs = _ChannelVector([layer.input_groups for layer in layers])
    cache_sizes = itertools.accumulate(4 * math.prod(layer.update.weight.shape[:2]) for layer in layers)
    matrices = [
        _PowerMatrix(layer.update, size <= MAX_CACHE_BYTES) for layer, size in zip(layers, cache_sizes, strict=True)
    ]
    bias_sizes = np.abs(np.concatenate([layer.bias for layer in layers]))
    # A negative bias adds nothing to the range after a Relu.
    bias_ranges = np.abs(
        np.concatenate([layer.bias.clip(0) if layer.precedes_relu else layer.bias for layer in layers])
    )
    scales = np.ones(len(is_free))
    output_sums, input_sums = _compute_power_sums(matrices, outputs, inputs, scales)
    initial_sums = output_sums
    for iteration in range(MAX_ITERATIONS):
        output_scales = scales[outputs.groups]
        bias = bias_ranges * output_scales
        produced = outputs.compute_max_fractions(output_sums + compute_fourth_powers(BIAS_WEIGHT * bias), len(scales))
        consumed = inputs.compute_max_fractions(input_sums, len(scales))
        step = np.maximum(consumed ** (CONSUMER_EXPONENT / NORM_ORDER), MIN_FRACTION_POWER)
        step /= np.maximum(produced ** ((1 - CONSUMER_EXPONENT) / NORM_ORDER), MIN_FRACTION_POWER)

        # Scaling a layer's input up shrinks its filters, but not its output.
        norms = np.maximum(output_sums, initial_sums * compute_fourth_powers(output_scales)) ** (1 / NORM_ORDER)
        widest_ranges = outputs.compute_layer_maxima(RANGE_PER_NORM * norms + bias)
        max_scales = np.where(bias_sizes == 0, np.inf, np.fmax(widest_ranges / bias_sizes, 1))
        np.minimum.at(step, outputs.groups, max_scales / output_scales)

        step[~is_free] = 1
        if max(step.max(), 1 / step.min()) <= (CONVERGED_STEP if iteration else MIN_FIRST_STEP):
            break
        scales *= step**DAMPING
        output_sums, input_sums = _compute_power_sums(matrices, outputs, inputs, scales)
    if output_sums is initial_sums:
        return None
    spreads = {
        layer.update.node: (compute_channel_spread(initial_sums[part]), compute_channel_spread(output_sums[part]))
        for layer, part in zip(layers, outputs.slices, strict=True)
    }
    return Equalization(layers, scales, spreads)


class _ChannelVector:
    """The layout of a vector that concatenates the input channels, or the output channels, of all layers."""

    def __init__(self, groups_by_layer: list[Array]) -> None:
        self.groups = np.concatenate(groups_by_layer)
        self._counts = [len(groups) for groups in groups_by_layer]
        self._offsets = [0, *itertools.accumulate(self._counts)]
        self.slices = list(itertools.starmap(slice, itertools.pairwise(self._offsets)))

    def compute_layer_maxima(self, values: Array) -> Array:
        """Return, for each channel, the maximum of `values` over the channels of its layer."""
        return np.maximum.reduceat(values, self._offsets[:-1]).repeat(self._counts)

    def compute_max_fractions(self, sums: Array, group_count: int) -> Array:
        """Return each group's largest fraction of a layer's maximum. It is 1 in a layer that is zero or not finite."""
        maxima, fractions = self.compute_layer_maxima(sums), np.zeros(group_count)
        np.maximum.at(fractions, self.groups, np.where((maxima > 0) & (maxima < np.inf), sums / maxima, 1))
        return fractions


def _compute_power_sums(
    matrices: list[_PowerMatrix], outputs: _ChannelVector, inputs: _ChannelVector, scales: Array
) -> tuple[Array, Array]:
    """Return the sums of the scaled weights to the fourth power, for each output channel and each input channel."""
    factors = compute_fourth_powers(scales)
    output_factors, input_factors = factors[outputs.groups], 1 / factors[inputs.groups]
    output_sums, input_sums = np.zeros(len(output_factors)), np.zeros(len(input_factors))
    for matrix, output_slice, input_slice in zip(matrices, outputs.slices, inputs.slices, strict=True):
        sides = (
            (output_factors[output_slice], output_sums[output_slice]),
            (input_factors[input_slice], input_sums[input_slice]),
        )
        rows, columns = sides if matrix.layout.row_side == "output" else sides[::-1]
        matrix.accumulate_products(*rows, *columns)
    return output_sums * output_factors, input_sums * input_factors


class _PowerMatrix:
    """A layer's weights to the fourth power, summed over the kernel. Rescaling it is a matrix-vector product."""

    def __init__(self, layer: LayerUpdate, is_cached: bool) -> None:
        self.layout, self._weight = layer.layout, layer.weight
        # The blocks stay separate: each fits in the CPU cache, and is too small for BLAS to start threads.
        self._cache = list(self._iter_blocks()) if is_cached else None

    def _iter_blocks(self) -> Iterator[Array]:
        """Yield blocks of rows, each of shape (groups, rows, columns). A grouped weight is small, and is one block."""
        weight, groups = self._weight, self.layout.groups
        for block in weight.iter_blocks(weight.count_rows_per_chunk() if groups == 1 else weight.rows):
            powers = compute_fourth_powers(block.astype(np.float32, copy=False)).reshape(-1, block[0, 0].size)
            summed = powers @ np.ones(powers.shape[1], np.float32) if powers.shape[1] > 1 else powers
            yield summed.reshape(groups, -1, block.shape[1])

    def accumulate_products(
        self, row_factors: Array, row_sums: Array, column_factors: Array, column_sums: Array
    ) -> None:
        """Add `matrix @ column_factors` to `row_sums`, and `row_factors @ matrix` to `column_sums`."""
        groups, start = self.layout.groups, 0
        columns = column_factors.astype(np.float32).reshape(groups, -1, 1)
        for block in self._cache or self._iter_blocks():
            stop = start + groups * block.shape[1]
            row_sums[start:stop] += (block @ columns).ravel()
            column_sums += (row_factors[start:stop].astype(np.float32).reshape(groups, 1, -1) @ block).ravel()
            start = stop
