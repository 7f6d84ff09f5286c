"""Read a `StoredModel` from a path, bytes or a ModelProto, without loading its weights.

In an encoded model, the data of large tensors is skipped and replaced by payload references. protobuf parses the rest.
"""

import functools
import io
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from bnfold import limits
from bnfold.errors import ModelError, UsageError
from bnfold.storage import external_data, paths, payloads, text_formats, validation, wire
from bnfold.storage.model import TYPED_FIELDS, StoredModel, TensorIndex
from bnfold.storage.payloads import LARGE_TENSOR_BYTES, RAW_DATA, FileRangePayload, MemoryPayload, Payload, SourceFile
from bnfold.storage.proto_reader import read_proto

ModelSource = str | os.PathLike[str] | bytes | ModelProto
type PayloadFactory = Callable[[int, int], Payload]  # takes a byte offset and a size

_MAX_TENSOR_FIELDS = 64  # a tensor with more has unpacked values, one per field
_IR_VERSION_TAG = b"\x08"  # protobuf writes this field first
_ORT_FORMAT_MESSAGE = "is in onnxruntime's .ort format, not ONNX: pass the .onnx file that it was converted from"
_OTHER_FORMAT_SIGNATURES = {
    (b"version https://git-lfs",): "is a Git LFS pointer, not the model: run `git lfs pull`",
    (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): (
        "is a zip archive or a pickle, such as a PyTorch checkpoint: export it with torch.onnx.export"
    ),
    (b"\x89HDF",): "is an HDF5 file, such as a Keras model: convert it with tf2onnx",
    (b"\x1f\x8b",): "is compressed with gzip: decompress it first",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "is an HTML page, not the model: download the raw file",
}


def get_source_path(source: ModelSource) -> Path | None:
    """Return the path of `source`, or None for a model in memory."""
    return Path(source) if isinstance(source, str | os.PathLike) else None


def read_model(source: ModelSource) -> StoredModel:
    """Read `source`. Raise ModelError if it is not a complete ONNX model."""
    payloads.raise_mmap_threshold()
    model = StoredModel()
    path = get_source_path(source)
    if path:
        _read_file(path, model)
    elif isinstance(source, bytes):
        _read_bytes(source, model)
    elif isinstance(source, ModelProto):
        read_proto(source, model)
    else:
        raise UsageError(f"a model must be a path, bytes or an onnx.ModelProto, got {type(source).__name__}")
    validation.validate_required_fields(model)
    _resolve_tensors(model, path)
    return model


def get_data_paths(path: Path, model: StoredModel) -> set[Path]:
    """Return the data files of `model`, which was read from `path`, and the symbolic links that lead to them."""
    targets = {file.path for file in model.data_files.values()}
    return targets | {paths.resolve_parent(path.parent / location) for location in model.data_files}


def list_model_files(path: Path) -> set[Path]:
    """Return the files and symbolic links that the model at `path` requires; without its data if it is unreadable."""
    model_paths = {paths.resolve_parent(path), paths.resolve_links(path)}
    try:
        return model_paths | get_data_paths(path, read_model(path))
    except ModelError:
        return model_paths


def _read_file(path: Path, model: StoredModel) -> None:
    model.name = str(path)
    if path.exists() and not path.is_file():
        file_type = "a directory" if path.is_dir() else "a pipe or a device"
        raise ModelError(f"{path} is {file_type}, not a regular file", code="unreadable")
    if path.suffix.lower() == ".ort":
        raise ModelError(f"{path} {_ORT_FORMAT_MESSAGE}", code="wrong-format")
    try:
        model.file = SourceFile(path)
        if format_name := text_formats.get_text_format(path):
            read_proto(text_formats.load_text_model(path, format_name), model)
        else:
            with path.open("rb", buffering=wire.READ_BUFFER_BYTES) as file:
                scan_model(file, model.file.size, model, functools.partial(FileRangePayload, model.file))
    except OSError as error:
        raise payloads.make_read_error(path, error) from None
    model.size = model.file.size


