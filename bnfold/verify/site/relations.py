"""How the two tensors of a cut point correspond when they are not equal.

Folding and balancing multiply a channel by k where it is produced, and divide it by k where it is consumed. The check
estimates k at the site and feeds the next region the scaled values. That region passes only if it undoes k, so a wrong
estimate can fail a correct model but cannot pass a wrong one.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from bnfold.check_results import Comparison
from bnfold.ir.tensors import Array, DType
from bnfold.verify.partition.axis_maps import AxisMap

_MAX_PERMUTED_RANK, _PERMUTATION_SAMPLE_SIZE = 6, 64


class Relation(NamedTuple):
    """For a free variable z, original = center + amplitude * z and candidate = scale * original + shift + is_free * z.

    The arrays have the tensor's rank and broadcast against it. `amplitude` is 1, except in a channel that is constant
    or close to underflow. A constant channel `is_free` in the candidate if a scale of zero has moved downstream.
    """

    scale: Array
    shift: Array
    center: Array
    amplitude: Array
    is_free: Array
    uncertainty: Array  # the rounding error that the estimate of `shift` may contain, in the original's units

    @classmethod
    def create(cls, scale: Array, shift: Array | float = 0, is_free: Array | bool = False) -> Relation:
        zeros = np.zeros(scale.shape)
        return cls(scale, zeros + shift, zeros, zeros + 1, zeros.astype(bool) | is_free, zeros)

    @property
    def is_identity(self) -> bool:
        return bool((self.scale == 1).all() and not self.shift.any() and not self.is_free.any())

    def apply(self, original: Array) -> Array:
        return np.asarray(self.scale * original + self.shift)

    def map_axes(self, axis_map: AxisMap) -> Relation:
        """Return the relation on the output of a node with this `axis_map`."""
        shape = [1 if axis is None else self.scale.shape[axis] for axis in axis_map]
        return Relation(*(array.reshape(shape) for array in self))


class Permutation(NamedTuple):
    """candidate = original.transpose(order).reshape(candidate_shape)"""

    order: tuple[int, ...]
    original_shape: tuple[int, ...]
    candidate_shape: tuple[int, ...]

    def apply(self, original: Array) -> Array:
        return np.ascontiguousarray(original.transpose(self.order)).reshape(self.candidate_shape)

    def invert(self, candidate: Array) -> Array:
        transposed = candidate.reshape([self.original_shape[axis] for axis in self.order])
        return transposed.transpose(np.argsort(self.order).tolist())


class Correspondence(NamedTuple):
    """What has been established about a cut point."""

    relation: Relation | None = None
    permutation: Permutation | None = None
    dtype: DType | None = None  # the candidate's, if it is not the original's
    unscaled: Comparison | None = None  # the failure that its site would be without `relation`
    is_assumed: bool = False  # its site was inconclusive
    is_bounded: bool = False  # its values are rows of a table, and `relation` holds only within their range

    @property
    def is_equality(self) -> bool:
        """Whether both tensors are equal and unconstrained, so that identical nodes need no run on them."""
        return self.relation is None and self.permutation is None and self.dtype is None

    def create_inputs(self, variable: Any) -> tuple[Any, Any]:
        """Return the original's and the candidate's tensor for a value of the free `variable`."""
        if self.is_equality:
            return variable, variable
        if isinstance(variable, list):
            pairs = list(map(self.create_inputs, variable))
            return [original for original, _ in pairs], [candidate for _, candidate in pairs]
        original = candidate = variable
        if variable.dtype.kind == "f":
            if relation := self.relation:
                original = np.asarray(relation.center + relation.amplitude * variable, variable.dtype)
                candidate = np.where(relation.is_free, variable, relation.apply(original))
            candidate = np.asarray(candidate, self.dtype or variable.dtype)
        return original, self.permutation.apply(candidate) if self.permutation else candidate


EQUAL = Correspondence()


def list_relation_axes(correspondences: Iterable[Correspondence]) -> list[int]:
    """Return the axes, as negative indices, along which any of the relations varies."""
    shapes = [entry.relation.scale.shape for entry in correspondences if entry.relation]
    return [axis for shape in shapes for axis in range(-len(shape), 0) if shape[axis] > 1]


def find_permutation(original: Any, candidate: Any) -> Permutation | None:
    """Return the permutation that brings two numeric tensors of equal size closest together."""
    if not (isinstance(original, np.ndarray) and isinstance(candidate, np.ndarray) and original.dtype.kind in "fiu"):
        return None
    if original.size != candidate.size or not original.size or original.ndim > _MAX_PERMUTED_RANK:
        return None
    indices = np.random.default_rng(0).integers(original.size, size=_PERMUTATION_SAMPLE_SIZE)
    target = candidate.flat[indices].astype(np.float64)

    def compute_distance(order: tuple[int, ...]) -> float:
        return float(np.nansum(np.abs(original.transpose(order).flat[indices] - target)))

    order = min(itertools.permutations(range(original.ndim)), key=compute_distance)
    return Permutation(order, original.shape, candidate.shape)
