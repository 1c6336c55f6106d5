import pytest
from torch import optim, zeros
from transformers import get_cosine_schedule_with_warmup, get_linear_schedule_with_warmup

from megatron_fp4 import load_config
from megatron_fp4.config.learner import OptimConfig
from megatron_fp4.config.loading import dump_config
from megatron_fp4.training import schedule
from megatron_fp4.training.schedule import last_step, learning_rate


@pytest.mark.parametrize(
    ("name", "theirs"),
    [("linear", get_linear_schedule_with_warmup), ("cosine", get_cosine_schedule_with_warmup)],
)
def test_a_decay_is_that_of_transformers(name, theirs):
    optimizer = optim.SGD([zeros(1)], lr=0.5)
    (factor,) = theirs(optimizer, 0, 7).lr_lambdas
    ours = [learning_rate(OptimConfig(lr=0.5, schedule=name), step, 7) for step in range(1, 8)]
    assert ours == pytest.approx([0.5 * factor(step) for step in range(7)])


def test_the_rate_warms_up_and_then_stays_or_decays_towards_its_minimum():
    constant = OptimConfig(lr=8, warmup_steps=4, min_lr=2)
    assert [learning_rate(constant, step, 9) for step in (1, 2, 4, 9)] == [2, 4, 8, 8]
    linear = constant.model_copy(update={"schedule": "linear"})
    rates = [learning_rate(linear, step, 9) for step in (1, 4, 5, 9)]
    assert rates == pytest.approx([2, 8, 7, 3])


def test_a_length_in_epochs_follows_the_rows_that_steps_use_and_any_limit_on_steps(tmp_path):
    (tmp_path / "saved.yaml").write_text(dump_config(load_config(None, ["run.epochs=1.1"])))
    config = load_config(tmp_path / "saved.yaml", ["rollout.prompts_per_step=10"])
    assert last_step(config, 2000, 0, 0) == last_step(config, 2000, 50, 500) == 220
    assert last_step(config, 2000, 50, 1000) == 110  # Dynamic sampling has used twice as many.
    assert last_step(config, 2000, 100, 2203) == 100
    assert last_step(load_config(tmp_path / "saved.yaml", ["run.steps=100"]), 2000, 0, 0) == 100


def test_the_time_left_leaves_out_the_first_step_once_there_is_another(monkeypatch):
    monkeypatch.setattr(schedule, "monotonic", iter([0, 60, 62, 66]).__next__)
    pace, forecasts = schedule.Pace(), []
    for _ in range(3):
        forecasts.append(pace.seconds_for(10))
        pace.end_step()
    assert [*forecasts, pace.seconds_for(10)] == [0, 600, 20, 30]
