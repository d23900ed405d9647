"""The fine-tuning recipe: what it finds out, what it chooses, and that the result is an ordinary model."""

import json
import re
from dataclasses import replace
from itertools import repeat
from pathlib import Path

import numpy as np
import pytest
import torch
from backbones import OWN_SHAPE, VARIANTS, publish
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from support import TORCHRUN, history_in, photo, probabilities, set_val_logits, weights_in, write, write_set

from quickvit import Classifier
from quickvit.model.architecture import SIZES, Architecture
from quickvit.pretrained.sources import load_pretrained
from quickvit.processes import ProcessGroup
from quickvit.runtime import Runtime
from quickvit.training.batches import class_shares, epoch_order
from quickvit.transfer import layer_probe, planner, recipe
from quickvit.transfer.discriminant import Discriminant
from quickvit.transfer.head import fit_head

pytestmark = pytest.mark.usefixtures("no_report")
FINETUNE = {"preset": "finetune", "pretrained": "model", **OWN_SHAPE}
KNOWN, NEW = (0.3, 0.8), (0.5, 0.5)  # the accuracies of the middle and of the top
JOB = recipe.Job(Architecture(592, **SIZES["small"]), train=800, val=200, test=0, native_side=400, val_every=5)


@pytest.fixture
def large_photos():
    for split, count in (("train", 12), ("val", 4)):
        for label, name in enumerate(("cat", "dog")):
            Path("data", split, name).mkdir(parents=True)
            for number in range(count):
                photo([label, count, number], (200, 160), tint=label).save(f"data/{split}/{name}/{number}.jpg")


@pytest.fixture
def finding(monkeypatch):
    """Sets what the quick test finds, for each backbone in turn. The budget is small, to keep the runs short."""

    def finding(*accuracies):
        left = list(accuracies)
        monkeypatch.setattr(layer_probe, "layer_accuracies", lambda *_: left.pop(0) if left[1:] else left[0])

    monkeypatch.setattr(recipe, "MIN_PHOTOS", 1)
    publish("timm-vit")
    return finding


def settings_in(folder="weights"):
    return torch.load(Path(folder, "last.pth"))["training"]["settings"]


def test_the_discriminant_equals_scikit_learns():
    torch.manual_seed(0)
    labels = torch.arange(120) % 4
    features = (torch.randn(120, 6) + torch.eye(6)[labels]) @ torch.randn(6, 6) + 3
    weight, bias = Discriminant(features.double(), labels, 4).head(shrinkage=0.25)
    reference = LinearDiscriminantAnalysis("lsqr", shrinkage=0.2).fit(features.double(), labels)  # 0.25 against 1
    ours, theirs = features.double() @ weight.T + bias, torch.tensor(reference.decision_function(features.double()))
    ours, theirs = (logits - logits.mean(dim=1, keepdim=True) for logits in (ours, theirs))
    torch.testing.assert_close(ours / ours.std(), theirs / theirs.std(), atol=1e-4, rtol=0)


def test_with_three_photos_a_class_the_head_sees_through_shared_clutter():
    torch.manual_seed(0)
    means, clutter = torch.randn(60, 32), 2 * torch.randn(4, 32)

    def draw(count):
        labels = torch.arange(60).repeat(count)
        return means[labels] + torch.randn(len(labels), 4) @ clutter + 0.5 * torch.randn(len(labels), 32), labels

    train, (features, labels) = draw(3), draw(5)
    fit_head(head := torch.nn.Linear(32, 60), train, draw(1), balance_classes=False)
    logistic = LogisticRegression(max_iter=1000).fit(*train).score(features, labels)
    assert (head(features).argmax(dim=1) == labels).float().mean() > max(0.9, logistic)


def test_twins_do_not_flatter_the_quick_test(load):
    publish("timm-vit")
    for number in range(60):  # labels that mean nothing, on photos that each have three near copies
        folder = Path("data", "abc"[number % 3])
        folder.mkdir(parents=True, exist_ok=True)
        for copy in range(4):
            brighter = np.asarray(photo(number, (96, 80))) * (0.85 + 0.05 * copy)
            Image.fromarray(brighter.astype(np.uint8)).save(folder / f"{number}-{copy}.png")
    runtime = Runtime.start("cpu", "fp32", ProcessGroup())
    backbone = load_pretrained("model").at_size(16)
    assert max(layer_probe.layer_accuracies(backbone, load("data"), runtime)) < 0.6
    assert min(layer_probe.layer_accuracies(backbone, load(write_set("tinted", train=30, val=5)), runtime)) > 0.8


