"""Static and symbolic dimensions, shapes, and tensor types."""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from bnfold.ir.tensors import DType

_unknown_ids = itertools.count()


class SymbolicDim:
    """A dimension that is known only at run time: an integer `factor` times a product of `unknowns`.

    Products and exact quotients are tracked, which suffices for Reshape: (n * 196) // n == 196. Any other arithmetic
    returns a new unknown. Two instances compare equal only if their values are provably equal.
    """

    def __init__(self, factor: int = 1, unknowns: tuple[int, ...] = ()) -> None:
        self.factor = factor
        self.unknowns = unknowns or (next(_unknown_ids),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SymbolicDim) and (self.factor, self.unknowns) == (other.factor, other.unknowns)

    def __hash__(self) -> int:
        return hash((self.factor, self.unknowns))

    def __repr__(self) -> str:
        return "*".join([str(self.factor), *(f"size{unknown}" for unknown in self.unknowns)])

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, SymbolicDim):
            return SymbolicDim(self.factor * other.factor, tuple(sorted(self.unknowns + other.unknowns)))
        return SymbolicDim(self.factor * other, self.unknowns) if other > 0 else SymbolicDim()

    def __floordiv__(self, other: Dim) -> Dim:
        factor, unknowns = (other.factor, other.unknowns) if isinstance(other, SymbolicDim) else (other, ())
        exponents = Counter(self.unknowns)
        exponents.subtract(unknowns)
        if factor <= 0 or self.factor % factor or min(exponents.values()) < 0:
            return SymbolicDim()
        if any(exponents.values()):
            return SymbolicDim(self.factor // factor, tuple(exponents.elements()))
        return self.factor // factor

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else SymbolicDim()

    def __rfloordiv__(self, other: int) -> Dim:
        return SymbolicDim()

    __rmul__ = __mul__
    __radd__ = __sub__ = __add__
    __rsub__ = __rfloordiv__


Dim = int | SymbolicDim
Shape = tuple[Dim, ...]


class TensorType(NamedTuple):
    """The dtype and shape of a tensor. None means an unknown dtype or an unknown rank."""

    dtype: DType | None = None
    shape: Shape | None = None


UNKNOWN_TYPE = TensorType()


def make_unknown_shape(rank: int) -> Shape:
    return tuple(SymbolicDim() for _ in range(rank))


def as_static_shape(dims: Sequence[Dim] | None) -> tuple[int, ...] | None:
    """Return `dims` as a tuple of integers, or None if one is symbolic."""
    if dims is None:
        return None
    static_dims = tuple(dim for dim in dims if isinstance(dim, int))
    return static_dims if len(static_dims) == len(dims) else None


def multiply_dims(dims: Sequence[Dim]) -> Dim:
    return functools.reduce(operator.mul, dims, 1)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the broadcast of `shapes`, assuming that they are compatible."""
    if len(set(shapes) - {()}) <= 1:
        return max(shapes, key=len, default=())
    dims_by_axis = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(_broadcast_dims(set(dims) - {1}) for dims in dims_by_axis)[::-1]


def _broadcast_dims(dims: set[Dim]) -> Dim:
    static_dims = [dim for dim in dims if isinstance(dim, int)]
    if static_dims:
        return max(static_dims)
    if len(dims) > 1:
        return SymbolicDim()  # any of them may be 1 at run time
    return dims.pop() if dims else 1
