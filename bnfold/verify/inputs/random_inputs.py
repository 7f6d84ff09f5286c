"""Random arrays for a model's inputs, within the domain that the consuming nodes imply."""

import math
from collections.abc import Container, Sequence

import numpy as np
from onnx import TensorProto

from bnfold.ir.graph import BATCH_NORM, Edge, Value
from bnfold.ir.shape_inference import ShapeInference
from bnfold.ir.tensors import FLOAT_DTYPES, Array, DType
from bnfold.verify.inputs.distributions import STANDARD_NORMAL, Distribution
from bnfold.verify.inputs.shapes import InputShapes
from bnfold.verify.partition.model import IndexedModel
from bnfold.verify.partition.op_properties import DATA_MOVEMENT_OPS, RECURRENT_OPS

_MAX_SEARCH_DEPTH = 4  # from an input to the node that restricts its domain
_OPS_BEFORE_LOGARITHM = DATA_MOVEMENT_OPS | {"Add", "Cast", "Div", "Mul"}
_SEQUENCE_LENGTHS_SLOT = 4  # of a recurrent layer
_PIXEL_RANGE = 255
_STANDARD_DEVIATIONS_PER_RANGE = 8


class RandomInputs:
    def __init__(
        self, model: IndexedModel, shapes: InputShapes, rng: np.random.Generator, distribution: Distribution
    ) -> None:
        self._model, self._shapes, self._rng, self._distribution = model, shapes, rng, distribution
        self._inference = ShapeInference(model.graph, shapes)

    def draw(self, name: str, dtype: DType, bounds: tuple[float, float] | None) -> Array:
        """Return an array of a numeric or boolean `dtype` for input `name`, within the inclusive `bounds` if given."""
        value, shape = self._model.values[name], self._shapes[name]
        if dtype in FLOAT_DTYPES:
            values = self._draw_bounded(shape, *bounds) if bounds else self._draw_floats(value, shape)
            return np.asarray(values, dtype)
        low, high = bounds or self._infer_integer_bounds(value, dtype, is_scalar=math.prod(shape) == 1)
        if self._distribution != STANDARD_NORMAL and high - low == _PIXEL_RANGE:
            return np.asarray(np.rint(self._draw_bounded(shape, low, high)), dtype)
        return np.asarray(self._rng.integers(int(low), int(high), shape, dtype, endpoint=True))

    def _draw_bounded(self, shape: Sequence[int], low: float, high: float) -> Array:
        if self._distribution == STANDARD_NORMAL:
            return self._rng.uniform(low, high, shape)
        scale = (high - low) / _STANDARD_DEVIATIONS_PER_RANGE
        return np.asarray(np.clip((low + high) / 2 + scale * self._distribution.draw(self._rng, shape), low, high))

    def _draw_floats(self, value: Value, shape: Sequence[int]) -> Array:
        """Follow the statistics of a BatchNorm on raw features, and respect the domain of a logarithm or a mask."""
        if any(map(_is_cast_to_bool, _find_transitive_uses(value, DATA_MOVEMENT_OPS | {"Resize"}))):
            return np.asarray(STANDARD_NORMAL.draw(self._rng, shape) > 0)
        values = self._distribution.draw(self._rng, shape)
        if statistics := self._find_batch_norm_statistics(value, shape):
            mean, variance = statistics
            return np.asarray(mean + np.sqrt(np.abs(variance)) * values)
        if any(node.op in ("Log", "Sqrt") for node, _ in _find_transitive_uses(value, _OPS_BEFORE_LOGARITHM)):
            return np.asarray(np.abs(values))
        return values

    def _find_batch_norm_statistics(self, value: Value, shape: Sequence[int]) -> list[Array] | None:
        for node, slot in value.uses:
            if (node.op, slot) == (BATCH_NORM, 0):
                mean, variance = self._model.constants(node.get_input(3)), self._model.constants(node.get_input(4))
                if mean and variance and mean.shape == variance.shape == tuple(shape[1:2]):
                    return [tensor.to_numpy().reshape(-1, *[1] * len(shape[2:])) for tensor in (mean, variance)]
        return None

    def _infer_integer_bounds(self, value: Value, dtype: DType, is_scalar: bool) -> tuple[int, int]:
        if dtype.kind == "b":
            return 0, 1
        uses = _find_transitive_uses(value, DATA_MOVEMENT_OPS | {"Cast"})
        if row_count := self._find_min_axis_size(uses, {"Gather"}, 1, "axis"):
            return 0, min(row_count - 1, np.iinfo(dtype).max)  # token ids
        if step_count := self._find_min_axis_size(uses, RECURRENT_OPS, _SEQUENCE_LENGTHS_SLOT, "layout"):
            return step_count, step_count
        if dtype.itemsize == 1:
            return np.iinfo(dtype).min, np.iinfo(dtype).max  # pixels
        return (1, 1) if is_scalar else (0, 1)  # valid as a count, and as a mask or a segment id

    def _find_min_axis_size(self, uses: list[Edge], ops: Container[str], slot: int, axis_attribute: str) -> int:
        """Return the least static size of input 0 along `axis_attribute`, over the `ops` with a use at `slot`, or 0."""
        consumers = [node for node, use_slot in uses if node.op in ops and use_slot == slot]
        shapes = ((self._inference(node.get_input(0)), node.get_attribute(axis_attribute, 0)) for node in consumers)
        sizes = (shape[axis] for shape, axis in shapes if shape)
        return min((size for size in sizes if isinstance(size, int)), default=0)


def _is_cast_to_bool(use: Edge) -> bool:
    node, _ = use
    return node.op == "Cast" and node.get_attribute("to") == TensorProto.BOOL


def _find_transitive_uses(value: Value, traversed_ops: Container[str]) -> list[Edge]:
    """Return the uses of `value`, and of what a few consecutive `traversed_ops` compute from it."""
    uses = frontier = list(value.uses)
    for _ in range(_MAX_SEARCH_DEPTH):
        outputs = dict.fromkeys(node.output for node, slot in frontier if node.op in traversed_ops and slot == 0)
        frontier = [use for output in outputs for use in output.uses]
        uses = uses + frontier
    return uses
