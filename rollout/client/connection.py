"""The client's connection to one server: the server's last reported state, its health, and its running calls."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from bridge.net.rpc import open_async_channel
from bridge.net.security import token_metadata
from bridge.net.tunnel import MAX_TEXT_LENGTH
from bridge.net.tunnel_channel import TunnelChannel
from bridge.versions import Version, from_wire
from rollout.client.request import UnusableReply
from rollout.model_identity import Expected
from rollout.server.errors import LEAVING
from rollout.v1 import rollout_pb2 as wire
from rollout.v1.rollout_pb2_grpc import RolloutServiceStub

log = logging.getLogger(__name__)

# How long a server gets no request after its first, second, third and any later failure in a row.
BACKOFF_SECONDS = (0.0, 0.05, 0.2, 1.0)
# The pause before a broken Watch stream is opened again.
REWATCH_SECONDS = 0.25
# The shortest time between two warnings about one server's failed requests.
WARNING_SECONDS = 60
# A server that outlived a trainer reports the lost trainer as its problem, until it has tried the new one.
# So a server's reported problem is shown only once the server has been known for this long.
OLD_PROBLEM_SECONDS = 5
MAX_TIMEOUT_FACTOR = 16
# A leaving server keeps its calls until it has been silent for this long, since their last replies may be on the way.
HAND_BACK_SECONDS = 5
# How many busy periods are kept for the timeline, which is enough for one step.
MAX_BUSY_PERIODS = 64
# A shorter pause between calls does not end a busy period.
MIN_PAUSE_SECONDS = 0.1


def _model_in(state: wire.ServerState) -> wire.ModelIdentity | None:
    return state.model if state.HasField("model") else None


def _shortened(state: wire.ServerState) -> wire.ServerState:
    """Cut a state's texts short, since `tandem status` gets those of all servers in one message."""
    state.name = state.name[:MAX_TEXT_LENGTH]
    state.problem = state.problem[:MAX_TEXT_LENGTH]
    return state


