"""Times inference beside timm: cold start, latency for one photo, and throughput over a folder, all from JPEG files."""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from harness import HERE, REPO, link_subset, make_photos, print_table, run_python
from peer_infer import Peer, Photos

from quickvit import Classifier
from quickvit.checkpoint import Checkpoint
from quickvit.data.preprocess import Preprocessing
from quickvit.model.architecture import SIZES, Architecture
from quickvit.model.vit import VisionTransformer

ON_GPU = torch.cuda.is_available()
LATENCY_CALLS = 100 if ON_GPU else 10


def take_turns(contenders: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The median seconds of each."""
    seconds = defaultdict(list)
    for _ in range(rounds):
        for name, work in contenders.items():
            time.sleep(0.2)  # the last contender's threads spin for a while
            started = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - started)
    return {name: median(values) for name, values in seconds.items()}


def untrained(size: str, path: Path) -> Path:
    """Timing needs no real weights."""
    shape: dict[str, Any] = SIZES[size]
    model = VisionTransformer(Architecture(224, **shape), 2)
    preprocessing = Preprocessing(224, 0.875, None, (0.5,) * 3, (0.5,) * 3)
    Checkpoint(model.architecture, ["a", "b"], preprocessing, dict(model.state_dict())).save(path)
    return path


def one_at_a_time(predict: Callable[[Path], object], photos: list[Path]) -> None:
    for photo in photos:
        predict(photo)


def speed(weights: Path, models: dict[str, Path], folder: Path, rounds: int) -> None:
    photos = sorted(folder.glob("*/*"))

    def scripts(path: Path) -> dict[str, Callable[[], object]]:
        ours = {name: partial(run_python, REPO / "infer.py", path, "--weights", file) for name, file in models.items()}
        return {"timm": partial(run_python, HERE / "peer_infer.py", weights, path), **ours}

    cold = take_turns(scripts(photos[0]) | {"import torch": partial(run_python, "-c", "import torch")}, 2 * rounds)
    script = take_turns(scripts(folder), 1)

    peers = {"timm": Peer(weights), "timm, compiled": Peer(weights, compiled=True)}
    ours = {name: Classifier.load(file) for name, file in models.items()}
    singly = {name: peer.predict_one for name, peer in peers.items()} | {name: c.predict for name, c in ours.items()}
    few = photos[:16]
    for predict in singly.values():
        one_at_a_time(predict, few[:6])
    latency = take_turns({name: partial(one_at_a_time, predict, few) for name, predict in singly.items()}, 2 * rounds)

    sizes = (64, 128) if ON_GPU else (2, 4, 8, 16)
    tries = take_turns(
        {str(size): partial(peers["timm"].predict_many, photos[: 3 * sizes[-1]], size) for size in sizes}, 1
    )
    best_size = int(min(tries, key=tries.__getitem__))
    peers["timm, compiled"].predict_many(photos[: 2 * best_size], best_size)
    many: dict[str, Callable[[], object]] = {
        name: partial(p.predict_many, photos, best_size) for name, p in peers.items()
    }
    api = take_turns(many | {name: partial(c.predict, photos) for name, c in ours.items()}, rounds)

    def cell(seconds: dict[str, float], name: str, show: Callable[[float], str]) -> str:
        return f"{show(seconds[name])} ({seconds['timm'] / seconds[name]:.2f}x)" if name in seconds else ""

    rows = [
        [
            name,
            cell(cold, name, lambda seconds: f"{seconds:.2f}"),
            cell(latency, name, lambda seconds: f"{1000 * seconds / len(few):.1f}"),
            cell(api, name, lambda seconds: f"{len(photos) / seconds:.1f}"),
            cell(script, name, lambda seconds: f"{len(photos) / seconds:.1f}"),
        ]
        for name in (*peers, *models, "import torch")
    ]
    print_table(["", "Cold start, s", "One photo, ms", "Folder by API, photos/s", "Folder by script, photos/s"], rows)
    print(f"\nIn brackets: the speed against eager timm. {len(photos)} photos; timm's best batch was {best_size}.")


def latency(weights: Path, photo: Path, rounds: int) -> None:
    """One photo at a time. The model's time includes the copies to and from the device."""
    ours = Classifier.load(weights)
    peers = {"timm": Peer(weights), "timm, compiled": Peer(weights, compiled=True)}
    pixels, image = ours.view.pixels(photo)[None].copy(), Photos([photo], peers["timm"])[0][None]
    models: dict[str, Callable[[], object]] = {name: partial(peer.score, image) for name, peer in peers.items()}
    files: dict[str, Callable[[], object]] = {name: partial(peer.predict_one, photo) for name, peer in peers.items()}
    models["quickvit"], files["quickvit"] = partial(ours.engine, pixels), partial(ours.predict, photo)

    def milliseconds(contenders: dict[str, Callable[[], object]]) -> dict[str, float]:
        def repeat(work: Callable[[], object]) -> None:
            for _ in range(LATENCY_CALLS):
                work()

        seconds = take_turns({name: partial(repeat, work) for name, work in contenders.items()}, 2 * rounds + 1)
        return {name: 1000 * value / LATENCY_CALLS for name, value in seconds.items()}

    alone, whole = milliseconds(models), milliseconds(files)  # the median leaves out the round that compiles
    rows = [[name, f"{alone[name]:.2f}", f"{whole[name]:.2f}"] for name in models]
    print_table(["", "The model, ms", "From a JPEG file, ms"], rows)
    if ON_GPU:
        print(f"\nThe target, under 1 ms for the model, is {'met' if alone['quickvit'] < 1 else 'missed'}.")


def memory(models: dict[str, Path], scratch: Path) -> None:
    counts = (1000, 50_000)
    folders = [make_photos(scratch / str(count), {"all": count}, (48, 48)) for count in counts]
    rows = []
    for name, file in models.items():
        options = ["--weights", file, "--json", "--csv", scratch / "out.csv"]
        runs = [run_python(REPO / "infer.py", folder, *options, watch_memory=True) for folder in folders]
        rows.append([name, *(f"{run.peak_bytes / 1e6:.0f}" for run in runs)])
    print_table(["", *(f"Peak MB, {count:,} photos" for count in counts)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, help="default: an untrained model of the size in --model")
    parser.add_argument("--model", choices=SIZES, default="tiny")
    parser.add_argument("--data-dir", type=Path, help="holds class folders; default: made-up 500x375 JPEGs")
    parser.add_argument("--photos", type=int, default=2048 if ON_GPU else 192)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--memory", action="store_true", help="instead, the peak memory on 1,000 and 50,000 photos")
    parser.add_argument("--latency", action="store_true", help="instead, only the time for one photo")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        weights, folder = args.weights or untrained(args.model, scratch / "best.pth"), scratch / "photos"
        args.photos = 1 if args.latency else args.photos
        if args.data_dir:
            link_subset(args.data_dir, folder, args.photos)
        else:
            make_photos(scratch, {"photos": args.photos}, (500, 375))
        if args.latency:
            latency(weights, next(folder.glob("*/*")), args.rounds)
            return
        models = {".pth": weights, "ONNX": scratch / "model.onnx", "int8": scratch / "int8.onnx"}
        for kind, flags in {"ONNX": [], "int8": ["--int8"]}.items():
            run_python(
                REPO / "tools.py", "export", "--weights", weights, "--out", models[kind], "--data-dir", folder, *flags
            )
        if args.memory:
            memory(models, scratch)
        else:
            speed(weights, models, folder, args.rounds)


if __name__ == "__main__":
    main()
