"""Stage output files and rename them, so that a crash at any point leaves the input and the output loadable."""

import contextlib
import errno
import filecmp
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx

from bnfold.errors import OutputError
from bnfold.storage import paths, text_formats
from bnfold.storage.model import StoredModel, list_tensors
from bnfold.storage.reader import get_data_paths, list_model_files
from bnfold.storage.writer import get_data_filename

# Only the owner can enter it. For 0o700, Windows would set an owner-only ACL that the published files would keep.
_STAGING_DIRECTORY_MODE = 0o740
_HINTS_BY_ERRNO = {
    errno.ENOSPC: "free some disk space",
    errno.EDQUOT: "free some disk space",
    errno.ENAMETOOLONG: "choose a shorter name",
}


class _Rename(NamedTuple):
    source: Path
    target: Path


def validate_output_path(output: Path, source: Path | None, model: StoredModel) -> None:
    """Raise OutputError if `output` is not a regular file, is an .ort file, or would overwrite data of `source`."""
    if output.exists() and not output.is_file():
        raise OutputError(f"cannot write {output}: it is a directory or a device, not a regular file")
    if output.suffix.lower() == ".ort":
        raise OutputError(f"cannot write {output}: onnxruntime's .ort format is not ONNX; use the suffix .onnx")
    if source is None:
        return
    target, target_data = get_output_paths(output)
    source_data = get_data_paths(source, model)
    is_in_place = target == paths.resolve_parent(source)  # the new data file may then replace the old one
    if target in source_data or (target_data in source_data | {paths.resolve_links(source)} and not is_in_place):
        raise _make_overwrite_error(output, source)


def validate_no_overlap(outputs: Sequence[Path], sources: Sequence[Path]) -> None:
    """Raise OutputError if writing one of `outputs` would overwrite a file of one of the models in `sources`."""
    overwritten = {path: output for output in outputs for path in get_output_paths(output) if path.exists()}
    if not overwritten:
        return  # without reading the sources
    for source in sources:
        for path in list_model_files(source).intersection(overwritten):
            raise _make_overwrite_error(overwritten[path], source)


def _make_overwrite_error(output: Path, source: Path) -> OutputError:
    return OutputError(f"writing {output} would overwrite a file that {source} requires: choose another name")


def get_output_paths(output: Path) -> tuple[Path, Path]:
    """Return the paths that `publish` may replace: the model file and its data file."""
    model_path = paths.resolve_parent(output)
    return model_path, model_path.parent / get_data_filename(model_path.name)


@contextlib.contextmanager
def translate_write_errors(destination: object) -> Iterator[None]:
    """Convert an OSError or a MemoryError into an OutputError that names `destination`."""
    try:
        yield
    except OSError as error:
        hint = _HINTS_BY_ERRNO.get(error.errno or 0, "choose another path")
        raise OutputError(f"cannot write {destination}: {error.strerror}; {hint}") from None
    except MemoryError:
        raise OutputError(f"cannot write {destination}: out of memory") from None


@contextlib.contextmanager
def create_staging_directory(output: Path | None) -> Iterator[Path]:
    """Yield a temporary directory. It is next to `output`, if given, because a rename cannot cross file systems."""
    with translate_write_errors(output or "to the temporary directory (TMPDIR)"):
        parent = paths.resolve_links(output.parent if output else Path(tempfile.gettempdir()))
        directory = parent / f".bnfold-{os.urandom(6).hex()}"
        created_parents = [path for path in directory.parents if not path.exists()]
        try:
            directory.mkdir(_STAGING_DIRECTORY_MODE, parents=True)
            yield directory
        finally:
            _run_to_completion(lambda: _remove_directories(directory, created_parents))


def _remove_directories(staging_directory: Path, created_parents: list[Path]) -> None:
    shutil.rmtree(staging_directory, ignore_errors=True)
    for parent in created_parents:
        with contextlib.suppress(OSError):
            parent.rmdir()  # fails if a file was published in it


def publish(staged: Path, output: Path) -> None:
    """Sync the model at `staged` and its data file, and rename them to `output` and its data file."""
    data_filename = get_data_filename(output.name)
    model, data = _Rename(staged, output), _Rename(staged.with_name(data_filename), output.with_name(data_filename))
    if not data.source.exists() or _is_up_to_date(data):
        _sync_and_rename([model])
    elif data.target.exists() and output.exists():
        _replace_model_and_data(model, data)
    else:
        _sync_and_rename([data, model])


def _is_up_to_date(rename: _Rename) -> bool:
    """Return whether the target is a regular file with the same contents as the source."""
    return _is_regular_file(rename.target) and filecmp.cmp(rename.source, rename.target, shallow=False)


def _is_regular_file(path: Path) -> bool:
    return path.is_file(follow_symlinks=False)


def _replace_model_and_data(model: _Rename, data: _Rename) -> None:
    """Replace an existing model and its data file, although no rename can replace two files atomically.

    First publish an interim model that refers to a copy of the new data. The old data file is then unreferenced.
    """
    copy_name = get_data_filename(model.source.parent.name.lstrip("."))
    data_copy = _Rename(model.source.with_name(copy_name), model.target.with_name(copy_name))
    shutil.copyfile(data.source, data_copy.source)
    shutil.copymode(data.target, data_copy.source)
    interim_model = _Rename(_copy_with_data_location(model.source, copy_name), model.target)
    _sync_and_rename([data_copy, interim_model, data, model], then_delete=data_copy.target)


def _copy_with_data_location(model_path: Path, location: str) -> Path:
    """Write a copy of a staged model whose external data is at `location`, and return the copy's path."""
    format_name = text_formats.get_text_format(model_path)
    if format_name:
        proto = text_formats.load_text_model(model_path, format_name)
    else:
        proto = onnx.load(model_path, format="protobuf", load_external_data=False)
    for tensor in list_tensors(proto):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = location
    encoded = text_formats.serialize_text_model(proto, format_name) if format_name else proto.SerializeToString()
    copy_path = model_path.with_name(f"{location}.onnx")
    copy_path.write_bytes(encoded)
    return copy_path


def _sync_and_rename(renames: list[_Rename], then_delete: Path | None = None) -> None:
    """Sync every source and give it the permissions of its target. Only then perform the `renames`, in order."""
    for source, target in renames:
        with source.open("r+b") as file:
            os.fsync(file.fileno())
        if _is_regular_file(target):
            shutil.copymode(target, source)

    def rename_all() -> None:
        for source, target in renames:
            if source.exists():
                source.replace(target)
        if then_delete:
            then_delete.unlink(missing_ok=True)

    _run_to_completion(rename_all)


def _run_to_completion(action: Callable[[], None]) -> None:
    """Call the short, idempotent `action`. On KeyboardInterrupt or SystemExit, call it again and re-raise."""
    try:
        action()
    except KeyboardInterrupt, SystemExit:
        action()
        raise
