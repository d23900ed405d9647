"""A user edits the model's code, trains again, and expects everything else to follow."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import probabilities
from torch import nn

from quickvit.model.fingerprint import fingerprint, is_same_code
from quickvit.model.layers import EncoderBlock, Mlp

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


def test_the_fingerprint_is_the_one_in_released_checkpoints_and_draws_no_random_numbers():
    state = torch.get_rng_state()
    assert fingerprint()[:4] == pytest.approx([-1.9974, -0.3309, -1.977, 0.9694], abs=1e-3)
    assert torch.equal(state, torch.get_rng_state())
    with torch.autocast("cpu", torch.bfloat16):
        in_bf16 = fingerprint()
    assert is_same_code(in_bf16) and not is_same_code(None)
