"""Fits the head alone to a frozen backbone's features: logistic regression, with its penalty chosen on val."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PENALTIES = (300.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.3)  # on the squared weights, against the summed loss
SMOOTHING = 0.01  # lets the search see that a confident mistake on val may be a wrong label


def fit_head(head: nn.Linear, train: tuple[Tensor, Tensor], val: tuple[Tensor, Tensor], balance_classes: bool) -> None:
    """`train` and `val` are each [N, D] features and [N] labels."""
    (features, labels), (val_features, val_labels) = (
        (part.to(head.weight.device) for part in split) for split in (train, val)
    )
    centre, spread = features.mean(dim=0), features.std(dim=0).mean().clamp(min=1e-6)
    features, val_features = (features - centre) / spread, (val_features - centre) / spread
    class_weights = 1 / labels.bincount(minlength=head.out_features) if balance_classes else None
    weight, bias = (torch.zeros_like(parameter, requires_grad=True) for parameter in (head.weight, head.bias))

    best_loss = torch.inf
    for penalty in PENALTIES:  # each fit starts from the one before
        solver = torch.optim.LBFGS([weight, bias], max_iter=60, history_size=10, line_search_fn="strong_wolfe")

        def loss(penalty: float = penalty) -> Tensor:
            weight.grad = bias.grad = None
            value = F.cross_entropy(F.linear(features, weight, bias), labels, class_weights)
            value = value + penalty / (2 * len(labels)) * weight.square().sum()
            value.backward()
            return value.detach()

        solver.step(loss)
        with torch.no_grad():
            # Judged at its best temperature, since a strong penalty makes a good head look unsure.
            logits = F.linear(val_features, weight, bias)
            val_loss = min(
                F.cross_entropy(logits * scale, val_labels, class_weights, label_smoothing=SMOOTHING).item()
                for scale in (0.5, 0.7, 1, 1.4, 2, 3)
            )
            if not val_loss < best_loss:
                break
            best_loss = val_loss
            head.weight.copy_(weight / spread)
            head.bias.copy_(bias - head.weight @ centre)
