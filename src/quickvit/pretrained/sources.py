"""Finds the weights that the `pretrained` setting names: on Hugging Face, in a folder or in a file."""

import re
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from quickvit.checkpoint import Checkpoint, is_checkpoint
from quickvit.data.preprocess import Preprocessing
from quickvit.messages import UserError, first_line, require
from quickvit.pretrained.layouts import check_supported, read_backbone
from quickvit.tensor_files import read_tensors

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")


def load_pretrained(name: str | None) -> Checkpoint | None:
    """A Hugging Face id, a folder or file laid out like one, or one of our own checkpoints."""
    if name is None:
        return None
    path = Path(name)
    if not path.exists():
        if not HUB_ID.fullmatch(name) or path.suffix in WEIGHT_SUFFIXES:
            raise UserError(f"pretrained is {name}, which is no file, no folder and no Hugging Face id (owner/model).")
        path = _download(name)
    if path.is_dir():
        check_supported(name, path)
        if not (files := [path / file for file in WEIGHT_FILES if (path / file).exists()]):
            raise UserError(f"{name} holds no {' or '.join(WEIGHT_FILES)}. Name the weights file itself.")
        path = files[0]
    contents = _read_safetensors(path) if path.suffix == ".safetensors" else read_tensors(path)
    if is_checkpoint(contents):
        return replace(Checkpoint.from_contents(contents, path), training=None)
    if not (isinstance(contents, dict) and all(isinstance(value, Tensor) for value in contents.values())):
        raise UserError(f"{name} holds more than a model's weights. Save its state_dict() alone.")
    check_supported(name, path.parent)
    backbone = read_backbone(name, path.parent, contents)
    preprocessing = Preprocessing(backbone.architecture.image_size, 1.0, None, backbone.mean, backbone.std)
    return Checkpoint(backbone.architecture, [], preprocessing, backbone.weights)


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    safetensors = require("safetensors.torch", "pretrained")
    try:
        return safetensors.load_file(path)
    except Exception as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Delete it, and fetch it again.") from error


def _download(name: str) -> Path:
    """The folder that holds this model's files. Once they are all here, the network is not asked again."""
    hub = require("huggingface_hub", "pretrained")
    try:
        for file in (hub.try_to_load_from_cache(name, file) for file in WEIGHT_FILES):
            if isinstance(file, str) and _has_configuration(Path(file).parent):
                return Path(file).parent
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"))  # fails at once, where a download would retry
        folder = Path(hub.hf_hub_download(name, "config.json")).parent
        check_supported(name, folder)
        if not _has_configuration(folder):
            hub.hf_hub_download(name, "preprocessor_config.json")
        try:
            hub.hf_hub_download(name, WEIGHT_FILES[0])
        except hub.errors.EntryNotFoundError:
            hub.hf_hub_download(name, WEIGHT_FILES[1])
    except UserError:
        raise
    except Exception as error:  # the hub's client, its HTTP library and the disk each raise their own kinds
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", None) in (401, 403, 404):
            raise UserError(f"Hugging Face has no model {name} that you can read. Check the id, or log in.") from error
        raise UserError(
            f"could not download {name} ({type(error.__cause__ or error).__name__}). Check the network, set "
            "HF_ENDPOINT to a mirror, or copy the model's folder here and name that."
        ) from error
    return folder


def _has_configuration(folder: Path) -> bool:
    """timm keeps mean and std in config.json; transformers has a second file for them."""
    config = folder / "config.json"
    return config.exists() and (
        b'"pretrained_cfg"' in config.read_bytes() or (folder / "preprocessor_config.json").exists()
    )
