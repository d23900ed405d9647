"""What tells one photo from another whatever it is called. Checkpoints store both, so neither may ever change."""

import hashlib

import numpy as np

HASHED_SIDE, FREQUENCIES = 32, 16
HASH_BITS = FREQUENCIES**2
HASH_BYTES = HASH_BITS // 8
IDENTITY = np.dtype([("digest", "i8"), ("grey", "u1", HASHED_SIDE**2)])
CHUNK = 1024
WAVES = np.arange(FREQUENCIES)
COSINES = np.cos(np.pi * np.outer(WAVES, np.arange(HASHED_SIDE) + 0.5) / HASHED_SIDE).astype(np.float32)
# Not from a random generator, whose numbers may change with NumPy's version.
SIGNS = np.unpackbits(np.frombuffer(hashlib.shake_128(b"quickvit").digest(HASH_BITS * HASH_BYTES), np.uint8))
# Each wave counts by its frequency, since slow waves are strong in all photos, and so tell them apart least.
PLANES = ((2.0 * SIGNS.reshape(HASH_BITS, -1) - 1) * np.hypot.outer(WAVES, WAVES).ravel()).astype(np.float32)


def file_digest(path: str) -> int:
    """The same for a file that was only renamed or moved."""
    with open(path, "rb") as file:
        return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8], signed=True)


def perceptual_hashes(thumbnails: np.ndarray) -> np.ndarray:
    """Which side of 256 fixed planes each thumbnail lies on. Few bits flip if a photo is resized or saved again."""
    hashes = np.empty((len(thumbnails), HASH_BYTES), np.uint8)
    for start in range(0, len(thumbnails), CHUNK):
        pixels = thumbnails[start : start + CHUNK].reshape(-1, HASHED_SIDE, HASHED_SIDE).astype(np.float32)
        waves = COSINES @ (pixels - pixels[:, :1, :1]) @ COSINES.T
        hashes[start : start + CHUNK] = np.packbits(waves.reshape(-1, HASH_BITS) @ PLANES.T > 0, axis=1)
    return hashes


def symmetries(thumbnails: np.ndarray) -> list[np.ndarray]:
    """The eight ways to mirror and turn them."""
    squares = thumbnails.reshape(-1, HASHED_SIDE, HASHED_SIDE)
    return [np.rot90(form, turns, (1, 2)) for form in (squares, squares[:, :, ::-1]) for turns in range(4)]
