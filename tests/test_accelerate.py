import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from support import probabilities, snapshot, write_set

from quickvit import Classifier
from quickvit.accelerate import students
from quickvit.accelerate.stage import at_grid
from quickvit.analysis.speed import timed_pass
from quickvit.checkpoint import Checkpoint
from quickvit.inference.cascade import margin
from quickvit.inference.pytorch import TorchEngine
from quickvit.messages import UserError
from quickvit.model.architecture import SIZES, Architecture
from quickvit.origin import stamp

pytestmark = pytest.mark.usefixtures("no_report")
WRITTEN = {"fast.pth", "fast.pth.md", "fast.pth.svg", "fast-int8.onnx"}


@pytest.fixture
def timed_by_size(monkeypatch):
    """These models are too small for their times to differ, and a test must not depend on a clock."""

    def speeds(models, *args, **options):
        return {name: 1e4 / sum(model.architecture.token_counts) for name, model in models.items()}

    monkeypatch.setattr("quickvit.accelerate.search.photos_per_second", speeds)
    monkeypatch.setattr("quickvit.accelerate.search.timed_pass", lambda *args: (timed_pass(*args)[0], 1e4))


def accuracy(clone, folder, weights):
    return clone.run("tools", "evaluate", folder, "--json", weights=weights, report="r.html").records[0]["accuracy"]


def write_stripes(root, **counts):
    """The class is the direction of stripes so fine that any smaller view loses them."""
    rng = np.random.default_rng(0)
    for split, count in counts.items():
        for name in ("across", "down"):
            Path(root, split, name).mkdir(parents=True)
            for number in range(count):
                stripes = 60 * (np.arange(8) % 2) + rng.integers(0, 150, (2, 2, 3)).repeat(4, 0).repeat(4, 1).transpose(
                    2, 0, 1
                )
                pixels = stripes.transpose(1, 2, 0) if name == "down" else stripes.transpose(2, 1, 0)
                Image.fromarray(pixels.astype(np.uint8)).save(Path(root, split, name, f"{number}.png"))


@pytest.mark.usefixtures("timed_by_size")
@pytest.mark.parametrize("with_student", [False, True])
def test_it_writes_a_faster_model_and_leaves_the_original_alone(clone, trained, with_student):
    write_set("data", ("ant", "bee"), train=40, test=15)  # new to the student too
    clone.train(image_size=24, embed_dim=32, depth=3, epochs=4, val_fraction=0.4, seed=5)
    before = snapshot("weights")
    student = {"student": trained / "weights/best.pth"} if with_student else {}
    outcome = clone.run("tools", "accelerate", max_loss=10, **student)
    assert outcome.status == 0, outcome.err
    assert "on 96 other images" in outcome.err  # three views of the run's own val, not of config.py's
    after = snapshot("weights")
    assert before.items() <= after.items()
    assert {path.name for path in after.keys() - before.keys()} == WRITTEN
    assert outcome.out == Path("weights/fast.pth.md").read_text() and outcome.out.count("chosen") == 1

    fast, original = (Checkpoint.load(Path(f"weights/{name}.pth")) for name in ("fast", "best"))
    assert fast.architecture.image_size < 24 and fast.made_from == stamp(Path("weights/best.pth"))
    (scored,) = clone.run("tools", "evaluate", "data/train", "--json", weights="weights/fast.pth").records
    assert (scored["images"], scored["trained_on"]["images"]) == (32, 48)
    assert fast.architecture.embed_dim == (16 if with_student else 32)
    start = Checkpoint.load(student["student"]) if with_student else original
    assert not torch.equal(fast.model["blocks.0.mlp.fc1.weight"], start.model["blocks.0.mlp.fc1.weight"])
    for file in ("fast.pth", "fast-int8.onnx"):
        assert accuracy(clone, "data/test", f"weights/{file}") >= accuracy(clone, "data/test", "weights/best.pth") - 0.1

    photos = sorted(Path("data/test").glob("*/*"))
    assert clone.run("tools", "export", "--int8", weights="weights/fast.pth", out="again.onnx").status == 0
    np.testing.assert_array_equal(probabilities("again.onnx", photos), probabilities("weights/fast-int8.onnx", photos))


