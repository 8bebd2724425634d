"""Says which of a version's tensors vLLM's drafter loads. The drafter is the model's multi-token layer."""

from collections.abc import Mapping
from typing import Any

from bridge.hf.expert_layouts import TensorPart, parts_of
from bridge.hf.tensor_names import architecture_of, is_multi_token
from bridge.models.multi_token import with_multi_token
from bridge.models.names import EMBEDDING, HEAD, Shape, prefixed


def drafter_parts(shapes: Mapping[str, Shape], config: Mapping[str, Any]) -> dict[str, TensorPart]:
    """Locate the drafter's tensors among a version's. There are none if the version lacks the multi-token layer.

    vLLM wants every reload to include the embedding and the head, and writes them into the policy's own, which the
    drafter shares. So they are always the policy's, and never the copies that DeepSeek and GLM store with the layer.
    """
    trained = with_multi_token(config)
    model = architecture_of(trained)
    if not (model and model.multi_token):
        return {}
    parts = parts_of(shapes, trained)
    own = {name: part for name, part in parts.items() if is_multi_token(name, config)}
    if not own:
        return {}
    layer = model.multi_token
    embedding = prefixed(EMBEDDING, model)
    names = {embedding: embedding, HEAD: HEAD}
    if layer.layout.follows_last_layer:
        names = {embedding: layer.module("embed_tokens.weight"), HEAD: layer.module("shared_head.head.weight")}
    if model.tie_word_embeddings:
        del names[HEAD]
    return own | {in_drafter: parts[in_policy] for in_policy, in_drafter in names.items()}
