"""The ways of dropping patches, against slow and literal versions of their papers."""

import math
from dataclasses import replace
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from quickvit.analysis.attention import DROPPED, attention_maps, patch_owners
from quickvit.model.architecture import SIZES, Architecture
from quickvit.model.cost import multiply_adds
from quickvit.model.factory import create_model
from quickvit.routing.reconstruction import Decoder, as_patches

SHAPE = Architecture(24, 4, 32, 4, 2)
LEARNED = ["saliency", "gumbel", "ste"]
ROUTERS = [*LEARNED, "random", "centre"]
METHODS = [{"router": name, "keep_ratio": 0.5} for name in ROUTERS] + [{"merge_tokens": 7}, {"prune_keep": 0.6}]
OTHER_READINGS = [
    {"prefix_tokens": 4},
    {"prefix_tokens": 0, "pooling": "norm_then_average"},
    {"prefix_tokens": 2, "pooling": "average_then_norm"},
]


def build(**changes):
    torch.manual_seed(0)
    model = create_model(replace(SHAPE, **changes), 3)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def images(count=3):
    return torch.randn(count, 3, 24, 24, generator=torch.Generator().manual_seed(1))


def literal_pass(model, image, thin):
    """One photo. `thin` gets lists of tokens, of their sizes and of their patches."""
    tokens = model.embed(image[None])[0]
    groups = [[index] for index in range(len(tokens))]
    for index, block in enumerate(model.blocks):
        queries, keys, values = block.attn.qkv(block.norm1(tokens)).view(-1, 3, 2, 16).permute(1, 2, 0, 3)
        weights = (queries @ keys.mT / 4).exp() * torch.tensor([max(1, len(group)) for group in groups])
        weights = weights / weights.sum(dim=2, keepdim=True)
        tokens = tokens + block.attn.proj((weights @ values).transpose(0, 1).flatten(1))
        if block is not model.blocks[-1]:
            tokens, groups = thin(index, tokens, groups, keys.mean(dim=0), weights.mean(dim=0)[0])
        tokens = tokens + block.mlp(block.norm2(tokens))
    return model.head(model.norm(tokens[0])), groups, weights.mean(dim=0)[0]


def literal_merge(index, tokens, groups, keys, attention):
    evens, odds = range(2, len(tokens), 2), range(1, len(tokens), 2)
    edges = [max((F.cosine_similarity(keys[a], keys[b], 0).item(), a, b) for b in odds) for a in evens]
    totals = {place: token * len(groups[place]) for place, token in enumerate(tokens)}
    for _, a, b in sorted(edges, reverse=True)[:7]:
        totals[b], groups[b] = totals[b] + totals.pop(a), groups[b] + groups[a]
    order = [place for place in (0, *evens, *odds) if place in totals]
    return torch.stack([totals[place] / len(groups[place]) for place in order]), [groups[place] for place in order]


def literal_prune(index, tokens, groups, keys, attention):
    if index == 0:
        return tokens, groups
    ranked = sorted(range(1, len(tokens)), key=lambda place: -attention[place])
    count = math.ceil(0.6 * len(ranked))
    kept, rest = [0, *ranked[:count]], ranked[count:]
    fused = sum(attention[place] * tokens[place] for place in rest) / attention[rest].sum()
    return torch.cat([tokens[kept], fused[None]]), [groups[place] for place in kept] + [[]]


@pytest.mark.parametrize(
    ("changes", "thin"), [({"merge_tokens": 7}, literal_merge), ({"prune_keep": 0.6}, literal_prune)]
)
@torch.no_grad()
def test_thinning_and_its_pictures_follow_the_paper(changes, thin):
    model, batch = build(**changes), images()
    results = zip(batch, model(batch), patch_owners(model, batch), attention_maps(model, batch), strict=True)
    for image, logits, owners, attention in results:
        expected, groups, weights = literal_pass(model, image, thin)
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
        owner_of = {patch: token for token, group in enumerate(groups) for patch in group}
        assert owners.flatten().tolist() == [owner_of.get(patch, DROPPED) for patch in range(1, 37)]
        for patch, token in owner_of.items():
            if patch:
                torch.testing.assert_close(attention.flatten()[patch - 1], weights[token] / len(groups[token]))


