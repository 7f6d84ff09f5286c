"""Resolve a tensor's external data, and reject locations outside the model's directory."""

import os
from pathlib import Path

from onnx import TensorProto

from bnfold.errors import ModelError
from bnfold.storage import paths
from bnfold.storage.model import StoredModel, get_byte_size
from bnfold.storage.payloads import SMALL_TENSOR_BYTES, FileRangePayload, SourceFile, make_read_error

_MAX_DIGITS = 19  # of a 64-bit offset


def attach_external_data(tensor: TensorProto, model: StoredModel, path: Path | None, inline: bool = False) -> None:
    """Replace the external data fields of `tensor` with a payload reference, or with the data if small or `inline`."""
    if path is None:
        raise _make_data_error(f"tensor '{tensor.name}' has external data that is not loaded: pass the model's path")
    payload = _resolve_file_range(tensor, model, path)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    is_loaded = inline or payload.nbytes < SMALL_TENSOR_BYTES
    tensor.raw_data = payload.read_bytes() if is_loaded else model.add_payload(payload)


def _resolve_file_range(tensor: TensorProto, model: StoredModel, model_path: Path) -> FileRangePayload:
    """Return the byte range that `tensor` refers to, and register its file in `model.data_files`."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = os.fsdecode(entries.get("location", ""))  # protobuf returns bytes for a string that is not UTF-8
    if location not in model.data_files:
        model.data_files[location] = _open_data_file(location, model_path)
        model.size += model.data_files[location].size
    file = model.data_files[location]
    offset = _parse_integer(entries.get("offset") or "0", tensor)
    # As in onnxruntime, a length that is 0 or absent means the tensor's size.
    length = _parse_integer(entries.get("length") or "0", tensor) or _parse_integer(str(get_byte_size(tensor)), tensor)
    if offset + length > file.size:
        raise ModelError(
            f"data file '{location}' is truncated: it has {file.size} bytes, but tensor '{tensor.name}' "
            f"ends at byte {offset + length}; copy the file again",
            code="truncated",
        )
    return FileRangePayload(file, offset, length)


def _parse_integer(text: str | bytes, tensor: TensorProto) -> int:
    if isinstance(text, bytes) or not text.isdecimal() or len(text) > _MAX_DIGITS:
        raise _make_data_error(f"tensor '{tensor.name}' has the invalid external data offset or length {text[:24]!r}")
    return int(text)


def _open_data_file(location: str, model_path: Path) -> SourceFile:
    if not location or "\0" in location:
        raise _make_data_error(f"{model_path} has the invalid external data location {location!r}: export it again")
    path = model_path.parent / location
    try:
        if Path(location).is_absolute() or not _is_in_model_directory(path, model_path):
            raise _make_data_error(
                f"external data location '{location}' is absolute or resolves outside the directory of {model_path}: "
                "save the model and its data in one directory"
            )
        if not path.is_file():
            raise _make_data_error(f"data file '{location}' is missing from the directory of {model_path}")
        return SourceFile(path)
    except OSError as error:
        raise make_read_error(path, error) from None


def _is_in_model_directory(data_path: Path, model_path: Path) -> bool:
    """Return whether `data_path` is under the directory of `model_path`, after resolving symbolic links."""
    target = paths.resolve_links(data_path)
    if target.is_relative_to(paths.resolve_links(model_path.parent)):
        return True
    # In a download cache, the model and its data are both links into one directory of blobs.
    return data_path.is_symlink() and target.parent == paths.resolve_links(model_path).parent


def _make_data_error(message: str) -> ModelError:
    return ModelError(message, code="external-data")
