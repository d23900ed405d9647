"""Tables and groups through the real scripts, and several labels a photo from training to export."""

import csv
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from backbones import OWN_SHAPE, publish
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics
from support import TORCHRUN, assert_close_runs, history_in, probabilities, split_in, textured, weights_in, write_set

from quickvit import Classifier
from quickvit.checkpoint import Checkpoint
from quickvit.metrics.multi_label import MIN_CUTOFF, best_cutoff
from quickvit.task import MultiLabel
from quickvit.training.loop import Updater

COLOURS = ["=red", "<green>", "blue"]
CLASSES = sorted(COLOURS)


def write_colours(root, **counts):
    """A photo is labelled with each colour that is bright in it. One in eight has none."""
    Path(root, "images").mkdir(parents=True)
    rows = [["image", "tags", "split"]]
    for split, count in counts.items():
        for number in range(count):
            bright = np.array([number >> bit & 1 for bit in range(3)], np.uint8)
            pixels = np.asarray(textured(len(rows), (32, 32))) // 2 + 127 * bright
            Image.fromarray(pixels).save(Path(root, "images", f"{split}{number}.png"))
            rows.append([f"{split}{number}", ";".join(np.array(COLOURS)[bright > 0]), split])
    with open(Path(root, "labels.csv"), "w", newline="") as file:
        csv.writer(file).writerows(row if len(counts) > 1 else row[:2] for row in rows)


