"""Wraps the update in all that makes it fast or survivable: DDP, compiling, and retries when memory runs out."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from quickvit.messages import UserError, first_line, notice
from quickvit.processes import TIMEOUT
from quickvit.training.batches import Batch
from quickvit.training.loop import Updater
from quickvit.training.optimizer import parameters_of
from quickvit.training.parallel import DataParallelObjective
from quickvit.training.schedule import Schedule

T = TypeVar("T")
BATCHES_TO_REPAY_COMPILING = 3000


class Execution:
    def __init__(self, updater: Updater, compile: str = "off", schedule: Schedule | None = None, done: int = 0) -> None:
        self.plain, self.runtime = updater, updater.runtime
        self.compiled, self.full_size, self.image_size = compile == "on", 0, 0
        if schedule:
            batches_left = (schedule.total_updates - done) * schedule.settings.accumulation_steps
            is_long = batches_left >= BATCHES_TO_REPAY_COMPILING
            self.compiled |= compile == "auto" and self.runtime.device.type == "cuda" and is_long
            self.full_size, self.largest = schedule.update_size // schedule.processes, schedule.image_sizes[-1]
        self.updater: Updater | None = None  # made at the first update
        self.parallel: DataParallelObjective | None = None

    def __call__(self, batch: Batch, lr: float) -> tuple[Tensor, Tensor]:
        if self.compiled:
            batch = batch.padded(self.full_size)
        if self.updater is None:
            self._prepare(batch)
        elif batch.image_size != self.image_size:
            self._free_memory()
        self.image_size = batch.image_size
        return self._with_retries(lambda: self._update(batch, lr), alone=self.runtime.processes.size == 1)

    def _update(self, batch: Batch, lr: float) -> tuple[Tensor, Tensor]:
        assert self.updater
        if self.parallel:
            self.parallel.photos_left = len(batch)
        return replace(self.updater, micro_batch_size=self.plain.micro_batch_size).update(batch, lr)

    def _prepare(self, batch: Batch) -> None:
        device, processes = self.runtime.device, self.runtime.processes
        objective = self.plain.objective
        assert isinstance(objective, nn.Module)
        if device.type == "cuda" and processes.size > 1:
            # One process cannot retry alone, so find out now what fits in all.
            self._with_retries(lambda: self._rehearse(replace(batch, image_size=self.largest)))
            self.plain = replace(self.plain, micro_batch_size=min(processes.gather(self.plain.micro_batch_size)))
            self._free_memory()
        if self.compiled:
            notice("Compiling the training step, which can take a minute or two.")
            objective = torch.compile(objective, mode=None, dynamic=False)
        if processes.size > 1:
            group = dist.new_group(backend="nccl", timeout=TIMEOUT) if device.type == "cuda" else None
            objective = self.parallel = DataParallelObjective(objective, group)  # type: ignore[arg-type]
        self.updater = replace(self.plain, objective=objective)

    def _rehearse(self, batch: Batch) -> None:
        """One micro-batch, beside the room that Adam's two states, summed gradients, DDP and NCCL will take."""
        later_bytes = 4 * sum(parameter.nbytes for parameter in parameters_of(self.plain.optimizer)) + 2**29
        reserved = torch.empty(later_bytes, dtype=torch.uint8, device=self.runtime.device)
        micro_batch = batch[: self.plain.micro_batch_size]
        images = self.plain.augment(micro_batch)
        with self.runtime.autocast():
            loss = self.plain.objective(images, micro_batch)
        loss.backward()
        del reserved

    def _with_retries(self, work: Callable[[], T], alone: bool = True) -> T:
        """Out of memory, halve the micro-batch. With no working compiler, go on without one."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                # Also by its text: the compiler wraps torch.OutOfMemoryError, and MPS does not use it.
                if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
                    self._halve_micro_batch(alone)
                elif not isinstance(error, torch._dynamo.exc.TorchDynamoException):
                    raise
                elif alone:
                    notice(f"Compiling failed ({first_line(error)}), so training goes on without it.")
                    self.updater, self.compiled = self.plain, False
                else:
                    raise UserError(f"compiling failed ({first_line(error)}). Use --compile off.") from error
            self._free_memory()

    def _free_memory(self) -> None:
        self.plain.optimizer.zero_grad()
        if self.compiled:
            torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()

    def _halve_micro_batch(self, alone: bool) -> None:
        if self.plain.micro_batch_size == 1 or not alone:
            raise UserError("the GPU is out of memory. Lower batch_size or image_size.")
        self.plain = replace(self.plain, micro_batch_size=(self.plain.micro_batch_size + 1) // 2)
        notice(
            f"Out of GPU memory: now running {self.plain.micro_batch_size} photos at a time, and accumulating twice as "
            "often. The effective batch is unchanged."
        )
