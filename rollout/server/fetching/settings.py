"""Fills in a server's settings from those that its source offers."""

from typing import Any

from pydantic import ValidationError

from bridge.errors import UserError
from bridge.v1.offer_pb2 import OfferedSettings
from rollout.server.gpu.devices import visible_gpus
from rollout.server.settings import ServeSettings

MAX_SPECULATIVE_TOKENS = 64


def with_offered(own: ServeSettings, offered: OfferedSettings) -> ServeSettings:
    """Return the settings that the user gave, with the source's in place of those that the user left out."""
    may_draft = bool(visible_gpus()) and "speculative_config" not in own.engine_args
    settings: dict[str, Any] = {
        "max_lora_rank": offered.max_lora_rank,
        "max_model_len": offered.max_model_len or None,
        "quantization": "fp8" if offered.fp8 else None,
        "report_kept_tokens": offered.report_kept_tokens,
        "drain": offered.drain,
        "speculative_tokens": min(offered.speculative_tokens, MAX_SPECULATIVE_TOKENS) if may_draft else 0,
    }
    engine_args: dict[str, Any] = {}
    if offered.float32:
        engine_args["dtype"] = "float32"
    if offered.omit_routed_experts:
        engine_args["enable_return_routed_experts"] = False
    settings |= own.model_dump(exclude_unset=True)
    settings["engine_args"] = engine_args | own.engine_args
    try:
        return ServeSettings.model_validate(settings)
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(map(str, problem["loc"])) or "settings"
        raise UserError(f"This server cannot use the source's {name}: {problem['msg']}.") from None
