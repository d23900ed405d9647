"""The training loop: updates, validation, and the checkpoints that let a run continue."""

import math
import os
import shlex
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from threading import Event
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quickvit.analysis.calibration import fit_temperature
from quickvit.analysis.metrics import Scores
from quickvit.checkpoint import Checkpoint, load_weights
from quickvit.data.cache import digest
from quickvit.data.dataset import Datasets
from quickvit.data.loader import Loader
from quickvit.data.preprocess import Preprocessing
from quickvit.messages import Stopped, UserError, notice, progress_bar
from quickvit.model.vit import VisionTransformer
from quickvit.runtime import photos_to_score
from quickvit.training.batches import epoch_batches, update_size
from quickvit.training.interrupt import stop_requests
from quickvit.training.objective import Objective
from quickvit.training.optimizer import add_to_optimizer, set_learning_rate, suitable_lr
from quickvit.training.probe import fit_head
from quickvit.training.router_stage import distil_router
from quickvit.training.run import Run
from quickvit.training.schedule import learning_rate
from quickvit.training.scoring import run_over
from quickvit.training.step import Step, should_compile

UPDATES_BETWEEN_LOOKS = 25  # reading the loss waits for the GPU, so it is done only this often
SLOW_VALIDATION_SECONDS = 30  # at the speed of training, so about a third of that in fact
MAX_FAILURES_IN_A_ROW = 20  # fp16 fails a few times by design, while its scaler finds the range


@dataclass
class Progress:
    suitable_lr: float  # for the weights that the run began with
    epoch: int = 1  # the one under way
    seen: int = 0  # its photos so far
    loss_sum: float = 0.0  # over those photos
    seconds: float = 0.0  # spent on them
    best: list[float] = field(default_factory=list)  # best.pth's val score, and minus its val loss to break ties
    best_epoch: int = 0
    router_overlap: float | None = None  # with its teacher, once it has been taught
    history: list[dict[str, Any]] = field(default_factory=list)


