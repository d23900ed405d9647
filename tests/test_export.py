import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support import REPO, probabilities

from quickvit import Classifier
from quickvit.export.quantise import round_weights
from quickvit.inference.pytorch import Scorer


@pytest.fixture(scope="module")
def exported(clone, trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    for kind, flags in {"fp32": [], "int8": ["--int8"], "fp16": ["--fp16"]}.items():
        outcome = clone.run(
            "tools", "export", *flags, weights=trained / "weights/best.pth", out=folder / f"{kind}.onnx"
        )
        assert outcome.status == 0, outcome.err
        assert "photos from" in outcome.out
    return folder


@pytest.mark.parametrize(("kind", "tolerance"), [("fp32", 1e-4), ("fp16", 0.01), ("int8", 0.03)])
def test_one_file_agrees_with_pytorch_at_any_batch_size(trained, exported, kind, tolerance):
    assert len(list(exported.iterdir())) == 3
    path, photos = exported / f"{kind}.onnx", sorted(trained.glob("data/val/*/*"))
    onnx.checker.check_model(path)
    expected = probabilities(trained / "weights/best.pth", photos)
    np.testing.assert_allclose(probabilities(path, photos), expected, atol=tolerance)
    assert str(REPO).encode() not in path.read_bytes()


def test_int8_cannot_overflow_and_ignores_the_rest_of_the_batch(trained, exported):
    graph = onnx.load(exported / "int8.onnx").graph
    weights = [onnx.numpy_helper.to_array(t) for t in graph.initializer if t.data_type == onnx.TensorProto.INT8]
    assert len(weights) == 5
    assert 2 * 255 * max(np.abs(weight.astype(int)).max() for weight in weights) < 2**15
    classifier = Classifier.load(exported / "int8.onnx")
    pixels = classifier.view.pixels(trained / "data/val/cat/0.jpg")
    crowded = classifier.engine.run_whole(np.stack([pixels, np.full_like(pixels, 255), 0 * pixels]))
    np.testing.assert_allclose(crowded.probabilities[:1], classifier.engine.run_whole(pixels[None])[0], atol=1e-5)


def test_compensated_rounding_beats_plain_rounding():
    torch.manual_seed(0)
    inputs, weight = torch.randn(500, 8) @ torch.randn(8, 32) + 0.3 * torch.randn(500, 32), 10 * torch.randn(16, 32)
    plain, ours = (((r - weight) @ inputs.T).norm() for r in (weight.round(), round_weights(weight, inputs.T.cov())))
    assert ours < 0.7 * plain


def test_onnx_runs_without_importing_torch(clone, trained, exported):
    photo = trained / "data/val/cat/0.jpg"
    outcome = clone.launch(["-X", "importtime"], "infer", photo, "--json", weights=exported / "fp32.onnx")
    assert outcome.records[0]["label"] == "cat"
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in outcome.err.splitlines()}
    assert "onnxruntime" in imported and "torch" not in imported


def test_a_model_that_disagrees_is_not_written(clone, trained, monkeypatch):
    def drifting(scorer, pixels, forward=Scorer.forward):
        probabilities, unfamiliar = forward(scorer, pixels)
        return probabilities + 2e-4 * torch.compiler.is_exporting(), unfamiliar

    monkeypatch.setattr(Scorer, "forward", drifting)
    Path("old.onnx").write_text("the last good export")
    clone.run("tools", "export", weights=trained / "weights/best.pth", out="old.onnx").fails_with("not written")
    assert Path("old.onnx").read_text() == "the last good export"


def test_requests_that_cannot_work_are_refused(clone, trained, exported):
    model, best = exported / "fp32.onnx", trained / "weights/best.pth"
    clone.run("infer", "a.jpg", weights=model, image_size=32).fails_with("fixed at 16")
    clone.run("infer", "a.jpg", weights=model, attention="maps").fails_with("needs the .pth")
    clone.run("tools", "export", weights=best, out=best).fails_with(".onnx")
    clone.run("tools", "export", "--int8", weights=best, data_dir=".").fails_with("at least 16 photos")


def test_a_bad_onnx_file_is_named_for_what_it_is(clone, exported):
    model = onnx.load(exported / "fp32.onnx")
    entry = model.metadata_props[0]
    entry.value = json.dumps(json.loads(entry.value) | {"format_version": 3})
    onnx.save(model, "newer.onnx")
    entry.key = "someone else's"
    onnx.save(model, "foreign.onnx")
    Path("cut.onnx").write_bytes(Path("newer.onnx").read_bytes()[:5000])
    for name, message in {
        "newer": "newer",
        "foreign": "not from quickvit",
        "cut": "damaged",
        "gone": "no model",
    }.items():
        clone.run("infer", "a.jpg", weights=f"{name}.onnx").fails_with(message)


def test_a_missing_package_gets_one_command_that_installs_them_all(clone, trained, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    outcome = clone.run("tools", "export", weights=trained / "weights/best.pth")
    outcome.fails_with("needs onnxscript", "pip install onnx onnxruntime onnxscript")
