import runpy
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import PINNED, REPO

from quickvit.messages import UserError
from quickvit.settings import TYPES, load_settings


def test_later_wins(clone):
    Path("mine.py").write_text("import math\n_half = 0.5\nlr = _half\nepochs = 7\n")
    settings = clone.settings("reference", Path("mine.py"), epochs="9").training
    assert (settings.seed, settings.dropout, settings.lr, settings.epochs) == (0, 0.1, 0.5, 9)


def test_a_whole_copy_of_the_config_does_not_undo_the_preset(clone):
    Path("copy.py").write_text((clone.folder / "config.py").read_text() + "seed = 5\n")
    settings = clone.settings("reference", Path("copy.py")).training
    assert (settings.dropout, settings.seed) == (0.1, 5)


def test_the_real_config_and_its_presets_load():
    for preset in (None, *runpy.run_path(str(REPO / "config.py"))["presets"]):
        assert load_settings(REPO / "config.py", preset).flat().keys() == PINNED.keys()


def test_only_reference_starts_its_positions_large(clone):
    presets = runpy.run_path(str(REPO / "config.py"))["presets"]
    assert [name for name in presets if clone.settings(name).model.position_std == 1] == ["reference"]


def test_a_config_as_windows_saves_it(clone):
    Path("mine.py").write_bytes("\ufeff# 学习率\r\nlr = 0.25  # 很大\r\n".encode())
    assert clone.settings(config_file=Path("mine.py")).training.lr == 0.25


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("lr = 1\nepochs = = 3\n", ["line 2"]),
        ("lr = 1\n\nmodel = tiny\n", ["line 3", "tiny"]),
        ("epoch = 3\n", ["epoch", "Did you mean epochs"]),
        ("batch_size = 2.5\n", ["batch_size", "whole number"]),
        ("batch_size = True\n", ["batch_size", "whole number"]),
        ("data_dir = 'photos',\n", ["data_dir"]),
    ],
)
def test_a_bad_config_is_one_sentence(clone, text, words):
    Path("mine.py").write_text(text)
    clone.run("train", config="mine.py").fails_with(*words)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--epoch", "3"], ["Did you mean --epochs"]),
        (["--preset", "finetun"], ["Did you mean finetune"]),
        (["--lr", "nan"], ["lr", "above 0"]),
        (["--model", "huge"], ["tiny, small, base"]),
        (["--image-size", "18"], ["Use 16 or 20"]),
        (["--device", "cuda:63"], ["GPUs"]),
        (["--epochs", "0"], ["nothing would be trained"]),
        (["--linear-fit"], ["Set pretrained"]),
        (["--preset", "probe", "--model", "base"], ["model has no effect"]),
        (["--config", "gone.py"], ["gone.py"]),
        (["--data-dir", "gone"], ["no folder gone", "train/cat", "make demo", "tools.py download"]),
        (["--output-dir", "data/out"], ["inside data_dir"]),
        (["--resume"], ["no last.pth"]),
    ],
)
def test_a_bad_flag_is_one_sentence_and_writes_nothing(clone, args, words):
    clone.run("train", *args).fails_with(*words)
    assert not list(Path().iterdir())


def test_every_setting_is_a_flag(clone):
    text = clone.run("train", "--help").out
    assert all(f"--{name.replace('_', '-')} " in text for name in TYPES)


@given(st.sampled_from(sorted(TYPES)), st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text()))
def test_any_value_is_refused_or_means_the_same_as_its_flag(clone, name, value):
    try:
        settings = clone.settings(**{name: value})
    except UserError as error:
        assert name in str(error)
    else:
        assert clone.settings(**{name: str(value)}) == settings
