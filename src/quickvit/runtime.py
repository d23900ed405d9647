"""The machine that a run has: its device and precision, and the other processes under torchrun."""

import ctypes
import platform
from dataclasses import dataclass

import torch
from torch import Tensor

from quickvit.devices import choose_device
from quickvit.messages import UserError
from quickvit.processes import ProcessGroup

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CPU_TOKENS = 3200  # in one pass; more only take memory
# A GPU needs far more in each pass, or it finishes one kernel before Python has launched the next.
CUDA_SCORING_TOKENS, MPS_SCORING_TOKENS, MAX_SCORING_PHOTOS = 65_536, 12_800, 1024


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


def micro_batch_size(device: torch.device, batch_size: int, patches: int) -> int:
    """How many photos training runs at a time."""
    return min(batch_size, max(1, CPU_TOKENS // patches)) if device.type == "cpu" else batch_size


def photos_to_score(device: torch.device, patches: int) -> int:
    """How many photos validation and inference run at a time."""
    tokens = {"cpu": CPU_TOKENS // 2, "cuda": CUDA_SCORING_TOKENS}.get(device.type, MPS_SCORING_TOKENS)
    return max(1, min(tokens // patches, MAX_SCORING_PHOTOS))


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
        scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")
        scaler.scale(torch.zeros((), device=self.device))  # it makes its tensors at its first use
        return scaler

    def send(self, tensor: Tensor) -> Tensor:
        """Copy to the device without waiting for it. PyTorch keeps the pinned copy until the GPU has read it."""
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def __str__(self) -> str:
        card = f" ({torch.cuda.get_device_name(self.device)})" if self.device.type == "cuda" else ""
        processes = f", {self.processes.size} processes" if self.processes.size > 1 else ""
        return f"{self.device}{card}, {self.precision}{processes}"
