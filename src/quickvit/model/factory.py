"""Picks the plain ViT, or one of its variants that skip patches or take a second view."""

from typing import Any

from quickvit.model.architecture import Architecture
from quickvit.model.mirror_view import MirrorPatchDropoutViT, MirrorViT
from quickvit.model.tokens.dropout import PatchDropoutViT
from quickvit.model.tokens.reduced import ReducedViT
from quickvit.model.vit import VisionTransformer


def create_model(
    architecture: Architecture, num_classes: int, patch_dropout: float = 0.0, frozen_blocks: int = 0, **options: Any
) -> VisionTransformer:
    """`options` are those of VisionTransformer."""
    if architecture.drops_patches:
        return ReducedViT(architecture, num_classes, **options)
    if patch_dropout:  # frozen blocks cannot adapt to missing patches, so they get all of them
        kind = MirrorPatchDropoutViT if architecture.mirror_view else PatchDropoutViT
        return kind(architecture, num_classes, patch_dropout=patch_dropout, first_block=frozen_blocks, **options)
    return (MirrorViT if architecture.mirror_view else VisionTransformer)(architecture, num_classes, **options)
