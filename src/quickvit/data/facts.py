"""What is noted about each photo while it is decoded, so that nothing has to read it again."""

import zlib

import numpy as np
from PIL import Image

from quickvit.data.deep import ValueRange
from quickvit.data.formats import open_image
from quickvit.data.identity import HASHED_SIDE, file_digest
from quickvit.data.image import Photo, read_photo

THUMBNAIL_SIDE = 12  # for the search for copies
GREY_SIDE = HASHED_SIDE  # of the larger thumbnail, for the search for families; the hash is made from it too
SAMPLED_SIDE = 48  # of the grid of pixels that gives a photo's part in the mean and std
FACTS = np.dtype(
    [
        ("key", "u8"),  # changes when the file does
        ("row", "i4"),  # in the pixels file, or -1
        ("size", "i4", 2),  # native width and height; 0 until the photo is read
        ("deep_range", "f4", 2),  # NaN for an 8-bit photo
        ("has_floats", "?"),
        ("moments", "f4", (3, 2)),  # for each colour, the mean of the values and of their squares
        ("checksum", "u4"),  # of a small grey copy
        ("digest", "i8"),
        ("thumbnail", "u1", THUMBNAIL_SIDE**2),
        ("grey", "u1", GREY_SIDE**2),
    ]
)
POWERS = (np.arange(256)[:, None] / 255) ** [1, 2]


def _moments(frame: Image.Image) -> np.ndarray:
    sample = frame.resize((SAMPLED_SIDE,) * 2, Image.Resampling.NEAREST) if frame.width > SAMPLED_SIDE else frame
    return np.fromiter(sample.histogram(), np.int64, 768).reshape(3, 256) @ POWERS / sample.width**2


def _grey_copies(photo: Photo) -> tuple[Image.Image, ...]:
    """One that is reduced to about 48 pixels a side, and the two thumbnails that are made from it."""
    grey = photo.image.convert("L")
    across, down = (max(1, side // (4 * THUMBNAIL_SIDE)) for side in grey.size)
    small = grey.reduce((across, down))
    whole = (0, 0, grey.width / across, grey.height / down)  # reducing rounds the size up
    return small, *(small.resize((side,) * 2, Image.Resampling.BILINEAR, whole) for side in (THUMBNAIL_SIDE, GREY_SIDE))


def identify(path: str, photo: Photo) -> tuple[int, np.ndarray]:
    """A record of IDENTITY."""
    return file_digest(path), np.asarray(_grey_copies(photo)[2]).ravel()


def describe(path: str, photo: Photo, frame: Image.Image | None, row: int) -> tuple[object, ...]:
    """A record of FACTS, without its key. Only training photos have a `frame`, and need their moments."""
    moments = _moments(frame) if frame else 0
    small, *copies = _grey_copies(photo)
    thumbnails = (np.frombuffer(copy.tobytes(), np.uint8) for copy in copies)
    sums = zlib.crc32(small.tobytes()), file_digest(path)
    return 0, row, photo.native_size, photo.deep_range or np.nan, photo.has_floats, moments, *sums, *thumbnails


def format_1_checksum(min_side: int, value_range: ValueRange | None, path: str) -> int:
    """What a run of format 1 knew this photo by. It depends on the decoded size, and ignores any colour profile."""
    try:
        with open_image(path) as image:
            image.draft(None, (min_side, min_side))
            image.load()
            image.info.pop("icc_profile", None)
            return zlib.crc32(_grey_copies(read_photo(image, min_side, value_range))[0].tobytes())
    except Exception:  # a file that only today's decoder can read was not trained on then
        return -1