@pytest.mark.parametrize("reading", [{}, *OTHER_READINGS], ids=str)
def test_merging_copies_of_a_token_loses_nothing(reading):
    plain, merging = build(**reading), build(merge_tokens=3, **reading)
    for model in (plain, merging):
        model.pos_embed.data.zero_()
    two_tones = torch.ones(1, 3, 24, 24)
    two_tones[:, :, :8] = -1
    torch.testing.assert_close(merging(two_tones), plain(two_tones))


@pytest.mark.parametrize("reading", OTHER_READINGS, ids=str)
@pytest.mark.parametrize("changes", METHODS, ids=str)
def test_registers_are_never_dropped_and_never_drawn(reading, changes):
    model, prefix = build(**reading, **changes), reading["prefix_tokens"]
    for parameter in (p for name, p in model.blocks.named_parameters() if ".proj." in name or ".fc2." in name):
        parameter.data.zero_()  # the blocks now pass their tokens on unchanged
    entering = []
    model.blocks[-1].norm1.register_forward_pre_hook(lambda _, inputs: entering.append(inputs[0]))
    model(images())
    torch.testing.assert_close(entering[0][:, :prefix], model.embed(images())[:, :prefix])
    assert attention_maps(model, images()).shape == patch_owners(model, images()).shape == (3, 6, 6)


@pytest.mark.parametrize("changes", METHODS, ids=str)
def test_inference_is_deterministic_and_ignores_the_rest_of_the_batch(changes):
    model, batch = build(**changes), images()
    assert torch.equal(model(batch), model(batch))
    torch.testing.assert_close(model(batch), torch.cat([model(image[None]) for image in batch]))
    torch.testing.assert_close(build(**changes)(batch), model(batch))


@given(
    grid=st.integers(1, 6),
    depth=st.integers(1, 6),
    router=st.sampled_from([None, *ROUTERS]),
    keep_ratio=st.floats(0.01, 1),
    stem=st.sampled_from(["patch", "conv"]),
    reading=st.sampled_from([{}, *OTHER_READINGS]),
    thinning=st.one_of(
        st.fixed_dictionaries({"merge_tokens": st.integers(0, 40)}),
        st.fixed_dictionaries({"prune_keep": st.floats(0.01, 1)}),
    ),
)
def test_token_counts_and_multiply_adds_are_what_really_runs(grid, depth, router, keep_ratio, stem, reading, thinning):
    kinds = reading | thinning
    model = build(image_size=4 * grid, depth=depth, router=router, keep_ratio=keep_ratio, stem=stem, **kinds)
    seen = []
    for block in model.blocks:
        block.norm1.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        assert model(torch.randn(2, 3, 4 * grid, 4 * grid)).isfinite().all()
    assert seen == model.architecture.token_counts
    assert counter.get_total_flops() == 2 * 2 * multiply_adds(model.architecture, 3)


def test_published_sizes():
    shape = Architecture(224, **SIZES["base"], router="ste", keep_ratio=0.5)
    with torch.device("meta"):
        router, decoder = create_model(shape, 2).router, Decoder(shape).architecture
    assert sum(parameter.numel() for parameter in router.parameters()) == 296_449
    assert (decoder.depth, decoder.embed_dim, decoder.num_heads) == (4, 512, 8)
    assert replace(shape, router=None, prune_keep=0.7).token_counts == [197] * 4 + [140] * 3 + [100] * 3 + [72] * 2


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("training", [False, True])
def test_exactly_k_patches_survive_ties_and_cls_keeps_its_position(router, training):
    model = build(router=router, keep_ratio=0.25).train(training)
    for parameter in model.router.parameters():
        parameter.data.zero_()
    tokens = model.embed(images())
    survivors, kept, _ = model.router(tokens)
    assert [len(set(row)) for row in kept.tolist()] == [1 + 9] * 3
    assert torch.equal(survivors, tokens.take_along_dim(kept[..., None], dim=1))
    assert torch.equal(survivors[0, 0], model.cls_token[0, 0] + model.pos_embed[0, 0])


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("training", [False, True])
def test_keeping_every_patch_is_the_plain_model(router, training):
    plain, routed = build(), build(router=router, keep_ratio=1.0).train(training)
    routed.load_state_dict(plain.state_dict(), strict=False)
    torch.testing.assert_close(routed(images()), plain(images()))
    torch.testing.assert_close(attention_maps(routed.eval(), images()), attention_maps(plain, images()))


