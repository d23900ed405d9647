"""The update as a CUDA graph. Without a GPU, a list of the recorded operations stands in for the graph."""

import math
import signal
from contextlib import nullcontext
from dataclasses import replace
from itertools import count

import pytest
import torch
from support import SPEEDRUN, assert_close_runs, write_set
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from quickvit.model.layers import Mlp
from quickvit.training import fast_paths, loop
from quickvit.training.execution import Execution
from quickvit.training.fast_paths import GraphedUpdate
from quickvit.training.objective import Objective
from quickvit.training.trial import Trial

pytestmark = pytest.mark.usefixtures("no_report")
AS_A_GRAPH = "ms as a CUDA graph"


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it runs no Python again, reuses its memory, and cannot hold a wait for a value."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing operation")
        result = func(*args, **(kwargs or {}))
        if func.namespace == "aten" and not func.is_view:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        with _disable_current_modes():
            for func, args, kwargs, first_result in self.calls:
                for kept, fresh in zip(tree_leaves(first_result), tree_leaves(func(*args, **kwargs)), strict=True):
                    if kept is not None and kept.data_ptr() != fresh.data_ptr():
                        kept.data.copy_(fresh)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    # A test must not depend on a clock.
    monkeypatch.setattr(Trial, "seconds", lambda _, update: 0.001 if isinstance(update, GraphedUpdate) else 0.002)
    if request.param == "cpu":

        def record(work):
            with Recording() as recording:
                return recording, work()

        def pretend(self, *args, init=Execution.__init__):
            init(self, *args)
            self.on_cuda, self.has_fast_paths = True, self.compile_setting != "plain"

        monkeypatch.setattr(Execution, "__init__", pretend)
        monkeypatch.setattr(fast_paths, "capture", record)
        monkeypatch.setattr(fast_paths, "refusing_to_wait", nullcontext)
    write_set("data", train=21, val=4)  # 42 photos, so the last batch is short
    return request.param


def train_plainly(clone, **flags):
    with pytest.MonkeyPatch.context() as patch:  # not --compile plain, whose unpadded batches get other dropout
        patch.setattr(Execution, "_choose", lambda *_: None)
        clone.train(output_dir="plain", **flags)


def at_update(monkeypatch, number, change):
    """Passes one update's batch through `change`."""
    numbers = count(1)

    def call(self, batch, lr, real=Execution.__call__):
        return real(self, change(batch) if next(numbers) == number else batch, lr)

    monkeypatch.setattr(Execution, "__call__", call)