def _read_bytes(encoded: bytes, model: StoredModel) -> None:
    def make_payload(offset: int, size: int) -> Payload:
        return MemoryPayload(lambda: memoryview(encoded)[offset : offset + size], size)

    model.size = len(encoded)
    scan_model(io.BytesIO(encoded), len(encoded), model, make_payload)


def _resolve_tensors(model: StoredModel, path: Path | None) -> None:
    """Attach external data, validate the size of every dense tensor, and set `model.has_subgraphs`."""
    index = TensorIndex(model.proto)
    model.has_subgraphs = len(index.graphs) > 1
    for tensor in index.tensors:
        if tensor.data_location == TensorProto.EXTERNAL:
            external_data.attach_external_data(tensor, model, path)
        validation.validate_tensor_size(tensor, model)
    for sparse in (sparse for graph in index.graphs for sparse in graph.sparse_initializer):
        for tensor in sparse.values, sparse.indices:
            if tensor.data_location == TensorProto.EXTERNAL:
                external_data.attach_external_data(tensor, model, path, inline=True)


def scan_model(file: BinaryIO, size: int, model: StoredModel, make_payload: PayloadFactory) -> None:
    """Parse the `size` bytes of `file` into the empty `model`."""
    if not size:
        raise ModelError(f"{model.name} is empty", code="truncated")

    def extract_payload(tensor: wire.WireField) -> list[wire.Segment]:
        data = _find_data_field(tensor, file)
        if data is None:
            return []
        payload = make_payload(data.value_start, data.stop - data.value_start)
        payload.field = data.number
        reference = model.add_payload(payload)
        prefix = wire.read_range(file, tensor.value_start, data.start)
        suffix = wire.read_range(file, data.stop, tensor.stop)
        return [prefix, wire.encode_header(RAW_DATA, len(reference)), reference, suffix]

    iter_large_fields = functools.partial(wire.iter_fields, file, min_size=LARGE_TENSOR_BYTES)
    try:
        segments = wire.splice_tensors(file, size, iter_large_fields, extract_payload)
        model.proto.ParseFromString(wire.join_segments(segments))
    except wire.FramingError, DecodeError:
        raise _diagnose_parse_failure(file, size, model.name) from None


def _find_data_field(tensor: wire.WireField, file: BinaryIO) -> wire.WireField | None:
    """Return the field with the data of `tensor` if it is large and contiguous. protobuf parses other encodings."""
    fields = list(itertools.islice(wire.iter_fields(file, tensor.value_start, tensor.stop), _MAX_TENSOR_FIELDS))
    data_fields = [field for field in fields if field.number == RAW_DATA or field.number in TYPED_FIELDS]
    if fields[-1].stop < tensor.stop or len(data_fields) != 1:
        return None
    (data,) = data_fields
    is_large = data.stop - data.value_start >= LARGE_TENSOR_BYTES
    return data if is_large and data.wire_type == wire.LENGTH_DELIMITED else None


def _diagnose_parse_failure(file: BinaryIO, size: int, name: str) -> ModelError:
    """Return the error that explains why `file` does not parse."""
    head = wire.read_range(file, 0, 32)
    for signatures, message in _OTHER_FORMAT_SIGNATURES.items():
        if head.startswith(signatures):
            return ModelError(f"{name} {message}", code="wrong-format")
    if head[4:8] == b"ORTM":  # the FlatBuffers file identifier
        return ModelError(f"{name} {_ORT_FORMAT_MESSAGE}", code="wrong-format")
    if not head.startswith(_IR_VERSION_TAG):
        hint = "a text format requires its lowercase suffix, such as .textproto"
        return ModelError(f"{name} is not an ONNX model in binary format; {hint}", code="wrong-format")
    try:  # protobuf does not report why it failed, so traverse the small messages too
        wire.splice_tensors(file, size, functools.partial(wire.iter_fields, file), lambda tensor: [])
    except wire.TooDeepError:
        return ModelError(f"{name} {limits.NESTING_ERROR_MESSAGE}", code="limit")
    except wire.TruncatedError:
        return ModelError(f"{name} is truncated: copy or export it again", code="truncated")
    except wire.FramingError:
        pass
    return ModelError(f"{name} is corrupt: copy or export it again")
