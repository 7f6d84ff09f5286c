"""The numerical limits of every rewrite.

A rewrite is exact in real arithmetic, and can still fail in floating point in three ways:

    weights       a new constant overflows its type, or loses digits as a subnormal
    cancellation  a large offset is propagated, and its rounding error exceeds the signal
    activations   an intermediate float16 tensor exceeds 65504

The limits on a bias that a runtime rounds to int32 are here too.
"""

import math
from typing import NamedTuple

import numpy as np

from bnfold.ir.graph import Node, Value
from bnfold.ir.tensors import Array, DType, LazyTensor, ScaledTensor, compute_max_abs, get_float_range
from bnfold.rewrite.propagation.affine import AffineMap
from bnfold.rewrite.rejection import Hint, ReasonCode, RewriteRejection, make_quantization_rejection


class PrecisionLimits(NamedTuple):
    """The loss of accuracy that a type tolerates."""

    max_gain: float  # a scale that is divided out again, or its reciprocal
    max_offset: float  # a shift that is subtracted again, in standard deviations
    max_cancellation: float  # a term that must cancel, in multiples of the result's range


FLOAT32_LIMITS = PrecisionLimits(max_gain=256, max_offset=32, max_cancellation=256)
HALF_LIMITS = PrecisionLimits(max_gain=16, max_offset=2, max_cancellation=8)

RANGE_DEVIATIONS = 4  # a channel's range is |mean| plus this many standard deviations

# For a float16 tensor that the statistics do not describe, such as the input of an average.
MAX_UNOBSERVED_GAIN = 16
MAX_OBSERVED_RANGE = 64  # of the tensor that they do describe, which leaves a margin of 1024x
MAX_NEGLIGIBLE_SHIFT = 16  # half an ulp at the top of float16's range, so adding it cannot overflow

MIN_HALF_WEIGHT = 2.0**-10  # for a layer's largest weight: 2^14 times the spacing of subnormals
MIN_HALF_INPUT_WEIGHT = 2.0**-15  # for the largest weight of an input channel: 512 times that spacing
MIN_HALF_FACTOR = 2.0**-14  # float16's smallest normal number
# A larger float32 or float64 weight is not read unless its gain is extreme. Below that gain, only a weight
# above 7e28 can overflow, and the writer detects it.
MAX_SCANNED_WEIGHT_BYTES = 1 << 16
MAX_UNSCANNED_GAIN = 2.0**32

MAX_BIAS_STEPS = 2**30  # the other half of an int32 accumulator is reserved for the products
MIN_BIAS_STEPS = 2**11  # from here on, half a step is negligible relative to the bias
MIN_FILTER_NORM = 32  # of a filter's integers; half a step is then 5% of the input's quantization noise


class Statistics(NamedTuple):
    """The distribution of x and y = scale * x + shift, in the worst channel."""

    cancellation: float = 0  # |mean of scale * x|, in multiples of the range of y
    offset: float = 0  # |mean of y|, in standard deviations of y
    max_range: float = math.inf  # the range of y; infinite unless it was measured
    median_range: float = RANGE_DEVIATIONS  # the range of y in the median channel


