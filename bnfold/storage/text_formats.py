"""Parse and serialize ONNX's text formats. The file suffix selects the format, as in `onnx.load` and `onnx.save`."""

from pathlib import Path

from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError
from onnx import ModelProto, parser, serialization

from bnfold.errors import ModelError, OutputError
from bnfold.storage.model import TensorIndex

_FORMAT_ERRORS = (json_format.Error, text_format.Error, parser.ParseError, DecodeError, ValueError, RuntimeError)
_MAX_DETAIL_LENGTH = 200  # parsers quote the input line, which may contain an entire tensor


def get_text_format(path: Path) -> str | None:
    """Return the name of the text format that the suffix of `path` selects, or None for binary protobuf."""
    format_name = serialization.registry.get_format_from_file_extension(path.suffix)
    return None if format_name == "protobuf" else format_name


def load_text_model(path: Path, format_name: str) -> ModelProto:
    """Parse the file at `path`, without loading its external data."""
    try:
        return _parse_model(path.read_text(encoding="utf-8-sig"), format_name)
    except _FORMAT_ERRORS as error:
        raise ModelError(
            f"{path} is not an ONNX model in UTF-8 {format_name} format, which the suffix {path.suffix} selects: "
            f"{_describe_error(error)}",
            code="wrong-format",
        ) from None


def serialize_text_model(proto: ModelProto, format_name: str) -> bytes:
    """Encode `proto`. Raise OutputError if the format cannot represent it."""
    try:
        encoded: bytes = serialization.registry.get(format_name).serialize_proto(proto)
        if format_name == "onnxtxt":
            _validate_onnxtxt(proto, encoded)
    except _FORMAT_ERRORS as error:
        raise OutputError(
            f"the {format_name} format cannot represent this model ({_describe_error(error)}): write an .onnx file"
        ) from None
    return encoded


def _validate_onnxtxt(proto: ModelProto, encoded: bytes) -> None:
    """Raise if onnx's printer omitted content or wrote text that its parser rejects. The printer reports neither."""
    if any(graph.sparse_initializer for graph in TensorIndex(proto).graphs):
        raise ValueError("it has sparse initializers")
    parser.parse_model(encoded.decode())


def _parse_model(text: str, format_name: str) -> ModelProto:
    if format_name == "onnxtxt":  # its serializer makes this same call, after printing a warning
        return parser.parse_model(text)
    return serialization.registry.get(format_name).deserialize_proto(text, ModelProto())


def _describe_error(error: Exception) -> str:
    """Return the message of `error` as one line of bounded length. onnx's parser reports its message as bytes."""
    message = error.args[0].decode(errors="replace") if error.args and isinstance(error.args[0], bytes) else str(error)
    line = " ".join(message.split())
    half_length = _MAX_DETAIL_LENGTH // 2
    return line if len(line) <= _MAX_DETAIL_LENGTH else f"{line[:half_length]} ... {line[-half_length:]}"
