"""How often a model marks its own test photos as unfamiliar, and other sets' photos; and what the mark costs.

The models are those that `transfer.py --keep DIR` saved. Each answers through Classifier, as it does for users.
"""

import argparse
import time
from pathlib import Path
from typing import cast

import numpy as np
from harness import print_table
from PIL import Image

from quickvit import Classifier, Prediction
from quickvit.inference.pytorch import TorchEngine

TIMED_PHOTOS = 40


def spread(folder: Path, count: int) -> list[Path]:
    photos = sorted(folder.glob("test/*/*"))
    return [photos[index] for index in np.unique(np.linspace(0, len(photos) - 1, count, dtype=int))]


def frames() -> list[Image.Image]:
    """Black, white, grey, and noise in colour and in grey."""
    noise = np.random.default_rng(0).integers(0, 256, (240, 320, 3), np.uint8)
    flat = [np.full_like(noise, level) for level in (0, 255, 128)]
    return [Image.fromarray(pixels) for pixels in (*flat, noise, noise[..., 0])]


def added_time(engine: TorchEngine, photos: int) -> float:
    """With the mark and without it take turns."""
    pixels, scorer = np.zeros((photos, *[engine.preprocessing.view.side] * 2, 3), np.uint8), engine.scorer
    choices, seconds = (scorer.familiarity, None), np.zeros((max(10, TIMED_PHOTOS // photos), 2))
    for turn, choice in np.ndindex(seconds.shape):
        scorer.familiarity, started = choices[choice], time.perf_counter()
        engine(pixels)
        seconds[turn, choice] = time.perf_counter() - started
    scorer.familiarity = choices[0]
    return float(np.median(seconds[:, 0] / seconds[:, 1])) - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", type=Path, nargs="+", help="folders that each hold test/")
    parser.add_argument("--models", required=True, help="a path with {} for a set's name, such as kept/{}-probe.pth")
    parser.add_argument("--own", type=int, default=400, help="photos of the model's own set")
    parser.add_argument("--others", type=int, default=25, help="photos of each other set")
    args = parser.parse_args()

    rows = []
    for folder in (each for each in args.sets if Path(args.models.format(each.name)).exists()):
        classifier = Classifier.load(args.models.format(folder.name))
        others = [photo for other in args.sets if other != folder for photo in spread(other, args.others)]
        marks = [
            [bool(answer.unfamiliar) for answer in cast(list[Prediction], classifier.predict(photos))]
            for photos in (spread(folder, args.own), others, frames())
        ]
        engine, costs = classifier.engine, [np.nan] * 2
        if isinstance(engine, TorchEngine):
            costs = [added_time(engine, photos) for photos in (1, engine.batch_size)]
        rows.append([folder.name, *(f"{share:.1%}" for share in (*map(np.mean, marks), *costs))])
    header = ["Set", "Own test photos", "Other sets' photos", "Blank and noise frames"]
    print_table([*header, "Added time, one photo", "In a batch"], rows)


if __name__ == "__main__":
    main()
