"""A run's output folder: one writer at a time, and nothing from an earlier run is ever overwritten."""

import json
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from quickvit.checkpoint import Checkpoint
from quickvit.files import write_text
from quickvit.memory import copy_to_host
from quickvit.messages import UserError, notice, require
from quickvit.origin import made_files
from quickvit.processes import ProcessGroup
from quickvit.tensor_files import write_tensors
from quickvit.training.state import EpochRecord
from quickvit.training.writer import BackgroundWriter

# last.pth moves first, so that a crash in between cannot leave it to be resumed without its best.pth.
RESULTS = ("last.pth", "best.pth", "metrics.jsonl", "results.json", "report.html", "tensorboard")
COMPANIONS = ("samples.png", "data.txt", "split.csv", "evaluation.html")  # move with a run, but do not make one


class Outputs:
    """Under torchrun, only the main process touches the folder: other machines may not see its disk."""

    def __init__(self, folder: Path, processes: ProcessGroup) -> None:
        self.folder, self.processes = folder, processes
        self.lock = FileLock(folder / ".lock")
        self.tensorboard: Any = None
        self.writer = BackgroundWriter(order=("best.pth", "last.pth", "metrics.jsonl"))  # each refers to the one before

    def claim(self) -> None:
        self.processes.from_main(self._lock)

    def _lock(self) -> None:
        if not self.lock.is_locked:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                self.lock.acquire(timeout=1)
            except Timeout as error:
                raise UserError(f"another run is writing to {self.folder}. Use another --output-dir.") from error
            except OSError as error:
                raise UserError(f"cannot write to {self.folder}: {error.strerror}. Change --output-dir.") from error

    def close(self) -> None:
        self.writer.close()
        if self.tensorboard:
            self.tensorboard.close()
        self.lock.release()

    @property
    def holds_a_run(self) -> bool:
        return any((self.folder / name).exists() for name in RESULTS)

    def set_aside(self, name: str, suffix: str) -> None:
        if self.processes.is_main:
            (self.folder / name).replace(self.folder / f"{name}.{suffix}")

    def has(self, name: str) -> bool:
        return self.processes.from_main((self.folder / name).exists)

    def load(self, name: str) -> Checkpoint:
        self.wait()
        return self.processes.from_main(lambda: Checkpoint.load(self.folder / name))

    def save(self, name: str, checkpoint: Checkpoint) -> None:
        """Takes a copy, and writes it while training goes on. A failure is raised at the next save, or by `wait`."""

        def submit() -> None:
            self.writer.raise_failure()
            self.writer.submit(name, partial(write_tensors, self.folder / name, copy_to_host(checkpoint.contents())))

        self.processes.from_main(submit)

    def wait(self) -> None:
        """Until all that was saved is on the disk."""
        self.processes.from_main(self.writer.wait)

    def set_aside_earlier_run(self) -> None:
        if not (self.processes.is_main and self.holds_a_run):
            return
        files = [path for name in (*RESULTS, *COMPANIONS) if (path := self.folder / name).exists()]
        stamp = f"{datetime.fromtimestamp(files[0].stat().st_mtime):%Y-%m-%d_%H-%M-%S}"
        archive, copies = self.folder / stamp, 1
        while archive.exists():
            copies += 1
            archive = self.folder / f"{stamp}_{copies}"
        archive.mkdir()
        for file in files:
            file.rename(archive / file.name)
        notice(f"The earlier run is now in {archive}.")
        for made in made_files(self.folder):
            notice(f"{made} still holds an earlier model. Make it again after this run.")  # a program may be serving it

    def open_tensorboard(self, next_epoch: int) -> None:
        if self.processes.is_main:
            writers = require("torch.utils.tensorboard", "the tensorboard setting")
            self.tensorboard = writers.SummaryWriter(self.folder / "tensorboard", purge_step=next_epoch)

    def write_history(self, history: list[EpochRecord]) -> None:
        """Rewritten whole from last.pth's record, so that no crash can drop or repeat an epoch."""
        if not (self.processes.is_main and history):
            return
        lines = "".join(json.dumps(epoch) + "\n" for epoch in history)
        self.writer.submit("metrics.jsonl", partial(write_text, self.folder / "metrics.jsonl", lines))
        if self.tensorboard:
            for name, value in history[-1].items():
                if name != "epoch":
                    self.tensorboard.add_scalar(name, value, history[-1]["epoch"])
