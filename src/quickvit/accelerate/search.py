"""From a trained model to a faster one: shortlist cheap stages, distil them, then time and score every cascade.

Only first stages are distilled. Second stages keep their weights as they are, so that they can undo a loss.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quickvit.accelerate.distillation import distil_stages
from quickvit.accelerate.loss_bound import Plan, Trial, best_plan, make_trial
from quickvit.accelerate.shortlist import CENTRES, shortlist
from quickvit.accelerate.stage import Stage
from quickvit.analysis.speed import photos_per_second, timed_pass
from quickvit.checkpoint import Checkpoint
from quickvit.data.dataset import Datasets, PhotoFolder
from quickvit.data.loader import Loader, in_batches
from quickvit.data.normalise import Normalise
from quickvit.inference.cascade import open_engine
from quickvit.memory import BatchLimit
from quickvit.messages import UserError, notice
from quickvit.metrics.scores import Scores
from quickvit.model.architecture import USUAL_PRUNE_KEEP
from quickvit.model.cost import multiply_adds
from quickvit.runtime import Runtime, photos_to_score
from quickvit.training.validation import Observer, run_over
from quickvit.transfer.head import fit_head

MAX_VAL_PHOTOS = 2000
DISTILLATION_PASSES = 2.0  # its budget, in passes of the original over the training photos; finetune costs 3.5
MAX_EPOCHS = 10
ORIGINAL = "the original"
MIN_SPEEDUP = 1.1
TIMING_NOISE = 1.03  # among plans this close to the fastest, the best worst case wins


@dataclass(frozen=True)
class Search:
    models: dict[str, Checkpoint]  # by the names of their trials
    plans: list[Plan]  # the best that starts with each stage, fastest first
    original_seconds: float
    original_scores: Scores
    is_balanced: bool

    @property
    def measure(self) -> str:
        return "balanced accuracy" if self.is_balanced else self.original_scores.measure

    @property
    def chosen(self) -> Plan | None:
        plans = [plan for plan in self.plans if plan.is_within and plan.seconds * MIN_SPEEDUP <= self.original_seconds]
        as_fast = (plan for plan in plans if plan.seconds <= plans[0].seconds * TIMING_NOISE)
        return min(as_fast, key=lambda plan: plan.worst_seconds, default=None)

    def build(self, plan: Plan) -> Checkpoint:
        def calibrated(trial: Trial) -> Checkpoint:
            model = self.models[trial.name]
            temperature = model.temperature * trial.temperature
            return replace(model, temperature=temperature, task=trial.task, training=None, familiarity=None)

        second_stage = calibrated(plan.second) if plan.second else None
        return replace(calibrated(plan.first), threshold=plan.threshold, second_stage=second_stage)


def make_student(original: Checkpoint, backbone: Checkpoint | None) -> Checkpoint:
    """The weights to distil, seeing all their patches. Another backbone gets the original's grid, and a blank head."""
    student = original.plain()
    if backbone is None:
        return student
    other = backbone.plain().at_size(original.architecture.grid_size * backbone.architecture.patch_size)
    if multiply_adds(other.architecture, 0) >= multiply_adds(student.architecture, 0):
        raise UserError("that student is no smaller than this model's own backbone. Name a smaller one, or none.")
    classes, dim = len(original.classes), other.architecture.embed_dim
    head = {"head.weight": torch.zeros(classes, dim), "head.bias": torch.zeros(classes)}
    preprocessing = replace(
        original.preprocessing.shrunk_from(original.preprocessing.view.image_size),
        image_size=other.architecture.image_size,
        mean=other.preprocessing.mean,
        std=other.preprocessing.std,
    )
    return Checkpoint(other.architecture, original.classes, preprocessing, other.model | head, task=original.task)


