"""The map y = scale * x + shift, in float64.

Both arrays have the same shape, which broadcasts against the tensor by numpy's rules. Axes are therefore negative
indices: the channels of an NCHW tensor are axis -3.
"""

from collections.abc import Callable

import numpy as np

from bnfold.ir.tensors import Array

_CANCELLATION_TOLERANCE = 1e-14  # the float64 residue of s * (1/s) - 1 and of t - t after a few operations


class AffineMap:
    """An immutable scale and shift. It is falsy if it is the identity. `axes` lists the axes along which it varies."""

    __slots__ = ("axes", "has_scale", "has_shift", "scale", "shift")

    def __init__(self, scale: Array | float = 1.0, shift: Array | float = 0.0) -> None:
        self.has_scale = _has_other_values(scale, 1)
        self.has_shift = _has_other_values(shift, 0)
        scale, shift = np.asarray(scale, np.float64), np.asarray(shift, np.float64)
        if scale.shape != shift.shape:
            shape = np.broadcast(scale, shift).shape
            scale, shift = _expand(scale, shape), _expand(shift, shape)
        self.scale: Array = scale
        self.shift: Array = shift
        self.axes = [axis for axis, size in enumerate(scale.shape, -scale.ndim) if size > 1]

    def __bool__(self) -> bool:
        return self.has_scale or self.has_shift

    def get_size(self, axis: int) -> int:
        return int(self.scale.shape[axis])

    def compose(self, other: AffineMap) -> AffineMap:
        """Return other(self(x)). Terms that cancel become exactly the identity, so no layer has to absorb them."""
        if not self:
            return other
        if not other:
            return self
        scale, shift = other.scale * self.scale, other.scale * self.shift + other.shift
        return AffineMap(
            np.where(np.abs(scale - 1) < _CANCELLATION_TOLERANCE, 1, scale),
            np.where(np.abs(shift) < _CANCELLATION_TOLERANCE * np.abs(other.shift), 0, shift),
        )

    def invert(self) -> AffineMap:
        return AffineMap(1 / self.scale, -self.shift / self.scale)

    def map_arrays(self, function: Callable[[Array], Array], rank: int = 0) -> AffineMap:
        """Apply `function` to both arrays, after prepending axes of size 1 up to `rank`."""
        shape = (1,) * (rank - self.scale.ndim) + self.scale.shape
        return AffineMap(function(self.scale.reshape(shape)), function(self.shift.reshape(shape)))

    def compact(self) -> AffineMap:
        """Return the same map with the fewest elements and axes."""
        scale, shift = self.scale, self.shift
        for axis in self.axes:
            first_scale, first_shift = scale.take([0], axis), shift.take([0], axis)
            if not (np.count_nonzero(scale != first_scale) or np.count_nonzero(shift != first_shift)):
                scale, shift = first_scale, first_shift
        while scale.shape[:1] == (1,):
            scale, shift = scale[0], shift[0]
        return self if scale is self.scale else AffineMap(scale, shift)

    def to_vectors(self, axis: int, size: int) -> AffineMap | None:
        """Return the map as vectors of `size` elements, or None if it varies along an axis other than `axis`."""
        if not self.axes:
            return AffineMap(np.full(size, self.scale.item()), np.full(size, self.shift.item()))
        if self.axes == [axis] and self.scale.size == size:
            return AffineMap(self.scale.ravel(), self.shift.ravel())
        return None

    def has_same_scale(self, other: AffineMap) -> bool:
        return bool((np.abs(self.scale - other.scale) <= _CANCELLATION_TOLERANCE * np.abs(self.scale)).all())


def _has_other_values(values: Array | float, neutral: float) -> bool:
    """The first element nearly always decides, which avoids a pass over the others."""
    if not isinstance(values, np.ndarray):
        return bool(values != neutral)
    return bool(values.size and (values.item(0) != neutral or np.count_nonzero(values != neutral)))


def _expand(values: Array, shape: tuple[int, ...]) -> Array:
    return values if values.shape == shape else np.full(shape, values)


IDENTITY = AffineMap()
