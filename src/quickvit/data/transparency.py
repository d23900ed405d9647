"""Lays a transparent image on a background against which it shows."""

import numpy as np
from PIL import Image, ImageChops, ImageFilter

PALE = 230  # a colour with no channel under this is lost on white
GLANCE_SIDE, INSPECTED_SIDE = 16, 1024


def on_background(image: Image.Image) -> Image.Image:
    rgba = image if image.mode == "RGBA" else image.convert("RGBA")
    flat = Image.new("RGB", image.size, _background(rgba))
    flat.paste(rgba, mask=rgba)
    return flat


def _background(rgba: Image.Image) -> str:
    """White, as a rule. Black for white ink, and grey for a drawing in both white and darker ink."""
    glance = rgba.resize((GLANCE_SIDE, GLANCE_SIDE), Image.Resampling.NEAREST).tobytes()
    greens = [green for green, alpha in zip(glance[1::4], glance[3::4], strict=True) if alpha > 127]
    if sum(green < PALE for green in greens) > max(GLANCE_SIDE / 2, 0.75 * len(greens)):
        return "white"  # most photos end here, at next to no cost
    small = rgba.reduce(1 + max(rgba.size) // INSPECTED_SIDE)
    red, green, blue, alpha = small.split()
    darkest = ImageChops.darker(ImageChops.darker(red, green), blue)
    pale_share = _pale_share(darkest, alpha)
    if pale_share == 1:
        return "black"
    # White that darker lines enclose, or a page with cut corners, loses nothing on white.
    if pale_share > 1 / 3 and np.asarray(alpha).mean() < 255 / 2:
        outline = ImageChops.subtract(alpha, alpha.filter(ImageFilter.MinFilter(3)))
        return "grey" if _pale_share(darkest, outline) > 1 / 3 else "white"
    return "white"


def _pale_share(darkest: Image.Image, weights: Image.Image) -> float:
    """Among the pixels with at least half the largest weight: the colours of fainter ones are often arbitrary."""
    values = np.asarray(weights)
    counts = darkest.histogram(Image.fromarray(values > values.max() // 2))
    return sum(counts[PALE:]) / max(1, sum(counts))
