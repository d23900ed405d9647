"""Where the CLS token looks, as a map over the patches and as a picture."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from quickvit.data.normalise import channels_first
from quickvit.inference.pytorch import Scorer
from quickvit.model.layers import Attention, EncoderBlock
from quickvit.model.vit import VisionTransformer

HEAT_COLOURS = np.array([(0, 0, 20), (90, 20, 120), (220, 60, 50), (255, 170, 0), (255, 255, 190)])
MIN_PICTURE_SIDE = 224


@torch.no_grad()
def attention_maps(model: VisionTransformer, images: Tensor, rollout: bool = False) -> Tensor:
    """[B, G, G]: the last block's CLS attention, averaged over heads; or that attention traced back to the input."""
    tokens = model.embed(images)
    identity = torch.eye(tokens.shape[1], device=tokens.device)
    flow = identity  # how much of each token comes from each input token
    for block in model.blocks:
        assert isinstance(block, EncoderBlock)
        if rollout or block is model.blocks[-1]:
            queries, keys, _ = block.attn.split(block.norm1(tokens))
            weights = Attention.weights(queries.float(), keys.float()).mean(dim=1)  # [B, N, N]
            flow = (weights + identity) / 2 @ flow if rollout else weights  # the identity is the residual path
        tokens = block(tokens)
    return flow[:, 0, 1:].unflatten(1, (model.shape.grid_size, model.shape.grid_size))


def attention_picture(scorer: Scorer, pixels: np.ndarray, rollout: bool = False) -> Image.Image:
    """The map, laid over the uint8 [S, S, 3] pixels that the model saw."""
    like = scorer.model.pos_embed
    images = scorer.normalise(channels_first(torch.tensor(pixels[None], device=like.device))).to(like.dtype)
    grid = attention_maps(scorer.model, images, rollout)[0].cpu().numpy()
    size = (max(len(pixels), MIN_PICTURE_SIDE),) * 2
    heat = np.asarray(Image.fromarray(grid / max(grid.max(), 1e-12)).resize(size, Image.Resampling.BILINEAR))
    stops = np.linspace(0, 1, len(HEAT_COLOURS))
    colours = np.stack([np.interp(heat, stops, channel) for channel in HEAT_COLOURS.T], axis=-1).astype(np.uint8)
    return Image.blend(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC), Image.fromarray(colours), 0.55)
