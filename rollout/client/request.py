"""One call of `generate`, which may take several attempts: what has arrived so far, and what to ask for next."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bridge.errors import suggestion
from bridge.versions import from_wire, to_wire
from rollout.client.stop_texts import StopTexts
from rollout.context import CONTINUATION, TURN, RequestContext, derive_seed
from rollout.kept_tokens import KeptTokens, Truncation
from rollout.log_probs import LogProbs, VersionSpan, join_spans
from rollout.v1 import rollout_pb2 as wire

FINISH_REASONS = {wire.FINISH_REASON_STOP: "stop", wire.FINISH_REASON_LENGTH: "length"}
# slime's plugins pass these sampling parameters. They affect only decoded text, which a server does not return.
IGNORED_PARAMS = ("skip_special_tokens", "no_stop_trim", "spaces_between_special_tokens")


@dataclass
class Generation:
    """A response: its tokens, their logprobs, and why it ended."""

    tokens: list[int] = field(default_factory=list)
    log_probs: LogProbs = field(default_factory=LogProbs)
    finish_reason: str = ""
    """Either "stop" or "length". Empty while the response is unfinished."""

    @property
    def weight_versions(self) -> Sequence[VersionSpan]:
        return self.log_probs.weight_versions


class UnusableReply(Exception):
    """A server's reply cannot be used, so the request must be tried again."""


class PromptTooLong(ValueError):
    """The prompt does not fit the context of the server that was asked."""


_listener: ContextVar[Callable[[Generation], None] | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Callable[[Generation], None]) -> Iterator[None]:
    """Call `listener` with each response of the block whenever the response grows.

    The listener may have passed those tokens on, so an interrupted response always continues and never starts again.
    """
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def _sampling_params(params: Mapping[str, Any], context: RequestContext) -> wire.SamplingParams:
    """Check a caller's sampling parameters, and fill in the context's temperature, top-p, top-k and seed."""
    params = {name: value for name, value in params.items() if value is not None and name not in IGNORED_PARAMS}
    known = list(wire.SamplingParams.DESCRIPTOR.fields_by_name)
    for name in params:
        if name not in known:
            raise ValueError(
                f"{name} is not one of the sampling parameters {', '.join(known)}.{suggestion(name, known)}"
            )
    params = context.truncation.params | params
    params["top_k"] = max(0, params.get("top_k", 0))
    if isinstance(params.get("stop"), str):
        params["stop"] = [params["stop"]]
    if context.temperature is not None:
        params.setdefault("temperature", context.temperature)
        asked = (params["temperature"], params.get("top_p", 1), params["top_k"])
        if (params["temperature"], Truncation.of(*asked[1:])) != (context.temperature, context.truncation):
            raise ValueError(
                f"Training must sample at rollout.temperature = {context.temperature}, with {context.truncation}. This "
                f"request's temperature, top_p and top_k are {asked}, which would bias every importance ratio. Set "
                "them for the whole run, as rollout.temperature, rollout.top_p and rollout.top_k."
            )
    params |= context.truncation.params  # A top_k of 0 stands for the default bound.
    # vLLM starts each request's random stream afresh, so a seed used twice would tie later tokens to earlier ones.
    if context.seed is not None:
        seed = derive_seed(context.seed, TURN, context.requests) if context.requests else context.seed
        params.setdefault("seed", seed)
    return wire.SamplingParams(**params)


def decode_routing(routing: wire.Routing) -> np.ndarray:
    """Return the expert ids as an array of [tokens, layers, per_token]."""
    try:
        dtype = {1: "u1", 2: "<u2"}[routing.id_bytes]
        return np.frombuffer(routing.experts, dtype).reshape(-1, routing.layers, routing.per_token)
    except (KeyError, ValueError):
        raise UnusableReply("Its routing does not have the shape that it states.") from None


def decode_kept_tokens(message: wire.KeptTokens) -> KeptTokens:
    try:
        return KeptTokens.from_bytes(message.counts, message.ids)
    except ValueError:
        raise UnusableReply("Its kept tokens do not have the counts that it states.") from None


