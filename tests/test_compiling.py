"""torch.compile, with a back end that needs no compiler. test_cuda.py has the real one."""

import pytest
import torch
from support import SPEEDRUN, assert_close_runs, write_set

from quickvit.training.schedule import Schedule

pytestmark = pytest.mark.usefixtures("no_report")
COMPILED = "ms as compiled code"


@pytest.fixture
def compile_with(monkeypatch):
    write_set("data", train=16, val=4)  # whole batches, since padding would use up random numbers

    def use(backend):
        monkeypatch.setattr(
            torch, "compile", lambda code, real=torch.compile, **_: real(code, backend=backend, dynamic=False)
        )

    return use


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ({}, 3),  # the augmentation, a block, and the last block
        ({"patch_dropout": 0.5, "dropout": 0.1}, 3),
        ({"drop_path": 0.2}, 4),  # the first block never drops
        ({"router": "gumbel"}, 3),
        ({"router": "ste", "mae_weight": 1}, 4),
        ({"merge_tokens": 4}, 1),
        (SPEEDRUN, 3 * 4),  # and the stem, at each of three sizes
    ],
    ids=str,
)
def test_alike_blocks_are_compiled_once_and_the_run_equals_a_plain_one(clone, compile_with, flags, count):
    graphs = []
    compile_with(lambda graph, _: graphs.append(graph) or graph)
    flags = flags | {"depth": 5, "accumulation_steps": 2, "precision": "bf16", "epochs": 3}
    clone.train(**flags, output_dir="plain")
    assert COMPILED in clone.train(**flags, compile="on").err
    assert len(graphs) == count
    assert_close_runs("weights", "plain")


def fails(graph, inputs):
    raise RuntimeError("no C compiler")


def miscompiles(graph, inputs):
    return lambda *args: [-output for output in graph(*args)]


@pytest.mark.parametrize(("backend", "reason"), [(fails, "no C compiler"), (miscompiles, "differs")])
@pytest.mark.parametrize("flags", [{"precision": "fp16", "dropout": 0.1}, {"optimizer": "muon"}], ids=str)
def test_a_bad_compiler_costs_nothing(clone, compile_with, backend, reason, flags):
    compile_with(backend)
    clone.train(**flags, output_dir="plain")
    said = clone.train(**flags, compile="on").err
    assert reason in said and "goes on with plain updates" in said and COMPILED not in said
    assert_close_runs("weights", "plain", tolerance=0)


def test_only_the_updates_still_to_come_at_a_size_can_repay_compiling_for_it(clone):
    settings = clone.settings(epochs=10).training
    assert Schedule(settings, 80, 1, 1.0, (8, 12, 16)).updates_left_by_image_size(40) == {8: 0, 12: 20, 16: 40}
    assert Schedule(settings, 80, 1, 1.0, (16, 16, 16)).updates_left_by_image_size(40) == {16: 60}
