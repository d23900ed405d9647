"""Chooses, for these photos and this much time, the settings that the user has left open."""

import time
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from quickvit.checkpoint import Checkpoint
from quickvit.data.dataset import Datasets
from quickvit.memory import BatchLimit
from quickvit.messages import UserError, notice
from quickvit.model.architecture import choose_architecture
from quickvit.pretrained.sources import load_pretrained
from quickvit.runtime import Runtime, photos_to_score
from quickvit.settings import Settings, TrainingSettings
from quickvit.training.optimizer import suitable_lr
from quickvit.training.pacing import TOO_FEW_MINUTES, seconds_left
from quickvit.training.start import datasets_for
from quickvit.training.validation import scoring_seconds
from quickvit.transfer import layer_probe, recipe
from quickvit.transfer.recipe import Job, Recipe

DEVICE_BUDGETS = {"cpu": 1, "mps": 4, "cuda": 24}  # times the usual budget, where no minutes are given
LARGER_TO_TRAIN, LARGER_TO_FREEZE = 3.0, 0.5  # a larger backbone is taken once the budget is this many of its usual
TIMED_GRID = 12
OVERHEAD_SECONDS = 4.0  # for building the model, fitting the head, saving and reporting
DINOV2 = "timm/vit_{}_dinov2.lvd142m"
# Frozen, a DINOv2 with registers tells some fine details apart far better. One without them learns faster.
RELATIVES = {
    DINOV2.format("small_patch14"): {
        "with registers": DINOV2.format("small_patch14_reg4"),
        "larger with registers": DINOV2.format("base_patch14_reg4"),
        "larger": DINOV2.format("base_patch14"),
    }
}
MIN_LEAD = 0.03  # in the quick test's accuracy, for a relative of the same size to be taken
LARGER_COSTS = 3.8  # times the multiply-adds
SIZES = ("image_size", "grid_size", "drop_rows_from")
NEED_TRAINING = {  # a flag for one of these asks for epochs
    *(field.name for field in fields(TrainingSettings)),
    *("router", "rebalance"),
} - {"seed", "minutes", "auto_tune", "linear_fit", "balanced_loss", "val_every"}
REHEARSED_PHOTOS, MIN_TRAINED_PHOTOS = 48, 160  # with minutes: three updates, and ten


def plan_fine_tuning(
    settings: Settings, start: Checkpoint | None, runtime: Runtime, started_at: float, must_train: bool = False
) -> tuple[Settings, Checkpoint | None]:
    """The settings with the choices filled in, and the weights to start from, which may be a relative of `start`."""
    training = settings.training
    if not (start and (training.auto_tune or (training.minutes and not training.epochs))):
        return settings, start
    loading_at = time.monotonic()
    plain_view = replace(settings, view=replace(settings.view, drop_rows_from=None))
    data = datasets_for(plain_view, layer_probe.GRID_SIZE * start.architecture.patch_size, start)
    loading_seconds = time.monotonic() - loading_at
    asks_for_epochs = NEED_TRAINING & settings.overrides.chosen.keys() or _named(settings, "epochs")
    must_train = must_train or not training.linear_fit or bool(asks_for_epochs)
    planner = Planner(settings, start, data, runtime, started_at - loading_seconds, must_train)  # it will load again
    chosen, reason = planner.choose()
    return planner.apply(chosen, reason), planner.start


def _named(settings: Settings, name: str) -> Any:
    """The value that the user gave, with a flag or in the preset. Else None."""
    return settings.overrides.chosen.get(name, settings.overrides.preset.get(name))


