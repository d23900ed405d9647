"""Resizing is linear, so it is a matrix. As one, it has a gradient on every device, and every runtime agrees on it."""

import torch
import torch.nn.functional as F
from torch import Tensor


def resize_matrix(old_size: int, new_size: int, edge: int = 0, device: torch.device | None = None) -> Tensor:
    """[new_size, old_size], bicubic and antialiased. It leaves out `edge` pixels at each end."""
    rows = torch.eye(old_size, device=device)[None, None, edge : old_size - edge]
    return F.interpolate(rows, (new_size, old_size), mode="bicubic", antialias=True)[0, 0]
