"""Temperature scaling: one number that makes the probabilities mean what they say. It never changes their order."""

import math

from torch import Tensor

from quickvit.task import Task, task_for

MIN_TEMPERATURE, MAX_TEMPERATURE = 0.25, 4.0
PRIOR_WIDTH = 0.5  # of the log temperature: a few photos can move it only a little from 1


def calibrate(logits: Tensor, labels: Tensor) -> tuple[float, Task]:
    """The temperature, and the task with the cut-offs that suit it."""
    temperature, task = fit_temperature(logits, labels), task_for(labels)
    return temperature, task.tuned(labels.numpy(), task.probabilities(logits / temperature).numpy())


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    count, task = len(labels), task_for(labels)

    def cost(log_temperature: float) -> float:
        # N photos without a mistake only show that mistakes are rarer than about 1 in N, so aim no higher.
        loss = task.loss(logits / math.exp(log_temperature), labels, smoothing=1 / (count + 2)).sum()
        return loss.item() + (log_temperature / PRIOR_WIDTH) ** 2 / 2

    low, high = math.log(MIN_TEMPERATURE), math.log(MAX_TEMPERATURE)
    while high - low > 0.005:
        third = (high - low) / 3
        low, high = (low, high - third) if cost(low + third) < cost(high - third) else (low + third, high)
    return math.exp((low + high) / 2)
