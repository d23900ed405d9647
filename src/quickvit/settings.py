"""Turns config.py, a preset and flags into frozen, typed, checked sections. The defaults are all in config.py."""

import math
import os
import re
import runpy
import traceback
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from types import ModuleType, NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from quickvit.messages import UserError, first_line, suggestion


class Rule(NamedTuple):
    wording: str
    holds: Callable[[Any], bool]


Count = Annotated[int, Rule("a whole number from 1 up", lambda n: n >= 1)]
Whole = Annotated[int, Rule("a whole number from 0 to 4294967295", lambda n: 0 <= n < 2**32)]
Pixels = Annotated[int, Rule("a whole number from 1 to 2048", lambda n: 1 <= n <= 2048)]
Positive = Annotated[float, Rule("a number above 0", lambda x: 0 < x < math.inf)]
Amount = Annotated[float, Rule("a number from 0 up", lambda x: 0 <= x < math.inf)]
Chance = Annotated[float, Rule("at least 0 and below 1", lambda x: 0 <= x < 1)]
Share = Annotated[float, Rule("above 0 and at most 1", lambda x: 0 < x <= 1)]
CropShare = Annotated[float, Rule("from 0.5 to 1", lambda x: 0.5 <= x <= 1)]
HeldOut = Annotated[float, Rule("above 0 and below 1", lambda x: 0 < x < 1)]
Switch = Annotated[bool, Rule("true or false", lambda _: True)]
Text = Annotated[str, Rule("a name or a path", bool)]
Device = Annotated[str, Rule("auto, cpu, mps, cuda or cuda:N", re.compile(r"auto|cpu|mps|cuda(:\d+)?").fullmatch)]


@dataclass(frozen=True)
class DataSettings:
    data_dir: Text
    val_fraction: HeldOut
    rebalance: Switch
    cache_dir: Text | None
    cache_gb: Amount
    workers: Count | None
    # A config.py from before these settings lacks them.
    exclude: Text | None = None
    labels: Text | None = None
    label_column: Text | None = None
    group: Text | None = None


@dataclass(frozen=True)
class ModelSettings:
    model: Literal["tiny", "small", "base"]
    pretrained: Text | None
    image_size: Pixels | None
    grid_size: Count | None
    stem: Literal["patch", "conv"] | None
    patch_size: Count | None
    embed_dim: Count | None
    depth: Count | None
    num_heads: Count | None
    positions: Literal["random", "waves"]
    position_std: Amount
    router: Literal["saliency", "ste", "gumbel", "random", "centre"] | None
    keep_ratio: Share
    merge_tokens: Whole
    prune_keep: Share
    mirror_view: Switch = False  # a config.py from before this setting lacks it


@dataclass(frozen=True)
class ViewSettings:
    min_crop_area: Share
    flip: Switch | None
    jitter: Chance
    crop_fraction: CropShare | None
    grayscale: Switch
    drop_rows_from: Pixels | None


@dataclass(frozen=True)
class TrainingSettings:
    epochs: Amount
    batch_size: Count
    accumulation_steps: Count
    optimizer: Literal["adamw", "muon"]
    lr: Positive | None
    warmup_fraction: Chance
    hold_fraction: Chance
    start_scale: Share
    weight_decay: Amount
    max_grad_norm: Positive | None
    label_smoothing: Chance
    dropout: Chance
    drop_path: Chance
    patch_dropout: Chance
    seed: Whole
    linear_fit: Switch
    frozen_fraction: Chance
    mae_weight: Amount
    router_epochs: Whole
    router_lr: Positive
    teacher: Text | None
    # A config.py from before these settings lacks them.
    minutes: Positive | None = None
    auto_tune: Switch = False
    auto_size: Switch = False
    whiten_stem: Switch = False
    layer_decay: Share = 1.0
    balanced_loss: Switch = False
    val_every: Count = 1

    @property
    def retrains(self) -> bool:
        """Whether auto_tune trains in earnest, so that the fitted head is only a place to start from."""
        return bool(self.auto_tune and self.epochs and self.label_smoothing)

    def frozen_blocks(self, depth: int) -> int:
        return min(round(self.frozen_fraction * depth), depth - 1)


@dataclass(frozen=True)
class RunSettings:
    output_dir: Text
    device: Device
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    compile: Literal["auto", "on", "off", "plain"]
    save_minutes: Amount
    tensorboard: Switch


@dataclass(frozen=True)
class Overrides:
    """What a run changed in config.py. Each layer outranks those above it, and --resume applies them all again."""

    copy: dict[str, Any] = field(default_factory=dict)  # a whole copy of config.py, given with --config
    preset: dict[str, Any] = field(default_factory=dict)
    chosen: dict[str, Any] = field(default_factory=dict)  # by flags, or by any other --config file


