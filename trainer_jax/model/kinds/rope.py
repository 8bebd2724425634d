"""Rotary position embeddings: plain, linear, proportional, llama3 and YaRN."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from bridge.models.rope import Rope


class Rotation(NamedTuple):
    """The angle by which each token rotates each pair of features."""

    cos: Float[Array, "rows tokens 1 half"]
    sin: Float[Array, "rows tokens 1 half"]
    interleaved: bool


def _llama3_interpolation(rope: Rope, frequencies: Float[np.ndarray, "half"]) -> Float[np.ndarray, "half"]:
    rotations = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
    if rope.high_freq_factor == rope.low_freq_factor:
        return (rotations < rope.low_freq_factor).astype(float)
    return np.clip((rope.high_freq_factor - rotations) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)


def _yarn_interpolation(rope: Rope, frequencies: Float[np.ndarray, "half"]) -> Float[np.ndarray, "half"]:
    half = len(frequencies)

    def index_of(rotations: float) -> float:
        """Return the index of the frequency that makes this many rotations over the original context."""
        return half * math.log(rope.original_max_position_embeddings / (2 * math.pi * rotations), rope.rope_theta)

    first, last = index_of(rope.beta_fast), index_of(rope.beta_slow)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * half - 1)
    return np.clip((np.arange(half) - first) / (last - first or 0.001), 0, 1)


# For each frequency, how far it moves from its own value (0) towards being divided by `factor` (1).
INTERPOLATION = {
    "default": lambda rope, frequencies: np.zeros_like(frequencies),
    "linear": lambda rope, frequencies: np.ones_like(frequencies),
    "proportional": lambda rope, frequencies: np.zeros_like(frequencies),
    "llama3": _llama3_interpolation,
    "yarn": _yarn_interpolation,
}


def _amplitude(rope: Rope) -> float:
    """Return the factor by which YaRN scales queries and keys, to sharpen attention."""
    if rope.rope_type != "yarn":
        return 1
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth


def rotation(rope: Rope, head_dim: int, positions: Int[Array, "rows tokens"]) -> Rotation:
    """Compute the rotation of the tokens at these positions."""
    rotated = int(head_dim * rope.partial_rotary_factor)
    rotary_dim = head_dim if rope.rope_type == "proportional" else rotated
    # Round at each step as torch does: far into a sequence, one ulp of a frequency shows in the logits.
    exponents = np.arange(0, rotary_dim, 2, dtype=np.float32) / np.float32(rotary_dim)
    frequencies = 1 / (rope.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    interpolation = INTERPOLATION[rope.rope_type](rope, frequencies)
    frequencies = (frequencies * (1 - interpolation + interpolation / rope.factor)).astype(np.float32)
    frequencies[rotated // 2 :] = 0
    angles = positions[:, :, None, None].astype(jnp.float32) * frequencies
    return Rotation(_amplitude(rope) * jnp.cos(angles), _amplitude(rope) * jnp.sin(angles), rope.interleaved)


def rotate(x: Float[Array, "rows tokens heads dim"], by: Rotation) -> Float[Array, "rows tokens heads dim"]:
    """Rotate queries or keys.

    Interleaved features come out in another order. Queries and keys share that order, so their products are unchanged.
    """
    cos, sin, interleaved = by
    rotary_dim = 2 * cos.shape[-1]
    rotary, rest = x[..., :rotary_dim], x[..., rotary_dim:]
    first, second = (rotary[..., ::2], rotary[..., 1::2]) if interleaved else jnp.split(rotary, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1).astype(x.dtype)
