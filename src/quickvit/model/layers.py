"""The parts of a Vision Transformer.

Shapes: B photos, N tokens each, D numbers a token, H attention heads. The parameters have timm's names.
A `thinner` merges or prunes tokens to save time. It is None by default, so read past it at first.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quickvit.model.architecture import Architecture
from quickvit.model.kernels import fused_attention, plain_attention_is_faster
from quickvit.tokens.thinner import Thinner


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
    def weights(queries: Tensor, keys: Tensor, bias: Tensor | None = None) -> Tensor:
        """How much each query looks at each key: [B, H, N, N], with rows that sum to 1."""
        scores = (queries / keys.shape[-1] ** 0.5) @ keys.mT
        return (scores if bias is None else scores + bias).softmax(dim=-1)

    def forward(self, tokens: Tensor, cls_only: bool = False, thinner: Thinner | None = None) -> Tensor:
        queries, keys, values = self.split(tokens)
        bias = thinner.watch(queries, keys) if thinner else None
        if cls_only:
            queries = queries[:, :, :1]
        dropout = self.dropout * self.training
        if plain_attention_is_faster(keys):
            mixed = F.dropout(self.weights(queries, keys, bias), dropout) @ values  # [B, H, N, D / H]
        else:  # the same sum in one kernel, which never stores the N x N table
            mixed = fused_attention(queries, keys, values, bias, dropout)
        return self.proj(mixed.transpose(1, 2).flatten(2))  # the heads side by side: [B, N, D]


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
        self.drop_path = drop_path

    def forward(self, branch: Tensor) -> Tensor:
        if self.gamma is not None:
            branch = branch * self.gamma
        if self.training and self.drop_path:
            branch = branch * F.dropout(torch.ones_like(branch[:, :1, :1]), self.drop_path)  # one draw a photo
        return branch


class EncoderBlock(nn.Module):
    """Attention, then an MLP. Each reads a normalised copy of the tokens, and adds its result to them."""

    def __init__(self, shape: Architecture, dropout: float, drop_path: float) -> None:
        super().__init__()
        dim = shape.embed_dim
        self.norm1 = nn.LayerNorm(dim, eps=shape.norm_eps)
        self.attn = Attention(dim, shape.num_heads, dropout)
        self.ls1 = BranchScale(dim, shape.layer_scale, drop_path)
        self.norm2 = nn.LayerNorm(dim, eps=shape.norm_eps)
        self.mlp = Mlp(dim, round(dim * shape.mlp_ratio), dropout)
        self.ls2 = BranchScale(dim, shape.layer_scale, drop_path)

    def forward(self, tokens: Tensor, cls_only: bool = False, thinner: Thinner | None = None) -> Tensor:
        """[B, N, D] -> [B, N, D]. With `cls_only`, work out just the first token: [B, 1, D]."""
        attended = self.attn(self.norm1(tokens), cls_only, thinner)
        tokens = (tokens[:, :1] if cls_only else tokens) + self.ls1(attended)
        if thinner:
            tokens = thinner.thin(tokens)
        return tokens + self.ls2(self.mlp(self.norm2(tokens)))
