"""A sweep's table and plot, from its finished runs."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from quickvit.analysis.speed import photos_per_second
from quickvit.analysis.tradeoff import Point, markdown_table, with_interval, write_plot
from quickvit.checkpoint import Checkpoint
from quickvit.files import write_csv, write_text
from quickvit.metrics.intervals import change_interval
from quickvit.model.cost import multiply_adds
from quickvit.sweep.variants import BASELINE


@dataclass(frozen=True)
class Row:
    variant: str
    image_size: int
    first_tokens: int
    last_tokens: int
    gmacs: float
    images_per_second: float
    speedup: float
    split: str
    images: int
    accuracy: float
    accuracy_low: float
    accuracy_high: float
    change: float
    change_low: float
    change_high: float
    router_overlap: float | None
    best_epoch: int

    def cells(self) -> dict[str, str]:
        is_clear = self.change_low > 0 or self.change_high < 0
        change = with_interval(self.change, self.change_low, self.change_high, "+")
        return {
            "Variant": self.variant,
            "Pixels": str(self.image_size),
            "Tokens": " to ".join(map(str, dict.fromkeys((self.first_tokens, self.last_tokens)))),
            "GMACs": f"{self.gmacs:.3g}",
            "Images/s": f"{self.images_per_second:,.1f} ({self.speedup:.2f}x)",
            "Accuracy, %": with_interval(self.accuracy, self.accuracy_low, self.accuracy_high),
            "Change, points": "" if self.variant == BASELINE else change if is_clear else f"{change}, unclear",
            "Best epoch": str(self.best_epoch),
            "Overlap": "" if self.router_overlap is None else f"{self.router_overlap:.1%}",
        }


def measure_rows(folders: dict[str, Path], device: str) -> list[Row]:
    """All are timed now, side by side, however long ago each was trained."""
    checkpoints = {name: Checkpoint.load(folder / "best.pth") for name, folder in folders.items()}
    results = {name: json.loads((folder / "results.json").read_bytes()) for name, folder in folders.items()}
    speeds = photos_per_second(checkpoints, device)
    split = "test" if "test" in results[BASELINE] else "val"
    baseline_mistakes = set(results[BASELINE][split]["mistakes"])
    rows = []
    for name, checkpoint in checkpoints.items():
        shape, result = checkpoint.architecture, results[name]
        mistakes, images = set(result[split]["mistakes"]), result[split]["images"]
        gained, lost = len(baseline_mistakes - mistakes), len(mistakes - baseline_mistakes)
        low, high = result[split]["accuracy_interval"]
        change_low, change_high = (0.0, 0.0) if name == BASELINE else change_interval(gained, lost, images)
        rows.append(
            Row(
                variant=name,
                image_size=shape.image_size,
                first_tokens=shape.token_counts[0],
                last_tokens=shape.token_counts[-1],
                gmacs=multiply_adds(shape, len(checkpoint.classes)) / 1e9,
                images_per_second=speeds[name],
                speedup=speeds[name] / speeds[BASELINE],
                split=split,
                images=images,
                accuracy=result[split]["accuracy"],
                accuracy_low=low,
                accuracy_high=high,
                change=(gained - lost) / images,
                change_low=change_low,
                change_high=change_high,
                router_overlap=result["router_overlap"],
                best_epoch=result["best_epoch"],
            )
        )
    return rows


def native_size_warning(image_sizes: dict[str, int], native_side: int) -> str:
    """`native_side` is how many of a typical photo's own pixels lie across the model's view."""
    full = image_sizes[BASELINE]
    smaller = [size for size in image_sizes.values() if size < full]
    if not smaller or native_side >= full:
        return ""
    verdict = "mean nothing" if native_side <= min(smaller) else "look better than they would on larger photos"
    return (
        f"The photos are natively too small: the view has about {native_side} real pixels a side, and the baseline "
        f"enlarges them to {full}. Shrinking loses less detail than it seems to, so as results on resolution, those "
        f"rows {verdict}."
    )


def write_sweep(folder: Path, rows: list[Row], warning: str, device: str) -> str:
    """Writes sweep.md, sweep.csv and sweep.svg, and returns the first."""
    split, images = rows[0].split, rows[0].images
    notes = [
        f"Accuracy is on {images:,} {split} photos{', which also chose each best epoch' if split == 'val' else ''}. "
        "Brackets hold 95% intervals. A change is worked out photo by photo, and is unclear if its interval holds "
        f"0. It leaves out the luck of the seed. Epoch 0 means that the blocks were not trained. "
        f"Speed is of the model alone on {device}, at its best batch size.",
        *filter(None, [warning]),
    ]
    page = "\n\n".join([markdown_table([row.cells() for row in rows]), *notes]) + "\n"
    write_text(folder / "sweep.md", page)
    with write_csv(folder / "sweep.csv", asdict(rows[0])) as write:
        for row in rows:
            write(asdict(row).values())
    points = {r.variant: [Point(r.images_per_second, r.accuracy, r.accuracy_low, r.accuracy_high)] for r in rows}
    write_plot(folder / "sweep.svg", points, f"{split} accuracy")
    return page
