"""Times training from one JPEG folder: a plain loop, timm and quickvit, taking turns. Tiny, in the same precision."""

import argparse
import json
import shutil
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import torch
from harness import ALLOCATOR, HERE, REPO, as_flags, link_subset, make_photos, print_table, run_python

from quickvit.data.augment import augment
from quickvit.data.dataset import load_datasets
from quickvit.data.loader import Loader
from quickvit.data.parallel import core_count
from quickvit.data.preprocess import View
from quickvit.processes import ProcessGroup
from quickvit.runtime import Runtime, micro_batch_size
from quickvit.settings import load_settings
from quickvit.training.batches import epoch_batches
from quickvit.training.schedule import Schedule

ON_GPU = torch.cuda.is_available()
GPU_PHOTOS = 64 * min(max(20, 16 * core_count()), 128)  # the peers are as fast as the cores that decode for them
# Runs a script, then prints the most GPU memory that it held.
WITH_GPU_PEAK = """import atexit, os, runpy, sys, torch
atexit.register(lambda: print(torch.cuda.max_memory_reserved()))
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")"""


def data_seconds_a_photo(flags: dict[str, object]) -> float:
    """Our whole data path alone: the random parameters, the cache, the copy to the device and the augmentation."""
    settings = load_settings(REPO / "config.py", flags=flags)
    runtime, size = Runtime.start("auto", "auto", ProcessGroup()), settings.model.image_size or 224
    train = load_datasets(settings.data, View(size, settings.view.crop_fraction), seed=0).train
    loader, step = (
        Loader(train.photos, runtime),
        micro_batch_size(runtime.device, settings.training.batch_size, (size // 16) ** 2),
    )
    schedule = Schedule(settings.training, len(train), 1, 1.0, (size,) * 3)
    for epoch in range(2):  # the first warms up
        started = time.perf_counter()
        for batch, _ in epoch_batches(train, loader, settings, schedule, epoch + 1, skip=0):
            for frames, augmentations in zip(batch.frames.split(step), batch.augmentations.split(step), strict=True):
                images = augment(frames, augmentations, size)
        images.sum().item()
    return (time.perf_counter() - started) / len(train)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="holds train/ and val/; default: made-up 500x375 JPEGs")
    parser.add_argument("--photos", type=int, default=GPU_PHOTOS if ON_GPU else 192, help="how many to train on")
    parser.add_argument("--epochs", type=int, default=2 if ON_GPU else 3)
    parser.add_argument("--rounds", type=int, default=1 if ON_GPU else 2)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--dropout", type=float, default=0.0)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        data, cache, out = (Path(scratch, name) for name in ("data", "cache", "out"))
        counts = {"train": args.photos, "val": max(2, args.photos // 10)}
        if args.data_dir:
            for split, count in counts.items():
                link_subset(args.data_dir / split, data / split, count)
        else:
            make_photos(data, counts, (500, 375))
        shared = {name: getattr(args, name) for name in ("epochs", "batch_size", "image_size", "dropout")}
        shared["data_dir"] = data
        flags = as_flags(shared)
        peer = HERE / "peer_train.py"
        ours = [REPO / "train.py", "--cache-dir", cache, "--output-dir", out]
        contenders: dict[str, list[object]] = {
            "quickvit": [*ours, "--compile", "off"],
            **({"quickvit, compiled": [*ours, "--compile", "on"]} if ON_GPU else {}),
            "plain loop": [peer, "plain"],
            "timm": [peer, "timm"],
            "timm, compiled": [peer, "timm-compiled"],
            **({} if ON_GPU else {"timm, compiled, our allocator": [peer, "timm-compiled"]}),
        }

        speeds: dict[str, list[float]] = defaultdict(list)
        runs, unloaded = defaultdict(list), {}
        for _ in range(args.rounds):
            for name, command in contenders.items():
                if name.startswith("quickvit"):
                    shutil.rmtree(cache, ignore_errors=True)
                env = ALLOCATOR if "allocator" in name else None
                run = run_python("-c", WITH_GPU_PEAK, *command, *flags, env=env, watch_memory=not ON_GPU)
                log = (out / "metrics.jsonl").read_text() if name.startswith("quickvit") else run.output
                epochs = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
                if "without_loading" in epochs[-1]:
                    unloaded[name] = f"{epochs.pop()['without_loading']:,.0f}"
                speeds[name] += [epoch["images_per_second"] for epoch in epochs[1:] or epochs]
                runs[name].append(run)
                print(f"{name}: {median(speeds[name]):,.1f} images/s, {run.seconds:.0f} s", flush=True)
        if ON_GPU:
            run_python(*ours, "--preset", "speedrun", "--data-dir", data, "--epochs", 5)
            last_epoch = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
            print(f"speedrun, at its full 64 px: {last_epoch['images_per_second']:,.0f} images/s", flush=True)
        # On a GPU the augmentation is part of the graph, so it cannot be timed apart.
        data_seconds = None if ON_GPU else data_seconds_a_photo(shared | {"cache_dir": cache})

    best_ours = max(median(values) for name, values in speeds.items() if name.startswith("quickvit"))
    rows = [
        [
            name,
            f"{median(values):,.1f} ({min(values):,.1f} to {max(values):,.1f})",
            f"{best_ours / median(values):.2f}x",
            " / ".join(f"{run.seconds:.0f}" for run in runs[name]),
            f"{max(int(run.output.split()[-1]) if ON_GPU else run.peak_bytes for run in runs[name]) / 1e9:.1f}",
            *([unloaded.get(name, "")] if ON_GPU else []),
        ]
        for name, values in speeds.items()
    ]
    last_columns = ["Peak GPU, GB", "Images/s with no loading"] if ON_GPU else ["Peak RAM, GB"]
    print_table(["", "Steady images/s", "quickvit's lead", "Whole run, s", *last_columns], rows)
    if ON_GPU:
        print()
        for peer_name, target in (("timm", 2), ("plain loop", 5)):
            lead = best_ours / max(median(values) for name, values in speeds.items() if name.startswith(peer_name))
            verdict = "met" if lead >= target else "missed"
            print(f"Against {peer_name} at its best: {lead:.2f}x. The target, {target}x, is {verdict}.")
    if data_seconds:
        print(f"\nquickvit's data path alone takes {data_seconds * best_ours:.1%} of its step.")


if __name__ == "__main__":
    main()
