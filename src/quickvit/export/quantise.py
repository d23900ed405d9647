"""Turns the blocks' linear layers into int8 ones for ONNX Runtime on a CPU.

Every scale is fixed here, from real photos, so an image's answer never depends on the others in its batch.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from quickvit.inference.pytorch import Scorer
from quickvit.model.layers import Attention, EncoderBlock

# Without VNNI, a CPU adds each pair of products in 16 bits. 2 * 255 * 64 is the most that cannot overflow there.
MAX_WEIGHT = 64
MAX_INPUT = 255
MAX_NOISE = 0.005  # a layer stays in float if rounding its input adds more than this share to a typical token's output


@dataclass
class InputStatistics:
    """What a layer's inputs look like, channel by channel, and how strong its output is."""

    low: Tensor
    high: Tensor
    total: Tensor
    products: Tensor  # [in, in]
    signal: float = 0.0  # summed over the tokens
    count: int = 0

    @classmethod
    def watch(cls, layer: nn.Linear) -> "InputStatistics":
        size = layer.in_features
        statistics = cls(torch.zeros(size), torch.zeros(size), torch.zeros(size), torch.zeros(size, size))
        layer.register_forward_hook(lambda _, inputs, out: statistics.add(inputs[0].flatten(0, -2), out.flatten(0, -2)))
        return statistics

    def add(self, rows: Tensor, outputs: Tensor) -> None:
        self.low, self.high = self.low.minimum(rows.amin(dim=0)), self.high.maximum(rows.amax(dim=0))
        self.total += rows.sum(dim=0)
        self.products.addmm_(rows.T, rows)
        # Medians, since some ViTs give a few tokens values so large that they would hide the harm to all the others.
        self.signal += len(rows) * float((outputs - outputs[::16].median(dim=0).values).square().sum(dim=1).median())
        self.count += len(rows)


class Int8Linear(nn.Module):
    """Exists only to be exported: its forward names ONNX Runtime's operators, and computes nothing in PyTorch."""

    input_scale: Tensor | None  # None once the layer before has taken it over
    zero_point: Tensor
    weight: Tensor
    weight_scale: Tensor
    bias: Tensor
    one: Tensor

    def __init__(self, layer: nn.Linear, seen: InputStatistics) -> None:
        super().__init__()
        mean = seen.total / seen.count
        covariance = seen.products / seen.count - mean.outer(mean)
        # A few channels are far larger than the rest. Move half of that unevenness into the weights (SmoothQuant).
        reach = seen.high.maximum(-seen.low).clamp(min=1e-4)
        step = (reach / layer.weight.abs().amax(dim=0).clamp(min=1e-4)).sqrt()
        low, high = (seen.low / step).min(), (seen.high / step).max()
        width = (high - low).clamp(min=1e-6) / MAX_INPUT
        step = step * width  # what one input level is worth, in each channel
        weight = layer.weight * step
        weight_scale = weight.abs().amax(dim=1).clamp(min=1e-12) / MAX_WEIGHT
        rounded = round_weights(weight / weight_scale[:, None], covariance / step.outer(step))
        lost = layer.weight - rounded * weight_scale[:, None] / step

        self.noise = float(weight.square().sum() / 12) / max(seen.signal / seen.count, 1e-12)
        self.register_buffer("input_scale", 1 / step)
        self.register_buffer("zero_point", (-low / width).round().to(torch.uint8))
        self.register_buffer("weight", rounded.T.contiguous().to(torch.int8))
        self.register_buffer("weight_scale", weight_scale)
        self.register_buffer("bias", lost @ mean + (0 if layer.bias is None else layer.bias))
        self.register_buffer("one", torch.ones(()))

    def forward(self, tokens: Tensor) -> Tensor:
        inputs = (tokens if self.input_scale is None else tokens * self.input_scale, self.one, self.zero_point)
        levels = torch.onnx.ops.symbolic("QuantizeLinear", inputs, dtype=torch.uint8, shape=tokens.shape)
        return torch.onnx.ops.symbolic(
            "com.microsoft::MatMulIntegerToFloat",
            (levels, self.weight, self.one, self.weight_scale, self.zero_point, None, self.bias),
            dtype=tokens.dtype,
            shape=(*tokens.shape[:-1], len(self.bias)),
            version=1,
        )


