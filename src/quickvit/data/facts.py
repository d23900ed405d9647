"""What is noted about each photo while it is decoded, so that nothing has to read it again."""

import zlib

import numpy as np
from PIL import Image

from quickvit.data.identity import HASH_BYTES, file_digest, perceptual_hash
from quickvit.data.image import Photo

THUMBNAIL_SIDE = 12  # for the search for copies
MATCHED_SIDE = 32  # of the larger thumbnail, for the search for families
SAMPLED_SIDE = 48  # of the grid of pixels that gives a photo's part in the mean and std
FACTS = np.dtype(
    [
        ("key", "u8"),  # changes when the file does
        ("row", "i4"),  # in the pixels file, or -1
        ("size", "i4", 2),  # native width and height; 0 until the photo is read
        ("deep_range", "f4", 2),  # NaN for an 8-bit photo
        ("has_floats", "?"),
        ("moments", "f4", (3, 2)),  # for each colour, the mean of the values and of their squares
        ("checksum", "u4"),  # of a small grey copy; runs from format 1 know their photos by it
        ("digest", "i8"),
        ("hash", "u1", HASH_BYTES),
        ("thumbnail", "u1", THUMBNAIL_SIDE**2),
        ("grey", "u1", MATCHED_SIDE**2),
    ]
)
POWERS = (np.arange(256)[:, None] / 255) ** [1, 2]

Box = tuple[float, float, float, float]


def _moments(frame: Image.Image) -> np.ndarray:
    sample = frame.resize((SAMPLED_SIDE,) * 2, Image.Resampling.NEAREST) if frame.width > SAMPLED_SIDE else frame
    return np.fromiter(sample.histogram(), np.int64, 768).reshape(3, 256) @ POWERS / sample.width**2


def _small_grey(photo: Photo) -> tuple[Image.Image, Box]:
    """A grey copy of 48 to 96 pixels a side, and the part of it that the photo fills: reducing rounds the size up."""
    grey = photo.image.convert("L")
    across, down = (max(1, side // (4 * THUMBNAIL_SIDE)) for side in grey.size)
    return grey.reduce((across, down)), (0, 0, grey.width / across, grey.height / down)


def identify(path: str, photo: Photo, small_grey: tuple[Image.Image, Box] | None = None) -> tuple[int, int, np.ndarray]:
    """The photo's checksum, digest and hash."""
    small, whole = small_grey or _small_grey(photo)
    return zlib.crc32(small.tobytes()), file_digest(path), perceptual_hash(small, whole)


def describe(path: str, photo: Photo, frame: Image.Image | None, row: int) -> tuple[object, ...]:
    """A record of FACTS, without its key. Only training photos have a `frame`, and need their moments."""
    moments = _moments(frame) if frame else 0
    small, whole = _small_grey(photo)
    thumbnail, grey = (
        np.frombuffer(small.resize((side, side), Image.Resampling.BILINEAR, whole).tobytes(), np.uint8)
        for side in (THUMBNAIL_SIDE, MATCHED_SIDE)
    )
    identity = identify(path, photo, (small, whole))
    return 0, row, photo.native_size, photo.deep_range or np.nan, photo.has_floats, moments, *identity, thumbnail, grey
