"""Which cheap looks deserve teaching, judged from how the untaught weights do with them on val.

The scout goes by multiply-adds. Only the final choice goes by time.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from quickvit.analysis.promise import Trial
from quickvit.model.architecture import USUAL_PRUNE_KEEP, Architecture
from quickvit.training.distill import Look

GRIDS = (1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 7 / 8)  # shares of the original's grid
CENTRES = (1.0, 0.85, 0.75)  # a small view often gains more from a larger subject than it loses at the edges
SLACK = 2.0  # teaching will cut a look's loss, so the scout allows this many times the user's


def _cascade_cost(first: Trial, original: Trial, loss: float) -> float:
    """With just enough second looks for this expected loss. The promise's margin would only add noise here."""
    losses_left = first.expected_losses[first.sureness.argsort()[::-1]].cumsum() / len(first.sureness)
    return first.seconds + float(np.mean(losses_left > loss)) * original.seconds


def scout(
    shape: Architecture, try_look: Callable[[Look], Trial], original: Trial, max_loss: float, is_new_backbone: bool
) -> tuple[list[Look], dict[Look, Trial]]:
    """The looks to teach, and the untaught ones that could follow them as a second look."""
    trial, full, patch = cache(try_look), shape.grid_size, shape.patch_size
    half_size = max(1, round(full / 2)) * patch
    centre = min(CENTRES, key=lambda centre: trial(Look(half_size, centre=centre)).divergence)

    def plain(grid: int) -> Look:
        """From half the size up to the whole, a look takes in ever more of the edges."""
        size = min(max(1, grid), full) * patch
        return Look(size, centre=round(float(np.interp(size, [half_size, full * patch], [centre, 1])), 2))

    grids = sorted({max(1, round(share * full)) for share in GRIDS + (1,) * is_new_backbone})
    ladder = [*(trial(plain(grid)) for grid in grids), original]
    place = int(np.argmin([_cascade_cost(first, original, SLACK * max_loss) for first in ladder[:-1]]))

    def around(*steps: int) -> list[Look]:
        return [plain(grids[place] + step * max(1, round(full / 16))) for step in steps]

    def beats_shrinking(look: Look) -> bool:
        costs, divergences = zip(*((rung.seconds, rung.divergence) for rung in ladder), strict=True)
        return bool(trial(look).divergence < np.interp(trial(look).seconds, costs, divergences))

    # Teaching lets a smaller view do this grid's work, and fewer tokens let a larger one cost as little.
    looks, (start,) = around(-2, -1, 0), around(0)
    if beats_shrinking(replace(start, prune_keep=USUAL_PRUNE_KEEP)):
        looks += [replace(look, prune_keep=USUAL_PRUNE_KEEP) for look in around(-1, 0, 1)]
    merged = replace(start, merge_tokens=replace(shape, image_size=start.image_size).usual_merge_tokens)
    looks += [merged] * beats_shrinking(merged)
    return list(dict.fromkeys(looks)), {plain(grid): trial(plain(grid)) for grid in grids[place:]}
