import csv
import json
import signal
from pathlib import Path

import numpy as np
import pytest
from support import snapshot, write, write_set

from quickvit.checkpoint import Checkpoint
from quickvit.metrics.intervals import change_interval
from quickvit.sweep.table import native_size_warning
from quickvit.sweep.variants import DEFAULT_VARIANTS
from quickvit.training.execution import Execution

pytestmark = pytest.mark.usefixtures("no_report", "quick_timing")


def rows():
    with open("weights/sweep/sweep.csv", encoding="utf-8-sig", newline="") as file:
        return {row["variant"]: row for row in csv.DictReader(file)}


def test_a_sweep_from_a_model_with_a_mirror_view_compares_single_views(clone, data):
    clone.train(mirror_view=True, output_dir="first", epochs=1)
    assert clone.run("tools", "sweep", "--variants", "centre", pretrained="first/best.pth", epochs=1).status == 0
    assert not Checkpoint.load(Path("weights/sweep/baseline/best.pth")).architecture.mirror_view


def test_the_table_says_what_each_checkpoint_really_scores(clone):
    write_set("data", train=10, val=3, test=4)
    write("data", *(f"test/cat/hard{number}.jpg" for number in range(9)))
    outcome = clone.run("tools", "sweep", depth=3)
    assert outcome.status == 0, outcome.err
    table = rows()
    assert list(table) == ["baseline", *DEFAULT_VARIANTS]
    assert outcome.out == Path("weights/sweep/sweep.md").read_text()
    assert "ste+distil" in Path("weights/sweep/sweep.svg").read_text()
    for name, row in table.items():
        answers = clone.run("infer", "data/test", "--json", weights=f"weights/sweep/{name}/best.pth").records
        accuracy = np.mean([answer["label"] == Path(answer["path"]).parent.name for answer in answers])
        assert float(row["accuracy"]) == pytest.approx(accuracy)
        assert float(row["change"]) == pytest.approx(accuracy - float(table["baseline"]["accuracy"]))
        assert bool(row["router_overlap"]) == ("distil" in name)
        assert (float(row["gmacs"]) < float(table["baseline"]["gmacs"])) == (name not in ("baseline", "grayscale"))
    assert len({row["accuracy"] for row in table.values()}) > 1
    assert [table[name]["first_tokens"] for name in ("baseline", "smaller", "half-size", "ste")] == [
        "17",
        "10",
        "5",
        "9",
    ]


def test_a_stopped_sweep_goes_on_where_it_was(clone, data, monkeypatch):
    updates = []

    def stop_in_the_second_variant(execution, *args, call=Execution.__call__):
        updates.append(1)
        if len(updates) == 11:
            signal.raise_signal(signal.SIGTERM)
        return call(execution, *args)

    monkeypatch.setattr(Execution, "__call__", stop_in_the_second_variant)
    stopped = clone.run("tools", "sweep", "--variants", "ste", "random+lr=0.01", keep_ratio=0.25, seed=3)
    assert (stopped.status, "same command" in stopped.err) == (130, True)
    baseline = snapshot("weights/sweep/baseline")
    clone.run("tools", "sweep", "--variants", "ste", seed=4, keep_ratio=0.25).fails_with("has seed 3, not 4")
    assert clone.run("tools", "sweep", "--resume").status == 0
    assert len(updates) == 3 * 8 and snapshot("weights/sweep/baseline") == baseline
    assert {name: row["first_tokens"] for name, row in rows().items()} == {
        "baseline": "17",
        "ste": "5",
        "random+lr=0.01": "5",
    }
    assert clone.run("tools", "sweep", "--variants", "merge+untrained", keep_ratio=0.25, seed=3).status == 0
    assert list(rows()) == ["baseline", "ste", "random+lr=0.01", "merge+untrained"]
    for file in Path("weights/sweep").glob("*/last.pth"):
        file.unlink()
    clone.run("tools", "sweep", "--resume", lr=0.1).fails_with("has lr 0.003, not 0.1")
    write("data", "train/cat/new.jpg")
    clone.run("tools", "sweep", "--resume").fails_with("photos have changed")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--variants", "ste", "gumble"], ["Did you mean gumbel"]),
        (["--variants", "mae"], ["variant mae", "Set router"]),
        (["--variants", "merge+prune"], ["not both"]),
        (["--variants", "image_size=10"], ["Use 8 or 12"]),
        (["--variants", "drop-rows"], ["no rows to drop"]),
        (["--variants", "ste+untrained"], ["learn nothing"]),
        (["--variants", "keep_ratio=0.25"], ["without a router"]),
        (["--variants", "data_dir=other"], ["same for all"]),
        (["--variants", "seed=1"], ["needs a test folder"]),
        (["--router", "ste"], ["baseline must see all"]),
        (["--output-dir", "data/out"], ["inside data_dir"]),
        (["--resume"], ["no sweep"]),
    ],
)
def test_a_bad_sweep_is_refused_before_any_work(clone, data, arguments, words):
    clone.run("tools", "sweep", *arguments).fails_with(*words)
    assert not Path("weights").exists()


def test_it_says_when_the_photos_are_too_small(clone, data):
    outcome = clone.run("tools", "sweep", "--variants", "half-size", image_size=80, patch_size=20, epochs=1)
    assert "about 40 real pixels" in outcome.out and "mean nothing" in outcome.out
    assert json.loads(Path("weights/sweep/sweep.json").read_text())["variants"] == ["half-size"]
    assert "look better" in native_size_warning({"baseline": 224, "half-size": 112}, 175)
    assert not native_size_warning({"baseline": 224, "half-size": 112}, 224)
    assert not native_size_warning({"baseline": 224, "ste": 224}, 28)


@pytest.mark.parametrize(("gain", "loss", "photos"), [(0.02, 0.05, 400), (0.001, 0.01, 300), (0.2, 0.2, 40)])
def test_the_interval_of_a_change_holds_the_truth_about_19_times_in_20(gain, loss, photos):
    draws = np.random.default_rng(0).multinomial(photos, [gain, loss, 1 - gain - loss], 2000)
    intervals = np.array([change_interval(gained, lost, photos) for gained, lost, _ in draws])
    assert 0.93 < np.mean((intervals[:, 0] <= gain - loss) & (gain - loss <= intervals[:, 1])) < 0.995
