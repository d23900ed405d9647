import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from support import history_in, photo, set_val_logits, slashed, snapshot, write, write_set
from torchvision.datasets import ImageFolder

from quickvit import Classifier
from quickvit.data import duplicates
from quickvit.data.statistics import mean_and_std
from quickvit.data.summary import summarise
from quickvit.messages import UserError
from quickvit.training.batches import epoch_order

pytestmark = pytest.mark.usefixtures("no_report")


def test_a_clean_folder_equals_torchvisions(data, load):
    ours, theirs = load(data).train, ImageFolder(data / "train")
    assert isinstance(ours, ImageFolder)
    assert (sorted(ours.samples), ours.class_to_idx) == (theirs.samples, theirs.class_to_idx)
    assert ours[ours.samples.index(theirs.samples[20])][0].tobytes() == theirs[20][0].tobytes()


def test_mean_and_std_are_the_training_sets(data, load):
    Image.new("RGB", (20, 20), "white").save(data / "val/cat/white.png")
    pixels = np.stack([image for image, _ in ImageFolder(data / "train")]).reshape(-1, 3) / 255
    np.testing.assert_allclose(mean_and_std(load().train.photos.facts), [pixels.mean(0), pixels.std(0)], atol=0.01)


def test_our_split_is_seeded_stratified_and_moves_nothing(load):
    write("data", *(f"a/{n}.jpg" for n in range(30)), *(f"b/{n}.jpg" for n in range(10)), "c/0.jpg", "c/1.jpg")
    before = snapshot("data")
    first = load()
    assert (first.val.class_counts.tolist(), first.train.class_counts.tolist()) == ([6, 2, 1], [24, 8, 1])
    assert first.val.samples == load().val.samples != load(seed=1).val.samples
    assert not set(first.val.samples) & set(first.train.samples)
    assert snapshot("data") == before


def test_unreadable_photos_are_listed_and_too_many_stop_the_run(data, load):
    (data / "train/cat/empty.jpg").touch()
    result = load()
    assert result.findings.left_out == [(str(Path("data/train/cat/empty.jpg")), "the file is empty")]
    assert [Path(path).parent.name for path, _ in result.train.samples] == [
        result.classes[n] for n in result.train.labels
    ]
    if os.name == "posix":
        (data / "train/dog/gone.jpg").symlink_to("nowhere")
    else:  # a link takes special rights
        (data / "train/dog/gone.jpg").touch()
    with pytest.raises(UserError, match="2 of the 32 photos in train cannot be read"):
        load()


def test_training_copies_of_scored_photos_are_left_out(load):
    write_set("data", train=5, val=2, test=2)
    original = photo(7, (400, 300))
    original.save("data/val/cat/original.png")
    shutil.copy("data/val/cat/original.png", "data/train/cat/exact.png")
    original.save("data/train/cat/resaved.jpg", quality=60)
    original.resize((150, 150)).save("data/train/cat/resized.webp", quality=90)
    shutil.copy("data/test/dog/0.jpg", "data/train/dog/from-test.jpg")
    result = load()
    left_out = {Path(path).stem for path, _ in result.findings.left_out}
    assert left_out == {"exact", "resaved", "resized", "from-test"}
    assert (len(result.train), len(result.val)) == (10, 5)


@pytest.mark.parametrize("seed", range(3))
def test_our_split_keeps_copies_on_one_side(load, seed):
    write("data", *(f"{name}/{n}.jpg" for name in "ab" for n in range(10)))
    for path in list(Path("data").glob("*/*")):
        Image.open(path).save(path.with_suffix(".png"))
    result = load(seed=seed)
    train, val = ({path[:-4] for path, _ in split.samples} for split in (result.train, result.val))
    assert (len(result.train), len(result.val), train & val) == (32, 8, set())


def test_one_photo_under_two_labels_is_listed_and_kept(data, load):
    shutil.copy(data / "train/cat/0.jpg", data / "train/dog/twin.jpg")
    result = load()
    assert len(result.train) == 31
    assert "data/train/dog/twin.jpg: it is dog, but its copy data/train/cat/0.jpg is cat" in slashed(summarise(result))


def test_val_as_a_copy_of_train_is_refused(load):
    shutil.copytree(write_set("data", train=3) + "/train", "data/val")
    with pytest.raises(UserError, match="class cat has no readable training photo"):
        load()


