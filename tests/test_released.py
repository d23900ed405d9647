"""Files that release 0.1.0 wrote, at format version 1. expected.json holds what that release made of them."""

import json
import shutil

import pytest
from support import REPO, losses, photo, probabilities

RELEASED = REPO / "tests/released"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


@pytest.mark.parametrize("name", ["best.pth", "fast.pth", "model.onnx"])
def test_a_released_model_gives_the_same_answers(name):
    photos = [photo(seed, (60, 36), tint=seed) for seed in range(6)]
    assert probabilities(RELEASED / name, photos)[:, 0] == pytest.approx(EXPECTED[name], abs=1e-4)


@pytest.mark.usefixtures("no_report")
def test_a_released_run_resumes_from_the_middle_of_an_epoch(clone, data):
    shutil.copytree(RELEASED, "weights")
    defaults_then = {"positions": "waves", "position_std": 0.2, "router_lr": 3e-4, "val_fraction": 0.1, "grid_size": 14}
    clone.train("--resume", image_size=16, **defaults_then)
    assert losses("weights") == pytest.approx(EXPECTED["resumed losses"], abs=1e-3)
