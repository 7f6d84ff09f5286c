"""The shapes and values of the original's tensors on one sample.

Most probes need only shapes, which are inferred. The original runs only where inference fails or a probe needs valid
integers. Behind a node that does not run, a shape is guessed.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from typing import Any

import numpy as np

from bnfold.ir.graph import Node, Value
from bnfold.ir.shape_inference import ShapeInference
from bnfold.ir.tensors import Array, DType
from bnfold.ir.types import as_static_shape
from bnfold.runtime.sessions import SessionFactory, find_missing_operator
from bnfold.runtime.subgraph_runner import NodeError, SubgraphRunner
from bnfold.verify.inputs import signature
from bnfold.verify.inputs.sample import Sample
from bnfold.verify.inputs.shapes import infer_layer_requirement
from bnfold.verify.partition.model import IndexedModel
from bnfold.verify.partition.op_properties import FLOAT_DTYPES, SEQUENCE_OPS

_GUESSED_BATCH_SIZE, _GUESSED_SIZE = 2, 17


class ReferenceValues:
    """`list_cut_points` returns the values that are worth fetching together with the first one that needs a run."""

    def __init__(
        self, factory: SessionFactory, model: IndexedModel, sample: Sample,
        list_cut_points: Callable[[], Iterable[Value]] = tuple,
    ) -> None:  # fmt: skip
        self._factory, self._model, self._sample, self._list_cut_points = factory, model, sample, list_cut_points
        self._feed = {model.values[name]: array for name, array in sample.inputs.items()}
        self._fetched: dict[Value, Any] = {}  # None if it cannot be computed
        self._unavailable = set(model.inputs) - set(self._feed)
        self.missing_operators: dict[str, None] = {}
        self.errors: dict[Node, str] = {}
        self._sizes: dict[object, int] = {}  # of the inputs' symbolic dimensions
        for value, array in self._feed.items():
            self._sizes.update(zip(model.get_type(value).shape or (), array.shape, strict=False))

    def get_example(self, value: Value, needs_elements: bool = False) -> Any:
        """Return an array or sequence of the type and shape of `value`, or None if those are unknown.

        Its elements are the original's if `needs_elements` and the original runs that far, and otherwise arbitrary.
        """
        example = None if needs_elements else self._infer_example(value)
        if example is None:
            if value not in self._fetched or (needs_elements and _is_placeholder(self._fetched[value])):
                self._fetch(value, needs_elements)
            example = self._fetched[value]
        if isinstance(example, np.ndarray) and not example.size and example.shape != self._model.get_type(value).shape:
            return _create_placeholder([size or _GUESSED_BATCH_SIZE for size in example.shape], example.dtype)
        return self._guess_example(value) if example is None else example

    def compute(self, values: Collection[Value], shape_only: Container[Value] = ()) -> dict[Value, Any]:
        """Return those of `values` that the original can compute. Raise NodeError for an error that names no node."""
        while True:
            outputs = [value for value in values if value not in self._unavailable]
            try:
                runner = SubgraphRunner(self._factory, self._model.graph, outputs, self._feed, shape_only=shape_only)
                return dict(zip(outputs, runner.run(self._feed), strict=True))
            except NodeError as error:
                if not self._exclude_failed_nodes(error):
                    raise

    def _infer_example(self, value: Value) -> Array | None:
        dtype, shape = self._model.get_type(value)
        if dtype is None or (value.producer and value.producer.op in SEQUENCE_OPS):
            return None
        sizes = None if shape is None else as_static_shape([self._sizes.get(dim, dim) for dim in shape])
        sizes = as_static_shape(self._model.get_type(value, self._sample_shapes).shape) if sizes is None else sizes
        return None if sizes is None else _create_placeholder(sizes, dtype)

    @functools.cached_property
    def _sample_shapes(self) -> ShapeInference:
        model = self._model
        return ShapeInference(model.graph, self._sample.shapes) if model.has_dynamic_inputs else model.shapes

    def _fetch(self, value: Value, needs_elements: bool) -> None:
        """The first call also fetches the other cut points that may be needed, so that the original runs once."""
        others = [] if self._fetched else list(self._list_cut_points())
        others = [other for other in others if not self._is_float_tensor(other) or self._infer_example(other) is None]
        self._fetched[value] = None
        for values in dict.fromkeys([(value, *others), (value,)]):
            shape_only = set(filter(self._is_float_tensor, values)) - {*self._feed, *[value] * needs_elements}
            with contextlib.suppress(NodeError):
                results = dict.fromkeys(values) | self.compute(values, shape_only)
                for key, result in results.items():
                    self._fetched[key] = result
                    if key in shape_only and result is not None:
                        self._fetched[key] = _create_placeholder(result, self._model.get_dtype(key))
                return

    def _is_float_tensor(self, value: Value) -> bool:
        is_sequence = value.producer is not None and value.producer.op in SEQUENCE_OPS
        return not is_sequence and self._model.get_dtype(value) in FLOAT_DTYPES

    def _exclude_failed_nodes(self, error: NodeError) -> bool:
        """Mark the outputs of the nodes that caused `error` as unavailable. Return whether any was not already."""
        if operator := find_missing_operator(error):
            self.missing_operators[operator] = None
        elif error.node:
            self.errors[error.node] = str(error)
        previous_count = len(self._unavailable)
        for node in self._model.nodes:
            is_failed = node in self.errors or (operator and _uses_operator(node, operator))
            if is_failed or not self._unavailable.isdisjoint(node.get_dependencies()):
                self._unavailable.update(node.get_outputs())
        return len(self._unavailable) > previous_count

    def _guess_example(self, value: Value) -> Array | None:
        """Complete the inferred type from the model's declaration, and then from the layer that reads `value`."""
        dtype, shape = self._model.get_type(value, self._sample_shapes)
        graph = self._model.stored.proto.graph
        dims: list[Any] | None = None if shape is None else list(shape)
        for info in (*graph.value_info, *graph.input, *graph.output) if as_static_shape(shape) is None else ():
            dims = (signature.get_declared_dims(info) if info.name == value.name else None) or dims
        if layer := infer_layer_requirement(self._model, value):
            dims, dtype = dims or [None] * layer.min_rank, dtype or layer.dtype
            if len(dims) >= layer.min_rank:
                dims[layer.channel_axis] = layer.channel_count
        if dims is None or dtype is None:
            return None
        guesses = [_GUESSED_BATCH_SIZE] + [_GUESSED_SIZE] * len(dims)
        return _create_placeholder([dim if isinstance(dim, int) else guesses[i] for i, dim in enumerate(dims)], dtype)


def _create_placeholder(shape: Sequence[int], dtype: DType | None) -> Array:
    """Return zeros that take no memory."""
    return np.broadcast_to(np.array("" if dtype == np.dtype(object) else 0, dtype), tuple(shape))


def _is_placeholder(example: Any) -> bool:
    return isinstance(example, np.ndarray) and example.dtype.kind not in "iub" and not any(example.strides)


def _uses_operator(node: Node, operator: str) -> bool:
    inner_nodes = (inner for body in node.bodies for inner in body.nodes)
    return node.proto.op_type == operator or any(_uses_operator(inner, operator) for inner in inner_nodes)
