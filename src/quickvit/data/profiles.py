"""From an image's embedded colour profile to sRGB, which is what models are trained on."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms

SRGB_NAMES = ("sRGB IEC61966", "sRGB v4", "sRGB2014")
SRGB_TOLERANCE = 3  # in levels: the many compact copies of sRGB differ from it by rounding


def srgb_transform(profile: object, image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """None if the image has nothing to convert: it is grey, or its profile is missing, broken or sRGB already."""
    if not (profile and isinstance(profile, bytes) and image.mode in ("RGB", "RGBA", "P", "CMYK")):
        return None
    return _build(profile, "CMYK" if image.mode == "CMYK" else "RGBA" if image.has_transparency_data else "RGB")


@lru_cache(maxsize=32)  # a set has few profiles, and building a transform takes longer than decoding a photo
def _build(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(source).startswith(SRGB_NAMES):
            return None
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, mode.replace("CMYK", "RGB"))
    except (OSError, ImageCms.PyCMSError):  # broken, or meant for other channels than the image has
        return None
    return None if mode != "CMYK" and _changes_nothing(transform) else transform


def _changes_nothing(transform: ImageCms.ImageCmsTransform) -> bool:
    colours = np.array([list(product(range(32, 256, 44), repeat=3))], np.uint8)  # [1, 216, 3]
    converted = transform.apply(Image.fromarray(colours).convert(transform.input_mode))
    return bool(np.abs(np.asarray(converted, int)[..., :3] - colours).max() <= SRGB_TOLERANCE)
