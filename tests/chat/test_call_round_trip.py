"""Seeded random calls are rendered by a template of each format, and then parsed."""

import random
import re

import pytest

from megatron_fp4.chat import ReplyParser
from tests.support.call_templates import CALL_TEMPLATES, RESPONSE_TEMPLATES
from tests.support.chat_templates import chat_tokenizer

PLAIN_PIECES = [*"ab7 \n\t\"'\\{}[],:<>é😀", "null", "1.50", "True", "```", "<think>", "</think>"]
TAG = re.compile(
    r"</?(?:tool_call|function|parameter|arg_key|arg_value|use|set)\b[^<>]*>"
    r"|<｜tool[^<>]*>|<\|tool_call\|>|\[TOOL_CALLS\]"
)
TAGS = [
    *sorted({re.sub("{{.*}}", "text", t) for t in TAG.findall("".join(CALL_TEMPLATES.values()))}),
    "<|python_tag|>",
]
TYPES = {"text": "string", "more": "string", "count": "number", "flag": "boolean", "data": "object"}
PROPERTIES = {name: {"type": kind} for name, kind in TYPES.items()}
SCHEMAS = [
    {"type": "function", "function": {"name": name, "parameters": {"properties": PROPERTIES}}}
    for name in ("find", "store")
]
# These write a string without quotes, or end a call at a tag even inside a JSON string.
TAGS_MAY_BE_REFUSED = ("qwen3.5", "glm", "described json", "described tags")


def random_text(rng, pieces):
    return "".join(rng.choices(pieces, k=rng.randrange(6)))


def random_json(rng, pieces, depth):
    if depth == 0 or rng.random() < 0.4:
        return rng.choice([random_text(rng, pieces), rng.randrange(99), 0.5, True, None])
    items = [random_json(rng, pieces, depth - 1) for _ in range(rng.randrange(3))]
    return rng.choice([items, {random_text(rng, pieces): item for item in items}])


def random_calls(rng, pieces):
    calls = []
    for _ in range(rng.randint(1, 2)):
        values = {
            "text": random_text(rng, pieces),
            "more": random_text(rng, pieces),
            "count": rng.choice([0, -3, 2.5, 10**20]),
            "flag": rng.random() < 0.5,
            "data": {"nested": random_json(rng, pieces, 3)},
        }
        arguments = dict(rng.sample(list(values.items()), rng.randrange(5)))
        function = {"name": rng.choice(["find", "store"]), "arguments": arguments}
        calls.append({"type": "function", "function": function})
    return calls


class Format:
    def __init__(self, name):
        self.name = name
        template, described = CALL_TEMPLATES[name], RESPONSE_TEMPLATES.get(name)
        self._tokenizer = chat_tokenizer(template, response_template=described)
        self._parser = ReplyParser(self._tokenizer)
        self._parser.check_format()

    def render(self, calls):
        reply = {"role": "assistant", "content": "", "tool_calls": calls}
        text = self._tokenizer.render([reply], {"add_generation_prompt": False})
        return text.removeprefix("<|open|>assistant\n").removesuffix("<|close|>\n")

    def parse(self, text):
        """Return the calls in `text`, or None for an error. The token ids are its bytes."""
        calls = self._parser.parse(list(text.encode()), schemas=SCHEMAS).tool_calls
        return None if any("error" in call for call in calls) else calls


@pytest.fixture(scope="module", params=CALL_TEMPLATES)
def call_format(request):
    return Format(request.param)


def test_calls_with_quotes_newlines_and_nested_values_come_back_unchanged(call_format):
    rng = random.Random(0)
    for _ in range(150):
        calls = random_calls(rng, PLAIN_PIECES)
        # Unlike ==, repr tells True from 1.
        assert repr(call_format.parse(call_format.render(calls))) == repr(calls)


def test_calls_whose_arguments_hold_tags_come_back_unchanged_or_give_an_error(call_format):
    rng, errors = random.Random(1), 0
    for _ in range(300):
        calls = random_calls(rng, PLAIN_PIECES + TAGS)
        parsed = call_format.parse(call_format.render(calls))
        assert parsed is None or repr(parsed) == repr(calls)
        errors += parsed is None
    assert errors <= (150 if call_format.name in TAGS_MAY_BE_REFUSED else 0)


def test_a_truncated_call_never_runs_with_other_arguments(call_format):
    rng = random.Random(2)
    for _ in range(8):
        calls = random_calls(rng, PLAIN_PIECES + TAGS)
        text = call_format.render(calls)
        for end in range(len(text)):
            parsed = call_format.parse(text[:end])
            assert parsed is None or parsed == calls[: len(parsed)], text[:end]
            # Once its first tag or key is whole, a call cannot vanish.
            assert parsed != [] or end < 24


def test_a_call_with_a_lost_doubled_or_misspelt_tag_runs_as_meant_or_gives_an_error(call_format):
    rng, damaged = random.Random(3), 0
    # In the formats without tags, the damage is to JSON's brackets.
    delimiter = re.compile(rf"{TAG.pattern}|\}}(?=\n|\]?$)")
    for _ in range(30):
        calls = random_calls(rng, [*"ab7 \n\"'\\"])
        text = call_format.render(calls)
        for tag in delimiter.finditer(text):
            if tag[0] == "}" and call_format.name in ("qwen3.5", "glm"):
                continue  # There it is part of a value.
            for replacement in ("", tag[0] * 2, tag[0][0] + "x" + tag[0][1:]):
                broken = text[: tag.start()] + replacement + text[tag.end() :]
                assert call_format.parse(broken) in (None, calls), broken
                damaged += 1
    assert damaged >= 90
