"""Asks a frozen model how likely it finds each token that the policy sampled."""

import asyncio
from collections.abc import Sequence
from typing import Any

import grpc

from bridge.errors import UserError
from bridge.network import open_async_channel
from bridge.security import token_metadata
from rollout import background
from rollout.failures import failed
from rollout.sample import Group, Sample
from rollout.v1 import rollout_pb2 as wire
from rollout.v1.rollout_pb2_grpc import RolloutServiceStub

RETRY_SECONDS = 0.5


def no_reward(args: Any, sample: Any) -> Any:
    """For a run that only distills, since an unscored sample is not trained on."""
    return [0.0] * len(sample) if isinstance(sample, list) else 0.0


class Teacher:
    """Lives on the background loop."""

    def __init__(self, addresses: Sequence[str], tokenizer: Any) -> None:
        self._stubs = [(address, RolloutServiceStub(open_async_channel(address))) for address in addresses]
        self._tokenizer, self._turn, self._metadata = tokenizer, 0, token_metadata()
        self.obstacle: str | None = None

    async def score(self, group: Group) -> Group:
        return await background.together(map(self._score, group))

    async def _score(self, sample: Sample) -> Sample:
        if sample.reward is None or sample.teacher_log_probs is not None or not any(sample.response_mask):
            return sample
        ignored = sample.response_mask[::-1].index(1)  # Masked tokens at the end, of which there may be any number.
        tokens, start = sample.tokens[: len(sample.tokens) - ignored], len(sample.tokens) - sample.response_length
        try:
            reply = await self._ask(wire.ScoreRequest(tokens=tokens, start=start))
        except UserError:
            raise
        except ValueError as error:
            return failed(sample, error)
        if self._tokenizer and reply.text != (own := self._tokenizer.decode(tokens[start:], skip_special_tokens=True)):
            raise UserError(f"The teacher has another tokenizer: it reads {own[:80]!r} as {reply.text[:80]!r}.")
        sample.teacher_log_probs = [*reply.log_probs, *[0.0] * ignored]
        return sample

    async def _ask(self, request: wire.ScoreRequest) -> wire.ScoreResponse:
        while True:
            self._turn += 1
            address, stub = self._stubs[self._turn % len(self._stubs)]
            try:
                reply = await stub.Score(request, metadata=self._metadata)
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                    raise ValueError(f"The teacher at {address} refused the sample: {error.details()}") from None
                if error.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.UNIMPLEMENTED):
                    raise UserError(f"{address} is no teacher for this run: {error.details()}") from None
                self.obstacle = f"the teacher at {address}: {error.details()}"
                await asyncio.sleep(RETRY_SECONDS)
            else:
                self.obstacle = None
                return reply
