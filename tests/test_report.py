import json
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.calibration import calibration_curve
from support import slashed, write, write_set

from quickvit.task import SingleLabel
from quickvit.training.calibration import fit_temperature


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.integers(0, 10**6), st.integers(6, 12), st.integers(3, 200))
def test_metrics_equal_scikit_learns(seed, classes, count):
    rng = np.random.default_rng(seed)
    labels, probabilities, every = (
        rng.integers(classes, size=count),
        rng.dirichlet([0.3] * classes, count),
        range(classes),
    )
    scores, said = SingleLabel().scores(list(map(str, every)), [], labels, probabilities), probabilities.argmax(axis=1)
    assert scores.score == pytest.approx(metrics.accuracy_score(labels, said))
    assert scores.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(labels, said))
    assert scores.top5_accuracy == pytest.approx(metrics.top_k_accuracy_score(labels, probabilities, k=5, labels=every))
    precision, recall, _, support = metrics.precision_recall_fscore_support(
        labels, said, labels=every, average=None, zero_division=np.nan
    )
    np.testing.assert_allclose([scores.precision, scores.recall, scores.support], [precision, recall, support])
    matrix = metrics.confusion_matrix(labels, said, labels=every)
    assert set(scores.confusions()) == {(*cell, matrix[*cell]) for cell in np.argwhere(matrix)}
    assert scores.interval == pytest.approx(
        binomtest(int(matrix.trace()), count).proportion_ci(method="wilson"), abs=1e-6
    )
    accuracy, confidence = calibration_curve(labels == said, probabilities.max(axis=1), n_bins=10, strategy="uniform")
    np.testing.assert_allclose(scores.calibration()[1:], [confidence, accuracy])


@pytest.mark.parametrize("temperature", [0.5, 1.0, 2.5])
def test_the_temperature_is_recovered(temperature):
    torch.manual_seed(0)
    logits = 2 * torch.randn(5000, 10)
    labels = torch.distributions.Categorical(logits=logits).sample()
    assert fit_temperature(logits * temperature, labels) == pytest.approx(temperature, rel=0.05)


def test_a_tiny_perfect_or_hopeless_val_set_cannot_wreck_the_temperature():
    labels = torch.tensor([0, 1, 0, 1])
    logits = 2 * torch.eye(2)[labels]
    assert 0.8 < fit_temperature(logits, labels) < 1.25
    assert fit_temperature(logits.repeat(5000, 1), labels.repeat(5000)) >= 0.25
    assert fit_temperature(-50 * logits, labels) <= 4


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.mark.posix("Windows allows no < in a name")
def test_hostile_names_stay_text_in_a_self_contained_report(clone):
    names = ["<script>alert(1)", '"><i onclick=x>', "猫 {{7*7}}"]
    write_set("data", names)
    write("data", f"val/{names[0]}/<iframe src=x>.jpg", tint=1)  # a sure mistake, so its name is shown
    clone.train(epochs=5)
    assert clone.run("tools", "evaluate", "data/val").status == 0
    for page in (Page("weights/report.html"), Page("weights/evaluation.html")):
        assert all(name in page.text for name in [*names, "<iframe src=x>.jpg"])
        assert not page.tags & {"script", "i", "iframe", "link"}
        sources = [value for name, value in page.attributes if name in ("src", "href", "onclick")]
        assert len(sources) >= 8 and all(source.startswith("data:image/") for source in sources)


def test_evaluate_agrees_with_training_and_matches_classes_by_name(clone, trained):
    flags = {"weights": trained / "weights/best.pth", "report": "out.html"}
    (result,) = clone.run("tools", "evaluate", trained / "data/test", "--json", **flags).records
    expected = json.loads((trained / "weights/results.json").read_text())["test"]
    assert (result["accuracy"], result["images"]) == (expected["accuracy"], 12)
    assert result["images_per_second"] > 0

    shutil.copytree(trained / "data/val/dog", "some/Dog")
    assert clone.run("tools", "evaluate", "some", "--json", **flags).records[0]["accuracy"] == 1
    write("some", "fox/1.jpg")
    clone.run("tools", "evaluate", "some", **flags).fails_with("class fox")


def test_the_interval_of_the_best_of_many_epochs_still_holds_the_truth():
    rng, labels = np.random.default_rng(0), np.zeros(10, int)
    bests = rng.binomial(10, 0.5, (500, 30)).max(axis=1)
    scores = [
        SingleLabel().scores(["a", "b"], [], labels, np.eye(2)[(np.arange(10) >= best) * 1], 30) for best in bests
    ]
    assert np.mean([each.interval[0] <= 0.5 for each in scores]) > 0.95
    assert np.mean([replace(each, candidates=1).interval[0] <= 0.5 for each in scores]) < 0.8
    assert "best of 30 epochs" in str(scores[0])


def test_a_test_set_far_under_val_is_shown_and_pointed_at(clone):
    write_set("data", train=15, val=20)
    write("data", *(f"test/{name}/{number}.jpg" for name in ("cat", "dog") for number in range(20)), tint=0)
    outcome = clone.train(epochs=4)
    assert "best of 4 epochs" in outcome.out.splitlines()[0] and "best of" not in outcome.out.splitlines()[1]
    page = Path("weights/report.html").read_text()
    for text in (outcome.err, page):
        assert "Test is 50 points under val" in text and "Class dog falls most" in text
    assert "data/test/dog" in slashed(page[page.index("On test") :])
