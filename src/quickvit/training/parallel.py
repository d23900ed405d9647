"""Training in several processes. Each takes a share of every batch, and DDP averages their gradients."""

import inspect
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from quickvit.memory import BatchLimit
from quickvit.processes import TIMEOUT
from quickvit.training.batches import Batch
from quickvit.training.loop import Updater
from quickvit.training.optimizer import parameters_of
from quickvit.training.retries import HALVED

DDP_WARM_UPS = 11  # DDP times its first ten updates, which a CUDA graph cannot record
COPIES_TO_TRAIN, COPIES_FOR_A_TRIAL = 4, 10  # of the weights: gradients, running averages, DDP's buckets, outcomes
# Buffers are constants here, so sending them before each pass would be a waste. Newer PyTorch has renamed the option.
IS_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
BUFFERS_STAY = {"forward_sync_buffers" if IS_RENAMED else "broadcast_buffers": False}


@cache
def _nccl_group() -> Any:
    return dist.new_group(backend="nccl", timeout=TIMEOUT)


class ParallelUpdate:
    """The same update, with gradients that cross between the processes after the last micro-batch only."""

    def __init__(self, updater: Updater) -> None:
        group = _nccl_group() if updater.runtime.device.type == "cuda" else None
        self.updater = updater
        self.ddp = DistributedDataParallel(updater.objective, process_group=group, **BUFFERS_STAY)  # type: ignore[arg-type]

    def __call__(self, batch: Batch, lr: float | Tensor) -> tuple[Tensor, Tensor]:
        photos_left = len(batch)

        def objective(images: Tensor, micro_batch: Batch) -> Tensor:
            nonlocal photos_left
            photos_left -= len(micro_batch)
            with self.ddp.no_sync() if photos_left else nullcontext():
                return self.ddp(images, micro_batch)

        return replace(self.updater, objective=objective).update(batch, lr)


def rehearse(updater: Updater, batch: Batch, copies: int) -> None:
    """One micro-batch in this process alone, beside room for NCCL and for this many more copies of the weights.

    A process that failed inside a real update would leave the others waiting for its gradients.
    """
    updater.optimizer.zero_grad()
    later_bytes = copies * sum(parameter.nbytes for parameter in parameters_of(updater.optimizer)) + 2**29
    reserved = torch.empty(later_bytes, dtype=torch.uint8, device=updater.runtime.device)
    micro_batch = batch[: updater.micro_batch_size]
    images = updater.augment(micro_batch)
    with updater.runtime.autocast():
        loss = updater.objective(images, micro_batch)
    loss.backward()
    del reserved


def fit_to_memory(updater: Updater, batch: Batch) -> Updater:
    """With micro-batches that fit in every process."""
    limit = BatchLimit(updater.micro_batch_size, HALVED)
    limit.run(lambda size: rehearse(replace(updater, micro_batch_size=size), batch, COPIES_TO_TRAIN))
    return replace(updater, micro_batch_size=min(updater.runtime.processes.gather(limit.size)))