RECIPES = {
    "default": {},
    "accumulation": {"accumulation_steps": 2, "epochs": 3},
    "speedrun": SPEEDRUN,
    "fp16": {"precision": "fp16"},
    "fp16 speedrun": {"precision": "fp16", **SPEEDRUN},
    "bf16": {"precision": "bf16"},
    "dropout": {"dropout": 0.1, "drop_path": 0.2, "patch_dropout": 0.25},
    "mae": {"router": "gumbel", "mae_weight": 1},
    "saliency": {"router": "saliency"},
    "merge": {"merge_tokens": 4, "depth": 3},
    "prune": {"prune_keep": 0.5, "depth": 3},
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_graphed_run_follows_the_plain_one(clone, device, name):
    train_plainly(clone, device=device, **RECIPES[name])
    outcome = clone.train(device=device, **RECIPES[name])
    assert outcome.err.count(AS_A_GRAPH) == (3 if "speedrun" in name else 1), outcome.err
    assert_close_runs("weights", "plain")


@pytest.mark.parametrize("name", ["default", "speedrun", "fp16"])
def test_a_graph_skips_a_non_finite_update_and_resumes(clone, device, monkeypatch, name):
    def poison(batch):
        return replace(batch, loss_weights=batch.loss_weights * math.nan)

    with monkeypatch.context() as patch:
        at_update(patch, 3, poison)
        train_plainly(clone, device=device, **RECIPES[name])
    with monkeypatch.context() as patch:
        at_update(patch, 3, poison)
        at_update(patch, 4, lambda batch: signal.raise_signal(signal.SIGTERM) or batch)
        stopped = clone.run("train", device=device, **RECIPES[name])
    assert stopped.status == 130 and AS_A_GRAPH in stopped.err
    assert AS_A_GRAPH in clone.train("--resume").err
    assert_close_runs("weights", "plain")


def test_the_trial_waits_for_a_batch_with_a_finite_gradient(clone, device, monkeypatch):
    at_update(monkeypatch, 1, lambda batch: replace(batch, loss_weights=batch.loss_weights * math.inf))
    assert clone.train(device=device).err.count(AS_A_GRAPH) == 1


@pytest.mark.parametrize("stale", ["frames", "augmentations", "loss_weights", "labels", "lr"])
def test_a_graph_that_ignores_an_input_is_rejected_and_nothing_is_lost(clone, device, monkeypatch, stale):
    def call(self, batch, lr, real=GraphedUpdate.__call__):
        if stale == "lr":
            return real(self, batch, 1e-5)  # right for the first of the trial's updates only
        return real(self, replace(batch, **{stale: getattr(self.batch, stale).clone()}), lr)

    train_plainly(clone, device=device, dropout=0.1)
    monkeypatch.setattr(GraphedUpdate, "__call__", call)
    said = clone.train(device=device, dropout=0.1).err
    assert "differs from a plain update" in said and "goes on with plain updates" in said
    assert_close_runs("weights", "plain")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_code_that_cannot_be_recorded_trains_plainly(clone, device, monkeypatch, precision):
    def cross_entropy(self, logits, labels, real=Objective.cross_entropy):
        assert labels.max().item() < 2
        return real(self, logits, labels)

    monkeypatch.setattr(Objective, "cross_entropy", cross_entropy)
    train_plainly(clone, device=device, dropout=0.1, precision=precision)
    assert "does not work as a CUDA graph" in clone.train(device=device, dropout=0.1, precision=precision).err
    assert_close_runs("weights", "plain")


def test_a_layer_that_counts_in_python_is_not_frozen(clone, device, monkeypatch):
    passes = []

    def forward(self, tokens, real=Mlp.forward):
        self.passes = getattr(self, "passes", 0) + (self.training and tokens.shape[1] > 1)
        passes.append(self.passes)
        return real(self, tokens)

    monkeypatch.setattr(Mlp, "forward", forward)
    assert "Mlp.passes in model.blocks.0.mlp changes" in clone.train(device=device).err
    assert max(passes) == 12


def test_plain_turns_the_graph_off(clone, device):
    assert "graph" not in clone.train(device=device, compile="plain").err


def test_rounding_noise_that_muon_blows_up_does_not_reject_a_graph(clone, device, monkeypatch):
    def noisy(parameters, limit, real=loop.clip_grad_norm_):
        for parameter in parameters:
            parameter.grad *= 1 + 1e-3 * torch.randn_like(parameter) * shaking
        return real(parameters, limit)

    def call(*args, real=GraphedUpdate.__call__):
        shaking.fill_(1)
        return real(*args)

    shaking = torch.zeros((), device=device)
    monkeypatch.setattr(loop, "clip_grad_norm_", noisy)
    monkeypatch.setattr(GraphedUpdate, "__call__", call)
    assert AS_A_GRAPH in clone.train(device=device, optimizer="muon", precision="bf16", embed_dim=64, epochs=1).err


def test_a_graph_that_is_slower_is_not_used(clone, device, monkeypatch):
    replays = []
    monkeypatch.setattr(Trial, "seconds", lambda _, update: 0.003 if isinstance(update, GraphedUpdate) else 0.002)
    monkeypatch.setattr(
        GraphedUpdate, "__call__", lambda *a, real=GraphedUpdate.__call__: replays.append(1) or real(*a)
    )
    assert "goes on with plain updates" in clone.train(device=device).err
    assert len(replays) == 2  # those of the trial


@pytest.mark.parametrize("name", ["default", "speedrun"])
def test_the_host_issues_at_most_20_operations_an_update_and_never_waits(clone, device, monkeypatch, name):
    updates = [[]]

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            updates[-1] += [] if func.is_view else [func.overloadpacket.__name__]
            return func(*args, **(kwargs or {}))

    def call(self, batch, lr, real=Execution.__call__):
        if (number := len(updates)) == 15:
            counter.__enter__()
        elif number == 20:
            counter.__exit__(None, None, None)
        updates.append([])
        return real(self, batch, lr)

    counter = Counter()
    monkeypatch.setattr(Execution, "__call__", call)
    clone.train(device=device, batch_size=1, accumulation_steps=2, epochs=1, **RECIPES[name])
    for operations in updates[15:20]:  # each from one update to the next, so with the loop and the loader
        assert 5 < len(operations) <= 20 and "_local_scalar_dense" not in operations
