"""Small random models written by transformers, which is also the reference for what they compute."""

import json
import string
from contextlib import ExitStack, contextmanager
from functools import partial

import ml_dtypes  # noqa: F401 (safetensors reads bfloat16 through it)
import numpy as np
import torch
import transformers
from safetensors.numpy import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

WORDS = ["<s>", "</s>", "<end>", "<unk>", "<user>", "<assistant>", *string.ascii_lowercase, *string.digits]
BOS, EOS, END = 0, 1, 2
VOCABULARY = 64  # Padded beyond the tokenizer, as real models are.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %} <{{ m.role }}> {{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %} <assistant>{% endif %}{{ ' ' + suffix if suffix }}"
)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 128}
EXPERTS = {"num_hidden_layers": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
# transformers gives the latents' norms an epsilon of 1e-6, whatever the config says.
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 48, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8}
LATENT |= EXPERTS | {"rms_norm_eps": 1e-6, "first_k_dense_replace": 1, "n_routed_experts": 8, "topk_method": "noaux_tc"}
SLIDING, FULL = "sliding_attention", "full_attention"
WINDOW = {"sliding_window": 19, "pad_token_id": None}
GEMMA = WINDOW | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "head_dim": 32}
GEMMA |= {"final_logit_softcapping": 6.0}
LINEAR_IF_FULL = {FULL: {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0}, SLIDING: {"rope_theta": 300.0}}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
HYBRID_EXPERTS = HYBRID | EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 48}
VARIANTS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3 | ORIGINAL}),
    "qwen2": ("qwen2", {"tie_word_embeddings": False}),
    "qwen2-yarn": ("qwen2", {"tie_word_embeddings": True, "rope_parameters": YARN | ORIGINAL}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True, "head_dim": 64}),
    "qwen3-yarn": (
        "qwen3",
        {"head_dim": 32, "attention_bias": True, "rope_parameters": YARN | ORIGINAL | {"beta_fast": 8.0}},
    ),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID_EXPERTS),
    "qwen3.5-text": ("qwen3_5_text", HYBRID | {"tie_word_embeddings": True}),
    "qwen3-next": (
        "qwen3_next",
        HYBRID_EXPERTS | {"mlp_only_layers": [0], "linear_num_key_heads": 4, "linear_num_value_heads": 8},
    ),
    "glm4": ("glm4", {"head_dim": 32, "pad_token_id": None, "intermediate_size": 128}),
    "gpt-oss": (
        "gpt_oss",
        {"head_dim": 32, "sliding_window": 11, "num_local_experts": 8, "num_experts_per_tok": 3}
        | {"hidden_size": 96, "intermediate_size": 64}
        | {"rope_parameters": YARN | ORIGINAL | {"beta_fast": 8.0, "beta_slow": 1.0, "truncate": False}},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"num_experts": 8, "mlp_only_layers": [1], "intermediate_size": 128}),
    "glm4-moe": (
        "glm4_moe",
        EXPERTS
        | {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "n_shared_experts": 2}
        | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True, "rope_parameters": YARN | ORIGINAL},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        LATENT
        | {"q_lora_rank": None, "v_head_dim": 16, "scoring_func": "sigmoid", "n_group": 4, "topk_group": 2}
        | {"n_shared_experts": 2, "rope_parameters": YARN | ORIGINAL | {"mscale": 0.7, "mscale_all_dim": 1.3}},
    ),
    "glm4-moe-lite": ("glm4_moe_lite", LATENT | {"q_lora_rank": 40, "v_head_dim": 32}),
    "mistral": ("mistral", WINDOW | {"head_dim": 64}),
    "smollm3": ("smollm3", WINDOW | {"num_hidden_layers": 4, "no_rope_layer_interval": 2, "use_sliding_window": True}),
    "gemma3": ("gemma3_text", GEMMA | {"query_pre_attn_scalar": 48, "rope_parameters": LINEAR_IF_FULL}),
    "gemma4": (
        "gemma4_text",
        GEMMA
        | {"global_head_dim": 64, "num_global_key_value_heads": 2, "num_key_value_heads": 4, "attention_k_eq_v": True}
        | {"hidden_size_per_layer_input": 0},
    ),
    "gemma4-shared-kv": (
        "gemma4_text",
        GEMMA
        | {"num_hidden_layers": 7, "layer_types": [FULL, *[SLIDING, FULL] * 3], "num_kv_shared_layers": 4}
        | {"global_head_dim": 64, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCABULARY},
    ),
}
# The variants that each `test_families.py` runs. `make test` has only the first.
FAMILIES = [
    "qwen3.5-moe",
    "qwen3.5-text",
    "qwen3-next",
    "deepseek-v3",
    "glm4-moe-lite",
    "mistral",
    "smollm3",
    "gemma3",
    "gemma4",
    "gemma4-shared-kv",
    "gpt-oss",
]
# Its matrices are whole blocks of FP8, but for those of the dense layer's MLP.
BLOCKS = {"moe_intermediate_size": 128, "num_key_value_heads": 4, "n_routed_experts": 8, "n_group": 2, "topk_group": 1}
FOR_FP8 = {"glm4-moe-blocks": ("glm4_moe", VARIANTS["glm4-moe"][1] | BLOCKS)}
HYBRID_BLOCKS = {"moe_intermediate_size": 128, "num_key_value_heads": 4, "linear_key_head_dim": 64}
HYBRID_BLOCKS |= {"linear_num_value_heads": 4, "linear_value_head_dim": 32}
FOR_FP8["qwen3.5-moe-blocks"] = ("qwen3_5_moe_text", HYBRID_EXPERTS | HYBRID_BLOCKS)
GEMMA_BLOCKS = {"num_key_value_heads": 4, "intermediate_size": 128, "attention_k_eq_v": True}
FOR_FP8["gemma4-blocks"] = ("gemma4_text", VARIANTS["gemma4-shared-kv"][1] | GEMMA_BLOCKS)
# Its layers are two periods of dense, dense and sparse, and then one more dense layer.
PERIODS = {"num_hidden_layers": 7, "decoder_sparse_step": 3, "mlp_only_layers": [], "hidden_size": 32}
PERIODIC = {"qwen3-moe-periodic": ("qwen3_moe", VARIANTS["qwen3-moe"][1] | PERIODS)}


