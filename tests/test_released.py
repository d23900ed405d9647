"""Files that release 0.1.0 wrote, at format version 1. expected.json holds what that release made of them."""

import json
import shutil
from pathlib import Path

import pytest
from support import REPO, losses, photo, probabilities

from quickvit.checkpoint import Checkpoint
from quickvit.settings import load_settings
from quickvit.training.state import TrainingState

RELEASED = REPO / "tests/released"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


@pytest.mark.parametrize("name", ["best.pth", "fast.pth", "model.onnx"])
def test_a_released_model_gives_the_same_answers(name):
    photos = [photo(seed, (60, 36), tint=seed) for seed in range(6)]
    assert probabilities(RELEASED / name, photos)[:, 0] == pytest.approx(EXPECTED[name], abs=1e-4)


@pytest.mark.usefixtures("no_report")
def test_a_released_run_resumes_from_the_middle_of_an_epoch(clone, data):
    shutil.copytree(RELEASED, "weights")
    defaults_then = {"positions": "waves", "position_std": 0.2, "router_lr": 3e-4, "val_fraction": 0.1}
    clone.train("--resume", **defaults_then)
    assert losses("weights") == pytest.approx(EXPECTED["resumed losses"], abs=1e-3)


def test_a_released_run_that_resumes_with_its_preset_does_not_gain_the_presets_new_parts(clone):
    overrides = TrainingState.of(Checkpoint.load(RELEASED / "last.pth")).overrides
    settings = load_settings(clone.folder / "config.py", "speedrun", resumed=overrides)
    assert not (settings.training.whiten_stem or settings.model.mirror_view)


def test_the_released_config_loads_and_keeps_its_centre_crop():
    for preset in (None, "speedrun", "finetune"):
        view = load_settings(RELEASED / "config.py", preset).view
        assert (view.crop_fraction, view.flip) == (0.875, True)


def test_a_released_run_keeps_its_centre_crop_when_it_is_built_on(clone, data, no_report):
    shutil.copytree(RELEASED, "weights")
    clone.train(pretrained="weights/best.pth", embed_dim=None, output_dir="next", epochs=1)
    assert Checkpoint.load(Path("next/best.pth")).preprocessing.crop_fraction == 0.875
