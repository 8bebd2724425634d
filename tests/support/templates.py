"""Chat templates for tests: those that TRL ships, small ones that behave as others do, and a tokenizer for any."""

from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

PUBLISHED = {path.stem: path for path in Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja")}

# Lists tools, but knows neither tool_calls nor the role tool. No token closes a turn: the next role's token does.
GLM4_0414 = (
    "[gMASK]{% if tools %}<|system|>{% for tool in tools %}{{ '\n' ~ tool.function | tojson }}{% endfor %}{% endif %}"
    "{% for m in messages %}{% if m.role in ['system', 'user', 'assistant'] or m.role == 'observation' %}"
    "<|{{ m.role }}|>{{ m.metadata ~ '\n' ~ m.content }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# As Mixtral-8x22B's: ids have nine characters, the plain turns must alternate, and the system's text is shown only
# if the last message is the user's.
MIXTRAL_WITH_TOOLS = (
    "{% set plain = namespace(count=0) %}{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}"
    "{% for m in messages if m.role != 'system' %}"
    "{% if m.tool_calls %}[TOOL_CALLS][{% for call in m.tool_calls %}"
    "{{ raise_exception('Nine!') if call.id | length != 9 }}{{ call.function | tojson }}{{ ', ' if not loop.last }}"
    "{% endfor %}]</s>"
    "{% elif m.role == 'tool' %}{{ raise_exception('Nine!') if m.tool_call_id | length != 9 }}"
    "[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]"
    "{% else %}{{ raise_exception('Alternate!') if (m.role == 'user') != (plain.count is even) }}"
    "{% set plain.count = plain.count + 1 %}{% if m.role == 'user' %}"
    "[INST]{{ messages[0].content ~ '\n\n' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endif %}{% endfor %}"
)


def _mistral(call, result, calls="EACH"):
    """As Mistral's from version 3 on: ids have nine characters, and reasoning is a part of the content."""
    each_call = (
        "{% for c in m.tool_calls %}{{ raise_exception('Nine!') if c.id | length != 9 }}" + call + "{% endfor %}"
    )
    return (
        "<s>{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{% if m.role == 'tool' %}[TOOL_RESULTS]" + result + "[/TOOL_RESULTS]"
        "{% elif m.role != 'assistant' %}[INST]{{ m.content }}[/INST]"
        "{% else %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ '[THINK]' ~ part.thinking ~ '[/THINK]' if part.type == 'thinking' else part.text }}{% endfor %}{% endif %}"
        "{% if m.tool_calls %}" + calls.replace("EACH", each_call) + "{% endif %}</s>{% endif %}{% endfor %}"
    )


MISTRAL_WITH_LIST = _mistral(
    "{{ dict(c.function, id=c.id) | tojson }}{{ ', ' if not loop.last }}",
    "{{ {'content': m.content, 'call_id': m.tool_call_id} | tojson }}",
    "[TOOL_CALLS][EACH]",
)
MISTRAL_WITH_IDS = _mistral(
    "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}",
    "{{ m.tool_call_id }}[TOOL_CONTENT]{{ m.content }}",
)
# As SmolLM3's: it asks for calls in the Hermes form, but writes neither calls nor reasoning.
SMOLLM3 = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }} Call one inside <tool_call> tags.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As Moonlight's: it knows only the three plain roles.
MOONLIGHT = (
    "{% for m in messages if m.role != 'tool' %}<|im_{{ m.role }}|>{{ m.role }}<|im_middle|>{{ m.content }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
)
WRITTEN = {
    "glm4_0414": GLM4_0414,
    "mixtral_with_tools": MIXTRAL_WITH_TOOLS,
    "mistral_with_list": MISTRAL_WITH_LIST,
    "mistral_with_ids": MISTRAL_WITH_IDS,
    "smollm3": SMOLLM3,
    "moonlight": MOONLIGHT,
}
SPECIAL = [
    *("<|im_start|>", "<|im_end|>", "<|endoftext|>"),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"),
    *("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
    *("[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
]
# Further special tokens, for the templates whose names start so.
FAMILY_SPECIAL = {
    "gptoss": ["<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>", "<|call|>", "<|return|>"],
    "gemma3": ["<start_of_turn>", "<end_of_turn>"],
    "gemma4": [
        *("<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>", '<|"|>', "<|tool>", "<tool|>"),
        *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
    ],
    "mistral": ["[THINK]", "[/THINK]", "[ARGS]", "[CALL_ID]", "[TOOL_CONTENT]"],
    "deepseek": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
}


def tokenizer_with(template):
    """A token for each byte, so that any text decodes to itself. `template` is a name, or else a template's source."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: token for token, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    source = PUBLISHED[template].read_text() if template in PUBLISHED else WRITTEN.get(template, template)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=source, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    for family, special in FAMILY_SPECIAL.items():
        tokenizer.add_tokens(special if template.startswith(family) else [], special_tokens=True)
    return tokenizer
