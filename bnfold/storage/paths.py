"""Path resolution that raises UsageError for an invalid path."""

import os
from pathlib import Path

from bnfold.errors import UsageError


def make_absolute(path: str | os.PathLike[str]) -> Path:
    """Return the absolute form of `path`, without resolving symbolic links."""
    try:
        return Path(path).absolute()
    except FileNotFoundError:
        raise UsageError(f"{os.fspath(path)} is relative to the working directory, which has been deleted") from None


def resolve_links(path: Path) -> Path:
    """Return the absolute form of `path`, with symbolic links resolved as far as their targets exist."""
    try:
        return make_absolute(path).resolve()
    except ValueError as error:
        raise UsageError(f"{str(path)!r} is not a valid path: {error}") from None


def resolve_parent(path: Path) -> Path:
    """Resolve all but the last component of `path`. The result is the entry that a rename to `path` replaces."""
    return resolve_links(path.parent) / path.name


def is_utf8(path: str) -> bool:
    return path == path.encode(errors="replace").decode()
