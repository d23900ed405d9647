"""PyTorch's operations, steered round their slow cases. They compute nothing new."""

from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

PLAIN_ATTENTION_TOKENS = range(32, 800)  # fewer gain nothing, and for more the N x N table takes too much memory


def plain_attention_is_faster(keys: Tensor) -> bool:
    """On a CPU, the fused kernel makes poor use of bf16, and costs a pass a fifth of its speed."""
    is_cpu_bf16 = keys.device.type == "cpu" and keys.dtype == torch.bfloat16
    return is_cpu_bf16 and keys.shape[2] in PLAIN_ATTENTION_TOKENS


def fused_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    if queries.device.type == "cpu" and queries.requires_grad and torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):  # in bf16, the backward pass is up to ten times slower
            mask = None if mask is None else mask.float()
            return fused_attention(queries.float(), keys.float(), values.float(), mask, dropout)
    return F.scaled_dot_product_attention(queries, keys, values, mask, dropout_p=dropout)


def any_shape_attention() -> AbstractContextManager[object]:
    """Leaves out cuDNN's attention, which takes a good part of a second to plan for each new shape."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


class OneDnnLinear(nn.Module):
    """For inference only: it has no gradient."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(tokens, self.weight, self.bias, "none", [], "")


def use_fastest_linear(model: nn.Module) -> None:
    """PyTorch's fp32 products come from Intel's MKL. On an AMD with AVX-512, oneDNN's are twice as fast."""
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    if is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available():
        for name, module in list(model.named_modules()):
            if type(module) is nn.Linear:
                model.set_submodule(name, OneDnnLinear(module))
