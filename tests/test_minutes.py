"""Runs that fit themselves to a time. The clock here is a made-up one, which only the work moves on."""

import re
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from backbones import OWN_SHAPE, publish
from support import SPEEDRUN, history_in, photo, weights_in

from quickvit.checkpoint import Checkpoint
from quickvit.model.vit import VisionTransformer
from quickvit.training.loop import Updater

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def clock(monkeypatch):
    """A patch takes `cost` seconds, or three times that in training."""

    class Clock:
        now, cost = 0.0, 2e-3

    embed = VisionTransformer.embed

    def slow_embed(model, images):
        tokens = embed(model, images)
        if tokens.dtype != torch.float64:  # not the fingerprint's toy
            Clock.now += Clock.cost * tokens.shape[0] * tokens.shape[1] * (3 if model.training else 1)
        return tokens

    monkeypatch.setattr(VisionTransformer, "embed", slow_embed)
    monkeypatch.setattr("quickvit.training.forecast.FINISHING_SECONDS", 0)
    for name in ("monotonic", "perf_counter"):
        real = getattr(time, name)
        monkeypatch.setattr(time, name, lambda real=real: Clock.now + real() / 1000)
    return Clock


@pytest.mark.parametrize("recipe", [{}, SPEEDRUN], ids=["plain", "growing"])
@pytest.mark.parametrize("minutes", [0.5, 1.3])
def test_a_run_ends_on_time_with_its_schedule_complete(clone, data, clock, recipe, minutes):
    clone.train(minutes=minutes, **recipe)
    assert clock.now == pytest.approx(60 * minutes, rel=0.1)
    assert history_in("weights")[-1]["lr"] < 0.01 * 3e-3


@pytest.mark.parametrize("change", [0.5, 1.6])
def test_a_run_ends_on_time_though_the_machine_changes_speed(clone, data, clock, monkeypatch, change):
    update, cost = Updater.update, clock.cost

    def drifting(*args):
        clock.cost = cost * (change if clock.now > 15 else 1)
        return update(*args)

    monkeypatch.setattr(Updater, "update", drifting)
    clone.train(minutes=1)
    assert clock.now == pytest.approx(60, rel=0.03)
    assert history_in("weights")[-1]["lr"] < 0.01 * 3e-3


def test_speedrun_sizes_itself_to_its_minutes_but_for_what_is_named(clone, clock, monkeypatch):
    for tint, name in enumerate(["a", "b"]):
        Path("data", name).mkdir(parents=True)
        for number in range(8):
            photo([tint, number], (128, 128), tint).save(f"data/{name}/{number}.png")
    monkeypatch.setattr("quickvit.speedrun.planner.ENOUGH_EPOCHS", 3)

    def planned(minutes, **flags):
        clone.train(preset="speedrun", minutes=minutes, **flags)
        return Checkpoint.load(Path("weights/last.pth")).training["settings"]

    assert planned(0.05)["image_size"] == 64
    assert planned(0.6)["image_size"] > 64
    named = planned(0.25, image_size=80, jitter=0.33)
    assert (named["image_size"], named["embed_dim"], named["jitter"]) == (80, 128, 0.33)
    assert "Plan" not in clone.train("--resume", epochs=named["epochs"] + 1).err


def test_a_probe_spends_its_minutes_on_pixels(clone, data, clock):
    publish("timm-average-no-cls", img_size=256)
    sizes = []
    for minutes in (0.15, 3):
        said = clone.train(preset="probe", pretrained="model", minutes=minutes, **OWN_SHAPE).err
        sizes.append(re.search(r"Plan: model at (\d+) px; fit only the head", said)[1])
    assert int(sizes[0]) < 160 and sizes[1] == "256"  # at most the size that the backbone was made for
    assert "at 32 px" in clone.train(preset="probe", pretrained="model", minutes=3, image_size=32, **OWN_SHAPE).err


def test_every_run_says_how_long_it_will_take(clone, data, clock):
    said = clone.train(epochs=10).err
    assert int(re.search(r"should take about (\d+) seconds", said)[1]) == pytest.approx(clock.now, rel=0.15)
    assert said.index("should take") < said.index("epoch 1/")


@pytest.mark.parametrize("recipe", [{"dropout": 0.1}, SPEEDRUN], ids=["plain", "growing"])
def test_the_rehearsal_leaves_no_trace(clone, data, clock, recipe, monkeypatch):
    monkeypatch.setattr("quickvit.training.pacing.DRIFT_SHARE", 1)  # so that the first plan stands
    said = clone.train(output_dir="rehearsed", minutes=0.3, **recipe).err
    clone.train(epochs=re.search(r"for ([\d.]+) epochs", said)[1], **recipe)
    torch.testing.assert_close(weights_in("weights/last.pth"), weights_in("rehearsed/last.pth"), atol=0, rtol=0)


def test_a_resumed_run_keeps_its_plan_on_a_slower_machine(clone, data, clock, monkeypatch):
    clock.cost = 4e-3
    clone.train(minutes=0.5, output_dir="whole")
    update, real_updates = Updater.update, []

    def interrupted(updater, batch, lr):
        real_updates.extend([lr] * bool(lr))
        if lr and len(real_updates) == 6:
            signal.raise_signal(signal.SIGINT)
        return update(updater, batch, lr)

    monkeypatch.setattr(Updater, "update", interrupted)
    assert clone.run("train", minutes=0.5).status == 130
    shutil.copytree("weights", "other")
    clock.cost *= 5
    clone.train("--resume")
    torch.testing.assert_close(weights_in("weights/last.pth"), weights_in("whole/last.pth"), atol=0, rtol=0)
    clone.run("train", "--resume", output_dir="other", minutes=2).fails_with("minutes has changed")


def test_a_part_of_an_epoch_is_a_shorter_last_one(clone, data, monkeypatch):
    update, sizes = Updater.update, []
    monkeypatch.setattr(Updater, "update", lambda *args: sizes.extend([len(args[1])] * bool(args[2])) or update(*args))
    assert "epoch 2/2" in clone.train(epochs=1.5).err
    assert sizes == [8, 8, 8, 6, 8, 8]
    assert history_in("weights")[-1]["lr"] < 0.15 * 3e-3


def test_a_run_that_is_cut_short_between_validations_is_still_scored(clone, data, monkeypatch):
    update, done = Updater.update, []

    def interrupted(*args):
        done.append(True)
        if len(done) == 10:
            signal.raise_signal(signal.SIGINT)
        return update(*args)

    monkeypatch.setattr(Updater, "update", interrupted)
    assert clone.run("train", epochs=8, val_every=5).status == 130
    assert "best.pth is from epoch 2" in clone.train("--resume", epochs=2).err


def test_too_few_minutes_and_minutes_beside_epochs_are_named(clone, data):
    clone.run("train", minutes=1, epochs=3).fails_with("minutes decides the number of epochs")
    Path("mine.py").write_text("presets = {'timed': dict(minutes=60)}")
    assert "epoch 1/1" in clone.train(config="mine.py", preset="timed", epochs=1).err
    assert "too few" in clone.train(minutes=1e-4).err
    assert Path("weights/best.pth").exists()
