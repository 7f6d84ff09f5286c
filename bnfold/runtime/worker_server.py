"""The worker process. It reads requests from standard input, and writes responses to the pipe in `sys.argv[2]`.

A request is (job name, arguments, indices of the callback arguments). Each response is a pair:

- ("progress", fraction), any number of times;
- ("callback", (index, arguments)): the client calls that argument of the job, and sends the result;
- ("result", value) or ("error", exception), which ends the job;
- ("fatal", exception), after which the process exits.
"""

import contextlib
import copy
import functools
import gc
import importlib
import os
import pickle
import queue
import sys
import tempfile
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from bnfold.errors import BnfoldError, InternalError, UnverifiedError
from bnfold.runtime import pipes, timeout

SendResponse = Callable[[str, object], None]


def serve() -> None:
    """Run jobs from the module in `sys.argv[1]` until standard input closes."""
    responses = pipes.open_inherited_pipe(int(sys.argv[2]))
    log_file = tempfile.TemporaryFile()  # noqa: SIM115
    for descriptor in 1, 2:  # onnxruntime reports why a provider failed to load only on these streams
        os.dup2(log_file.fileno(), descriptor)

    def send_response(kind: str, content: object) -> None:
        responses.write(pickle.dumps((kind, content)))
        responses.flush()

    def call_client(index: int, *arguments: object) -> Any:
        send_response("callback", (index, arguments))
        return requests.get()

    gc.disable()
    with contextlib.suppress(Exception):  # the first job repeats the import, and reports the error
        _import_job_module()
    gc.freeze()
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=[requests], daemon=True).start()
    threading.Thread(target=_exit_on_timeout, args=[send_response], daemon=True).start()
    while True:
        job_name, arguments, callback_indices = requests.get()
        for index in callback_indices:
            arguments[index] = functools.partial(call_client, index)
        kind, content = _run_job(job_name, arguments, send_response)
        # A job's graphs are live until it ends, so garbage is collected once per job. After an error that is done
        # before responding: sessions may still map the model files, which Windows would not let the client delete.
        if kind == "error":
            gc.collect()
        send_response(kind, content)
        gc.collect()


def _run_job(job_name: str, arguments: list[Any], send_response: SendResponse) -> tuple[str, object]:
    """Return the final response. An exception is copied, because its traceback references the job's sessions."""
    try:
        job = getattr(_import_job_module(), job_name)
        return "result", job(*arguments, functools.partial(send_response, "progress"))
    except UnverifiedError as error:  # unpickling a subclass would import onnxruntime in the client
        return "error", UnverifiedError(str(error))
    except BnfoldError as error:
        return "error", copy.copy(error)
    except MemoryError:
        return "error", UnverifiedError("there is not enough memory to run the models; pass a smaller --shape")
    except Exception as error:
        return "error", InternalError.from_exception(error)


def _import_job_module() -> ModuleType:
    try:
        from onnxruntime import InferenceSession  # noqa: F401
    except ImportError as error:
        hint = "uninstall onnxruntime and onnxruntime-gpu, then install one of them"
        raise UnverifiedError(f"onnxruntime cannot be imported ({error}): {hint}") from None
    return importlib.import_module(sys.argv[1])


def _read_requests(requests: queue.SimpleQueue[Any]) -> None:
    """Queue requests until standard input closes, then exit, even while the main thread is in an inference."""
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def _exit_on_timeout(send_response: SendResponse) -> None:
    """Exit when an inference times out. There is no other way to interrupt a running kernel."""
    seconds = timeout.wait_for_timeout()
    message = f"an inference exceeded the timeout of {seconds:g} s; if the model terminates, increase --timeout"
    try:
        send_response("fatal", UnverifiedError(message))
    finally:
        os._exit(0)
