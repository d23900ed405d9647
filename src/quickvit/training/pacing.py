"""Fits a run's epochs to its minutes.

The speed comes from a rehearsal: a few real updates with an lr of 0, after which nothing has changed.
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
REHEARSED_SHARE, MAX_REHEARSAL_SECONDS = 0.025, 10.0  # of the minutes
REHEARSED_BATCHES = 4


def seconds_left(minutes: float, started_at: float, processes: ProcessGroup) -> float:
    return 60 * minutes - max(processes.gather(time.monotonic() - started_at))


def pace(update: Update, recorder: Recorder) -> Schedule:
    """The run's schedule. With minutes, its epochs are set here, once, and saved for --resume."""
    run, schedule, progress = recorder.run, recorder.schedule, recorder.progress
    minutes, processes = schedule.settings.minutes, run.runtime.processes
    if not (minutes and schedule.total_updates) or progress.is_paced or progress.seen or progress.epoch > 1:
        return schedule
    update_seconds, set_up_seconds = _rehearse(update, recorder, minutes)
    scoring_seconds = recorder.validator.seconds_a_photo
    left = seconds_left(minutes, run.started_at, processes) - set_up_seconds

    def seconds_for(planned: Schedule) -> float:
        return seconds_to_finish(recorder, planned, update_seconds, scoring_seconds)

    schedule = processes.from_main(lambda: _longest_within(left, recorder.schedule, seconds_for))
    if seconds_for(schedule) > left + LATE_SHARE * 60 * minutes:
        notice(TOO_FEW_MINUTES.format(minutes))
    settings = run.settings.settled({"epochs": schedule.settings.epochs})
    recorder.run, recorder.schedule, progress.is_paced = replace(run, settings=settings), schedule, True
    recorder.save_last()
    return schedule


def _longest_within(seconds: float, schedule: Schedule, seconds_for: Callable[[Schedule], float]) -> Schedule:
    def with_updates(count: int) -> Schedule:
        digits = len(str(schedule.updates_per_epoch))  # enough to tell one update from the next
        epochs = round(count / schedule.updates_per_epoch, digits)
        return replace(schedule, settings=replace(schedule.settings, epochs=epochs))

    low, high = 1, 2**31
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if seconds_for(with_updates(middle)) <= seconds else (low, middle)
    return with_updates(low)


def _rehearse(update: Update, recorder: Recorder, minutes: float) -> tuple[dict[int, float], float]:
    """The mean seconds of an update at each image size, and of setting up the sizes after the first."""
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

    update_seconds, set_up_seconds = {}, 0.0
    with _leaving_no_trace(recorder):
        for size in sizes:
            batches = cycle(replace(batch, image_size=size) for batch in whole)
            set_up_seconds += timed(batches, 1) * (size != sizes[-1])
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
