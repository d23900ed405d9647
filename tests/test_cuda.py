from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from support import SPEEDRUN, TORCHRUN, assert_close_runs, history_in, write_set

from quickvit import Classifier
from quickvit.data.loader import Loader
from quickvit.inference.engine import Answers
from quickvit.inference.pytorch import Captured
from quickvit.memory import free_memory
from quickvit.processes import ProcessGroup
from quickvit.runtime import Runtime

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("no_report")]


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_mixed_precision_learns_and_resumes(clone, data, precision):
    assert "held on the GPU" in clone.train(device="cuda", precision=precision, epochs=4).err
    clone.train("--resume", epochs=8)
    assert history_in("weights")[-1]["val_accuracy"] == 1


WAIT_IN_EACH_PASS = """
import torch
from quickvit.training.objective import Objective
Objective.forward = lambda *args, real=Objective.forward: torch.cuda.synchronize() or real(*args)
"""


def test_a_capture_that_cuda_breaks_off_leaves_the_gpu_usable(clone, data):
    Path("waits.py").write_text(WAIT_IN_EACH_PASS)
    clone.train(device="cuda", dropout=0.1, output_dir="graphed")
    outcome = clone.launch([], "train", device="cuda", dropout=0.1, config="waits.py")  # in a process of its own
    assert outcome.status == 0 and "does not work as a CUDA graph" in outcome.err, outcome.err
    assert_close_runs("weights", "graphed")


def test_a_batch_that_really_does_not_fit_is_split(clone):
    write_set("data", train=128, val=128)
    flags = {"device": "cuda", "image_size": 256, "patch_size": 8, "embed_dim": 128, "batch_size": 256, "lr": 1e-4}
    free_memory()
    room = torch.cuda.memory_reserved() + 5e8
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        assert "accumulating twice as often" in clone.train(**flags).err
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert len(history_in("weights")) == 2


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_with_graphs_equal_one(clone):
    write_set("data", train=21, val=4)
    pair = clone.launch(TORCHRUN, "train", device="cuda", batch_size=2, accumulation_steps=2, output_dir="pair")
    assert pair.status == 0 and "does not work" not in pair.err, pair.err
    clone.train(device="cuda")
    assert_close_runs("pair", "weights")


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
    np.testing.assert_allclose(gpu.embed(photos), cpu.embed(photos), atol=0.03)


def test_dropping_one_model_leaves_anothers_graph_working(trained):
    photo = trained / "data/val/cat/0.jpg"
    old, new = (Classifier.load(trained / "weights/best.pth", "cuda") for _ in range(2))
    answers = [classifier.predict(photo).probability for classifier in (old, new) for _ in range(5)]
    del old
    free_memory()
    assert new.predict(photo).probability == pytest.approx(answers[0], abs=1e-3)


def test_a_wrong_graph_for_single_photos_is_not_used(trained, monkeypatch, capsys):
    monkeypatch.setattr(Captured, "__call__", lambda self, photo: Answers(self.outputs[0].cpu().numpy() * 0))
    classifier, photos = Classifier.load(trained / "weights/best.pth", "cuda"), sorted(trained.glob("data/val/*/*"))
    assert all(classifier.predict(photo).probability > 0.3 for photo in photos)
    assert capsys.readouterr().err.count("does not work as a CUDA graph") == 1


@pytest.mark.skipif(not find_spec("triton"), reason="torch.compile needs Triton")
@pytest.mark.parametrize(
    "flags",
    [{"router": "ste", "mae_weight": 1, "dropout": 0.1, "drop_path": 0.1}, SPEEDRUN | {"start_scale": 1}],
    ids=["mae", "speedrun"],
)
def test_a_compiled_graph_learns_and_its_model_is_captured(clone, data, flags):
    outcome = clone.train(device="cuda", precision="auto", compile="on", epochs=8, accumulation_steps=2, **flags)
    assert "ms as a compiled CUDA graph" in outcome.err, outcome.err
    classifier, photos = Classifier.load("weights/best.pth", "cuda"), sorted(data.glob("val/*/*"))
    assert [classifier.predict(photo).label for photo in photos] == [photo.parent.name for photo in photos]
    assert classifier.engine.captured


def test_accelerate_finds_a_faster_model(clone):
    write_set("data", train=300, val=150)
    clone.train(device="cuda", image_size=224, patch_size=8, embed_dim=128, depth=6, lr=5e-4, batch_size=32)
    outcome = clone.run("tools", "accelerate", device="cuda", max_loss=5)
    assert outcome.status == 0, outcome.err
    assert clone.run("tools", "evaluate", "data/val", "--json", weights="weights/fast.pth").records[0]["accuracy"] > 0.9
