"""The fast model as an int8 ONNX file, under the same loss bound.

Rounding adds a loss of its own. So the int8 stages are tried on the same images, and the threshold is raised until it
suits both files. They share it, so that `export --int8` gives this very model again.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from quickvit.accelerate.checking import CheckingSet
from quickvit.accelerate.loss_bound import Plan, Trial, make_trial
from quickvit.accelerate.search import ORIGINAL, Search
from quickvit.checkpoint import Checkpoint
from quickvit.data.loader import in_batches
from quickvit.export.model import Exporter, serialise
from quickvit.inference.onnx import OnnxEngine
from quickvit.messages import UserError

MAX_SLOWDOWN = 1.5  # from the higher threshold. Past this, it takes back most of what int8 gives
MIN_SPEEDUP_LEFT = 1.3  # for the .pth, at that threshold


@dataclass(frozen=True)
class Int8Model:
    plan: Plan  # of the .pth, at the shared threshold
    own_plan: Plan
    contents: bytes


def make_int8(search: Search, plan: Plan, first: Checkpoint, exporter: Exporter, checking: CheckingSet) -> Int8Model:
    """`first` is the finished first stage. Raises a UserError if int8 does not suit this model."""
    planner, graphs = search.planner, list[Any]()

    def try_stage(name: str, stage: Checkpoint) -> Trial:
        graphs.append(exporter.to_onnx(stage))
        engine = OnnxEngine(serialise(graphs[-1], stage))
        batches = (part.read(in_batches(np.arange(len(part)), engine.batch_size)) for part in checking.parts)
        chances = torch.from_numpy(np.concatenate([engine(each).probabilities for part in batches for each in part]))
        logits = chances.logit(1e-7) if stage.task.is_multi_label else chances.clamp(min=1e-30).log()
        return make_trial(name, logits, stage.task, planner.reference)

    own_plan, shared = planner.plan(cheap := try_stage(plan.first.name, first), None), plan
    if plan.second or not own_plan.is_within:
        second = plan.second or search.trials[ORIGINAL]
        costly = try_stage(second.name, search.models[second.name])
        while (own_plan := planner.plan(cheap, costly, shared.threshold)).threshold > shared.threshold:
            shared = planner.plan(plan.first, second, own_plan.threshold)
    slowest = max(plan.seconds, min(MAX_SLOWDOWN * plan.seconds, search.original_seconds / MIN_SPEEDUP_LEFT))
    if not (own_plan.is_within and shared.is_within) or shared.seconds > slowest:
        raise UserError("in int8, this model would lose too much.")
    fast = search.with_plan(first, shared)
    return Int8Model(shared, own_plan, exporter.checked(fast, graphs[: len(fast.stages)])[0])
