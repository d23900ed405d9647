"""Runs the update of loop.py as fast as this machine can.

The first update at each image size is a plain one. Then each fast path is tried against the plain update, and the
fastest that gives the same result takes over. A path that fails or differs costs a few seconds, and nothing else.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from quickvit.graphs import on_stream
from quickvit.memory import free_memory
from quickvit.messages import first_line, notice
from quickvit.training.batches import Batch
from quickvit.training.fast_paths import GraphedUpdate, compiled, python_values
from quickvit.training.loop import Update, Updater
from quickvit.training.parallel import COPIES_FOR_A_TRIAL, DDP_WARM_UPS, ParallelUpdate, fit_to_memory, rehearse
from quickvit.training.retries import RetryingUpdate
from quickvit.training.schedule import Schedule
from quickvit.training.trial import Trial

SECONDS_TO_REPAY_COMPILING = 60  # of training at one image size; an estimate


class FastPath(NamedTuple):
    name: str
    is_graphed: bool
    is_compiled: bool
    tolerance: float  # a graph runs the very same kernels, but the compiler's kernels round differently


GRAPH = FastPath("a CUDA graph", is_graphed=True, is_compiled=False, tolerance=0.05)
COMPILED_GRAPH = FastPath("a compiled CUDA graph", is_graphed=True, is_compiled=True, tolerance=0.2)
COMPILED = FastPath("compiled code", is_graphed=False, is_compiled=True, tolerance=0.2)


class Rejected(Exception):
    """A fast path failed or gave another result, in this process or in another."""


class Execution:
    def __init__(self, updater: Updater, compile_setting: str, schedule: Schedule, updates_done: int) -> None:
        self.updater, self.compile_setting, self.processes = updater, compile_setting, updater.runtime.processes
        self.on_cuda = updater.runtime.device.type == "cuda"
        self.stream = torch.cuda.Stream() if self.on_cuda else None
        self.has_fast_paths = compile_setting == "on" or (self.on_cuda and compile_setting != "plain")
        self.batch_size = schedule.update_size // self.processes.size
        self.updates_left = schedule.updates_left_by_image_size(updates_done)
        self.minutes = (
            None if updates_done else schedule.settings.minutes
        )  # at the start, the epochs may not fit them yet
        self.image_size: int | None = None
        self.plain: RetryingUpdate | ParallelUpdate | None = None
        self.fast: Update | None = None
        self.has_chosen = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._drop_fast_path()  # NCCL cannot close while a graph holds its work

    def __call__(self, batch: Batch, lr: float) -> tuple[Tensor, Tensor]:
        if self.has_fast_paths:
            batch = batch.padded(self.batch_size)  # they are made for one shape
        if batch.image_size == self.image_size and isinstance(self.fast, GraphedUpdate):
            return self.fast(batch, lr)
        with self._set_up_for_cuda():
            if batch.image_size != self.image_size:
                self._start_image_size(batch)
            assert self.plain
            must_choose = self.has_fast_paths and not self.has_chosen
            values_before = python_values(self.updater.objective) if must_choose else {}
            result = (self.fast or self.plain)(batch, lr)
            self.updater = self.plain.updater  # its micro-batches may have shrunk
            if must_choose:
                self._choose(batch, values_before)
        return result

    def _start_image_size(self, batch: Batch) -> None:
        self._drop_fast_path()
        self.image_size, self.has_chosen, self.plain = batch.image_size, False, None
        if self.processes.size == 1:
            self.plain = RetryingUpdate(self.updater)
        else:
            self.plain = ParallelUpdate(fit_to_memory(self.updater, batch) if self.on_cuda else self.updater)

    def _choose(self, batch: Batch, values_before: dict[str, object]) -> None:
        # The trial runs without retries, or the memory that it takes itself would shrink the micro-batches.
        plain = self.plain if isinstance(self.plain, ParallelUpdate) else self.updater.update
        trial, self.has_chosen = None, True
        try:
            self._in_every_process(lambda: self._check_fit_for_trial(batch, values_before))
            trial = self._in_every_process(lambda: Trial(self.updater, batch))
            is_finite = self._in_every_process(partial(trial.run_reference, plain))
            self.has_chosen = all(self.processes.gather(is_finite))  # if not, a later batch must serve
            if self.has_chosen:
                self._keep_fastest(trial, self._in_every_process(partial(trial.seconds, plain)))
        except Rejected as reason:
            notice(f"No faster update can be used ({reason}), so training goes on with plain updates.")
            if self.processes.size > 1:
                self.plain = ParallelUpdate(self.updater)  # DDP cannot go on from an update that broke off
        finally:
            if trial:
                trial.restore()

    def _check_fit_for_trial(self, batch: Batch, values_before: dict[str, object]) -> None:
        if changed := python_values(self.updater.objective).items() - values_before.items():
            raise ValueError(f"{min(changed)[0]} changes with each pass; keep it in a buffer instead")
        if self.on_cuda and self.processes.size > 1:
            rehearse(self.updater, batch, COPIES_FOR_A_TRIAL)

    def _keep_fastest(self, trial: Trial, plain_seconds: float) -> None:
        graph_seconds = self._try(GRAPH, trial) if self.on_cuda else math.inf
        best, seconds = (GRAPH, graph_seconds) if graph_seconds < plain_seconds else (None, plain_seconds)
        is_asked_for = self.compile_setting == "on"
        updates = self.updates_left[trial.batch.image_size]
        all_seconds = 60 * self.minutes if self.minutes else seconds * self.updates_left.total()
        is_long = all_seconds * updates / self.updates_left.total() > SECONDS_TO_REPAY_COMPILING
        if is_asked_for or (self.compile_setting == "auto" and is_long):
            notice("Compiling the update, which can take a minute.")
            path = COMPILED_GRAPH if graph_seconds < math.inf else COMPILED
            if (compiled_seconds := self._try(path, trial)) < (math.inf if is_asked_for else seconds):
                best, seconds = path, compiled_seconds
            elif best and self._try(best, trial) == math.inf:  # only one graph is kept at a time, to save memory
                best = None
        if best:
            notice(
                f"An update takes {1000 * seconds:.1f} ms as {best.name}, and {1000 * plain_seconds:.1f} ms plainly."
            )
        else:
            self._drop_fast_path()
            notice(f"Training goes on with plain updates, which take {1000 * plain_seconds:.1f} ms.")

    def _try(self, path: FastPath, trial: Trial) -> float:
        """Makes this the fast path if it passes. Returns the seconds that it takes, which are infinite if not."""
        self._drop_fast_path()
        try:
            self.fast = self._build(path, trial)
            self._in_every_process(partial(trial.check, self.fast, path.tolerance))
            return self._in_every_process(partial(trial.seconds, self.fast))
        except Rejected as reason:
            notice(f"The update does not work as {path.name} here ({reason}). Nothing is lost.")
        self._drop_fast_path()
        return math.inf

    def _build(self, path: FastPath, trial: Trial) -> Update:
        trial.restore()
        updater, is_parallel = self.updater, self.processes.size > 1
        if path.is_compiled:
            updater = self._in_every_process(lambda: compiled(updater))
            if is_parallel:  # the compiler runs at the first call, and may be missing on one machine
                self._in_every_process(lambda: rehearse(updater, trial.batch, copies=1))
        update = ParallelUpdate(updater) if is_parallel else updater.update
        if not path.is_graphed:
            return update
        warm_ups = DDP_WARM_UPS if is_parallel else 1
        return self._in_every_process(lambda: GraphedUpdate(update, updater.optimizer, trial.batch, warm_ups))

    def _in_every_process[T](self, work: Callable[[], T]) -> T:
        """All the processes must take the same path, so a failure in one rejects it for all."""
        try:
            result, failure = work(), None
        except Exception as error:  # the compiler, CUDA and a user's own layers each raise their own kinds
            failure = first_line(getattr(error, "inner_exception", error))  # the compiler wraps the cause
        if failures := list(filter(None, self.processes.gather(failure))):
            raise Rejected(failures[0])
        return result

    def _drop_fast_path(self) -> None:
        self.fast = None
        if self.has_fast_paths:
            self.updater.optimizer.zero_grad()  # the gradients are in the graph's memory
            free_memory()

    @contextmanager
    def _set_up_for_cuda(self) -> Iterator[None]:
        """Shapes repeat in training, so it pays to let cuDNN time its convolution kernels, and keep the best."""
        if not self.stream:
            yield
            return
        earlier, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            with on_stream(self.stream):
                yield
        finally:
            torch.backends.cudnn.benchmark = earlier
