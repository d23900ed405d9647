"""Which cheap stages are worth distilling, judged from how the weights do as each of them on val before any training.

The shortlist goes by multiply-adds. Only the final choice goes by time.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from quickvit.accelerate.loss_bound import Trial
from quickvit.accelerate.stage import Stage
from quickvit.model.architecture import USUAL_PRUNE_KEEP, Architecture

GRIDS = (1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 7 / 8)  # shares of the original's grid
CENTRES = (1.0, 0.85, 0.75)  # a small view often gains more from a larger subject than it loses at the edges
SLACK = 2.0  # distillation will cut a stage's loss, so the shortlist allows this many times the user's


def _share_passed_on(first: Trial, loss: float) -> float:
    """Of the photos, for the original to answer, at this expected loss. The loss bound would only add noise here."""
    if first.task.is_multi_label:  # it gets no second stage, so it must do alone
        return float(first.expected_losses.mean() > loss)
    losses_left = first.expected_losses[first.margins.argsort()[::-1]].cumsum() / len(first.margins)
    return float(np.mean(losses_left > loss))


def shortlist(
    architecture: Architecture,
    try_stage: Callable[[Stage], Trial],
    cost: Callable[[Stage], float],
    centres: tuple[float, ...],
    max_loss: float,
    is_new_backbone: bool,
) -> tuple[list[Stage], dict[Stage, Trial]]:
    """The first stages to distil, and the second stages that could follow them as they are.

    `cost` is a stage's multiply-adds, as a share of the original's.
    """
    trial, cost, full, patch = cache(try_stage), cache(cost), architecture.grid_size, architecture.patch_size
    half_size = max(1, round(full / 2)) * patch
    centre = min(centres, key=lambda centre: trial(Stage(half_size, centre=centre)).divergence)

    def plain(grid: int) -> Stage:
        """From half the size up to the whole, a stage takes in ever more of the edges."""
        size = min(max(1, grid), full) * patch
        return Stage(size, centre=round(float(np.interp(size, [half_size, full * patch], [centre, 1])), 2))

    grids = sorted({max(1, round(share * full)) for share in GRIDS + (1,) * is_new_backbone})
    by_size = [plain(grid) for grid in grids]
    place = int(np.argmin([cost(stage) + _share_passed_on(trial(stage), SLACK * max_loss) for stage in by_size]))

    def around(*steps: int) -> list[Stage]:
        return [plain(grids[place] + step * max(1, round(full / 16))) for step in steps]

    def beats_shrinking(stage: Stage) -> bool:
        costs, divergences = [*map(cost, by_size), 1], [*(trial(each).divergence for each in by_size), 0]
        return bool(trial(stage).divergence < np.interp(cost(stage), costs, divergences))

    # Distillation lets a smaller view do this grid's work, and fewer tokens let a larger one cost as little.
    stages, (start,) = around(-2, -1, 0), around(0)
    if beats_shrinking(replace(start, prune_keep=USUAL_PRUNE_KEEP)):
        stages += [replace(stage, prune_keep=USUAL_PRUNE_KEEP) for stage in around(-1, 0, 1)]
    merged = replace(start, merge_tokens=replace(architecture, image_size=start.image_size).usual_merge_tokens)
    stages += [merged] * beats_shrinking(merged)
    return list(dict.fromkeys(stages)), {stage: trial(stage) for stage in by_size[place:]}
