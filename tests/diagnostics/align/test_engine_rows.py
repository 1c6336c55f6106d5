import pytest

from megatron_fp4 import UserError
from megatron_fp4.diagnostics.align.engine_rows import read_engine_rows
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.weights.source import find_model
from tests.support.runs import tiny_config, write_rows

PROMPT, IDS, LOGPROBS = [1, 2], [7, 9], [-0.5, -2.25]
OURS = {"prompt_ids": PROMPT, "response_ids": IDS, "logprobs": LOGPROBS}
BY_ID = [{"7": {"logprob": -0.5}}, {"3": {"logprob": -0.25}, "9": {"logprob": -2.25}}]
FORMS = {
    "ours": OURS,
    "vllm-flat": {"prompt_token_ids": PROMPT, "token_ids": IDS, "logprobs": LOGPROBS},
    "vllm-offline": {
        "prompt_token_ids": PROMPT,
        "outputs": [{"token_ids": IDS, "logprobs": BY_ID}],
    },
    "vllm-completion": {
        "choices": [
            {"prompt_token_ids": PROMPT, "token_ids": IDS, "logprobs": {"token_logprobs": LOGPROBS}}
        ]
    },
    "vllm-chat": {
        "prompt_token_ids": PROMPT,
        "choices": [
            {"token_ids": IDS, "logprobs": {"content": [{"logprob": x} for x in LOGPROBS]}}
        ],
    },
    "sglang": {
        "input_ids": PROMPT,
        "meta_info": {"output_token_logprobs": [[-0.5, 7, None], [-2.25, 9, None]]},
    },
}


def read(tmp_path, *rows):
    path = write_rows(tmp_path / "rows.jsonl", rows)
    return read_engine_rows(path, find_model(tiny_config().model).architecture)


@pytest.mark.parametrize("form", FORMS)
def test_each_engines_format_gives_the_same_rollout(tmp_path, form):
    empty = OURS | {"response_ids": [], "logprobs": []}
    assert read(tmp_path, FORMS[form], empty) == [Rollout(PROMPT, IDS, LOGPROBS)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "text"}, "line 2 has no 'prompt_ids'"),
        (OURS | {"logprobs": None}, "line 2 is not a rollout with log-probs"),
        (OURS | {"logprobs": [-1.0, None]}, "line 2 has 2 response tokens and 1 log-probs"),
        (OURS | {"response_ids": [7, 9999]}, "line 2: the response holds 9999"),
        (OURS | {"prompt_ids": []}, "line 2: the prompt is empty"),
    ],
)
def test_a_malformed_row_is_refused_with_its_line_number(tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, OURS, row)


def test_a_file_with_nothing_to_compare_does_not_pass_as_equal(tmp_path):
    with pytest.raises(UserError, match="no response tokens"):
        read(tmp_path)
