"""Checks a server's replies before they become part of a response, so that a faulty server spoils no sample."""

import json
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rollout.client.connection import ServerConnection
from rollout.client.request import UnusableReply, decode_kept_tokens, decode_routing
from rollout.client.router import Router
from rollout.kept_tokens import KeptTokens, check_kept_tokens
from rollout.v1 import rollout_pb2 as wire

# The limit on a response whose request sets none.
MAX_TOKENS = 2**24
# Rounding may leave a logprob just above zero.
MAX_LOG_PROB = 1e-3
NO_SETS = KeptTokens.empty()


class _Shape(NamedTuple):
    """What the replies of a model must fit. None where that is not known."""

    vocabulary: int | None = None
    routing: tuple[int, int] | None = None  # The layers, and the experts for each token.
    experts: int | None = None
    sparse_layers: tuple[int, ...] = ()


@lru_cache(8)
def _shape_of(architecture_json: str) -> _Shape:
    fields = json.loads(architecture_json or "{}")
    experts = fields.get("experts")
    if not isinstance(experts, dict):
        return _Shape(fields.get("vocab_size"))
    routing = (fields["num_hidden_layers"], experts["per_token"])
    return _Shape(fields.get("vocab_size"), routing, experts["count"], tuple(experts["layers"]))


def _refuse_values(reason: str, router: Router, server: ServerConnection) -> None:
    """Refuse values that no model should give, unless no other server is working.

    Then the weights may be to blame. The sample fails with the reason, so that the run does not wait for ever.
    """
    if router.has_working_server_besides(server):
        raise UnusableReply(reason)


def _check_log_probs(log_probs: np.ndarray, router: Router, server: ServerConnection) -> None:
    if not (log_probs.min(initial=0) > -math.inf and log_probs.max(initial=0) < MAX_LOG_PROB):
        _refuse_values("It sent a logprob that is positive or not finite.", router, server)


def check_scored(
    request: wire.ScoreRequest, reply: wire.ScoreResponse, router: Router, server: ServerConnection
) -> None:
    """Raise `UnusableReply` unless `reply` has a logprob for each token that `request` asked about."""
    wanted = len(request.tokens) - request.start
    if len(reply.log_probs) != wanted:
        raise UnusableReply(f"It sent {len(reply.log_probs)} logprobs for {wanted} tokens.")
    _check_log_probs(np.asarray(reply.log_probs), router, server)


class AttemptChecker:
    """Checks the replies to one Generate call against the request's limits and the model."""

    def __init__(self, attempt: wire.GenerateRequest, router: Router, server: ServerConnection) -> None:
        self._router = router
        self._server = server
        self._shape = _shape_of(router.expected.model.architecture_json if router.expected else "")
        most = attempt.sampling.max_new_tokens or MAX_TOKENS
        rows = 2 * (len(attempt.tokens) + most)  # Rows may run a little ahead of the last token.
        self._room = {"tokens": most, "logprobs": most, "sets of kept tokens": most, "rows of routing": rows}
        self._room["replies"] = sum(self._room.values())  # At worst, each of those comes in a reply of its own.
        self._kept_ahead = NO_SETS
        self._has_ended = False

    def check(self, reply: wire.GenerateResponse) -> None:
        """Raise `UnusableReply` if the next reply is wrong."""
        if self._has_ended and reply.tokens:
            raise UnusableReply("It sent tokens after the end of the response.")
        self._has_ended |= bool(reply.finish_reason)
        self._count("replies", 1)
        self._count("tokens", len(reply.tokens))
        self._count("logprobs", len(reply.log_probs))
        self._check_ids(np.asarray(reply.tokens))
        _check_log_probs(np.asarray(reply.log_probs), self._router, self._server)
        for kept in reply.kept_tokens:
            sets = decode_kept_tokens(kept)
            self._count("sets of kept tokens", len(sets))
            self._check_ids(sets.ids)
            self._kept_ahead = KeptTokens.joined([self._kept_ahead, sets])
        if 0 < len(reply.tokens) <= len(self._kept_ahead):
            self._check_in_sets(list(reply.tokens))
        for routing in reply.routing:
            self._check_routing(routing)

    def _count(self, what: str, count: int) -> None:
        self._room[what] -= count
        if self._room[what] < 0:
            raise UnusableReply(f"It sent more {what} than the request allows.")

    def _check_ids(self, ids: np.ndarray) -> None:
        vocabulary = self._shape.vocabulary
        if vocabulary and ids.max(initial=0) >= vocabulary:
            raise UnusableReply(f"It sent a token outside the model's vocabulary of {vocabulary}.")

    def _check_in_sets(self, tokens: list[int]) -> None:
        sets, self._kept_ahead = self._kept_ahead[: len(tokens)], self._kept_ahead[len(tokens) :]
        try:
            check_kept_tokens(sets, tokens, [1] * len(tokens), self._shape.vocabulary or 2**32, required=True)
        except ValueError:
            _refuse_values("Its sets of kept tokens do not fit the tokens that it sampled.", self._router, self._server)

    def _check_routing(self, routing: wire.Routing) -> None:
        if self._shape.routing not in (None, (routing.layers, routing.per_token)):
            raise UnusableReply("Its routing does not have the model's layers and experts for each token.")
        rows = decode_routing(routing)
        self._count("rows of routing", len(rows))
        experts = self._shape.experts
        chosen = np.sort(rows[:, list(self._shape.sparse_layers)])
        if experts and chosen.max(initial=0) >= experts:
            raise UnusableReply(f"Its routing has an expert beyond the model's {experts}.")
        if (chosen[..., 1:] == chosen[..., :-1]).any():
            _refuse_values("Its routing names an expert twice for one token.", self._router, self._server)
