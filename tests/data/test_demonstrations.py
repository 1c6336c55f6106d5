"""Expected sequences are written as text, with the target tokens inside «» and EOS as $."""

from itertools import compress, groupby

import pytest
from transformers import AutoTokenizer

from megatron_fp4.chat import Tokenizer
from megatron_fp4.data.demonstrations import DemonstrationBuilder
from megatron_fp4.errors import UserError
from tests.support import chat_templates
from tests.support.call_templates import CALL_TEMPLATES

EOS = 256
# Like Qwen3's template, this keeps thinking only after the last user message, and writes a
# newline after each EOS.
THINKING = """
{%- set ns = namespace(asked=0) %}
{%- for m in messages %}
{%- if m.role == 'user' %}{% set ns.asked = loop.index %}{% endif %}
{%- endfor %}
{%- for m in messages %}
{{- m.role[0] | upper }}:
{%- if m.reasoning_content and loop.index > ns.asked %}<think>{{ m.reasoning_content }}</think>
{%- endif %}
{{- m.content }}
{%- for call in m.tool_calls or [] %}<call>{{ call.function.name }}</call>{% endfor %}
{{- eos_token + '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}A:{{ opening }}{% endif %}"""
# DeepSeek-R1's template drops the thinking from every reply, even the last.
FORGET = "m.content.split('</think>')[-1]"


def user(content):
    return {"role": "user", "content": content}


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def as_text(ids):
    return bytes(ord("$") if id_ == EOS else id_ for id_ in ids).decode()


@pytest.fixture
def sft_sequences(jsonl, open_set, with_template):
    def sft_sequences(row, template=THINKING, max_positions=100, **settings):
        if template:
            settings["tokenizer"] = with_template(template)
        rows = open_set(jsonl(row), need_answers=False, **settings)
        builder = DemonstrationBuilder(rows, [EOS], max_positions)
        builder.check()
        texts = []
        for sequence in builder(rows[0]):
            runs = groupby(
                zip(sequence.loss_mask, sequence.response_ids, strict=True), lambda pair: pair[0]
            )
            parts = [(is_target, as_text(id_ for _, id_ in run)) for is_target, run in runs]
            marked = (f"«{text}»" if is_target else text for is_target, text in parts)
            texts.append(as_text(sequence.prompt_ids) + "".join(marked))
        return texts

    return sft_sequences


CALL = reply(None, tool_calls=[{"function": {"name": "f"}}])
CASES = {
    "reasoning": (
        {"messages": [user("a"), reply("b", reasoning_content="r")]},
        ["U:a$\nA:«<think>r</think>b$»"],
    ),
    "a tool call": (
        {"messages": [user("a"), CALL, {"role": "tool", "content": "5"}, reply("b")]},
        ["U:a$\nA:«<call>f</call>$»\nT:5$\nA:«b$»"],
    ),
    "only a tool call": ({"messages": [user("a"), CALL]}, ["U:a$\nA:«<call>f</call>$»"]),
    "the last reply masked": (
        {"messages": [user("a"), reply("b"), user("c"), reply("d", step_loss_mask=0)]},
        ["U:a$\nA:«b$»"],
    ),
    "the first reply masked": (
        {"messages": [user("a"), reply("b", weight=0), user("c"), reply("d", weight=1)]},
        ["U:a$\nA:b$\nU:c$\nA:«d$»"],
    ),
    "no last reply": ({"messages": [user("a"), reply("b"), user("c")]}, ["U:a$\nA:«b$»"]),
    "thinking that history drops": (
        {"messages": [user("a"), reply("b", reasoning_content="r"), user("c"), reply("d")]},
        ["U:a$\nA:«<think>r</think>b$»", "U:a$\nA:b$\nU:c$\nA:«d$»"],
    ),
    "a completion": ({"prompt": "a", "completion": "b"}, ["U:a$\nA:«b$»"]),
    "a completion after examples": (
        {"prompt": [user("a"), reply("b"), user("c")], "completion": [reply("d")]},
        ["U:a$\nA:b$\nU:c$\nA:«d$»"],
    ),
    "token ids": ({"prompt_ids": [97], "answer": "b"}, ["a«b$»"]),
}


