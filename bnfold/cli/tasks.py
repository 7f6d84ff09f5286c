"""Expansion of the command line's MODEL arguments into model files, and the output path of each."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from bnfold.errors import ModelError, OutputError, UsageError
from bnfold.options import has_trailing_slash
from bnfold.storage.paths import resolve_links, resolve_parent


class FoldTask(NamedTuple):
    """One model and its output file, which is None for `inspect`."""

    model: Path
    output: Path | None = None


def is_batch(arguments: Sequence[str]) -> bool:
    """A directory is a batch even if it holds one model, so that a script always gets the same output format."""
    return len(arguments) > 1 or Path(arguments[0]).is_dir()


def plan_inspect_tasks(arguments: Sequence[str]) -> list[FoldTask]:
    return [FoldTask(model) for model in _find_models(arguments, None)]


def plan_fold_tasks(arguments: Sequence[str], output: str | None) -> list[FoldTask]:
    """`output` is a directory in a batch, if it exists as one, or if it ends with a slash. Otherwise it is a file."""
    if not output:
        outputs = {model: _get_default_output(model) for model in _find_unfolded_models(arguments, None)}
    elif is_batch(arguments) or has_trailing_slash(output) or Path(output).is_dir():
        outputs = _assign_outputs(Path(output), _find_unfolded_models(arguments, Path(output)))
    else:
        return [FoldTask(Path(arguments[0]), Path(output))]
    _validate_outputs(outputs)
    return [FoldTask(*pair) for pair in outputs.items()]


def _find_models(arguments: Sequence[str], excluded_directory: Path | None) -> dict[Path, Path]:
    """Map each distinct model to its path relative to the directory in which it was found."""
    models: dict[Path, tuple[Path, Path]] = {}
    for argument in map(Path, arguments):
        if not argument.is_dir():
            models.setdefault(resolve_parent(argument), (argument, Path(argument.name)))
            continue
        files = sorted(_search_directory(argument, excluded_directory))
        if not files:
            raise UsageError(f"the directory {argument} contains no .onnx file")
        for model in files:
            models.setdefault(resolve_parent(model), (model, model.relative_to(argument)))
    return dict(models.values())


def _search_directory(root: Path, excluded_directory: Path | None) -> Iterator[Path]:
    """Yield the .onnx files at any depth, except hidden ones and those in `excluded_directory`."""

    def raise_read_error(error: OSError) -> None:
        raise ModelError(f"cannot read {error.filename}: {error.strerror}")

    excluded = excluded_directory and resolve_links(excluded_directory)
    for directory, children, filenames in os.walk(root, onerror=raise_read_error):
        children[:] = [name for name in _filter_visible(children) if resolve_links(Path(directory, name)) != excluded]
        yield from (Path(directory, name) for name in _filter_visible(filenames) if name.lower().endswith(".onnx"))


def _filter_visible(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.startswith(".")]


def _find_unfolded_models(arguments: Sequence[str], output_directory: Path | None) -> dict[Path, Path]:
    """Call `_find_models`, and exclude the outputs of an earlier run."""
    models = _find_models(arguments, output_directory)
    earlier_outputs = {resolve_parent(_get_default_output(model)) for model in models}
    return {model: name for model, name in models.items() if resolve_parent(model) not in earlier_outputs}


def _get_default_output(model: Path) -> Path:
    return model.parent / f"{model.stem}.folded.onnx"


def _assign_outputs(directory: Path, relative_paths: dict[Path, Path]) -> dict[Path, Path]:
    """Map each model to a path in `directory`. If two would collide, all are named from their common ancestor."""
    if directory.exists() and not directory.is_dir():
        raise OutputError(f"{directory} is a file, but the output for several models must be a directory")
    if _find_duplicates(relative_paths.values()):
        absolute_paths = {model: resolve_parent(model) for model in relative_paths}
        prefix_length = _count_common_parts(absolute_paths.values())
        relative_paths = {model: Path(*path.parts[prefix_length:]) for model, path in absolute_paths.items()}
    return {model: directory / path for model, path in relative_paths.items()}


def _count_common_parts(paths: Iterable[Path]) -> int:
    """Return the number of leading parts that the parents of `paths` share, counting at least the root."""
    levels = zip(*(path.parent.parts for path in paths), strict=False)
    return max(1, len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels))))


def _find_duplicates(paths: Iterable[Path]) -> list[str]:
    """Letter case is ignored, as it is by many file systems."""
    return [name for name, count in Counter(str(path).lower() for path in paths).items() if count > 1]


def _validate_outputs(outputs: dict[Path, Path]) -> None:
    """Raise OutputError if an output would overwrite another output or one of the models."""
    if duplicates := _find_duplicates(map(resolve_parent, outputs.values())):
        raise OutputError(f"two models would both be written to {duplicates[0]}: rename one, or fold them separately")
    models = {*map(resolve_parent, outputs), *map(resolve_links, outputs)}
    for output in outputs.values():
        if resolve_parent(output) in models:
            raise OutputError(f"{output} is one of the models, and would be overwritten: choose another directory")
