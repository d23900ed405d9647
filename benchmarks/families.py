"""Measures the search for families: planted copies of each kind, known groups, and what a folder holds by itself."""

import argparse
import math
import random
import re
import tempfile
import time
from collections import ChainMap
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
from harness import REPO, print_table
from PIL import Image, ImageEnhance, ImageOps

from quickvit.data.cache import Cache
from quickvit.data.families import Families, find_families
from quickvit.data.preprocess import View
from quickvit.settings import load_settings

Change = Callable[[Image.Image, random.Random], Image.Image]


def mirror(image: Image.Image, rng: random.Random) -> Image.Image:
    return ImageOps.mirror(image)


def turn(image: Image.Image, rng: random.Random) -> Image.Image:
    return image.rotate(rng.choice([90, 180, 270]), expand=True)


def tilt(image: Image.Image, rng: random.Random) -> Image.Image:
    angle = rng.choice([-1, 1]) * rng.uniform(3, 20)
    return image.rotate(angle, Image.Resampling.BILINEAR, expand=rng.random() < 0.5)


def straighten(image: Image.Image, rng: random.Random) -> Image.Image:
    """Tilt, and zoom in until no black corner shows."""
    angle = rng.uniform(3, 20)
    zoom = math.cos(math.radians(angle)) + math.sin(math.radians(angle)) * max(image.size) / min(image.size)
    left, top = (side * (1 - 1 / zoom) / 2 for side in image.size)
    tilted = image.rotate(rng.choice([-1, 1]) * angle, Image.Resampling.BILINEAR)
    return tilted.crop((left, top, image.width - left, image.height - top))


def crop(image: Image.Image, rng: random.Random) -> Image.Image:
    """Keep 60 to 95% of the area, anywhere, in a shape up to a third wider or taller."""
    area = rng.uniform(0.6, 0.95)
    stretch = min(4 / 3, 1 / area) ** rng.uniform(-1, 1)
    width, height = image.width * math.sqrt(area * stretch), image.height * math.sqrt(area / stretch)
    left, top = rng.uniform(0, image.width - width), rng.uniform(0, image.height - height)
    cropped = image.crop((left, top, left + width, top + height))
    return cropped.resize(image.size) if rng.random() < 0.5 else cropped


def expose(image: Image.Image, rng: random.Random) -> Image.Image:
    gamma = 1.5 ** rng.uniform(-1, 1)
    curved = image.point(lambda level: round(255 * (level / 255) ** gamma))
    return ImageEnhance.Brightness(curved).enhance(1.5 ** (rng.choice([-1, 1]) * rng.uniform(0.3, 1)))


