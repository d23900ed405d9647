"""The conv stem, Muon, growing images and the preset that uses them."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from support import SPEEDRUN, history_in, probabilities

from quickvit.checkpoint import Checkpoint
from quickvit.data.normalise import Normalise, channels_first
from quickvit.model.architecture import Architecture, choose_architecture
from quickvit.model.cost import embedding_multiply_adds, multiply_adds
from quickvit.model.factory import create_model
from quickvit.model.vit import VisionTransformer
from quickvit.processes import ProcessGroup
from quickvit.runtime import Runtime
from quickvit.settings import load_settings
from quickvit.speedrun.planner import SIZES, largest_within, recipe_for
from quickvit.speedrun.whitening import whitening_filters
from quickvit.sweep.variants import variant_changes
from quickvit.training.muon import MuonBesideAdamW, orthogonalise
from quickvit.training.optimizer import make_optimizer
from quickvit.training.schedule import learning_rate

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.mark.parametrize("shape", [(2, 12, 40), (2, 40, 12)])
def test_orthogonalising_keeps_the_directions_and_evens_their_sizes(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    uneven = left * torch.logspace(0, -2, 12) @ right * torch.tensor([1e-3, 1e3])[:, None, None]
    sizes = left.mT @ orthogonalise(uneven) @ right.mT
    torch.testing.assert_close(sizes, sizes.diagonal(dim1=1, dim2=2).diag_embed(), atol=1e-3, rtol=0)
    assert (sizes.diagonal(dim1=1, dim2=2) - 1).abs().max() < 0.35


def test_the_updates_equal_pytorchs_muon_and_adamw():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in ((8, 24), (8, 24), (24, 8), (8, 2, 3, 3), (8,))]
    ours, theirs = deepcopy(start), [weight.flatten(1).clone() for weight in start[:-1]] + [start[-1].clone()]
    shared = {"lr": 0.1, "weight_decay": 0.1}
    optimizers = [
        MuonBesideAdamW([{"params": ours[:-1], "muon": True}, {"params": ours[-1:]}], fused=True, **shared),
        torch.optim.Muon(theirs[:-1], adjust_lr_fn="match_rms_adamw", **shared),
        torch.optim.AdamW(theirs[-1:], **shared),
    ]
    for _ in range(4):
        for our, their in zip(ours, theirs, strict=True):
            our.grad = torch.randn_like(our)
            their.grad = our.grad.view_as(their).clone()
        for optimizer in optimizers:
            optimizer.step()
    for our, their, first in zip(ours, theirs, start, strict=True):
        assert (our - their.view_as(our)).norm() < 0.03 * (our - first).norm()  # PyTorch's works in bf16


def test_muon_takes_only_the_hidden_matrices():
    model = VisionTransformer(Architecture(16, 4, 16, 1, 2, stem="conv"), 3)
    groups = make_optimizer(model, "muon", 0.05, Runtime.start("cpu", "fp32", ProcessGroup())).param_groups
    chosen = {weight for group in groups if group["muon"] for weight in group["params"]}
    names = {name.removesuffix(".weight") for name, weight in model.named_parameters() if weight in chosen}
    in_block = {f"blocks.0.{name}" for name in ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")}
    assert names == {"patch_embed.stages.3", "patch_embed.proj", *in_block}


def test_the_lr_holds_at_its_peak_and_then_falls():
    rates = [learning_rate(update, 100, 1.0, 0.1, 0.4) for update in range(100)]
    assert rates[9] < 1 and set(rates[10:51]) == {1}
    assert rates[50:] == [learning_rate(update, 50, 1.0, 0) for update in range(50)]


@pytest.mark.parametrize(("flags", "sizes"), [({}, [8] * 6 + [12] * 6 + [16] * 8), ({"merge_tokens": 2}, [16] * 20)])
def test_training_images_grow_and_validation_stays_whole(clone, data, monkeypatch, flags, sizes):
    seen = {True: [], False: []}

    def forward(model, images, *watch, real=VisionTransformer.forward):
        if images.dtype != torch.float64:  # which is the fingerprint's toy
            seen[model.training].append(images.shape[-1])
        return real(model, images, *watch)

    monkeypatch.setattr(VisionTransformer, "forward", forward)
    assert ("start_scale is off" in clone.train(epochs=5, **SPEEDRUN, **flags).err) == bool(flags)
    assert seen[True] == sizes and set(seen[False]) == {16}


def test_the_preset_is_a_small_transformer_and_follows_the_size_settings(clone):
    def shape(**flags):
        return choose_architecture(clone.settings("speedrun", **flags).model, None)

    for each in (shape(), shape(model="tiny", image_size=160)):
        assert embedding_multiply_adds(each) * each.views < multiply_adds(each, 2) / 2
        assert sum(weight.numel() for weight in VisionTransformer(each, 2).parameters()) < 5.8e6
    assert (shape(model="small").embed_dim, shape(model="small", depth=3).depth) == (384, 3)


def test_a_named_size_outranks_the_preset_on_resuming_and_in_a_sweep(clone):
    first = clone.settings("speedrun", model="tiny", depth=1)
    resumed = load_settings(clone.folder / "config.py", flags={"model": "tiny"}, resumed=first.overrides)
    assert resumed.model == first.model and (first.model.depth, first.model.embed_dim) == (1, None)
    changes = variant_changes("model=small+depth=3", first, choose_architecture(first.model, None), Path())
    assert changes == {"model": "small", "depth": 3, "embed_dim": None, "num_heads": None}


def test_the_preset_learns_and_its_model_goes_everywhere(clone, data):
    clone.train(preset="speedrun", image_size=32, embed_dim=32, depth=2, batch_size=8, epochs=4)
    assert history_in("weights")[-1]["val_accuracy"] == 1
    photos = sorted(data.glob("val/*/*"))
    expected = probabilities("weights/best.pth", photos)
    assert clone.run("infer", photos[0], attention="maps", image_size=48).status == 0
    assert len(list(Path("maps").iterdir())) == 1
    assert clone.run("tools", "export").status == 0
    np.testing.assert_allclose(probabilities("weights/model.onnx", photos), expected, atol=1e-4)
    clone.train(pretrained="weights/best.pth", patch_size=None, embed_dim=None, num_heads=None, epochs=0, image_size=32)
    assert Checkpoint.load(Path("weights/best.pth")).architecture.mirror_view
    assert probabilities("weights/best.pth", photos).argmax(axis=1).tolist() == expected.argmax(axis=1).tolist()


def test_the_whitened_stem_decorrelates_the_pixels_and_is_not_trained(clone, data):
    noises = np.random.default_rng(0).integers(0, 256, (30, 24, 24, 3), np.uint8)
    for path, noise in zip(sorted(data.glob("train/*/*")), noises, strict=True):
        Image.fromarray(noise).resize((48, 48), Image.Resampling.BICUBIC).save(path)
    firsts = []
    for epochs, options in ((1, []), (2, ["--resume"])):
        clone.train(*options, epochs=epochs, image_size=48, whiten_stem=True, **SPEEDRUN)
        firsts.append((last := Checkpoint.load(Path("weights/last.pth"))).model["patch_embed.stages.0.weight"])
    assert torch.equal(*firsts) and torch.equal(firsts[0][::2], -firsts[0][1::2])
    pixels = torch.tensor(np.stack([last.preprocessing.view.pixels(path) for path in data.glob("train/*/*")]))
    outputs = F.conv2d(Normalise(last.preprocessing)(channels_first(pixels)), firsts[0][::2])
    np.testing.assert_allclose(np.cov(outputs.transpose(0, 1).flatten(1)), np.eye(8), atol=0.15)


def test_whitening_on_grey_photos_does_not_blow_up_a_tint():
    filters = whitening_filters(torch.randn(20, 1, 30, 30).expand(-1, 3, -1, -1), 3)
    tint = torch.tensor([1.0, 0, -1]).view(1, 3, 1, 1).expand(-1, -1, 3, 3)
    assert filters[:9].flatten(1).any(dim=1).all() and F.conv2d(tint, filters).abs().max() < 1e-4


@pytest.mark.parametrize("patch_dropout", [0, 0.5])
def test_the_mirror_view_averages_two_passes_in_inference_alone(patch_dropout):
    shape, images = Architecture(16, 4, 16, 2, 2, mirror_view=True), torch.randn(3, 3, 16, 16)
    model, plain = (create_model(each, 3, patch_dropout) for each in (shape, replace(shape, mirror_view=False)))
    plain.load_state_dict(model.state_dict())
    torch.testing.assert_close(model.eval()(images), (plain.eval()(images) + plain(images.flip(3))) / 2)
    in_training = [(torch.manual_seed(0), each.train()(images))[1] for each in (model, plain)]
    assert torch.equal(*in_training)
    assert multiply_adds(shape, 0) == 2 * multiply_adds(plain.architecture, 0)


def test_a_model_that_must_not_flip_takes_no_mirror_view(clone, data):
    for flip in (True, False):
        clone.train(mirror_view=True, flip=flip, epochs=1)
        assert Checkpoint.load(Path("weights/best.pth")).architecture.mirror_view == flip


def test_more_time_buys_a_larger_transformer_within_the_rules(clone):
    preset = choose_architecture(clone.settings("speedrun").model, None)
    shapes = [largest_within(10**power, preset, 18_000, native_side=400) for power in np.arange(11, 17, 0.1)]
    costs = [multiply_adds(shape, 2) for shape in shapes]
    assert costs == sorted(costs) and len(set(shapes)) == len(SIZES) and shapes[0] == preset
    for shape in set(shapes):
        assert embedding_multiply_adds(shape) * shape.views < multiply_adds(shape, 2) / 2
        assert sum(weight.numel() for weight in VisionTransformer(shape, 2).parameters()) < 5.8e6
    assert largest_within(1e17, preset, 18_000, native_side=32).image_size == 64
    assert largest_within(1e13, preset, 300, 400).image_size > largest_within(1e13, preset, 18_000, 400).image_size


def test_more_epochs_get_stronger_augmentation():
    few, many = (recipe_for(100_000, 64, photos, processes=1) for photos in (50_000, 1000))
    assert many["min_crop_area"] < few["min_crop_area"] and many["jitter"] > few["jitter"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"stem": "conv", "patch_size": 6, "image_size": 12}, "cannot be 6"),
        ({"hold_fraction": 0.95}, "no time to fall"),
    ],
)
def test_settings_that_cannot_work_are_refused(clone, data, flags, words):
    clone.run("train", **flags).fails_with(words)
