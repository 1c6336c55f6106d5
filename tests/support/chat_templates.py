"""Small chat templates modelled on real ones, and a byte tokenizer with their special tokens."""

from megatron_fp4.chat import Tokenizer
from megatron_fp4.chat.builtin_tokenizers import BUILTIN_TOKENIZERS

_TOOLS = "{% if tools %}<|open|>tools\n{{ tools | tojson }}<|close|>\n{% endif %}"
_GENERATION_PROMPT = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"

PLAIN = (
    _TOOLS
    + "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>\n{% endfor %}"
    + _GENERATION_PROMPT
)
# As in Qwen3, only the last message keeps its thinking, and tool outputs go in a user turn.
FORGETFUL = (
    _TOOLS + "{% for m in messages %}{% if m.role == 'tool' %}"
    "<|open|>user\n<output>{{ m.content }}</output><|close|>\n"
    "{% elif m.role == 'assistant' and loop.last %}"
    "<|open|>assistant\n<think></think>{{ m.content }}<|close|>\n"
    "{% else %}<|open|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|close|>\n"
    "{% endif %}{% endfor %}" + _GENERATION_PROMPT
)
# As in GLM, there is no end-of-turn token: a reply ends with the next role's token.
UNCLOSED = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def chat_tokenizer(template, stops=("<|close|>", "<|user|>", "<|tool|>"), response_template=None):
    """Return a byte tokenizer with `template`, for which each of `stops` is an EOS token.

    `<output>` and `</output>` are added tokens that are not marked special, like Qwen's tool tags.
    """
    backend = BUILTIN_TOKENIZERS["bytes"]()
    backend.add_tokens(["<|open|>", "<|assistant|>", *stops], special_tokens=True)
    backend.add_tokens(["<output>", "</output>"])
    backend.chat_template, backend.response_template = template, response_template
    return Tokenizer(backend, {"eos_token_id": backend.convert_tokens_to_ids(list(stops))})
