"""The optimiser: which parameters it trains, how fast, and which it decays."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from quickvit.model.vit import VisionTransformer
from quickvit.runtime import Runtime
from quickvit.training.muon import MuonBesideAdamW

RELATIVE_STEP = 0.05
IGNORES_FOUND_INF = ("mps",)  # its fused AdamW does, in torch 2.11


def freeze(model: VisionTransformer, blocks: int) -> None:
    """Leaves the embeddings and this many of the first blocks out of training."""
    if blocks:
        for part in (model.patch_embed, model.cls_token, model.pos_embed, model.blocks[:blocks]):
            part.requires_grad_(False)


def make_optimizer(
    model: VisionTransformer, kind: str, weight_decay: float, runtime: Runtime, layer_decay: float = 1.0
) -> torch.optim.Optimizer:
    """`kind` is adamw or muon. A router is left out, since it has its own lr: see add_to_optimizer."""
    matrices = _matrices(model)
    # Muon suits matrices between hidden layers, so not the one that reads pixels or the one that writes classes.
    outer = {weight for name, weight in model.named_parameters() if name == "head.weight"}  # a backbone has none
    hidden = {weight for weight in matrices - outer if weight.dim() == 2 or weight.shape[1] > 3}
    by_kind = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not name.startswith("router."):
            lr_scale = layer_decay ** _blocks_above(name, len(model.blocks))
            by_kind[parameter in matrices, kind == "muon" and parameter in hidden, lr_scale].append(parameter)
    groups = [
        {"params": params, "lr_scale": lr_scale, "weight_decay": weight_decay * is_matrix, "muon": muon}
        for (is_matrix, muon, lr_scale), params in by_kind.items()
    ]
    if kind == "muon":
        return MuonBesideAdamW(groups, runtime.autocast, fused=True)
    return torch.optim.AdamW(groups, fused=True)


def _blocks_above(parameter_name: str, depth: int) -> int:
    part, _, rest = parameter_name.partition(".")
    if part == "blocks":
        return depth - 1 - int(rest.partition(".")[0])
    return 0 if part in ("norm", "head") else depth


def add_to_optimizer(optimizer: torch.optim.Optimizer, module: nn.Module, lr_scale: float, weight_decay: float) -> None:
    matrices = _matrices(module)
    for is_matrix in (True, False):
        if params := [parameter for parameter in module.parameters() if (parameter in matrices) == is_matrix]:
            optimizer.add_param_group(
                {"params": params, "lr_scale": lr_scale, "weight_decay": weight_decay * is_matrix}
            )


def _matrices(model: nn.Module) -> set[Tensor]:
    """Chosen by the kind of layer. Going by name or by shape would decay the CLS token and the positions too."""
    return {module.weight for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)}


def suitable_lr(model: VisionTransformer) -> float:
    """A peak lr for fine-tuning. Adam moves each weight by about lr, which is too much where weights are small or many.

    DINOv2's weights are a quarter the size of AugReg's, and the lr that suits one destroys the other.
    """
    sizes = [layer.weight.square().mean().sqrt() for layer in model.blocks.modules() if isinstance(layer, nn.Linear)]
    return RELATIVE_STEP * torch.stack(sizes).median().item() / model.architecture.embed_dim**0.5


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def set_learning_rate(optimizer: torch.optim.Optimizer, lr: float | Tensor) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_scale"]


def skip_step_unless_finite(optimizer: torch.optim.Optimizer, grad_norm: Tensor) -> None:
    """One bad batch must not ruin the weights. A fused optimiser reads this flag on the device, so nothing waits."""
    optimizer.found_inf = (~grad_norm.isfinite()).float()  # type: ignore[attr-defined]
    if grad_norm.device.type in IGNORES_FOUND_INF and not grad_norm.isfinite():
        optimizer.zero_grad()  # a parameter with no gradient is left alone


def reset_scaler(scaler: torch.amp.GradScaler) -> None:
    """Makes it forget an update that broke off halfway."""
    if scaler.is_enabled():
        scaler.update(new_scale=scaler.get_scale())