@pytest.fixture(scope="module")
def colours(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    write_colours(folder / "data", train=64, val=32, test=16)
    clone.train(data_dir=folder / "data", output_dir=folder / "weights", epochs=6)
    return folder


def test_a_table_gives_the_split_and_the_weights_of_folders(clone, no_report):
    write_set("folders", train=15)
    os.mkdir("flat")
    rows = []
    for number, path in enumerate(sorted(Path("folders").rglob("*.jpg"), key=lambda path: path.read_bytes()[-9:])):
        shutil.copy(path, f"flat/{number}.jpg")
        rows.append(f"{number},{path.parent.name}\n")
    Path("flat/train.csv").write_text("".join(["id,kind\n", *reversed(rows)]))
    splits = []
    for name in ("folders", "flat"):
        clone.train(data_dir=name, output_dir=f"{name}-run")
        splits.append({Path(row.pop("path")).read_bytes(): row for row in split_in(f"{name}-run")})
    assert splits[0] == splits[1]
    torch.testing.assert_close(*(weights_in(f"{name}-run/best.pth") for name in ("folders", "flat")), rtol=0, atol=0)
    assert (
        json.loads(clone.run("tools", "evaluate", "flat/train.csv", "--json", weights="flat-run/best.pth").out)[
            "images"
        ]
        == 6
    )


def write_patients(split=lambda number: ""):
    paths = [(path, int(path.stem)) for path in Path(write_set("photos", train=30)).rglob("*.jpg")]
    rows = [f"{path.relative_to('photos')},{path.parent.name},P{n // 2},{split(n)}\n" for path, n in paths]
    Path("photos/metadata.csv").write_text("".join([f"file,label,patient_id,{'split' * bool(split(0))}\n", *rows]))


def test_no_patient_crosses_our_split(clone):
    write_patients()
    assert "15 groups from column patient_id" in clone.train("--check", data_dir="photos").err
    sides = {(row["group"], row["split"]) for row in split_in("weights")}
    assert sorted(split for _, split in sides) == ["train"] * 12 + ["val"] * 3
    assert {group for group, _ in sides} == {f"p{number}" for number in range(15)}


def test_a_patient_on_both_sides_of_the_users_split_is_not_scored(clone, no_report):
    write_patients(lambda number: "val" if number > 20 else "train")
    assert "The val score leaves out 2 of 18 photos" in clone.train(data_dir="photos").err
    left_out = {(Path(row["path"]).name, row["reason"]) for row in split_in("weights") if row["split"] == "left out"}
    assert left_out == {("21.jpg", "its group p10 also has training photos")}
    scored = json.loads(clone.run("tools", "evaluate", "photos", "--json", label_column="label").out)
    assert (scored["images"], scored["trained_on"]["images"]) == (16, 2)


@given(st.integers(0, 1000), st.integers(2, 60), st.sampled_from([1, 6]))
def test_the_scores_match_scikit_learn(seed, count, decimals):
    rng = np.random.default_rng(seed)
    labels = rng.random((count, 4)) < 0.3
    labels[0] = True
    chances = (0.3 * labels + 0.7 * rng.random(labels.shape)).round(decimals)  # with few decimals, many tie
    cutoffs = [0.2, 0.4, 0.5, 2.0]
    scores, said = MultiLabel(cutoffs).scores(list("abcd"), [], labels, chances), chances >= cutoffs
    np.testing.assert_allclose(scores.average_precision, metrics.average_precision_score(labels, chances, average=None))
    assert scores.score == pytest.approx(metrics.average_precision_score(labels, chances))
    assert scores.f1 == pytest.approx(metrics.f1_score(labels, said, average="micro"))
    precision, recall, _, _ = metrics.precision_recall_fscore_support(labels, said, average=None, zero_division=np.nan)
    np.testing.assert_allclose([scores.precision, scores.recall], [precision, recall])
    truth, column = labels[:, 0], chances[:, 0]
    if truth.sum() >= 3:
        best = max(metrics.f1_score(truth, column >= level) for level in set(column) if level >= MIN_CUTOFF)
        assert metrics.f1_score(truth, column >= best_cutoff(truth, column)) == pytest.approx(best)


def test_the_interval_holds_the_true_score():
    rng = np.random.default_rng(0)

    def draw(count):
        labels = rng.random((count, 5)) < [0.5, 0.3, 0.2, 0.1, 0.1]
        return MultiLabel().scores(list("abcde"), [], labels, labels + rng.normal(0, 0.7, labels.shape))

    true, intervals = draw(100_000).score, np.array([draw(400).interval for _ in range(200)])
    assert 0.88 < np.mean((intervals[:, 0] < true) & (true < intervals[:, 1])) < 0.99


def test_several_labels_are_learned_scored_and_reported(colours):
    results = json.loads((colours / "weights/results.json").read_text())["test"]
    rows = [row for row in split_in(colours / "weights") if row["split"] == "test"]
    truth = np.array([[name in row["label"].lstrip("'").split(";") for name in CLASSES] for row in rows])
    chances = probabilities(colours / "weights/best.pth", [row["path"] for row in rows])
    assert results["mean_average_precision"] == pytest.approx(metrics.average_precision_score(truth, chances))
    assert results["mean_average_precision"] > 0.95
    assert results["labels"]["blue"]["images"] == 8
    assert history_in(colours / "weights")[-1]["val_mean_average_precision"] > 0.95
    assert len(set(Checkpoint.load(colours / "weights/best.pth").task.cutoffs)) == 3
    page = (colours / "weights/report.html").read_text()
    assert "Average precision" in page
    assert "&lt;green&gt;" in page
    assert "<green>" not in page


def test_every_interface_gives_the_labels_that_apply(clone, colours):
    weights, photos = colours / "weights/best.pth", [colours / f"data/images/test{number}.png" for number in (0, 6)]
    assert clone.run("tools", "export", weights=weights, out="model.onnx").status == 0
    for model in (weights, "model.onnx"):
        none, two = Classifier.load(model).predict(photos)
        assert (none.labels, sorted(two.labels)) == ([], ["<green>", "blue"])
        assert two.label == two.labels[0]
        outcome = clone.run("infer", *photos, weights=model, csv="answers.csv")
        assert outcome.out.splitlines()[0].endswith(": no label")
        assert "red" not in outcome.out
        with open("answers.csv", encoding="utf-8-sig") as file:
            assert [row["labels"] for row in csv.DictReader(file)] == ["", ";".join(two.labels)]
        assert clone.run("infer", photos[1], "--json", weights=model).records[0]["labels"] == two.labels
        scored = clone.run("tools", "evaluate", colours / "data", "--json", weights=model, report="page.html").records[
            0
        ]
        expected = json.loads((colours / "weights/results.json").read_text())["test"]
        assert (scored["images"], scored["f1"]) == (16, pytest.approx(expected["f1"]))


def test_one_label_is_a_list_of_one_and_cannot_score_several(clone, trained, colours):
    answer = Classifier.load(trained / "weights/best.pth").predict(trained / "data/val/cat/0.jpg")
    assert answer.labels == [answer.label]
    outcome = clone.run("tools", "evaluate", colours / "data", weights=trained / "weights/best.pth", report="page.html")
    outcome.fails_with("several labels")


@pytest.mark.parametrize("preset", ["probe", "finetune"])
def test_pretrained_weights_learn_several_labels(clone, no_report, preset):
    write_colours("data", train=96)
    publish("timm-vit")
    named = {"epochs": 2} if preset == "finetune" else {}
    clone.train(preset=preset, pretrained="model", image_size=32, **OWN_SHAPE, **named)
    assert json.loads(Path("weights/results.json").read_text())["val"]["mean_average_precision"] > 0.9
    assert {row["label"] for row in split_in("weights") if row["split"] == "val"} >= {"", "blue", "<green>;blue"}


def test_a_stopped_run_and_two_processes_reach_the_same_weights(clone, colours, no_report, monkeypatch):
    flags = {"data_dir": colours / "data", "epochs": 6}
    assert clone.launch(TORCHRUN, "train", **flags, batch_size=4, output_dir="two").status == 0
    assert_close_runs("two", colours / "weights")
    update, done = Updater.update, []

    def interrupted(*args):
        done.append(True)
        if len(done) == 13:
            signal.raise_signal(signal.SIGINT)
        return update(*args)

    monkeypatch.setattr(Updater, "update", interrupted)
    assert clone.run("train", **flags).status == 130
    clone.train("--resume")
    assert_close_runs("weights", colours / "weights", tolerance=0)


def test_accelerate_bounds_mean_average_precision(clone, colours, quick_timing, monkeypatch):
    monkeypatch.setattr("quickvit.accelerate.search.MIN_SPEEDUP", 0)
    monkeypatch.setattr("quickvit.accelerate.command.MIN_SPEEDUP", 0)
    outcome = clone.run("tools", "accelerate", weights=colours / "weights/best.pth", max_loss=15, out="fast.pth")
    assert "points of mean average precision" in outcome.out, outcome.err
    fast = Checkpoint.load(Path("fast.pth"))
    assert (fast.second_stage, len(fast.task.cutoffs)) == (None, 3)
    scored = clone.run("tools", "evaluate", colours / "data", "--json", weights="fast.pth").records[0]
    assert scored["mean_average_precision"] > 0.85


def test_a_threshold_takes_effect_in_weights_that_have_no_cutoffs_yet(clone, colours):
    assert (
        clone.run(
            "tools", "threshold", COLOURS[0], recall=0.5, weights=colours / "weights/last.pth", out="a.pth"
        ).status
        == 0
    )
    task = Checkpoint.load(Path("a.pth")).task
    assert task.cutoffs[task.rule.label] == task.rule.cutoff
