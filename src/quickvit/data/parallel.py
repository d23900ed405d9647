"""Decoding on all cores, in order, with a bounded amount of work in flight."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any

from quickvit.data import image
from quickvit.messages import UserError


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def inference_threads() -> int:
    """A server with several copies of a model shares out its cores with OMP_NUM_THREADS, as for PyTorch."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(asked), core_count()) if asked.isdecimal() and int(asked) else core_count()


def chunks[T](items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk


def ordered_map[T, R](
    work: Callable[[T], R], jobs: Iterable[T], workers: int, processes: bool = False, ahead: int = 0
) -> Iterator[R]:
    """Like `map`, but working ahead. Processes scale further than threads, which suit a caller's own program."""
    pool = _make_pool(workers, processes)
    pending: deque[Future[R]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(work, job))
            if len(pending) > max(2 * workers, ahead):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenExecutor as error:
        raise UserError(
            "a decoding process died, probably for lack of memory. In training, try fewer --workers."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _make_pool(workers: int, processes: bool) -> Executor:
    # Where fork is unsafe or missing, each new process would import torch again. Pillow frees the GIL, so threads do.
    if processes and workers > 1 and sys.platform == "linux":
        context = multiprocessing.get_context("fork")
        warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)  # the workers use no torch thread
        with suppress(OSError):  # no /dev/shm to hold the locks
            return ProcessPoolExecutor(workers, context, _start_worker, (context.Lock(), os.getpid()))
    return ThreadPoolExecutor(workers)


def _start_worker(huge_image_lock: Any, parent: int) -> None:
    gc.freeze()  # collecting would walk, and so copy, all of the parent's objects
    image.huge_image_lock = huge_image_lock
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    threading.Thread(target=_obey_only_the_parent, args=[parent], daemon=True).start()


def _obey_only_the_parent(parent: int) -> None:
    """Outlive a signal to the whole group, so the run can save. Never outlive the run: we hold copies of its locks."""
    while os.getppid() == parent:
        if (request := signal.sigtimedwait([signal.SIGTERM], 0.2)) and request.si_pid == parent:
            break
    os._exit(1)
