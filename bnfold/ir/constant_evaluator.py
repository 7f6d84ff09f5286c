"""Evaluate initializers, Constant nodes, and expressions that do not depend on the data in the model's inputs."""

import math
from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from bnfold import limits
from bnfold.ir import constant_ops
from bnfold.ir.constant_ops import TooLargeError
from bnfold.ir.graph import Graph, Node, Value
from bnfold.ir.tensors import ArrayTensor, DeferredTensor, DType, LazyTensor, PayloadTensor, is_packed, to_numpy_dtype
from bnfold.ir.types import Dim, Shape, multiply_dims
from bnfold.storage.payloads import SMALL_TENSOR_BYTES, Payload

# numpy and onnx raise these for an invalid expression, which then is not a constant.
_EVALUATION_ERRORS = (
    ArithmeticError, LookupError, RuntimeError, TypeError, ValueError,
    onnx.checker.ValidationError, onnx.defs.SchemaError, onnx.shape_inference.InferenceError,
)  # fmt: skip
# By the name of a Constant's attribute.
_DTYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


class ConstantEvaluator:
    """A callable that returns the tensor of a value, or None if the value is not a constant.

    `get_shape` and `get_dtype` describe non-constant values, so that Shape, Size and CastLike of them can be evaluated.
    """

    def __init__(
        self,
        graph: Graph,
        get_shape: Callable[[Value], Shape | None] = lambda value: None,
        get_dtype: Callable[[Value], DType | None] = lambda value: None,
    ) -> None:
        self._graph, self._get_shape, self._get_dtype = graph, get_shape, get_dtype
        self._tensors: dict[Value, LazyTensor | None] = dict.fromkeys(graph.ambiguous)
        self._too_large: set[Value] = set()
        self._remaining_elements = limits.MAX_CONSTANT_ELEMENTS  # shared by all results that stay in memory

    def __call__(self, value: Value) -> LazyTensor | None:
        tensor = self._resolve(value)
        return None if tensor is None or constant_ops.is_symbolic(tensor) else tensor

    def get_default(self, value: Value) -> LazyTensor | None:
        """Return the initializer of `value`, even if it is a graph input that a caller may override."""
        return self._load_tensor(value.initializer)

    def get_dims(self, value: Value) -> list[Dim] | None:
        """Return the elements of a small integer tensor, such as a shape. Some may be SymbolicDims."""
        tensor = self._resolve(value)
        if tensor is None or tensor.dtype.kind not in "iO" or tensor.nbytes > SMALL_TENSOR_BYTES:
            return None
        return list(tensor.to_numpy().ravel().tolist())

    def is_too_large(self, value: Value) -> bool:
        """Return whether `value` is a constant whose evaluation would exceed MAX_CONSTANT_ELEMENTS."""
        return self._resolve(value) is None and value in self._too_large

    def _resolve(self, value: Value) -> LazyTensor | None:
        if value.depends_on_data:
            return None
        if value.tensor is not None:
            return value.tensor
        if value not in self._tensors:
            if value.producer is None:
                self._tensors[value] = self._load_tensor(value.initializer)
            else:
                with np.errstate(all="ignore"):
                    self._evaluate_expression(value)
        return self._tensors[value]

    def _evaluate_expression(self, value: Value) -> None:
        """Evaluate `value` and its ancestors in postorder. An explicit stack avoids the recursion limit."""
        stack = [value]
        while stack:
            value = stack[-1]
            if value in self._tensors:
                stack.pop()
            elif (node := value.producer) is None:
                self._tensors[value] = value.tensor or self._load_tensor(value.initializer)
            elif pending := [v for v in node.get_dependencies() if not v.depends_on_data and v not in self._tensors]:
                stack += pending
            else:
                self._evaluate_node(node)

    def _load_tensor(self, proto: TensorProto | None) -> LazyTensor | None:
        if proto is None:
            return None
        shape, data_type, raw_data = tuple(proto.dims[:]), proto.data_type, proto.raw_data
        dtype = to_numpy_dtype(data_type)
        if dtype is None or dtype.kind == "O":
            return None
        payload = self._graph.model.get_payload(raw_data)
        if not is_packed(data_type):
            if payload is not None:
                return PayloadTensor(payload, shape, dtype)
            if len(raw_data) == math.prod(shape) * dtype.itemsize:  # the common case, which needs no decoding
                return ArrayTensor(np.ndarray(shape, dtype, raw_data))
        return DeferredTensor(lambda: _decode_tensor(proto, payload), shape, dtype)

    def _evaluate_node(self, node: Node) -> None:
        outputs = node.get_outputs()
        self._tensors.update(dict.fromkeys(outputs))
        try:
            self._tensors.update(zip(outputs, self._compute_outputs(node), strict=False))
        except TooLargeError:
            self._too_large.update(outputs)
        except _EVALUATION_ERRORS:
            pass

    def _compute_outputs(self, node: Node) -> list[LazyTensor | None]:
        if node.op == "Constant":
            return [self._read_constant_node(node)]
        if node.op in ("Shape", "Size"):
            return [self._evaluate_shape_or_size(node)]
        inputs = node.get_dependencies()[:1] if node.op == "CastLike" else node.get_dependencies()
        if self._too_large.intersection(inputs):
            raise TooLargeError
        operands = [tensor for tensor in map(self._tensors.get, inputs) if tensor is not None]
        return self._apply_operator(node, operands) if len(operands) == len(inputs) else []

    def _apply_operator(self, node: Node, operands: list[LazyTensor]) -> list[LazyTensor | None]:
        result = self._compute_with_numpy(node, operands)
        if result is None:
            results = constant_ops.run_reference_evaluator(node, operands, self._graph.opset, self._remaining_elements)
            self._reserve_elements(sum(tensor.size for tensor in results))
            return list(results)
        # A deferred expression was materialized, so its result stays in memory.
        if isinstance(result, ArrayTensor) and any(operand.depth for operand in operands):
            self._reserve_elements(result.size)
        return [result]

    def _compute_with_numpy(self, node: Node, operands: list[LazyTensor]) -> LazyTensor | None:
        if node.op == "Cast":
            return constant_ops.cast(operands[0], to_numpy_dtype(node.get_attribute("to")))
        if node.op == "CastLike":
            other = self(node.get_input(1))
            return constant_ops.cast(operands[0], self._get_dtype(node.get_input(1)) if other is None else other.dtype)
        return constant_ops.compute_with_numpy(node, operands)

    def _reserve_elements(self, count: int) -> None:
        if count > self._remaining_elements:
            raise TooLargeError
        self._remaining_elements -= count

    def _read_constant_node(self, node: Node) -> LazyTensor | None:
        ((name, value),) = node.attributes.items()
        return self._load_tensor(value) if name == "value" else ArrayTensor(np.array(value, _DTYPES[name]))

    def _evaluate_shape_or_size(self, node: Node) -> LazyTensor | None:
        tensor = self(node.get_input(0))
        shape = self._get_shape(node.get_input(0)) if tensor is None else tensor.shape
        if shape is None:
            return None
        if node.op == "Size":
            return constant_ops.make_shape_tensor(np.array(multiply_dims(shape), object))
        return constant_ops.make_shape_tensor(shape[node.get_attribute("start") : node.get_attribute("end")])


def _decode_tensor(proto: TensorProto, payload: Payload | None) -> np.ndarray:
    """Decode a tensor whose data is in a typed field, or packed with fewer than 8 bits per element."""
    if payload is not None:
        proto = TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=payload.read_bytes())
    return numpy_helper.to_array(proto)
