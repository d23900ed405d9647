"""`tools.py audit`: which photos it reads, with which backbone, and what it prints."""

import argparse
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from quickvit.audit.oddities import find_oddities, mixed_families, nearest_photos
from quickvit.audit.out_of_fold import judge
from quickvit.audit.outputs import SHOWN_DOUBTS, Audit, write_audit
from quickvit.audit.readings import LAST, MIDDLE, read_photos
from quickvit.checkpoint import Checkpoint
from quickvit.data.cache import Cache
from quickvit.data.dataset import decode_splits
from quickvit.data.findings import Findings
from quickvit.data.leaks import Found
from quickvit.data.preprocess import View
from quickvit.data.scan.layout import ScanOptions
from quickvit.data.scan.sources import scan_training_folder
from quickvit.data.seen import SeenPhotos
from quickvit.messages import UserError, notice
from quickvit.pretrained.sources import load_pretrained
from quickvit.processes import ProcessGroup
from quickvit.runtime import Runtime
from quickvit.settings import DataSettings, make_section
from quickvit.training.checks import check_folders
from quickvit.training.past_run import setting_values

BACKBONE, GRID_SIZE = "timm/vit_small_patch14_dinov2.lvd142m", 16
NEIGHBOURS = 4


def run_audit(args: argparse.Namespace, default_weights: str) -> None:
    if (processes := ProcessGroup.join()).size > 1:
        raise UserError("audit runs in one process. Start it with python, not torchrun.")
    weights = Path(args.weights)
    is_before_training = args.weights == default_weights and not weights.exists()
    model = None if is_before_training else Checkpoint.load(weights)
    values = setting_values(args, weights, model)
    settings, findings = make_section(DataSettings, values), Findings()
    check_folders(settings, weights.parent)
    runtime = Runtime.start(values["device"], values["precision"], processes)
    layout = scan_training_folder(settings.data_dir, findings, ScanOptions.of(values))
    name, backbone = _choose_backbone(args, values, model)

    cache, view = Cache(settings), View(backbone.architecture.image_size, None)
    folders = decode_splits(layout, cache, view, False, settings.data_dir, findings)
    splits, labels = (
        [each.photos for each in folders.values()],
        np.concatenate([each.labels for each in folders.values()]),
    )
    notice("\n".join([f"Auditing {len(labels):,} photos in {settings.data_dir}, with {name}.", *findings.describe()]))
    found = Found.relate(splits, labels, layout.groups, cache, SeenPhotos())
    feature_sets, sharpness = read_photos(backbone, splits, runtime)
    verdicts = judge(feature_sets, labels, len(layout.classes), found.groups)
    order = np.argsort(-verdicts.doubt, kind="stable")
    audit = Audit(
        layout.classes,
        dict(zip(folders, splits, strict=True)),
        found,
        verdicts,
        order,
        nearest_photos([feature_sets[LAST], feature_sets[MIDDLE]], order[:SHOWN_DOUBTS], NEIGHBOURS),
        find_oddities(splits, sharpness, verdicts.remoteness[MIDDLE]),
        mixed_families(splits, found, cache),
    )
    table, page = write_audit(audit, weights.parent, name, settings.data_dir)
    counts = {"Labels in doubt": audit.disputed, "Outliers": audit.oddities["outlier"]}
    counts |= {kind.capitalize(): audit.oddities[kind] for kind in ("blank", "blurred")}
    print(
        *(f"{title}: {len(photos):,}." for title, photos in counts.items()),
        f"Twins with different labels: {len(audit.mixed):,}.",
    )
    print(f"Look at {page}. Then correct the label column in a copy of {table}, and train with --labels COPY.")


def _choose_backbone(
    args: argparse.Namespace, values: dict[str, Any], model: Checkpoint | None
) -> tuple[str, Checkpoint]:
    """Weights that were trained on these photos have learned their wrong labels too, so they are the last resort."""

    def sized(backbone: Checkpoint | None) -> Checkpoint:
        assert backbone
        shape, backbone = backbone.architecture, backbone.plain()
        backbone = backbone.at_size(min(GRID_SIZE, shape.grid_size) * shape.patch_size)
        return replace(
            backbone, preprocessing=replace(backbone.preprocessing, shrink_from=None, drop_rows=False, centre=1.0)
        )

    if args.pretrained:
        return args.pretrained, sized(load_pretrained(args.pretrained))
    with suppress(UserError):
        if (start := load_pretrained(values["pretrained"])) and not start.classes:
            return values["pretrained"], sized(start)
    try:
        return BACKBONE, sized(load_pretrained(BACKBONE))
    except UserError as error:
        if not model:
            raise
        notice(f"Using {args.weights}, which hides the wrong labels that it has learned, because {error}")
        return args.weights, sized(model)
