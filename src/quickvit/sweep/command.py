"""`tools.py sweep`: each variant is an ordinary run of train.py, in a folder of its own."""

import argparse
import json
import runpy
import sys
import time
from contextlib import redirect_stdout
from dataclasses import fields, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from quickvit.checkpoint import FORMAT_VERSION, Checkpoint
from quickvit.data.cache import digest
from quickvit.devices import choose_device
from quickvit.files import write_text
from quickvit.memory import free_memory
from quickvit.messages import Stopped, UserError, notice
from quickvit.model.architecture import Architecture, choose_architecture
from quickvit.pretrained.sources import load_pretrained
from quickvit.processes import ProcessGroup
from quickvit.runtime import Runtime
from quickvit.settings import TYPES, RunSettings, Settings, checked_layer, load_settings, read_config, settings_from
from quickvit.sweep.table import measure_rows, native_size_warning, write_sweep
from quickvit.sweep.variants import BASELINE, DEFAULT_VARIANTS, variant_changes
from quickvit.training.checks import check_folders
from quickvit.training.outputs import Outputs
from quickvit.training.start import datasets_for, keeping_the_view
from quickvit.transfer.planner import plan_fine_tuning

FREE_TO_CHANGE = (*(field.name for field in fields(RunSettings)), "cache_dir", "cache_gb", "workers")
# The variants that drop patches could not have the first three, and all must share one recipe.
SHARED_RECIPE = {"patch_dropout": 0.0, "start_scale": 1.0, "mirror_view": False, "auto_tune": False}


def run_sweep(args: argparse.Namespace) -> None:
    if (processes := ProcessGroup.join()).size > 1:
        raise UserError("a sweep runs in one process. Start it with python, not torchrun.")
    base, earlier = _base_settings(args)
    folder = Path(base.run.output_dir) / "sweep"
    names = [name for name in earlier.get("variants", []) if args.resume or _is_done(_place(folder, name))]
    names += args.variants or ([] if args.resume else DEFAULT_VARIANTS)
    folders = {name: _place(folder, name) for name in (BASELINE, *names)}
    start = load_pretrained(base.model.pretrained)
    if not args.resume:
        base, start = _one_recipe(keeping_the_view(base, start), start, processes)
    variants, shapes = _plan(base, start, folders)
    device = choose_device(base.run.device)

    check_folders(base.data, folder.parent)
    data = datasets_for(base, shapes[BASELINE].image_size, start)
    if data.task.is_multi_label:
        raise UserError("a sweep compares accuracy photo by photo, so it needs one label a photo. Try accelerate.")
    if "test" not in data.splits and any(v.training.seed != base.training.seed for v in variants.values()):
        raise UserError("another seed can hold out other photos, so comparing seeds needs a test folder. Add one.")
    record: dict[str, Any] = {"settings": base.flat(), "photos": data.signature, "variants": list(folders)[1:]}
    record["format_version"] = FORMAT_VERSION
    record["pretrained weights"] = start and digest(start.model["norm.weight"].tolist())
    _check_unchanged(record, earlier, folder)
    native_side = round(np.median(data.train.photos.facts["size"].min(axis=1)) * (base.view.crop_fraction or 1))
    if warning := native_size_warning({name: shape.image_size for name, shape in shapes.items()}, native_side):
        notice(warning)

    outputs = Outputs(folder, processes)
    outputs.claim()
    try:
        write_text(folder / "sweep.json", json.dumps(record, indent=2) + "\n")
        for number, (name, settings) in enumerate(variants.items(), start=1):
            is_done = _is_done(folders[name])
            notice(f"\n== {name} ({number} of {len(variants)}){': already done' if is_done else ''}")
            if not is_done:
                _train(args.scripts / "train.py", settings)
        notice("\nTiming all the variants. Leave the machine quiet.")
        print(write_sweep(folder, measure_rows(folders, base.run.device), warning, str(device)), end="")
    finally:
        outputs.close()
    notice(f"The table, its CSV and the plot are in {folder}.")


def _place(sweep_folder: Path, variant: str) -> Path:
    return sweep_folder / quote(variant, safe="+=")


def _is_done(folder: Path) -> bool:
    return (folder / "results.json").exists()


