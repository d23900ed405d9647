"""CUDA graphs. A small model's kernels finish sooner than Python can launch them, so the GPU waits for Python.

A graph records the launches once, and replays them all with one call. It always reads and writes the same memory.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch


@contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """CUDA cannot record its default stream. Libraries set themselves up for each stream, so warm them up on this."""
    outer = torch.cuda.current_stream()
    stream.wait_stream(outer)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        outer.wait_stream(stream)


def capture[T](work: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
    """Records `work` on the current stream, where it has run before. Each replay fills its result in again.

    No other graph may be in use on that stream: deleting one frees the stream's cuBLAS workspace.
    """
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    try:
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            return graph, work()
    except RuntimeError:
        # A capture that CUDA broke off leaves the random generator in capture mode. One that ends well resets it.
        with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
            torch.zeros((), device="cuda")
        raise


@contextmanager
def refusing_to_wait() -> Iterator[None]:
    """Code that reads a value back cannot be recorded. PyTorch then raises an error before CUDA breaks off.

    This holds for every thread, so it is not for use inside someone else's server.
    """
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
