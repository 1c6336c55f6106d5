import pytest

from megatron_fp4 import Config, UserError, load_config
from megatron_fp4.config_file import dump_config
from tests.support.runs import ROOT


def test_overrides_win_over_the_file_and_are_read_by_their_keys_type(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("optim:\n  lr: 1e-5\nrun.steps: 3\nrollout:\n")
    overrides = [
        "run.steps=7",
        "data.system_prompt=Answer: yes = 1",
        "learner.freeze=[*.router.*, embedding.*]",
        "data.chat_template_args.enable_thinking=false",
    ]
    config = load_config(path, overrides)
    assert (config.optim.lr, config.run.steps) == (1e-5, 7)
    assert config.data.system_prompt == "Answer: yes = 1"
    assert config.learner.freeze == ["*.router.*", "embedding.*"]
    assert config.data.chat_template_args == {"enable_thinking": False}


def test_a_saved_config_loads_back(tmp_path):
    config = load_config(None, ["optim.lr=3e-7", "data.train=[a.jsonl, b.csv]"])
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "saved.yaml") == config != Config()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lr=1", "Did you mean optim.lr"),
        ("optim.lr=nan", "finite"),
        ("optim.lr", "section.key=value"),
        ("precision.recipe=fp8", "'nvfp4', 'nvfp4-w4a16'"),
    ],
)
def test_a_wrong_key_or_value_is_named_with_its_fix(override, message):
    with pytest.raises(UserError, match=message):
        load_config(None, [override])


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_the_examples_are_valid_training_configs(path):
    config = load_config(path)
    config.check_trainable()
    assert config.run.dir != Config().run.dir
