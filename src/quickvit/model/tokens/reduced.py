"""A ViT that saves time by giving its blocks fewer tokens."""

from torch import Tensor

from quickvit.model.architecture import Architecture
from quickvit.model.pooling import average_patches
from quickvit.model.tokens.reducer import reduce_tokens
from quickvit.model.tokens.router import make_router
from quickvit.model.vit import VisionTransformer, Watch, unwatched


class ReducedViT(VisionTransformer):
    """A router picks the patches that enter the blocks, or the blocks merge or prune them, or both."""

    def add_layers(self, architecture: Architecture, num_classes: int, dropout: float, drop_path: float) -> None:
        super().add_layers(architecture, num_classes, dropout, drop_path)
        self.router = make_router(architecture)

    def features(self, images: Tensor, watch: Watch = unwatched) -> Tensor:
        tokens, gates = self.embed(images), None
        if self.router:
            tokens, _, gates = self.router(tokens)
        return self.features_of(tokens, gates, watch)

    def features_of(self, tokens: Tensor, gates: Tensor | None, watch: Watch) -> Tensor:
        """From the tokens that enter the first block. A gate counts as its token's size."""
        if gates is None and not self.architecture.merges_or_prunes:
            return self.pool(self.encode(tokens, watch))
        for index, trace in enumerate(reduce_tokens(self.blocks, tokens, self.architecture, gates)):
            tokens, sizes = trace.tokens, trace.sizes
            watch(index, tokens)
        if self.architecture.reads_cls:
            return self.pool(tokens)
        return average_patches(tokens, self.norm, self.architecture, sizes)
