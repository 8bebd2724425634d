"""What every plugin receives."""

import asyncio
from collections.abc import Sequence
from typing import Any, Self

from pydantic import Field, PrivateAttr, model_validator

from rollout.gateway.settings import GatewaySettings
from rollout.pool import ServerPool
from rollout.settings import RolloutSettings


class Args(RolloutSettings):
    """The `[rollout]` settings, the tokenizer and the servers. Keywords alone build one, for a plugin's tests."""

    tokenizer: Any = None

    servers: Any = ()
    """Has `await generate(tokens, sampling_params)`. A list of addresses becomes a pool of those servers."""

    teacher: list[str] = Field(default_factory=list)
    seed: int = 0
    run_dir: str | None = None
    apply_chat_template: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    gateway: GatewaySettings = Field(default_factory=GatewaySettings)
    insecure: bool = False

    _wording: Any = PrivateAttr(None)
    _slots: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _connect(self) -> Self:
        if isinstance(self.servers, Sequence):
            self.servers = ServerPool(self.servers, self.publish_only, self.max_total_tokens, self.partial_rollout)
        return self
