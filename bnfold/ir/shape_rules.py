"""Infer the output types of one node from its input types.

Most operators use onnx's inference. Those in the tables at the end have their own rule, because onnx drops their
symbolic dimensions, has no inference function for them, ignores that runtimes disagree, or is too slow per call.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import onnx
from onnx import helper, numpy_helper

from bnfold.errors import ModelError
from bnfold.ir.constant_evaluator import ConstantEvaluator
from bnfold.ir.constant_ops import to_python_slice
from bnfold.ir.graph import Node, Value
from bnfold.ir.layers import WEIGHT, get_layer_layout
from bnfold.ir.sequences import resolve_sequence_slice
from bnfold.ir.tensors import to_numpy_dtype, to_onnx_dtype
from bnfold.ir.types import (
    Dim,
    Shape,
    SymbolicDim,
    TensorType,
    as_static_shape,
    broadcast_shapes,
    make_unknown_shape,
    multiply_dims,
)
from bnfold.ir.windows import SlidingWindow, get_sliding_windows, has_same_padding

ONNX_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError, ValueError)
_MIN_UNBOUNDED_END = 2**31 - 1  # a Slice with at least this `end` extends to the end of any axis
_MAX_RANK = 1023
_MAX_INPUT_DATA_BYTES = 1 << 16  # of a constant input that is passed to onnx's inference


class InferenceContext(NamedTuple):
    """A node, and access to the types and constant values of its inputs."""

    node: Node
    get_type: Callable[[Value], TensorType]
    constants: ConstantEvaluator
    opset: int

    def get_input_shape(self, slot: int) -> Shape | None:
        value = self.node.get_optional_input(slot)
        return self.get_type(value).shape if value else None

    def get_dims(self, name: str, slot: int, default: Any = None) -> Any:
        """Return the integers or symbols in input `slot` or else the attribute `name`; None if the input is unknown."""
        return self.node.get_argument(name, slot, self.constants.get_dims, default)


def infer_output_types(context: InferenceContext) -> list[TensorType]:
    """Return the types of the node's outputs. The list omits trailing outputs that cannot be inferred."""
    node = context.node
    if node.op in _TYPE_RULES:
        return _TYPE_RULES[node.op](context)
    if node.op not in _SHAPE_RULES or len(node.outputs) != 1 or not node.get_optional_input(0):
        return _infer_with_onnx(context)
    input_type = context.get_type(node.get_input(0))
    if input_type.shape is None and node.op not in _UNKNOWN_RANK_RULES:
        return [input_type]
    return [TensorType(input_type.dtype, _SHAPE_RULES[node.op](context, input_type.shape))]


def get_dtype_source(node: Node) -> Value | None:
    """Return the input whose dtype the only output of `node` has, if that is known."""
    return node.get_optional_input(0) if node.op in _SHAPE_RULES and len(node.outputs) == 1 else None


def _infer_elementwise(context: InferenceContext, input_shape: Shape) -> Shape | None:
    shapes = [context.get_input_shape(slot) for slot in range(len(context.node.inputs))]
    return None if None in shapes else broadcast_shapes(*(shape for shape in shapes if shape))


def _infer_convolution(context: InferenceContext, input_shape: Shape | None) -> Shape | None:
    node = context.node
    layer = get_layer_layout(node, as_static_shape(context.get_input_shape(WEIGHT)))
    if layer is None:
        return input_shape and (input_shape[0], *make_unknown_shape(len(input_shape) - 1))
    if input_shape is None or len(input_shape) != len(layer.weight_shape):
        input_shape = make_unknown_shape(len(layer.weight_shape))
    if node.op == "Conv":
        spatial_dims = _infer_spatial_dims(node, layer.kernel, input_shape[2:])
    else:
        onnx_shape = None if has_same_padding(node) else _infer_shape_with_onnx(context)
        spatial_dims = onnx_shape[2:] if onnx_shape else make_unknown_shape(len(layer.kernel))
    return input_shape[0], layer.count_channels("output"), *spatial_dims


def _infer_pool(context: InferenceContext, input_shape: Shape) -> Shape:
    kernel = context.node.get_attribute("kernel_shape", ())
    return input_shape[:2] + _infer_spatial_dims(context.node, kernel, input_shape[2:])


def _infer_spatial_dims(node: Node, kernel: tuple[int, ...], input_dims: Shape) -> Shape:
    windows = get_sliding_windows(node, kernel, input_dims)
    if windows is None:
        return make_unknown_shape(len(input_dims))
    return tuple([_count_windows(node, window, dim) for window, dim in zip(windows, input_dims, strict=True)])