@pytest.mark.usefixtures("timed_by_size")
def test_when_nothing_meets_the_budget_it_says_so_and_writes_nothing(clone):
    write_stripes("data", train=60, val=30)
    clone.train(image_size=8, depth=1, crop_fraction=1, min_crop_area=1, flip=False, epochs=6, batch_size=16)
    assert accuracy(clone, "data/val", "weights/best.pth") == 1
    before = snapshot("weights")
    outcome = clone.run("tools", "accelerate", max_loss=4)
    outcome.fails_with("nothing was written")
    assert "4 px" in outcome.out and "chosen" not in outcome.out
    assert snapshot("weights") == before


@pytest.mark.usefixtures("timed_by_size")
def test_an_int8_file_that_breaks_the_bound_is_not_written(clone, trained, monkeypatch):
    monkeypatch.setattr("quickvit.export.model.quantise", lambda scorer, _: scorer.model.head.weight.data.zero_())
    monkeypatch.setattr("quickvit.export.model.MAX_SHIFT", 1.0)  # so that only the loss bound can object
    replace(Checkpoint.load(trained / "weights/best.pth"), threshold=0.0).save(Path("fast.pth"))
    Path("fast-int8.onnx").write_text("from an earlier search, with a larger loss")
    outcome = clone.run("tools", "accelerate", weights=trained / "weights/best.pth", max_loss=15, out="fast.pth")
    assert outcome.status == 0 and "would lose too much" in outcome.err, outcome.err
    assert Path("fast.pth").exists() and not Path("fast-int8.onnx").exists()


@pytest.mark.usefixtures("timed_by_size")
def test_the_originals_own_export_is_not_overwritten(clone, trained):
    Path("model-int8.onnx").write_text("mine")
    outcome = clone.run("tools", "accelerate", weights=trained / "weights/best.pth", max_loss=15, out="model.pth")
    assert outcome.status == 0 and Path("model-int8.onnx").read_text() == "mine"


def test_a_val_of_a_few_clips_proves_nothing(clone):
    write_set("data", ("ant", "bee"), train=10, val=20)
    clone.train(group="(val/[a-z]+)|(train/.*)")
    clone.run("tools", "accelerate", max_loss=20).fails_with("only 2 groups")


@pytest.mark.usefixtures("timed_by_size")
def test_unlabelled_photos_make_up_for_a_small_val_unless_the_model_knows_them(clone, monkeypatch):
    monkeypatch.setattr("quickvit.accelerate.command._int8", lambda *args: None)
    write_set("all", ("ant", "bee"), train=30, val=16, test=25)
    shutil.copytree("all", "data", ignore=shutil.ignore_patterns("test"))
    clone.train(image_size=24, epochs=4)
    clone.run("tools", "accelerate", max_loss=3).fails_with("32 val photos", "at least 59", "--unlabelled")
    clone.run("tools", "accelerate", max_loss=3, unlabelled="data").fails_with("needs new ones")
    Path("empty").mkdir()
    clone.run("tools", "accelerate", max_loss=3, unlabelled="empty").fails_with("no readable photo")
    Path("all/broken.jpg").write_text("not a photo")
    outcome = clone.run("tools", "accelerate", max_loss=3, unlabelled="all")
    assert "Using 50 of 143 unlabelled photos" in outcome.err and outcome.status == 0, outcome.err
    assert Classifier.load("weights/fast.pth").predict("all/test/bee/0.jpg").label == "bee"


def test_a_smaller_backbone_is_fetched_only_for_a_larger_model_and_its_absence_is_no_error(trained, monkeypatch):
    toy, fetched = Checkpoint.load(trained / "weights/best.pth"), []
    tiny, small = (replace(toy, architecture=Architecture(224, **SIZES[size])) for size in ("tiny", "small"))

    def offline(name):
        fetched.append(name)
        raise UserError("the hub is down")

    monkeypatch.setattr(students, "load_pretrained", offline)
    assert [students.load_backbone(*each) for each in ((tiny, None), (small, "None"))] == [None, None] and not fetched
    assert students.load_backbone(small, None) is None and fetched == [students.USUAL_STUDENT]


def test_half_a_model_is_its_first_blocks(trained):
    original = Checkpoint.load(trained / "weights/best.pth")
    whole, half = students.make_students(original, None, is_named=False)
    assert (whole.is_original, half.is_original) == (True, False)
    images, seen, model = torch.randn(2, 3, 16, 16), {}, original.build_model()
    model(images, seen.__setitem__)
    depth = half.backbone.architecture.depth
    assert depth < original.architecture.depth
    torch.testing.assert_close(half.backbone.build_model().features(images), model.pool(seen[depth - 1]))


