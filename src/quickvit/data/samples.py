"""samples.png: sixteen training photos as the model will see them, with their labels."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from quickvit.data.augment import augment, draw_augmentations
from quickvit.data.dataset import PhotoFolder
from quickvit.data.labels import label_text
from quickvit.data.normalise import Normalise, to_image
from quickvit.data.preprocess import Preprocessing
from quickvit.files import atomic_write
from quickvit.messages import notice, printable
from quickvit.settings import ViewSettings

GRID, TILE, CAPTION, GAP, FONT_SIZE = 4, 224, 26, 6, 16
SYSTEM_FONTS = (  # Pillow looks for these in the system's font folders
    *("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "wqy-zenhei.ttc", "DroidSansFallbackFull.ttf"),
    *("Arial Unicode.ttf", "PingFang.ttc", "Hiragino Sans GB.ttc", "arial.ttf", "msyh.ttc", "malgun.ttf"),
)

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def save_samples(
    train: PhotoFolder, preprocessing: Preprocessing, settings: ViewSettings, seed: int, path: Path
) -> None:
    rng = np.random.default_rng(seed)
    chosen = rng.choice(len(train), GRID**2, replace=len(train) < GRID**2, p=train.balanced_chances)  # rare classes too
    (frames,) = train.photos.read([chosen])
    augmentations = draw_augmentations(train.photos.facts["size"][chosen], settings, rng)
    images = augment(torch.from_numpy(frames), torch.from_numpy(augmentations), train.photos.view.image_size)
    images = Normalise(preprocessing).reduce(images)

    labels = [printable(label_text(label, train.classes)) or "no label" for label in train.labels[chosen]]
    numbers = [label_text(label, list(map(str, range(len(train.classes))))) for label in train.labels[chosen]]
    captions = {label: _caption(number, label) for number, label in sorted(set(zip(numbers, labels, strict=True)))}
    width, height = TILE + GAP, TILE + CAPTION
    sheet = Image.new("RGB", (GRID * width + GAP, GRID * height + GAP), "white")
    for place, (image, label) in enumerate(zip(images, labels, strict=True)):
        left, top = GAP + place % GRID * width, GAP + place // GRID * height
        sheet.paste(to_image(image).resize((TILE, TILE), Image.Resampling.NEAREST), (left, top))
        sheet.paste(captions[label], (left, top + TILE))
    with atomic_write(path) as file:
        sheet.save(file, "PNG", compress_level=1)


def _caption(number: str, name: str) -> Image.Image:
    if not (font := font_for(name)):
        notice(f"No installed font can draw {name}, so samples.png calls it class {number}. Noto Sans CJK has many.")
        name, font = f"class {number}", ImageFont.load_default(FONT_SIZE)
    caption = Image.new("RGB", (TILE, CAPTION), "white")
    ImageDraw.Draw(caption).text((0, 2), name, "black", font)
    return caption


def font_for(text: str) -> Font | None:
    """A font that has every character of the text. Any other would draw boxes."""
    for name in (None, *SYSTEM_FONTS):
        with suppress(OSError):
            font = ImageFont.truetype(name, FONT_SIZE) if name else ImageFont.load_default(FONT_SIZE)
            box = bytes(font.getmask("\U0010ffff"))
            if all(character == " " or bytes(font.getmask(character)) != box for character in set(text)):
                return font
    return None
