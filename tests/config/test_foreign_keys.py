import re

import pytest

from megatron_fp4 import Config, UserError, load_config
from megatron_fp4.cli.arguments import app
from megatron_fp4.config import foreign_keys
from megatron_fp4.config.loading import config_keys


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("algorithm.entropy_coeff", "not supported: the loss has no entropy bonus"),
        ("actor_rollout_ref.actor.entropy_coeff", "not supported: the loss has no entropy bonus"),
        ("data.train_batch_size", "Use rollout.prompts_per_step"),
        ("actor_rollout_ref.rollout.n", "Use rollout.group_size"),
        ("actor_rollout_ref.rollout.val_kwargs.n", "Use eval.samples"),
        ("actor_rollout_ref.actor.optim.lr", "Did you mean optim.lr"),
        ("+reward_model.reward_kwargs.overlong_buffer_cfg.len", "Use reward.overlong_tokens"),
        ("critic.optim.lr", "not supported: there is no critic"),
        ("algorithm.kl_ctrl.kl_coef", "not supported: the KL penalty is a term of the loss"),
        ("algorithm.use_pf_ppo", "not supported"),
        ("data.val_batch_size", "not supported"),
        ("rollout_max_response_len", "Use rollout.max_new_tokens"),
        ("rollout.temprature", "Did you mean rollout.temperature"),
    ],
)
def test_a_key_of_verl_or_slime_gets_its_counterpart_or_is_called_unsupported(key, advice):
    with pytest.raises(UserError, match=f"There is no key {re.escape(key)}.*{advice}"):
        load_config(None, [f"{key}=1"])


@pytest.mark.parametrize(
    ("flag", "advice"),
    [("--n-samples-per-prompt", "Use rollout.group_size"), ("--save", "Use run.dir")],
)
def test_a_flag_of_slime_gets_its_counterpart(flag, advice):
    with pytest.raises(UserError, match=f"There is no option {flag}. {advice}"):
        app(["train", flag, "8"], standalone_mode=False)


def test_top_k_of_minus_one_turns_top_k_off():
    config = load_config(None, ["rollout.top_k=-1", "eval.top_k=-1"])
    config.check_trainable()
    assert (config.rollout.top_k, config.eval.top_k) == (0, 0)


def test_every_key_that_the_advice_names_exists():
    pattern = rf"\b(?:{'|'.join(Config.model_fields)})\.[a-z_0-9]+"
    named = set(re.findall(pattern, " ".join(foreign_keys._ADVICE.values())))
    assert len(named) > 50
    assert named <= set(config_keys())
