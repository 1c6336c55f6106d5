import re
import runpy

from megatron_fp4.data.tasks import TASKS
from tests.support.runs import ROOT


def test_next_word_answers_follow_their_cue_and_no_held_out_word_is_trained_on():
    seen = {}
    for name in ("next-word", "next-word-test"):
        for row in TASKS[name]():
            listed, cue = re.fullmatch(r"List: (.+)\. After (\w+) comes", row["prompt"]).groups()
            words = listed.split()
            assert row["answer"] == words[words.index(cue) + 1]
            assert set(row["extra_info"]["choices"]) == set(words) - {cue}
            seen.setdefault(name, set()).update(words)
    assert not seen["next-word"] & seen["next-word-test"]
    assert len({row["prompt"] for row in TASKS["next-word-test"]()}) == 600


def test_its_reward_reads_the_first_word_alone():
    reward = runpy.run_path(str(ROOT / "examples/first_word_reward.py"))["compute_score"]
    responses = (" rice.", ' "Rice', " rice door", " door rice", " prices", " rices", "")
    assert [reward("", response, "rice", {}) for response in responses] == [True] * 3 + [False] * 4
