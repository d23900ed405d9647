"""Checkpoints: tensors and plain values, saved atomically and loaded without running any pickle."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from quickvit.data.preprocess import Preprocessing
from quickvit.data.seen import SeenPhotos
from quickvit.files import newest
from quickvit.messages import UserError, first_line
from quickvit.migration import from_version_1
from quickvit.model.architecture import PLAIN, Architecture
from quickvit.model.factory import create_model
from quickvit.model.fingerprint import fingerprint, is_same_code
from quickvit.model.position import resample_positions
from quickvit.model.vit import VisionTransformer
from quickvit.settings import checked
from quickvit.task import SingleLabel, Task, stored_task
from quickvit.tensor_files import read_tensors, write_tensors

FORMAT_VERSION = 2


class SkipRandomWeights(TorchFunctionMode):
    """Drawing weights that are about to be replaced would take longer than reading the file."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Checkpoint:
    architecture: Architecture
    classes: list[str]
    preprocessing: Preprocessing
    model: dict[str, Tensor]
    temperature: float = 1.0  # logits are divided by this before they become probabilities
    training: dict[str, Any] | None = None  # only in last.pth: what --resume needs (training/state.py)
    # An accelerated model has a threshold. Where the likeliest class leads by less, its second stage answers instead.
    threshold: float | None = None
    second_stage: "Checkpoint | None" = None
    seen: SeenPhotos = field(default_factory=SeenPhotos)  # the photos that it was trained on
    made_from: str | None = None  # the stamp of the best.pth that an accelerated model was made from
    task: Task = field(default_factory=SingleLabel)
    familiarity: dict[str, Tensor] | None = None  # what tells an unfamiliar photo (model/familiarity.py)

    @property
    def is_accelerated(self) -> bool:
        return self.threshold is not None

    @property
    def stages(self) -> list["Checkpoint"]:
        """The stages of a cascade, or the one model. They all take the same pixels."""
        return [replace(self, threshold=None, second_stage=None), *filter(None, [self.second_stage])]

    def at_size(self, image_size: int) -> "Checkpoint":
        architecture = replace(self.architecture, image_size=image_size)
        shrink_from = self.preprocessing.shrink_from and max(self.preprocessing.shrink_from, image_size)
        positions = resample_positions(self.model["pos_embed"], architecture.grid_size, architecture.prefix_tokens)
        return replace(
            self,
            architecture=architecture,
            preprocessing=replace(self.preprocessing, image_size=image_size, shrink_from=shrink_from),
            model=self.model | {"pos_embed": positions},
        )

    def changed(self, image_size: int | None = None, **reduction: Any) -> "Checkpoint":
        """With the settings that need no training: image_size, merge_tokens and prune_keep. None changes nothing."""
        reduction = {name: checked(name, value) for name, value in reduction.items() if value is not None}
        if self.is_accelerated and (reduction or image_size is not None):
            raise UserError("an accelerated model has chosen its own sizes and tokens. Leave those options out.")
        result = replace(self, architecture=replace(self.architecture, **reduction))
        result = result if image_size is None else result.at_size(checked("image_size", image_size))
        if result.architecture == self.architecture:
            return result
        if self.task.rule:
            raise UserError("this model's threshold holds only at its own size and tokens. Leave those options out.")
        return replace(result, familiarity=None)  # its limits would mark the user's own photos

    def plain(self) -> "Checkpoint":
        """The same weights, with all the patches and one view."""
        weights = {name: value for name, value in self.model.items() if not name.startswith("router.")}
        return replace(self.stages[0], architecture=replace(self.architecture, **PLAIN), model=weights)

    def build_model(self) -> VisionTransformer:
        with SkipRandomWeights():
            model = create_model(self.architecture, len(self.classes) or 1)
        if not self.classes:  # a pretrained backbone
            del model.head
        load_weights(model, self.model, assign=True)
        return model.eval()

    def contents(self) -> dict[str, Any]:
        return {
            "format": "quickvit",
            "format_version": FORMAT_VERSION,
            "classes": self.classes,
            "model": self.model,
            "temperature": self.temperature,
            "cutoffs": self.task.stored_cutoffs,
            "rule": self.task.stored_rule,
            "familiarity": self.familiarity,
            "training": self.training,
            "threshold": self.threshold,
            "architecture": asdict(self.architecture),
            "preprocessing": asdict(self.preprocessing),
            "second_look": self.second_stage and replace(self.second_stage, seen=SeenPhotos()).contents(),
            "seen": self.seen.text,
            "made_from": self.made_from,
            "fingerprint": fingerprint(self.architecture),
        }

    def save(self, path: Path) -> None:
        write_tensors(path, self.contents())

    @classmethod
    def load(cls, path: Path, from_any_code: bool = False) -> "Checkpoint":
        checkpoint = cls.from_contents(contents := read_tensors(newest(path)), path)
        is_checked = "fingerprint" in contents and not from_any_code
        if is_checked and not is_same_code(contents["fingerprint"], checkpoint.architecture):
            raise UserError(
                f"the model's code has changed since {path} was saved, so its answers would be wrong. Run or export "
                "it with the code that it was trained with, or train on from it with --pretrained."
            )
        return checkpoint

    @classmethod
    def from_contents(cls, contents: Any, path: Path) -> "Checkpoint":
        if not is_checkpoint(contents):
            raise UserError(f"{path} is not a quickvit checkpoint. To start from its weights, use --pretrained.")
        try:
            if (version := contents["format_version"]) > FORMAT_VERSION:
                raise UserError(f"{path} is from a newer quickvit (format version {version}). Upgrade to open it.")
            for part, known in (("architecture", Architecture), ("preprocessing", Preprocessing)):
                if unknown := sorted(contents[part].keys() - known.__annotations__.keys()):
                    raise UserError(f"{path} is from a newer quickvit (it sets {unknown[0]}). Upgrade to open it.")
            contents = from_version_1(contents) if version == 1 else contents
            return cls(
                Architecture(**contents["architecture"]),
                contents["classes"],
                Preprocessing.from_dict(contents["preprocessing"]),
                contents["model"],
                contents["temperature"],
                contents["training"],
                contents.get("threshold"),
                cls.from_contents(second, path) if (second := contents.get("second_look")) else None,
                SeenPhotos.from_text(contents["seen"]),
                contents["made_from"],
                stored_task(contents),
                contents.get("familiarity"),
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is damaged: it lacks {first_line(error)}. Use another copy.") from error


def is_checkpoint(contents: Any) -> bool:
    return isinstance(contents, dict) and contents.get("format") == "quickvit"


def load_weights(model: VisionTransformer, weights: dict[str, Tensor], assign: bool = False) -> None:
    try:
        model.load_state_dict(weights, assign=assign)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200].rstrip(". ")
        raise UserError(f"the weights do not fit the model ({cause}). Was the model's code changed?") from error
