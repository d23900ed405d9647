"""The machine that a run has: its device and precision, and the other processes under torchrun."""

import ctypes
import os
import platform
from dataclasses import dataclass

import torch
from torch import Tensor

from quickvit.messages import UserError
from quickvit.processes import ProcessGroup

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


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


def micro_batch_size(device: torch.device, batch_size: int, tokens: int) -> int:
    return min(batch_size, photos_per_pass(device, tokens)) if device.type == "cpu" else batch_size


def photos_to_score(device: torch.device, patches: int) -> int:
    """How many photos inference runs at a time. It is fastest in smaller batches than training."""
    return photos_per_pass(device, 2 * patches)


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str
    processes: ProcessGroup

    @classmethod
    def start(cls, device_name: str, precision: str, processes: ProcessGroup) -> "Runtime":
        if processes.size > 1 and device_name.startswith("cuda:"):
            raise UserError(f"device is {device_name}, but torchrun gives each process its own GPU. Use cuda.")
        device = choose_device(device_name)
        if device.type == "cpu":
            reuse_freed_memory()
        return cls(device, choose_precision(precision, device), processes)

    def seed(self, seed: int) -> None:
        """Seed this device alone. torch.manual_seed visits every kind of device, too slowly for each update."""
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            getattr(torch, self.device.type).manual_seed(seed)

    def autocast(self) -> torch.autocast:
        if self.precision == "fp32":
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, DTYPES[self.precision])

    def make_scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")

    def send(self, tensor: Tensor) -> Tensor:
        """Copy to the device without waiting for it. PyTorch keeps the pinned copy until the GPU has read it."""
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def __str__(self) -> str:
        card = f" ({torch.cuda.get_device_name(self.device)})" if self.device.type == "cuda" else ""
        processes = f", {self.processes.size} processes" if self.processes.size > 1 else ""
        return f"{self.device}{card}, {self.precision}{processes}"
