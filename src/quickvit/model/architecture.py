"""The numbers that decide a ViT's shape. A checkpoint stores them, so it can rebuild its model."""

from dataclasses import dataclass, replace

from quickvit.messages import UserError
from quickvit.settings import ModelSettings

SIZES = {
    "tiny": {"patch_size": 16, "embed_dim": 192, "depth": 12, "num_heads": 3},
    "small": {"patch_size": 16, "embed_dim": 384, "depth": 12, "num_heads": 6},
    "base": {"patch_size": 16, "embed_dim": 768, "depth": 12, "num_heads": 12},
}
MAX_GRID_SIZE = 128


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

    @property
    def grid_size(self) -> int:
        return self.image_size // self.patch_size

    @property
    def num_patches(self) -> int:
        return self.grid_size**2


def choose_architecture(settings: ModelSettings, pretrained: Architecture | None) -> Architecture:
    """The named size with the user's changes, or the pretrained model's shape at the user's image size."""
    size = SIZES[settings.model]
    changes = {name: value for name in size if (value := getattr(settings, name)) is not None}
    if pretrained is None:
        shape = size | changes
        image_size = settings.image_size or settings.grid_size * shape["patch_size"]
        return Architecture(image_size, shape["patch_size"], shape["embed_dim"], shape["depth"], shape["num_heads"])
    for name, value in changes.items():
        if value != (fixed := getattr(pretrained, name)):
            raise UserError(f"{name} is {value}, but {settings.pretrained} has {fixed}. Set {name} to None.")
    return replace(pretrained, image_size=settings.image_size or settings.grid_size * pretrained.patch_size)
