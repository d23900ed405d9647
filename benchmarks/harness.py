"""What the benchmarks share: made-up photos, and timing a command with all its processes."""

import io
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

REPO = Path(__file__).resolve().parents[1]
HERE = REPO / "benchmarks"
sys.path.insert(0, str(REPO / "src"))
# quickvit tells glibc this for itself. timm does not, and gains from it on a CPU.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}


def make_photos(root: Path, counts: dict[str, int], size: tuple[int, int], classes: int = 2) -> Path:
    """Distinct JPEGs in class folders, with enough fine detail to be about as large as real ones."""
    grain = np.random.default_rng(0).integers(0, 40, (size[1], size[0], 3), np.uint8)

    def make(job: tuple[int, str, int]) -> None:
        seed, split, number = job
        cells = np.random.default_rng([seed, number]).integers(0, 216, (6, 8, 3), np.uint8)
        smooth = Image.fromarray(cells).resize(size, Image.Resampling.BILINEAR)
        Image.fromarray(smooth + grain).save(jpeg := io.BytesIO(), "JPEG")
        (root / split / f"class{number % classes}" / f"{number}.jpg").write_bytes(jpeg.getvalue())

    for seed, (split, count) in enumerate(counts.items()):
        for label in range(classes):
            (root / split / f"class{label}").mkdir(parents=True)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(make, ((seed, split, number) for number in range(count))))
    return root


def link_subset(source: Path, target: Path, count: int) -> None:
    """`count` photos, spread evenly over a folder of class folders."""
    photos = sorted(source.resolve().glob("*/*"))
    for index in np.unique(np.linspace(0, len(photos) - 1, count, dtype=int)):
        link = target / photos[index].parent.name / photos[index].name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(photos[index])


@dataclass(frozen=True)
class Measured:
    started_at: float
    seconds: float
    peak_bytes: int  # of the process and its children, with shared pages counted once
    output: str
    errors: str
    status: int


def as_flags(values: dict[str, object]) -> list[object]:
    return [part for name, value in values.items() for part in (f"--{name.replace('_', '-')}", value)]


def run_python(
    *args: object,
    env: dict[str, str] | None = None,
    watch_memory: bool = False,
    may_say: str | None = None,
    python: str = sys.executable,
) -> Measured:
    """A failure ends the benchmark, unless its message holds `may_say`."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        started, peak = time.time(), 0
        process = subprocess.Popen([python, *map(str, args)], stdout=out, stderr=err, env=os.environ | (env or {}))
        while watch_memory and process.poll() is None:
            with suppress(psutil.Error):
                parent = psutil.Process(process.pid)
                family = [member.memory_full_info() for member in (parent, *parent.children(recursive=True))]
                peak = max(peak, sum(getattr(memory, "pss", memory.rss) for memory in family))
            with suppress(subprocess.TimeoutExpired):
                process.wait(min(1.0, 0.02 + (time.time() - started) / 30))  # often at first, so short runs are seen
        status, seconds = process.wait(), time.time() - started
        out.seek(0)
        err.seek(0)
        said = err.read()
        if status and not (may_say and may_say in said):
            sys.exit(f"{' '.join(map(str, args))} failed:\n{said}")
        return Measured(started, seconds, peak, out.read(), said, status)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |", flush=True)
