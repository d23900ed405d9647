import math
import sys
from pathlib import Path

import pytest
import torch
from support import SPEEDRUN, history_in, snapshot, weights_in, write_set
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from quickvit.model.architecture import Architecture
from quickvit.model.vit import VisionTransformer
from quickvit.processes import ProcessGroup
from quickvit.runtime import Runtime
from quickvit.training.execution import Execution
from quickvit.training.objective import Objective
from quickvit.training.optimizer import freeze, make_optimizer
from quickvit.training.schedule import learning_rate


@pytest.fixture
def updates(no_report):
    """The learning rates and the gradient at each update."""
    seen = []

    def record(optimizer, *_):
        gradient = torch.cat([p.grad.flatten() for group in optimizer.param_groups for p in group["params"]])
        seen.append(([group["lr"] for group in optimizer.param_groups], gradient))

    with register_optimizer_step_pre_hook(record):
        yield seen


def test_a_run_learns_and_leaves_its_files(trained):
    folder = trained / "weights"
    history = history_in(folder)
    assert [row["epoch"] for row in history] == [1, 2, 3]
    assert {"train_loss", "val_loss", "val_accuracy", "lr", "images_per_second"} <= history[0].keys()
    assert history[-1]["val_accuracy"] > 0.9
    assert {"best.pth", "last.pth", "samples.png", "report.html"} <= {path.name for path in folder.iterdir()}
    best = torch.load(folder / "best.pth", weights_only=True)
    assert (best["format_version"], best["classes"], best["training"]) == (2, ["bird", "cat", "dog"], None)


def test_32_twice_equals_64_with_a_ragged_last_group(clone, updates):
    write_set("data", train=52, val=2)  # 64, then 32 + 8
    clone.train(batch_size=64, max_grad_norm=None)
    clone.train(batch_size=32, accumulation_steps=2, max_grad_norm=None, output_dir="halves")
    assert len(updates) == 8
    torch.testing.assert_close(updates[:4], updates[4:], atol=1e-5, rtol=1e-3)
    whole, halves = ([row["train_loss"] for row in history_in(folder)] for folder in ("weights", "halves"))
    assert whole == pytest.approx(halves, abs=1e-5)
    assert whole[0] == pytest.approx(math.log(2), abs=0.05)  # a mean over photos, also in the short group


def test_the_schedule_reaches_every_parameter_group(clone, data, updates):
    clone.train(epochs=5, lr=0.01)
    rates = [learning_rate(update, 20, 0.01, 0.1) for update in range(20)]
    assert [lrs for lrs, _ in updates] == [[rate, rate] for rate in rates]


def test_the_schedule_equals_pytorchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=3e-4)
    schedulers = torch.optim.lr_scheduler
    parts = [schedulers.LinearLR(optimizer, 1e-6 / 3e-4, total_iters=10), schedulers.CosineAnnealingLR(optimizer, 90)]
    theirs = schedulers.SequentialLR(optimizer, parts, [10])
    for update in range(100):
        assert learning_rate(update, 100, 3e-4, 0.1) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


def test_gradients_are_clipped(clone, data, updates):
    clone.train(max_grad_norm=0.01)
    assert max(gradient.norm() for _, gradient in updates) == pytest.approx(0.01, rel=1e-3)


def groups_by_name(frozen_blocks=0):
    model = VisionTransformer(Architecture(16, 4, 16, 2, 2, layer_scale=True), 2)
    freeze(model, frozen_blocks)
    optimizer = make_optimizer(model, "adamw", 0.05, Runtime.start("cpu", "fp32", ProcessGroup()))
    groups = {p: group for group in optimizer.param_groups for p in group["params"]}
    return {name: groups[parameter] for name, parameter in model.named_parameters() if parameter in groups}


