import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megatron_fp4.errors import UserError

ASK = {"role": "user", "content": "2+3?"}
CODE = "def f():\n#### tests end"


@pytest.fixture
def parquet(tmp_path):
    def parquet(*rows):
        pq.write_table(pa.Table.from_pylist(list(rows)), tmp_path / "rows.parquet")
        return tmp_path / "rows.parquet"

    return parquet


def test_final_answer_is_the_gold_answer_and_solution_is_the_sft_target(jsonl, open_set):
    prompt = open_set(jsonl({"problem": "2+3?", "solution": "So 5.", "final_answer": "5"}))[0]
    assert (prompt.answer, prompt.response) == ("5", "So 5.")


def test_an_alpaca_prompt_is_the_instruction_followed_by_the_input(jsonl, open_set):
    rows = [{"instruction": "Add.", "input": text, "output": "5"} for text in ["2, 3", ""]]
    prompts = open_set(jsonl(*rows), need_answers=False)
    assert [(p.text, p.response) for p in prompts] == [("Add.\n\n2, 3", "5"), ("Add.", "5")]


@pytest.mark.parametrize("column", ["options", "Body", "system", "solution", "tools"])
def test_an_unused_column_named_like_a_prompt_or_answer_gives_a_warning(
    column, jsonl, open_set, capsys
):
    row = {"id": 1, "question": "Which?", "answer": "A", column: None}
    open_set(jsonl(row, row | {column: ["x", "y"]}))
    assert capsys.readouterr().err.startswith(
        "warning: rows: the prompt is 'question'; the gold answer is 'answer'; "
        f"not in the prompt or the answer: '{column}', 'id'."
    )


def test_an_ordinary_unused_column_is_listed_without_a_warning(jsonl, open_set, capsys):
    open_set(jsonl({"question": "Q", "answer": "A", "hint": "H", "options": []}))
    assert capsys.readouterr().err.endswith("not in the prompt or the answer: 'hint'.\n")
    open_set(jsonl({"question": "Q", "answer": "A"}))
    assert not capsys.readouterr().err


def test_json_in_a_text_cell_is_decoded_only_if_it_is_messages(parquet, open_set, chat_tokenizer):
    gold = json.dumps({"ground_truth": "5"})
    rows = [{"prompt": json.dumps(value), "reward_model": gold} for value in ([ASK], {"role": "x"})]
    assert [(p.text, p.answer) for p in open_set(parquet(*rows), tokenizer=chat_tokenizer)] == [
        ("[user]2+3?[assistant]", "5"),
        ('[user]{"role": "x"}[assistant]', "5"),
    ]


@pytest.mark.parametrize("serialize", [json.dumps, lambda value: value], ids=["text", "nested"])
def test_tools_and_template_kwargs_columns_reach_the_chat_template(
    serialize, parquet, open_set, chat_tokenizer, capsys
):
    own = [([{"name": "f"}], {"enable_thinking": False}), ([{"doc": "g"}], {"dated": True})]
    path = parquet(
        *(
            {"prompt": "a", "label": 1, "tools": serialize(t), "chat_template_kwargs": serialize(k)}
            for t, k in own
        )
    )
    prompts = open_set(path, tokenizer=chat_tokenizer, chat_template_args={"enable_thinking": True})
    assert [prompt.text for prompt in prompts] == [
        '[{"name": "f"}][user]a[assistant]',
        '[{"doc": "g"}][user]a2025-01-01[assistant]<think>',
    ]
    assert not capsys.readouterr().err


def test_a_misspelt_role_gives_a_warning(jsonl, open_set, chat_tokenizer, capsys):
    row = {"messages": [ASK, {"role": "Assistant", "content": "5"}]}
    open_set(jsonl(row), tokenizer=chat_tokenizer, need_answers=False)
    assert "the role 'Assistant' is used as typed" in capsys.readouterr().err


def test_fields_that_the_template_never_reads_give_a_warning(
    jsonl, open_set, chat_tokenizer, capsys
):
    row = {"prompt": [ASK | {"name": "x", "mood": "y"}], "chat_template_kwargs": {"effort": 1}}
    open_set(jsonl(row), tokenizer=chat_tokenizer, need_answers=False)
    assert "reads the rows' 'effort', 'mood'." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cells", "settings", "warning"),
    [
        ({}, {"chat_template_args": {"thinkng": False}}, "chat_template_args: 'thinkng'."),
        ({}, {"answer_key": "answr"}, "no row has a gold answer under data.answer_key=answr"),
        ({"prompt_ids": [7]}, {}, "prompt_ids are used, and not the text beside them"),
        ({"answer": "\frac{1}{2}"}, {}, r"line 1 holds '\x0crac', which was LaTeX"),
        ({"prompt": "Use \boxed{}."}, {}, r"line 1 holds '\x08oxed', which was LaTeX"),
    ],
)
def test_ignored_settings_and_mangled_latex_give_warnings(
    cells, settings, warning, jsonl, open_set, with_template, capsys
):
    users_only = with_template("{{ messages | selectattr('role', 'eq', 'user') | list }}")
    row = {"prompt": [ASK], "answer": r"\frac12"}
    open_set(jsonl(row), tokenizer=users_only)
    assert not capsys.readouterr().err
    open_set(jsonl(row | cells), tokenizer=users_only, need_answers=False, **settings)
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"images": ["a.png"]}, "'images'. Only text"),
        ({"Image": "a.png"}, "'image'. Only text"),
        ({"videos": [{"path": "a"}]}, "'videos'. Only text"),
        ({"prompt": [ASK | {"images": ["aGk="]}]}, "'images'. Only text"),
        ({"prompt": json.dumps([{"from": "human", "value": "a"}])}, "write each message as"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "template variables"),
        (dict.fromkeys(map(str, range(5000))), "5,003 columns, and at most 4,096"),
    ],
)
def test_a_row_with_media_or_other_unsupported_content_is_refused(cells, cause, jsonl, open_set):
    harmless = {"prompt": "a", "label": 1, "images": [], "image": "python:3.12"}
    with pytest.raises(UserError, match=f"line 2: .*{cause}"):
        open_set(jsonl(harmless, {"prompt": "a", "label": 1, "images": []} | cells))


@pytest.mark.parametrize(
    ("cells", "ground_truth"),
    [
        ({}, None),
        ({"reward_model": {"ground_truth": CODE}}, CODE),
        ({"reward_model": {"ground_truth": " #### 5\n"}}, " #### 5\n"),
        ({"reward_model": {"ground_truth": 5}}, 5),
        ({"reward_model": {"ground_truth": ""}}, ""),
        ({"answer": CODE}, CODE),
        ({"answer": "5\n"}, "5\n"),
        ({"answer": "2+3=5\n#### -1,005"}, "-1,005"),
    ],
)
def test_a_custom_reward_gets_the_gold_answer_as_stored(cells, ground_truth, jsonl, open_set):
    row = {"id": "x", "prompt": [ASK]} | cells
    prompt = open_set(jsonl(row), need_answers=False, system_prompt="S")[0]
    assert (prompt.ground_truth, prompt.raw_prompt, prompt.row) == (ground_truth, [ASK], row)
    assert prompt.columns == {"id": "x"} | cells
