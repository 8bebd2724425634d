"""The settings of rotary position embeddings (RoPE)."""

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt


class Rope(BaseModel, frozen=True):
    """How a layer rotates its queries and keys. Every field but `interleaved` has HuggingFace's name and meaning."""

    rope_type: str
    rope_theta: PositiveFloat
    original_max_position_embeddings: PositiveInt
    factor: PositiveFloat = 1
    low_freq_factor: float = 1
    high_freq_factor: float = 1
    attention_factor: float | None = None
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    partial_rotary_factor: float = Field(1, gt=0, le=1)
    """The fraction of each head's features that is rotated.

    They are the first features, except in proportional RoPE, which pairs up the whole head and rotates the first pairs.
    """
    interleaved: bool = False
    """If true, feature 2i is paired with 2i + 1. Otherwise, of n rotated features, i is paired with i + n/2."""
