"""The logits to expect are those of a decoder in plain Flax: see `flax_decoder.py`."""

import json
import re
import tomllib
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import tomli_w

from bridge.convert.folders import convert
from bridge.convert.foreign import NeedsMapping
from bridge.convert.mapping import read_mapping
from bridge.errors import UserError
from tandem import cli
from tests.bridge.convert.flax_decoder import CONFIG, Style, random_decoder
from tests.support import models
from tests.support.tiers import repeat

TOKENS = [3, 11, 0, 7, 13, 5, 5, 9, 1, 12]
GUIDE = Path(__file__).parents[3] / "docs" / "guides" / "convert-a-flax-model.md"
QUERY, KEY, VALUE, OUTPUT = (f"model.layers.{{layer}}.self_attn.{name}_proj.weight" for name in "qkvo")
GATE, UP = (f"model.layers.{{layer}}.mlp.{name}_proj.weight" for name in ("gate", "up"))


class Saved:
    """A decoder's checkpoint, with Adam's state, and a folder that holds only its config."""

    def __init__(self, folder, style):
        self.variables, self.logits = random_decoder(style, TOKENS)
        self.source, self.model = str(folder / "checkpoint"), str(folder)
        state = {"step": 7, "params": self.variables, "opt_state": optax.adam(1).init(self.variables)}
        ocp.PyTreeCheckpointer().save(self.source, state)
        (folder / "config.json").write_text(json.dumps(CONFIG))
        self.draft_text = draft_of(self.source, self.model, folder / "out")

    @property
    def draft(self):
        return tomllib.loads(self.draft_text)

    def convert(self, folder, mapping, **options):
        (folder / "mapping.toml").write_text(mapping if isinstance(mapping, str) else tomli_w.dumps(mapping))
        convert(self.source, folder / "out", model=self.model, mapping=folder / "mapping.toml", **options)
        return folder / "out"

    def error(self, out):
        return np.abs(models.logits(models.reference(out), TOKENS) - self.logits).max()


def draft_of(source, model, target):
    with pytest.raises(NeedsMapping) as refusal:
        convert(str(source), target, model=str(model))
    return refusal.value.draft


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda **style: Saved(tmp_path_factory.mktemp("flax"), Style(**style)))


def open_values(mapping):
    return {(name, key) for name, rule in mapping["tensors"].items() for key, value in rule.items() if value == "?"}


def completed(draft, block="block_{layer}"):
    """The draft with the answers that a reader of the decoder's code would give."""
    answers = {
        (QUERY, "axes"): "embed (heads head_dim)",
        (OUTPUT, "axes"): "(heads head_dim) embed",
        (GATE, "from"): f"{block}.w2.kernel",
        (UP, "from"): f"{block}.w1.kernel",
    }
    for name, key in open_values(draft) & answers.keys():
        draft["tensors"][name][key] = answers[name, key]
    return draft | {"rope": "halves", "norm_scale": "w"}


def test_a_draft_leaves_open_square_matrices_unclear_names_and_conventions(saved, tmp_path):
    draft = saved().draft
    assert open_values(draft) == {(QUERY, "axes"), (OUTPUT, "axes"), (GATE, "from"), (UP, "from")}
    assert '# axes: "(heads head_dim) embed" or "embed (heads head_dim)"' in saved().draft_text
    with pytest.raises(UserError, match=r'"\?" for rope, norm_scale, axes of model.layers.{layer}.self_attn.q_proj'):
        saved().convert(tmp_path, saved().draft_text)
    assert not (tmp_path / "out").exists()


def test_a_completed_draft_computes_what_flax_did(saved, tmp_path):
    assert saved().error(saved().convert(tmp_path, completed(saved().draft))) < 1e-3


def test_stacked_layers_split_heads_and_other_conventions_compute_what_flax_did(saved, tmp_path):
    decoder = saved(scanned=True, adjacent_rope=True, offset_norms=True)
    assert open_values(decoder.draft) == {(GATE, "from"), (UP, "from")}
    mapping = completed(decoder.draft, "blocks") | {"rope": "pairs", "norm_scale": "1 + w"}
    assert decoder.error(decoder.convert(tmp_path, mapping)) < 1e-3


def test_slices_take_a_fused_matrix_apart(saved, tmp_path):
    decoder = saved(fused=True)
    mapping = completed(decoder.draft)
    for name, heads, start, stop in ((QUERY, "heads", 0, 32), (KEY, "kv_heads", 32, 48), (VALUE, "kv_heads", 48, 64)):
        rule = {"from": "block_{layer}.attention.qkv.kernel", "axes": f"embed ({heads} head_dim)"}
        mapping["tensors"][name] = rule | {"slice": [1, start, stop]}
    assert decoder.error(decoder.convert(tmp_path, mapping)) < 1e-3


