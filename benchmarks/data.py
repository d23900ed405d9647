"""Times the way from a folder to the first step: first and second start, ten times the photos, and huge images."""

import argparse
import json
import multiprocessing
import os
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from harness import REPO, make_photos, print_table, run_python
from PIL import Image

from quickvit.data.dataset import load_datasets
from quickvit.data.preprocess import View
from quickvit.settings import load_settings

# Runs train.py as far as its first update. Prints the seconds since the imports, and the peak of unmapped memory.
UNTIL_FIRST_STEP = """import json, os, runpy, sys, threading, time, psutil
main = runpy.run_path(sys.argv[1])["main"]
from quickvit.training.execution import Execution
peak, me = [0], psutil.Process()
def watch():
    while True:
        memory = me.memory_info()
        peak[0] = max(peak[0], memory.rss - memory.shared)
        time.sleep(0.02)
def first_step(*_):
    print(json.dumps({"seconds": time.perf_counter() - started, "bytes": peak[0]}), flush=True)
    os._exit(0)
Execution.__call__ = first_step
threading.Thread(target=watch, daemon=True).start()
started = time.perf_counter()
main(sys.argv[2:])"""
READ_ONE = """import json, resource, sys, time
sys.path.insert(0, sys.argv[1])
from quickvit import UserError
from quickvit.data.preprocess import View
started = time.perf_counter()
try:
    outcome = View(224, None).pixels(sys.argv[2]) is not None and "read"
except UserError:
    outcome = "refused"
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(json.dumps([outcome, f"{time.perf_counter() - started:.2f}", f"{int(peak) / 1e6:.2f}"]))"""


def bare_decode(side: int, path: Path) -> None:
    with Image.open(path) as image:
        image.draft("RGB", (side, side))
        image.convert("RGB").resize((side, side), Image.Resampling.BICUBIC)


def first_scan(data: Path, cache: Path) -> None:
    view, ours, pillow = View(224, None), [], []
    settings = load_settings(REPO / "config.py", flags={"data_dir": data, "cache_dir": cache}).data
    for _ in range(3):
        started = time.perf_counter()
        with multiprocessing.Pool() as pool:
            count = len(pool.map(partial(bare_decode, view.resized_side), list(data.glob("*/*/*")), 32))
        pillow.append(time.perf_counter() - started)
        started = time.perf_counter()
        load_datasets(settings, view, seed=0)
        ours.append(time.perf_counter() - started)
        shutil.rmtree(cache)
    row = [f"{count:,}", f"{median(pillow):.1f}", f"{median(ours):.1f}", f"{median(ours) / median(pillow):.2f}x"]
    print_table(["Photos", "Pillow's decode and resize, s", "First scan, s", "Ratio"], [row])


def scaling(scratch: Path, small: int) -> None:
    rows = []
    for count in (small, 10 * small):
        data = make_photos(scratch / str(count), {"train": count * 9 // 10, "val": count // 10}, (48, 48))
        os.sync()  # or the run would share the disk with the writing of its own photos
        flags = ["--data-dir", data, "--cache-dir", scratch / "cache", "--output-dir", scratch / "out"]
        flags += ["--image-size", 32]
        first, second = (json.loads(run_python("-c", UNTIL_FIRST_STEP, REPO / "train.py", *flags).output) for _ in "12")
        peak = max(first["bytes"], second["bytes"])
        rows.append([f"{count:,}", f"{first['seconds']:.1f}", f"{second['seconds']:.2f}", f"{peak / 1e6:.0f}"])
    print_table(["Small photos", "First start, s", "Second start, s", "Peak memory beside the cache, MB"], rows)


def huge_images(scratch: Path) -> None:
    rows = []
    for name, size in (("200-megapixel JPEG", (16320, 12240)), ("324-megapixel JPEG", (18000, 18000))):
        Image.radial_gradient("L").resize(size, Image.Resampling.NEAREST).convert("RGB").save(scratch / "huge.jpg")
        rows.append([name, *json.loads(run_python("-c", READ_ONE, REPO / "src", scratch / "huge.jpg").output)])
    print_table(["", "Outcome", "Seconds", "Peak memory, GB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="for the first scan; default: made-up 500x375 JPEGs")
    parser.add_argument("--small-photos", type=int, default=25_000, help="also run with ten times as many")
    parser.add_argument("--only", choices=["scan", "scaling", "huge"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if args.only in (None, "scan"):
            data = args.data_dir or make_photos(scratch / "photos", {"train": 4500, "val": 500}, (500, 375))
            first_scan(data, scratch / "cache")
        if args.only in (None, "scaling"):
            scaling(scratch, args.small_photos)
        if args.only in (None, "huge"):
            huge_images(scratch)


if __name__ == "__main__":
    main()
