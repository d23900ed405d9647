"""From a trained model to a faster one: try the students briefly, distil the best, then time and score every cascade.

Only the student is trained. The original keeps its weights, so that as a second stage it can undo a loss.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quickvit.accelerate.checking import CheckingSet, some_of
from quickvit.accelerate.distillation import Distiller
from quickvit.accelerate.loss_bound import Plan, Planner, Reference, Trial, make_trial
from quickvit.accelerate.stage import at_grid, grid_for
from quickvit.accelerate.students import Student
from quickvit.analysis.speed import photos_per_second, timed_pass
from quickvit.checkpoint import Checkpoint
from quickvit.data.dataset import Datasets
from quickvit.data.loader import Loader, in_batches
from quickvit.inference.engine import Engine
from quickvit.messages import notice
from quickvit.metrics.scores import Scores
from quickvit.model.cost import multiply_adds
from quickvit.runtime import Runtime
from quickvit.training.calibration import calibrate
from quickvit.training.validation import Observer

ORIGINAL = "the original"
MIN_SPEEDUP = 1.1
TIMING_NOISE = 1.03  # among plans this close to the fastest, the best worst case wins

# The budget for training. A cheap original has a cheap student, which needs more epochs.
MULTIPLY_ADDS_A_PHOTO, MIN_PASSES, MAX_PASSES = 12e9, 1.5, 6  # passes of the original over the training photos
MAX_TRAINING_PHOTOS, MAX_EPOCHS = 3000, 30
GPU_SCALE = 4  # times the budget, and the photos
TRYOUT_SHARE = 0.3  # of the budget, which the students divide among them

# Costs, as shares of the original's multiply-adds.
TRYOUT_COST = 1 / 8
MIN_COST, MAX_COST, COST_STEPS = 1 / 12, 1 / 4, (2, 1, 1 / 2)  # the best student is distilled at three sizes
COST_PER_UNSURE_PHOTO = 0.4  # the more photos it would have to pass on, the more a larger image pays
SLACK = 2.0  # more training will cut a student's loss, so the tryout allows this many times the user's
ORIGINAL_GRIDS = (1, 3 / 4, 1 / 2)  # shares of its own, at which the original is tried untrained


@dataclass(frozen=True)
class Search:
    models: dict[str, Checkpoint]  # calibrated, by the names of their trials
    trials: dict[str, Trial]
    planner: Planner
    original_scores: Scores

    @cached_property
    def plans(self) -> list[Plan]:
        """The best that starts with each stage, fastest first."""
        trials = list(self.trials.values())
        plans = (self.planner.best_plan(trial, trials) for trial in trials if trial.name != ORIGINAL)
        return sorted(plans, key=lambda plan: plan.seconds)

    @property
    def original_seconds(self) -> float:
        return self.planner.seconds[ORIGINAL]

    @property
    def is_balanced(self) -> bool:
        return self.planner.reference.is_balanced

    @property
    def measure(self) -> str:
        return "balanced accuracy" if self.is_balanced else self.original_scores.measure

    @property
    def chosen(self) -> Plan | None:
        plans = [plan for plan in self.plans if plan.is_within and plan.seconds * MIN_SPEEDUP <= self.original_seconds]
        as_fast = (plan for plan in plans if plan.seconds <= plans[0].seconds * TIMING_NOISE)
        return min(as_fast, key=lambda plan: plan.worst_seconds, default=None)

    def with_plan(self, first: Checkpoint, plan: Plan) -> Checkpoint:
        second_stage = self.models[plan.second.name] if plan.second else None
        return replace(first, threshold=plan.threshold, second_stage=second_stage)


class Accelerator:
    def __init__(self, original: Checkpoint, data: Datasets, checking: CheckingSet, runtime: Runtime) -> None:
        self.original, self.data, self.checking, self.runtime = original, data, checking, runtime
        self.cost = multiply_adds(original.architecture, 0)
        self.loaders = [Loader(part, runtime) for part in checking.parts]
        self.models = {ORIGINAL: replace(original, training=None, familiarity=None)}
        notice(f"1 of 4: running the original on the training photos, and on {len(checking.families):,} other images.")
        labels, logits = torch.from_numpy(checking.val.labels), self._logits(original)
        self.reference = Reference(logits, labels, checking.families, checking.photos, data.is_imbalanced)

    def search(self, students: list[Student], max_loss: float, flip: bool, seed: int) -> Search:
        original, data, scale = self.original, self.data, 1 if self.runtime.device.type == "cpu" else GPU_SCALE
        train = data.train.subset(some_of(data.train, scale * MAX_TRAINING_PHOTOS, data.is_imbalanced, seed))
        chances = np.sqrt(train.balanced_chances) / np.sqrt(train.balanced_chances).sum()
        loader = Loader(train.photos, self.runtime)
        distiller = Distiller(original, loader, chances if data.is_imbalanced else None, flip, seed)
        budget = scale * float(np.clip(MULTIPLY_ADDS_A_PHOTO, MIN_PASSES * self.cost, MAX_PASSES * self.cost))

        notice(f"2 of 4: trying {len(students)} students briefly.")
        tried = [self._try_student(distiller, each, budget, TRYOUT_SHARE / len(students)) for each in students]
        student, projection, trial = min(tried, key=lambda result: result[2].divergence)

        cost = np.clip(COST_PER_UNSURE_PHOTO * self._share_passed_on(trial, SLACK * max_loss), MIN_COST, MAX_COST)
        grids = sorted({grid_for(student.backbone, step * cost * self.cost) for step in COST_STEPS})
        epochs = (1 - TRYOUT_SHARE) * _epochs(student, grids, budget)
        notice(f"3 of 4: distilling the best one ({student.name}) at {len(grids)} sizes, for {epochs:.1f} epochs.")
        student = distiller.train(student, projection, grids, epochs)

        notice(f"4 of 4: scoring the stages, and timing them on {self.runtime.device}. Leave the machine quiet.")
        trials = [self._add(student.name, distiller.classifier(student, projection, grid)) for grid in grids]
        trials += self._original_at_smaller_sizes(max_loss)
        trials.append(make_trial(ORIGINAL, self.reference.logits, original.task, self.reference))
        speeds = photos_per_second(self.models, str(self.runtime.device))
        planner = Planner(self.reference, {name: 1 / speed for name, speed in speeds.items()}, max_loss)
        probabilities = original.task.probabilities(self.reference.logits[: len(self.checking.val)]).numpy()
        return Search(self.models, {each.name: each for each in trials}, planner, self._scores(original, probabilities))

    def with_familiarity(self, model: Checkpoint) -> Checkpoint:
        observer = Observer.of(model, self.runtime)
        data = replace(self.data, splits=self.data.splits | {"val": self.checking.val})
        return replace(model, familiarity=observer.familiarity(data, self.runtime, observer(self.loaders[0])))

    def time_on_val(self, fast: Checkpoint, engine: Engine) -> tuple[Scores, float]:
        """The finished model as inference will run it, and its photos a second."""
        photos = self.checking.val.photos
        probabilities, speed = timed_pass(engine, photos.read(in_batches(np.arange(len(photos)), engine.batch_size)))
        return self._scores(fast, probabilities), speed

    def _try_student(
        self, distiller: Distiller, student: Student, budget: float, share: float
    ) -> tuple[Student, nn.Linear, Trial]:
        grid = grid_for(student.backbone, TRYOUT_COST * self.cost)
        projection = distiller.fit_projection(student, grid)
        student = distiller.train(student, projection, [grid], share * _epochs(student, [grid], budget))
        model = distiller.classifier(student, projection, grid)
        trial = self._trial(_name(student.name, model), model)[1]
        notice(f"  {trial.name}: its answers diverge from the original's by {trial.divergence:.3f}")
        return student, projection, trial

    def _share_passed_on(self, first: Trial, loss: float) -> float:
        """Of the photos, for the original to answer, at this expected loss. The loss bound would only add noise."""
        if self.original.task.is_multi_label:  # it gets no second stage, so it must do alone
            return float(first.expected_losses.mean() > loss)
        losses_left = first.expected_losses[first.margins.argsort()[::-1]].cumsum() / len(first.margins)
        return float(np.mean(losses_left > loss))

    def _original_at_smaller_sizes(self, max_loss: float) -> list[Trial]:
        """Down to the first that loses too much. Its own size counts if it takes a mirror view."""
        trials, full = [], self.original.architecture.grid_size
        for grid in dict.fromkeys(max(1, round(share * full)) for share in ORIGINAL_GRIDS):
            if multiply_adds((model := at_grid(self.original, grid)).architecture, 0) < self.cost:
                trials.append(self._add(ORIGINAL, model))
                if trials[-1].expected_losses.mean() > max_loss:
                    break
        return trials

    def _add(self, label: str, model: Checkpoint) -> Trial:
        name = _name(label, model)
        self.models[name], trial = self._trial(name, model)
        return trial

    def _trial(self, name: str, model: Checkpoint) -> tuple[Checkpoint, Trial]:
        """Also returns the model with the temperature and cut-offs that suit it."""
        logits, labels = self._logits(model), self.reference.labels
        temperature, task = calibrate(logits[: len(labels)], labels)
        calibrated = replace(model, temperature=model.temperature * temperature, task=task)
        return calibrated, make_trial(name, logits / temperature, task, self.reference)

    def _logits(self, model: Checkpoint) -> Tensor:
        observer = Observer.of(model, self.runtime)
        features = torch.cat([observer.features(loader) for loader in self.loaders])
        return F.linear(features, model.model["head.weight"], model.model["head.bias"]) / model.temperature

    def _scores(self, model: Checkpoint, probabilities: np.ndarray) -> Scores:
        val = self.checking.val
        return model.task.scores(val.classes, val.photos.paths, val.labels, probabilities)


def _name(label: str, model: Checkpoint) -> str:
    return f"{label}, {model.architecture.image_size} px"


def _epochs(student: Student, grids: list[int], budget: float) -> float:
    """`budget` is in multiply-adds a photo. An update costs three passes."""
    cost = np.mean([multiply_adds(at_grid(student.backbone, grid).architecture, 0) for grid in grids])
    return min(MAX_EPOCHS, budget / (3 * float(cost)))
