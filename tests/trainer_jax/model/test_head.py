import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from trainer_jax.model import head as head_module
from trainer_jax.model.head import Scoring, log_probs, scores_and_loss
from trainer_jax.parallel.mesh import MeshShape
from trainer_jax.parallel.sharding import arrange


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (1, 2, 2, 2)])
@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_values_and_gradients_are_torchs_at_the_wanted_tokens(shape, share):
    random, how = np.random.default_rng(0), Scoring(arrange(MeshShape(*shape), jax.devices()), 0.6, True)
    head, hidden, given = (random.normal(size=size).astype("float32") for size in ((50, 8), (2, 46, 8), (2, 2, 46)))
    targets, wanted = random.integers(50, size=(2, 46)), random.random((2, 46)) < share

    @jax.jit
    def ours(*inputs):
        scores, backward = jax.vjp(lambda *inputs: jnp.stack(log_probs(how, *inputs, targets, wanted)), *inputs)
        return scores, *backward(given)

    inputs = [torch.tensor(each, requires_grad=True) for each in (head, hidden)]
    choice = torch.distributions.Categorical(logits=inputs[1] @ inputs[0].T / 0.6)
    scores = torch.stack([choice.log_prob(torch.tensor(targets)), choice.entropy()]) * torch.tensor(wanted)
    theirs = scores.detach(), *torch.autograd.grad(scores, inputs, torch.tensor(given))
    for found, expected in zip(ours(head, hidden), theirs, strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("shape", "cap"), [((1, 1, 1, 1), 3.0), ((1, 2, 2, 2), None)])
def test_values_and_gradients_are_torchs_over_the_kept_tokens(shape, cap):
    random, how = np.random.default_rng(0), Scoring(arrange(MeshShape(*shape), jax.devices()), 0.6, True, cap)
    head, hidden, given = (random.normal(size=size).astype("float32") for size in ((50, 8), (2, 46, 8), (2, 2, 46)))
    order, counts = random.random((2, 46, 50)).argsort(), random.integers(7, size=(2, 46, 1))
    targets, wanted = order[..., 0], random.random((2, 46)) < 0.7
    kept = np.where(np.arange(6) < counts, order[..., :6], -1)

    @jax.jit
    def ours(*inputs):
        scores, backward = jax.vjp(lambda *inputs: jnp.stack(log_probs(how, *inputs, targets, wanted, kept)), *inputs)
        return scores, *backward(given)

    inputs = [torch.tensor(each, requires_grad=True) for each in (head, hidden)]
    logits = inputs[1] @ inputs[0].T
    logits = cap * torch.tanh(logits / cap) if cap else logits
    is_excluded = torch.tensor((order.argsort() >= counts) & (counts > 0))
    choice = torch.distributions.Categorical(logits=logits.masked_fill(is_excluded, -1e4) / 0.6)
    scores = torch.stack([choice.log_prob(torch.tensor(targets)), choice.entropy()]) * torch.tensor(wanted)
    theirs = scores.detach(), *torch.autograd.grad(scores, inputs, torch.tensor(given))
    for found, expected in zip(ours(head, hidden), theirs, strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("shape", "cap", "as_on_a_gpu"), [((1, 1, 1, 1), 3.0, False), ((1, 1, 1, 1), None, True), ((1, 2, 2, 2), 3.0, True)]
)
def test_a_loss_in_the_head_has_torchs_value_and_gradients(monkeypatch, shape, cap, as_on_a_gpu):
    if as_on_a_gpu:
        monkeypatch.setattr(head_module, "_sums", head_module._sums_in_one_pass)
    random, how = np.random.default_rng(0), Scoring(arrange(MeshShape(*shape), jax.devices()), 0.6, True, cap)
    head, hidden, given = (random.normal(size=size).astype("float32") for size in ((50, 8), (2, 46, 8), (2, 46)))
    order, counts = random.random((2, 46, 50)).argsort(), random.integers(7, size=(2, 46, 1))
    targets, wanted = order[..., 0], random.random((2, 46)) < 0.6
    kept = np.where(np.arange(6) < counts, order[..., :6], -1)

    def loss(scores, columns):
        return columns["given"] * (scores[0] - 1) ** 2 + scores[1]

    def halved(*inputs):
        scores, total = scores_and_loss(how, *inputs, targets, wanted, kept, loss, {"given": given})
        return total / 2, jnp.stack(scores)

    inputs = [torch.tensor(each, requires_grad=True) for each in (head, hidden)]
    logits = inputs[1] @ inputs[0].T
    logits = cap * torch.tanh(logits / cap) if cap else logits
    is_excluded = torch.tensor((order.argsort() >= counts) & (counts > 0))
    choice = torch.distributions.Categorical(logits=logits.masked_fill(is_excluded, -1e4) / 0.6)
    scores = torch.stack([choice.log_prob(torch.tensor(targets)), choice.entropy()]) * torch.tensor(wanted)
    total = loss(scores, {"given": torch.tensor(given)})[wanted].sum() / 2
    theirs = total.detach(), scores.detach(), *torch.autograd.grad(total, inputs)
    ours = jax.jit(jax.value_and_grad(halved, (0, 1), has_aux=True))(head, hidden)
    for found, expected in zip(jax.tree.leaves(ours), theirs, strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5 * abs(expected).max().item())