@pytest.mark.parametrize("case", CASES)
def test_every_unmasked_reply_is_a_target_as_the_template_renders_it(case, sft_sequences):
    row, sequences = CASES[case]
    assert sft_sequences(row) == sequences


@pytest.mark.parametrize("template", [THINKING, THINKING.replace("m.content", FORGET)])
@pytest.mark.parametrize(
    ("opening", "message", "sequence"),
    [
        ("<think>", reply("<think>r</think>b"), "<think>«r</think>b$»"),
        ("<think>", reply("b", reasoning_content="r"), "<think>«r</think>b$»"),
        ("<think>", reply("b"), "<think>«</think>b$»"),
        ("<think></think>", reply("b", reasoning_content="r"), "<think></think>«b$»"),
    ],
)
def test_a_reply_continues_the_thinking_that_the_generation_prompt_opens(
    template, opening, message, sequence, sft_sequences
):
    row, arguments = {"messages": [user("a"), message]}, {"opening": opening}
    assert sft_sequences(row, template, chat_template_args=arguments) == ["U:a$\nA:" + sequence]


def test_a_reply_follows_the_samplers_prompt_when_the_finished_chat_differs(sft_sequences):
    # Like Mistral's template, this one shows the system message only in a chat's last turn.
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}"
        "[{% if loop.last %}{{ messages[0].content }} {% endif %}{{ m.content }}]"
        "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    )
    row = {"prompt": "a", "answer": "b"}
    assert sft_sequences(row, template, system_prompt="s") == ["[s a]«b$»"]


@pytest.mark.parametrize(
    ("messages", "targets"),
    [
        ([reply("b")], "b<|user|>"),
        ([reply("b"), {"role": "tool", "content": "5"}, reply("c")], "b<|tool|>c<|user|>"),
        ([reply("b"), user("c"), CALL], "b<|user|>f<|tool|>"),
    ],
)
def test_without_an_end_of_turn_token_a_reply_ends_with_the_next_roles_token(
    messages, targets, jsonl, open_set
):
    content = "{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}"
    tokenizer = chat_templates.chat_tokenizer(
        chat_templates.UNCLOSED.replace("{{ m.content }}", content)
    )
    path = jsonl({"messages": [user("a"), *messages]})
    rows = open_set(path, tokenizer=tokenizer, need_answers=False)
    (sequence,) = DemonstrationBuilder(rows, tokenizer.eos_ids, 100)(rows[0])
    assert list(compress(sequence.response_ids, sequence.loss_mask)) == tokenizer.encode(targets)


def test_a_reply_ends_at_its_first_eos_and_may_not_hold_one(sft_sequences):
    ends_twice = THINKING + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}"
    assert sft_sequences({"prompt": "a", "answer": "b"}, ends_twice) == ["U:a$\nA:«b$»"]
    with pytest.raises(UserError, match=r"line 1: a reply holds <\|endoftext\|>"):
        sft_sequences({"prompt": "a", "answer": "b<|endoftext|>c"})


