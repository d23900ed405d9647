"""Picking tokens by their indices, which all the ways of reducing them share."""

import torch
from torch import Tensor


def take(tokens: Tensor, indices: Tensor) -> Tensor:
    """[B, N, D] and [B, K] -> [B, K, D]. Copying whole rows is quicker than `gather`, which looks up each number."""
    starts = torch.arange(tokens.shape[0], device=tokens.device)[:, None] * tokens.shape[1]
    rows = tokens.flatten(0, 1).index_select(0, (indices + starts).flatten())
    return rows.view(-1, indices.shape[1], tokens.shape[2])


def best_patches(scores: Tensor, count: int) -> Tensor:
    """[B, N] scores of the patches -> [B, 1 + count] indices of the CLS token and the patches that score highest."""
    best = scores.topk(count, dim=1).indices  # indices, since a threshold miscounts ties
    return torch.cat([torch.zeros_like(best[:, :1]), best + 1], dim=1)