@dataclass(frozen=True)
class Settings:
    data: DataSettings
    model: ModelSettings
    view: ViewSettings
    training: TrainingSettings
    run: RunSettings
    overrides: Overrides

    def flat(self) -> dict[str, Any]:
        return {name: value for section in SECTIONS for name, value in asdict(getattr(self, section)).items()}

    def settled(self, values: Mapping[str, Any]) -> "Settings":
        """With values that the run has worked out for itself. They count as chosen, so --resume keeps them."""
        return settings_from(self.flat(), values, self.overrides)


SECTIONS: dict[str, Any] = {part.name: part.type for part in fields(Settings) if part.name != "overrides"}
TYPES: dict[str, Any] = {each.name: each.type for section in SECTIONS.values() for each in fields(section)}
NEED_NO_TRAINING = ("image_size", "merge_tokens", "prune_keep")
LISTS = ("exclude", "labels", "label_column")  # these may hold several items, with ; between them
PATHS = ("data_dir", "output_dir", "cache_dir", "pretrained", "teacher", "labels", "exclude")
OCTAL_IN_A_PATH = re.compile(rf"""(?m)^({"|".join(PATHS)}) *= *["'][^"'\n]*(?<!\\)\\[0-7]""".encode())  # "D:\2024"
BACKSLASHES = r'Python takes a \ in quotes as a code. Use / in its place, or write r"C:\photos", with no \ at the end.'
LEARNED_ROUTERS = ("saliency", "ste", "gumbel")
SET_BY_MODEL = ("embed_dim", "depth", "num_heads")
SWITCH_WORDS = {"true": True, "on": True, "yes": True, "1": True, "false": False, "off": False, "no": False, "0": False}


def listed(setting: str | None) -> list[str]:
    return [item.strip() for item in (setting or "").split(";") if item.strip()]


def from_home(text: str) -> str:
    """A ~ in front is the home folder. A config file has no shell to expand it, and Windows' shells do not."""
    return os.path.expanduser(text) if text.startswith(("~/", f"~{os.sep}")) else text


def checked(name: str, value: Any) -> Any:
    """The value, as its setting's type. Flags arrive as text."""
    kind = TYPES[name]
    if get_origin(kind) in (Union, UnionType):
        if str(value).lower() == "none":
            return None
        (kind,) = (option for option in get_args(kind) if option is not NoneType)
    if get_origin(kind) is Literal:
        word = {True: "on", False: "off"}.get(SWITCH_WORDS.get(str(value).lower()), value)  # type: ignore[arg-type]
        if word in get_args(kind):
            return word
        raise UserError(f"{name} is {value!r}. Use one of: {', '.join(get_args(kind))}.")
    base, rule = get_args(kind)
    if name in PATHS and isinstance(value, str) and re.search(r"[\x00-\x1f]", value):  # as in "D:\train\new"
        raise UserError(f"{name} is {value!r}: {BACKSLASHES}")
    try:
        typed: Any = (
            SWITCH_WORDS[str(value).lower()] if base is bool else base(str(value))
        )  # via text, so 2.5 is no int
        if rule.holds(typed) and (base is not str or isinstance(value, str | Path) or name == "label_column"):
            return from_home(typed) if base is str else typed
    except (KeyError, ValueError):
        pass
    raise UserError(f"{name} is {value!r}, but must be {rule.wording}.")


def checked_layer(values: Mapping[str, Any], origin: str) -> dict[str, Any]:
    for name in values:
        if name not in TYPES:
            raise UserError(f"{origin} sets {name}, which is not a setting.{suggestion(name, TYPES)}")
    return {name: checked(name, value) for name, value in values.items()}


