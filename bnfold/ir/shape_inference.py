"""Lazy inference of the types and shapes of a graph's values.

A dimension is static only if it follows from the model's inputs and initializers. value_info becomes stale when a
model is edited, so a declaration supplies only the dtype, and the rank of an output of a custom operator or a loop.

Types are cached by `Value`, so they survive renaming, and inserted values are inferred like any others.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence

import onnx
from onnx import TensorProto, TypeProto

from bnfold.ir.constant_evaluator import ConstantEvaluator
from bnfold.ir.graph import BATCH_NORM, Graph, Node, Value, find_ancestors
from bnfold.ir.layers import LAYER_OPS, WEIGHT, get_layer_layout
from bnfold.ir.shape_rules import InferenceContext, get_dtype_source, infer_output_types
from bnfold.ir.tensors import DType, to_numpy_dtype
from bnfold.ir.traversal import MAX_PATTERN_DEPTH, iter_upstream
from bnfold.ir.types import UNKNOWN_TYPE, Shape, SymbolicDim, TensorType, as_static_shape, make_unknown_shape


class ShapeInference:
    """A callable that returns the shape of a value. `inputs` overrides the shapes of graph inputs, by name."""

    def __init__(self, graph: Graph, inputs: Mapping[str, Sequence[int]] | None = None) -> None:
        self.graph, self.inputs = graph, inputs or {}
        self.constants = ConstantEvaluator(graph, self.__call__, self.get_dtype)
        self._types: dict[Value, TensorType] = {}

    def __call__(self, value: Value) -> Shape | None:
        return self.get_type(value).shape

    def get_static_shape(self, value: Value) -> tuple[int, ...] | None:
        """Return the shape of `value`, or None unless all its dimensions are static."""
        return as_static_shape(self.get_type(value).shape)

    def get_dtype(self, value: Value) -> DType | None:
        """Return the dtype of `value`. The weight of a nearby layer usually gives it without any inference."""
        for source in iter_upstream(value, get_dtype_source, MAX_PATTERN_DEPTH):
            if source in self._types:
                break
            for consumer, weight in _iter_weighted_consumers(source):
                if consumer.op in LAYER_OPS:
                    return to_numpy_dtype(weight.data_type)
        return self.get_type(value).dtype

    def get_type(self, value: Value) -> TensorType:
        if value in self._types:
            return self._types[value]
        if value.producer is None:
            return self._types.setdefault(value, self._complete_type(value, self._get_source_type(value)))
        # Topological order keeps the recursion shallow. Constants and shape tensors are inferred only on demand.
        for node in find_ancestors([value], self._types):
            if node.depends_on_data or not value.depends_on_data or node is value.producer:
                self._infer_node(node)
        return self._types[value]

    def release(self) -> None:
        """Break the reference cycles of this object and of its graph. See `Graph.release`."""
        self.graph.release()
        del self.constants

    def _infer_node(self, node: Node) -> None:
        if node.op == "Constant":
            output_types = [self._get_constant_type(node.output)]
        else:
            output_types = infer_output_types(InferenceContext(node, self.get_type, self.constants, self.graph.opset))
        for slot, value in enumerate(node.outputs):
            if value:
                inferred = output_types[slot] if slot < len(output_types) else UNKNOWN_TYPE
                self._types.setdefault(value, self._complete_type(value, inferred))

    def _get_source_type(self, value: Value) -> TensorType:
        """Return the type of a value without a producer: a graph input, an initializer or an added constant."""
        if value.scope.owner is None and value.name in self._input_types:
            return self._input_types[value.name]
        if value.initializer and not value.is_dynamic:
            return TensorType(to_numpy_dtype(value.initializer.data_type), tuple(value.initializer.dims[:]))
        return self._get_constant_type(value)

    def _get_constant_type(self, value: Value) -> TensorType:
        tensor = self.constants(value)
        return UNKNOWN_TYPE if tensor is None else TensorType(tensor.dtype, tensor.shape)

    @functools.cached_property
    def _input_types(self) -> dict[str, TensorType]:
        """Every dynamic dimension gets its own symbol: runtimes do not enforce that equal dim_params are equal."""
        types = {}
        for info in self.graph.model.proto.graph.input:
            declared = info.type.tensor_type
            shape: Shape | None = None
            if info.name in self.inputs:
                shape = tuple(map(int, self.inputs[info.name]))
            elif declared.HasField("shape"):
                shape = tuple(dim.dim_value if dim.dim_value > 0 else SymbolicDim() for dim in declared.shape.dim)
            if self.graph.main.values[info.name].is_dynamic:
                types[info.name] = TensorType(to_numpy_dtype(declared.elem_type), shape)
        return types

    def _complete_type(self, value: Value, inferred: TensorType) -> TensorType:
        """Fill in the unknown parts of `inferred` from the consumers of `value`, and then from its declaration."""
        dtype, shape = inferred
        if shape is None or (len(shape) > 1 and isinstance(shape[1], SymbolicDim)):
            shape = _refine_shape_from_consumers(value, shape)
        if dtype is not None and shape is not None:
            return TensorType(dtype, shape)
        declared = self._declarations.get((value.scope.index, value.original_name), TypeProto.Tensor())
        if shape is None and declared.HasField("shape") and _is_opaque(value):
            shape = make_unknown_shape(len(declared.shape.dim))
        return TensorType(dtype or to_numpy_dtype(declared.elem_type), shape)

    @functools.cached_property
    def _declarations(self) -> dict[tuple[int, str], TypeProto.Tensor]:
        return {
            (scope.index, info.name): info.type.tensor_type
            for scope in self.graph.scopes
            for info in (*scope.proto.output, *scope.proto.input, *scope.proto.value_info)
        }


def _iter_weighted_consumers(value: Value) -> Iterator[tuple[Node, TensorProto]]:
    """Yield the nodes in the scope of `value` with it as input 0 and an initializer as input 1, and the initializer."""
    for consumer, slot in value.uses:
        weight = consumer.get_optional_input(WEIGHT)
        if slot == 0 and consumer.scope is value.scope and weight and weight.initializer:
            yield consumer, weight.initializer


def _refine_shape_from_consumers(value: Value, shape: Shape | None) -> Shape | None:
    """Take the rank and the channel count from a convolution's weight, or the channel count from a BatchNorm's."""
    for consumer, weight in _iter_weighted_consumers(value):
        layer = get_layer_layout(consumer, tuple(weight.dims[:]))
        if layer and layer.kernel:
            shape = shape or make_unknown_shape(len(weight.dims))
            return shape[0], layer.count_channels("input"), *shape[2:]
        if shape and consumer.op == BATCH_NORM and len(weight.dims) == 1:
            return shape[0], weight.dims[0], *shape[2:]
    return shape


def _is_opaque(value: Value) -> bool:
    """Return whether the rank of `value` can come only from its declaration."""
    node = value.producer
    return node is None or bool(node.bodies) or not onnx.defs.has(node.op)
