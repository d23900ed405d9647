"""Routers score the patches before the first block, and let only the best ones in."""

import random

import torch
from torch import Tensor, nn

from quickvit.model.architecture import Architecture
from quickvit.model.tokens.gather import best_patches, take


class LearnedRouter(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        dim, hidden = architecture.embed_dim, architecture.embed_dim // 2
        self.count, self.is_gumbel = architecture.kept_patches, architecture.router == "gumbel"
        self.prefix = architecture.prefix_tokens
        self.scorer = nn.Sequential(nn.Linear(dim, hidden), nn.LayerNorm(hidden), nn.GELU(), nn.Linear(hidden, 1))

    def scores(self, tokens: Tensor) -> Tensor:
        """[B, 1 + N, D] -> [B, N]"""
        return self.scorer(tokens[:, self.prefix :]).squeeze(2).float()

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """[B, 1 + N, D] -> the kept tokens [B, 1 + K, D], and their indices [B, 1 + K]."""
        scores = self.scores(tokens)
        if self.training and self.is_gumbel:
            scores = scores - (-torch.rand_like(scores).clamp(min=1e-9).log()).log()
        kept = best_patches(scores, self.count, self.prefix)
        tokens = take(tokens, kept)
        if not self.training:
            return tokens, kept
        patches = kept[:, self.prefix :] - self.prefix
        if self.is_gumbel:
            soft = self.count * scores.softmax(dim=1).gather(1, patches)  # over all patches it sums to K
        else:
            kept_scores = scores.gather(1, patches)
            soft = (kept_scores - kept_scores[:, -1:].detach()).sigmoid()
        # Choosing has no gradient. This gate is exactly 1 going forward, and has the soft choice's gradient going back.
        gate = 1 + nn.functional.pad(soft - soft.detach(), (self.prefix, 0))
        return tokens * gate[..., None], kept


class RandomRouter(nn.Module):
    """A baseline. It picks random patches for each training photo, and one fixed random set for inference."""

    fixed_scores: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.count, self.prefix = architecture.kept_patches, architecture.prefix_tokens
        rng = random.Random(0)  # Python promises the same numbers in every version, which a stored model relies on
        ranks = torch.tensor([rng.random() for _ in range(architecture.num_patches)]).argsort()
        self.register_buffer("fixed_scores", ranks, persistent=False)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.fixed_scores.float().expand(tokens.shape[0], -1)
        kept = best_patches(torch.rand_like(scores) if self.training else scores, self.count, self.prefix)
        return take(tokens, kept), kept


def make_router(architecture: Architecture) -> LearnedRouter | RandomRouter | None:
    if architecture.router is None:
        return None
    return RandomRouter(architecture) if architecture.router == "random" else LearnedRouter(architecture)
