"""Lazy constant tensors, which are computed block by block when they are read, and dtype utilities.

A tensor yields unrounded values in blocks of rows. They are rounded to its dtype once, when they are written.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from bnfold.errors import ModelError
from bnfold.storage.model import get_byte_size
from bnfold.storage.payloads import CHUNK_BYTES, LARGE_TENSOR_BYTES, Bytes, Payload

Array = NDArray[Any]
DType = np.dtype[Any]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT_DTYPES = (np.dtype(np.float32), np.dtype(np.float16), BFLOAT16, np.dtype(np.float64))
_NUMPY_DTYPES = {code: helper.tensor_dtype_to_np_dtype(code) for code in helper.get_all_tensor_dtypes()}
_ONNX_DTYPES = {dtype: code for code, dtype in _NUMPY_DTYPES.items()}
_MAX_DEFERRED_DEPTH = 16  # a deeper expression is materialized
# numpy copies a broadcast factor for every row that is shorter than its ufunc buffer, which triples a product's time.
_UFUNC_BUFFER_ELEMENTS = 512
_FLUSH_TO_ZERO_DTYPES = (np.dtype(np.float32), BFLOAT16)
_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


class LazyTensor(Payload):
    """A constant with a known `shape` and `dtype`. Its blocks may have a higher precision than `dtype`."""

    depth = 0  # the number of deferred operations that one read executes
    gain = 1.0  # an upper bound on its magnitude, relative to that of the stored tensors it derives from

    def __init__(self, shape: tuple[int, ...], dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.rows = shape[0] if shape else 1
        self._max_abs: float | None = None

    @abstractmethod
    def iter_blocks(self, rows: int) -> Iterator[Array]:
        """Yield the values in blocks of `rows` indices along axis 0."""

    def to_numpy(self) -> Array:
        return next(self.iter_blocks(self.rows)) if self.nbytes else np.empty(self.shape, self.dtype)

    def compute_max_abs(self) -> float:
        """Return the maximum absolute value, or NaN if an element is NaN. The result is cached."""
        if self._max_abs is None:
            maxima = [compute_max_abs(block) for block in self.iter_blocks(self.count_rows_per_chunk())]
            self._max_abs = maxima[0] if len(maxima) == 1 else compute_max_abs(np.array(maxima))
        return self._max_abs

    def get_max_abs_bounds(self) -> tuple[float, float]:
        """Return a lower and an upper bound on `compute_max_abs()`, which a subclass may compute more cheaply."""
        return self.compute_max_abs(), self.compute_max_abs()

    def map_elements(self, function: Callable[[Array], Array]) -> LazyTensor:
        """Return a lazy tensor that applies the elementwise `function` to each block."""
        return _MappedTensor(self, function)

    def count_rows_per_chunk(self, chunk_size: int = CHUNK_BYTES) -> int:
        """Return the number of rows that fit in `chunk_size` bytes, at least 1."""
        return max(1, chunk_size * self.rows // max(1, self.nbytes))

    def iter_chunks(self, chunk_size: int = CHUNK_BYTES) -> Iterator[Bytes]:
        return map(self._encode_block, self.iter_blocks(self.count_rows_per_chunk(chunk_size)))

    def _encode_block(self, block: Array) -> Bytes:
        try:
            with np.errstate(all="ignore", over="raise"):
                return round_to_dtype(block, self.dtype).reshape(-1).view(np.uint8).data
        except FloatingPointError:
            raise ModelError(f"a folded weight of shape {list(self.shape)} overflows {self.dtype}") from None


class PayloadTensor(LazyTensor):
    """A tensor whose data is a `payload` in a file or in the caller's memory."""

    def __init__(self, payload: Payload, shape: tuple[int, ...], dtype: DType) -> None:
        super().__init__(shape, dtype)
        self.payload = payload

    def iter_blocks(self, rows: int) -> Iterator[Array]:
        for chunk in self.payload.iter_chunks(self.nbytes // self.rows * rows):
            yield np.frombuffer(chunk, self.dtype).reshape(-1, *self.shape[1:])


class _UnchunkedTensor(LazyTensor):
    """A tensor whose `to_numpy` computes all values at once."""

    def iter_blocks(self, rows: int) -> Iterator[Array]:
        values = self.to_numpy()
        if rows >= self.rows and values.ndim:
            return iter([values])
        return (np.atleast_1d(values)[start : start + rows] for start in range(0, self.rows, rows))


class DeferredTensor(_UnchunkedTensor):
    """A tensor that calls `compute` on every read, and does not cache the result."""

    def __init__(self, compute: Callable[[], Array], shape: tuple[int, ...], dtype: DType) -> None:
        super().__init__(shape, dtype)
        self.compute = compute

    def to_numpy(self) -> Array:
        return self.compute()


class ArrayTensor(_UnchunkedTensor):
    """An array in memory, which is rounded to `dtype` when written."""

    def __init__(self, values: Array, dtype: DType | None = None) -> None:
        super().__init__(values.shape, dtype or values.dtype)
        self._values = values

    def to_numpy(self) -> Array:
        return self._values


class ScaledTensor(LazyTensor):
    """`source * factor`. Scaling a ScaledTensor combines the factors, so the weight is still rounded only once."""

    source: LazyTensor
    factors: dict[tuple[int, ...], Array]  # by shape

    def __init__(self, source: LazyTensor, factor: Array, dtype: DType | None = None) -> None:
        super().__init__(source.shape, dtype or source.dtype)
        self.source, self.factors = source, {factor.shape: factor}
        if type(source) is ScaledTensor:
            self.source, self.factors = source.source, source.factors | self.factors
            if factor.shape in source.factors:
                self.factors[factor.shape] = source.factors[factor.shape] * factor
        self.depth = source.depth
        self._max_factor = math.prod(map(compute_max_abs, self.factors.values()))
        self.gain = self.source.gain * self._max_factor

    def get_max_abs_bounds(self) -> tuple[float, float]:
        lower, upper = self.source.get_max_abs_bounds()
        return lower * math.prod(map(_compute_min_abs, self.factors.values())), upper * self._max_factor

    def iter_blocks(self, rows: int) -> Iterator[Array]:
        # A factor for each column is repeated over the kernel, or numpy's inner loop would be only one kernel long.
        row_shape = (1, *self.shape[1:])
        factors = [np.full(row_shape, each) if len(each) == 1 < each.size else each for each in self.factors.values()]
        for start, block in zip(range(0, self.rows, rows), self.source.iter_blocks(rows), strict=True):
            product = block.astype(np.float64)
            with np.errstate(invalid="ignore", under="ignore"):
                np.setbufsize(_UFUNC_BUFFER_ELEMENTS)  # until the end of the errstate block
                for factor in factors:
                    product *= factor[start : start + rows] if len(factor) > 1 else factor
            yield product


class _MappedTensor(LazyTensor):
    def __init__(self, source: LazyTensor, function: Callable[[Array], Array]) -> None:
        super().__init__(source.shape, source.dtype)
        self.source, self.function = source, function

    def iter_blocks(self, rows: int) -> Iterator[Array]:
        return map(self.function, self.source.iter_blocks(rows))


def compute_max_abs(values: Array) -> float:
    """Return the maximum absolute value, or NaN if an element is NaN."""
    magnitudes = np.abs(values, dtype=np.float32) if values.itemsize == 2 else np.abs(values)  # 16-bit max is slow
    return float(np.maximum.reduce(magnitudes, None, initial=0))


def _compute_min_abs(values: Array) -> float:
    return float(np.minimum.reduce(np.abs(values), None))


def to_numpy_dtype(data_type: int) -> DType | None:
    """Return None if `data_type` is not a defined TensorProto.DataType."""
    return _NUMPY_DTYPES.get(data_type)


def to_onnx_dtype(dtype: DType) -> int:
    return _ONNX_DTYPES[dtype]


@functools.cache
def is_packed(data_type: int) -> bool:
    """Return whether ONNX stores an element of `data_type` in fewer than 8 bits. numpy uses a full byte."""
    return get_byte_size(TensorProto(data_type=data_type, dims=[8])) in range(8)


def defer_computation(
    function: Callable[..., Array], operands: Sequence[LazyTensor], shape: tuple[int, ...], dtype: DType
) -> LazyTensor:
    """Return `function(*operands)`. A large result is recomputed on every read, so that weights stay on disk."""

    def compute() -> Array:
        return np.asarray(function(*[tensor.to_numpy() for tensor in operands]))

    depth = 1 + sum(tensor.depth for tensor in operands)
    if math.prod(shape) * dtype.itemsize <= LARGE_TENSOR_BYTES or depth > _MAX_DEFERRED_DEPTH:
        return ArrayTensor(compute(), dtype)
    result = DeferredTensor(np.errstate(all="ignore")(compute), shape, dtype)
    result.depth, result.gain = depth, sum(tensor.gain for tensor in operands)
    return result


@functools.cache
def get_float_range(dtype: DType) -> tuple[float, float]:
    """Return the smallest normal and the largest finite value of `dtype`."""
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return float(info.smallest_normal), float(info.max)


def get_mantissa_bits(dtype: DType) -> int:
    return int(ml_dtypes.finfo(dtype).nmant)  # type: ignore[no-untyped-call]


def round_to_dtype(values: Array, dtype: DType) -> Array:
    """Return a contiguous copy in `dtype`. Flush float32 subnormals, which slow CPUs severalfold, to zero."""
    if dtype == BFLOAT16:  # astype would round twice, via float32
        mantissa, exponent = np.frexp(values.astype(np.float64))
        values = np.ldexp(np.rint(mantissa * 256), exponent - 8)
    if dtype.kind in "iu" and values.dtype.kind == "f":
        values = np.rint(values)
    result = values.astype(dtype, order="C")
    if dtype in _FLUSH_TO_ZERO_DTYPES:
        result[np.abs(result) < _SMALLEST_NORMAL] = 0
    return result
