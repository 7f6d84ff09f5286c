"""Passing the write end of a pipe to a child process, on POSIX and on Windows."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl


@contextlib.contextmanager
def share_pipe(descriptor: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the child's handle for `descriptor`, and the Popen options that pass it. Closes `descriptor` on exit."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor)
        if sys.platform == "win32":
            handle = msvcrt.get_osfhandle(descriptor)
            os.set_handle_inheritable(handle, True)
            yield handle, {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})}
        else:
            # If the caller has closed its standard streams, `descriptor` may be 1 or 2, which Popen redirects.
            handle = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
            stack.callback(os.close, handle)
            yield handle, {"pass_fds": [handle]}


def open_inherited_pipe(handle: int) -> BinaryIO:
    """In the child, open the `handle` from `share_pipe` for writing."""
    if sys.platform == "win32":
        handle = msvcrt.open_osfhandle(handle, os.O_WRONLY)
    os.set_inheritable(handle, False)
    return os.fdopen(handle, "wb")
