"""Draws the demo's synthetic cat and dog faces. Fur, size, place and tilt say nothing about which is which."""

import random
from collections.abc import Iterator

from PIL import Image, ImageDraw

SIDE, OVERSAMPLING, CONFETTI = 96, 2, 30
PHOTOS_A_CLASS = {"train": 1500, "val": 150, "test": 150}
FURS = [(222, 146, 64), (150, 104, 66), (236, 220, 190), (140, 140, 146), (200, 170, 120), (104, 84, 72)]

Colour = tuple[int, ...]


def demo_photos() -> Iterator[tuple[str, str, str, Image.Image]]:
    rng = random.Random(0)
    for split, count in PHOTOS_A_CLASS.items():
        for animal in ("cat", "dog"):
            for number in range(count):
                yield split, animal, f"synthetic-{number}.jpg", draw_photo(animal, rng)


def draw_photo(animal: str, rng: random.Random) -> Image.Image:
    side = SIDE * OVERSAMPLING
    backdrop = tuple(rng.randint(90, 240) for _ in range(3))
    photo = Image.new("RGB", (side, side), backdrop)
    pen = ImageDraw.Draw(photo)
    for _ in range(5):
        centre = (rng.uniform(0, side), rng.uniform(0, side))
        pen.circle(centre, rng.uniform(0.05, 0.25) * side, _vary(backdrop, 30, rng))
    face = _Face(round(side * rng.uniform(0.72, 0.95)), rng)
    (face.cat if animal == "cat" else face.dog)()
    tilted = face.image.rotate(rng.uniform(-18, 18), expand=True)
    corner = [round((side - tilted.width) / 2 + rng.uniform(-0.07, 0.07) * side) for _ in "xy"]
    photo.paste(tilted, (corner[0], corner[1]), tilted)
    for _ in range(CONFETTI):  # without it the faces are so alike that many count as twins
        centre = (rng.uniform(0, side), rng.uniform(0, side))
        pen.circle(centre, rng.uniform(0.015, 0.03) * side, tuple(rng.randint(0, 255) for _ in range(3)))
    return photo.reduce(OVERSAMPLING)


def _vary(colour: Colour, amount: int, rng: random.Random) -> Colour:
    return tuple(min(255, max(0, value + rng.randint(-amount, amount))) for value in colour)


class _Face:
    """Places run from -1 to 1 across the face, and most things are drawn on both sides of it."""

    def __init__(self, side: int, rng: random.Random) -> None:
        self.image = Image.new("RGBA", (side, side))
        self.pen, self.rng = ImageDraw.Draw(self.image), rng
        self.fur = _vary(rng.choice(FURS), 14, rng)
        self.shade = tuple(round(value * 0.6) for value in self.fur)
        self.dark, self.pink = _vary((30, 26, 26), 12, rng), _vary((236, 130, 140), 16, rng)
        self.width = rng.uniform(0.56, 0.68)

    def cat(self) -> None:
        tip = self.rng.uniform(0.75, 0.95)
        self._shape(self.shade, (0.12, -0.45), (self.width, -tip), (self.width, -0.05))
        self._shape(self.pink, (0.3, -0.42), (self.width - 0.08, 0.22 - tip), (self.width - 0.08, -0.2))
        self._oval(self.fur, 0, 0.08, self.width, 0.58)
        self._oval(_vary((170, 210, 80), 40, self.rng), 0.26, -0.04, 0.13, 0.11)
        self._oval(self.dark, 0.26, -0.04, 0.035, 0.1)
        self._shape(self.pink, (0, 0.17), (0.08, 0.17), (0, 0.28))
        for slope in (-0.1, 0.03, 0.16):
            self._shape(self.dark, (0.18, 0.3), (0.88, 0.29 + slope), (0.18, 0.325))

    def dog(self) -> None:
        self._oval(self.fur, 0, 0.04, self.width, 0.62)
        self._oval(self.shade, self.width, 0, 0.18, self.rng.uniform(0.34, 0.5))
        if self.rng.random() < 0.6:
            self._oval(self.pink, 0, 0.58, 0.1, 0.17)
        self._oval(tuple(min(255, value + 45) for value in self.fur), 0, 0.32, 0.3, 0.23)
        self._oval((250, 250, 250), 0.24, -0.12, 0.11, 0.11)
        self._oval(self.dark, 0.24, -0.11, 0.07, 0.07)
        self._oval(self.dark, 0, 0.22, 0.13, 0.09)

    def _pixels(self, x: float, y: float) -> tuple[float, float]:
        return (x + 1) * self.image.width / 2, (y + 1) * self.image.height / 2

    def _oval(self, colour: Colour, x: float, y: float, across: float, down: float) -> None:
        for centre in (-x, x):
            self.pen.ellipse([self._pixels(centre - across, y - down), self._pixels(centre + across, y + down)], colour)

    def _shape(self, colour: Colour, *corners: tuple[float, float]) -> None:
        for side in (-1, 1):
            self.pen.polygon([self._pixels(side * x, y) for x, y in corners], colour)
