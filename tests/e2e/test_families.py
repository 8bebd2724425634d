"""Each family learns on real vLLM, whose logprobs agree with the trainer's through every weight update."""

import json

import numpy as np
import pytest
from jax.nn import softmax

from bridge.hf.model_folder import ModelFolder
from bridge.models.architecture import read_architecture
from bridge.models.gated_delta import GatedDeltaNet
from tests.support import models
from tests.support.processes import Command, assert_learnt, read_lines, write_project
from tests.support.tiers import repeat

# They are longer than the windows and than a recurrent layer's chunk.
PROMPT_LENGTHS = range(67, 87, 2)


def train(folder, model, *flags):
    write_project(folder, model)
    random = np.random.default_rng(0)
    prompts = (" ".join(random.choice(list("abcdefghijklm"), length)) for length in PROMPT_LENGTHS)
    rows = ({"prompt": prompt, "label": 0} for prompt in prompts)
    (folder / "tasks.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    with Command(folder / "log", "run", "config.toml", "--trainer.tokens-per-microbatch", "256", *flags) as command:
        command.finish()
    return folder / "run"


def digit_probability(folder, prompt):
    probabilities = softmax(models.logits(models.reference(folder), prompt)[-1])
    return sum(probabilities[models.WORDS.index(digit)] for digit in "0123456789")


@pytest.mark.parametrize("variant", [models.FAMILIES[0], *map(repeat, models.FAMILIES[1:])])
def test_the_family_learns(tiny, tmp_path, variant):
    architecture = read_architecture(ModelFolder(tiny(variant)).config)
    # The random hybrids learn this task about half as fast as the others.
    steps = 32 if any(isinstance(layer.mixer, GatedDeltaNet) for layer in architecture.layers) else 16
    run = train(tmp_path, tiny(variant), "--trainer.steps", str(steps))
    assert_learnt(run, steps)
    if architecture.experts:
        assert all(line["routing_replayed"] == 1 for line in read_lines(run / "metrics.jsonl")[1:])

    # The export is what has learnt: in transformers too, it answers with a digit.
    sample = read_lines(run / "rollouts" / f"{steps}.jsonl")[0]
    prompt = sample["tokens"][: -sample["response_length"]]
    before, after = (digit_probability(folder, prompt) for folder in (tiny(variant), run / "model"))
    assert after > before + 0.3
