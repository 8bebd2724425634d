"""Defines `RequestContext`: the rules and bookkeeping that all requests of one episode share.

The context lives in a context variable. It therefore reaches `args.servers.generate` even though a plugin, which knows
nothing of it, makes the call.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from bridge.versions import Version
from rollout.kept_tokens import Truncation


class InitialPrompt(NamedTuple):
    """A sample's prompt as it was when its episode began."""

    json: str
    tokens: list[int]


@dataclass
class RequestContext:
    version: Version | None = None
    """The oldest weights that may sample a token."""
    exact: bool = False
    """Whether newer weights than `version` are ruled out too."""
    temperature: float | None = None
    """Set while sampling for training. Requests must then use this temperature, and `truncation`."""
    truncation: Truncation = field(default_factory=Truncation)
    """The top-p and top-k of training. If it has either, the server must report which tokens it kept."""
    routing: bool = False
    """Whether to ask the server which experts each token went through."""

    in_episode: bool = False
    """Whether the caller runs inside `generate_and_rm`."""
    group: Hashable = None
    """Requests with the same value go to the same server, so that they share its prefix cache."""
    seed: int | None = None
    """The episode's seed, from which each request's seed is derived."""
    initial_prompt: InitialPrompt | None = None
    """Lets `generate` notice that a plugin has changed `sample.prompt`."""
    attempts: Counter[int] = field(default_factory=Counter)
    """How often each sample index has been generated in this step. A repeat gets another seed."""

    # A nested context inherits the fields above, and starts these afresh.
    requests: int = field(default=0, init=False)
    """How many requests have been made."""
    first_prompt: list[int] | None = field(default=None, init=False)
    """The tokens of the first request."""
    queued: set[object] = field(default_factory=set, init=False)
    """Requests that await their first token, and calls that await a worker. While any do, the time limit is paused."""
    seen: set[Version] = field(default_factory=set, init=False)
    """The weight versions that have answered requests."""
    routed: tuple[list[int], np.ndarray] | None = field(default=None, init=False)
    """The last request's prompt and response, and their routing. The next turn need not fetch that again."""


_current: ContextVar[RequestContext] = ContextVar("request_context")


def current_context(otherwise: Version | None = None) -> RequestContext:
    """Return the caller's context. Outside of any, return a new one that asks for at least version `otherwise`."""
    return _current.get(None) or RequestContext(otherwise)


@contextmanager
def request_context(**changes: Any) -> Iterator[RequestContext]:
    """Run a block in a nested context, which differs from the current one by `changes`."""
    context = replace(current_context(), **changes)
    token = _current.set(context)
    try:
        yield context
    finally:
        _current.reset(token)


@contextmanager
def self_timed() -> Iterator[None]:
    """Pause the episode's time limit for a block that enforces the limit itself, as an agent's episode does.

    The block's requests all go to one server, even if the episode belongs to no group.
    """
    outer = current_context()
    marker = object()
    outer.queued.add(marker)
    try:
        with request_context(group=marker if outer.group is None else outer.group):
            yield
    finally:
        outer.queued.discard(marker)


# Tags for `derive_seed`, so that seeds derived from one seed for different purposes differ.
TURN = 1
CONTINUATION = 2
REPEAT = 3


def derive_seed(*inputs: int) -> int:
    """Mix integers into one 63-bit seed."""
    return int(np.random.default_rng([each % 2**64 for each in inputs]).integers(2**63))
