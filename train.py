"""Train a Vision Transformer on folders of photos. The settings are in config.py; see also --help."""

import sys
import time
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).with_name("src")))  # so that a clone runs with no install
STARTED_AT = time.monotonic()  # the imports take seconds, which count towards --minutes

from quickvit.commands.console import run_script
from quickvit.commands.train import report_results, start_run
from quickvit.model.architecture import choose_architecture
from quickvit.pretrained.sources import load_pretrained
from quickvit.routing.distillation import distil_router, load_teacher
from quickvit.routing.reconstruction import MaeObjective
from quickvit.speedrun.planner import plan_from_scratch
from quickvit.speedrun.whitening import whiten_stem
from quickvit.training.batches import class_shares
from quickvit.training.execution import Execution
from quickvit.training.forecast import Forecast, announce_head_fit
from quickvit.training.loop import Trainer, Updater
from quickvit.training.objective import Objective
from quickvit.training.optimizer import suitable_lr
from quickvit.training.pacing import Pacer
from quickvit.training.recorder import Recorder
from quickvit.training.start import (
    choose_preprocessing,
    choosing_the_flip,
    keeping_the_view,
    load_data,
    make_model,
    make_schedule,
    make_updater,
    write_previews,
)
from quickvit.training.state import Progress
from quickvit.training.validation import Validator
from quickvit.transfer.head import linear_probe
from quickvit.transfer.planner import plan_fine_tuning


def main(argv: list[str] | None = None) -> None:
    # 1. Settings: config.py, then the preset, then --config, then the flags.
    with start_run(Path(__file__).with_name("config.py"), argv, STARTED_AT) as run:
        # 2. Where to start: an interrupted run, pretrained weights, or from scratch (None).
        # With auto_size or auto_tune, the run then chooses the image size and more, to suit the photos and the time.
        start = run.resumed or load_pretrained(run.settings.model.pretrained)
        if not start:
            run = replace(run, settings=plan_from_scratch(run.settings, run.runtime, STARTED_AT))
        elif not run.resumed:
            settings, start = plan_fine_tuning(keeping_the_view(run.settings, start), start, run.runtime, STARTED_AT)
            run = replace(run, settings=settings)
        architecture = choose_architecture(run.settings.model, start.architecture if start else None)
        teacher = load_teacher(run)  # None, unless router_epochs is set

        # 3. Photos: found, checked, decoded once and cached. The folders, or a table, give the classes.
        data = load_data(run, architecture.image_size, start)
        run = replace(run, settings=choosing_the_flip(run, data))
        settings, training = run.settings, run.settings.training
        architecture = replace(architecture, mirror_view=settings.model.mirror_view)  # it is off if the flip is
        preprocessing = choose_preprocessing(architecture, data, settings, start)

        # 4. The model (src/quickvit/model/vit.py) and its loss (src/quickvit/task.py).
        model = make_model(architecture, data, settings, start)
        if training.whiten_stem:
            whiten_stem(model, data.train.photos, preprocessing, is_new=not start)
        kind_of_loss = MaeObjective if training.mae_weight else Objective
        objective = kind_of_loss(model, data.task, training, class_shares(data.train, settings)).to(run.runtime.device)

        # 5. Only now is anything written: samples.png, to look at before you spend hours.
        write_previews(run, data, preprocessing)
        if run.check_only:
            return

        # 6. The optimiser and its schedule. Forward, backward and step are all in Updater.update
        # (src/quickvit/training/loop.py): read that next.
        progress = run.state.progress if run.state else Progress(suitable_lr(model))
        schedule = make_schedule(run, architecture, len(data.train), progress.suitable_lr)
        updater: Updater = make_updater(run, objective, preprocessing, schedule.peak_lr)

        # 7. The validator scores the model, and the recorder keeps best.pth and last.pth.
        validator = Validator(run, model, data, preprocessing)
        recorder = Recorder(run, progress, schedule, validator, objective, updater.optimizer, updater.scaler)
        recorder.begin()

        # 8. Two optional first stages, in which the backbone stays as it is.
        if teacher:
            progress.router_overlap = distil_router(teacher, validator, training, updater.micro_batch_size)
            recorder.save_last()
        if training.linear_fit and not progress.history:
            announce_head_fit(validator, is_whole_run=not training.epochs)
            linear_probe(validator, recorder)

        # 9. Train. Execution runs that same update, only faster, and on several GPUs under torchrun.
        done = schedule.updates_done(progress.epoch, progress.seen)
        with Execution(updater, settings.run.compile, schedule, done) as update:
            pacer = Pacer(update, recorder)  # with --minutes, it sets the epochs, and corrects them as the run goes
            Trainer(Forecast(update, recorder), objective, validator, recorder, pacer.keep_time).fit()

        # 10. Score best.pth, and write report.html.
        report_results(recorder)


if __name__ == "__main__":
    run_script(main)
