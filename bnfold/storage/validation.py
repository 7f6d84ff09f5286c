"""Checks on a parsed model that must pass before its tensors are read."""

import math

from onnx import TensorProto, helper

from bnfold.errors import ModelError
from bnfold.storage.model import StoredModel, get_byte_size


def validate_required_fields(model: StoredModel) -> None:
    """Raise ModelError if a top-level field is missing. A file that is truncated between two fields still parses."""
    if not (model.proto.HasField("graph") and model.proto.ir_version):
        raise ModelError(f"{model.name} has no graph or ir_version: it is truncated or not ONNX", code="truncated")
    if not model.proto.opset_import and model.proto.ir_version >= 3:
        raise ModelError(f"{model.name} has no opset_import, so it is probably truncated", code="truncated")


def validate_tensor_size(tensor: TensorProto, model: StoredModel) -> None:
    """Raise ModelError unless the size of the data in `tensor` matches its shape."""
    if min(tensor.dims[:], default=0) < 0:
        raise ModelError(f"tensor '{tensor.name}' has a negative dimension in {tensor.dims[:]}: export the model again")
    expected_size = get_byte_size(tensor)
    if expected_size is None:
        return
    if not tensor.HasField("raw_data"):
        _validate_value_count(tensor, expected_size)
        return
    raw_data = tensor.raw_data
    actual_size = len(model.get_payload(raw_data) or raw_data)
    if actual_size != expected_size:
        raise make_size_error(tensor, actual_size, expected_size, "bytes")


def _validate_value_count(tensor: TensorProto, byte_size: int) -> None:
    """Validate the length of a typed field, such as float_data."""
    expected_count = math.prod(tensor.dims)
    if byte_size < expected_count:
        return  # sub-byte values are packed into the entries of int32_data
    if tensor.data_type in (TensorProto.COMPLEX64, TensorProto.COMPLEX128):
        expected_count *= 2
    actual_count = len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)))
    if actual_count != expected_count:
        raise make_size_error(tensor, actual_count, expected_count, "values")


def make_size_error(tensor: TensorProto, actual: int, expected: int, unit: str) -> ModelError:
    return ModelError(
        f"tensor '{tensor.name}' has {actual} {unit}, but its shape {tensor.dims[:]} requires {expected}: "
        "export the model again"
    )
