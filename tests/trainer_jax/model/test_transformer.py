import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import nnx

from bridge.hf.model_folder import ModelFolder, locate
from bridge.models.architecture import read_architecture
from tests.support import models
from tests.support.algorithm_formulas import assert_same, gradient_of
from tests.support.transformer import as_in_transformers, load_model, runtime_on
from trainer_jax.engine.loading import load_weights
from trainer_jax.model.scans import REMAT
from trainer_jax.model.transformer import Transformer
from trainer_jax.model.weights import ADDED, EVERYTHING, NOTHING, to_flat
from trainer_jax.packing import Item, Microbatch, pack
from trainer_jax.settings import LoraSettings

PERIODIC = "qwen3-moe-periodic"


def one_row(architecture, *sequences):
    """Make a micro-batch in which the sequences lie end to end, and every token is trained."""
    lengths = [len(sequence) for sequence in sequences]
    tokens = np.concatenate(sequences)[None]
    experts = None
    if architecture.experts:
        experts = np.full((*tokens.shape, architecture.num_hidden_layers, architecture.experts.per_token), -1)
    positions = np.concatenate([np.arange(length) for length in lengths])[None]
    ends = np.repeat(np.cumsum(lengths), lengths)[None]
    parents = np.where(positions, np.arange(tokens.size) - 1, -1)
    return Microbatch(tokens, positions, ends, tokens, {"mask": np.ones(tokens.shape)}, experts, parents)


def packed_logits(model, *sequences):
    """Return the logits of each sequence, all of them computed in one row."""
    batch = one_row(model.architecture, *sequences)
    graphdef, *states = model.split()

    @jax.jit
    def forward(*states):
        model = nnx.merge(graphdef, *states)
        hidden = model.run_layers(batch).x
        logits = model.normalise(hidden) @ model.head_matrix().T
        cap = model.architecture.logit_cap
        return cap * jax.numpy.tanh(logits / cap) if cap else logits

    borders = np.cumsum([len(sequence) for sequence in sequences])
    return np.split(np.asarray(forward(*states))[0], borders[:-1])


def random_tokens(*lengths):
    return [np.random.default_rng(length).integers(models.VOCABULARY, size=length) for length in lengths]


