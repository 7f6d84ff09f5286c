"""The context in which every command runs: its worker process, and the translation of unexpected exceptions."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from bnfold.errors import BnfoldError, InternalError, ModelError, UsageError
from bnfold.options import Progress, Request

if TYPE_CHECKING:
    from bnfold.pipeline import Pipeline


class _CallbackError(Exception):
    """Wraps an exception from the caller's `progress`, so that no handler in bnfold catches it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextlib.contextmanager
def open_pipeline(request: Request) -> Iterator[Pipeline]:
    """Yield a Pipeline for `request`.

    The worker is started before this process imports onnx, so that the two processes load their modules concurrently.
    """
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(_translate_exceptions(request.progress))
        worker = None
        if request.runs_models:
            from bnfold.runtime.worker_client import acquire_worker

            is_reusable = request.config.cpu_only and not request.config.custom_ops
            worker = stack.enter_context(acquire_worker("bnfold.worker_jobs", is_reusable))
        from bnfold.pipeline import Pipeline

        yield Pipeline(worker, request.config, request.reports, progress)


@contextlib.contextmanager
def _translate_exceptions(progress: Progress) -> Iterator[Progress]:
    """Convert unexpected exceptions to InternalError. Yield a wrapper of `progress`, whose exceptions propagate."""
    if not callable(progress):
        raise UsageError(f"progress must be callable, got {progress!r}")

    def report_progress(phase: str, fraction: float) -> None:
        try:
            progress(phase, fraction)
        except Exception as error:
            raise _CallbackError(error) from None

    try:
        yield report_progress
    except _CallbackError as wrapper:
        raise wrapper.error from wrapper.error.__cause__
    except BnfoldError:
        raise
    except MemoryError:
        raise ModelError("there is not enough memory to process the model") from None
    except Exception as error:
        raise InternalError.from_exception(error) from error
