"""Train a Vision Transformer on folders of photos. The settings are in config.py; see also --help."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).with_name("src")))  # so that a clone runs with no install

from quickvit.commands.console import run_script
from quickvit.commands.train import report_results, start_run
from quickvit.model.architecture import choose_architecture
from quickvit.training.loop import Trainer
from quickvit.training.optimizer import make_optimizer
from quickvit.training.source import load_pretrained
from quickvit.training.start import choose_preprocessing, make_model


def main(argv: list[str] | None = None) -> None:
    # 1. Settings: config.py, then the preset, then --config, then the flags.
    with start_run(Path(__file__).with_name("config.py"), argv) as run:
        settings = run.settings

        # 2. Where to start: an interrupted run, pretrained weights, or from scratch (None).
        start = run.resumed or load_pretrained(settings.model.pretrained)
        shape = choose_architecture(settings.model, start.architecture if start else None)

        # 3. Photos: found, checked, decoded once and cached. The folders give the classes.
        data = run.load_data(shape.image_size)
        preprocessing = choose_preprocessing(shape, data, settings, start)

        # 4. The model (src/quickvit/model/vit.py) and its optimiser.
        model = make_model(shape, data, settings, start).to(run.runtime.device)
        optimizer = make_optimizer(model, settings.training)

        # 5. Only now is anything written: samples.png, to look at before you spend hours.
        run.begin(data, preprocessing)
        if run.check_only:
            return

        # 6. Train, validating after each epoch and keeping best.pth and last.pth.
        trainer = Trainer(model, optimizer, data, preprocessing, run)
        trainer.fit()

        # 7. Score best.pth, and write report.html.
        report_results(trainer)


if __name__ == "__main__":
    run_script(main)
