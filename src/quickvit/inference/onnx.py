"""Runs an exported model in ONNX Runtime. Nothing here imports torch."""

import json
from pathlib import Path

import numpy as np

from quickvit.data.parallel import core_count
from quickvit.data.preprocess import Preprocessing
from quickvit.messages import UserError, require

FORMAT_VERSION = 1
METADATA_KEY = "quickvit"
INPUT, OUTPUT = "pixels", "probabilities"


class OnnxEngine:
    def __init__(self, model: Path | bytes, device: str = "cpu") -> None:
        if isinstance(model, Path) and not model.is_file():
            raise UserError(f"there is no model at {model}. Make one with: python tools.py export")
        runtime = require("onnxruntime", "an ONNX model")
        providers = ["CPUExecutionProvider"]
        if device != "cpu" and "CUDAExecutionProvider" in runtime.get_available_providers():
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.partition(":")[2] or 0}))  # type: ignore[arg-type]
        elif device not in ("auto", "cpu"):
            raise UserError(f"device is {device}, which this ONNX Runtime cannot use. Use cpu, or onnxruntime-gpu.")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = core_count()
        options.log_severity_level = 4
        name = model if isinstance(model, Path) else "the exported model"
        try:
            self.session = runtime.InferenceSession(model, options, providers)
        except Exception as error:  # its errors share no base class
            raise UserError(f"{name} is damaged, or is not an ONNX model. Export it again.") from error
        try:
            metadata = json.loads(self.session.get_modelmeta().custom_metadata_map[METADATA_KEY])
            if (version := metadata["format_version"]) > FORMAT_VERSION:
                raise UserError(f"{name} is from a newer quickvit (format version {version}). Upgrade to open it.")
            self.classes: list[str] = metadata["classes"]
            self.preprocessing = Preprocessing.from_dict(metadata["preprocessing"])
            self.temperature: float = metadata["temperature"]
        except (KeyError, ValueError, TypeError) as error:
            raise UserError(f"{name} is not from quickvit: it has no class names. Use tools.py export.") from error
        self.batch_size = 4 if len(providers) == 1 else 64

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return self.run_whole(pixels)

    def run_whole(self, pixels: np.ndarray) -> np.ndarray:
        return self.session.run([OUTPUT], {INPUT: pixels})[0]
