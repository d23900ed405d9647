"""Picking tokens by their indices, which all the ways of reducing them share."""

import torch
from torch import Tensor


def take(tokens: Tensor, indices: Tensor) -> Tensor:
    """[B, N, D] and [B, K] -> [B, K, D]. Copying whole rows is quicker than `gather`, which looks up each number."""
    starts = torch.arange(tokens.shape[0], device=tokens.device)[:, None] * tokens.shape[1]
    rows = tokens.flatten(0, 1).index_select(0, (indices + starts).flatten())
    return rows.view(-1, indices.shape[1], tokens.shape[2])


def best_patches(scores: Tensor, count: int, prefix: int) -> Tensor:
    """[B, N] scores of the patches -> [B, prefix + count] indices of the prefix tokens and the best patches."""
    best = scores.topk(count, dim=1).indices  # indices, since a threshold miscounts ties
    return with_prefix(best + prefix, prefix)


def with_prefix(indices: Tensor, prefix: int) -> Tensor:
    """The CLS token and any registers always stay."""
    return torch.cat([torch.arange(prefix, device=indices.device).expand(indices.shape[0], -1), indices], dim=1)