@given(st.floats(0.3, 50), st.integers(20, 2000), st.integers(100, 50_000))
def test_a_recipe_spends_its_budget_and_more_never_buys_less(times, native_side, train):
    job = replace(JOB, native_side=native_side, train=train, val=train // 4)
    less, more = (recipe.retraining(job, factor * times * job.usual_budget) for factor in (1, 4))
    assert more.grid_size >= less.grid_size and more.frozen_fraction <= less.frozen_fraction
    assert (more.grid_size, more.epochs) > (less.grid_size, less.epochs)
    passes = less.epochs * train * (3 - 2 * less.frozen_fraction) + train + job.val * (1.5 + less.epochs / 5)
    assert passes * job.one_photo(less.grid_size) == pytest.approx(times * job.usual_budget)


def test_small_photos_get_fewer_patches_and_more_epochs():
    small, large = (recipe.retraining(replace(JOB, native_side=side), JOB.usual_budget) for side in (32, 400))
    assert small.grid_size < large.grid_size and small.epochs > 2 * large.epochs


def test_new_photos_train_the_blocks_and_known_ones_only_the_head(clone, large_photos, finding):
    given_weights = load_pretrained("model").model
    for accuracies, is_trained in ((NEW, True), (KNOWN, False)):
        finding(accuracies)
        said = clone.train(**FINETUNE).err
        assert ("train its top" if is_trained else "fit only the head") in said and "should take about" in said
        is_same = torch.equal(
            weights_in("weights/last.pth")["blocks.1.mlp.fc1.weight"], given_weights["blocks.1.mlp.fc1.weight"]
        )
        assert is_same != is_trained


@pytest.mark.parametrize("accuracies", [KNOWN, NEW])
@pytest.mark.parametrize(
    "named", [{"epochs": 3}, {"epochs": 0}, {"lr": 1e-3}, {"lr": None}, {"image_size": 48}, {"frozen_fraction": 0.0}]
)
def test_a_named_setting_is_obeyed(clone, large_photos, finding, accuracies, named):
    finding(accuracies)
    clone.train(**FINETUNE, **named)
    settings = settings_in()
    assert named.items() <= settings.items()
    assert "image_size" in named or bool(settings["epochs"]) == (named != {"epochs": 0})


@pytest.mark.parametrize(
    ("accuracies", "flags", "expected"),
    [
        ([KNOWN, (0.3, 0.9)], {}, "registers"),
        ([KNOWN, (0.3, 0.8)], {}, "model"),
        ([KNOWN, (0.3, 0.9)], {"pretrained": "model"}, "model"),
        ([NEW], {}, "model"),
        ([NEW], {"minutes": 60}, "larger"),
        ([KNOWN], {"minutes": 60}, "registers"),  # the larger one with registers cannot be fetched
    ],
)
def test_a_relative_of_the_presets_backbone_is_taken_where_it_pays(
    clone, large_photos, finding, monkeypatch, accuracies, flags, expected
):
    finding(*accuracies, *[(0.3, 0.9)] * ("minutes" in flags))
    publish("timm-average", "registers")
    publish("timm-vit", "larger")
    relatives = {"with registers": "registers", "larger": "larger", "larger with registers": "gone.pth"}
    monkeypatch.setattr(planner, "RELATIVES", {"model": relatives})
    Path("mine.py").write_text("presets = {'mine': dict(pretrained='model', auto_tune=True, linear_fit=True)}")
    said = clone.train("--check", config="mine.py", preset="mine", **OWN_SHAPE, **flags).err
    assert f"Plan: {expected} at" in said


def test_a_large_named_size_takes_more_time_not_fewer_epochs(clone, large_photos, finding):
    finding(NEW)
    plans = [clone.train("--check", **FINETUNE, **size).err for size in ({}, {"grid_size": 24})]
    assert len({re.search(r"for about ([\d.]+) epochs", plan)[1] for plan in plans}) == 1


def test_epochs_that_are_added_to_a_head_only_plan_are_gentle(clone, large_photos, finding):
    finding(KNOWN)
    clone.train(**FINETUNE)
    clone.train("--resume", epochs=1)
    assert torch.equal(weights_in("weights/last.pth")["cls_token"], load_pretrained("model").model["cls_token"])
    assert settings_in()["lr"] < 1e-3


@pytest.mark.parametrize(("mistakes", "best_epoch"), [(1, 1), (4, 0)])
def test_retrained_weights_lose_to_the_head_only_beyond_chance(
    clone, large_photos, finding, monkeypatch, mistakes, best_epoch
):
    finding(NEW)
    answers = torch.eye(2)[[1] * mistakes + [0] * (4 - mistakes) + [1] * 4]
    set_val_logits(monkeypatch, repeat(answers))
    clone.train(**FINETUNE, epochs=1)
    assert history_in("weights")[0]["val_accuracy"] == 1
    assert json.loads(Path("weights/results.json").read_text())["best_epoch"] == best_epoch


def test_the_plan_is_the_same_every_time_and_is_resumed(clone, large_photos, finding, monkeypatch):
    finding(NEW)
    for name in ("first", "second"):
        clone.train(**FINETUNE, output_dir=name)
    torch.testing.assert_close(weights_in("first/last.pth"), weights_in("second/last.pth"), atol=0, rtol=0)
    finding(KNOWN)
    before = settings_in("first")
    assert "Plan:" not in clone.train("--resume", **FINETUNE, output_dir="first", epochs=9).err
    assert settings_in("first") == before | {"epochs": 9}


@pytest.mark.parametrize("layout", ["timm-registers", "timm-average-no-cls"])
def test_the_result_shows_attention_and_exports(clone, data, layout):
    assert layout in VARIANTS
    publish(layout)
    clone.train(**FINETUNE, epochs=1, grid_size=3)
    photos = sorted(data.glob("val/*/*"))
    assert clone.run("infer", photos[0], "--attention", "maps").status == 0
    for flags, tolerance in (([], 1e-4), (["--int8"], 0.05)):
        outcome = clone.run("tools", "export", *flags, out=f"{tolerance}.onnx")
        assert outcome.status == 0, outcome.err
        expected = probabilities("weights/best.pth", photos)
        np.testing.assert_allclose(probabilities(f"{tolerance}.onnx", photos), expected, atol=tolerance)


def test_two_processes_agree_on_a_plan_and_on_its_epochs(clone, data):
    publish("timm-vit")
    outcome = clone.launch(TORCHRUN, "train", **FINETUNE, minutes=0.01, lr=1e-4)
    assert outcome.status == 0, outcome.err
    assert outcome.err.count("Plan:") == 1
    assert Classifier.load("weights/best.pth").predict(data / "val/dog/0.jpg").label == "dog"


def test_a_sweep_gives_every_variant_the_baselines_plan(clone, large_photos, finding, quick_timing):
    finding(KNOWN)
    outcome = clone.run("tools", "sweep", "--variants", "grayscale", **FINETUNE)
    assert outcome.status == 0, outcome.err
    baseline, variant = (settings_in(f"weights/sweep/{name}") for name in ("baseline", "grayscale"))
    assert baseline["epochs"] and {key for key in baseline if baseline[key] != variant[key]} == {
        "grayscale",
        "output_dir",
    }
    assert clone.run("tools", "sweep", "--variants", "grayscale", **FINETUNE).err.count("already done") == 2
    clone.run("tools", "sweep", minutes=1).fails_with("equal epochs")


def test_layer_decay_slows_each_block_more_than_the_next(clone, data, trained):
    flags = {"pretrained": trained / "weights/best.pth", "data_dir": trained / "data", "warmup_fraction": 0}
    clone.train(**flags, epochs=0.01, layer_decay=0.5, weight_decay=0, lr=1e-3)  # Adam's first step is the lr
    before, after = weights_in(flags["pretrained"]), weights_in("weights/last.pth")
    names = ["head.weight", "blocks.1.mlp.fc1.weight", "blocks.0.mlp.fc1.weight", "pos_embed"]
    steps = [(after[name] - before[name]).abs().max().item() for name in names]
    assert steps == pytest.approx([1e-3, 1e-3, 5e-4, 2.5e-4], rel=0.01)


def test_a_balanced_loss_samples_halfway_and_leaves_no_favourite(clone, load):
    for split, common, rare in (("train", 64, 4), ("val", 4, 4)):  # the photos do not tell the classes apart
        write(
            "data", *(f"{split}/common/{n}.jpg" for n in range(common)), *(f"{split}/rare/{n}.jpg" for n in range(rare))
        )
    train, settings = load("data").train, clone.settings(balanced_loss=True)
    assert class_shares(train, settings) == pytest.approx([0.8, 0.2])
    repeats = np.bincount(epoch_order(train, settings, np.random.default_rng(0)), minlength=68)
    assert set(repeats[train.labels == 0]) == {0, 1} and set(repeats[train.labels == 1]) <= {3, 4}

    def chance_of_rare(**flags):
        clone.train(epochs=6, image_size=4, embed_dim=2, num_heads=1, lr=0.05, label_smoothing=0, **flags)
        return probabilities("weights/last.pth", sorted(Path("data").glob("val/*/*")))[:, 1].mean()

    assert chance_of_rare() < 0.15 and 0.35 < chance_of_rare(balanced_loss=True) < 0.65


def test_val_every_skips_validations_but_never_the_last(clone, data):
    said = clone.train(epochs=5, val_every=2).err
    assert [row["epoch"] for row in history_in("weights")] == [2, 4, 5]
    assert len(re.findall(r"^epoch \d/5", said, re.MULTILINE)) == 5
    assert json.loads(Path("weights/results.json").read_text())["best_epoch"] in (2, 4, 5)
