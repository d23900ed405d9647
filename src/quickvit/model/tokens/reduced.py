"""A ViT that saves time by giving its blocks fewer tokens."""

from torch import Tensor

from quickvit.model.architecture import Architecture
from quickvit.model.tokens.reducer import reduce_tokens
from quickvit.model.tokens.router import make_router
from quickvit.model.vit import VisionTransformer


class ReducedViT(VisionTransformer):
    """A router picks the patches that enter the blocks, or the blocks merge or prune them, or both."""

    def add_layers(self, architecture: Architecture, num_classes: int, dropout: float, drop_path: float) -> None:
        super().add_layers(architecture, num_classes, dropout, drop_path)
        self.router = make_router(architecture)

    def encode(self, tokens: Tensor) -> Tensor:
        if self.router:
            tokens, _ = self.router(tokens)
        if not self.architecture.merges_or_prunes:
            return super().encode(tokens)
        for trace in reduce_tokens(self.blocks, tokens, self.architecture):
            tokens = trace.tokens
        return tokens
