"""Start the worker process that runs onnxruntime, and call its jobs.

With a separate process, a native crash becomes an UnverifiedError, onnxruntime's log output and telemetry setting do
not affect the caller, and onnxruntime is imported while the caller folds. The process is reused for the next call, and
exits when its standard input closes. worker_server.py describes the protocol.
"""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bnfold.errors import UnverifiedError
from bnfold.runtime import pipes, wheels

# `-c` adds the working directory to sys.path as "". It is removed, so that files there cannot shadow modules.
_BOOTSTRAP = "import sys; sys.path[:] = filter(None, sys.path); from bnfold.runtime.worker_server import serve; serve()"
_DEFAULT_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # By default glibc unmaps each freed tensor, and the resulting page faults take a third of an inference's time.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
}

_idle_workers: dict[int, WorkerClient] = {}  # by the caller's process id, so that a forked child starts its own
_idle_workers_lock = threading.Lock()


class WorkerClient:
    """A child process that imports `job_module` and calls its functions on request."""

    def __init__(self, job_module: str) -> None:
        self.is_busy = False  # remains True after an interrupted call or a fatal error
        read_descriptor, write_descriptor = os.pipe()
        self._responses = os.fdopen(read_descriptor, "rb")  # not stdout, to which a sitecustomize may print
        with pipes.share_pipe(write_descriptor) as (handle, popen_options):
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, job_module, str(handle)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=Path(sys.executable).anchor,  # Windows cannot delete the working directory of a process
                env=_DEFAULT_ENVIRONMENT | os.environ | {"PYTHONPATH": os.pathsep.join(_iter_import_paths())},
                **popen_options,
            )

    def call(self, job_name: str, arguments: tuple[Any, ...], progress: Callable[[float], None]) -> Any:
        """Return the job's result, or raise its exception. Paths in `arguments` must be absolute.

        A callable argument stays in this process: the job gets a proxy, whose arguments and result are pickled.
        """
        self.is_busy = True
        callback_indices = [index for index, argument in enumerate(arguments) if callable(argument)]
        self._send((job_name, [None if callable(argument) else argument for argument in arguments], callback_indices))
        kind, content = self._receive()
        while kind in ("progress", "callback"):
            if kind == "progress":
                progress(content)
            else:
                index, callback_arguments = content
                self._send(arguments[index](*callback_arguments))
            kind, content = self._receive()
        self.is_busy = kind == "fatal"
        if kind != "result":
            raise content
        return content

    def stop(self) -> None:
        """Kill the process."""
        self.process.kill()
        with contextlib.suppress(OSError), self._responses, self.process:
            pass  # exiting the context managers closes the pipes and reaps the process

    def _send(self, message: object) -> None:
        assert self.process.stdin
        try:
            pickle.dump(message, self.process.stdin)
            self.process.stdin.flush()
        except OSError:  # a broken pipe is EPIPE on POSIX and EINVAL on Windows
            raise self._make_crash_error() from None

    def _receive(self) -> Any:
        try:
            return pickle.load(self._responses)
        except EOFError, OSError, pickle.UnpicklingError:
            raise self._make_crash_error() from None

    def _make_crash_error(self) -> UnverifiedError:
        exit_code = self.process.wait()
        cause = signal.strsignal(-exit_code) if exit_code < 0 else f"exit code {exit_code}"
        return UnverifiedError(f"onnxruntime crashed or ran out of memory ({cause})")


@contextlib.contextmanager
def acquire_worker(job_module: str, reusable: bool) -> Iterator[WorkerClient]:
    """Yield a running worker. One that will initialize a GPU or load custom operators must not be `reusable`."""
    worker = (_take_idle_worker() if reusable else None) or WorkerClient(job_module)
    try:
        wheels.warn_about_conflict()
        yield worker
    finally:
        if worker.is_busy or not reusable or not _store_idle_worker(worker):
            worker.stop()


@atexit.register
def stop_idle_worker() -> None:
    """Kill the worker that was stored for reuse, if there is one."""
    if worker := _take_idle_worker():
        worker.stop()


def _take_idle_worker() -> WorkerClient | None:
    with _idle_workers_lock:
        worker = _idle_workers.pop(os.getpid(), None)
    if worker and worker.process.poll() is not None:
        worker.stop()
        return None
    return worker


def _store_idle_worker(worker: WorkerClient) -> bool:
    """Store `worker` for reuse. Return False if another worker is already stored."""
    with _idle_workers_lock:
        return _idle_workers.setdefault(os.getpid(), worker) is worker


def _iter_import_paths() -> Iterator[str]:
    for entry in sys.path:
        with contextlib.suppress(FileNotFoundError):  # a relative entry, when the working directory has been deleted
            yield str(Path(entry).absolute())