class FusedAttention(nn.Module):
    """Attention as ONNX Runtime's own single operator, for export only."""

    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.qkv, self.proj, self.num_heads = attention.qkv, attention.proj, attention.num_heads

    def forward(self, tokens: Tensor, cls_only: bool, mask: Tensor | None) -> tuple[Tensor, ...]:
        queries, keys, values = self.qkv(tokens).chunk(3, dim=-1)
        by_head = [part.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for part in (queries, keys)]
        queries = queries[:, :1] if cls_only else queries
        extras = () if mask is None else (None, None, mask.expand(-1, -1, queries.shape[1], -1))
        mixed = torch.onnx.ops.symbolic(
            "com.microsoft::MultiHeadAttention",
            (queries, keys, values, *extras),
            {"num_heads": self.num_heads},
            dtype=tokens.dtype,
            shape=queries.shape,
            version=1,
        )
        return self.proj(mixed), *by_head


def _fold_scales(block: EncoderBlock) -> None:
    """Move the multiplications around the int8 layers into their neighbours' weights."""
    for norm, first, last, branch in (
        (block.norm1, block.attn.qkv, block.attn.proj, block.ls1),
        (block.norm2, block.mlp.fc1, block.mlp.fc2, block.ls2),
    ):
        if isinstance(first, Int8Linear) and first.input_scale is not None:
            for parameter in norm.parameters():
                parameter.mul_(first.input_scale)
            first.input_scale = None
        if isinstance(last, Int8Linear) and branch.gamma is not None:
            last.weight_scale.mul_(branch.gamma)
            last.bias.mul_(branch.gamma)
            branch.gamma = None


def round_weights(weight: Tensor, covariance: Tensor) -> Tensor:
    """Round one input's weights at a time, and let the inputs that vary with it make up for the error (GPTQ)."""
    damping = 0.01 * covariance.diagonal().mean() + 1e-6
    inverse = torch.linalg.inv(covariance.double() + damping * torch.eye(len(covariance)))
    spread = torch.linalg.cholesky(inverse, upper=True).float()
    rows = weight.T.clone(memory_format=torch.contiguous_format)  # [in, out]
    errors = torch.zeros_like(rows)
    for index in range(len(rows)):
        exact = rows[index] - spread[:index, index] @ errors[:index]
        rows[index] = exact.round().clamp(-MAX_WEIGHT, MAX_WEIGHT)
        errors[index] = (exact - rows[index]) / spread[index, index]
    return rows.T


@torch.no_grad()
def quantise(scorer: Scorer, pixels: Tensor) -> None:
    """In place. A last block that works on the CLS token alone keeps float layers, which cost next to nothing."""
    blocks = scorer.model.blocks
    whole_blocks = blocks[:-1] if scorer.model.architecture.reads_cls else blocks
    layers = {name: layer for name, layer in whole_blocks.named_modules() if isinstance(layer, nn.Linear)}
    layers[f"{len(blocks) - 1}.attn.qkv"] = blocks[-1].attn.qkv  # type: ignore[union-attr, assignment]
    statistics = {name: InputStatistics.watch(layer) for name, layer in layers.items()}
    for batch in pixels.split(8):
        scorer(batch)
    for name, layer in layers.items():
        layer._forward_hooks.clear()
        if (quantised := Int8Linear(layer, statistics[name])).noise <= MAX_NOISE:
            blocks.set_submodule(name, quantised)
    for block in blocks:
        assert isinstance(block, EncoderBlock)
        _fold_scales(block)
        block.set_submodule("attn", FusedAttention(block.attn))
