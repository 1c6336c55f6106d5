import hashlib
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megatron_fp4.chat import load_tokenizer
from megatron_fp4.data import Prompt
from megatron_fp4.errors import UserError

ASK = {"role": "user", "content": "2+3?"}


def test_gsm8k_rows_give_the_result_to_the_reward_and_the_solution_to_sft(jsonl, open_set):
    path = jsonl({"question": "Hi", "answer": "2+3=5\n#### 5", "level": 2})
    assert open_set(path)[0] == Prompt(
        0, [72, 105], "Hi", "5", "2+3=5\n#### 5", "rows", {"level": 2}
    )


def test_verl_parquet_needs_no_settings(tmp_path, open_set, chat_tokenizer):
    row = {
        "data_source": "math_dapo",
        "prompt": [{"role": "system", "content": "Be brief.", "name": "x"}, ASK],
        "reward_model": {"ground_truth": "5", "style": "rule"},
        "extra_info": {"index": 7},
    }
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "dapo.parquet")
    prompt = open_set(tmp_path / "dapo.parquet", tokenizer=chat_tokenizer, system_prompt="No")[0]
    assert prompt.text == "[system x]Be brief.[user]2+3?[assistant]"
    assert (prompt.answer, prompt.data_source, prompt.extra_info) == (
        "5",
        "math_dapo",
        {"index": 7},
    )


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"prompt": [ASK], "label": "5"}, "5"),
        ({"prompt": "2+3?", "label": 0}, "0"),
        ({"prompt": "2+3?", "label": 1e-7}, "0.0000001"),
        ({"prompt": "2+3?", "label": {"tests": [1]}}, {"tests": [1]}),
        ({"prompt": "2+3?", "label": "#### Title\nbody"}, "#### Title\nbody"),
        ({"prompt": "2+3?", "reward_model.ground_truth": "5"}, "5"),
        ({"problem": "2+3?", "solution": "So 5.", "answer": "5"}, "5"),
        ({"messages": [ASK, {"role": "assistant", "content": "5"}]}, "5"),
        ({"prompt": [ASK | {"content": [{"type": "text", "text": "2+3?"}]}], "label": 5}, "5"),
    ],
)
def test_common_column_names_give_the_prompt_and_answer(
    row, answer, jsonl, open_set, chat_tokenizer
):
    prompt = open_set(jsonl(row), tokenizer=chat_tokenizer)[0]
    assert (prompt.text, prompt.answer) == ("[user]2+3?[assistant]", answer)


def test_configured_dotted_keys_override_the_default_columns(jsonl, open_set):
    path = jsonl({"prompt": "no", "answer": "no", "x": {"q": "Q", "golds": ["A"], "why": "R"}})
    prompt = open_set(path, prompt_key="x.q", answer_key="x.golds.0", response_key="x.why")[0]
    assert (prompt.text, prompt.answer, prompt.response) == ("Q", "A", "R")


def test_token_ids_bypass_the_template_and_may_mix_with_text(jsonl, open_set, chat_tokenizer):
    path = jsonl({"prompt_ids": [72, 256, 105]}, {"prompt": "a"})
    ids, text = open_set(path, tokenizer=chat_tokenizer, need_answers=False)
    assert (ids.ids, ids.text, ids.answer) == ([72, 256, 105], "Hi", None)
    assert text.text == "[user]a[assistant]"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "a", "answer": 1}, r"no prompt among the keys \['text', 'answer'\].*prompt_key"),
        ({"prompt": " ", "answer": 1}, "no prompt in 'prompt'"),
        ({"prompt": [], "answer": 1}, "no prompt in 'prompt'"),
        ({"prompt": "a"}, "no gold answer among.*answer_key"),
        ({"prompt": "a", "answer": None, "solution": "b"}, "no gold answer in 'answer'"),
        ({"prompt": "a", "answer": float("nan")}, "no gold answer"),
        ({"prompt": ["a"], "answer": 1}, "write each message as"),
        ({"prompt": [ASK | {"content": [{"type": "image"}]}], "answer": 1}, "Only text"),
        ({"prompt_ids": [], "answer": 1}, "one or more integers"),
        ({"prompt_ids": [1.5], "answer": 1}, "one or more integers"),
        ({"prompt_ids": [1, 257], "answer": 1}, "holds 257"),
    ],
)
def test_a_bad_row_is_refused_by_line_when_the_data_set_opens(row, cause, jsonl, open_set):
    with pytest.raises(UserError, match=rf"rows\.jsonl, line 2: .*{cause}"):
        open_set(jsonl({"prompt": "a", "answer": 1}, row))


