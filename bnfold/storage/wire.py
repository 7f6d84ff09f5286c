"""The subset of protobuf's wire format that is needed to replace tensor data in an encoded model.

A message is a sequence of fields. Each starts with a varint tag (number << 3 | wire_type), which for a nested
message or a byte string is followed by a varint length. Resizing a tensor changes the length of every enclosing field.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, NamedTuple

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from bnfold import limits
from bnfold.storage.payloads import Payload

_VARINT, LENGTH_DELIMITED = 0, 2
_START_GROUP, _END_GROUP = 3, 4  # ONNX has no groups, but they are valid as unknown fields
_FIXED_VALUE_SIZES = {1: 8, 5: 4, _START_GROUP: 0, _END_GROUP: 0}  # by wire type
_ONE_BYTE_TAGS = frozenset(number << 3 | kind for number in range(1, 16) for kind in (_VARINT, LENGTH_DELIMITED))
_MAX_VARINT_BYTES = 10
_MAX_HEADER_BYTES = 2 * _MAX_VARINT_BYTES
READ_BUFFER_BYTES = 4096  # a larger buffer would read much of each skipped tensor

# For each message type, the fields that can contain a dense tensor, with their message types.
_TENSOR_PATHS: dict[type, dict[int, type]] = {
    ModelProto: {ModelProto.GRAPH_FIELD_NUMBER: GraphProto, ModelProto.FUNCTIONS_FIELD_NUMBER: FunctionProto},
    GraphProto: {GraphProto.NODE_FIELD_NUMBER: NodeProto, GraphProto.INITIALIZER_FIELD_NUMBER: TensorProto},
    FunctionProto: {
        FunctionProto.NODE_FIELD_NUMBER: NodeProto,
        FunctionProto.ATTRIBUTE_PROTO_FIELD_NUMBER: AttributeProto,
    },
    NodeProto: {NodeProto.ATTRIBUTE_FIELD_NUMBER: AttributeProto},
    AttributeProto: {
        AttributeProto.T_FIELD_NUMBER: TensorProto,
        AttributeProto.TENSORS_FIELD_NUMBER: TensorProto,
        AttributeProto.G_FIELD_NUMBER: GraphProto,
        AttributeProto.GRAPHS_FIELD_NUMBER: GraphProto,
    },
}

type Segment = bytes | Payload


class FramingError(Exception):
    """The bytes are not a protobuf message."""


class TruncatedError(FramingError):
    """A field extends past the end of its enclosing message."""


class TooDeepError(FramingError):
    """Messages are nested deeper than MAX_MESSAGE_DEPTH."""


class WireField(NamedTuple):
    """An encoded field. Its header begins at offset `start`, and its value spans `value_start` to `stop`."""

    number: int
    wire_type: int
    start: int
    value_start: int
    stop: int


def iter_fields(file: BinaryIO, start: int, stop: int, min_size: int = 0) -> Iterator[WireField]:
    """Yield the fields from offset `start` to `stop` whose value has at least `min_size` bytes. A group is a field."""
    buffer, buffer_start, last_header_start = b"", start, -1
    while start < stop:
        if start > last_header_start:  # the header may extend past the buffer
            buffer, buffer_start = read_range(file, start, start + READ_BUFFER_BYTES), start
            last_header_start = start + len(buffer) - _MAX_HEADER_BYTES
        tag, size, header_end = _parse_header(buffer, start - buffer_start)
        value_start = buffer_start + header_end
        wire_type = tag & 7
        if wire_type == _START_GROUP:
            size = _find_group_end(file, value_start) - value_start
        elif wire_type == _END_GROUP:
            raise FramingError
        if value_start + size > stop:
            raise TruncatedError
        if size >= min_size:
            yield WireField(tag >> 3, wire_type, start, value_start, value_start + size)
        start = value_start + size


def _find_group_end(file: BinaryIO, offset: int) -> int:
    """Return the offset after the end tag of the group whose first field is at `offset`."""
    file_size, depth = file.seek(0, os.SEEK_END), 1
    while depth:
        tag, size, header_size = _parse_header(read_range(file, offset, offset + _MAX_HEADER_BYTES), 0)
        depth += (tag & 7 == _START_GROUP) - (tag & 7 == _END_GROUP)
        offset += header_size + size
        if offset > file_size:
            raise TruncatedError
    return offset


def _parse_header(buffer: bytes, offset: int) -> tuple[int, int, int]:
    """Return the tag of the field at `offset`, the size of its value, and the offset of its value."""
    if offset + 2 < len(buffer) and (tag := buffer[offset]) in _ONE_BYTE_TAGS:  # fast path for varints of 1 or 2 bytes
        if (low := buffer[offset + 1]) < 128:
            return (tag, low, offset + 2) if tag & 7 else (tag, 1, offset + 1)
        if (high := buffer[offset + 2]) < 128:
            return (tag, low & 127 | high << 7, offset + 3) if tag & 7 else (tag, 2, offset + 1)
    tag, offset = _parse_varint(buffer, offset)
    wire_type = tag & 7
    if tag < 8:  # field number 0 is invalid
        raise FramingError
    if wire_type == LENGTH_DELIMITED:
        size, offset = _parse_varint(buffer, offset)
        return tag, size, offset
    if wire_type == _VARINT:
        _, end = _parse_varint(buffer, offset)
        return tag, end - offset, offset
    if wire_type in _FIXED_VALUE_SIZES:
        return tag, _FIXED_VALUE_SIZES[wire_type], offset
    raise FramingError


def _parse_varint(buffer: bytes, offset: int) -> tuple[int, int]:
    """Return the varint at `offset` and its end offset. Each byte has 7 bits, lowest first, and a continuation bit."""
    value = length = 0
    for byte in buffer[offset : offset + _MAX_VARINT_BYTES]:
        value |= (byte & 127) << 7 * length
        length += 1
        if byte < 128:
            return value, offset + length
    raise TruncatedError if length < _MAX_VARINT_BYTES else FramingError


def encode_header(field_number: int, size: int) -> bytes:
    """Return the tag and length of a length-delimited field whose value has `size` bytes."""
    encoded = bytearray()
    for value in field_number << 3 | LENGTH_DELIMITED, size:
        while value > 127:
            encoded.append(value & 127 | 128)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def read_range(file: BinaryIO, start: int, stop: int) -> bytes:
    file.seek(start)
    return file.read(stop - start)


def sum_sizes(segments: Iterable[Segment]) -> int:
    return sum(map(len, segments))


def join_segments(segments: Iterable[Segment]) -> bytes:
    return b"".join(segment if isinstance(segment, bytes) else segment.read_bytes() for segment in segments)


def splice_tensors(
    file: BinaryIO,
    size: int,
    select_fields: Callable[[int, int], Iterable[WireField]],
    edit_tensor: Callable[[WireField], list[Segment]],
) -> list[Segment]:
    """Return the model in the `size` bytes of `file`, with tensors replaced and the enclosing lengths updated.

    `select_fields(start, stop)` yields the fields of a message that may contain a tensor to replace.
    `edit_tensor(field)` returns the tensor's new encoding, or an empty list to leave it unchanged.
    """

    def edit_message(message_type: type, start: int, stop: int, depth: int) -> list[Segment]:
        if depth > limits.MAX_MESSAGE_DEPTH:
            raise TooDeepError
        segments: list[Segment] = []
        copied_until = start
        for field in select_fields(start, stop):
            field_type = _TENSOR_PATHS[message_type].get(field.number)
            if field_type is None or field.wire_type != LENGTH_DELIMITED:
                continue
            if field_type is TensorProto:
                new_value = edit_tensor(field)
            else:
                new_value = edit_message(field_type, field.value_start, field.stop, depth + 1)
            if new_value:
                header = encode_header(field.number, sum_sizes(new_value))
                segments += [read_range(file, copied_until, field.start), header, *new_value]
                copied_until = field.stop
        if segments:
            segments.append(read_range(file, copied_until, stop))
        return segments

    return edit_message(ModelProto, 0, size, 0) or [read_range(file, 0, size)]
