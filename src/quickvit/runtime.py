"""The machine that a run has: its device and precision, and the other processes under torchrun."""

import atexit
import ctypes
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from quickvit.messages import UserError

T = TypeVar("T")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PATIENCE = timedelta(hours=6)  # another machine may still be decoding its photos


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    device = torch.device(name)
    if device.type == "cuda":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0  # an old driver still counts its cards
        if device.index >= count:
            raise UserError(f"device is {name}, but PyTorch sees {count} GPUs. Check nvidia-smi, or use --device cpu.")
        torch.cuda.set_device(device)
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise UserError("device is mps, but PyTorch sees no Apple GPU. Use --device cpu.")
    return device


def choose_precision(name: str, device: torch.device) -> str:
    if name != "auto":
        return name
    if device.type == "cpu":  # without these instructions bf16 is emulated, and slower than fp32
        return "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"
    if device.type == "mps":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def reuse_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, which then zeroes it again for the next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 2**31 - 1)


def photos_per_pass(device: torch.device, tokens: int) -> int:
    """How many photos to run at a time. Past a few thousand tokens, a CPU only loses memory."""
    return max(1, (3200 if device.type == "cpu" else 25600) // tokens)


def photos_to_score(device: torch.device, patches: int) -> int:
    """The same for inference, which is fastest in smaller batches."""
    return photos_per_pass(device, 2 * patches)


@dataclass(frozen=True)
class Team:
    """The processes of one run. They talk over gloo, so that agreeing on something never waits for a GPU."""

    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls) -> "Team":
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        dist.init_process_group("gloo", timeout=PATIENCE)
        return cls(dist.get_rank(), dist.get_world_size())

    def leave(self) -> None:
        """Only at exit. Were DDP the last to hold the group, it would wait for gloo's threads, and they for its GIL."""
        if self.size > 1:
            atexit.register(dist.destroy_process_group)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every process's value, in the order of their ranks."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def from_leader(self, work: Callable[[], T]) -> T:
        """Only the leader does the work. All get its result, or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.is_leader:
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
        return votes.bool().tolist()


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str
    team: Team

    @classmethod
    def start(cls, device_name: str, precision: str, team: Team) -> "Runtime":
        if team.size > 1 and device_name.startswith("cuda:"):
            raise UserError(f"device is {device_name}, but torchrun gives each process its own GPU. Use cuda.")
        device = choose_device(device_name)
        if device.type == "cpu":
            reuse_freed_memory()
        return cls(device, choose_precision(precision, device), team)

    def seed(self, seed: int) -> None:
        """Seed this device alone. torch.manual_seed visits every kind of device, too slowly for each update."""
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            getattr(torch, self.device.type).manual_seed(seed)

    def autocast(self) -> torch.autocast:
        if self.precision == "fp32":
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, DTYPES[self.precision])

    def send(self, tensor: Tensor) -> Tensor:
        """Copy to the device without waiting for it. PyTorch keeps the pinned copy until the GPU has read it."""
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def __str__(self) -> str:
        card = f" ({torch.cuda.get_device_name(self.device)})" if self.device.type == "cuda" else ""
        processes = f", {self.team.size} processes" if self.team.size > 1 else ""
        return f"{self.device}{card}, {self.precision}{processes}"
