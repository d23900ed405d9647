"""The Vision Transformer: patches in, one score a class out."""

import torch
from torch import Tensor, nn

from quickvit.model.architecture import Architecture
from quickvit.model.layers import EncoderBlock, PatchEmbed
from quickvit.model.position import resample_positions, wave_positions
from quickvit.model.stem import ConvStem
from quickvit.tokens.dropout import PatchDropout
from quickvit.tokens.router import make_router
from quickvit.tokens.thinner import Thinner


class VisionTransformer(nn.Module):
    def __init__(self, shape: Architecture, num_classes: int, dropout: float = 0.0, drop_path: float = 0.0) -> None:
        super().__init__()
        self.shape = shape
        dim, depth = shape.embed_dim, shape.depth
        self.patch_embed = ConvStem(shape) if shape.stem == "conv" else PatchEmbed(shape.patch_size, dim)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, dim))  # belongs to no patch, and collects the answer
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + shape.num_patches, dim))  # tells each token where it is
        self.pos_drop = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(
            EncoderBlock(shape, dropout, drop_path * index / max(depth - 1, 1)) for index in range(depth)
        )
        self.norm = nn.LayerNorm(dim, eps=shape.norm_eps)
        self.head = nn.Linear(dim, num_classes)
        # These two, and the thinner below, save time by leaving patches out. All are off by default: read past them.
        self.router = make_router(shape)
        self.patch_drop = PatchDropout()

    @torch.no_grad()
    def initialise(self, position_std: float, positions: str) -> None:
        """Draw the starting weights. Small ones make each block begin close to doing nothing."""
        nn.init.normal_(self.pos_embed, std=position_std)
        if positions == "waves":  # neighbours then start alike, and need not learn that they are neighbours
            waves = wave_positions(self.shape.grid_size, self.shape.embed_dim)
            self.pos_embed.copy_(waves * position_std / waves.std())
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def embed(self, images: Tensor) -> Tensor:
        """[B, 3, 224, 224] -> [B, 1 + 196, D]"""
        patches = self.patch_embed(images)
        cls = self.cls_token.expand(patches.shape[0], -1, -1)
        positions = resample_positions(self.pos_embed, images.shape[-1] // self.shape.patch_size)  # if the size differs
        return self.pos_drop(torch.cat([cls, patches], dim=1) + positions)

    def encode(self, tokens: Tensor, thinner: Thinner | None = None, part: slice = slice(None)) -> Tensor:
        """Run the blocks, or a part of them."""
        for index in range(len(self.blocks))[part]:
            if index == self.patch_drop.before_block:
                tokens = self.patch_drop(tokens)
            # Only the CLS token is read at the end, so the last block need not work out the others.
            tokens = self.blocks[index](tokens, index == len(self.blocks) - 1, thinner)
        return tokens

    def pool(self, tokens: Tensor) -> Tensor:
        """[B, N, D] -> [B, D]: the CLS token speaks for the photo."""
        return self.norm(tokens[:, 0])

    def features(self, images: Tensor) -> Tensor:
        """[B, 3, 224, 224] -> [B, D]: all that the model has to say about each photo."""
        tokens = self.embed(images)
        if self.router:
            tokens, _ = self.router(tokens)
        return self.pool(self.encode(tokens, Thinner(self.shape) if self.shape.thins_tokens else None))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))  # [B, classes]
