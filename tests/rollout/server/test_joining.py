"""Which trainer a server joins and how, and what a real process listens on."""

from contextlib import ExitStack

import pytest

from bridge import WEIGHTS_SEQ_NO, WeightStore
from bridge.errors import UserError
from bridge.hf.model_folder import ModelFolder
from bridge.net.rpc import Server
from bridge.transfer.service import WeightService
from bridge.versions import Version
from rollout import event_loop
from rollout.client.pool import ServerPool
from rollout.context import request_context
from rollout.server.joining import choose_trainer, is_outbound
from rollout.server.settings import ServeSettings
from tests.support import light_server
from tests.support.certificates import tls_environment
from tests.support.processes import Command


@pytest.mark.parametrize(
    ("settings", "trainer", "outbound"),
    [
        ({}, "a:1", True),
        ({"trainer": "b:2"}, "b:2", True),
        ({"weights": "folder"}, None, True),
        ({"listen": "127.0.0.1:0"}, "a:1", False),
        ({"listen": "0.0.0.0:3"}, None, False),
        ({"listen": "0.0.0.0:3", "advertise": "c:3"}, "a:1", False),
        ({"http": "127.0.0.1:8"}, None, True),
        ({"http": "127.0.0.1:8", "listen": "127.0.0.1:3"}, None, False),
        ({"http": "127.0.0.1:8", "trainer": "a:1"}, "a:1", True),
        ({"http": "127.0.0.1:8", "listen": "0.0.0.0:3", "advertise": "c:3"}, "a:1", False),
    ],
)
def test_the_flags_decide_whether_a_server_joins_and_who_dials(settings, trainer, outbound):
    settings = ServeSettings(**{"weights": "a:1"} | settings)
    assert (choose_trainer(settings), is_outbound(settings)) == (trainer, outbound)


def test_an_address_that_no_trainer_can_dial_is_refused():
    with pytest.raises(UserError, match="leave out --listen"):
        choose_trainer(ServeSettings(trainer="a:1", listen="0.0.0.0:3"))


@pytest.mark.slow
@pytest.mark.parametrize("has_key", [False, pytest.param(True, marks=pytest.mark.matrix)])
def test_a_process_takes_work_under_tls_and_the_token_and_listens_on_nothing_beyond_loopback(
    tiny, tmp_path, monkeypatch, has_key
):
    for name, value in (tls_environment(tmp_path / "tls") | {"TANDEM_TOKEN": "secret"}).items():
        monkeypatch.setenv(name, value)
    model, store, pool = ModelFolder(str(tiny())), WeightStore(), ServerPool(timeout=600)
    store.push({WEIGHTS_SEQ_NO: 3, "weights": {name: model.read(name) for name in model.shapes}}, config=model.config)
    with ExitStack() as stack:
        trainer = stack.enter_context(Server("127.0.0.1:0", WeightService(store).as_services() | pool.as_services()))
        without_key = {} if has_key else {"TANDEM_TLS_CERT": "", "TANDEM_TLS_KEY": ""}
        words = ["serve", tiny(), "--weights", trainer.address]
        program = light_server.write_program(tmp_path)
        command = stack.enter_context(Command(tmp_path / "log", *words, program=program, **without_key))
        command.wait_for("Taking work from")
        with request_context(version=Version(store.lineage, 3)):
            generation = event_loop.submit(pool.generate([1], {"max_new_tokens": 2})).result(120)
        assert [span.version for span in generation.weight_versions] == [3]
        listening = [each.laddr.ip for each in command.process.net_connections() if each.status == "LISTEN"]
        assert [ip.removeprefix("::ffff:") for ip in listening] == ["127.0.0.1"] * has_key
        command.process.terminate()
        assert "Traceback" not in command.finish()
