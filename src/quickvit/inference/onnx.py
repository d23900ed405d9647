"""Runs an exported model in ONNX Runtime. Nothing here imports torch."""

import json
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from quickvit.data.parallel import inference_threads, ordered_map
from quickvit.data.preprocess import Preprocessing
from quickvit.data.seen import SeenPhotos
from quickvit.inference.engine import Answers
from quickvit.messages import UserError, is_out_of_ram, notice, require
from quickvit.task import stored_task

FORMAT_VERSION = 2
METADATA_KEY, SEEN_KEY = "quickvit", "quickvit_seen"
INPUT, OUTPUT, UNFAMILIAR = "pixels", "probabilities", "unfamiliar"
PIXELS_A_RUN, MIN_PHOTOS_A_RUN, MAX_PHOTOS_A_RUN = 192**2, 2, 16  # small images share the cost of reading the weights
RUNS_A_CORE = 4
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
NO_CUDA = 'ONNX Runtime could not start CUDA. Check nvidia-smi, and run: pip install "onnxruntime-gpu[cuda,cudnn]"'


class OnnxEngine:
    def __init__(self, model: Path | bytes, device: str = "cpu") -> None:
        name = model if isinstance(model, Path) else "the exported model"
        if isinstance(model, Path) and not model.is_file():
            raise UserError(f"there is no model at {model}. Make one with: python tools.py export")
        self.runtime = require("onnxruntime", "an ONNX model")
        self.model = model.read_bytes() if isinstance(model, Path) else model
        lists_cuda = CUDA in self.runtime.get_available_providers()
        if device == "mps" or not (lists_cuda or device in ("auto", "cpu")):
            raise UserError(f"device is {device}, which this ONNX Runtime cannot use. Use cpu, or onnxruntime-gpu.")
        self.cores, self.device = inference_threads(), device
        session = self._open_on_gpu(device) if lists_cuda and device != "cpu" else None
        self.on_gpu = session is not None
        self.place = f"{'cuda' if self.on_gpu else 'cpu'}, in ONNX Runtime"
        try:
            self.session = session or self._open(threads=self.cores)
        except Exception as error:  # its errors share no base class
            if is_out_of_ram(error):
                raise MemoryError from error
            raise UserError(f"{name} is damaged, or is not an ONNX model. Export it again.") from error
        if lists_cuda and device != "cpu" and not self.on_gpu:
            if device != "auto":
                raise UserError(f"device is {device}, but {NO_CUDA}")
            notice(f"Using the CPU, because {NO_CUDA}")
        try:
            metadata = json.loads(self.session.get_modelmeta().custom_metadata_map[METADATA_KEY])
            if (version := metadata["format_version"]) > FORMAT_VERSION:
                raise UserError(f"{name} is from a newer quickvit (format version {version}). Upgrade to open it.")
            self.classes: list[str] = metadata["classes"]
            self.preprocessing = Preprocessing.from_dict(metadata["preprocessing"])
            self.temperature: float = metadata["temperature"]
            self.task = stored_task(metadata)
            self.tells_unfamiliar = len(self.session.get_outputs()) > 1
            self.made_from: str | None = metadata.get("made_from")
        except (KeyError, ValueError, TypeError) as error:
            raise UserError(f"{name} is not from quickvit: it has no class names. Use tools.py export.") from error
        self.photos_a_run = min(
            max(PIXELS_A_RUN // self.preprocessing.image_size**2, MIN_PHOTOS_A_RUN), MAX_PHOTOS_A_RUN
        )
        self.batch_size = 64 if self.on_gpu else self.cores * RUNS_A_CORE * self.photos_a_run

    def __reduce__(self) -> tuple[type["OnnxEngine"], tuple[bytes, str]]:
        """A session cannot be pickled, so a copy opens its own."""
        return OnnxEngine, (self.model, self.device)

    @property
    def seen(self) -> SeenPhotos:
        text = self.session.get_modelmeta().custom_metadata_map.get(SEEN_KEY)
        return SeenPhotos.from_text(text) if text else SeenPhotos(is_complete=False)  # format 1

    def __call__(self, pixels: np.ndarray) -> Answers:
        if self.on_gpu or len(pixels) < self.cores * self.photos_a_run:
            return self.run_whole(pixels)
        # With enough photos to go round, cores that each take their own never wait for one another.
        parts = np.array_split(pixels, len(pixels) // self.photos_a_run)
        return Answers.join(ordered_map(partial(_run, self._one_thread_session), parts, self.cores))

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        raise UserError("an exported model gives out no features. Load the .pth checkpoint to embed photos.")

    def run_whole(self, pixels: np.ndarray) -> Answers:
        return _run(self.session, pixels)

    @cached_property
    def _one_thread_session(self) -> Any:
        return self._open(threads=1)

    def _open_on_gpu(self, device: str) -> Any:
        """ONNX Runtime lists CUDA even where it cannot load it, and then runs on the CPU in silence."""
        try:
            self.runtime.preload_dlls()  # finds the CUDA libraries that pip installed
            session = self._open(self.cores, (CUDA, {"device_id": device.partition(":")[2] or "0"}))
        except Exception:  # if the file is at fault, opening it on the CPU will say so
            return None
        return session if CUDA in session.get_providers() else None

    def _open(self, threads: int, *first_choices: tuple[str, dict[str, str]]) -> Any:
        options = self.runtime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, decoding needs the cores
        options.log_severity_level = 4  # we report failures ourselves
        return self.runtime.InferenceSession(self.model, options, [*first_choices, (CPU, {})], enable_fallback=False)


def _run(session: Any, pixels: np.ndarray) -> Answers:
    return Answers(*session.run(None, {INPUT: pixels}))
