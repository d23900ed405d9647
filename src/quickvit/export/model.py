"""Writes a checkpoint as one ONNX file, but only after ONNX Runtime has agreed with PyTorch on it."""

import copy
import json
import logging
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quickvit.checkpoint import Checkpoint
from quickvit.data.scan.layout import ScanOptions
from quickvit.export.photos import sample_photos
from quickvit.export.quantise import quantise
from quickvit.files import atomic_write
from quickvit.inference.cascade import open_engine
from quickvit.inference.engine import Answers
from quickvit.inference.onnx import FORMAT_VERSION, INPUT, METADATA_KEY, OUTPUT, SEEN_KEY, UNFAMILIAR, OnnxEngine
from quickvit.inference.pytorch import Scorer
from quickvit.messages import UserError, notice, require

OPSET = 20  # the first with Gelu
PHOTOS = {"fp32": 16, "fp16": 16, "int8": 128}  # to check on; int8 takes as many again to set its scales
MIN_INT8_PHOTOS = 8
BATCH_SIZES = (1, 3, 8)
MAX_GAP = {"fp32": 1e-4, "fp16": 0.03}  # in any probability
AGREEING_SHARE = 0.75
MAX_CHANGED_MARKS = 0.05
MAX_SHIFT = 0.05  # of the probability, in the mean over the photos


