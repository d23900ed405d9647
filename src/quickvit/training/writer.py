"""Writes files in a second thread. On a fast GPU, saving a checkpoint can take longer than an epoch."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor


class BackgroundWriter:
    """If the disk falls behind, only the newest version of each file is written, so training never waits for it."""

    def __init__(self, order: Sequence[str]) -> None:
        """Files that are waiting together are written in this order."""
        self.order = order
        self.thread, self.lock = ThreadPoolExecutor(1), threading.Lock()
        self.waiting: dict[str, Callable[[], None]] = {}
        self.failure: Exception | None = None

    def submit(self, name: str, write: Callable[[], None]) -> None:
        """`write` must not read anything that training goes on changing."""
        with self.lock:
            self.waiting[name] = write
        self.thread.submit(self._write_all)

    def wait(self) -> None:
        self.thread.submit(self._write_all).result()
        self.raise_failure()

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure

    def close(self) -> None:
        self.thread.shutdown()

    def _write_all(self) -> None:
        with self.lock:
            writes, self.waiting = self.waiting, {}
        for name in sorted(writes, key=self.order.index):
            try:
                if not self.failure:  # or last.pth could name a best epoch that was never saved
                    writes[name]()
            except Exception as error:
                self.failure = error
