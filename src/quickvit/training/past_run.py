"""What last.pth tells about the run that made the weights beside it. best.pth gets shared, so it holds no paths."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quickvit.checkpoint import Checkpoint
from quickvit.data.facts import FACTS, describe
from quickvit.data.image import UnreadableImage
from quickvit.data.preprocess import View
from quickvit.messages import UserError
from quickvit.training.state import TrainingState

RUN_FILES = ("best.pth", "last.pth")  # any other file beside them may be from another run
SAMPLED_PHOTOS = 40


@dataclass(frozen=True)
class PastRun:
    settings: dict[str, Any]
    data_dir: str | None  # None if it is no longer there
    view: View
    checksums: np.ndarray  # of the photos that it trained on

    @classmethod
    def beside(cls, weights: Path, classes: list[str]) -> "PastRun | None":
        with suppress(UserError):
            last = Checkpoint.load(weights.with_name("last.pth"))
            if last.classes == classes:
                state = TrainingState.of(last)
                data_dir = state.data_dir if Path(state.data_dir).is_dir() else None
                return cls(state.settings, data_dir, last.preprocessing.view, state.trained_on.numpy())
        return None

    def trained_on(self, facts: np.ndarray) -> np.ndarray:
        return np.isin(facts["checksum"], self.checksums)

    def share_trained_on(self, paths: list[str]) -> float:
        """From a sample, since each has to be decoded again."""
        records = []
        for index in np.random.default_rng(0).permutation(len(paths))[:SAMPLED_PHOTOS]:
            with suppress(UnreadableImage):
                records.append(describe(paths[index], self.view.decode(paths[index]), None, -1))
        return self.trained_on(np.array(records, FACTS)).sum() / max(1, len(records))