class Trainer:
    def __init__(
        self,
        model: VisionTransformer,
        optimizer: torch.optim.Optimizer,
        data: Datasets,
        preprocessing: Preprocessing,
        run: Run,
    ) -> None:
        self.model, self.optimizer, self.data, self.preprocessing = model, optimizer, data, preprocessing
        self.settings, self.outputs, self.runtime, self.team = run.settings, run.outputs, run.runtime, run.runtime.team
        self.loaders = {name: Loader(data.splits[name].photos, self.runtime) for name in ("train", "val")}
        saved = run.resumed.training if run.resumed else None
        self.progress = Progress(**saved["progress"]) if saved else Progress(suitable_lr(model))
        self.peak_lr = self.settings.training.lr or self.progress.suitable_lr
        self.update_size = update_size(self.settings, self.team.size)
        self.updates_per_epoch = math.ceil(len(data.train) / self.update_size)
        self.total_updates = self.settings.training.epochs * self.updates_per_epoch
        compiled = should_compile(self.settings, self.runtime, self.total_updates - self.updates_done)
        self.objective, self.teacher = Objective(model, preprocessing, self.settings, self.runtime), run.teacher
        training, decoder = self.settings.training, self.objective.decoder
        for part in filter(None, (model.router, decoder)):
            add_to_optimizer(optimizer, part, training.router_lr / self.peak_lr, training.weight_decay)
        self.step = Step(self.objective, optimizer, self.settings, self.runtime, model.shape.num_patches, compiled)
        self.trained_on = torch.from_numpy(data.train.photos.facts["checksum"].astype("int64"))
        self.best_val_logits: Tensor | None = None
        if saved:
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["optimizer"]})
            self.trained_on = torch.cat([self.trained_on, saved["trained_on"]]).unique()
            if decoder:
                decoder.load_state_dict(saved["decoder"])
            if saved["scaler"]:
                self.step.scaler.load_state_dict(saved["scaler"])

    @property
    def updates_done(self) -> int:
        this_epoch = min(self.progress.seen // self.update_size, self.updates_per_epoch - 1)
        return (self.progress.epoch - 1) * self.updates_per_epoch + this_epoch

    @property
    def scoring_batch(self) -> int:
        """Bounded, since scoring may come before any update has shown what fits in memory."""
        return min(self.step.micro_batch, photos_to_score(self.runtime.device, self.model.shape.num_patches))

    @property
    def lr(self) -> float:
        fractions = self.settings.training.warmup_fraction, self.settings.training.hold_fraction
        return learning_rate(self.updates_done, self.total_updates, self.peak_lr, *fractions)

    def fit(self) -> None:
        updates = f", {self.update_size} photos an update, {self.loaders['train'].place}" * bool(self.total_updates)
        notice(f"{'Training' if updates else 'Running'} on {self.runtime}{updates}.")
        if self.settings.training.lr is None:
            notice(f"These weights suit an lr of {self.peak_lr:.1e}.")
        if self.settings.run.tensorboard:
            self.outputs.open_tensorboard(self.progress.epoch if self.progress.history else 0)
        if self.progress.best and not self.outputs.has("best.pth"):
            notice("best.pth is gone, so the resumed weights take its place until an epoch beats them.")
            self.progress.best = []
            self._keep_if_best(self.progress.epoch - 1, self._logits("val"))
        self._save_last()
        if self.teacher:
            self._teach_router(self.teacher)
        if self.settings.training.linear_fit and not self.progress.history:
            self._fit_head_alone()
        if not self.settings.training.epochs and not self.progress.history:
            self._keep_if_best(0, self._logits("val"))  # trained weights, only put to other settings
        with stop_requests() as stop:
            while self.progress.epoch <= self.settings.training.epochs:
                self._train_epoch(stop)
                done = self.progress
                speed = done.seen / done.seconds
                self._end_epoch(done.epoch, done.loss_sum / done.seen, self.lr, speed, self._logits("val"))

    def score_best(self) -> tuple[Checkpoint, dict[str, Scores]]:
        """best.pth and its scores. This is the only time that test is looked at."""
        best = self.outputs.load("best.pth")
        load_weights(self.model, best.model)
        logits = {"val": self._logits("val") if self.best_val_logits is None else self.best_val_logits}
        if "test" in self.data.splits:
            self.loaders = {"test": Loader(self.data.splits["test"].photos, self.runtime, gpu_share=0)}
            logits["test"] = self._logits("test")
        return best, {name: self._scores(name, values / best.temperature) for name, values in logits.items()}

    def _train_epoch(self, stop: Event) -> None:
        progress, train, training = self.progress, self.data.train, self.settings.training
        self.model.train()
        batches = epoch_batches(
            train, self.loaders["train"], self.settings, progress.epoch, progress.seen, self.step.compiled
        )
        unread_loss = torch.zeros((), device=self.runtime.device)
        started = time.perf_counter() - progress.seconds
        with progress_bar(f"epoch {progress.epoch}/{training.epochs}", len(train), progress.seen) as bar:
            for count, (batch, size) in enumerate(batches, start=1):
                self.step.prepare(batch)  # before the images shrink, so that it sees what their full size needs
                self.runtime.seed(digest(training.seed, progress.epoch, progress.seen, self.team.rank))  # for dropout
                set_learning_rate(self.optimizer, self.lr)
                view_size = self.objective.view_size
                self.objective.set_progress(self.updates_done / self.total_updates)
                if self.objective.view_size != view_size:
                    self.step.free_memory()
                unread_loss += self.step(batch).nan_to_num(0, 0, 0) * size
                progress.seen += size
                bar.update(size)

                stopping, saving = self.team.any(stop.is_set(), time.monotonic() >= self.next_save)
                if stopping or saving or progress.seen >= len(train) or count % UPDATES_BETWEEN_LOOKS == 1:
                    progress.loss_sum += sum(self.team.gather(unread_loss.item()))
                    unread_loss.zero_()
                    progress.seconds = time.perf_counter() - started
                    bar.set_postfix_str(f"loss {progress.loss_sum / progress.seen:.3f}", refresh=False)
                    self._stop_unless(self.step.failures_in_a_row.item() < MAX_FAILURES_IN_A_ROW)
                # A stop request is not heard during validation, and a scheduler may not wait for a long one.
                is_val_slow = progress.seconds * len(self.data.val) / len(train) > SLOW_VALIDATION_SECONDS
                if stopping or saving or (progress.seen >= len(train) and any(self.team.any(is_val_slow))):
                    self._save_last()
                if stopping:
                    options = f"--resume --output-dir {shlex.quote(self.settings.run.output_dir)}"
                    raise Stopped(f"Stopped and saved in epoch {progress.epoch}. To go on, run it with {options}")

    def _teach_router(self, teacher: Checkpoint) -> None:
        self.progress.router_overlap = distil_router(
            self.model, self.objective.normalise, teacher, self.loaders, self.settings.training, self.step.micro_batch
        )
        self._save_last()

    def _fit_head_alone(self) -> None:
        """Epoch 0. It competes for best.pth like any other, so fine-tuning can never end worse on val."""
        started = time.perf_counter()
        features = self._run(self.model.features, "train")
        speed = len(features) / (time.perf_counter() - started)
        val_features = self._run(self.model.features, "val")
        labels, val_labels = torch.from_numpy(self.data.train.labels), torch.from_numpy(self.data.val.labels)
        head = self.model.head
        fit_head(head, (features, labels), (val_features, val_labels), self.data.is_imbalanced)
        weight, bias = head.weight.detach().cpu(), head.bias.detach().cpu()
        train_loss = F.cross_entropy(F.linear(features, weight, bias), labels).item()
        self._end_epoch(0, train_loss, 0.0, speed, F.linear(val_features, weight, bias))

    def _keep_if_best(self, epoch: int, val_logits: Tensor) -> tuple[Scores, float]:
        """Returns the val scores and the val loss."""
        self._stop_unless(bool(val_logits.isfinite().all()))
        val, labels = self._scores("val", val_logits), torch.from_numpy(self.data.val.labels)
        val_loss = F.cross_entropy(val_logits, labels).item()
        score = [val.balanced_accuracy if self.data.is_imbalanced else val.accuracy, -val_loss]
        if self.team.from_leader(lambda: score > self.progress.best):
            self.progress.best, self.progress.best_epoch, self.best_val_logits = score, epoch, val_logits
            self.outputs.save("best.pth", replace(self._checkpoint(), temperature=fit_temperature(val_logits, labels)))
        return val, val_loss

    def _end_epoch(self, epoch: int, train_loss: float, lr: float, speed: float, val_logits: Tensor) -> None:
        val, val_loss = self._keep_if_best(epoch, val_logits)
        progress = self.progress
        progress.history.append(
            {
                "epoch": epoch,
                "train_loss": train_loss,
                "val_loss": val_loss,
                "val_accuracy": val.accuracy,
                "val_balanced_accuracy": val.balanced_accuracy,
                "val_images": len(val.labels),
                "lr": lr,
                "images_per_second": speed,
            }
        )
        self.progress = replace(progress, epoch=epoch + 1, seen=0, loss_sum=0.0, seconds=0.0)
        self._save_last()
        is_best = progress.best_epoch == epoch
        balanced = f" (balanced {val.balanced_accuracy:.1%})" if self.data.is_imbalanced else ""
        notice(
            f"epoch {epoch}/{self.settings.training.epochs}  train loss {train_loss:.3f}  val loss {val_loss:.3f}  "
            f"val accuracy {val.accuracy:.1%}{balanced}  {speed:,.0f} photos/s{'  best' if is_best else ''}"
        )

    def _run(self, function: Callable[[Tensor], Tensor], split: str) -> Tensor:
        self.model.eval()
        return run_over(function, self.objective.normalise, self.loaders[split], self.scoring_batch)

    def _logits(self, split: str) -> Tensor:
        return self._run(self.model, split)

    def _scores(self, split: str, logits: Tensor) -> Scores:
        folder = self.data.splits[split]
        return Scores(folder.classes, folder.photos.paths, folder.labels, logits.softmax(dim=1).numpy())

    def _checkpoint(self) -> Checkpoint:
        weights = {name: value.cpu() for name, value in self.model.state_dict().items()}
        self._stop_unless(all(value.isfinite().all() for value in weights.values()))
        return Checkpoint(self.model.shape, self.data.classes, self.preprocessing, weights)

    def _save_last(self) -> None:
        training = {
            "progress": asdict(self.progress),
            "optimizer": self.optimizer.state_dict()["state"],
            "decoder": self.objective.decoder and self.objective.decoder.state_dict(),
            "scaler": self.step.scaler.state_dict(),
            "settings": self.settings.flat(),
            "overrides": self.settings.overrides,
            "data": self.data.signature,
            "trained_on": self.trained_on,
            "data_dir": os.path.abspath(self.settings.data.data_dir),
            "processes": self.team.size,
        }
        self.outputs.save("last.pth", replace(self._checkpoint(), training=training))
        self.outputs.write_history(self.progress.history)
        self.next_save = time.monotonic() + 60 * self.settings.run.save_minutes

    def _stop_unless(self, is_finite: bool) -> None:
        if not is_finite:
            overflow = ", or fp16 overflows (try --precision fp32)" if self.runtime.precision == "fp16" else ""
            raise UserError(
                f"the loss is no longer finite in epoch {self.progress.epoch}. Most likely lr "
                f"{self.peak_lr:g} is too high{overflow}. Lower it, and start again."
            )
