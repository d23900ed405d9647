import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from sklearn.covariance import EmpiricalCovariance
from support import REPO, photo, write, write_set

from quickvit import Classifier
from quickvit.model.familiarity import Familiarity, Observation, evidence
from quickvit.training.familiarity import SHRINKAGE, companions, fit_familiarity

NOISE = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
STRANGERS = [Image.new("RGB", (40, 40), colour) for colour in ("black", "white", "grey")] + [Image.fromarray(NOISE)]


def draw(count, seed, shift=0.0, copies=1):
    generator = torch.Generator().manual_seed(seed)
    descriptors = torch.randn(count, 2, 24, generator=generator) * torch.linspace(0.2, 2, 24) + shift
    logits = torch.randn(count, 5, generator=generator)
    return Observation(logits.repeat(copies, 1), descriptors.repeat(copies, 1, 1))


def fitted(val, families):
    return fit_familiarity(val, families, val.descriptors[:0], is_multi_label=False)


def test_the_distance_is_scikit_learns_mahalanobis():
    val, new = draw(100, 0), draw(5, 1)
    fit, reference = fitted(val, np.arange(100)), EmpiricalCovariance().fit(val.descriptors[:, 1])
    shrunk = reference.covariance_ + SHRINKAGE * reference.covariance_.diagonal().mean() * np.eye(24)
    reference.precision_ = np.linalg.inv(shrunk)
    ours = evidence(new, fit["centres"], fit["whitening"])[:, 1].exp()
    np.testing.assert_allclose(ours, reference.mahalanobis(new.descriptors[:, 1]), rtol=1e-3)


@pytest.mark.parametrize(("count", "copies"), [(300, 1), (20, 1), (30, 6)])
def test_about_three_in_a_hundred_familiar_photos_are_marked_even_if_val_is_small_or_repeats(count, copies):
    models = [
        Familiarity(fitted(draw(count, seed, copies=copies), np.tile(np.arange(count), copies))) for seed in range(20)
    ]
    assert 0.005 < np.mean([model(draw(2000, 99)).float().mean() for model in models]) < 0.04
    assert all(model(draw(50, 98, shift=4.0)).all() for model in models)


def test_a_val_of_one_photo_gives_finite_limits():
    assert all(value.isfinite().all() for value in fitted(draw(1, 0), np.zeros(1, int)).values())


def test_training_photos_stand_in_for_the_classes_that_val_lacks(load):
    write_set("data", train=80, val=70)
    write("data", *(f"train/rare/{number}.jpg" for number in range(9)))
    data = load()
    assert data.train.labels[companions(data.train, data.val)].tolist() == [2] * 9


@pytest.fixture(scope="module")
def weights(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("familiar")
    write_set(folder / "data", train=60, val=60)
    clone.train(data_dir=folder / "data", output_dir=folder, embed_dim=32, depth=3, epochs=3)
    return folder / "best.pth"


def test_every_interface_marks_strangers_and_few_of_its_own(clone, weights):
    assert clone.run("tools", "export", weights=weights, out="model.onnx").status == 0
    own = [photo(seed, tint=seed % 2) for seed in range(200)]
    STRANGERS[0].save("black.png")
    own[0].save("own.png")
    for model in (weights, "model.onnx"):
        classifier = Classifier.load(model)
        assert [answer.unfamiliar for answer in classifier.predict(STRANGERS[:2])] == [True, True]
        assert sum(answer.unfamiliar for answer in classifier.predict(own)) <= 12
        lines = clone.run("infer", "black.png", "own.png", weights=model, csv="answers.csv").out.splitlines()
        assert ["unfamiliar" in line for line in lines] == [True, False]
        with open("answers.csv", encoding="utf-8-sig") as file:
            assert [row["unfamiliar"] for row in csv.DictReader(file)] == ["true", "false"]
        assert json.loads(clone.run("infer", "black.png", "--json", weights=model).out)["unfamiliar"] is True
    pixels = np.stack([classifier.view.pixels(path) for path in ("black.png", "own.png")])
    assert onnxruntime.InferenceSession("model.onnx").run(["unfamiliar"], {"pixels": pixels})[0].tolist() == [
        True,
        False,
    ]


@pytest.mark.parametrize("name", ["best.pth", "fast.pth", "model.onnx"])
def test_a_released_model_says_that_it_cannot_tell(clone, name):
    shutil.copy(REPO / "tests/released" / name, name)
    write(".", "one.jpg")
    outcome = clone.run("infer", "one.jpg", "--json", weights=name)
    assert outcome.records[0]["unfamiliar"] is None
    assert "cannot tell which photos are unfamiliar" in outcome.err


def test_another_image_size_gives_no_mark_since_the_limit_would_not_hold(weights):
    assert Classifier.load(weights, image_size=16).predict(STRANGERS[0]).unfamiliar
    assert Classifier.load(weights, image_size=8).predict(STRANGERS[0]).unfamiliar is None


def test_an_accelerated_model_and_its_export_have_limits_of_their_own(clone, weights, quick_timing, monkeypatch):
    monkeypatch.setattr("quickvit.accelerate.search.MIN_SPEEDUP", 0)
    monkeypatch.setattr("quickvit.accelerate.command.MIN_SPEEDUP", 0)
    assert clone.run("tools", "accelerate", weights=weights, max_loss=10, out="fast.pth").status == 0
    assert clone.run("tools", "export", weights="fast.pth").status == 0
    for model in map(Classifier.load, (Path("fast.pth"), Path("fast.onnx"))):
        assert model.predict(STRANGERS[0]).unfamiliar
        assert sum(answer.unfamiliar for answer in model.predict([photo(n, tint=n % 2) for n in range(200)])) <= 12
