"""Brings what a checkpoint of format version 1 holds up to version 2."""

from dataclasses import replace
from typing import Any

import numpy as np

from quickvit.data.preprocess import Preprocessing
from quickvit.data.seen import SeenPhotos

# Their defaults have changed since, and a run must go on with the values that it began with.
PINNED_SETTINGS = ("crop_fraction", "flip", "image_size", "grid_size")
# Presets have gained these since. They would change what is trained, if the run were resumed with its --preset.
LATER_SETTINGS = {"whiten_stem": False, "mirror_view": False, "layer_decay": 1.0, "balanced_loss": False}


def from_version_1(contents: dict[str, Any]) -> dict[str, Any]:
    seen = SeenPhotos(is_complete=False)
    upgraded = contents | {"seen": seen.text, "made_from": None}
    if training := contents["training"]:
        training, view = dict(training), Preprocessing.from_dict(contents["preprocessing"]).view
        checksums, value_range = training.pop("trained_on").numpy(), np.array(view.value_range or ())
        seen = replace(seen, checksums=checksums, checksum_side=view.decoded_side, checksum_range=value_range)
        upgraded["seen"] = seen.text
        pinned = {name: training["settings"][name] for name in PINNED_SETTINGS}
        before = training["overrides"]
        training["overrides"] = before | {"copy": before["copy"] | pinned, "chosen": before["chosen"] | LATER_SETTINGS}
        training["progress"] = training["progress"] | {"in_name_order": True}
        upgraded["training"] = training | {"data": None}  # its signature was of the files' names
    return upgraded
