"""All that last.pth holds beside the model, so that a run can go on exactly where it stopped."""

from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from quickvit.checkpoint import Checkpoint
from quickvit.messages import UserError, first_line
from quickvit.settings import Overrides

EpochRecord = dict[str, Any]  # one line of metrics.jsonl


@dataclass
class Progress:
    suitable_lr: float  # for the weights that the run began with
    epoch: int = 1  # the one under way
    seen: int = 0  # its photos so far
    loss_sum: float = 0.0  # over those photos
    seconds: float = 0.0  # spent on them
    best: list[float] = field(default_factory=list)  # best.pth's val score, and minus its val loss to break ties
    best_epoch: int = 0
    is_paced: bool = False  # its epochs have been fitted to its minutes
    in_name_order: bool = False  # its epochs shuffle the photos as listed by name, and not by content
    router_overlap: float | None = None  # with its teacher, once it has been distilled
    history: list[EpochRecord] = field(default_factory=list)


@dataclass(frozen=True)
class TrainingState:
    progress: Progress
    optimizer: dict[int, dict[str, Tensor]]  # each parameter's running averages
    decoder: dict[str, Tensor] | None
    scaler: dict[str, float]  # empty unless the precision is fp16
    settings: dict[str, Any]  # the value of every setting
    overrides: Overrides
    data: str | None  # a signature of the photos and their splits
    data_dir: str
    processes: int

    def as_dict(self) -> dict[str, Any]:
        """A checkpoint can hold only tensors and plain values."""
        return vars(self) | {"progress": asdict(self.progress), "overrides": asdict(self.overrides)}

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "TrainingState":
        if not (stored := checkpoint.training):
            raise UserError("this last.pth holds no training state. Start from it with --pretrained.")
        try:
            typed: dict[str, Any] = {
                "progress": Progress(**stored["progress"]),
                "overrides": Overrides(**stored["overrides"]),
            }
            return cls(**(stored | typed))
        except (KeyError, TypeError) as error:
            cause = first_line(error)
            raise UserError(f"last.pth's training state is damaged ({cause}). Use it with --pretrained.") from error
