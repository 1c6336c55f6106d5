from dataclasses import replace

from megatron_fp4.rewards import UNGRADED, EpisodeLog, Grade
from tests.support.grading import PROMPT, grade, open_grader, response_to, reward_file

# The part `batch` shows how many responses the function was given.
REWARD = """
def score(completions):
    return [{"score": int(text), "batch": len(completions)} for text in completions]
"""


def episode(last_reply, own_grade, environment=None):
    transcript = [{"role": "assistant", "content": last_reply}]
    log = EpisodeLog(
        PROMPT.text, "", transcript, transcript, {}, last_reply, {}, None, 0, environment
    )
    return replace(response_to(PROMPT, "all turns"), grade=own_grade, episode=log)


def test_an_episodes_own_grade_is_final_unless_it_comes_from_an_environment(tmp_path):
    crashed = Grade.failed("the episode crashed")
    group = [
        episode("1", UNGRADED),
        episode("2", Grade(20.0)),
        episode("3", Grade(30.0, {"own": 1.0}), environment={}),
        episode("4", crashed, environment={}),
    ]
    with open_grader(reward_file(tmp_path, REWARD)) as grader:
        assert grade(grader, *group) == [
            Grade(1.0, {"batch": 2.0}),
            Grade(20.0),
            Grade(33.0, {"own": 1.0, "batch": 2.0}),
            crashed,
        ]
        assert grade(grader, group[1], group[3]) == [Grade(20.0), crashed]


def test_none_from_a_trl_reward_leaves_an_environments_own_reward(tmp_path):
    with open_grader(reward_file(tmp_path, "def score(environments): return [None]")) as grader:
        assert grade(grader, episode("1", Grade(3.0), environment={})) == [Grade(3.0)]


def test_a_response_that_breaks_a_batched_reward_fails_alone(tmp_path):
    with open_grader(reward_file(tmp_path, REWARD)) as grader:
        first, broken, last = grade(grader, "1", "two", "3")
    assert (first, last) == (Grade(1.0, {"batch": 2.0}), Grade(3.0, {"batch": 2.0}))
    assert broken.has_failed
    assert "'two'" in broken.error
