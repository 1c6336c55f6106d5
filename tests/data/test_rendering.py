import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from megatron_fp4.chat import Tokenizer
from megatron_fp4.errors import UserError

TEMPLATED = "[user]a[assistant]"


@pytest.mark.parametrize("text", [TEMPLATED, "a<|endoftext|>b"])
def test_an_already_templated_prompt_warns_unless_raw_prompts_is_set(
    text, jsonl, open_set, with_template, capsys
):
    tokenizer = with_template(
        "{{ messages[-1].content + eos_token }}{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    path = jsonl({"prompt": "plain", "label": 1}, {"prompt": text, "label": 1})
    open_set(path, tokenizer=tokenizer)
    assert "data.raw_prompts=true" in capsys.readouterr().err
    assert open_set(path, tokenizer=tokenizer, raw_prompts=True)[1].text == text
    assert not capsys.readouterr().err
    assert open_set(path, tokenizer=tokenizer, raw_prompts=True, system_prompt="S")[1].text == text
    assert "data.system_prompt is unused" in capsys.readouterr().err


def test_a_prompt_that_ends_as_the_template_would_end_it_is_refused(jsonl, open_set, with_template):
    tokenizer = with_template(
        "{{ messages[-1].content + eos_token }}{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    path = jsonl({"prompt": "a", "label": 1}, {"prompt": "b<|endoftext|>[assistant]", "label": 1})
    with pytest.raises(UserError, match=r"line 2: the prompt is templated.*raw_prompts=true"):
        open_set(path, tokenizer=tokenizer)
    assert len(open_set(path, tokenizer=tokenizer, raw_prompts=True)) == 2


def test_messages_that_the_template_would_leave_out_are_refused(jsonl, open_set, with_template):
    tokenizer = with_template(
        "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    )
    path = jsonl({"prompt": [{"role": "human", "content": "a"}], "label": 1})
    with pytest.raises(UserError, match="leaves out messages with the role 'human', 'system'"):
        open_set(path, tokenizer=tokenizer, system_prompt="S")


def test_a_final_assistant_message_is_removed_unless_it_is_to_be_continued(
    jsonl, open_set, chat_tokenizer, capsys
):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "First,"}]
    path = jsonl({"prompt": messages, "label": 1}, {"prompt": "a", "label": 1})
    assert open_set(path, tokenizer=chat_tokenizer)[0].text == TEMPLATED
    assert "data.continue_final_message=true" in capsys.readouterr().err
    prompts = open_set(path, tokenizer=chat_tokenizer, continue_final_message=True)
    assert [prompt.text for prompt in prompts] == [TEMPLATED + "First,", TEMPLATED]


@pytest.mark.parametrize(("framing", "ids"), [("<s> $A </s>", [257, 97]), ("$A </s>", [97])])
def test_with_no_template_a_prompt_gets_the_bos_that_its_tokenizer_adds(
    framing, ids, byte_tokenizer, tmp_path, jsonl, open_set
):
    byte_tokenizer.save(tmp_path)
    backend = AutoTokenizer.from_pretrained(tmp_path)
    backend.add_special_tokens({"bos_token": "<s>"})
    special = [("<s>", 257), ("</s>", 256)]
    backend.backend_tokenizer.post_processor = TemplateProcessing(framing, special_tokens=special)
    path = jsonl({"prompt": "a", "label": 1}, {"prompt": "<s>a", "label": 1})
    assert [prompt.ids for prompt in open_set(path, tokenizer=Tokenizer(backend))] == [
        ids,
        [257, 97],
    ]
