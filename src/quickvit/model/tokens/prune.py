"""Attention pruning (EViT, arXiv 2202.07800): keep what the CLS token attends to, and fuse the rest into one token."""

from typing import NamedTuple

import torch
from torch import Tensor

from quickvit.model.tokens.gather import best_patches, take


class Pruning(NamedTuple):
    staying: Tensor  # [B, 1 + K] indices, with the CLS token first
    shares: Tensor  # [B, 1, N]: each token's part in the fused one

    def apply(self, tokens: Tensor) -> Tensor:
        """[B, N, D] -> [B, 1 + K + 1, D]"""
        return torch.cat([take(tokens, self.staying), self.shares.to(tokens.dtype) @ tokens], dim=1)


def plan_pruning(attention: Tensor, count: int, prefix: int) -> Pruning:
    """`attention` is [B, N]: how much the CLS token looks at each token."""
    staying = best_patches(attention[:, prefix:], count, prefix)
    rest = (attention + 1e-12).scatter(1, staying, 0.0)
    return Pruning(staying, (rest / rest.sum(dim=1, keepdim=True))[:, None])
