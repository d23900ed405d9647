"""Patch dropout: train on a random part of each photo's patches."""

import torch
from torch import Tensor, nn

from quickvit.tokens.gather import best_patches, take


class PatchDropout(nn.Module):
    def __init__(self, share: float = 0.0, before_block: int = 0) -> None:
        super().__init__()
        self.share, self.before_block = share, before_block

    def forward(self, tokens: Tensor) -> Tensor:
        if not self.training or not self.share:
            return tokens
        photos, patches = tokens.shape[0], tokens.shape[1] - 1
        scores = torch.rand(photos, patches, device=tokens.device)
        return take(tokens, best_patches(scores, max(1, round(patches * (1 - self.share)))))
