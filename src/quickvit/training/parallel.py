"""Training in several processes. Each takes a share of every batch, and DDP averages their gradients."""

from contextlib import nullcontext

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from quickvit.training.batches import Batch


class DataParallelObjective:
    """Stands in for the objective. It lets the gradients cross between processes only once an update."""

    def __init__(self, objective: nn.Module, group: dist.ProcessGroup | None) -> None:
        self.ddp = DistributedDataParallel(objective, process_group=group)
        self.photos_left = 0  # of the update under way; whoever starts one sets it

    def __call__(self, images: Tensor, micro_batch: Batch) -> Tensor:
        self.photos_left -= len(micro_batch)
        with self.ddp.no_sync() if self.photos_left else nullcontext():
            return self.ddp(images, micro_batch)