class Accelerator:
    def __init__(
        self,
        original: Checkpoint,
        train: PhotoFolder,
        val: PhotoFolder,
        runtime: Runtime,
        flip: bool,
        seed: int,
        is_balanced: bool,
    ) -> None:
        self.original, self.runtime, self.flip, self.seed = original, runtime, flip, seed
        self.is_balanced = is_balanced
        # Rare classes need every photo, so for balanced accuracy the common ones are the first to be cut.
        chances = val.balanced_chances if is_balanced else None
        some = np.random.default_rng(seed).choice(len(val), min(len(val), MAX_VAL_PHOTOS), replace=False, p=chances)
        self.val_folder = val = val.subset(np.sort(some))
        self.classes, self.labels = val.classes, torch.from_numpy(val.labels)
        self.train, self.val = Loader(train.photos, runtime), Loader(val.photos, runtime)

    def search(self, student: Checkpoint, is_new_backbone: bool, max_loss: float) -> Search:
        notice(
            f"1 of 4: running the original on {len(self.train.photos):,} training and {len(self.labels):,} val photos."
        )
        features, logits = self._answers(self.original, self.train)
        _, self.original_logits = self._answers(self.original, self.val)
        if is_new_backbone:
            student, features = self._fit_head(student, logits)

        notice("2 of 4: finding how small an image could do.")
        label = "student, " if is_new_backbone else ""

        def try_stage(stage: Stage) -> Trial:
            return self._trial(f"{label}{stage}", stage.of(student))

        def cost(stage: Stage) -> float:
            return multiply_adds(stage.of(student).architecture, 0) / multiply_adds(self.original.architecture, 0)

        centres = CENTRES if self.original.preprocessing.crop_fraction else (1.0,)  # whole photos stay whole
        firsts, second_stages = shortlist(student.architecture, try_stage, cost, centres, max_loss, is_new_backbone)
        models = {trial.name: stage.of(student) for stage, trial in second_stages.items()} | {ORIGINAL: self.original}
        trials = [
            *second_stages.values(),
            make_trial(ORIGINAL, self.original_logits, self.original_logits, self.labels, self.is_balanced),
        ]

        mean_cost = float(np.mean([cost(stage) for stage in firsts]))
        epochs = min(MAX_EPOCHS, DISTILLATION_PASSES / (3 * mean_cost))  # an update costs three passes
        notice(f"3 of 4: distilling {len(firsts)} cheap stages, for {epochs:.1f} epochs.")
        distilled = distil_stages(student, firsts, (features, logits), self.train, epochs, self.flip, self.seed)

        notice(f"4 of 4: scoring the stages, and timing them on {self.runtime.device}. Leave the machine quiet.")
        pruned = Stage(self.original.architecture.image_size, prune_keep=USUAL_PRUNE_KEEP)
        others = {f"distilled, {stage}": stage.of(distilled) for stage in firsts}
        others[str(pruned)] = pruned.of(self.original)
        trials += [self._trial(name, model) for name, model in others.items()]
        models |= others
        speeds = photos_per_second(models, str(self.runtime.device))
        times = {name: 1 / speed for name, speed in speeds.items()}
        plans = [best_plan(trial, trials, times, max_loss) for trial in trials if trial.name != ORIGINAL]
        plans.sort(key=lambda plan: plan.seconds)
        return Search(
            models,
            plans,
            1 / speeds[ORIGINAL],
            self._scores(self.original, self.original.task.probabilities(self.original_logits).numpy()),
            self.is_balanced,
        )

    def with_familiarity(self, fast: Checkpoint, data: Datasets) -> Checkpoint:
        observer = self._observer(fast.stages[0])
        data = replace(data, splits=data.splits | {"val": self.val_folder})
        return replace(fast, familiarity=observer.familiarity(data, self.runtime, observer(self.val)))

    def try_out(self, fast: Checkpoint) -> tuple[Scores, float]:
        """The finished model on val, as inference will run it, and its photos a second."""
        engine, photos = open_engine(fast, str(self.runtime.device)), self.val.photos
        probabilities, speed = timed_pass(engine, photos.read(in_batches(np.arange(len(photos)), engine.batch_size)))
        return self._scores(fast, probabilities), speed

    def _scores(self, model: Checkpoint, probabilities: np.ndarray) -> Scores:
        return model.task.scores(self.classes, self.val.photos.paths, self.labels.numpy(), probabilities)

    def _fit_head(self, student: Checkpoint, original_logits: Tensor) -> tuple[Checkpoint, Tensor]:
        """A new backbone first learns the original's answers from its full view. Also returns its features there."""
        features, val_features = (self._answers(student, loader)[0] for loader in (self.train, self.val))
        head = nn.Linear(features.shape[1], len(student.classes), device=self.runtime.device)
        answers = student.task.probabilities(original_logits)
        fit_head(head, (features, answers), (val_features, self.labels), balance_classes=False)
        weights = {f"head.{name}": value.cpu() for name, value in head.state_dict().items()}
        return replace(student, model=student.model | weights), features

    def _trial(self, name: str, model: Checkpoint) -> Trial:
        return make_trial(name, self._answers(model, self.val)[1], self.original_logits, self.labels, self.is_balanced)

    def _answers(self, checkpoint: Checkpoint, loader: Loader) -> tuple[Tensor, Tensor]:
        """Features and calibrated logits."""
        observer, weights = self._observer(checkpoint), checkpoint.model
        features = run_over(observer.model.features, observer.normalise, loader, observer.limit)
        return features, F.linear(features, weights["head.weight"], weights["head.bias"]) / checkpoint.temperature

    def _observer(self, checkpoint: Checkpoint) -> Observer:
        device = self.runtime.device
        model, normalise = checkpoint.build_model().to(device), Normalise(checkpoint.preprocessing).to(device)
        return Observer(model, normalise, BatchLimit(photos_to_score(device, model.architecture.kept_patches)))
