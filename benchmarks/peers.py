"""What the training peers share: quickvit's device and precision, and an ordinary PyTorch epoch."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from quickvit.devices import choose_device
from quickvit.processes import ProcessGroup
from quickvit.runtime import Runtime, choose_precision

DEVICE = choose_device("auto")
RUNTIME = Runtime(DEVICE, choose_precision("auto", DEVICE), ProcessGroup())
Batches = Iterable[tuple[Tensor, Tensor]]


def tune_timm() -> None:
    """Call it before a model is made."""
    import timm.layers

    torch.backends.cudnn.benchmark = True
    if DEVICE.type == "cpu" and RUNTIME.precision == "bf16":
        timm.layers.set_fused_attn(False)  # the fused kernel's backward pass is slow there


def cosine_schedule(optimizer: torch.optim.Optimizer, updates: int, warmup: int) -> Any:
    from timm.scheduler import CosineLRScheduler

    return CosineLRScheduler(optimizer, updates, warmup_t=warmup, warmup_lr_init=1e-6, t_in_epochs=False)


class Loop:
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        compiled: bool = False,
        schedule: Any = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self.model, self.optimizer, self.schedule, self.max_grad_norm = model, optimizer, schedule, max_grad_norm
        mode = "reduce-overhead" if DEVICE.type == "cuda" else None
        self.forward: Callable[[Tensor], Tensor] = torch.compile(model, mode=mode) if compiled else model
        self.scaler = torch.amp.GradScaler(DEVICE.type, enabled=RUNTIME.precision == "fp16")
        self.updates = 0

    def train(self, batches: Batches, reads_each_loss: bool = False) -> int:
        """One epoch. Returns how many photos it saw."""
        self.model.train()
        seen = 0
        for images, targets in batches:
            with RUNTIME.autocast():
                logits = self.forward(images.to(DEVICE))
                loss = nn.functional.cross_entropy(logits, targets.to(DEVICE), label_smoothing=0.1)
            self.optimizer.zero_grad()
            self.scaler.scale(loss).backward()
            if self.max_grad_norm:
                self.scaler.unscale_(self.optimizer)
                nn.utils.clip_grad_norm_(self.model.parameters(), self.max_grad_norm)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.updates, seen = self.updates + 1, seen + len(images)
            if self.schedule:
                self.schedule.step_update(self.updates)
            if reads_each_loss:
                loss.item()
        loss.item()  # waits for the device
        return seen


@torch.no_grad()
def score(model: nn.Module, batches: Batches) -> dict[str, float]:
    model.eval()
    with RUNTIME.autocast():
        is_right = torch.cat([model(x.to(DEVICE)).argmax(dim=1) == labels.to(DEVICE) for x, labels in batches]).cpu()
    return {"accuracy": is_right.double().mean().item(), "images": len(is_right)}
