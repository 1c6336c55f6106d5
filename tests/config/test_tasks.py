import pytest

from megatron_fp4 import UserError, load_config
from megatron_fp4.config.loading import dump_config

MIX = """
data: {system_prompt: shared, max_prompt_tokens: 64}
rollout: {max_new_tokens: 100, stop: END}
tasks:
  maths: {weight: 3, data: {train: maths.jsonl, answer_key: 1.10}, eval: {samples: 16}}
  password-reset:
    data: {train: reset.jsonl, system_prompt: null}
    reward: {function: 'tests.py:grade', kwargs: {strict: no, api_key: hunter2-hunter2}}
    rollout: {tools: ['shell.py:run'], max_new_tokens: 900, stop: []}
  plain:
"""


@pytest.fixture
def mix(tmp_path):
    (tmp_path / "mix.yaml").write_text(MIX)
    return tmp_path / "mix.yaml"


def test_a_tasks_keys_replace_the_top_level_ones_and_the_others_are_inherited(mix):
    config = load_config(mix, ["tasks.maths.data.prompt_key=no", "tasks.plain.reward.kwargs.n=2"])
    maths, reset, plain = config.task_configs.values()
    assert config.task_weights == {"maths": 3, "password-reset": 1, "plain": 1}
    assert (maths.data.train, maths.data.system_prompt) == (["maths.jsonl"], "shared")
    assert (maths.data.answer_key, maths.data.prompt_key) == ("1.10", "no")
    assert (reset.data.system_prompt, reset.data.max_prompt_tokens) == (None, 64)
    assert (reset.reward.kwargs["strict"], plain.reward.kwargs) == (False, {"n": 2})
    assert (maths.rollout.stop, reset.rollout.stop) == (["END"], [])
    assert [(c.eval.samples, c.eval.max_new_tokens) for c in (maths, reset)] == [
        (16, 100),
        (1, 900),
    ]


def test_a_saved_mix_loads_as_it_was_and_holds_no_secret(mix, tmp_path):
    config, saved = load_config(mix), tmp_path / "saved.yaml"
    saved.write_text(dump_config(config))
    assert "hunter2" not in saved.read_text()
    key = "tasks.password-reset.reward.kwargs.api_key"
    load_config(saved).check_secrets_given(grades=False)
    with pytest.raises(UserError, match=f"<secret> in {key}\\. "):
        load_config(saved).check_secrets_given(grades=True)
    again = load_config(saved, [f"{key}=hunter2-hunter2", "rollout.max_new_tokens=50"])
    expected = load_config(mix, ["rollout.max_new_tokens=50"])
    assert [c.model_dump() for c in again.task_configs.values()] == [
        c.model_dump() for c in expected.task_configs.values()
    ]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("maths.rollout.temperature=0.5", "tasks.maths.rollout.temperature cannot differ"),
        ("maths.rollout.prompts_per_step=4", "tasks.maths.rollout.prompts_per_step cannot differ"),
        ("maths.eval.every=4", "tasks.maths.eval.every cannot differ"),
        ("maths.optim.lr=1", "tasks.maths.optim.lr. optim.lr cannot differ"),
        ("maths.wieght=1", "no key tasks.maths.wieght. A task has a weight"),
        ("maths.data.trian=x", "no key tasks.maths.data.trian. Did you mean data.train"),
        ("maths.weight=0", "tasks.maths.weight='0': Input should be greater than 0"),
        ("maths.reward.overlong_tokens=101", "tasks.maths: reward.overlong_tokens must not exceed"),
        ("maths.rollout.group_size=1", "Set tasks.maths.rollout.group_size to 2 or more"),
        ("a/b.weight=1", "A task is named 'a/b'"),
    ],
)
def test_a_bad_key_of_a_task_is_refused_by_name(mix, setting, message):
    with pytest.raises(UserError, match=message):
        load_config(mix, [f"tasks.{setting}"]).check_trainable()


def test_an_error_in_a_task_names_its_line_or_the_inherited_key_that_clashes(mix):
    with pytest.raises(UserError, match=r"tasks\.plain: set either rollout\.episode or"):
        load_config(mix, ["rollout.episode=a.py:play", "tasks.plain.rollout.environment=b.py:Env"])
    mix.write_text(MIX.replace("900", "many"))
    with pytest.raises(UserError, match=r"line 9: tasks\.password-reset\.rollout\.max_new_tokens="):
        load_config(mix)
