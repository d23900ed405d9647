"""Fits the head alone to a frozen backbone's features: logistic regression, with its penalty chosen on val."""

import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quickvit.analysis.calibration import fit_temperature
from quickvit.messages import is_out_of_memory, notice
from quickvit.training.recorder import Recorder
from quickvit.training.validation import Validator

PENALTIES = (300.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.3)  # on the squared weights, against the summed loss
PATIENCE = 2  # weaker penalties to try after the best so far


def linear_probe(validator: Validator, recorder: Recorder) -> None:
    """Epoch 0. It competes for best.pth like any other, so fine-tuning can never end worse on val."""
    model, data, started = validator.model, validator.data, time.perf_counter()
    features = validator.run(model.features, "train")
    speed = len(features) / (time.perf_counter() - started)
    val_features = validator.run(model.features, "val")
    labels, val_labels = torch.from_numpy(data.train.labels), torch.from_numpy(data.val.labels)
    fit_head(model.head, (features, labels), (val_features, val_labels), data.is_imbalanced)
    weight, bias = model.head.weight.detach().cpu(), model.head.bias.detach().cpu()
    train_loss = F.cross_entropy(F.linear(features, weight, bias), labels).item()
    recorder.end_epoch(0, train_loss, 0.0, speed, F.linear(val_features, weight, bias))


def fit_head(head: nn.Linear, train: tuple[Tensor, Tensor], val: tuple[Tensor, Tensor], balance_classes: bool) -> None:
    """`train` and `val` are each [N, D] features and [N] labels. Training labels may be [N, classes] probabilities."""
    try:
        return _fit_on(head.weight.device, head, train, val, balance_classes)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    notice("The features do not fit on the GPU, so the head is fitted on the CPU.")
    return _fit_on(torch.device("cpu"), head, train, val, balance_classes)


@torch.no_grad()
def _fit_on(
    device: torch.device,
    head: nn.Linear,
    train: tuple[Tensor, Tensor],
    val: tuple[Tensor, Tensor],
    balance_classes: bool,
) -> None:
    features, labels, val_features, val_labels = (part.to(device) for part in (*train, *val))
    centre, spread = features.mean(dim=0), features.std(dim=0).mean().clamp(min=1e-6)
    features, val_features = (features - centre) / spread, (val_features - centre) / spread
    class_weights = 1 / labels.bincount(minlength=head.out_features) if balance_classes else None
    weight, bias = (torch.zeros(part.shape, device=device, requires_grad=True) for part in (head.weight, head.bias))

    best_loss, best_index = torch.inf, 0
    for index, penalty in enumerate(PENALTIES):  # each fit starts from the one before
        _regress(weight, bias, features, labels, class_weights, penalty)
        # Judged at its best temperature, since a strong penalty makes a good head look unsure.
        logits = F.linear(val_features, weight, bias)
        temperature = fit_temperature(logits, val_labels)
        val_loss = F.cross_entropy(logits / temperature, val_labels, class_weights).item()
        if val_loss < best_loss:
            best_loss, best_index = val_loss, index
            head.weight.copy_(scaled := weight / spread / temperature)
            head.bias.copy_(bias / temperature - scaled @ centre)
        elif index - best_index >= PATIENCE:
            break


def _regress(
    weight: Tensor, bias: Tensor, features: Tensor, labels: Tensor, class_weights: Tensor | None, penalty: float
) -> None:
    def loss() -> Tensor:
        weight.grad = bias.grad = None
        value = F.cross_entropy(F.linear(features, weight, bias), labels, class_weights)
        value = value + penalty / (2 * len(labels)) * weight.square().sum()
        value.backward()
        return value.detach()

    torch.optim.LBFGS([weight, bias], max_iter=60, history_size=10, line_search_fn="strong_wolfe").step(loss)
