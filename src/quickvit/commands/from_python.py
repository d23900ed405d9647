"""quickvit.train(): train.py, called from a notebook or a program."""

import os
import runpy
import sys
from pathlib import Path
from typing import Any

from quickvit.commands.installed import SCRIPTS
from quickvit.inference.predictor import Classifier
from quickvit.origin import BEST
from quickvit.settings import LISTS, checked_layer, load_settings


def train(
    preset: str | None = None, config: str | os.PathLike[str] | None = None, resume: bool = False, **settings: Any
) -> Classifier:
    """Runs train.py, and returns its best model. Any setting of config.py can be given by name.

    `config` is a Python file of settings. A mistake raises a UserError.
    """
    import torch  # not at the top: a program that only runs an ONNX model imports this module too

    several = {name for name in LISTS if isinstance(settings.get(name), list | tuple)}
    settings |= {name: ";".join(map(str, settings[name])) or None for name in several}
    flags, config_file = checked_layer(settings, "train()"), Path(config).expanduser() if config else None
    run = load_settings(SCRIPTS / "config.py", preset, config_file, flags).run
    options = flags | {name: value for name, value in (("preset", preset), ("config", config_file)) if value}
    argv = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()] + ["--resume"] * resume

    import_paths = list(sys.path)  # the script adds to them, and seeds the random numbers
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            runpy.run_path(str(SCRIPTS / "train.py"))["main"](argv)
    finally:
        sys.path[:] = import_paths
    return Classifier.load(Path(run.output_dir, BEST), run.device)
