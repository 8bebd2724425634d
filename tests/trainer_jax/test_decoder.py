import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bridge.architecture import read_architecture
from bridge.huggingface import ModelFolder, locate
from bridge.names import parameter_table
from tests import models
from trainer_jax.algorithms import AlgorithmSettings
from trainer_jax.decoder import Decoder
from trainer_jax.precision import Precision
from trainer_jax.settings import TrainerSettings
from trainer_jax.sharding import make_mesh
from trainer_jax.trainer import Recipe, Trainer

EXACT = Precision("bfloat16", "float32")


def load(folder):
    return Trainer(ModelFolder(folder), Recipe(TrainerSettings(mesh={"fsdp": 1}), AlgorithmSettings(), EXACT))


def packed_logits(trainer, *sequences):
    """The logits of each sequence, all of them computed in one row."""
    lengths = [len(sequence) for sequence in sequences]
    tokens, positions = np.concatenate(sequences), np.concatenate([np.arange(n) for n in lengths])
    segments = np.repeat(np.arange(1, len(lengths) + 1), lengths)

    @jax.jit
    def forward(params):
        decoder = trainer.decoder(params, {})
        return decoder.logits(decoder(tokens[None], positions[None], segments[None], np.zeros_like(segments)[None]))

    return np.split(np.asarray(forward(trainer.policy.params))[0], np.cumsum(lengths)[:-1])


def random_tokens(*lengths):
    return [np.random.default_rng(length).integers(models.VOCABULARY, size=length) for length in lengths]


@pytest.mark.parametrize("variant", models.VARIANTS)
def test_logits_match_transformers_alone_and_packed(tiny, variant):
    trainer, reference, sequences = load(tiny(variant)), models.reference(tiny(variant)), random_tokens(7, 300, 256)
    expected = [models.logits(reference, sequence) for sequence in sequences]
    np.testing.assert_allclose(packed_logits(trainer, sequences[1])[0], expected[1], atol=1e-4, rtol=0)
    for ours, theirs in zip(packed_logits(trainer, *sequences), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def test_the_rope_spelling_of_transformers_4_gives_the_same_model(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen2-yarn"), tmp_path / "old")
    scaling = {"type": "yarn", "factor": 4.0, **models.ORIGINAL}
    models.edit_config(folder, drop=["rope_parameters"], rope_theta=777.0, rope_scaling=scaling)
    [tokens] = random_tokens(256)
    [ours] = packed_logits(load(folder), tokens)
    np.testing.assert_allclose(ours, models.logits(models.reference(folder), tokens), atol=1e-4, rtol=0)
    assert abs(ours - models.logits(models.reference(tiny("qwen2-yarn")), tokens)).max() > 0.1


def test_chunked_log_probs_are_the_log_softmax_at_the_temperature(tiny):
    trainer, [tokens] = load(tiny()), random_tokens(301)  # More than one chunk, and no multiple of it.
    decoder, zeros = trainer.decoder(trainer.policy.params, {}), np.zeros((1, 300), int)
    ours, _ = decoder.log_probs(decoder(tokens[None, :-1], np.arange(300)[None], zeros, zeros), tokens[None, 1:], 0.6)
    theirs = models.response_log_probs(models.reference(tiny()), tokens, 300, 0.6).detach()
    np.testing.assert_allclose(ours[0], theirs, atol=1e-4, rtol=0)


def test_the_compiled_head_needs_no_memory_for_tokens_times_vocabulary(tiny):
    vocabulary = 32768
    model = read_architecture(ModelFolder(tiny()).config | {"vocab_size": vocabulary})
    params = {row.name: jax.ShapeDtypeStruct(row.shape, jnp.float32) for row in parameter_table(model)}
    mesh = make_mesh(TrainerSettings(mesh={"fsdp": 1}), model)

    def total(params, hidden):
        return sum(
            Decoder(params, {}, model, EXACT, mesh).log_probs(hidden, jnp.zeros(hidden.shape[:2], int), 1.0, True)
        ).sum()

    def scratch_bytes(tokens):
        hidden = jax.ShapeDtypeStruct((1, tokens, model.hidden_size), jnp.float32)
        return jax.jit(jax.grad(total, (0, 1))).lower(params, hidden).compile().memory_analysis().temp_size_in_bytes

    full_logits = (16384 - 1024) * vocabulary * 4
    assert scratch_bytes(16384) - scratch_bytes(1024) < full_logits / 50


def test_a_pretrained_model_gives_the_probabilities_of_transformers():
    folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = models.transformers.AutoTokenizer.from_pretrained(folder)
    text = " ".join(f"Shelf {shelf} holds {shelf * 7 % 31} jars of honey." for shelf in range(30))
    tokens = np.array(tokenizer.encode(text)[:256])
    assert len(tokens) == 256
    [ours], theirs = packed_logits(load(folder), tokens), models.logits(models.reference(folder), tokens)
    np.testing.assert_allclose(jax.nn.softmax(ours), jax.nn.softmax(theirs), atol=1e-4, rtol=0)
