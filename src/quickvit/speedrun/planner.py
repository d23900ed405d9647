"""Chooses a model and a recipe for training from scratch, from the time and the photos.

More time goes partly to a larger model and partly to more epochs. docs/results.md has the measurements.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from quickvit.data.findings import Findings
from quickvit.data.image import UnreadableImage, read_photo
from quickvit.data.scan.layout import ScanOptions
from quickvit.data.scan.sources import scan_training_folder
from quickvit.memory import BatchLimit
from quickvit.messages import notice
from quickvit.model.architecture import Architecture, choose_architecture
from quickvit.model.cost import multiply_adds
from quickvit.model.vit import VisionTransformer
from quickvit.runtime import Runtime, photos_to_score
from quickvit.settings import Settings
from quickvit.training.pacing import seconds_left
from quickvit.training.validation import scoring_seconds


class Size(NamedTuple):
    image_size: int
    embed_dim: int
    depth: int
    least_views: int  # of training photos, for it to beat the size before it


SIZES = (
    Size(64, 128, 6, 0),
    Size(96, 128, 6, 35_000),
    Size(128, 128, 6, 150_000),
    Size(128, 192, 6, 800_000),
    Size(160, 192, 8, 1_000_000),
    Size(192, 192, 11, 1_500_000),
)
HEAD_DIM = 32
ENOUGH_EPOCHS = 100  # on few photos, a larger model is taken as soon as it gets this many
PASSES_A_VIEW = 3  # forward and backward, with the optimiser, less what small images save
VIEWS_FOR_A_LARGE_BATCH = 30_000  # Muon costs the same for any batch: a third of an update of 64 small images
MEASURED_PHOTOS = 16
VALIDATIONS = 4
SIZE_SETTINGS = ("model", "image_size", "grid_size", "stem", "patch_size", "embed_dim", "depth", "num_heads")


def plan_from_scratch(settings: Settings, runtime: Runtime, started_at: float) -> Settings:
    """What the user named stays. The choices count as the user's own from here on, so --resume keeps them."""
    minutes, named = settings.training.minutes, settings.overrides.chosen
    if not (settings.training.auto_size and minutes):
        return settings
    photos, native_side = runtime.processes.from_main(lambda: _survey(settings))
    shape = choose_architecture(settings.model, None)
    model = VisionTransformer(shape, 1).to(runtime.device)
    limit = BatchLimit(photos_to_score(runtime.device, shape.num_patches))
    speed = _cost(shape) / scoring_seconds(model, runtime, limit)
    budget = speed * max(1, seconds_left(minutes, started_at, runtime.processes)) / PASSES_A_VIEW

    values: dict[str, Any] = {}
    if not named.keys() & SIZE_SETTINGS:
        shape = largest_within(budget, shape, photos, native_side)
        values = {name: getattr(shape, name) for name in ("image_size", "embed_dim", "depth", "num_heads")}
    values |= recipe_for(budget / _cost(shape), shape.image_size, photos, runtime.processes.size)
    if "batch_size" in named or settings.training.optimizer != "muon":  # the lr was measured with these two
        del values["lr"]
    values = {name: value for name, value in values.items() if name not in named}
    flags = (f"--{name.replace('_', '-')} {value}" for name, value in values.items())
    notice(f"Plan: {' '.join(flags)}")
    return settings.settled(values)


def largest_within(budget: float, preset: Architecture, photos: int, native_side: float) -> Architecture:
    """`budget` is in multiply-adds of forward passes. Small photos gain nothing from being enlarged further."""
    largest_image = max(SIZES[0].image_size, round(native_side / preset.patch_size) * preset.patch_size)
    chosen = preset
    for size in SIZES:
        image_size, heads = min(size.image_size, largest_image), size.embed_dim // HEAD_DIM
        shape = replace(preset, image_size=image_size, embed_dim=size.embed_dim, depth=size.depth, num_heads=heads)
        if budget / _cost(shape) >= min(size.least_views, ENOUGH_EPOCHS * photos):
            chosen = shape
    return chosen


def recipe_for(views: float, image_size: int, photos: int, processes: int) -> dict[str, Any]:
    """The more often each photo is seen, the more its views must differ."""
    epochs, is_batch_large = views / photos, views > VIEWS_FOR_A_LARGE_BATCH

    def by_epochs(short: float, long: float) -> float:
        return round(float(np.interp(epochs, [10, 30], [short, long])), 4)

    return {
        "min_crop_area": by_epochs(0.5, 0.25),
        "jitter": by_epochs(0.0, 0.2),
        "start_scale": 0.5 if image_size >= 96 else 0.7,
        "batch_size": max(1, (128 if is_batch_large else 64) // processes),
        "lr": by_epochs(5e-3 if is_batch_large else 3e-3, 3e-3),
        "val_every": max(1, round(epochs / VALIDATIONS)),
    }


def _cost(shape: Architecture) -> int:
    return multiply_adds(replace(shape, mirror_view=False), 0)


def _survey(settings: Settings) -> tuple[int, float]:
    """How many training photos there are, and a typical one's side. To decode them all now would be wasted."""
    layout = scan_training_folder(settings.data.data_dir, Findings(), ScanOptions.of(vars(settings.data)))
    samples, areas = layout.splits["train"], []
    for path, _ in samples[:: 1 + len(samples) // MEASURED_PHOTOS]:
        with suppress(UnreadableImage):  # loading the photos will report it
            areas.append(np.prod(read_photo(path, 1).native_size))
    return len(samples), float(np.sqrt(np.median(areas or [0])))
