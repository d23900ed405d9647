"""Turns Ctrl-C and SIGTERM into a request that the loop honours once the weights are in a state to save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    requested = threading.Event()

    def handle(number: int, frame: object) -> None:
        if number == signal.SIGINT and requested.is_set():
            raise KeyboardInterrupt  # the second Ctrl-C does not wait
        requested.set()

    is_main = threading.current_thread() is threading.main_thread()  # no other thread may handle signals
    earlier = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        yield requested
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
