"""Fits the head alone to a frozen backbone's features, in several ways, and keeps the one with the least val loss."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quickvit.messages import is_out_of_memory, notice
from quickvit.task import task_for
from quickvit.training.calibration import fit_temperature
from quickvit.training.recorder import Recorder
from quickvit.training.validation import Validator
from quickvit.transfer.discriminant import Discriminant

PENALTIES = (300.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.3)  # on the squared weights, against the summed loss
MULTI_LABEL_PENALTIES = (3000.0, 1000.0, *PENALTIES)  # a label with few photos overfits sooner
PATIENCE = 2  # weaker penalties to try after the best so far
SHRINKAGES = (0.1, 0.3, 1.0, 3.0)
MIN_PHOTOS_A_CLASS = 8  # on average; with fewer, logistic regression is slow, and loses to the discriminant
SOFTENING = 0.25  # of a fitted head's logits, before training with label smoothing


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor
    val_loss: float


def linear_probe(validator: Validator, recorder: Recorder) -> None:
    """Epoch 0. It competes for best.pth, so training that goes wrong costs nothing but time."""
    model, data, started = validator.model, validator.data, time.perf_counter()
    train = validator.observer(validator.loaders["train"], model.features)
    speed = len(data.train) / (time.perf_counter() - started)
    val = validator.observer(validator.loaders["val"], model.features)
    features, val_features = train.outputs, val.outputs
    labels, val_labels = torch.from_numpy(data.train.labels), torch.from_numpy(data.val.labels)
    training = recorder.run.settings.training
    fit_head(model.head, (features, labels), (val_features, val_labels), data.is_imbalanced, quick=training.retrains)
    weight, bias = model.head.weight.detach().cpu(), model.head.bias.detach().cpu()
    train_loss = data.task.loss(F.linear(features, weight, bias), labels).mean().item()
    val = val._replace(outputs=F.linear(val_features, weight, bias))
    recorder.keep_if_best(0, val, train)
    # A head that is already sure leaves the backbone little to learn. A multi-label head is seldom sure.
    if training.epochs and training.label_smoothing and not data.task.is_multi_label:
        for parameter in model.head.parameters():
            parameter.detach().mul_(SOFTENING)
    recorder.end_epoch(0, train_loss, 0.0, speed, val)


def fit_head(
    head: nn.Linear,
    train: tuple[Tensor, Tensor],
    val: tuple[Tensor, Tensor],
    balance_classes: bool,
    quick: bool = False,
) -> None:
    """`train` and `val` are each [N, D] features and their labels."""

    @torch.no_grad()
    def fit_on(device: torch.device) -> None:
        features, labels, val_features, val_labels = (part.to(device) for part in (*train, *val))
        centre, spread = features.mean(dim=0), features.std(dim=0).mean().clamp(min=1e-6)
        class_weights = 1 / labels.bincount(minlength=head.out_features) if balance_classes else None
        scaled, val_scaled = (features - centre) / spread, (val_features - centre) / spread
        best = Fitting(scaled, labels, val_scaled, val_labels, head.out_features, class_weights).best(quick)
        head.weight.copy_(weight := best.weight / spread)
        head.bias.copy_(best.bias - weight @ centre)

    try:
        return fit_on(head.weight.device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    notice("The features do not fit on the GPU, so the head is fitted on the CPU.")
    return fit_on(torch.device("cpu"))


@dataclass(frozen=True)
class Fitting:
    features: Tensor
    labels: Tensor
    val_features: Tensor
    val_labels: Tensor
    classes: int
    class_weights: Tensor | None

    def best(self, quick: bool) -> Head:
        if self.labels.ndim == 2:
            return _least_loss(*self.regressions())
        if quick or len(self.labels) < MIN_PHOTOS_A_CLASS * self.classes:
            return _least_loss(*self.discriminants())
        first, second = _least_loss(*self.regressions()), _least_loss(*self.discriminants())
        return _least_loss(
            first, second, self.scored((first.weight + second.weight) / 2, (first.bias + second.bias) / 2)
        )

    def scored(self, weight: Tensor, bias: Tensor) -> Head:
        """At its best temperature, since a strong penalty makes a good head look unsure."""
        logits = F.linear(self.val_features, weight, bias)
        temperature = fit_temperature(logits, self.val_labels)
        val_loss = self._mean_loss(logits / temperature, self.val_labels).item()
        return Head(weight / temperature, bias / temperature, val_loss)

    def _mean_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = task_for(self.val_labels).loss(logits, labels)
        if self.class_weights is None:
            return losses.mean()
        return losses @ self.class_weights[labels] / self.class_weights[labels].sum()

    def discriminants(self) -> Iterator[Head]:
        discriminant = Discriminant(self.features.cpu(), self.labels.cpu(), self.classes)
        for shrinkage in SHRINKAGES:
            yield self.scored(*(part.to(self.features.device) for part in discriminant.head(shrinkage)))

    def regressions(self) -> list[Head]:
        """Logistic ones. Each starts from the one before."""
        weight = self.features.new_zeros(self.classes, self.features.shape[1], requires_grad=True)
        bias = self.features.new_zeros(self.classes, requires_grad=True)
        heads: list[Head] = []
        for penalty in MULTI_LABEL_PENALTIES if task_for(self.val_labels).is_multi_label else PENALTIES:
            self._regress(weight, bias, penalty)
            heads.append(self.scored(weight, bias))
            if len(heads) > PATIENCE and heads[-1 - PATIENCE] is _least_loss(*heads):
                break
        return heads

    def _regress(self, weight: Tensor, bias: Tensor, penalty: float) -> None:
        def loss() -> Tensor:
            weight.grad = bias.grad = None
            value = self._mean_loss(F.linear(self.features, weight, bias), self.labels)
            value = value + penalty / (2 * len(self.labels)) * weight.square().sum()
            value.backward()
            return value.detach()

        torch.optim.LBFGS([weight, bias], max_iter=60, history_size=10, line_search_fn="strong_wolfe").step(loss)


def _least_loss(*heads: Head) -> Head:
    return min(heads, key=lambda head: head.val_loss)
