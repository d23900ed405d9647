"""Running out of GPU memory, at each place where a run takes some."""

from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_close_runs, probabilities

from quickvit import Classifier, UserError
from quickvit.data.normalise import Normalise
from quickvit.inference.pytorch import Scorer
from quickvit.model.vit import VisionTransformer
from quickvit.transfer import head

pytestmark = pytest.mark.usefixtures("no_report")


def fail_when(monkeypatch, owner, name, is_too_much, error=torch.OutOfMemoryError):
    real = getattr(owner, name)

    def cramped(*args, **options):
        if is_too_much(*args):
            raise error
        return real(*args, **options)

    monkeypatch.setattr(owner, name, cramped)


def at_call(number):
    numbers = count(1)
    return lambda *_: next(numbers) == number


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")])
def test_training_and_validation_take_fewer_photos_and_give_the_same_result(clone, data, monkeypatch, error):
    clone.train(batch_size=16, output_dir="roomy")
    fail_when(monkeypatch, Normalise, "forward", lambda _, images: len(images) > 5, error)
    said = clone.train(batch_size=16).err
    assert "now running 4 photos at a time, and accumulating" in said and said.count("4 photos at a time.") == 1
    assert_close_runs("weights", "roomy")


@pytest.mark.parametrize("flags", [{}, {"optimizer": "muon"}, {"precision": "fp16", "lr": 1e-4}], ids=str)
def test_a_first_step_that_breaks_off_halfway_is_undone(clone, data, monkeypatch, flags):
    clone.train(batch_size=4, accumulation_steps=2, output_dir="roomy", **flags)
    fail_when(monkeypatch, torch, "_fused_adamw_", at_call(2))  # one group has been stepped by then
    assert "now running 4 photos" in clone.train(**flags).err
    assert_close_runs("weights", "roomy", tolerance=0)


def test_a_later_step_that_breaks_off_stops_the_run_and_is_not_saved(clone, data, monkeypatch):
    clone.train(output_dir="roomy")
    fail_when(monkeypatch, torch, "_fused_adamw_", at_call(12))
    clone.run("train").fails_with("out of memory", "--resume")
    clone.train("--resume")
    assert_close_runs("weights", "roomy", tolerance=0)


@pytest.mark.parametrize(("owner", "name"), [(VisionTransformer, "embed"), (torch.nn.Module, "to")])
def test_a_model_that_cannot_fit_gets_a_sentence(clone, data, trained, monkeypatch, owner, name):
    classifier = Classifier.load(trained / "weights/best.pth")
    fail_when(monkeypatch, owner, name, lambda *args: getattr(args[-1], "dtype", None) != torch.float64)
    clone.run("train").fails_with("out of memory", "smaller model")
    clone.run("infer", data, weights=trained / "weights/best.pth").fails_with("out of memory")
    with pytest.raises(UserError, match="out of memory"):
        classifier.predict(data / "val/cat/0.jpg") and Classifier.load(trained / "weights/best.pth")


def test_the_head_fit_moves_to_the_cpu(clone, data, trained, monkeypatch):
    flags = {"pretrained": trained / "weights/best.pth", "linear_fit": True, "epochs": 0}
    clone.train(**flags, output_dir="roomy")
    fail_when(monkeypatch, head.Fitting, "scored", at_call(2))
    assert "fitted on the CPU" in clone.train(**flags).err
    assert_close_runs("weights", "roomy", tolerance=0)


def test_inference_takes_fewer_photos_and_gives_the_same_answers(trained, monkeypatch):
    photos, weights = sorted(Path(trained).glob("data/val/*/*")), trained / "weights/best.pth"
    expected = probabilities(weights, photos)
    fail_when(monkeypatch, Scorer, "forward", lambda _, pixels: len(pixels) > 3)
    np.testing.assert_allclose(probabilities(weights, photos), expected, atol=1e-5)
