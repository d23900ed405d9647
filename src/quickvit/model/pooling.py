"""Some pretrained ViTs answer with the average of their patch tokens, in place of a CLS token."""

from torch import Tensor, nn

from quickvit.model.architecture import Architecture


def average_patches(tokens: Tensor, norm: nn.Module, architecture: Architecture, sizes: Tensor | None = None) -> Tensor:
    """[B, N, D] -> [B, D]. `sizes` is [B, N]: how many patches each merged token stands for."""
    first, is_norm_first = architecture.prefix_tokens, architecture.pooling == "norm_then_average"
    patches = norm(tokens[:, first:]) if is_norm_first else tokens[:, first:]
    if sizes is not None:
        patches = patches * (sizes[:, first:] / sizes[:, first:].mean(dim=1, keepdim=True))[..., None].to(patches.dtype)
    return patches.mean(dim=1) if is_norm_first else norm(patches.mean(dim=1))