def test_only_weight_matrices_decay():
    groups = groups_by_name()
    decayed = {name.split(".")[-2] for name, group in groups.items() if group["weight_decay"]}
    assert decayed == {"proj", "qkv", "fc1", "fc2", "head"}
    assert not any(groups[name]["weight_decay"] for name in ("cls_token", "pos_embed", "head.bias", "norm.weight"))


def test_freezing_takes_the_embeddings_and_the_first_blocks():
    trained = groups_by_name(frozen_blocks=1)
    assert {name[:8] for name in trained} == {"blocks.1", "norm.wei", "norm.bia", "head.wei", "head.bia"}


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("std", [0.02, 1.0])
def test_positions_start_at_the_set_size(clone, data, std):
    clone.train(position_std=std, lr=1e-9, epochs=1)
    weights = weights_in("weights/last.pth")
    assert weights["pos_embed"].std() == pytest.approx(std, rel=0.15)
    assert weights["cls_token"].abs().max() < 1e-6


@pytest.mark.usefixtures("no_report")
def test_fp16_trains_with_a_scaler(clone, data):
    clone.train(precision="fp16", epochs=6)
    assert history_in("weights")[-1]["val_accuracy"] == 1
    assert 1 < torch.load("weights/last.pth")["training"]["scaler"]["scale"] <= 65536


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("recipe", [{}, SPEEDRUN])
def test_a_step_reads_nothing_back_from_the_device(clone, data, monkeypatch, recipe):
    operations = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            operations.add(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    def recorded(execution, *args, call=Execution.__call__):
        with Recorder():
            return call(execution, *args)

    monkeypatch.setattr(Execution, "__call__", recorded)
    clone.train(epochs=1, accumulation_steps=2, dropout=0.1, drop_path=0.1, patch_dropout=0.5, **recipe)
    assert "_fused_adamw_" in operations
    assert not operations & {"_local_scalar_dense", "item", "nonzero", "is_nonzero"}


@pytest.mark.usefixtures("no_report")
def test_a_diverging_run_stops_and_saves_nothing_non_finite(clone, data):
    clone.run("train", lr=1e30, epochs=30, save_minutes=0).fails_with("no longer finite", "lr")
    for path in Path("weights").glob("*.pth"):
        assert all(value.isfinite().all() for value in weights_in(path).values())


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("as_on_mps", [False, True])
def test_one_non_finite_batch_is_skipped(clone, data, monkeypatch, optimizer, as_on_mps):
    def ignore_the_flag(*args, found_inf, real=torch._fused_adamw_, **options):
        real(*args, **options)

    if as_on_mps:
        monkeypatch.setattr(torch, "_fused_adamw_", ignore_the_flag)
        monkeypatch.setattr("quickvit.training.optimizer.IGNORES_FOUND_INF", ["cpu"])
    poison = iter([1, math.nan])
    monkeypatch.setattr(Objective, "forward", lambda *args, real=Objective.forward: real(*args) * next(poison, 1))
    clone.train(epochs=6, optimizer=optimizer)
    assert history_in("weights")[-1]["val_accuracy"] == 1


@pytest.mark.usefixtures("no_report")
def test_an_earlier_run_is_set_aside_only_after_the_checks(clone, data):
    assert "--preset probe" in clone.train().err
    before = snapshot("weights")
    clone.run("train", data_dir="gone").fails_with("gone")
    clone.train("--check", seed=1)
    assert snapshot("weights").items() >= before.items()
    clone.train(seed=1)
    (archive,) = Path("weights").glob("20*")
    assert {Path("weights", path.name): content for path, content in snapshot(archive).items()} == before


def test_training_finishes_without_the_reports_packages(clone, data, monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert "Skipped the report: it needs jinja2" in clone.train().err
    assert Path("weights/best.pth").exists()


@pytest.mark.usefixtures("no_report")
def test_tensorboard(clone, data):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    clone.train("--tensorboard")
    logged = EventAccumulator("weights/tensorboard").Reload().Scalars("val_loss")
    assert [event.value for event in logged] == pytest.approx([row["val_loss"] for row in history_in("weights")])
