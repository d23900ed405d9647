"""What a training run is given: its settings, its machine, its output folder, and what it resumes."""

from dataclasses import dataclass

from quickvit.checkpoint import Checkpoint
from quickvit.runtime import Runtime
from quickvit.settings import Settings
from quickvit.training.outputs import Outputs
from quickvit.training.state import TrainingState


@dataclass(frozen=True)
class Run:
    settings: Settings
    runtime: Runtime
    outputs: Outputs
    check_only: bool
    started_at: float  # as time.monotonic() gives it
    resumed: Checkpoint | None = None  # last.pth, with --resume
    state: TrainingState | None = None  # and the training state in it
