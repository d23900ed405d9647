"""Merges or prunes tokens between the two halves of each block."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quickvit.model.architecture import Architecture
from quickvit.model.tokens.merge import Merging, plan_merging
from quickvit.model.tokens.prune import Pruning, plan_pruning


class BlockTrace(NamedTuple):
    """What one block did."""

    queries: Tensor
    keys: Tensor
    mask: Tensor | None
    reduction: Merging | Pruning | None
    tokens: Tensor  # its output
    sizes: Tensor | None  # of those tokens


def reduce_tokens(
    blocks: Iterable[Any], tokens: Tensor, architecture: Architecture, sizes: Tensor | None = None
) -> Iterator[BlockTrace]:
    """Runs all the blocks, with the merging or pruning that the architecture asks for, if any.

    `sizes` is [B, N]: how many patches each token stands for.
    """
    counts, prefix = architecture.token_counts_from(tokens.shape[1]), architecture.prefix_tokens
    removals = [before - after for before, after in pairwise(counts)] + [0]
    mask = None if sizes is None else sizes.log()[:, None, None].to(tokens.dtype)
    for index, (block, removed) in enumerate(zip(blocks, removals, strict=True)):
        tokens, queries, keys = block.attend(tokens, index == len(counts) - 1 and architecture.reads_cls, mask)
        reduction: Merging | Pruning | None = None
        if removed and architecture.merge_tokens:
            sizes = torch.ones(tokens.shape[0], tokens.shape[1], device=tokens.device) if sizes is None else sizes
            reduction = plan_merging(keys.detach(), sizes, removed, prefix)
            sizes = reduction.sizes
        elif removed:
            asking = queries[:, :, :1] if architecture.reads_cls else queries.mean(dim=2, keepdim=True)
            attention = (asking @ keys.mT / keys.shape[3] ** 0.5).float().softmax(dim=-1)  # [B, H, 1, N]
            staying = tokens.shape[1] - removed - prefix - 1
            reduction = plan_pruning(attention.mean(dim=(1, 2)).detach(), staying, prefix)
            sizes = mask = None  # a router's gates no longer line up with the tokens
        tokens = block.feed_forward(reduction.apply(tokens) if reduction else tokens)
        yield BlockTrace(queries, keys, mask, reduction, tokens, sizes)
        if sizes is not None:  # a token that stands for three patches gets the attention that the three would have had
            mask = sizes.log()[:, None, None].to(keys.dtype)
