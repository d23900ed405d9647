"""An exact count of the multiply-adds in one photo's matrix products, as inference really runs them."""

from itertools import pairwise

from quickvit.model.architecture import Architecture


def multiply_adds(shape: Architecture, classes: int) -> int:
    """Norms, softmax and GELU are not counted, as is usual. The attention products are."""
    dim, hidden = shape.embed_dim, round(shape.embed_dim * shape.mlp_ratio)

    def block(tokens: int, queries: int, mlp_tokens: int) -> int:
        attention = tokens * 3 * dim**2 + queries * (2 * tokens * dim + dim**2)
        return attention + mlp_tokens * 2 * dim * hidden

    total = shape.num_patches * 3 * shape.patch_size**2 * dim
    if shape.router in ("gumbel", "ste"):
        total += shape.num_patches * (dim + 1) * (dim // 2)
    for before, after in pairwise(shape.token_counts):
        total += block(before, before, after)
        if after < before and shape.merge_tokens:
            total += (before - 1) // 2 * (before // 2) * (dim // shape.num_heads)  # the likeness of even to odd tokens
            total += after * (before - after) * dim
        elif after < before:
            total += 2 * before * dim  # the CLS token's attention, and the fused token
    return total + block(shape.token_counts[-1], 1, 1) + dim * classes
