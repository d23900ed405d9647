"""What tells one photo from another whatever it is called: a digest of its file, and a perceptual hash."""

import hashlib

import numpy as np
from PIL import Image

HASHED_SIDE, FREQUENCIES = 32, 16
HASH_BYTES = FREQUENCIES**2 // 8
COSINES = np.cos(np.pi * np.outer(np.arange(1, FREQUENCIES + 1), np.arange(HASHED_SIDE) + 0.5) / HASHED_SIDE)


def file_digest(path: str) -> int:
    """The same for a file that was only renamed or moved. Checkpoints store it, so it must never change."""
    with open(path, "rb") as file:
        return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8], signed=True)


def perceptual_hash(grey: Image.Image, box: tuple[float, float, float, float]) -> np.ndarray:
    """The signs of the picture's 256 slowest waves, few of which flip when it is resized or saved again.

    Checkpoints store it, so it must never change.
    """
    pixels = np.asarray(grey.resize((HASHED_SIDE, HASHED_SIDE), Image.Resampling.BILINEAR, box))
    return np.packbits(COSINES @ pixels @ COSINES.T > 1e-6)
