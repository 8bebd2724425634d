"""Publishes weights from a plain Optax loop. Of Tandem it uses only `bridge`.

python examples/optax_loop/train.py 127.0.0.1:7700
tandem pull 127.0.0.1:7700 weights --follow
"""

import sys

import jax
import jax.numpy as jnp
import optax

from bridge import WEIGHTS_SEQ_NO, WeightStore, serve_weights

optimizer = optax.adam(1e-2)


@jax.jit
def train_step(params, state, key):
    """Teaches a linear layer to copy its input."""
    inputs = jax.random.normal(key, (256, 64))
    gradient = jax.grad(lambda p: jnp.square(inputs @ p["linear/kernel"] + p["linear/bias"] - inputs).mean())(params)
    changes, state = optimizer.update(gradient, state)
    return optax.apply_updates(params, changes), state


def main(address):
    params = {"linear/kernel": jnp.zeros((64, 64)), "linear/bias": jnp.zeros(64)}
    state, store = optimizer.init(params), WeightStore()
    with serve_weights(store, address) as server:
        print("Publishing at", server.address, flush=True)
        for step in range(1, 301):
            params, state = train_step(params, state, jax.random.key(step))
            # The cast makes new arrays, which no later step alters. They leave the device in the background.
            store.push({WEIGHTS_SEQ_NO: step, "weights": optax.tree.cast(params, jnp.bfloat16)})
        input("Trained. Press Enter to stop serving.")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:7700")
