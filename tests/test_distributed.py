import json
from pathlib import Path

import pytest
import torch
from support import TORCHRUN, history_in, losses, weights_in, write, write_set

COUNT_SYNCS = """
import atexit, os, pathlib
from torch.nn.parallel import DistributedDataParallel as _DDP
_syncs, _forward = [], _DDP.forward
def _spy(self, *args):
    assert not self.broadcast_buffers
    _syncs.append(self.require_backward_grad_sync)
    return _forward(self, *args)
_DDP.forward = _spy
atexit.register(lambda: pathlib.Path("syncs" + os.environ["RANK"]).write_text(str(list(map(int, _syncs)))))
"""


@pytest.mark.usefixtures("no_report")
def test_two_processes_equal_one(clone):
    write_set("data", train=16, val=3, test=2)
    write("data", "train/cat/odd.jpg", "val/cat/odd.jpg")  # 16 + 16 + 1 to train on, so one process has none
    Path("spy.py").write_text(COUNT_SYNCS)
    pair = clone.launch(TORCHRUN, "train", batch_size=4, accumulation_steps=2, output_dir="pair", config="spy.py")
    assert pair.status == 0, pair.err
    alone = clone.train(batch_size=16)

    ours, expected = weights_in("pair/last.pth"), weights_in("weights/last.pth")
    for weights in (ours, expected):
        for name in [name for name in weights if name.endswith("qkv.bias")]:
            weights[name][16:32] = 0  # the keys' bias has no effect, so Adam moves it by rounding errors alone
    torch.testing.assert_close(ours, expected, atol=2e-5, rtol=1e-4)
    for row, same in zip(history_in("pair"), history_in("weights"), strict=True):
        assert row["val_images"] == same["val_images"] == 7
        assert (row["train_loss"], row["val_loss"]) == pytest.approx((same["train_loss"], same["val_loss"]), abs=1e-5)
    assert pair.out == alone.out
    assert pair.err.count("epoch 1/2") == 1
    assert json.loads(Path("syncs1").read_text()) == [0, 1, 0, 1, 1] * 2


@pytest.mark.usefixtures("no_report")
def test_two_processes_teach_a_router_as_one_does(clone, data, trained):
    flags = {"router": "ste", "mae_weight": 1, "router_epochs": 1, "teacher": trained / "weights/best.pth"}
    pair = clone.launch(TORCHRUN, "train", **flags, output_dir="pair")
    assert pair.status == 0, pair.err
    clone.train(**flags, accumulation_steps=2)
    assert losses("pair") == pytest.approx(losses("weights"), abs=1e-3)


RUN_OUT_IN_THE_TRIAL = """
import itertools, torch
_calls, _backward = itertools.count(1), torch.Tensor.backward
def _cramped(loss):
    if next(_calls) == 2:
        raise torch.OutOfMemoryError("CUDA out of memory")
    _backward(loss)
torch.Tensor.backward = _cramped
"""


@pytest.mark.usefixtures("no_report")
def test_two_processes_go_on_plainly_after_a_trial_that_broke_off(clone, data):
    Path("cramped.py").write_text(RUN_OUT_IN_THE_TRIAL)
    pair = clone.launch(TORCHRUN, "train", batch_size=4, compile="on", output_dir="pair", config="cramped.py")
    assert pair.status == 0 and "goes on with plain updates" in pair.err, pair.err
    clone.train()
    assert losses("pair") == pytest.approx(losses("weights"), abs=1e-4)
