"""From pixel values to the model's input, on the device."""

import torch
from torch import Tensor, nn

from quickvit.data.preprocess import Preprocessing


def channels_first(pixels: Tensor) -> Tensor:
    """uint8 [B, H, W, 3] -> float [B, 3, H, W], still from 0 to 255."""
    return pixels.float().permute(0, 3, 1, 2)


class Normalise(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(preprocessing.mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(preprocessing.std).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        """[B, 3, H, W] from 0 to 255 -> the same, with mean 0 and deviation 1."""
        return (images - self.mean) / self.std
