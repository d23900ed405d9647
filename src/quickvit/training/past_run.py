"""What last.pth tells about the run that made the weights beside it. best.pth gets shared, so it holds no paths."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quickvit.checkpoint import Checkpoint
from quickvit.data.seen import SeenPhotos
from quickvit.messages import UserError
from quickvit.training.state import TrainingState

RUN_FILES = ("best.pth", "last.pth")  # any other file beside them may be from another run


@dataclass(frozen=True)
class PastRun:
    settings: dict[str, Any]
    data_dir: str | None  # None if it is no longer there
    seen: SeenPhotos

    @classmethod
    def beside(cls, weights: Path, classes: list[str]) -> "PastRun | None":
        with suppress(UserError):
            last = Checkpoint.load(weights.with_name("last.pth"), from_any_code=True)
            if last.classes == classes:
                state = TrainingState.of(last)
                return cls(state.settings, state.data_dir if Path(state.data_dir).is_dir() else None, last.seen)
        return None


def with_seen_photos(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    """In format 1, only last.pth knew what its run had trained on."""
    if checkpoint.seen.is_empty and path.name in RUN_FILES and (run := PastRun.beside(path, checkpoint.classes)):
        return replace(checkpoint, seen=run.seen)
    return checkpoint
