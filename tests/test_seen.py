"""Photos that weights were trained on never count in their score."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps
from support import REPO, photo, split_in, textured, write, write_set

from quickvit.data.facts import identify
from quickvit.data.identity import IDENTITY, perceptual_hashes
from quickvit.data.preprocess import View
from quickvit.data.seen import SeenPhotos, nearest_distances

pytestmark = pytest.mark.usefixtures("no_report")


def photos_of(split, folder="weights"):
    return {Path(row["path"]).read_bytes() for row in split_in(folder) if row["split"] == split}


def identities(paths, size=16):
    return np.array([identify(str(path), View(size, None).decode(path)) for path in paths], IDENTITY)


def test_the_hash_and_the_digest_never_change_since_checkpoints_store_them():
    Path("ramp.pgm").write_bytes(
        b"P5 40 40 255\n" + bytes((x * y + 3 * x * x) % 251 for y in range(40) for x in range(40))
    )
    (identity,) = identities(["ramp.pgm"])
    assert (identity["digest"], perceptual_hashes(identity["grey"][None])[0, :4].tolist()) == (
        -3043709453376487494,
        [112, 169, 141, 7],
    )


def test_the_search_finds_what_comparing_all_pairs_finds():
    rng = np.random.default_rng(0)
    known = rng.integers(0, 2, (3000, 256), np.uint8)
    near = known[:200] ^ (rng.random((200, 256)) < 0.03)
    expected = (near[:, None] != known[None, :400]).sum(axis=2).min(axis=1)
    assert (
        nearest_distances(np.packbits(near, axis=1), np.packbits(known, axis=1), np.zeros(3000, int)).tolist()
        == expected.tolist()
    )


def test_fresh_look_alikes_are_not_taken_for_training_photos():
    for number in range(60):
        form = Image.new("L", (400, 500), 250)
        ImageDraw.Draw(form).text((30, 30), "INVOICE\n" * 9 + f"No. {number:04}", font_size=16)
        form.save(f"{number}.png")
    trained, val, fresh = np.split(identities([f"{number}.png" for number in range(60)]), [30, 40])
    for number in range(20):
        textured(number).save(f"{number}.jpg")
        ImageOps.mirror(textured(number)).resize((70, 70)).save(f"{number}.webp")
    photos, copies = (identities([f"{number}.{kind}" for number in range(20)]) for kind in ("jpg", "webp"))
    seen = SeenPhotos()
    for old, held_out in ((photos[:10], photos[10:]), (trained, val)):
        seen = SeenPhotos.from_text(seen.including(old["digest"], perceptual_hashes(old["grey"]), held_out).text)
    assert seen.contains([], trained).all() and not seen.contains([], np.concatenate([val, fresh])).any()
    assert seen.contains([], copies).tolist() == [True] * 10 + [False] * 10  # the forms did not weaken the older record


@pytest.mark.parametrize("change", ["a class", "names", "saved again", "seed", "val_fraction"])
def test_no_later_run_validates_on_a_photo_that_an_ancestor_trained_on(clone, change):
    write_set("data", train=30)
    clone.train(epochs=1, output_dir="first")
    order = sorted(Path("data").rglob("*.jpg"))
    was_trained = {Path(row["path"]) for row in split_in("first") if row["split"] == "train"}
    write_set("other", ("ant", "bee"))
    clone.train(epochs=1, pretrained="first/best.pth", data_dir="other", output_dir="second")  # so two steps back

    if change == "a class":
        write_set("data", ("bird",), train=30)
    for number, path in enumerate(order if change in ("names", "saved again") else []):
        new = path.with_name(f"new{number}.jpg")
        shutil.copy(path, new) if change == "names" else Image.open(path).resize((96, 80)).save(new, quality=85)
        path.unlink()
        was_trained |= {new} if path in was_trained else set()
    flags = {"seed": {"seed": 1}, "val_fraction": {"val_fraction": 0.5}}.get(change, {})
    clone.train(epochs=1, pretrained="second/best.pth", **flags)
    val = {Path(row["path"]) for row in split_in("weights") if row["split"] == "val"}
    assert len(val) >= 12 and not val & was_trained


def test_resuming_with_more_photos_keeps_old_training_photos_out_of_val(clone):
    write_set("data", train=20)
    clone.train()
    trained = photos_of("train")
    write_set("data", train=40)
    assert "photos have changed" in clone.train("--resume", epochs=3).err
    assert len(photos_of("val")) == 16 and not photos_of("val") & trained


def test_other_pixels_under_the_same_names_are_noticed(clone, data):
    clone.train()
    assert "photos have changed" not in clone.train("--resume").err
    for number, path in enumerate(sorted(data.rglob("*.jpg"))):
        photo(number).save(path)
    assert "photos have changed" in clone.train("--resume").err


def test_a_best_from_other_val_photos_is_scored_again_before_epochs_compete_with_it(clone, data):
    clone.train(epochs=4)
    for split in ("train", "val"):  # its 100% on the old val must not outrank what fits the new labels
        shutil.rmtree(data / split)
        for tint, name in enumerate(("dog", "cat")):
            write(data, *(f"{split}/{name}/new{number}.jpg" for number in range(15)), tint=tint)
    assert "val accuracy 100.00%" in clone.train("--resume", epochs=12).out


def test_with_nothing_new_there_is_no_val(clone, data):
    clone.train(output_dir="first")
    clone.run("train", pretrained="first/best.pth", data_dir="data/train").fails_with("trained on the others")
    write_set("data", ("bird",), train=15)  # a val of one class would reward always naming it
    clone.run("train", pretrained="first/best.pth", data_dir="data/train").fails_with("trained on the others")


@pytest.mark.parametrize("name", ["renamed.pth", "model.onnx"])
def test_evaluate_scores_training_photos_apart_in_any_form(clone, trained, name):
    shutil.copy(trained / "weights/best.pth", "renamed.pth")
    if name == "model.onnx":
        assert clone.run("tools", "export", weights="renamed.pth").status == 0
    assert not any(word in Path(name).read_bytes() for word in (b".jpg", str(trained).encode()))
    shutil.copytree(trained / "data/test", "mixed")
    for number, path in enumerate(sorted(trained.glob("data/train/*/?.jpg"))):
        size, kind = [((48, 40), "png"), ((48, 40), "jpg"), ((100, 100), "webp")][number % 3]
        Image.open(path).resize(size).save(f"mixed/{path.parent.name}/copy{number}.{kind}", quality=90)
    (mixed,) = clone.run("tools", "evaluate", "mixed", "--json", weights=name).records
    (fresh,) = clone.run("tools", "evaluate", trained / "data/test", "--json", weights=name).records
    assert (mixed["images"], mixed["trained_on"]["images"], fresh["trained_on"]) == (12, 30, None)
    assert mixed["calibration_error"] == pytest.approx(fresh["calibration_error"], abs=1e-5)
    outcome = clone.run("tools", "evaluate", trained / "data/train", weights=name)
    assert "%" not in outcome.out and "Scored apart" in outcome.err


def test_int8_is_checked_on_held_out_photos(clone):
    write_set("data", train=30)
    clone.train(epochs=3)
    assert "on 12 held-out photos" in clone.run("tools", "export", "--int8").out
    for row in split_in("weights"):
        if row["split"] == "val":
            Path(row["path"]).unlink()
    clone.run("tools", "export", "--int8").fails_with("new to the model")


def test_a_released_run_still_knows_its_training_photos(clone, data):
    shutil.copytree(REPO / "tests/released", "old")
    (result,) = clone.run("tools", "evaluate", "data/train", "--json", weights="old/best.pth").records
    assert (result["images"], result["accuracy"], result["trained_on"]["images"]) == (0, None, 30)
    for path in data.glob("val/*/*"):
        path.rename(data / "train" / path.parent.name / f"fresh{path.name}")
    clone.train(pretrained="old/best.pth", embed_dim=None, image_size=None, data_dir="data/train", epochs=1)
    assert {row["path"].count("fresh") for row in split_in("weights") if row["split"] == "val"} == {1}
    for weights in ("old/model.onnx", "weights/best.pth"):
        assert "no full record" in clone.run("tools", "evaluate", "data/train", weights=weights).err
