"""Small random models with a vision tower, as the hub has them. Each wraps one of the text variants."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

PROCESSOR = {"preprocessor_config.json": '{"patch_size": 4}', "video_preprocessor_config.json": '{"fps": 2}'}
_SIZES = {"hidden_size": 32, "intermediate_size": 32}
_LAYERS = _SIZES | {"num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
_QWEN = {
    "vision_config": _SIZES | {"depth": 1, "num_heads": 2, "patch_size": 4, "num_position_embeddings": 16},
    **{"image_token_id": 60, "video_token_id": 61, "vision_start_token_id": 62, "vision_end_token_id": 63},
}
# By the text model's type: what the outer config has besides `text_config`.
OUTER = {
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN,
    "gemma3_text": {"vision_config": _LAYERS | {"image_size": 8}, "mm_tokens_per_image": 4, "image_token_index": 60},
    "gemma4_text": {
        "vision_config": _LAYERS | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
        **{"image_token_id": 60, "video_token_id": 61, "audio_token_id": 62},
    },
}


def tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def with_tower(text_folder, folder, **saving):
    """Write the model in `text_folder` with a tower and a processor's files. Qwen's also gets a multi-token layer."""
    language_model = transformers.AutoModelForCausalLM.from_pretrained(text_folder)
    text = language_model.config.to_dict()
    is_qwen = text["model_type"].startswith("qwen")
    if is_qwen:
        third = int(text["head_dim"] * text["rope_parameters"]["partial_rotary_factor"]) // 6
        rest = int(text["head_dim"] * text["rope_parameters"]["partial_rotary_factor"]) // 2 - 2 * third
        text["rope_parameters"] |= {"mrope_section": [rest, third, third], "mrope_interleaved": True}
        text["mtp_num_hidden_layers"] = 1
    outer = json.loads(json.dumps(OUTER[text["model_type"]])) | {"tie_word_embeddings": text["tie_word_embeddings"]}
    text["pad_token_id"] = 1
    del text["architectures"]
    config = transformers.AutoConfig.for_model(text["model_type"].removesuffix("_text"), text_config=text, **outer)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.model.language_model.load_state_dict(language_model.model.state_dict())
    model.lm_head.load_state_dict(language_model.lm_head.state_dict())
    model.save_pretrained(folder, **saving)
    for file in (*text_folder.glob("tokenizer*"), *text_folder.glob("*.jinja"), text_folder / "generation_config.json"):
        shutil.copy(file, folder)
    for name, content in PROCESSOR.items():
        (folder / name).write_text(content)
    if is_qwen:
        layer = {name: -each for name, each in _multi_token_layer(text_folder).items()}
        save_file(tensors(folder) | layer, folder / "model.safetensors", {"format": "pt"})
    return folder


def _multi_token_layer(text_folder):
    """The first layer's MLP, under the names of a multi-token layer."""
    mlp = {
        name.partition("layers.0.")[2]: each for name, each in tensors(text_folder).items() if "layers.0.mlp" in name
    }
    return {f"mtp.layers.0.{name}": each for name, each in mlp.items()} | {
        "mtp.fc.weight": torch.randn(8, 16).bfloat16()
    }


def reference(folder):
    """The whole model in float32. Every tensor that it needs must be in the folder."""
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(folder, **options)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model
