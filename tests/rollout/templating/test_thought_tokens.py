"""Rewards find the answer of a model whose reasoning is marked by special tokens."""

import asyncio

import pytest

from rollout import Sample
from rollout.episodes.decoding import decode_response
from rollout.rewards.graders.thoughts import final_reply
from tests.support.templates import tokenizer_with

ANALYSIS = "<|channel|>analysis<|message|>Maybe 5."
FINAL = "<|channel|>final<|message|>6<|return|>"
BETWEEN = "<|end|><|start|>assistant"
GEMMA = "<|channel>thought\n"
CASES = [
    ("gptoss", "", ANALYSIS + BETWEEN + FINAL, "<think>Maybe 5.</think>6", "6"),
    ("gptoss", "", ANALYSIS + FINAL, "<think>Maybe 5.</think>6", "6"),
    ("gptoss", "", FINAL, "6", "6"),
    ("gptoss", "", ANALYSIS, "<think>Maybe 5.", ""),
    ("gptoss", "", ANALYSIS + BETWEEN, "<think>Maybe 5.</think>", ""),
    ("gptoss", "", ANALYSIS + "<|return|>", "<think>Maybe 5.", ""),
    ("gemma4_v5", "", f"{GEMMA}Maybe 5.<channel|>6<turn|>", "<think>\nMaybe 5.</think>6", "6"),
    ("gemma4_v5", "", f"{GEMMA}Maybe 5.", "<think>\nMaybe 5.", ""),
    ("gemma4_v5", GEMMA, "Maybe 5.<channel|>6<turn|>", "Maybe 5.</think>6", "6"),
    ("gemma4_v5", GEMMA, "Maybe 5.", "Maybe 5.", ""),
    ("gemma4_v10", "", "6<turn|>", "6", "6"),
    ("mistral_with_ids", "", "[THINK]Maybe 5.[/THINK]6</s>", "<think>Maybe 5.</think>6", "6"),
]


def sample_of(tokenizer, opening, reply):
    question = [{"role": "user", "content": "What is 2 times 3?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False) + opening
    return Sample(tokens=tokenizer.encode(prompt + reply), response_length=len(tokenizer.encode(reply)))


@pytest.mark.parametrize(("name", "opening", "reply", "response", "answer"), CASES)
def test_the_response_has_think_tags_and_graders_read_only_what_follows_them(name, opening, reply, response, answer):
    tokenizer = tokenizer_with(name)
    sample = sample_of(tokenizer, opening, reply)
    asyncio.run(decode_response(tokenizer, sample))
    assert (sample.response, final_reply(sample, tokenizer)) == (response, answer)


@pytest.mark.parametrize("skip_special_tokens", [True, False])
def test_graders_skip_the_reasoning_in_a_response_that_a_plugin_decoded(skip_special_tokens):
    tokenizer = tokenizer_with("gptoss")
    sample = sample_of(tokenizer, "", ANALYSIS + BETWEEN + FINAL)
    sample.response = tokenizer.decode(
        sample.tokens[-sample.response_length :], skip_special_tokens=skip_special_tokens
    )
    assert final_reply(sample, tokenizer) == "6"


def test_markup_that_is_spelt_with_ordinary_tokens_stays_text():
    tokenizer = tokenizer_with("gptoss")
    sample = sample_of(tokenizer, "", ANALYSIS)
    spelt = tokenizer.encode(BETWEEN + FINAL, split_special_tokens=True)
    sample.tokens += spelt
    sample.response_length += len(spelt)
    asyncio.run(decode_response(tokenizer, sample))
    assert (sample.response, final_reply(sample, tokenizer)) == (f"<think>Maybe 5.{BETWEEN}{FINAL}", "")
