"""Carries merging or pruning through the blocks. Each pass makes its own Thinner, so nothing is shared."""

from itertools import pairwise

import torch
from torch import Tensor

from quickvit.model.architecture import Architecture
from quickvit.tokens.merge import Merging, plan_merging
from quickvit.tokens.prune import Pruning, plan_pruning


class Thinner:
    def __init__(self, shape: Architecture) -> None:
        self.merges = shape.merge_tokens > 0
        self.removals = [before - after for before, after in pairwise(shape.token_counts)]  # in the blocks to come
        self.sizes: Tensor | None = None  # [B, N]: how many patches each token stands for
        self.plan: Merging | Pruning | None = None

    def watch(self, queries: Tensor, keys: Tensor) -> Tensor | None:
        """Called by Attention, to plan from what it sees. Returns what to add to its scores before the softmax."""
        # A token that stands for three patches gets the attention that the three would have had.
        bias = None if self.sizes is None else self.sizes.log()[:, None, None].to(queries.dtype)
        photos, _, tokens, head_dim = keys.shape
        removed = self.removals.pop(0) if self.removals else 0
        self.plan = None
        if removed and self.merges:
            sizes = torch.ones(photos, tokens, device=keys.device) if self.sizes is None else self.sizes
            self.plan = plan_merging(keys.detach(), sizes, removed)
            self.sizes = self.plan.sizes
        elif removed:
            attention = (queries[:, :, :1] @ keys.mT / head_dim**0.5).float().softmax(dim=-1)  # [B, H, 1, N]
            self.plan = plan_pruning(attention.mean(dim=(1, 2)).detach(), tokens - removed - 2)
        return bias

    def thin(self, tokens: Tensor) -> Tensor:
        """Called between attention and the MLP, so that the MLP already has fewer tokens."""
        return tokens if self.plan is None else self.plan.apply(tokens)