def measure_statistics(affine: AffineMap, mean: Array, deviation: Array) -> Statistics:
    """Return the statistics of `affine` for an input with this mean and standard deviation."""
    scaled_mean = affine.scale * mean
    output_mean, output_deviation = np.abs(scaled_mean + affine.shift), np.abs(affine.scale * deviation)
    ranges = output_mean + RANGE_DEVIATIONS * output_deviation
    median = float(np.sort(ranges, None)[ranges.size // 2])
    # A low-amplitude channel contributes as little error as signal, so it is measured against the median.
    cancellation = _compute_max(scaled_mean / np.maximum(ranges, median))
    return Statistics(cancellation, _compute_max(output_mean / output_deviation), _compute_max(ranges), median)


def estimate_statistics(affine: AffineMap) -> Statistics:
    """Without measurements, assume the worse case for each field: that y is standard normal, or that x is."""
    return Statistics(_compute_max(affine.shift) / RANGE_DEVIATIONS, _compute_max(affine.shift / affine.scale))


def is_half(dtype: DType | None) -> bool:
    """Whether `dtype` is float16 or bfloat16."""
    return dtype is not None and dtype.itemsize == 2


def get_limits(dtype: DType | None) -> PrecisionLimits:
    return HALF_LIMITS if is_half(dtype) else FLOAT32_LIMITS


def invert(affine: AffineMap, statistics: Statistics, value: Value, dtype: DType | None) -> AffineMap:
    """Return the inverse of `affine`, if applying both to `value` loses no accuracy."""
    limits, gains = get_limits(dtype), np.abs(affine.scale)
    if not 1 / limits.max_gain <= gains.min() <= gains.max() <= limits.max_gain:
        gain = gains.max() if gains.max() > limits.max_gain else gains.min()
        subject, limit = f"the scale to invert on {value} is {gain:.3g}", f"1/{limits.max_gain} to {limits.max_gain}"
        raise _make_limit_rejection("ill-conditioned", subject, limit, dtype)
    inverse = affine.invert()
    # The statistics may be stale, or describe another tensor, so the shift itself is bounded too.
    offset = max(statistics.offset, _compute_max(inverse.shift) / RANGE_DEVIATIONS) if affine.has_shift else 0
    if offset > limits.max_offset:
        subject = f"the inverse shift on {value} is {offset:.3g} standard deviations"
        raise _make_limit_rejection("ill-conditioned", subject, limits.max_offset, dtype)
    return inverse


def invert_at_fan_out(affine: AffineMap, statistics: Statistics, value: Value, dtype: DType | None) -> AffineMap:
    """`invert`, for the other consumers of `value`. In 16 bits even a small shift erases a low-amplitude tensor."""
    if affine.has_shift and is_half(dtype) and statistics.max_range == math.inf:
        message = f"no statistics bound the error of shifting {value} in {dtype}"
        raise RewriteRejection("ill-conditioned", message, Hint.FOLD_BEFORE_CONVERTING)
    return invert(affine, statistics, value, dtype)


def require_cancellable(statistics: Statistics, value: Value, dtype: DType | None) -> None:
    """The original subtracts the mean of `value` exactly. After the rewrite, rounded weights must cancel it."""
    limit = get_limits(dtype).max_cancellation
    if statistics.cancellation > limit:
        subject = f"rounded weights must cancel a mean of {value} that is {statistics.cancellation:.3g}x the range"
        raise _make_limit_rejection("ill-conditioned", subject, limit, dtype)


def require_moderate_bias(bias: Array, groups: int, statistics: Statistics, dtype: DType, node: Node) -> None:
    """A bias far beyond the output's range exists to cancel the products, as it does for a constant input.

    The filters of a group read the same input, so the median filter of each group is tested.
    """
    if is_half(dtype) and bias.size % groups == 0:
        by_group = np.sort(np.abs(bias).reshape(groups, -1))
        size, limit = by_group[:, by_group.shape[1] // 2].max(), HALF_LIMITS.max_cancellation * statistics.median_range
        if size > limit:
            subject = f"rounded weights of {node} must cancel a bias of {size:.3g}"
            raise _make_limit_rejection("ill-conditioned", subject, f"{limit:.3g} at this output range", dtype)


def require_float16_range(growth: AffineMap, statistics: Statistics, value: Value, dtype: DType | None) -> None:
    """`value` becomes growth(value), and no tensor of the original bounds the new values."""
    if dtype != np.float16:
        return
    gain, shift = _compute_max(growth.scale), _compute_max(growth.shift)
    if gain <= 1 and shift <= MAX_NEGLIGIBLE_SHIFT:
        return
    if gain > MAX_UNOBSERVED_GAIN:
        raise _make_limit_rejection("overflow", f"{value} would grow {gain:.3g}x", MAX_UNOBSERVED_GAIN, dtype)
    if (bound := max(statistics.max_range, shift)) > MAX_OBSERVED_RANGE:
        subject = f"{value} would grow, and the statistics bound the range only by {bound:.3g}"
        raise _make_limit_rejection("overflow", subject, MAX_OBSERVED_RANGE, dtype)


def require_representable(values: Array, dtype: DType, node: Node) -> None:
    _require_in_range(compute_max_abs(values), 0, dtype, node)


def require_factors(values: Array, dtype: DType, node: Node) -> None:
    """Unlike a term of a sum, each factor must keep all its digits."""
    require_representable(values, dtype, node)
    _require_in_range(_compute_min_nonzero(values), MIN_HALF_FACTOR, dtype, node)


def require_tensor(tensor: LazyTensor, node: Node, half_minimum: float = 0) -> None:
    """Test the largest element of `tensor`. It is computed only if its bounds are inconclusive."""
    low, high = tensor.get_max_abs_bounds()
    may_underflow = low < half_minimum and tensor.dtype == np.float16
    if may_underflow or not high <= get_float_range(tensor.dtype)[1]:
        _require_in_range(tensor.compute_max_abs(), half_minimum, tensor.dtype, node)


def require_weight(weight: LazyTensor, node: Node) -> None:
    """Dead channels may underflow, provided that the subnormal spacing is negligible relative to the others."""
    if is_half(weight.dtype) or weight.nbytes <= MAX_SCANNED_WEIGHT_BYTES or not weight.gain < MAX_UNSCANNED_GAIN:
        require_tensor(weight, node, MIN_HALF_WEIGHT)


def require_input_factor(weight: LazyTensor, factor: Array, node: Node) -> None:
    """A small factor on an input channel multiplies large activations, which amplify the error of subnormals."""
    if weight.dtype == np.float16:
        require_tensor(ScaledTensor(weight, np.full(1, _compute_min_nonzero(factor))), node, MIN_HALF_INPUT_WEIGHT)


def is_coarse_bias(steps: Array, filter_norms: Array) -> Array:
    """For each channel, whether rounding a bias of `steps` to an integer adds a significant error to the output."""
    return np.asarray((steps != 0) & (np.abs(steps) < MIN_BIAS_STEPS) & (filter_norms < MIN_FILTER_NORM))


def require_integer_bias(steps: Array, filter_norms: Array, node: Node) -> None:
    """Runtimes add a quantized layer's bias to an int32 accumulator, in steps of x_scale * w_scale."""
    if not (largest := np.abs(steps).max()) <= MAX_BIAS_STEPS:
        message = f"the int32 bias of {node} would be {largest:.3g}; the limit is {MAX_BIAS_STEPS:.3g}"
        raise RewriteRejection("overflow", message, Hint.FOLD_BEFORE_QUANTIZING)
    if (is_coarse := is_coarse_bias(steps, filter_norms)).any():
        raise make_quantization_rejection(
            f"the bias of {node} would be {np.abs(steps[is_coarse]).min():.3g} quantization steps; "
            f"the minimum is {MIN_BIAS_STEPS} for a filter whose norm is below {MIN_FILTER_NORM}"
        )


def _require_in_range(size: float, half_minimum: float, dtype: DType, node: Node) -> None:
    """`size` must be finite in `dtype`. In float16 it must also be zero or at least `half_minimum`."""
    if not size <= (maximum := get_float_range(dtype)[1]):
        raise _make_limit_rejection("overflow", f"a weight of {node} would be {size:.3g}", f"{maximum:.5g}", dtype)
    if 0 < size < half_minimum and dtype == np.float16:
        subject = f"the weights of {node} would shrink to {size:.3g}"
        raise _make_limit_rejection("underflow", subject, f"{half_minimum:.3g}", dtype)


def _make_limit_rejection(code: ReasonCode, subject: str, limit: float | str, dtype: DType | None) -> RewriteRejection:
    hint = Hint.FOLD_BEFORE_CONVERTING if is_half(dtype) else None
    return RewriteRejection(code, f"{subject} (the limit for {dtype or 'float32'} is {limit})", hint)


def _compute_max(values: Array) -> float:
    """Return the largest absolute value. NaN, which is 0 / 0 in a channel of zeros, is ignored."""
    return float(np.fmax.reduce(np.abs(values), None, initial=0))


def _compute_min_nonzero(values: Array) -> float:
    return float(np.abs(values[values != 0]).min(initial=1))
