"""The training loop: one update of the weights, and the epochs that repeat it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from threading import Event
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from quickvit.data.cache import digest
from quickvit.messages import Stopped, progress_bar, quoted
from quickvit.runtime import Runtime
from quickvit.training.batches import Batch, epoch_batches
from quickvit.training.interrupt import stop_requests
from quickvit.training.meter import Meter
from quickvit.training.objective import Objective
from quickvit.training.optimizer import parameters_of, set_learning_rate, skip_step_unless_finite
from quickvit.training.recorder import Recorder
from quickvit.training.validation import Validator

Update = Callable[[Batch, Any], tuple[Tensor, Tensor]]  # Updater.update, or something that runs it faster
UPDATES_BETWEEN_READINGS = 25  # reading the loss waits for the GPU, so it is done only this often
MAX_SKIPPED_IN_A_ROW = 20  # fp16 skips a few updates by design, while its scaler finds the range
SLOW_VALIDATION_SECONDS = 30  # at the speed of training, so about a third of that in fact


@dataclass(frozen=True)
class Updater:
    augment: Callable[[Batch], Tensor]  # crops, flips and normalises a batch's photos
    objective: Callable[[Tensor, Any], Tensor]  # runs the model on them, and returns the loss
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler  # in fp16, it scales the loss up so that small gradients survive; else it does nothing
    runtime: Runtime
    micro_batch_size: int  # photos in one forward pass: batch_size, or fewer where that is faster or all that fits
    max_grad_norm: float | None

    def update(self, batch: Batch, lr: float | Tensor) -> tuple[Tensor, Tensor]:
        """Changes the weights once. Returns the batch's mean loss and the norm of its gradient."""
        optimizer, scaler, size = self.optimizer, self.scaler, self.micro_batch_size
        accumulation_steps = math.ceil(len(batch) / size)
        total_loss = torch.zeros((), device=self.runtime.device)

        optimizer.zero_grad()
        for step in range(accumulation_steps):  # accumulate: the micro-batches' gradients add up
            micro_batch = batch[step * size : (step + 1) * size]
            images = self.augment(micro_batch)
            with self.runtime.autocast():  # autocast: matrix products run in 16 bits where the hardware has them
                loss = self.objective(images, micro_batch)  # forward: already divided by the size of the whole batch
            scaler.scale(loss).backward()  # backward
            total_loss += loss.detach()

        scaler.unscale_(optimizer)
        grad_norm = clip_grad_norm_(parameters_of(optimizer), self.max_grad_norm or math.inf)  # clip
        skip_step_unless_finite(optimizer, grad_norm)
        set_learning_rate(optimizer, lr)  # schedule: each update gets its own lr from Schedule.lr
        scaler.step(optimizer)  # step: AdamW or Muon moves the weights
        scaler.update()
        return total_loss, grad_norm


@dataclass(frozen=True)
class Trainer:
    update: Update
    objective: Objective
    validator: Validator
    recorder: Recorder
    keep_time: Callable[[], None]  # may give the recorder a longer or a shorter schedule

    def fit(self) -> None:
        """Trains, and validates every val_every epochs. The recorder keeps best.pth and last.pth."""
        progress = self.recorder.progress
        meter = Meter(progress, self.recorder.run.runtime.processes)
        with stop_requests() as stop:
            while progress.epoch <= (schedule := self.recorder.schedule).last_epoch:
                self.train_epoch(meter, stop)
                lr = schedule.lr(schedule.updates_done(progress.epoch, progress.seen))
                train_loss, speed = progress.loss_sum / progress.seen, progress.seen / progress.seconds
                is_val_due = progress.epoch % schedule.settings.val_every == 0 or progress.epoch == schedule.last_epoch
                val = self.validator.observe_val() if is_val_due else None
                self.recorder.end_epoch(progress.epoch, train_loss, lr, speed, val)
                self.keep_time()
        # --resume with fewer epochs can end a run between two validations.
        if progress.epoch - 1 > max((row["epoch"] for row in progress.history), default=0):
            self.recorder.keep_if_best(progress.epoch - 1, self.validator.observe_val())

    def train_epoch(self, meter: Meter, stop: Event) -> None:
        schedule, recorder, data = self.recorder.schedule, self.recorder, self.validator.data
        progress, settings, runtime = recorder.progress, recorder.run.settings, recorder.run.runtime
        loader = self.validator.loaders["train"]
        batches = epoch_batches(data.train, loader, settings, schedule, progress.epoch, progress.seen)
        self.objective.train()
        meter.start_epoch()
        epoch_size = schedule.photos_in(progress.epoch)
        with progress_bar(f"epoch {progress.epoch}/{schedule.last_epoch}", epoch_size, progress.seen) as bar:
            for count, (batch, photos) in enumerate(batches):
                # Each update has its own seed, so that a resumed run gets the same dropout.
                runtime.seed(digest(settings.training.seed, progress.epoch, progress.seen, runtime.processes.rank))
                number = schedule.updates_done(progress.epoch, progress.seen)
                self.objective.set_progress(number / schedule.total_updates)
                loss, grad_norm = self.update(batch, schedule.lr(number))
                meter.add(loss, grad_norm, photos)
                bar.update(photos)

                is_last = progress.seen >= epoch_size
                stopping, saving = runtime.processes.any(stop.is_set(), recorder.is_save_due)
                if stopping or saving or is_last or count % UPDATES_BETWEEN_READINGS == 0:
                    meter.read()
                    bar.set_postfix_str(f"loss {progress.loss_sum / progress.seen:.3f}", refresh=False)
                    recorder.stop_unless(is_finite=meter.skipped_in_a_row < MAX_SKIPPED_IN_A_ROW)
                # A stop request is not heard during validation, and a job scheduler may not wait for a long one.
                is_val_slow = progress.seconds * len(data.val) / len(data.train) > SLOW_VALIDATION_SECONDS
                if stopping or saving or (is_last and any(runtime.processes.any(is_val_slow))):
                    recorder.save_last()
                if stopping:
                    recorder.run.outputs.wait()
                    options = f"--resume --output-dir {quoted(settings.run.output_dir)}"
                    raise Stopped(f"Stopped and saved in epoch {progress.epoch}. To go on, run it with {options}")
