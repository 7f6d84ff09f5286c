"""Payloads: the bytes of large tensors, which stay in their file or buffer until they are streamed."""

import functools
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from onnx import TensorProto

from bnfold.errors import ModelError
from bnfold.storage import paths

SMALL_TENSOR_BYTES = 1 << 10  # a smaller tensor is never a payload
LARGE_TENSOR_BYTES = 1 << 14  # nor is a smaller inline tensor of the input: parsing it is faster than skipping it
CHUNK_BYTES = 1 << 19  # a chunk and its float64 copy fit in a core's cache
RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER

type Bytes = bytes | memoryview


@functools.cache  # runs once per process
def raise_mmap_threshold() -> None:
    """Make glibc reuse the memory of freed chunks. Faulting in new pages for each would double the streaming time.

    glibc maps and unmaps every block that is larger than the largest one freed so far.
    """
    bytes(16 * CHUNK_BYTES)


class Payload(ABC):
    """A sequence of `nbytes` bytes that can be streamed repeatedly."""

    nbytes: int
    field = RAW_DATA  # the TensorProto field number; packed float_data and double_data have the same encoding

    def __len__(self) -> int:
        return self.nbytes

    @abstractmethod
    def iter_chunks(self, chunk_size: int = CHUNK_BYTES) -> Iterator[Bytes]:
        """Yield the bytes in order, in chunks of about `chunk_size` bytes."""

    def read_bytes(self) -> bytes:
        buffer = io.BytesIO()
        buffer.writelines(self.iter_chunks())
        return buffer.getvalue()


class SourceFile:
    """A file and its version when first opened. It holds no descriptor, as a model may have thousands of files."""

    def __init__(self, path: Path) -> None:
        self.path = paths.resolve_links(path)
        status = self.path.stat()
        self.size = status.st_size
        self.version = _get_version(status)

    def iter_chunks(self, start: int, stop: int, chunk_size: int) -> Iterator[bytes]:
        """Yield the bytes from offset `start` to `stop`. Raise ModelError if the file has changed."""
        try:
            with self.path.open("rb", buffering=SMALL_TENSOR_BYTES) as file:
                file.seek(start)
                for offset in range(start, stop, chunk_size):
                    chunk = file.read(min(chunk_size, stop - offset))
                    self._require_version(os.fstat(file.fileno()))
                    yield chunk
        except OSError as error:
            raise make_read_error(self.path, error) from None

    def require_unchanged(self) -> None:
        try:
            self._require_version(self.path.stat())
        except OSError as error:
            raise make_read_error(self.path, error) from None

    def _require_version(self, status: os.stat_result) -> None:
        if _get_version(status) != self.version:
            raise ModelError(f"{self.path} has changed since it was read", code="unreadable")


def _get_version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def make_read_error(path: Path, error: OSError) -> ModelError:
    return ModelError(f"cannot read {path}: {error.strerror}", code="unreadable")


class FileRangePayload(Payload):
    """A byte range of a file."""

    def __init__(self, file: SourceFile, offset: int, nbytes: int) -> None:
        self.file, self.offset, self.nbytes = file, offset, nbytes

    def iter_chunks(self, chunk_size: int = CHUNK_BYTES) -> Iterator[Bytes]:
        return self.file.iter_chunks(self.offset, self.offset + self.nbytes, chunk_size)

    def read_bytes(self) -> bytes:
        return b"".join(self.iter_chunks(max(1, self.nbytes)))


class MemoryPayload(Payload):
    """Bytes in the caller's memory. Every read calls `fetch` to get them."""

    def __init__(self, fetch: Callable[[], Bytes], nbytes: int) -> None:
        self.fetch, self.nbytes = fetch, nbytes

    def iter_chunks(self, chunk_size: int = CHUNK_BYTES) -> Iterator[Bytes]:
        view = memoryview(self.fetch())
        return (view[offset : offset + chunk_size] for offset in range(0, self.nbytes, chunk_size))

    def read_bytes(self) -> bytes:
        return bytes(self.fetch())


def compute_sha256(segments: Iterable[bytes | Payload]) -> str:
    """Return the hex digest of the concatenated `segments`, which are streamed."""
    import hashlib  # it takes 8 ms to import, and most commands hash nothing

    digest = hashlib.sha256()
    for segment in segments:
        for chunk in [segment] if isinstance(segment, bytes) else segment.iter_chunks():
            digest.update(chunk)
    return digest.hexdigest()
