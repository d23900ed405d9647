"""Measures the search for copies: what it matches in a folder, how many planted copies it finds, and look-alikes."""

import argparse
import random
import tempfile
from collections.abc import Callable
from pathlib import Path

from harness import REPO, print_table
from PIL import Image, ImageDraw, ImageFilter

from quickvit.data.cache import Cache
from quickvit.data.duplicates import find_copies
from quickvit.data.preprocess import View
from quickvit.settings import load_settings

PLANTED = 100
CHANGES: dict[str, tuple[Callable[[Image.Image], Image.Image], str, int]] = {
    "saved as PNG": (lambda image: image, "PNG", 0),
    "JPEG quality 90": (lambda image: image, "JPEG", 90),
    "JPEG quality 75": (lambda image: image, "JPEG", 75),
    "JPEG quality 50": (lambda image: image, "JPEG", 50),
    "half size, Lanczos, quality 75": (
        lambda i: i.resize((i.width // 2, i.height // 2), Image.Resampling.LANCZOS),
        "JPEG",
        75,
    ),
    "224x224, bilinear, WebP 80": (lambda image: image.resize((224, 224), Image.Resampling.BILINEAR), "WEBP", 80),
    "double size, quality 75": (lambda image: image.resize((image.width * 2, image.height * 2)), "JPEG", 75),
}


def matches(paths: list[str], cache_dir: Path) -> dict[str, str]:
    cache = Cache(load_settings(REPO / "config.py", flags={"cache_dir": cache_dir}).data)
    photos, _ = cache.photos("all", paths, View(32, 1.0))
    return {copy: original for copy, original in find_copies([photos], cache).items() if copy != original}


def scanned_forms(folder: Path, count: int) -> list[str]:
    """One printed form at 150 dpi. Each differs from the next by a single 10-point digit, and by nothing else."""
    paths = [str(folder / f"form-{number}.jpg") for number in range(count)]
    for number, path in enumerate(paths):
        page = Image.new("L", (1240, 1754), 245)
        ImageDraw.Draw(page).text((100, 100), "Item, quantity and price\n" * 40 + f"No. {number:04}", 40, font_size=21)
        page.filter(ImageFilter.GaussianBlur(0.6)).save(path)
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, nargs="?", help="holds <split>/<class>/; default: look-alike forms")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if not args.data_dir:
            print(f"{len(matches(scanned_forms(scratch, 200), scratch / 'cache'))} of 200 look-alike forms matched.")
            return
        paths, planted = sorted(map(str, args.data_dir.glob("*/*/*"))), {}
        for name, (change, kind, quality) in CHANGES.items():
            for number, path in enumerate(random.Random(name).sample(paths, PLANTED)):
                copy = scratch / f"{name}-{number}"
                change(Image.open(path).convert("RGB")).save(copy, kind, quality=quality)
                planted[str(copy)] = name
        found = matches([*paths, *planted], scratch / "cache")
    own = {copy: original for copy, original in found.items() if copy not in planted}
    print(*(f"{copy}\t{original}" for copy, original in own.items()), sep="\n")
    print(f"{len(own)} of the folder's own {len(paths):,} photos matched another. Look at the pairs above.")
    rows = [[name, f"{sum(planted.get(copy) == name for copy in found)} of {PLANTED}"] for name in CHANGES]
    print_table(["Planted copy", "Found"], rows)


if __name__ == "__main__":
    main()