def next_frame(image: Image.Image, rng: random.Random) -> Image.Image:
    """A camera that shakes, while a part of the scene moves by itself."""
    width, height = image.size
    left, top = rng.randrange(width * 2 // 3), rng.randrange(height * 2 // 3)
    frame = image.copy()
    frame.paste(image.crop((left, top, left + width // 3, top + height // 3)), (left + width // 30, top + height // 30))
    shift = (round(rng.uniform(-0.04, 0.04) * width), round(rng.uniform(-0.04, 0.04) * height))
    moved = frame.rotate(rng.uniform(-2, 2), Image.Resampling.BILINEAR, translate=shift)
    return ImageOps.crop(moved, min(width, height) // 20)


KINDS: dict[str, list[Change]] = {
    "mirrored": [mirror],
    "turned": [turn],
    "tilted, with black corners": [tilt],
    "tilted and zoomed in": [straighten],
    "cropped": [crop],
    "re-exposed": [expose],
    "video frame": [next_frame],
    "mirrored, cropped and re-exposed": [mirror, crop, expose],
    "turned, cropped, tilted and re-exposed": [turn, crop, tilt, expose],
}

HELD_OUT = 0.1


def read_splits(root: Path, pattern: str) -> list[dict[Path, str]]:
    """Each split's photos, with their classes: from Roboflow's table if there is one, or else from folder names."""
    splits: dict[str, dict[Path, str]] = {}
    tables = [table.read_text().splitlines() for table in root.glob("*/_classes.csv")]
    listed = {
        name: "".join(flags.split()) for table in tables for name, flags in (line.split(",", 1) for line in table)
    }
    for path in sorted(root.glob(pattern)):
        parts = path.relative_to(root).parts
        split = parts[0] if parts[0] in ("val", "valid", "test") else "train"
        splits.setdefault(split, {})[path] = listed.get(path.name) or parts[parts[0] == split]
    return [splits.pop("train"), *splits.values()]


def plant(photos: dict[Path, str], count: int, folder: Path) -> dict[Path, tuple[str, Path]]:
    """`count` copies of each kind, each with its kind and its original."""
    rng, planted = random.Random(0), {}
    for number, original in enumerate(rng.sample(list(photos), count * len(KINDS))):
        kind, copy = list(KINDS)[number % len(KINDS)], folder / f"{rng.getrandbits(64):x}.jpg"
        image = Image.open(original).convert("RGB")
        for change in KINDS[kind]:
            image = change(image, rng)
        image.save(copy, quality=80)
        planted[copy] = kind, original
    return planted


def report_planted(planted: dict[Path, tuple[str, Path]], paths: list[Path], families: Families) -> None:
    index = {path: number for number, path in enumerate(paths)}
    pairs = np.sort([(index[copy], index[original]) for copy, (_, original) in planted.items()])
    kinds = np.array([kind for kind, _ in planted.values()])
    together = np.equal(*families.groups[pairs.T])
    twins = np.isin(pairs @ [len(paths), 1], families.twins @ [len(paths), 1])
    rows = [[kind, *(f"{found[kinds == kind].mean():.1%}" for found in (together, twins))] for kind in KINDS]
    print_table(
        ["Planted copy", "In one family", "Twins"], [*rows, ["all", f"{together.mean():.1%}", f"{twins.mean():.1%}"]]
    )
    crossing = (1 - together.mean()) * 2 * HELD_OUT * (1 - HELD_OUT)
    print(f"\nWith {HELD_OUT:.0%} of the families held out, {crossing:.2%} of the pairs are expected to cross.")


def report_tiles(paths: list[Path], groups: np.ndarray) -> None:
    """A tile was shot at rising exposures under rising frame numbers, as in exp3_num_2724.jpg."""
    numbers = [list(map(int, re.findall(r"\d+", path.name))) for path in paths]
    shots = sorted(
        (path.parent, frame, exposure, group)
        for path, (exposure, frame), group in zip(paths, numbers, groups, strict=True)
    )
    tiles = [{shots[0][3]}]
    for before, (folder, _, exposure, group) in pairwise(shots):
        if folder != before[0] or exposure <= before[2]:
            tiles.append(set())
        tiles[-1].add(group)
    print(f"\n{sum(len(tile) == 1 for tile in tiles)} of {len(tiles)} tiles have all their shots in one family.")


def report_sizes(families: Families, labels: np.ndarray, splits: np.ndarray, seconds: float) -> None:
    sizes = np.bincount(families.groups)[families.groups]
    with_training = families.twins[(splits[families.twins[:, 0]] == 0) & (splits[families.twins[:, 1]] > 0), 1]
    cells = {
        "Photos": f"{len(labels):,}",
        "In a family": f"{(sizes > 1).mean():.1%}",
        "Largest family": f"{sizes.max()}",
        "Largest share of a class": f"{(sizes / np.bincount(labels)[labels])[sizes > 1].max(initial=0):.1%}",
        "Val and test photos with a twin in train": f"{len(set(with_training)):,} of {(splits > 0).sum():,}",
        "Seconds": f"{seconds:.1f}",
    }
    print_table(list(cells), [list(cells.values())])


def save_sheet(paths: list[Path], twins: np.ndarray, sheet_path: Path) -> None:
    sheet = Image.new("RGB", (8 * 200, 8 * 104), "white")
    for place, pair in enumerate(np.random.default_rng(0).permutation(twins)[:64]):
        for side, index in enumerate(pair):
            sheet.paste(Image.open(paths[index]).resize((96, 96)), (place % 8 * 200 + side * 96, place // 8 * 104))
    sheet.save(sheet_path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--glob", default="*/*/*", help="the photos in it; default: <split>/<class>/<photo>")
    parser.add_argument("--plant", type=int, default=0, help="copies of each kind to add to train")
    parser.add_argument("--tiles", action="store_true", help="check against the magnetic tile set's true groups")
    parser.add_argument("--sheet", type=Path, help="draw 64 random pairs of twins from different splits here")
    parser.add_argument("--image-size", type=int, default=224)
    args = parser.parse_args()
    splits = read_splits(args.data_dir, args.glob)
    with tempfile.TemporaryDirectory() as folder:
        planted = plant(splits[0], args.plant, Path(folder))
        splits[0] |= {copy: splits[0][original] for copy, (_, original) in planted.items()}
        cache = Cache(load_settings(REPO / "config.py", flags={"cache_dir": folder, "cache_gb": 0}).data)
        photos = [cache.photos("all", list(map(str, split)), View(args.image_size, 1.0))[0] for split in splits]
        paths = [Path(path) for part in photos for path in part.paths]
        classes = ChainMap(*splits)
        labels = np.unique([classes[path] for path in paths], return_inverse=True)[1]
        split_of = np.repeat(np.arange(len(photos)), [len(part) for part in photos])
        started = time.perf_counter()
        families = find_families(photos, labels, cache)
        report_sizes(families, labels, split_of, time.perf_counter() - started)
        if planted:
            report_planted(planted, paths, families)
        if args.tiles:
            report_tiles(paths, families.groups)
        if args.sheet:
            save_sheet(paths, families.twins[np.not_equal(*split_of[families.twins.T])], args.sheet)


if __name__ == "__main__":
    main()
