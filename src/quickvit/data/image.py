"""The one decode function: any photo file in, upright 8-bit RGB out."""

import math
import os
import threading
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile

from quickvit.messages import UserError, first_line, require

MAX_PIXELS = 300_000_000
HUGE_PIXELS = 40_000_000
# An allow-list, since Pillow would also hand PostScript named .jpg to an interpreter. MPO counts as JPEG.
FORMATS = ["JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000"]
DEEP_MODES = ("I", "F")  # grey with more than 8 bits: I, I;16, I;16B and F
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Source = str | os.PathLike[str] | Image.Image
ValueRange = tuple[float, float]

if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)  # Pillow's own limit refuses phone photos

huge_image_lock: AbstractContextManager[Any] = threading.Lock()  # one at a time, however many workers there are


class UnreadableImage(UserError):
    def __init__(self, source: Source, reason: str) -> None:
        super().__init__(source, reason)
        self.source, self.reason = source, reason

    def __str__(self) -> str:
        return f"cannot read {self.source}: {self.reason}."


class Photo(NamedTuple):
    image: Image.Image
    native_size: tuple[int, int]
    deep_range: ValueRange | None  # the darkest and brightest raw values, if they have more than 8 bits
    has_floats: bool


def read_photo(source: Source, min_side: int, value_range: ValueRange | None = None) -> Photo:
    """Decode a photo. A large one may come back smaller, but not under `min_side` pixels a side."""
    try:
        if not isinstance(source, Image.Image):
            opened = open_image(source)
        elif isinstance(source, JpegImageFile) and source.fp and source.tile and not source.tell():
            opened = Image.open(source.fp)  # still undecoded, so read it just as its path would be
        else:
            return _decode(source, source.size, min_side, value_range)
        with opened as image:
            native_size = image.size
            image.draft(None, (min_side, min_side))  # JPEG can decode at down to 1/8 size, for far less work
            return _decode(image, native_size, min_side, value_range)
    except Exception as error:  # decoders raise anything from SyntaxError to struct.error on damaged files
        raise UnreadableImage(source, _reason(source, error)) from error


def open_image(path: str | os.PathLike[str]) -> Image.Image:
    """Read just the header, and trust it over the file's extension."""
    with suppress(Image.UnidentifiedImageError):
        return Image.open(path, formats=FORMATS)
    with open(path, "rb") as file:
        if file.read(11)[4:] not in (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf"):
            raise Image.UnidentifiedImageError
    require("pillow_heif", "a HEIC photo").register_heif_opener()
    return Image.open(path, formats=["HEIF"])


def _decode(image: Image.Image, native_size: tuple[int, int], min_side: int, value_range: ValueRange | None) -> Photo:
    if math.prod(native_size) > MAX_PIXELS:
        raise Image.DecompressionBombError
    if not math.prod(native_size):
        raise ValueError("it has no pixels")
    is_huge = math.prod(image.size) > HUGE_PIXELS
    with huge_image_lock if is_huge else nullcontext():
        image.load()
        if (image.width > image.height) != (native_size[0] > native_size[1]):
            native_size = native_size[::-1] if image.format == "TIFF" else native_size  # Pillow turns these itself
        deep_range = None
        if image.mode.startswith(DEEP_MODES):
            rgb, deep_range = _from_deep_grey(image, value_range)
        else:
            rgb = _on_white(image) if image.has_transparency_data else image
        rgb = rgb if rgb.mode == "RGB" else rgb.convert("RGB")
        if is_huge:
            rgb = rgb.reduce(max(1, min(rgb.size) // (2 * min_side)))
    orientation = _orientation(image)
    if orientation in UPRIGHT:
        rgb = rgb.transpose(UPRIGHT[orientation])
        native_size = native_size[::-1] if orientation > 4 else native_size
    return Photo(rgb, native_size, deep_range, image.mode == "F")


def _orientation(image: Image.Image) -> int:
    if image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info:
        return 1
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # broken EXIF is no reason to lose a good photo
        return 1


def _on_white(image: Image.Image) -> Image.Image:
    rgba = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(rgba, mask=rgba)
    return white


def _from_deep_grey(image: Image.Image, value_range: ValueRange | None) -> tuple[Image.Image, ValueRange]:
    """Scale by a fixed range, never by this image's own: brightness can be the signal."""
    black, white = value_range or ((0.0, 1.0) if image.mode == "F" else (0.0, 65535.0))
    grey = Image.new("L", image.size)
    lowest, highest = math.inf, -math.inf
    rows = max(1, 2**22 // image.width)  # in strips, since floats for a whole scan can take gigabytes
    for top in range(0, image.height, rows):
        values = np.asarray(image.crop((0, top, image.width, min(top + rows, image.height))), dtype=np.float32)
        finite = values[np.isfinite(values)]
        lowest, highest = finite.min(initial=lowest), finite.max(initial=highest)
        levels = np.nan_to_num((values - black) * (255 / (white - black))).clip(0, 255)
        if "transparency" in image.info:
            levels[values == image.info["transparency"]] = 255
        grey.paste(Image.fromarray(levels.round().astype(np.uint8)), (0, top))
    return grey, (float(lowest), float(highest))


def _reason(source: Source, error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"it is over the limit of {MAX_PIXELS // 10**6} megapixels"
    if isinstance(error, Image.UnidentifiedImageError) and not isinstance(source, Image.Image):
        return "it is not an image in a known format" if os.path.getsize(source) else "the file is empty"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    return first_line(error) if isinstance(error, UserError) else f"it is damaged ({first_line(error)})"
