"""What Windows does differently: open files cannot be replaced, and its shells expand nothing."""

import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import assert_close_runs, history_in, snapshot

from quickvit import UserError, files
from quickvit.checkpoint import Checkpoint
from quickvit.messages import quoted, require

pytestmark = pytest.mark.usefixtures("no_report")


@contextmanager
def held_open(*names):
    """On Windows, the real thing. Elsewhere, its errors."""
    held = [Path(name).resolve() for name in names]

    def replace(source, target, real=Path.replace):
        if source.resolve() in held or target.resolve() in held:
            error = PermissionError(13, "Access is denied")
            error.winerror = 32 if source.resolve() in held else 5
            raise error
        return real(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "PAUSES", ())
        if sys.platform != "win32":
            patch.setattr(Path, "replace", replace)
        handles = [os.open(path, os.O_RDONLY) for path in held]
        try:
            yield
        finally:
            for handle in handles:
                os.close(handle)


def test_a_run_goes_on_past_open_files_and_loses_nothing(clone, data):
    for folder in ("free", "weights"):
        clone.train(epochs=1, output_dir=folder)
    clone.train("--resume", epochs=4, output_dir="free")
    names = ("metrics.jsonl", "samples.png", "split.csv", "last.pth", "best.pth")
    with held_open(*(f"weights/{name}" for name in names)):
        outcome = clone.run("train", "--resume", epochs=4)
    outcome.fails_with("best.pth is out of date. Close it")
    assert all(outcome.err.count(f"Close {name}.") == 1 for name in names) and "space" not in outcome.err
    assert Path("weights/results.json").read_text() == Path("free/results.json").read_text()
    clone.train("--resume")
    assert_close_runs("weights", "free", tolerance=0)
    assert sorted(os.listdir("weights")) == sorted(os.listdir("free"))


def test_a_waiting_version_that_is_opened_too_never_outranks_a_later_one(clone, data):
    clone.train(epochs=1)
    with held_open("weights/last.pth", "weights/metrics.jsonl"):
        clone.train("--resume", epochs=2)
        assert len(Checkpoint.load(Path("weights/last.pth")).training["progress"]["history"]) == 2
        with held_open("weights/last.waiting.pth", "weights/metrics.waiting.jsonl"):
            assert "metrics.waiting2.jsonl" in clone.train("--resume", epochs=3).err
    shutil.copy2("weights/last.waiting2.pth", "old.pth")
    clone.train("--resume", epochs=4)
    shutil.copy2("old.pth", "weights/last.waiting.pth")  # as if it had been open, and so was not deleted
    clone.train("--resume")
    assert len(history_in("weights")) == 4


def test_a_new_run_moves_all_of_the_old_one_or_none(clone, data):
    clone.train()
    before, history = snapshot("weights"), history_in("weights")
    with held_open("weights/best.pth"):
        clone.run("train").fails_with("best.pth is open in another program. Close it")
    assert snapshot("weights") == before and not list(Path("weights").glob("20*"))
    with held_open("weights/metrics.jsonl", "weights/samples.png"):
        assert "metrics.waiting.jsonl" in clone.train(epochs=3).err
    assert history_in(next(Path("weights").glob("20*"))) == history
    assert len(Path("weights/metrics.waiting.jsonl").read_text().splitlines()) == 3


def test_a_csv_that_is_open_keeps_the_new_results_beside_it(clone, trained):
    Path("a.csv").write_text("old")
    flags = {"weights": trained / "weights/best.pth", "csv": "a.csv"}
    with held_open("a.csv"):
        clone.run("infer", trained / "data/test", **flags).fails_with("a.waiting.csv", "Close a.csv")
    kept = Path("a.waiting.csv").read_bytes()
    assert Path("a.csv").read_text() == "old"
    assert clone.run("infer", trained / "data/test", **flags).status == 0
    assert Path("a.csv").read_bytes() == kept and not Path("a.waiting.csv").exists()
    clone.run("infer", trained / "data/test", attention="maps", **flags)
    with held_open("maps/0.attention.png"):
        outcome = clone.run("infer", trained / "data/test", attention="maps", **flags)
    assert outcome.status == 0 and "Close 0.attention.png" in outcome.err


def test_infer_expands_wildcards_and_the_home_folder(clone, trained, monkeypatch):
    shutil.copytree(trained / "data/test/cat", "home/cats [1]")
    shutil.copy(trained / "weights/best.pth", "home")
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(Path("home").resolve()))
    outcome = clone.run("infer", Path("~/cats [1]/*.jpg"), "--json", weights=Path("~/best.pth"))
    assert [Path(record["path"]).name for record in outcome.records] == ["0.jpg", "1.jpg", "2.jpg", "3.jpg"]
    assert clone.run("infer", "*.png", weights="~/best.pth").status == 1
    assert Path(clone.settings(data_dir=f"~{os.sep}cats").data.data_dir) == Path("home/cats").resolve()


@pytest.mark.parametrize("path", [r"C:\Users\me\photos", r"D:\train\new", r"D:\2024", "D:\\"])
def test_backslashes_in_a_config_get_their_remedy(clone, path):
    Path("mine.py").write_text(f'data_dir = "{path}"')
    clone.run("train", config="mine.py").fails_with("Use / in its place")


@pytest.mark.parametrize(
    ("text", "expected"),
    [(r"C:\a\b.csv", r"C:\a\b.csv"), ("my photos", '"my photos"'), ("a&b", '"a&b"'), ("a b\\", '"a b\\\\"')],
)
def test_suggested_commands_are_quoted_for_cmd(monkeypatch, text, expected):
    monkeypatch.setattr(sys, "platform", "win32")
    assert quoted(text) == expected


def test_a_dll_that_does_not_load_is_not_called_a_missing_package(monkeypatch):
    Path("broken.py").write_text("raise ImportError('DLL load failed while importing inner_part', name='inner_part')")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(UserError, match=r"broken is installed, but does not load .* Visual C\+\+"):
        require("broken", "this")
