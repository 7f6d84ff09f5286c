"""Detect that the onnxruntime and onnxruntime-gpu wheels, which install the same files, have overwritten each other."""

import functools
import importlib.util
from pathlib import Path

INSTALL_GPU_WHEEL = (
    "run 'pip uninstall bnfold onnxruntime onnxruntime-gpu', then install bnfold-gpu "
    "('pip install ./packaging/gpu' in a clone)"
)
CONFLICT_MESSAGE = (
    f"onnxruntime and onnxruntime-gpu are installed over each other, which can disable CUDA; {INSTALL_GPU_WHEEL}"
)


def has_conflict() -> bool:
    """Return whether both wheels are installed in the directory that onnxruntime is imported from.

    This imports neither onnxruntime nor importlib.metadata, which would add to the start-up time of every command.
    """
    spec = importlib.util.find_spec("onnxruntime")
    if spec is None or spec.origin is None:
        return False
    site_directory = Path(spec.origin).parent.parent
    names = {path.name.partition("-")[0] for path in site_directory.glob("onnxruntime*.dist-info")}
    return names >= {"onnxruntime", "onnxruntime_gpu"}


@functools.cache  # at most once per process
def warn_about_conflict() -> None:
    """Log one line if the wheels conflict. It goes to standard error unless the caller has configured logging."""
    if has_conflict():
        import logging

        logging.getLogger("bnfold").warning("warning: %s", CONFLICT_MESSAGE)
