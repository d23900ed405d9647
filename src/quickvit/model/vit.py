"""The Vision Transformer: patches in, one score a class out."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from quickvit.model.architecture import Architecture
from quickvit.model.layers import EncoderBlock, PatchEmbed
from quickvit.model.pooling import average_patches
from quickvit.model.position import resample_positions, wave_positions
from quickvit.model.stem import ConvStem

Watch = Callable[[int, Tensor], None]  # lets a caller look at each block's output, with the block's number


def unwatched(index: int, tokens: Tensor) -> None:
    pass


class VisionTransformer(nn.Module):
    def __init__(
        self,
        architecture: Architecture,
        num_classes: int,
        dropout: float = 0.0,
        drop_path: float = 0.0,
        positions: str = "random",
        position_std: float = 0.02,
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.add_layers(architecture, num_classes, dropout, drop_path)
        self._initialise(positions, position_std)

    def add_layers(self, architecture: Architecture, num_classes: int, dropout: float, drop_path: float) -> None:
        dim, depth, patch_size = architecture.embed_dim, architecture.depth, architecture.patch_size
        prefix = architecture.prefix_tokens  # 1, unless pretrained weights bring registers
        self.patch_embed = ConvStem(architecture) if architecture.stem == "conv" else PatchEmbed(patch_size, dim)
        self.cls_token = nn.Parameter(torch.zeros(1, prefix, dim))  # the class (CLS) token: it collects the answer
        self.pos_embed = nn.Parameter(torch.zeros(1, prefix + architecture.num_patches, dim))  # where each token is
        self.pos_drop = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(
            EncoderBlock(architecture, dropout, drop_path * index / max(depth - 1, 1)) for index in range(depth)
        )
        self.norm = nn.LayerNorm(dim, eps=architecture.norm_eps)
        self.head = nn.Linear(dim, num_classes)

    @torch.no_grad()
    def _initialise(self, positions: str, position_std: float) -> None:
        """Draw the starting weights. Small ones make each block begin close to doing nothing."""
        nn.init.normal_(self.pos_embed, std=position_std)
        if positions == "waves":  # neighbours then start alike, and need not learn that they are neighbours
            waves = wave_positions(self.architecture.grid_size, self.architecture.embed_dim, self.cls_token.shape[1])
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
        grid_size = images.shape[-1] // self.architecture.patch_size
        positions = resample_positions(self.pos_embed, grid_size, cls.shape[1])  # they stretch to fit other sizes
        return self.pos_drop(torch.cat([cls, patches], dim=1) + positions)

    def encode(self, tokens: Tensor, watch: Watch = unwatched) -> Tensor:
        """[B, 1 + 196, D] -> [B, 1, D]"""
        for index, block in enumerate(self.blocks):
            tokens = block(tokens, self.needs_only_cls(block))
            watch(index, tokens)
        return tokens

    def needs_only_cls(self, block: nn.Module) -> bool:
        """Where only the CLS token is read at the end, the last block need not work out the others."""
        return block is self.blocks[-1] and self.architecture.reads_cls

    def pool(self, tokens: Tensor) -> Tensor:
        """[B, N, D] -> [B, D]: the CLS token speaks for the photo."""
        if self.architecture.reads_cls:
            return self.norm(tokens[:, 0])
        return average_patches(tokens, self.norm, self.architecture)

    def features(self, images: Tensor, watch: Watch = unwatched) -> Tensor:
        """[B, 3, 224, 224] -> [B, D]: all that the model has to say about each photo."""
        return self.pool(self.encode(self.embed(images), watch))

    def forward(self, images: Tensor, watch: Watch = unwatched) -> Tensor:
        return self.head(self.features(images, watch))  # [B, classes]
