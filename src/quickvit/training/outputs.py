"""A run's output folder: one writer at a time, and nothing from an earlier run is ever overwritten."""

import json
import shutil
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from quickvit.checkpoint import Checkpoint
from quickvit.files import FileInUse, move_unless_in_use, newest, write_text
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
CLOSE_IT = "{} is open in another program. Close it, or use another --output-dir."


class Outputs:
    """Under torchrun, only the main process touches the folder: other machines may not see its disk."""

    def __init__(self, folder: Path, processes: ProcessGroup) -> None:
        self.folder, self.processes = folder, processes
        self.lock = FileLock(folder / ".lock")
        self.tensorboard: Any = None
        self.in_use: set[str] = set()  # the files that the user has been asked to close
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
            self.put_in_place()

    def write(self, save: Callable[[], object]) -> None:
        """A file that is open in another program is no reason to stop a run, since its new version is kept."""
        try:
            save()
        except FileInUse as error:
            if error.filename not in self.in_use:
                notice(f"{error} The run goes on.")
            self.in_use.add(error.filename)

    def put_in_place(self) -> list[Path]:
        """Renames the new versions of files that were open. Returns those that still are."""
        paths = [path for name in (*RESULTS, *COMPANIONS) if newest(path := self.folder / name) != path]
        return [path for path in paths if not move_unless_in_use(newest(path), path)]

    def finish(self) -> None:
        """An old best.pth that passed for the new one would give wrong answers, so that is an error."""
        still_open = self.put_in_place()
        for path in still_open:
            notice(f"{path} is still open in another program, so its new version is in {newest(path).name}.")
        if (best := self.folder / "best.pth") in still_open:
            raise UserError(f"the run is complete, but {best} is out of date. Close it, and run again with --resume.")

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
            self._submit(name, partial(write_tensors, self.folder / name, copy_to_host(checkpoint.contents())))

        self.processes.from_main(submit)

    def _submit(self, name: str, save: Callable[[], None]) -> None:
        self.writer.submit(name, partial(self.write, save))

    def wait(self) -> None:
        """Until all that was saved is on the disk."""
        self.processes.from_main(self.writer.wait)

    def set_aside_earlier_run(self) -> None:
        if not (self.processes.is_main and self.holds_a_run):
            return
        files = [path for name in (*RESULTS, *COMPANIONS) if (path := self.folder / name).exists()]
        if weights := [path for path in self.put_in_place() if path.suffix == ".pth"]:
            raise UserError(CLOSE_IT.format(weights[0]))
        stamp = f"{datetime.fromtimestamp(files[0].stat().st_mtime):%Y-%m-%d_%H-%M-%S}"
        archive, copies = self.folder / stamp, 1
        while archive.exists():
            copies += 1
            archive = self.folder / f"{stamp}_{copies}"
        archive.mkdir()
        _move_all(files, archive)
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
        self._submit("metrics.jsonl", partial(write_text, self.folder / "metrics.jsonl", lines))
        if self.tensorboard:
            for name, value in history[-1].items():
                if name != "epoch":
                    self.tensorboard.add_scalar(name, value, history[-1]["epoch"])


def _move_all(files: list[Path], archive: Path) -> None:
    """All of the run or none of it. An open file cannot move, but a copy will do for any but the weights."""
    moved = {}
    for file, source in zip(files, map(newest, files), strict=True):
        if move_unless_in_use(source, archive / file.name):
            moved[archive / file.name] = source
        elif file.is_file() and file.suffix != ".pth":
            shutil.copy2(source, archive / file.name)
        else:
            for archived in reversed(moved):
                archived.replace(moved[archived])
            shutil.rmtree(archive)
            raise UserError(CLOSE_IT.format(file))