@pytest.mark.parametrize("variant", models.VARIANTS)
def test_logits_match_transformers_alone_and_packed(tiny, variant):
    model, reference, sequences = load_model(tiny(variant)), models.reference(tiny(variant)), random_tokens(7, 300, 256)
    expected = [models.logits(reference, sequence) for sequence in sequences]
    np.testing.assert_allclose(packed_logits(model, sequences[1])[0], expected[1], atol=1e-4, rtol=0)
    for ours, theirs in zip(packed_logits(model, *sequences), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def test_the_rope_spelling_of_transformers_4_gives_the_same_model(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen2-yarn"), tmp_path / "old")
    scaling = {"type": "yarn", "factor": 4.0, **models.ORIGINAL}
    models.edit_config(folder, drop=["rope_parameters"], rope_theta=777.0, rope_scaling=scaling)
    [tokens] = random_tokens(256)
    [ours] = packed_logits(load_model(folder), tokens)
    np.testing.assert_allclose(ours, models.logits(models.reference(folder), tokens), atol=1e-4, rtol=0)
    assert abs(ours - models.logits(models.reference(tiny("qwen2-yarn")), tokens)).max() > 0.1


def test_chunked_log_probs_are_the_log_softmax_at_the_temperature(tiny):
    model, [tokens] = load_model(tiny()), random_tokens(301)
    inputs = tokens[:-1], np.arange(300), np.full(300, 300), tokens[1:]
    batch = Microbatch(*(each[None] for each in inputs), {"mask": np.ones((1, 300))})
    ours, _ = model.log_probs(batch, 0.6).by_token
    theirs = models.response_log_probs(models.reference(tiny()), tokens, 300, 0.6).detach()
    np.testing.assert_allclose(ours[0], theirs, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_pretrained_model_gives_the_probabilities_of_transformers():
    folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = models.transformers.AutoTokenizer.from_pretrained(folder)
    text = " ".join(f"Shelf {shelf} holds {shelf * 7 % 31} jars of honey." for shelf in range(30))
    tokens = np.array(tokenizer.encode(text)[:256])
    assert len(tokens) == 256
    [ours], theirs = packed_logits(load_model(folder), tokens), models.logits(models.reference(folder), tokens)
    np.testing.assert_allclose(jax.nn.softmax(ours), jax.nn.softmax(theirs), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_alternating_dense_and_sparse_layers_have_the_gradient_of_transformers(tiny):
    """Each layer replays a routing of its own, so that a layer which took another's would show."""
    folder = tiny(PERIODIC)
    model = load_model(folder, runtime_on(1, 2, 1, 1))
    random = np.random.default_rng(0)
    items = [
        Item(tokens.tolist(), {"mask": np.ones(20)}, experts=random.random((len(tokens) - 1, 7, 8)).argsort()[..., :3])
        for tokens in random_tokens(30, 50)
    ]
    [(batch, _)] = pack(items, 2, 64, ["mask"], routing=(7, 3))
    graphdef, trained, frozen = model.split()

    def total(trained):
        scores = nnx.merge(graphdef, trained, frozen).log_probs(batch, 1.0)
        return scores.by_token[0].sum(), scores.sums["load"]

    (found, load), gradient = jax.jit(jax.value_and_grad(total, has_aux=True))(trained)

    reference = models.reference(folder)
    samples = [SimpleNamespace(tokens=item.tokens, rollout_routed_experts=item.experts) for item in items]
    with models.routed_as(reference, samples):
        expected = sum(models.response_log_probs(reference, item.tokens, 20).sum() for item in items)
    assert found == pytest.approx(expected.item(), rel=1e-5)
    assert_same(as_in_transformers(to_flat(gradient), folder), gradient_of(expected, reference))
    chosen = np.concatenate([item.experts[-20:] for item in items])
    np.testing.assert_array_equal(load, [np.bincount(chosen[:, layer].ravel(), minlength=8) for layer in (2, 5)])


@pytest.mark.parametrize(
    ("variant", "fields"),
    [(PERIODIC, {"decoder_sparse_step": 2}), ("qwen3.5-moe", {"layer_types": None, "full_attention_interval": 2})],
)
def test_the_program_does_not_grow_with_depth_when_kinds_of_layer_alternate(tiny, variant, fields):
    def products(depth):
        config = ModelFolder(tiny(variant)).config | fields | {"num_hidden_layers": depth}
        model = Transformer(read_architecture(config), runtime_on(), EVERYTHING)
        batch = one_row(model.architecture, np.arange(8))
        graphdef, *states = model.split()
        forward = jax.jit(lambda *states: nnx.merge(graphdef, *states).log_probs(batch, 1.0))
        return forward.lower(*states).as_text().count("dot_general")

    assert products(48) == products(4) > 10


@pytest.mark.slow
def test_layers_with_a_window_and_without_share_their_stacks_and_match_transformers(tiny, tmp_path):
    model = load_model(tiny("qwen2"))
    first, second = model.architecture.layers
    architecture = model.architecture.model_copy(update={"layers": (first.model_copy(update={"window": 5}), second)})
    windowed = Transformer(architecture, model.runtime, EVERYTHING)
    windowed.trained.update(model.trained)

    folder = shutil.copytree(tiny("qwen2"), tmp_path / "windowed")
    layer_types = ["sliding_attention", "full_attention"]
    models.edit_config(folder, use_sliding_window=True, sliding_window=5, layer_types=layer_types)
    [tokens] = random_tokens(23)
    [ours] = packed_logits(windowed, tokens)
    np.testing.assert_allclose(ours, models.logits(models.reference(folder), tokens), atol=1e-4, rtol=0)
    assert abs(ours - models.logits(models.reference(tiny("qwen2")), tokens)).max() > 0.1


def test_a_filter_chooses_what_trains_and_the_rest_is_shared_with_the_base(tiny):
    folder = ModelFolder(tiny("qwen2"))
    architecture = read_architecture(folder.config)
    base = Transformer(architecture, runtime_on(), NOTHING)
    lora = LoraSettings(rank=2, targets=["q_proj"])
    critic = Transformer(architecture, base.runtime, ADDED, lora=lora, critic=True, base=base)
    _, trained, frozen = critic.split()
    assert list(base.trained) == []
    assert to_flat(trained).keys() == {"layers.query.lora_a", "layers.query.lora_b", "value_head.weight"}
    assert to_flat(frozen).keys() == base.frozen.keys() - {"head.weight"}

    # A state that was split off while the model was abstract follows what is loaded later.
    load_weights(base.frozen, folder, "bfloat16")
    assert all(array is base.frozen[name] and array.dtype == "bfloat16" for name, array in to_flat(frozen).items())


@pytest.mark.parametrize("remat", REMAT)
def test_no_device_keeps_the_gathered_weights_of_every_layer(tiny, remat):
    sizes = {"num_hidden_layers": 32, "hidden_size": 512, "intermediate_size": 2048}
    architecture = read_architecture(ModelFolder(tiny()).config | sizes)
    model = Transformer(architecture, runtime_on(1, 8, 1, 1, remat=lambda width: remat), EVERYTHING)
    graphdef, trained, frozen = model.split()
    batch = Microbatch(*np.ones((4, 8, 8), int), {"mask": np.ones((8, 8))})

    def total(trained):
        model = nnx.merge(graphdef, trained, frozen)
        return model.normalise(model.run_layers(batch).x).sum()

    layout = model.trained.layout
    shardings = {name: like.sharding for name, like in layout.items()}
    program = jax.jit(lambda trained: to_flat(jax.grad(total)(trained)), out_shardings=shardings).lower(trained)
    assert program.compile().memory_analysis().temp_size_in_bytes < sum(4 * like.size for like in layout.values()) / 4