def test_system_prompt_and_template_arguments_apply(jsonl, open_set, chat_tokenizer):
    prompts = open_set(
        jsonl({"prompt": "a", "answer": 1}),
        tokenizer=chat_tokenizer,
        system_prompt="S",
        chat_template_args={"enable_thinking": True, "dated": True},
    )
    assert prompts[0].text == "[system]S[user]a2025-01-01[assistant]<think>"
    assert bytes(prompts[0].ids).decode() == prompts[0].text


def test_a_row_is_rendered_only_when_it_is_used(jsonl, open_set, chat_tokenizer):
    path = jsonl({"prompt": "a", "label": 1}, {"prompt": [ASK | {"role": "robot"}], "label": 1})
    prompts = open_set(path, tokenizer=chat_tokenizer)
    assert prompts[0].answer == "1"
    with pytest.raises(UserError, match=r"line 2: the chat template failed \(no robots\)"):
        prompts[1]


def test_files_and_globs_are_concatenated_in_order(jsonl, open_set, tmp_path):
    for name in ["b-2", "b-1", "a[1]"]:
        jsonl({"prompt": name, "answer": 1}, name=f"{name}.jsonl")
    prompts = open_set(tmp_path / "b-*.jsonl", tmp_path / "a[1].jsonl")
    assert [(p.index, p.text) for p in prompts] == [(0, "b-1"), (1, "b-2"), (2, "a[1]")]
    assert prompts.name == "b-a-1"


def test_a_missing_or_invalid_source_is_refused(open_set, tmp_path):
    for source, cause in [
        (tmp_path / "*.csv", "No data file matches"),
        (tmp_path, "is a folder"),
        ("", "is empty"),
        ("task:sudoku", "task:next-digit"),
    ]:
        with pytest.raises(UserError, match=cause):
            open_set(source)


def test_summary_counts_duplicates_and_prompts_overlong_after_templating(
    jsonl, open_set, chat_tokenizer
):
    rows = [{"prompt": text, "answer": "42"} for text in ["a", "bbb", "cccc"]] * 100
    summary = open_set(jsonl(*rows), tokenizer=chat_tokenizer, max_prompt_tokens=20).summary()
    assert summary.describe() == (
        "rows: 300 rows, 297 duplicates, 100 overlong (over 20 tokens)\n"
        "First prompt:\n  [user]a[assistant]\nGold answer: 42"
    )


def test_summary_of_a_large_set_says_that_it_sampled(jsonl, open_set):
    rows = [{"prompt": str(number), "answer": 1} for number in range(5000, 15000)]
    summary = open_set(jsonl(*rows), max_prompt_tokens=4).summary()
    assert summary.overlong == pytest.approx(5000, abs=300)
    assert "from a sample of 2,000" in summary.describe()


def test_next_digit_wraps_from_9_to_0_and_ignores_prompt_key(open_set):
    prompts = open_set("task:next-digit", tokenizer=load_tokenizer("digits"), prompt_key="q")
    assert "".join(p.text + p.answer for p in prompts) == "0=11=22=33=44=55=66=77=88=99=0"


def test_held_out_sums_are_right_and_absent_from_training(open_set):
    held_out = open_set("task:add-test", tokenizer=load_tokenizer("digits"))
    assert len(held_out) == 1000
    assert all(int(p.text[:3]) + int(p.text[4:7]) == int(p.answer) for p in held_out)
    both = open_set("task:add", "task:add-test").summary()
    assert (both.rows, both.duplicates) == (51_000, 0)


def test_check_names_a_row_that_is_too_long_or_cannot_be_encoded(jsonl, open_set):
    rows = [{"prompt": text, "answer": 1} for text in ["1=", "11+1=", "one"]]
    prompts = open_set(jsonl(*rows), tokenizer=load_tokenizer("digits"))
    prompts.check(5, "5 fit.", count=2)
    with pytest.raises(UserError, match="line 2: the prompt has 5 tokens, but 4 fit"):
        prompts.check(4, "4 fit.")
    with pytest.raises(UserError, match="line 3: the tokenizer has no tokens"):
        prompts.check(5, "5 fit.")