def random_model(variant, seed=0):
    family, fields = (VARIANTS | FOR_FP8 | PERIODIC)[variant]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(SIZES | fields)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("gate_up_proj_bias"):  # A few of gpt-oss's features then lie around the limits of its clamp.
            parameter.data[:, :4] = torch.tensor([7, 7, -1, -7])
        if parameter.ndim == 1 or name.endswith("_proj_bias"):  # Ones and zeros would hide a mix-up.
            parameter.data += 0.2 * torch.randn_like(parameter)
    if family == "gemma4_text":
        for layer in model.model.layers:
            layer.layer_scalar.uniform_(0.5, 1)
            layer.self_attn.q_norm.weight.data /= 4  # Nothing else scales the scores down.
    model = model.to(torch.bfloat16)
    for name, parameter in model.named_parameters():
        # These decay slowly enough that a state from the wrong chunk would show. Published models have them in float32.
        if name.endswith("A_log"):
            parameter.data = torch.linspace(-6, 0.5, len(parameter))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):  # As in published models, bfloat16 would not hold it.
            buffer.data = 8 + 0.05 * torch.randn(buffer.shape)
    return model


def write_model(folder, variant="llama", seed=0, **saving):
    random_model(variant, seed).save_pretrained(folder, **saving)
    # Only the stop tokens of this file may reach the sampler.
    leaks = {"do_sample": True, "top_k": 2, "top_p": 0.5, "temperature": 0.3, "repetition_penalty": 1.7}
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, END], **leaks}))
    words = Tokenizer(models.WordLevel({word: token for token, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    words.decoder = decoders.WordPiece(cleanup=False)
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE, **special).save_pretrained(
        folder
    )
    return folder


def weights_of(folder, seed=None):
    """The model's own, or with a seed, ones in which every tensor is far from those."""
    weights = {name: array for file in sorted(folder.glob("*.safetensors")) for name, array in load_file(file).items()}
    if seed is None:
        return weights
    random = np.random.default_rng(seed)
    return {name: (a + 0.05 * random.normal(size=a.shape)).astype(a.dtype) for name, a in sorted(weights.items())}


def edit_config(folder, drop=(), **fields):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in drop} | fields))


def reference(folder, weights=None):
    """The model in float32, with some of its tensors replaced by `weights`."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for name, array in (weights or {}).items():
        model.get_parameter(name).data.copy_(torch.from_numpy(array.astype(np.float32)))
    return model


def _routers(model):
    layers = enumerate(model.model.layers)
    return {number: layer.mlp.gate for number, layer in layers if hasattr(layer.mlp, "experts")}


def routing_of(model, tokens):
    """The experts that the model chooses, as [tokens, layers, per_token]. A dense layer has zeros."""
    chosen = np.zeros((len(tokens), len(model.model.layers), model.config.num_experts_per_tok), int)
    with ExitStack() as stack:
        for number, router in _routers(model).items():
            note = partial(lambda own, _, __, output: np.copyto(own, output[2].numpy()), chosen[:, number])
            stack.enter_context(router.register_forward_hook(note))
        logits(model, tokens)
    return chosen


@contextmanager
def routed_as(model, samples):
    """A Qwen3-MoE that is given a sample's tokens then uses that sample's experts, with its own gates."""
    by_tokens, current = {tuple(sample.tokens): sample.rollout_routed_experts for sample in samples}, []

    def force(number, router, _, output):
        scores, _, chosen = output
        if (given := current[-1]) is not None:
            chosen = torch.cat([torch.tensor(given[:, number].astype(int)), chosen[len(given) :]])
        gates = scores.softmax(-1).gather(1, chosen)
        return scores, gates / gates.sum(-1, keepdim=True) if router.norm_topk_prob else gates, chosen

    def look_up(_, inputs):
        current.append(by_tokens[tuple(inputs[0][0].tolist())])

    with ExitStack() as stack:
        stack.enter_context(model.register_forward_pre_hook(look_up))
        for number, router in _routers(model).items():
            stack.enter_context(router.register_forward_hook(partial(force, number)))
        yield


def logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([list(tokens)])).logits[0].numpy()


def response_log_probs(model, tokens, response_length, temperature=1.0):
    """A torch tensor that can be differentiated."""
    ids = torch.tensor(list(tokens))
    scores = (model(ids[None]).logits[0, :-1] / temperature).log_softmax(-1)
    return scores.gather(1, ids[1:, None])[len(ids) - 1 - response_length :, 0]
