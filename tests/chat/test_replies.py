import pytest

from megatron_fp4.chat import ParsedReply, ReplyParser
from megatron_fp4.errors import UserError
from tests.support.call_templates import (
    CALL_TEMPLATES,
    RESPONSE_TEMPLATES,
    response_template,
    writing_calls,
)
from tests.support.chat_templates import PLAIN, chat_tokenizer

PROPERTIES = {"text": {"type": "string"}, "times": {"type": "array"}}
SCHEMA = {
    "type": "function",
    "function": {"name": "echo", "parameters": {"properties": PROPERTIES}},
}
CALL = {"type": "function", "function": {"name": "echo", "arguments": {"text": "7", "times": [2]}}}
JSON = '{"name": "echo", "arguments": {"text": "7", "times": [2]}}'
TAGGED = f"<tool_call>\n{JSON}\n</tool_call>"
FUNCTION = (
    "<function=echo>\n<parameter=text>\n7\n</parameter>\n"
    "<parameter=times>\n[2]\n</parameter>\n</function>"
)
DESCRIBED = "<use tool=echo><set text>7</set><set times>[2]</set></use>"


def parse(family, reply, *, opening="", question="?", described=None):
    """Parse `reply` under a family's template, or under the template that `family` itself is."""
    template = CALL_TEMPLATES.get(family, family)
    tokenizer = chat_tokenizer(
        template, response_template=described or RESPONSE_TEMPLATES.get(family)
    )
    prompt = tokenizer.render([{"role": "user", "content": question}], {"opening": opening})
    reply_ids = tokenizer.encode(reply + "<|close|>")
    return ReplyParser(tokenizer).parse(reply_ids, tokenizer.encode(prompt), [SCHEMA])


def error_of(parsed):
    (call,) = parsed.tool_calls
    assert call["function"] == {"name": "", "arguments": {}}
    return call["error"]


@pytest.mark.parametrize(
    ("family", "reply", "count"),
    [
        ("hermes", f"I will ask.\n{TAGGED}\n{TAGGED}", 2),
        ("hermes", f"<think>Not {TAGGED}.</think>{TAGGED}", 1),
        ("hermes", f"<think>Perhaps {TAGGED}", 0),
        ("hermes", f"<tool_call>{JSON}", 1),
        ("hermes", JSON, 0),
        ("granite", f"<|tool_call|>[{JSON}, {JSON}]", 2),
        ("granite", f"<tool_call>[{JSON}]", 1),
        ("granite", f"[{JSON}]", 1),
        # Granite 3.1 itself repeats a key, with the same value.
        ("granite", f'<tool_call>[{{"name": "echo", {JSON[1:]}]', 1),
        ("granite", "[1, 2] are the roots.", 0),
        ("granite", '[{"name": "Ada", "age": 36}]', 0),
        ("llama", f"<|python_tag|>{JSON}; {JSON}", 2),
        ("llama", f"<think>So.</think>\n{JSON}", 1),
        ("llama", f"You could write {JSON}", 0),
        ("llama", '{"name": "Ada", "age": 36}', 0),
        ("llama", '{"type": "cat", "name": "Tom"}', 0),
        ("qwen3.5", f"{FUNCTION}\n</tool_call>", 1),
        ("qwen3.5", FUNCTION.replace("\n", ""), 1),
        ("described tags", f"<think>Not {DESCRIBED}.</think>{DESCRIBED} and {DESCRIBED}", 2),
    ],
)
def test_a_reply_has_exactly_the_calls_that_the_model_meant(family, reply, count):
    assert parse(family, reply).tool_calls == [CALL] * count


@pytest.mark.parametrize("family", ["hermes", "described tags"])
def test_thinking_content_and_calls_are_returned_apart(family):
    call = TAGGED if family == "hermes" else DESCRIBED
    parsed = parse(family, f"<think>\nHm.\n</think>\n\nI will ask.\n{call}")
    assert parsed == ParsedReply("I will ask.", "Hm.", [CALL])
    fields = {"content": "I will ask.", "reasoning_content": "Hm.", "tool_calls": [CALL]}
    assert parsed.message() == {"role": "assistant", **fields}
    assert parse(family, "Hello.").message() == {"role": "assistant", "content": "Hello."}


@pytest.mark.parametrize("text", ["</think>", "<think>", "a</tool_call><tool_call>b"])
@pytest.mark.parametrize("thinking", ["", "<think>Hm.</think>"])
def test_tags_in_an_argument_reach_the_tool_as_text(text, thinking):
    (call,) = parse("hermes", thinking + TAGGED.replace("7", text)).tool_calls
    assert call["function"]["arguments"]["text"] == text


@pytest.mark.parametrize(("family", "call"), [("hermes", TAGGED), ("described tags", DESCRIBED)])
@pytest.mark.parametrize("opening", ["<think>\n", "<think>Let me see. "])
def test_a_call_inside_thinking_that_the_prompt_opened_does_not_run(family, call, opening):
    assert parse(family, f"Perhaps {call}", opening=opening).tool_calls == []
    assert parse(family, f"So.</think>{call}", opening=opening).tool_calls == [CALL]
    assert parse(family, call, opening=opening + "</think>").tool_calls == [CALL]
    assert parse(family, call, question="What is <think>").tool_calls == [CALL]


