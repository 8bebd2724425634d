"""The chunked delta rule against its recurrence, one token and one sequence at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from trainer_jax.kernels.delta_rule import gated_delta_rule, plan_chunks
from trainer_jax.packing import Item, pack

WIDTH, HEADS, GROUP, KEY_WIDTH, VALUE_WIDTH = 300, 2, 3, 8, 4


def rows_of(*groups):
    """Pack groups, each given by the lengths of its prompt and of its responses, into two rows."""
    items = [
        Item([number] * prompt + [0] * length, {"mask": np.ones(length)})
        for number, (prompt, lengths) in enumerate(groups)
        for length in lengths
    ]
    [(batch, _)] = pack(items, 2, WIDTH, multiple=WIDTH)
    return batch


def random_inputs():
    random = np.random.default_rng(0)
    query, key = random.normal(size=(2, 2, WIDTH, HEADS, KEY_WIDTH))
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    value = random.normal(size=(2, WIDTH, HEADS * GROUP, VALUE_WIDTH))
    log_decay = -random.random((2, WIDTH, HEADS * GROUP)) * [0.001, 0.1, 20, 0, 0.01, 1]
    return query, key, value, log_decay, 0.2 * random.random(log_decay.shape)


def recurrence(parents, *inputs):
    def step(states, token):
        column, parent, query, key, value, log_decay, strength = token
        query, key = query.repeat(GROUP, 0), key.repeat(GROUP, 0)
        state = jnp.where(parent < 0, 0, states[parent]) * jnp.exp(log_decay)[..., None, None]
        write = strength[..., None] * (value - jnp.einsum("hk,hkv->hv", key, state))
        state += jnp.einsum("hk,hv->hkv", key, write)
        return states.at[column].set(state), jnp.einsum("hk,hkv->hv", query, state)

    states = jnp.zeros((WIDTH, HEADS * GROUP, KEY_WIDTH, VALUE_WIDTH))
    return jax.vmap(lambda *row: jax.lax.scan(step, states, (jnp.arange(WIDTH), *row))[1])(parents, *inputs)


@jax.jit
def both_ways(batch, inputs):
    """Return the outputs and the gradients of the chunked rule, and of the recurrence."""
    chunks = plan_chunks(batch.parents, batch.ends)
    results = []
    for rule in (lambda *x: gated_delta_rule(chunks, *x), lambda *x: recurrence(batch.parents, *x)):
        output, backward = jax.vjp(rule, *inputs)
        results.append([output, *backward(jnp.cos(jnp.arange(output.size)).reshape(output.shape))])
    return results


def random_groups(seed):
    random = np.random.default_rng(seed)
    return [(random.integers(1, 40), random.integers(1, 25, random.integers(1, 5))) for _ in range(5)]


LAYOUTS = {
    "longer than a chunk": [(101, [70, 66, 30]), (150, [140])],
    "on the chunks' borders": [(65, [64, 64, 1]), (129, [63, 1, 64])],
    "a prefix that ends just after a border": [(66, [63, 63, 63]), (1, [130, 70])],
    "many in one chunk": [(prompt, [3, 1, 2]) for prompt in range(1, 20)],
    **{f"random {seed}": random_groups(seed) for seed in range(8)},
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_and_gradients_are_those_of_the_recurrence(layout):
    for ours, theirs in zip(*both_ways(rows_of(*LAYOUTS[layout]), random_inputs()), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * abs(theirs).max(), rtol=0)
