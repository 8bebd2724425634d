from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from transformers import GptOssConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from benchmarks.hlo.counting import Counter
from benchmarks.hlo.parsing import parse
from tests.support.tiers import repeat
from trainer_jax.kernels.experts import mlps as experts
from trainer_jax.kernels.experts.grouped import plain_kernel
from trainer_jax.kernels.experts.mixing import run_experts
from trainer_jax.kernels.experts.tiles import Load, across_experts, by_expert
from trainer_jax.parallel.mesh import MeshShape
from trainer_jax.parallel.sharding import arrange, sharding


def mixing(platform, count, tokens=96, embed=16, size=24, kind=experts.GatedExperts, mesh=(1, 1, 1, 1), frozen=False):
    random = np.random.default_rng(0)
    rows = MeshShape(*mesh).parts("batch")
    x, gates = random.normal(size=(rows, tokens // rows, embed)), random.random((rows, tokens // rows, 2))
    if kind is experts.GatedExperts:
        weights = kind._make(random.normal(size=(count, *shape)) / 4 for shape in [(size, embed)] * 2 + [(embed, size)])
    else:  # About one product in six lies beyond the limit.
        scales = {(embed, 2 * size): 1.2, (2 * size,): 1, (size, embed): 0.004, (embed,): 0.2}
        weights = kind._make(random.normal(size=(count, *shape)) * scale for shape, scale in scales.items())
    mix = partial(run_experts, mesh=arrange(MeshShape(*mesh), jax.devices()), kernel=plain_kernel(platform))

    def total(x, gates, weights, chosen):
        return (mix(x, chosen, gates, weights, frozen=frozen) ** 2).sum()

    return jax.jit(jax.value_and_grad(total, (0, 1, 2))), (x, gates, weights)


@pytest.mark.parametrize(
    ("platform", "mesh"),
    [
        ("cpu", (1, 1, 1, 1)),
        pytest.param("gpu", (1, 2, 1, 2, 2), marks=pytest.mark.slow),
        ("tpu", (1, 2, 1, 2, 2)),
        repeat("gpu", (1, 1, 1, 1)),
        ("tpu", (1, 1, 1, 1, 6)),  # From here on, the tokens go through an all-to-all.
        repeat("cpu", (1, 1, 1, 1, 6)),
    ],
)
def test_the_tiles_give_the_plain_sum_over_experts_under_any_load(platform, mesh):
    (ours, inputs), random = mixing(platform, 6, 576, mesh=mesh), np.random.default_rng(1)
    for odds in ([1] * 7, [0, 0, 0, 0, 0, 0, 1], [9, 30, 0, 1, 0, 5, 12], [0, 1, 2, 3, 4, 5, 6], [1, 0, 0, 0, 0, 0, 0]):
        chosen = random.choice(np.arange(-1, 6), inputs[1].shape, p=np.divide(odds, sum(odds)))
        x, gates, gate, up, down = leaves = [torch.tensor(each, requires_grad=True) for each in jax.tree.leaves(inputs)]
        x, gates, by_token = x.flatten(0, 1), gates.flatten(0, 1), torch.tensor(chosen).flatten(0, 1)
        each = torch.nn.functional.silu(x @ gate.mT) * (x @ up.mT) @ down.mT
        picked = each[by_token, torch.arange(576)[:, None]] * (gates * (by_token >= 0))[..., None]
        total = picked.sum(1).square().sum()
        expected = [total.detach(), *torch.autograd.grad(total, leaves)]
        for found, wanted in zip(jax.tree.leaves(ours(*inputs, chosen)), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5 * wanted.abs().max().item())


@pytest.mark.parametrize("platform", ["cpu", "tpu", repeat("gpu")])
def test_clamped_experts_match_transformers(platform):
    ours, inputs = mixing(platform, 5, kind=experts.ClampedExperts)
    chosen = np.random.default_rng(1).choice([0, 1, 3, 4], (1, 96, 2))
    x, gates, *weights = leaves = [torch.tensor(each, requires_grad=True) for each in jax.tree.leaves(inputs)]
    config = GptOssConfig(hidden_size=16, intermediate_size=24, num_local_experts=5, experts_implementation="eager")
    named = dict(zip(["gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias"], weights, strict=True))
    mixed = torch.func.functional_call(GptOssExperts(config), named, (x[0], torch.tensor(chosen[0]), gates[0]))
    total = mixed.square().sum()
    expected = [total.detach(), *torch.autograd.grad(total, leaves)]
    for found, wanted in zip(jax.tree.leaves(ours(*inputs, chosen)), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=2e-4)


@pytest.mark.matrix
@pytest.mark.parametrize("mesh", [(1, 2, 1, 1, 4), (1, 1, 1, 2, 4)])
def test_an_all_to_all_beside_other_axes_drops_nothing_when_one_device_sends_all_to_another(mesh):
    ours, inputs = mixing("tpu", 8, kind=experts.ClampedExperts, mesh=mesh)
    one_device, _ = mixing("cpu", 8, kind=experts.ClampedExperts)
    chosen = np.arange(96 * 2).reshape(inputs[1].shape) % 8
    chosen[0] = [6, 7]
    found, expected = (jax.tree.leaves(each(*inputs, chosen)) for each in (ours, one_device))
    for array, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(array, wanted, rtol=1e-4, atol=2e-4)


def test_what_a_ragged_product_leaves_past_its_last_group_reaches_no_result(monkeypatch):
    ragged_dot = jax.lax.ragged_dot

    def spoilt(rows, sizes):
        return jnp.where(jnp.arange(len(rows))[:, None] < sizes.sum(), rows, jnp.nan)

    def forward(x, weight, sizes):
        return spoilt(ragged_dot(x, weight, sizes), sizes), (x, weight, sizes)

    def backward(saved, d_y):
        x, weight, sizes = saved
        d_x, d_weight = jax.vjp(partial(ragged_dot, group_sizes=sizes), jnp.nan_to_num(x), weight)[1](
            jnp.nan_to_num(d_y)
        )
        return spoilt(d_x, sizes), d_weight, None

    product = jax.custom_vjp(lambda *inputs: forward(*inputs)[0])
    product.defvjp(forward, backward)
    monkeypatch.setattr(jax.lax, "ragged_dot", product)
    chosen = np.random.default_rng(1).integers(-1, 5, (1, 96, 2))
    (ours, inputs), (plain, _) = (mixing(platform, 5, kind=experts.ClampedExperts) for platform in ("tpu", "cpu"))
    for found, wanted in zip(*(jax.tree.leaves(each(*inputs, chosen)) for each in (ours, plain)), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize(("spread", "padding"), [(0, 0.04), (0.1, 0.1), (1, 0.1), (3, 1 / 6)])
@pytest.mark.parametrize("platform", ["gpu", "cpu"])
def test_the_tiles_hold_each_pair_once_and_pad_by_about_a_tenth(platform, spread, padding):
    """Qwen3-30B-A3B's 128 experts have the pairs of 65,536 tokens. At the widest spread, most are almost idle."""
    odds = np.random.default_rng(0).lognormal(0, spread, 128)
    ends = (odds / odds.sum() * 8 * 65536).astype(int).cumsum()
    computed, rows = np.zeros(ends[-1], int), 0
    for tiles in by_expert(platform, Load(jnp.asarray(ends), 8 * 65536, 8 * 65536)):
        for start, expert in np.array([tiles.starts, tiles.first_experts]).T[: int(tiles.used)]:
            assert start >= (ends[expert - 1] if expert else 0)
            computed[start : min(start + tiles.rows, ends[expert])] += 1
            rows += tiles.rows
    assert (computed == 1).all()
    assert rows < (1 + padding) * ends[-1]


@pytest.mark.parametrize(("frozen", "products"), [(False, 11), (True, 8)])
def test_only_two_products_are_repeated_and_frozen_experts_get_no_gradient(frozen, products):
    ours, inputs = mixing("cpu", 1, 1024, 256, 256, frozen=frozen)

    def needed(*inputs):
        return ours(*inputs, np.zeros((1, 1024, 2), int))

    # XLA counts a loop's body once, and here a tile has 512 rows.
    operations = jax.jit(needed).lower(*inputs).compile().cost_analysis()["flops"]
    assert operations / (2 * 512 * 256 * 256) == pytest.approx(products, abs=0.5)


@pytest.mark.parametrize(("load", "tiles"), [(1, 1), (1.1, 1), (1.25, 2), (2, 6), (8, 36)])
def test_a_grouped_products_tiles_hold_each_pair_once_and_pad_by_at_most_a_fifth(load, tiles):
    pairs = int(load * 65536)
    all_tiles = across_experts(128, Load(jnp.array([7, pairs]), 65536, 8 * 65536))
    spans = [(int(start), int(start) + each.rows) for each in all_tiles for start in each.starts[: int(each.used)]]
    starts, stops = zip(*spans, strict=True)
    assert len(spans) == tiles
    assert starts == (0, *stops[:-1])
    assert 0 <= stops[-1] - pairs < 65536 / 5 + 128


@pytest.mark.parametrize(
    ("devices", "per_token", "kinds", "tokens_moved"),
    [
        (8, 2, {"all-to-all"}, 1.5 * 2),
        repeat(8, 4, {"all-to-all"}, 1.5 * 4),
        (8, 6, {"all-gather", "reduce-scatter"}, 8),
        repeat(2, 2, {"all-gather", "reduce-scatter"}, 2),
        (1, 2, set(), 0),
    ],
)
def test_tokens_go_through_an_all_to_all_where_that_moves_fewer_bytes(devices, per_token, kinds, tokens_moved):
    """An all-gather moves each token to every device, so an all-to-all wins where it moves fewer than `devices`."""
    mesh = arrange(MeshShape(1, 1, 1, 1, devices), jax.devices())

    def abstract(shape, dtype, axis):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh, axis))

    x = abstract((devices, 64, 40), "float32", "batch")
    chosen, gates = (abstract((devices, 64, per_token), dtype, "batch") for dtype in ("int32", "float32"))
    weights = experts.GatedExperts(*[abstract((8, 40, 40), "float32", "experts")] * 3)
    mix = jax.jit(partial(run_experts, mesh=mesh, kernel=plain_kernel("tpu")))
    work = Counter(parse(mix.lower(x, chosen, gates, weights).compile().as_text())).count()
    of_tokens = [each for each in work if each.kind == "collective" and 40 in each.shapes[0].sizes]
    assert {each.name for each in of_tokens} == kinds
    assert sum(each.bytes for each in of_tokens) == 2 * tokens_moved * 64 * 40 * 4
