"""The processes that torchrun starts for one run, and how they agree on things."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from quickvit.messages import UserError

TIMEOUT = timedelta(hours=6)  # another machine may still be decoding its photos


@dataclass(frozen=True)
class ProcessGroup:
    """The processes talk over gloo, so that agreeing on something never waits for a GPU."""

    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls) -> "ProcessGroup":
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        dist.init_process_group("gloo", timeout=TIMEOUT)
        return cls(dist.get_rank(), dist.get_world_size())

    def leave(self) -> None:
        """Only at exit. Were DDP the last to hold the group, it would wait for gloo's threads, and they for its GIL."""
        if self.size > 1:
            atexit.register(dist.destroy_process_group)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather[T](self, value: T) -> list[T]:
        """Every process's value, in the order of their ranks."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def from_main[T](self, work: Callable[[], T]) -> T:
        """Only the main process does the work. All get its result, or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome = [work()]
            except UserError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], UserError):
            raise outcome[0]
        return outcome[0]

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some process raised it."""
        votes = torch.tensor(flags, dtype=torch.int32)
        if self.size > 1:
            dist.all_reduce(votes)
        return [vote > 0 for vote in votes.tolist()]
