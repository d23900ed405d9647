"""Who is held out, and who is left out of a score."""

import csv
import json
import os
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageOps
from support import split_in, textured, write, write_set

from quickvit.data.preprocess import View
from quickvit.data.split import hold_out

pytestmark = pytest.mark.usefixtures("no_report")


def contents(split):
    return {Path(path).read_bytes() for path in split.photos.paths}


@given(st.integers(0, 10**6), st.floats(0.05, 0.5), st.integers(1, 8))
def test_families_stay_whole_and_each_class_keeps_its_share(seed, fraction, largest):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(300), rng.integers(1, largest + 1, 300))
    labels, digests, is_seen = groups % 3, rng.integers(-(2**63), 2**63, len(groups)), groups % 7 == 0
    is_val = hold_out(labels, groups, digests, is_seen, fraction, seed)
    assert not set(groups[is_val]) & set(groups[~is_val]) and not (is_val & is_seen).any()
    assert np.abs(np.bincount(labels[is_val]) - fraction * np.bincount(labels)).max() <= largest
    # Once the others have been trained on, the same photos are chosen again.
    assert (hold_out(labels, groups, digests, ~is_val, fraction, seed) == is_val).all()


def test_a_class_of_a_few_large_families_is_still_validated():
    groups = np.repeat(np.arange(6), [9, 10, 11, 10, 10, 10])
    is_val = hold_out(groups // 3, groups, np.arange(60), np.zeros(60, bool), 0.1, 0)
    assert np.bincount(groups[is_val] // 3).tolist() == [9, 10]


def test_the_split_follows_the_content_and_the_seed_and_not_the_names(load):
    write("flat", *(f"{name}/{n}.jpg" for name in "ab" for n in range(20)))
    for number, path in enumerate(sorted(Path("flat").glob("*/*"), reverse=True)):
        target = Path("nested", path.parent.name, f"case{number:03}", "image.jpg")
        target.parent.mkdir(parents=True)
        shutil.copy(path, target)
    assert contents(load("flat").val) == contents(load("flat/").val) == contents(load("nested").val)
    assert contents(load("nested").val) != contents(load("nested", seed=1).val)


@pytest.mark.parametrize("crop_fraction", [None, 0.875])
def test_our_own_val_has_the_pixels_that_inference_sees(load, crop_fraction):
    write("data", *(f"{name}/{n}.jpg" for name in "ab" for n in range(10)))
    val = load(crop_fraction=crop_fraction).val.photos
    (cached,) = val.read([np.arange(len(val))])
    assert np.array_equal(cached, [View(16, crop_fraction).pixels(path) for path in val.paths])


def test_mirrored_and_turned_copies_do_not_cross_our_split(clone):
    for number in range(40):
        folder = Path("data", "ab"[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        original = textured(number)
        for kind, image in enumerate([original, ImageOps.mirror(original), original.rotate(90, expand=True)]):
            image.save(folder / f"{kind}-{number}.jpg", quality=90)
    clone.train("--check")
    sides = defaultdict(set)
    for row in split_in("weights"):
        sides[Path(row["path"]).stem[2:]].add((row["split"], row["group"]))
    assert {len(each) for each in sides.values()} == {1}
    assert sum(row["split"] == "val" for row in split_in("weights")) == 24


@pytest.mark.parametrize("split", ["val", "test"])
def test_a_doubtful_twin_stays_in_train_and_its_photo_leaves_the_score(clone, split):
    write_set("data", train=15, val=5, test=5)
    textured(1).save(f"data/{split}/cat/scored.jpg")
    ImageOps.mirror(textured(1)).save("data/train/cat/twin.jpg")
    assert f"The {split} score leaves out 1 of 11 photos" in clone.train().err
    rows = {Path(row["path"]).name: row for row in split_in("weights")}
    assert (rows["twin.jpg"]["split"], rows["scored.jpg"]["split"]) == ("train", "left out")
    assert "twin.jpg" in rows["scored.jpg"]["reason"] and rows["scored.jpg"]["label"] == "cat"
    assert json.loads(Path("weights/results.json").read_text())[split]["images"] == 10
    (result,) = clone.run("tools", "evaluate", f"data/{split}", "--json").records
    assert (result["images"], result["trained_on"]["images"]) == (10, 1)


def test_a_val_folder_of_nothing_but_twins_gives_way_to_our_own(load):
    for number in range(20):
        for split, image in (("train", textured(number)), ("val", ImageOps.mirror(textured(number)))):
            Path("data", split, "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            image.save(f"data/{split}/{'ab'[number % 2]}/{number}.jpg")
    data = load()
    assert (len(data.train), len(data.val)) == (16, 4) and all("train" in path for path in data.val.photos.paths)


def test_split_csv_has_every_photo_once_and_its_names_stay_text(clone):
    write_set("=data", ("=1+1", "dog"), train=25, test=2)
    write("=data", "train/dog/old/1.jpg", "train/dog/x.bak.jpg")
    Path("=data/train/dog/empty.jpg").touch()
    clone.train("--check", "--exclude", "old", data_dir="=data", exclude="*.bak.jpg")
    with open("weights/split.csv", encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["path", "split", "label", "group", "reason"]
    assert sorted(os.path.normpath(row[0]) for row in rows) == sorted(map(str, Path("=data").rglob("*.jpg")))
    assert not any(cell.startswith("=") for row in rows for cell in row)
    assert Counter(row[1] for row in rows) == {"train": 40, "val": 10, "test": 4, "left out": 3}
    assert sum("--exclude" in row[4] for row in rows) == 2


def test_twins_between_train_and_test_do_not_move_the_split_on_resuming(clone):
    write_set("data", train=1, test=5)
    for number in range(40):
        name = ("cat", "dog")[number % 2]
        textured(number).save(f"data/train/{name}/t{number}.jpg")
        ImageOps.mirror(textured(number)).save(f"data/test/{name}/t{number}.jpg")
    clone.train(epochs=1)
    first = split_in("weights")
    assert sum(row["split"] == "left out" for row in first) == 40
    assert "photos have changed" not in clone.train("--resume", epochs=2).err
    assert split_in("weights") == first
