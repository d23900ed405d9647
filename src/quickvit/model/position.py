"""Fitting learned positions to another image size."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def resample_positions(positions: Tensor, grid_size: int) -> Tensor:
    """[1, 1 + G * G, D] -> [1, 1 + grid_size ** 2, D]: resize the patches' positions as if they were an image."""
    cls, patches = positions[:, :1], positions[:, 1:]
    old_size = math.isqrt(patches.shape[1])
    if old_size == grid_size:
        return positions
    grid = patches.mT.unflatten(2, (old_size, old_size))  # [1, D, G, G]
    grid = F.interpolate(grid, (grid_size, grid_size), mode="bicubic", antialias=True)
    return torch.cat([cls, grid.flatten(2).mT], dim=1)
