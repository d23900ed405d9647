"""Picks the device, and says why when an NVIDIA card is there but cannot be used."""

import os
import subprocess
import warnings
from typing import NamedTuple

import torch

from quickvit.messages import UserError, first_line, is_out_of_memory, notice

INSTALL = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/{}"


class Card(NamedTuple):
    name: str
    driver: float  # such as 580.159
    capability: float  # the generation of its chip, such as 7.5


class Build(NamedTuple):
    """One of PyTorch's CUDA builds, and what it needs."""

    name: str
    min_driver: int
    min_capability: float
    max_capability: float


BUILDS = (Build("cu130", 580, 7.5, 99.0), Build("cu126", 525, 5.0, 9.0))


def choose_device(name: str) -> torch.device:
    if name == "mps" and not torch.backends.mps.is_available():
        raise UserError("device is mps, but PyTorch sees no Apple GPU. Use --device cpu.")
    if name in ("cpu", "mps"):
        return torch.device(name)
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    with warnings.catch_warnings(action="ignore"):  # PyTorch's own words on an old driver or card; ours follow
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0  # an old driver still counts its cards
        if 0 < count <= index:
            raise UserError(f"device is cuda:{index}, but PyTorch sees {count} GPUs. Check nvidia-smi, or use another.")
        failure = _try_a_kernel(index) if count else None
    if count and not failure:
        return torch.device("cuda", index)
    problem = _diagnose(_ask_the_driver(index), failure)
    if name != "auto":
        raise UserError(
            f"device is {name}, but {problem or 'PyTorch sees 0 GPUs. Check nvidia-smi, or use --device cpu.'}"
        )
    if problem:
        notice(f"Using the CPU, which is far slower, because {problem}")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def _try_a_kernel(index: int) -> str | None:
    """PyTorch lists a card even if it has no code for it."""
    try:
        torch.cuda.set_device(index)
        torch.ones(1, device=f"cuda:{index}").add(1).item()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise UserError(
                "the GPU's memory is full. See what holds it in nvidia-smi, or use --device cpu."
            ) from error
        return first_line(error)
    return None


def _ask_the_driver(index: int) -> Card | None:
    command = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader", f"--id={index}"]
    try:
        name, driver, capability = subprocess.check_output(command, text=True, timeout=20).strip().rsplit(", ", 2)
        return Card(name, float(".".join(driver.split(".")[:2])), float(capability))
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _diagnose(card: Card | None, failure: str | None) -> str | None:
    """The cause and the remedy, or None if there is simply no card to use."""
    if card is None:
        return failure and f"the GPU cannot run this PyTorch ({failure}). Check nvidia-smi, or use --device cpu."
    if not failure and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None  # the user has hidden it
    suitable = [build for build in BUILDS if build.min_capability <= card.capability <= build.max_capability]
    if not suitable:
        return f"your {card.name} is older than any card that PyTorch still supports."
    usable = next((build for build in suitable if card.driver >= build.min_driver), None)
    remedy = f"Run: {INSTALL.format((usable or suitable[0]).name)}"
    if not usable:
        remedy = f"Update the NVIDIA driver to {suitable[0].min_driver} or later. {remedy}"
    if torch.version.cuda is None:
        return f"this PyTorch is built without CUDA, so it cannot use your {card.name}. {remedy}"
    if failure:
        return f"this PyTorch cannot run on your {card.name} ({failure}). {remedy}"
    if card.driver < (580 if int(torch.version.cuda.partition(".")[0]) >= 13 else 525):
        return f"NVIDIA driver {card.driver:g} is too old for this PyTorch's CUDA {torch.version.cuda}. {remedy}"
    return f"PyTorch cannot open your {card.name}. Check CUDA_VISIBLE_DEVICES, or restart if the driver was updated."
