import pytest
import timm
import torch
from timm.layers import resample_abs_pos_embed

from quickvit.analysis.attention import attention_maps
from quickvit.messages import UserError
from quickvit.model.architecture import SIZES, Architecture
from quickvit.model.factory import create_model
from quickvit.model.layers import Attention, BranchScale
from quickvit.model.position import resample_positions
from quickvit.model.vit import VisionTransformer


def twins(layer_scale=False):
    torch.manual_seed(0)
    shape = {"patch_size": 8, "embed_dim": 48, "depth": 3, "num_heads": 3}
    theirs = timm.models.VisionTransformer(32, num_classes=5, init_values=0.5 if layer_scale else None, **shape)
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    ours = VisionTransformer(Architecture(32, layer_scale=layer_scale, **shape), 5)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize("layer_scale", [False, True])
def test_logits_and_gradients_equal_timms(layer_scale):
    ours, theirs = twins(layer_scale)
    images, labels = torch.randn(4, 3, 32, 32), torch.tensor([0, 1, 4, 2])
    torch.testing.assert_close(ours(images), theirs(images))
    for model in (ours, theirs):
        torch.nn.functional.cross_entropy(model(images), labels).backward()
    torch.testing.assert_close(*({name: p.grad for name, p in model.named_parameters()} for model in (ours, theirs)))


@pytest.mark.parametrize(("size", "count"), [("tiny", 5_524_802), ("small", 21_666_434), ("base", 85_800_194)])
def test_parameter_counts(size, count):
    with torch.device("meta"):
        model = VisionTransformer(Architecture(224, **SIZES[size]), 2)
    assert sum(parameter.numel() for parameter in model.parameters()) == count


def test_sizes_must_divide():
    with pytest.raises(UserError, match=r"168 is not a multiple of patch_size 16\. Use 160 or 176"):
        Architecture(168, 16, 192, 12, 3)
    with pytest.raises(UserError, match="embed_dim 100 is not a multiple of num_heads 3"):
        Architecture(224, 16, 100, 12, 3)


def test_attention_weights_reproduce_the_fused_output():
    attention, tokens = Attention(48, 3, dropout=0.0), 3 * torch.randn(2, 17, 48)
    queries, keys, values = attention.split(tokens)
    mixed = Attention.weights(queries, keys) @ values
    torch.testing.assert_close(attention.proj(mixed.transpose(1, 2).flatten(2)), attention(tokens)[0])


def test_attention_maps_equal_the_weights_inside_timm():
    ours, theirs = twins()
    seen = []
    for block in theirs.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(lambda _, __, weights: seen.append(weights.mean(dim=1)))
    images = torch.randn(2, 3, 32, 32)
    theirs(images)
    torch.testing.assert_close(attention_maps(ours, images).flatten(1), seen[-1][:, 0, 1:])
    first, second, third = ((weights + torch.eye(17)) / 2 for weights in seen)
    torch.testing.assert_close(attention_maps(ours, images, True).flatten(1), (third @ second @ first)[:, 0, 1:])


@pytest.mark.parametrize("grid", [3, 6, 9])
def test_resampled_positions_equal_timms(grid):
    positions = torch.randn(1, 37, 8)
    torch.testing.assert_close(resample_positions(positions, grid), resample_abs_pos_embed(positions, [grid, grid]))


@pytest.mark.parametrize("regulariser", ["dropout", "drop_path", "patch_dropout"])
def test_regularisers_act_only_in_training(regulariser):
    torch.manual_seed(0)
    model, images = create_model(Architecture(16, 4, 16, 2, 2), 2, **{regulariser: 0.5}), torch.randn(8, 3, 16, 16)
    assert not torch.equal(model(images), model(images))
    assert torch.equal(model.eval()(images), model(images))


def test_patch_dropout_spares_the_frozen_blocks():
    model, seen = create_model(Architecture(16, 4, 16, 3, 2), 2, patch_dropout=0.5, frozen_blocks=1), []
    for block in model.blocks:
        block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    model(torch.randn(4, 3, 16, 16))
    assert seen == [17, 9, 9]


def test_a_constructed_model_is_ready_to_train():
    torch.manual_seed(0)
    model = create_model(Architecture(32, 4, 64, 1, 2, router="ste"), 2)
    for weight in (model.pos_embed, model.blocks[0].mlp.fc1.weight, model.router.scorer[0].weight):
        assert weight.std().item() == pytest.approx(0.02, rel=0.1)


def test_drop_path_drops_whole_photos():
    torch.manual_seed(0)
    scaled = BranchScale(4, layer_scale=False, drop_path=0.5)(torch.ones(40, 3, 4))
    assert {tuple(photo.unique().tolist()) for photo in scaled} == {(0.0,), (2.0,)}