class ServerConnection:
    """Tracks one server for the `Router`, and runs calls to it. It lives on the background event loop.

    The router advances the `seconds_*` counters in ticks. They stand still while this process is suspended, so a
    suspended client does not blame its servers.

    An outbound server is called through its `tunnel`, and its `address` only names it. Any other server is dialled.
    """

    def __init__(
        self,
        address: str,
        watched: bool = True,
        state: wire.ServerState | None = None,
        tunnel: TunnelChannel | None = None,
    ) -> None:
        self.address = address
        self.tunnel = tunnel
        self.metadata = token_metadata()
        self._channel: grpc.aio.Channel | None = None
        self._stub: RolloutServiceStub | None = None

        # What the server reports.
        self.watched = watched
        """Whether it streams its state. A load balancer does not, nor does a server without the Watch call."""
        self.state = _shortened(state) if state else None
        self.version: Version | None = from_wire(state.version) if state else None
        self._changed = asyncio.Event()
        self._show_problem_from = time.monotonic() + OLD_PROBLEM_SECONDS

        # Its work.
        self.load = 0
        """How many requests are assigned to it, including those that wait for it to load their version."""
        self.tokens = 0
        """How many tokens it has generated."""
        self.has_answered = False
        """Whether it has answered a request from start to finish since its launcher last reset this."""
        self._calls: set[asyncio.Timeout] = set()
        self._busy_periods: deque[list[float]] = deque(maxlen=MAX_BUSY_PERIODS)

        # Its health.
        self.lost = ""
        """Why its state is no longer arriving. Empty while it is."""
        self.is_leaving = False
        """Whether it was told to stop. It then gets no new calls, and the end of a call is not a failure."""
        self.lagging = False
        """Whether it has been behind the other servers' version for too long to wait for it."""
        self.seconds_silent = 0.0
        self.seconds_behind = 0.0
        self.seconds_since_registered: float | None = None
        """None for a server that is listed in the settings, which is never dropped."""
        self.timeout_factor = 1
        """Multiplies the time that it may be silent. It doubles whenever the server seemed frozen but was only slow."""
        self.failure = ""
        """Why its last request failed. Empty once it has answered one."""
        self.failures = 0
        """How many of its requests have failed in a row."""
        self._backoff_until = 0.0
        self._was_evicted = False

        # Whether it has the right model.
        self.mismatch = ""
        """Why its model or its weights are not those that the run needs. Empty if they are."""
        self.refusal = ""
        """The mismatch, if only a restart of the server can end it."""
        self._expected: Expected | None = None
        self._model = _model_in(state) if state else None

        self._next_failure_warning = 0.0
        self._has_warned_of_context = False
        self._has_warned_of_unknown_model = False

    @property
    def stub(self) -> RolloutServiceStub:
        if self._stub is None:
            self._channel = None if self.tunnel else open_async_channel(self.address)
            self._stub = RolloutServiceStub(self.tunnel or self._channel)  # type: ignore[arg-type]
        return self._stub

    @property
    def name(self) -> str:
        return (self.state and self.state.name) or self.address

    @property
    def phase(self) -> int:
        return self.state.phase if self.state else wire.PHASE_UNSPECIFIED

    @property
    def only_prefills(self) -> bool:
        """Whether it computes prompts for decode servers, and so gets no request to generate or to score."""
        return self.phase == wire.PHASE_PREFILL

    @property
    def unavailable(self) -> str:
        """Why no call to the server can make progress. Empty if calls can."""
        if self.lost:
            return self.lost
        # Behind an address that is not watched, the next connection may reach a server with the right model.
        if self.watched and self.mismatch:
            return self.mismatch
        return "It is asleep." if self.state and self.state.asleep else ""

    @property
    def problem(self) -> str:
        """The server's most serious problem, to show to the user. Empty if it has none."""
        reported = self.state.problem if self.state and time.monotonic() >= self._show_problem_from else ""
        return self.unavailable or self.failure or reported

    @property
    def generating(self) -> bool:
        return bool(self._calls) and not (self.unavailable or self.failure)

    @property
    def load_per_device(self) -> float:
        devices = self.state.devices if self.state else 0
        return self.load / max(devices, 1)

    def expect(self, expected: Expected | None) -> None:
        """Check the server's model against `expected`, now and whenever its state changes."""
        self._expected = expected
        self._update_mismatch()

    @property
    def must_describe_model(self) -> bool:
        """Whether each response must name its model, because the server has reported no state to check."""
        return self._expected is not None and self.state is None

    def check_model(self, model: wire.ModelIdentity) -> None:
        """Raise `UnusableReply` if `model`, which came with a reply, is not the expected one."""
        self._model = model
        self._update_mismatch()
        if self.mismatch:
            raise UnusableReply(self.mismatch)

    def _update_mismatch(self) -> None:
        if self._expected and self.state and self._model is None and not self._has_warned_of_unknown_model:
            self._has_warned_of_unknown_model = True
            log.warning("Server %s does not say which model it has, so that cannot be checked.", self.address)
        mismatch, is_final = self._compare_model()
        if self.watched and mismatch and mismatch != self.mismatch:
            if is_final:
                log.warning("Server %s is refused. %s", self.address, mismatch)
            else:
                log.info("Server %s waits for this run's trainer. %s", self.address, mismatch)
        self.mismatch = mismatch
        self.refusal = mismatch if is_final else ""

    def _compare_model(self) -> tuple[str, bool]:
        """Return what `Expected.mismatch` says of the server, whose description of its model may be any text."""
        if self._expected is None:
            return "", False
        try:
            mismatch, is_final = self._expected.mismatch(self._model, self.version)
        except (ValueError, AttributeError, RecursionError):
            return "Its description of its model cannot be read.", True
        return mismatch[:MAX_TEXT_LENGTH], is_final

    def has_version(self, required: Version | None) -> bool:
        """Return whether the server holds `required` or a later version.

        A server that is frozen or reports no state counts as holding it, and checks each request itself.
        """
        if not (required and self.state and self.version) or self.state.frozen:
            return True
        return self.version.satisfies(required)

    def _will_have_version(self, required: Version | None) -> bool:
        return not (self.unavailable or self.is_leaving) and (not self.lagging or self.has_version(required))

    def accepts(self, required: Version | None) -> bool:
        """Return whether to assign it a request. After a failure it gets one at a time, until it has answered one."""
        if self.failure and (self.load or time.monotonic() < self._backoff_until):
            return False
        return self._will_have_version(required)

    async def wait_for_version(self, required: Version | None) -> bool:
        """Wait until the server holds `required`. Returns False if the request should go to another server instead."""
        while self._will_have_version(required) and not self.has_version(required):
            await self._changed.wait()
        return self._will_have_version(required)

    def notify(self) -> None:
        """Make the requests in `wait_for_version` check the server again."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def watch(self) -> None:
        """Follow the server's state, and reconnect whenever the stream breaks."""
        was_disconnected = False
        while self.watched:
            try:
                async for state in self.stub.Watch(wire.WatchRequest(), metadata=self.metadata):  # type: ignore[attr-defined]
                    if was_disconnected:  # Its calls failed because of the disconnection, which is over.
                        self.failure = ""
                        was_disconnected = False
                    self._receive_state(_shortened(state))
            except grpc.aio.AioRpcError as error:
                was_disconnected = True
                self._was_evicted = False
                if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                    self.watched = False
                    self.state = self.version = None
                    self.lost = ""
                else:
                    self.lost = error.details() or error.code().name
                self.notify()
            await asyncio.sleep(REWATCH_SECONDS)

    def _receive_state(self, state: wire.ServerState) -> None:
        if self._was_evicted:  # It was only slow, not frozen.
            self.timeout_factor = min(2 * self.timeout_factor, MAX_TIMEOUT_FACTOR)
            self._was_evicted = False
        if self.state is None:
            self._show_problem_from = time.monotonic() + OLD_PROBLEM_SECONDS
        has_changed = self.lost or state != self.state
        self.state = state
        self.is_leaving = state.leaving
        self.seconds_silent = 0
        self.lost = ""
        if has_changed:
            self.version = from_wire(state.version)
            self._model = _model_in(state)
            self._update_mismatch()
            self.notify()

    @asynccontextmanager
    async def calling(self) -> AsyncIterator[None]:
        """Wrap one call to the server, and record its failure.

        The block ends without an exception if the call failed or was evicted, and should be tried again. An
        `AioRpcError` with INVALID_ARGUMENT is raised, since no server could answer that request.
        """
        now = time.time()
        follows_closely = self._busy_periods and now - self._busy_periods[-1][1] < MIN_PAUSE_SECONDS
        if not self._calls and not follows_closely:
            self._busy_periods.append([now, now])
        scope = asyncio.timeout(None)  # `evict` ends the call by making this expire.
        try:
            async with scope:
                self._calls.add(scope)
                yield
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise
            if LEAVING in tuple(error.trailing_metadata() or ()):
                self.record_leaving()
            self._record_failure(error.details() or error.code().name)
        except UnusableReply as error:
            self._record_failure(str(error))
        except TimeoutError:
            if not scope.expired():
                raise
        finally:
            self._calls.discard(scope)
            self._busy_periods[-1][1] = time.time()
        # Behind a load balancer, only a new connection can reach another server.
        if (self.failure or self.is_leaving) and not (self.watched or self._calls):
            self.is_leaving = False
            await self.close()

    def record_success(self) -> None:
        self.failure = ""
        self.failures = 0

    def record_leaving(self) -> None:
        self.is_leaving = True
        self.notify()

    def _record_failure(self, failure: str) -> None:
        if self.is_leaving:
            return
        now = time.monotonic()
        was_logged = self.failure or (self.watched and self.mismatch)
        if not was_logged and now >= self._next_failure_warning:
            log.warning("Server %s failed a request, which will be tried again: %s", self.address, failure)
            self._next_failure_warning = now + WARNING_SECONDS
        self._backoff_until = now + BACKOFF_SECONDS[min(self.failures, len(BACKOFF_SECONDS) - 1)]
        self.failure = failure
        self.failures += 1

    def evict(self) -> None:
        """End the server's running calls, so that their requests continue on other servers."""
        if self.is_leaving and self.seconds_silent < HAND_BACK_SECONDS:
            return
        running = [scope for scope in self._calls if not scope.expired()]
        if running and self.lost:
            self._was_evicted = True
            log.warning("Moving %d requests away from server %s. %s", len(running), self.name, self.lost)
        for scope in running:
            scope.reschedule(0)

    def take_busy(self) -> list[list[float]]:
        """Return and forget the periods in which the server had calls, each as [start, end] by the wall clock."""
        periods = list(self._busy_periods)
        self._busy_periods.clear()
        if self._calls:
            now = time.time()
            periods[-1][1] = now
            self._busy_periods.append([now, now])
        return periods

    def warn_of_context(self, context: int, asked: int) -> None:
        """Warn, once, that the server's context cut a response short."""
        if not self._has_warned_of_context:
            self._has_warned_of_context = True
            log.warning(
                f"Server {self.name} cut a response off at its context of {context} tokens, where the prompt and "
                f"max_new_tokens make {asked}. Raise its max_model_len, or set rollout.max_total_tokens to match."
            )

    async def close(self) -> None:
        """Close the channel. The next call opens a new one."""
        channel = self._channel
        self._channel = self._stub = None
        if channel:
            await channel.close()
