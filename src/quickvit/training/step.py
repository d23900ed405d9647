"""One update of the weights. Nothing here reads a value back from the device, so the host never waits for it."""

import gc
from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from quickvit.messages import UserError, first_line, notice
from quickvit.runtime import PATIENCE, Runtime, photos_per_pass
from quickvit.settings import Settings
from quickvit.training.batches import Batch

T = TypeVar("T")
BATCHES_TO_REPAY_COMPILING = 3000


def should_compile(settings: Settings, runtime: Runtime, updates_left: int) -> bool:
    if settings.run.compile != "auto":
        return settings.run.compile == "on"
    is_long = updates_left * settings.training.accumulation_steps >= BATCHES_TO_REPAY_COMPILING
    return runtime.device.type == "cuda" and is_long


class Step:
    def __init__(
        self,
        objective: nn.Module,
        optimizer: torch.optim.Optimizer,
        settings: Settings,
        runtime: Runtime,
        tokens: int,
        compiled: bool,
    ) -> None:
        """`objective` turns a batch into a loss, with about this many `tokens` for each photo."""
        self.objective, self.optimizer, self.compiled = objective, optimizer, compiled
        self.runtime = runtime
        self.max_grad_norm = settings.training.max_grad_norm or torch.inf
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
        self.failures_in_a_row = torch.zeros((), device=runtime.device)  # updates skipped for non-finite gradients
        self.micro_batch = settings.training.batch_size
        if runtime.device.type == "cpu":
            self.micro_batch = min(self.micro_batch, photos_per_pass(runtime.device, tokens))
        self.eager: nn.Module = objective
        self.forward: Callable[..., Tensor] | None = None  # made at the first update

    def __call__(self, batch: Batch) -> Tensor:
        """Update the weights, and return this process's share of the mean loss."""
        self.prepare(batch)
        loss = self._with_retries(lambda: self._accumulate(batch), alone=self.runtime.team.size == 1)
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self.parameters, self.max_grad_norm)
        failed = (~norm.isfinite()).float()
        self.failures_in_a_row = (self.failures_in_a_row + 1) * failed
        if not self.scaler.is_enabled():
            # The flag by which a scaler makes the fused optimiser skip an update, with no host sync.
            self.optimizer.found_inf = failed  # type: ignore[attr-defined]
        with self.runtime.autocast():  # for Muon's matrix products
            self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss

    def prepare(self, batch: Batch) -> None:
        """Once: see what fits, and set up DDP and compiling."""
        if self.forward is not None:
            return
        device, team = self.runtime.device, self.runtime.team
        if device.type == "cuda" and (team.size > 1 or self.compiled):
            # One process cannot retry alone, and a CUDA graph keeps what it took. So find out now what fits in all.
            self._with_retries(lambda: self._rehearse(batch))
            self.micro_batch = min(team.gather(self.micro_batch))
            self.free_memory()
        if team.size > 1:
            group = dist.new_group(backend="nccl", timeout=PATIENCE) if device.type == "cuda" else None
            self.eager = DistributedDataParallel(self.objective, process_group=group)
        self.forward = self.eager
        if self.compiled:
            notice("Compiling the training step, which can take a minute or two.")
            mode = "reduce-overhead" if device.type == "cuda" else None  # this mode replays CUDA graphs
            self.forward = torch.compile(self.eager, mode=mode, dynamic=False)

    def _rehearse(self, batch: Batch) -> None:
        """One micro-batch, beside the room that Adam's two states, summed gradients, DDP and NCCL will take."""
        later_bytes = 4 * sum(parameter.nbytes for parameter in self.parameters) + 2**29
        reserved = torch.empty(later_bytes, dtype=torch.uint8, device=self.runtime.device)
        self.objective(*(part[: self.micro_batch] for part in batch)).backward()
        del reserved

    def _accumulate(self, batch: Batch) -> Tensor:
        assert self.forward is not None
        micro_batches = list(zip(*(part.split(self.micro_batch) for part in batch), strict=True))
        if self.compiled and len(micro_batches) > 1:
            # A CUDA graph reuses its output memory at each replay, so sums need gradient tensors of their own.
            for parameter in self.parameters:
                parameter.grad = torch.zeros_like(parameter)
        else:
            self.optimizer.zero_grad()
        total = torch.zeros((), device=self.runtime.device)
        for micro_batch in micro_batches:
            if self.compiled:
                torch.compiler.cudagraph_mark_step_begin()
            hold_back = isinstance(self.eager, DistributedDataParallel) and micro_batch is not micro_batches[-1]
            with self.eager.no_sync() if hold_back else nullcontext():  # type: ignore[operator]
                loss = self.forward(*micro_batch)
                total += loss.detach()
                self.scaler.scale(loss * self.runtime.team.size).backward()  # DDP averages; we want the sum
        return total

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
                    self.forward, self.compiled = self.eager, False
                else:
                    raise UserError(f"compiling failed ({first_line(error)}). Use --compile off.") from error
            self.free_memory()

    def free_memory(self) -> None:
        """For when the shapes change. CUDA graphs made for the old ones would keep their memory to the end."""
        self.optimizer.zero_grad()
        if self.compiled:
            torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()

    def _halve_micro_batch(self, alone: bool) -> None:
        if self.micro_batch == 1 or not alone:
            raise UserError("the GPU is out of memory. Lower batch_size or image_size.")
        self.micro_batch = (self.micro_batch + 1) // 2
        notice(
            f"Out of GPU memory: now running {self.micro_batch} photos at a time, and accumulating twice as often. "
            "The effective batch is unchanged."
        )
