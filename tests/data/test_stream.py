import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_fp4.chat import load_tokenizer
from megatron_fp4.config.data import DataConfig
from megatron_fp4.data import PromptStream
from megatron_fp4.errors import UserError


def indices(stream, count):
    return [prompt.index for prompt in stream.take(count)]


def test_an_epoch_visits_every_row_in_an_order_that_varies_by_epoch_and_seed(open_set):
    prompts = open_set("task:next-digit")
    stream = PromptStream(prompts, DataConfig(), seed=0)
    orders = [indices(stream, 10), indices(stream, 10)]
    orders.append(indices(PromptStream(prompts, DataConfig(), seed=1), 10))
    assert all(sorted(order) == list(range(10)) for order in orders)
    assert len(set(map(tuple, orders))) == 3
    assert stream.epoch == 2.0


def test_overlong_prompts_are_dropped_and_counted(jsonl, open_set, chat_tokenizer):
    rows = [{"prompt": text, "answer": 1} for text in ["aaa", "bbbb", "c"]]
    prompts = open_set(jsonl(*rows), tokenizer=chat_tokenizer)
    stream = PromptStream(prompts, DataConfig(max_prompt_tokens=20, shuffle=False), seed=0)
    assert indices(stream, 4) == [0, 2, 0, 2]
    assert (stream.dropped, stream.position) == (2, 6)


def test_a_limit_that_drops_every_row_is_an_error(open_set):
    stream = PromptStream(open_set("task:next-digit"), DataConfig(max_prompt_tokens=1), 0, 7)
    with pytest.raises(UserError, match=r"Every prompt.*shortest has 2.*data\.max_prompt_tokens"):
        stream.take(1)


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.lists(st.booleans(), max_size=8), st.integers(0, 2**70), st.integers(0, 20))
def test_a_stream_resumes_from_its_position_alone(tmp_path_factory, open_set, overlong, seed, cut):
    path = tmp_path_factory.getbasetemp() / "stream.csv"
    path.write_text("prompt,answer\na,1\n" + "".join(f"{'b' * (1 + x)},1\n" for x in overlong))
    prompts, config = open_set(path), DataConfig(max_prompt_tokens=1)
    first = PromptStream(prompts, config, seed)
    before = indices(first, cut)
    after = indices(PromptStream(prompts, config, seed, first.position), 20 - cut)
    assert before + after == indices(PromptStream(prompts, config, seed), 20)


def test_a_bad_row_stops_the_stream_unless_skip_bad_rows_is_set(jsonl, open_set, capsys):
    path = jsonl(*({"prompt": text, "answer": 1} for text in ["one", "2", "3"]))
    digits = load_tokenizer("digits")
    with pytest.raises(UserError, match=r"line 1: .*data\.skip_bad_rows=true"):
        PromptStream(open_set(path, tokenizer=digits), DataConfig(), 0).take(3)

    prompts = open_set(path, tokenizer=digits, skip_bad_rows=True)
    assert prompts.summary().first_prompt == "2"
    stream = PromptStream(prompts, DataConfig(skip_bad_rows=True, shuffle=False), 0)
    assert (indices(stream, 4), stream.position) == ([1, 2, 1, 2], 6)
    assert capsys.readouterr().err.count("rows.jsonl, line 1") == 1
    with pytest.raises(UserError, match="Every prompt of rows is bad"):
        stream.take_as(1, lambda prompt: digits.encode("x"))
