"""A checkpoint holds weights, not code. Swap GELU for ReLU, and old weights still load, but answer wrongly.

So a checkpoint also holds what its code made of one fixed toy problem.
"""

import zlib
from dataclasses import replace

import torch

from quickvit.messages import is_out_of_ram
from quickvit.model.architecture import Architecture
from quickvit.model.factory import create_model

TOY = Architecture(image_size=8, patch_size=4, embed_dim=32, depth=2, num_heads=2, keep_ratio=0.5)
KINDS_OF_LAYER = ("stem", "layer_scale", "router", "prefix_tokens", "pooling", "mirror_view")
CLASSES = 32
TOLERANCE = 1e-5  # for rounding, which differs between machines


def _made_up(name: str, like: torch.Tensor) -> torch.Tensor:
    """Not from a random generator, whose numbers may change with PyTorch's version."""
    angles = torch.arange(like.numel(), dtype=torch.float64) ** 2 + zlib.crc32(name.encode())
    return angles.sin().view(like.shape) / like[0].numel() ** 0.5


@torch.no_grad()
def fingerprint(architecture: Architecture) -> list[float] | None:
    """From a toy with the same kinds of layer. None if the code has been changed to fit only some sizes."""
    toy = replace(TOY, **{name: getattr(architecture, name) for name in KINDS_OF_LAYER})
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(0)
            model = create_model(toy, CLASSES).double().eval()  # float64 ignores a caller's precision settings
            for name, parameter in model.named_parameters():
                parameter.copy_(_made_up(name, torch.atleast_1d(parameter)).view_as(parameter))
            return model(10 * _made_up("image", torch.empty(1, 3, 8, 8)))[0].tolist()
    except Exception as error:  # anything that a user's own layer may raise
        if is_out_of_ram(error):
            raise
        return None


def is_same_code(stored: list[float] | None, architecture: Architecture) -> bool:
    now = fingerprint(architecture)
    if stored is None or now is None:
        return stored == now
    return len(stored) == len(now) and all(abs(a - b) <= TOLERANCE for a, b in zip(stored, now, strict=True))
