"""Tells whether a photo is unlike those that the model knows, from the same pass that classifies it.

The probabilities cannot tell: they only choose among the classes, however badly all of them fit.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quickvit.model.vit import VisionTransformer, Watch

MIDDLE = 2 / 3  # of the depth. Training teaches the top blocks to ignore all but the class, so oddness shows lower down


class Observation(NamedTuple):
    outputs: Tensor  # [N, classes] logits, or [N, D] features
    descriptors: Tensor  # [N, 2, D]: each photo after the middle block and after the last, scaled to length 1


def middle_block(depth: int) -> int:
    return max(0, round(MIDDLE * depth) - 1)


def observe(
    model: VisionTransformer, images: Tensor, function: Callable[[Tensor, Watch], Tensor] | None = None
) -> Observation:
    """`function` is the model itself, or `model.features`."""
    wanted, pooled = (middle_block(len(model.blocks)), len(model.blocks) - 1), {}

    def watch(index: int, tokens: Tensor) -> None:
        if index in wanted:
            pooled[index] = model.pool(tokens)

    outputs = (function or model)(images, watch)
    return Observation(outputs, F.normalize(torch.stack([pooled[index] for index in wanted], dim=1).float(), dim=2))


def evidence(seen: Observation, centres: Tensor, whitening: Tensor) -> Tensor:
    """[N, 3]: the log of each descriptor's squared Mahalanobis distance, and the top logit's lead over the mean."""
    offsets = (seen.descriptors - centres).transpose(0, 1) @ whitening  # [2, N, D]
    logits = seen.outputs.float()
    lead = logits.amax(dim=1, keepdim=True) - logits.mean(dim=1, keepdim=True)
    return torch.cat([(offsets.square().sum(dim=2).T + 1e-12).log(), lead], dim=1)


class Familiarity(nn.Module):
    """Two tests, each a weighted sum of the evidence with a limit. training/familiarity.py fits them."""

    centres: Tensor  # [2, D]
    whitening: Tensor  # [2, D, D]
    weights: Tensor  # [3, tests]
    limits: Tensor  # [tests]

    def __init__(self, fitted: dict[str, Tensor]) -> None:
        super().__init__()
        for name, value in fitted.items():
            self.register_buffer(name, value)

    def forward(self, seen: Observation) -> Tensor:
        """[N], true for an unfamiliar photo."""
        return (evidence(seen, self.centres, self.whitening) @ self.weights - self.limits).amax(dim=1) > 0