def _base_settings(args: argparse.Namespace) -> tuple[Settings, dict[str, Any]]:
    """And the record of the sweep that is already in their output_dir, if there is one."""
    flags = {name: value for name, value in vars(args).items() if name in TYPES}
    # The baseline has no use for these two, which it would refuse as flags. They are for the variants.
    for_variants: dict[str, Any] = {name: flags.pop(name) for name in ("keep_ratio", "teacher") if name in flags}

    config = args.scripts / "config.py"
    base = load_settings(config, args.preset, args.config, flags)
    record = Path(base.run.output_dir) / "sweep" / "sweep.json"
    earlier = json.loads(record.read_bytes()) if record.exists() else {}
    if args.resume:
        if not earlier:
            raise UserError(f"there is no sweep in {record.parent}. Check --output-dir, or drop --resume.")
        flags["output_dir"] = base.run.output_dir  # all that a preset or a config file is still read for
        base = settings_from(read_config(config)[0] | earlier["settings"], flags)
    values = base.flat() | checked_layer(for_variants, "a flag")
    return replace(settings_from(values, flags={}), overrides=base.overrides), earlier


def _one_recipe(
    base: Settings, start: Checkpoint | None, processes: ProcessGroup
) -> tuple[Settings, Checkpoint | None]:
    """What auto_tune chooses for the baseline, all the variants get. They must be trained to be worth comparing."""
    if base.training.minutes:
        raise UserError("a sweep compares its variants at equal epochs, so it takes no minutes. Give --epochs.")
    if base.training.auto_tune:
        runtime = Runtime.start(base.run.device, base.run.precision, processes)
        base, start = plan_fine_tuning(base, start, runtime, time.monotonic(), must_train=True)
    return settings_from(base.flat() | SHARED_RECIPE, flags={}), start


def _plan(
    base: Settings, start: Checkpoint | None, folders: dict[str, Path]
) -> tuple[dict[str, Settings], dict[str, Architecture]]:
    """Every variant is checked now, so that a mistake in the last does not wait for hours."""

    shape = choose_architecture(base.model, start.architecture if start else None)
    baseline_weights = folders[BASELINE] / "best.pth"
    sources = {base.model.pretrained: start.architecture if start else None, str(baseline_weights): shape}
    if shape.drops_patches or base.view.drop_rows_from:
        raise UserError("the baseline must see all its patches. Put that in a variant: --variants merge_tokens=8, say.")
    variants, shapes = {}, {}
    for name, folder in folders.items():
        try:
            changes = variant_changes(name, base, shape, baseline_weights) | {"output_dir": str(folder)}
            variants[name] = settings = settings_from(base.flat(), changes)
            if (source := settings.model.pretrained) not in sources:
                sources[source] = other.architecture if (other := load_pretrained(source)) else None
            shapes[name] = choose_architecture(settings.model, sources[source])
        except UserError as error:
            raise UserError(f"in variant {name}, {error}") from error
    return variants, shapes


def _check_unchanged(record: dict[str, Any], earlier: dict[str, Any], folder: Path) -> None:
    """Rows from other settings or other photos must never share a table."""
    if not any(folder.glob("*/*.pth")) or not earlier:
        return
    remedy = "To start afresh, use another --output-dir, or delete that folder."
    if earlier.get("format_version") != FORMAT_VERSION:
        raise UserError(f"the sweep in {folder} is from another version of quickvit, which scores otherwise. {remedy}")
    for name, before in earlier["settings"].items():
        if name not in FREE_TO_CHANGE and (now := record["settings"].get(name, before)) != before:
            raise UserError(f"the sweep in {folder} has {name} {before}, not {now}. {remedy}")
    for name in ("photos", "pretrained weights"):
        if earlier[name] != record[name]:
            raise UserError(f"the {name} have changed since the sweep in {folder} began. {remedy}")
    if not any((folder / BASELINE).glob("*.pth")):
        raise UserError(f"the baseline in {folder} is gone, and other variants may be made from it. {remedy}")


def _train(script: Path, settings: Settings) -> None:
    folder = Path(settings.run.output_dir)
    lines = [f"{name} = {value!r}\n" for name, value in settings.flat().items()] + ["presets = {}\n"]
    write_text(folder / "settings.py", "".join(lines))  # for `train.py --config`, here and by hand
    argv = ["--config", str(folder / "settings.py")] + ["--resume"] * (folder / "last.pth").exists()
    argv += ["--mirror-view", str(settings.model.mirror_view)]  # only a flag outranks a pretrained best.pth's own
    try:
        with redirect_stdout(sys.stderr):
            runpy.run_path(str(script))["main"](argv)
    except Stopped as stop:
        raise Stopped("Stopped and saved. To go on, run the same command again.") from stop
    free_memory()  # or the later variants would find the GPU full