def test_one_pass_over_a_real_vocabulary_is_as_exact_as_two():
    logits = np.random.default_rng(0).normal(size=(4, 151936)).astype("float32") * np.float32([[0], [3], [30], [3000]])
    logits[1, :100_000] = head_module.EXCLUDED
    sums = jax.jit(head_module._sums_in_one_pass)(logits, np.arange(151936) == np.full((4, 1), 123456))
    choice = torch.distributions.Categorical(logits=torch.tensor(logits).double())
    np.testing.assert_allclose(sums.log_prob, choice.log_prob(torch.tensor(123456)), rtol=1e-5)
    np.testing.assert_allclose(sums.entropy, choice.entropy(), atol=2e-4)


def test_with_the_loss_in_it_the_head_makes_three_products_in_place_of_four():
    how, tokens = Scoring(arrange(MeshShape(1, 1, 1, 1), jax.devices()), 1, False), np.ones((1, 64), int)

    def products(total):
        program = jax.jit(jax.grad(total, (0, 1))).lower(jnp.ones((5, 2)), jnp.ones((1, 64, 2)))
        return program.as_text().count("dot_general")

    def within(*inputs):
        return scores_and_loss(how, *inputs, tokens, tokens > 0, None, lambda scores, _: scores[0], {})[1]

    assert products(lambda *inputs: log_probs(how, *inputs, tokens, tokens > 0)[0].sum()) == 4
    assert products(within) == 3


def test_no_device_holds_a_mask_of_the_whole_vocabulary():
    how = Scoring(arrange(MeshShape(1, 2, 2, 2), jax.devices()), 1, False)
    shapes = [
        ((998, 8), "float32"),
        ((2, 64, 8), "float32"),
        ((2, 64), "int32"),
        ((2, 64), bool),
        ((2, 64, 6), "int32"),
    ]
    gradient = jax.grad(lambda *inputs: log_probs(how, *inputs)[0].sum(), 1)
    program = jax.jit(gradient).lower(*(jax.ShapeDtypeStruct(*each) for each in shapes)).compile().as_text()
    assert set(re.findall(r"pred\[[\d,]*(499|998)\]", program)) == {"499"}


def test_the_head_runs_as_many_chunks_as_hold_the_wanted_tokens(monkeypatch):
    how, chunks, loop = Scoring(arrange(MeshShape(1, 1, 1, 1), jax.devices()), 1, False), [], jax.lax.fori_loop
    monkeypatch.setattr(
        jax.lax, "fori_loop", lambda first, last, *rest: chunks.append(last) or loop(first, last, *rest)
    )
    for every in (8, 2, 1):
        log_probs(how, jnp.ones((5, 2)), jnp.ones((1, 64, 2)), np.ones((1, 64), int), np.arange(64)[None] % every == 0)
    assert chunks == [1, 2, 4]


def test_the_compiled_head_needs_no_memory_for_tokens_times_vocabulary():
    vocabulary, how = 32768, Scoring(arrange(MeshShape(1, 1, 1, 1), jax.devices()), 1, True)

    def scratch_bytes(tokens):
        shapes = {"float32": [(vocabulary, 128), (1, tokens, 128)], "int32": [(1, tokens)], "bool": [(1, tokens)]}
        inputs = [jax.ShapeDtypeStruct(shape, dtype) for dtype in shapes for shape in shapes[dtype]]
        gradient = jax.grad(lambda *inputs: sum(log_probs(how, *inputs)).sum(), (0, 1))
        return jax.jit(gradient).lower(*inputs).compile().memory_analysis().temp_size_in_bytes

    full_logits = (16384 - 4096) * vocabulary * 4
    assert scratch_bytes(16384) - scratch_bytes(4096) < full_logits / 50
