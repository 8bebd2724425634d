"""The table of supported families, by `model_type`. Each maker's module says how its configs become layer specs."""

from bridge.models.families import deepseek, gemma, glm, gpt_oss, llama, mimo, qwen

FAMILIES = {
    **llama.FAMILIES,
    **qwen.FAMILIES,
    **mimo.FAMILIES,
    **glm.FAMILIES,
    **deepseek.FAMILIES,
    **gemma.FAMILIES,
    **gpt_oss.FAMILIES,
}
