"""tifffile reads the TIFFs that Pillow cuts to 8 bits or cannot open: deep colour, and 16-bit or 64-bit floats."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile

from quickvit.messages import UserError, require

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2
PREMULTIPLIED_ALPHA, STRAIGHT_ALPHA = 1, 2
MAX_BYTES_IN_MEMORY = 2**30  # larger images are decoded into a temporary file


class TiffHeader(ImageFile):
    """The size and tags of a TIFF that Pillow cannot open. `read_tiff` gives its pixels."""

    format = "TIFF"

    def _open(self) -> None:
        assert self.fp
        with _first_page(self.fp) as page:
            self._size, self._mode = (page.imagewidth, page.imagelength), _mode(page).upper()
            self.info["icc_profile"] = page.tags.valueof(ExifTags.Base.InterColorProfile)
            self.orientation = int(page.tags.valueof(ExifTags.Base.Orientation, 1))

    def getexif(self) -> Image.Exif:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = self.orientation
        return exif


def read_tiff(file: IO[bytes]) -> tuple[np.ndarray, str, bool]:
    """The values, [height, width, channels]; Pillow's name for those channels; and whether white is zero."""
    with _first_page(file) as page:
        mode = _mode(page)
        planes = page.asarray(out="memmap" if page.nbytes > MAX_BYTES_IN_MEMORY else None, squeeze=False, maxworkers=1)
        # [planes, depth, height, width, channels]: the colours are in either the first or the last
        values = np.moveaxis(planes[:, 0, ..., 0], 0, -1) if len(planes) > 1 else planes[0, 0]
        return values[..., : len(mode)], mode, page.tags.valueof("PhotometricInterpretation") == WHITE_IS_ZERO


@contextmanager
def _first_page(file: IO[bytes]) -> Iterator[Any]:
    file.seek(0)
    with require("tifffile", "this kind of TIFF", "tifffile imagecodecs").TiffFile(file, name="photo") as tiff:
        if not tiff.pages:
            raise ValueError("its first page is missing")
        yield tiff.pages[0]


def _mode(page: Any) -> str:
    bands, extras = page.samplesperpixel, tuple(page.extrasamples)
    alpha = {(PREMULTIPLIED_ALPHA,): "a", (STRAIGHT_ALPHA,): "A", (): "A"}.get(extras[-1:], "")
    mode = {1: "L", 2: "L" + alpha, 3: "RGB", 4: "RGB" + alpha}.get(bands)
    is_deep = page.dtype is not None and page.dtype.kind in "uif" and page.dtype.itemsize > 1
    if not (mode and is_deep and page.photometric in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB) and page.imagedepth == 1):
        raise UserError(f"it is a TIFF with {bands} bands of {page.dtype} that cannot be read as grey or RGB")
    return mode
