"""The one decode function: any photo file in, upright 8-bit sRGB out."""

import io
import math
import os
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile

from quickvit.data.deep import ValueRange, read_deep, to_8_bits, usual_range
from quickvit.data.formats import open_image
from quickvit.data.in_memory import image_from_array
from quickvit.data.pixel_limit import MAX_PIXELS, past_pillows_limit
from quickvit.data.profiles import srgb_transform
from quickvit.data.repair import repaired
from quickvit.data.transparency import on_background
from quickvit.messages import UserError, first_line, is_out_of_memory

MAX_SIDE = 1_000_000  # resizing takes memory by the length, however thin the picture is
HUGE_PIXELS = 40_000_000
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

type Source = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

huge_image_lock: AbstractContextManager[Any] = threading.Lock()  # one at a time, however many workers there are


class UnreadableImage(UserError):
    def __init__(self, source: Source, reason: str) -> None:
        super().__init__(source, reason)
        self.source, self.reason = source, reason

    def __str__(self) -> str:
        return (
            f"cannot read {self.source if isinstance(self.source, str | os.PathLike) else 'the photo'}: {self.reason}."
        )


class Photo(NamedTuple):
    image: Image.Image
    native_size: tuple[int, int]
    deep_range: ValueRange | None  # the darkest and brightest raw values but for strays, if they have over 8 bits
    has_floats: bool


def read_photo(source: Source, min_side: int, value_range: ValueRange | None = None) -> Photo:
    """Decode a photo. A large one may come back smaller, but not under `min_side` pixels a side."""
    try:
        return past_pillows_limit(lambda: _read_source(source, min_side, value_range))
    except Exception as error:  # decoders raise anything from SyntaxError to struct.error on damaged files
        raise UnreadableImage(source, _reason(error)) from error


def _read_source(source: Source, min_side: int, value_range: ValueRange | None) -> Photo:
    if isinstance(source, np.ndarray):
        return _decode(image_from_array(source, value_range), min_side, value_range)
    if not isinstance(source, Image.Image):
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            return _read_file(file, min_side, value_range)
    if undecoded := _undecoded_file(source):
        return _read_file(undecoded, min_side, value_range)
    return _decode(source, min_side, value_range)


def _undecoded_file(image: Image.Image) -> IO[bytes] | None:
    """The file of an image that its owner has only opened, so that it can be read just as its path would be."""
    if isinstance(image, ImageFile) and image.format in ("JPEG", "MPO", "PNG", "TIFF"):
        return image.fp if image.tile and not image.tell() else None
    return None


def _read_file(file: IO[bytes], min_side: int, value_range: ValueRange | None) -> Photo:
    with open_image(file) as image:
        try:
            return _decode(image, min_side, value_range, may_draft=True)
        except (OSError, ValueError):
            with huge_image_lock:
                second_try = repaired(file)
            if second_try is None:
                raise
    return _decode(second_try, min_side, value_range, may_draft=True)


def _decode(image: Image.Image, min_side: int, value_range: ValueRange | None, may_draft: bool = False) -> Photo:
    stated_size = image.size
    if math.prod(stated_size) > MAX_PIXELS:
        raise Image.DecompressionBombError
    if max(stated_size) > MAX_SIDE:
        raise UserError(f"it is over the limit of {MAX_SIDE:,} pixels a side")
    if not math.prod(stated_size):
        raise ValueError("it has no pixels")
    # JPEG can decode at down to 1/8 size, for far less work. A HEIC's draft is its thumbnail, which is another picture.
    is_draft = may_draft and isinstance(image, JpegImageFile) and image.draft(None, (min_side, min_side))
    is_huge = math.prod(image.size) > HUGE_PIXELS
    with huge_image_lock if is_huge else nullcontext():
        pixels, deep_range, has_floats = _load(image, value_range)
        native_size = stated_size if is_draft else pixels.size  # Pillow turns a TIFF as it loads it
        if transform := srgb_transform(image.info.get("icc_profile"), pixels):
            pixels = transform.apply(_reduced(pixels.convert(transform.input_mode), min_side))
        pixels = on_background(pixels) if pixels.has_transparency_data else pixels
        pixels = pixels if pixels.mode == "RGB" else pixels.convert("RGB")
        pixels = _reduced(pixels, min_side) if is_huge else pixels
        orientation = _orientation(image)
    if orientation in UPRIGHT:
        pixels = pixels.transpose(UPRIGHT[orientation])
        native_size = native_size[::-1] if orientation > 4 else native_size
    return Photo(pixels, native_size, deep_range, has_floats)


def _load(image: Image.Image, value_range: ValueRange | None) -> tuple[Image.Image, ValueRange | None, bool]:
    """The image with 8 bits a channel; and, if it had more, its range and whether it held floats."""
    if deep := read_deep(image):
        return to_8_bits(deep, value_range), usual_range(deep), deep.has_floats
    image.load()
    return image, None, False


def _reduced(image: Image.Image, min_side: int) -> Image.Image:
    return image.reduce(max(1, min(image.size) // (2 * min_side)))


def _orientation(image: Image.Image) -> int:
    if image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info:
        return 1
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # broken EXIF is no reason to lose a good photo
        return 1


def _reason(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return f"it is over the limit of {MAX_PIXELS // 10**6} megapixels"
    if isinstance(error, MemoryError) or is_out_of_memory(error):
        return "there is not enough memory to decode it"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    is_explained = isinstance(error, UserError | Image.UnidentifiedImageError)
    return first_line(error) if is_explained else f"it is damaged ({first_line(error)})"
