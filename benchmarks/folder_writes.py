"""Counts the bytes that a trainer writes to a sync folder for fifty versions, at a learning rate of 1e-6.

The trainer is real, and the samples are scripted, so no server is needed. Each step is a policy-gradient update on
the quick start's task: one right answer and three wrong ones, with standardised advantages. With `--random`, the model
is a small one whose weights have a standard deviation of 0.02. Smaller weights change more often in bfloat16.
"""

import argparse
import json
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
from random_model import random_model
from transformers import AutoTokenizer

import tandem
from bridge.hf.model_folder import ModelFolder
from bridge.sync.weight_source import WeightSource
from rollout import Sample

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = Path(__file__).parents[1] / "examples" / "stock" / "train.jsonl"
VERSIONS = 50
REWARDS = np.array([1.0, 0, 0, 0])
SMALL = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
}


def groups(vocabulary):
    tokenizer, draws = AutoTokenizer.from_pretrained(MODEL), np.random.default_rng(0)
    advantages = (REWARDS - REWARDS.mean()) / REWARDS.std(ddof=1)
    for task in map(json.loads, TASKS.read_text().splitlines()):
        messages = [{"role": "user", "content": task["prompt"]}]
        prompt = tokenizer.encode(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        wrong = (int(task["label"]) + draws.integers(1, 100, size=3)) % 100
        responses = [tokenizer.encode(f"{answer}{tokenizer.eos_token}") for answer in (task["label"], *wrong)]
        yield [
            Sample(
                tokens=[token % vocabulary for token in prompt + response],
                response_length=len(response),
                group_index=0,
                advantage=float(advantage),
            )
            for response, advantage in zip(responses, advantages, strict=True)
        ]


def check_equal(weights, model):
    assert weights.keys() == model.shapes.keys()
    assert all(array.tobytes() == model.read(name).tobytes() for name, array in weights.items())


def measure(model, scratch):
    sync = scratch / "sync"
    # Every version is kept, so the folder's size at the end is all that was written.
    settings = {"folder": str(sync), "whole_every": VERSIONS, "keep": VERSIONS, "listen": "127.0.0.1:0"}
    changed = []
    with (
        tandem.Trainer(model, weights=settings, tokens_per_microbatch=128) as trainer,
        closing(WeightSource(str(sync), in_place=True)) as follower,
    ):
        batches = groups(ModelFolder(model).config["vocab_size"])
        trainer.publish()
        weights = follower.pull().weights
        while trainer.step < VERSIONS - 1:
            trainer.forward_backward(next(batches))
            trainer.optim_step(1e-6)
            trainer.publish()
            pulled = follower.pull()
            assert pulled.version.number == trainer.step
            counts = (weights[name].size if at is None else len(at) for name, at in pulled.changed.items())
            changed.append(sum(counts) / sum(array.size for array in weights.values()))
        exported = ModelFolder(trainer.export(scratch / "export"))
    check_equal(weights, exported)
    check_equal(WeightSource(str(sync)).pull().weights, exported)
    size = sum(array.nbytes for array in weights.values())
    written = sum(file.stat().st_size for file in sync.rglob("*") if file.is_file())
    deltas = [file.stat().st_size / size for file in sync.rglob("delta.bin")]
    print(f"The model has {size:,} bytes. A step changes {min(changed):.2%} to {max(changed):.2%} of its values.")
    print(f"The {len(deltas)} deltas each take {min(deltas):.2%} to {max(deltas):.2%} of the model's size.")
    print(f"{VERSIONS} versions cost {written:,} bytes, which is {written / size:.3f} models.")
    print("A follower and a late reader both have the bits of the trainer's export.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random", action="store_true")
    with tempfile.TemporaryDirectory() as scratch:
        measure(random_model(SMALL, Path(scratch)) if parser.parse_args().random else MODEL, Path(scratch))


if __name__ == "__main__":
    main()
