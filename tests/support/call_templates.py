"""Small chat templates that write tool calls as each model family does."""

_START = (
    "{% if tools %}<|open|>tools\n{{ tools | tojson }}<|close|>\n{% endif %}"
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content or '' }}"
    "{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') | list %}"
)
_END = (
    "{% endif %}<|close|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{{ opening }}{% endif %}"
)
_VALUE = "{{ v if v is string else v | tojson }}"
# Qwen3.5 prints its numbers and constants as Python does.
_PYTHON_VALUE = "{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}"


def writing_calls(calls):
    """Return a template that renders a message's list of `calls` with this Jinja source."""
    return _START + calls + _END


def _for_each_call(call):
    return "{% for c in calls %}" + call + "{% endfor %}"


def _for_each_argument(argument):
    return "{% for k, v in c.arguments.items() %}" + argument + "{% endfor %}"


def _deepseek(call):
    each = _for_each_call(f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>")
    return f"<｜tool▁calls▁begin｜>{each}<｜tool▁calls▁end｜>"


_CALLS = {
    "hermes": _for_each_call("<tool_call>\n{{ c | tojson }}\n</tool_call>\n"),
    "qwen3.5": _for_each_call(
        "<tool_call>\n<function={{ c.name }}>\n"
        + _for_each_argument("<parameter={{ k }}>\n" + _PYTHON_VALUE + "\n</parameter>\n")
        + "</function>\n</tool_call>\n"
    ),
    "glm": _for_each_call(
        "<tool_call>{{ c.name }}\n"
        + _for_each_argument("<arg_key>{{ k }}</arg_key>\n<arg_value>" + _VALUE + "</arg_value>\n")
        + "</tool_call>\n"
    ),
    "llama": _for_each_call('{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}\n'),
    "granite": "<|tool_call|>{{ calls | tojson }}",
    "mistral": "[TOOL_CALLS] {{ calls | tojson }}",
    # This one fails on arguments that are not JSON text, as DeepSeek's own does.
    "deepseek-r1": _deepseek(
        "function<｜tool▁sep｜>{{ c.name + '\\n```json\\n' + c.arguments + '\\n```' }}"
    ),
    "deepseek-v3.1": _deepseek("{{ c.name }}<｜tool▁sep｜>{{ c.arguments }}"),
    "described json": _for_each_call("<use tool={{ c.name }}>{{ c.arguments | tojson }}</use>"),
    "described tags": _for_each_call(
        "<use tool={{ c.name }}>"
        + _for_each_argument("<set {{ k }}>" + _VALUE + "</set>")
        + "</use>"
    ),
}
CALL_TEMPLATES = {name: writing_calls(calls) for name, calls in _CALLS.items()}
CALL_TEMPLATES["llama"] = CALL_TEMPLATES["llama"].replace(
    "{{ m.role }}", "{{ 'ipython' if m.role == 'tool' else m.role }}"
)


def response_template(opening, closing, **content):
    """Return a `response_template` whose calls stand between these two patterns."""
    function = {"name": "{name}", "arguments": "{content}"}
    calls = {"open_pattern": opening, "close_pattern": closing, "repeats": True, **content}
    return {
        "start_anchor": "<|open|>assistant\n",
        "fields": {
            "thinking": {"open": "<think>", "close": "</think>"},
            "tool_calls": calls | {"transform": {"type": "function", "function": function}},
            "content": {"close": "<|close|>"},
        },
    }


# No built-in reader knows these two formats.
RESPONSE_TEMPLATES = {
    "described json": response_template(r"<use tool=(?P<name>\w+)>", "</use>", content="json"),
    "described tags": response_template(
        r"<use tool=(?P<name>\w+)>",
        "</use>",
        content="xml-inline",
        content_args={"tag_pattern": r"<set (?P<key>\w+)>(?P<value>.*?)</set>"},
    ),
}