@dataclass
class Planner:
    settings: Settings
    start: Checkpoint
    data: Datasets
    runtime: Runtime
    started_at: float
    must_train: bool

    def choose(self) -> tuple[Recipe, str]:
        if self.job.epochs == 0:
            return self.head_only(), ""
        middle, top = self.accuracies(self.start)
        is_known = layer_probe.top_blocks_help(middle, top)
        verdict = "already suit these photos" if is_known else "add little on these photos"
        reason = f"The backbone's top blocks {verdict} (from {middle:.0%} to {top:.0%} in a quick test). "

        job, budget = self.job, self.budget()
        small = recipe.retraining(job, budget)
        if job.grid_size and not self.settings.training.minutes:  # more pixels take more time, not fewer epochs
            small = replace(
                small, epochs=max(small.epochs, recipe.retraining(replace(job, grid_size=None), budget).epochs)
            )
        loses_no_pixels = job.native_side <= recipe.TRAINED_GRID * job.backbone.patch_size
        if (not is_known or loses_no_pixels) and self.is_worth_running(small):
            if self.affords_larger(budget, LARGER_TO_TRAIN) and self.switch_to("larger"):
                small = recipe.retraining(self.job, self.budget(budget))
            return small, reason
        if not is_known:
            reason += "They should be trained, but that needs more --minutes."
        if not (self.affords_larger(budget, LARGER_TO_FREEZE) and self.switch_to("larger with registers")):
            self.switch_to("with registers", accuracy_to_beat=top)
        budget = self.budget(budget)
        gentle = recipe.nudging(self.job, budget, self.max_grid)
        is_largest = gentle.grid_size >= min(recipe.FROZEN_GRID, self.job.backbone.grid_size) or self.job.grid_size
        if self.must_train or (is_largest and self.is_worth_running(gentle) and not self.is_usual_run):
            return gentle, reason
        return self.head_only(budget), reason

    def is_worth_running(self, training: Recipe) -> bool:
        least = MIN_TRAINED_PHOTOS / len(self.data.train) if self.settings.training.minutes else 0
        return self.must_train or training.epochs >= max(recipe.MIN_EPOCHS, least)

    def accuracies(self, backbone: Checkpoint) -> tuple[float, float]:
        small = backbone.plain().at_size(layer_probe.GRID_SIZE * backbone.architecture.patch_size)
        found = layer_probe.layer_accuracies(small, self.data, self.runtime)
        return self.runtime.processes.from_main(lambda: found)

    def head_only(self, budget: float | None = None) -> Recipe:
        """No later stage can make up for a wrong guess at the speed, so it is measured again at the size chosen."""
        budget = self.budget(budget)
        guess = recipe.head_only(self.job, budget, self.max_grid)
        budget = self.budget(budget, guess.grid_size)
        chosen = recipe.head_only(self.job, budget, self.max_grid)
        if (minutes := self.settings.training.minutes) and self.job.one_pass(chosen.grid_size) > 1.5 * budget:
            notice(TOO_FEW_MINUTES.format(minutes))
        return chosen

    @property
    def is_usual_run(self) -> bool:
        return not self.settings.training.minutes and self.runtime.device.type == "cpu" and not self.job.grid_size

    @property
    def max_grid(self) -> int:
        return recipe.FROZEN_GRID if self.is_usual_run else recipe.MAX_GRID

    @property
    def job(self) -> Job:
        settings, data = self.settings, self.data
        training, sizes = settings.training, data.train.photos.facts["size"]
        is_sized = any(_named(settings, name) for name in SIZES)
        if training.minutes and not training.auto_tune:  # the time outranks a preset's size
            is_sized = any(map(settings.overrides.chosen.get, SIZES))
        return Job(
            self.start.architecture,
            len(data.train),
            len(data.val),
            len(data.splits.get("test", ())) if training.minutes else 0,
            float(np.sqrt(np.median(sizes.prod(axis=1, dtype=np.int64)))),
            training.val_every,
            choose_architecture(settings.model, self.start.architecture).grid_size if is_sized else None,
            _named(settings, "epochs") if training.auto_tune else training.epochs,
            _named(settings, "frozen_fraction"),
            REHEARSED_PHOTOS if training.minutes else 0,
        )

    def budget(self, earlier: float | None = None, grid_size: int = TIMED_GRID) -> float:
        """In multiply-adds. With no minutes it is the same on every run, and for any relative of the backbone."""
        minutes, processes = self.settings.training.minutes, self.runtime.processes
        if not minutes:
            return earlier or self.job.usual_budget * DEVICE_BUDGETS[self.runtime.device.type]
        model = self.start.plain().at_size(grid_size * self.start.architecture.patch_size).build_model()
        limit = BatchLimit(photos_to_score(self.runtime.device, grid_size**2))
        speed = self.job.one_photo(grid_size) / scoring_seconds(model.to(self.runtime.device), self.runtime, limit)
        return speed * max(0.1, seconds_left(minutes, self.started_at, processes) - OVERHEAD_SECONDS)

    def affords_larger(self, budget: float, share: float) -> bool:
        job = self.job
        is_open = not (self.is_usual_run or job.grid_size)
        return is_open and job.times_the_usual(budget) >= share * LARGER_COSTS * (1 + job.test / (job.train + job.val))

    def switch_to(self, kind: str, accuracy_to_beat: float = 0.0) -> bool:
        """Only from a preset's backbone. A relative that cannot be fetched is no reason to stop."""
        current = self.settings.model.pretrained
        name = RELATIVES.get(str(current), {}).get(kind)
        if not name or "pretrained" in self.settings.overrides.chosen:
            return False
        try:
            relative = load_pretrained(name)
        except UserError as error:
            relative = None
            notice(f"Going on with {current}, because {error}")
        if not (all(self.runtime.processes.gather(bool(relative))) and relative):
            return False
        if accuracy_to_beat and self.accuracies(relative)[1] < accuracy_to_beat + MIN_LEAD:
            return False
        self.settings, self.start = self.settings.settled({"pretrained": name}), relative
        return True

    def apply(self, chosen: Recipe, reason: str) -> Settings:
        """The choices count as the user's own from here on, so --resume keeps them."""
        job, values = self.job, dict[str, Any]()
        epochs = job.epochs if job.epochs is not None else chosen.epochs and max(recipe.MIN_EPOCHS, chosen.epochs)
        if not self.settings.training.minutes and job.epochs is None:
            epochs = min(round(epochs, 1), recipe.MAX_EPOCHS)
        if self.settings.training.auto_tune:  # even with no epochs, since --resume --epochs may add some
            values = {
                "frozen_fraction": chosen.frozen_fraction,
                "lr": float(f"{chosen.relative_lr * suitable_lr(self.start.build_model()):.2g}"),
                "label_smoothing": chosen.label_smoothing,
                "batch_size": recipe.batch_size_for(epochs * job.train / self.runtime.processes.size),
            }
        named = {
            name for name in values if name in self.settings.overrides.chosen or _named(self.settings, name) is not None
        }
        values = {name: value for name, value in values.items() if name not in named}
        values |= {"epochs": epochs} | ({} if job.grid_size else {"grid_size": chosen.grid_size})
        settings = self.settings.settled(self.runtime.processes.from_main(lambda: values))
        depth, size = job.backbone.depth, chosen.grid_size * job.backbone.patch_size
        blocks = depth - settings.training.frozen_blocks(depth)
        work = f"train its top {blocks} blocks for about {epochs:.1f} epochs" if epochs else "fit only the head"
        notice(f"Plan: {settings.model.pretrained} at {size} px; {work}. {reason}".strip())
        return settings
