"""Muon: momentum whose update to a weight matrix is made equally strong in all its directions.

A gradient is dominated by a few directions, so the rest are learned slowly. Evening them out saves epochs.
PyTorch has a Muon too, but it takes no convolutions, cannot skip an update without a host sync, and is slow on a CPU.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
ITERATIONS = 5
POLYNOMIAL = (3.4445, -4.775, 2.0315)  # a x + b x^3 + c x^5 drives any x in (0, 1] to about 1 in few rounds
ADAM_STEP_SIZE = 0.2  # the typical entry of AdamW's update, over its lr. Matching it lets one lr serve both


def orthogonalise(matrices: Tensor) -> Tensor:
    """[K, rows, columns]: the same singular vectors, with singular values near 1 (Newton-Schulz)."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = POLYNOMIAL
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


class MuonBesideAdamW(torch.optim.AdamW):
    """Groups with `muon` set get Muon, and the others AdamW."""

    def __init__(self, groups: list[dict[str, Any]], autocast: Callable[[], Any] = nullcontext, **options: Any) -> None:
        """Muon's matrix products run under `autocast`."""
        super().__init__(groups, **options)
        self.autocast = autocast

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        for group in groups:
            if group.get("muon"):
                by_shape = defaultdict(list)
                for weight in (weight for weight in group["params"] if weight.grad is not None):
                    by_shape[weight.shape].append(weight)
                for weights in by_shape.values():  # every block has the same shapes, so they share one batch
                    with self.autocast():
                        self._update(weights, group["lr"], group["weight_decay"])
        self.param_groups = [group for group in groups if not group.get("muon")]
        try:
            super().step()
        finally:
            self.param_groups = groups

    def _update(self, weights: list[Tensor], lr: float | Tensor, weight_decay: float) -> None:
        gradients = torch.stack([weight.grad.flatten(1) for weight in weights])  # type: ignore[union-attr]
        state = self.state[weights[0]]
        if not state:
            state.update(momentum=torch.zeros_like(gradients), step=gradients.new_zeros(()))  # AdamW loads a step
        # A tensor, so that the host need not wait.
        goes_ahead = getattr(self, "found_inf", gradients.new_zeros(())) == 0
        gradients = gradients.where(goes_ahead, state["momentum"])
        state["momentum"].lerp_(gradients, 1 - MOMENTUM)
        updates = orthogonalise(gradients.lerp_(state["momentum"], MOMENTUM))  # Nesterov's look ahead
        updates *= ADAM_STEP_SIZE * max(updates.shape[1:]) ** 0.5
        updates += weight_decay * torch.stack([weight.flatten(1) for weight in weights])
        torch._foreach_sub_(weights, list((updates * (lr * goes_ahead)).reshape(-1, *weights[0].shape)))
