"""Lets vLLM read MiMo's config. transformers lacks the class, and Tandem never runs the code in a model's folder."""

from transformers import AutoConfig, Qwen2Config


class MiMoConfig(Qwen2Config):
    model_type = "mimo"


def register() -> None:
    AutoConfig.register(MiMoConfig.model_type, MiMoConfig, exist_ok=True)