def _count_windows(node: Node, window: SlidingWindow, input_dim: Dim) -> Dim:
    if window.stride == 1 or not node.get_attribute("ceil_mode"):
        return window.compute_output_size(input_dim)
    if not isinstance(input_dim, int) or input_dim < window.shrinkage or has_same_padding(node):
        return SymbolicDim()
    last_index = -((window.shrinkage - input_dim) // window.stride)
    # With ceil_mode, runtimes and opsets disagree on whether a last window that starts in the padding counts.
    return last_index + 1 if last_index * window.stride < input_dim + window.pad_begin else SymbolicDim()


def _infer_matrix_product(context: InferenceContext, input_shape: Shape | None) -> Shape | None:
    layer = get_layer_layout(context.node, as_static_shape(context.get_input_shape(WEIGHT)))
    if layer is None or (input_shape and context.node.get_attribute("transA")):
        return _infer_shape_with_onnx(context)
    if input_shape is None and context.node.op == "Gemm" and context.opset < 29:  # Gemm-29 accepts any rank
        input_shape = make_unknown_shape(2)
    return input_shape and (*input_shape[:-1], layer.count_channels("output"))


def _infer_reshape(context: InferenceContext, input_shape: Shape | None) -> Shape | None:
    requested = context.get_dims("shape", 1)
    if requested is None:
        return _infer_rank_from_shape_input(context)
    shape = list(requested) if context.node.get_attribute("allowzero") else _resolve_zeros(requested, input_shape or ())
    if -1 in shape:
        divisor = multiply_dims([dim for dim in shape if dim != -1])
        total = SymbolicDim() if input_shape is None else multiply_dims(input_shape)
        shape[shape.index(-1)] = total // divisor if divisor != 0 else SymbolicDim()
    return tuple(shape)


def _resolve_zeros(requested: Shape, input_shape: Shape) -> list[Dim]:
    """Replace each 0 in `requested` with the input's dimension on that axis."""
    padded = input_shape + make_unknown_shape(len(requested) - len(input_shape))
    return [padded[axis] if dim == 0 else dim for axis, dim in enumerate(requested)]


def _infer_rank_from_shape_input(context: InferenceContext) -> Shape | None:
    """Return a shape with one unknown dimension for each element of input 1."""
    length = as_static_shape(context.get_input_shape(1))
    return make_unknown_shape(length[0]) if length and length[0] <= _MAX_RANK else None


def get_permutation(transpose: Node, rank: int) -> tuple[int, ...]:
    perm = tuple(transpose.get_attribute("perm") or range(rank)[::-1])
    if sorted(perm) != list(range(rank)):
        raise ModelError(f"the model is invalid: {transpose} has perm {list(perm)}, but its input has rank {rank}")
    return perm


def _infer_transpose(context: InferenceContext, input_shape: Shape | None) -> Shape | None:
    if input_shape is None and "perm" in context.node.attributes:
        input_shape = make_unknown_shape(len(context.node.get_attribute("perm")))
    return input_shape and tuple(input_shape[axis] for axis in get_permutation(context.node, len(input_shape)))


def _infer_concat(context: InferenceContext, input_shape: Shape) -> Shape | None:
    shapes = [context.get_input_shape(slot) for slot in range(len(context.node.inputs))]
    axis, rank = context.node.get_attribute("axis", 1), len(input_shape)
    if not all(shape and len(shape) == rank for shape in shapes) or not -rank <= axis < rank:
        return make_unknown_shape(rank)
    dims_by_axis = list(zip(*filter(None, shapes), strict=True))
    shape = [next((dim for dim in dims if isinstance(dim, int)), dims[0]) for dims in dims_by_axis]
    shape[axis] = sum(dims_by_axis[axis])
    return tuple(shape)


def _infer_global_pool(context: InferenceContext, input_shape: Shape) -> Shape:
    return input_shape[:2] + (1,) * len(input_shape[2:])


def _infer_flatten(context: InferenceContext, input_shape: Shape | None) -> Shape:
    if input_shape is None:
        return make_unknown_shape(2)
    axis = context.node.get_attribute("axis", 1)
    return multiply_dims(input_shape[:axis]), multiply_dims(input_shape[axis:])


def _infer_expand(context: InferenceContext, input_shape: Shape) -> Shape | None:
    requested = context.get_dims("shape", 1)
    shape = _infer_rank_from_shape_input(context) if requested is None else tuple(requested)
    return None if shape is None else broadcast_shapes(input_shape, shape)


def _infer_slice(context: InferenceContext, input_shape: Shape) -> Shape:
    starts, ends, rank = context.get_dims("starts", 1), context.get_dims("ends", 2), len(input_shape)
    axes = as_static_shape(context.get_dims("axes", 3, starts and range(len(starts))))
    if axes is None or not all(-rank <= axis < rank for axis in axes):
        return make_unknown_shape(rank)
    steps = context.get_dims("steps", 4, [1] * len(axes))
    arguments = (argument or make_unknown_shape(len(axes)) for argument in (starts, ends, steps))
    shape = list(input_shape)
    for axis, start, end, step in zip(axes, *arguments, strict=False):
        shape[axis] = _infer_slice_length(shape[axis], start, end, step)
    return tuple(shape)


def _infer_slice_length(input_dim: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    integers = as_static_shape((start, end, step, input_dim))
    if integers and step != 0 and (selection := to_python_slice(*integers)):
        return len(range(integers[3])[selection])
    reaches_end = end == input_dim or (isinstance(end, int) and end >= _MIN_UNBOUNDED_END)
    return input_dim if start == 0 and step == 1 and reaches_end else SymbolicDim()


def _infer_resize(context: InferenceContext, input_shape: Shape) -> Shape:
    axes = context.node.get_attribute("axes") or range(len(input_shape))
    shape = list(input_shape)
    for axis, dim in zip(axes, _infer_resized_dims(context, [input_shape[axis] for axis in axes]), strict=False):
        shape[axis] = dim
    return tuple(shape)


def _infer_resized_dims(context: InferenceContext, input_dims: list[Dim]) -> Shape:
    node, unknown = context.node, make_unknown_shape(len(input_dims))
    if node.get_optional_input(3):
        is_stretched = node.get_attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
        return (is_stretched and context.get_dims("sizes", 3)) or unknown
    scales_input = node.get_optional_input(2) or node.get_optional_input(1)
    tensor = context.constants(scales_input) if scales_input else None
    scales = tensor.to_numpy().ravel().tolist() if tensor else node.get_attribute("scales", ())
    if len(scales) != len(input_dims) or node.get_attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        return unknown
    return tuple(map(_scale_dim, input_dims, scales, strict=True))


def _scale_dim(dim: Dim, scale: float) -> Dim:
    """Return `dim * scale` if `scale` is an integer or a power of two. Runtimes round other products differently."""
    if not 0 < scale < math.inf:
        return SymbolicDim()
    numerator, denominator = scale.as_integer_ratio()
    return dim * numerator // denominator if 1 in (numerator, denominator) else SymbolicDim()


def _infer_if(context: InferenceContext) -> list[TensorType]:
    branch_types = [list(map(context.get_type, body.outputs)) for body in context.node.bodies]
    return list(map(_join_types, *branch_types, strict=False)) if len(branch_types) == 2 else []


def _join_types(first: TensorType, second: TensorType) -> TensorType:
    """Return the most specific type that describes both arguments."""
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return TensorType(first.dtype)
    shape = tuple(a if a == b else SymbolicDim() for a, b in zip(first.shape, second.shape, strict=True))
    return TensorType(first.dtype, shape)


def _infer_sequence_at(context: InferenceContext) -> list[TensorType]:
    sequence_slice = resolve_sequence_slice(context.node, context.get_type, context.constants)
    return [sequence_slice.get_type()] if sequence_slice else []


def _infer_comparison(context: InferenceContext) -> list[TensorType]:
    return [TensorType(to_numpy_dtype(onnx.TensorProto.BOOL), _infer_elementwise(context, ()))]


def _infer_dequantize(context: InferenceContext) -> list[TensorType]:
    node = context.node
    dtype = to_numpy_dtype(node.get_attribute("output_dtype", 0)) or context.get_type(node.get_input(1)).dtype
    return [TensorType(dtype, context.get_input_shape(0))]


def _infer_quantize(context: InferenceContext) -> list[TensorType]:
    zero_point = context.node.get_optional_input(2)
    default_dtype = to_numpy_dtype(context.node.get_attribute("output_dtype") or onnx.TensorProto.UINT8)
    return [TensorType(context.get_type(zero_point).dtype if zero_point else default_dtype, context.get_input_shape(0))]


def _infer_shape_with_onnx(context: InferenceContext) -> Shape | None:
    output_types = _infer_with_onnx(context)
    return output_types[0].shape if output_types else None


def _infer_with_onnx(context: InferenceContext) -> list[TensorType]:
    try:
        output_types = run_onnx_inference(context)
    except ONNX_ERRORS:
        return []
    input_shape = context.get_input_shape(0)
    if context.node.op in _POOL_OPS and input_shape:  # a MaxPool that also outputs its indices
        return [output_type._replace(shape=_infer_pool(context, input_shape)) for output_type in output_types]
    return output_types


def run_onnx_inference(context: InferenceContext) -> list[TensorType]:
    """Return the output types by onnx's inference. Raise one of ONNX_ERRORS if the node is unknown or invalid."""
    node = context.node
    inputs = {str(slot): value for slot, value in enumerate(node.inputs) if value}
    input_types = {name: context.get_type(value) for name, value in inputs.items()}
    if node.bodies or any(input_type.dtype is None for input_type in input_types.values()):
        return []
    proto = _make_proto_with_slot_names(node)
    inferred = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(node.op, context.opset),
        proto,
        {name: _to_type_proto(input_type) for name, input_type in input_types.items()},
        _collect_input_data(context, inputs),
        opset_imports=[helper.make_opsetid("", context.opset)],
    )
    return _from_type_protos([inferred.get(name, onnx.TypeProto()) for name in proto.output], input_types)


def _make_proto_with_slot_names(node: Node) -> onnx.NodeProto:
    """Name each tensor after its slot. The names in `node.proto` are stale until the edits are saved."""
    inputs = [str(slot) if value else "" for slot, value in enumerate(node.inputs)]
    outputs = [f"output{slot}" if value else "" for slot, value in enumerate(node.outputs)]
    return onnx.NodeProto(op_type=node.op, input=inputs, output=outputs, attribute=node.proto.attribute)


def _collect_input_data(context: InferenceContext, inputs: dict[str, Value]) -> dict[str, onnx.TensorProto]:
    """Return the constant integer scalars and vectors in `inputs`, which may be shapes or axes."""
    input_data = {}
    for name, value in inputs.items():
        dtype, shape = context.get_type(value)
        if dtype is None or dtype.kind != "i" or as_static_shape(shape) is None or len(shape or ()) > 1:
            continue
        tensor = context.constants(value)
        if tensor is not None and tensor.nbytes <= _MAX_INPUT_DATA_BYTES:
            input_data[name] = numpy_helper.from_array(tensor.to_numpy())
    return input_data


def _to_type_proto(tensor_type: TensorType) -> onnx.TypeProto:
    dtype, shape = tensor_type
    assert dtype is not None
    dims = None if shape is None else [dim if isinstance(dim, int) else repr(dim) for dim in shape]
    return helper.make_tensor_type_proto(to_onnx_dtype(dtype), dims)


def _from_type_protos(protos: list[onnx.TypeProto], input_types: dict[str, TensorType]) -> list[TensorType]:
    """Convert `protos`. A dim_param that names a symbol of `input_types` becomes that symbol."""
    symbols = {repr(dim): dim for input_type in input_types.values() for dim in input_type.shape or ()}

    def convert(proto: onnx.TypeProto.Tensor) -> TensorType:
        dims = (d.dim_value if d.dim_value > 0 else symbols.get(d.dim_param) or SymbolicDim() for d in proto.shape.dim)
        return TensorType(to_numpy_dtype(proto.elem_type), tuple(dims) if proto.HasField("shape") else None)

    return [convert(proto.tensor_type) for proto in protos]


type _ShapeRule = Callable[[InferenceContext, Any], Shape | None]  # takes the shape of input 0, and keeps its dtype

_TYPE_RULES = {
    "If": _infer_if,
    "SequenceAt": _infer_sequence_at,
    **dict.fromkeys(("QuantizeLinear", "com.microsoft.QuantizeLinear"), _infer_quantize),
    **dict.fromkeys(("DequantizeLinear", "com.microsoft.DequantizeLinear"), _infer_dequantize),
    **dict.fromkeys(("GreaterOrEqual", "LessOrEqual"), _infer_comparison),
}
_POOL_OPS = ("AveragePool", "LpPool", "MaxPool")
_SHAPE_PRESERVING_OPS = (
    "BatchNormalization Clip Dropout Elu Erf Exp Gelu GroupNormalization HardSigmoid HardSwish Identity LeakyRelu "
    "Log MeanVarianceNormalization Neg PRelu Reciprocal Relu Sigmoid Softmax Softplus Sqrt Tanh"
).split()
_UNKNOWN_RANK_RULES: dict[str, _ShapeRule] = {  # these accept an input shape of None
    **dict.fromkeys(("Conv", "ConvTranspose"), _infer_convolution),
    **dict.fromkeys(("Gemm", "MatMul"), _infer_matrix_product),
    "Reshape": _infer_reshape,
    "Flatten": _infer_flatten,
    "Transpose": _infer_transpose,
}
_SHAPE_RULES: dict[str, _ShapeRule] = {
    **_UNKNOWN_RANK_RULES,
    **dict.fromkeys(_SHAPE_PRESERVING_OPS, lambda context, input_shape: input_shape),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Sum"), _infer_elementwise),
    **dict.fromkeys(_POOL_OPS, _infer_pool),
    **dict.fromkeys(("Resize", "Upsample"), _infer_resize),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _infer_global_pool),
    "Concat": _infer_concat,
    "Expand": _infer_expand,
    "Slice": _infer_slice,
}
