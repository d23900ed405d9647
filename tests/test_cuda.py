from pathlib import Path

import numpy as np
import pytest
import torch
from support import SPEEDRUN, history_in, losses, write_set

from quickvit import Classifier
from quickvit.data.loader import Loader
from quickvit.processes import ProcessGroup
from quickvit.runtime import Runtime
from quickvit.training.execution import Execution

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("no_report")]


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
@pytest.mark.parametrize("recipe", [{}, SPEEDRUN])
def test_a_step_never_waits_for_the_gpu(clone, data, monkeypatch, precision, recipe):
    def strict(execution, *args, call=Execution.__call__):
        torch.cuda.set_sync_debug_mode("error" if execution.plain.optimizer.state else "default")
        try:
            return call(execution, *args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Execution, "__call__", strict)
    clone.train(device="cuda", precision=precision, accumulation_steps=2, **recipe)
    assert Path("weights/best.pth").exists()


def test_resident_and_pinned_batches_are_the_same(data, load):
    runtime, batches = Runtime.start("cuda", "auto", ProcessGroup()), [np.array([7, 0, 29]), np.array([3])]
    resident, pinned = (list(Loader(load().train.photos, runtime, share).batches(batches)) for share in (0.4, 0))
    torch.testing.assert_close(resident, pinned)


def test_half_precision_and_the_captured_graph_agree_with_the_cpu(trained):
    photos = sorted(trained.glob("data/val/*/*"))
    gpu, cpu = (Classifier.load(trained / "weights/best.pth", device) for device in ("cuda", "cpu"))
    expected = [result.probabilities["cat"] for result in cpu.predict(photos)]
    for results in (gpu.predict(photos), [gpu.predict(photo) for photo in photos]):
        assert [result.probabilities["cat"] for result in results] == pytest.approx(expected, abs=0.01)
    assert gpu.engine.captured


@pytest.mark.parametrize(
    "flags", [{"router": "ste", "mae_weight": 1}, {"merge_tokens": 4}, {"prune_keep": 0.5}, SPEEDRUN], ids=str
)
def test_each_kind_of_model_compiles_and_is_captured(clone, data, flags):
    torch.compiler.reset()
    assert "Compiling failed" not in clone.train(device="cuda", compile="on", epochs=6, depth=3, **flags).err
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    classifier, photos = Classifier.load("weights/best.pth", "cuda"), sorted(data.glob("val/*/*"))
    assert [classifier.predict(photo).label for photo in photos] == [photo.parent.name for photo in photos]
    assert classifier.engine.captured


def test_accelerate_finds_a_faster_model(clone):
    write_set("data", train=300, val=150)
    clone.train(device="cuda", image_size=224, patch_size=8, embed_dim=128, depth=6, lr=5e-4, batch_size=32)
    outcome = clone.run("tools", "accelerate", device="cuda", max_loss=5)
    assert outcome.status == 0, outcome.err
    assert clone.run("tools", "evaluate", "data/val", "--json", weights="weights/fast.pth").records[0]["accuracy"] > 0.9
