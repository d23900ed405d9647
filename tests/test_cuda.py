from pathlib import Path

import numpy as np
import pytest
import torch
from support import history_in, write_set

from quickvit import Classifier
from quickvit.data.loader import Loader
from quickvit.runtime import Runtime, Team
from quickvit.training.step import Step

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("no_report")]


def losses(folder):
    return [row[name] for row in history_in(folder) for name in ("train_loss", "val_loss")]


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_mixed_precision_learns_and_resumes(clone, data, precision):
    assert "held on the GPU" in clone.train(device="cuda", precision=precision, epochs=4).err
    clone.train("--resume", epochs=8)
    assert history_in("weights")[-1]["val_accuracy"] == 1


@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_cuda_graphs_train_like_eager(clone, accumulation_steps):
    write_set("data", train=45, val=5)
    torch.compiler.reset()
    flags = {"device": "cuda", "precision": "fp32", "accumulation_steps": accumulation_steps, "lr": 1e-3}
    clone.train(**flags)
    assert "Compiling failed" not in clone.train(compile="on", output_dir="compiled", **flags).err
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert losses("compiled") == pytest.approx(losses("weights"), abs=5e-3)


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_step_never_waits_for_the_gpu(clone, data, monkeypatch, precision):
    def strict(step, batch, call=Step.__call__):
        torch.cuda.set_sync_debug_mode("error" if step.optimizer.state else "default")
        try:
            return call(step, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Step, "__call__", strict)
    clone.train(device="cuda", precision=precision, accumulation_steps=2)
    assert Path("weights/best.pth").exists()


def test_resident_and_pinned_batches_are_the_same(data, load):
    runtime, batches = Runtime.start("cuda", "auto", Team()), [np.array([7, 0, 29]), np.array([3])]
    resident, pinned = (list(Loader(load().train.photos, runtime, share).batches(batches)) for share in (0.4, 0))
    torch.testing.assert_close(resident, pinned)


def test_half_precision_and_the_captured_graph_agree_with_the_cpu(trained):
    photos = sorted(trained.glob("data/val/*/*"))
    gpu, cpu = (Classifier.load(trained / "weights/best.pth", device) for device in ("cuda", "cpu"))
    expected = [result.probabilities["cat"] for result in cpu.predict(photos)]
    for results in (gpu.predict(photos), [gpu.predict(photo) for photo in photos]):
        assert [result.probabilities["cat"] for result in results] == pytest.approx(expected, abs=0.01)
    assert gpu.engine.captured
