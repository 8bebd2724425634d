"""Trainer and servers on the same GPUs. While one has the memory, the other's state waits on the host."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rollout import background
from rollout.experience import OnWait
from rollout.member import Member
from rollout.v1.rollout_pb2 import SleepRequest
from tandem.launcher import Launcher

if TYPE_CHECKING:
    from tandem.team import Team


async def _keep_asleep(member: Member, asleep: set[Member]) -> None:
    call: Any = member.stub.Sleep(SleepRequest(), metadata=member.metadata)
    try:
        async for _ in call:
            asleep.add(member)
    finally:
        asleep.discard(member)
        call.cancel()


@dataclass
class Turns:
    team: "Team"
    launcher: Launcher
    servers: Sequence[str]
    """The names of those that share."""

    @contextmanager
    def of_trainer(self, wait: OnWait) -> Iterator[None]:
        """A server that is starting again is waited for, since it would take the memory in the middle of the step."""
        if not self.servers:
            yield
            return
        asleep: set[Member] = set()
        calls: dict[Member, Future[None]] = {}
        with ExitStack() as stack:
            while True:
                wait("the servers that share the trainer's devices to sleep")
                members = [member for name, member in self.launcher.members().items() if name in self.servers]
                if len(members) == len(self.servers) and asleep.issuperset(members):
                    break
                for member in (each for each in members if each not in calls or calls[each].done()):
                    calls[member] = stack.enter_context(background.running(_keep_asleep(member, asleep)))
                time.sleep(0.02)
            self.team.move("device")
            yield
            self.team.move("pinned_host")
