"""OpenAI's routes on a server that follows the weights, and agents that train on real vLLM."""

import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import openai
import pytest

from tests.e2e.conftest import TOKEN
from tests.support import models
from tests.support.models import weights_of
from tests.support.processes import Command, read_lines, write_project
from tests.support.tiers import repeat

HELLO = [{"role": "user", "content": "a b c"}]
AGENT = """
import anthropic, openai

async def agent(task, base_url, api_key):
    messages, said = [{"role": "user", "content": task["prompt"]}], ""
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(2):
            chunks = await client.chat.completions.create(model="gpt", messages=messages, stream=True, top_p=0.1)
            text = "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
            messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "x y"}]
            said += text
    if task["label"] % 2:  # Compacts its context.
        messages[0]["content"] = "z"
    async with anthropic.AsyncAnthropic(base_url=base_url, api_key=api_key) as client:
        reply = await client.messages.create(model="claude", max_tokens=99, messages=messages)
    return sum(map(str.isdigit, said + reply.content[0].text)) / 12
"""


@pytest.fixture
def http(certificates):
    with httpx2.Client(verify=ssl.create_default_context(cafile=certificates / "ca.pem"), timeout=300) as client:
        yield client


def connect(served, http):
    client = openai.OpenAI(base_url=served.url, api_key=TOKEN, http_client=http, max_retries=0)
    [model] = client.models.list()
    return client, model.id


def assert_completes_as(reference, client, name, prompt):
    more = {"return_token_ids": True, "ignore_eos": True}
    [choice] = client.completions.create(model=name, prompt=prompt, max_tokens=8, logprobs=0, extra_body=more).choices
    expected = models.response_log_probs(reference, [*prompt, *choice.token_ids], 8).detach()
    np.testing.assert_allclose(choice.logprobs.token_logprobs, expected, atol=2e-4, rtol=0)
    return choice


@pytest.mark.parametrize("served", ["qwen3", repeat("folder"), repeat("draining")], indirect=True)
def test_four_chat_clients_run_through_ten_updates(served, publish, http):
    (client, name), done = connect(served, http), threading.Event()

    def chat(stream):
        replies = []
        while not done.is_set():
            asked = {"model": name, "messages": HELLO, "max_tokens": 60, "extra_body": {"ignore_eos": True}}
            reply = client.chat.completions.create(**asked, stream=stream)
            [choice] = (list(reply)[-1] if stream else reply).choices
            assert (choice.finish_reason, choice.weight_versions[-1]["end"]) == ("length", 60)
            replies.append([span["version"] for span in choice.weight_versions])
        return replies

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(chat, stream) for stream in (False, True, False, True)]
        try:
            for seed in range(10):
                served.generate([1], version := publish(weights_of(served.model, seed)), max_new_tokens=1)
                time.sleep(0.05)
        finally:
            done.set()
        replies = [reply for each in clients for reply in each.result()]
    assert {f"{version.lineage}:{n}" for n in range(10)} <= {tag for reply in replies for tag in reply}
    assert (max(map(len, replies)) == 1) == ("--drain" in served.command.process.cmdline())


def test_completions_score_a_cached_prompt_as_a_cold_load_of_each_version(served, publish, http):
    client, name = connect(served, http)
    for seed in (1, 2):
        served.generate([1], version := publish(weights := weights_of(served.model, seed)))
        choice = assert_completes_as(models.reference(served.model, weights), client, name, [5, 6, 7, 8] * 50)
        assert choice.weight_versions == [{"version": f"{version.lineage}:{version.number}", "start": 0, "end": 8}]


@pytest.mark.parametrize(
    "options",
    [
        {"n": 2, "logprobs": True, "top_logprobs": 3},
        {"frequency_penalty": 1, "presence_penalty": 1, "logit_bias": {"7": 5}, "top_p": 0.5, "stop": ["a"]},
        {"extra_body": {"repetition_penalty": 1.3, "min_p": 0.1, "top_k": 3, "min_tokens": 2, "bad_words": ["b"]}},
        {"tools": [{"type": "function", "function": {"name": "look"}}]},
    ],
)
def test_the_usual_options_of_a_chat_are_answered(servers, http, options):
    client, name = connect(servers("qwen3"), http)
    reply = client.chat.completions.create(model=name, messages=HELLO, max_tokens=8, **options)
    assert (reply.model, len(reply.choices)) == ("policy", options.get("n", 1))


def test_every_route_but_health_needs_the_token_and_none_changes_the_engine(servers, http):
    served = servers("llama")
    root, key = served.url.removesuffix("/v1"), {"authorization": f"Bearer {TOKEN}"}
    offered = {"/v1/models": 405, "/v1/chat/completions": 400, "/v1/completions": 400}
    others = ["/tokenize", "/metrics", "/docs", "/openapi.json", "/invocations", "/pause", "/v1/load_lora_adapter"]
    for path, status in (offered | dict.fromkeys([*others, "/v1/chat/completions/batch"], 404)).items():
        statuses = [
            http.post(root + path, json={}, headers=h).status_code for h in ({}, {"authorization": "Bearer no"}, key)
        ]
        assert statuses == [401, 401, status], path
    assert http.get(f"{root}/health").status_code == 200
    client, name = connect(served, http)
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        client.completions.create(model=name, prompt=[3] * 600)


def test_an_agent_of_several_turns_learns_with_the_samplers_own_logprobs(servers, tmp_path):
    served = servers("qwen3")
    config = write_project(tmp_path, served.model)
    config.write_text(
        config.read_text().replace(
            'custom_rm_path = "reward.py:share_of_digits', 'agent_function_path = "agent.py:agent'
        )
    )
    (tmp_path / "agent.py").write_text(AGENT)
    with Command(tmp_path / "log", "train", config, "--weights.listen", served.source, "--trainer.steps", 6) as command:
        command.finish()
    _, *lines = read_lines(tmp_path / "run" / "metrics.jsonl")
    assert all(line["logprob_gap"] < 1e-3 and line["staleness"] == line["errors"] == 0 for line in lines)
    assert lines[-1]["reward"] > lines[0]["reward"] + 0.2
    samples = [each for step in range(1, 7) for each in read_lines(tmp_path / "run" / "rollouts" / f"{step}.jsonl")]
    for index in range(6 * 32):
        siblings = [sample for sample in samples if sample["rollout_id"] == index]
        assert len(siblings) == 1 + siblings[0]["label"] % 2
        assert 0 in siblings[0]["loss_mask"]
