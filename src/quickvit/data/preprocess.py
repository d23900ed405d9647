"""The one way from a photo to the pixels that validation, inference, reports and exported models see."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from quickvit.data.image import Photo, Source, ValueRange, read_photo

MIN_DECODED_SIDE = 64  # leaves enough detail to recognise copies of a photo


@dataclass(frozen=True)
class View:
    """Which pixels of a photo are kept."""

    image_size: int
    crop_fraction: float | None  # of the shorter side, centred; None is the whole photo, squeezed into a square
    value_range: ValueRange | None = None  # black and white for images of over 8 bits; None is the type's range
    whole_frame: bool = False  # for training: all of the photo, squeezed into a square that crops are cut from

    @property
    def resized_side(self) -> int:
        return int(self.image_size / (self.crop_fraction or 1))

    @property
    def side(self) -> int:
        return self.resized_side if self.whole_frame else self.image_size

    @property
    def decoded_side(self) -> int:
        return max(self.resized_side, MIN_DECODED_SIDE)

    def decode(self, source: Source) -> Photo:
        return read_photo(source, self.decoded_side, self.value_range)

    def cut(self, image: Image.Image) -> Image.Image:
        box = self._centre_box(*image.size) if self.crop_fraction and not self.whole_frame else None
        return image.resize((self.side, self.side), Image.Resampling.BICUBIC, box)

    def pixels(self, source: Source) -> np.ndarray:
        """uint8 [side, side, 3]"""
        return np.asarray(self.cut(self.decode(source).image))

    def _centre_box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """What resizing the shorter side and cropping the centre keeps, so that the rest need not be resized."""
        edges = []
        for length in (width, height):
            resized = self.resized_side * length // min(width, height)
            start = round((resized - self.image_size) / 2)
            edges.append((start * length / resized, (start + self.image_size) * length / resized))
        (left, right), (top, bottom) = edges
        return left, top, right, bottom


@dataclass(frozen=True)
class Preprocessing:
    """All that a model expects of its input. Checkpoints and exported models carry it."""

    image_size: int
    crop_fraction: float | None
    value_range: ValueRange | None
    mean: tuple[float, ...]  # of red, green and blue, on a scale of 0 to 1
    std: tuple[float, ...]
    grayscale: bool = False
    shrink_from: int | None = None  # the pixels arrive at this size, and are brought to image_size on the device
    drop_rows: bool = False  # by dropping rows and columns, not smoothly
    centre: float = 1.0  # share of each side that a smooth shrink keeps

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Preprocessing":
        values: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in stored.items()}
        return cls(**values)

    def shrunk_from(self, size: int, centre: float = 1.0) -> "Preprocessing":
        """For pixels that arrive at this size, whatever way of shrinking came before."""
        return replace(self, shrink_from=size, drop_rows=False, centre=centre)

    @property
    def view(self) -> View:
        return View(self.shrink_from or self.image_size, self.crop_fraction, self.value_range)