def test_the_fingerprint_depends_only_on_the_rows_and_their_order(jsonl, open_set, tmp_path):
    rows = [{"prompt": "é", "answer": 1}, {"prompt": "b", "answer": 2}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "other.parquet")
    # Checkpoints store it, so its value must never change.
    digest = hashlib.sha256(
        b"{u\6\0\0\0promptu\2\0\0\0\xc3\xa9u\6\0\0\0answeri\1\0\0\0" b"0"
        b"{u\6\0\0\0promptu\1\0\0\0bu\6\0\0\0answeri\2\0\0\0" b"0"
    )  # fmt: skip
    for path in (jsonl(*rows), tmp_path / "other.parquet"):
        assert open_set(path).fingerprint == digest.hexdigest()
    assert open_set(jsonl(*rows[::-1])).fingerprint != digest.hexdigest()


def test_the_fingerprint_covers_dates(open_set, tmp_path):
    def fingerprint(day):
        row = {"prompt": "a", "answer": 1, "added": date(2025, 1, day)}
        pq.write_table(pa.Table.from_pylist([row]), tmp_path / "rows.parquet")
        return open_set(tmp_path / "rows.parquet").fingerprint

    assert fingerprint(1) == fingerprint(1) != fingerprint(2)


@pytest.mark.parametrize(
    ("files", "names"),
    [
        (["a/train.jsonl", "b/train.jsonl", "b/more.jsonl"], ["a-train", "b-train", "more"]),
        (["a/x/test.jsonl", "b/x/test.jsonl"], ["a-x-test", "b-x-test"]),
        (["test.jsonl", "b/test.jsonl"], ["test", "b-test"]),
        (["a/test.jsonl", "a/test.json"], ["a-test.jsonl", "a-test.json"]),
        (["a/test.jsonl", "./a/test.jsonl"], ["test", "test"]),
    ],
)
def test_files_with_one_name_get_distinct_data_sources(
    files, names, jsonl, open_set, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        jsonl({"prompt": "a", "answer": "b"}, name=file)
    assert [prompt.data_source for prompt in open_set(*files)] == names
    # Evaluation opens each of its sets alone.
    assert [open_set(file, eval=files)[0].data_source for file in files] == names


@pytest.mark.parametrize(
    "last", ["Total,,15", 'TOTAL:,2,"1,500.00"', ",Grand Total,15", "Summe,,15 €"]
)
def test_a_totals_row_at_a_tables_end_is_refused_by_line(last, open_set, tmp_path):
    path = tmp_path / "sums.csv"
    header = "level,prompt,answer" if last[0] == "," else "prompt,level,answer"
    path.write_text(f"{header}\n2+3,1,5\n{last}\n")
    with pytest.raises(
        UserError, match=r"sums\.csv, line 3: this last row holds the table's totals"
    ):
        open_set(path)


@pytest.mark.parametrize("last", ["Total of 2 and 3?,5", "total,somme", "2 3,sum"])
def test_a_last_row_that_only_mentions_a_total_is_read(last, open_set, tmp_path):
    (tmp_path / "rows.csv").write_text(f"prompt,answer\nTotal,5\n{last}\n")
    assert len(open_set(tmp_path / "rows.csv")) == 2


@pytest.mark.parametrize("json_level", ["arguments", "call", "message", "conversation"])
def test_parquet_cells_of_the_json_type_are_decoded_with_their_nulls(
    json_level, open_set, tmp_path
):
    from datasets import Dataset, Features, Json, List, Value

    text = Value("string")
    call = Json() if json_level == "call" else {"function": {"name": text, "arguments": Json()}}
    message = {"role": text, "content": Json(), "tool_calls": List(call)}
    conversation = {"message": List(Json()), "conversation": Json()}.get(json_level, List(message))
    calls = [{"function": {"name": "f", "arguments": {"city": "Oslo", "unit": None}}}]
    messages = [
        {"role": "assistant", "content": "Wait.", "tool_calls": calls},
        {"role": "user", "content": "Well?"},
    ]
    row = {"messages": messages, "answer": {"degrees": 5}}
    features = Features({"messages": conversation, "answer": Json()})
    Dataset.from_list([row], features).to_parquet(tmp_path / "rows.parquet")
    prompt = open_set(tmp_path / "rows.parquet")[0]
    assert (prompt.messages, prompt.answer) == (messages, {"degrees": 5})
