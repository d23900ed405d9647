"""Which decoder opens a file, going by its first bytes."""

import os
from contextlib import nullcontext, suppress
from typing import IO

from PIL import Image

from quickvit.data.pixel_limit import past_pillows_limit
from quickvit.data.repair import PNG_SIGNATURE, open_bare_png
from quickvit.data.tiff import TIFF_SIGNATURES, TiffHeader
from quickvit.messages import require

# An allow-list, since Pillow would also hand PostScript named .jpg to an interpreter. MPO counts as JPEG.
FORMATS = ["JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000", "PSD"]
HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")


def open_image(source: str | os.PathLike[str] | IO[bytes]) -> Image.Image:
    """Read just the header, and trust it over the file's extension."""
    with suppress(Image.UnidentifiedImageError, ValueError):
        return past_pillows_limit(lambda: Image.open(source, formats=FORMATS))
    with open(source, "rb") if isinstance(source, str | os.PathLike) else nullcontext(source) as file:
        file.seek(0)
        start = file.read(32)
        file.seek(0)
        if start.startswith(PNG_SIGNATURE):
            return open_bare_png(file.read())
    if start[4:].startswith(HEIC_BRANDS):
        return require("pillow_heif", "a HEIC photo").HeifImageFile(source)
    if start.startswith(TIFF_SIGNATURES):
        return TiffHeader(source)
    if start.startswith(b"version https://git-lfs"):
        raise Image.UnidentifiedImageError("it is a Git LFS pointer. Run `git lfs pull` to fetch the photo")
    raise Image.UnidentifiedImageError("it is not an image in a known format" if start else "the file is empty")
