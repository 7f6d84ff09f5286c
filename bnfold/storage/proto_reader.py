"""Read a `StoredModel` from a ModelProto, whose large tensors become payloads and are not copied.

Serializing the ModelProto and scanning the bytes would double the memory use, and fail above 2 GiB.
"""

from typing import Any

from google.protobuf.unknown_fields import UnknownFieldSet
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from bnfold import limits
from bnfold.errors import ModelError
from bnfold.storage import wire
from bnfold.storage.model import StoredModel, get_byte_size
from bnfold.storage.payloads import LARGE_TENSOR_BYTES, MemoryPayload, Payload
from bnfold.storage.validation import make_size_error


def read_proto(proto: ModelProto, model: StoredModel) -> None:
    """Fill the empty `model` from `proto`, which is not modified."""
    _copy_message(proto, model.proto, model, depth=0)
    model.size = model.proto.ByteSize() + wire.sum_sizes(model.payloads)


def _copy_message(source: Any, target: Any, model: StoredModel, depth: int) -> None:
    if depth > limits.MAX_MESSAGE_DEPTH:
        raise ModelError(f"{model.name} {limits.NESTING_ERROR_MESSAGE}", code="limit")
    if not _may_contain_payload(source) or len(UnknownFieldSet(source)):  # only CopyFrom preserves unknown fields
        target.CopyFrom(source)
        return
    target.SetInParent()
    for field in source.DESCRIPTOR.fields:
        if field.name == "raw_data":
            target.raw_data = model.add_payload(_make_payload(source))
        elif not field.has_presence:
            _copy_repeated_field(field, source, target, model, depth)
        elif source.HasField(field.name):
            _copy_singular_field(field, source, target, model, depth)


def _copy_singular_field(field: Any, source: Any, target: Any, model: StoredModel, depth: int) -> None:
    value = getattr(source, field.name)
    if field.message_type:
        _copy_message(value, getattr(target, field.name), model, depth + 1)
    elif field.type == field.TYPE_STRING:
        _merge_string(target, field.number, value)
    else:
        setattr(target, field.name, value)


def _copy_repeated_field(field: Any, source: Any, target: Any, model: StoredModel, depth: int) -> None:
    items = getattr(source, field.name)
    if not items:
        return
    copies = getattr(target, field.name)
    if field.message_type:
        for item in items:
            _copy_message(item, copies.add(), model, depth + 1)
    elif field.type == field.TYPE_STRING:
        for item in items:
            _merge_string(target, field.number, item)
    else:
        copies.extend(items)


def _merge_string(target: Any, field_number: int, value: str | bytes) -> None:
    """Set or append a string field by parsing it. protobuf parses a string that is not UTF-8, but cannot assign it."""
    encoded = value.encode() if isinstance(value, str) else value
    target.MergeFromString(wire.encode_header(field_number, len(encoded)) + encoded)


def _may_contain_payload(message: Any) -> bool:
    """Return whether `message` is, or may contain, a tensor with at least LARGE_TENSOR_BYTES of raw_data."""
    if isinstance(message, TensorProto):
        return message.HasField("raw_data") and (get_byte_size(message) or 0) >= LARGE_TENSOR_BYTES
    if isinstance(message, NodeProto):
        return any(map(_may_contain_payload, message.attribute))
    if isinstance(message, AttributeProto):
        if message.type == AttributeProto.TENSOR:
            return _may_contain_payload(message.t)
        return message.type == AttributeProto.GRAPH
    return isinstance(message, ModelProto | GraphProto | FunctionProto)


def _make_payload(tensor: TensorProto) -> Payload:
    size = get_byte_size(tensor) or 0

    def fetch() -> bytes:
        data = tensor.raw_data  # this copies the data, so the length is not validated before the first read
        if len(data) != size:
            raise make_size_error(tensor, len(data), size, "bytes")
        return data

    return MemoryPayload(fetch, size)
