"""Tries a faster way to update against the plain one, from the same weights, and leaves no trace of the attempt."""

import time
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from quickvit.training.batches import Batch
from quickvit.training.loop import Update, Updater
from quickvit.training.optimizer import parameters_of, reset_scaler

TRIAL_LRS = (1e-5, 3e-5)  # two updates, since a graph can be right once and still keep a stale value
TIMED_UPDATES, TIMING_SECONDS = 10, 0.05  # whichever ends first


class Outcome(NamedTuple):
    """What the trial's updates did."""

    readings: Tensor  # [2, updates]: the losses and the gradient norms
    gradients: list[Tensor]  # of the last update, in one flat tensor for each of the optimiser's groups
    changes: list[Tensor]  # to the weights, likewise


class Trial:
    def __init__(self, updater: Updater, batch: Batch) -> None:
        """The optimiser has made its state by now, so everything that an update changes can be copied."""
        assert isinstance(updater.objective, nn.Module)
        self.updater, optimizer = updater, updater.optimizer
        # A graph is recorded on `batch`. These two differ from it, so a graph that ignores any of its inputs fails.
        half = batch[len(batch) // 2 :].padded(len(batch))
        self.batch, self.batches = batch, [batch.map(lambda tensor: tensor.roll(1, 0)), half]
        averages = [tensor for state in optimizer.state.values() for tensor in state.values()]
        self.state = [
            tensor.detach() for tensor in (*parameters_of(optimizer), *updater.objective.buffers(), *averages)
        ]
        self.saved, self.saved_scaler = [tensor.clone() for tensor in self.state], updater.scaler.state_dict()

    def restore(self) -> None:
        """In place, since a graph has recorded where these tensors are."""
        for tensor, saved in zip(self.state, self.saved, strict=True):
            tensor.copy_(saved)
        reset_scaler(self.updater.scaler)
        self.updater.scaler.load_state_dict(self.saved_scaler)

    def run_reference(self, plain: Update) -> bool:
        """False if an update was skipped, since that leaves nothing to compare."""
        self.reference = self._outcome(plain)
        return bool(self.reference.readings.isfinite().all())

    def check(self, update: Update, tolerance: float) -> None:
        if (gap := difference(self._outcome(update), self.reference)) > tolerance:
            raise ValueError(f"it differs from a plain update by {gap:.0%}")

    def _outcome(self, update: Update) -> Outcome:
        groups = [group["params"] for group in self.updater.optimizer.param_groups]
        self.restore()
        before, readings = [_flat(group) for group in groups], []
        for seed, (batch, lr) in enumerate(zip(self.batches, TRIAL_LRS, strict=True)):
            self.updater.runtime.seed(seed)
            readings.append(torch.stack(update(batch, lr)))
        gradients = [_flat(torch.zeros_like(p) if p.grad is None else p.grad for p in group) for group in groups]
        changes = [_flat(group) - old for group, old in zip(groups, before, strict=True)]
        return Outcome(torch.stack(readings, dim=1), gradients, changes)

    def seconds(self, update: Update) -> float:
        """For one update. Every process runs as many, and gets the slowest one's time."""

        def timed(count: int) -> float:
            started = time.perf_counter()
            for _ in range(count):
                loss, _ = update(self.batch, TRIAL_LRS[0])
            loss.item()  # waits for the device
            return max(self.updater.runtime.processes.gather(time.perf_counter() - started)) / count

        return min(first := timed(1), timed(min(TIMED_UPDATES, max(1, round(TIMING_SECONDS / first)))))


def difference(ours: Outcome, plain: Outcome) -> float:
    """The largest relative difference in the losses, the gradients and the changes to the weights."""
    pairs = [*zip(ours.readings, plain.readings, strict=True), *zip(ours.gradients, plain.gradients, strict=True)]
    gaps = [((a - b).norm(), b.norm()) for a, b in pairs]
    # Adam and Muon blow rounding noise up to the size of a step, so single weights may differ a lot. What must agree
    # is the length of the step, and how far it goes along the gradient.
    for our_change, change, gradient in zip(ours.changes, plain.changes, plain.gradients, strict=True):
        gaps.append(((our_change.norm() - change.norm()).abs(), change.norm()))
        gaps.append((((our_change - change) * gradient).sum().abs(), (change * gradient).abs().sum()))
    return torch.stack([gap / size.clamp(min=1e-30) for gap, size in gaps]).nan_to_num(nan=torch.inf).max().item()


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])
