"""What to do when the GPU runs out of memory: take fewer photos at a time."""

import gc
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_map_only

from quickvit.messages import OUT_OF_MEMORY, UserError, is_out_of_memory, notice


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def copy_to_host[T](values: T) -> T:
    """The same dictionaries and lists, with a copy of each tensor. It waits for a GPU once, not once a tensor."""
    devices = set()

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        devices.add(tensor.device)
        return tensor.detach().to("cpu", non_blocking=tensor.is_cuda, copy=True)

    copies = tree_map_only(torch.Tensor, copy, values)
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    return copies


@dataclass
class BatchLimit:
    """How many photos to take at a time. It halves whenever they do not fit, and stays that way."""

    size: int
    message: str = "Out of GPU memory: now running {} photos at a time."

    def run[T](self, work: Callable[[int], T]) -> T:
        """`work` is given the size. It must be safe to start again."""
        while True:
            try:
                return work(self.size)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            free_memory()  # only now, since the error's traceback held on to the tensors
            if self.size == 1:
                raise UserError(OUT_OF_MEMORY)
            self.size = (self.size + 1) // 2
            notice(self.message.format(self.size))