def test_training_photos_that_were_moved_to_val_do_not_count(clone, data):
    clone.train()
    for number in range(6):
        Path(f"data/train/cat/{number}.jpg").rename(f"data/val/cat/moved{number}.jpg")
    outcome = clone.run("tools", "accelerate", max_loss=15)
    assert "leaves out 6 of 16" in outcome.err
    outcome.fails_with("10 val photos", "at least 12")


@pytest.fixture
def cascade(trained):
    """Half of the val photos get its second stage."""
    best, photos = Checkpoint.load(trained / "weights/best.pth"), sorted(trained.glob("data/val/*/*"))
    pixels = np.stack([best.preprocessing.view.pixels(photo) for photo in photos])
    stages = (  # the search makes no cropped or pruned stages, but stored files have them
        replace(small := at_grid(best, 2), preprocessing=replace(small.preprocessing, centre=0.75), temperature=2.0),
        replace(at_grid(best, 4).changed(prune_keep=0.5), temperature=0.5),
    )
    first, second = (TorchEngine(stage, "cpu")(pixels).probabilities for stage in stages)
    leads = np.sort(np.diff(np.sort(first)[:, -2:]).ravel())
    threshold = float(leads[8:18][np.diff(leads)[8:18].argmax()] + np.diff(leads)[8:18].max() / 2)
    replace(stages[0], threshold=threshold, second_stage=stages[1]).save(Path("fast.pth"))
    is_unsure = margin(first) < threshold
    assert 8 < is_unsure.sum() < 19
    return photos, np.where(is_unsure[:, None], second, first), is_unsure


def test_only_the_unsure_get_a_second_look_whatever_shares_their_batch(clone, cascade):
    photos, expected, is_unsure = cascade
    np.testing.assert_allclose(probabilities("fast.pth", photos * 12), np.tile(expected, (12, 1)), atol=1e-5)
    np.testing.assert_allclose([probabilities("fast.pth", [photo])[0] for photo in photos], expected, atol=1e-5)
    for index, grid in ((is_unsure.argmin(), 2), (is_unsure.argmax(), 4)):
        assert clone.run("infer", photos[index], weights="fast.pth", patches=f"{grid}", attention="maps").status == 0
        is_outline = (np.array(Image.open(next(Path(f"{grid}").iterdir()))) == 255).all(axis=2)
        assert is_outline[:, 224 // 4].mean() > 0.2 if grid == 4 else is_outline[:, 224 // 4].mean() < 0.02
    clone.run("infer", photos[0], weights="fast.pth", image_size=8).fails_with("chosen its own")


@pytest.mark.parametrize(("flags", "file"), [([], "fast.onnx"), (["--int8"], "fast-int8.onnx")])
def test_a_cascade_exports_as_one_graph(clone, trained, cascade, flags, file):
    photos, expected, is_unsure = cascade
    outcome = clone.run("tools", "export", *flags, weights="fast.pth", data_dir=trained / "data")
    assert outcome.status == 0, outcome.err
    onnx.checker.check_model(file)
    for chosen in (np.ones_like(is_unsure), is_unsure, ~is_unsure):
        gaps = np.abs(probabilities(file, np.array(photos)[chosen]) - expected[chosen]).max(axis=1)
        assert np.median(gaps) < 0.02 if flags else gaps.max() < 1e-4


def test_requests_that_cannot_work_are_refused_before_any_work(clone, trained, cascade):
    shutil.copytree(trained / "weights", "weights")
    shutil.copy("weights/best.pth", "mine.pth")
    write_set("other")
    before = snapshot(".")
    for flags, words in [
        ({}, ["27 val photos", "at least 175"]),
        ({"max_loss": 0.01}, ["in points"]),
        ({"max_loss": "nan"}, ["in points"]),
        ({"weights": "fast.pth"}, ["already accelerated"]),
        ({"out": "weights/best.pth"}, ["other than best.pth"]),
        ({"out": "mine.pth"}, ["overwritten"]),
        ({"out": "other/fast.pth", "data_dir": "other"}, ["inside data_dir"]),
        ({"data_dir": "other"}, ["different classes (bird)"]),
        ({"student": "mine.pth"}, ["no smaller"]),
        ({"unlabelled": "mine.pth"}, ["not a folder"]),
        ({"unlabelled": "other"}, ["needs 30 val photos"]),
    ]:
        clone.run("tools", "accelerate", **flags).fails_with(*words)
    assert snapshot(".") == before
