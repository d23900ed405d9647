"""Each cheaper model trains, resumes, infers, shows attention and exports like the plain one."""

import json
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import history_in, photo, probabilities, weights_in, write_set
from torchvision.transforms.v2 import functional as reference

from quickvit.checkpoint import Checkpoint
from quickvit.data.normalise import Normalise, channels_first
from quickvit.data.preprocess import Preprocessing
from quickvit.model.architecture import Architecture
from quickvit.model.factory import create_model
from quickvit.routing.reconstruction import MaeObjective
from quickvit.task import SingleLabel
from quickvit.training.execution import Execution

pytestmark = pytest.mark.usefixtures("no_report")
VARIANTS = {
    "saliency": {"router": "saliency", "mae_weight": 1},
    "centre": {"router": "centre"},
    "gumbel": {"router": "gumbel", "keep_ratio": 0.25},
    "random": {"router": "random", "mae_weight": 1, "grayscale": True},
    "ste": {"router": "ste", "mae_weight": 1, "router_epochs": 2, "image_size": 12, "drop_rows_from": 20},
    "merge": {"merge_tokens": 4, "depth": 3},
    "prune": {"prune_keep": 0.5, "depth": 3},
}
PLAIN = Preprocessing(16, 0.875, None, (0.5,) * 3, (0.25,) * 3)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_does_all_that_the_plain_model_does(clone, data, trained, monkeypatch, name):
    flags = VARIANTS[name] | {"accumulation_steps": 2, "epochs": 3}
    flags |= {"teacher": trained / "weights/best.pth"} if "router_epochs" in flags else {}
    clone.train(**flags, output_dir="whole")
    with monkeypatch.context() as patch:
        patch.setattr(
            Execution, "__call__", lambda *a, call=Execution.__call__: signal.raise_signal(signal.SIGTERM) or call(*a)
        )
        assert clone.run("train", **flags).status == 130
    assert "Teacher" not in clone.train("--resume").err
    torch.testing.assert_close(weights_in("weights/last.pth"), weights_in("whole/last.pth"), atol=0, rtol=0)
    assert not any("mask_token" in key for key in weights_in("weights/best.pth"))

    photos, best = sorted(data.glob("val/*/*")), Checkpoint.load(Path("weights/best.pth"))
    expected = probabilities("weights/best.pth", photos)
    loss = torch.nn.functional.cross_entropy(best.temperature * torch.tensor(expected).log(), torch.arange(10) // 5)
    epoch = json.loads(Path("weights/results.json").read_text())["best_epoch"]
    assert loss == pytest.approx(history_in("weights")[epoch - 1]["val_loss"], abs=2e-3)

    assert clone.run("infer", photos[0], "--rollout", attention="out", patches="out", image_size=24).status == 0
    assert {path.name for path in Path("out").iterdir()} == {"0.attention.png", "0.patches.png"}
    exports = [([], 1e-4), (["--int8"], 0.05), (["--fp16"], 0.03)]
    for kind, tolerance in exports[: {"merge": 3, "prune": 2}.get(name, 1)]:
        outcome = clone.run("tools", "export", *kind, out="model.onnx")
        assert outcome.status == 0, outcome.err
        np.testing.assert_allclose(probabilities("model.onnx", photos), expected, atol=tolerance)


@pytest.mark.parametrize("router", ["gumbel", "ste"])
@pytest.mark.parametrize("loss", ["classification", "mae"])
def test_each_loss_alone_gives_the_router_a_gradient(clone, router, loss):
    torch.manual_seed(0)
    model = create_model(Architecture(16, 4, 16, 3, 2, router=router, keep_ratio=0.5), 2)
    objective = MaeObjective(model, SingleLabel(), clone.settings(router=router, mae_weight=1).training)
    images = torch.randn(4, 3, 16, 16)
    if loss == "mae":
        objective.classify_and_redraw(images)[1].sum().backward()
        assert [block.attn.qkv.weight.grad is not None for block in model.blocks] == [True, True, False]
    else:
        torch.nn.functional.cross_entropy(model(images), torch.tensor([0, 1, 0, 1])).backward()
    assert all(model.router.scorer[layer].weight.grad.abs().max() > 1e-7 for layer in (0, 1, 3))
    objective.eval()
    torch.testing.assert_close(objective.classify_and_redraw(images)[0], model(images))


def test_the_mae_loss_falls_to_a_tenth_and_trains_its_decoder(clone, data, monkeypatch):
    seen = []

    def spy(objective, *batch, forward=MaeObjective.forward):
        seen.append((objective.mae_weight.item(), objective.decoder.draw[1].weight.sum().item()))
        return forward(objective, *batch)

    monkeypatch.setattr(MaeObjective, "forward", spy)
    clone.train(router="ste", mae_weight=2, epochs=5)
    weights, decoders = zip(*seen, strict=True)
    assert (weights[0], weights[10], weights[-1]) == pytest.approx((2, 1.1, 0.2), abs=0.02)
    assert len(set(decoders)) == 20


def test_the_router_alone_learns_what_the_teacher_attends_to(clone, trained):
    teacher = Checkpoint.load(trained / "weights/best.pth")
    teacher.model["blocks.1.attn.qkv.weight"] *= 8  # a teacher with strong opinions
    teacher.save(Path("teacher.pth"))
    flags = {"pretrained": "teacher.pth", "data_dir": trained / "data", "router": "ste", "epochs": 0}
    outcome = clone.train(**flags, router_epochs=20, router_lr=0.01)
    overlap = json.loads(Path("weights/results.json").read_text())["router_overlap"]
    assert overlap > 0.75 and f"{overlap:.1%}" in outcome.err and "Chance is 50%" in outcome.err
    backbone = {key: value for key, value in weights_in("weights/best.pth").items() if "router" not in key}
    torch.testing.assert_close(backbone, teacher.model, atol=0, rtol=0)


def test_a_run_can_start_from_a_routed_one_with_or_without_its_router(clone, data):
    clone.train(router="ste", output_dir="first")
    clone.train(pretrained="first/best.pth", router="ste", keep_ratio=0.75, lr=1e-9, router_lr=1e-9, output_dir="more")
    torch.testing.assert_close(weights_in("more/best.pth"), weights_in("first/best.pth"))
    outcome = clone.train(pretrained="first/best.pth", merge_tokens=2, patch_dropout=0.5, frozen_fraction=0.5)
    assert "patch_dropout is off" in outcome.err
    assert not any("router" in key for key in weights_in("weights/best.pth"))


@pytest.mark.parametrize("change", [{"merge_tokens": 8}, {"prune_keep": 0.3}, {"image_size": 8}], ids=str)
def test_changes_that_need_no_training_are_the_same_through_every_door(clone, trained, change):
    best, photos = trained / "weights/best.pth", sorted(trained.glob("data/val/*/*"))
    expected = probabilities(best, photos, **change)
    assert not np.allclose(expected, probabilities(best, photos), atol=1e-6, rtol=0)
    answers = clone.run("infer", *photos, "--json", weights=best, **change).records
    np.testing.assert_allclose([list(answer["probabilities"].values()) for answer in answers], expected, atol=1e-6)
    clone.train(pretrained=best, data_dir=trained / "data", epochs=0, **change)
    (scored,) = clone.run(
        "tools", "evaluate", trained / "data/val", "--json", weights=best, report="r.html", **change
    ).records
    labels = np.arange(27) // 9
    by_api = SingleLabel().scores(["bird", "cat", "dog"], photos, labels, expected)
    assert scored["calibration_error"] == pytest.approx(by_api.calibration_error, abs=2e-7)
    assert (
        Checkpoint.load(Path("weights/best.pth")).architecture.token_counts
        == Checkpoint.load(best).changed(**change).architecture.token_counts
    )


def test_fewer_pixels_and_no_colour_match_torchvision():
    image = photo(0, (16, 16))
    images = channels_first(torch.tensor(np.array(image))[None])

    def reduced(**changes):
        return Normalise(replace(PLAIN, **changes)).reduce(images)[0]

    for size in (8, 12):
        nearest = reference.resize(images[0], [size, size], reference.InterpolationMode.NEAREST_EXACT)
        assert torch.equal(reduced(image_size=size, shrink_from=16, drop_rows=True), nearest)
        smooth = reference.resize(images[0], [size, size], reference.InterpolationMode.BICUBIC, antialias=True)
        torch.testing.assert_close(reduced(image_size=size, shrink_from=16), smooth, atol=1e-3, rtol=0)
        middle = reference.resized_crop(images[0], 2, 2, 12, 12, [size, size], reference.InterpolationMode.BICUBIC)
        torch.testing.assert_close(reduced(image_size=size, shrink_from=16, centre=0.75), middle, atol=1e-3, rtol=0)
    torch.testing.assert_close(reduced(grayscale=True), reference.rgb_to_grayscale(images[0], 3))


def test_the_pictures_show_what_the_model_got(clone, data):
    clone.train(grayscale=True, router="random", keep_ratio=0.25)
    assert np.ptp(np.array(Image.open("weights/samples.png")), axis=2).max() == 0
    Image.new("RGB", (20, 20), (255, 200, 0)).save("flat.png")
    clone.run("infer", "flat.png", patches=".")
    centres = np.array(Image.open("flat.patches.png"))[28::56, 28::56].reshape(16, 3)
    assert sorted(map(tuple, centres.tolist())) == [(38,) * 3] * 12 + [(194,) * 3] * 4


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"keep_ratio": 0.5}, ["without a router"]),
        ({"router": "ste", "keep_ratio": 0}, ["above 0"]),
        ({"mae_weight": 1}, ["Set router"]),
        ({"router": "ste", "mae_weight": 1, "merge_tokens": 2}, ["neither merge nor prune"]),
        ({"router": "random", "router_epochs": 1}, ["ste or gumbel"]),
        ({"router": "ste", "router_epochs": 1}, ["Set teacher"]),
        ({"router": "ste", "router_epochs": 1, "teacher": "gone.pth"}, ["gone.pth"]),
        ({"router": "ste", "teacher": "best.pth"}, ["no effect"]),
        ({"merge_tokens": 2, "prune_keep": 0.5}, ["not both"]),
        ({"drop_rows_from": 8}, ["under image_size"]),
    ],
)
def test_settings_that_cannot_work_together_are_refused_before_any_output(clone, data, flags, words):
    clone.run("train", **flags).fails_with(*words)
    assert not Path("weights").exists()


def test_other_classes_need_some_training(clone, trained):
    write_set("data")
    clone.run("train", pretrained=trained / "weights/best.pth", epochs=0).fails_with("new head")
