"""Lay out a `StoredModel` as one or two files, and stream it to disk."""

import io
import itertools
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from onnx import ModelProto
from onnx.checker import MAXIMUM_PROTOBUF

from bnfold.errors import OutputError
from bnfold.storage import text_formats, wire
from bnfold.storage.model import REFERENCE_PREFIX, StoredModel, copy_proto
from bnfold.storage.paths import is_utf8
from bnfold.storage.payloads import RAW_DATA, Bytes, Payload

_PAGE_BYTES = 4096
_CACHE_LINE_BYTES = 64
_BATCH_BYTES = 1 << 20
_MAX_PENDING_BATCHES = 3  # computed but not yet written

type ProgressCallback = Callable[[float], None]  # takes the fraction of the current file that is written


class FileLayout:
    """The segments of the model file `name` (`main`) and of its external data file (`data`, which may be empty)."""

    def __init__(self, model: StoredModel, name: str) -> None:
        self.name = name
        self.main = [] if model.data_files else _plan_single_file(model)
        self.data: list[wire.Segment] = []
        if model.data_files or wire.sum_sizes(self.main) > MAXIMUM_PROTOBUF:
            self.main, self.data = _plan_external_data(model, get_data_filename(name))
        if format_name := text_formats.get_text_format(Path(name)):
            proto = ModelProto.FromString(wire.join_segments(self.main))
            self.main = [text_formats.serialize_text_model(proto, format_name)]
        self.size = wire.sum_sizes(self.main + self.data)

    def write(self, directory: Path, durable: bool = False, progress: ProgressCallback = lambda fraction: None) -> Path:
        """Write the files into `directory`, and return the path of the model file.

        With `durable`, writeback starts after every batch, which shortens the fsync that the caller will do.
        """
        if self.data:
            _write_segments(self.data, directory / get_data_filename(self.name), durable, progress)
        _write_segments(self.main, directory / self.name, durable, progress)
        return directory / self.name


def get_data_filename(model_filename: str) -> str:
    return f"{model_filename}.data"


def _plan_single_file(model: StoredModel) -> list[wire.Segment]:
    """Return the encoding of `model.proto`, with every reference replaced by its payload."""
    encoded = model.proto.SerializeToString()
    file = io.BytesIO(encoded)

    def iter_fields_with_references(start: int, stop: int) -> Iterator[wire.WireField]:
        for field in wire.iter_fields(file, start, stop, min_size=len(REFERENCE_PREFIX)):
            if encoded.find(REFERENCE_PREFIX, field.value_start, field.stop) >= 0:
                yield field

    def insert_payload(tensor: wire.WireField) -> list[wire.Segment]:
        for field in wire.iter_fields(file, tensor.value_start, tensor.stop, min_size=len(REFERENCE_PREFIX)):
            payload = model.get_payload(encoded[field.value_start : field.stop]) if field.number == RAW_DATA else None
            if payload is not None:
                prefix, suffix = encoded[tensor.value_start : field.start], encoded[field.stop : tensor.stop]
                if payload.field != RAW_DATA:
                    prefix, suffix = _split_at_field(prefix + suffix, payload.field)
                return [prefix + wire.encode_header(payload.field, payload.nbytes), payload, suffix]
        return []

    return wire.splice_tensors(file, len(encoded), iter_fields_with_references, insert_payload)


def _split_at_field(message: bytes, number: int) -> tuple[bytes, bytes]:
    """Split `message` where protobuf, which orders fields by number, would write the field `number`."""
    fields = wire.iter_fields(io.BytesIO(message), 0, len(message))
    offset = next((field.start for field in fields if field.number > number), len(message))
    return message[:offset], message[offset:]


def _plan_external_data(model: StoredModel, location: str) -> tuple[list[wire.Segment], list[wire.Segment]]:
    """Return the segments of the model file, and those of a data file named `location` that holds the payloads."""
    if not is_utf8(location):
        raise OutputError(f"the data file name {location} is not UTF-8, which ONNX requires: choose another name")
    data_segments: list[wire.Segment] = []
    data_size = 0

    def allocate_range(payload: Payload) -> tuple[str, int]:
        nonlocal data_size
        alignment = _PAGE_BYTES if payload.nbytes > 16 * _PAGE_BYTES else _CACHE_LINE_BYTES  # so runtimes can mmap it
        padding = -data_size % alignment
        data_segments.extend([bytes(padding), payload])
        offset = data_size + padding
        data_size = offset + payload.nbytes
        return location, offset

    proto = copy_proto(model.proto)
    model.set_external_data(proto, allocate_range)
    return [proto.SerializeToString()], data_segments


def _write_segments(segments: list[wire.Segment], path: Path, durable: bool, progress: ProgressCallback) -> None:
    """Compute the payloads in this thread while a second thread writes them to `path`.

    concurrent.futures is not used because importing it would add a twentieth to the time of a short command.
    """
    batches: queue.Queue[list[Bytes] | None] = queue.Queue(_MAX_PENDING_BATCHES)
    errors: list[Exception] = []

    def write_batches() -> None:
        for batch in iter(batches.get, None):
            try:
                _append(file, batch, durable)
            except Exception as error:
                errors.append(error)

    with path.open("xb") as file:
        thread = threading.Thread(target=write_batches, daemon=True)
        thread.start()
        try:
            for batch, fraction in itertools.takewhile(lambda _: not errors, _iter_batches(segments)):
                batches.put(batch)
                progress(fraction)
        finally:
            batches.put(None)
            thread.join()
    if errors:
        raise errors[0]


def _iter_batches(segments: list[wire.Segment]) -> Iterator[tuple[list[Bytes], float]]:
    """Yield lists of chunks, each with the fraction of the file that it completes."""
    batch: list[Bytes] = []
    batch_start, offset, total_size = 0, 0, wire.sum_sizes(segments)
    for segment in segments:
        for chunk in [segment] if isinstance(segment, bytes) else segment.iter_chunks():
            if offset - batch_start >= _BATCH_BYTES:
                yield batch, offset / total_size
                batch, batch_start = [], offset
            batch.append(chunk)
            offset += len(chunk)
    yield batch, 1.0


def _append(file: BinaryIO, batch: list[Bytes], durable: bool) -> None:
    start = file.tell()
    file.writelines(batch)
    if durable and sys.platform == "linux":
        # This starts writeback without waiting for it. Pages that are under writeback stay in the page cache.
        os.posix_fadvise(file.fileno(), start, file.tell() - start, os.POSIX_FADV_DONTNEED)
