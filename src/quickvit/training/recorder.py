"""Keeps what a run has achieved: best.pth, last.pth and a line for each epoch."""

import os
import time
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from quickvit.checkpoint import Checkpoint, load_weights
from quickvit.messages import UserError, first_line, notice
from quickvit.metrics.scores import Scores
from quickvit.model.familiarity import Observation
from quickvit.training.calibration import calibrate
from quickvit.training.familiarity import companions
from quickvit.training.objective import Objective
from quickvit.training.run import Run
from quickvit.training.schedule import Schedule
from quickvit.training.state import Progress, TrainingState
from quickvit.training.validation import Validator

CHANCE_ERRORS = 2  # standard errors


class Recorder:
    def __init__(
        self,
        run: Run,
        progress: Progress,
        schedule: Schedule,
        validator: Validator,
        objective: Objective,
        optimizer: torch.optim.Optimizer,
        scaler: torch.amp.GradScaler,
    ) -> None:
        self.run, self.progress, self.schedule, self.validator = run, progress, schedule, validator
        self.objective, self.optimizer, self.scaler = objective, optimizer, scaler
        self.data = validator.data
        self.best_val: Observation | None = None
        self.next_save = self.saving_seconds = 0.0

    def begin(self) -> None:
        """Saves the starting point, so that even a run that is killed at once can be resumed."""
        run, progress = self.run, self.progress
        if self.schedule.total_updates:
            place = self.validator.loaders["train"].place
            notice(f"Training on {run.runtime}, {self.schedule.update_size} photos an update, {place}.")
        else:
            notice(f"Running on {run.runtime}.")
        if run.settings.run.tensorboard:
            run.outputs.open_tensorboard(progress.epoch if progress.history else 0)
        if progress.best:
            self._check_best()
        self.save_last()
        run.outputs.wait()  # a disk that cannot take it should stop the run now

    def _check_best(self) -> None:
        """A resumed run must be able to trust the best.pth that its epochs compete with."""
        outputs, progress, validator = self.run.outputs, self.progress, self.validator
        try:
            best = outputs.load("best.pth")
        except UserError as error:
            problem = "best.pth is gone."
            if outputs.has("best.pth"):
                outputs.set_aside("best.pth", "unreadable")
                problem = f"best.pth cannot be used, and is now best.pth.unreadable ({first_line(error)})."
            notice(f"{problem} The resumed weights take its place until an epoch beats them.")
            progress.best = []
            self.keep_if_best(progress.epoch - 1, validator.observe_val())
            return
        if self.run.resumed and self.run.state and self.run.state.data != self.data.signature:
            load_weights(validator.model, best.model)  # its score was on other val photos
            progress.best = self._score(validator.logits("val"))[0]
            load_weights(validator.model, self.run.resumed.model)

    def end_epoch(self, epoch: int, train_loss: float, lr: float, speed: float, seen: Observation | None) -> None:
        """An epoch that was not validated is not saved, and gets no line in metrics.jsonl."""
        progress, line = self.progress, f"epoch {epoch}/{self.schedule.last_epoch}  train loss {train_loss:.3f}"
        if seen:
            val, val_loss = self.keep_if_best(epoch, seen)
            figures = {f"val_{name}": value for name, value in val.figures().items()}
            progress.history.append(
                {"epoch": epoch, "train_loss": train_loss, "val_loss": val_loss, **figures}
                | {"val_images": len(val.labels), "lr": lr, "images_per_second": speed}
            )
            balanced = f" (balanced {val.headline(is_balanced=True)[0]:.1%})" if self.data.is_imbalanced else ""
            score = f"val {val.measure} {val.score:.1%}{balanced}"
            line = f"{line}  val loss {val_loss:.3f}  {score}" if epoch else score
        progress.epoch, progress.seen, progress.loss_sum, progress.seconds = epoch + 1, 0, 0.0, 0.0
        if seen:
            self.save_last()
        if epoch:
            notice(f"{line}  {speed:,.0f} photos/s{'  best' if progress.best_epoch == epoch else ''}")
        else:
            notice(f"Fitted a new head on the frozen backbone: {line}.")

    def keep_if_best(self, epoch: int, seen: Observation, train: Observation | None = None) -> tuple[Scores, float]:
        """From what the model makes of val, and of train if that is at hand. Returns the val scores and loss."""
        runtime, (score, val) = self.run.runtime, self._score(seen.outputs)
        if runtime.processes.from_main(lambda: score > self.progress.best or self._is_as_good(epoch, val)):
            self.progress.best, self.progress.best_epoch, self.best_val = score, epoch, seen
            temperature, task = calibrate(seen.outputs, torch.from_numpy(val.labels))
            best = replace(self._checkpoint(), temperature=temperature, task=task)
            if train or not len(companions(self.data.train, self.data.val)):  # else it takes a pass, so it can wait
                best = replace(best, familiarity=self.validator.observer.familiarity(self.data, runtime, seen, train))
            self.run.outputs.save("best.pth", best)
        return val, -score[1]

    def _is_as_good(self, epoch: int, val: Scores) -> bool:
        """In a short retraining, later weights are nearly always better. A small val must not overrule that by luck."""
        if not (self.schedule.settings.retrains and epoch > self.progress.best_epoch):
            return False
        is_balanced = self.data.is_imbalanced
        name = "val_balanced_accuracy" if is_balanced else f"val_{val.measure.replace(' ', '_')}"
        highest = max([self.progress.best[0], *(row[name] for row in self.progress.history)])
        return val.headline(is_balanced)[0] >= highest - CHANCE_ERRORS * val.standard_error(is_balanced)

    def _score(self, val_logits: Tensor) -> tuple[list[float], Scores]:
        """What the epochs compete on: the score, and minus the loss to break ties."""
        self.stop_unless(is_finite=bool(val_logits.isfinite().all()))
        val = self.validator.scores("val", val_logits, self.data.task)
        loss = self.data.task.loss(val_logits, torch.from_numpy(val.labels)).mean().item()
        return [val.headline(self.data.is_imbalanced)[0], -loss], val

    @property
    def is_save_due(self) -> bool:
        return time.monotonic() >= self.next_save

    def save_last(self) -> None:
        settings, decoder, started = self.run.settings, self.objective.decoder, time.monotonic()
        state = TrainingState(
            progress=self.progress,
            optimizer=self.optimizer.state_dict()["state"],
            decoder=decoder.state_dict() if decoder else None,
            scaler=self.scaler.state_dict(),
            settings=settings.flat(),
            overrides=settings.overrides,
            data=self.data.signature,
            data_dir=os.path.abspath(settings.data.data_dir),
            processes=self.run.runtime.processes.size,
        )
        self.run.outputs.save("last.pth", replace(self._checkpoint(), training=state.as_dict()))
        self.run.outputs.write_history(self.progress.history)
        self.saving_seconds = time.monotonic() - started
        self.next_save = time.monotonic() + 60 * settings.run.save_minutes

    def score_best(self) -> tuple[Checkpoint, dict[str, Scores]]:
        """best.pth and its scores. This is the only time that test is looked at."""
        validator = self.validator
        if not self.progress.best:  # trained weights with no epochs to run, only put to other settings
            self.keep_if_best(0, validator.observe_val())
        best = self.run.outputs.load("best.pth")
        load_weights(validator.model, best.model)
        val = self.best_val or validator.observe_val()
        if not best.familiarity:
            best = replace(best, familiarity=validator.observer.familiarity(self.data, self.run.runtime, val))
            self.run.outputs.save("best.pth", best)
            self.run.outputs.wait()
        candidates = max(1, len(self.progress.history))
        scores = {"val": validator.scores("val", val.outputs / best.temperature, best.task, candidates)}
        if "test" in self.data.splits:
            scores["test"] = validator.scores("test", validator.logits("test") / best.temperature, best.task)
        return best, scores

    def _checkpoint(self) -> Checkpoint:
        model = self.objective.model
        weights = dict(model.state_dict())
        norm = get_total_norm([value for value in weights.values() if value.is_floating_point()])
        self.stop_unless(is_finite=bool(norm.isfinite()))
        data, preprocessing = self.data, self.validator.preprocessing
        return Checkpoint(model.architecture, data.classes, preprocessing, weights, seen=data.seen, task=data.task)

    def stop_unless(self, is_finite: bool) -> None:
        if not is_finite:
            overflow = ", or fp16 overflows (try --precision fp32)" if self.run.runtime.precision == "fp16" else ""
            raise UserError(
                f"the loss is no longer finite in epoch {self.progress.epoch}. Most likely lr "
                f"{self.schedule.peak_lr:g} is too high{overflow}. Lower it, and start again."
            )
