"""Evaluate ONNX operators on constant tensors.

The operators that exporters apply to weights and shapes are computed with numpy, lazily if the result is large. The
node may be removed before a lazy result is read, so that computation uses only the node's proto and attributes.
Other operators use onnx's reference evaluator, which is slow to import.

A shape tensor may be partly unknown. It is then an object array of integers and SymbolicDims.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bnfold import limits
from bnfold.ir.graph import BATCH_NORM, Node
from bnfold.ir.tensors import (
    FLOAT_DTYPES,
    Array,
    ArrayTensor,
    DType,
    LazyTensor,
    defer_computation,
    to_numpy_dtype,
    to_onnx_dtype,
)
from bnfold.ir.types import Dim, Shape, SymbolicDim, as_static_shape, broadcast_shapes
from bnfold.storage.payloads import LARGE_TENSOR_BYTES, SMALL_TENSOR_BYTES

DEFAULT_EPSILON = float(np.float32(1e-5))
_UNBOUNDED_ENDS = (2**31 - 1, 2**63 - 1)


class TooLargeError(Exception):
    """Computing a constant would exceed MAX_CONSTANT_ELEMENTS."""


def is_training_mode(batch_norm: Node) -> bool:
    """Up to opset 13, only the number of outputs selects training mode, whether or not they are used."""
    return len(batch_norm.outputs) > 1 or bool(batch_norm.get_attribute("training_mode"))


def make_shape_tensor(dims: Array | Shape) -> LazyTensor:
    """Return `dims` as an int64 tensor, or as an object tensor if one of them is symbolic."""
    array = np.array(dims, object)
    has_symbols = any(isinstance(dim, SymbolicDim) for dim in array.flat)
    return ArrayTensor(array if has_symbols else array.astype(np.int64))


def is_symbolic(tensor: LazyTensor) -> bool:
    return tensor.dtype.kind == "O"


def to_python_slice(start: int, end: int, step: int, size: int) -> slice | None:
    """Convert the arguments of ONNX's Slice. ONNX clamps a `start` below `-size`, where Python may select nothing.

    Return None for a negative `step` with an `end` of INT32_MAX or INT64_MAX: the schema clamps that `end`, which
    selects nothing, and onnxruntime selects through the first element.
    """
    if step < 0 and end in _UNBOUNDED_ENDS:
        return None
    return slice(max(start, -size), end, step)


def cast(tensor: LazyTensor, dtype: DType | None) -> LazyTensor | None:
    if dtype is None:
        return None
    if is_symbolic(tensor):
        return tensor if dtype in (np.int32, np.int64) else None
    if dtype.kind not in "iub" and dtype not in FLOAT_DTYPES:
        return None  # ONNX saturates casts to types of 8 bits or fewer, and numpy does not
    return _defer_within_limit(lambda values: values.astype(dtype), [tensor], tensor.shape, dtype)


def compute_with_numpy(node: Node, operands: list[LazyTensor]) -> LazyTensor | None:
    """Return the first output of `node`, or None if there is no numpy implementation for it and its `operands`."""
    if node.op in _SHAPE_OPS and operands[0].dtype.kind in "iO" and max(map(len, operands)) <= SMALL_TENSOR_BYTES:
        return _compute_shape_op(node, operands)
    if node.op in _VIEW_OPS:
        return _compute_view(node, operands[0], [_read_small_tensor(tensor) for tensor in operands[1:]])
    if any(map(is_symbolic, operands)):
        return None
    if node.op in _FLOAT_OPS and operands[0].dtype.kind == "f":
        return _compute_elementwise(_FLOAT_OPS[node.op], operands, operands[0].dtype)
    return _OTHER_OPS[node.op](node, *operands) if node.op in _OTHER_OPS else None


def _get_axes(node: Node, axes_input: Array | None) -> Any:
    axes = node.get_attribute("axes") if axes_input is None else axes_input.tolist()
    return None if axes is None else tuple(np.atleast_1d(axes).tolist())


def _reshape(node: Node, x: Array, shape: Array) -> Array:
    zero_copies_dim = not node.get_attribute("allowzero")
    return x.reshape([x.shape[axis] if dim == 0 and zero_copies_dim else dim for axis, dim in enumerate(shape)])


def _expand(node: Node, x: Array, shape: Array) -> Array:
    expanded = as_static_shape(broadcast_shapes(x.shape, tuple(shape.tolist()))) or ()
    return np.full(expanded, x) if 0 <= math.prod(expanded) <= SMALL_TENSOR_BYTES else np.broadcast_to(x, expanded)


def _slice(node: Node, x: Array, *inputs: Array) -> Array:
    slots = zip(("starts", "ends", "axes", "steps"), node.proto.input[1:], strict=False)
    names = [name for name, input_name in slots if input_name]
    arguments = node.attributes | {name: array.tolist() for name, array in zip(names, inputs, strict=True)}
    axis_count = len(arguments["starts"])
    index = [slice(None)] * x.ndim
    axes, steps = arguments.get("axes", range(axis_count)), arguments.get("steps", [1] * axis_count)
    for axis, start, end, step in zip(axes, arguments["starts"], arguments["ends"], steps, strict=True):
        selection = to_python_slice(start, end, step, x.shape[axis])
        if selection is None:
            raise ValueError(f"runtimes disagree on a Slice with end {end} and step {step}")
        index[axis] = selection
    return x[tuple(index)]


# These only select or rearrange elements, so the output shape is computed without reading a large input.
_VIEW_OPS: dict[str, Callable[..., Array]] = {
    "Expand": _expand,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda node, x, axes=None: np.squeeze(x, _get_axes(node, axes)),
    "Transpose": lambda node, x: x.transpose(node.get_attribute("perm")),
    "Unsqueeze": lambda node, x, axes=None: np.expand_dims(x, _get_axes(node, axes)),
}


def _compute_view(node: Node, tensor: LazyTensor, arguments: list[Array]) -> LazyTensor:
    make_view = _VIEW_OPS[node.op]
    if is_symbolic(tensor):
        return make_shape_tensor(make_view(node, tensor.to_numpy(), *arguments))
    if tensor.nbytes <= LARGE_TENSOR_BYTES:  # a view shares the memory of its small input, whatever its shape
        result = ArrayTensor(make_view(node, tensor.to_numpy(), *arguments), tensor.dtype)
        _check_element_limit(result.size)
        return result
    shape = make_view(node, np.broadcast_to(False, tensor.shape), *arguments).shape
    return _defer_within_limit(lambda values: make_view(node, values, *arguments), [tensor], shape, tensor.dtype)


def _divide_dims(dividend: Dim, divisor: Dim) -> Dim:
    """Divide as ONNX does, which truncates an integer quotient toward zero."""
    if isinstance(dividend, int) and isinstance(divisor, int) and dividend * divisor < 0:
        return -(abs(dividend) // abs(divisor))
    return dividend // divisor


def _gather_dims(node: Node, dims: Array, indices: Array) -> Any:
    return np.take(dims, indices.astype(np.int64), node.get_attribute("axis", 0))


# These compute on object arrays, so they also accept SymbolicDims.
_SHAPE_OPS: dict[str, Callable[..., Any]] = {
    "Add": lambda node, *operands: np.add(*operands),
    "Sub": lambda node, *operands: np.subtract(*operands),
    "Mul": lambda node, *operands: np.multiply(*operands),
    "Div": lambda node, *operands: np.frompyfunc(_divide_dims, 2, 1)(*operands),
    "Concat": lambda node, *operands: np.concatenate(operands, node.get_attribute("axis")),
    "Gather": _gather_dims,
}


def _compute_shape_op(node: Node, operands: list[LazyTensor]) -> LazyTensor | None:
    result = _SHAPE_OPS[node.op](node, *(tensor.to_numpy().astype(object) for tensor in operands))
    tensor, dtype = make_shape_tensor(result), operands[0].dtype
    return tensor if dtype.kind == "O" or dtype == tensor.dtype else cast(tensor, dtype)


_FLOAT_OPS: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
}


def _compute_elementwise(function: Callable[..., Array], operands: Sequence[LazyTensor], dtype: DType) -> LazyTensor:
    return _defer_within_limit(function, operands, np.broadcast_shapes(*{tensor.shape for tensor in operands}), dtype)


def _reduce_operands(function: Callable[[Array, Array], Array], operands: Sequence[LazyTensor]) -> LazyTensor:
    return _compute_elementwise(lambda *arrays: functools.reduce(function, arrays), operands, operands[0].dtype)


def _concat(node: Node, *operands: LazyTensor) -> LazyTensor:
    first = operands[0]
    axis = range(len(first.shape))[node.get_attribute("axis")]
    leading, trailing = first.shape[:axis], first.shape[axis + 1 :]
    if any(tensor.shape != (*leading, tensor.shape[axis], *trailing) for tensor in operands):
        raise ValueError(f"the input shapes of {node} differ on an axis other than {axis}")
    shape = *leading, sum(tensor.shape[axis] for tensor in operands), *trailing
    return _defer_within_limit(lambda *arrays: np.concatenate(arrays, axis), operands, shape, first.dtype)


def _fill_shape(node: Node, shape: LazyTensor) -> LazyTensor:
    value = node.get_attribute("value")
    fill_value = np.float32(0) if value is None else numpy_helper.to_array(value).reshape(())
    result = ArrayTensor(np.broadcast_to(fill_value, _read_small_tensor(shape).tolist()))
    _check_element_limit(result.size)
    return result


def _quantize(node: Node, x: LazyTensor, scale: LazyTensor, zero_point: LazyTensor | None = None) -> LazyTensor | None:
    dtype = zero_point.dtype if zero_point else to_numpy_dtype(node.get_attribute("output_dtype") or TensorProto.UINT8)
    if dtype is None or dtype.kind not in "iu" or len(scale.shape) > 1 or node.get_attribute("block_size"):
        return None
    if node.get_attribute("precision", 0) not in (0, TensorProto.FLOAT, to_onnx_dtype(scale.dtype)):
        return None
    parameter_shape = [1] * len(x.shape)
    if scale.size > 1:
        parameter_shape[node.get_attribute("axis", 1)] = -1
    scales = scale.to_numpy().astype(np.float32).reshape(parameter_shape)
    zero_points = zero_point.to_numpy().reshape(parameter_shape) if zero_point else np.zeros((), dtype)

    def quantize(values: Array) -> Array:
        integers = np.rint(values.astype(np.float32, copy=False) / scales)
        integers = integers + zero_points if zero_points.any() else integers
        return np.asarray(np.clip(integers, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)

    return _defer_within_limit(quantize, [x], x.shape, dtype)


def _gather(node: Node, x: LazyTensor, indices: LazyTensor) -> LazyTensor:
    axis = range(len(x.shape))[node.get_attribute("axis", 0)]
    np.arange(x.shape[axis]).take(indices.to_numpy())  # raises IndexError now, instead of when the result is read
    shape = x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
    return _defer_within_limit(functools.partial(np.take, axis=axis), [x, indices], shape, x.dtype)


def _compute_batch_norm(node: Node, x: LazyTensor, *parameters: LazyTensor) -> LazyTensor:
    channel_shape = (-1, *[1] * len(x.shape[2:]))
    gamma, beta, *statistics = (tensor.to_numpy().astype(np.float64).reshape(channel_shape) for tensor in parameters)
    reduced_axes = tuple(axis for axis in range(len(x.shape)) if axis != 1)
    epsilon, is_training = node.get_attribute("epsilon", DEFAULT_EPSILON), is_training_mode(node)
    if len(x.shape) < 2 or any(tensor.shape != x.shape[1:2] for tensor in parameters):
        raise ValueError(f"the parameters of {node} do not have the shape {x.shape[1:2]}")

    def normalize(values: Array) -> Array:
        values = values.astype(np.float64)
        if is_training:
            mean, variance = values.mean(reduced_axes, keepdims=True), values.var(reduced_axes, keepdims=True)
        else:
            mean, variance = statistics
        return np.asarray((values - mean) / np.sqrt(variance + epsilon) * gamma + beta)

    return _defer_within_limit(normalize, [x], x.shape, x.dtype)


_OTHER_OPS: dict[str, Callable[..., LazyTensor | None]] = {
    "Identity": lambda node, x: x,
    "ConstantOfShape": _fill_shape,
    "Equal": lambda node, *operands: _compute_elementwise(np.equal, operands, np.dtype(bool)),
    "Where": lambda node, *operands: _compute_elementwise(np.where, operands, operands[1].dtype),
    "Max": lambda node, *operands: _reduce_operands(np.maximum, operands),
    "Min": lambda node, *operands: _reduce_operands(np.minimum, operands),
    "Mod": lambda node, *operands: _reduce_operands(np.fmod if node.get_attribute("fmod") else np.mod, operands),
    "Concat": _concat,
    "Gather": _gather,
    **dict.fromkeys(("QuantizeLinear", "com.microsoft.QuantizeLinear"), _quantize),
    BATCH_NORM: _compute_batch_norm,
}

_REFERENCE_EVALUATOR_OPS = frozenset(
    "Abs Ceil Clip Erf Exp Flatten Floor Gemm Greater Less Log MatMul Not Pad Pow Range ReduceL2 ReduceMax "
    "ReduceMean ReduceMin ReduceProd ReduceSum Relu Sigmoid Sign Softplus Split Sum Tanh Tile".split()
).union(_FLOAT_OPS)


def run_reference_evaluator(node: Node, operands: list[LazyTensor], opset: int, max_elements: int) -> list[LazyTensor]:
    """Return the outputs of `node`, or [] if unsupported. Raise TooLargeError if they exceed `max_elements`."""
    if node.op not in _REFERENCE_EVALUATOR_OPS or any(map(is_symbolic, operands)):
        return []
    from onnx.reference import ReferenceEvaluator

    _check_element_limit(max(tensor.size for tensor in operands))
    feed = dict(zip(filter(None, node.proto.input), (tensor.to_numpy() for tensor in operands), strict=True))
    element_count = _count_output_elements(node, feed, opset)
    if element_count is None:
        return []
    if element_count > max_elements:
        raise TooLargeError
    # Given a node without a graph, the evaluator would use the newest opset.
    graph = onnx.GraphProto(node=[node.proto], output=[{"name": name} for name in node.proto.output])
    return [ArrayTensor(np.asarray(output)) for output in ReferenceEvaluator(graph, opsets={"": opset}).run(None, feed)]


def _count_output_elements(node: Node, feed: dict[str, Array], opset: int) -> int | None:
    """Return the total size of the outputs of `node`, or None if onnx cannot infer their shapes."""
    types = {name: helper.make_tensor_type_proto(to_onnx_dtype(x.dtype), x.shape) for name, x in feed.items()}
    input_data = {name: numpy_helper.from_array(x) for name, x in feed.items() if x.size < SMALL_TENSOR_BYTES}
    schema, opsets = onnx.defs.get_schema(node.op, opset), [helper.make_opsetid("", opset)]
    inferred = onnx.shape_inference.infer_node_outputs(schema, node.proto, types, input_data, None, opsets)
    outputs = [inferred[name].tensor_type for name in node.proto.output]
    shapes = [[dim.dim_value for dim in output.shape.dim] for output in outputs]
    is_static = all(output.HasField("shape") for output in outputs) and all(map(all, shapes))
    return sum(map(math.prod, shapes)) if is_static else None


def _read_small_tensor(tensor: LazyTensor) -> Array:
    if tensor.nbytes > SMALL_TENSOR_BYTES or is_symbolic(tensor):
        raise ValueError(f"a shape or a list of axes must be static and have at most {SMALL_TENSOR_BYTES} bytes")
    return tensor.to_numpy()


def _check_element_limit(element_count: int) -> None:
    if element_count > limits.MAX_CONSTANT_ELEMENTS:
        raise TooLargeError


def _defer_within_limit(
    function: Callable[..., Array], operands: Sequence[LazyTensor], shape: tuple[int, ...], dtype: DType
) -> LazyTensor:
    _check_element_limit(math.prod(shape))
    return defer_computation(function, operands, shape, dtype)
