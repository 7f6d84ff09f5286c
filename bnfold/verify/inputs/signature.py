"""The declared names, types and shapes of a model's inputs and outputs."""

from collections.abc import Mapping, Sequence

from onnx import TensorProto, TypeProto, ValueInfoProto

from bnfold.errors import UsageError
from bnfold.ir.tensors import FLOAT_DTYPES, DType, to_numpy_dtype
from bnfold.verify.partition.model import IndexedModel

type Dims = list[int | str]  # a string is a dynamic size: its name, or "?"
type InputInfos = Mapping[str, ValueInfoProto]


def get_declared_dims(info: ValueInfoProto) -> Dims | None:
    """Return None if no rank is declared. As in onnxruntime, a `dim_value` of 0 is static and -1 is dynamic."""
    tensor_type = info.type.tensor_type
    dims: Dims = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in tensor_type.shape.dim
    ]
    return dims if tensor_type.HasField("shape") else None


def get_declared_dtype(info: ValueInfoProto) -> DType | None:
    """Return None if the value is not a tensor that numpy can hold."""
    return to_numpy_dtype(info.type.tensor_type.elem_type)


def are_dims_compatible(first: Sequence[int | str], second: Sequence[int | str]) -> bool:
    if len(first) != len(second):
        return False
    return all(a == b or isinstance(a, str) or isinstance(b, str) for a, b in zip(first, second, strict=True))


def validate_shape(info: ValueInfoProto, shape: Sequence[int]) -> None:
    dims = get_declared_dims(info)
    if dims is not None and not are_dims_compatible(dims, shape):
        raise UsageError(f"input '{info.name}' must have shape {_format_dims(dims)}, got {_format_dims(shape)}")


def resolve_input_name(name: str, infos: InputInfos) -> str:
    """An option may omit `NAME=` if the model has one input."""
    return next(iter(infos)) if not name and len(infos) == 1 else name


def format_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name} {_format_dims(shape)}" for name, shape in shapes.items()) or "no inputs"


def merge_input_infos(original: IndexedModel, candidate: IndexedModel) -> InputInfos:
    """Return the inputs of `original`, with every size made static that is static in `candidate`."""
    infos = {}
    for first, second in zip(original.stored.proto.graph.input, candidate.stored.proto.graph.input, strict=True):
        info = infos[first.name] = ValueInfoProto(name=first.name, type=first.type)
        shape, candidate_dims = info.type.tensor_type.shape, get_declared_dims(second)
        if get_declared_dims(first) is None and candidate_dims is not None:
            shape.CopyFrom(second.type.tensor_type.shape)
        for dim, candidate_dim in zip(shape.dim, candidate_dims or (), strict=False):
            if isinstance(candidate_dim, int):
                dim.dim_value = candidate_dim
    return infos


def find_signature_mismatch(
    original: IndexedModel, candidate: IndexedModel, by_position: bool, allow_float_casts: bool = False
) -> str | None:
    """Describe the first difference between the inputs or outputs of two models, if there is one.

    Args:
        original: The reference model.
        candidate: The model to compare with it.
        by_position: Ignore names, and accept a static input size for a dynamic one.
        allow_float_casts: Accept one floating-point dtype for another.
    """
    first, second = original.stored.proto.graph, candidate.stored.proto.graph
    for role, expected, actual in ("input", first.input, second.input), ("output", first.output, second.output):
        expected_names, actual_names = [info.name for info in expected], [info.name for info in actual]
        if len(expected) != len(actual) or (expected_names != actual_names and not by_position):
            hint = "; --by-position ignores names" if len(expected) == len(actual) else ""
            return f"the {role}s are {expected_names} in the original but {actual_names} in the other model{hint}"
        for a, b in zip(expected, actual, strict=True):
            is_castable = allow_float_casts and {get_declared_dtype(a), get_declared_dtype(b)} <= set(FLOAT_DTYPES)
            is_type_equal = is_castable or _format_type(a.type) == _format_type(b.type)
            if not (is_type_equal and _are_shapes_equal(a, b, is_strict=role == "input" and not by_position)):
                return f"{role} '{a.name}' is {_describe(a)} in the original but {_describe(b)} in the other model"
    return None


def _are_shapes_equal(a: ValueInfoProto, b: ValueInfoProto, is_strict: bool) -> bool:
    """An input's shape restricts what a caller may pass. An output's is an annotation, which tools may refine."""
    first, second = get_declared_dims(a), get_declared_dims(b)
    if first is None or second is None:
        return first == second or not is_strict
    return are_dims_compatible(first, second) and (not is_strict or list(map(type, first)) == list(map(type, second)))


def _describe(info: ValueInfoProto) -> str:
    dims = get_declared_dims(info)
    return _format_type(info.type) + ("" if dims is None else _format_dims(dims))


def _format_type(proto: TypeProto) -> str:
    match proto.WhichOneof("value"):
        case "tensor_type":
            return _format_element_type(proto.tensor_type.elem_type)
        case "sequence_type":
            return f"sequence({_format_type(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_format_type(proto.optional_type.elem_type)})"
        case "map_type":
            return f"map({_format_element_type(proto.map_type.key_type)}, {_format_type(proto.map_type.value_type)})"
        case field_name:
            return field_name or "untyped"


def _format_element_type(element_type: int) -> str:
    is_known = element_type in TensorProto.DataType.values()
    name = TensorProto.DataType.Name(element_type).lower() if is_known else f"type {element_type}"
    return {"float": "float32", "double": "float64"}.get(name, name)


def _format_dims(dims: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, dims))}]"
