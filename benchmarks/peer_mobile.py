"""A mobile CNN in ONNX Runtime and in OpenVINO, behind our Classifier, so that it gets the same decoding as we do."""

import importlib.util
import json
import sys
import warnings
from dataclasses import asdict
from typing import Any

import numpy as np
import timm
import torch
from peer_transfer import MEAN, STD, normalised
from torch import Tensor, nn

from quickvit.data.preprocess import Preprocessing
from quickvit.inference.engine import Answers
from quickvit.inference.onnx import FORMAT_VERSION, INPUT, METADATA_KEY, OnnxEngine

CLASSES = 10


class FromPixels(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model(normalised(pixels)).softmax(dim=1)


class OpenVinoEngine(OnnxEngine):
    """At OpenVINO's own choice of precision. One photo gets every core, and in a batch each core takes its own."""

    def __init__(self, model: bytes) -> None:
        super().__init__(model)
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # so that it sends no usage data
        openvino: Any = importlib.import_module("openvino")
        core, side = openvino.Core(), self.preprocessing.image_size
        graph = core.read_model(model)
        graph.reshape([1, side, side, 3])
        self.single = core.compile_model(graph, "CPU", {"PERFORMANCE_HINT": "LATENCY"})
        self.queue = openvino.AsyncInferQueue(core.compile_model(graph, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"}))
        self.queue.set_callback(lambda request, row: np.copyto(row, request.get_output_tensor().data[0]))

    def __call__(self, pixels: np.ndarray) -> Answers:
        if len(pixels) == 1:
            return Answers(self.single(pixels)[0])
        probabilities = np.zeros((len(pixels), CLASSES), np.float32)
        for photo, row in zip(pixels, probabilities, strict=True):
            self.queue.start_async(photo[None], row)
        self.queue.wait_all()
        return Answers(probabilities)


def mobile_engines(name: str, size: int) -> dict[str, OnnxEngine]:
    """For timing, which does not depend on the weights. OpenVINO is left out if it is not installed."""
    model = FromPixels(timm.create_model(name, pretrained=True, num_classes=CLASSES)).eval()
    example = torch.zeros(2, size, size, 3, dtype=torch.uint8)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            model, (example,), input_names=[INPUT], dynamic_shapes=[{0: "batch"}], verbose=False
        )
    assert program
    metadata = {
        "format_version": FORMAT_VERSION,
        "classes": list(map(str, range(CLASSES))),
        "preprocessing": asdict(Preprocessing(size, None, None, MEAN, STD)),
        "temperature": 1.0,
    }
    proto = program.model_proto
    proto.metadata_props.add(key=METADATA_KEY, value=json.dumps(metadata))
    engines = {"ONNX Runtime": OnnxEngine(contents := proto.SerializeToString())}
    return engines | ({"OpenVINO": OpenVinoEngine(contents)} if importlib.util.find_spec("openvino") else {})
