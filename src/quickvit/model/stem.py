"""A stem of convolutions, in place of PatchEmbed's one. It knows from the start that nearby pixels belong together,
which a ViT otherwise needs very many photos to learn."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from quickvit.model.architecture import Architecture


class ConvStem(nn.Module):
    """Each stage halves the image, until one pixel stands for a patch."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        widths = architecture.stem_widths
        # Not BatchNorm, with which an update would depend on how its batch is split among passes and GPUs.
        layers = [nn.Conv2d(3, widths[0], 3, stride=2, padding=1, bias=False), nn.GroupNorm(1, widths[0]), nn.GELU()]
        for before, after in pairwise(widths):
            convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
            layers += [convolution, nn.MaxPool2d(2), nn.GroupNorm(1, after), nn.GELU()]
        self.stages = nn.Sequential(*layers)
        self.proj = nn.Conv2d(widths[-1], architecture.embed_dim, kernel_size=1)

    def forward(self, images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=torch.channels_last)  # the layout that convolutions are fastest in
        grid = self.proj(self.stages(images))  # [B, 3, 224, 224] -> [B, D, 14, 14]
        return grid.flatten(2).transpose(1, 2)  # [B, 196, D]
