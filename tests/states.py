"""States to push, and their comparison bit by bit."""

import ml_dtypes
import numpy as np

from bridge import WEIGHTS_SEQ_NO


def state(version, **weights):
    return {WEIGHTS_SEQ_NO: version, "weights": weights}


def random_state(version, tensors=4, size=2**20):
    """Shares nothing with the state of another version."""
    random = np.random.default_rng(version)
    return state(
        version,
        **{
            f"t{n}": random.integers(2**16, size=size, dtype=np.uint16).view(ml_dtypes.bfloat16) for n in range(tensors)
        },
    )


def bits(state):
    return state[WEIGHTS_SEQ_NO], {name: (a.dtype, a.shape, hash(a.tobytes())) for name, a in state["weights"].items()}
