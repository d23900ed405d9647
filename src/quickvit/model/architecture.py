"""The numbers that decide a ViT's shape. A checkpoint stores them, so it can rebuild its model."""

import math
from dataclasses import dataclass, replace
from typing import Any

from quickvit.messages import UserError
from quickvit.settings import ModelSettings

SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"stem": "patch", "patch_size": 16, "embed_dim": 192, "depth": 12, "num_heads": 3},
    "small": {"stem": "patch", "patch_size": 16, "embed_dim": 384, "depth": 12, "num_heads": 6},
    "base": {"stem": "patch", "patch_size": 16, "embed_dim": 768, "depth": 12, "num_heads": 12},
}
USUAL_IMAGE_SIZE = 224
MAX_GRID_SIZE = 128
MIN_STEM_WIDTH = 16
USUAL_PRUNE_KEEP = 0.7
# One pass over all the patches. These are the user's to set, even for pretrained weights.
PLAIN: dict[str, Any] = {"router": None, "keep_ratio": 1.0, "merge_tokens": 0, "prune_keep": 1.0, "mirror_view": False}


@dataclass(frozen=True)
class Architecture:
    image_size: int
    patch_size: int
    embed_dim: int
    depth: int
    num_heads: int
    mlp_ratio: float = 4.0
    norm_eps: float = 1e-6
    layer_scale: bool = False
    router: str | None = None
    keep_ratio: float = 1.0
    merge_tokens: int = 0
    prune_keep: float = 1.0
    stem: str = "patch"
    prefix_tokens: int = 1  # before the patches: the CLS token, and any registers, which serve as scratch space
    pooling: str = "cls"  # or "norm_then_average" or "average_then_norm", of the patch tokens
    mirror_view: bool = False

    def __post_init__(self) -> None:
        size, patch = self.image_size, self.patch_size
        if size % patch:
            nearest = " or ".join(str(n * patch) for n in (size // patch, size // patch + 1) if n)
            raise UserError(f"image_size {size} is not a multiple of patch_size {patch}. Use {nearest}.")
        if self.grid_size > MAX_GRID_SIZE:
            raise UserError(
                f"image_size {size} is over {MAX_GRID_SIZE} patches a side. Use {MAX_GRID_SIZE * patch} or less."
            )
        if self.embed_dim % self.num_heads:
            raise UserError(f"embed_dim {self.embed_dim} is not a multiple of num_heads {self.num_heads}. Change one.")
        if self.stem == "conv" and (patch < 2 or patch.bit_count() > 1):
            raise UserError(f"a conv stem halves the image, so patch_size cannot be {patch}. Use 4, 8, 16 or 32.")
        if self.merge_tokens and self.prune_keep < 1:
            raise UserError("a model can merge or prune, but not both. Set merge_tokens to 0, or prune_keep to 1.")

    @property
    def grid_size(self) -> int:
        return self.image_size // self.patch_size

    @property
    def num_patches(self) -> int:
        return self.grid_size**2

    @property
    def reads_cls(self) -> bool:
        return self.pooling == "cls"

    @property
    def stem_widths(self) -> list[int]:
        """The channels after each halving in a conv stem: 24, 48, 96 and 192 for tiny."""
        halvings = self.patch_size.bit_length() - 1
        return [max(MIN_STEM_WIDTH, self.embed_dim // 2**left) for left in reversed(range(halvings))]

    @property
    def kept_patches(self) -> int:
        return max(1, round(self.keep_ratio * self.num_patches)) if self.router else self.num_patches

    @property
    def usual_merge_tokens(self) -> int:
        """Merges about four fifths of the patches by the end: 13 for 196 patches and 12 blocks."""
        return max(1, round(0.8 * self.num_patches / self.depth))

    @property
    def merges_or_prunes(self) -> bool:
        return self.merge_tokens > 0 or self.prune_keep < 1

    @property
    def drops_patches(self) -> bool:
        return self.router is not None or self.merges_or_prunes

    @property
    def views(self) -> int:
        """Of each photo, at inference. A model that drops patches is meant to be quick, so it takes one."""
        return 2 if self.mirror_view and not self.drops_patches else 1

    @property
    def token_counts(self) -> list[int]:
        """How many tokens enter each block, the prefix tokens included."""
        return self.token_counts_from(self.prefix_tokens + self.kept_patches)

    def token_counts_from(self, first_count: int) -> list[int]:
        counts = [first_count]
        pruning_blocks = [self.depth * quarter // 4 for quarter in (1, 2, 3)]
        for block in range(self.depth - 1):
            patches = counts[-1] - self.prefix_tokens
            left = patches - min(self.merge_tokens, patches // 2)
            if block in pruning_blocks:
                left = min(left, math.ceil(self.prune_keep * patches) + 1)  # one more, that the others are fused into
            counts.append(self.prefix_tokens + left)
        return counts


def choose_architecture(settings: ModelSettings, pretrained: Architecture | None) -> Architecture:
    """The named size with the user's changes, or the pretrained model's shape at the user's image size."""
    size = SIZES[settings.model]
    changes = {name: value for name in size if (value := getattr(settings, name)) is not None}
    variant = {name: getattr(settings, name) for name in PLAIN}
    if pretrained is None:
        values: dict[str, Any] = size | changes | variant
        return Architecture(_image_size(settings, values["patch_size"]), **values)
    for name, value in changes.items():
        if value != (fixed := getattr(pretrained, name)):
            raise UserError(f"{name} is {value}, but {settings.pretrained} has {fixed}. Set {name} to None.")
    return replace(pretrained, image_size=_image_size(settings, pretrained.patch_size), **variant)


def _image_size(settings: ModelSettings, patch_size: int) -> int:
    return settings.image_size or (settings.grid_size * patch_size if settings.grid_size else USUAL_IMAGE_SIZE)