class Request:
    """Builds a response from the replies of one or more attempts. Each attempt is one Generate call to one server.

    `limit` is the most tokens in the prompt and the response together. `tokenizer` finds a stop text that spans two
    attempts.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        params: Mapping[str, Any],
        context: RequestContext,
        limit: int | None,
        tokenizer: Any = None,
    ) -> None:
        self.context = context
        self.listener = _listener.get()
        self._prompt = list(prompt)
        self._sampling = _sampling_params(params, context)
        context.requests += 1
        context.first_prompt = context.first_prompt or self._prompt
        bounds = [params.get("max_new_tokens"), None if limit is None else limit - len(prompt)]
        self._max_new_tokens = min((bound for bound in bounds if bound is not None), default=None)
        stop = list(self._sampling.stop)
        self._stop_texts = StopTexts(stop, tokenizer) if stop and tokenizer is not None else None
        self.can_continue = not stop or tokenizer is not None
        """Whether an interrupted response can continue. Without a tokenizer, a stop text could be missed."""
        self.is_stopped = False
        """Whether the response has completed a stop text that began in an earlier attempt, unseen by the server."""
        self.restart()
        self._begin_attempt()

    def restart(self) -> None:
        """Discard the response so far."""
        self._routing: list[np.ndarray] = []  # The result's logprobs share this list.
        self._inherited_routing = 0  # How many tokens' routing is known from the episode's previous request.
        if self.context.routed:
            previous_tokens, previous_routing = self.context.routed
            if self._prompt[: len(previous_tokens)] == previous_tokens:
                self._routing.append(previous_routing)
                self._inherited_routing = len(previous_routing)
        self.result = Generation(log_probs=LogProbs(routing=self._routing, prompt_length=len(self._prompt)))

    def _begin_attempt(self) -> None:
        self._earlier_tokens = len(self.result.tokens)  # How many came from earlier attempts.
        self._received = wire.GenerateResponse()  # All of this attempt's replies, merged.
        self._accepted = 0  # How many of their tokens are in the result.
        self._kept_ahead = KeptTokens.empty()  # The sets that have arrived for the tokens after those.

    def next_attempt(self) -> wire.GenerateRequest | None:
        """Return the message that asks for the rest of the response, or None if the response is complete."""
        self._begin_attempt()
        if self._tokens_until_stop_text([]) is not None:
            self._finish("stop")
            return None
        request = wire.GenerateRequest(tokens=[*self._prompt, *self.result.tokens], sampling=self._sampling)
        if self._max_new_tokens is not None:
            if self._earlier_tokens >= self._max_new_tokens:
                self.result.finish_reason = "length"
                return None
            request.sampling.max_new_tokens = self._max_new_tokens - self._earlier_tokens
        if self.context.routing:
            request.routing_start = self._trim_routing()
        request.report_kept_tokens = self.context.truncation.is_on
        if self.context.version:
            required = request.exact_version if self.context.exact else request.min_version
            required.CopyFrom(to_wire(self.context.version))
        if self._earlier_tokens and self._sampling.HasField("seed"):
            request.sampling.seed = derive_seed(self._sampling.seed, CONTINUATION, self._earlier_tokens)
        return request

    def receive(self, reply: wire.GenerateResponse) -> None:
        """Add a reply to the response. Tokens count only once the server has said which version sampled them."""
        self._routing += map(decode_routing, reply.routing)
        reply.ClearField("routing")
        if reply.kept_tokens:
            self._kept_ahead = KeptTokens.joined([self._kept_ahead, *map(decode_kept_tokens, reply.kept_tokens)])
            reply.ClearField("kept_tokens")
        self._received.MergeFrom(reply)
        for span in reply.weight_versions:
            self._check_span(span)
            self._accept_span(span)
            if self.is_stopped:
                self._finish("stop")
                break
        if reply.finish_reason in FINISH_REASONS and not self.is_stopped:
            if self._accepted != len(self._received.tokens):
                raise UnusableReply("It did not say which version sampled its tokens.")
            self._finish(FINISH_REASONS[reply.finish_reason])
        if self.listener and reply.weight_versions:
            self.listener(self.result)

    def _check_span(self, span: wire.VersionSpan) -> None:
        """Raise `UnusableReply` for a wrong version or range. The server may be another program than Tandem's."""
        if required := self.context.version:
            version = from_wire(span.version)
            is_allowed = version.matches(required) if self.context.exact else version.satisfies(required)
            if not is_allowed:
                raise UnusableReply(f"It did not answer from version {required.number} of this trainer.")
        available = min(len(self._received.tokens), len(self._received.log_probs))
        if span.start != self._accepted or not span.start < span.end <= available:
            raise UnusableReply("Its versions do not match its tokens.")
        if self.context.truncation.is_on and len(self._kept_ahead) < span.end - span.start:
            raise UnusableReply(
                "It does not report which tokens it kept, as rollout.top_p and rollout.top_k need. Start it with "
                "--report-kept-tokens, and upgrade it if it lacks that flag."
            )

    def _accept_span(self, span: wire.VersionSpan) -> None:
        """Append the span's tokens to the result, up to the end of any stop text that the server cannot see."""
        version = from_wire(span.version)
        self.context.seen.add(version)
        start, end = span.start, span.end
        tokens = self._received.tokens[start:end]
        if (count := self._tokens_until_stop_text(tokens)) is not None:
            tokens = tokens[:count]
            end = start + count
            self.is_stopped = True
        self.result.tokens += tokens
        log_probs = self.result.log_probs
        log_probs.extend(self._received.log_probs[start:end])
        if self.context.truncation.is_on:
            log_probs.kept_parts.append(self._kept_ahead[: len(tokens)])
            self._kept_ahead = self._kept_ahead[len(tokens) :]
        accepted = VersionSpan(version.lineage, version.number, start, end)
        log_probs.weight_versions = join_spans(log_probs.weight_versions, [accepted], self._earlier_tokens)
        self._accepted = end

    def _tokens_until_stop_text(self, new: Sequence[int]) -> int | None:
        """Return how many of the `new` tokens complete a stop text that began before this attempt, or None."""
        stop_texts = self._stop_texts
        length = len(self.result.tokens)
        if stop_texts is None or not self._earlier_tokens or length >= self._earlier_tokens + stop_texts.max_tokens:
            return None
        end = stop_texts.end_around(self._earlier_tokens, self._prompt, [*self.result.tokens, *new])
        return None if end is None else end - length

    def _trim_routing(self) -> int:
        """Drop the routing that arrived ahead of its tokens, and return for how many tokens routing remains."""
        # The model has read every token except the last one sampled.
        read = len(self._prompt) + len(self.result.tokens) - 1 if self.result.tokens else self._inherited_routing
        if self._routing:
            self._routing[:] = [np.concatenate(self._routing)[:read]]
        return sum(map(len, self._routing))

    def _finish(self, reason: str) -> None:
        self.result.finish_reason = reason
        routed_tokens = self._trim_routing()
        if routed_tokens and self.context.in_episode:
            self.context.routed = (self._prompt + self.result.tokens, self._routing[0])