@pytest.mark.parametrize(
    "mistake",
    [
        lambda mapping: mapping["tensors"][QUERY].update(axes="(heads head_dim) embed"),
        lambda mapping: mapping.update(rope="pairs"),
        repeat(lambda mapping: mapping.update(norm_scale="1 + w")),
    ],
)
def test_the_other_answer_to_an_open_value_is_another_model(saved, tmp_path, mistake):
    mistake(mapping := completed(saved().draft))
    assert saved().error(saved().convert(tmp_path, mapping)) > 0.1


def test_the_guides_draft_and_answers_are_those_of_the_command(saved, tmp_path, capsys):
    arguments, flags = cli.parse(
        ["convert-checkpoint", saved().source, str(tmp_path / "out"), "--model", saved().model]
    )
    with pytest.raises(UserError, match=r"does not use HuggingFace's names.* --mapping"):
        arguments.handler(arguments, flags)
    printed = capsys.readouterr().out
    assert tomllib.loads(printed) == saved().draft
    excerpt, answers = re.findall(r"```toml\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    assert set(excerpt.splitlines()) <= set(printed.splitlines())

    (tmp_path / "mapping.toml").write_text(answers)
    options = ["--model", saved().model, "--mapping", str(tmp_path / "mapping.toml"), "--subtree", "params"]
    arguments, flags = cli.parse(["convert-checkpoint", saved().source, str(tmp_path / "out"), *options])
    arguments.handler(arguments, flags)
    assert saved().error(tmp_path / "out") < 1e-3


def test_a_rule_for_one_tensor_takes_precedence(saved, tmp_path):
    mapping = completed(saved().draft)
    for name, array in ((GATE, "w1"), (UP, "w2")):
        mapping["tensors"][name.format(layer=1)] = {"from": f"block_1.{array}.kernel", "axes": "embed mlp"}
    weights, params = models.weights_of(saved().convert(tmp_path, mapping)), saved().variables["params"]
    np.testing.assert_array_equal(weights[GATE.format(layer=1)], params["block_1"]["w1"]["kernel"].T)
    np.testing.assert_array_equal(weights[GATE.format(layer=2)], params["block_2"]["w2"]["kernel"].T)


def test_an_unused_array_is_listed_and_refused_until_it_is_ignored(saved, tmp_path):
    gains = {"gains": {"table": np.ones((5, 7), np.float32)}}
    ocp.PyTreeCheckpointer().save(source := tmp_path / "more", saved().variables["params"] | gains)
    assert '#   "gains.table" [5, 7]' in draft_of(source, saved().model, tmp_path / "out")
    path = tmp_path / "mapping.toml"
    path.write_text(tomli_w.dumps(completed(saved().draft)))
    with pytest.raises(UserError, match=r"Unexpected: gains\.table"):
        convert(str(source), tmp_path / "out", model=saved().model, mapping=path)
    path.write_text(tomli_w.dumps(completed(saved().draft) | {"ignore": ["gains.*"]}))
    convert(str(source), tmp_path / "out", model=saved().model, mapping=path, dtype="bfloat16")
    assert {array.dtype for array in models.weights_of(tmp_path / "out").values()} == {np.dtype(ml_dtypes.bfloat16)}


def test_no_draft_mixes_two_copies_of_a_model(saved, tmp_path):
    ocp.PyTreeCheckpointer().save(tmp_path / "two", {"online": saved().variables, "ema": saved().variables})
    with pytest.raises(UserError, match=r"several copies of the model, in ema, online\. Choose one with --subtree"):
        convert(str(tmp_path / "two"), tmp_path / "out", model=saved().model)


def test_a_draft_leaves_open_which_of_two_equal_axes_stacks_the_layers(saved, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": 2}))
    arrays = {"embed": np.ones((20, 32)), "key": np.ones((2, 32, 2, 8)), "query": np.ones((2, 32, 4, 8))}
    ocp.PyTreeCheckpointer().save(tmp_path / "tree", arrays)
    rules = tomllib.loads(draft_of(tmp_path / "tree", tmp_path, tmp_path / "out"))["tensors"]
    assert rules[QUERY] == {"from": "query", "axes": "layers embed heads head_dim"}
    assert rules[KEY] == {"from": "key", "axes": "?"}
    assert rules[VALUE] == {"from": "?", "axes": "?"}


@pytest.mark.parametrize(
    "variant", ["qwen3-moe", "glm4", repeat("llama-biased"), repeat("glm4-moe"), repeat("mixtral"), repeat("gpt-oss")]
)
def test_whatever_a_draft_fills_in_for_transposed_huggingface_tensors_is_right(tmp_path, variant):
    weights = models.weights_of(models.write_model(tmp_path / "base", variant))
    ocp.PyTreeCheckpointer().save(tmp_path / "tree", {f"{name}_t": array.T.copy() for name, array in weights.items()})
    rules = tomllib.loads(draft_of(tmp_path / "tree", tmp_path / "base", tmp_path / "out"))["tensors"]
    assert all(rule["from"] in ("?", f"{name}_t") for name, rule in rules.items())
    assert sum(rule["from"] != "?" for rule in rules.values()) > 0.7 * len(rules)
    assert rules[KEY]["axes"] == "embed (kv_heads head_dim)"


def test_rope_is_reordered_only_within_the_rotated_features_and_towards_the_models_own_pairs(tmp_path):
    """GLM-4 pairs adjacent features, in the first 16 of each head's 32."""
    weights = models.weights_of(models.write_model(tmp_path / "base", "glm4"))
    halves = [*range(0, 16, 2), *range(1, 16, 2), *range(16, 32)]
    stored = {
        f"{name}_x": array.reshape(-1, 32, *array.shape[1:])[:, halves].reshape(array.shape)
        if re.search("[qk]_proj", name)
        else array
        for name, array in weights.items()
    }
    ocp.PyTreeCheckpointer().save(tmp_path / "tree", stored)
    mapping = tomllib.loads(draft_of(tmp_path / "tree", tmp_path / "base", tmp_path / "out"))
    square = {QUERY: "(heads head_dim) embed", OUTPUT: "embed (heads head_dim)"}
    square["model.layers.{layer}.mlp.down_proj.weight"] = "embed mlp"
    for name, rule in mapping["tensors"].items():
        rule.update({"from": f"{name}_x", "axes": square.get(name, rule["axes"])})
    (path := tmp_path / "mapping.toml").write_text(tomli_w.dumps(mapping | {"rope": "halves", "norm_scale": "w"}))
    convert(str(tmp_path / "tree"), tmp_path / "out", model=str(tmp_path / "base"), mapping=path)
    np.testing.assert_equal(models.weights_of(tmp_path / "out"), weights)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (KEY, {"axes": "(kv_heads head_dim) embed"}, r"key.kernel is \[32, 16\] instead of \[16, 32\]"),
        (KEY, {"axes": "embed heads"}, "must name each of kv_heads, head_dim, embed once"),
        (KEY, {"axes": "embed (kv_heads head_dim"}, "names and groups of names"),
        (KEY, {"axes": "layers embed (kv_heads head_dim)"}, "both {layer} in the array's name and layers"),
        (KEY, {"from": "block_{layer}.attention.value.kernel"}, "both .*k_proj.* and .*v_proj.* from the same values"),
        (KEY, {"from": "block_0.attention.key.kernel"}, "both model.layers.0.* and model.layers.1"),
        (KEY, {"from": "block_{layer}.k"}, "Missing: block_0.k.* Unexpected: block_0.attention.key.kernel"),
        (KEY, {"slice": [1, 0, 8]}, r"does not leave the shape \[32, 16\]"),
        (KEY, {"slice": [2, 0, 16]}, "does not leave the shape"),
        (KEY, {"slice": [1, 8, 24]}, r"is \[32, 16\] instead of \[32, 24\]"),
        (KEY, {"transpose": True}, "transpose: Extra inputs"),
        (KEY, None, "no rule for .*k_proj"),
        ("lm_head.weights", {"from": "a", "axes": "b"}, r"no such tensor\. Did you mean lm_head\.weight\?"),
        ("model.embed_tokens.weight", {"from": "wte"}, "embedding from wte, but .* has no such array"),
    ],
)
def test_a_wrong_rule_is_refused_before_anything_is_written(saved, tmp_path, name, change, message):
    mapping = completed(saved().draft)
    rule = mapping["tensors"].pop(name, {})
    if change:
        mapping["tensors"][name] = rule | change
    with pytest.raises(UserError, match=message):
        saved().convert(tmp_path, mapping)
    assert [path.name for path in tmp_path.iterdir()] == ["mapping.toml"]


@pytest.mark.parametrize(("text", "message"), [("rope = ", "Cannot read the mapping"), ("", "rope: Field required")])
def test_a_file_that_is_no_mapping_is_refused(saved, tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        saved().convert(tmp_path, text)


def test_a_mapping_may_start_with_a_byte_order_mark(tmp_path):
    (tmp_path / "mapping.toml").write_text('rope = "pairs"\nnorm_scale = "w"\n[tensors]\n', encoding="utf-8-sig")
    assert read_mapping(tmp_path / "mapping.toml").rope == "pairs"
