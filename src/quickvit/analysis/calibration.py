"""Temperature scaling: one number that makes the probabilities mean what they say. It never changes a label."""

import math

import torch.nn.functional as F
from torch import Tensor

MIN_TEMPERATURE, MAX_TEMPERATURE = 0.25, 4.0
PRIOR_WIDTH = 0.5  # of the log temperature: a few photos can move it only a little from 1


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    count = len(labels)

    def cost(log_temperature: float) -> float:
        # N photos without a mistake only show that mistakes are rarer than about 1 in N, so aim no higher.
        scaled = logits / math.exp(log_temperature)
        loss = F.cross_entropy(scaled, labels, reduction="sum", label_smoothing=1 / (count + 2))
        return loss.item() + (log_temperature / PRIOR_WIDTH) ** 2 / 2

    low, high = math.log(MIN_TEMPERATURE), math.log(MAX_TEMPERATURE)
    while high - low > 0.005:
        third = (high - low) / 3
        low, high = (low, high - third) if cost(low + third) < cost(high - third) else (low + third, high)
    return math.exp((low + high) / 2)
