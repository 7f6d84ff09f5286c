"""Every threshold that decides whether a comparison passes."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from bnfold.ir.tensors import BFLOAT16, DType, get_mantissa_bits

FLOAT16 = np.dtype(np.float16)

MIN_VALUES_PER_CHANNEL = 8  # the maximum of fewer values says little about a channel's range
MAX_SAMPLED_NODES = 12  # nonlinear nodes on one side of a sampled region; a decomposed attention has fewer
MIN_RELATIVE_GAIN = 2.0**-50  # of the constant term, which (x + c) - x loses at a high amplitude
MAX_RELATIVE_ATOL = 2e-2
MAX_ROUNDING_DRAWS = 8
MIN_ROUNDING_DRAWS, MAX_ERROR_GROWTH_FACTOR = 3, 8  # later draws do not raise an estimate by more than this factor
OUTPUT_ROUNDING_MARGIN = 4  # one draw of rounding errors may move an output this much less than another
MAX_DEPLOYED_STEPS = 4  # the most quantization steps that the original's own integer kernels can add
UNDERFLOW_TERM_COUNT = 128  # the number of weights in one sum that may each lose `Precision.underflow`
UNDERFLOW_STEP_COUNT = 4  # the same without a sum


class Precision(NamedTuple):
    """The tolerances for one dtype. The first three are fractions of a range, so the coarser precision is greater."""

    site: float
    output: float
    max_allowance: float  # relative to the range of the whole tensor
    underflow: float = 2.0**-126  # the absolute error of a stored value; float32 subnormals are written as 0
    mask_value: float = -1e30  # before a Softmax, a logit at or below this is equivalent to -inf
    max_column_gain: float = 2.0**20  # the most that a probe amplifies an input channel with small weights
    constant_floor: float = 1 / 16  # for a layer's constant term, relative to the tolerance of its unit response


class UserTolerances(NamedTuple):
    rtol: float
    atol: float

    def __str__(self) -> str:
        return f"rtol={self.rtol:g}, atol={self.atol:g}"


EXACT = Precision(0, 0, 0, 0)
SINGLE = Precision(1e-5, 1e-4, 1e-2)
ACCELERATED = Precision(1e-4, 1e-3, 1e-2)  # Winograd and FFT convolutions round more than direct ones
_PRECISIONS: dict[DType | None, Precision] = {
    np.dtype(np.float64): Precision(1e-10, 1e-9, 1e-6),
    np.dtype(np.float32): SINGLE,
    FLOAT16: Precision(4e-3, 1e-2, 5e-2, 2.0**-25, -1e4, 2.0**8, 1 / 2),
    BFLOAT16: Precision(3e-2, 6e-2, 2e-1, constant_floor=1 / 2),
}


def get_precision(dtypes: Iterable[DType | None], is_cpu: bool) -> Precision:
    """Return the precision of the coarsest floating-point dtype, or EXACT if there is none."""
    precision = max((_PRECISIONS.get(dtype, EXACT) for dtype in dtypes), default=EXACT)
    return ACCELERATED if precision == SINGLE and not is_cpu else precision


def tighten(precision: Precision) -> Precision:
    """Return the precision for a threshold or an offset: about 10 ulp in float32, and 1 in a 16-bit dtype."""
    return precision._replace(site=precision.site / (4 if precision.output >= 1e-2 else 8))


def get_relative_tolerance(user: UserTolerances | None) -> float:
    """An internal tensor has no natural unit, so `atol` counts as it does for a value of 1."""
    return user.rtol + min(user.atol, MAX_RELATIVE_ATOL) if user else 0


def is_dtype_accepted(dtype: DType, user: UserTolerances | None) -> bool:
    """Whether the user's tolerances are at least the spacing of `dtype`, which lets the candidate narrow to it."""
    return get_relative_tolerance(user) >= 2.0 ** -get_mantissa_bits(dtype)
