"""Linear discriminant analysis: each class is a cloud round its mean, and all the clouds share one shape.

The shape is learned from all the classes together, so this beats logistic regression where each has few photos.
"""

import torch
from torch import Tensor

LOGIT_SPREAD = 3.0  # its own logits are far too sure, so they are scaled to about where a temperature can take over


class Discriminant:
    def __init__(self, features: Tensor, labels: Tensor, classes: int) -> None:
        """[N, D] and [N]"""
        self.features = features
        counts = labels.bincount(minlength=classes)
        means = features.new_zeros(classes, features.shape[1]).index_add(0, labels, features)
        means /= counts.clamp(min=1)[:, None]
        offsets = features - means[labels]
        self.covariance, self.centre = offsets.T @ offsets / len(offsets), means[counts > 0].mean(dim=0)
        self.means = means - self.centre

    def head(self, shrinkage: float) -> tuple[Tensor, Tensor]:
        """A weight and a bias. `shrinkage` rounds the clouds: it adds that many mean variances in every direction."""
        added = shrinkage * self.covariance.diagonal().mean() + 1e-6
        weight = torch.linalg.solve(self.covariance + torch.diag(added.expand(len(self.covariance))), self.means.T).T
        bias = -(weight * (self.centre + self.means / 2)).sum(dim=1)
        scale = LOGIT_SPREAD / (self.features @ weight.T + bias).std(dim=1).mean().clamp(min=1e-9)
        return weight * scale, bias * scale
