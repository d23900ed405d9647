"""Says early how long a run will take."""

import math
import time
from collections.abc import Mapping

from torch import Tensor

from quickvit.messages import notice
from quickvit.training.batches import Batch
from quickvit.training.familiarity import companions
from quickvit.training.loop import Update
from quickvit.training.recorder import Recorder
from quickvit.training.schedule import Schedule
from quickvit.training.validation import Validator

FINISHING_SECONDS = 1.5  # to read best.pth again and write the report
TIMED_UPDATE = 2  # the first one has to set things up


def announce_head_fit(validator: Validator, is_whole_run: bool) -> None:
    data = validator.data
    photos = sum(map(len, data.splits.values())) if is_whole_run else len(data.train) + len(data.val)
    seconds = photos * validator.seconds_a_photo + FINISHING_SECONDS * is_whole_run
    notice(f"{'This' if is_whole_run else 'Fitting the head'} should take about {spoken(seconds)}.")


def seconds_to_finish(
    recorder: Recorder, schedule: Schedule, update_seconds: Mapping[int, float], scoring_seconds: float
) -> float:
    """From the seconds of an update at each image size, and of scoring one photo."""
    progress, data = recorder.progress, recorder.data
    updates = schedule.updates_left_by_image_size(schedule.updates_done(progress.epoch, progress.seen))
    validations = math.ceil((schedule.last_epoch - progress.epoch + 1) / schedule.settings.val_every)
    scored = validations * len(data.val) + len(companions(data.train, data.val)) + len(data.splits.get("test", ()))
    training = sum(update_seconds[size] * count for size, count in updates.items())
    return training + scored * scoring_seconds + validations * recorder.saving_seconds + FINISHING_SECONDS


class Forecast:
    """The same update. It times one of the first, and says what that means for the run."""

    def __init__(self, update: Update, recorder: Recorder) -> None:
        self.update, self.recorder, self.count = update, recorder, 0

    def __call__(self, batch: Batch, lr: float) -> tuple[Tensor, Tensor]:
        self.count, started = self.count + 1, time.perf_counter()
        loss, grad_norm = self.update(batch, lr)
        if self.count <= TIMED_UPDATE:
            loss.item()  # waits for the device
        if self.count == min(TIMED_UPDATE, self.recorder.schedule.total_updates):
            self._announce(time.perf_counter() - started, batch.image_size)
        return loss, grad_norm

    def _announce(self, seconds: float, image_size: int) -> None:
        schedule = self.recorder.schedule
        by_size = {size: seconds * (size / image_size) ** 2 for size in schedule.image_sizes}
        scoring = by_size[schedule.image_sizes[-1]] / min(schedule.update_size, schedule.photos) / 3
        left = seconds_to_finish(self.recorder, schedule, by_size, scoring)
        run, minutes = self.recorder.run, schedule.settings.minutes
        if minutes and not run.resumed and (allowed := 60 * minutes - (time.monotonic() - run.started_at)) > 0:
            left = allowed  # the epochs will be made to fit
        notice(f"This should take about {spoken(left)} more, for {schedule.settings.epochs:g} epochs.")


def spoken(seconds: float) -> str:
    if seconds < 90:
        return f"{max(2, round(seconds))} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"
