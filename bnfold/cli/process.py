"""The entry point of the `bnfold` process: its standard streams, its signals, and a fast start and exit."""

import contextlib
import gc
import os
import signal
import sys
from typing import NoReturn

from bnfold.cli.console import Console, translate_stream_errors
from bnfold.cli.main import main
from bnfold.errors import OutputError
from bnfold.runtime.worker_client import stop_idle_worker


def run_process() -> NoReturn:
    gc.set_threshold(200_000)  # garbage collection during the imports would take a tenth of a short run
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start threads that are never used
    _prepare_streams()
    _install_signal_handlers()
    exit_code = _run_main()
    stop_idle_worker()
    # Every file is closed and every line flushed. Interpreter finalization would take a twentieth of a short run,
    # and would flush a full stream again and exit with code 120.
    os._exit(exit_code)


def _run_main() -> int:
    """Return the exit code."""
    try:
        with translate_stream_errors():
            main(windows_expand_args=False)  # the glob of --keep matches nodes, not files
    except SystemExit as system_exit:
        return int(system_exit.code or 0)
    except OutputError as error:
        with contextlib.suppress(OSError):
            Console("").print_error(error)
        return error.exit_code
    return 0


def _prepare_streams() -> None:
    """Discard the output to a closed stream, and escape the characters that a stream's encoding lacks."""
    for name in "stdout", "stderr":
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
        getattr(sys, name).reconfigure(errors="backslashreplace")


def _install_signal_handlers() -> None:
    """Raise SystemExit on a termination signal, so that unwinding the stack removes every temporary file."""
    for number in {signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)}:
        if signal.getsignal(number) is not signal.SIG_IGN:  # nohup ignores SIGHUP
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
