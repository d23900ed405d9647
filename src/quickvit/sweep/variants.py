"""A sweep's variants. A name such as `ste+mae+keep_ratio=0.75` lists its changes to the baseline's settings."""

from pathlib import Path
from typing import Any

from quickvit.messages import UserError, suggestion
from quickvit.model.architecture import USUAL_PRUNE_KEEP, Architecture
from quickvit.settings import LEARNED_ROUTERS, SET_BY_MODEL, Settings, checked_layer

BASELINE = "baseline"
DEFAULT_VARIANTS = (
    *("smaller", "half-size", "half-size+drop-rows", "grayscale", "smaller+untrained", "half-size+untrained"),
    *("random", "centre", "saliency", "gumbel", "ste", "ste+mae", "ste+distil"),
    *("merge", "prune", "merge+untrained", "prune+untrained"),
)
SHARED_BY_ALL = ("data_dir", "output_dir", "val_fraction")


def variant_changes(name: str, base: Settings, shape: Architecture, baseline_weights: Path) -> dict[str, Any]:
    """`shape` is the baseline's."""
    as_many_patches = round(shape.grid_size * base.model.keep_ratio**0.5)  # as a router keeps
    words: dict[str, dict[str, Any]] = {
        BASELINE: {},
        "smaller": {"image_size": max(1, as_many_patches) * shape.patch_size},
        "half-size": {"image_size": max(1, shape.grid_size // 2) * shape.patch_size},
        "drop-rows": {"drop_rows_from": shape.image_size},
        "grayscale": {"grayscale": True},
        **{router: {"router": router} for router in ("random", "centre", *LEARNED_ROUTERS)},
        "mae": {"mae_weight": 1.0},
        "distil": {"router_epochs": 5, "teacher": base.training.teacher or str(baseline_weights)},
        "merge": {"merge_tokens": shape.usual_merge_tokens},
        "prune": {"prune_keep": USUAL_PRUNE_KEEP},
        "untrained": {"pretrained": str(baseline_weights), "epochs": 0, "linear_fit": False},
    }
    if "," in name:
        raise UserError("there is a comma. Put spaces between variants, and + between the parts of one.")
    changes: dict[str, Any] = {}
    for part in name.split("+"):
        setting, is_setting, value = part.partition("=")
        if not is_setting and part not in words:
            raise UserError(f"{part} is no kind of variant.{suggestion(part, words)} Use {', '.join(words)} or NAME=X.")
        changes |= checked_layer({setting.replace("-", "_"): value}, "it") if is_setting else words[part]
    if shared := [setting for setting in SHARED_BY_ALL if setting in changes]:
        raise UserError(f"{shared[0]} must be the same for all the variants. Give it as a flag.")
    if "drop_rows_from" in changes and not changes.keys() & {"image_size", "grid_size"}:
        raise UserError("at the full size there are no rows to drop. Use half-size+drop-rows, say.")
    return dict.fromkeys(SET_BY_MODEL) | changes if "model" in changes else changes
