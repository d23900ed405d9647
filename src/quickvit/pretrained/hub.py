"""Downloads a model from Hugging Face, and says why when that fails."""

from contextlib import suppress
from pathlib import Path
from types import ModuleType

from quickvit.files import REMEDIES
from quickvit.messages import UserError, is_out_of_ram, require
from quickvit.pretrained.layouts import check_supported

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
OTHER_WAYS = "set HF_ENDPOINT to a mirror, or copy the model's folder here and name that."


def download(name: str) -> Path:
    """The folder that holds this model's files. Once they are all here, the network is not asked again."""
    hub = require("huggingface_hub", "pretrained")
    try:
        for file in (hub.try_to_load_from_cache(name, file) for file in WEIGHT_FILES):
            if isinstance(file, str) and _has_configuration(Path(file).parent):
                return Path(file).parent
        # With no network this fails at once. Any answer from a server is left to the downloads, which retry.
        with suppress(hub.errors.HfHubHTTPError):
            hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"))
        folder = _fetch_one(hub, name, "config.json").parent
        check_supported(name, folder)
        if not _has_configuration(folder):
            _fetch_one(hub, name, "preprocessor_config.json")
        _fetch_one(hub, name, *WEIGHT_FILES)
    except Exception as error:  # the hub's client, its HTTP library and the disk each raise their own kinds
        if isinstance(error, UserError) or is_out_of_ram(error):
            raise
        raise UserError(_explain(hub, name, error)) from error
    return folder


def _fetch_one(hub: ModuleType, name: str, *files: str) -> Path:
    """The first of these files that the model has."""
    for file in files:
        try:
            return Path(hub.hf_hub_download(name, file))
        except hub.errors.LocalEntryNotFoundError:  # a kind of the error below, but it means that the hub failed
            raise
        except hub.errors.EntryNotFoundError:
            continue
    raise UserError(f"{name} is on Hugging Face, but holds no {' or '.join(files)}. Choose another model.")


def _has_configuration(folder: Path) -> bool:
    """timm keeps mean and std in config.json; transformers has a second file for them."""
    config = folder / "config.json"
    return config.exists() and (
        b'"pretrained_cfg"' in config.read_bytes() or (folder / "preprocessor_config.json").exists()
    )


def _explain(hub: ModuleType, name: str, error: BaseException) -> str:
    if isinstance(error, hub.errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    status = getattr(getattr(error, "response", None), "status_code", 0)
    if isinstance(error, hub.errors.GatedRepoError):
        return f"{name} is a gated model. Ask for access at https://huggingface.co/{name}, then run: hf auth login"
    if status in (401, 403, 404):
        return f"Hugging Face has no model {name} that you can read. Check the id, or log in."
    if status == 429:
        why = "Hugging Face is limiting your requests (429). Wait a few minutes, or log in: hf auth login"
    elif status >= 500:
        why = f"the server is failing ({status}). Try again later, {OTHER_WAYS}"
    elif isinstance(error, hub.errors.OfflineModeIsEnabled):
        why = "HF_HUB_OFFLINE is set. Unset it, or copy the model's folder here and name that."
    elif isinstance(error, OSError) and (error.errno in REMEDIES or error.filename):
        why = f"{error.strerror} in {hub.constants.HF_HUB_CACHE}. Fix that, or set HF_HUB_CACHE to another folder."
    else:
        why = f"{type(error).__name__}. Check the network, {OTHER_WAYS}"
    return f"could not download {name}: {why}"
