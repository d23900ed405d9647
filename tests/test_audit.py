import csv
import html
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from backbones import publish
from PIL import Image, ImageFilter, ImageOps
from sklearn import linear_model
from support import snapshot, split_in, textured, write_set

from quickvit.audit.out_of_fold import PENALTY, Ridge, judge
from quickvit.messages import UserError

HOSTILE = "=<img src=x onerror=alert(1)>" if os.name == "posix" else "=a&b"  # Windows allows no < in a name


def rows_of(path="weights/audit.csv"):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_formula_equals_refitting_without_the_family():
    torch.manual_seed(0)
    ridge, families = Ridge(torch.randn(60, 20), torch.arange(60) % 3, 3), np.array([[0, 7, 8], [3, 4, 50]])
    inputs, targets = ridge.inputs(np.arange(60)), ridge.targets(np.arange(60))
    for family, ours in zip(families, ridge.left_out(families)[0].split(3), strict=True):
        rest = np.setdiff1d(np.arange(60), family)
        theirs = linear_model.Ridge(PENALTY, fit_intercept=False).fit(inputs[rest], targets[rest])
        np.testing.assert_allclose(ours, theirs.predict(inputs[family]), atol=1e-4)


def test_shots_of_one_object_cannot_vouch_for_each_other():
    torch.manual_seed(0)
    labels = np.arange(100) % 2
    features = (torch.randn(100, 300) + 0.4 * torch.from_numpy(labels)[:, None]).repeat(6, 1)
    labels[0] = 1
    doubt = judge([features], np.tile(labels, 6), 2, np.tile(np.arange(100), 6)).doubt
    assert set(np.argsort(-doubt)[:6]) == set(range(0, 600, 100))


def test_many_classes_of_three_photos_are_told_apart():
    torch.manual_seed(0)
    labels = np.arange(600) % 200
    features = torch.randn(200, 12)[labels] * torch.rand(200, 1)[labels].add(0.5) + 0.2 * torch.randn(600, 12)
    assert np.mean(judge([features], labels, 200, np.arange(600)).suggested == labels) > 0.95


def test_a_wrong_label_among_several_comes_first_with_the_right_ones():
    torch.manual_seed(0)
    truth = torch.rand(5000, 4) < 0.3
    labels = truth.numpy().copy()
    labels[[7, 4500], [0, 2]] ^= True
    features = truth.float() @ torch.randn(4, 30) + 0.3 * torch.randn(5000, 30)
    verdicts = judge([features, torch.randn(5000, 10)], labels, 4, np.arange(5000))
    assert set(np.argsort(-verdicts.doubt)[:2]) == {7, 4500}
    assert (verdicts.suggested == truth.numpy()).all()


def tinted(seed, tint):
    return Image.fromarray(np.asarray(textured(seed)) // 2 + 127 * (np.arange(3) == tint).astype(np.uint8))


@pytest.fixture
def flawed():
    """Two photos are in the wrong class, and one of them is the twin of a photo in the right one."""
    publish("timm-vit", depth=4)
    for tint, name in enumerate(["red", HOSTILE]):
        for split, count in (("train", 40), ("val", 10)):
            Path("data", split, name).mkdir(parents=True)
            for number in range(count):
                tinted([tint, count, number], tint).save(f"data/{split}/{name}/{number}.png")
    tinted(1, 1).save("data/val/red/wrong.png")
    ImageOps.mirror(tinted([1, 40, 0], 1)).save("data/train/red/twin.png")
    tinted(2, 0).filter(ImageFilter.GaussianBlur(6)).save("data/train/red/blurred.png")
    tinted(3, 2).save("data/train/red/stranger.png")
    Image.new("RGB", (96, 80), (190, 64, 64)).save("data/train/red/blank.png")


def test_an_audit_finds_each_flaw_and_its_corrected_copy_trains(clone, flawed, no_report):
    before = snapshot("data")
    outcome = clone.run("tools", "audit", pretrained="model")
    assert outcome.status == 0, outcome.err
    assert snapshot("data") == before
    rows = rows_of()
    assert list(rows[0])[:4] == ["path", "label", "suggested", "score"] and len(rows) == 105
    assert [float(row["score"]) for row in rows] == sorted((float(row["score"]) for row in rows), reverse=True)
    assert {(Path(row["path"]).stem, row["suggested"]) for row in rows[:3]} >= {
        (n, f"'{HOSTILE}") for n in ("wrong", "twin")
    }
    notes = {Path(row["path"]).stem: row["notes"] for row in rows if row["label"] == "red" and row["notes"]}
    expected = {"blank": "blank", "blurred": "blurred", "stranger": "outlier"}
    assert (
        notes.items() >= (expected | {"twin": f"twin of {Path('data/train', HOSTILE, '0.png')}"}).items()
        and len(notes) < 7
    )
    page = Path("weights/audit.html").read_text()
    assert html.escape(HOSTILE) in page and HOSTILE not in page

    with open("corrected.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0].keys())
        writer.writeheader()
        writer.writerows(row | {"label": row["suggested"]} for row in rows if row["notes"] not in expected.values())
    clone.train(labels="corrected.csv")
    places = {Path(row["path"]).stem: (row["split"], row["label"]) for row in split_in("weights")}
    assert (places["wrong"], places["blank"][0]) == (("val", f"'{HOSTILE}"), "left out")


def test_an_edited_table_is_never_written_over(clone, flawed):
    for _ in range(2):
        clone.run("tools", "audit", pretrained="model")
    assert not Path("weights/audit-2.csv").exists()
    Path("weights/audit.csv").write_text("my corrections")
    assert "audit-2.csv" in clone.run("tools", "audit", pretrained="model").out
    assert Path("weights/audit.csv").read_text() == "my corrections"
    assert len(rows_of("weights/audit-2.csv")) == 105


def test_a_copy_of_the_table_keeps_the_groups(clone, no_report):
    publish("timm-vit")
    write_set("data", train=30)
    clone.train(group=r"(\d)\.jpg")
    sides = {row["path"]: row["split"] for row in split_in("weights")}
    clone.run("tools", "audit", pretrained="model")
    shutil.copy("weights/audit.csv", "copy.csv")
    assert "10 groups from column group_id" in clone.train(labels="copy.csv", output_dir="again").err
    assert {row["path"]: row["split"] for row in split_in("again")} == sides


def test_with_no_download_it_says_that_it_uses_the_models_own_weights(clone, trained, monkeypatch):
    def offline(name):
        raise UserError("there is no network.")

    monkeypatch.setattr("quickvit.pretrained.sources.download", offline)
    shutil.copytree(trained / "weights", "weights")
    assert "hides the wrong labels that it has learned" in clone.run("tools", "audit").err
    assert len(rows_of()) == 111
    shutil.rmtree("weights")
    clone.run("tools", "audit", data_dir=trained / "data").fails_with("no network")


def test_a_copy_of_the_table_keeps_photos_that_have_no_label(clone):
    publish("timm-vit")
    names = [path.relative_to("data") for path in sorted(Path(write_set("data", train=12)).rglob("*.jpg"))]
    rows = [f"{name},{('1,0', '0,1', '0,0')[number % 3]}" for number, name in enumerate(names)]
    Path("labels.csv").write_text("\n".join(["image,dent,rust", *rows]))
    assert clone.run("tools", "audit", pretrained="model", labels="labels.csv").status == 0
    shutil.copy("weights/audit.csv", "copy.csv")
    assert "several labels, or none" in clone.train("--check", labels="copy.csv").err
    assert [row["label"] for row in split_in("weights") if row["split"] != "left out"].count("") == len(names) // 3
