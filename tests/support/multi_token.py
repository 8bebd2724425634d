"""Small random models with a multi-token layer under the hub's names, and that layer in torch as vLLM computes it.

The layer's decoder layer and final norm are the last ones of a second random model, the donor.
"""

import copy
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file

from tests.support import models
from tests.support.towers import tensors, with_tower


class Names(NamedTuple):
    layer: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str


def _under(parent, *modules):
    return (f"{parent}.{module}.weight" for module in modules)


MIMO = Names(
    "model.mtp_layers.0",
    *_under("model.mtp_layers.0", "token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm"),
)
DEEPSEEK = Names("model.layers.3", *_under("model.layers.3", "enorm", "hnorm", "eh_proj", "shared_head.norm"))
QWEN = Names("mtp.layers.0", *_under("mtp", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"))
# For each of these models: the variant that is its policy, and its layer's names.
MODELS = {
    "mimo": ("qwen2", MIMO),
    "deepseek-v3": ("deepseek-v3", DEEPSEEK),
    "glm4-moe": ("glm4-moe", DEEPSEEK),
    "glm4-moe-lite": ("glm4-moe-lite", DEEPSEEK),
    "glm4-moe-blocks": ("glm4-moe-blocks", DEEPSEEK),
    "qwen3.5-moe-nested": ("qwen3.5-moe", QWEN),
    "qwen3-next": ("qwen3-next", QWEN),
}


def write_model(root, name):
    """Write the model to `root / "model"`, its policy alone to `root / "policy"`, and the donor to `root / "donor"`."""
    variant, names = MODELS[name]
    policy = models.write_model(root / "policy", variant)
    donor = tensors(models.write_model(root / "donor", variant, seed=1))
    config = transformers.AutoConfig.from_pretrained(policy)
    last, size = f"model.layers.{config.num_hidden_layers - 1}.", config.hidden_size
    layer = {f"{names.layer}.{key.removeprefix(last)}": each for key, each in donor.items() if key.startswith(last)}
    if name == "qwen3-next":  # vLLM gives it the kind of MLP that layer 0 has, which is dense in this variant.
        layer = {key: each for key, each in layer.items() if ".mlp." not in key}
        layer |= {key.replace("model.", "mtp."): each for key, each in donor.items() if "layers.0.mlp." in key}
    layer[names.final_norm] = donor["model.norm.weight"]
    layer[names.projection] = (0.1 * torch.randn(size, 2 * size)).bfloat16()
    for norm in (names.embedding_norm, names.hidden_norm):
        layer[norm] = (1 + 0.2 * torch.randn(size)).bfloat16()

    folder = root / "model"
    if name.endswith("nested"):
        with_tower(policy, folder)
    else:
        models.write_model(folder, variant)
    own = {key: each for key, each in tensors(folder).items() if not key.startswith("mtp.")}
    if name.endswith("nested"):  # `with_tower` has rounded these to bfloat16.
        decays = {key: each for key, each in tensors(policy).items() if key.endswith("A_log")}
        own |= {key.replace("model.layers.", "model.language_model.layers."): each for key, each in decays.items()}
    if names is DEEPSEEK:
        layer[f"{names.layer}.embed_tokens.weight"] = own["model.embed_tokens.weight"].clone()
        layer[f"{names.layer}.shared_head.head.weight"] = own["lm_head.weight"].clone()
    save_file(own | layer, folder / "model.safetensors", {"format": "pt"})
    if names is not QWEN:
        models.edit_config(folder, drop=["num_mtp_layers"], num_nextn_predict_layers=1)
    if names is MIMO:
        code = {"AutoConfig": "configuration_mimo.MiMoConfig", "AutoModelForCausalLM": "modeling_mimo.MiMoForCausalLM"}
        models.edit_config(folder, model_type="mimo", architectures=["MiMoForCausalLM"], auto_map=code)
        (folder / "configuration_mimo.py").write_text("raise SystemExit('The code of a model must not run.')\n")
    return folder


class Drafter(torch.nn.Module):
    """The multi-token layer of the model that `write_model` wrote to `root`."""

    def __init__(self, root, name):
        super().__init__()
        _, self.names = MODELS[name]
        self.policy = models.reference(root / "policy").requires_grad_(False)
        self.decoder = models.reference(root / "donor").model
        if name == "qwen3-next":
            self.decoder.layers[-1].mlp = self.decoder.layers[0].mlp
        self.decoder.layers = self.decoder.layers[-1:]
        self.decoder.config.num_hidden_layers = 1
        self.decoder.config.layer_types = ["full_attention"]
        stored = tensors(root / "model")
        self.embedding_norm, self.hidden_norm = copy.deepcopy(self.decoder.norm), copy.deepcopy(self.decoder.norm)
        self.embedding_norm.weight.data = stored[self.names.embedding_norm].float()
        self.hidden_norm.weight.data = stored[self.names.hidden_norm].float()
        self.projection = torch.nn.Parameter(stored[self.names.projection].float())

    def forward(self, tokens):
        """Return the logits for `tokens[2:]`."""
        ids = torch.tensor([tokens])
        before_norm = []
        with self.policy.model.norm.register_forward_pre_hook(lambda _, inputs: before_norm.extend(inputs)):
            after_norm = self.policy.model(ids[:, :-2], use_cache=False).last_hidden_state
        embeddings = self.policy.model.embed_tokens(ids[:, 1:-1])
        if self.names is not QWEN:
            embeddings[:, 0] = 0
        if self.names is MIMO:
            joined = torch.cat([self.hidden_norm(before_norm[0]), self.embedding_norm(embeddings)], -1)
        else:
            joined = torch.cat([self.embedding_norm(embeddings), self.hidden_norm(after_norm)], -1)
        hidden = self.decoder(inputs_embeds=joined @ self.projection.T, use_cache=False).last_hidden_state
        return self.policy.lm_head(hidden)[0]

    def in_checkpoint(self, gradient):
        """Rename what `gradient_of` gives for this module to the checkpoint's names. Experts stay fused."""
        around = {
            "embedding_norm.weight": self.names.embedding_norm,
            "hidden_norm.weight": self.names.hidden_norm,
            "projection": self.names.projection,
            "decoder.norm.weight": self.names.final_norm,
        }
        return {
            around.get(key, key.replace("decoder.layers.0", self.names.layer)): each for key, each in gradient.items()
        }
