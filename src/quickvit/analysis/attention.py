"""Where the CLS token looks, and what became of each patch."""

import torch
from torch import Tensor

from quickvit.model.layers import Attention
from quickvit.model.tokens.gather import take
from quickvit.model.tokens.reduced import ReducedViT
from quickvit.model.tokens.reducer import reduce_tokens
from quickvit.model.vit import VisionTransformer

DROPPED = -1


@torch.no_grad()
def _trace(model: VisionTransformer, images: Tensor, rollout: bool) -> tuple[Tensor, Tensor]:
    """One real pass through the model, which follows how much of each token comes from each input token.

    Returns those shares as they enter the last block, [B, N, inputs], and what its CLS token reads, [B, inputs].
    With average pooling, that is what its patch tokens read, on average.
    """
    tokens, architecture = model.embed(images), model.architecture
    origins = torch.eye(tokens.shape[1], device=tokens.device).expand(len(tokens), -1, -1)
    if isinstance(model, ReducedViT) and model.router:
        tokens, kept, _ = model.router(tokens)
        origins = take(origins, kept)
    for depth, block in enumerate(reduce_tokens(model.blocks, tokens, architecture), start=1):
        if rollout or depth == len(model.blocks):
            with torch.autocast(tokens.device.type, enabled=False):
                queries = block.queries if rollout or not architecture.reads_cls else block.queries[:, :, :1]
                read = Attention.weights(queries.float(), block.keys.float(), block.mask).mean(dim=1) @ origins
            if rollout:
                origins = read = (read + origins) / 2  # the other half comes by the residual path
        if block.reduction:
            origins = block.reduction.apply(origins)
    return origins, read[:, 0] if architecture.reads_cls else read[:, architecture.prefix_tokens :].mean(dim=1)


def attention_maps(model: VisionTransformer, images: Tensor, rollout: bool = False) -> Tensor:
    """[B, G, G]: the last block's CLS attention, averaged over heads; or that attention traced back to the input.

    A merged token's attention is shared among its patches, and a patch that a router dropped has none.
    """
    _, attention = _trace(model, images, rollout)
    return attention[:, model.architecture.prefix_tokens :].unflatten(1, (model.architecture.grid_size,) * 2)


def patch_owners(model: VisionTransformer, images: Tensor) -> Tensor:
    """[B, G, G]: the token that carries each patch into the last block, or DROPPED."""
    architecture, (origins, _) = model.architecture, _trace(model, images, rollout=False)
    share, owners = origins[:, :, architecture.prefix_tokens :].max(dim=1)
    least = 0.5 / architecture.num_patches if architecture.merge_tokens else 0.999  # a fused patch counts as dropped
    return owners.where(share > least, DROPPED).unflatten(1, (architecture.grid_size,) * 2)
