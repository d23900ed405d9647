"""Patch dropout: train on a random part of each photo's patches."""

import torch
from torch import Tensor, nn


def keep_patches(tokens: Tensor, scores: Tensor, count: int) -> Tensor:
    """Keep the CLS token and the `count` patches that score highest."""
    cls, patches = tokens[:, :1], tokens[:, 1:]  # [B, 1, D], [B, N, D]
    best = scores.topk(count, dim=1).indices  # indices, since a threshold miscounts ties
    return torch.cat([cls, patches.take_along_dim(best[..., None], dim=1)], dim=1)


class PatchDropout(nn.Module):
    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share

    def forward(self, tokens: Tensor) -> Tensor:
        if not self.training or not self.share:
            return tokens
        photos, patches = tokens.shape[0], tokens.shape[1] - 1
        scores = torch.rand(photos, patches, device=tokens.device)
        return keep_patches(tokens, scores, max(1, round(patches * (1 - self.share))))
