"""The MAE loss: a small decoder, which exists only in training, redraws the patches that the router dropped."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from quickvit.model.architecture import Architecture
from quickvit.model.layers import EncoderBlock
from quickvit.model.position import wave_positions
from quickvit.model.tokens.reduced import ReducedViT
from quickvit.model.vit import VisionTransformer
from quickvit.settings import TrainingSettings
from quickvit.task import Task
from quickvit.training.batches import LabelledBatch
from quickvit.training.objective import Objective
from quickvit.training.schedule import cosine_fall

BLOCKS_READ = 2  # the decoder gets the kept tokens as this many blocks have left them
HEAD_DIM = 64
FINAL_WEIGHT = 0.1  # of the first


class MaeObjective(Objective):
    """The usual loss, plus the decoder's error."""

    decoder: "Decoder"

    def __init__(
        self, model: VisionTransformer, task: Task, settings: TrainingSettings, shares: np.ndarray | None = None
    ) -> None:
        super().__init__(model, task, settings, shares)
        self.decoder, self.first_weight = Decoder(model.architecture), settings.mae_weight
        # A tensor, since a CUDA graph would freeze a number, and the compiler would start again for each new one.
        self.mae_weight = nn.Buffer(torch.tensor(self.first_weight))

    def set_progress(self, share_done: float) -> None:
        self.mae_weight.fill_(self.first_weight * (FINAL_WEIGHT + (1 - FINAL_WEIGHT) * cosine_fall(share_done)))

    def forward(self, images: Tensor, batch: LabelledBatch) -> Tensor:
        logits, errors = self.classify_and_redraw(images)
        return ((self.cross_entropy(logits, batch.labels) + self.mae_weight * errors) * batch.loss_weights).sum()

    def classify_and_redraw(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and each photo's error in redrawing its dropped patches, from one pass."""
        model = self.model
        assert isinstance(model, ReducedViT) and model.router is not None
        tokens, kept, gates = model.router(model.embed(images))
        entering = [tokens]  # each block in turn
        logits = model.head(model.features_of(tokens, gates, lambda _, output: entering.append(output)))
        last = len(model.blocks) - 1  # this block may leave only the CLS token, so the decoder must read before it
        return logits, self.decoder(entering[min(BLOCKS_READ, last)], kept, images)


class Decoder(nn.Module):
    """Two thirds of the model's width and a third of its depth: for base, 4 blocks that are 512 wide, with 8 heads."""

    def __init__(self, model: Architecture) -> None:
        super().__init__()
        heads = max(1, round(model.embed_dim * 2 / 3 / HEAD_DIM))
        dim = min(heads * HEAD_DIM, model.embed_dim)
        self.architecture = replace(
            model, embed_dim=dim, num_heads=heads, depth=max(1, model.depth // 3), layer_scale=False
        )
        self.read = nn.Linear(model.embed_dim, dim)  # with no norm, which would hide the router's gate from the loss
        self.mask_token = nn.Parameter(torch.zeros(1, 1, dim))  # stands in for every dropped patch
        # Fixed, so that blanks know their place at once.
        self.pos_embed = nn.Buffer(wave_positions(model.grid_size, dim, model.prefix_tokens))
        self.blocks = nn.Sequential(
            *(EncoderBlock(self.architecture, 0.0, 0.0) for _ in range(self.architecture.depth))
        )
        self.draw = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * model.patch_size**2))

    def forward(self, tokens: Tensor, kept: Tensor, images: Tensor) -> Tensor:
        """Kept tokens [B, 1 + K, D] and their indices -> [B]: the mean squared error over the dropped patches."""
        known, prefix = self.read(tokens).float(), self.architecture.prefix_tokens
        blanks = self.mask_token.expand(len(tokens), self.pos_embed.shape[1], -1)
        everything = blanks.scatter(1, kept[..., None].expand_as(known), known)  # each token back in its place
        drawn = self.draw(self.blocks(everything + self.pos_embed)[:, prefix:])  # [B, N, 3 * P * P]
        errors = (drawn.float() - as_patches(images, self.architecture.patch_size)).square().mean(dim=2)
        dropped = torch.ones_like(errors).scatter(1, kept[:, prefix:] - prefix, 0.0)
        return (errors * dropped).sum(dim=1) / dropped.sum(dim=1).clamp(min=1)


def as_patches(images: Tensor, size: int) -> Tensor:
    """[B, 3, H, W] -> [B, N, 3 * size * size], in the order of the tokens."""
    squares = images.unflatten(3, (-1, size)).unflatten(2, (-1, size))  # [B, 3, G, size, G, size]
    return squares.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
