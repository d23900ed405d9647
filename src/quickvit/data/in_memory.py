"""Photos that are not in a file on the disk: open files and NumPy arrays."""

import io
from inspect import iscoroutinefunction
from typing import IO

import numpy as np
from PIL import Image

from quickvit.data.deep import DeepImage, ValueRange, to_8_bits
from quickvit.messages import UserError

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # by the number of channels


def contents_of(file: IO[bytes]) -> bytes:
    """All of it, wherever its position is: an upload has often been read, or has just been written."""
    if not hasattr(file, "read"):
        raise UserError(f"a {type(file).__name__} is no photo. Pass a path, bytes, a file, a Pillow image or an array.")
    if getattr(file, "closed", False) or isinstance(file, io.TextIOBase) or iscoroutinefunction(file.read):
        raise UserError('this file does not give bytes. Open it with "rb", or pass the bytes that it holds.')
    if not (hasattr(file, "seekable") and file.seekable()):
        return file.read()
    position = file.tell()
    file.seek(0)
    contents = file.read()
    file.seek(position)
    return contents


def image_from_array(array: np.ndarray, value_range: ValueRange | None) -> Image.Image:
    """The picture that a TIFF with these values would give."""
    values = array[..., None] if array.ndim == 2 else array
    if values.ndim != 3 or values.shape[2] not in MODES or not values.size:
        raise UserError(f"its shape is {array.shape}, not (height, width) or (height, width, 1 to 4 channels)")
    mode = MODES[values.shape[2]]
    if values.dtype == np.uint8:
        return Image.frombytes(mode, values.shape[1::-1], values.tobytes())
    # A wrong guess at the scale would make the photo all black or all white.
    is_share = values.dtype.kind == "f" and bool(((values >= -0.01) & (values <= 1.01)).all())
    is_16_bit = (values.dtype.kind, values.dtype.itemsize) == ("u", 2) and not 0 < values.max() <= 255
    if value_range and is_share and value_range[1] > 255 and values.any():
        raise UserError(f"its values run from 0 to 1, but this model takes raw ones, up to {value_range[1]:g}")
    if not (value_range or is_share or is_16_bit):
        raise UserError(f"its {values.dtype} values have no known white. Use uint8, or floats from 0 to 1")
    return to_8_bits(DeepImage(values, mode), value_range)
