"""Read .npy, .npz and .pb files, and directories of them. Pickles are never loaded."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from bnfold.errors import UsageError
from bnfold.ir.tensors import Array


def read_file(path: Path) -> Any:
    """Return a file's only array, or a dict of its arrays. An .npy file is memory-mapped: see `read_rows`."""
    try:
        if path.suffix.lower() == ".pb":
            return onnx.numpy_helper.to_array(onnx.load_tensor(path), str(path.parent))
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        with content:
            arrays = dict(content)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except ValueError, TypeError, KeyError, EOFError, MemoryError, zipfile.BadZipFile, DecodeError:
        raise UsageError(f"{path} is not a complete .npy, .npz or .pb file; pickles are never loaded") from None
    return arrays["arr_0"] if list(arrays) == ["arr_0"] else arrays


def read_rows(array: Array, rows: Any) -> Array:
    """Return `array[rows]` in memory. A file is mapped anew, so that the pages read earlier are not kept resident."""
    if isinstance(array, np.memmap):
        return np.array(read_file(Path(str(array.filename)))[rows])
    return np.asarray(array[rows])


def read_directory(
    directory: Path, input_names: Sequence[str], output_names: Sequence[str]
) -> Iterator[tuple[Any, dict[str, Array]]]:
    """Yield the inputs and the expected outputs of each sample in `directory`."""
    test_data_sets = _list_matching(directory, r"test_data_set_\d+")
    if test_data_sets or _list_matching(directory, r"input_\d+\.pb"):
        for path in test_data_sets or [directory]:
            expected = _read_tensors(path, "output", output_names)
            if unknown := expected.keys() - set(output_names):
                raise UsageError(f"{path} has output '{min(unknown)}', but the model's are {list(output_names)}")
            yield _read_tensors(path, "input", input_names), expected
        return
    paths = _list_matching(directory, r"[^.].*\.np[yz]")  # not hidden files, such as the "._x.npy" of macOS
    if not paths:
        raise UsageError(f"{directory} has no .npy or .npz file, and no input_0.pb of an ONNX test_data_set")
    paths_by_name: dict[str, Path] = {}
    for path in (path for path in paths if path.suffix.lower() == ".npy"):
        name = _match_input_name(path.stem, input_names)
        if paths_by_name.setdefault(name, path) != path and name in input_names:
            raise UsageError(f"{paths_by_name[name]} and {path} are both for input '{name}': remove one")
    if paths_by_name.keys().isdisjoint(input_names):
        yield from ((read_file(path), {}) for path in paths)
    else:
        yield {name: read_file(path) for name, path in paths_by_name.items()}, {}


def _match_input_name(stem: str, input_names: Sequence[str]) -> str:
    """Return the only input name that equals `stem` ignoring case, or else `stem`."""
    matches = [name for name in input_names if name.casefold() == stem.casefold()]
    return matches[0] if len(matches) == 1 else stem


def _read_tensors(directory: Path, role: str, names: Sequence[str]) -> dict[str, Array]:
    """Key the tensors by their stored names if those are all in `names`, and otherwise by their file numbers."""
    paths = _list_matching(directory, rf"{role}_\d+\.pb")
    arrays = [read_file(path) for path in paths]
    keys = [onnx.load_tensor(path).name for path in paths]
    if len(set(keys).intersection(names)) < len(keys):
        indices = [int(path.stem.rpartition("_")[2]) for path in paths]
        keys = [names[index] if index < len(names) else f"{role}_{index}" for index in indices]
    return dict(zip(keys, arrays, strict=True))


def _list_matching(directory: Path, pattern: str) -> list[Path]:
    """List the matching entries in natural order, in which 2 precedes 10."""
    try:
        paths = [path for path in directory.iterdir() if re.fullmatch(pattern, path.name, re.IGNORECASE)]
    except OSError as error:
        raise UsageError(f"cannot read {directory}: {error.strerror}") from None
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda number: number[0].zfill(20), path.name), path))
