"""Fits a run's epochs to its minutes.

The speed comes from a rehearsal: a few real updates with an lr of 0, after which nothing has changed.
A machine's speed drifts, so the plan is looked at again after each epoch.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import cycle, islice

from quickvit.memory import copy_to_host
from quickvit.messages import notice
from quickvit.processes import ProcessGroup
from quickvit.training.batches import Batch, epoch_batches
from quickvit.training.forecast import seconds_to_finish
from quickvit.training.loop import Update
from quickvit.training.optimizer import reset_scaler
from quickvit.training.recorder import Recorder
from quickvit.training.schedule import Schedule

TOO_FEW_MINUTES = "{:g} minutes are too few for these photos and this model, so the run will take longer."
LATE_SHARE = 0.1
DRIFT_SHARE = 0.01  # of the minutes: a run that will miss its time by less keeps its plan
REHEARSED_SHARE, MAX_REHEARSAL_SECONDS = 0.025, 10.0  # of the minutes
REHEARSED_BATCHES = 4


def seconds_left(minutes: float, started_at: float, processes: ProcessGroup) -> float:
    return 60 * minutes - max(processes.gather(time.monotonic() - started_at))


class Pacer:
    """With minutes, it sets the epochs of the recorder's schedule. A run that is resumed keeps those that it saved."""

    def __init__(self, update: Update, recorder: Recorder) -> None:
        self.recorder, self.processes = recorder, recorder.run.runtime.processes
        schedule, progress = recorder.schedule, recorder.progress
        is_settled = progress.is_paced or progress.seen or progress.epoch > 1 or not schedule.total_updates
        self.minutes = 0.0 if is_settled else schedule.settings.minutes or 0.0
        if not self.minutes:
            return
        self.update_seconds, self.set_up_seconds = _rehearse(update, recorder, self.minutes)
        self.scoring_seconds = recorder.validator.seconds_a_photo
        self.slowness = 1.0  # the time that work takes, over what the rehearsal predicts
        left = self._seconds_left()
        self._fit_to(left, least_updates=1)
        if self._seconds_for(recorder.schedule) > left + LATE_SHARE * 60 * self.minutes:
            notice(TOO_FEW_MINUTES.format(self.minutes))
        progress.is_paced = True
        recorder.save_last()
        self.began_with, self.predicted = self._seconds_left(), 0.0
        self.predicted_left = self._seconds_for(recorder.schedule)

    def keep_time(self) -> None:
        """Call it between epochs. At most half of the rest is cut at once, so that the lr still has time to fall."""
        schedule, progress = self.recorder.schedule, self.recorder.progress
        if not self.minutes or progress.epoch > schedule.last_epoch:
            return
        left, needed = self._seconds_left(), self._seconds_for(schedule)
        self.predicted += max(self.predicted_left - needed, min(self.update_seconds.values()))  # for the work so far
        self.slowness = (self.began_with - left) / self.predicted
        if any(self.processes.any(abs(needed * self.slowness - left) > DRIFT_SHARE * 60 * self.minutes)):
            self._fit_to(left, math.ceil((schedule.updates_done(progress.epoch, 0) + schedule.total_updates) / 2))
        self.predicted_left = self._seconds_for(self.recorder.schedule)

    def _seconds_left(self) -> float:
        return seconds_left(self.minutes, self.recorder.run.started_at, self.processes)

    def _seconds_for(self, schedule: Schedule) -> float:
        done = schedule.updates_done(self.recorder.progress.epoch, 0)
        size_now = schedule.image_size(max(0, done - 1))
        setting_up = sum(seconds for size, seconds in self.set_up_seconds.items() if size > size_now)
        return setting_up + seconds_to_finish(self.recorder, schedule, self.update_seconds, self.scoring_seconds)

    def _fit_to(self, seconds: float, least_updates: int) -> None:
        recorder = self.recorder
        recorder.schedule = self.processes.from_main(
            lambda: _longest_within(seconds / self.slowness, recorder.schedule, self._seconds_for, least_updates)
        )
        settings = recorder.run.settings.settled({"epochs": recorder.schedule.settings.epochs})
        recorder.run = replace(recorder.run, settings=settings)


def _longest_within(
    seconds: float, schedule: Schedule, seconds_for: Callable[[Schedule], float], least_updates: int
) -> Schedule:
    def with_updates(count: int) -> Schedule:
        digits = len(str(schedule.updates_per_epoch))  # enough to tell one update from the next
        epochs = round(count / schedule.updates_per_epoch, digits)
        return replace(schedule, settings=replace(schedule.settings, epochs=epochs))

    low, high = least_updates, 2**31
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if seconds_for(with_updates(middle)) <= seconds else (low, middle)
    return with_updates(low)


def _rehearse(update: Update, recorder: Recorder, minutes: float) -> tuple[dict[int, float], dict[int, float]]:
    """The mean seconds of an update at each image size, and of setting that size up, which may mean compiling."""
    schedule, processes = recorder.schedule, recorder.run.runtime.processes
    sizes = sorted(set(schedule.image_sizes), reverse=True)  # training goes straight on with the smallest
    allowed = min(60 * minutes * REHEARSED_SHARE, MAX_REHEARSAL_SECONDS) / len(sizes)
    loader, settings = recorder.validator.loaders["train"], recorder.run.settings
    with closing(epoch_batches(recorder.data.train, loader, settings, schedule, epoch=1, skip=0)) as epoch:
        examples = [batch for batch, _ in islice(epoch, REHEARSED_BATCHES)]
    whole = [batch for batch in examples if len(batch) == len(examples[0])]  # the last of an epoch may be short

    def timed(batches: Iterator[Batch], count: int) -> float:
        return (
            _seconds(lambda: [update(batch, 0.0) for batch in islice(batches, count)][-1][0].item(), processes) / count
        )

    update_seconds, set_up_seconds = {}, {}
    with _leaving_no_trace(recorder):
        for size in sizes:
            batches = cycle(replace(batch, image_size=size) for batch in whole)
            set_up_seconds[size] = timed(batches, 1)
            update_seconds[size] = timed(batches, 1)
            if count := round(allowed / 3 / update_seconds[size]):
                update_seconds[size] = statistics.median(timed(batches, count) for _ in range(3))
        if schedule.photos > schedule.update_size and (rest := schedule.photos % schedule.update_size):
            # On few photos, the short update that ends each epoch is a good part of it.
            short = replace(whole[0], image_size=sizes[-1])[: math.ceil(rest / processes.size)]
            saved = max(0.0, 1 - timed(iter([short]), 1) / update_seconds[sizes[-1]]) / schedule.updates_per_epoch
            update_seconds = {size: seconds * (1 - saved) for size, seconds in update_seconds.items()}
    return update_seconds, set_up_seconds


@contextmanager
def _leaving_no_trace(recorder: Recorder) -> Iterator[None]:
    """An lr of 0 spares the weights. The rest is put back in place, since a CUDA graph has recorded where it is."""
    objective, optimizer, scaler = recorder.objective, recorder.optimizer, recorder.scaler
    buffers, scale = copy_to_host(list(objective.buffers())), scaler.state_dict()
    objective.train()
    yield
    for buffer, saved in zip(objective.buffers(), buffers, strict=True):
        buffer.copy_(saved)
    for tensor in (tensor for averages in optimizer.state.values() for tensor in averages.values()):
        tensor.zero_()  # as they are before the first update
    reset_scaler(scaler)
    scaler.load_state_dict(scale)


def _seconds(work: Callable[[], object], processes: ProcessGroup) -> float:
    started = time.perf_counter()
    work()
    return max(processes.gather(time.perf_counter() - started))