@pytest.mark.parametrize("router", ROUTERS)
def test_a_dropped_patch_has_no_say(router):
    model, image = build(router=router, keep_ratio=0.5), images(1)
    dropped = patch_owners(model, image)[0] == DROPPED
    assert dropped.sum() == 18
    assert torch.equal(attention_maps(model, image, rollout=True)[0] == 0, dropped)
    model(image.requires_grad_()).sum().backward()
    assert torch.equal(as_patches(image.grad, 4)[0].abs().sum(dim=1) == 0, dropped.flatten())


@pytest.mark.parametrize("router", LEARNED)
def test_a_router_learns_to_find_the_one_patch_that_tells_the_class(router):
    def planted(count):
        labels, places = torch.randint(2, (count,)), torch.randint(16, (count,))
        cells = 0.3 * torch.randn(count, 3, 16)
        cells[torch.arange(count), 2, places] += 3  # it is blue, and a little red or green tells the class
        cells[torch.arange(count), labels, places] += 1
        return F.interpolate(cells.view(count, 3, 4, 4), scale_factor=2), labels, places

    def found(model):
        batch, _, places = planted(300)
        return (model.eval().router(model.embed(batch))[1] == places[:, None] + 1).any(dim=1).float().mean()

    def start(seed):
        torch.manual_seed(seed)
        return create_model(Architecture(8, 2, 16, 2, 2, router=router, keep_ratio=0.25), 2, position_std=0.5)

    def train(model):
        backbone = [parameter for name, parameter in model.named_parameters() if "router" not in name]
        groups = [{"params": backbone, "lr": 5e-3}, {"params": model.router.parameters(), "lr": 5e-4}]
        optimizer = torch.optim.AdamW(groups, fused=True)
        for _ in range(180):
            batch, labels, _ = planted(32)
            F.cross_entropy(model.train()(batch), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        return found(model)

    if router == "saliency":  # even from a start that keeps the patch out
        assert min(found(start(seed)) for seed in range(6)) < 0.1
        assert all(train(start(seed)) > 0.9 for seed in range(6))
        return
    near_chance = (model for model in map(start, range(99)) if 0.1 < found(model) < 0.4)
    # With no noise, a router that turns from the patch early never sees it again. So ste need not always succeed.
    assert sum(train(model) > 0.9 for model in islice(near_chance, 3)) >= {"gumbel": 3, "ste": 2}[router]


def test_the_saliency_router_learns_the_size_of_the_gradient_on_the_attention_that_each_patch_gets():
    model, batch = build(router="saliency", keep_ratio=0.5).train(), images(2)
    scores = torch.randn(2, 36, requires_grad=True)
    model.router.scores = lambda _: scores
    tokens, kept, gates = model.router(model.embed(batch))
    model.features_of(tokens, gates, lambda *_: None)[:, 0].sum().backward(retain_graph=True)

    bias = torch.zeros(2, 1, 1, 19, requires_grad=True)
    for block in model.blocks:
        tokens = block.feed_forward(block.attend(tokens, mask=bias)[0])
    saliency = torch.autograd.grad(model.pool(tokens)[:, 0].sum(), bias)[0][:, 0, 0, 1:].abs()
    loss = F.cross_entropy(scores.gather(1, kept[:, 1:] - 1), saliency, reduction="sum")
    torch.testing.assert_close(scores.grad, torch.autograd.grad(loss, scores)[0])


@pytest.mark.parametrize("training", [False, True])
def test_the_centre_router_keeps_a_centre_crop(training):
    model = build(router="centre", keep_ratio=16 / 36).train(training)
    kept = model.router(model.embed(images(1))).kept[0, 1:] - 1
    assert sorted(kept.tolist()) == torch.arange(36).view(6, 6)[1:5, 1:5].flatten().tolist()


def test_the_decoder_is_scored_on_the_dropped_patches_alone():
    decoder, batch = Decoder(SHAPE), images(2)
    decoder.draw.apply(lambda layer: [parameter.data.zero_() for parameter in layer.parameters()])
    kept = torch.tensor([[0, 1, 2, 9], [0, 36, 5, 7]])
    squares = F.avg_pool2d(batch.square().mean(dim=1), 4).flatten(1)
    expected = [squares[row, [p for p in range(36) if p + 1 not in kept[row]]].mean() for row in range(2)]
    torch.testing.assert_close(decoder(torch.randn(2, 4, 32), kept, batch), torch.stack(expected))
    assert torch.equal(as_patches(batch, 4), F.unfold(batch, 4, stride=4).mT)
