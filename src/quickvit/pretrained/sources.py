"""Finds the weights that the `pretrained` setting names: on Hugging Face, in a folder or in a file."""

import re
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from quickvit.checkpoint import Checkpoint, is_checkpoint
from quickvit.data.preprocess import Preprocessing
from quickvit.files import reading
from quickvit.messages import UserError, first_line, require
from quickvit.pretrained.hub import WEIGHT_FILES, download
from quickvit.pretrained.layouts import check_supported, read_backbone
from quickvit.tensor_files import read_tensors
from quickvit.training.past_run import with_seen_photos

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")


def load_pretrained(name: str | None) -> Checkpoint | None:
    """A Hugging Face id, a folder or file laid out like one, or one of our own checkpoints."""
    if name is None:
        return None
    path = Path(name)
    if not path.exists():
        if not HUB_ID.fullmatch(name) or path.suffix in WEIGHT_SUFFIXES:
            raise UserError(f"pretrained is {name}, which is no file, no folder and no Hugging Face id (owner/model).")
        path = download(name)
    if path.is_dir():
        check_supported(name, path)
        if not (files := [path / file for file in WEIGHT_FILES if (path / file).exists()]):
            raise UserError(f"{name} holds no {' or '.join(WEIGHT_FILES)}. Name the weights file itself.")
        path = files[0]
    contents = _read_safetensors(path) if path.suffix == ".safetensors" else read_tensors(path)
    if is_checkpoint(contents):
        return replace(with_seen_photos(Checkpoint.from_contents(contents, path), path), training=None, made_from=None)
    if not (isinstance(contents, dict) and all(isinstance(value, Tensor) for value in contents.values())):
        raise UserError(f"{name} holds more than a model's weights. Save its state_dict() alone.")
    check_supported(name, path.parent)
    backbone = read_backbone(name, path.parent, contents)
    preprocessing = Preprocessing(backbone.architecture.image_size, None, None, backbone.mean, backbone.std)
    return Checkpoint(backbone.architecture, [], preprocessing, backbone.weights)


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    safetensors = require("safetensors.torch", "pretrained")
    try:
        with reading(path):
            return safetensors.load_file(path)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Delete it, and fetch it again.") from error
