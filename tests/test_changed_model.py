"""A user edits the model's code, trains again, and expects everything else to follow."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import probabilities
from torch import nn

from quickvit.model.fingerprint import TOY, fingerprint, is_same_code
from quickvit.model.layers import EncoderBlock, Mlp
from quickvit.model.stem import ConvStem
from quickvit.model.tokens.router import LearnedRouter
from quickvit.model.vit import VisionTransformer

pytestmark = pytest.mark.usefixtures("no_report")


def test_a_block_with_other_layers_trains_shows_attention_and_exports(clone, data, monkeypatch):
    def changed(block, shape, *rest, init=EncoderBlock.__init__):
        init(block, shape, *rest)
        block.norm1, block.norm2 = nn.RMSNorm(shape.embed_dim), nn.RMSNorm(shape.embed_dim)
        block.attn.qkv = nn.Linear(shape.embed_dim, 3 * shape.embed_dim, bias=False)

    with monkeypatch.context() as patch:
        patch.setattr(EncoderBlock, "__init__", changed)
        clone.train(epochs=4)
        photos = sorted(data.glob("val/*/*"))
        assert clone.run("infer", photos[0], attention="maps").status == 0
        outcome = clone.run("tools", "export", "--int8")
        assert outcome.status == 0, outcome.err
        expected = probabilities("weights/best.pth", photos)
    np.testing.assert_allclose(probabilities("weights/model-int8.onnx", photos), expected, atol=0.05)
    clone.run("infer", photos[0]).fails_with("code has changed")


def test_old_weights_are_refused_by_code_that_would_misread_them(clone, trained, monkeypatch):
    shutil.copytree(trained / "weights", "weights")
    monkeypatch.setattr(Mlp, "forward", lambda mlp, tokens: mlp.fc2(F.silu(mlp.fc1(tokens))))
    photo = trained / "data/val/cat/0.jpg"
    for command in (["infer", photo], ["tools", "export"], ["train", "--resume"]):
        clone.run(*command).fails_with("code has changed", "--pretrained")
    clone.train(pretrained=Path("weights/best.pth"), data_dir=trained / "data")
    assert clone.run("infer", photo).status == 0


@pytest.mark.parametrize(
    ("parts", "released"),
    [
        ({}, [-2.2534317, 0.4484229, -1.5588222]),
        ({"stem": "conv"}, [-2.2458361, 0.3367907, -1.578037]),
        ({"layer_scale": True}, [-2.5254092, 1.2764228, -1.1081094]),
        ({"router": "ste"}, [-2.2348321, 0.3788289, -1.6000237]),
        ({"router": "random"}, [-2.248567, 0.4095992, -1.6190039]),
    ],
)
def test_the_fingerprint_is_the_one_in_released_checkpoints(parts, released):
    assert fingerprint(replace(TOY, **parts))[:3] == pytest.approx(released, abs=1e-6)


def test_the_fingerprint_neither_heeds_nor_moves_the_callers_state():
    stored, state = fingerprint(TOY), torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
        assert is_same_code(stored, TOY) and not is_same_code(None, TOY)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("layer", "method", "parts"),
    [(ConvStem, "forward", {"stem": "conv"}), (LearnedRouter, "scores", {"router": "ste"})],
)
def test_a_changed_layer_shuts_out_only_the_models_that_have_it(monkeypatch, layer, method, parts):
    shape, original = replace(TOY, **parts), getattr(layer, method)
    with_it, without = fingerprint(shape), fingerprint(TOY)
    monkeypatch.setattr(layer, method, lambda self, given: -original(self, given))
    assert not is_same_code(with_it, shape) and is_same_code(without, TOY)


def test_a_change_after_the_features_is_noticed(monkeypatch):
    stored = fingerprint(TOY)
    monkeypatch.setattr(VisionTransformer, "forward", lambda model, images: model.head(model.features(images).tanh()))
    assert not is_same_code(stored, TOY)