@dataclass(frozen=True)
class Exporter:
    kind: str  # fp32, fp16 or int8
    pixels: np.ndarray  # to check the file on
    origin: str  # of those, for people to read
    calibration: torch.Tensor | None  # the photos that set int8's scales

    @classmethod
    def prepare(cls, checkpoint: Checkpoint, kind: str, data_dir: str | None, options: ScanOptions) -> "Exporter":
        packages = "onnx onnxruntime onnxscript"
        for package in packages.split():
            require(package, "export", install=packages)
        view, seen = checkpoint.preprocessing.view, checkpoint.seen
        photos, others = sample_photos(data_dir, options, view, seen, PHOTOS[kind]) if data_dir else ([], [])
        calibration = None
        if kind == "int8":
            lent = max(0, (len(photos) - len(others)) // 2)  # where the folder has few others, it is shared evenly
            photos, others = photos[lent:], others + photos[:lent]
            if min(len(photos), len(others)) < MIN_INT8_PHOTOS:
                raise UserError(
                    f"--int8 needs at least {2 * MIN_INT8_PHOTOS} photos like those it will see, of which "
                    f"{MIN_INT8_PHOTOS} are new to the model. Pass --data-dir."
                )
            calibration = torch.from_numpy(np.stack(others))
        origin = f"{'held-out ' * seen.is_complete}photos from {data_dir}" if photos else "random images"
        noise = np.random.default_rng(0).integers(0, 256, (max(BATCH_SIZES), view.side, view.side, 3), np.uint8)
        notice(f"Exporting in {kind}, and checking on {origin}.")
        return cls(kind, np.stack(photos) if photos else noise, origin, calibration)

    def to_onnx(self, stage: Checkpoint) -> Any:
        return _to_onnx(stage, self.kind, self.calibration)

    def checked(self, checkpoint: Checkpoint, models: list[Any]) -> tuple[bytes, str]:
        """From each stage's ONNX model: the file's contents, and a sentence on how well it agrees with PyTorch."""
        model = models[0]
        if second_stage := checkpoint.second_stage:
            from quickvit.export.cascade import join_stages

            # The second stage is also checked alone, since few of these photos may reach it in the whole.
            _check(serialise(models[1], second_stage), second_stage, self.pixels, self.kind)
            model = join_stages(model, models[1], checkpoint.threshold or 0.0)
        contents = serialise(model, checkpoint)
        return contents, f"{_check(contents, checkpoint, self.pixels, self.kind)} on {len(self.pixels)} {self.origin}"


def export_model(checkpoint: Checkpoint, kind: str, data_dir: str | None, options: ScanOptions, out: Path) -> str:
    """Returns a sentence on how well the file agrees with PyTorch."""
    exporter = Exporter.prepare(checkpoint, kind, data_dir, options)
    contents, agreement = exporter.checked(checkpoint, [exporter.to_onnx(stage) for stage in checkpoint.stages])
    with atomic_write(out) as file:
        file.write(contents)
    return agreement


def _to_onnx(checkpoint: Checkpoint, kind: str, calibration: torch.Tensor | None) -> Any:
    scorer = copy.deepcopy(Scorer(checkpoint))  # quantising changes its weights
    if calibration is not None:
        quantise(scorer, calibration)
    if kind == "fp16":
        scorer.model.half()
    size = checkpoint.preprocessing.view.side
    example = torch.zeros(2, size, size, 3, dtype=torch.uint8)  # an example of 1 would fix the batch size
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            scorer,
            (example,),
            input_names=[INPUT],
            output_names=[OUTPUT, UNFAMILIAR] if checkpoint.familiarity else [OUTPUT],
            dynamic_shapes=[{0: "batch"}],
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del part.metadata_props[:]  # stack traces, with this machine's paths in them
    return model


def serialise(model: Any, checkpoint: Checkpoint) -> bytes:
    metadata = {
        "format_version": FORMAT_VERSION,
        "classes": checkpoint.classes,
        "preprocessing": asdict(checkpoint.preprocessing),
        "view": "centre_crop" if checkpoint.preprocessing.crop_fraction else "whole",
        "temperature": checkpoint.temperature,
        "cutoffs": checkpoint.task.stored_cutoffs,
        "rule": checkpoint.task.stored_rule,
        "made_from": checkpoint.made_from,
    }
    del model.metadata_props[:]  # it may have been serialised as a single stage before
    model.metadata_props.add(key=METADATA_KEY, value=json.dumps(metadata))
    model.metadata_props.add(key=SEEN_KEY, value=checkpoint.seen.text)
    return model.SerializeToString()


def _check(contents: bytes, checkpoint: Checkpoint, pixels: np.ndarray, kind: str) -> str:
    engine, reference = OnnxEngine(contents), open_engine(checkpoint, "cpu")
    expected, expected_marks = Answers.join(map(reference, np.split(pixels, range(8, len(pixels), 8))))
    # Where a model chooses tokens or stages, rounding can tip a close choice, so a few photos may differ by more.
    chooses = bool(checkpoint.second_stage) or checkpoint.architecture.drops_patches

    def gap(ours: np.ndarray, theirs: np.ndarray) -> float:
        return np.quantile(np.abs(ours - theirs).max(axis=1), AGREEING_SHARE if chooses else 1, method="lower")

    singly, marks = Answers.join(engine(photo[None]) for photo in pixels)
    for size in BATCH_SIZES[1:]:
        chosen = np.arange(size) % len(pixels)
        if not gap(engine.run_whole(pixels[chosen]).probabilities, singly[chosen]) <= MAX_GAP.get(kind, 0.03):
            raise UserError(f"the exported model answers differently in a batch of {size}, so it was not written.")
    gaps = np.abs(singly - expected)
    if kind != "int8" and not (found := gap(singly, expected)) <= MAX_GAP[kind]:
        raise UserError(
            f"the exported model's probabilities differ from PyTorch's by {found:.1e}, which is over "
            f"{MAX_GAP[kind]:.0e}, so it was not written. Use the .pth, or another precision."
        )
    if not (shift := (gaps.sum(axis=1) / (singly + expected).sum(axis=1).clip(min=2)).mean()) <= MAX_SHIFT:
        raise UserError(f"{kind} moves this model's probabilities by {shift:.1%}, so it was not written. Use the .pth.")
    if marks is not None and (changed := np.mean(marks != expected_marks)) > MAX_CHANGED_MARKS:
        notice(f"The exported model's unfamiliar mark differs from PyTorch's on {changed:.0%} of these photos.")
    if kind != "int8":
        return f"probabilities within {gaps.max():.1e} of PyTorch's"
    same = (checkpoint.task.applies(singly) == checkpoint.task.applies(expected)).all(axis=1).mean()
    return f"the same label as PyTorch for {same:.1%}, and probabilities moved by {shift:.2%},"
