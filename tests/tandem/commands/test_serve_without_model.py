"""`tandem serve` without MODEL, with a stand-in for vLLM, joins the commands that have no trainer."""

import re
import shlex

import pytest

from tests.support import light_server
from tests.support.processes import Command, free_address, write_project
from tests.support.tiers import repeat


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eval", repeat("eval of a model"), repeat("explore")])
def test_the_printed_command_joins(tiny, tmp_path, kind):
    config, address = write_project(tmp_path, tiny()), free_address()
    arguments = {
        "eval": ["eval", config, "--weights.listen", address],
        "eval of a model": ["eval", config, tiny(), "--weights.listen", address],
        "explore": ["explore", config, "--trainer.steps", 1],
    }[kind]
    with Command(tmp_path / "command.log", *arguments, "--server.count", 0) as command:
        command.wait_for("tandem serve --weights")
        _, *words = shlex.split(re.search("To add a server on this machine run: (.+)", command.output)[1])
        program = light_server.write_program(tmp_path)
        with Command(tmp_path / "server.log", *words, program=program, XDG_CACHE_HOME=str(tmp_path)) as server:
            server.wait_for("Taking work")
            command.finish()
            server.process.terminate()
            server.finish()
    kinds = {path.name.partition("-")[0] for path in (tmp_path / "tandem" / "models").iterdir()}
    assert kinds == ({"file", "weights"} if kind == "eval of a model" else {"file"})
