import re
import runpy

from megatron_fp4.data.builtin_datasets import BUILTIN_DATASETS
from tests.support.runs import ROOT


def test_next_word_answers_follow_their_cue_and_no_held_out_word_is_trained_on():
    seen = {}
    for name in ("next-word", "next-word-test"):
        for row in BUILTIN_DATASETS[name]():
            listed, cue = re.fullmatch(r"List: (.+)\. After (\w+) comes", row["prompt"]).groups()
            words = listed.split()
            assert row["answer"] == words[words.index(cue) + 1]
            assert set(row["extra_info"]["choices"]) == set(words) - {cue}
            seen.setdefault(name, set()).update(words)
    assert not seen["next-word"] & seen["next-word-test"]
    assert len({row["prompt"] for row in BUILTIN_DATASETS["next-word-test"]()}) == 600


def test_the_next_word_reward_grades_only_the_first_word():
    reward = runpy.run_path(str(ROOT / "examples/first_word_reward.py"))["compute_score"]
    responses = (" rice.", ' "Rice', " rice door", " door rice", " prices", " rices", "")
    assert [reward("", response, "rice", {}) for response in responses] == [True] * 3 + [False] * 4