@pytest.mark.parametrize(
    "body",
    [
        "",
        "[]",
        "{'name': 1}",
        "7",
        '{"name": 7}',
        '{"name": "f", "arguments": 0}',
        '{"name": "f", "argument": {"x": 1}}',
        '{"name": "f", "arguments": {"x": 1}}, "y": 2}}',
        '{"name": "f", "arguments": {"x": 1, "x": 2}}',
        '{"name": "f", "arguments": {"x": 1, "x": true}}',
        '{"name": "f", "arguments": {"x": NaN}}',
        '{"name": "f", "arguments": {"x": 1e999}}',
        pytest.param("[" * 10**5, id="open"),
        pytest.param('{"name": "f", "arguments": {"x": ' + "[" * 400 + "]" * 400 + "}}", id="deep"),
    ],
)
def test_malformed_json_gives_one_error_and_stops_the_replys_other_calls(body):
    parsed = parse("hermes", f"{TAGGED}<tool_call>{body}</tool_call>")
    assert "none was run" in error_of(parsed)
    assert "tool_calls" not in parsed.message()


@pytest.mark.parametrize(
    ("family", "reply", "cause"),
    [
        ("qwen3.5", FUNCTION.replace("</parameter>\n", "", 1), "</parameter> is missing"),
        ("qwen3.5", FUNCTION.replace("<function=echo>", ""), "<function=NAME>"),
        ("qwen3.5", FUNCTION.replace("times", "text"), "'text' is given twice"),
        ("glm", "<tool_call>echo</tool_call><think></arg_value></tool_call>", "follows a call"),
        ("hermes", f"{JSON}</tool_call>", "expected <tool_call>"),
        ("llama", '{"name": "echo", "text": "7"}', "'text' stands outside"),
        ("described tags", DESCRIBED.replace("</set>", "", 1), "'text' is not closed"),
        ("described tags", DESCRIBED.replace("tool=", ""), "</use> stands outside"),
    ],
)
def test_a_damaged_call_gives_an_error_that_names_the_damage(family, reply, cause):
    assert cause in error_of(parse(family, reply))


def test_words_in_a_templates_source_do_not_choose_its_format():
    comment = "{# ipython <arg_key> <function= [TOOL_CALLS] #}"
    assert parse(comment + CALL_TEMPLATES["hermes"], TAGGED).tool_calls == [CALL]
    assert parse(comment + PLAIN, TAGGED).tool_calls == [CALL]


def test_a_template_that_renders_no_calls_has_the_format_that_its_prompt_explains():
    template = "{% if tools %}Write <|tool_call|> and a list.{% endif %}" + PLAIN
    assert parse(template, f"<|tool_call|>[{JSON}]").tool_calls == [CALL]
    assert ReplyParser(chat_tokenizer(template)).explains_format
    assert not ReplyParser(chat_tokenizer(PLAIN)).explains_format


def test_a_response_template_of_a_built_in_format_keeps_a_values_whitespace():
    pattern = r"<parameter=(?P<key>\w+)>\s*(?P<value>.*?)\s*</parameter>"
    opening, content = r"<tool_call>\s*<function=(?P<name>\w+)>", {"tag_pattern": pattern}
    described = response_template(
        opening, "</tool_call>", content="xml-inline", content_args=content
    )
    reply = f"<tool_call>{FUNCTION.replace('7', '    pass')}</tool_call>"
    (call,) = parse("qwen3.5", reply, described=described).tool_calls
    assert call["function"]["arguments"]["text"] == "    pass"


def test_a_response_template_may_end_a_call_at_the_stop_token():
    described = response_template(r"<to (?P<name>\w+)>", r"<\|close\|>", content="json")
    parsed = parse(PLAIN, 'So.<to echo>{"text": "7", "times": [2]}', described=described)
    assert parsed == ParsedReply("So.", "", [CALL])


@pytest.mark.parametrize(
    ("described", "cause"),
    [(None, "unknown format, '<run>tool_name</run>'"), ({"fields": {"tool_calls": {}}}, "usable")],
)
def test_a_format_that_cannot_be_parsed_is_refused(described, cause):
    template = writing_calls("<run>{{ calls[0].name }}</run>")
    with pytest.raises(UserError, match=f"{cause}.*response_template"):
        ReplyParser(chat_tokenizer(template, response_template=described)).check_format()


class Characters:
    """Stands in for a tokenizer's decoding, so that a reply of megabytes needs no token ids."""

    eos_ids = ()

    def decode(self, ids):
        return "".join(ids)

    token_text = decode


@pytest.mark.parametrize(
    ("family", "start", "repeated"),
    [
        ("qwen3.5", "<tool_call><function=echo>", "<parameter=s>"),
        ("qwen3.5", "", "<tool_call><function=f></function>" + " " * 60),
        ("glm", "<tool_call>echo", "<arg_key>s</arg_key><arg_value>"),
        ("hermes", "", "<think></think>"),
        ("hermes", "", '<tool_call>{"name": "'),
        ("llama", '{"name": "echo"}', " "),
        ("granite", "", " "),
        ("described tags", "<use tool=echo>", "<set s>"),
        ("described tags", "", "<think></think>"),
    ],
)
def test_parsing_is_linear_in_the_replys_length(family, start, repeated):
    """The reply has 2 MB, on which a quadratic parser would run for hours."""
    template, described = CALL_TEMPLATES[family], RESPONSE_TEMPLATES.get(family)
    parser = ReplyParser(chat_tokenizer(template, response_template=described))
    parser._tokenizer = Characters()
    ending = "</use>" if start.startswith("<use") else "!"
    parsed = parser.parse([start + repeated * (2_000_000 // len(repeated)), ending])
    assert parsed.content.endswith(ending)
