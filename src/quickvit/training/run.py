"""One training run: its settings, machine and outputs, and the checks that come before anything is written."""

from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from quickvit.checkpoint import Checkpoint
from quickvit.data.cache import cache_folder
from quickvit.data.dataset import Datasets, load_datasets
from quickvit.data.preprocess import Preprocessing, View
from quickvit.data.samples import save_samples
from quickvit.data.summary import summarise
from quickvit.files import write_text
from quickvit.messages import UserError, notice, require
from quickvit.runtime import Runtime
from quickvit.settings import ModelSettings, Settings
from quickvit.training.outputs import Outputs
from quickvit.training.source import load_pretrained

# These decide the model, the optimiser's layout or which photos are held out.
FIXED_FOR_A_RUN = (
    *(field.name for field in fields(ModelSettings)),
    *("crop_fraction", "seed", "val_fraction", "linear_fit", "frozen_fraction"),
    *("grayscale", "drop_rows_from", "mae_weight", "router_epochs", "optimizer"),
)


def check_folders(settings: Settings) -> None:
    data_dir = Path(settings.data.data_dir).resolve()
    for name, folder in (("output_dir", Path(settings.run.output_dir)), ("cache_dir", cache_folder(settings.data))):
        if folder.resolve().is_relative_to(data_dir):
            raise UserError(f"{name} {folder} is inside data_dir, where nothing is ever written. Move one of them.")


@dataclass(frozen=True)
class Run:
    settings: Settings
    runtime: Runtime
    outputs: Outputs
    resumed: Checkpoint | None
    check_only: bool

    def __post_init__(self) -> None:
        settings = self.settings
        check_folders(settings)
        if settings.run.tensorboard:
            require("tensorboard", "the tensorboard setting")
        if self.resumed and self.resumed.training:
            self._check_changes(self.resumed.training)

    @cached_property
    def teacher(self) -> Checkpoint | None:
        """Only while the router is still to be taught."""
        training, saved = self.settings.training, self.resumed and self.resumed.training
        if not training.router_epochs or (saved and saved["progress"]["router_overlap"] is not None):
            return None
        return load_pretrained(training.teacher or self.settings.model.pretrained)

    def _check_changes(self, saved: dict[str, Any]) -> None:
        now = self.settings.flat() | {"processes": self.runtime.team.size}
        if now["epochs"] < (done := saved["progress"]["epoch"] - 1):
            raise UserError(f"cannot resume: epochs is {now['epochs']}, but {done} are already done. Raise it.")
        if not Path(self.settings.data.data_dir).exists():
            raise UserError(f"there is no {now['data_dir']} here. This run used --data-dir {saved['data_dir']}.")
        for name, before in (saved["settings"] | {"processes": saved["processes"]}).items():
            if name == "output_dir" or now.get(name, before) == before:
                continue
            if name in FIXED_FOR_A_RUN:
                raise UserError(f"cannot resume: {name} has changed from {before} to {now[name]}. Set it back.")
            notice(f"Resuming with {name} changed from {before} to {now[name]}.")
        if done == now["epochs"] and saved["progress"]["history"]:
            notice("This run has finished its epochs. Raise --epochs to train further.")

    def load_data(self, image_size: int) -> Datasets:
        value_range = self.resumed.preprocessing.value_range if self.resumed else None
        if (source_size := self.settings.view.drop_rows_from or image_size) < image_size:
            raise UserError(f"drop_rows_from is {source_size}, which is under image_size {image_size}. Raise it.")
        view = View(source_size, self.settings.view.crop_fraction, value_range)
        data = load_datasets(self.settings.data, view, self.settings.training.seed)
        notice(summarise(data))
        if len(set(self.runtime.team.gather(data.signature))) > 1:
            raise UserError("the machines see different photos in data_dir. Give each the same copy.")
        if self.resumed and self.resumed.training:
            if changed := sorted(set(self.resumed.classes) ^ set(data.classes)):
                raise UserError(f"cannot resume: the classes have changed ({', '.join(changed[:10])}). Drop --resume.")
            if self.resumed.training["data"] != data.signature:
                notice("The photos have changed since this run began, so its epochs are not strictly comparable.")
        return data

    def begin(self, data: Datasets, preprocessing: Preprocessing) -> None:
        """All checks have passed: make room for this run, and write what there is to look at before it trains."""
        outputs = self.outputs
        if self.teacher:  # loaded now, since it may be the best.pth that is about to move
            notice(f"Teacher: {self.settings.training.teacher or self.settings.model.pretrained}.")
        outputs.claim()
        if not self.runtime.team.is_leader:
            return
        if not (self.resumed or self.check_only):
            outputs.set_aside_earlier_run()
        folder = outputs.folder / "check" if self.check_only and outputs.holds_a_run else outputs.folder
        save_samples(data.train, preprocessing, self.settings.view, self.settings.training.seed, folder / "samples.png")
        write_text(folder / "data.txt", summarise(data, complete=True) + "\n")
        notice(f"Look at {folder / 'samples.png'} for what the model will see, and data.txt beside it for full lists.")
