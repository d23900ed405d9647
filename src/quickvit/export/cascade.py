"""Joins two exported stages into one ONNX graph, in which the second runs only on the photos that need it."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.compose import add_prefix_graph

from quickvit.inference.onnx import INPUT, OUTPUT, UNFAMILIAR


def join_stages(first: onnx.ModelProto, second: onnx.ModelProto, threshold: float) -> onnx.ModelProto:
    cheap, close = add_prefix_graph(first.graph, "first/"), add_prefix_graph(second.graph, "second/")
    constants = {"two": [2], "zero": 0, "one": 1, "threshold": np.float32(threshold)}
    node, answer = helper.make_node, f"first/{OUTPUT}"

    def branch(name: str, *nodes: onnx.NodeProto) -> onnx.GraphProto:
        return helper.make_graph(nodes, name, [], [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)])

    second_stage = branch(
        "revised",
        node("GatherND", [INPUT, "unsure"], [f"second/{INPUT}"]),
        *close.node,
        node("ScatterND", [answer, "unsure", f"second/{OUTPUT}"], ["revised"]),
    )
    unchanged = branch("unchanged", node("Identity", [answer], ["unchanged"]))
    nodes = [
        node("Identity", [INPUT], [f"first/{INPUT}"]),
        *cheap.node,
        node("TopK", [answer, "two"], ["top", "top_labels"]),
        node("Gather", ["top", "zero"], ["best"], axis=1),
        node("Gather", ["top", "one"], ["next_best"], axis=1),
        node("Sub", ["best", "next_best"], ["margin"]),
        node("Less", ["margin", "threshold"], ["is_unsure"]),
        node("NonZero", ["is_unsure"], ["unsure_row"]),
        node("Transpose", ["unsure_row"], ["unsure"]),  # [unsure photos, 1]
        node("Size", ["unsure"], ["count"]),
        node("Greater", ["count", "zero"], ["any_unsure"]),
        node("If", ["any_unsure"], [OUTPUT], then_branch=second_stage, else_branch=unchanged),
    ]
    if len(first.graph.output) > 1:
        nodes.append(node("Identity", [f"first/{UNFAMILIAR}"], [UNFAMILIAR]))
    weights = [*cheap.initializer, *close.initializer]
    weights += [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "cascade", first.graph.input, first.graph.output, weights, None, cheap.value_info)
    opsets = {opset.domain: opset for opset in (*first.opset_import, *second.opset_import)}
    return helper.make_model(graph, opset_imports=list(opsets.values()), ir_version=first.ir_version)
