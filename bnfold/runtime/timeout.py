"""The timeout for each inference. A watchdog thread in the worker process enforces it."""

import contextlib
import threading
import time
from collections.abc import Iterator

_POLL_INTERVAL_SECONDS = 0.2
_active_timeouts: dict[int, tuple[float, float]] = {}  # thread id -> (start time, timeout in seconds)


@contextlib.contextmanager
def limit_duration(seconds: float) -> Iterator[None]:
    """Make `wait_for_timeout` return if the block runs for longer than `seconds`."""
    thread_id = threading.get_ident()
    _active_timeouts[thread_id] = time.monotonic(), seconds
    try:
        yield
    finally:
        del _active_timeouts[thread_id]


def wait_for_timeout() -> float:
    """Block until a `limit_duration` block exceeds its timeout, and return that timeout in seconds."""
    while True:
        time.sleep(_POLL_INTERVAL_SECONDS)
        for start_time, seconds in _active_timeouts.copy().values():
            if time.monotonic() > start_time + seconds:
                return seconds
