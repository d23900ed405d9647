"""What of a photo the model gets to see."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image, ImageDraw
from support import history_in, photo, probabilities

from quickvit.checkpoint import Checkpoint
from quickvit.data.augment import draw_augmentations
from quickvit.data.preprocess import View

pytestmark = pytest.mark.usefixtures("no_report")


def write_marked(root, marks, count, size=(96, 54)):
    """Dark photos, in which each class has a bright mark of its own, or none."""
    rng = np.random.default_rng(0)
    for name, box in marks.items():
        Path(root, name).mkdir(parents=True)
        for number in range(count):
            image = photo([number, *name.encode()], size).point(lambda level: level // 2)
            if box:
                ImageDraw.Draw(image).rectangle(
                    (np.array(box) + np.tile([0, rng.integers(-8, 9)], 2)).tolist(), "white"
                )
            image.save(Path(root, name, f"{number}.png"))


def test_the_whole_view_is_a_plain_resize():
    image = photo(0, (300, 100))
    assert np.array_equal(View(32, None).pixels(image), image.resize((32, 32), Image.Resampling.BICUBIC))


@pytest.mark.parametrize("size", [(1600, 900), (100, 800)])
def test_training_views_mostly_keep_each_edge_of_a_long_photo(clone, size):
    views = draw_augmentations(np.tile(size, (2000, 1)), clone.settings().view, np.random.default_rng(0))
    starts, ends = views[:, :2], views[:, :2] + views[:, 2:4]
    assert (starts < 0.05).mean(axis=0).min() > 0.7 and (ends > 0.95).mean(axis=0).min() > 0.7
    assert 0.4 < (views[:, 2:4].prod(axis=1) < 1).mean() < 0.6


def test_a_mark_at_the_side_is_learned_and_found_by_every_kind_of_file(clone):
    write_marked("data", {"clean": None, "stain": (0, 15, 14, 40)}, 60)
    clone.train(epochs=8, flip=False)
    assert history_in("weights")[-1]["val_accuracy"] == 1
    assert clone.run("tools", "export").status == 0
    for name in ("best.pth", "model.onnx"):
        assert (probabilities(f"weights/{name}", sorted(Path("data/stain").iterdir()))[:, 1] > 0.5).all()
    metadata = {entry.key: entry.value for entry in onnx.load("weights/model.onnx").metadata_props}
    assert json.loads(metadata["quickvit"])["view"] == "whole"
    clone.train(epochs=8, flip=False, crop_fraction=0.875, output_dir="cropped")
    assert history_in("cropped")[-1]["val_accuracy"] < 0.8


def test_classes_that_are_mirror_images_are_not_flipped_unless_the_user_says_so(clone):
    write_marked("data", {"left": (8, 15, 30, 40), "right": (65, 15, 87, 40)}, 60)
    assert "mirror images" in clone.train(epochs=8, flip=None).err
    assert history_in("weights")[-1]["val_accuracy"] == 1
    assert "changed" not in clone.train("--resume").err
    assert "mirror images" not in clone.train(epochs=8, flip=True, output_dir="flipped").err
    assert history_in("flipped")[-1]["val_loss"] > 0.5


def test_our_own_checkpoint_keeps_its_size_and_view_unless_others_are_named(clone, data):
    def view_after(**flags):
        Path("mine.py").write_text((clone.folder / "config.py").read_text() + "image_size = grid_size = None\n")
        clone.train(pretrained="first/best.pth", config="mine.py", **flags)
        assert "changed" not in clone.train("--resume").err
        view = Checkpoint.load(Path("weights/best.pth")).preprocessing
        return view.image_size, view.crop_fraction, view.grayscale

    clone.train(image_size=8, crop_fraction=0.75, grayscale=True, output_dir="first")
    assert view_after() == view_after(preset="finetune") == (8, 0.75, True)
    assert view_after(grid_size=3, grayscale=False) == (12, 0.75, False)
    assert view_after(crop_fraction=None) == (8, None, True)
