"""The optimiser: which parameters it trains, how fast, and which it decays."""

from collections import defaultdict

import torch
from torch import nn

from quickvit.model.vit import VisionTransformer
from quickvit.settings import TrainingSettings
from quickvit.training.muon import MuonBesideAdamW

RELATIVE_STEP = 0.05


def make_optimizer(model: VisionTransformer, settings: TrainingSettings) -> torch.optim.Optimizer:
    if frozen_blocks := settings.frozen_blocks(len(model.blocks)):
        for part in (model.patch_embed, model.cls_token, model.pos_embed, model.blocks[:frozen_blocks]):
            part.requires_grad_(False)
    matrices = _matrices(model)
    # Muon suits matrices between hidden layers, so not the one that reads pixels or the one that writes classes.
    hidden = {weight for weight in matrices - {model.head.weight} if weight.dim() == 2 or weight.shape[1] > 3}
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not name.startswith("router."):  # the trainer adds a router, at its own lr
            groups[parameter in matrices, settings.optimizer == "muon" and parameter in hidden].append(parameter)
    return (MuonBesideAdamW if settings.optimizer == "muon" else torch.optim.AdamW)(
        [
            {"params": params, "lr_scale": 1.0, "weight_decay": settings.weight_decay * is_matrix, "muon": muon}
            for (is_matrix, muon), params in groups.items()
        ],
        fused=True,
    )


def add_to_optimizer(optimizer: torch.optim.Optimizer, module: nn.Module, lr_scale: float, weight_decay: float) -> None:
    matrices = _matrices(module)
    for is_matrix in (True, False):
        if params := [parameter for parameter in module.parameters() if (parameter in matrices) == is_matrix]:
            optimizer.add_param_group(
                {"params": params, "lr_scale": lr_scale, "weight_decay": weight_decay * is_matrix}
            )


def _matrices(model: nn.Module) -> set[torch.Tensor]:
    """Chosen by the kind of layer. Going by name or by shape would decay the CLS token and the positions too."""
    return {module.weight for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)}


def suitable_lr(model: VisionTransformer) -> float:
    """A peak lr for fine-tuning. Adam moves each weight by about lr, which is too much where weights are small or many.

    DINOv2's weights are a quarter the size of AugReg's, and the lr that suits one destroys the other.
    """
    sizes = [layer.weight.square().mean().sqrt() for layer in model.blocks.modules() if isinstance(layer, nn.Linear)]
    return RELATIVE_STEP * torch.stack(sizes).median().item() / model.shape.embed_dim**0.5


def set_learning_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_scale"]
