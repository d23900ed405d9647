"""Where the CLS token looks, and what became of each patch."""

import torch
from torch import Tensor

from quickvit.model.layers import Attention
from quickvit.model.vit import VisionTransformer
from quickvit.tokens.gather import take
from quickvit.tokens.thinner import Thinner

DROPPED = -1


class Trace(Thinner):
    """One real pass through the model, which keeps account of how much of each token comes from each input token."""

    @torch.no_grad()
    def __init__(self, model: VisionTransformer, images: Tensor, rollout: bool = False) -> None:
        super().__init__(model.shape)
        self.rollout = rollout
        tokens = model.embed(images)
        self.origins = torch.eye(tokens.shape[1], device=tokens.device).expand(len(tokens), -1, -1)  # [B, N, inputs]
        if model.router:
            tokens, kept = model.router(tokens)
            self.origins = take(self.origins, kept)
        model.encode(tokens, self)

    def watch(self, queries: Tensor, keys: Tensor) -> Tensor | None:
        is_last, bias = not self.removals, super().watch(queries, keys)
        if self.rollout or is_last:
            with torch.autocast(keys.device.type, enabled=False):
                readers = queries if self.rollout else queries[:, :, :1]
                weights = Attention.weights(readers.float(), keys.float(), bias).mean(dim=1)
                read = weights @ self.origins
            if self.rollout:
                self.origins = read = (read + self.origins) / 2  # the other half comes by the residual path
            self.attention = read[:, 0, 1:]
        return bias

    def thin(self, tokens: Tensor) -> Tensor:
        self.origins = super().thin(self.origins)
        return super().thin(tokens)


def attention_maps(model: VisionTransformer, images: Tensor, rollout: bool = False) -> Tensor:
    """[B, G, G]: the last block's CLS attention, averaged over heads; or that attention traced back to the input.

    A merged token's attention is shared among its patches, and a patch that a router dropped has none.
    """
    return Trace(model, images, rollout).attention.unflatten(1, (model.shape.grid_size,) * 2)


def patch_owners(model: VisionTransformer, images: Tensor) -> Tensor:
    """[B, G, G]: the token that carries each patch into the last block, or DROPPED."""
    share, owners = Trace(model, images).origins[:, :, 1:].max(dim=1)
    is_there = share > (0.5 / model.shape.num_patches if model.shape.merge_tokens else 0.999)  # fused counts as dropped
    return owners.where(is_there, DROPPED).unflatten(1, (model.shape.grid_size,) * 2)
