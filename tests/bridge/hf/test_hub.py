"""What a user is told when a model cannot be downloaded. The hub's real client talks to imitations on loopback."""

import huggingface_hub
import pytest
from huggingface_hub import constants

from bridge.errors import UserError
from bridge.hf.model_folder import locate
from tests.support.hub import hub, refusing_proxy, set_proxy
from tests.support.processes import free_address

MODELS = {"some/model": {"config.json": b"{}"}}


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    def fetch(endpoint, name="some/model", **proxies):
        set_proxy(monkeypatch, **proxies)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        huggingface_hub.close_session()  # A session reads the proxy settings once.
        return locate(name)

    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    yield fetch
    huggingface_hub.close_session()


def test_a_gated_model_says_how_to_get_access_and_the_advice_works(fetch, monkeypatch):
    with hub("some/set", {}, MODELS, gated=True) as endpoint:
        with pytest.raises(UserError, match=f"is gated. Ask for access at {endpoint}/some/model.*`hf auth login`"):
            fetch(endpoint)
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        assert (fetch(endpoint) / "config.json").read_text() == "{}"


def test_an_unknown_model_may_be_a_private_one(fetch):
    with hub("some/set", {}, MODELS) as endpoint, pytest.raises(UserError, match=r"no model of that name.*hf auth"):
        fetch(endpoint, "other/name")


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_proxy_that_refuses_is_named_without_its_password(fetch, scheme):
    with refusing_proxy() as (proxy, asked), pytest.raises(UserError) as raised:
        fetch(f"{scheme}://127.0.0.1:1", **{f"{scheme}_proxy": proxy.replace("//", "//user:secret@")})
    assert asked
    assert f"the proxy {proxy.removeprefix('http://')}, which {scheme}_proxy names: 407 Proxy Auth" in str(raised.value)
    assert "secret" not in str(raised.value)


def test_a_proxy_that_is_down_is_named_unless_the_hub_bypasses_it(fetch):
    endpoint, proxy = f"https://{free_address()}", free_address()
    with pytest.raises(UserError, match=f"through the proxy {proxy}, .*refused"):
        fetch(endpoint, https_proxy=f"http://{proxy}")
    with pytest.raises(UserError, match=r"fetched from the hub: .*refused"):
        fetch(endpoint, https_proxy=f"http://{proxy}", no_proxy="127.0.0.1")


def test_shards_of_any_name_and_the_processors_files_are_downloaded(fetch):
    index = b'{"weight_map": {"a": "layers-0.safetensors"}}'
    wanted = {"model.safetensors.index.json": index, "layers-0.safetensors": b"0", "preprocessor_config.json": b"{}"}
    with hub("some/set", {}, {"some/model": wanted | {"consolidated.safetensors": b"1"}}) as endpoint:
        assert {file.name for file in fetch(endpoint).iterdir()} == wanted.keys()
