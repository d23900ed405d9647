"""Patch dropout: train on a random part of each photo's patches."""

from typing import Any

import torch
from torch import Tensor

from quickvit.model.tokens.gather import best_patches, take
from quickvit.model.vit import VisionTransformer, Watch, unwatched


class PatchDropoutViT(VisionTransformer):
    """In training, the blocks from `first_block` on skip a share of the patches. Otherwise it is the plain ViT."""

    def __init__(self, *args: Any, patch_dropout: float, first_block: int, **options: Any) -> None:
        super().__init__(*args, **options)
        self.patch_dropout, self.first_block = patch_dropout, first_block

    def encode(self, tokens: Tensor, watch: Watch = unwatched) -> Tensor:
        for index, block in enumerate(self.blocks):
            if self.training and index == self.first_block:
                prefix = self.architecture.prefix_tokens
                scores = torch.rand(tokens.shape[0], tokens.shape[1] - prefix, device=tokens.device)
                count = max(1, round(scores.shape[1] * (1 - self.patch_dropout)))
                tokens = take(tokens, best_patches(scores, count, prefix))
            tokens = block(tokens, self.needs_only_cls(block))
            watch(index, tokens)
        return tokens
