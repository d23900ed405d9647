import pytest
import torch
import torch.nn.functional as F
from support import SPEEDRUN, history_in

from quickvit.model.architecture import Architecture
from quickvit.model.kernels import OneDnnLinear, fused_attention, use_fastest_linear
from quickvit.model.layers import Attention
from quickvit.model.vit import VisionTransformer
from quickvit.runtime import choose_precision


def test_attention_trains_in_fp32_under_bf16_on_a_cpu():
    parts = torch.randn(3, 2, 2, 5, 8).bfloat16().requires_grad_()
    bias = torch.randn(2, 1, 1, 5).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        mixed = fused_attention(*parts, bias, 0.0)
    torch.testing.assert_close(mixed, F.scaled_dot_product_attention(*parts.float(), bias.float()))


@pytest.mark.parametrize(("tokens", "is_plain"), [(17, False), (65, True), (800, False)])
def test_attention_in_bf16_gives_fp32s_gradients_by_either_route(monkeypatch, tokens, is_plain):
    torch.manual_seed(0)
    attention, given = Attention(16, 2, 0.0), (3 * torch.randn(2, tokens, 16)).requires_grad_()
    (expected,) = torch.autograd.grad(attention(given)[0].square().sum(), given)
    tables, weights = [], attention.weights
    monkeypatch.setattr(attention, "weights", lambda *parts: tables.append(1) or weights(*parts))
    with torch.autocast("cpu", torch.bfloat16):
        mixed, _, _ = attention(given)
    (gradient,) = torch.autograd.grad(mixed.float().square().sum(), given)
    assert (gradient - expected).norm() < 0.03 * expected.norm() and bool(tables) == is_plain


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
@pytest.mark.parametrize(("name", "is_swapped"), [("AMD EPYC", True), ("Intel Xeon", False)])
def test_onednn_takes_over_on_amd_and_gives_the_same_answers(monkeypatch, name, is_swapped):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    model, images = VisionTransformer(Architecture(16, 4, 16, 2, 2), 3).eval(), torch.randn(3, 3, 16, 16)
    with torch.inference_mode():
        expected = model(images)
        use_fastest_linear(model)
        assert isinstance(model.blocks[0].mlp.fc1, OneDnnLinear) == is_swapped
        torch.testing.assert_close(model(images), expected)


@pytest.mark.parametrize(("abilities", "precision"), [({"avx512_bf16": True}, "bf16"), ({"avx2": True}, "fp32")])
def test_a_cpu_gets_bf16_only_where_it_is_native(monkeypatch, abilities, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: abilities)
    assert choose_precision("auto", torch.device("cpu")) == precision


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_muon_learns_in_half_precision(clone, data, precision):
    clone.train(**SPEEDRUN, precision=precision, epochs=6)
    assert history_in("weights")[-1]["val_accuracy"] == 1
