"""The spread of a layer's channels: the size of its largest filter divided by that of its median filter.

A filter's size is its 4-norm. That is close to its largest weight, which sets the quantization step of the weights,
and is smooth like the 2-norm, which sets the step of the activations.
"""

import numpy as np

from bnfold.ir.tensors import Array

NORM_ORDER = 4


def compute_fourth_powers(values: Array) -> Array:
    squares: Array = np.square(values)
    return np.square(squares, out=squares)


def compute_channel_spread(power_sums: Array) -> float:
    """`power_sums` has the sum of each filter's fourth powers. Filters that are zero or not finite are ignored."""
    live_sums = np.sort(power_sums[np.isfinite(power_sums) & (power_sums > 0)])
    return float((live_sums[-1] / live_sums[len(live_sums) // 2]) ** (1 / NORM_ORDER)) if len(live_sums) else 1.0