@pytest.mark.parametrize("family", ["hermes", "qwen3.5", "deepseek-r1"])
def test_arguments_as_json_text_give_the_targets_of_an_object(family, sft_sequences):
    def sequences(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        row = {"messages": [user("a"), reply("", tool_calls=[call])]}
        return sft_sequences(row, CALL_TEMPLATES[family], max_positions=999)

    (text,) = sequences('{"city": "Oslo"}')
    assert [text] == sequences({"city": "Oslo"})
    assert "Oslo" in text
    assert "\\" not in text


def test_arguments_that_are_not_a_json_object_are_refused_by_line(sft_sequences):
    call = {"function": {"name": "f", "arguments": '{"city": '}}
    with pytest.raises(UserError, match="line 1: a tool call's arguments are not a JSON object"):
        sft_sequences({"messages": [user("a"), reply("", tool_calls=[call])]})


@pytest.mark.parametrize(
    ("columns", "sequence"),
    [
        ({"response_ids": [98, EOS], "text": "b", "answer": "gold"}, "a«b$»"),
        ({"response_ids": [98, 99], "finish_reason": "length"}, "a«bc»"),
        ({"response_ids": [98, 99, EOS], "response_mask": [1, 0, 1]}, "a«b»c«$»"),
    ],
)
def test_a_row_from_generate_is_trained_on_as_it_was_sampled(columns, sequence, sft_sequences):
    assert sft_sequences({"prompt_ids": [97]} | columns) == [sequence]


def test_a_generated_row_whose_text_was_edited_needs_a_response_key(sft_sequences):
    row = {"prompt_ids": [97], "response_ids": [98, EOS], "text": "c"}
    with pytest.raises(UserError, match=r"line 1: response_ids do not spell.*response_key=text"):
        sft_sequences(row)
    assert sft_sequences(row, response_key="text") == ["a«c$»"]


def test_a_target_that_bypasses_the_template_is_tokenised_as_written(sft_sequences):
    assert sft_sequences({"prompt": "a", "answer": "b"}, template=None) == ["a«b$»"]
    assert sft_sequences({"prompt": "a", "answer": "b"}, raw_prompts=True) == ["a«b$»"]
    prefilled = {"prompt": [user("a"), reply("b")], "completion": "c"}
    assert sft_sequences(prefilled, continue_final_message=True) == ["U:a$\nA:b«c$»"]


def test_a_column_or_text_that_sft_leaves_out_gives_a_warning(sft_sequences, capsys):
    sft_sequences({"prompt": "a", "answer": "5", "solution": "So 5."})
    assert "sft trains on 'answer', not 'solution'" in capsys.readouterr().err
    row, no_thinking = (
        {"messages": [user("a"), reply("b", reasoning_content="r")]},
        "<think></think>",
    )
    sft_sequences(row, chat_template_args={"opening": no_thinking})
    warning = "line 1: the chat template leaves out some of a reply's 'reasoning_content'"
    assert warning in capsys.readouterr().err


def test_thinking_that_a_template_drops_from_every_reply_is_still_a_target(sft_sequences):
    row = {"prompt": "a", "answer": "<think>r</think>\n\nb"}
    forgetful = THINKING.replace("m.content", FORGET)
    assert sft_sequences(row, forgetful) == ["U:a$\nA:«<think>r</think>\n\nb$»"]


def test_a_call_that_the_template_leaves_out_is_refused(sft_sequences):
    with pytest.raises(
        UserError, match="line 1: the chat template leaves out a reply's tool_calls"
    ):
        sft_sequences({"messages": [user("a"), CALL]}, chat_templates.PLAIN)


def test_a_row_with_no_target_or_too_many_tokens_is_refused_by_line(sft_sequences):
    with pytest.raises(UserError, match=r"no text to train on.*rows\.jsonl, line 1.*skip_bad_rows"):
        sft_sequences({"messages": [user("a"), reply("b", step_loss_mask=0)]})
    with pytest.raises(UserError, match=r"rows\.jsonl, line 1: with 9 tokens.*8 positions"):
        sft_sequences({"prompt": "a", "answer": "b"}, max_positions=8)


def test_no_token_spans_the_boundary_between_prompt_and_reply(
    with_template, tmp_path, sft_sequences
):
    with_template(THINKING).save(tmp_path)
    backend = AutoTokenizer.from_pretrained(tmp_path)
    backend.add_tokens([":b"])
    row = {"prompt": "a", "answer": "b"}
    assert sft_sequences(row, template=None, tokenizer=Tokenizer(backend)) == ["U:a$\nA:«b$»"]
