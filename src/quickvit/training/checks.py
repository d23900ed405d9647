"""What must hold before a run writes anything."""

import math
from dataclasses import fields
from pathlib import Path

from quickvit.data.cache import cache_folder
from quickvit.messages import UserError, notice, quoted
from quickvit.settings import DataSettings, ModelSettings, Settings
from quickvit.training.state import TrainingState

# These decide the model, the optimiser's layout or which photos are held out.
FIXED_FOR_A_RUN = (
    *(field.name for field in fields(ModelSettings)),
    *("crop_fraction", "seed", "val_fraction", "linear_fit", "frozen_fraction"),
    *("grayscale", "drop_rows_from", "mae_weight", "router_epochs", "optimizer"),
    *("minutes", "auto_tune", "layer_decay", "whiten_stem"),
)


def check_folders(settings: DataSettings, output_dir: Path) -> None:
    data_dir = Path(settings.data_dir).resolve()
    for name, folder in (("output_dir", output_dir), ("cache_dir", cache_folder(settings))):
        if folder.resolve().is_relative_to(data_dir):
            raise UserError(f"{name} {folder} is inside data_dir, where nothing is ever written. Move one of them.")


def check_resumable(saved: TrainingState, settings: Settings, processes: int) -> None:
    now = settings.flat() | {"processes": processes}
    if math.ceil(now["epochs"]) < (done := saved.progress.epoch - 1):
        raise UserError(f"cannot resume: epochs is {now['epochs']:g}, but {done} are already done. Raise it.")
    if not Path(settings.data.data_dir).exists():
        raise UserError(f"there is no {now['data_dir']} here. This run used --data-dir {quoted(saved.data_dir)}.")
    for name, before in (saved.settings | {"processes": saved.processes}).items():
        if name == "output_dir" or now.get(name, before) == before:
            continue
        if name in FIXED_FOR_A_RUN:
            raise UserError(f"cannot resume: {name} has changed from {before} to {now[name]}. Set it back.")
        old, new = (f"{value:g}" if isinstance(value, float) else value for value in (before, now[name]))
        notice(f"Resuming with {name} changed from {old} to {new}.")
    if done == math.ceil(now["epochs"]) and saved.progress.history:
        notice(f"This run has finished its epochs. Raise --epochs above {done} to train further.")
