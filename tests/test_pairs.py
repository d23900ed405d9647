"""Each token method beside accumulation and DDP. test_cheaper.py pairs them with resume, maps and export."""

from pathlib import Path

import pytest
from support import SPEEDRUN, TORCHRUN, history_in, losses

pytestmark = pytest.mark.usefixtures("no_report")
REPEATABLE = {
    "ste": {"router": "ste", "mae_weight": 1},
    "merge": {"merge_tokens": 4},
    "prune": {"prune_keep": 0.5},
    "speedrun": SPEEDRUN,
}
# These draw random numbers for each pass, so they cannot equal a run that is split in another way.
RANDOM = {"gumbel": {"router": "gumbel"}, "random": {"router": "random"}, "dropout": {"patch_dropout": 0.5}}
METHODS = REPEATABLE | RANDOM
# One launch for all of them, since starting torchrun takes longer than they do.
EACH_IN_TURN = """
import sys, torch
sys.path.insert(0, {folder!r})
import train
from quickvit.commands import train as commands
from quickvit.processes import ProcessGroup

processes, real = ProcessGroup.join(), torch.compile
ProcessGroup.join, ProcessGroup.leave, commands.write_report = lambda: processes, lambda _: None, lambda *_: None
torch.compile = lambda model, dynamic, **_: real(model, backend="eager", dynamic=dynamic)
for argv in {runs!r}:
    torch.compiler.reset()
    train.main(argv)
torch.distributed.destroy_process_group()
"""


@pytest.fixture(scope="module")
def in_two_processes(clone, trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    shared = {"data_dir": trained / "data", "depth": 3, "batch_size": 4, "accumulation_steps": 2}
    runs = dict(METHODS)
    # Wide enough for the compiler to split its graph where DDP's buckets end.
    runs["compiled"] = {"embed_dim": 128, "compile": "on", "precision": "bf16", "lr": 3e-4}
    commands = [clone.argv("train", **shared, **flags, output_dir=folder / name)[1:] for name, flags in runs.items()]
    Path(folder, "each.py").write_text(EACH_IN_TURN.format(folder=str(clone.folder), runs=commands))
    outcome = clone.launch(TORCHRUN, folder / "each")
    assert outcome.status == 0 and "ms as compiled code" in outcome.err, outcome.err
    return folder


@pytest.mark.parametrize("name", REPEATABLE)
def test_two_accumulating_processes_equal_one_large_batch(clone, trained, in_two_processes, name):
    clone.train(data_dir=trained / "data", depth=3, batch_size=16, **METHODS[name])
    assert losses(in_two_processes / name) == pytest.approx(losses("weights"), abs=2e-3)


@pytest.mark.parametrize("name", [*RANDOM, "compiled"])
def test_two_accumulating_processes_learn(in_two_processes, name):
    first, last = history_in(in_two_processes / name)
    assert last["train_loss"] < first["train_loss"] and last["val_accuracy"] > 0.6
