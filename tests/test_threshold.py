import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binom, norm
from sklearn.metrics import precision_recall_curve
from support import REPO, photo, probabilities, snapshot, write, write_set

from quickvit import Classifier
from quickvit.task import MultiLabel, Rule, SingleLabel
from quickvit.threshold.operating_point import allowed_misses, choose_cutoff, photos_needed


@pytest.mark.parametrize("recall", [0.5, 0.8, 0.95, 0.99])
def test_the_allowed_misses_follow_the_binomial(recall):
    for count in (1, 28, 59, 300, 20_000):
        assert allowed_misses(count, recall) == (binom.cdf(np.arange(count), count, 1 - recall) <= 0.05).sum() - 1
    assert (allowed_misses(photos_needed(recall) - 1, recall), allowed_misses(photos_needed(recall), recall)) == (-1, 0)


@pytest.mark.parametrize("shots", [1, 5])
def test_the_recall_holds_on_new_photos_even_if_val_repeats_each_object(shots):
    rng, held = np.random.default_rng(0), []

    def chances(objects, mean):
        return 1 / (1 + np.exp(-(rng.normal(mean, 1, objects).repeat(shots) + rng.normal(0, 0.2, objects * shots))))

    new = chances(20_000, 1.0)
    for _ in range(300):
        val = np.concatenate([chances(80, 1.0), chances(200, -1.0)])
        cutoff = choose_cutoff(val, np.arange(len(val)) < 80 * shots, np.arange(280).repeat(shots), 0.9)
        held.append(np.mean(new >= cutoff))
    assert np.mean(np.array(held) >= 0.9) > 0.92
    assert np.mean(held) < 0.97


def test_the_recall_holds_where_a_few_large_families_outweigh_many_single_photos():
    rng, held = np.random.default_rng(0), []
    families = np.arange(108).repeat([40] * 8 + [1] * 100)
    for _ in range(200):
        chances = norm.cdf(0.8 * rng.normal(size=108)[families] + 0.6 * rng.normal(size=len(families)))  # uniform
        val = np.concatenate([chances, np.linspace(0, 1, 1000)])
        cutoff = choose_cutoff(val, np.arange(len(val)) < len(families), np.pad(families, (0, 1000)), 0.7)
        held.append(cutoff <= 0.3)
    assert np.mean(held) > 0.92


def test_classes_that_lie_apart_are_cut_in_the_gap():
    val = np.concatenate([np.linspace(0.99, 1, 500), np.linspace(0, 0.01, 50)]).astype(np.float32)
    assert choose_cutoff(val, np.arange(550) < 500, np.arange(550), 0.9) == pytest.approx(0.5, abs=0.01)


def test_a_rule_gives_its_class_from_the_cutoff_up_and_only_then():
    chances = np.array([[0.7, 0.1, 0.2], [0.8, 0.15, 0.05], [0.1, 0.3, 0.6]])
    assert SingleLabel().with_rule(Rule(2, 0.2, 0.9)).answers(chances).tolist() == [2, 0, 2]
    assert SingleLabel().with_rule(Rule(2, 0.9, 0.9)).answers(chances).tolist() == [0, 0, 1]
    assert MultiLabel([0.5] * 3).with_rule(Rule(2, 0.2, 0.9)).applies(chances).sum(axis=1).tolist() == [2, 1, 1]


def test_the_curves_lie_on_scikit_learns():
    rng = np.random.default_rng(0)
    labels, chances = rng.integers(3, size=400), rng.dirichlet(np.ones(3), 400).round(2)
    ours = SingleLabel().scores(list("abc"), [], labels, chances).precision_recall_curve(1, 20)
    precision, recall, _ = precision_recall_curve(labels == 1, chances[:, 1])
    assert len(ours[0]) > 15
    assert set(zip(*np.round(ours, 9), strict=True)) <= set(zip(recall.round(9), precision.round(9), strict=True))


@pytest.fixture(scope="module")
def defects(clone, tmp_path_factory):
    """A third of the defects look like good parts."""
    folder = tmp_path_factory.mktemp("defects")
    for split, count in (("train", 30), ("val", 45), ("test", 45)):
        write(folder / "data", *(f"{split}/good/{number}.jpg" for number in range(2 * count)), tint=0)
        for number in range(count):
            write(folder / "data", f"{split}/=defect/{number}.jpg", tint=int(number % 3 > 0))
    clone.train(data_dir=folder / "data", output_dir=folder / "weights", epochs=4)
    return folder


def test_the_rule_goes_through_infer_evaluate_and_export(clone, defects):
    shutil.copytree(defects / "weights", "weights")
    before, photos = snapshot("weights"), sorted(defects.glob("data/val/=defect/*"))
    outcome = clone.run("tools", "threshold", "=DEFECT", recall=0.9)
    assert snapshot("weights").items() > before.items()
    caught = list(map(int, re.findall(r"caught (\d+) of 45.*false alarms \d+ of 90.*95% interval", outcome.out)))
    assert caught[0] < 36 and caught[1] >= 44 and len(caught) == 4
    assert clone.run("tools", "export", weights="weights/threshold.pth").status == 0
    for model in ("weights/threshold.pth", "weights/threshold.onnx"):
        answers = Classifier.load(model).predict(photos)
        assert sum(answer.label == "=defect" for answer in answers) == caught[1]
        np.testing.assert_allclose(probabilities(model, photos), probabilities("weights/best.pth", photos), atol=1e-4)
        unlikely = next(answer for answer in answers if answer.label == "=defect" and answer.probability < 0.5)
        assert unlikely.labels == ["=defect"] and unlikely.unfamiliar is not None
        assert clone.run("infer", unlikely.path, weights=model).out.startswith(f"{unlikely.path}: =defect")
        scored = clone.run("tools", "evaluate", photos[0].parent, "--json", weights=model)
        assert json.loads(scored.out)["accuracy"] == pytest.approx(caught[1] / 45)
    clone.run("infer", photos[0], weights="weights/threshold.pth", image_size=8).fails_with("threshold")
    clone.run("tools", "accelerate", weights="weights/threshold.pth").fails_with("threshold")
    assert Path("weights/report.html").read_text().count("<polyline") == 4


def test_it_refuses_what_it_cannot_show(clone, defects):
    flags = {"weights": defects / "weights/best.pth", "out": "out.pth"}
    clone.run("tools", "threshold", "=defect", recall=0.95, **flags).fails_with("45 photos", "59", "--recall 0.93")
    clone.run("tools", "threshold", "=defect", recall=95, **flags).fails_with("0.95")
    clone.run("tools", "threshold", "goood", recall=0.9, **flags).fails_with("Did you mean good")
    assert not Path("out.pth").exists()
    shutil.copy(flags["weights"], "out.pth")
    clone.run("tools", "threshold", "good", recall=0.9, **flags).fails_with("would be overwritten")
    flags["out"] = "rule.pth"
    assert [clone.run("tools", "threshold", "=defect", recall=recall, **flags).status for recall in (0.8, 0.9)] == [
        0,
        0,
    ]
    clone.run("tools", "threshold", "good", recall=0.9, **flags).fails_with("would be overwritten")


def test_a_released_cascade_takes_a_rule(clone):
    write_set("data", train=5, val=30)
    shutil.copy(REPO / "tests/released/fast.pth", "fast.pth")
    assert clone.run("tools", "threshold", "dog", recall=0.8, weights="fast.pth").status == 0
    answers = Classifier.load("threshold.pth").predict([photo(seed, tint=1) for seed in range(100)])
    assert sum(answer.label == "dog" for answer in answers) >= 80
