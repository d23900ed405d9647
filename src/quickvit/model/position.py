"""Positions: fitting learned ones to another image size, and fixed ones made of waves."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from quickvit.resize import resize_matrix


def wave_positions(grid_size: int, dim: int, prefix: int = 1) -> Tensor:
    """[1, 1 + G * G, dim]: sines and cosines of each patch's row and column, at many speeds. CLS gets zeros."""
    speeds = 10_000 ** -torch.linspace(0, 1, math.ceil(dim / 4))
    angles = torch.cartesian_prod(*[torch.arange(grid_size)] * 2)[..., None] * speeds  # [G * G, 2, dim / 4]
    waves = torch.cat([angles.sin(), angles.cos()], dim=2).flatten(1)[:, :dim]
    return F.pad(waves, (0, 0, prefix, 0))[None]


def resample_positions(positions: Tensor, grid_size: int, prefix: int = 1) -> Tensor:
    """[1, prefix + G * G, D] -> [1, prefix + grid_size ** 2, D]: resize the patches' positions like an image."""
    cls, patches = positions[:, :prefix], positions[:, prefix:]
    old_size = math.isqrt(patches.shape[1])
    if old_size == grid_size:
        return positions
    blend = resize_matrix(old_size, grid_size, device=positions.device).to(positions.dtype)
    grid = blend @ patches.mT.unflatten(2, (old_size, old_size)) @ blend.T  # [1, D, G, G] -> [1, D, new, new]
    return torch.cat([cls, grid.flatten(2).mT], dim=1)
