"""Routers score the patches before the first block, and let only the best ones in."""

import random
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quickvit.model.architecture import Architecture
from quickvit.model.tokens.gather import best_patches, take

NOISE = 0.5  # the scale of the logistic noise on a saliency router's scores


class Routed(NamedTuple):
    tokens: Tensor  # [B, 1 + K, D]: the CLS token and the kept patches
    kept: Tensor  # [B, 1 + K]: their indices
    gates: Tensor | None = None  # [B, 1 + K]: factors on the attention that each token gets in every block


class LearnedRouter(nn.Module):
    """A small network scores each patch. Choosing has no gradient, so each subclass has a way to get one."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        dim, hidden = architecture.embed_dim, architecture.embed_dim // 2
        self.count, self.prefix = architecture.kept_patches, architecture.prefix_tokens
        self.scorer = nn.Sequential(nn.Linear(dim, hidden), nn.LayerNorm(hidden), nn.GELU(), nn.Linear(hidden, 1))

    def scores(self, tokens: Tensor) -> Tensor:
        """[B, 1 + N, D] -> [B, N]"""
        return self.scorer(tokens[:, self.prefix :]).squeeze(2).float()

    def forward(self, tokens: Tensor) -> Routed:
        if self.training:
            return self.choose_in_training(tokens)
        kept = best_patches(self.scores(tokens), self.count, self.prefix)
        return Routed(take(tokens, kept), kept)

    def choose_in_training(self, tokens: Tensor) -> Routed:
        raise NotImplementedError

    def of_kept(self, values: Tensor, kept: Tensor) -> Tensor:
        """[B, N] -> [B, K], from the best patch to the last one that was kept."""
        return values.gather(1, kept[:, self.prefix :] - self.prefix)

    def straight_through(self, soft: Tensor) -> Tensor:
        """[B, K] -> [B, 1 + K]: exactly 1 going forward, with the gradient of `soft` going back."""
        return 1 + F.pad(soft - soft.detach(), (self.prefix, 0))


class SaliencyGates(torch.autograd.Function):
    """Gates that are all 1. Going back, the scores are pulled towards the size of each gate's gradient."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor) -> Tensor:
        ctx.save_for_backward(scores)
        return torch.ones_like(scores)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        saliency, (scores,) = gradient.abs(), ctx.saved_tensors
        return scores.softmax(dim=1) * saliency.sum(dim=1, keepdim=True) - saliency  # a cross-entropy's gradient


class SaliencyRouter(LearnedRouter):
    """Learns to keep the patches that the loss is most sensitive to.

    The gradient's size says that, and its sign does not: a useful patch may get too much attention, or too little.
    The two routers below follow the sign, and scale the token itself, which the next LayerNorm all but undoes.
    """

    def choose_in_training(self, tokens: Tensor) -> Routed:
        scores = self.scores(tokens.detach())
        noise = NOISE * torch.rand_like(scores).logit(eps=1e-6)  # so that a dropped patch gets more chances
        kept = best_patches(scores.detach() + noise, self.count, self.prefix)
        gates = SaliencyGates.apply(self.of_kept(scores, kept))
        return Routed(take(tokens, kept), kept, F.pad(gates, (self.prefix, 0), value=1.0))


class SteRouter(LearnedRouter):
    def choose_in_training(self, tokens: Tensor) -> Routed:
        scores = self.scores(tokens)
        kept = best_patches(scores, self.count, self.prefix)
        kept_scores = self.of_kept(scores, kept)
        soft = (kept_scores - kept_scores[:, -1:].detach()).sigmoid()
        return Routed(take(tokens, kept) * self.straight_through(soft)[..., None], kept)


class GumbelRouter(LearnedRouter):
    def choose_in_training(self, tokens: Tensor) -> Routed:
        scores = self.scores(tokens)
        scores = scores - (-torch.rand_like(scores).clamp(min=1e-9).log()).log()
        kept = best_patches(scores, self.count, self.prefix)
        soft = self.count * self.of_kept(scores.softmax(dim=1), kept)  # over all patches it sums to K
        return Routed(take(tokens, kept) * self.straight_through(soft)[..., None], kept)


class FixedRouter(nn.Module):
    """Two baselines. `centre` keeps a square in the middle. `random` keeps one random set, and trains on many."""

    fixed_scores: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.count, self.prefix = architecture.kept_patches, architecture.prefix_tokens
        self.is_random, side = architecture.router == "random", architecture.grid_size
        if self.is_random:
            rng = random.Random(0)  # Python promises the same numbers in every version, which a stored model relies on
            ranks = torch.tensor([rng.random() for _ in range(side**2)]).argsort()
        else:
            offsets = torch.cartesian_prod(*[(2 * torch.arange(side) + 1 - side).abs()] * 2)  # [N, 2], from the middle
            distances = offsets.amax(dim=1) * side + offsets.amin(dim=1)  # ring by ring, and a ring's corners last
            ranks = -distances.argsort(stable=True).argsort()
        self.register_buffer("fixed_scores", ranks, persistent=False)

    def forward(self, tokens: Tensor) -> Routed:
        scores = self.fixed_scores.float().expand(tokens.shape[0], -1)
        scores = torch.rand_like(scores) if self.training and self.is_random else scores
        kept = best_patches(scores, self.count, self.prefix)
        return Routed(take(tokens, kept), kept)


def make_router(architecture: Architecture) -> nn.Module | None:
    learned = {"saliency": SaliencyRouter, "ste": SteRouter, "gumbel": GumbelRouter}
    return learned.get(architecture.router, FixedRouter)(architecture) if architecture.router else None
