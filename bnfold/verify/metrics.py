"""Distances and ranges of the values that onnxruntime returns."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bnfold.check_results import Comparison, MismatchKind
from bnfold.ir.tensors import Array, DType

_MIN_CONTIGUOUS_RUN = 64  # numpy is slow to reduce many shorter runs, and quick to reduce across them


def to_array(value: Any) -> Array:
    """Return a tensor, sequence or map as one array. Floats have at least 32 bits, and other dtypes are kept."""
    if isinstance(value, list | dict):
        return _stack_ragged([to_array(item) for item in (value.values() if isinstance(value, dict) else value)])
    array = np.asarray(value, np.float32 if isinstance(value, float) else None)  # a map's floats were float32
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _stack_ragged(parts: list[Array]) -> Array:
    """Stack floats of one rank along a new axis 0, padded with NaN. Flatten any other arrays into one vector."""
    if len({part.ndim for part in parts}) != 1 or parts[0].dtype.kind != "f":
        return np.concatenate(list(map(np.ravel, parts)) or [np.zeros(0, np.float32)])
    stacked = np.full((len(parts), *np.max([part.shape for part in parts], 0).astype(int)), np.nan, parts[0].dtype)
    for index, part in enumerate(parts):
        stacked[(slice(index, index + 1), *[slice(size) for size in part.shape])] = part
    return stacked


def get_dtype(value: Any) -> DType | None:
    """Return the dtype of a tensor, or of the first element of a sequence or map."""
    if isinstance(value, list | dict):
        return get_dtype(next(iter(value.values() if isinstance(value, dict) else value), None))
    return None if value is None else np.asarray(value, np.float32 if isinstance(value, float) else None).dtype


def is_float(value: Any) -> bool:
    dtype = value.dtype if isinstance(value, np.ndarray) else get_dtype(value)
    return dtype is not None and dtype.kind == "f"


def get_structure(value: Any) -> Any:
    """Return the shape of a tensor, the shapes in a sequence, or the keys of a map."""
    if isinstance(value, list):
        return tuple(map(get_structure, value))
    return tuple(value) if isinstance(value, dict) else np.shape(value)


def create_mismatch(tensor: str, kind: MismatchKind, remark: str) -> Comparison:
    """Return the failed comparison for a difference that has no distance."""
    return Comparison(tensor, None, math.inf, 0, math.inf, False, remark, mismatch=kind)


def find_type_mismatch(tensor: str, expected: Any, actual: Any) -> Comparison | None:
    """Compare shapes and dtypes. Two floating-point dtypes are left to the numeric comparison."""
    if get_structure(expected) != get_structure(actual):
        return create_mismatch(tensor, "shape", f"has shape {get_structure(actual)}, not {get_structure(expected)}")
    first, second = get_dtype(expected), get_dtype(actual)
    if first != second and not (is_float(expected) and is_float(actual)):
        return create_mismatch(tensor, "dtype", f"has dtype {second}, not {first}")
    return None


def compute_distance(expected: Array, actual: Array) -> Array:
    """Return |expected - actual|. A non-finite value is at distance 0 from itself, and infinitely far from others."""
    if expected.dtype.kind != "f":  # compared in their own dtype, since float64 cannot hold every int64
        is_numeric = expected.dtype.kind in "iu"
        distance = np.maximum(np.abs(expected.astype(np.float64) - actual), 1) if is_numeric else 1.0
        return np.where(expected == actual, 0.0, distance)
    difference = np.asarray(np.abs(expected - actual))
    if math.isfinite(difference.max(initial=0)):
        return difference
    is_equal = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
    return np.where(is_equal, 0, np.nan_to_num(difference, nan=np.inf, posinf=np.inf))


def compute_magnitude(array: Array) -> Array:
    """Return |array|, with 0 where that is not finite. It is 1 for booleans and strings."""
    if array.dtype.kind != "f":
        return np.abs(array.astype(np.float64)) if array.dtype.kind in "iu" else np.ones(array.shape)
    magnitude = np.asarray(np.abs(array))
    return magnitude if math.isfinite(magnitude.max(initial=0)) else np.where(np.isfinite(magnitude), magnitude, 0)


def compute_slice_max(array: Array, axis: int) -> Array:
    """Return the maximum of each slice along `axis`, in a shape that broadcasts against `array`."""
    shape = [1] * array.ndim
    shape[axis] = array.shape[axis]
    slices: Array = array.reshape(math.prod(array.shape[:axis]), shape[axis], -1)
    slices = slices[0] if len(slices) == 1 else slices.max(0)
    is_short = slices.shape[1] < _MIN_CONTIGUOUS_RUN
    return np.asarray(slices.T.copy().max(0) if is_short else slices.max(1)).reshape(shape)


def compute_envelope(array: Array, axes: Sequence[int]) -> Array:
    """Return for each element the least maximum of its slices along `axes`, so that no channel hides a smaller one."""
    if not axes:
        return np.asarray(array.max(keepdims=True))
    return functools.reduce(np.minimum, [compute_slice_max(array, axis) for axis in axes])


def select_worse(previous: Comparison | None, current: Comparison) -> Comparison:
    """Return the comparison that fails, or else the one that uses more of its tolerance."""

    def get_severity(comparison: Comparison) -> tuple[bool, bool, float]:
        return not comparison.ok, comparison.tolerance == math.inf, comparison.error / max(comparison.tolerance, 1e-300)

    return max(previous or current, current, key=get_severity)
