"""Refuses a model that vLLM can serve only with a cache of latents. Importing this needs no vLLM."""

from bridge.errors import UserError
from bridge.models.architecture import Architecture
from bridge.models.latent_attention import LatentAttention


def check_runs_without_latent_cache(architecture: Architecture | None) -> None:
    """Refuse latent attention whose values are wider than its keys. Without a latent cache, vLLM pads them to a key."""
    for layer in architecture.layers if architecture else ():
        mixer = layer.mixer
        if isinstance(mixer, LatentAttention) and mixer.v_head_dim > mixer.key_width:
            raise UserError(
                "With VLLM_MLA_DISABLE=1, the default on a CPU, vLLM cannot serve a model whose v_head_dim "
                f"({mixer.v_head_dim}) exceeds qk_nope_head_dim + qk_rope_head_dim ({mixer.key_width}). "
                "Set VLLM_MLA_DISABLE=0, and on a CPU also rollout.routing_replay = false."
            )
