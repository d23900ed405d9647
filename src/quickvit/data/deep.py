"""Images with more than 8 bits a channel: their raw values, their range, and their way down to 8 bits."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile

from quickvit.data.tiff import WHITE_IS_ZERO, TiffHeader, read_tiff
from quickvit.messages import require

DEEP_GREY_MODES = ("I", "F")  # Pillow's I, I;16, I;16B and F
STRIP_PIXELS = 2**20  # worked on at a time, since floats for a whole scan can take gigabytes
DETAIL_SPANS = 1.5  # how far beyond the rest of a picture a lone pixel can lie; the tails of noise stay within it
FILL_VALUES = (4095, 9999, 16383, 32767)  # like zero and below, or 65,535 and above: saturated, or no data

ValueRange = tuple[float, float]


class DeepImage(NamedTuple):
    values: np.ndarray  # [height, width, channels]
    mode: str  # Pillow's name for the channels, a letter each: L, LA, RGB or RGBA; "a" if alpha is premultiplied
    white_is_zero: bool = False
    is_cut_by_pillow: bool = False  # 16-bit colour, of which Pillow keeps the top byte

    @property
    def has_floats(self) -> bool:
        return self.values.dtype.kind == "f"

    @property
    def full_scale(self) -> float:
        return 1.0 if self.has_floats else 65535.0

    def floats(self, rows: slice, columns: slice) -> tuple[np.ndarray, np.ndarray]:
        """A part's colours, and its alpha, which may have no channel."""
        with np.errstate(over="ignore"):  # float64's no-data value becomes infinite
            colours, alpha = np.split(self.values[rows, columns].astype(np.float32), [len(self.mode.rstrip("Aa"))], 2)
        return self.full_scale - colours if self.white_is_zero else colours, alpha


def read_deep(image: Image.Image) -> DeepImage | None:
    """None for an 8-bit image. Pillow cuts deep colour to 8 bits, so other decoders read that from the open file."""
    if image.mode.startswith(DEEP_GREY_MODES):
        return _read_grey(image)
    if isinstance(image, PngImageFile) and image.fp and image.tile and ";16" in str(image.tile[0].args):
        image.fp.seek(0)
        values = require("imagecodecs", "a 16-bit colour PNG").png_decode(image.fp.read())
        return DeepImage(values, {2: "LA", 3: "RGB", 4: "RGBA"}[values.shape[2]], is_cut_by_pillow=True)
    if isinstance(image, TiffHeader) and image.fp:
        return DeepImage(*read_tiff(image.fp))
    if isinstance(image, TiffImageFile) and image.fp and image.tile and not image.tell():
        is_deep = image.mode.startswith("RGB") and 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
        return DeepImage(*read_tiff(image.fp), is_cut_by_pillow=True) if is_deep else None
    return None


def _read_grey(image: Image.Image) -> DeepImage:
    image.load()
    values = np.empty((image.height, image.width, 1), np.asarray(image.crop((0, 0, 1, 1))).dtype)
    for rows in _strips(values):
        values[rows, :, 0] = image.crop((0, rows.start, image.width, rows.stop))
    if "transparency" in image.info:
        return DeepImage(np.dstack([values, (values != image.info["transparency"]) * np.uint16(65535)]), "LA")
    tags = image.tag_v2 if isinstance(image, TiffImageFile) else None
    return DeepImage(values, "L", bool(tags and tags.get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO))


def _strips(values: np.ndarray) -> Iterator[slice]:
    height, step = len(values), max(1, STRIP_PIXELS // values.shape[1])
    return (slice(top, min(top + step, height)) for top in range(0, height, step))


def to_8_bits(deep: DeepImage, value_range: ValueRange | None) -> Image.Image:
    """Scale by a fixed range, never by this image's own: brightness can be the signal."""
    image, full_range = Image.new(deep.mode, deep.values.shape[1::-1]), (0.0, deep.full_scale)
    for rows in _strips(deep.values):
        if deep.is_cut_by_pillow and not value_range:
            levels = (deep.values[rows] >> 8).astype(np.uint8)  # the same pixels as from Pillow, which does not round
        else:
            colours, alpha = deep.floats(rows, slice(None))
            levels = np.dstack([_levels(colours, value_range or full_range), _levels(alpha, full_range)])
        image.paste(Image.frombytes(deep.mode, levels.shape[1::-1], levels.tobytes()), (0, rows.start))
    return image.convert(deep.mode.upper()) if "a" in deep.mode else image


def _levels(values: np.ndarray, value_range: ValueRange) -> np.ndarray:
    black, white = value_range
    return np.nan_to_num((values.clip(black, white) - black) * (255 / (white - black))).round().astype(np.uint8)


def usual_range(deep: DeepImage) -> ValueRange | None:
    """The darkest and brightest values, without hot pixels, dead pixels and no-data values. None if nothing shows."""
    grid = slice(None, None, math.ceil(math.sqrt(math.prod(deep.values.shape[:2]) / STRIP_PIXELS)))
    values, alpha = deep.floats(grid, grid)
    shows = np.isfinite(values) & (alpha > 0).all(axis=2, keepdims=True)
    if not shows.any():
        return None
    values = np.where(shows, values, np.float32("nan"))
    low, high = _lowest(values), _highest(values)
    fills = [low] * (low <= 0) + [high] * (high in FILL_VALUES or high >= 65535)
    real = np.where(np.isin(values, fills), np.float32("nan"), values)
    # A value counts once a whole block of 2x2 pixels reaches it. A small defect does that, and a hot pixel does not.
    corners = real[:-1, :-1], real[:-1, 1:], real[1:, :-1], real[1:, 1:]
    darkest, brightest = _lowest(reduce(np.maximum, corners)), _highest(reduce(np.minimum, corners))
    if (reach := DETAIL_SPANS * (brightest - darkest)) > 0:  # finer detail counts too, unless it is far outside
        values = values[(values >= darkest - reach) & (values <= brightest + reach)]
    return _lowest(values), _highest(values)


def _lowest(values: np.ndarray) -> float:
    return float(np.fmin.reduce(values, axis=None, initial=np.inf))  # fmin and fmax skip NaN


def _highest(values: np.ndarray) -> float:
    return float(np.fmax.reduce(values, axis=None, initial=-np.inf))
