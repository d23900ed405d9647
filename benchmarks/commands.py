"""Times every command, and the Python API, on an input and on one ten times as large.

The model is very small, so that the time is what surrounds it. Time should grow at most tenfold.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

from harness import REPO, as_flags, make_photos, print_table, run_python

from quickvit import Classifier
from quickvit.data.parallel import core_count, ordered_map
from quickvit.data.preprocess import View

# The larger input of each: photos, their size, and classes. The smaller has a tenth of the photos, and of the classes.
INPUTS = {
    "photos": (50_000, (96, 72), 2),
    "classes": (10_000, (96, 72), 1000),
    "megapixels": (400, (4000, 3000), 2),
}
MODEL = as_flags({"image_size": 32, "patch_size": 8, "embed_dim": 64, "depth": 2, "num_heads": 2, "epochs": 1})


def decode(view: View, photos: list[Path]) -> None:
    for photo in photos:
        view.pixels(photo)


def time_commands(folder: Path) -> dict[str, str]:
    data, best, onnx = folder / "data", folder / "run/best.pth", folder / "run/model-int8.onnx"
    train: list[object] = [REPO / "train.py", "--data-dir", data, "--cache-dir", folder / "cache", "--output-dir"]
    tools, infer = REPO / "tools.py", [REPO / "infer.py", data]
    probe = ["--preset", "probe", "--pretrained", best, "--image-size", 32]
    commands: dict[str, list[object]] = {
        "train --check": [*train, best.parent, *MODEL, "--check"],
        "train, 1 epoch": [*train, best.parent, *MODEL],
        "probe": [*train, folder / "probe", *probe],
        "infer": [*infer, "--weights", best],
        "infer --json --csv": [*infer, "--weights", best, "--json", "--csv", folder / "answers.csv"],
        "evaluate": [tools, "evaluate", data, "--weights", best],
        "export --int8": [tools, "export", "--int8", "--weights", best],
        "infer, int8": [*infer, "--weights", onnx],
        "accelerate": [tools, "accelerate", "--weights", best, "--max-loss", 50],
        "sweep, 1 variant": [tools, "sweep", *train[1:], folder, *MODEL, "--variants", "merge+untrained"],
    }
    runs = {name: run_python(*command, may_say="so nothing was written") for name, command in commands.items()}
    seconds = {name: f"{run.seconds:.1f}{'*' if run.status else ''}" for name, run in runs.items()}
    photos, classifier, view = sorted(data.glob("*/*")), Classifier.load(best), View(32, 0.875)
    started = time.perf_counter()
    classifier.predict(photos)
    seconds["Classifier.predict"] = f"{time.perf_counter() - started:.1f}"
    started = time.perf_counter()
    parts = (photos[start::20] for start in range(20))
    list(ordered_map(partial(decode, view), parts, core_count(), processes=True))
    return seconds | {"Decoding alone": f"{time.perf_counter() - started:.1f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    columns = {}
    for name in parser.parse_args().inputs:
        photos, size, classes = INPUTS[name]
        pair = []
        for share in (10, 1):
            with tempfile.TemporaryDirectory() as folder:
                make_photos(Path(folder), {"data": photos // share}, size, max(2, classes // share))
                pair.append(time_commands(Path(folder)))
        columns[name] = {command: f"{pair[0][command]}, {pair[1][command]}" for command in pair[0]}
    rows = [[command, *(column[command] for column in columns.values())] for command in pair[0]]
    print_table(["Seconds: small, large", *columns], rows)
    print("* It did its work, found nothing good enough, and wrote nothing.")


if __name__ == "__main__":
    main()
