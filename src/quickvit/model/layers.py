"""The parts of a Vision Transformer.

Shapes: B photos, N tokens each, D numbers a token, H attention heads. The parameters have timm's names.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quickvit.model.architecture import Architecture
from quickvit.model.kernels import fused_attention, plain_attention_is_faster


class PatchEmbed(nn.Module):
    """Cut the image into squares, and turn each square into one token."""

    def __init__(self, patch_size: int, dim: int) -> None:
        super().__init__()
        # With its stride equal to its size, the kernel sees each patch exactly once.
        self.proj = nn.Conv2d(3, dim, kernel_size=patch_size, stride=patch_size)

    def forward(self, images: Tensor) -> Tensor:
        grid = self.proj(images)  # [B, 3, 224, 224] -> [B, D, 14, 14]
        return grid.flatten(2).transpose(1, 2)  # [B, 196, D]


class Attention(nn.Module):
    """Let each token collect information from the tokens whose keys match its query."""

    def __init__(self, dim: int, num_heads: int, dropout: float) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.dropout = dropout
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)

    def split(self, tokens: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, each [B, H, N, D / H]."""
        qkv = self.qkv(tokens).unflatten(-1, (3, self.num_heads, -1))  # [B, N, 3, H, D / H]
        return tuple(part.transpose(1, 2) for part in qkv.unbind(2))

    @staticmethod
    def weights(queries: Tensor, keys: Tensor, mask: Tensor | None = None) -> Tensor:
        """How much each query attends to each key: [B, H, N, N], with rows that sum to 1."""
        scores = (queries / keys.shape[-1] ** 0.5) @ keys.mT
        return (scores if mask is None else scores + mask).softmax(dim=-1)

    def forward(self, tokens: Tensor, cls_only: bool = False, mask: Tensor | None = None) -> tuple[Tensor, ...]:
        """Returns what each token collected, and the queries and keys, from which attention maps are drawn."""
        queries, keys, values = self.split(tokens)
        asking = queries[:, :, :1] if cls_only else queries
        dropout = self.dropout * self.training
        if plain_attention_is_faster(keys):
            mixed = F.dropout(self.weights(asking, keys, mask), dropout) @ values  # [B, H, N, D / H]
        else:  # the same sum in one kernel, which never stores the N x N table
            mixed = fused_attention(asking, keys, values, mask, dropout)
        return self.proj(mixed.transpose(1, 2).flatten(2)), queries, keys  # the heads side by side: [B, N, D]


class Mlp(nn.Module):
    """Work on each token alone: widen it, bend it, narrow it again."""

    def __init__(self, dim: int, hidden_dim: int, dropout: float) -> None:
        super().__init__()
        self.fc1 = nn.Linear(dim, hidden_dim)
        self.fc2 = nn.Linear(hidden_dim, dim)
        self.drop = nn.Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.drop(F.gelu(self.fc1(tokens)))  # [B, N, 4D]
        return self.drop(self.fc2(hidden))  # [B, N, D]


class BranchScale(nn.Module):
    """Two optional ways to weaken a branch: a learned factor a channel (LayerScale), and drop path."""

    def __init__(self, dim: int, layer_scale: bool, drop_path: float) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(dim)) if layer_scale else None
        # A tensor, so that blocks which differ only in this chance can share their compiled code.
        self.keep_chance = nn.Buffer(torch.tensor(1 - drop_path), persistent=False) if drop_path else None

    def forward(self, branch: Tensor) -> Tensor:
        if self.gamma is not None:
            branch = branch * self.gamma
        if self.training and self.keep_chance is not None:
            is_kept = torch.rand(len(branch), 1, 1, device=branch.device) < self.keep_chance  # one choice a photo
            branch = branch * (is_kept / self.keep_chance)
        return branch


class EncoderBlock(nn.Module):
    """Attention, then an MLP. Each reads a normalised copy of the tokens, and adds its result to them."""

    def __init__(self, architecture: Architecture, dropout: float, drop_path: float) -> None:
        super().__init__()
        dim = architecture.embed_dim
        self.norm1 = nn.LayerNorm(dim, eps=architecture.norm_eps)
        self.attn = Attention(dim, architecture.num_heads, dropout)
        self.ls1 = BranchScale(dim, architecture.layer_scale, drop_path)  # "layer scale"; by default it does nothing
        self.norm2 = nn.LayerNorm(dim, eps=architecture.norm_eps)
        self.mlp = Mlp(dim, round(dim * architecture.mlp_ratio), dropout)
        self.ls2 = BranchScale(dim, architecture.layer_scale, drop_path)

    def attend(self, tokens: Tensor, cls_only: bool = False, mask: Tensor | None = None) -> tuple[Tensor, ...]:
        """The first half: tokens read from each other. A `mask` is added to the attention scores."""
        collected, queries, keys = self.attn(self.norm1(tokens), cls_only, mask)
        return (tokens[:, :1] if cls_only else tokens) + self.ls1(collected), queries, keys

    def feed_forward(self, tokens: Tensor) -> Tensor:
        """The second half: each token is worked on alone."""
        return tokens + self.ls2(self.mlp(self.norm2(tokens)))

    def forward(self, tokens: Tensor, cls_only: bool = False) -> Tensor:
        """[B, N, D] -> [B, N, D]. With `cls_only`, work out just the first token: [B, 1, D]."""
        tokens, _, _ = self.attend(tokens, cls_only)
        return self.feed_forward(tokens)
