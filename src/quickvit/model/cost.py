"""An exact count of the multiply-adds in one photo's matrix products, as inference really runs them."""

from itertools import pairwise

from quickvit.model.architecture import Architecture
from quickvit.settings import LEARNED_ROUTERS


def embedding_multiply_adds(architecture: Architecture) -> int:
    if architecture.stem == "patch":
        return architecture.image_size**2 * 3 * architecture.embed_dim
    widths, pixels = architecture.stem_widths, (architecture.image_size // 2) ** 2
    stages = sum(pixels // 4**stage * 9 * before * after for stage, (before, after) in enumerate(pairwise(widths)))
    return pixels * 9 * 3 * widths[0] + stages + architecture.num_patches * widths[-1] * architecture.embed_dim


def multiply_adds(architecture: Architecture, classes: int) -> int:
    """Norms, softmax and GELU are not counted, as is usual. The attention products are."""
    dim, hidden = architecture.embed_dim, round(architecture.embed_dim * architecture.mlp_ratio)

    def block(tokens: int, queries: int, mlp_tokens: int) -> int:
        attention = tokens * 3 * dim**2 + queries * (2 * tokens * dim + dim**2)
        return attention + mlp_tokens * 2 * dim * hidden

    total = embedding_multiply_adds(architecture)
    if architecture.router in LEARNED_ROUTERS:
        total += architecture.num_patches * (dim + 1) * (dim // 2)
    for before, after in pairwise(architecture.token_counts):
        total += block(before, before, after)
        if after < before and architecture.merge_tokens:
            # The likeness of even to odd tokens, then the averaging.
            patches = before - architecture.prefix_tokens
            total += patches // 2 * ((patches + 1) // 2) * (dim // architecture.num_heads)
            total += after * (before - after) * dim
        elif after < before:
            total += 2 * before * dim  # the attention that ranks the tokens, and the fused token
    last = architecture.token_counts[-1]
    read = 1 if architecture.reads_cls else last
    return (total + block(last, read, read)) * architecture.views + dim * classes
