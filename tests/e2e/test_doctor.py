"""`tandem doctor` on real vLLM. As everything in this folder, it finds a token and TLS in its environment."""

import re
import tempfile
from pathlib import Path

import pytest

from tests.e2e.conftest import TOKEN
from tests.support.partial_install import TRAINER, without
from tests.support.processes import Command
from tests.support.tiers import repeat


@pytest.mark.parametrize(
    ("hidden", "sides", "checks"),
    [
        ((), "The trainer and the server", ["training", "logprob gap", "weight update", "save and export"]),
        repeat(TRAINER, "The server alone", ["shared memory", "logprob gap", "weight update"]),
    ],
    ids=["both sides", "server alone"],
)
def test_the_doctor_passes_and_leaves_nothing_behind(tmp_path, hidden, sides, checks):
    with tempfile.TemporaryDirectory() as home:  # pytest's own folders are too deep for vLLM's sockets.
        environment = {"HOME": home, "TMPDIR": home, **without(hidden, tmp_path)}
        with Command(tmp_path / "log", "doctor", **environment) as doctor:
            output = doctor.finish()
            assert doctor.survivors() == []
        assert list(Path(home).rglob("*")) == []
    assert sides in output
    assert re.findall(r"^ok +(.*?):", output, re.MULTILINE)[-len(checks) :] == checks
    assert TOKEN not in output