def test_look_alikes_are_not_copies_and_cost_linear_time(load, monkeypatch):
    compared = []
    compare = duplicates.is_same_photo
    monkeypatch.setattr(duplicates, "is_same_photo", lambda *args: compared.append(args) or compare(*args))
    for number in range(40):
        form = Image.new("L", (400, 500), 250)
        ImageDraw.Draw(form).text((30, 30), "INVOICE\n" * 9 + f"No. {number:04}", font_size=16)
        path = Path("data", "val" if number % 4 == 0 else "train", "ab"[number // 20], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        form.save(path)
    for level, split in ((100, "train"), (101, "val")):
        Image.new("L", (50, 50), level).save(f"data/{split}/a/flat.png")
    shutil.copy("data/val/a/4.png", "data/train/a/copy.png")
    assert [slashed(path) for path, _ in load().findings.left_out] == ["data/train/a/copy.png"]
    assert 10 < len(compared) < 50
    compared.clear()
    assert len(load().findings.left_out) == 1 and not compared  # verdicts are remembered


@pytest.mark.parametrize(
    ("dtype", "low", "high", "expected"),
    [
        (np.uint16, 0, 4000, (0, 4095)),
        (np.uint16, 0, 60000, None),
        (np.float32, 0, 1, None),
        (np.float32, -5, 300, (-35.5, 330.5)),
        (np.int32, -1000, 3000, (-1400, 3400)),
    ],
)
def test_deep_grey_gets_one_range_for_the_whole_set(clone, dtype, low, high, expected):
    rng = np.random.default_rng(0)
    for name, top in (("dark", 0.3), ("light", 1.0)):
        Path("data", name).mkdir(parents=True)
        for number in range(6):
            shares = rng.uniform(top - 0.3, top, (20, 20))
            shares[0, :2] = top - 0.3, top
            Image.fromarray((low + shares * (high - low)).astype(dtype)).save(f"data/{name}/{number}.tif")
    assert ("Deep images are scaled" in clone.train(epochs=1).err) == bool(expected)
    view = Classifier.load("weights/best.pth").view
    assert view.value_range == expected
    assert 25 < view.pixels("data/dark/0.tif").mean() < 65 < 190 < view.pixels("data/light/0.tif").mean() < 230


def test_imbalance_is_announced_and_balanced_accuracy_picks_best(clone, load, monkeypatch):
    write(
        "data", *(f"{split}/a/{n}.jpg" for split in ("train", "val") for n in range(19)), "train/b/0.jpg", "val/b/0.jpg"
    )
    always_a, finds_b = torch.eye(2)[[0] * 20], torch.eye(2)[[0] * 16 + [1] * 4]
    by_epoch = iter([always_a, finds_b, always_a])
    set_val_logits(monkeypatch, by_epoch)
    outcome = clone.train(epochs=3)
    assert "class b has 1 training photos, and a has 19" in outcome.err
    assert [row["val_accuracy"] for row in history_in("weights")] == [0.95, 0.85, 0.95]
    assert "best.pth is from epoch 2" in outcome.err

    train, settings, rng = load().train, clone.settings(rebalance=True), np.random.default_rng(0)
    assert 0.4 < np.mean([train.labels[epoch_order(train, settings, rng)] for _ in range(20)]) < 0.6


@pytest.mark.posix("Windows allows no control character in a name")
def test_the_summary_shows_ten_files_and_the_list_holds_all(clone, data):
    write(data, *(f"train/loose{number:02}.jpg" for number in range(12)), "train/\x1b[2J.jpg")
    shown = clone.train("--check").err
    assert "loose08" in shown and "loose11" not in shown and "\x1b" not in shown and "48x40" in shown
    assert "loose11" in Path("weights/data.txt").read_text()
    assert not Path("weights/last.pth").exists()


def test_the_range_is_kept_when_training_goes_on_from_a_checkpoint(clone):
    rng = np.random.default_rng(0)
    for folder, low, high in (("first", 29_500, 29_800), ("second", 29_600, 29_700)):
        for name in ("a", "b"):
            Path(folder, name).mkdir(parents=True)
            for number in range(6):
                Image.fromarray(rng.integers(low, high, (20, 20), np.uint16)).save(f"{folder}/{name}/{number}.tif")
    clone.train(data_dir="first", output_dir="parent", epochs=1)
    clone.train(data_dir="second", pretrained="parent/best.pth", epochs=1)
    black, white = Classifier.load("weights/best.pth").view.value_range
    assert (black, white) == Classifier.load("parent/best.pth").view.value_range and 29_400 < black < white < 29_900