def read_config(path: Path) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The settings in a Python file, and its presets if it has any."""
    if not path.is_file():
        raise UserError(f"there is no config file at {path}. Check the path.")
    try:
        names = runpy.run_path(str(path))
    except SyntaxError as error:
        is_path = "unicodeescape" in error.msg or re.search(r"\\['\"]\s*(#|$)", error.text or "")
        problem = BACKSLASHES if is_path else f"{error.msg}. Fix it, and save as UTF-8."
        raise UserError(f"{path}, line {error.lineno or 1}: {problem}") from error
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise UserError(f"{path}, line {lines[-1] if lines else 1}: {first_line(error)}.") from error
    if octal := OCTAL_IN_A_PATH.search(path.read_bytes()):
        raise UserError(f"{path}, {octal[1].decode()}: {BACKSLASHES}")
    presets = names.pop("presets", None)
    values = {
        name: value
        for name, value in names.items()
        if not (name.startswith("_") or isinstance(value, ModuleType) or callable(value))
    }
    return checked_layer(values, str(path)), presets


def load_settings(
    defaults_file: Path,
    preset: str | None = None,
    config_file: Path | None = None,
    flags: Mapping[str, Any] | None = None,
    resumed: Overrides | None = None,
) -> Settings:
    """Later wins: the defaults, the preset, the config file, the flags. A resumed run's overrides fill the gaps."""
    defaults, presets = read_config(defaults_file)
    chosen, own_presets = read_config(config_file) if config_file else ({}, None)
    overrides = resumed or Overrides()
    if own_presets is not None:
        # A whole copy of config.py stands in for it. On top of the preset, it would undo all that the preset sets.
        overrides, chosen = replace(overrides, copy=chosen), {}
    presets = {**(presets or {}), **(own_presets or {})}
    if preset is not None:
        if preset not in presets:
            raise UserError(f"there is no preset {preset}.{suggestion(preset, presets)} Presets: {', '.join(presets)}.")
        overrides = replace(overrides, preset=checked_layer(presets[preset], f"preset {preset}"))
    chosen |= flags or {}
    if "epochs" in chosen and not resumed:
        chosen.setdefault("minutes", None)  # or minutes in config.py would outrank the epochs that were asked for
    return settings_from(defaults, chosen, overrides, str(defaults_file))


def settings_from(
    defaults: Mapping[str, Any], flags: Mapping[str, Any], overrides: Overrides | None = None, origin: str = "config.py"
) -> Settings:
    """Lays the overrides, and then the flags, over a value for every setting."""
    chosen, overrides = checked_layer(flags, "a flag"), overrides or Overrides()
    if "grid_size" in chosen:
        chosen.setdefault("image_size", None)
    overrides = replace(overrides, chosen=overrides.chosen | chosen)
    if "model" in overrides.chosen:  # or a preset's own width and depth would outrank the size that was asked for
        overrides = replace(overrides, preset=overrides.preset | dict.fromkeys(overrides.preset.keys() & SET_BY_MODEL))
    values = {**defaults, **overrides.copy, **overrides.preset, **overrides.chosen}
    sections = {name: make_section(section, values, origin) for name, section in SECTIONS.items()}
    _check_together(values, chosen)
    return Settings(**sections, overrides=overrides)


def make_section[S](section: type[S], values: Mapping[str, Any], origin: str = "config.py") -> S:
    names = list(section.__annotations__)
    if missing := [name for name in names if name not in values and not hasattr(section, name)]:
        raise UserError(f"{origin} does not set {', '.join(missing)}. Put the line back.")
    return section(**{name: values[name] for name in names if name in values})


def _check_together(values: dict[str, Any], chosen: dict[str, Any]) -> None:
    """`chosen` are those from flags and --config. One of them that would do nothing is a mistake."""
    pretrained, router = values["pretrained"], values["router"]
    if pretrained and "model" in chosen:
        raise UserError(f"model has no effect, since {pretrained} brings its own size. Leave one out.")
    if not pretrained and (values["linear_fit"] or values["frozen_fraction"] or values["lr"] is None):
        raise UserError("linear_fit, frozen_fraction and an lr of None all need trained weights. Set pretrained.")
    if not pretrained and values.get("auto_tune"):
        raise UserError("auto_tune chooses how to fine-tune, which needs trained weights. Set pretrained.")
    if not pretrained and not values["epochs"]:
        raise UserError("epochs is 0, so nothing would be trained. Use 1 or more, or --preset probe.")
    if values["warmup_fraction"] + values["hold_fraction"] >= 1:
        raise UserError("warmup_fraction and hold_fraction leave the lr no time to fall. Keep their sum under 1.")
    if not router and "keep_ratio" in chosen:
        raise UserError("keep_ratio has no effect without a router. Set router to saliency, say.")
    if values["mae_weight"] and (not router or values["merge_tokens"] or values["prune_keep"] < 1):
        raise UserError("mae_weight redraws what a router dropped. Set router, and neither merge nor prune.")
    if values["router_epochs"] and router not in LEARNED_ROUTERS:
        raise UserError("router_epochs trains a router that can learn. Set router to saliency, ste or gumbel.")
    if values["router_epochs"] and not (values["teacher"] or pretrained):
        raise UserError("router_epochs needs trained weights to learn from. Set teacher or pretrained.")
    if router in LEARNED_ROUTERS and not (values["epochs"] or values["router_epochs"]):
        raise UserError("with no epochs of training, the router would learn nothing. Set router_epochs, or use random.")
    if not values["epochs"] and values["mae_weight"]:
        raise UserError("mae_weight has no effect, since epochs is 0. Leave one out.")
    if not values["router_epochs"] and chosen.get("teacher"):
        raise UserError("teacher has no effect, since router_epochs is 0. Use 5, say.")
